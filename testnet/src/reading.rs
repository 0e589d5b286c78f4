//! Reads samples back: on one node after the put, and on samplers during it.

use std::{collections::BTreeMap, time::Duration};

use rand::{SeedableRng, rngs::StdRng, seq::IteratorRandom};
use sha2::{Digest, Sha256};
use strew::{Bytes, FILE_CHUNK, FileError, GetOptions, Key, Kind, Progress, Retrieval};
use tokio::{task::JoinSet, time::Instant};
use tokio_util::io::InspectWriter;

use crate::{
    meter::to_millis,
    network::Testnet,
    report::{GetMetrics, SamplerRow},
    workload::Workload,
};

/// The number of samples that a sampler reads if `--sample` is not set.
const DEFAULT_SAMPLE_COUNT: usize = 75;

/// How long a sampler retries missing samples: one Ethereum slot.
const SAMPLER_RETRY_PERIOD: Duration = Duration::from_secs(12);

pub(crate) fn index_by_key(values: &[Bytes]) -> BTreeMap<Key, Bytes> {
    values.iter().map(|value| (Key::new(Kind::CONTENT, value), value.clone())).collect()
}

/// Selects `count` random keys, or all keys if `count` is `None`.
pub(crate) fn select_random_keys<'a>(
    keys: impl ExactSizeIterator<Item = &'a Key>,
    count: Option<usize>,
    seed: u64,
) -> Vec<Key> {
    let count = count.map_or(keys.len(), |count| count.min(keys.len()));
    keys.copied().sample(&mut StdRng::seed_from_u64(seed), count)
}

pub(crate) fn describe_missing_samples(
    GetMetrics { asked, found, .. }: &GetMetrics,
) -> Option<String> {
    (found < asked).then(|| format!("get: {} of {asked} samples were not read back", asked - found))
}

fn count_expected_values(
    keys: &[Key],
    results: &[Retrieval],
    is_expected: impl Fn(&Key, &Bytes) -> bool,
) -> usize {
    keys.iter()
        .zip(results)
        .filter(|(key, result)| result.value().is_some_and(|v| is_expected(key, v)))
        .count()
}

async fn measure_get<T>(
    net: &Testnet,
    reader: usize,
    get: impl Future<Output = T>,
) -> (T, GetMetrics) {
    let before = net.get_node_traffic(reader);
    let (result, cost) = net.measure_cost(get).await;
    let reader_received_bytes =
        net.get_node_traffic(reader).subtract_traffic(before).received_bytes;
    (result, GetMetrics { cost, reader_received_bytes, ..GetMetrics::default() })
}

pub(crate) async fn read_samples(
    net: &Testnet,
    reader: usize,
    keys: &[Key],
    size: usize,
    is_expected: impl Fn(&Key, &Bytes) -> bool,
    progress: Progress,
) -> GetMetrics {
    let options = GetOptions { size: Some(size), progress, ..GetOptions::default() };
    let (results, metrics) =
        measure_get(net, reader, net.node(reader).get(keys.to_vec(), &options)).await;
    let found = count_expected_values(keys, &results.unwrap_or_default(), is_expected) as u64;
    GetMetrics { asked: keys.len() as u64, found, ..metrics }
}

pub(crate) async fn read_file(
    net: &Testnet,
    reader: usize,
    key: Key,
    digest: [u8; 32],
    asked: u64,
    progress: Progress,
) -> (GetMetrics, Option<FileError>) {
    let (mut hasher, mut read_bytes) = (Sha256::new(), 0);
    let sink = InspectWriter::new(tokio::io::sink(), |bytes| {
        hasher.update(bytes);
        read_bytes += bytes.len() as u64;
    });
    let options = GetOptions { progress, ..GetOptions::default() };
    let (result, metrics) =
        measure_get(net, reader, net.node(reader).get_file(key, sink, &options)).await;
    let found = match result {
        Ok(_) if hasher.finalize()[..] == digest => asked,
        Ok(_) => 0,
        Err(_) => read_bytes / FILE_CHUNK as u64,
    };
    (GetMetrics { asked, found, ..metrics }, result.err())
}

/// Makes each host in `samplers` select random keys, and request them until it has all values or
/// the slot ends.
pub(crate) async fn run_samplers(
    net: &Testnet,
    samplers: &[usize],
    workload: &Workload,
    samples: &BTreeMap<Key, Bytes>,
    slot: u16,
    seed: u64,
) -> Vec<SamplerRow> {
    if samplers.is_empty() {
        return Vec::new();
    }
    let (start, mut tasks) = (Instant::now(), JoinSet::new());
    let (all_keys, mut rng) = (Vec::from_iter(samples.keys()), StdRng::seed_from_u64(seed));
    let size = samples.values().map(Bytes::len).max();
    for &index in samplers {
        let count = workload.sample.unwrap_or(DEFAULT_SAMPLE_COUNT).min(all_keys.len());
        let key_indices = rand::seq::index::sample(&mut rng, all_keys.len(), count);
        let (node, keys) = (
            net.node(index),
            Vec::from_iter(key_indices.iter().map(|key_index| *all_keys[key_index])),
        );
        tasks.spawn(async move {
            let options = GetOptions { size, wait: SAMPLER_RETRY_PERIOD, ..GetOptions::default() };
            let results = node.get(keys.clone(), &options).await.unwrap_or_default();
            (index, keys, results, start.elapsed())
        });
    }
    let create_row = |(node, keys, results, time): (usize, Vec<Key>, Vec<Retrieval>, _)| {
        let found = count_expected_values(&keys, &results, |key, value| samples[key] == *value);
        let (region, complete_ms) =
            (net.hosts()[node].get_region_name(), (found == keys.len()).then(|| to_millis(time)));
        SamplerRow { slot, node, region, asked: keys.len(), found, complete_ms }
    };
    let mut rows = Vec::from_iter(tasks.join_all().await.into_iter().map(create_row));
    rows.sort_by_key(|row| row.node);
    rows
}
