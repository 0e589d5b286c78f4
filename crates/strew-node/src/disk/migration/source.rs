//! Reads a redb file of formats 1 to 3.
//!
//! Format 1 has its rows in `index`, and the later ones in `samples`. A file whose migration between
//! those was interrupted has rows in both.

use std::path::Path;

use fjall::PersistMode;
use redb::{
    Builder, Database, DatabaseError, ReadOnlyTable, ReadTransaction, ReadableDatabase,
    ReadableTable, TableDefinition, TableError,
};
use strew::Key;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::disk::{
    error::DiskError,
    schema::{Keyspaces, Row},
    transaction::{MAX_LIST_KEYS, Summary, Transaction},
};

type RawKey = &'static [u8; 32];

pub(super) const META: TableDefinition<&str, u64> = TableDefinition::new("meta");
/// The id of the value, the end of the lease, the size and the pin count.
pub(super) const FORMAT_1_INDEX: TableDefinition<RawKey, (u64, u64, u32, u32)> =
    TableDefinition::new("index");
/// The same, with the replica count in the high byte of the size, and then a checksum.
pub(super) const INDEX: TableDefinition<RawKey, (u64, u64, u32, u32, u64)> =
    TableDefinition::new("samples");
pub(super) const VALUES: TableDefinition<u64, &[u8]> = TableDefinition::new("values");
pub(super) const HOLDS: TableDefinition<u64, &[u8]> = TableDefinition::new("holds");
/// Keyed by hold and position.
pub(super) const MEMBERS: TableDefinition<(u64, u64), RawKey> = TableDefinition::new("members");
pub(super) const PROVIDED: TableDefinition<RawKey, &[u8]> = TableDefinition::new("provided");
pub(super) const NOTES: TableDefinition<&str, &[u8]> = TableDefinition::new("notes");

const CACHE_BYTES: usize = 32 << 20;
const MAX_TRANSACTION_BYTES: u64 = 8 << 20;

pub(super) struct Source(Database);

fn convert_error(error: impl Into<redb::Error>) -> DiskError {
    match error.into() {
        redb::Error::DatabaseAlreadyOpen => DiskError::InUse,
        redb::Error::Io(error) => error.into(),
        error => DiskError::Damaged(error.to_string()),
    }
}

impl Source {
    /// Verifies the whole file. One that is refused is not modified, unless redb has to recover it from a
    /// crash first.
    pub(super) fn open(path: &Path) -> Result<Self, DiskError> {
        let mut builder = Builder::new();
        builder.set_cache_size(CACHE_BYTES).set_check_integrity_on_open(true);
        match builder.open_read_only(path) {
            Ok(database) => {
                check_format(&database)?;
                builder.set_check_integrity_on_open(false);
            }
            Err(DatabaseError::RepairAborted) => {}
            Err(error) => return Err(convert_error(error)),
        }
        let database = builder.open(path).map_err(convert_error)?;
        check_format(&database).map(|()| Self(database))
    }

    /// The bytes that the samples are charged.
    pub(super) fn count_bytes(&self) -> Result<u64, DiskError> {
        Ok(read_meta(&self.0, "bytes")?.unwrap_or(0))
    }

    pub(super) fn copy_content(&self, keyspaces: &Keyspaces) -> Result<(), DiskError> {
        let tx = self.0.begin_read().map_err(convert_error)?;
        copy_samples(&tx, keyspaces)?;
        copy_members(&tx, keyspaces)?;
        copy_table(&tx, HOLDS, |hold, label| keyspaces.holds.insert(hold.to_be_bytes(), label))?;
        copy_table(&tx, PROVIDED, |key, coverage| keyspaces.provided.insert(key, coverage))?;
        copy_table(&tx, NOTES, |name, note| keyspaces.notes.insert(name, note))?;
        keyspaces.database.persist(PersistMode::SyncAll)?;
        keyspaces.flush_memtables()
    }
}

pub(super) fn compute_checksum(key: &Key, value: &[u8]) -> u64 {
    xxh3_64_with_seed(value, xxh3_64(&key.0))
}

