//! A guard that holds the local replicas of uncommitted pins, and releases them when dropped.

use std::{
    ops::Range,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use tokio::sync::oneshot;

use crate::{
    driver::Handle,
    protocol::job::Sample,
    store::interface::{Hold, StoreError},
};

pub(crate) struct HoldGuard {
    handle: Handle,
    /// One hold for all samples, or one hold per sample in insertion order.
    pub(crate) holds: Range<u64>,
    sample_count: AtomicU64,
}

impl HoldGuard {
    pub(crate) fn new(handle: Handle, holds: Range<u64>) -> Self {
        Self { handle, holds, sample_count: AtomicU64::new(0) }
    }

    pub(crate) fn count_samples(&self) -> u64 {
        self.sample_count.load(Relaxed)
    }

    /// Returns whether the store had capacity for all of `samples`.
    pub(crate) async fn pin_samples(
        &self,
        samples: impl ExactSizeIterator<Item = Sample>,
    ) -> Result<bool, StoreError> {
        let first = self.holds.start + self.sample_count.fetch_add(samples.len() as u64, Relaxed);
        let assign_hold =
            |(hold, (key, value)): (u64, _)| (Hold(hold.min(self.holds.end - 1)), key, value);
        let samples = (first..).zip(samples).map(assign_hold).collect();
        let stored =
            self.handle.get_config().store.pin(samples, self.handle.get_clock().now()).await?;
        Ok(!stored.contains(&false))
    }
}

impl Drop for HoldGuard {
    fn drop(&mut self) {
        drop(spawn_release(&self.handle, self.holds.clone().map(Hold).collect(), ()));
    }
}

/// Releases `holds` in a separate task, so that it completes even if the caller is cancelled. The
/// future resolves once the labels are cleared, which is atomic. The task then unpins the samples
/// incrementally, and drops `guard`.
pub(crate) fn spawn_release<G: Send + 'static>(
    handle: &Handle,
    holds: Vec<Hold>,
    guard: G,
) -> impl Future<Output = Result<(), StoreError>> + use<G> {
    let (sender, cleared) = oneshot::channel();
    // Without a runtime the node has stopped. Its next start releases the holds that have no label.
    match tokio::runtime::Handle::try_current().ok().filter(|_| !holds.is_empty()) {
        None => _ = sender.send(Ok(())),
        Some(runtime) => {
            let handle = handle.clone();
            runtime.spawn(async move {
                let store = &handle.get_config().store;
                let result =
                    store.label(holds.iter().map(|hold| (*hold, Vec::new())).collect()).await;
                let is_cleared = result.is_ok();
                _ = sender.send(result);
                if is_cleared && let Err(error) = store.unpin(&holds).await {
                    tracing::debug!(%error, "cannot release the samples of a removed pin");
                }
                handle.update_state(|state| state.schedule_expiry());
                drop(guard);
            });
        }
    }
    async { cleared.await.map_err(|error| StoreError(error.into()))? }
}
