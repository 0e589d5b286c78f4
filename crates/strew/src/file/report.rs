//! The result and the errors of a file transfer.

use std::{io, time::SystemTime};

use strew_wire::{Family, Key};

use super::layout::FileFormat;
use crate::types::{failure::FailedPeers, get::GetError, report::PutError};

/// The result of putting a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FileReport {
    /// The file's key, which depends only on its content.
    pub key: Key,
    /// The file's length in bytes.
    pub len: u64,
    /// The acknowledged replicas of all its samples. Equal samples count once in each 9 MB.
    pub copies: u64,
    /// The earliest end of any of their leases.
    pub until: SystemTime,
}

/// What the root of a file states.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FileInfo {
    /// The file's length in bytes.
    pub len: u64,
    /// Its encoding.
    pub format: FileFormat,
}

/// What the closest nodes claim to hold of a file, or of a single sample.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct FileCheck {
    /// `None` if the key is that of a sample that is no file's root.
    pub file: Option<FileInfo>,
    /// The number of its samples, with the root and the parity.
    pub samples: u64,
    /// The samples that have a replica.
    pub present_samples: u64,
    /// The replicas of all samples.
    pub copies: u64,
    /// The replicas of the root.
    pub root_copies: u64,
    /// How many more shards the weakest stripe can lose, or `None` if there is only the root. If it
    /// is negative, the file can be read only from a node that has pinned it.
    pub min_margin: Option<i64>,
    /// When the first lease ends, if any holder has reported one.
    pub until: Option<SystemTime>,
}

/// Why a file could not be put or read.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum FileError {
    /// The source or the sink failed, or did not finish before the deadline.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// Some of its samples did not get all their replicas.
    #[error(transparent)]
    Put(#[from] PutError),
    /// The get could not start.
    #[error(transparent)]
    Get(#[from] GetError),
    /// The closest nodes do not have this sample of the file.
    #[error("sample {0} is not in the network")]
    NotThere(Key),
    /// The closest nodes to this sample of the file did not respond before the deadline.
    #[error("could not ask for sample {0}{1}")]
    CouldNotAsk(Key, FailedPeers),
    /// The holders of this sample may be reachable only on a family that this node lacks.
    #[error(
        "could not ask for sample {0}: the network stores on {1}, and this node has no {1} socket"
    )]
    MissingFamily(Key, Family),
    /// This sample is not a file's root, or not of the size that its root implies.
    #[error("sample {0} is not part of a well-formed file")]
    Malformed(Key),
    /// The local store has no capacity for a pin's local replica.
    #[error("the local store is full")]
    NoRoom,
    /// A range starts after the end of the file.
    #[error("the offset is {offset}, and the file has {len} bytes")]
    OutOfRange {
        /// The start of the range.
        offset: u64,
        /// The length of the file.
        len: u64,
    },
    /// The file, or the requested range of it, is longer than [`GetOptions::max_file`](crate::GetOptions::max_file).
    #[error("the file has {len} bytes, and the limit is {limit}")]
    TooLarge {
        /// The length that its root states.
        len: u64,
        /// The limit.
        limit: u64,
    },
}
