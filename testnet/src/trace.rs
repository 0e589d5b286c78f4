//! Records when each replica of each sample is stored.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, SystemTime},
};

use parking_lot::Mutex;
use strew::{Bytes, Hold, Key, SampleStore, StoreError, Usage, async_trait};
use tokio::time::Instant;

use crate::{meter::to_millis, report::SampleRow};

#[derive(Default)]
pub(crate) struct SampleTrace(Mutex<BTreeMap<Key, TraceEntry>>);

#[derive(Default)]
struct TraceEntry {
    /// The host index and the store time of each replica, in order.
    copies: Vec<(usize, Instant)>,
    hop_count: Option<u8>,
}

/// Reports the samples that a host's store accepts to a [`SampleTrace`].
pub(crate) struct TracedStore {
    pub(crate) inner: Arc<dyn SampleStore>,
    pub(crate) host_index: usize,
    pub(crate) trace: Arc<SampleTrace>,
}

impl SampleTrace {
    /// Keeps only the first `hop_count` of each key.
    pub(crate) fn record_hops(&self, key: Key, hop_count: u8) {
        self.0.lock().entry(key).or_default().hop_count.get_or_insert(hop_count);
    }

    /// Returns a row for each sample recorded since the last call, and for each of `keys`.
    pub(crate) fn take_rows(
        &self,
        keys: impl Iterator<Item = Key>,
        slot: u16,
        replicas: usize,
        start: Instant,
    ) -> Vec<SampleRow> {
        let mut entries = std::mem::take(&mut *self.0.lock());
        keys.for_each(|key| _ = entries.entry(key).or_default());
        let create_row = |(key, entry): (Key, TraceEntry)| {
            let get_delay =
                |index: usize| -> Option<Duration> { Some(entry.copies.get(index)?.1 - start) };
            SampleRow {
                slot,
                key: key.to_string(),
                copies: entry.copies.len(),
                first_copy_ms: get_delay(0).map(to_millis),
                all_copies_ms: get_delay(replicas - 1).map(to_millis),
                hops: entry.hop_count,
            }
        };
        entries.into_iter().map(create_row).collect()
    }
}

type Result<T> = std::result::Result<T, StoreError>;

#[async_trait]
impl SampleStore for TracedStore {
    async fn put(
        &self,
        samples: Vec<(Key, Bytes)>,
        until: SystemTime,
        now: SystemTime,
    ) -> Result<Vec<bool>> {
        self.put_replicas(samples, 0, until, now).await
    }

    async fn list_leases(
        &self,
        after: Option<Key>,
        count: usize,
        now: SystemTime,
    ) -> Result<Vec<strew::LeaseEntry>> {
        self.inner.list_leases(after, count, now).await
    }

    async fn get_leases(&self, keys: &[Key], now: SystemTime) -> Result<Vec<Option<SystemTime>>> {
        self.inner.get_leases(keys, now).await
    }

    async fn put_replicas(
        &self,
        samples: Vec<(Key, Bytes)>,
        replicas: u8,
        until: SystemTime,
        now: SystemTime,
    ) -> Result<Vec<bool>> {
        let keys = Vec::from_iter(samples.iter().map(|(key, _)| *key));
        let results = self.inner.put_replicas(samples, replicas, until, now).await?;
        let mut entries = self.trace.0.lock();
        for (key, _) in keys.into_iter().zip(&results).filter(|(_, is_stored)| **is_stored) {
            let copies = &mut entries.entry(key).or_default().copies;
            if copies.iter().all(|(host_index, _)| *host_index != self.host_index) {
                copies.push((self.host_index, Instant::now()));
            }
        }
        Ok(results)
    }

    async fn renew(&self, keys: &[Key], until: SystemTime, now: SystemTime) -> Result<Vec<bool>> {
        self.inner.renew(keys, until, now).await
    }

    async fn sizes(&self, keys: &[Key], now: SystemTime) -> Result<Vec<Option<usize>>> {
        self.inner.sizes(keys, now).await
    }

    async fn get(&self, keys: &[Key], now: SystemTime) -> Result<Vec<Option<Bytes>>> {
        self.inner.get(keys, now).await
    }

    async fn remove_expired(&self, now: SystemTime) -> Result<Option<SystemTime>> {
        self.inner.remove_expired(now).await
    }

    fn usage(&self) -> Usage {
        self.inner.usage()
    }

    async fn pin(&self, samples: Vec<(Hold, Key, Bytes)>, now: SystemTime) -> Result<Vec<bool>> {
        self.inner.pin(samples, now).await
    }

    async fn pinned(&self, hold: Hold, skip: u64, count: usize) -> Result<Vec<Key>> {
        self.inner.pinned(hold, skip, count).await
    }

    async fn label(&self, labels: Vec<(Hold, Vec<u8>)>) -> Result<()> {
        self.inner.label(labels).await
    }

    async fn holds(&self) -> Result<Vec<(Hold, Vec<u8>)>> {
        self.inner.holds().await
    }

    async fn unpin(&self, holds: &[Hold]) -> Result<()> {
        self.inner.unpin(holds).await
    }
}
