//! The queues of all peers of a query, and the order in which they are served.

use std::{collections::VecDeque, ops::Index};

use foldhash::HashMap;
use strew_wire::{NodeId, Peer};

use super::{
    peer_queue::{Health, PeerQueue, PendingCounts},
    request::QueueIndex,
};
use crate::protocol::view::View;

#[derive(Default)]
pub(super) struct PeerTable {
    queues: Vec<PeerQueue>,
    indices: HashMap<NodeId, QueueIndex>,
    /// Queues that have a request to send.
    pub(super) ready_queues: VecDeque<QueueIndex>,
    /// The pending work, summed over all responsive peers.
    pending_counts: PendingCounts,
    /// The number of times that a slow peer has recovered.
    recovery_count: u64,
    /// Whether the soft deadline has passed, after which slow peers are skipped.
    pub(super) skips_slow_peers: bool,
}

impl PeerTable {
    pub(super) fn count_queues(&self) -> usize {
        self.queues.len()
    }

    pub(super) fn get_pending_counts(&self) -> &PendingCounts {
        &self.pending_counts
    }

    /// Changes whenever queued keys may have to go to other peers: with the view, and when a slow
    /// peer has recovered, so that the requests which hedge against it are not sent.
    pub(super) fn get_routing_version(&self, view: &View) -> u64 {
        view.get_version() + self.recovery_count
    }

    pub(super) fn find_queue(&self, peer: &NodeId) -> Option<QueueIndex> {
        self.indices.get(peer).copied()
    }

    pub(super) fn find_or_create_queue(&mut self, peer: &Peer) -> QueueIndex {
        *self.indices.entry(*peer.id()).or_insert_with(|| {
            self.queues.push(PeerQueue::new(peer.clone()));
            (self.queues.len() - 1) as QueueIndex
        })
    }

    /// Makes the next request to `peer` use a new queue.
    pub(super) fn detach_queue(&mut self, peer: &NodeId) {
        self.indices.remove(peer);
    }

    /// Applies `change` to a queue and updates the pending counts by the difference.
    #[inline]
    pub(super) fn update_queue<T>(
        &mut self,
        index: QueueIndex,
        change: impl FnOnce(&mut PeerQueue) -> T,
    ) -> T {
        let queue = &mut self.queues[index as usize];
        let (before, result, after) = (queue.count_pending(), change(queue), queue.count_pending());
        let totals = &mut self.pending_counts;
        totals.packets = totals.packets + after.packets - before.packets;
        totals.handshakes = totals.handshakes + after.handshakes - before.handshakes;
        totals.discovery_peers =
            totals.discovery_peers + after.discovery_peers - before.discovery_peers;
        totals.stalled_peers = totals.stalled_peers + after.stalled_peers - before.stalled_peers;
        self.recovery_count += u64::from(after.stalled_peers < before.stalled_peers);
        result
    }

    pub(super) fn set_health(&mut self, index: QueueIndex, health: Health) {
        self.update_queue(index, |queue| queue.health = health);
    }

    /// Appends a queue to `ready_queues` if it can send and is not yet scheduled.
    pub(super) fn schedule_queue(&mut self, index: QueueIndex) {
        let queue = &mut self.queues[index as usize];
        if !queue.is_scheduled && queue.select_next_kind().is_some() {
            queue.is_scheduled = true;
            self.ready_queues.push_back(index);
        }
    }

    /// Orders `ready_queues` by descending size, those with offers first. Equal ones are in an order that is unrelated to the keys.
    pub(super) fn sort_ready_queues(&mut self) {
        self.ready_queues.make_contiguous().sort_by_key(|index| {
            let queue = &self.queues[*index as usize];
            (
                std::cmp::Reverse((queue.has_queued_offers(), queue.count_queued_keys())),
                queue.peer.id().get_suffix(),
            )
        });
    }

    /// Moves a queue forward to `new_position` in `ready_queues`, if it is listed behind it.
    pub(super) fn advance_queue(&mut self, index: QueueIndex, new_position: usize) {
        if self[index].is_scheduled
            && let Some(position) = self.ready_queues.iter().rposition(|other| *other == index)
        {
            self.ready_queues.remove(position);
            self.ready_queues.insert(new_position.min(position), index);
        }
    }
}

impl Index<QueueIndex> for PeerTable {
    type Output = PeerQueue;

    fn index(&self, index: QueueIndex) -> &PeerQueue {
        &self.queues[index as usize]
    }
}
