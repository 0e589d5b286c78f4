//! The peers that the host has banned.

use std::time::{Duration, Instant};

use hashlink::LruCache;
use parking_lot::Mutex;
use strew_wire::{NodeId, clock};

/// A further ban replaces that of the peer that has been seen least recently.
const MAX_BANS: usize = 16_384;

/// The start and the duration of each ban.
pub(super) struct BanList(Mutex<LruCache<NodeId, (Instant, Duration)>>);

impl Default for BanList {
    fn default() -> Self {
        Self(Mutex::new(LruCache::new(MAX_BANS)))
    }
}

impl BanList {
    pub(super) fn insert_ban(&self, peer: NodeId, duration: Duration) {
        self.0.lock().insert(peer, (clock::now(), duration));
    }

    pub(super) fn is_banned(&self, peer: &NodeId) -> bool {
        self.0.lock().get(peer).is_some_and(|(start, duration)| clock::now() - *start < *duration)
    }
}
