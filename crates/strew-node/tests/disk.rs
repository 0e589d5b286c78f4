//! The disk store: equivalence with the memory store, expiry, and damaged files.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use rand::{RngExt, SeedableRng, rngs::StdRng};
use strew::{
    Bytes, Hold, Key, Kind, LeaseEntry, MemoryStore, SampleStore, StoreError,
    wire::clock::from_unix,
};
use strew_node::{DiskError, DiskStore};
use walkdir::WalkDir;

fn generate_sample(number: u16) -> (Key, Bytes) {
    let value = Bytes::from(number.to_le_bytes().repeat(50 + usize::from(number % 7) * 500));
    (Key::new(Kind::CONTENT, &value), value)
}

#[tokio::test]
async fn disk_store_matches_memory_store_across_restarts() {
    let (directory, mut rng) = (tempfile::tempdir().unwrap(), StdRng::seed_from_u64(1));
    let open = || DiskStore::open(&directory.path().join("db"), u64::MAX).unwrap();
    let (mut disk, memory, all_keys) = (
        open(),
        MemoryStore::new(usize::MAX),
        Vec::from_iter((0..40).map(|n| generate_sample(n).0)),
    );
    for step in 0..300 {
        let samples = Vec::from_iter((0..4).map(|_| generate_sample(rng.random_range(0..40))));
        let (now, hold) = (from_unix(1000 + step), Hold(rng.random_range(0..4)));
        let (until, operation) =
            (now + Duration::from_secs(rng.random_range(0..20)), rng.random_range(0..6));
        let mut results = Vec::new();
        for store in [&disk as &dyn SampleStore, &memory] {
            let flags = match operation {
                0 => store.put(samples.clone(), until, now).await,
                1 => store.put_replicas(samples.clone(), 3, until, now).await,
                2 => store.renew(&all_keys[..20], until, now).await,
                3 => {
                    store
                        .pin(
                            samples
                                .iter()
                                .cloned()
                                .map(|(key, value)| (hold, key, value))
                                .collect(),
                            now,
                        )
                        .await
                }
                4 => store.unpin(&[hold]).await.map(|()| Vec::new()),
                _ if store.pinned(hold, 0, 1).await.unwrap().is_empty() => Ok(Vec::new()),
                _ => store.label(vec![(hold, vec![step as u8])]).await.map(|()| Vec::new()),
            };
            let mut holds = store.holds().await.unwrap();
            holds.sort();
            let (values, sizes) = (
                store.get(&all_keys, now).await.unwrap(),
                store.sizes(&all_keys, now).await.unwrap(),
            );
            results.push((
                flags.unwrap(),
                holds,
                store.pinned(hold, 2, 5).await.unwrap(),
                sizes,
                values,
            ));
        }
        assert!(results[0] == results[1], "step {step}");
        if step % 50 == 49 {
            disk.close().await.unwrap();
            disk = open();
        }
    }
}

#[tokio::test]
async fn full_store_refuses_until_leases_and_pins_end() {
    let directory = tempfile::tempdir().unwrap();
    let store = DiskStore::open(&directory.path().join("db"), 2 * (100 + 128)).unwrap();
    let put = async |number, until, now| {
        store.put(vec![generate_sample(number)], from_unix(until), from_unix(now)).await.unwrap()[0]
    };
    let (key, value) = generate_sample(0);
    store.pin(vec![(Hold(0), key, value)], from_unix(0)).await.unwrap();
    assert!(
        put(7, 10, 0).await
            && put(7, 20, 5).await
            && !put(14, 99, 20).await
            && put(14, 99, 21).await
    );
    assert!(!put(21, 99, 50).await);
    store.unpin(&[Hold(0)]).await.unwrap();
    assert!(put(21, 99, 50).await);
    assert_eq!((store.usage().samples, store.usage().bytes), (2, 2 * 228));
}

/// The content of every file below `path`.
fn read_files(path: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let entries = WalkDir::new(path).into_iter().map(|entry| entry.unwrap().into_path());
    entries.filter_map(|path| Some((path.clone(), fs::read(path).ok()?))).collect()
}

fn get_open_error(path: &Path) -> DiskError {
    let (before, error) = (read_files(path), DiskStore::open(path, u64::MAX).err().unwrap());
    assert!(read_files(path) == before, "a file was modified");
    error
}

