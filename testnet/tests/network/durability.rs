//! Files that outlive crashes, slow peers and crowds of ids.

use std::time::Duration;

use rand::{SeedableRng, rngs::StdRng, seq::index::sample};
use strew::{
    Bytes, FILE_CHUNK, GetOptions, Key, Kind, PinOptions, PutOptions, cut_file, file_samples,
};
use strew_sim::AccessLink;
use strew_testnet::{Spec, StoreSnapshot, Testnet, samples};

use crate::harness::*;

async fn put_file(net: &Testnet, len: usize) -> (Key, Bytes) {
    let content = samples(1, len, len as u64).remove(0);
    (net.node(0).put_file(&content[..], &PutOptions::default()).await.unwrap().key, content)
}

#[tokio::test(start_paused = true)]
async fn files_are_read_after_40_percent_of_the_nodes_crash() {
    let (net, mut files) = (start_simulated(300, 1).await, Vec::new());
    for len in [1, 5000, 200_000, 5_000_000] {
        files.push(put_file(&net, len).await);
    }
    let stored_bytes: u64 = net.collect_node_rows().iter().map(|row| row.stored_bytes).sum();
    assert!(stored_bytes as f64 <= 3.3 * 5_205_001.0, "{stored_bytes}");
    (2..122).chain([0]).for_each(|host| net.stop_host(host));
    for (key, content) in files {
        assert_file_readable(&net.node(1), key, &content).await;
    }
}

/// Returns the share of random sets of `failure_count` nodes after whose loss every stripe of the
/// file itself has enough shards.
async fn measure_survival(node_count: usize, failure_count: usize, seed: u64) -> f64 {
    const STRIPE_COUNT: usize = 20;
    let net = start_simulated(node_count, seed).await;
    let (_, content) = put_file(&net, STRIPE_COUNT * 128 * FILE_CHUNK).await;
    let (snapshot, mut rng) = (StoreSnapshot::from_testnet(&net), StdRng::seed_from_u64(seed));
    let shards = cut_file(&content).into_iter().take(STRIPE_COUNT * 192);
    let holders = Vec::from_iter(shards.map(|shard| &snapshot.0[&Key::new(Kind::CONTENT, &shard)]));
    let survives = |_: &usize| {
        let failed = sample(&mut rng, node_count, failure_count).into_vec();
        let has_holder = |hosts: &&&Vec<usize>| hosts.iter().any(|host| !failed.contains(host));
        holders.chunks(192).all(|stripe| stripe.iter().filter(has_holder).count() >= 128)
    };
    (0..500).filter(survives).count() as f64 / 500.0
}

#[tokio::test(start_paused = true)]
async fn remaining_nodes_of_small_network_have_enough_shards() {
    for seed in 1..=3 {
        assert_eq!(measure_survival(3, 2, seed).await, 1.0);
        assert_eq!(measure_survival(5, 2, seed).await, 1.0);
        assert!(measure_survival(30, 9, seed).await >= 0.99);
    }
}

#[tokio::test(start_paused = true)]
async fn slow_holder_does_not_delay_read() {
    let net = start_simulated(20, 1).await;
    let (key, content) = put_file(&net, 5_000_000).await;
    let link = AccessLink {
        uplink_bps: Some(2e5),
        max_queue_delay: Duration::from_millis(200),
        ..AccessLink::default()
    };
    let rows = net.collect_node_rows();
    let busiest = rows[2..].iter().max_by_key(|row| row.stored_bytes).unwrap();
    net.get_simulation()
        .unwrap()
        .lock_links()
        .set_access_link(&net.hosts()[busiest.node].get_id(), link);
    let ((), cost) = net.measure_cost(assert_file_readable(&net.node(1), key, &content)).await;
    // That holder would need over 10 s for its data shards.
    assert!(cost.ms < 5000.0, "{cost:?}");
}

#[tokio::test(start_paused = true)]
async fn check_counts_replicas_without_the_content_and_repair_restores_them() {
    let (net, get) = (start_simulated(100, 1).await, GetOptions::default());
    let start = net.get_clock().now();
    let ((key, _), node) = (put_file(&net, 3_000_000).await, net.node(1));
    let (check, cost) = net.measure_cost(node.check_file(key, &get)).await;
    let (check, sample_count) = (check.unwrap(), file_samples(3_000_000));
    assert_eq!(
        (check.samples, check.present_samples, check.root_copies),
        (sample_count, sample_count, 16)
    );
    assert_eq!(check.copies, StoreSnapshot::from_testnet(&net).count_replicas() as u64);
    let lease = check.until.unwrap().duration_since(start).unwrap();
    assert!(lease.abs_diff(PutOptions::default().lease) < Duration::from_secs(10), "{lease:?}");
    assert!(cost.bytes < 1_500_000, "{cost:?}");

    (2..32).for_each(|host| net.stop_host(host));
    let damaged = node.check_file(key, &get).await.unwrap();
    assert_eq!(damaged.present_samples, StoreSnapshot::from_testnet(&net).0.len() as u64);
    assert!(damaged.present_samples < sample_count && damaged.min_margin < check.min_margin);
    node.repair_file(key, u64::MAX, &PutOptions::default()).await.unwrap();
    let repaired = node.check_file(key, &get).await.unwrap();
    assert_eq!((repaired.present_samples, repaired.min_margin), (sample_count, check.min_margin));
}

#[tokio::test(start_paused = true)]
async fn pin_regenerates_lost_shards() {
    let (net, content) = (start_simulated(100, 1).await, samples(1, 500_000, 1).remove(0));
    net.node(0).put_and_pin_file(&content[..], &PinOptions::default()).await.unwrap();
    (20..100).for_each(|host| net.stop_host(host));
    tokio::time::sleep(Duration::from_mins(55)).await;
    net.stop_host(0);
    assert_eq!(StoreSnapshot::from_testnet(&net).0.len() as u64, file_samples(500_000));
}

#[tokio::test(start_paused = true)]
async fn crowd_of_ids_censors_neither_file_nor_sample_nor_provider_record() {
    for seed in 1..=3 {
        let mut net =
            Testnet::start(&Spec { sybils: 45, ..Spec::simulated(300, seed) }).await.unwrap();
        let content = samples(1, 50_000, seed).remove(0);
        let root = cut_file(&content).pop().unwrap();
        let key = Key::new(Kind::CONTENT, &root);
        strew_testnet::add_sybils(&mut net, key).await.unwrap();

        let report = net.node(0).put([root.clone()], &create_put_options(16)).await.unwrap();
        assert_readable(&net.node(1), &report, &[root]).await;
        net.node(2).put_and_pin_file(&content[..], &PinOptions::default()).await.unwrap();
        tokio::time::sleep(Duration::from_secs(30)).await;
        assert_eq!(net.node(3).find_providers([key], None).await[0].len(), 1);
        net.stop_host(2);
        assert_file_readable(&net.node(4), key, &content).await;
    }
}

#[tokio::test(start_paused = true)]
async fn last_of_three_nodes_reads_file_without_waiting_for_the_others() {
    let (net, content) = (start_simulated(3, 1).await, samples(1, 500_000, 1).remove(0));
    let file = net.node(0).put_file(&content[..], &PutOptions::default()).await.unwrap();
    [0, 1].into_iter().for_each(|index| net.stop_host(index));
    let start = tokio::time::Instant::now();
    assert_file_readable(&net.node(2), file.key, &content).await;
    assert_eq!(start.elapsed(), Duration::ZERO);
}
