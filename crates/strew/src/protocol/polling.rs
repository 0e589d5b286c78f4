//! Schedules the rounds of a get that waits for samples which may not have been stored yet.

use std::time::{Duration, Instant};

use super::query::compute_soft_deadline;

/// The number of closest nodes to query in successive rounds, repeated cyclically. The closest node
/// is usually sufficient, and thousands of samplers must not overload the nodes during the put that
/// they wait for.
const ROUND_WIDTHS: [usize; 3] = [1, 1, 4];

/// The minimum and the maximum delay between rounds. The delay doubles after each round.
const POLL_DELAY_RANGE: (Duration, Duration) =
    (Duration::from_millis(100), Duration::from_millis(500));

/// The initial timeout of a round, which bounds the delay that a dead peer causes. It doubles after
/// each round that times out, for values that take longer to transfer.
const INITIAL_ROUND_TIMEOUT: Duration = Duration::from_millis(1500);

pub(crate) struct PollSchedule {
    /// When polling ends, and the full search starts.
    end: Option<Instant>,
    round_count: usize,
    round_timeout: Duration,
    delay: Duration,
}

pub(crate) struct Round {
    /// The number of closest nodes to query.
    pub(crate) width: usize,
    pub(crate) deadline: Instant,
    start: Instant,
}

impl PollSchedule {
    /// Polls for the duration `wait`, but leaves time for the full search before `deadline`.
    pub(crate) fn new(wait: Duration, deadline: Option<Instant>, now: Instant) -> Self {
        let soft_deadline = deadline.map(|deadline| compute_soft_deadline(deadline, now));
        Self {
            end: now.checked_add(wait).into_iter().chain(soft_deadline).min(),
            round_count: 0,
            round_timeout: INITIAL_ROUND_TIMEOUT,
            delay: POLL_DELAY_RANGE.0,
        }
    }

    /// Returns `None` once polling has ended.
    pub(crate) fn begin_round(&mut self, now: Instant) -> Option<Round> {
        let width = ROUND_WIDTHS[self.round_count % ROUND_WIDTHS.len()];
        self.round_count += 1;
        let deadline = self.clamp_to_end(now + self.round_timeout);
        (deadline > now).then_some(Round { width, deadline, start: now })
    }

    /// Returns when to begin the next round.
    pub(crate) fn end_round(&mut self, round: &Round, now: Instant) -> Instant {
        if now >= round.start + self.round_timeout {
            self.round_timeout *= 2;
        }
        let next_start = self.clamp_to_end(now + self.delay);
        self.delay = POLL_DELAY_RANGE.1.min(2 * self.delay);
        next_start
    }

    fn clamp_to_end(&self, time: Instant) -> Instant {
        self.end.map_or(time, |end| end.min(time))
    }
}
