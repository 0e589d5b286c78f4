//! The state machine of a node.

use std::time::{Instant, SystemTime};

use foldhash::HashMap;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use strew_republish::{Action, RepublishState, SettingsError};
use strew_wire::{
    Key, Refusal,
    message::{Answer, Probed, Request},
};

use super::{
    announcements::{AnnouncedKeys, LocalHolder},
    environment::{LinkStatus, OperationId, Time},
    job::{Job, JobResult, PeerJob, SampleJob},
    maintenance::{ExpiryTimer, Forwards, Introductions, RefreshTimer, RelayTimer},
    operation::{self, LocateOperation, Operation, RelayWarmUpOperation},
    output::{JobOwner, Output},
    pool::OperationPool,
    query::{QueryEvent, QueryKind},
    reachability::{AddressMonitor, ProbeTarget},
    responder::{self, InboundRequest, ResponderState},
    settings::Settings,
    subscriptions::Subscriptions,
    view::{PeerStatus, View},
};
use crate::{
    config::Config,
    types::{
        provider::{ProvideError, Records},
        reachability::Reachability,
    },
};

/// All protocol state of a node.
///
/// After any input, call [`Self::poll_outputs`], and call it again at [`Self::poll_timeout`].
pub(crate) struct NodeState {
    pub(crate) view: View,
    pub(crate) announced_keys: AnnouncedKeys,
    republish: RepublishState,
    pool: OperationPool,
    /// The operations in `pool` that the node has started itself.
    background_operations: HashMap<OperationId, Purpose>,
    responder: ResponderState,
    refresh_timer: RefreshTimer,
    pub(crate) relay_timer: RelayTimer,
    address_monitor: AddressMonitor,
    /// Whether the ENR is being updated.
    is_updating_record: bool,
    /// Whether [`Output::Joined`] has been emitted.
    has_joined: bool,
    expiry_timer: ExpiryTimer,
    introductions: Introductions,
    forwards: Forwards,
    pub(crate) subscriptions: Subscriptions,
    settings: Settings,
    rng: StdRng,
    /// Publishing starts once the pins are loaded.
    is_publishing: bool,
    /// Whether this node's own operations filled its link at the last poll.
    is_link_saturated: bool,
}

enum Purpose {
    Refresh,
    RelayWarmUp,
    /// Finds the receivers of the provider records of these keys.
    Locate(Vec<Key>),
}

impl NodeState {
    pub(crate) fn new(
        config: &Config,
        view: View,
        reachability: Reachability,
        mut rng: StdRng,
        now: Time,
    ) -> Result<Self, SettingsError> {
        let (may_publish, republish_rng) = (config.may_publish.clone(), StdRng::from_rng(&mut rng));
        let mut pool = OperationPool::default();
        let mut address_monitor = AddressMonitor::new(
            reachability,
            view.get_family(),
            config.update_address,
            now.monotonic,
        );
        if config.refresh.is_none() {
            pool.set_joined();
        }
        // Other nodes wait for the join, which yields more witnesses.
        if config.refresh.is_none() || (view.is_participant() && view.has_usable_peer()) {
            address_monitor.begin_first_round(now.monotonic);
        }
        Ok(Self {
            settings: Settings::new(config, view.get_family()),
            address_monitor,
            is_updating_record: false,
            has_joined: false,
            view,
            announced_keys: AnnouncedKeys::default(),
            republish: RepublishState::new(&config.republish, may_publish, republish_rng)?,
            pool,
            background_operations: HashMap::default(),
            responder: ResponderState::default(),
            refresh_timer: RefreshTimer::new(config.refresh, now.monotonic),
            relay_timer: RelayTimer::default(),
            expiry_timer: ExpiryTimer::default(),
            introductions: Introductions::default(),
            forwards: Forwards::default(),
            subscriptions: Subscriptions::default(),
            rng,
            is_publishing: false,
            is_link_saturated: false,
        })
    }

    pub(crate) fn get_reachability(&self) -> Reachability {
        self.address_monitor.get_status()
    }

