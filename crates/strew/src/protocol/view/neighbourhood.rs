//! A snapshot of the live peers around the node, from which a holder finds the samples whose closest
//! nodes have changed.

use strew_wire::{Key, NodeId, Peer};

use super::table::View;

/// A larger bucket is cut to this size. The node shares no sample with it.
const MAX_BUCKET_SIZE: usize = 64;

/// An id with the sequence number of its ENR. A peer that restarts has a new number, and may have
/// lost its samples.
type Member = (NodeId, u64);

#[derive(Clone, Default, PartialEq)]
pub(crate) struct Neighbourhood {
    /// The live peers that share exactly `index` prefix bits with the node.
    buckets: Vec<Vec<Peer>>,
    is_participant: bool,
}

/// The change of the neighbourhood, for the samples with one number of replicas.
pub(crate) struct NeighbourhoodChange<'a> {
    local: NodeId,
    replicas: usize,
    /// The old and the new neighbourhood, each with its possible holders.
    versions: [(&'a Neighbourhood, Vec<Member>); 2],
}

impl Neighbourhood {
    pub(crate) fn from_view(view: &View) -> Self {
        let (local, mut buckets) = (view.local.key(), vec![Vec::new(); view.live_counts.len()]);
        for contact in view.iter_peers().filter(|contact| contact.is_alive()) {
            let bucket = &mut buckets[local.shared_bits(&contact.id)];
            if bucket.len() < MAX_BUCKET_SIZE {
                bucket.push(contact.peer.clone());
            }
        }
        Self { buckets, is_participant: view.is_participant() }
    }

    /// The peers that can be among the `replicas` closest to a key together with the node: those of
    /// the smallest subtree that has so many nodes, and those of every smaller bucket.
    pub(crate) fn list_possible_holders(&self, replicas: usize) -> impl Iterator<Item = &Peer> {
        let mut nearer_count = 1;
        let can_share = move |bucket: &&Vec<Peer>| {
            let can_share = nearer_count < replicas || bucket.len() < replicas;
            nearer_count += bucket.len();
            can_share
        };
        self.buckets.iter().rev().filter(can_share).flatten()
    }

    /// Returns `None` if no sample with this number of replicas can be affected.
    pub(crate) fn compare_with<'a>(
        &'a self,
        new: &'a Self,
        local: NodeId,
        replicas: usize,
    ) -> Option<NeighbourhoodChange<'a>> {
        let versions = [self, new].map(|version| {
            // With one replica, the nearest peers still show that a closer node has joined.
            let peers =
                version.list_possible_holders(replicas.max(2)).map(|peer| (*peer.id(), peer.seq()));
            (version, Vec::from_iter(peers.chain(version.is_participant.then_some((local, 0)))))
        });
        (versions[0].1 != versions[1].1).then_some(NeighbourhoodChange {
            local,
            replicas,
            versions,
        })
    }

    fn compute_rank(&self, local: &NodeId, key: &Key) -> usize {
        let offset = Key(key.distance(local));
        let closer = (0..=u8::MAX).zip(&self.buckets).filter(|(bit, _)| offset.bit(*bit));
        closer.map(|(_, bucket)| bucket.len()).sum()
    }
}

impl NeighbourhoodChange<'_> {
    /// The number of nodes that have entered the closest to `key`, if the node is or was one of those.
    pub(crate) fn count_new_holders(&self, key: &Key) -> usize {
        let [(old_rank, old), (new_rank, new)] =
            self.versions.each_ref().map(|(version, members)| {
                let rank = version.compute_rank(&self.local, key);
                let closest = (rank < self.replicas).then(|| {
                    let mut members = members.clone();
                    members.sort_unstable_by_key(|(id, _)| key.distance(id));
                    members.truncate(self.replicas);
                    members
                });
                (rank, closest)
            });
        match (old, new) {
            (Some(old), Some(new)) => new.iter().filter(|member| !old.contains(member)).count(),
            (None, None) => 0,
            _ => old_rank.abs_diff(new_rank).min(self.replicas),
        }
    }
}
