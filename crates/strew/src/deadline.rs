//! Optional deadlines for asynchronous work.

use std::time::{Duration, Instant};

use strew_wire::clock;
use tokio::time::timeout_at;

/// Converts `timeout` to a deadline. Returns `None` if there is no timeout or it overflows
/// `Instant`.
pub(crate) fn compute_deadline(timeout: Option<Duration>) -> Option<Instant> {
    clock::now().checked_add(timeout?)
}

/// Runs `work` until `deadline`. Returns `None` if it times out.
pub(crate) async fn run_until_deadline<T>(
    deadline: Option<Instant>,
    work: impl Future<Output = T>,
) -> Option<T> {
    match deadline {
        Some(deadline) => timeout_at(deadline.into(), work).await.ok(),
        None => Some(work.await),
    }
}
