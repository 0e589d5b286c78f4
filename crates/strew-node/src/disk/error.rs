//! The errors of the database.

use std::{
    io,
    panic::{AssertUnwindSafe, catch_unwind},
    path::PathBuf,
};

use bytesize::ByteSize;
use strew::StoreError;

/// The format that this release writes.
pub(super) const FORMAT: u64 = 4;

/// Why the database cannot be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum DiskError {
    /// Another process has it open.
    #[error("another node is using it")]
    InUse,
    /// A later release has written it.
    #[error("it has format {0}, and this release reads format {FORMAT}; upgrade strew")]
    Newer(u64),
    /// It fails its checksums, or is not a strew database.
    #[error("it is damaged ({0}); restore it from a backup, or move it away to start empty")]
    Damaged(String),
    /// The disk has no free space.
    #[error("the disk is full")]
    DiskFull,
    /// The migration from an older format needs this many free bytes. Nothing has been changed.
    #[error("its migration to format {FORMAT} needs {} of free disk space", ByteSize(*.0))]
    NoSpaceForMigration(u64),
    /// A database of an older format exists at this path as well.
    #[error("an older database exists as well, at {0:?}; move one of them away")]
    Ambiguous(PathBuf),
    /// It has been closed.
    #[error("it is closed")]
    Closed,
    /// Any other failure of the file system.
    #[error("{0}")]
    Io(String),
}

/// Runs `operation`, and converts a panic to [`DiskError::Damaged`]. The engines trust the parts of a
/// file that have no checksum.
pub(super) fn catch_damage<T>(
    operation: impl FnOnce() -> Result<T, DiskError>,
) -> Result<T, DiskError> {
    let result = catch_unwind(AssertUnwindSafe(operation));
    result.unwrap_or_else(|_| Err(DiskError::Damaged("a file has an invalid structure".into())))
}

impl From<io::Error> for DiskError {
    fn from(error: io::Error) -> Self {
        use io::ErrorKind::{FileTooLarge, InvalidData, QuotaExceeded, StorageFull, UnexpectedEof};
        match error.kind() {
            StorageFull | QuotaExceeded | FileTooLarge => Self::DiskFull,
            InvalidData | UnexpectedEof => Self::Damaged(error.to_string()),
            _ => Self::Io(error.to_string()),
        }
    }
}

impl From<fjall::Error> for DiskError {
    fn from(error: fjall::Error) -> Self {
        match error {
            fjall::Error::Locked => Self::InUse,
            fjall::Error::Io(error) | fjall::Error::Storage(fjall::LsmError::Io(error)) => {
                error.into()
            }
            fjall::Error::Poisoned => Self::Io(
                "a background write has failed, because the disk is full or a file is damaged"
                    .into(),
            ),
            error => Self::Damaged(format!("{error:?}")),
        }
    }
}

impl From<DiskError> for StoreError {
    fn from(error: DiskError) -> Self {
        Self(error.into())
    }
}
