//! The shape of a file's tree, which follows from its length. No I/O.
//!
//! Layer 0 is the file. A layer is split into *stripes*, and a stripe into *shards*, each of which
//! is a sample. The keys of those shards form the next layer, and the first layer that fits a shard
//! is stored in the root. A reader therefore knows the size of every sample before it requests it,
//! and a root cannot nest or repeat beyond its length.

use std::ops::Range;

use bytes::Bytes;
use strew_wire::Key;

/// The bytes of a file in one shard. With its index, a shard fits one packet. The Reed-Solomon
/// library keeps its output stable for multiples of 64 bytes.
pub const FILE_CHUNK: usize = 17 * SHARD_ALIGNMENT;
const SHARD_ALIGNMENT: usize = 64;

const PLAIN_CHUNK: usize = 1120;

/// The data shards of a full stripe.
const MAX_DATA_COUNT: usize = 128;

const MAGIC: &[u8] = b"stf";
pub(super) const KEY_SIZE: u64 = size_of::<Key>() as u64;

/// The version of a file's encoding.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum FileFormat {
    /// Format 1, which has no parity. It is read and renewed, but not used for new files.
    Plain = 1,
    /// Format 2.
    #[default]
    ErasureCoded = 2,
}

/// The shards of one stripe.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Stripe {
    pub(super) format: FileFormat,
    /// The bytes of its layer that it contains.
    pub(super) len: usize,
    pub(super) data_count: usize,
    pub(super) parity_count: usize,
    /// The bytes of its layer in each data shard but the last.
    pub(super) chunk_size: usize,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Layer {
    pub(super) format: FileFormat,
    pub(super) len: u64,
}

/// A decoded root.
pub(crate) struct Root {
    pub(crate) format: FileFormat,
    pub(crate) len: u64,
    /// The layers that are split into shards, from the file up.
    pub(super) layers: Vec<Layer>,
    /// The content of the layer above them.
    pub(super) top: Bytes,
}

/// The number of samples of a file of `len` bytes, including parity and duplicates.
pub fn file_samples(len: u64) -> u64 {
    1 + FileFormat::default().list_layers(len).iter().map(Layer::count_shards).sum::<u64>()
}

impl FileFormat {
    /// Returns the format with this version number.
    pub fn from_version(version: u8) -> Option<Self> {
        [Self::Plain, Self::ErasureCoded].into_iter().find(|format| *format as u8 == version)
    }

    pub(super) fn get_chunk_size(self) -> usize {
        if self == Self::Plain { PLAIN_CHUNK } else { FILE_CHUNK }
    }

    pub(super) fn get_stripe_size(self) -> usize {
        MAX_DATA_COUNT * self.get_chunk_size()
    }

    /// Whether the layer with this index and length is stored in the root.
    pub(super) fn is_top_layer(self, index: usize, len: u64) -> bool {
        len <= self.get_chunk_size() as u64 && (index > 0 || self != Self::Plain)
    }

    fn list_layers(self, mut len: u64) -> Vec<Layer> {
        let mut layers = Vec::new();
        while !self.is_top_layer(layers.len(), len) {
            let layer = Layer { format: self, len };
            layers.push(layer);
            len = layer.count_shards() * KEY_SIZE;
        }
        layers
    }
}

impl Stripe {
    /// `len` is at most the format's stripe size.
    pub(super) fn new(format: FileFormat, len: usize) -> Self {
        let data_count = len.div_ceil(format.get_chunk_size());
        if format == FileFormat::Plain || len == 0 {
            return Self {
                format,
                len,
                data_count,
                parity_count: 0,
                chunk_size: format.get_chunk_size(),
            };
        }
        // If each shard is lost with probability 0.16, a stripe of any size is lost with under 1e-7.
        let parity_count = data_count / 5 + (9 * data_count).isqrt() + 6;
        let chunk_size = len.div_ceil(data_count).next_multiple_of(SHARD_ALIGNMENT);
        Self { format, len, data_count, parity_count, chunk_size }
    }

    pub(super) fn count_shards(&self) -> usize {
        self.data_count + self.parity_count
    }

    /// The size of the sample with this index.
    pub(super) fn get_shard_size(&self, index: usize) -> usize {
        match self.format {
            FileFormat::Plain => self.chunk_size.min(self.len - index * self.chunk_size),
            FileFormat::ErasureCoded => 1 + self.chunk_size,
        }
    }
}

impl Layer {
    pub(super) fn get_stripe(&self, index: u64) -> Stripe {
        let size = self.format.get_stripe_size() as u64;
        Stripe::new(self.format, (self.len - index * size).min(size) as usize)
    }

    /// The indices of the stripes that contain these bytes.
    pub(super) fn find_stripes(&self, bytes: &Range<u64>) -> Range<u64> {
        let size = self.format.get_stripe_size() as u64;
        if bytes.is_empty() { 0..0 } else { bytes.start / size..bytes.end.div_ceil(size) }
    }

    /// The bytes of the next layer that contain the keys of these stripes.
    pub(super) fn find_keys(&self, stripes: &Range<u64>) -> Range<u64> {
        let full_count =
            Stripe::new(self.format, self.format.get_stripe_size()).count_shards() as u64;
        let get_offset = |stripe: u64| (stripe * full_count).min(self.count_shards()) * KEY_SIZE;
        get_offset(stripes.start)..get_offset(stripes.end)
    }

    pub(super) fn count_shards(&self) -> u64 {
        let size = self.format.get_stripe_size();
        let count_shards = |len| Stripe::new(self.format, len).count_shards() as u64;
        self.len / size as u64 * count_shards(size)
            + count_shards((self.len % size as u64) as usize)
    }
}

impl Root {
    pub(super) fn encode(format: FileFormat, len: u64, top: &[u8]) -> Bytes {
        [MAGIC, &[format as u8], &len.to_le_bytes(), top].concat().into()
    }

    pub(super) fn decode(sample: &Bytes) -> Option<Self> {
        let (version, rest) = sample.strip_prefix(MAGIC)?.split_first()?;
        let (format, (len, top)) = (FileFormat::from_version(*version)?, rest.split_first_chunk()?);
        let len = u64::from_le_bytes(*len);
        let layers = format.list_layers(len);
        let top_len = layers.last().map_or(len, |layer| layer.count_shards() * KEY_SIZE);
        (top.len() as u64 == top_len).then(|| Self {
            format,
            len,
            layers,
            top: sample.slice_ref(top),
        })
    }
}

pub(super) fn parse_keys(bytes: &[u8]) -> Vec<Key> {
    bytes.as_chunks().0.iter().copied().map(Key).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_stripe_survives_the_loss_of_40_percent_of_the_nodes() {
        for len in 1..=FileFormat::default().get_stripe_size() {
            let stripe = Stripe::new(FileFormat::default(), len);
            // The last data shard is not empty.
            assert!((stripe.data_count - 1) * stripe.chunk_size < len, "{len}");
            if len % FILE_CHUNK == 0 {
                let (count, loss) = (stripe.count_shards(), 0.4f64 * 0.4);
                let next_term = |term: &mut f64, lost: usize| {
                    *term *= (count + 1 - lost) as f64 / lost as f64 * loss / (1.0 - loss);
                    Some(*term)
                };
                let terms = (1..=count).scan((1.0 - loss).powi(count as i32), next_term);
                assert!(terms.skip(stripe.parity_count).sum::<f64>() < 1e-7, "{stripe:?}");
            }
        }
    }
}
