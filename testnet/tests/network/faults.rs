//! Packet loss, latency, node failures, partitions, address changes, clock jumps and cancellation.

use std::{collections::HashSet, time::SystemTime};

use futures::future::join_all;
use strew::{
    Coverage, FileError, GetOptions, Key, Kind, PinOptions, Records, republish::HolderRecords,
};
use strew_testnet::{Spec, Tables, Testnet, samples};
use tokio::time::{Duration, sleep, timeout};

use crate::harness::{
    assert_on_closest, assert_readable, assert_report_matches_stores, create_put_options,
    start_configured, start_simulated,
};

const MINUTE: Duration = Duration::from_secs(60);

async fn assert_put_and_get_succeed(net: &Testnet, seed: u64) {
    let values = samples(100, 560, seed);
    let report = net.node(0).put(values.clone(), &create_put_options(3)).await.unwrap();
    assert_on_closest(net, &report, 3);
    assert_readable(&net.node(1), &report, &values).await;
}

async fn start_joined_network(nodes: usize) -> Testnet {
    Testnet::start(&Spec { tables: Tables::Joined, ..Spec::simulated(nodes, 1) }).await.unwrap()
}

#[tokio::test(start_paused = true)]
async fn put_stores_all_replicas_under_loss_high_latency_or_dead_nodes() {
    let base = Spec::simulated(300, 1);
    for spec in [
        Spec { loss: 0.1, ..base.clone() },
        Spec { latency_ms: 300, ..base.clone() },
        Spec { dead: 0.5, ..base },
    ] {
        let (net, values) = (Testnet::start(&spec).await.unwrap(), samples(200, 560, 1));
        let report = net.node(0).put(values.clone(), &create_put_options(3)).await.unwrap();
        assert!(report.samples.iter().all(|sample| sample.copies().len() >= 3), "{spec:?}");
        assert_report_matches_stores(&net, &report);
        assert_readable(&net.node(1), &report, &values).await;
    }
}

#[tokio::test(start_paused = true)]
async fn put_and_get_succeed_after_partition_ends() {
    let net = start_joined_network(80).await;
    let partition: HashSet<_> = net.hosts().iter().step_by(2).map(|host| host.get_id()).collect();
    net.get_simulation().unwrap().set_filter(move |packet| {
        partition.contains(&packet.from) == partition.contains(&packet.to)
    });
    let values = samples(100, 560, 1);
    let report = net.node(0).put(values.clone(), &create_put_options(3)).await.unwrap();
    sleep(10 * MINUTE).await;
    net.get_simulation().unwrap().set_filter(|_| true);
    // Host 1 was in the other partition, and has marked every holder dead.
    assert_readable(&net.node(1), &report, &values).await;
    sleep(11 * MINUTE).await;
    assert_put_and_get_succeed(&net, 2).await;
}

#[tokio::test(start_paused = true)]
async fn local_outage_does_not_remove_peers_from_view() {
    let net = start_joined_network(80).await;
    let (known, id) = (net.node(0).warm_up(None).await.known, net.hosts()[0].get_id());
    net.get_simulation().unwrap().set_down(&id, true);
    assert!(net.node(0).put(samples(100, 560, 1), &create_put_options(3)).await.is_err());
    sleep(60 * MINUTE).await;
    net.get_simulation().unwrap().set_down(&id, false);
    assert_eq!(net.node(0).peers().len(), known);
    assert_put_and_get_succeed(&net, 2).await;
}

#[tokio::test(start_paused = true)]
async fn peer_is_rediscovered_after_address_change() {
    let net = start_joined_network(60).await;
    assert_put_and_get_succeed(&net, 1).await;
    (2..8).for_each(|host| net.hosts()[host].get_endpoint().unwrap().change_port(9001));
    sleep(11 * MINUTE).await;
    assert_put_and_get_succeed(&net, 2).await;
    let moved_count = net
        .node(0)
        .peers()
        .iter()
        .filter(|known| known.alive && known.peer.udp4().unwrap().port() == 9001)
        .count();
    assert_eq!(moved_count, 6);
}

