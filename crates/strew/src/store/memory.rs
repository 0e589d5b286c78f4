//! The default store.

use std::{collections::hash_map::Entry, fmt, time::SystemTime};

use async_trait::async_trait;
use bytes::Bytes;
use foldhash::HashMap;
use parking_lot::Mutex;
use strew_wire::{
    Key,
    clock::{from_unix, unix},
};

use super::interface::{ExpiryListener, Hold, LeaseEntry, SampleStore, StoreError, Usage};

/// A sweep reads every sample, so a put delays it until this many seconds after the earliest
/// expiry.
const SWEEP_DELAY_SECONDS: u64 = 10;

/// A [`SampleStore`] in memory. By default it holds up to 1 GiB, enough for a day of 21-blob slots
/// on the busiest of 1,000 nodes.
pub struct MemoryStore(Mutex<StoreState>);

struct StoreState {
    samples: HashMap<Key, Sample>,
    /// The label and the samples of each hold.
    holds: HashMap<Hold, (Vec<u8>, Vec<Key>)>,
    bytes: usize,
    capacity: usize,
    /// No sample expires before this time.
    next_expiry: u64,
    expiry_listener: Option<ExpiryListener>,
}

struct Sample {
    value: Box<[u8]>,
    until: u64,
    pins: u32,
    replicas: u8,
}

impl Sample {
    fn is_held(&self, now: u64) -> bool {
        now <= self.until || self.pins > 0
    }
}

impl MemoryStore {
    /// The number of bytes charged per sample in addition to its value.
    pub const OVERHEAD: usize = 128;

    /// A store that holds up to `capacity` bytes.
    pub fn new(capacity: usize) -> Self {
        Self(Mutex::new(StoreState {
            samples: HashMap::default(),
            holds: HashMap::default(),
            bytes: 0,
            capacity,
            next_expiry: u64::MAX,
            expiry_listener: None,
        }))
    }

    /// The keys of all samples that are held at `now`.
    pub fn keys(&self, now: SystemTime) -> Vec<Key> {
        let state = self.0.lock();
        state
            .samples
            .iter()
            .filter(|(_, sample)| sample.is_held(unix(now)))
            .map(|(key, _)| *key)
            .collect()
    }

    fn map_held_samples<T>(
        &self,
        keys: &[Key],
        now: SystemTime,
        read: impl Fn(&mut Sample) -> T,
    ) -> Vec<Option<T>> {
        let (mut state, now) = (self.0.lock(), unix(now));
        let read = |key| state.samples.get_mut(key).filter(|sample| sample.is_held(now)).map(&read);
        keys.iter().map(read).collect()
    }

    fn insert_samples(
        &self,
        samples: impl Iterator<Item = (Option<Hold>, Key, Bytes)>,
        replicas: u8,
        until: u64,
        now: SystemTime,
    ) -> Vec<bool> {
        let state = &mut *self.0.lock();
        state.sweep_expired(
            unix(now),
            if state.bytes > state.capacity / 2 { 1 } else { SWEEP_DELAY_SECONDS },
        );
        let insert = |(hold, key, value): (Option<Hold>, Key, Bytes)| {
            let bytes = state.bytes + value.len() + Self::OVERHEAD;
            let sample = match state.samples.entry(key) {
                Entry::Occupied(held) => held.into_mut(),
                Entry::Vacant(_) if bytes > state.capacity => return false,
                Entry::Vacant(entry) => {
                    state.bytes = bytes;
                    entry.insert(Sample {
                        value: Vec::from(value).into(),
                        until,
                        pins: 0,
                        replicas,
                    })
                }
            };
            (sample.until, sample.replicas) =
                (sample.until.max(until), sample.replicas.max(replicas));
            match hold {
                Some(hold) => {
                    sample.pins += 1;
                    state.holds.entry(hold).or_default().1.push(key);
                }
                None => state.next_expiry = state.next_expiry.min(until),
            }
            true
        };
        samples.map(insert).collect()
    }
}

impl Default for MemoryStore {
    fn default() -> Self {
        Self::new(1 << 30)
    }
}

impl fmt::Debug for MemoryStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("MemoryStore").field(&self.usage()).finish()
    }
}

impl StoreState {
    fn sweep_expired(&mut self, now: u64, delay_seconds: u64) {
        if self.next_expiry.saturating_add(delay_seconds) > now {
            return;
        }
        let expired = self.samples.extract_if(|_, sample| !sample.is_held(now));
        let keys = Vec::from_iter(expired.map(|(key, _)| key));
        self.expiry_listener.as_ref().inspect(|listener| listener(&keys));
        self.bytes = self.samples.values().map(|s| s.value.len() + MemoryStore::OVERHEAD).sum();
        let leased = self.samples.values().filter(|sample| sample.pins == 0);
        self.next_expiry = leased.map(|sample| sample.until).min().unwrap_or(u64::MAX);
    }
}

