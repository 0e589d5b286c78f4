//! The life cycle of a query: its events, their verification, and its deadlines.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use super::{
    batcher::Capacity,
    context::{Context, QueryKind},
    event::QueryEvent,
    handler::QueryHandler,
    key_table::KeyTable,
    lookup::{Lookup, Transmit},
    replication::select_replication,
};
use crate::{
    protocol::{
        job::{Job, JobResult},
        view::View,
    },
    types::progress::Progress,
};

/// The maximum number of events that are applied together. A get verifies their values in one job.
const EVENT_BATCH_SIZE: usize = 256;

/// The maximum number of passes that replace misplaced replicas.
const MAX_REPLACEMENT_PASSES: usize = 3;

/// Slow peers are skipped during the last third of the timeout, or this duration if it is shorter.
const MAX_SOFT_DEADLINE_MARGIN: Duration = Duration::from_secs(2);

/// A query ends once none of its requests and packets has been answered for this long, unless they
/// wait for this node's own link.
const STALL_TIMEOUT: Duration = Duration::from_secs(60);

/// The last keys of a query get at least this long, which covers a delay by a disk or a scheduler.
const MIN_TAIL_TIME: Duration = Duration::from_millis(50);

/// A link that retransmits a larger share of its packets is overflowing its own queue.
const MAX_RANDOM_RETRANSMISSION_SHARE: f32 = 0.15;

/// Returns the time before `deadline` from which slow peers are skipped.
pub(crate) fn compute_soft_deadline(deadline: Instant, now: Instant) -> Instant {
    deadline - MAX_SOFT_DEADLINE_MARGIN.min(deadline.saturating_duration_since(now) / 3)
}

/// The result of polling a query.
pub(crate) enum QueryStatus {
    /// It has more to do without another input.
    Ready,
    /// It waits for an event, a job result or its timeout.
    Waiting,
    /// It waits for the result of this job.
    Verifying(Job),
    /// Every key has a result, or the deadline has passed.
    Finished,
}

pub(crate) struct Query<H: QueryHandler + ?Sized = dyn QueryHandler> {
    kind: QueryKind,
    lookup: Lookup,
    events: VecDeque<QueryEvent>,
    /// The number of leading `events` that the handler has inspected.
    inspected_count: usize,
    is_verifying: bool,
    start: Instant,
    deadline: Option<Instant>,
    soft_deadline: Option<Instant>,
    /// If the query does not wait for its last keys: when it began, and when they are late.
    tail: Option<(Instant, Option<Instant>)>,
    progress: Progress,
    /// The lowest number of open keys so far, up to which `progress` has been advanced.
    min_open_key_count: usize,
    replacement_pass_count: usize,
    forwards_replicas: bool,
    /// When the query last made progress, and its undelivered packets at that time.
    last_progress: (Instant, usize),
    pub(crate) handler: H,
}

impl<H: QueryHandler> Query<H> {
    /// Peers that were marked dead before `start` may be queried again.
    pub(crate) fn new(kind: QueryKind, keys: KeyTable, handler: H, start: Instant) -> Self {
        Self {
            kind,
            min_open_key_count: keys.count_keys(),
            lookup: Lookup::new(keys),
            events: VecDeque::new(),
            inspected_count: 0,
            is_verifying: false,
            start,
            deadline: None,
            soft_deadline: None,
            tail: None,
            progress: Progress::default(),
            replacement_pass_count: 0,
            forwards_replicas: false,
            last_progress: (start, 0),
            handler,
        }
    }

    /// Counts the keys in `progress` as they get a result.
    pub(crate) fn with_progress(self, progress: Progress) -> Self {
        Self { progress, ..self }
    }

    pub(crate) fn with_tail_skipped(self, skips_tail: bool) -> Self {
        Self { tail: skips_tail.then_some((self.start, None)), ..self }
    }

    /// Replaces the keys with as many others, before the query has started.
    pub(crate) fn replace_keys(&mut self, keys: KeyTable) {
        self.lookup.router.keys = keys;
    }

    pub(crate) fn get_keys(&self) -> &KeyTable {
        &self.lookup.router.keys
    }

    pub(crate) fn into_parts(self) -> (KeyTable, H) {
        (self.lookup.router.keys, self.handler)
    }
}

impl Query {
    pub(crate) fn get_kind(&self) -> QueryKind {
        self.kind
    }

    /// Called before the first [`Self::poll_transmits`].
    pub(crate) fn begin_routing(&mut self, view: &View, deadline: Option<Instant>, now: Instant) {
        (self.deadline, self.last_progress) = (deadline, (now, 0));
        self.soft_deadline = deadline.map(|deadline| compute_soft_deadline(deadline, now));
        self.tail = self.tail.map(|_| (now, None));
        self.lookup.router.initial_view_version = Some(view.get_version());
    }

    pub(crate) fn handle_event(&mut self, event: QueryEvent) {
        self.events.push_back(event);
    }

    pub(crate) fn handle_job_result(&mut self, result: JobResult) {
        self.handler.handle_job_result(result);
        self.is_verifying = false;
    }

    pub(crate) fn poll_timeout(&self, now: Instant) -> Option<Instant> {
        let lookup_timeout = self.lookup.poll_timeout(now).filter(|_| !self.is_verifying);
        let stall_timeout = self.last_progress.0 + STALL_TIMEOUT;
        [
            self.soft_deadline.or(self.deadline),
            lookup_timeout,
            self.tail.and_then(|(_, end)| end).filter(|_| !self.is_verifying),
            Some(stall_timeout),
        ]
        .into_iter()
        .flatten()
        .min()
    }

