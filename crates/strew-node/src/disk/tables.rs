//! The changes that the writer makes.

use std::collections::BTreeMap;

use fjall::Slice;
use strew::{Bytes, Hold, Key, Usage};

use super::{
    error::DiskError,
    schema::{
        COUNTERS, Keyspaces, Row, check_value, compute_charge, decode_entry, decode_pair,
        encode_pair,
    },
    transaction::{MAX_LIST_KEYS, Summary, Transaction},
};

/// A note of up to this size is written even to a full disk, using the reserved space.
const SMALL_NOTE_BYTES: usize = 8 << 20;

pub(super) struct Tables {
    pub(super) keyspaces: Keyspaces,
    pub(super) summary: Summary,
    /// The samples that have been removed since they were last reported.
    pub(super) expired_keys: Vec<Key>,
    /// The limit of the charged bytes while the disk is full.
    pub(super) ceiling: Option<u64>,
    capacity: u64,
    /// No unpinned sample is scheduled before this time, where the tombstones of `expiry` are.
    last_swept_due: u64,
}

impl Tables {
    pub(super) fn open(keyspaces: Keyspaces, capacity: u64) -> Result<Self, DiskError> {
        let counters =
            keyspaces.notes.get(COUNTERS)?.map(|note| decode_entry(&note)).transpose()?;
        let summary = Summary {
            counters: counters.unwrap_or_default(),
            first_expiry: find_expiry_entry(&keyspaces, (0, 0))?,
        };
        Ok(Self {
            keyspaces,
            summary,
            expired_keys: Vec::new(),
            ceiling: None,
            capacity,
            last_swept_due: 0,
        })
    }

    pub(super) fn get_usage(&self) -> Usage {
        let counters = &self.summary.counters;
        Usage { samples: counters.samples, bytes: counters.bytes, capacity: self.capacity }
    }

    /// Returns which samples were stored. The inner error does not stop the writer.
    pub(super) fn insert_samples(
        &mut self,
        samples: &[(Option<Hold>, Key, Bytes)],
        replicas: u8,
        until: u64,
        now: u64,
    ) -> Result<Result<Vec<bool>, DiskError>, DiskError> {
        let charge: u64 = samples.iter().map(|(.., value)| compute_charge(value.len())).sum();
        let exceeds_limit =
            |tables: &Self, limit: u64| tables.summary.counters.bytes + charge > limit;
        let limit = self.capacity.min(self.ceiling.unwrap_or(u64::MAX));
        while self.sweep_entry(now)? > 0 && exceeds_limit(self, limit) {}
        if self.ceiling.is_some_and(|ceiling| exceeds_limit(self, ceiling)) {
            return Ok(Err(DiskError::DiskFull));
        }
        let (keyspaces, mut members) = (&self.keyspaces, BTreeMap::<u64, Vec<Key>>::new());
        let (mut tx, mut results) = (Transaction::new(keyspaces, &mut self.summary), Vec::new());
        for (hold, key, value) in samples {
            let has_capacity =
                tx.summary.counters.bytes + compute_charge(value.len()) <= self.capacity;
            let row = match tx.read_row(key)? {
                Some(row) if tx.has_written_row(key) || read_value(keyspaces, row)?.is_some() => {
                    Some(row)
                }
                Some(row) => Some(replace_value(&mut tx, *key, row, value)),
                None => has_capacity.then(|| tx.add_sample(Row::default(), Some(value))),
            };
            results.push(row.is_some());
            let Some(row) = row else { continue };
            hold.inspect(|hold| members.entry(hold.0).or_default().push(*key));
            let pin_count = row.pin_count.saturating_add(hold.is_some().into());
            let (until, replicas) = (row.until.max(until), row.replicas.max(replicas));
            tx.write_row(*key, Row { until, replicas, pin_count, ..row }, 0);
        }
        for (hold, keys) in members {
            let member_count = find_last_members(keyspaces, hold)?.map_or(0, |(count, _)| count);
            if member_count == 0 {
                tx.batch.insert(&keyspaces.holds, hold.to_be_bytes(), []);
            }
            tx.append_members(hold, member_count, &keys);
        }
        tx.commit().map(|()| Ok(results))
    }

    /// Overwrites the values of the samples that exist, if they are damaged or differ.
    pub(super) fn repair_samples(&mut self, samples: &[(Key, Bytes)]) -> Result<(), DiskError> {
        let mut tx = Transaction::new(&self.keyspaces, &mut self.summary);
        for (key, value) in samples {
            if let Some(row) = tx.read_row(key)?
                && !tx.has_written_row(key)
                && read_value(&self.keyspaces, row)?.as_deref() != Some(value)
            {
                let row = replace_value(&mut tx, *key, row, value);
                tx.write_row(*key, row, 0);
            }
        }
        tx.commit()
    }

    /// Returns for each key whether it is given and its sample exists.
    pub(super) fn renew_leases(
        &mut self,
        keys: &[Option<Key>],
        until: u64,
    ) -> Result<Vec<bool>, DiskError> {
        let (mut tx, mut results) =
            (Transaction::new(&self.keyspaces, &mut self.summary), Vec::new());
        for key in keys {
            let row = key.map(|key| tx.read_row(&key)).transpose()?.flatten();
            if let Some((key, row)) = key.zip(row).filter(|(_, row)| row.until < until) {
                tx.write_row(key, Row { until, ..row }, 0);
            }
            results.push(row.is_some());
        }
        tx.commit().map(|()| results)
    }

    pub(super) fn set_labels(&mut self, labels: Vec<(Hold, Vec<u8>)>) -> Result<(), DiskError> {
        let mut batch = self.keyspaces.database.batch();
        for (hold, label) in BTreeMap::from_iter(labels) {
            batch.insert(&self.keyspaces.holds, hold.0.to_be_bytes(), label);
        }
        Ok(batch.commit()?)
    }

