//! The values of a put, in the order of their keys.

use std::sync::Arc;

use bytes::Bytes;
use strew_wire::Key;

use crate::{
    protocol::query::KeyIndex,
    types::report::{Placement, PutReport, Shortfall},
};

pub(crate) type DerivedKey = Result<Key, Shortfall>;

pub(crate) struct Batch {
    values: Arc<Vec<Bytes>>,
    /// One placement per value.
    placements: Vec<Placement>,
    /// One entry per distinct value that has a key.
    entries: Vec<Entry>,
    /// The index of each duplicate value, paired with the index of its first occurrence.
    duplicates: Vec<(usize, usize)>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Entry {
    /// The first 8 bytes of the key. They group each peer's keys, and sort much faster than full
    /// keys.
    key_prefix: u64,
    value_index: u32,
    size: u32,
}

impl Batch {
    /// Creates a batch from samples whose keys are known.
    pub(crate) fn from_samples(samples: Vec<(Key, Bytes)>) -> Self {
        let (keys, values): (Vec<_>, _) = samples.into_iter().map(|(k, v)| (Ok(k), v)).unzip();
        let mut batch = Self::new(Arc::new(values));
        batch.append_keys(keys);
        batch.sort_and_deduplicate()
    }

    /// [`Self::append_keys`] must then supply the key of every value, in order.
    pub(crate) fn new(values: Arc<Vec<Bytes>>) -> Self {
        let (placements, entries) =
            (Vec::with_capacity(values.len()), Vec::with_capacity(values.len()));
        Self { values, placements, entries, duplicates: Vec::new() }
    }

    pub(crate) fn append_keys(&mut self, keys: Vec<DerivedKey>) {
        for key in keys {
            let value_index = self.placements.len();
            self.entries.extend(key.map(|key| Entry {
                key_prefix: u64::from_be_bytes(key.0.as_chunks().0[0]),
                value_index: value_index as u32,
                size: self.values[value_index].len() as u32,
            }));
            let (key, shortfall) = (key.ok(), key.err());
            self.placements.push(Placement {
                key,
                copies: Arc::default(),
                shortfall,
                is_retryable: false,
                redirect_count: 0,
            });
        }
    }

    pub(crate) fn sort_and_deduplicate(mut self) -> Self {
        self.entries.sort_unstable();
        self.entries.dedup_by(|entry, first| {
            let (value_index, first_index) =
                (entry.value_index as usize, first.value_index as usize);
            let is_duplicate = entry.key_prefix == first.key_prefix
                && self.values[value_index] == self.values[first_index];
            self.duplicates.extend(is_duplicate.then_some((value_index, first_index)));
            is_duplicate
        });
        self
    }

    pub(crate) fn count_values(&self) -> usize {
        self.values.len()
    }

    pub(crate) fn count_keys(&self) -> usize {
        self.entries.len()
    }

    pub(super) fn count_bytes(&self) -> usize {
        self.entries.iter().map(|entry| entry.size as usize).sum()
    }

    /// Iterates over the keys in [`KeyIndex`] order.
    pub(super) fn iter_keys(&self) -> impl ExactSizeIterator<Item = Key> {
        let key = |entry: &Entry| self.placements[entry.value_index as usize].key;
        self.entries.iter().map(move |entry| key(entry).expect("every entry has a key"))
    }

    pub(super) fn get_size(&self, key_index: KeyIndex) -> usize {
        self.entries[key_index as usize].size as usize
    }

    pub(super) fn get_value(&self, key_index: KeyIndex) -> &Bytes {
        &self.values[self.entries[key_index as usize].value_index as usize]
    }

    pub(super) fn get_placement(&mut self, key_index: KeyIndex) -> &mut Placement {
        &mut self.placements[self.entries[key_index as usize].value_index as usize]
    }

    pub(super) fn into_report(self) -> PutReport {
        let Self { mut placements, duplicates, .. } = self;
        let copies = placements.iter().map(|placement| placement.copies.len()).sum();
        for (duplicate, first) in duplicates {
            placements[duplicate] = placements[first].clone();
        }
        PutReport { samples: placements, copies, failed_peers: Default::default() }
    }
}
