//! Progress reporting for operations.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

/// Counts the samples of the operations that it is passed to. Clones share the counters.
#[derive(Clone, Debug, Default)]
pub struct Progress(Arc<Counts>);

#[derive(Debug, Default)]
struct Counts {
    done: AtomicU64,
    total: AtomicU64,
}

impl Progress {
    /// The number of samples that have been processed, successfully or not.
    pub fn done(&self) -> u64 {
        self.0.done.load(Relaxed)
    }

    /// The number of samples known so far.
    pub fn total(&self) -> u64 {
        self.0.total.load(Relaxed)
    }

    pub(crate) fn add_to_total(&self, samples: u64) {
        self.0.total.fetch_add(samples, Relaxed);
    }

    pub(crate) fn advance(&self, samples: usize) {
        self.0.done.fetch_add(samples as u64, Relaxed);
    }
}
