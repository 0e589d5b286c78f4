//! The global node index: finds the closest nodes to a key, and generates routing tables.

use rand::{SeedableRng, rngs::StdRng, seq::index::sample};
use strew::{Key, NodeId};

use crate::spec::Tables;

pub(crate) const BUCKET_SIZE: usize = 16;
const SPARSE_PEER_COUNT: usize = 150;

/// Sorted node ids, each with the index of its host.
#[derive(Debug)]
pub(crate) struct NodeIndex(Vec<(NodeId, usize)>);

impl NodeIndex {
    pub(crate) fn new(nodes: impl Iterator<Item = (NodeId, usize)>) -> Self {
        let mut nodes: Vec<_> = nodes.collect();
        nodes.sort_unstable();
        Self(nodes)
    }

    /// The host indices of the `count` nodes closest to `key`. It shares no code with the lookup
    /// that it verifies.
    pub(crate) fn find_closest(&self, key: &Key, count: usize) -> Vec<usize> {
        let subtrees = (0..256).map(|bits| self.get_subtree(key, bits));
        let smallest_subtree = subtrees.take_while(|nodes| nodes.len() >= count.max(1)).last();
        let mut nodes = smallest_subtree.unwrap_or(&self.0).to_vec();
        nodes.sort_by_key(|(id, _)| key.distance(id));
        nodes.into_iter().take(count).map(|(_, index)| index).collect()
    }

    /// The initial peers of the node `local_id`, if its routing table is filled directly.
    pub(crate) fn generate_table(
        &self,
        local_id: &NodeId,
        tables: Tables,
        seed: u64,
    ) -> Vec<usize> {
        let mut rng = StdRng::seed_from_u64(seed ^ u64::from_le_bytes(local_id.0.as_chunks().0[0]));
        let mut select_random = |candidates: &[(NodeId, usize)], count: usize| -> Vec<_> {
            sample(&mut rng, candidates.len(), count.min(candidates.len()))
                .iter()
                .map(|i| candidates[i])
                .collect()
        };
        let peers = match tables {
            Tables::Joined => Vec::new(),
            Tables::Converged => (0..=u8::MAX)
                .take_while(|bit| self.get_subtree(&local_id.key(), (*bit).into()).len() > 1)
                .flat_map(|bit| {
                    select_random(
                        self.get_subtree(&local_id.key().flip(bit), usize::from(bit) + 1),
                        BUCKET_SIZE,
                    )
                })
                .collect(),
            Tables::Sparse => {
                let mut sizes = [0; 256];
                let others = select_random(&self.0, SPARSE_PEER_COUNT + 1)
                    .into_iter()
                    .filter(|(id, _)| id != local_id);
                let has_capacity = |(id, _): &(NodeId, usize)| {
                    let size = &mut sizes[local_id.key().shared_bits(id)];
                    *size += 1;
                    *size <= BUCKET_SIZE
                };
                others.take(SPARSE_PEER_COUNT).filter(has_capacity).collect()
            }
        };
        peers.into_iter().map(|(_, index)| index).collect()
    }

    /// The nodes that share at least `bits` leading bits with `key`.
    fn get_subtree(&self, key: &Key, bits: usize) -> &[(NodeId, usize)] {
        let start = self.0.partition_point(|(id, _)| id.0 < key.0 && key.shared_bits(id) < bits);
        let rest = &self.0[start..];
        &rest[..rest.partition_point(|(id, _)| key.shared_bits(id) >= bits)]
    }
}

#[cfg(test)]
mod tests {
    use rand::RngExt;

    use super::*;

    #[test]
    fn node_index_matches_brute_force_sort() {
        let mut rng = StdRng::seed_from_u64(1);
        let ids: Vec<_> = (0..300).map(|_| NodeId(rng.random())).collect();
        let node_index = NodeIndex::new(ids.iter().copied().zip(0..));
        for count in [1, 3, 20, 400] {
            let key = Key(rng.random());
            let mut sorted: Vec<_> = (0..ids.len()).collect();
            sorted.sort_by_key(|index| key.distance(&ids[*index]));
            sorted.truncate(count);
            assert_eq!(node_index.find_closest(&key, count), sorted);
        }
        let table = node_index.generate_table(&ids[0], Tables::Converged, 1);
        for bucket in 0..256 {
            let is_inside = |id: &&NodeId| ids[0].key().shared_bits(id) == bucket;
            let listed = table.iter().map(|index| &ids[*index]).filter(is_inside).count();
            assert_eq!(listed, ids.iter().filter(is_inside).count().min(BUCKET_SIZE));
        }
    }
}