#[tokio::test]
async fn foreign_newer_or_locked_database_is_refused_and_not_modified() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("db");
    let store = DiskStore::open(&path, u64::MAX).unwrap();
    assert_eq!(get_open_error(&path), DiskError::InUse);
    store.close().await.unwrap();
    fs::write(path.join("format"), "5\r\n").unwrap();
    assert_eq!(get_open_error(&path), DiskError::Newer(5));
    fs::remove_file(path.join("format")).unwrap();
    assert!(matches!(get_open_error(&path), DiskError::Damaged(_)));
    for content in ["", "some other file"] {
        let path = directory.path().join("file");
        fs::write(&path, content).unwrap();
        assert!(matches!(get_open_error(&path), DiskError::Damaged(_)), "{content}");
    }
}

#[tokio::test]
async fn remove_expired_updates_usage_and_returns_next_expiry() {
    let directory = tempfile::tempdir().unwrap();
    let open = || DiskStore::open(&directory.path().join("db"), u64::MAX).unwrap();
    let (store, start) = (open(), from_unix(0));
    // More samples than one transaction removes.
    let samples = (0..5000).map(|number| generate_sample(7 * number)).collect();
    store.put(samples, from_unix(10), start).await.unwrap();
    store.renew(&[generate_sample(0).0], from_unix(20), start).await.unwrap();
    let (key, value) = generate_sample(7);
    store.pin(vec![(Hold(0), key, value)], start).await.unwrap();
    store.close().await.unwrap();

    let (store, expired_count) = (open(), Arc::new(AtomicU64::new(0)));
    let counter = expired_count.clone();
    store.set_expiry_listener(Arc::new(move |keys| {
        _ = counter.fetch_add(keys.len() as u64, Relaxed)
    }));
    for (now, next_call, sample_count) in [(10, Some(11), 5000), (11, Some(21), 2), (21, None, 1)] {
        assert_eq!(store.remove_expired(from_unix(now)).await.unwrap(), next_call.map(from_unix));
        assert_eq!(expired_count.load(Relaxed), 5000 - sample_count);
        assert_eq!(
            (store.usage().samples, store.usage().bytes),
            (sample_count, sample_count * 228)
        );
    }
}

#[tokio::test]
async fn lowered_capacity_keeps_and_renews_held_samples() {
    let directory = tempfile::tempdir().unwrap();
    let (path, (key, value), now) = (directory.path().join("db"), generate_sample(1), from_unix(0));
    let store = DiskStore::open(&path, u64::MAX).unwrap();
    store.put(vec![(key, value.clone())], from_unix(9), now).await.unwrap();
    store.close().await.unwrap();

    let store = DiskStore::open(&path, 500).unwrap();
    assert_eq!(store.put(vec![generate_sample(0)], from_unix(9), now).await.unwrap(), [false]);
    assert_eq!(store.renew(&[key], from_unix(20), now).await.unwrap(), [true]);
    assert_eq!(store.get(&[key], from_unix(20)).await.unwrap(), [Some(value)]);
    assert_eq!(
        store.put(vec![generate_sample(0)], from_unix(30), from_unix(21)).await.unwrap(),
        [true]
    );
}

/// Creates a database of `samples` with leases until second 9, and returns its files.
async fn create_database(path: &Path, samples: Vec<(Key, Bytes)>) -> BTreeMap<PathBuf, Vec<u8>> {
    let store = DiskStore::open(path, u64::MAX).unwrap();
    store.put(samples, from_unix(9), from_unix(0)).await.unwrap();
    store.close().await.unwrap();
    // This truncates the preallocated journal.
    DiskStore::open(path, u64::MAX).unwrap().close().await.unwrap();
    read_files(path)
}

/// Restores the database at `path`, and inverts the bits `mask` of one byte.
fn restore_and_damage(
    path: &Path,
    files: &BTreeMap<PathBuf, Vec<u8>>,
    (file, offset): (&Path, usize),
    mask: u8,
) {
    read_files(path).keys().for_each(|file| fs::remove_file(file).unwrap());
    files.iter().for_each(|(file, content)| fs::write(file, content).unwrap());
    let mut content = files[file].clone();
    content[offset] ^= mask;
    fs::write(file, content).unwrap();
}

