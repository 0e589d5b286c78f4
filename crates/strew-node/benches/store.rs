//! Fills a disk store of the default capacity with shards of files, replaces a quarter of them as they
//! expire, and opens it again. The store is left at the path in the argument, if there is one.
//!
//!     cargo bench --bench store

use std::{
    error::Error,
    path::{Path, PathBuf},
    time::{Duration, Instant, SystemTime},
};

use strew::{Bytes, FILE_CHUNK, Key, Kind, MemoryStore, SampleStore};
use strew_node::DiskStore;
use walkdir::{WalkDir, os::unix::MetadataExt};

const CAPACITY: u64 = 10_000_000_000;
const SAMPLE_BYTES: usize = FILE_CHUNK + 1;
const SAMPLES_PER_PUT: u64 = 1024;
const FULL_PUT_COUNT: u64 =
    CAPACITY / SAMPLES_PER_PUT / (SAMPLE_BYTES + MemoryStore::OVERHEAD) as u64;

fn compute_key(number: u64) -> Key {
    Key::new(Kind::CONTENT, &number.to_le_bytes())
}

fn measure_directory(path: &Path) -> u64 {
    let entries = WalkDir::new(path).into_iter().flatten();
    entries.filter_map(|entry| Some(entry.metadata().ok()?.blocks() * 512)).sum()
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let directory = tempfile::tempdir()?;
    let argument = std::env::args().skip(1).find(|argument| !argument.starts_with('-'));
    let path = argument.map_or(directory.path().join("store"), PathBuf::from);
    let (store, value) = (DiskStore::open(&path, CAPACITY)?, Bytes::from(vec![7; SAMPLE_BYTES]));
    let (start, start_time, put_count) =
        (Instant::now(), SystemTime::now(), FULL_PUT_COUNT * 5 / 4);
    let mut max_size = 0;
    // The store's clock advances by a second per put, so a put expires when the store is full.
    for index in 0..put_count {
        let now = start_time + Duration::from_secs(index);
        let numbers = index * SAMPLES_PER_PUT..(index + 1) * SAMPLES_PER_PUT;
        let samples = numbers.map(|number| (compute_key(number), value.clone())).collect();
        let results =
            store.put(samples, now + Duration::from_secs(FULL_PUT_COUNT - 1), now).await?;
        assert!(!results.contains(&false));
        if index % 64 == 0 {
            max_size = max_size.max(measure_directory(&path));
        }
    }
    let megabytes = (put_count * SAMPLES_PER_PUT * SAMPLE_BYTES as u64) as f64 / 1e6;
    println!("put: {:.0} MB/s", megabytes / start.elapsed().as_secs_f64());
    println!("largest size: {:.2} × the capacity", max_size as f64 / CAPACITY as f64);
    store.close().await?;

    let (start, key) = (Instant::now(), compute_key(put_count * SAMPLES_PER_PUT / 2));
    let store = DiskStore::open(&path, CAPACITY)?;
    assert_eq!(store.get(&[key], start_time).await?, [Some(value)]);
    println!("open and first get: {:?}", start.elapsed());
    Ok(store.close().await?)
}
