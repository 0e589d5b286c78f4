//! Runs real nodes under churn, loss and repair for the number of minutes in the argument (default 15).
//! Fails if data is not read back, or if memory or disk use grows by more than 10%.
//!
//!     cargo bench --bench soak

use std::{
    error::Error,
    path::Path,
    sync::{Arc, atomic::AtomicU64},
    time::{Duration, SystemTime},
};

use strew::{Config, GetOptions, PinOptions, PutError, PutOptions};
use strew_node::DiskStore;
use strew_testnet::{Spec, Tables, Testnet, read_resident_memory, samples};
use tokio::time::{Instant, sleep_until};
use walkdir::{WalkDir, os::unix::MetadataExt};

const NODE_COUNT: usize = 50;

/// In each round, which takes at least this long, one node is replaced, 1,000 samples are put and read, and a file is pinned on disk.
const ROUND_INTERVAL: Duration = Duration::from_secs(10);
const FILE_BYTES: usize = 2_000_000;

/// Many nodes leave within a lease, so the holders repair.
const LEASE: Duration = Duration::from_secs(180);

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let minutes =
        std::env::args().find_map(|argument| argument.parse().ok()).unwrap_or(15u64).max(3);
    let spec =
        Spec { tables: Tables::Joined, loss: 0.02, latency_ms: 5, ..Spec::real(NODE_COUNT, 1) };
    let directory = tempfile::tempdir()?;
    let store = Arc::new(DiskStore::open(directory.path(), 1 << 30)?);
    let configure = move |index, config: &mut Config| {
        if index == 0 {
            config.store = store.clone();
        }
    };
    let mut net = Testnet::start_with(&spec, configure, &AtomicU64::new(0)).await?;
    let (start, mut memory, mut disk) = (Instant::now(), Vec::new(), Vec::new());
    let put = PutOptions { lease: LEASE, ..PutOptions::default() };
    let (mut requested_count, mut found_count, mut files) = (0, 0, Vec::new());
    for round in (0..6 * minutes).take_while(|_| start.elapsed() < Duration::from_mins(minutes)) {
        let round_start = Instant::now();
        net.retire_host(2 + round as usize);
        net.join_new_host(0).await?;
        let report = match net.node(0).put(samples(1000, 1000, round), &put).await {
            Ok(report) | Err(PutError::Incomplete(report)) => report,
            Err(error) => return Err(error.into()),
        };
        let results = net.node(1).get(report.keys(), &GetOptions::default()).await?;
        requested_count += results.len();
        found_count += results.iter().filter(|result| result.value().is_some()).count();

        let pin = PinOptions {
            until: Some(SystemTime::now() + LEASE),
            put: put.clone(),
            ..Default::default()
        };
        let content = samples(1, FILE_BYTES, round).remove(0);
        files.push((Instant::now(), net.node(0).put_and_pin_file(&content[..], &pin).await?.key));
        if let Some((_, key)) = files.iter().rfind(|(time, _)| time.elapsed() > LEASE / 2) {
            net.node(1).get_file(*key, tokio::io::sink(), &GetOptions::default()).await?;
        }

        sleep_until(round_start + ROUND_INTERVAL).await;
        memory.push(read_resident_memory().ok_or("the memory use is not known")? / 1_000_000);
        disk.push(measure_directory(directory.path()) / 1_000_000);
        if round % 6 == 5 {
            let (minute, index) = (start.elapsed().as_secs() / 60, round as usize);
            println!(
                "minute {minute}: {} MB of memory, {} MB on disk, {found_count} of {requested_count} samples read",
                memory[index], disk[index]
            );
        }
    }
    let results = [check_growth("memory", &memory), check_growth("disk", &disk)];
    if found_count < requested_count {
        return Err(format!("{found_count} of {requested_count} samples were read").into());
    }
    results.into_iter().collect()
}

fn measure_directory(path: &Path) -> u64 {
    let entries = WalkDir::new(path).into_iter().flatten();
    entries.filter_map(|entry| Some(entry.metadata().ok()?.blocks() * 512)).sum()
}

fn check_growth(name: &str, megabytes: &[u64]) -> Result<(), Box<dyn Error>> {
    let thirds = megabytes.chunks(megabytes.len().div_ceil(3));
    let means = Vec::from_iter(thirds.map(|third| third.iter().sum::<u64>() / third.len() as u64));
    println!("the mean {name} use of each third: {means:?} MB");
    (means[2] * 10 <= means[1] * 11)
        .then_some(())
        .ok_or(format!("{name} use has grown by over a tenth").into())
}