/// A running node never reads the system clock, so a jump is observable only after a restart.
#[tokio::test(start_paused = true)]
async fn clock_jump_across_restart_neither_stalls_nor_extends_records() {
    let (year, now, keys) =
        (525_600 * MINUTE, SystemTime::now(), [1, 2, 3].map(|byte| Key([byte; 32])));
    let unknown_peer = start_simulated(2, 9).await.hosts()[0].record().clone();
    let records = Records {
        provided: keys[..2].iter().map(|key| (*key, Coverage::whole())).collect(),
        due_times: vec![(keys[0], now + year), (keys[1], now - year)],
        holders: vec![HolderRecords {
            peer: unknown_peer,
            token: [0; 16],
            records: vec![(keys[2], now + year, Coverage::whole())],
        }],
        ..Records::default()
    };
    let restore = move |index, config: &mut strew::Config| {
        config.records = if index == 0 { records.clone() } else { Records::default() }
    };
    let net = start_configured(&Spec::simulated(10, 1), restore).await;
    let count_providers =
        async || Vec::from_iter(net.node(1).find_providers(keys, None).await.iter().map(Vec::len));
    assert_eq!(count_providers().await[2], 1);
    sleep(61 * MINUTE).await;
    assert_eq!(count_providers().await, [1, 1, 0]);
}

#[tokio::test(start_paused = true)]
async fn cancelled_operations_leak_no_tasks_packets_or_holds() {
    let net = start_simulated(40, 1).await;
    let (node, count_tasks) =
        (net.node(0), || tokio::runtime::Handle::current().metrics().num_alive_tasks());
    let stored = Vec::from_iter(
        node.put(samples(50, 3000, 0), &create_put_options(3)).await.unwrap().keys(),
    );
    node.warm_up(None).await;
    sleep(MINUTE).await;
    let before = count_tasks();
    let operation = async |number: u64| {
        let (key, get) = (stored[number as usize % 50], GetOptions::default());
        let work = async {
            match number % 5 {
                0 => _ = node.put(samples(3, 3000, number), &create_put_options(3)).await,
                1 => _ = node.get([key, Key([number as u8; 32])], &get).await,
                2 => {
                    _ = node
                        .put_and_pin_file(&samples(1, 5000, number)[0][..], &PinOptions::default())
                        .await
                }
                3 => _ = node.pin([key, Key([1; 32])], &PinOptions::default()).await,
                _ => _ = node.find_providers([key], None).await,
            }
        };
        timeout(Duration::from_millis(number % 7 * 90), work).await.is_err()
    };
    let mut cancelled = Vec::new();
    for batch in 0..50 {
        cancelled.extend(join_all((100 * batch..100 * (batch + 1)).map(operation)).await);
    }
    // Each type of operation is cancelled both before its first response and after it.
    for (operation_type, delay_index) in (0..5).flat_map(|each| [(each, 0), (each, 2)]) {
        let mut numbers = (0..5000).filter(|n| n % 5 == operation_type && n % 7 == delay_index);
        assert!(numbers.any(|number| cancelled[number]), "{operation_type} {delay_index}");
    }
    node.unpin(node.pins().await.iter().map(|pin| pin.key)).await.unwrap();
    sleep(MINUTE).await;
    let holds = strew::SampleStore::holds(&**net.hosts()[0].get_store()).await.unwrap();
    assert_eq!((count_tasks(), node.pending_packets(), holds.len()), (before, 0, 0));
    assert_put_and_get_succeed(&net, u64::MAX).await;
}

#[tokio::test(start_paused = true)]
async fn get_file_rejects_repetitive_manifest_above_max_file() {
    let (net, mut samples, mut roots) =
        (start_simulated(10, 1).await, vec![vec![0; 1120]], Vec::new());
    for depth in 1..=11 {
        let node = Key::new(Kind::CONTENT, samples.last().unwrap()).0.repeat(35);
        roots.push(
            [b"stf\x01", &(1120 * 35u64.pow(depth.min(10))).to_le_bytes()[..], &node].concat(),
        );
        samples.push(node);
    }
    net.node(0).put([samples, roots.clone()].concat(), &create_put_options(1)).await.unwrap();
    let get = async |depth: usize, max_file| {
        let (key, options) = (
            Key::new(Kind::CONTENT, &roots[depth - 1]),
            GetOptions { max_file, ..GetOptions::default() },
        );
        net.measure_cost(net.node(1).get_file(key, tokio::io::sink(), &options)).await
    };
    let (oversized_result, cost) = get(10, GetOptions::default().max_file).await;
    assert!(matches!(oversized_result, Err(FileError::TooLarge { .. })) && cost.requests < 10);
    assert!(matches!(get(2, 1_000_000).await.0, Err(FileError::TooLarge { len: 1_372_000, .. })));
    assert_eq!(get(2, 2_000_000).await.0.unwrap(), 1_372_000);
}
