//! Holds the cells that arrive before their block.

use std::{collections::HashMap, time::Duration};

use parking_lot::Mutex;
use strew::NodeId;
use tokio::{
    sync::Notify,
    time::{Instant, timeout},
};

/// A block that arrives later has missed its attestation deadline.
const MAX_WAIT: Duration = Duration::from_secs(4);

/// The interval of the checks for a host that does not announce its blocks.
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// The limits on the cells that wait. Further ones are unverified at once.
const MAX_CELLS_PER_SENDER: usize = 2048;
const MAX_CELLS: usize = 8192;

#[derive(Default)]
pub(super) struct EarlyCells {
    counts: Mutex<HashMap<NodeId, usize>>,
    pub(super) block_announced: Notify,
}

/// Counts cells of one sender as waiting until it is dropped.
struct Reservation<'a>(&'a EarlyCells, NodeId, usize);

impl EarlyCells {
    /// Waits until `are_known` is true or `MAX_WAIT` elapses, if there is capacity for the cells of `senders`.
    pub(super) async fn wait_for_block(&self, senders: &[NodeId], are_known: impl Fn() -> bool) {
        let reserve_run = |run: &[NodeId]| self.reserve_cells(run[0], run.len());
        let reservations: Option<Vec<_>> = senders.chunk_by(NodeId::eq).map(reserve_run).collect();
        let end = Instant::now() + MAX_WAIT;
        while reservations.is_some() && Instant::now() < end {
            let announcement = self.block_announced.notified();
            if are_known() {
                return;
            }
            _ = timeout(POLL_INTERVAL, announcement).await;
        }
    }

    fn reserve_cells(&self, sender: NodeId, count: usize) -> Option<Reservation<'_>> {
        let mut counts = self.counts.lock();
        let sender_count = counts.get(&sender).unwrap_or(&0) + count;
        let has_capacity = sender_count <= MAX_CELLS_PER_SENDER
            && counts.values().sum::<usize>() + count <= MAX_CELLS;
        has_capacity.then(|| {
            counts.insert(sender, sender_count);
            Reservation(self, sender, count)
        })
    }
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        let Self(cells, sender, count) = *self;
        let mut counts = cells.counts.lock();
        if let Some(held) = counts.remove(&sender).filter(|held| *held > count) {
            counts.insert(sender, held - count);
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::future::join_all;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn cells_beyond_limits_do_not_wait() {
        let (early, start) = (EarlyCells::default(), Instant::now());
        let has_waited = async |sender: u8| {
            early.wait_for_block(&[NodeId([sender; 32]); MAX_CELLS_PER_SENDER], || false).await;
            start.elapsed() >= MAX_WAIT
        };
        let results = join_all([0, 0, 1, 2, 3, 4].map(has_waited)).await;
        assert_eq!(results, [true, false, true, true, true, false]);
        assert!(early.counts.lock().is_empty());
    }
}
