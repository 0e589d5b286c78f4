//! Derives the keys of a put on all workers of the runtime.

use std::{ops::Range, sync::Arc};

use bytes::Bytes;
use futures::{StreamExt, future, stream};
use strew_wire::budget::MAX_VALUE;
use tokio::runtime::Handle;

use crate::{
    protocol::operation::{Batch, DerivedKey},
    types::report::Shortfall,
    validator::Validator,
};

/// The number of bytes that one task hashes, which takes about 1 ms.
const HASH_CHUNK_BYTES: usize = 1 << 20;

/// The fixed cost of hashing one value, expressed in bytes.
const HASH_OVERHEAD_BYTES: usize = 128;

/// Values that span only one chunk are hashed on the calling task.
pub(crate) async fn derive_keys(values: Vec<Bytes>, validator: Arc<dyn Validator>) -> Batch {
    let (chunks, values) = (split_into_chunks(&values), Arc::new(values));
    let mut batch = Batch::new(values.clone());
    let keys = move |chunk: Range<usize>| -> Vec<DerivedKey> {
        let key = |value: &Bytes| match value.len() {
            ..=MAX_VALUE => validator.key(value).ok_or(Shortfall::Invalid),
            _ => Err(Shortfall::TooLarge),
        };
        values[chunk].iter().map(key).collect()
    };
    if let [chunk] = &chunks[..] {
        batch.append_keys(keys(chunk.clone()));
        return batch.sort_and_deduplicate();
    }
    let spawn = |chunk: Range<usize>| {
        let keys = keys.clone();
        let work = move || keys(chunk.clone());
        let task = tokio::spawn(future::lazy({
            let work = work.clone();
            move |_| work()
        }));
        // If the validator panicked, run it again here to propagate the panic to the caller.
        async move { task.await.unwrap_or_else(|_| work()) }
    };
    let workers = Handle::current().metrics().num_workers();
    let mut derived = stream::iter(chunks).map(spawn).buffered(2 * workers);
    while let Some(keys) = derived.next().await {
        batch.append_keys(keys);
    }
    batch.sort_and_deduplicate()
}

/// Splits `values` into index ranges of about [`HASH_CHUNK_BYTES`] each.
fn split_into_chunks(values: &[Bytes]) -> Vec<Range<usize>> {
    let (mut chunks, mut start, mut bytes) = (Vec::new(), 0, 0);
    for (value, end) in values.iter().zip(1..) {
        bytes += HASH_OVERHEAD_BYTES + value.len();
        if bytes >= HASH_CHUNK_BYTES || end == values.len() {
            chunks.push(start..end);
            (start, bytes) = (end, 0);
        }
    }
    chunks
}
