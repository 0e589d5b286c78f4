//! Measures the time, traffic and memory of an operation.

use std::{
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::Duration,
};

use serde::{Deserialize, Serialize};
use strew_sim::Traffic;
use sysinfo::{Pid, ProcessRefreshKind, ProcessesToUpdate, System};
use tokio::{
    sync::oneshot,
    time::{Instant, timeout},
};

/// The time and the traffic of all nodes during an operation.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Cost {
    /// The duration in milliseconds.
    pub ms: f64,
    /// TALK_REQs, with resends and parts.
    pub requests: u64,
    /// UDP datagrams, with those of handshakes.
    pub datagrams: u64,
    /// The UDP payload bytes of those datagrams.
    pub bytes: u64,
}

impl Cost {
    pub(crate) fn from_traffic_delta(before: Traffic, after: Traffic, time: Duration) -> Self {
        Self {
            ms: to_millis(time),
            requests: after.requests - before.requests,
            datagrams: after.datagrams.saturating_sub(before.datagrams),
            bytes: after.bytes.saturating_sub(before.bytes),
        }
    }

    /// This cost without the traffic of `part`.
    pub(crate) fn subtract_traffic(self, part: Self) -> Self {
        Self {
            ms: self.ms,
            requests: self.requests.saturating_sub(part.requests),
            datagrams: self.datagrams.saturating_sub(part.datagrams),
            bytes: self.bytes.saturating_sub(part.bytes),
        }
    }
}

pub(crate) fn to_millis(time: Duration) -> f64 {
    time.as_micros() as f64 / 1000.0
}

/// Runs `work`, and samples the increase of `count` every 1 ms or 1/16 of the elapsed time,
/// whichever is longer.
pub(crate) async fn run_with_timeline<T>(
    work: impl Future<Output = T>,
    count: impl Fn() -> u64 + Send + 'static,
) -> (T, Vec<(f64, u64)>) {
    let (base, (stop, mut stopped), start) = (count(), oneshot::channel::<()>(), Instant::now());
    // Sampling runs in a separate task, since the originator may not yield for a long time.
    let observer = tokio::spawn(async move {
        let (mut timeline, mut is_finished) = (vec![(0.0, 0)], false);
        while !is_finished {
            let interval = Duration::from_millis(1).max(start.elapsed() / 16);
            is_finished = timeout(interval, &mut stopped).await.is_ok();
            timeline.push((to_millis(start.elapsed()), count().saturating_sub(base)));
        }
        timeline
    });
    let result = work.await;
    drop(stop);
    (result, observer.await.unwrap_or_default())
}

/// Returns the resident memory of this process in bytes.
pub fn read_resident_memory() -> Option<u64> {
    let (mut system, pid) = (System::new().ok()?, sysinfo::get_current_pid().ok()?);
    let refresh_kind = ProcessRefreshKind::nothing().without_tasks().with_memory();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, refresh_kind);
    Some(system.process(pid)?.memory())
}

/// Returns the bytes that these processes have written to disk since their start.
pub fn count_written_bytes(process_ids: impl Iterator<Item = u32>) -> Option<u64> {
    let (mut system, pids) = (System::new().ok()?, Vec::from_iter(process_ids.map(Pid::from_u32)));
    let refresh_kind = ProcessRefreshKind::nothing().without_tasks().with_disk_usage();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&pids), false, refresh_kind);
    pids.iter().map(|pid| Some(system.process(*pid)?.disk_usage().total_written_bytes)).sum()
}

/// Tracks the peak increase of the process's resident memory.
pub(crate) struct MemoryMonitor {
    stop: mpsc::Sender<()>,
    sampler: thread::JoinHandle<u64>,
}

impl MemoryMonitor {
    pub(crate) fn start() -> Self {
        let (baseline, (stop, stopped)) = (read_resident_memory(), mpsc::channel());
        let sampler = thread::spawn(move || {
            let mut peak = baseline;
            while stopped.recv_timeout(Duration::from_millis(50)) == Err(RecvTimeoutError::Timeout)
            {
                peak = peak.max(read_resident_memory());
            }
            peak.max(read_resident_memory()).unwrap_or(0) - baseline.unwrap_or(0)
        });
        Self { stop, sampler }
    }

    /// Returns the peak increase in bytes.
    pub(crate) fn finish_measurement(self) -> u64 {
        drop(self.stop);
        self.sampler.join().unwrap_or(0)
    }
}
