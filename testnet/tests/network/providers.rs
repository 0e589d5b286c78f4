//! Integration tests of provider records and pins.

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, SystemTime},
};

use rand::{SeedableRng, rngs::StdRng, seq::IteratorRandom};
use strew::{
    Config, Coverage, FileError, GetOptions, Key, Kind, MemoryStore, Node, PinError, PinOptions,
    ProvideError, PutOptions, Records, Retrieval,
};
use strew_testnet::{Spec, StoreSnapshot, Tables, Testnet, samples};
use strew_wire::message::Request;
use tokio::time::sleep;

use crate::harness::*;

const MINUTE: Duration = Duration::from_secs(60);

fn generate_keys(count: usize) -> Vec<Key> {
    (0..count).map(|index| Key::new(Kind::CONTENT, &index.to_le_bytes())).collect()
}

fn with_whole_coverage(keys: &[Key]) -> impl Iterator<Item = (Key, Coverage)> {
    keys.iter().map(|key| (*key, Coverage::whole()))
}

/// The ids of the nodes that were sent a provider record for `key`.
fn list_announcement_receivers(captured: &[CapturedMessage], key: &Key) -> BTreeSet<strew::NodeId> {
    let receiver = |captured: &CapturedMessage| match captured {
        CapturedMessage::Request(to, Request::Store(store)) if store.hash == *key => Some(*to),
        CapturedMessage::Request(to, Request::BatchStore(batch)) if batch.hashes.contains(key) => {
            Some(*to)
        }
        _ => None,
    };
    captured.iter().filter_map(receiver).collect()
}

