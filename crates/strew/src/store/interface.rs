//! The interface of a sample store.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use async_trait::async_trait;
use bytes::Bytes;
use strew_wire::Key;

/// A failure of a store's backend.
#[derive(Debug, thiserror::Error)]
#[error("the sample store failed: {0}")]
pub struct StoreError(#[from] pub Box<dyn std::error::Error + Send + Sync>);

/// Receives the keys of expired samples that a store has removed. It does not block.
pub type ExpiryListener = Arc<dyn Fn(&[Key]) + Send + Sync>;

/// Identifies the list of samples that one pin holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Hold(pub u64);

/// The usage of a store. Expired samples count until they are removed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// The number of stored samples.
    pub samples: u64,
    /// The number of bytes charged for them.
    pub bytes: u64,
    /// The capacity in bytes.
    pub capacity: u64,
}

/// The lease and the replica count of a sample in a store.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LeaseEntry {
    /// The key of the sample.
    pub key: Key,
    /// The end of its lease.
    pub until: SystemTime,
    /// The highest `replicas` that it was put with, or 0 if that is not known.
    pub replicas: u8,
}

/// Holds samples until their leases end.
///
/// Each method returns one result per input item. A sample whose lease has ended by `now` is not
/// held, unless it is pinned. No other sample may be dropped or changed: a full store refuses
/// instead.
///
/// A store that detects a damaged value still reports its size, returns `None` for it from
/// [`get`](Self::get) and `false` from [`renew`](Self::renew), and overwrites it in
/// [`put`](Self::put), [`pin`](Self::pin) and [`repair`](Self::repair).
#[async_trait]
pub trait SampleStore: Send + Sync + 'static {
    /// Holds samples at least until `until`, and returns for each whether it was stored. They are
    /// acknowledged when this returns. Expired samples are removed to make capacity available.
    async fn put(
        &self,
        samples: Vec<(Key, Bytes)>,
        until: SystemTime,
        now: SystemTime,
    ) -> Result<Vec<bool>, StoreError>;

    /// As [`put`](Self::put), and records the number of replicas that their holders maintain. The
    /// default does not record it.
    async fn put_replicas(
        &self,
        samples: Vec<(Key, Bytes)>,
        _replicas: u8,
        until: SystemTime,
        now: SystemTime,
    ) -> Result<Vec<bool>, StoreError> {
        self.put(samples, until, now).await
    }

    /// The first `count` samples after the key `after`, in key order, whose leases have not ended by
    /// `now`. The default lists none, so the node repairs nothing.
    async fn list_leases(
        &self,
        _after: Option<Key>,
        _count: usize,
        _now: SystemTime,
    ) -> Result<Vec<LeaseEntry>, StoreError> {
        Ok(Vec::new())
    }

    /// The ends of the leases of the samples that are held. One is before `now` if only a pin holds
    /// its sample, or if it is not known, as by default.
    async fn get_leases(
        &self,
        keys: &[Key],
        now: SystemTime,
    ) -> Result<Vec<Option<SystemTime>>, StoreError> {
        Ok(self
            .sizes(keys, now)
            .await?
            .iter()
            .map(|size| size.map(|_| SystemTime::UNIX_EPOCH))
            .collect())
    }

    /// Extends leases to at least `until`, and returns for each key whether its sample is held.
    async fn renew(
        &self,
        keys: &[Key],
        until: SystemTime,
        now: SystemTime,
    ) -> Result<Vec<bool>, StoreError>;

    /// The sizes of the samples that are held.
    async fn sizes(&self, keys: &[Key], now: SystemTime) -> Result<Vec<Option<usize>>, StoreError>;

    /// The values of the samples that are held.
    async fn get(&self, keys: &[Key], now: SystemTime) -> Result<Vec<Option<Bytes>>, StoreError>;

    /// Overwrites damaged values with these verified ones. Leases and pins are unchanged, and a key
    /// that the store does not hold is skipped. The default does nothing.
    async fn repair(&self, _samples: Vec<(Key, Bytes)>) -> Result<(), StoreError> {
        Ok(())
    }

    /// Removes all samples that have expired by `now`, and returns when to call this again for the
    /// remaining ones. The default calls [`put`](Self::put) with no samples, once a minute.
    async fn remove_expired(&self, now: SystemTime) -> Result<Option<SystemTime>, StoreError> {
        self.put(Vec::new(), now, now).await?;
        Ok(Some(now + Duration::from_secs(60)))
    }

    /// Sets the listener to call whenever expired samples are removed. By default it is never called,
    /// so the node reports no [`NodeEvent::Expired`](crate::NodeEvent::Expired).
    fn set_expiry_listener(&self, _listener: ExpiryListener) {}

    /// Waits for the writes that have been started, including those whose futures were dropped. The
    /// default does nothing.
    async fn flush(&self) -> Result<(), StoreError> {
        Ok(())
    }

    /// Returns the current usage. Must be cheap.
    fn usage(&self) -> Usage;

    /// Appends samples to holds, and returns for each whether it was stored. A sample that is in a
    /// hold is retained regardless of its lease. A new hold has an empty label.
    async fn pin(
        &self,
        samples: Vec<(Hold, Key, Bytes)>,
        now: SystemTime,
    ) -> Result<Vec<bool>, StoreError>;

    /// Up to `count` keys of a hold, after its first `skip`.
    async fn pinned(&self, hold: Hold, skip: u64, count: usize) -> Result<Vec<Key>, StoreError>;

    /// Sets the labels of holds, atomically.
    async fn label(&self, labels: Vec<(Hold, Vec<u8>)>) -> Result<(), StoreError>;

    /// All holds, with their labels.
    async fn holds(&self) -> Result<Vec<(Hold, Vec<u8>)>, StoreError>;

    /// Removes holds. Their samples remain while they have a lease or another hold.
    async fn unpin(&self, holds: &[Hold]) -> Result<(), StoreError>;
}
