//! Announces the records of one holder when they are due. No I/O.

use std::{
    collections::VecDeque,
    fmt,
    net::SocketAddr,
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use rand::{SeedableRng, rngs::StdRng};
use strew_wire::{
    Key, LinkError, NodeId, Peer, Refusal,
    message::{
        Request,
        provider::{Coverage, Grant},
    },
    packet::Reason,
};

use crate::{
    delivery::{Batch, Deliveries, DeliveryStep},
    outbox::{AnnouncementResult, Outbox},
    scheduler::RepublishScheduler,
    settings::{Settings, SettingsError},
};

/// First announcements start only while fewer than this many announcements are unaccepted.
const MAX_UNACCEPTED: usize = 16_384;

/// How often a publisher checks whether the addresses in its ENR have changed.
const ADDRESS_CHECK_INTERVAL: Duration = Duration::from_secs(10);

/// What a [`Publisher`] reads from its node.
pub trait Holder {
    /// The node's current record.
    fn get_local_peer(&self) -> Peer;

    /// The current coverage of `key`, or `None` if it is not advertisable.
    fn get_coverage(&self, key: &Key) -> Option<Coverage>;

    /// The `count` closest known nodes to `key`.
    fn select_receivers(&self, key: &Key, count: usize) -> Vec<Peer>;
}

/// An output of a [`Publisher`].
#[derive(Debug)]
pub enum Action {
    /// Look up the closest nodes to these keys, and then call [`Publisher::handle_located`].
    Locate(Vec<Key>),
    /// Send this request, and pass its result to [`Publisher::handle_response`].
    Send(Peer, Request),
    /// A drain cycle has selected these keys.
    Cycle(Vec<Key>),
}

/// The state machine that announces one holder's records.
pub struct Publisher {
    fanout: usize,
    scheduler: RepublishScheduler,
    outbox: Outbox,
    deliveries: Deliveries,
    rng: StdRng,
    /// The local addresses as of the latest due times. Empty if they are not known.
    addresses: Vec<SocketAddr>,
    next_address_check: SystemTime,
    actions: VecDeque<Action>,
}

impl fmt::Debug for Publisher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Publisher").field("fanout", &self.fanout).finish_non_exhaustive()
    }
}

impl Publisher {
    pub(crate) fn new(settings: &Settings, rng: &mut StdRng) -> Result<Self, SettingsError> {
        Ok(Self {
            fanout: settings.fanout,
            scheduler: RepublishScheduler::new(settings.clone())?,
            outbox: Outbox::new(settings),
            deliveries: Deliveries::new(StdRng::from_rng(rng)),
            rng: StdRng::from_rng(rng),
            addresses: Vec::new(),
            next_address_check: SystemTime::UNIX_EPOCH,
            actions: VecDeque::new(),
        })
    }

    /// Queues the first announcement of each of `keys` that no receiver has accepted yet.
    pub fn insert_keys(&mut self, keys: impl IntoIterator<Item = Key>) {
        keys.into_iter().for_each(|key| self.scheduler.insert(key));
    }

    /// Schedules those of the `held` keys that have no due time, with the cold-start draw.
    pub fn seed_keys(&mut self, held: Vec<Key>, holder: &dyn Holder, now: SystemTime) {
        let get_receiver_ids = |key: &Key| list_receiver_ids(holder, key, self.fanout);
        self.scheduler.seed(held, now, &mut self.rng, get_receiver_ids);
    }

    /// Starts the next cycle of these keys now.
    pub fn advance_keys(&mut self, keys: &[Key], now: SystemTime) {
        keys.iter().for_each(|key| self.scheduler.advance_record(*key, now));
    }

    /// Whether a receiver has accepted the key.
    pub fn is_announced(&self, key: &Key) -> bool {
        self.scheduler.is_announced(key)
    }