#[tokio::test(start_paused = true)]
async fn provide_announces_to_23_closest_live_nodes() {
    for dead in [0.0, 0.2] {
        let net = start_configured(&Spec { dead, ..Spec::simulated(1000, 1) }, |_, _| ()).await;
        let (keys, captured) = (generate_keys(40), capture_messages(&net));
        net.node(0).provide(with_whole_coverage(&keys)).await.unwrap();
        sleep(MINUTE).await;
        for key in &keys {
            let others = net.find_closest(key, 23).into_iter().filter(|host| *host != 0);
            let closest: BTreeSet<_> = others.map(|host| net.hosts()[host].get_id()).collect();
            assert_eq!(list_announcement_receivers(&captured.lock(), key), closest, "{dead} dead");
            assert!(net.node(0).is_announced(key));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn find_providers_returns_coverage_in_random_order_until_unprovided() {
    let (net, keys) = (start_simulated(200, 1).await, generate_keys(300));
    for host in 2..8 {
        net.node(host).provide([(keys[0], Coverage::of([host as u8]).unwrap())]).await.unwrap();
    }
    net.node(0).provide(with_whole_coverage(&keys[1..299])).await.unwrap();
    sleep(MINUTE).await;
    let found = net.node(1).find_providers(keys.clone(), None).await;
    assert!(
        found[1..299]
            .iter()
            .all(|found| found.len() == 1 && found[0].peer == *net.hosts()[0].record())
    );
    assert!(found[0].len() == 6 && found[299].is_empty());
    for host in 2..8 {
        let expected = (net.hosts()[host].record(), &Coverage::of([host as u8]).unwrap());
        assert!(found[0].iter().any(|provider| (&provider.peer, &provider.coverage) == expected));
    }
    let repeated_results = net.node(1).find_providers([keys[0]; 5], None).await;
    assert!(repeated_results.iter().any(|order| *order != repeated_results[0]));

    net.node(0).unprovide([keys[1]]);
    sleep(61 * MINUTE).await;
    let found = net.node(1).find_providers([keys[1], keys[2]], None).await;
    assert_eq!((found[0].len(), found[1].len()), (0, 1));
}

#[tokio::test(start_paused = true)]
async fn provide_fails_for_small_network_or_client_only_node() {
    let net =
        start_configured(&Spec::simulated(20, 1), |index, config| config.client_only = index == 1)
            .await;
    let keys = generate_keys(20_001);
    let too_small = ProvideError::NetworkTooSmall { nodes: 19, capacity: 20_000, records: 20_001 };
    assert_eq!(net.node(0).provide(with_whole_coverage(&keys)).await, Err(too_small));
    assert_eq!(
        net.node(1).provide(with_whole_coverage(&keys[..1])).await,
        Err(ProvideError::ClientOnly)
    );
    sleep(MINUTE).await;
    assert_eq!(net.get_traffic().requests, 0);
    assert_eq!(
        start_simulated(500, 1).await.node(0).provide(with_whole_coverage(&keys)).await,
        Ok(())
    );
}

#[tokio::test(start_paused = true)]
async fn pin_renews_by_key_and_sends_only_missing_values() {
    // Only requests of one packet are captured.
    let (net, values) = (start_simulated(60, 1).await, samples(100, 100, 1));
    let put = PutOptions { lease: 60 * MINUTE, ..create_put_options(3) };
    let report = net.node(1).put(values.clone(), &put).await.unwrap();
    let captured = capture_messages(&net);
    net.node(0)
        .pin(report.keys(), &PinOptions { until: None, put, ..PinOptions::default() })
        .await
        .unwrap();
    sleep(600 * MINUTE).await;
    let count_sent_values = || {
        let values = |captured: &CapturedMessage| match captured {
            CapturedMessage::Request(_, Request::Samples(sent)) => sent.values.len(),
            CapturedMessage::Request(_, Request::Place(sent)) => {
                sent.replicate.samples.values.len()
            }
            _ => 0,
        };
        captured.lock().iter().map(values).sum::<usize>()
    };
    assert_eq!(count_sent_values(), 0);
    let lost = net.hosts()[30].get_store().keys(net.get_clock().now());
    let local_replica_count = lost.iter().filter(|key| net.find_closest(key, 4)[3] == 0).count();
    net.stop_host(30);
    sleep(51 * MINUTE).await;
    assert_eq!(count_sent_values(), lost.len() - local_replica_count);
    net.stop_host(0);
    assert_readable(&net.node(1), &report, &values).await;
}

#[tokio::test(start_paused = true)]
async fn pin_ends_on_unpin_or_expiry() {
    let (net, values) = (start_simulated(30, 1).await, samples(3, 560, 1));
    let (node, put) = (net.node(0), PutOptions { lease: MINUTE, ..create_put_options(3) });
    let keys: Vec<_> = node.put(values, &put).await.unwrap().keys().collect();
    let until = Some(SystemTime::now() + 120 * MINUTE);
    node.pin(keys.clone(), &PinOptions { until: None, put: put.clone(), ..PinOptions::default() })
        .await
        .unwrap();
    node.pin([keys[1]], &PinOptions { until, put: put.clone(), ..PinOptions::default() })
        .await
        .unwrap();
    let check_readable = async || {
        let results = node.get(keys.clone(), &GetOptions::default()).await.unwrap();
        results.iter().map(|result| result.value().is_some()).collect::<Vec<_>>()
    };
    sleep(119 * MINUTE).await;
    assert_eq!(check_readable().await, [true; 3]);
    assert_eq!(node.unpin([keys[0], Key([0; 32])]).await.unwrap(), 1);
    sleep(122 * MINUTE).await;
    assert_eq!(
        (check_readable().await, Vec::from_iter(node.pins().await.iter().map(|pin| pin.key))),
        (vec![false, false, true], vec![keys[2]])
    );
    assert!(matches!(
        node.pin([keys[2]], &PinOptions { until, put, ..PinOptions::default() }).await,
        Err(PinError::Ended)
    ));
}

#[tokio::test(start_paused = true)]
async fn failed_pin_leaves_no_samples_or_pins() {
    let store = Arc::new(MemoryStore::new(20_000));
    let shared_store = store.clone();
    let net = start_configured(&Spec::simulated(30, 1), move |index, config| {
        if index == 0 {
            config.store = shared_store.clone();
            config.admit = Some(Arc::new(|_| false));
        }
    })
    .await;
    let file =
        net.node(1).put_file(&samples(1, 100_000, 1)[0][..], &create_put_options(2)).await.unwrap();
    let pinned = net.node(0).pin_file(file.key, &PinOptions::default()).await;
    assert!(matches!(pinned, Err(PinError::Fetch(FileError::NoRoom))));
    let absent = net.node(0).pin(generate_keys(1), &PinOptions::default()).await;
    assert!(matches!(absent, Err(PinError::Fetch(FileError::NotThere(_)))));
    assert_eq!((store.keys(SystemTime::now()), net.node(0).pins().await), (vec![], vec![]));
}

#[tokio::test(start_paused = true)]
async fn get_falls_back_to_providers_of_sample_or_file() {
    let net =
        start_configured(&Spec::simulated(300, 1), |_, config| config.max_lease = MINUTE).await;
    let (pinning_node, reader, content) =
        (net.node(0), net.node(1), samples(1, 200_000, 1).remove(0));
    let put = PutOptions { lease: MINUTE, ..create_put_options(3) };
    let file = pinning_node.put_file(&content[..], &put).await.unwrap();
    let values = samples(30, 560, 2);
    let report = pinning_node.put(values.clone(), &put).await.unwrap();
    let (captured, pin) = (capture_messages(&net), PinOptions { put, ..PinOptions::default() });
    pinning_node.pin_file(file.key, &pin).await.unwrap();
    sleep(MINUTE / 2).await;
    let announcements = captured
        .lock()
        .iter()
        .filter(|captured| {
            matches!(
                captured,
                CapturedMessage::Request(_, Request::Store(_) | Request::BatchStore(_))
            )
        })
        .count();
    assert!(
        announcements >= 22
            && announcements == list_announcement_receivers(&captured.lock(), &file.key).len()
    );
    // Pinning the file's key again leaves the whole file pinned.
    pinning_node.pin(report.keys().skip(1).chain([file.key]), &pin).await.unwrap();

    // Every replica except the pinning node's has expired.
    sleep(5 * MINUTE).await;
    let mut read = Vec::new();
    reader.get_file(file.key, &mut read, &GetOptions::default()).await.unwrap();
    assert!(read == content);
    let results = reader.get(report.keys(), &GetOptions::default()).await.unwrap();
    assert!(
        results[0] == Retrieval::NotThere
            && results[1..].iter().map(Retrieval::value).eq(values[1..].iter().map(Some))
    );
}

#[tokio::test(start_paused = true)]
async fn pinned_samples_stay_readable_for_24_hours_of_20_percent_hourly_churn() {
    let spec = Spec { tables: Tables::Joined, ..Spec::simulated(52, 1) };
    let (mut net, values) = (Testnet::start(&spec).await.unwrap(), samples(150, 560, 1));
    let report = net.node(0).put(values.clone(), &create_put_options(3)).await.unwrap();
    net.node(0).pin(report.keys(), &PinOptions::default()).await.unwrap();
    let mut rng = StdRng::seed_from_u64(1);
    for hour in 0..24 {
        let live = (2..net.hosts().len()).filter(|host| net.hosts()[*host].is_participant());
        live.sample(&mut rng, 10).into_iter().for_each(|host| net.stop_host(host));
        for _ in 0..10 {
            net.join_new_host(1).await.unwrap();
        }
        assert_readable(&net.node(1), &report, &values).await;
        sleep(51 * MINUTE).await;
        let snapshot = StoreSnapshot::from_testnet(&net);
        for key in report.keys() {
            assert!(
                net.find_closest(&key, 3).iter().all(|host| snapshot.0[&key].contains(host)),
                "hour {hour}"
            );
        }
        sleep(9 * MINUTE).await;
    }
}

#[tokio::test(start_paused = true)]
async fn record_stored_only_locally_is_not_announced() {
    let (net, key) = (start_simulated(5, 1).await, generate_keys(1));
    let set_down = |down| net.get_simulation().unwrap().set_down(&net.hosts()[0].get_id(), down);
    set_down(true);
    net.node(0).provide(with_whole_coverage(&key)).await.unwrap();
    sleep(10 * MINUTE).await;
    assert!(!net.node(0).is_announced(&key[0]));
    set_down(false);
    sleep(3 * MINUTE).await;
    assert_eq!(net.node(1).find_providers(key, None).await[0].len(), 1);
}

/// Starts a new node on the endpoint of host 0, as a restart with these settings would.
async fn restart_first_host(net: &Testnet, config: Config) -> Node {
    let (endpoint, old_node) = (net.hosts()[0].get_endpoint().unwrap(), net.node(0));
    old_node.shutdown().await;
    let node = Node::new(
        endpoint.clone(),
        Config { refresh: None, clock: Some(net.get_clock()), ..config },
    )
    .unwrap();
    node.add_peers(old_node.peers().into_iter().map(|info| info.peer));
    let receiver = node.clone();
    endpoint.listen(move |inbound| receiver.receive(inbound));
    node
}

#[tokio::test(start_paused = true)]
async fn provider_records_update_after_address_change_and_restart() {
    let (net, keys) = (start_simulated(200, 1).await, generate_keys(3));
    let endpoint = net.hosts()[0].get_endpoint().unwrap();
    let find_ports = async || {
        sleep(MINUTE).await;
        let found = net.node(1).find_providers(keys.clone(), None).await;
        Vec::from_iter(found.iter().flatten().map(|provider| provider.peer.udp4().unwrap().port()))
    };
    net.node(0).provide(with_whole_coverage(&keys)).await.unwrap();
    assert_eq!(find_ports().await, [9000; 3]);
    endpoint.change_port(9001);
    assert_eq!(find_ports().await, [9001; 3]);

    let records = net.node(0).records();
    net.node(0).shutdown().await;
    endpoint.change_port(9002);
    let _node = restart_first_host(&net, Config { records, ..Config::default() }).await;
    assert_eq!(find_ports().await, [9002; 3]);
}

#[tokio::test(start_paused = true)]
async fn pins_are_announced_and_renewed_immediately_after_long_downtime() {
    let (net, values) = (start_simulated(40, 1).await, samples(10, 560, 1));
    let put = PutOptions { lease: 120 * MINUTE, ..create_put_options(3) };
    let report = net.node(0).put(values.clone(), &put).await.unwrap();
    net.node(0).pin(report.keys(), &PinOptions { put, ..PinOptions::default() }).await.unwrap();
    net.node(0).shutdown().await;
    sleep(180 * MINUTE).await;

    // Half of the due times have passed, and the others were not saved.
    let due_times = report.keys().step_by(2).map(|key| (key, SystemTime::UNIX_EPOCH)).collect();
    let records = Records { due_times, ..Records::default() };
    let config = Config { records, store: net.hosts()[0].get_store().clone(), ..Config::default() };
    let node = restart_first_host(&net, config).await;
    sleep(MINUTE / 4).await;
    assert!(report.keys().all(|key| node.is_announced(&key)));
    net.stop_host(0);
    assert_readable(&net.node(1), &report, &values).await;
}
