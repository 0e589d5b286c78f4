//! The peers that have introduced themselves.
//!
//! An introduction is unverified, so the peer must respond at its address before it is marked alive
//! and named in responses.

use std::collections::VecDeque;

use strew_wire::Peer;

/// The maximum number of introduced peers that are verified concurrently, and that are queued.
const MAX_INTRODUCED_PEERS: usize = 64;

#[derive(Default)]
pub(crate) struct Introductions {
    queue: VecDeque<Peer>,
    pending_count: usize,
}

impl Introductions {
    /// If the queue is full, a later refresh verifies the peer.
    pub(crate) fn enqueue_peer(&mut self, peer: &Peer) {
        if self.queue.len() < MAX_INTRODUCED_PEERS {
            self.queue.push_back(peer.clone());
        }
    }

    pub(crate) fn is_ready(&self) -> bool {
        !self.queue.is_empty() && self.pending_count < MAX_INTRODUCED_PEERS
    }

    /// Returns the next peer to send a request to. [`Self::end_check`] must follow.
    pub(crate) fn begin_check(&mut self) -> Option<Peer> {
        let peer = self.queue.pop_front_if(|_| self.pending_count < MAX_INTRODUCED_PEERS)?;
        self.pending_count += 1;
        Some(peer)
    }

    pub(crate) fn end_check(&mut self) {
        self.pending_count -= 1;
    }
}
