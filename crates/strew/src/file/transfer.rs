//! What the reader and the writer share.

use std::{io, time::Instant};

use super::report::FileError;
use crate::{
    deadline::run_until_deadline, hold_guard::HoldGuard, protocol::job::Sample,
    types::get::GetError,
};

/// The number of stripes in one put or get.
pub(super) const BATCH_STRIPES: usize = 64;

/// The number of concurrent batches, so that the link is not idle while the last requests of one
/// batch complete.
pub(super) const MAX_CONCURRENT_BATCHES: usize = 2;

pub(super) async fn run_io_until_deadline<T>(
    deadline: Option<Instant>,
    io: impl Future<Output = io::Result<T>>,
) -> Result<T, FileError> {
    Ok(run_until_deadline(deadline, io)
        .await
        .unwrap_or_else(|| Err(io::ErrorKind::TimedOut.into()))?)
}

/// Pins `samples` locally if the transfer is part of a pin.
pub(crate) async fn pin_samples(
    hold_guard: Option<&HoldGuard>,
    samples: Vec<Sample>,
) -> Result<(), FileError> {
    let Some(hold_guard) = hold_guard.filter(|_| !samples.is_empty()) else { return Ok(()) };
    let is_stored = hold_guard.pin_samples(samples.into_iter()).await.map_err(GetError::from)?;
    is_stored.ok_or(FileError::NoRoom)
}
