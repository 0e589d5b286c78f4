//! The sorted contact list, and the status changes of its peers.

use std::time::{Duration, Instant};

use strew_wire::{AddressScope, Family, Key, LinkError, NodeId, Peer};

use super::{
    closest::Closest,
    cluster_depths::{ClusterDepths, update_cluster_depths},
    contact::{Contact, PeerStatus},
    departures::Arrivals,
    neighbour_stats::NeighbourStats,
    source_scores::SourceScores,
    subnet_index::SubnetIndex,
};
use crate::types::{limits::Crowding, peers::PeerFilter};

/// A bucket with this many live peers may be missing others, as a full Kademlia bucket is.
pub(crate) const BUCKET_SIZE: usize = 16;

/// The delay before a refresh retries a dead peer.
pub(crate) const DEAD_PEER_RETRY_DELAY: Duration = Duration::from_secs(60);

/// While operations run, the view may grow to this multiple of its capacity.
pub(super) const MAX_CAPACITY_FACTOR: usize = 16;

pub(crate) struct ViewConfig {
    pub(crate) admits: PeerFilter,
    pub(crate) capacity: usize,
    pub(crate) crowding: Crowding,
    /// The family of the network's holders, and whether the node has a socket of it.
    pub(crate) family: Family,
    pub(crate) has_family: bool,
}

#[cfg(test)]
impl ViewConfig {
    pub(crate) fn new(admits: PeerFilter) -> Self {
        Self {
            admits,
            capacity: 256,
            crowding: Crowding::default(),
            family: Family::Ipv4,
            has_family: true,
        }
    }
}

pub(crate) struct View {
    pub(super) local: NodeId,
    /// Sorted by id. Includes the local node if it is a participant.
    pub(super) contacts: Vec<Contact>,
    /// The number of live peers that share exactly `index` prefix bits with the local id.
    pub(super) live_counts: Vec<usize>,
    admits: PeerFilter,
    pub(super) capacity: usize,
    family: Family,
    has_family: bool,
    /// Incremented whenever the closest usable peers to any key may have changed.
    pub(super) version: u64,
    pub(super) neighbour_stats: NeighbourStats,
    pub(super) cluster_depths: ClusterDepths,
    pub(super) subnet_index: SubnetIndex,
    pub(super) source_scores: SourceScores,
    arrivals: Arrivals,
    /// When a peer last responded.
    pub(super) last_response: Instant,
    /// Whether a query has since ended because no peer responded.
    is_offline: bool,
    /// Whether a peer has responded after a long outage, since [`Self::take_recovery`] was last called.
    has_recovery: bool,
    /// When unverified records were last removed from a full view.
    last_sweep: Option<Instant>,
}

impl View {
    pub(crate) fn new(local: Peer, is_participant: bool, config: ViewConfig, now: Instant) -> Self {
        let ViewConfig { admits, capacity, crowding, family, has_family } = config;
        let mut view = Self {
            local: *local.id(),
            contacts: Vec::new(),
            family,
            has_family,
            live_counts: Vec::new(),
            admits,
            capacity,
            version: 0,
            neighbour_stats: NeighbourStats::default(),
            cluster_depths: ClusterDepths::default(),
            subnet_index: SubnetIndex::new(crowding),
            source_scores: SourceScores::default(),
            arrivals: Arrivals::default(),
            last_response: now,
            is_offline: false,
            has_recovery: false,
            last_sweep: None,
        };
        view.set_local_peer(local, is_participant, now);
        view
    }

    /// Sets the node's own record, and whether the node counts among the closest to a key.
    pub(crate) fn set_local_peer(&mut self, local: Peer, is_participant: bool, now: Instant) {
        self.subnet_index.is_public |=
            local.get_scope(self.get_dial_family()) == AddressScope::Public;
        self.version += u64::from(is_participant != self.is_participant());
        let contact = Contact {
            status: PeerStatus::Alive,
            verified_at: Some(now),
            ..Contact::new(local, None, now)
        };
        let range = self
            .find_index(&self.local)
            .map_or_else(|index| index..index, |index| index..index + 1);
        self.contacts.splice(range, is_participant.then_some(contact));
    }

    pub(crate) fn is_participant(&self) -> bool {
        self.find_index(&self.local).is_ok()
    }

    /// The family of the network's holders.
    pub(crate) fn get_family(&self) -> Family {
        self.family
    }

