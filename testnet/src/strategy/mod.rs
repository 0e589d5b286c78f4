//! The dissemination strategies that the testnet compares. The library implements only `Iterative`.

#[cfg(feature = "libp2p")]
pub(crate) mod libp2p;
mod per_key;
mod recursive;

use std::{num::NonZeroUsize, sync::Arc};

use futures::future::join_all;
use recursive::{Forwarder, Pass};
use strew::{Bytes, Node, Progress, PutError, PutOptions};

use crate::{
    network::Testnet, run::Run, spec::ORIGINATOR, strategy_options::Strategy, trace::SampleTrace,
};

/// A host of a [`Testnet`] that puts.
pub(crate) enum Originator {
    Iterative(Node, PutOptions, Option<Arc<SampleTrace>>),
    Recursive(Arc<Forwarder>),
    PerKey(per_key::Client),
}

/// The number of acknowledged replicas, and an error message if there are too few.
pub(crate) type PutAcknowledgement = (u64, Option<String>);

impl Originator {
    /// Prepares every host for the workload's strategy.
    pub(crate) fn install_strategy(
        net: &Testnet,
        run: &Run,
        trace: Option<Arc<SampleTrace>>,
    ) -> Self {
        let Run { workload, network, .. } = run;
        match (workload.strategy, net.hosts()[ORIGINATOR].get_discv5()) {
            (Strategy::PerKey, Some(discv5)) => Self::PerKey(per_key::Client {
                discv5,
                narrow: workload.narrow,
                latency_ms: network.get_mean_latency().as_millis() as usize,
                forwarder: recursive::install_forwarders(net, workload, trace),
            }),
            (Strategy::Recursive, _) => {
                Self::Recursive(recursive::install_forwarders(net, workload, trace))
            }
            _ => Self::Iterative(net.node(ORIGINATOR), workload.build_put_options(), trace),
        }
    }

    /// Runs a warm-up, then [`Self::install_strategy`]. Also returns the originator's counts of known and
    /// connected peers. Every strategy gets the peers that the library's warm-up finds. A baseline
    /// then routes the keys of `values` without storing them, which opens the connections of its
    /// later hops.
    pub(crate) async fn install_warm_strategy(
        net: &Testnet,
        run: &Run,
        trace: Option<Arc<SampleTrace>>,
        values: &[Bytes],
    ) -> (Self, usize, usize) {
        let warm = net.node(ORIGINATOR).warm_up(None).await;
        let originator = Self::install_strategy(net, run, trace);
        match &originator {
            Self::Iterative(..) => {}
            Self::Recursive(forwarder) => _ = forwarder.put_values(values, Pass::DryRun).await,
            Self::PerKey(client) => _ = client.put_values(values, Pass::DryRun).await,
        }
        (originator, warm.known, warm.open)
    }

    /// Puts `values` in concurrent batches of `batch` values. Returns the replica count and the
    /// first error.
    pub(crate) async fn put_values(
        &self,
        values: &[Bytes],
        batch: Option<NonZeroUsize>,
        progress: Progress,
    ) -> PutAcknowledgement {
        let batches = values.chunks(batch.map_or(usize::MAX, NonZeroUsize::get));
        let acked = join_all(batches.map(|values| self.put_batch(values, progress.clone()))).await;
        (
            acked.iter().map(|(copies, _)| copies).sum(),
            acked.into_iter().find_map(|(_, error)| error),
        )
    }

    async fn put_batch(&self, values: &[Bytes], progress: Progress) -> PutAcknowledgement {
        let (copies, forwarder) = match self {
            Self::Iterative(node, options, trace) => {
                let options = PutOptions { progress, ..options.clone() };
                let result = node.put(values.iter().cloned(), &options).await;
                if let (Some(trace), Ok(report) | Err(PutError::Incomplete(report))) =
                    (trace, &result)
                {
                    for sample in report.samples.iter().filter(|sample| !sample.copies().is_empty())
                    {
                        let hop_count = sample.count_redirects().saturating_add(1);
                        sample.key().into_iter().for_each(|key| trace.record_hops(key, hop_count));
                    }
                }
                return match result {
                    Ok(report) => (report.copies() as u64, None),
                    Err(error) => (error.copies() as u64, Some(error.to_string())),
                };
            }
            Self::Recursive(forwarder) => {
                (forwarder.put_values(values, Pass::Real).await, forwarder)
            }
            Self::PerKey(client) => {
                (client.put_values(values, Pass::Real).await, &client.forwarder)
            }
        };
        sum_acked_copies(&copies, forwarder.get_replica_count())
    }
}

/// Sums `copies`, the replica count of each distinct sample. Returns an error message if any is
/// below `replicas`.
pub(crate) fn sum_acked_copies(copies: &[u16], replicas: u16) -> PutAcknowledgement {
    let incomplete_count = copies.iter().filter(|copies| **copies < replicas).count();
    let error = (incomplete_count > 0)
        .then(|| format!("{incomplete_count} of {} samples have too few copies", copies.len()));
    (copies.iter().copied().map(u64::from).sum(), error)
}