    /// Returns the due times to save. A record whose announcement is not yet accepted is due now.
    pub fn save_due_times(&self, now: SystemTime) -> Vec<(Key, SystemTime)> {
        let unaccepted: foldhash::HashSet<_> = self.outbox.iter_unaccepted_keys().collect();
        let adjust_due_time = |(key, due)| (key, if unaccepted.contains(&key) { now } else { due });
        self.scheduler.due_times().map(adjust_due_time).collect()
    }

    /// Restores saved due times, for the keys that have none.
    pub fn restore_due_times(&mut self, due_times: Vec<(Key, SystemTime)>, now: SystemTime) {
        self.scheduler.restore(due_times, now);
    }

    /// The local addresses that its records name, to save with the due times.
    pub fn get_announced_addresses(&self) -> &[SocketAddr] {
        &self.addresses
    }

    /// Restores the announced addresses. If the ENR now has different ones, every record is
    /// announced again.
    pub fn restore_announced_addresses(&mut self, addresses: Vec<SocketAddr>) {
        self.addresses = addresses;
    }

    /// Queues the announcements of `keys`, whose [`Action::Locate`] has ended.
    pub fn handle_located(&mut self, keys: Vec<Key>, holder: &dyn Holder, now: SystemTime) {
        for key in keys {
            self.outbox.on_located(key, holder.select_receivers(&key, self.fanout), now);
        }
    }

    /// Processes the result of an [`Action::Send`]. If [`LinkError::is_peer_unavailable`] holds,
    /// `holder` should already omit the peer, which is then replaced by another receiver.
    pub fn handle_response(
        &mut self,
        from: &NodeId,
        response: Result<Bytes, LinkError>,
        holder: &dyn Holder,
        now: SystemTime,
    ) {
        match self.deliveries.handle_response(from, response) {
            Some(DeliveryStep::Send(to, request)) => {
                self.actions.push_back(Action::Send(to, request));
            }
            Some(DeliveryStep::Done(batch, result)) => self.end_batch(batch, result, holder, now),
            None => {}
        }
    }

    pub(crate) fn handle_grant(&mut self, from: &NodeId, grant: &Grant) -> Result<(), Refusal> {
        self.deliveries.handle_grant(from, grant)
    }

    /// Returns the actions that are due at `now`. Call it after each input, and at
    /// [`Self::poll_timeout`].
    pub fn poll_actions(&mut self, holder: &dyn Holder, now: SystemTime) -> Vec<Action> {
        self.check_addresses(holder, now);
        self.begin_due_announcements(holder, now);
        self.begin_batches(holder, now);
        for result in self.outbox.poll_results() {
            match result {
                AnnouncementResult::Accepted(key) => self.scheduler.on_accepted(&key),
                AnnouncementResult::Failed(key) => {
                    self.scheduler.on_failed(&key, now, &mut self.rng);
                }
            }
        }
        self.actions.drain(..).collect()
    }

    /// The time at which [`Self::poll_actions`] has more to do. It may be in the past.
    pub fn poll_timeout(&self) -> Option<SystemTime> {
        let has_first_announcement =
            self.compute_free_capacity() > 0 && self.scheduler.has_first_announcement();
        let timeouts = [
            self.scheduler.get_next_drain_time(),
            self.outbox.poll_timeout(),
            has_first_announcement.then_some(SystemTime::UNIX_EPOCH),
            (!self.scheduler.is_empty()).then_some(self.next_address_check),
        ];
        timeouts.into_iter().flatten().min()
    }

    fn check_addresses(&mut self, holder: &dyn Holder, now: SystemTime) {
        if now < self.next_address_check || self.scheduler.is_empty() {
            return;
        }
        self.next_address_check = now + ADDRESS_CHECK_INTERVAL;
        let addresses = Vec::from_iter(holder.get_local_peer().addresses());
        if !addresses.is_empty() && addresses != self.addresses {
            if !self.addresses.is_empty() {
                self.scheduler.advance_all(now);
            }
            self.addresses = addresses;
        }
    }

