//! Schedules the removal of expired samples, whether or not new ones arrive.

use std::time::{Duration, SystemTime};

/// The minimum interval between two removals, each of which may read the whole store.
const MIN_INTERVAL: Duration = Duration::from_secs(10);

/// A lease includes its last second.
const LEASE_RESOLUTION: Duration = Duration::from_secs(1);

pub(crate) struct ExpiryTimer {
    /// The earliest time at which a sample may expire.
    next_expiry: Option<SystemTime>,
    /// The earliest start of the next removal, or `None` while one is running.
    earliest_removal: Option<SystemTime>,
}

/// The first removal is due immediately.
impl Default for ExpiryTimer {
    fn default() -> Self {
        let past = Some(SystemTime::UNIX_EPOCH);
        Self { next_expiry: past, earliest_removal: past }
    }
}

impl ExpiryTimer {
    /// Requests a removal for samples that may expire at `until`.
    pub(crate) fn schedule_removal(&mut self, until: SystemTime) {
        self.next_expiry = Some(self.next_expiry.map_or(until, |next| next.min(until)));
    }

    pub(crate) fn poll_timeout(&self) -> Option<SystemTime> {
        Some(self.earliest_removal?.max(self.next_expiry? + LEASE_RESOLUTION))
    }

    /// Returns whether to start a removal, which [`Self::end_removal`] must follow.
    pub(crate) fn begin_removal(&mut self, now: SystemTime) -> bool {
        let is_due = self.poll_timeout().is_some_and(|timeout| timeout <= now);
        if is_due {
            (self.next_expiry, self.earliest_removal) = (None, None);
        }
        is_due
    }

    pub(crate) fn end_removal(&mut self, now: SystemTime) {
        self.earliest_removal = Some(now + MIN_INTERVAL);
    }
}
