//! Receives samples that may not have been put yet, as their holders get them.
//!
//! A subscriber asks one relay per key, which in turn subscribes at the holders. One holder pushes the
//! value, and the others announce it. If an announced value does not arrive, it is requested from the
//! announcer. If a relay fails, its subscriber turns to the holders itself. So it does at once for values of
//! one packet, which cost a holder no more than a subscription does.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use strew_wire::{
    Key, NodeId,
    budget::RESPONSE_CHUNK,
    clock,
    message::{Answer, Found, Get, Hints, OFFSET, Request, list},
};
use tokio::time::sleep_until;

use super::{
    get::get_samples,
    local::{LocalValue, read_local_values},
};
use crate::{
    deadline::compute_deadline,
    driver::{Arrival, Handle, verify_fetched_samples},
    protocol::{
        job::Sample,
        operation::{SubscribeOperation, Upstream},
        query::compute_soft_deadline,
        subscriptions::MAX_SUBSCRIPTION,
    },
    types::{
        get::{GetError, GetOptions},
        progress::Progress,
    },
    validator::Validity,
};

/// The selected holder may get a value this much later than another, and queue it behind others.
const HEDGE_DELAY: Duration = Duration::from_millis(400);

/// The announcers of one key that are asked for it.
const MAX_HEDGES: usize = 8;

/// Once half of the samples have arrived, the others are late after this many mean gaps between them.
const MAX_GAP_FACTOR: u32 = 6;

/// The minimum gap is `HEDGE_DELAY` for each such number of nodes. A shorter one would have all subscribers
/// of the sample that is published last subscribe at its holders.
const NODES_PER_HEDGE_DELAY: f32 = 1000.0;

/// After this long without a sample, the holders are asked to announce the missing ones.
const MAX_SILENCE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Role {
    Subscriber,
    /// It subscribes at the holders, and does not search for what is missing at the end.
    Relay,
}

/// The result of a subtask.
enum Update {
    Verified(Vec<Sample>),
    Arrived(Option<Arrival>),
    /// These keys have no subscription there.
    Refused((Upstream, Vec<Key>)),
    RelaysLate(Upstream),
    HedgeDue(Key, NodeId),
    SearchDue,
    SubscriptionsEnded,
    /// The last search has returned these samples.
    Searched(Vec<Sample>),
}

/// The announcers that a missing key is requested from, and the time of the last request.
#[derive(Default)]
struct Hedges(Vec<NodeId>, Option<Instant>);

#[derive(Clone, Copy)]
struct Context<'a> {
    handle: &'a Handle,
    options: &'a GetOptions,
    subscription_end: Instant,
    /// The end of `GetOptions::wait`, or the soft deadline if that is earlier.
    wait_end: Instant,
    deadline: Option<Instant>,
}

struct Receiver<'a> {
    context: Context<'a>,
    missing: BTreeMap<Key, Hedges>,
    found_count: usize,
    /// When the first sample arrived and the last, or both the start.
    arrival_times: (Instant, Instant),
    min_gap: Duration,
    /// Whether only relays have been asked for some keys.
    depends_on_relays: bool,
    tasks: FuturesUnordered<BoxFuture<'a, Result<Update, GetError>>>,
}