fn check_format(database: &impl ReadableDatabase) -> Result<(), DiskError> {
    match read_meta(database, "format")? {
        Some(1..=3) => Ok(()),
        _ => Err(DiskError::Damaged("it has no known format number".into())),
    }
}

fn read_meta(database: &impl ReadableDatabase, name: &str) -> Result<Option<u64>, DiskError> {
    let table = open_table(&database.begin_read().map_err(convert_error)?, META)?;
    let entry = table.map(|table| table.get(name).map(|entry| entry.map(|entry| entry.value())));
    Ok(entry.transpose().map_err(convert_error)?.flatten())
}

fn open_table<K: redb::Key, V: redb::Value>(
    tx: &ReadTransaction,
    definition: TableDefinition<K, V>,
) -> Result<Option<ReadOnlyTable<K, V>>, DiskError> {
    match tx.open_table(definition) {
        Err(TableError::TableDoesNotExist(_)) => Ok(None),
        result => result.map(Some).map_err(convert_error),
    }
}

fn copy_table<K: redb::Key, V: redb::Value, E: Into<DiskError>>(
    tx: &ReadTransaction,
    definition: TableDefinition<K, V>,
    mut copy_entry: impl FnMut(K::SelfType<'_>, V::SelfType<'_>) -> Result<(), E>,
) -> Result<(), DiskError> {
    let Some(table) = open_table(tx, definition)? else { return Ok(()) };
    table.iter().map_err(convert_error)?.try_for_each(|entry| {
        let (key, value) = entry.map_err(convert_error)?;
        copy_entry(key.value(), value.value()).map_err(Into::into)
    })
}

/// The values are read and written in the order of their arrival, in which they also expire.
fn copy_samples(tx: &ReadTransaction, keyspaces: &Keyspaces) -> Result<(), DiskError> {
    let mut rows = Vec::new();
    let mut add_row =
        |key: &[u8; 32], (id, until, size, pin_count): (u64, u64, u32, u32), checksum| {
            let (size, replicas) = (size & 0xff_ffff, (size >> 24) as u8);
            rows.push((
                Key(*key),
                Row { id, until, size, pin_count, replicas, is_scheduled: false },
                checksum,
            ));
            Ok::<_, DiskError>(())
        };
    copy_table(tx, FORMAT_1_INDEX, |key, row| add_row(key, row, None))?;
    copy_table(tx, INDEX, |key, row| add_row(key, (row.0, row.1, row.2, row.3), Some(row.4)))?;
    rows.sort_unstable_by_key(|(_, row, _)| row.id);
    let (values, mut summary) = (tx.open_table(VALUES).map_err(convert_error)?, Summary::default());
    let mut rows = rows.into_iter();
    while rows.len() > 0 {
        let max_bytes = summary.counters.bytes + MAX_TRANSACTION_BYTES;
        let mut copy = Transaction::new(keyspaces, &mut summary);
        while copy.summary.counters.bytes < max_bytes
            && let Some((key, row, checksum)) = rows.next()
        {
            let value = values.get(row.id).map_err(convert_error)?;
            let is_intact =
                |value: &&[u8]| checksum.is_none_or(|sum| sum == compute_checksum(&key, value));
            let row =
                copy.add_sample(row, value.as_ref().map(|value| value.value()).filter(is_intact));
            copy.write_row(key, row, 0);
        }
        copy.commit()?;
    }
    Ok(())
}

fn copy_members(tx: &ReadTransaction, keyspaces: &Keyspaces) -> Result<(), DiskError> {
    let (mut start, mut keys, mut summary) = ((0, 0), Vec::new(), Summary::default());
    let mut write_list = |(hold, position): (u64, u64), keys: &mut Vec<Key>| {
        let mut copy = Transaction::new(keyspaces, &mut summary);
        copy.append_members(hold, position, &std::mem::take(keys));
        copy.commit()
    };
    copy_table(tx, MEMBERS, |entry, key| {
        if entry.0 != start.0 || keys.len() == MAX_LIST_KEYS {
            write_list(std::mem::replace(&mut start, entry), &mut keys)?;
        }
        keys.push(Key(*key));
        Ok::<_, DiskError>(())
    })?;
    write_list(start, &mut keys)
}
