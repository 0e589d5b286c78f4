//! Returns the space of removed samples to the file system.
//!
//! fjall compacts only as new writes arrive, so an idle node would keep that space.

use std::thread::{self, JoinHandle};

use super::{
    error::{DiskError, catch_damage},
    schema::{Counters, Keyspaces},
};

/// Space is reclaimed once the removed samples exceed this size, and 1 in `REMOVED_RATIO` bytes.
const MIN_REMOVED_BYTES: u64 = 8 << 20;
const REMOVED_RATIO: u64 = 20;

/// A compaction that cannot free this much is not worth its writes.
const MIN_FREED_BYTES: u64 = 256 << 10;

#[derive(Default)]
pub(super) struct Reclaimer(Option<JoinHandle<Result<(), DiskError>>>);

impl Reclaimer {
    /// Returns the error of a pass that has ended, and starts the next if it is due.
    pub(super) fn poll_pass(
        &mut self,
        keyspaces: &Keyspaces,
        counters: &mut Counters,
    ) -> Result<(), DiskError> {
        if self.0.as_ref().is_some_and(|pass| !pass.is_finished()) {
            return Ok(());
        }
        self.wait_for_pass()?;
        if is_pass_due(keyspaces, counters) {
            let (keyspaces, sample_count) = (keyspaces.clone(), counters.samples);
            let reclaim = move || catch_damage(|| reclaim_space(&keyspaces, sample_count));
            self.0 = Some(thread::Builder::new().name("strew-reclaim".into()).spawn(reclaim)?);
            counters.removed_bytes = 0;
        }
        Ok(())
    }

    pub(super) fn is_running(&self) -> bool {
        self.0.is_some()
    }

    pub(super) fn wait_for_pass(&mut self) -> Result<(), DiskError> {
        match self.0.take().and_then(|pass| pass.join().ok()) {
            // A compaction that fails has lost no data. The next start deletes its output.
            Some(Err(DiskError::DiskFull)) | None => Ok(()),
            // fjall cannot rewrite a file with a damaged value. Its other values remain readable, and it is
            // deleted when they have been removed.
            Some(Err(DiskError::Damaged(cause))) => {
                tracing::error!(
                    cause,
                    "a damaged file of the store delays the return of its space"
                );
                Ok(())
            }
            Some(result) => result,
        }
    }
}

fn is_pass_due(keyspaces: &Keyspaces, counters: &Counters) -> bool {
    // A few removed samples can be the last ones in files that are otherwise stale.
    let is_mostly_stale = || keyspaces.values.disk_space() > 2 * counters.bytes + MIN_FREED_BYTES;
    counters.removed_bytes > counters.bytes / REMOVED_RATIO
        && (counters.removed_bytes >= MIN_REMOVED_BYTES || is_mostly_stale())
}

fn reclaim_space(keyspaces: &Keyspaces, sample_count: u64) -> Result<(), DiskError> {
    let Keyspaces { index, values, expiry, members, notes, .. } = keyspaces;
    keyspaces.flush_memtables()?;
    if index.approximate_len() as u64 > 3 * sample_count {
        [index, expiry, members, notes].iter().try_for_each(|keyspace| keyspace.major_compact())?;
    }
    // The first compaction finds the removed values. Each later one deletes the files without any
    // other, and rewrites a quarter of the stale files.
    values.major_compact()?;
    loop {
        let size = values.disk_space();
        values.major_compact()?;
        if values.disk_space() + MIN_FREED_BYTES > size {
            break;
        }
    }
    // fjall deletes replaced files when it next rotates a memtable.
    notes.remove("unused")?;
    keyspaces.flush_memtables()
}
