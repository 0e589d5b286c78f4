//! Evicts peers from the view.

use std::{
    cmp::Reverse,
    time::{Duration, Instant},
};

use super::{
    contact::{Contact, PeerStatus},
    table::{BUCKET_SIZE, View},
};

/// How long a dead peer is retained, so that an unverified record cannot add it again.
const DEAD_PEER_TTL: Duration = Duration::from_secs(900);

/// A dead peer that queries keep probing is dropped this long after its first failure.
const MAX_DEAD_TIME: Duration = Duration::from_secs(3600);

/// A peer whose status was set more recently is not evicted, since a running operation may use it.
const MIN_EVICTION_AGE: Duration = Duration::from_secs(60);

impl View {
    /// Removes expired dead peers, and shrinks the largest buckets until the view fits `capacity`.
    /// Near buckets are small, so they remain complete. Each bucket retains the peers that were
    /// verified earliest.
    pub(crate) fn trim(&mut self, now: Instant) {
        // `DEAD_PEER_TTL` (900 s) is measured up to the last response from any peer, so no entry
        // expires during a local outage.
        let last_response = self.last_response;
        let is_expired = |contact: &Contact| {
            last_response >= contact.since + DEAD_PEER_TTL
                || contact.first_failure.is_some_and(|first| last_response >= first + MAX_DEAD_TIME)
        };
        self.retain(|contact| contact.status != PeerStatus::Dead || !is_expired(contact));
        let (local, excess) = (self.local.key(), self.contacts.len().saturating_sub(self.capacity));
        let mut best_first: Vec<_> = self.iter_peers().filter(|_| excess > 0).collect();
        best_first
            .sort_by_key(|c| (Reverse(c.status), c.verified_at.unwrap_or(now), Reverse(c.since)));
        let mut sizes = [0usize; 256];
        let rank_in_bucket = |contact: &Contact| {
            let size = &mut sizes[local.shared_bits(&contact.id)];
            *size += 1;
            (*size > BUCKET_SIZE).then_some((Reverse(*size), contact.id, contact.since))
        };
        let mut by_rank: Vec<_> = best_first.into_iter().filter_map(rank_in_bucket).collect();
        by_rank.sort_unstable();
        let worst =
            by_rank.iter().take(excess).filter(|(.., since)| now >= *since + MIN_EVICTION_AGE);
        let mut dropped: Vec<_> = worst.map(|(_, id, _)| *id).collect();
        dropped.sort_unstable();
        self.retain(|contact| dropped.binary_search(&contact.id).is_err());
        self.rebuild_subnet_index();
    }

    /// Removes the peers that `predicate` rejects. It must accept the local node.
    pub(super) fn retain(&mut self, predicate: impl Fn(&Contact) -> bool) {
        let (local, before, mut usable_ids) = (self.local.key(), self.contacts.len(), Vec::new());
        self.contacts.retain(|contact| {
            let is_retained = predicate(contact);
            usable_ids
                .extend((!is_retained && contact.status != PeerStatus::Dead).then_some(contact.id));
            if !is_retained && contact.is_alive() {
                self.live_counts[local.shared_bits(&contact.id)] -= 1;
            }
            is_retained
        });
        if !usable_ids.is_empty() {
            // A known neighbourhood may include peers that were just removed.
            for Contact { id, known_neighbourhood, .. } in &mut self.contacts {
                let (below, above) =
                    usable_ids.split_at(usable_ids.partition_point(|other| other < id));
                let nearest = below.last().into_iter().chain(above.first());
                let shared_bits = nearest.map(|other| id.key().shared_bits(other)).max();
                known_neighbourhood.take_if(|(depth, _)| shared_bits >= Some(usize::from(*depth)));
            }
            self.version += 1;
        }
        if self.contacts.len() < before {
            self.rebuild_subnet_index();
        }
    }
}
