//! Builds the tree of a file from a stream. No I/O.

use bytes::Bytes;
use strew_wire::{Key, Kind};

use super::layout::{FileFormat, Root, Stripe};
use crate::protocol::job::Sample;

/// A stripe and its shards.
pub(super) type EncodedStripe = (Stripe, Vec<Sample>);

/// Holds one unfinished stripe for each layer.
#[derive(Debug, Default)]
pub(super) struct Builder {
    format: FileFormat,
    layers: Vec<PendingLayer>,
}

#[derive(Debug, Default)]
struct PendingLayer {
    len: u64,
    unfinished: Vec<u8>,
}

/// Computes the key of a file incrementally, from slices of any size.
#[derive(Debug, Default)]
pub struct FileHasher(Builder);

/// The samples of a file that is in memory. The last is its root, whose key is the file's.
pub fn cut_file(file: &Bytes) -> Vec<Bytes> {
    let (mut builder, mut samples) = (Builder::default(), Vec::new());
    let emit = &mut |(_, shards): EncodedStripe| {
        samples.extend(shards.into_iter().map(|(_, value)| value))
    };
    builder.append_bytes(file, emit);
    let (_, (_, root)) = builder.finish_tree(emit);
    samples.push(root);
    samples
}

impl FileHasher {
    /// A hasher for a file of this format. The default is that of new files.
    pub fn new(format: FileFormat) -> Self {
        Self(Builder::new(format))
    }

    /// Appends `bytes` to the input.
    pub fn update(&mut self, bytes: &[u8]) {
        self.0.append_bytes(bytes, &mut drop);
    }

    /// Returns the file's key.
    pub fn finish(self) -> Key {
        let (_, (key, _)) = self.0.finish_tree(&mut drop);
        key
    }
}

impl Builder {
    pub(super) fn new(format: FileFormat) -> Self {
        Self { format, layers: Vec::new() }
    }

    /// Passes the stripes that `bytes` complete to `emit`.
    pub(super) fn append_bytes(&mut self, bytes: &[u8], emit: &mut dyn FnMut(EncodedStripe)) {
        self.append_to_layer(0, bytes, emit);
    }

    /// Passes the remaining stripes to `emit`, and returns the file's length and its root.
    pub(super) fn finish_tree(mut self, emit: &mut dyn FnMut(EncodedStripe)) -> (u64, Sample) {
        let mut index = 0;
        loop {
            self.layers.resize_with(self.layers.len().max(index + 1), PendingLayer::default);
            let rest = std::mem::take(&mut self.layers[index].unfinished);
            if self.format.is_top_layer(index, self.layers[index].len) {
                let root = Root::encode(self.format, self.layers[0].len, &rest);
                return (self.layers[0].len, (Key::new(Kind::CONTENT, &root), root));
            } else if !rest.is_empty() {
                self.encode_stripe(index, &rest, emit);
            }
            index += 1;
        }
    }

    fn append_to_layer(
        &mut self,
        index: usize,
        mut bytes: &[u8],
        emit: &mut dyn FnMut(EncodedStripe),
    ) {
        self.layers.resize_with(self.layers.len().max(index + 1), PendingLayer::default);
        self.layers[index].len += bytes.len() as u64;
        let stripe_size = self.format.get_stripe_size();
        while let Some(head) = bytes.split_off(..stripe_size - self.layers[index].unfinished.len())
        {
            let start = std::mem::take(&mut self.layers[index].unfinished);
            match start.is_empty() {
                true => self.encode_stripe(index, head, emit),
                false => self.encode_stripe(index, &[&start, head].concat(), emit),
            }
        }
        self.layers[index].unfinished.extend_from_slice(bytes);
    }

    fn encode_stripe(&mut self, index: usize, data: &[u8], emit: &mut dyn FnMut(EncodedStripe)) {
        let stripe = Stripe::new(self.format, data.len());
        let add_key = |shard: Bytes| (Key::new(Kind::CONTENT, &shard), shard);
        let shards = Vec::from_iter(stripe.encode_shards(data).into_iter().map(add_key));
        let keys = Vec::from_iter(shards.iter().flat_map(|(key, _)| key.0));
        emit((stripe, shards));
        self.append_to_layer(index + 1, &keys, emit);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::file::layout::{FILE_CHUNK, file_samples};

    #[test]
    fn length_determines_tree_shape_and_slices_do_not_change_key() {
        let stripe_size = FileFormat::default().get_stripe_size();
        for len in
            [0, 1, FILE_CHUNK, FILE_CHUNK + 1, 15 * FILE_CHUNK, stripe_size, 23 * stripe_size + 1]
        {
            let file = Bytes::from_iter((0..len).map(|index| (index % 251) as u8));
            let samples = cut_file(&file);
            let root = samples.last().unwrap();
            assert_eq!(Root::decode(root).map(|root| root.len), Some(len as u64));
            assert_eq!(samples.len() as u64, file_samples(len as u64));
            let mut hasher = FileHasher::default();
            file.chunks(100_003).for_each(|slice| hasher.update(slice));
            assert_eq!(hasher.finish(), Key::new(Kind::CONTENT, root));
        }
    }

    #[test]
    fn shards_of_equal_chunks_are_distinct_samples() {
        let samples = cut_file(&vec![0; FileFormat::default().get_stripe_size()].into());
        assert_eq!(foldhash::HashSet::from_iter(&samples).len(), samples.len());
    }
}