/// Calls `emit` once for each distinct key whose sample is found.
pub(crate) async fn receive_samples(
    handle: &Handle,
    role: Role,
    keys: Vec<Key>,
    options: &GetOptions,
    mut emit: impl FnMut(Sample),
) -> Result<(), GetError> {
    handle.get_config().find_validator(options.kind).ok_or(GetError::UnknownKind(options.kind))?;
    let (start, deadline) = (clock::now(), compute_deadline(options.timeout));
    let soft_deadline = deadline.map(|deadline| compute_soft_deadline(deadline, start));
    let wait_end = start.checked_add(options.wait).into_iter().chain(soft_deadline).min();
    let wait_end = wait_end.unwrap_or(start + MAX_SUBSCRIPTION);
    let subscription_end = start + options.wait.min(MAX_SUBSCRIPTION);
    let subscription_end = subscription_end.min(deadline.unwrap_or(subscription_end));
    let context = Context { handle, options, subscription_end, wait_end, deadline };
    let uses_relays =
        role == Role::Subscriber && options.size.is_none_or(|size| size > RESPONSE_CHUNK);
    let missing = BTreeMap::from_iter(keys.into_iter().map(|key| (key, Hedges::default())));
    options.progress.add_to_total(missing.len() as u64);
    let network_size =
        if uses_relays { handle.lock_state().view.estimate_network_size() } else { 0 };
    let min_gap = HEDGE_DELAY.mul_f32(network_size as f32 / NODES_PER_HEDGE_DELAY);
    let mut receiver = Receiver {
        context,
        missing,
        found_count: 0,
        arrival_times: (start, start),
        min_gap: min_gap.clamp(HEDGE_DELAY, MAX_SILENCE),
        depends_on_relays: uses_relays,
        tasks: FuturesUnordered::new(),
    };
    let mut inbox = handle.get_inboxes().open_inbox(&receiver.list_missing_keys());
    receiver.add_task(context.read_stored_values(receiver.list_missing_keys()), Update::Verified);
    let upstream = if uses_relays { Upstream::Relay } else { Upstream::Holders };
    receiver.subscribe_to_keys(upstream, receiver.list_missing_keys());
    receiver.add_timer(subscription_end, Update::SubscriptionsEnded);
    let (mut is_subscribed, mut needs_search) = (true, role == Role::Subscriber);
    if needs_search {
        receiver.add_timer(wait_end.min(subscription_end), Update::SearchDue);
    }

    let mut arrivals = Vec::new();
    while !receiver.missing.is_empty() && (is_subscribed || needs_search) {
        let (late_time, fallback) = receiver.plan_fallback();
        let update = tokio::select! {
            biased;
            Some(result) = receiver.tasks.next() => result?,
            _ = inbox.arrivals.recv_many(&mut arrivals, usize::MAX) => Update::Arrived(None),
            () = sleep_until(late_time.into()), if receiver.depends_on_relays => Update::RelaysLate(fallback),
        };
        needs_search &= !matches!(update, Update::Searched(_));
        match update {
            Update::Verified(samples) | Update::Searched(samples) => {
                for sample in samples.into_iter().filter(|(key, _)| receiver.record_sample(key)) {
                    tracing::trace!(key = %sample.0, ?role, "sample arrived");
                    options.progress.advance(1);
                    emit(sample);
                }
            }
            Update::Arrived(arrival) => receiver.handle_arrivals(arrivals.drain(..).chain(arrival)),
            Update::Refused((upstream, mut keys)) => {
                keys.retain(|key| receiver.missing.contains_key(key));
                match upstream {
                    _ if keys.is_empty() => {}
                    Upstream::Relay => receiver.subscribe_to_keys(Upstream::Holders, keys),
                    _ => receiver.add_task(context.poll_values(keys), Update::Verified),
                }
            }
            Update::RelaysLate(upstream) => {
                receiver.depends_on_relays = false;
                if upstream == Upstream::Holders {
                    // The holders may need handshakes, and another relay does not.
                    receiver.subscribe_to_keys(Upstream::Relay, receiver.list_missing_keys());
                }
                receiver.subscribe_to_keys(upstream, receiver.list_missing_keys());
            }
            Update::HedgeDue(key, peer) if receiver.missing.contains_key(&key) => {
                tracing::trace!(%key, %peer, "requesting an announced sample");
                receiver.add_task(context.request_value(key, peer).map(Ok), Update::Arrived);
            }
            Update::HedgeDue(..) => {}
            Update::SubscriptionsEnded => is_subscribed = false,
            Update::SearchDue => {
                receiver.depends_on_relays = false;
                receiver
                    .add_task(context.poll_values(receiver.list_missing_keys()), Update::Searched);
            }
        }
    }
    if uses_relays {
        handle.update_state(|state| state.relay_timer.handle_subscription_end(clock::now()));
    }
    Ok(())
}

impl<'a> Receiver<'a> {
    fn list_missing_keys(&self) -> Vec<Key> {
        self.missing.keys().copied().collect()
    }

