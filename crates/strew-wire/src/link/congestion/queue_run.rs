//! Measures the delivered rate while the responses show a queue.

use std::time::{Duration, Instant};

use super::interval::Bytes;

/// Since when the responses have shown a queue without interruption, and their bytes after the first.
#[derive(Debug, Default)]
pub(super) struct QueueRun(Option<(Instant, Bytes)>);

impl QueueRun {
    pub(super) fn record_response(&mut self, is_queued: bool, bytes: Bytes, now: Instant) {
        self.0 = is_queued.then(|| match self.0 {
            Some((start, sum)) => {
                (start, [0, 1].map(|index| sum[index].saturating_add(bytes[index])))
            }
            None => (now, [0; 2]),
        });
    }

    /// The direction that has carried more and its rate, once the run has `min_duration` and `min_bytes`.
    pub(super) fn measure_rate(
        &self,
        min_duration: Duration,
        min_bytes: u32,
        now: Instant,
    ) -> Option<(usize, f64)> {
        let (start, sum) = self.0.filter(|(start, _)| now >= *start + min_duration)?;
        let index = usize::from(sum[1] > sum[0]);
        (sum[index] >= min_bytes)
            .then(|| (index, f64::from(sum[index]) / (now - start).as_secs_f64()))
    }
}
