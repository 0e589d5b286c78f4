//! A [`SampleStore`] in a fjall database.
//!
//! One thread does all `writing`, and a call returns only after its change is durable. `schema` defines
//! the format.

mod error;
mod migration;
mod opening;
mod reclaiming;
mod schema;
mod space;
mod tables;
mod transaction;
mod writing;

use std::{
    collections::HashSet,
    fmt,
    ops::Bound,
    path::Path,
    sync::{Arc, Once},
    time::SystemTime,
};

pub use error::DiskError;
use error::catch_damage;
use fjall::{Readable, Snapshot};
pub(crate) use opening::sync_directory;
use parking_lot::RwLock;
use schema::{Keyspaces, Row, check_value, decode_entry, decode_key, decode_pair, encode_pair};
use ssz::Encode;
use strew::{
    Bytes, Coverage, ExpiryListener, Hold, Key, LeaseEntry, SampleStore, StoreError, Usage,
    async_trait,
    wire::clock::{from_unix, unix},
};
use tables::Tables;
use writing::Writer;

/// `None` after [`DiskStore::close`].
type SharedDatabase = Arc<RwLock<Option<Keyspaces>>>;

const DAMAGED_READS_METRIC: &str = "strew_store_damaged_reads_total";

/// A [`SampleStore`] on disk. Its memory use does not depend on the number of samples. Every value
/// is verified against a checksum when it is read.
pub struct DiskStore {
    database: SharedDatabase,
    writer: Writer,
    denied: Arc<HashSet<Key>>,
    /// Only the first damaged value is logged.
    damage_warning: Arc<Once>,
}

impl fmt::Debug for DiskStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DiskStore").field("usage", &self.usage()).finish_non_exhaustive()
    }
}

impl DiskStore {
    /// Opens or creates the directory at `path`. A file there, which earlier releases wrote, is migrated.
    /// New samples are stored up to `capacity` bytes.
    pub fn open(path: &Path, capacity: u64) -> Result<Self, DiskError> {
        Self::migrate_and_open(path, path, capacity)
    }

    /// As [`Self::open`], if the file of an earlier release is at `old_path`.
    pub(crate) fn migrate_and_open(
        old_path: &Path,
        path: &Path,
        capacity: u64,
    ) -> Result<Self, DiskError> {
        metrics::counter!(DAMAGED_READS_METRIC).increment(0);
        let tables = catch_damage(|| {
            migration::migrate_database(old_path, path)?;
            Tables::open(opening::open_database(path)?, capacity)
        })?;
        Ok(Self {
            database: Arc::new(RwLock::new(Some(tables.keyspaces.clone()))),
            writer: Writer::start(tables, path.into())?,
            denied: Arc::default(),
            damage_warning: Arc::new(Once::new()),
        })
    }

    /// Treats the keys in `denied` as not held, and refuses to store them.
    #[must_use]
    pub fn with_denied_keys(self, denied: Arc<HashSet<Key>>) -> Self {
        Self { denied, ..self }
    }

    /// Resolves if a commit fails or the index is damaged. Nothing more is written.
    pub async fn wait_for_failure(&self) -> DiskError {
        self.writer.status.wait_for_failure().await
    }

    /// Finishes the pending writes and closes the database.
    pub async fn close(&self) -> Result<(), DiskError> {
        let result = self.writer.close().await;
        self.database.write().take();
        result
    }

    pub(crate) fn read_note(&self, name: &str) -> Result<Option<Vec<u8>>, DiskError> {
        run_query(&self.database, |keyspaces, _| {
            Ok(keyspaces.notes.get(name)?.map(|note| note.to_vec()))
        })
    }

    /// Writes notes atomically. Calls `encode_notes` within the commit, so that older notes cannot
    /// overwrite newer ones. Returns `false` if the disk is full.
    pub(crate) async fn set_notes(
        &self,
        encode_notes: impl FnOnce() -> Vec<(&'static str, Vec<u8>)> + Send + 'static,
    ) -> Result<bool, DiskError> {
        self.writer.commit_change(move |tables| tables.set_notes(encode_notes())).await
    }

    pub(crate) fn read_provided(&self) -> Result<Vec<(Key, Coverage)>, DiskError> {
        let decode = |entry: fjall::Guard| {
            let (key, coverage) = entry.into_inner()?;
            Ok((decode_key(&key)?, decode_entry(&coverage)?))
        };
        run_query(&self.database, |keyspaces, _| keyspaces.provided.iter().map(decode).collect())
    }

    /// Saves that the node provides these keys, or that it no longer does.
    pub(crate) async fn set_provided(
        &self,
        keys: Vec<Key>,
        coverage: Option<Coverage>,
    ) -> Result<(), StoreError> {
        let coverage = coverage.map(|coverage| coverage.as_ssz_bytes());
        let is_stored = self
            .writer
            .commit_change(move |tables| tables.set_provided(&keys, coverage.as_deref()));
        Ok(is_stored.await?.then_some(()).ok_or(DiskError::DiskFull)?)
    }

    async fn query_database<T: Send + 'static>(
        &self,
        query: impl FnOnce(&Keyspaces, &Snapshot) -> Result<T, DiskError> + Send + 'static,
    ) -> Result<T, StoreError> {
        let database = self.database.clone();
        let result = tokio::task::spawn_blocking(move || run_query(&database, query)).await;
        let result = result.unwrap_or(Err(DiskError::Closed));
        if let Err(error @ DiskError::Damaged(_)) = &result {
            self.writer.status.report_failure(error.clone());
        }
        Ok(result?)
    }

