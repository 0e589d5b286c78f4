//! Spaces packets at a rate.

use std::time::{Duration, Instant};

/// Timers are this coarse, so the bytes of this much idle time may be sent at once.
const MAX_BURST: Duration = Duration::from_millis(2);

#[derive(Clone, Copy, Debug, Default)]
pub(in crate::link) struct Pacer {
    /// When the bytes charged so far have been transmitted.
    busy_until: Option<Instant>,
}

impl Pacer {
    /// The time from which the next packet may be sent. It is never before `now`.
    pub(in crate::link) fn get_send_time(&self, now: Instant) -> Instant {
        self.busy_until.map_or(now, |busy_until| busy_until.max(now))
    }

    /// Charges `bytes` at `rate` bytes per second.
    pub(in crate::link) fn charge_bytes(&mut self, bytes: f64, rate: f64, now: Instant) {
        self.add_delay(Duration::from_secs_f64(bytes / rate), now);
    }

    /// Returns a part of an earlier charge, as far as it still delays packets.
    pub(super) fn refund_bytes(&mut self, bytes: f64, rate: f64, now: Instant) {
        let refund = Duration::from_secs_f64(bytes / rate);
        self.busy_until = self.busy_until.map(|time| time - refund.min(time - now));
    }

    pub(super) fn add_delay(&mut self, delay: Duration, now: Instant) {
        let earliest = now.checked_sub(MAX_BURST).unwrap_or(now);
        self.busy_until = Some(self.busy_until.map_or(now, |time| time.max(earliest)) + delay);
    }
}
