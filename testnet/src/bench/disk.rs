//! The results and the targets of nodes with disks.

use serde::{Deserialize, Serialize};

use super::verdict::{Bound::AtMost, Verdict};

pub(super) const DISK: &str = "disk";

/// The result of `strew testnet disk`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct DiskReport {
    /// The time of `strew put` on five nodes in memory.
    pub memory_put_ms: f64,
    /// The same on five processes with disks.
    pub disk_put_ms: f64,
    /// The bytes that those processes have written for it.
    pub written_bytes: u64,
    /// The bytes of the values in their stores.
    pub stored_bytes: u64,
    /// The time of `strew unpin`.
    pub unpin_ms: f64,
    /// The time of 2,000 RPC puts of 1,000 B, 64 at a time.
    pub single_puts_ms: f64,
    /// The `put.floor_ms` of the same samples.
    pub floor_ms: f64,
}

pub(super) fn evaluate_disk_targets(runs: &[DiskReport], has_failed: bool) -> [Verdict; 4] {
    let evaluate = |what, max_ratio, get_ratio: fn(&DiskReport) -> f64| {
        let ratios = runs.iter().map(get_ratio).collect();
        Verdict::new(DISK, what, AtMost(max_ratio), Some(ratios), has_failed)
    };
    [
        evaluate("× the put in memory", 1.5, |run| run.disk_put_ms / run.memory_put_ms),
        evaluate("bytes written per stored byte", 1.5, |run| {
            run.written_bytes as f64 / run.stored_bytes as f64
        }),
        evaluate("× floor for single puts", 3.0, |run| run.single_puts_ms / run.floor_ms),
        evaluate("× the put for its unpin", 0.1, |run| run.unpin_ms / run.disk_put_ms),
    ]
}