#[async_trait]
impl SampleStore for MemoryStore {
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
        let create_entry = |(key, sample): (&Key, &Sample)| {
            let entry =
                LeaseEntry { key: *key, until: from_unix(sample.until), replicas: sample.replicas };
            (Some(*key) > after && sample.until >= unix(now)).then_some(entry)
        };
        let mut entries = Vec::from_iter(self.0.lock().samples.iter().filter_map(create_entry));
        if count < entries.len() {
            entries.select_nth_unstable_by_key(count, |entry| entry.key);
            entries.truncate(count);
        }
        entries.sort_unstable_by_key(|entry| entry.key);
        Ok(entries)
    }

    async fn get_leases(
        &self,
        keys: &[Key],
        now: SystemTime,
    ) -> Result<Vec<Option<SystemTime>>, StoreError> {
        Ok(self.map_held_samples(keys, now, |sample| from_unix(sample.until)))
    }

    async fn put_replicas(
        &self,
        samples: Vec<(Key, Bytes)>,
        replicas: u8,
        until: SystemTime,
        now: SystemTime,
    ) -> Result<Vec<bool>, StoreError> {
        Ok(self.insert_samples(
            samples.into_iter().map(|(key, value)| (None, key, value)),
            replicas,
            unix(until),
            now,
        ))
    }

    async fn pin(
        &self,
        samples: Vec<(Hold, Key, Bytes)>,
        now: SystemTime,
    ) -> Result<Vec<bool>, StoreError> {
        Ok(self.insert_samples(
            samples.into_iter().map(|(hold, key, value)| (Some(hold), key, value)),
            0,
            0,
            now,
        ))
    }

    async fn pinned(&self, hold: Hold, skip: u64, count: usize) -> Result<Vec<Key>, StoreError> {
        let state = self.0.lock();
        let keys = state.holds.get(&hold).and_then(|(_, keys)| keys.get(skip as usize..));
        Ok(keys.unwrap_or_default().iter().take(count).copied().collect())
    }

    async fn label(&self, labels: Vec<(Hold, Vec<u8>)>) -> Result<(), StoreError> {
        let mut state = self.0.lock();
        labels.into_iter().for_each(|(hold, label)| state.holds.entry(hold).or_default().0 = label);
        Ok(())
    }

    async fn holds(&self) -> Result<Vec<(Hold, Vec<u8>)>, StoreError> {
        Ok(self.0.lock().holds.iter().map(|(hold, (label, _))| (*hold, label.clone())).collect())
    }

    async fn unpin(&self, holds: &[Hold]) -> Result<(), StoreError> {
        let state = &mut *self.0.lock();
        for key in
            holds.iter().filter_map(|hold| state.holds.remove(hold)).flat_map(|(_, keys)| keys)
        {
            if let Some(sample) = state.samples.get_mut(&key) {
                sample.pins -= 1;
                state.next_expiry = state.next_expiry.min(sample.until);
            }
        }
        Ok(())
    }

    async fn renew(
        &self,
        keys: &[Key],
        until: SystemTime,
        now: SystemTime,
    ) -> Result<Vec<bool>, StoreError> {
        let renewed =
            self.map_held_samples(keys, now, |sample| sample.until = sample.until.max(unix(until)));
        Ok(renewed.iter().map(Option::is_some).collect())
    }

    async fn sizes(&self, keys: &[Key], now: SystemTime) -> Result<Vec<Option<usize>>, StoreError> {
        Ok(self.map_held_samples(keys, now, |sample| sample.value.len()))
    }

    async fn get(&self, keys: &[Key], now: SystemTime) -> Result<Vec<Option<Bytes>>, StoreError> {
        Ok(self.map_held_samples(keys, now, |sample| Bytes::copy_from_slice(&sample.value)))
    }

    async fn repair(&self, samples: Vec<(Key, Bytes)>) -> Result<(), StoreError> {
        let state = &mut *self.0.lock();
        for (key, value) in samples {
            if let Some(sample) = state.samples.get_mut(&key) {
                state.bytes = state.bytes + value.len() - sample.value.len();
                sample.value = Vec::from(value).into();
            }
        }
        Ok(())
    }

    async fn remove_expired(&self, now: SystemTime) -> Result<Option<SystemTime>, StoreError> {
        let mut state = self.0.lock();
        state.sweep_expired(unix(now), 1);
        Ok((state.next_expiry < u64::MAX).then(|| from_unix(state.next_expiry)))
    }

    fn set_expiry_listener(&self, listener: ExpiryListener) {
        self.0.lock().expiry_listener = Some(listener);
    }

    fn usage(&self) -> Usage {
        let StoreState { samples, bytes, capacity, .. } = &*self.0.lock();
        Usage { samples: samples.len() as u64, bytes: *bytes as u64, capacity: *capacity as u64 }
    }
}