    /// A random factor for a periodic timer.
    pub(crate) fn generate_jitter(&mut self) -> f64 {
        self.rng.random_range(0.75..1.0)
    }

    /// Starts an operation, which [`Output::Finished`] returns.
    pub(crate) fn start_operation(&mut self, operation: Box<dyn Operation>) -> OperationId {
        self.pool.insert_operation(operation)
    }

    /// Removes an operation. The caller closes its flow.
    pub(crate) fn cancel_operation(&mut self, id: OperationId) -> Option<Box<dyn Operation>> {
        self.pool.remove_operation(id)
    }

    /// Ends all operations with their partial results, when the node stops.
    pub(crate) fn end_operations(
        &mut self,
        link: &dyn LinkStatus,
        now: Time,
    ) -> Vec<(OperationId, Box<dyn Operation>)> {
        let (pool, mut context) = self.split_pool(link, now);
        pool.end_operations(&mut context)
    }

    /// Returns the next step of `request`. `job_result` is that of its previous step, or `None` at
    /// its start. Also returns whether the state must be polled, which most requests do not require.
    pub(crate) fn handle_request(
        &mut self,
        request: &mut InboundRequest,
        job_result: Option<JobResult>,
        now: Time,
    ) -> (Result<responder::Step, Refusal>, bool) {
        let expiry_timeout = self.expiry_timer.poll_timeout();
        let mut context = responder::Context {
            sender: request.sender,
            state: &mut self.responder,
            view: &mut self.view,
            republish: &mut self.republish,
            expiry_timer: &mut self.expiry_timer,
            introductions: &mut self.introductions,
            forwards: &mut self.forwards,
            subscriptions: &mut self.subscriptions,
            settings: &self.settings,
            is_link_saturated: self.is_link_saturated,
            is_testing_address: self.address_monitor.is_testing_first(),
            now,
        };
        let step = request.advance(&mut context, job_result);
        // A timeout after the next refresh is found by the poll at that time.
        let is_before_refresh = |timeout: SystemTime| {
            let delay = timeout.duration_since(now.wall).unwrap_or_default();
            self.refresh_timer.poll_timeout().is_none_or(|time| delay < time - now.monotonic)
        };
        let new_timeout =
            self.expiry_timer.poll_timeout().filter(|new| Some(*new) != expiry_timeout);
        let needs_poll = self.has_queued_jobs() || new_timeout.is_some_and(is_before_refresh);
        (step, needs_poll)
    }

    pub(crate) fn handle_query_event(&mut self, id: OperationId, event: QueryEvent) {
        self.pool.handle_query_event(id, event);
    }

    pub(crate) fn handle_job_result(
        &mut self,
        owner: JobOwner,
        result: JobResult,
        link: &dyn LinkStatus,
        now: Time,
    ) {
        match (owner, result) {
            (JobOwner::Operation(id, step_index), result) => {
                self.pool.handle_job_result(id, step_index, result);
            }
            (JobOwner::Expiry, result) => {
                self.expiry_timer.end_removal(now.wall);
                match result {
                    JobResult::NextExpiry(Some(until)) => self.expiry_timer.schedule_removal(until),
                    JobResult::StoreFailure(error) => {
                        tracing::debug!(%error, "cannot remove expired samples")
                    }
                    _ => {}
                }
            }
            (JobOwner::Introduction(peer), JobResult::Response(response)) => {
                self.introductions.end_check();
                match response {
                    Ok(_) => self.view.update_peer_status(&peer, PeerStatus::Alive, now.monotonic),
                    Err(error) => _ = self.view.record_error(&peer, error, now.monotonic),
                }
            }
            (JobOwner::Forward(peer, charge), result) => {
                self.forwards.end_request(charge);
                if let JobResult::Response(Err(error)) = result {
                    self.view.record_error(&peer, error, now.monotonic);
                }
            }
            (JobOwner::Delivery(peer, charge), _) => self.subscriptions.end_delivery(&peer, charge),
            (JobOwner::Announcement(peer), JobResult::Response(response)) => {
                if let Err(error) = response {
                    self.view.record_error(&peer, error, now.monotonic);
                }
                let holder = LocalHolder { keys: &self.announced_keys, view: &self.view, link };
                self.republish.publisher.handle_response(peer.id(), response, &holder, now.wall);
            }
            (JobOwner::Probe(id, witness), result) => {
                let response = match (result, witness) {
                    (JobResult::Reached(is_reached), _) => {
                        Some(Probed { source: None, is_reached })
                    }
                    (JobResult::Response(Ok(response)), _) => match Answer::decode(&response) {
                        Some(Answer::Probed(probed)) => Some(probed),
                        _ => None,
                    },
                    (JobResult::Response(Err(error)), Some(witness)) => {
                        self.view.record_error(&witness, error, now.monotonic);
                        None
                    }
                    _ => None,
                };
                self.address_monitor.handle_response(id, response);
            }
            (JobOwner::Record(old_seq), JobResult::LocalPeer(local)) => {
                if local.seq() != old_seq {
                    self.refresh_timer.handle_new_record(now.monotonic);
                }
                self.is_updating_record = false;
                self.view.set_local_peer(local, self.view.is_participant(), now.monotonic);
            }
            (JobOwner::Introduction(_) | JobOwner::Announcement(_) | JobOwner::Record(_), _) => {}
        }
    }

