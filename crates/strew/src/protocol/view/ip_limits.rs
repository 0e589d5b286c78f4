//! Limits that prevent one operator from filling the view or directing traffic at a third party.
//!
//! Generating ids and advertising another host's address are free. Therefore the number of peers
//! per public address and subnet is limited, unverified records have separate quotas, and a source
//! whose reported peers are dead or forged is banned.

use std::time::{Duration, Instant};

use strew_wire::{AddressScope, Family, NodeId, Peer};

use super::{
    contact::{Contact, PeerStatus},
    source_scores::SourceScores,
    table::View,
};

/// The maximum number of peers in one subnet that have never responded: per source, and in total.
const MAX_UNVERIFIED_PER_SOURCE: usize = 2;
const MAX_UNVERIFIED_PER_SUBNET: usize = 16;

/// The minimum interval between record updates of a peer that is not alive. It is multiplied by `1
/// + failure_count`.
const RECORD_UPDATE_INTERVAL: Duration = Duration::from_secs(60);

/// Whether `peer` may be dialled when `source` reports it. Its address scope must be at least as
/// wide as that of `source`, in the `family` that is dialled first.
pub(crate) fn may_report(source: &Peer, peer: &Peer, family: Family) -> bool {
    let min_scope = match source.get_scope(family) {
        AddressScope::Unroutable => AddressScope::Public,
        scope => scope,
    };
    peer.get_scope(family) >= min_scope
}

impl View {
    /// Adds a record that `source` has reported, and returns whether it was new.
    pub(crate) fn add_reported_peer(&mut self, peer: Peer, source: &Peer, now: Instant) -> bool {
        // Rate-limit updates, so that new records cannot trigger repeated packets to a dead
        // address.
        let is_too_soon = |known: &Contact| {
            !known.is_alive()
                && known.replaced_at.is_some_and(|at| {
                    now < at + RECORD_UPDATE_INTERVAL * (1 + u32::from(known.failure_count))
                })
        };
        let is_trusted = may_report(source, &peer, self.get_dial_family())
            && (source.id() == peer.id() || !self.source_scores.is_banned(source.id(), now));
        is_trusted
            && !self.get(peer.id()).is_some_and(is_too_soon)
            && self.upsert_peer(peer, PeerStatus::Unverified, Some(*source.id()), now)
    }

    /// Whether a peer may be dialled at the address in a record that it sent itself. A request does
    /// not include its source address, so it is treated as public once `is_public` is set.
    pub(crate) fn may_dial(&self, peer: &Peer) -> bool {
        let is_verified = |known: &Contact| {
            known.verified_at.is_some() && known.peer.addresses().eq(peer.addresses())
        };
        peer.get_scope(self.get_dial_family()) >= self.get_min_scope()
            || self.get(peer.id()).is_some_and(is_verified)
    }

    /// The narrowest scope of an address that a requester may have this node dial.
    pub(crate) fn get_min_scope(&self) -> AddressScope {
        if self.subnet_index.is_public { AddressScope::Public } else { AddressScope::Loopback }
    }

    /// Whether the address and subnet limits allow adding `peer`. Existing peers are never evicted.
    pub(super) fn is_within_ip_limits(
        &self,
        peer: &Peer,
        status: PeerStatus,
        source: Option<NodeId>,
    ) -> bool {
        peer.public_ips().all(|ip| {
            let listed = self.subnet_index.get_peers(ip).iter();
            let others = listed.filter(|id| *id != peer.id()).filter_map(|id| self.get(id));
            let others = others.filter(|c| {
                c.peer
                    .public_ips()
                    .any(|other| AddressScope::subnet(other) == AddressScope::subnet(ip))
            });
            let verified =
                others.clone().filter(|c| c.verified_at.is_some() && c.status != PeerStatus::Dead);
            let on_host = verified.clone().filter(|c| {
                c.peer.public_ips().any(|other| AddressScope::host(other) == AddressScope::host(ip))
            });
            let unverified =
                others.filter(|c| c.verified_at.is_none() || c.status == PeerStatus::Dead);
            let has_unverified_capacity = || {
                unverified.clone().count() < MAX_UNVERIFIED_PER_SUBNET
                    && (source.is_none()
                        || unverified.filter(|c| c.source == source).count()
                            < MAX_UNVERIFIED_PER_SOURCE)
            };
            verified.count() < self.subnet_index.limits.per_subnet
                && on_host.count() < self.subnet_index.limits.per_address
                && (status == PeerStatus::Alive || has_unverified_capacity())
        })
    }

    pub(super) fn rebuild_subnet_index(&mut self) {
        let others = self.contacts.iter().filter(|contact| contact.id != self.local);
        self.subnet_index.replace_peers(others.map(|contact| &contact.peer));
    }

    /// Called when a peer is first verified as alive, by a response or by a session of the host.
    pub(super) fn on_first_verified(&mut self, peer: &Peer, source: Option<NodeId>, now: Instant) {
        source.inspect(|source| self.update_source_score(*source, true, now));
        self.subnet_index.is_public |=
            peer.get_scope(self.get_dial_family()) == AddressScope::Public;
    }

    /// Updates the score of `source` after a peer that it reported first responds or first fails.
    pub(super) fn update_source_score(&mut self, source: NodeId, is_alive: bool, now: Instant) {
        self.change_source_score(source, now, |scores| scores.record_result(source, is_alive, now));
    }

    /// Removes a forged record and bans its source. Nodes report only live peers, so an honest
    /// source never reports a forged record.
    pub(super) fn on_forged(&mut self, peer: &Peer, now: Instant) {
        if let Some(source) =
            self.get(peer.id()).filter(|known| known.peer == *peer).map(|known| known.source)
        {
            self.remove_peer(peer.id());
            if let Some(source) = source {
                self.change_source_score(source, now, |scores| scores.ban_source(source, now));
            }
        }
    }

    /// Applies `change`. If it bans `source`, removes the unverified peers that it has reported.
    fn change_source_score(
        &mut self,
        source: NodeId,
        now: Instant,
        change: impl FnOnce(&mut SourceScores),
    ) {
        let was_banned = self.source_scores.is_banned(&source, now);
        change(&mut self.source_scores);
        if self.source_scores.is_banned(&source, now) && !was_banned {
            self.retain(|c| {
                c.source != Some(source) || c.verified_at.is_some() || c.status == PeerStatus::Dead
            });
        }
    }
}
