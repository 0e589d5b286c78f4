//! The reassembly of a request from its parts and its parity. No I/O.

use std::collections::BTreeMap;

use bytes::Bytes;

use crate::{
    budget::{MAX_MESSAGE, PARITY_CHUNK, REQUEST_CHUNK},
    octets::{Octets, join_chunks},
    packet::{Parity, Push, Reason},
    parity::{MAX_DATA_PARTS, MAX_PARITY_PARTS, restore_request},
};

/// A PUSH or PARITY frame.
pub(super) struct RequestPart {
    pub(super) id: u32,
    /// The parity parts follow the others.
    pub(super) index: u16,
    /// The number of parts without the parity.
    pub(super) total: u16,
    pub(super) chunk: Bytes,
    /// The size of the request, which only a parity part states.
    size: Option<u16>,
}

pub(super) struct Assembly {
    total: u16,
    chunks: BTreeMap<u16, Bytes>,
    size: Option<u16>,
}

impl TryFrom<Push> for RequestPart {
    type Error = Reason;

    fn try_from(Push { id, index, total, chunk }: Push) -> Result<Self, Reason> {
        if usize::from(total) > Octets::<REQUEST_CHUNK>::count_chunks(MAX_MESSAGE) {
            return Err(Reason::TooLarge);
        }
        if index >= total || (index + 1 < total && chunk.len() < REQUEST_CHUNK) {
            return Err(Reason::Invalid);
        }
        Ok(Self { id, index, total, chunk: chunk.into(), size: None })
    }
}

impl TryFrom<Parity> for RequestPart {
    type Error = Reason;

    fn try_from(Parity { id, size, index, chunk }: Parity) -> Result<Self, Reason> {
        let total = size.div_ceil(REQUEST_CHUNK as u16);
        if !(2..=MAX_DATA_PARTS).contains(&total.into())
            || usize::from(index) >= MAX_PARITY_PARTS
            || chunk.len() != PARITY_CHUNK
        {
            return Err(Reason::Invalid);
        }
        Ok(Self {
            id,
            index: total + u16::from(index),
            total,
            chunk: chunk.into(),
            size: Some(size),
        })
    }
}

impl Assembly {
    pub(super) fn new(total: u16) -> Self {
        Self { total, chunks: BTreeMap::new(), size: None }
    }

    /// Returns the request if `part` completes it.
    pub(super) fn insert_part(&mut self, part: RequestPart) -> Result<Option<Bytes>, Reason> {
        if part.total != self.total {
            return Err(Reason::Invalid);
        }
        if self.total == 1 {
            return Ok(Some(part.chunk));
        }
        self.chunks.insert(part.index, part.chunk);
        self.size = self.size.or(part.size);
        match self.size {
            _ if self.chunks.len() < self.total.into() => Ok(None),
            None => Ok(Some(join_chunks(self.chunks.values()))),
            Some(size) => {
                restore_request(&self.chunks, size.into()).ok_or(Reason::Invalid).map(Some)
            }
        }
    }
}
