//! Changes that are applied atomically.

use std::collections::BTreeMap;

use fjall::OwnedWriteBatch;
use foldhash::HashMap;
use ssz::Encode;
use strew::Key;

use super::{
    error::DiskError,
    schema::{COUNTERS, Counters, Keyspaces, Row, compute_charge, decode_entry, encode_pair},
};

/// The maximum length of a list of keys, which bounds the work of one transaction.
pub(super) const MAX_LIST_KEYS: usize = 4096;

/// The state of the database that its writer keeps in memory.
#[derive(Clone, Copy, Default)]
pub(super) struct Summary {
    pub(super) counters: Counters,
    /// The key of the first expiry entry. Searching for it would scan the tombstones before it.
    pub(super) first_expiry: Option<(u64, u64)>,
}

/// Reads see its own changes to rows only.
pub(super) struct Transaction<'a> {
    keyspaces: &'a Keyspaces,
    pub(super) summary: &'a mut Summary,
    pub(super) batch: OwnedWriteBatch,
    rows: HashMap<Key, Option<Row>>,
    scheduled_keys: BTreeMap<u64, Vec<Key>>,
}

impl<'a> Transaction<'a> {
    pub(super) fn new(keyspaces: &'a Keyspaces, summary: &'a mut Summary) -> Self {
        let (rows, scheduled_keys) = Default::default();
        Self { keyspaces, summary, batch: keyspaces.database.batch(), rows, scheduled_keys }
    }

    pub(super) fn read_row(&self, key: &Key) -> Result<Option<Row>, DiskError> {
        match self.rows.get(key) {
            Some(row) => Ok(*row),
            None => self.keyspaces.index.get(key.0)?.map(|row| decode_entry(&row)).transpose(),
        }
    }

    pub(super) fn has_written_row(&self, key: &Key) -> bool {
        self.rows.contains_key(key)
    }

    /// A sample that is not pinned is also scheduled for expiry, at `min_due` or later.
    pub(super) fn write_row(&mut self, key: Key, mut row: Row, min_due: u64) {
        if row.pin_count == 0 && !std::mem::replace(&mut row.is_scheduled, true) {
            self.scheduled_keys.entry(row.until.max(min_due)).or_default().push(key);
        }
        self.rows.insert(key, Some(row));
    }

    /// Counts a new sample, and returns `row` with its value's id. `None` is a value that is lost.
    pub(super) fn add_sample(&mut self, row: Row, value: Option<&[u8]>) -> Row {
        let id = self.allocate_id();
        if let Some(value) = value {
            self.batch.insert(&self.keyspaces.values, id.to_be_bytes(), value);
        }
        let (row, counters) = (
            Row { id, size: value.map_or(row.size, |v| v.len() as u32), ..row },
            &mut self.summary.counters,
        );
        counters.samples += 1;
        counters.bytes += compute_charge(row.size as usize);
        row
    }

    pub(super) fn remove_sample(&mut self, key: Key, row: Row) {
        self.batch.remove(&self.keyspaces.values, row.id.to_be_bytes());
        self.rows.insert(key, None);
        let (charge, counters) = (compute_charge(row.size as usize), &mut self.summary.counters);
        counters.samples -= 1;
        counters.bytes -= charge;
        counters.removed_bytes += charge;
    }

    /// Adds `keys` to a hold that has `member_count` members.
    pub(super) fn append_members(&mut self, hold: u64, mut member_count: u64, keys: &[Key]) {
        for keys in keys.chunks(MAX_LIST_KEYS) {
            member_count += keys.len() as u64;
            let entry = encode_pair(hold, member_count);
            self.batch.insert(&self.keyspaces.members, entry, keys.to_vec().as_ssz_bytes());
        }
    }

    /// Makes the changes visible. They are durable after the next sync of the journal.
    pub(super) fn commit(mut self) -> Result<(), DiskError> {
        let Keyspaces { index, expiry, notes, .. } = self.keyspaces;
        for (due, keys) in std::mem::take(&mut self.scheduled_keys) {
            for keys in keys.chunks(MAX_LIST_KEYS) {
                let entry = (due, self.allocate_id());
                self.batch.insert(expiry, encode_pair(due, entry.1), keys.to_vec().as_ssz_bytes());
                self.summary.first_expiry =
                    self.summary.first_expiry.into_iter().chain([entry]).min();
            }
        }
        for (key, row) in &self.rows {
            match row {
                Some(row) => self.batch.insert(index, key.0, row.as_ssz_bytes()),
                None => self.batch.remove(index, key.0),
            }
        }
        if !self.rows.is_empty() {
            self.batch.insert(notes, COUNTERS, self.summary.counters.as_ssz_bytes());
        }
        Ok(self.batch.commit()?)
    }

    fn allocate_id(&mut self) -> u64 {
        self.summary.counters.next_id += 1;
        self.summary.counters.next_id
    }
}