    /// Applies one batch of events, and emits the requests that `capacity` allows.
    pub(crate) fn poll_transmits(
        &mut self,
        view: &mut View,
        capacity: &Capacity,
        now: Instant,
        emit: &mut dyn FnMut(Transmit),
    ) -> QueryStatus {
        if self.deadline.is_some_and(|deadline| deadline <= now) || self.detect_stall(capacity, now)
        {
            return QueryStatus::Finished;
        }
        if self.soft_deadline.take_if(|deadline| *deadline <= now).is_some() {
            let context = Context::new(view, &self.handler, self.kind, self.start, now);
            self.lookup
                .skip_slow_peers(&Context { forwards_replicas: self.forwards_replicas, ..context });
        }
        if self.is_verifying {
            return QueryStatus::Waiting;
        }
        if let Some(job) = self.inspect_events() {
            self.is_verifying = true;
            return QueryStatus::Verifying(job);
        }
        // The view is updated from all events first, so that every key is routed with all new
        // records.
        let events = self.events.drain(..std::mem::take(&mut self.inspected_count));
        let record = |event| self.lookup.record_event(event, &mut self.handler, view, now);
        let updates = Vec::from_iter(events.filter_map(record));
        let mut context = Context::new(view, &self.handler, self.kind, self.start, now);
        context.rtt = capacity.link.rtt;
        let key_count = self.lookup.router.keys.count_keys();
        select_replication(&mut context, &capacity.link, key_count, self.forwards_replicas);
        if std::mem::replace(&mut self.forwards_replicas, context.forwards_replicas)
            != context.forwards_replicas
        {
            tracing::debug!(context.forwards_replicas, ?capacity.link, "replication changes");
            self.lookup.router.reroute_unsent_keys(&context);
        }
        updates.into_iter().for_each(|update| self.lookup.apply_update(&context, update));
        self.lookup.check_for_overdue_requests(now);
        // On a saturated link, the delay is likely its own, and more requests would add to it. But a
        // first replica that is lost has to be sent again anyway, and all other replicas wait for it.
        let is_overflowing = capacity.link.retransmission_share > MAX_RANDOM_RETRANSMISSION_SHARE;
        if !capacity.link.is_saturated || (context.has_large_values() && !is_overflowing) {
            self.lookup.hedge_slow_peers(&context, capacity.link.is_saturated);
        }
        // A get hedges instead, and needs a response from every close peer to report a miss.
        if !matches!(self.kind, QueryKind::Get(_)) {
            self.lookup.check_for_lag(&context, capacity);
        }

        while !self.handler.should_stop() {
            let has_more = self.lookup.poll_transmits(&context, capacity, emit);
            let open_key_count = self.lookup.router.keys.count_open_keys();
            self.progress.advance(self.min_open_key_count.saturating_sub(open_key_count));
            self.min_open_key_count = self.min_open_key_count.min(open_key_count);
            if open_key_count > 0 {
                if detect_late_tail(&mut self.tail, &self.lookup.router.keys, capacity, now)
                    && self.events.is_empty()
                {
                    break;
                }
                let is_ready = has_more || !self.events.is_empty();
                return if is_ready { QueryStatus::Ready } else { QueryStatus::Waiting };
            }
            self.replacement_pass_count += 1;
            if self.replacement_pass_count > MAX_REPLACEMENT_PASSES
                || !self.lookup.router.replace_misplaced_replicas(&context)
            {
                break;
            }
        }
        QueryStatus::Finished
    }

    /// Returns whether [`STALL_TIMEOUT`] has passed without progress.
    fn detect_stall(&mut self, capacity: &Capacity, now: Instant) -> bool {
        let has_events = !self.is_verifying && !self.events.is_empty();
        let is_queued = capacity.undelivered > 0 && capacity.link.is_saturated;
        if has_events || is_queued || capacity.undelivered != self.last_progress.1 {
            self.last_progress = (now, capacity.undelivered);
        }
        let is_stalled = now >= self.last_progress.0 + STALL_TIMEOUT;
        for request in is_stalled.then(|| self.lookup.iter_requests()).into_iter().flatten() {
            tracing::warn!(peer = %request.peer.id(), "a request made no progress for {STALL_TIMEOUT:?}");
            self.handler.on_stall(request);
        }
        is_stalled
    }

    /// Starts the next batch of events unless one is pending, and returns the job that verifies it.
    fn inspect_events(&mut self) -> Option<Job> {
        if self.inspected_count > 0 {
            return None;
        }
        self.inspected_count = self.events.len().min(EVENT_BATCH_SIZE);
        for event in self.events.range(..self.inspected_count) {
            if let QueryEvent::Response { id, answer, .. } = event
                && let Some(request) = self.lookup.get_request(*id)
            {
                self.handler.inspect_response(request, &self.lookup.router.keys, answer);
            }
        }
        self.handler.poll_job()
    }
}

/// Once half of the keys have a result, the others are late if they take twice the time that the rate
/// so far predicts, plus a handshake. Time in which the node's own link is saturated does not count.
fn detect_late_tail(
    tail: &mut Option<(Instant, Option<Instant>)>,
    keys: &KeyTable,
    capacity: &Capacity,
    now: Instant,
) -> bool {
    let Some((start, end)) = tail else { return false };
    let (open_count, done_count) =
        (keys.count_open_keys(), keys.count_keys() - keys.count_open_keys());
    if capacity.link.is_saturated || done_count < open_count {
        *end = None;
        return false;
    }
    let remaining = (now - *start).mul_f32(2.0 * open_count as f32 / done_count as f32);
    let new_end = now + remaining + 3 * capacity.link.rtt + MIN_TAIL_TIME;
    *end.insert(end.map_or(new_end, |end| end.min(new_end))) <= now
}
