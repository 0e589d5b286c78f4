//! Bounded byte strings, which both packets and messages contain.

use std::ops::Deref;

use bytes::Bytes;
use ssz::{Decode, DecodeError, Encode};

/// SSZ's `ByteList[MAX]`, over [`Bytes`] so that large values are shared rather than copied.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Octets<const MAX: usize>(Bytes);

impl<const MAX: usize> Octets<MAX> {
    /// Wraps `bytes`. Returns `None` if it is longer than `MAX`.
    pub fn new(bytes: impl Into<Bytes>) -> Option<Self> {
        let bytes = bytes.into();
        (bytes.len() <= MAX).then_some(Self(bytes))
    }

    /// The number of `MAX`-byte chunks in `len` bytes. An empty message has one empty chunk.
    pub(crate) fn count_chunks(len: usize) -> usize {
        len.div_ceil(MAX).max(1)
    }

    /// Returns chunk `index` of `message`, or an empty chunk if `index` is out of range.
    pub(crate) fn get_chunk(message: &Bytes, index: u16) -> Self {
        let start = message.len().min(usize::from(index) * MAX);
        Self(message.slice(start..message.len().min(start + MAX)))
    }
}

impl<const MAX: usize> Deref for Octets<MAX> {
    type Target = Bytes;

    fn deref(&self) -> &Bytes {
        &self.0
    }
}

impl<const MAX: usize> From<Octets<MAX>> for Bytes {
    fn from(octets: Octets<MAX>) -> Self {
        octets.0
    }
}

impl<const MAX: usize> Encode for Octets<MAX> {
    fn is_ssz_fixed_len() -> bool {
        false
    }

    fn ssz_append(&self, buf: &mut Vec<u8>) {
        buf.extend_from_slice(&self.0);
    }

    fn ssz_bytes_len(&self) -> usize {
        self.0.len()
    }
}

impl<const MAX: usize> Decode for Octets<MAX> {
    fn is_ssz_fixed_len() -> bool {
        false
    }

    fn from_ssz_bytes(bytes: &[u8]) -> Result<Self, DecodeError> {
        if bytes.len() > MAX {
            return Err(DecodeError::InvalidByteLength { len: bytes.len(), expected: MAX });
        }
        Ok(Self(Bytes::copy_from_slice(bytes)))
    }
}

/// Concatenates `chunks` into one message.
pub(crate) fn join_chunks<'a>(chunks: impl Iterator<Item = &'a Bytes>) -> Bytes {
    chunks.map(|chunk| &chunk[..]).collect::<Vec<_>>().concat().into()
}
