//! Schedules the refreshes and the trimming of the view.

use std::time::{Duration, Instant};

use rand::{Rng, RngExt};

use crate::protocol::{
    operation::{Discovery, RefreshOperation},
    query::SEARCH_WIDTH,
    view::View,
};

/// The interval at which the view is trimmed if `Config::refresh` is `None`.
const TRIM_INTERVAL: Duration = Duration::from_secs(300);

/// The interval at which a node with few peers checks for new ones.
const PEER_POLL_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) struct RefreshTimer {
    interval: Option<Duration>,
    /// The delay after the next refresh that finds few peers. It doubles each time.
    retry_delay: Duration,
    /// Whether the ENR has changed since the last refresh began.
    has_new_record: bool,
    state: State,
}

enum State {
    /// The first refresh with the current ENR is due at this time.
    Joining(Instant),
    Refreshing,
    /// The next refresh, or without an interval the next trim, is due at this time.
    Waiting(Instant),
    /// As `Waiting`, but a new peer starts the refresh early. A peer that contacts a node with few
    /// peers may know the rest of the network.
    WaitingForPeers {
        due: Instant,
        next_check: Instant,
        live_count: usize,
    },
}

impl RefreshTimer {
    pub(crate) fn new(interval: Option<Duration>, now: Instant) -> Self {
        let state = match interval {
            Some(_) => State::Joining(now),
            None => State::Waiting(now + TRIM_INTERVAL),
        };
        Self { interval, retry_delay: PEER_POLL_INTERVAL, has_new_record: false, state }
    }

    /// Starts a refresh as soon as possible, which sends the new ENR to the closest peers.
    pub(crate) fn handle_new_record(&mut self, now: Instant) {
        self.has_new_record = self.interval.is_some();
        if self.has_new_record && !matches!(self.state, State::Refreshing) {
            self.state = State::Joining(now);
        }
    }

    /// Whether a refresh runs or is due at once.
    pub(crate) fn is_busy(&self) -> bool {
        matches!(self.state, State::Joining(_) | State::Refreshing)
    }

    pub(crate) fn poll_timeout(&self) -> Option<Instant> {
        match self.state {
            State::Joining(due) | State::Waiting(due) => Some(due),
            State::WaitingForPeers { due, next_check, .. } => Some(due.min(next_check)),
            State::Refreshing => None,
        }
    }

    /// Returns the refresh to start, which [`Self::end_refresh`] must follow.
    pub(crate) fn handle_timeout(
        &mut self,
        view: &mut View,
        now: Instant,
    ) -> Option<RefreshOperation> {
        self.poll_timeout().filter(|timeout| *timeout <= now)?;
        let discovery = match &mut self.state {
            _ if self.interval.is_none() => {
                view.trim(now);
                self.state = State::Waiting(now + TRIM_INTERVAL);
                return None;
            }
            State::WaitingForPeers { due, next_check, live_count } if now < *due => {
                *next_check = now + PEER_POLL_INTERVAL;
                if view.count_live_peers() <= *live_count {
                    return None;
                }
                Discovery::Never
            }
            State::Joining(_) => Discovery::Joining,
            _ => Discovery::Always,
        };
        (self.state, self.has_new_record) = (State::Refreshing, false);
        Some(RefreshOperation::new(discovery, now))
    }

    pub(crate) fn end_refresh(&mut self, view: &mut View, rng: &mut impl Rng, now: Instant) {
        let (live_count, interval) = (view.count_live_peers(), self.interval.unwrap_or_default());
        view.trim(now);
        // An interval beyond the range of `Instant` is shortened to a year.
        let max_delay = Duration::from_hours(365 * 24);
        let mut draw_due_time =
            |delay: Duration| now + delay.min(max_delay).mul_f64(rng.random_range(0.75..1.0));
        if self.has_new_record {
            self.state = State::Joining(now);
        } else if live_count < SEARCH_WIDTH {
            let (due, next_check) = (draw_due_time(self.retry_delay), now + PEER_POLL_INTERVAL);
            self.state = State::WaitingForPeers { due, next_check, live_count };
            self.retry_delay = interval.min(self.retry_delay.saturating_mul(2));
        } else {
            self.state = State::Waiting(draw_due_time(interval));
            self.retry_delay = PEER_POLL_INTERVAL;
        }
    }
}