    pub(crate) fn handle_timeout(&mut self, now: Time) {
        self.pool.handle_timeout(now.monotonic);
        if let Some(refresh) = self.refresh_timer.handle_timeout(&mut self.view, now.monotonic) {
            self.start_background_operation(refresh, Purpose::Refresh);
        }
        if self.relay_timer.handle_timeout(now.monotonic) {
            self.start_background_operation(
                RelayWarmUpOperation::new(now.monotonic),
                Purpose::RelayWarmUp,
            );
        }
    }

    /// Appends outputs. If more are ready, [`Self::poll_timeout`] returns `now`.
    pub(crate) fn poll_outputs(
        &mut self,
        link: &dyn LinkStatus,
        now: Time,
        outputs: &mut Vec<Output>,
    ) {
        let (pool, mut context) = self.split_pool(link, now);
        pool.poll_outputs(&mut context, outputs);
        self.is_link_saturated = !self.pool.is_empty()
            && link.estimate_capacity().is_saturated
            && self.pool.has_bulk_work();
        if !self.background_operations.is_empty() {
            self.end_background_operations(link, now, outputs);
        }
        self.poll_address_monitor(link, now.monotonic, outputs);
        let is_joining = self.refresh_timer.is_busy()
            || self.is_updating_record
            || self.get_reachability() == Reachability::Checking;
        if !is_joining && !std::mem::replace(&mut self.has_joined, true) {
            outputs.push(Output::Joined);
        }
        if self.is_publishing {
            self.poll_publisher(link, now, outputs);
        }
        while let Some(peer) = self.introductions.begin_check() {
            let job = PeerJob::SendRequest(peer.clone(), None);
            outputs.push(Output::RunJob(JobOwner::Introduction(peer), job.into()));
        }
        while let Some((to, request, charge)) = self.forwards.begin_request() {
            let job = PeerJob::SendRequest(to.clone(), Some(request));
            outputs.push(Output::RunJob(JobOwner::Forward(to, charge), job.into()));
        }
        while let Some(delivery) = self.subscriptions.begin_delivery() {
            let owner = JobOwner::Delivery(delivery.sender.id, delivery.get_charge());
            outputs.push(Output::RunJob(owner, Job::SendDelivery(delivery)));
        }
        outputs.extend(std::iter::from_fn(|| self.subscriptions.begin_relay()).map(Output::Relay));
        if self.expiry_timer.begin_removal(now.wall) {
            outputs.push(Output::RunJob(JobOwner::Expiry, SampleJob::RemoveExpired.into()));
        }
    }

