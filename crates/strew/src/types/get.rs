//! The options, results and errors of a get.

use std::{collections::HashMap, time::Duration};

use bytes::Bytes;
use strew_wire::{Key, Kind};

use super::{failure::FailedPeers, progress::Progress};
use crate::store::interface::StoreError;

/// Options for [`Node::get`](crate::Node::get).
#[derive(Clone, Debug)]
pub struct GetOptions {
    /// The kind of the samples. Default: [`Kind::CONTENT`].
    pub kind: Kind,
    /// The expected size of each value in bytes. If it is set, even values of several packets
    /// arrive in one round trip. Default: estimated from the first values.
    pub size: Option<usize>,
    /// The item that the samples belong to, whose providers are queried for the samples that the
    /// closest nodes lack. Default: the providers of each sample's own key.
    pub part_of: Option<Key>,
    /// Which block of that item each sample is, so that only providers that cover it are queried.
    /// Default: unknown.
    pub blocks: HashMap<Key, u8>,
    /// The largest file that [`Node::get_file`](crate::Node::get_file) reads. Default: 16 GiB.
    pub max_file: u64,
    /// The maximum number of bytes that one get returns. Default: 4 GiB.
    pub max_bytes: usize,
    /// How long to poll for samples that may still be in flight. During this time the closest nodes
    /// are queried repeatedly for missing samples, and the search widens afterwards. A third of
    /// `timeout`, at most 2 s, is reserved for the wider search. Default: zero.
    pub wait: Duration,
    /// The timeout, after which the get returns its partial result. Default: none, so it returns
    /// when no candidate peer remains.
    pub timeout: Option<Duration>,
    /// Counts the keys as they are resolved.
    pub progress: Progress,
}

impl Default for GetOptions {
    fn default() -> Self {
        let progress = Progress::default();
        Self {
            kind: Kind::CONTENT,
            size: None,
            part_of: None,
            blocks: HashMap::new(),
            max_file: 16 << 30,
            max_bytes: u32::MAX as usize,
            wait: Duration::ZERO,
            timeout: None,
            progress,
        }
    }
}

/// The result of a get for one key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Retrieval {
    /// The value, which the validator has accepted.
    Found(Bytes),
    /// During this get, the 20 closest live participants (or all that there are) and the key's
    /// providers have responded without it, and every closer peer was found dead.
    NotThere,
    /// Too few of those nodes responded before the deadline, or the validator cannot verify the
    /// value yet.
    CouldNotAsk,
}

impl Retrieval {
    /// The value, if it was found.
    pub fn value(&self) -> Option<&Bytes> {
        match self {
            Self::Found(value) => Some(value),
            Self::NotThere | Self::CouldNotAsk => None,
        }
    }
}

/// The result of [`Node::get_with_report`](crate::Node::get_with_report).
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct GetReport {
    /// In the order in which the keys were given.
    pub retrievals: Vec<Retrieval>,
    /// The causes of [`Retrieval::CouldNotAsk`].
    pub failed_peers: FailedPeers,
}

/// Why a get could not start.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum GetError {
    /// The node has no validator for the kind.
    #[error("there is no validator for kind {}", .0.0)]
    UnknownKind(Kind),
    /// The values exceed [`GetOptions::max_bytes`].
    #[error("the values have over {0} bytes; ask for fewer at a time")]
    TooLarge(usize),
    /// The node's own store cannot be read.
    #[error(transparent)]
    Store(#[from] StoreError),
}