#[tokio::test]
async fn damaged_value_is_not_returned_and_is_replaced() {
    let directory = tempfile::tempdir().unwrap();
    let (path, (key, value), now) = (directory.path().join("db"), generate_sample(8), from_unix(0));
    let files = create_database(&path, (0..100).map(generate_sample).collect()).await;
    let (file, content) =
        files.iter().find(|(file, _)| file.parent().unwrap().ends_with("blobs")).unwrap();
    let offset = content.windows(value.len()).position(|window| window == value).unwrap() + 50;
    for operation in ["put", "pin", "repair"] {
        restore_and_damage(&path, &files, (file, offset), 1);
        let store = DiskStore::open(&path, u64::MAX).unwrap();
        let usage = store.usage();
        assert_eq!(store.get(&[key], now).await.unwrap(), [None]);
        assert_eq!(store.sizes(&[key], now).await.unwrap(), [Some(value.len())]);
        assert_eq!(store.renew(&[key], from_unix(99), now).await.unwrap(), [false]);
        match operation {
            "put" => {
                assert_eq!(store.put(vec![(key, value.clone())], now, now).await.unwrap(), [true])
            }
            "pin" => assert_eq!(
                store.pin(vec![(Hold(0), key, value.clone())], now).await.unwrap(),
                [true]
            ),
            _ => store.repair(vec![(key, value.clone()), generate_sample(100)]).await.unwrap(),
        }
        assert_eq!(store.usage(), usage);
        store.close().await.unwrap();

        let store = DiskStore::open(&path, u64::MAX).unwrap();
        assert_eq!(store.get(&[key], from_unix(9)).await.unwrap(), [Some(value.clone())]);
        store.remove_expired(from_unix(10)).await.unwrap();
        assert_eq!(store.usage().samples, u64::from(operation == "pin"));
        store.close().await.unwrap();
    }
}

#[tokio::test]
async fn damage_in_any_file_is_reported_or_loses_only_values_that_read_as_damaged() {
    let (directory, mut rng) = (tempfile::tempdir().unwrap(), StdRng::seed_from_u64(1));
    let (path, now) = (directory.path().join("db"), from_unix(0));
    let samples = Vec::from_iter((0..100).map(generate_sample));
    let keys = Vec::from_iter(samples.iter().map(|(key, _)| *key));
    let files = create_database(&path, samples.clone()).await;
    let (mut failure_count, mut miss_count) = (0, 0);
    let nonempty_files = files.iter().filter(|(_, content)| !content.is_empty());
    for (file, content) in nonempty_files.flat_map(|file| [file; 4]) {
        let offset = rng.random_range(0..content.len());
        restore_and_damage(&path, &files, (file, offset), 1 << rng.random_range(0..8));
        let exercise = async {
            let store = DiskStore::open(&path, u64::MAX)?;
            let (values, sizes) = (store.get(&keys, now).await, store.sizes(&keys, now).await);
            store.close().await?;
            for ((value, size), (_, expected)) in values?.iter().zip(sizes?).zip(&samples) {
                assert!(value.as_ref().is_none_or(|value| value == expected), "{file:?} {offset}");
                assert_eq!(size, Some(expected.len()), "{file:?} {offset}");
                miss_count += usize::from(value.is_none());
            }
            Ok::<_, StoreError>(())
        };
        failure_count += usize::from(exercise.await.is_err());
    }
    assert!(failure_count > 0 && miss_count > 0, "{failure_count} {miss_count}");
}

#[tokio::test]
async fn damaged_or_missing_manifest_is_refused_and_no_file_is_modified() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("db");
    let files = create_database(&path, (0..10).map(generate_sample).collect()).await;
    let current = path.join("keyspaces/2/current");
    let number = u64::from_le_bytes(*files[&current].first_chunk().unwrap());
    let manifest = current.with_file_name(format!("v{number}"));
    for offset in 0..files[&manifest].len() {
        restore_and_damage(&path, &files, (&manifest, offset), 0x80);
        assert!(matches!(get_open_error(&path), DiskError::Damaged(_)), "{offset}");
    }
    restore_and_damage(&path, &files, (&manifest, 0), 0);
    fs::remove_file(current).unwrap();
    assert!(matches!(get_open_error(&path), DiskError::Damaged(_)));
}