    /// When to call [`Self::handle_timeout`] and [`Self::poll_outputs`] if no input arrives.
    pub(crate) fn poll_timeout(&self, now: Time) -> Option<Instant> {
        let publisher = self.republish.publisher.poll_timeout().filter(|_| self.is_publishing);
        let wall_timeout = publisher.into_iter().chain(self.expiry_timer.poll_timeout()).min();
        let timeouts = [
            self.pool.poll_timeout(now.monotonic),
            self.refresh_timer.poll_timeout(),
            self.relay_timer.poll_timeout(),
            self.address_monitor.poll_timeout(),
            self.has_queued_jobs().then_some(now.monotonic),
            wall_timeout.map(|timeout| now.convert_timeout(timeout)),
        ];
        timeouts.into_iter().flatten().min()
    }

    fn has_queued_jobs(&self) -> bool {
        self.introductions.is_ready() || self.forwards.is_ready() || self.subscriptions.is_ready()
    }

    /// Removes expired samples soon, for example because their pins have been released.
    pub(crate) fn schedule_expiry(&mut self) {
        self.expiry_timer.schedule_removal(SystemTime::UNIX_EPOCH);
    }

    /// Republishes those of these pins whose closest nodes have changed since the last call.
    pub(crate) fn republish_moved_pins(&mut self, keys: &[Key], now: SystemTime) {
        let (pins, view) = (&mut self.announced_keys.pins, &self.view);
        let moved = keys.iter().filter(|key| pins.update_closest_nodes(key, view, now));
        self.republish.publisher.advance_keys(&Vec::from_iter(moved.copied()), now);
    }

    /// Checks that the network admits provider records for the distinct `keys`.
    pub(crate) fn check_record_capacity(&self, keys: &[Key]) -> Result<(), ProvideError> {
        self.announced_keys.check_capacity(keys, self.view.estimate_network_size(), &self.settings)
    }

    /// Checks the capacity, calls `insert` to add the distinct `keys` to `announced_keys`, and
    /// queues their announcement.
    pub(crate) fn announce_keys(
        &mut self,
        keys: Vec<Key>,
        insert: impl FnOnce(&mut AnnouncedKeys),
    ) -> Result<(), ProvideError> {
        self.check_record_capacity(&keys)?;
        insert(&mut self.announced_keys);
        self.republish.publisher.insert_keys(keys);
        Ok(())
    }

    pub(crate) fn is_announced(&self, key: &Key) -> bool {
        self.announced_keys.get_coverage(key).is_some()
            && self.republish.publisher.is_announced(key)
    }

    /// Schedules the announcement of all provided items and pins.
    pub(crate) fn start_publishing(&mut self, link: &dyn LinkStatus, now: Time) {
        let (keys, publisher) = (&self.announced_keys, &mut self.republish.publisher);
        // The record of a pin without a saved due time may have expired.
        let overdue = keys.pins.keys().map(|key| (*key, SystemTime::UNIX_EPOCH));
        publisher.restore_due_times(overdue.collect(), now.wall);
        publisher.seed_keys(
            keys.list_keys(),
            &LocalHolder { keys, view: &self.view, link },
            now.wall,
        );
        self.is_publishing = true;
    }

    pub(crate) fn save_records(&self, now: Time) -> Records {
        let RepublishState { publisher, handler, .. } = &self.republish;
        Records {
            provided: self.announced_keys.provided.clone().into_iter().collect(),
            due_times: publisher.save_due_times(now.wall),
            holders: handler.save_records(),
            addresses: publisher.get_announced_addresses().to_vec(),
        }
    }

    pub(crate) fn restore_records(&mut self, records: Records, now: Time) {
        let RepublishState { publisher, handler, .. } = &mut self.republish;
        self.announced_keys.provided.extend(records.provided);
        publisher.restore_due_times(records.due_times, now.wall);
        publisher.restore_announced_addresses(records.addresses);
        handler.restore_records(records.holders, now.wall);
    }