    /// Applies `map_row` to each sample that is held at `now`.
    async fn query_rows<T: Send + 'static>(
        &self,
        keys: &[Key],
        now: SystemTime,
        map_row: impl Fn(&Keyspaces, &Snapshot, Key, Row) -> Result<Option<T>, DiskError>
        + Send
        + 'static,
    ) -> Result<Vec<Option<T>>, StoreError> {
        if keys.is_empty() {
            return Ok(Vec::new());
        }
        let (keys, denied) = (keys.to_vec(), self.denied.clone());
        self.query_database(move |keyspaces, snapshot| {
            let query_row = |key: Key| {
                let row =
                    snapshot.get(&keyspaces.index, key.0)?.map(|row| decode_entry::<Row>(&row));
                let row =
                    row.transpose()?.filter(|row| row.is_held(unix(now)) && !denied.contains(&key));
                row.map_or(Ok(None), |row| map_row(keyspaces, snapshot, key, row))
            };
            keys.into_iter().map(query_row).collect()
        })
        .await
    }

    /// Applies `map_value` to each sample that is held at `now` and matches its checksum.
    async fn query_values<T: Send + 'static>(
        &self,
        keys: &[Key],
        now: SystemTime,
        map_value: fn(Key, fjall::Slice) -> T,
    ) -> Result<Vec<Option<T>>, StoreError> {
        let damage_warning = self.damage_warning.clone();
        self.query_rows(keys, now, move |keyspaces, snapshot, key, row| {
            let value = check_value(snapshot.get(&keyspaces.values, row.id.to_be_bytes()))?;
            if value.is_none() {
                metrics::counter!(DAMAGED_READS_METRIC).increment(1);
                damage_warning.call_once(|| {
                    tracing::error!(%key, "a stored value fails its checksum; check the disk");
                });
            }
            Ok(value.map(|value| map_value(key, value)))
        })
        .await
    }

    async fn insert_samples(
        &self,
        samples: Vec<(Option<Hold>, Key, Bytes)>,
        replicas: u8,
        until: u64,
        now: SystemTime,
    ) -> Result<Vec<bool>, StoreError> {
        if samples.is_empty() {
            return Ok(Vec::new());
        }
        if let Some((_, key, _)) = samples.iter().find(|(_, key, _)| self.denied.contains(key)) {
            return Err(StoreError(format!("this node denies {key}").into()));
        }
        Ok(self
            .writer
            .commit_change(move |tables| {
                tables.insert_samples(&samples, replicas, until, unix(now))
            })
            .await??)
    }
}

fn run_query<T>(
    database: &SharedDatabase,
    query: impl FnOnce(&Keyspaces, &Snapshot) -> Result<T, DiskError>,
) -> Result<T, DiskError> {
    let database = database.read();
    let keyspaces = database.as_ref().ok_or(DiskError::Closed)?;
    catch_damage(|| query(keyspaces, &keyspaces.database.snapshot()))
}

#[async_trait]
impl SampleStore for DiskStore {
    async fn put(
        &self,
        samples: Vec<(Key, Bytes)>,
        until: SystemTime,
        now: SystemTime,
    ) -> Result<Vec<bool>, StoreError> {
        self.put_replicas(samples, 0, until, now).await
    }

    async fn list_leases(
        &self,
        after: Option<Key>,
        count: usize,
        now: SystemTime,
    ) -> Result<Vec<LeaseEntry>, StoreError> {
        self.query_database(move |keyspaces, _| {
            let start = after.map_or(Bound::Unbounded, |key| Bound::Excluded(key.0));
            let decode = |entry: fjall::Guard| {
                let (key, row) = entry.into_inner()?;
                let (key, Row { until, replicas, .. }) = (decode_key(&key)?, decode_entry(&row)?);
                Ok((until >= unix(now)).then(|| LeaseEntry {
                    key,
                    until: from_unix(until),
                    replicas,
                }))
            };
            let entries = keyspaces.index.range((start, Bound::Unbounded)).map(decode);
            entries.filter_map(Result::transpose).take(count).collect()
        })
        .await
    }