    fn add_task<T: 'a>(
        &mut self,
        task: impl Future<Output = Result<T, GetError>> + Send + 'a,
        convert: fn(T) -> Update,
    ) {
        self.tasks.push(task.map(move |result| result.map(convert)).boxed());
    }

    fn add_timer(&mut self, time: Instant, update: Update) {
        self.tasks.push(sleep_until(time.into()).map(|()| Ok(update)).boxed());
    }

    fn subscribe_to_keys(&mut self, upstream: Upstream, keys: Vec<Key>) {
        let Context { handle, options, subscription_end, .. } = self.context;
        tracing::trace!(?upstream, key_count = keys.len(), "subscribing");
        let operation =
            SubscribeOperation::new(upstream, options.kind, &keys, subscription_end, clock::now());
        let subscribe = handle.run_operation(operation);
        self.add_task(
            subscribe.map(move |done| Ok((upstream, done.list_refused_keys()))),
            Update::Refused,
        );
    }

    /// Returns whether the sample was missing.
    fn record_sample(&mut self, key: &Key) -> bool {
        let was_missing = self.missing.remove(key).is_some();
        if was_missing {
            let (first, now) = (self.arrival_times.0, clock::now());
            self.arrival_times = (if self.found_count == 0 { now } else { first }, now);
            self.found_count += 1;
        }
        was_missing
    }

    /// When to stop relying on the relays if no further sample arrives, and whom to ask then.
    fn plan_fallback(&self) -> (Instant, Upstream) {
        let (first, last) = self.arrival_times;
        if self.found_count < self.missing.len() {
            return (last + MAX_SILENCE, Upstream::Announcers);
        }
        let max_gap = (last - first) * MAX_GAP_FACTOR / self.found_count as u32;
        (last + max_gap.max(self.min_gap), Upstream::Holders)
    }

    fn handle_arrivals(&mut self, arrivals: impl Iterator<Item = Arrival>) {
        let (context, now) = (self.context, clock::now());
        let (mut samples, mut senders, mut stored_keys) = (Vec::new(), Vec::new(), Vec::new());
        for Arrival { sender, key, value } in arrivals {
            let Some(Hedges(announcers, last_time)) = self.missing.get_mut(&key) else { continue };
            let Some(sender) = sender else {
                stored_keys.push(key);
                continue;
            };
            if let Some(value) = value {
                samples.push((key, value));
                senders.push(sender);
            } else if announcers.len() < MAX_HEDGES && !announcers.contains(&sender) {
                announcers.push(sender);
                let time = *last_time.insert(last_time.unwrap_or(now).max(now) + HEDGE_DELAY);
                self.add_timer(time, Update::HedgeDue(key, sender));
            }
        }
        if !samples.is_empty() {
            self.add_task(context.verify_samples(samples, senders).map(Ok), Update::Verified);
        }
        if !stored_keys.is_empty() {
            self.add_task(context.read_stored_values(stored_keys), Update::Verified);
        }
    }
}

impl Context<'_> {
    async fn read_stored_values(self, keys: Vec<Key>) -> Result<Vec<Sample>, GetError> {
        let GetOptions { kind, max_bytes, .. } = *self.options;
        let validator =
            self.handle.get_config().find_validator(kind).ok_or(GetError::UnknownKind(kind))?;
        let values = read_local_values(self.handle, &keys, validator, max_bytes).await?;
        let keep_valid = |(key, value)| match value {
            LocalValue::Valid(value) => Some((key, value)),
            _ => None,
        };
        Ok(keys.into_iter().zip(values).filter_map(keep_valid).collect())
    }

    /// Returns the valid samples.
    async fn verify_samples(self, samples: Vec<Sample>, senders: Vec<NodeId>) -> Vec<Sample> {
        let (config, kind) = (self.handle.get_config(), self.options.kind);
        let events = self.handle.get_event_bus();
        let validities =
            verify_fetched_samples(config, events, kind, &samples, senders, false).await;
        let results = samples.into_iter().zip(validities);
        results
            .filter_map(|(sample, validity)| (validity == Validity::Valid).then_some(sample))
            .collect()
    }

    async fn request_value(self, key: Key, sender: NodeId) -> Option<Arrival> {
        let peer = self.handle.lock_state().view.get(&sender)?.peer.clone();
        let size = Found::base(1) + OFFSET + self.options.size.unwrap_or(0);
        let get = Get { among: 1, limit: 0, hints: Hints::default(), keys: list([key]) };
        let mut flow = self.handle.link.open_flow();
        flow.send((), &peer, Request::Get(get).encode(), size);
        let response = flow.wait_for_response().await.ok()?;
        let Answer::Found(found) = Answer::decode(&response)? else { return None };
        Some(Arrival {
            sender: Some(sender),
            key,
            value: Some(Bytes::clone(found.values.first()?)),
        })
    }

    /// Runs an ordinary get for the rest of the waiting time.
    async fn poll_values(self, keys: Vec<Key>) -> Result<Vec<Sample>, GetError> {
        let (wait, progress) =
            (self.wait_end.saturating_duration_since(clock::now()), Progress::default());
        let options = GetOptions { wait, progress, ..self.options.clone() };
        let retrievals = get_samples(self.handle, &keys, &options, self.deadline).await?.retrievals;
        let results = keys.into_iter().zip(retrievals);
        Ok(results.filter_map(|(key, retrieval)| Some((key, retrieval.value()?.clone()))).collect())
    }
}
