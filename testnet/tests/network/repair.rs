//! Repair and hand-over by holders.

use std::time::Duration;

use strew::{GetOptions, Key, PinOptions, PutOptions, SampleStore};
use strew_testnet::{Spec, StoreSnapshot, Tables, Testnet, samples};
use strew_wire::message::Request;
use tokio::time::sleep;

use crate::harness::*;

const REPAIR_TIME: Duration = Duration::from_secs(150);

async fn start_joined(nodes: usize, seed: u64) -> Testnet {
    let net = Testnet::start(&Spec { tables: Tables::Joined, ..Spec::simulated(nodes, seed) })
        .await
        .unwrap();
    sleep(Duration::from_secs(600)).await;
    net
}

fn assert_keys_on_closest(net: &Testnet, keys: impl Iterator<Item = Key>, replicas: usize) {
    let snapshot = StoreSnapshot::from_testnet(net);
    for key in keys {
        let holders = snapshot.0.get(&key).cloned().unwrap_or_default();
        assert!(
            net.find_closest(&key, replicas).iter().all(|host| holders.contains(host)),
            "{key}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn holders_restore_exactly_the_lost_replicas_and_never_extend_a_lease() {
    let net = start_joined(40, 1).await;
    let mut reports = Vec::new();
    for replicas in [2, 3, 5] {
        let values = samples(200, 100, replicas.into());
        reports.push((
            net.node(0).put(values, &create_put_options(replicas)).await.unwrap(),
            replicas,
        ));
    }
    let last_end = net.get_clock().now() + PutOptions::default().lease;
    for host in 0..15 {
        net.stop_host(host);
        sleep(REPAIR_TIME).await;
    }
    sleep(Duration::from_secs(400)).await;
    reports.iter().for_each(|(report, replicas)| {
        assert_keys_on_closest(&net, report.keys(), (*replicas).into())
    });
    assert_eq!(StoreSnapshot::from_testnet(&net).count_replicas(), 200 * (2 + 3 + 5));
    for host in &net.hosts()[15..] {
        let entries =
            host.get_store().list_leases(None, usize::MAX, net.get_clock().now()).await.unwrap();
        let is_within_lease =
            |until| (last_end - Duration::from_secs(120)..=last_end).contains(&until);
        assert!(entries.iter().all(|entry| is_within_lease(entry.until)));
    }
}

#[tokio::test(start_paused = true)]
async fn holders_hand_samples_to_closer_nodes_that_join() {
    for replicas in [1, 3] {
        let mut net = start_joined(10, 1).await;
        let report =
            net.node(0).put(samples(300, 100, 1), &create_put_options(replicas)).await.unwrap();
        for _ in 0..50 {
            net.join_new_host(1).await.unwrap();
        }
        sleep(2 * REPAIR_TIME).await;
        assert_keys_on_closest(&net, report.keys(), replicas.into());
    }
}

#[tokio::test(start_paused = true)]
async fn stable_network_sends_no_keys_and_no_values() {
    let net = start_joined(20, 1).await;
    net.node(0).put(samples(1000, 100, 1), &PutOptions::default()).await.unwrap();
    let captured = capture_messages(&net);
    sleep(Duration::from_hours(1)).await;
    let is_repair = |message: &CapturedMessage| matches!(message, CapturedMessage::Request(_, request) if !matches!(request, Request::Find(_)));
    assert!(!captured.lock().is_empty() && !captured.lock().iter().any(is_repair));
}

#[tokio::test(start_paused = true)]
async fn claim_of_many_replicas_gains_at_most_one_replica_per_change() {
    let net = start_joined(30, 1).await;
    let (value, now) = (samples(1, 100, 1).remove(0), net.get_clock().now());
    let key = Key::new(strew::Kind::CONTENT, &value);
    let closest = net.find_closest(&key, 2);
    let store = net.hosts()[closest[0]].get_store();
    store.put_replicas(vec![(key, value)], 16, now + Duration::from_hours(1), now).await.unwrap();
    sleep(REPAIR_TIME).await;
    assert_eq!(StoreSnapshot::from_testnet(&net).count_replicas(), 1);
    net.stop_host(closest[1]);
    sleep(4 * REPAIR_TIME).await;
    assert_eq!(StoreSnapshot::from_testnet(&net).count_replicas(), 2);
}

#[tokio::test(start_paused = true)]
async fn pin_is_republished_soon_after_its_closest_nodes_change() {
    let net = start_joined(40, 1).await;
    let key = net
        .node(0)
        .put(samples(1, 100, 1), &PutOptions::default())
        .await
        .unwrap()
        .keys()
        .next()
        .unwrap();
    let closest = net.find_closest(&key, 3);
    let node = net.node(net.find_closest(&key, 40)[39]);
    node.pin([key], &PinOptions::default()).await.unwrap();
    sleep(Duration::from_mins(6)).await;
    closest.into_iter().for_each(|host| net.stop_host(host));
    sleep(REPAIR_TIME).await;
    assert_keys_on_closest(&net, [key].into_iter(), 3);
    assert!(node.check_file(key, &GetOptions::default()).await.unwrap().root_copies >= 3);
}
