//! The commitments of a block, from which the keys of its columns follow. No I/O.

use std::{fmt, str::FromStr, sync::Arc};

use sha2::{Digest, Sha256};
use strew::{Key, PutError, wire::ParseIdError};

use super::segment::MAX_SEGMENT_CELLS;
use crate::cell::{CELLS, Commitment};

/// The hash by which a transaction refers to a blob (EIP-4844).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct VersionedHash(pub [u8; 32]);

impl From<Commitment> for VersionedHash {
    fn from(commitment: Commitment) -> Self {
        let mut hash: [u8; 32] = Sha256::digest(commitment.0).into();
        hash[0] = 1;
        Self(hash)
    }
}

impl fmt::Display for VersionedHash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Key(self.0).fmt(f)
    }
}

/// Takes hex in either case, with or without `0x`, quotes and spaces.
impl FromStr for VersionedHash {
    type Err = ParseIdError;

    fn from_str(text: &str) -> Result<Self, ParseIdError> {
        text.parse().map(|Key(bytes)| Self(bytes))
    }
}

/// The `blob_kzg_commitments` of a block, in order. Cheap to clone.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BlockCommitments(Arc<[Commitment]>);

/// Why a block cannot be published.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum BlockError {
    /// A blob has this many proofs.
    #[error("a blob requires {CELLS} cell proofs, not {0}")]
    ProofCount(usize),
    /// The column at this position of the input does not match the block.
    #[error("column {0} of the input must have one cell of each blob, in order and with one index")]
    MalformedColumn(usize),
    /// Not all columns have been stored.
    #[error(transparent)]
    Put(#[from] PutError),
}

impl FromIterator<Commitment> for BlockCommitments {
    fn from_iter<I: IntoIterator<Item = Commitment>>(commitments: I) -> Self {
        Self(commitments.into_iter().collect())
    }
}

impl BlockCommitments {
    /// The commitments.
    pub fn as_slice(&self) -> &[Commitment] {
        &self.0
    }

    /// The blobs whose cells share a segment.
    pub(super) fn iter_groups(&self) -> std::slice::Chunks<'_, Commitment> {
        self.0.chunks(MAX_SEGMENT_CELLS)
    }
}