    /// Unpins about [`MAX_LIST_KEYS`] samples of `holds`, and pops each hold that becomes empty. The
    /// label of a partly unpinned hold is cleared, so a crash leaves no partial pin.
    pub(super) fn unpin_batch(&mut self, holds: &mut Vec<Hold>) -> Result<(), DiskError> {
        let (keyspaces, mut key_count) = (&self.keyspaces, 0);
        while let Some(&Hold(hold)) = holds.last().filter(|_| key_count < MAX_LIST_KEYS) {
            let mut tx = Transaction::new(keyspaces, &mut self.summary);
            let (member_count, keys) = find_last_members(keyspaces, hold)?.unwrap_or_default();
            for key in &keys {
                if let Some(row) = tx.read_row(key)? {
                    let pin_count = row.pin_count.saturating_sub(1);
                    tx.write_row(*key, Row { pin_count, ..row }, self.last_swept_due);
                }
            }
            tx.batch.remove(&keyspaces.members, encode_pair(hold, member_count));
            if member_count > keys.len() as u64 {
                tx.batch.insert(&keyspaces.holds, hold.to_be_bytes(), []);
            } else {
                tx.batch.remove(&keyspaces.holds, hold.to_be_bytes());
                holds.pop();
            }
            tx.commit()?;
            key_count += keys.len().max(1);
        }
        Ok(())
    }

    /// Adds keys with this coverage, or removes them. Returns `false` if the disk is full.
    pub(super) fn set_provided(
        &mut self,
        keys: &[Key],
        coverage: Option<&[u8]>,
    ) -> Result<bool, DiskError> {
        if self.ceiling.is_some() && coverage.is_some() {
            return Ok(false);
        }
        let (provided, mut batch) = (&self.keyspaces.provided, self.keyspaces.database.batch());
        for key in keys {
            match coverage {
                Some(coverage) => batch.insert(provided, key.0, coverage),
                None => batch.remove(provided, key.0),
            }
        }
        Ok(batch.commit().map(|()| true)?)
    }

    /// Returns `false`, and writes nothing, if the disk is full.
    pub(super) fn set_notes(&mut self, notes: Vec<(&str, Vec<u8>)>) -> Result<bool, DiskError> {
        if self.ceiling.is_some() && notes.iter().any(|(_, note)| note.len() > SMALL_NOTE_BYTES) {
            return Ok(false);
        }
        let mut batch = self.keyspaces.database.batch();
        for (name, note) in notes {
            if self.keyspaces.notes.get(name)?.as_deref() != Some(&note) {
                batch.insert(&self.keyspaces.notes, name, note);
            }
        }
        Ok(batch.commit().map(|()| true)?)
    }

    /// Checks about [`MAX_LIST_KEYS`] samples that are due for expiry.
    pub(super) fn sweep_batch(&mut self, now: u64) -> Result<(), DiskError> {
        let mut key_count = 0;
        while key_count < MAX_LIST_KEYS
            && let count @ 1.. = self.sweep_entry(now)?
        {
            key_count += count;
        }
        Ok(())
    }

    /// Processes the first expiry entry if it is due, and returns the number of its keys.
    fn sweep_entry(&mut self, now: u64) -> Result<usize, DiskError> {
        let Some((due, id)) = self.summary.first_expiry.filter(|(due, _)| *due < now) else {
            return Ok(0);
        };
        let (keyspaces, entry) = (&self.keyspaces, encode_pair(due, id));
        let keys: Vec<Key> = decode_entry(&keyspaces.expiry.get(entry)?.unwrap_or_default())?;
        self.summary.first_expiry = find_expiry_entry(keyspaces, (due, id + 1))?;
        self.last_swept_due = due;
        let mut tx = Transaction::new(keyspaces, &mut self.summary);
        tx.batch.remove(&keyspaces.expiry, entry);
        for key in &keys {
            match tx.read_row(key)? {
                Some(row) if row.is_held(now) => {
                    tx.write_row(*key, Row { is_scheduled: false, ..row }, 0)
                }
                Some(row) => {
                    tx.remove_sample(*key, row);
                    self.expired_keys.push(*key);
                }
                None => {}
            }
        }
        tx.commit().map(|()| keys.len().max(1))
    }
}

fn read_value(keyspaces: &Keyspaces, row: Row) -> Result<Option<Slice>, DiskError> {
    check_value(keyspaces.values.get(row.id.to_be_bytes()))
}

/// Returns the new row, which the caller must write.
fn replace_value(tx: &mut Transaction, key: Key, row: Row, value: &[u8]) -> Row {
    tx.remove_sample(key, row);
    tx.add_sample(row, Some(value))
}

/// Returns the key of the first expiry entry from `start` on.
fn find_expiry_entry(
    keyspaces: &Keyspaces,
    start: (u64, u64),
) -> Result<Option<(u64, u64)>, DiskError> {
    let entry = keyspaces.expiry.range(encode_pair(start.0, start.1)..).next();
    entry.map(|entry| decode_pair(&entry.key()?)).transpose()
}

/// Returns the number of members of `hold`, and its last list.
fn find_last_members(
    keyspaces: &Keyspaces,
    hold: u64,
) -> Result<Option<(u64, Vec<Key>)>, DiskError> {
    let Some(entry) = keyspaces.members.prefix(hold.to_be_bytes()).next_back() else {
        return Ok(None);
    };
    let (entry, keys) = entry.into_inner()?;
    Ok(Some((decode_pair(&entry)?.1, decode_entry(&keys)?)))
}
