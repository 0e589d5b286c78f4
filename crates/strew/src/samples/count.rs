//! Finds the holders of samples, without fetching or renewing them.

use std::time::Instant;

use strew_wire::Key;

use crate::{
    driver::Handle,
    protocol::operation::{CountOperation, Holders},
    types::{failure::FailedPeers, get::GetError},
};

/// Returns for each key its holders among this node and its `width` closest peers, or `None` if
/// those have not all responded.
pub(crate) async fn count_replicas(
    handle: &Handle,
    keys: &[Key],
    width: usize,
    deadline: Option<Instant>,
) -> Result<(Vec<Option<Holders>>, FailedPeers), GetError> {
    let mut sorted = keys.to_vec();
    sorted.sort_unstable();
    sorted.dedup();
    let now = handle.read_time();
    let local_leases = handle.get_config().store.get_leases(keys, now.wall).await?;
    let operation = CountOperation::new(&sorted, width, deadline, now);
    let (results, failed_peers) = handle.run_operation(operation).await.into_results();
    let local_id = *handle.lock_state().view.get_local_id();
    let add_local = |(key, lease): (&Key, Option<_>)| {
        let mut holders = results[sorted.partition_point(|other| other < key)].clone()?;
        holders
            .extend(lease.filter(|until| *until >= now.wall).map(|until| (local_id, Some(until))));
        Some(holders)
    };
    Ok((keys.iter().zip(local_leases).map(add_local).collect(), failed_peers))
}