#[tokio::test]
async fn damaged_value_in_stale_file_does_not_stop_the_store() {
    let (directory, now) = (tempfile::tempdir().unwrap(), from_unix(0));
    let path = directory.path().join("db");
    let store = DiskStore::open(&path, u64::MAX).unwrap();
    let generate = |number: u32| {
        (Key::new(Kind::CONTENT, &number.to_le_bytes()), Bytes::from(vec![7; 100_000]))
    };
    for first in (0..1000).step_by(20) {
        for (numbers, until) in [(first..first + 10, 9), (first + 10..first + 20, 99)] {
            store.put(numbers.map(generate).collect(), from_unix(until), now).await.unwrap();
        }
    }
    store.close().await.unwrap();
    for (file, mut content) in read_files(&path) {
        if file.parent().unwrap().ends_with("blobs") {
            content[50_000] ^= 1;
            fs::write(file, content).unwrap();
        }
    }
    let store = DiskStore::open(&path, u64::MAX).unwrap();
    store.remove_expired(from_unix(10)).await.unwrap();
    // This waits for the pass that rewrites the files.
    store.close().await.unwrap();
    let (store, (key, value)) = (DiskStore::open(&path, u64::MAX).unwrap(), generate(15));
    assert_eq!(store.get(&[key], from_unix(10)).await.unwrap(), [Some(value)]);
}

#[tokio::test]
async fn space_is_returned_after_expiry_and_unpin() {
    const SAMPLE_BYTES: usize = 2145;
    let (directory, now) = (tempfile::tempdir().unwrap(), from_unix(0));
    let store = DiskStore::open(&directory.path().join("db"), u64::MAX).unwrap();
    let generate = |number: u32| {
        (Key::new(Kind::CONTENT, &number.to_le_bytes()), Bytes::from(vec![7; SAMPLE_BYTES]))
    };
    for first in (0..80_000).step_by(500) {
        // Every file of values has both leases and pins.
        store.put((first..first + 250).map(generate).collect(), from_unix(9), now).await.unwrap();
        let hold = Hold(u64::from(first == 40_000));
        let pinned =
            (first + 250..first + 500).map(generate).map(|(key, value)| (hold, key, value));
        store.pin(pinned.collect(), now).await.unwrap();
    }
    let wait_for_size = async |max_bytes: u64| {
        let measure_size = || -> u64 {
            let files = WalkDir::new(directory.path()).into_iter().flatten();
            let files =
                files.filter(|file| file.path().extension().is_none_or(|name| name != "jnl"));
            files.filter_map(|file| Some(file.metadata().ok()?.len())).sum()
        };
        for _ in 0..600 {
            if measure_size() <= max_bytes {
                return;
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        panic!("{} bytes instead of {max_bytes}", measure_size());
    };
    store.remove_expired(from_unix(10)).await.unwrap();
    // Up to three stale files of 16 MiB are not rewritten.
    wait_for_size(store.usage().bytes + (24 << 20)).await;
    assert!(store.get(&[generate(250).0], now).await.unwrap()[0].is_some());
    store.unpin(&[Hold(0)]).await.unwrap();
    store.remove_expired(from_unix(11)).await.unwrap();
    wait_for_size(store.usage().bytes + (24 << 20)).await;
    // The last 250 samples are too few to start a pass by their own size.
    store.unpin(&[Hold(1)]).await.unwrap();
    store.remove_expired(from_unix(12)).await.unwrap();
    wait_for_size(1 << 20).await;
}

#[tokio::test]
async fn stores_list_leases_in_pages_with_highest_replica_count() {
    let directory = tempfile::tempdir().unwrap();
    let (disk, memory) =
        (DiskStore::open(&directory.path().join("db"), u64::MAX).unwrap(), MemoryStore::default());
    let mut samples = Vec::from_iter((0..6).map(generate_sample));
    samples.sort();
    let create_entry = |index: usize, replicas| LeaseEntry {
        key: samples[index].0,
        until: from_unix(90),
        replicas,
    };
    for store in [&disk as &dyn SampleStore, &memory] {
        store.put(samples[..1].to_vec(), from_unix(10), from_unix(0)).await.unwrap();
        for (start, replicas) in [(3, 16), (2, 2), (1, 0)] {
            store
                .put_replicas(samples[start..5].to_vec(), replicas, from_unix(90), from_unix(0))
                .await
                .unwrap();
        }
        let list_page = async |after| store.list_leases(after, 3, from_unix(50)).await.unwrap();
        assert_eq!(
            list_page(None).await,
            [create_entry(1, 0), create_entry(2, 2), create_entry(3, 16)]
        );
        assert_eq!(list_page(Some(samples[3].0)).await, [create_entry(4, 16)]);
        let keys = [0, 4, 5].map(|index| samples[index].0);
        assert_eq!(
            store.get_leases(&keys, from_unix(50)).await.unwrap(),
            [None, Some(from_unix(90)), None]
        );
        assert_eq!(
            store.get(&keys[1..2], from_unix(50)).await.unwrap(),
            [Some(samples[4].1.clone())]
        );
    }
}