    /// Whether the node can dial every holder. Otherwise the view has peers that it cannot dial.
    pub(crate) fn has_family(&self) -> bool {
        self.has_family
    }

    /// The family at which peers are dialled first.
    pub(crate) fn get_dial_family(&self) -> Family {
        if self.has_family { self.family } else { self.family.get_other() }
    }

    pub(crate) fn get_local_id(&self) -> &NodeId {
        &self.local
    }

    pub(crate) fn get_version(&self) -> u64 {
        self.version
    }

    pub(crate) fn get(&self, id: &NodeId) -> Option<&Contact> {
        self.find_index(id).ok().map(|index| &self.contacts[index])
    }

    /// Iterates over all contacts, including the local node, by increasing distance to `key`.
    pub(crate) fn iter_closest(&self, key: &Key) -> Closest<'_> {
        Closest::new(*key, &self.contacts)
    }

    /// Iterates over all contacts except the local node, in id order.
    pub(crate) fn iter_peers(&self) -> impl Iterator<Item = &Contact> {
        self.contacts.iter().filter(|contact| contact.id != self.local)
    }

    /// Counts all contacts, including dead ones and the local node.
    pub(crate) fn count_contacts(&self) -> usize {
        self.contacts.len()
    }

    /// Whether `contact` has left the network, as opposed to being in an outage or behind a partition.
    pub(crate) fn has_departed(&self, contact: &Contact) -> bool {
        self.arrivals.has_replaced(contact)
    }

    pub(crate) fn has_usable_peer(&self) -> bool {
        self.iter_peers().any(|contact| contact.status != PeerStatus::Dead)
    }

    pub(crate) fn count_live_peers(&self) -> usize {
        if self.is_offline { 0 } else { self.live_counts.iter().sum() }
    }

    /// Counts the live peers that are closer to `key` than the local node: the sum over the buckets
    /// at whose bit `key` differs from the local id.
    pub(crate) fn compute_rank(&self, key: &Key) -> usize {
        let offset = Key(key.distance(&self.local));
        (0..=u8::MAX)
            .zip(&self.live_counts)
            .filter(|(bit, _)| offset.bit(*bit))
            .map(|(_, n)| n)
            .sum()
    }

    /// Returns the prefix length from which the view is assumed to contain every participant that
    /// shares that prefix with the local id.
    pub(crate) fn compute_depth(&self) -> usize {
        let mut within = 0;
        let is_cut_off = |bucket: &usize| {
            within += bucket;
            *bucket >= BUCKET_SIZE || within > 3 * BUCKET_SIZE
        };
        self.live_counts.iter().rposition(is_cut_off).map_or(0, |bucket| bucket + 1)
    }

    /// Like [`Self::compute_depth`], but each full bucket adds only one bit. A few ids generated
    /// close to the local id therefore cannot raise it by much.
    pub(crate) fn compute_conservative_depth(&self) -> usize {
        self.compute_depth()
            .min(1 + self.live_counts.iter().filter(|bucket| **bucket >= BUCKET_SIZE).count())
    }

    /// Estimates the number of participants from the peers that the view has, and from their density around the local id.
    pub(crate) fn estimate_network_size(&self) -> usize {
        let known = self.contacts.iter().filter(|c| c.status != PeerStatus::Dead).count();
        known.max(self.estimate_size_by_density())
    }

    pub(super) fn estimate_size_by_density(&self) -> usize {
        let depth = self.compute_depth();
        (self.live_counts.iter().skip(depth).sum::<usize>() + 1) << depth.min(24)
    }

    pub(crate) fn admits_peer(&self, peer: &Peer) -> bool {
        (self.admits)(peer)
    }

    /// Adds a record from the host, and returns whether it was new. `PeerStatus::Alive` requires a
    /// record with a verified signature.
    pub(super) fn add_host_peer(&mut self, peer: Peer, status: PeerStatus, now: Instant) -> bool {
        self.upsert_peer(peer, status, None, now)
    }

    /// Adds verified records, each paired with whether the peer is alive. Returns how many were
    /// new.
    pub(crate) fn add_host_peers(&mut self, peers: Vec<(Peer, bool)>, now: Instant) -> usize {
        let add_peer = |(peer, is_alive)| {
            let status = if is_alive { PeerStatus::Alive } else { PeerStatus::Unverified };
            usize::from(self.add_host_peer(peer, status, now))
        };
        peers.into_iter().map(add_peer).sum()
    }

    pub(super) fn upsert_peer(
        &mut self,
        peer: Peer,
        status: PeerStatus,
        source: Option<NodeId>,
        now: Instant,
    ) -> bool {
        let id = *peer.id();
        if id == self.local {
            return false;
        }
        let Ok(index) = self.find_index(&id) else {
            return self.insert_peer(peer, status, source, now);
        };
        // If the node has two different records, their signatures determine which one is kept.
        let known = &self.contacts[index];
        let replaces = known.peer != peer
            && (known.peer.seq() < peer.seq() || !known.peer.verify())
            && peer.verify();
        let moved = !known.peer.addresses().eq(peer.addresses());
        let confirms_liveness = status == PeerStatus::Alive && !moved && !known.is_alive();
        if (replaces || confirms_liveness)
            && !((self.admits)(&peer)
                && self.is_within_ip_limits(
                    &peer,
                    if moved { status } else { PeerStatus::Alive },
                    source,
                ))
        {
            self.remove_peer(&id);
            return false;
        }
        if replaces {
            let keeps_status = known.is_alive() && !moved;
            self.subnet_index.insert_peer(&peer);
            let contact = &mut self.contacts[index];
            (contact.peer, contact.replaced_at) = (peer, Some(now));
            if moved {
                (contact.verified_at, contact.source) = (None, source);
            }
            self.version += 1;
            self.set_status(index, if keeps_status { PeerStatus::Alive } else { status }, now);
        } else if status == PeerStatus::Alive && !moved {
            self.set_status(index, status, now);
        }
        replaces
    }

    fn insert_peer(
        &mut self,
        peer: Peer,
        status: PeerStatus,
        source: Option<NodeId>,
        now: Instant,
    ) -> bool {
        let limit = self.capacity.saturating_mul(MAX_CAPACITY_FACTOR);
        // Unverified records cost nothing to create, so they must not be able to keep the view
        // full.
        if self.contacts.len() >= limit
            && self.last_sweep.is_none_or(|last_sweep| now >= last_sweep + Duration::from_secs(1))
        {
            self.last_sweep = Some(now);
            self.retain(|contact| {
                contact.verified_at.is_some() || contact.status == PeerStatus::Dead
            });
        }
        let is_admitted = self.contacts.len() < limit
            && (self.admits)(&peer)
            && self.is_within_ip_limits(&peer, status, source);
        let (true, Err(index)) = (is_admitted, self.find_index(peer.id())) else { return false };
        self.subnet_index.insert_peer(&peer);
        // Doubling would leave a quarter of a node's largest structure unused, and an insertion moves half of it anyway.
        if self.contacts.len() == self.contacts.capacity() {
            self.contacts.reserve_exact(self.contacts.len() / 8 + 16);
        }
        self.contacts.insert(index, Contact::new(peer, source, now));
        update_cluster_depths(&mut self.cluster_depths, &self.contacts, index);
        self.version += 1;
        self.set_status(index, status, now);
        true
    }

    /// Sets `status` after a request to `peer`. Has no effect on the contact if the view holds a
    /// different record for it.
    pub(crate) fn update_peer_status(&mut self, peer: &Peer, status: PeerStatus, now: Instant) {
        let is_alive = status == PeerStatus::Alive;
        if is_alive && *peer.id() != self.local {
            (self.last_response, self.is_offline) = (now, false);
        }
        let Some(index) = self
            .find_index(peer.id())
            .ok()
            .filter(|at| self.contacts[*at].peer == *peer && *peer.id() != self.local)
        else {
            return;
        };
        let contact = &self.contacts[index];
        let has_changed = contact.status != status;
        if is_alive && has_changed && !self.is_within_ip_limits(peer, status, None) {
            return self.remove_peer(peer.id());
        }
        let source = contact.source.filter(|_| {
            has_changed && !is_alive && contact.verified_at.is_none() && contact.failure_count == 0
        });
        self.set_status(index, status, now);
        source.inspect(|source| self.update_source_score(*source, false, now));
    }

    /// Marks a peer dead or removes it if `error` shows that it is unavailable, and returns
    /// whether it does.
    pub(crate) fn record_error(&mut self, peer: &Peer, error: LinkError, now: Instant) -> bool {
        if error == LinkError::Unreachable && !self.has_family {
            // The peer keeps its rank, since the other nodes can dial it.
            return false;
        } else if error == LinkError::Forged {
            self.on_forged(peer, now);
        } else if error.is_peer_unavailable() {
            self.update_peer_status(peer, PeerStatus::Dead, now);
            if let Ok(index) = self.find_index(peer.id()) {
                self.contacts[index].is_client = error.is_peer_client();
            }
        }
        error.is_peer_unavailable()
    }

    /// Records that no peer responds. The peers keep their status, since the fault may be local.
    pub(crate) fn set_offline(&mut self) {
        self.is_offline = true;
    }

    pub(crate) fn is_offline(&self) -> bool {
        self.is_offline
    }

    /// Returns whether a dead peer has responded again, which may mean that a partition has ended.
    pub(crate) fn take_recovery(&mut self) -> bool {
        std::mem::take(&mut self.has_recovery)
    }

    /// Resets the dead peers that match `predicate` to `Unverified`, and returns their ids.
    pub(crate) fn reset_dead_peers(
        &mut self,
        now: Instant,
        predicate: impl Fn(&Contact) -> bool,
    ) -> Vec<NodeId> {
        let dead = self
            .iter_peers()
            .filter(|contact| contact.status == PeerStatus::Dead && predicate(contact));
        let dead: Vec<_> = dead.map(|contact| contact.id).collect();
        dead.iter().for_each(|id| self.reset_dead_peer(id, now));
        dead
    }

    /// Resets the sender of a request if it is marked dead, since it may be reachable again.
    pub(crate) fn on_request(&mut self, from: &NodeId, now: Instant) {
        if self.get(from).is_some_and(Contact::is_confirmed) {
            self.is_offline = false;
            self.reset_dead_peer(from, now);
        }
    }

    /// Resets a dead peer to `Unverified`, so that queries use it again.
    pub(crate) fn reset_dead_peer(&mut self, id: &NodeId, now: Instant) {
        if let Ok(index) = self.find_index(id)
            && self.contacts[index].status == PeerStatus::Dead
        {
            self.set_status(index, PeerStatus::Unverified, now);
        }
    }

    pub(crate) fn remove_peer(&mut self, id: &NodeId) {
        if let Ok(index) = self.find_index(id)
            && *id != self.local
        {
            self.set_status(index, PeerStatus::Dead, self.contacts[index].since);
            self.contacts.remove(index);
        }
    }

    /// Resets the confirmed peers if all peers are dead, since a local outage is the more likely
    /// cause.
    pub(crate) fn reset_if_all_dead(&mut self, now: Instant) {
        if !self.has_usable_peer() {
            self.reset_dead_peers(now, |contact| contact.is_confirmed());
        }
    }

    pub(super) fn find_index(&self, id: &NodeId) -> Result<usize, usize> {
        self.contacts.binary_search_by(|contact| contact.id.cmp(id))
    }

    fn set_status(&mut self, index: usize, status: PeerStatus, now: Instant) {
        if status == PeerStatus::Alive && self.contacts[index].verified_at.is_none() {
            self.contacts[index].verified_at = Some(now);
            let Contact { peer, source, .. } = self.contacts[index].clone();
            self.arrivals.record_arrival(now);
            self.on_first_verified(&peer, source, now);
        }
        let contact = &mut self.contacts[index];
        let before = std::mem::replace(&mut contact.status, status);
        contact.since = now;
        if before == status {
            return;
        }
        self.has_recovery |= status == PeerStatus::Alive
            && contact.first_failure.is_some_and(|first| now >= first + DEAD_PEER_RETRY_DELAY);
        (contact.failure_count, contact.first_failure) = match status {
            PeerStatus::Dead => {
                (contact.failure_count.saturating_add(1), contact.first_failure.or(Some(now)))
            }
            PeerStatus::Unverified => (contact.failure_count, contact.first_failure),
            PeerStatus::Alive => (0, None),
        };
        let bucket = self.local.key().shared_bits(&contact.id);
        self.live_counts.resize(self.live_counts.len().max(bucket + 1), 0);
        self.live_counts[bucket] += usize::from(status == PeerStatus::Alive);
        self.live_counts[bucket] -= usize::from(before == PeerStatus::Alive);
        self.version += u64::from(before.min(status) == PeerStatus::Dead);
    }
}
