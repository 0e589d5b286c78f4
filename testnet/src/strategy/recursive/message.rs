//! The messages between hops.

use ssz_derive::{Decode, Encode};
use strew::{Bytes, ContentHash, Key, Validator};
use strew_wire::{
    budget::REQUEST_CHUNK,
    message::{OFFSET, Value},
};

/// The maximum size of a message. It is sliced, so its packets are full. Larger messages would save
/// few bytes and delay the next hop.
const MAX_MESSAGE_SIZE: usize = 64 * REQUEST_CHUNK;

/// The bytes that one task hashes.
const BYTES_PER_TASK: usize = 1 << 20;

/// Whether samples are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Encode, Decode)]
#[ssz(enum_behaviour = "tag")]
pub(crate) enum Pass {
    Real,
    /// Sends keys instead of values and stores nothing. This opens the connections on the values'
    /// paths.
    DryRun,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
#[ssz(enum_behaviour = "tag")]
pub(super) enum Task {
    /// Route the samples to their closest nodes.
    Route,
    /// Store the samples on the receiver.
    Store,
}

/// A request. Its response is the replica count of each value, as a list of `u16`.
#[derive(Encode, Decode)]
pub(super) struct Batch {
    pub(super) pass: Pass,
    pub(super) task: Task,
    /// The nodes that have received these values, the receiver of this batch included.
    pub(super) hop_count: u8,
    values: Vec<Value>,
}

#[derive(Clone)]
pub(crate) struct Sample {
    pub(crate) key: Key,
    pub(super) value: Bytes,
}

impl Sample {
    fn new(value: Bytes) -> Option<Self> {
        Some(Self { key: ContentHash.key(&value)?, value })
    }

    fn get_payload(&self, pass: Pass) -> Bytes {
        match pass {
            Pass::Real => self.value.clone(),
            Pass::DryRun => Bytes::copy_from_slice(&self.key.0),
        }
    }

    pub(super) fn get_encoded_size(&self) -> usize {
        OFFSET + self.value.len()
    }
}

/// Returns the distinct samples sorted by key, so that samples with the same path share messages.
/// Like the library, it hashes a large batch on all workers of the runtime.
pub(crate) async fn derive_samples(values: &[Bytes]) -> Vec<Sample> {
    let derive = |values: Vec<Bytes>| Vec::from_iter(values.into_iter().filter_map(Sample::new));
    let task_count = values.iter().map(Bytes::len).sum::<usize>() / BYTES_PER_TASK;
    let mut samples = if task_count < 2 {
        derive(values.to_vec())
    } else {
        let chunks = values.chunks(values.len().div_ceil(task_count)).map(<[_]>::to_vec);
        let tasks = Vec::from_iter(chunks.map(|chunk| tokio::spawn(async move { derive(chunk) })));
        futures::future::join_all(tasks).await.into_iter().flatten().flatten().collect()
    };
    samples.sort_unstable_by_key(|sample| sample.key);
    samples.dedup_by_key(|sample| sample.key);
    samples
}

impl Batch {
    const HEADER_SIZE: usize = 1 + 1 + 1 + OFFSET;

    pub(super) fn new<'a>(
        pass: Pass,
        task: Task,
        hop_count: u8,
        samples: impl Iterator<Item = &'a Sample>,
    ) -> Self {
        Self {
            pass,
            task,
            hop_count,
            values: samples.filter_map(|s| Value::new(s.get_payload(pass))).collect(),
        }
    }

    pub(super) fn into_samples(self) -> Option<Vec<Sample>> {
        let sample = |value: Value| match self.pass {
            Pass::Real => Sample::new(value.into()),
            Pass::DryRun => {
                Some(Sample { key: Key(value[..].try_into().ok()?), value: value.into() })
            }
        };
        self.values.into_iter().map(sample).collect()
    }

    /// Returns how many of `sizes` fit in the next message, at least 1. `size_limit` is set for a
    /// message that opens the connection.
    pub(super) fn count_fitting_samples(
        sizes: impl Iterator<Item = usize>,
        size_limit: Option<usize>,
    ) -> usize {
        let (mut total, max_size) = (Self::HEADER_SIZE, size_limit.unwrap_or(MAX_MESSAGE_SIZE));
        let fits = |size: &usize| {
            total += size;
            total <= max_size
        };
        sizes.take_while(fits).count().max(1)
    }
}
