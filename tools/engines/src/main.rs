//! Writes samples with random keys in durable commits, reopens the database, reads random samples,
//! and removes the older half. Linux only.
//!
//!     strew-engines SAMPLE_COUNT SAMPLE_SIZE SAMPLES_PER_COMMIT

mod engines;

use std::{fs, path::Path, time::Instant};

use anyhow::{Context, Result, ensure};
use engines::{Engine, Fjall, Key, Redb, RocksDb};
use rand::{Rng, RngExt, SeedableRng, rngs::SmallRng, seq::IndexedRandom};
use walkdir::{WalkDir, os::unix::MetadataExt};

const READ_COUNT: usize = 50_000;
const REMOVALS_PER_COMMIT: usize = 4096;

fn main() -> Result<()> {
    let arguments: Vec<usize> =
        std::env::args().skip(1).map(|argument| argument.parse()).collect::<Result<_, _>>()?;
    let workload =
        *arguments.as_array().context("expected SAMPLE_COUNT SAMPLE_SIZE SAMPLES_PER_COMMIT")?;
    println!(
        "| Engine | Write, MB/s | Written, × | Size, × | Open, ms | Read, µs | Removal, s | Size after it, × |"
    );
    measure_engine::<Redb<0>>("redb", workload)?;
    measure_engine::<Redb<131_072>>("redb, buffered index", workload)?;
    measure_engine::<Fjall<false>>("fjall", workload)?;
    measure_engine::<Fjall<true>>("fjall, ingestion", workload)?;
    measure_engine::<RocksDb>("RocksDB", workload)
}

fn measure_engine<E: Engine>(name: &str, [count, size, commit_size]: [usize; 3]) -> Result<()> {
    let (directory, mut rng) = (tempfile::tempdir()?, SmallRng::seed_from_u64(1));
    let keys: Vec<Key> = (0..count).map(|_| rng.random()).collect();
    let (mut engine, bytes) = (E::open(directory.path())?, (count * size) as f64);
    let (written_before, start) = (read_written_bytes()?, Instant::now());
    for keys in keys.chunks(commit_size) {
        let mut samples = Vec::from_iter(keys.iter().map(|key| (*key, vec![0; size])));
        samples.iter_mut().for_each(|(_, value)| rng.fill_bytes(value));
        samples.sort_unstable();
        engine.insert_samples(&samples)?;
    }
    let write_rate = bytes / 1e6 / start.elapsed().as_secs_f64();
    drop(engine);
    let written = (read_written_bytes()? - written_before) / bytes;
    let full_size = measure_directory(directory.path())? / bytes;

    let start = Instant::now();
    let mut engine = E::open(directory.path())?;
    let (open_ms, start) = (start.elapsed().as_millis(), Instant::now());
    for key in keys.choose_iter(&mut rng).context("SAMPLE_COUNT is 0")?.take(READ_COUNT) {
        ensure!(engine.read_size(key)? == Some(size), "{name} has lost a sample");
    }
    let (read_us, start) =
        (start.elapsed().as_secs_f64() * 1e6 / READ_COUNT as f64, Instant::now());
    keys[..count / 2]
        .chunks(REMOVALS_PER_COMMIT)
        .try_for_each(|keys| engine.remove_samples(keys))?;
    engine.reclaim_space()?;
    let removal_seconds = start.elapsed().as_secs_f64();
    drop(engine);
    // Some engines delete obsolete files only when they open.
    drop(E::open(directory.path())?);
    let half_size = measure_directory(directory.path())? / (bytes / 2.0);
    println!(
        "| {name} | {write_rate:.0} | {written:.2} | {full_size:.2} | {open_ms} | {read_us:.1} | {removal_seconds:.1} | {half_size:.2} |"
    );
    Ok(())
}

fn read_written_bytes() -> Result<f64> {
    let counters = fs::read_to_string("/proc/self/io")?;
    let value = counters.lines().find_map(|line| line.strip_prefix("write_bytes: "));
    Ok(value.context("/proc/self/io has no write_bytes")?.parse()?)
}

/// The allocated bytes.
fn measure_directory(path: &Path) -> Result<f64> {
    WalkDir::new(path).into_iter().map(|entry| Ok(entry?.metadata()?.blocks() as f64 * 512.0)).sum()
}
