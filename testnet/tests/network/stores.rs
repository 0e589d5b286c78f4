//! Expired and damaged samples in a node's store.

use std::{collections::HashSet, sync::Arc, time::SystemTime};

use parking_lot::Mutex;
use strew::{
    Bytes, GetOptions, Hold, Key, MemoryStore, PinOptions, PutOptions, Retrieval, SampleStore,
    StoreError, Usage, async_trait,
};
use strew_testnet::{Spec, StoreSnapshot, samples};
use tokio::time::{Duration, sleep};

use crate::harness::*;

const MINUTE: Duration = Duration::from_secs(60);

type Result<T> = std::result::Result<T, StoreError>;

/// A store whose checksum fails for some keys.
#[derive(Default)]
struct DamagedStore {
    inner: MemoryStore,
    damaged_keys: Mutex<HashSet<Key>>,
}

#[async_trait]
impl SampleStore for DamagedStore {
    async fn get(&self, keys: &[Key], now: SystemTime) -> Result<Vec<Option<Bytes>>> {
        let values = self.inner.get(keys, now).await?.into_iter().zip(keys);
        Ok(values.map(|(v, key)| v.filter(|_| !self.damaged_keys.lock().contains(key))).collect())
    }

    async fn repair(&self, samples: Vec<(Key, Bytes)>) -> Result<()> {
        samples.iter().for_each(|(key, _)| _ = self.damaged_keys.lock().remove(key));
        Ok(())
    }

    async fn put(
        &self,
        s: Vec<(Key, Bytes)>,
        until: SystemTime,
        now: SystemTime,
    ) -> Result<Vec<bool>> {
        self.inner.put(s, until, now).await
    }

    async fn renew(&self, keys: &[Key], until: SystemTime, now: SystemTime) -> Result<Vec<bool>> {
        let results = self.inner.renew(keys, until, now).await?.into_iter().zip(keys);
        Ok(results
            .map(|(is_held, key)| is_held && !self.damaged_keys.lock().contains(key))
            .collect())
    }

    async fn sizes(&self, keys: &[Key], now: SystemTime) -> Result<Vec<Option<usize>>> {
        self.inner.sizes(keys, now).await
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

#[tokio::test(start_paused = true)]
async fn get_skips_and_replaces_invalid_local_value() {
    let net = start_configured(&Spec::simulated(30, 1), |_, config| {
        config.validators.push(Arc::new(NamedValidator { accepts_all: false }))
    })
    .await;
    let (store, now) = (net.hosts()[1].get_store(), SystemTime::now());
    let keys = [b"a", b"b"].map(|name| Key::new(NAMED_KIND, name));
    let damaged = vec![(keys[0], "a=bad".into()), (keys[1], "b=bad".into())];
    store.put(damaged, now + 60 * MINUTE, now).await.unwrap();
    net.node(0)
        .put(["a=good"], &PutOptions { kind: NAMED_KIND, ..create_put_options(3) })
        .await
        .unwrap();
    let options = GetOptions { kind: NAMED_KIND, ..GetOptions::default() };
    assert_eq!(
        net.node(1).get(keys, &options).await.unwrap(),
        [Retrieval::Found("a=good".into()), Retrieval::NotThere]
    );
    assert_eq!(store.get(&keys[..1], now).await.unwrap(), [Some("a=good".into())]);
}

#[tokio::test(start_paused = true)]
async fn damaged_value_does_not_affect_other_values_in_response() {
    let (store, values) = (Arc::new(DamagedStore::default()), samples(20, 100, 1));
    let shared_store = store.clone();
    let net = start_configured(&Spec::simulated(2, 1), move |index, config| match index {
        0 => config.client_only = true,
        _ => config.store = shared_store.clone(),
    })
    .await;
    let report = net.node(0).put(values, &create_put_options(1)).await.unwrap();
    store.damaged_keys.lock().extend(report.keys().min());
    let results = net.node(0).get(report.keys(), &GetOptions::default()).await.unwrap();
    assert_eq!(results.iter().filter_map(Retrieval::value).count(), 19);
}

#[tokio::test(start_paused = true)]
async fn pin_renewal_replaces_a_damaged_local_value_that_a_holder_lacks() {
    let store = Arc::new(DamagedStore::default());
    let shared_store = store.clone();
    let net = start_configured(&Spec::simulated(30, 1), move |index, config| {
        if index == 0 {
            config.store = shared_store.clone();
        }
    })
    .await;
    let report = net.node(0).put(samples(1, 560, 1), &create_put_options(3)).await.unwrap();
    net.node(0).pin(report.keys(), &PinOptions::default()).await.unwrap();
    store.damaged_keys.lock().extend(report.keys());
    net.stop_host(net.find_closest(&report.keys().next().unwrap(), 1)[0]);
    sleep(Duration::from_hours(13)).await;
    assert_eq!(store.damaged_keys.lock().len(), 0);
}

#[tokio::test(start_paused = true)]
async fn usage_excludes_expired_and_unpinned_samples_without_further_put() {
    let net = start_simulated(4, 1).await;
    let count_samples = || (0..4).map(|host| net.node(host).usage().samples).sum::<u64>();
    let put = PutOptions { lease: MINUTE, ..create_put_options(1) };
    let report = net.node(0).put(samples(40, 100, 1), &put).await.unwrap();
    let pinned = Vec::from_iter(report.keys().take(5));
    net.node(0).pin(pinned.clone(), &PinOptions { put, ..PinOptions::default() }).await.unwrap();
    sleep(2 * MINUTE).await;
    assert_eq!(count_samples(), StoreSnapshot::from_testnet(&net).count_replicas() as u64);
    assert!((5..=10).contains(&count_samples()));
    net.node(0).unpin(pinned).await.unwrap();
    sleep(121 * MINUTE).await;
    assert_eq!((count_samples(), StoreSnapshot::from_testnet(&net).count_replicas()), (0, 0));
}

#[tokio::test(start_paused = true)]
async fn store_full_of_expired_samples_accepts_put() {
    let net = start_configured(&Spec::simulated(2, 1), |index, config| {
        config.client_only = index == 0;
        config.store = Arc::new(MemoryStore::new(10 << 20));
    })
    .await;
    let options = PutOptions { lease: MINUTE, ..create_put_options(1) };
    expect_incomplete(net.node(0).put(samples(100, 100_000, 1), &options).await);
    sleep(MINUTE + 10 * RTT).await;
    net.node(0).put(samples(70, 100_000, 2), &options).await.unwrap();
}
