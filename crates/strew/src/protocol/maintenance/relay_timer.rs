//! Schedules the warm-up of the connections to relays, for as long as the node subscribes through them.

use std::time::{Duration, Instant};

/// A warm-up starts this long after a subscription has ended, when those of other nodes have ended too.
const DELAY: Duration = Duration::from_secs(2);

const MIN_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(crate) struct RelayTimer {
    due: Option<Instant>,
    last_start: Option<Instant>,
}

impl RelayTimer {
    pub(crate) fn handle_subscription_end(&mut self, now: Instant) {
        if self.last_start.is_none_or(|start| now >= start + MIN_INTERVAL) {
            self.due.get_or_insert(now + DELAY);
        }
    }

    pub(crate) fn poll_timeout(&self) -> Option<Instant> {
        self.due
    }

    /// Returns whether to start a warm-up.
    pub(crate) fn handle_timeout(&mut self, now: Instant) -> bool {
        let start = self.due.take_if(|due| *due <= now);
        self.last_start = start.or(self.last_start);
        start.is_some()
    }
}
