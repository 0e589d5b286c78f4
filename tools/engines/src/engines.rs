//! Each engine behind one interface. Every commit is durable when it returns.

use std::{collections::BTreeMap, path::Path};

use anyhow::Result;
use fjall::{KeyspaceCreateOptions, KvSeparationOptions, PersistMode};
use redb::{CompactionMode, ReadableDatabase, ReadableTable, TableDefinition};

pub type Key = [u8; 32];

pub trait Engine: Sized {
    fn open(directory: &Path) -> Result<Self>;
    /// `samples` is sorted by key.
    fn insert_samples(&mut self, samples: &[(Key, Vec<u8>)]) -> Result<()>;
    fn read_size(&self, key: &Key) -> Result<Option<usize>>;
    fn remove_samples(&mut self, keys: &[Key]) -> Result<()>;
    fn reclaim_space(&mut self) -> Result<()>;
}

const INDEX: TableDefinition<&Key, (u64, [u8; 24])> = TableDefinition::new("index");
const VALUES: TableDefinition<u64, &[u8]> = TableDefinition::new("values");
const JOURNAL: TableDefinition<u64, &[u8]> = TableDefinition::new("journal");

/// Values are keyed by a counter. Up to `BUFFER_ROWS` index rows wait in a journal and in memory.
pub struct Redb<const BUFFER_ROWS: usize> {
    database: redb::Database,
    buffer: BTreeMap<Key, u64>,
}

impl<const BUFFER_ROWS: usize> Redb<BUFFER_ROWS> {
    fn begin_write(&self) -> Result<redb::WriteTransaction> {
        let mut tx = self.database.begin_write()?;
        tx.set_two_phase_commit(true);
        Ok(tx)
    }
}

impl<const BUFFER_ROWS: usize> Engine for Redb<BUFFER_ROWS> {
    fn open(directory: &Path) -> Result<Self> {
        let database =
            redb::Builder::new().set_cache_size(32 << 20).create(directory.join("db"))?;
        let mut buffer = BTreeMap::new();
        for entry in database.begin_write()?.open_table(JOURNAL)?.iter()? {
            let (first_id, rows) = entry?;
            let keys = rows.value().chunks(64).map(|row| *row.first_chunk().expect("64 bytes"));
            buffer.extend(keys.zip(first_id.value()..));
        }
        Ok(Self { database, buffer })
    }

    fn insert_samples(&mut self, samples: &[(Key, Vec<u8>)]) -> Result<()> {
        let tx = self.begin_write()?;
        {
            let (mut index, mut values) = (tx.open_table(INDEX)?, tx.open_table(VALUES)?);
            let first_id = values.last()?.map_or(0, |(id, _)| id.value() + 1);
            for ((key, value), id) in samples.iter().zip(first_id..) {
                values.insert(id, &value[..])?;
                self.buffer.insert(*key, id);
            }
            let mut journal = tx.open_table(JOURNAL)?;
            if self.buffer.len() > BUFFER_ROWS {
                for (key, id) in std::mem::take(&mut self.buffer) {
                    index.insert(&key, (id, [0; 24]))?;
                }
                journal.retain(|_, _| false)?;
            } else {
                let rows = samples.iter().flat_map(|(key, _)| [*key, [0; 32]]).flatten();
                journal.insert(first_id, &Vec::from_iter(rows)[..])?;
            }
        }
        Ok(tx.commit()?)
    }

    fn read_size(&self, key: &Key) -> Result<Option<usize>> {
        let tx = self.database.begin_read()?;
        let id = match self.buffer.get(key) {
            Some(id) => Some(*id),
            None => tx.open_table(INDEX)?.get(key)?.map(|row| row.value().0),
        };
        let values = tx.open_table(VALUES)?;
        Ok(id.map(|id| values.get(id)).transpose()?.flatten().map(|value| value.value().len()))
    }

