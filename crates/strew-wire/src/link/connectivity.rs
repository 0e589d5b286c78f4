//! Distinguishes a dead peer from an outage of this node. No I/O.
//!
//! Both appear as timeouts. A peer is reported dead only if other peers kept responding during its
//! last attempts. The scheduler sends keepalives meanwhile if there is no other traffic.

use std::time::{Duration, Instant};

/// The time between keepalives while a peer is stalled.
pub(super) const KEEPALIVE_INTERVAL: Duration = Duration::from_millis(250);

/// A longer time without any response may have been an outage.
const MAX_RESPONSE_GAP: Duration = Duration::from_secs(1);

/// Covers the last attempt, which discv5 times out after 1 s, and half of the one before it.
const MIN_ONLINE_TIME: Duration = Duration::from_millis(1500);

#[derive(Debug, Default)]
pub(super) struct Connectivity {
    /// The first and the last response of the latest period without a gap.
    online_period: Option<(Instant, Instant)>,
}

impl Connectivity {
    pub(super) fn record_response(&mut self, now: Instant) {
        self.online_period = Some((self.get_online_start(now).unwrap_or(now), now));
    }

    /// Whether timeouts that end `now` are caused by the peer.
    pub(super) fn confirms_timeout(&self, now: Instant) -> bool {
        self.get_online_start(now).is_some_and(|start| now >= start + MIN_ONLINE_TIME)
    }

    pub(super) fn get_online_period(&self) -> Option<(Instant, Instant)> {
        self.online_period
    }

    pub(super) fn needs_keepalive(&self, now: Instant) -> bool {
        self.online_period.is_none_or(|(_, last)| now >= last + KEEPALIVE_INTERVAL / 2)
    }

    fn get_online_start(&self, now: Instant) -> Option<Instant> {
        let (start, last) = self.online_period?;
        (now <= last + MAX_RESPONSE_GAP).then_some(start)
    }
}
