//! The erasure code of a request: any of its parts and parity parts restore it, if there are as many as it has
//! parts. No I/O.

use std::collections::BTreeMap;

use bytes::Bytes;

use crate::{
    budget::{PARITY_CHUNK, REQUEST_CHUNK},
    octets::{Octets, join_chunks},
};

/// A longer request has no parity, since a retransmission adds little to its duration.
pub(crate) const MAX_DATA_PARTS: usize = 32;

/// The code always has this many recovery shards, of which a requester sends the first.
pub(crate) const MAX_PARITY_PARTS: usize = 4;

/// Returns the first `count` parity parts of `request`.
pub(crate) fn encode_parity(request: &[u8], count: usize) -> Vec<Octets<PARITY_CHUNK>> {
    if count == 0 {
        return Vec::new();
    }
    let shards = request.chunks(REQUEST_CHUNK).map(pad_chunk);
    let parity = reed_solomon_simd::encode(shards.len(), MAX_PARITY_PARTS, shards)
        .expect("the code supports MAX_DATA_PARTS shards");
    parity.into_iter().take(count).filter_map(Octets::new).collect()
}

/// Restores a request of `size` bytes from `chunks` by index, in which the parity parts follow the others.
pub(crate) fn restore_request(chunks: &BTreeMap<u16, Bytes>, size: usize) -> Option<Bytes> {
    let part_count = size.div_ceil(REQUEST_CHUNK);
    let shards = chunks.iter().map(|(index, chunk)| (usize::from(*index), pad_chunk(chunk)));
    let (parts, parity): (Vec<_>, Vec<_>) = shards.partition(|(index, _)| *index < part_count);
    let parity = parity.into_iter().map(|(index, shard)| (index - part_count, shard));
    let restored =
        reed_solomon_simd::decode(part_count, MAX_PARITY_PARTS, parts.clone(), parity).ok()?;
    let parts = BTreeMap::from_iter(parts.into_iter().chain(restored));
    let chunks =
        Vec::from_iter(parts.into_values().map(|shard| Bytes::from(shard).slice(..REQUEST_CHUNK)));
    Some(join_chunks(chunks.iter()).slice(..size))
}

fn pad_chunk(chunk: &[u8]) -> Vec<u8> {
    let mut shard = chunk.to_vec();
    shard.resize(PARITY_CHUNK, 0);
    shard
}