    fn remove_samples(&mut self, keys: &[Key]) -> Result<()> {
        let tx = self.begin_write()?;
        {
            let (mut index, mut values) = (tx.open_table(INDEX)?, tx.open_table(VALUES)?);
            for key in keys {
                let indexed_id = index.remove(key)?.map(|row| row.value().0);
                if let Some(id) = self.buffer.remove(key).or(indexed_id) {
                    values.remove(id)?;
                }
            }
        }
        Ok(tx.commit()?)
    }

    fn reclaim_space(&mut self) -> Result<()> {
        Ok(self.database.compact(CompactionMode::Balanced).map(drop)?)
    }
}

/// With key-value separation. If `INGESTS`, each commit is a bulk load, which bypasses the journal.
pub struct Fjall<const INGESTS: bool>(fjall::Database, fjall::Keyspace);

impl<const INGESTS: bool> Engine for Fjall<INGESTS> {
    fn open(directory: &Path) -> Result<Self> {
        let database = fjall::Database::builder(directory).open()?;
        let separation = KvSeparationOptions::default().separation_threshold(256).age_cutoff(1.0);
        let keyspace = database.keyspace("samples", || {
            KeyspaceCreateOptions::default().with_kv_separation(Some(separation))
        })?;
        Ok(Self(database, keyspace))
    }

    fn insert_samples(&mut self, samples: &[(Key, Vec<u8>)]) -> Result<()> {
        if INGESTS {
            let mut ingestion = self.1.start_ingestion()?;
            samples.iter().try_for_each(|(key, value)| ingestion.write(key, &value[..]))?;
            return Ok(ingestion.finish()?);
        }
        let mut batch = self.0.batch().durability(Some(PersistMode::SyncData));
        samples.iter().for_each(|(key, value)| batch.insert(&self.1, key, &value[..]));
        Ok(batch.commit()?)
    }

    fn read_size(&self, key: &Key) -> Result<Option<usize>> {
        Ok(self.1.get(key)?.map(|value| value.len()))
    }

    fn remove_samples(&mut self, keys: &[Key]) -> Result<()> {
        let mut batch = self.0.batch().durability(Some(PersistMode::SyncData));
        keys.iter().for_each(|key| batch.remove(&self.1, key));
        Ok(batch.commit()?)
    }

    fn reclaim_space(&mut self) -> Result<()> {
        self.1.rotate_memtable_and_wait()?;
        // The first pass finds the stale values, and the second rewrites their files.
        (0..2).try_for_each(|_| Ok(self.1.major_compact()?))
    }
}

/// With blob files.
pub struct RocksDb(rocksdb::DB);

impl RocksDb {
    fn commit_batch(&self, batch: rocksdb::WriteBatch) -> Result<()> {
        let mut options = rocksdb::WriteOptions::default();
        options.set_sync(true);
        Ok(self.0.write_opt(batch, &options)?)
    }
}

impl Engine for RocksDb {
    fn open(directory: &Path) -> Result<Self> {
        let mut options = rocksdb::Options::default();
        options.create_if_missing(true);
        options.set_compression_type(rocksdb::DBCompressionType::None);
        options.set_enable_blob_files(true);
        options.set_min_blob_size(256);
        options.set_enable_blob_gc(true);
        Ok(Self(rocksdb::DB::open(&options, directory)?))
    }

    fn insert_samples(&mut self, samples: &[(Key, Vec<u8>)]) -> Result<()> {
        let mut batch = rocksdb::WriteBatch::default();
        samples.iter().for_each(|(key, value)| batch.put(key, value));
        self.commit_batch(batch)
    }

    fn read_size(&self, key: &Key) -> Result<Option<usize>> {
        Ok(self.0.get_pinned(key)?.map(|value| value.len()))
    }

    fn remove_samples(&mut self, keys: &[Key]) -> Result<()> {
        let mut batch = rocksdb::WriteBatch::default();
        keys.iter().for_each(|key| batch.delete(key));
        self.commit_batch(batch)
    }

    fn reclaim_space(&mut self) -> Result<()> {
        self.0.compact_range(None::<Key>, None::<Key>);
        Ok(())
    }
}
