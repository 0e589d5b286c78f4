//! The format of the database, which is a directory of fjall.
//!
//! Values are keyed by a counter, so compaction does not move them, and those that arrived together
//! share a file, which is deleted when they have expired. Times are Unix seconds.

use std::{path::Path, thread, time::Duration};

use fjall::{Database, Keyspace, KeyspaceCreateOptions, KvSeparationOptions, PersistMode};
use ssz::Decode;
use ssz_derive::{Decode, Encode};
use strew::{Key, MemoryStore};

use super::error::DiskError;

/// The note that holds the [`Counters`].
pub(super) const COUNTERS: &str = "counters";

/// The operating system caches the files too.
const CACHE_BYTES: u64 = 32 << 20;
const MEMTABLE_BYTES: u64 = 16 << 20;
const MAX_OPEN_FILES: usize = 256;

/// The minimum that fjall allows.
const MAX_SEALED_JOURNAL_BYTES: u64 = 64 << 20;

const MIN_SEPARATED_VALUE_BYTES: u32 = 256;

/// A file of values is rewritten once this share of it has been removed.
const MAX_STALE_SHARE: f32 = 0.15;

#[derive(Clone)]
pub(super) struct Keyspaces {
    pub(super) database: Database,
    /// The [`Row`] of each key.
    pub(super) index: Keyspace,
    /// Keyed by [`Row::id`], in big-endian order.
    pub(super) values: Keyspace,
    /// Lists of keys, by the time at which to check whether they have expired and a unique id. A
    /// renewal does not update the entry.
    pub(super) expiry: Keyspace,
    /// The label of each hold.
    pub(super) holds: Keyspace,
    /// Lists of keys, by hold and by the position after their last key.
    pub(super) members: Keyspace,
    /// The keys that the node announces besides its pins, each with its coverage in SSZ.
    pub(super) provided: Keyspace,
    /// The counters, peers, due times, announced addresses, and the provider records of other nodes.
    pub(super) notes: Keyspace,
}

/// The index entry of a sample.
#[derive(Clone, Copy, Default, Encode, Decode)]
pub(super) struct Row {
    pub(super) id: u64,
    /// The end of the lease.
    pub(super) until: u64,
    pub(super) size: u32,
    pub(super) pin_count: u32,
    /// The number of replicas that the holders maintain, or 0 if it is not known.
    pub(super) replicas: u8,
    /// Whether an entry of `expiry` lists the sample.
    pub(super) is_scheduled: bool,
}

#[derive(Clone, Copy, Default, Encode, Decode)]
pub(super) struct Counters {
    pub(super) samples: u64,
    /// The bytes that the samples are charged.
    pub(super) bytes: u64,
    /// For values and expiry entries.
    pub(super) next_id: u64,
    /// The charges of the samples that have been removed since space was last reclaimed.
    pub(super) removed_bytes: u64,
}

impl Keyspaces {
    /// Creates the database and its keyspaces if `is_new`.
    pub(super) fn open(path: &Path, is_new: bool) -> Result<Self, DiskError> {
        let database = Database::builder(path)
            .cache_size(CACHE_BYTES)
            .max_cached_files(Some(MAX_OPEN_FILES))
            .max_journaling_size(MAX_SEALED_JOURNAL_BYTES)
            .manual_journal_persist(true)
            .worker_threads(2)
            .open()?;
        let open_keyspace = |name: &str, separation: Option<KvSeparationOptions>| {
            if !is_new && !database.keyspace_exists(name) {
                return Err(DiskError::Damaged(format!("it has no keyspace {name}")));
            }
            let options = KeyspaceCreateOptions::default()
                .max_memtable_size(MEMTABLE_BYTES)
                .expect_point_read_hits(separation.is_some())
                .with_kv_separation(separation);
            Ok(database.keyspace(name, || options)?)
        };
        let separation = KvSeparationOptions::default()
            .separation_threshold(MIN_SEPARATED_VALUE_BYTES)
            .file_target_size(MEMTABLE_BYTES)
            .staleness_threshold(MAX_STALE_SHARE);
        Ok(Self {
            index: open_keyspace("index", None)?,
            values: open_keyspace("values", Some(separation))?,
            expiry: open_keyspace("expiry", None)?,
            holds: open_keyspace("holds", None)?,
            members: open_keyspace("members", None)?,
            provided: open_keyspace("provided", None)?,
            notes: open_keyspace("notes", None)?,
            database,
        })
    }

    /// Writes all memtables to their files, so that nothing depends on the journal.
    pub(super) fn flush_memtables(&self) -> Result<(), DiskError> {
        let Self { index, values, expiry, holds, members, provided, notes, .. } = self;
        let keyspaces = [values, index, expiry, holds, members, provided, notes];
        keyspaces.iter().try_for_each(|keyspace| keyspace.rotate_memtable().map(drop))?;
        while keyspaces.iter().any(|keyspace| keyspace.sealed_memtable_count() > 0) {
            // This fails if a flush has, in which case fjall's own wait would never end.
            self.database.persist(PersistMode::Buffer)?;
            thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    }
}

impl Row {
    pub(super) fn is_held(&self, now: u64) -> bool {
        now <= self.until || self.pin_count > 0
    }
}

pub(super) fn compute_charge(size: usize) -> u64 {
    (size + MemoryStore::OVERHEAD) as u64
}

/// The key of an entry in `expiry` or `members`.
pub(super) fn encode_pair(first: u64, second: u64) -> [u8; 16] {
    (u128::from(first) << 64 | u128::from(second)).to_be_bytes()
}

pub(super) fn decode_pair(bytes: &[u8]) -> Result<(u64, u64), DiskError> {
    let pair = u128::from_be_bytes(decode_entry(bytes)?);
    Ok(((pair >> 64) as u64, pair as u64))
}

pub(super) fn decode_key(bytes: &[u8]) -> Result<Key, DiskError> {
    decode_entry(bytes).map(Key)
}

pub(super) fn decode_entry<T: Decode>(bytes: &[u8]) -> Result<T, DiskError> {
    T::from_ssz_bytes(bytes).map_err(|error| DiskError::Damaged(format!("{error:?}")))
}

/// Converts the result of reading a value. `None` is one that is missing or fails its checksum.
pub(super) fn check_value(
    result: fjall::Result<Option<fjall::Slice>>,
) -> Result<Option<fjall::Slice>, DiskError> {
    match result.map_err(DiskError::from) {
        Err(DiskError::Damaged(_)) => Ok(None),
        result => result,
    }
}
