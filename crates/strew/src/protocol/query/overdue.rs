//! Selects the requests that a query hedges after one round trip, before the link reports their peers as slow.
//!
//! If most requests are overdue, the cause is an overload rather than their peers, and hedged requests would
//! add to it. So each response that arrives in time permits one hedged request.

use std::{
    collections::{BTreeSet, VecDeque},
    time::{Duration, Instant},
};

use super::request::RequestId;

const MIN_TIMEOUT: Duration = Duration::from_millis(400);

/// The requests that may be hedged before any response has arrived.
const INITIAL_BUDGET: usize = 1;

#[derive(Default)]
pub(super) struct OverdueDetector {
    deadlines: BTreeSet<(Instant, RequestId)>,
    /// The overdue requests that the budget has not covered yet.
    overdue_ids: VecDeque<RequestId>,
    timely_count: usize,
    hedged_count: usize,
}

/// The time after which a request is overdue on paths of this `rtt`.
pub(super) fn compute_timeout(rtt: Duration, opens_connection: bool) -> Duration {
    MIN_TIMEOUT.max(rtt + rtt / 4) * (1 + u32::from(opens_connection))
}

impl OverdueDetector {
    pub(super) fn add_request(&mut self, id: RequestId, deadline: Instant) {
        self.deadlines.insert((deadline, id));
    }

    pub(super) fn record_timely_response(&mut self) {
        self.timely_count += 1;
    }

    pub(super) fn poll_timeout(&self) -> Option<Instant> {
        self.deadlines.first().map(|(deadline, _)| *deadline)
    }

    /// Returns the next request to hedge, among those that satisfy `is_pending`.
    pub(super) fn poll_request(
        &mut self,
        now: Instant,
        is_pending: impl Fn(&RequestId) -> bool,
    ) -> Option<RequestId> {
        let expired = self.deadlines.extract_if(..=(now, RequestId::MAX), |_| true);
        self.overdue_ids.extend(expired.map(|(_, id)| id));
        if self.hedged_count >= INITIAL_BUDGET + self.timely_count {
            return None;
        }
        let id = std::iter::from_fn(|| self.overdue_ids.pop_front()).find(is_pending)?;
        self.hedged_count += 1;
        Some(id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hedged_requests_are_limited_by_timely_responses() {
        let (mut detector, start) = (OverdueDetector::default(), Instant::now());
        let deadline = start + MIN_TIMEOUT;
        (0..16).for_each(|id| detector.add_request(id, deadline));
        let list_hedged = |detector: &mut OverdueDetector, now| {
            Vec::from_iter(std::iter::from_fn(|| detector.poll_request(now, |id| *id != 1)))
        };
        assert!(list_hedged(&mut detector, start).is_empty());
        assert_eq!(list_hedged(&mut detector, deadline), [0]);
        assert_eq!(detector.poll_timeout(), None);
        (0..2).for_each(|_| detector.record_timely_response());
        assert_eq!(list_hedged(&mut detector, deadline), [2, 3]);
    }
}
