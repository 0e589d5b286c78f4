//! The baseline of existing clients: one discv5 lookup for each key, then a store request.

use std::sync::Arc;

use discv5::Discv5;
use futures::{StreamExt, future::join_all, stream};
use strew::{Bytes, Peer};

use super::recursive::{Forwarder, Pass, Sample, derive_samples};

/// The number of concurrent keys at zero latency. More only overflow discv5's queues. Latency adds
/// 5 keys per millisecond.
const CONCURRENCY: usize = 32;

pub(crate) struct Client {
    pub(super) discv5: Arc<Discv5>,
    pub(super) narrow: bool,
    pub(super) latency_ms: usize,
    /// Sends the store requests, over the same link as every other strategy.
    pub(super) forwarder: Arc<Forwarder>,
}

impl Client {
    /// Returns the replica count of each distinct sample.
    pub(super) async fn put_values(&self, values: &[Bytes], pass: Pass) -> Vec<u16> {
        let puts: Vec<_> =
            derive_samples(values).await.into_iter().map(|s| self.put_sample(s, pass)).collect();
        stream::iter(puts).buffer_unordered(CONCURRENCY + 5 * self.latency_ms).collect().await
    }

    async fn put_sample(&self, sample: Sample, pass: Pass) -> u16 {
        let replicas = usize::from(self.forwarder.get_replica_count());
        let is_participant = |enr: &discv5::Enr| enr.get_raw_rlp(strew_wire::Entry::KEY).is_some();

        let target = enr::NodeId::new(&sample.key.0);
        let found = if self.narrow {
            self.discv5.find_node_predicate(target, Box::new(is_participant), replicas).await
        } else {
            self.discv5.find_node(target).await
        };
        let found = found.unwrap_or_default().into_iter().chain([self.discv5.local_enr()]);
        let mut owners: Vec<_> = found.filter(is_participant).map(Peer::from_enr).collect();
        owners.sort_by_key(|peer| sample.key.distance(peer.id()));
        let stores =
            owners.iter().take(replicas).map(|to| self.forwarder.store_on_peer(to, &sample, pass));
        join_all(stores).await.into_iter().sum()
    }
}