    fn split_pool<'a>(
        &'a mut self,
        link: &'a dyn LinkStatus,
        now: Time,
    ) -> (&'a mut OperationPool, operation::Context<'a>) {
        let Self { pool, view, republish, rng, settings, .. } = self;
        (pool, operation::Context { view, republish, rng, settings, link, now })
    }

    fn start_background_operation(&mut self, operation: impl Operation, purpose: Purpose) {
        self.background_operations.insert(self.pool.insert_operation(Box::new(operation)), purpose);
    }

    /// Takes the finished background operations out of `outputs`, and applies their results.
    fn end_background_operations(
        &mut self,
        link: &dyn LinkStatus,
        now: Time,
        outputs: &mut Vec<Output>,
    ) {
        let mut purposes = Vec::new();
        outputs.retain(|output| {
            let Output::Finished(id, _) = output else { return true };
            self.background_operations.remove(id).map(|purpose| purposes.push(purpose)).is_none()
        });
        for purpose in purposes {
            match purpose {
                Purpose::Refresh => {
                    self.refresh_timer.end_refresh(&mut self.view, &mut self.rng, now.monotonic);
                    self.pool.set_joined();
                    self.address_monitor.begin_first_round(now.monotonic);
                }
                Purpose::RelayWarmUp => {}
                Purpose::Locate(keys) => {
                    let holder = LocalHolder { keys: &self.announced_keys, view: &self.view, link };
                    self.republish.publisher.handle_located(keys, &holder, now.wall);
                }
            }
        }
    }

    fn poll_address_monitor(
        &mut self,
        link: &dyn LinkStatus,
        now: Instant,
        outputs: &mut Vec<Output>,
    ) {
        let (old_status, mut probes) = (self.get_reachability(), Vec::new());
        let status =
            self.address_monitor.poll_probes(&self.view, link, &mut self.rng, now, &mut probes);
        for (id, target) in probes {
            let (witness, job) = match target {
                ProbeTarget::Witness(peer, probe) => {
                    (Some(peer.clone()), PeerJob::SendRequest(peer, Some(Request::Probe(probe))))
                }
                ProbeTarget::Local(address) => {
                    (None, PeerJob::ProbeAddress(*self.view.get_local_id(), address))
                }
            };
            outputs.push(Output::RunJob(JobOwner::Probe(id, witness), job.into()));
        }
        let Some(status) = status else { return };
        let local = link.get_local_peer();
        let address = status.get_address().filter(|_| matches!(status, Reachability::Reachable(_)));
        let job =
            PeerJob::UpdateRecord(status.is_holder().then_some((address, self.settings.entry)));
        outputs.push(Output::RunJob(JobOwner::Record(local.seq()), job.into()));
        outputs.extend((status != old_status).then_some(Output::Reachability(status)));
        self.is_updating_record = true;
        self.view.set_local_peer(local, status.is_holder(), now);
    }

    fn poll_publisher(&mut self, link: &dyn LinkStatus, now: Time, outputs: &mut Vec<Output>) {
        let holder = LocalHolder { keys: &self.announced_keys, view: &self.view, link };
        for action in self.republish.publisher.poll_actions(&holder, now.wall) {
            let settings = &self.settings.republish;
            match action {
                Action::Locate(keys) => {
                    let deadline = now.monotonic + settings.compute_retry_delay();
                    let operation = LocateOperation::new(
                        keys.clone(),
                        QueryKind::VerifyClosest(settings.fanout as u16),
                        deadline,
                    );
                    self.start_background_operation(operation, Purpose::Locate(keys));
                }
                Action::Send(to, request) => {
                    let job = PeerJob::SendRequest(to.clone(), Some(request));
                    outputs.push(Output::RunJob(JobOwner::Announcement(to), job.into()));
                }
                Action::Cycle(keys) => {
                    // A record that no receiver accepts is retried every few minutes. Its samples
                    // do not need renewal that often.
                    let min_interval = (settings.steady_state_min - settings.lookahead) / 2;
                    self.announced_keys.pins.mark_due(&keys, &self.view, min_interval, now.wall);
                    outputs.push(Output::PinsDue);
                }
            }
        }
    }
}
