//! Progress reporting, and running independent jobs on several cores.

use std::{
    num::NonZeroUsize,
    sync::{
        Arc,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    thread,
};

use parking_lot::Mutex;
use sysinfo::{MemoryRefreshKind, RefreshKind, System};

/// The memory of a simulated put, up to that on 100,000 nodes.
const PUT_GIGABYTES: u64 = 4;

/// Returns the completed count and the total count of a stage. A total of 0 means unknown.
pub type Gauge = Arc<dyn Fn() -> (u64, u64) + Send + Sync>;

/// A callback that receives the name and the gauge of each stage when it begins.
pub type Watcher = Arc<dyn Fn(&'static str, Gauge) + Send + Sync>;

/// The number of simulations that the cores and the available memory can run in parallel.
pub(crate) fn count_parallel_simulations(gigabytes_each: u64) -> usize {
    let system = System::new_with_specifics(
        RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram()),
    );
    let available_bytes = system.map_or(0, |system| system.available_memory());
    let core_count = thread::available_parallelism().map_or(1, NonZeroUsize::get);
    ((available_bytes / (gigabytes_each << 30)) as usize).clamp(1, core_count)
}

/// The number of puts to run in parallel. The results of real ones depend on the machine's load.
pub(crate) fn count_parallel_puts(is_simulated: bool) -> usize {
    if is_simulated { count_parallel_simulations(PUT_GIGABYTES) } else { 1 }
}

/// Runs jobs and returns their results in order.
pub(crate) fn run_jobs<J: Sync, T: Send>(
    jobs: &[J],
    stage: &'static str,
    thread_count: usize,
    watcher: &Watcher,
    run_job: impl Fn(&J) -> T + Sync,
) -> Vec<T> {
    let (done_count, total_count) = (Arc::new(AtomicU64::new(0)), jobs.len() as u64);
    let gauge = done_count.clone();
    watcher(stage, Arc::new(move || (gauge.load(Relaxed), total_count)));
    let (next_index, results) = (AtomicUsize::new(0), Mutex::new(Vec::new()));
    thread::scope(|scope| {
        for _ in 0..thread_count {
            scope.spawn(|| {
                while let index = next_index.fetch_add(1, Relaxed)
                    && let Some(job) = jobs.get(index)
                {
                    let result = run_job(job);
                    results.lock().push((index, result));
                    done_count.fetch_add(1, Relaxed);
                }
            });
        }
    });
    let mut results = results.into_inner();
    results.sort_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}
