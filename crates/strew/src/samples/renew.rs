//! Renews leases without reading their values.

use std::time::SystemTime;

use strew_wire::Key;

use super::put::PutRequest;
use crate::{driver::Handle, protocol::operation::RenewOperation, types::report::PutError};

pub(crate) struct Renewal {
    /// The keys that a closest node lacks, in order. The caller puts their samples.
    pub(crate) lacking_keys: Vec<Key>,
    /// The replicas of the other keys, and the end of their shortest lease.
    pub(crate) copies: u64,
    pub(crate) until: SystemTime,
}

pub(crate) async fn renew_leases(
    handle: &Handle,
    mut keys: Vec<Key>,
    PutRequest { options, min_lease, deadline, .. }: &PutRequest,
) -> Result<Renewal, PutError> {
    let (start, total_count) = (handle.read_time(), keys.len());
    keys.sort_unstable();
    keys.dedup();
    let operation = RenewOperation::new(&keys, options, *min_lease, *deadline, start.monotonic);
    let (lacking_keys, lease) = handle.run_operation(operation).await.into_results();
    if !handle.lock_state().view.has_usable_peer() {
        return Err(PutError::NoPeers);
    }
    options.progress.advance(total_count - lacking_keys.len());
    let copies = (keys.len() - lacking_keys.len()) as u64 * u64::from(options.replicas.get());
    Ok(Renewal { lacking_keys, copies, until: start.wall + lease })
}
