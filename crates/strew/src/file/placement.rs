//! How many replicas each sample of a file gets. No I/O.

use foldhash::HashMap;
use smallvec::SmallVec;
use strew_wire::{Key, NodeId};

use super::layout::{FileFormat, Stripe};
use crate::{
    protocol::view::{PeerStatus, View},
    types::put::Replicas,
};

/// A root has no parity. With this many replicas it is about as safe as a stripe.
pub(super) const ROOT_REPLICAS: Replicas = Replicas::new(16).unwrap();

/// In a smaller network, a few nodes hold all replicas of much of a stripe.
const MIN_LARGE_NODE_COUNT: usize = 64;

/// In a network of up to this many nodes, one set of holders may have all that a stripe can lose.
/// In a larger one several sets can fail together, so each gets less.
const MAX_TINY_NODE_COUNT: usize = 5;

/// The replicas of each shard of a file that is put with `replicas`. Parity adds a half, so the file
/// takes about `replicas` times its size.
pub fn count_shard_replicas(replicas: Replicas) -> Replicas {
    Replicas::new(replicas.get() - replicas.get() / 3).unwrap_or(replicas)
}

/// Returns the replicas of a shard, the shards that get that many, and those that get one more.
pub(super) fn plan_replicas<T>(
    stripes: Vec<(Stripe, Vec<(Key, T)>)>,
    replicas: Replicas,
    view: &View,
) -> (Replicas, [Vec<(Key, T)>; 2]) {
    let is_plain = stripes.iter().any(|(stripe, _)| stripe.format == FileFormat::Plain);
    let shard_replicas = if is_plain { replicas } else { count_shard_replicas(replicas) };
    let (node_count, mut groups) = (view.estimate_network_size(), [Vec::new(), Vec::new()]);
    for (stripe, shards) in stripes {
        if shard_replicas == replicas || node_count >= MIN_LARGE_NODE_COUNT {
            groups[0].extend(shards);
            continue;
        }
        let max_count =
            stripe.parity_count * MAX_TINY_NODE_COUNT / node_count.max(MAX_TINY_NODE_COUNT);
        let mut counts = HashMap::<SmallVec<NodeId, 2>, usize>::default();
        for shard in shards {
            let usable =
                view.iter_closest(&shard.0).filter(|contact| contact.status != PeerStatus::Dead);
            let mut holders =
                SmallVec::from_iter(usable.take(shard_replicas.get().into()).map(|c| c.id));
            holders.sort_unstable();
            let count = counts.entry(holders).or_default();
            *count += 1;
            groups[usize::from(*count > max_count)].push(shard);
        }
    }
    (shard_replicas, groups)
}
