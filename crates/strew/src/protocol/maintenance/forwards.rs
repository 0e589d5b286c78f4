//! The requests that forward values to their other holders.

use std::collections::VecDeque;

use strew_wire::{
    Peer,
    message::{Replicate, Request, Samples, Subscribe, list},
};

/// The maximum size of the values that are queued or in flight. The originator sends the replicas
/// that a holder drops.
const MAX_PENDING_BYTES: usize = 32 << 20;

/// What a request is charged beyond its values, for its task and its exchange.
const REQUEST_OVERHEAD_BYTES: usize = 4096;

#[derive(Default)]
pub(crate) struct Forwards {
    queue: VecDeque<(Peer, Request, usize)>,
    pending_bytes: usize,
}

impl Forwards {
    /// Returns the size of the values, or 0 if the request is dropped.
    pub(crate) fn enqueue_request(&mut self, to: Peer, samples: Samples, replicas: u16) -> usize {
        let value_bytes: usize = samples.values.iter().map(|value| value.len()).sum();
        let charge = value_bytes + REQUEST_OVERHEAD_BYTES;
        if self.pending_bytes + charge > MAX_PENDING_BYTES {
            return 0;
        }
        self.pending_bytes += charge;
        // Masks of 0 tell the receiver that this node has served the subscribers.
        let has_subscriptions = to.supports_version(Subscribe::VERSION);
        let masks = list(samples.values.iter().filter(|_| has_subscriptions).map(|_| 0));
        let request =
            Request::from_replicate(Replicate { samples, targets: list([]), masks }, replicas, &to);
        self.queue.push_back((to, request, charge));
        value_bytes
    }

    pub(crate) fn count_pending_bytes(&self) -> usize {
        self.pending_bytes
    }

    pub(crate) fn is_ready(&self) -> bool {
        !self.queue.is_empty()
    }

    /// Returns the next request, and the charge to pass to [`Self::end_request`].
    pub(crate) fn begin_request(&mut self) -> Option<(Peer, Request, usize)> {
        self.queue.pop_front()
    }

    pub(crate) fn end_request(&mut self, charge: usize) {
        self.pending_bytes -= charge;
    }
}
