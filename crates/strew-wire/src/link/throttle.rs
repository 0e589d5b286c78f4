//! The operator's limits on the bytes of both directions, as they apply to inbound requests. No I/O.
//!
//! A reply is delayed until both limits have room for it, which slows its requester down. The node's
//! own requests are paced separately, and take precedence.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use super::congestion::{Bytes, Pacer};

/// A longer delay would approach discv5's timeout, so the request is refused as busy instead.
const MAX_REPLY_DELAY: Duration = Duration::from_millis(400);

pub(super) struct Throttle<R> {
    /// The limits of the uplink and of the downlink, in bytes per second.
    max_rates: [Option<f64>; 2],
    pacers: [Pacer; 2],
    /// In the order of their send times.
    replies: VecDeque<(Instant, R)>,
}

impl<R> Throttle<R> {
    pub(super) fn new(max_rates: [Option<f64>; 2]) -> Self {
        Self { max_rates, pacers: Default::default(), replies: VecDeque::new() }
    }

    pub(super) fn charge_bytes(&mut self, bytes: Bytes, now: Instant) {
        for ((pacer, rate), bytes) in self.pacers.iter_mut().zip(self.max_rates).zip(bytes) {
            rate.inspect(|rate| pacer.charge_bytes(bytes.into(), *rate, now));
        }
    }

    /// Returns the time to wait if the backlog is too long to serve another frame.
    pub(super) fn check_backlog(&self, now: Instant) -> Result<(), Duration> {
        match self.get_send_time(now) - now {
            delay if delay > MAX_REPLY_DELAY => Err(delay - MAX_REPLY_DELAY / 2),
            _ => Ok(()),
        }
    }

    pub(super) fn enqueue_reply(&mut self, reply: R, bytes: Bytes, now: Instant) {
        self.replies.push_back((self.get_send_time(now), reply));
        self.charge_bytes(bytes, now);
    }

    pub(super) fn poll_reply(&mut self, now: Instant) -> Option<R> {
        self.replies.pop_front_if(|(time, _)| *time <= now).map(|(_, reply)| reply)
    }

    pub(super) fn poll_timeout(&self) -> Option<Instant> {
        self.replies.front().map(|(time, _)| *time)
    }

    fn get_send_time(&self, now: Instant) -> Instant {
        self.pacers[0].get_send_time(now).max(self.pacers[1].get_send_time(now))
    }
}
