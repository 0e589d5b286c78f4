//! Next-hop selection. No I/O.

use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use strew::{Grouping, Key, NodeId, Peer};

/// A hop's peers, sorted by id. The first 64 bits of an id are unique in any testnet.
pub(super) struct RoutingTable {
    local: u64,
    prefixes: Vec<u64>,
    pub(super) peers: Vec<Peer>,
    statuses: Vec<AtomicU8>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum PeerStatus {
    Responsive,
    /// It has missed a response, and may be dead.
    Slow,
    Dead,
}

fn get_prefix(key: &Key) -> u64 {
    u64::from_be_bytes(key.0.as_chunks().0[0])
}

impl RoutingTable {
    pub(super) fn new(local: &NodeId, mut peers: Vec<Peer>) -> Self {
        peers.sort_unstable_by_key(|peer| *peer.id());
        Self {
            local: get_prefix(&local.key()),
            prefixes: peers.iter().map(|peer| get_prefix(&peer.id().key())).collect(),
            statuses: peers.iter().map(|_| AtomicU8::new(PeerStatus::Responsive as u8)).collect(),
            peers,
        }
    }

    pub(super) fn set_status(&self, peer: usize, status: PeerStatus) {
        self.statuses[peer].store(status as u8, Relaxed);
    }

    pub(super) fn has_status(&self, peer: usize, status: PeerStatus) -> bool {
        self.statuses[peer].load(Relaxed) == status as u8
    }

    /// Up to `fanout` peers from the bucket that leads to `key`, or none if this node is the
    /// closest. A slow peer is chosen only if no responsive one is closer than this node.
    pub(super) fn select_next_hops(
        &self,
        key: &Key,
        grouping: Grouping,
        fanout: usize,
    ) -> Vec<usize> {
        let key = get_prefix(key);
        let select = |is_usable: &dyn Fn(usize) -> bool| {
            let nearest = self.find_closest(key, 1, is_usable).pop()?;
            let prefix = Some(self.prefixes[nearest]).filter(|id| id ^ key < self.local ^ key)?;
            let get_bucket = |prefix: u64| (prefix ^ self.local).checked_ilog2();
            let target = match grouping {
                Grouping::Distance if fanout == 1 => return Some(vec![nearest]),
                Grouping::Distance => key,
                // Selects the same peers for every key of the bucket.
                Grouping::Bucket => self.local,
            };
            let is_in_bucket =
                |peer| is_usable(peer) && get_bucket(self.prefixes[peer]) == get_bucket(prefix);
            Some(self.find_closest(target, fanout, &is_in_bucket))
        };
        let responsive = select(&|peer| self.has_status(peer, PeerStatus::Responsive));
        responsive
            .or_else(|| select(&|peer| !self.has_status(peer, PeerStatus::Dead)))
            .unwrap_or_default()
    }

    /// The `count` peers that are closest to `key` and not dead.
    pub(super) fn select_neighbours(&self, key: &Key, count: usize) -> Vec<usize> {
        self.find_closest(get_prefix(key), count, &|peer| !self.has_status(peer, PeerStatus::Dead))
    }

    /// Searches increasingly large subtrees around `target`, starting with one of about `count`
    /// peers.
    fn find_closest(
        &self,
        target: u64,
        count: usize,
        is_usable: &dyn Fn(usize) -> bool,
    ) -> Vec<usize> {
        let mut peers = Vec::new();
        for depth in (0..=(self.peers.len() / count.max(1)).max(1).ilog2()).rev() {
            let mask = u64::MAX >> depth;
            let start = self.prefixes.partition_point(|prefix| *prefix < target & !mask);
            let end = self.prefixes.partition_point(|prefix| *prefix <= target | mask);
            peers.clear();
            peers.extend((start..end).filter(|peer| is_usable(*peer)));
            if peers.len() >= count {
                break;
            }
        }
        peers.sort_unstable_by_key(|peer| self.prefixes[*peer] ^ target);
        peers.truncate(count);
        peers
    }
}