    async fn get_leases(
        &self,
        keys: &[Key],
        now: SystemTime,
    ) -> Result<Vec<Option<SystemTime>>, StoreError> {
        self.query_rows(keys, now, |_, _, _, row| Ok(Some(from_unix(row.until)))).await
    }

    async fn put_replicas(
        &self,
        samples: Vec<(Key, Bytes)>,
        replicas: u8,
        until: SystemTime,
        now: SystemTime,
    ) -> Result<Vec<bool>, StoreError> {
        self.insert_samples(
            samples.into_iter().map(|(key, value)| (None, key, value)).collect(),
            replicas,
            unix(until),
            now,
        )
        .await
    }

    async fn renew(
        &self,
        keys: &[Key],
        until: SystemTime,
        now: SystemTime,
    ) -> Result<Vec<bool>, StoreError> {
        // Most offered keys are not held, and a read is enough to find that out.
        let held = self.query_values(keys, now, |key, _| key).await?;
        if held.iter().all(Option::is_none) {
            return Ok(vec![false; keys.len()]);
        }
        Ok(self.writer.commit_change(move |tables| tables.renew_leases(&held, unix(until))).await?)
    }

    async fn sizes(&self, keys: &[Key], now: SystemTime) -> Result<Vec<Option<usize>>, StoreError> {
        self.query_rows(keys, now, |_, _, _, row| Ok(Some(row.size as usize))).await
    }

    async fn get(&self, keys: &[Key], now: SystemTime) -> Result<Vec<Option<Bytes>>, StoreError> {
        self.query_values(keys, now, |_, value| Bytes::copy_from_slice(&value)).await
    }

    async fn repair(&self, samples: Vec<(Key, Bytes)>) -> Result<(), StoreError> {
        Ok(self.writer.commit_change(move |tables| tables.repair_samples(&samples)).await?)
    }

    async fn remove_expired(&self, now: SystemTime) -> Result<Option<SystemTime>, StoreError> {
        loop {
            let first_due = *self.writer.status.first_due.lock();
            if first_due.is_none_or(|due| due >= unix(now)) {
                // A lease includes its last second.
                return Ok(first_due.map(|due| from_unix(due.saturating_add(1))));
            }
            self.writer.commit_change(move |tables| tables.sweep_batch(unix(now))).await?;
        }
    }

    fn set_expiry_listener(&self, listener: ExpiryListener) {
        *self.writer.status.expiry_listener.lock() = Some(listener);
    }

    async fn flush(&self) -> Result<(), StoreError> {
        Ok(self.writer.commit_change(|_| Ok(())).await?)
    }

    fn usage(&self) -> Usage {
        *self.writer.status.usage.lock()
    }

    async fn pin(
        &self,
        samples: Vec<(Hold, Key, Bytes)>,
        now: SystemTime,
    ) -> Result<Vec<bool>, StoreError> {
        self.insert_samples(
            samples.into_iter().map(|(hold, key, value)| (Some(hold), key, value)).collect(),
            0,
            0,
            now,
        )
        .await
    }

    async fn pinned(&self, hold: Hold, skip: u64, count: usize) -> Result<Vec<Key>, StoreError> {
        self.query_database(move |keyspaces, _| {
            let range = encode_pair(hold.0, skip.saturating_add(1))..=encode_pair(hold.0, u64::MAX);
            let (mut entries, mut members) = (keyspaces.members.range(range), Vec::new());
            while let Some(entry) = (members.len() < count).then(|| entries.next()).flatten() {
                let (entry, keys) = entry.into_inner()?;
                let (end, keys) = (decode_pair(&entry)?.1, decode_entry::<Vec<Key>>(&keys)?);
                let first_index = keys.len().saturating_sub((end - skip) as usize);
                members.extend(keys[first_index..].iter().take(count - members.len()));
            }
            Ok(members)
        })
        .await
    }

    async fn label(&self, labels: Vec<(Hold, Vec<u8>)>) -> Result<(), StoreError> {
        Ok(self.writer.commit_change(|tables| tables.set_labels(labels)).await?)
    }

    async fn holds(&self) -> Result<Vec<(Hold, Vec<u8>)>, StoreError> {
        let decode = |entry: fjall::Guard| {
            let (hold, label) = entry.into_inner()?;
            Ok((Hold(u64::from_be_bytes(decode_entry(&hold)?)), label.to_vec()))
        };
        self.query_database(move |keyspaces, _| keyspaces.holds.iter().map(decode).collect()).await
    }

    async fn unpin(&self, holds: &[Hold]) -> Result<(), StoreError> {
        // In batches, so that acknowledgements do not wait behind a large file.
        let mut holds = holds.to_vec();
        while !holds.is_empty() {
            holds = self
                .writer
                .commit_change(move |tables| tables.unpin_batch(&mut holds).map(|()| holds))
                .await?;
        }
        Ok(())
    }
}