    fn begin_due_announcements(&mut self, holder: &dyn Holder, now: SystemTime) {
        let (max_count, rng) = (self.compute_free_capacity(), &mut self.rng);
        let get_receiver_ids = |key: &Key| list_receiver_ids(holder, key, self.fanout);
        let is_held = |key: &Key| holder.get_coverage(key).is_some();
        let first_keys =
            self.scheduler.take_first_announcements(max_count, now, rng, get_receiver_ids);
        let cycle_keys = self.scheduler.drain(now, rng, is_held, get_receiver_ids);
        if !cycle_keys.is_empty() {
            self.actions.push_back(Action::Cycle(cycle_keys.clone()));
        }
        for (keys, is_first) in [(first_keys, true), (cycle_keys, false)] {
            keys.iter().for_each(|key| self.outbox.begin_announcement(*key, is_first));
            self.actions.extend((!keys.is_empty()).then_some(Action::Locate(keys)));
        }
    }

    fn begin_batches(&mut self, holder: &dyn Holder, now: SystemTime) {
        while let Some((to, items)) = self.outbox.poll_batch(now) {
            // Coverage is read at send time, and keys that are no longer held are omitted.
            let mut batch = Batch { to, items: Vec::new(), entries: Vec::new() };
            for item in items {
                match holder.get_coverage(&item.key) {
                    Some(coverage) => {
                        batch.items.push(item);
                        batch.entries.push((item.key, coverage));
                    }
                    None => self.outbox.resolve_announcement(item.key),
                }
            }
            if batch.items.is_empty() {
                self.outbox.on_sent(batch.to.id(), 0, now);
            } else {
                let to = batch.to.clone();
                let request = self.deliveries.begin_delivery(batch, holder.get_local_peer());
                self.actions.push_back(Action::Send(to, request));
            }
        }
    }

    /// Applies the `result` of a batch, which lists the indices of the accepted items.
    fn end_batch(
        &mut self,
        Batch { to, items, .. }: Batch,
        result: Result<Vec<usize>, LinkError>,
        holder: &dyn Holder,
        now: SystemTime,
    ) {
        let (outbox, to, token_count) = (&mut self.outbox, to.id(), items.len());
        match result.inspect_err(|error| tracing::debug!(peer = %to, %error, "announcement failed"))
        {
            // A retry would be denied too.
            Err(LinkError::Refused(Refusal::Other(Reason::Denied))) => {
                items.into_iter().for_each(|item| outbox.resolve_announcement(item.key));
            }
            Ok(accepted) => {
                let is_local = to == holder.get_local_peer().id();
                for (index, item) in items.into_iter().enumerate() {
                    match accepted.binary_search(&index) {
                        // A record that only the local node stores does not count as announced.
                        Ok(_) if is_local => outbox.resolve_announcement(item.key),
                        Ok(_) => outbox.on_accepted(item),
                        Err(_) => outbox.schedule_retry(to, item, now),
                    }
                }
            }
            Err(error) if error.is_peer_unavailable() => {
                let mut keys = Vec::new();
                for item in items.into_iter().chain(outbox.take_queued_items(to)) {
                    if list_receiver_ids(holder, &item.key, self.fanout).contains(to) {
                        outbox.schedule_retry(to, item, now);
                    } else {
                        keys.push(item.key);
                    }
                }
                self.actions.extend((!keys.is_empty()).then_some(Action::Locate(keys)));
            }
            Err(_) => items.into_iter().for_each(|item| outbox.schedule_retry(to, item, now)),
        }
        outbox.on_sent(to, token_count, now);
    }

    /// Returns how many first announcements may start. It is 0 until half of `MAX_UNACCEPTED` is
    /// free, so a large burst starts in large steps, which keeps its lookups and packets full.
    fn compute_free_capacity(&self) -> usize {
        match self.outbox.count_unaccepted() {
            count if count > MAX_UNACCEPTED / 2 => 0,
            count => MAX_UNACCEPTED - count,
        }
    }
}

fn list_receiver_ids(holder: &dyn Holder, key: &Key, count: usize) -> Vec<NodeId> {
    holder.select_receivers(key, count).iter().map(|peer| *peer.id()).collect()
}
