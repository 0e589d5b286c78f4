//! Puts whose uplink is the limit: replication by holders, and peers that lag.

use std::collections::HashSet;

use strew::{KeysMode, PutOptions, PutReport};
use strew_testnet::{ByzantineMode, Geography, Spec, Testnet, samples};
use strew_wire::{Entry, message::Request};
use tokio::time::sleep;

use crate::harness::{
    CapturedMessage, RTT, assert_on_closest, assert_readable, assert_report_matches_stores,
    capture_messages, create_put_options,
};

const SAMPLE_COUNT: usize = 1000;
const SAMPLE_SIZE: usize = 2145;

fn create_spec() -> Spec {
    Spec { origin_uplink_mbps: Some(20.0), ..Spec::simulated(300, 1) }
}

/// Returns the report of a warm put, its virtual milliseconds, and the originator's bytes per
/// payload byte.
async fn measure_put(net: &Testnet, options: &PutOptions) -> (PutReport, f64, f64) {
    let count_sent_bytes = || net.collect_node_rows()[0].sent_bytes;
    net.node(0).warm_up(None).await;
    let (values, bytes_before) = (samples(SAMPLE_COUNT, SAMPLE_SIZE, 1), count_sent_bytes());
    let (report, cost) = net.measure_cost(net.node(0).put(values, options)).await;
    let byte_ratio =
        (count_sent_bytes() - bytes_before) as f64 / (SAMPLE_COUNT * SAMPLE_SIZE) as f64;
    (report.unwrap(), cost.ms, byte_ratio)
}

#[tokio::test(start_paused = true)]
async fn originator_sends_each_value_once_unless_keys_mode_is_always() {
    for (keys, expected_ratios) in [(KeysMode::Auto, 1.0..1.4), (KeysMode::Always, 3.0..3.8)] {
        let net = Testnet::start(&create_spec()).await.unwrap();
        let (report, _, byte_ratio) =
            measure_put(&net, &PutOptions { keys, ..create_put_options(3) }).await;
        assert!(expected_ratios.contains(&byte_ratio), "{keys:?}: {byte_ratio}");
        assert_on_closest(&net, &report, 3);
        assert_report_matches_stores(&net, &report);
    }
}

#[tokio::test(start_paused = true)]
async fn most_large_values_are_offered_in_first_round_trip_while_others_fill_uplink() {
    let net = Testnet::start(&create_spec()).await.unwrap();
    net.node(0).warm_up(None).await;
    let (captured, originator) = (capture_messages(&net), net.node(0));
    let count_keys = |message: &CapturedMessage| match message {
        CapturedMessage::Request(_, Request::Keys(offer)) => offer.keys.len(),
        _ => 0,
    };
    let count_offered_keys = async {
        sleep(RTT).await;
        captured.lock().iter().map(count_keys).sum::<usize>()
    };
    // The values take 12 round trips of the uplink. Those of the first two need no offer.
    let (values, options) = (samples(200, 15_000, 1), create_put_options(3));
    let (report, key_count) = tokio::join!(originator.put(values, &options), count_offered_keys);
    assert!((101..200).contains(&key_count), "{key_count}");
    assert_on_closest(&net, &report.unwrap(), 3);
}

#[tokio::test(start_paused = true)]
async fn cold_put_waits_for_handshakes_of_distant_peers() {
    let spec = Spec { geography: Geography::World, latency_ms: 0, ..create_spec() };
    let net = Testnet::start(&spec).await.unwrap();
    let values = samples(SAMPLE_COUNT, SAMPLE_SIZE, 1);
    let report = net.node(0).put(values, &create_put_options(3)).await.unwrap();
    assert!(report.copies() <= 3 * SAMPLE_COUNT * 101 / 100, "{}", report.copies());
}

#[tokio::test(start_paused = true)]
async fn confirmation_of_forwarded_replicas_overlaps_with_their_transfer() {
    let net = Testnet::start(&create_spec()).await.unwrap();
    let (_, put_ms, byte_ratio) = measure_put(&net, &create_put_options(3)).await;
    let uplink_ms = byte_ratio * (SAMPLE_COUNT * SAMPLE_SIZE) as f64 * 8.0 / 20e3;
    // The holders' handshakes with each other take two of these round trips.
    assert!(put_ms < uplink_ms + 5.0 * RTT.as_secs_f64() * 1e3, "{put_ms} ms for {uplink_ms} ms");
}

#[tokio::test(start_paused = true)]
async fn replicas_that_holder_does_not_forward_are_sent_directly() {
    let spec = Spec { liars: 0.1, lie: Some(ByzantineMode::Discard), ..create_spec() };
    let net = Testnet::start(&spec).await.unwrap();
    let (report, ..) = measure_put(&net, &create_put_options(3)).await;
    let honest_rows = net.collect_node_rows().into_iter().filter(|row| row.role != "liar");
    let honest_hosts = Vec::from_iter(honest_rows.map(|row| &net.hosts()[row.node]));
    let honest_ids = HashSet::<_>::from_iter(honest_hosts.iter().map(|host| host.get_id()));
    let leases = report.samples.iter().flat_map(|sample| sample.copies());
    let acknowledged_count = leases.filter(|lease| honest_ids.contains(&lease.node)).count();
    let now = net.get_clock().now();
    let stored_count: usize =
        honest_hosts.iter().map(|host| host.get_store().keys(now).len()).sum();
    assert!(report.copies() >= 3 * SAMPLE_COUNT && acknowledged_count < report.copies());
    assert!(stored_count >= acknowledged_count, "{stored_count} of {acknowledged_count}");
}

#[tokio::test(start_paused = true)]
async fn version_1_peers_receive_no_replicate_request() {
    let net = Testnet::start(&create_spec()).await.unwrap();
    // A node advertises its own version when it starts.
    let nodes = Vec::from_iter((0..net.hosts().len()).map(|index| net.node(index)));
    let mut old_ids = HashSet::new();
    for host in net.hosts().iter().skip(1).step_by(2) {
        let transport = host.get_transport().unwrap();
        transport.advertise(Entry { version: 1, ..Entry::new(0) }).unwrap();
        nodes.iter().for_each(|node| _ = node.add_peers([transport.local()]));
        old_ids.insert(host.get_id());
    }
    // The first packet of REPLICATE has its selector after the 14 bytes of the frame's header.
    let simulation = net.get_simulation().unwrap();
    simulation.select_traffic(move |packet| {
        old_ids.contains(&packet.to)
            && matches!(packet.body, [1, 0, _, _, _, _, 0, 0, _, _, _, _, _, _, 9, ..])
    });
    let (report, _, byte_ratio) = measure_put(&net, &create_put_options(3)).await;
    assert_eq!(simulation.get_selected_traffic().requests, 0);
    assert!(byte_ratio < 2.0, "{byte_ratio}");
    assert_on_closest(&net, &report, 3);
}

#[tokio::test(start_paused = true)]
async fn lagging_peers_are_replaced_by_next_closest() {
    let specs = [
        Spec { rate_limited: 0.1, ..create_spec() },
        Spec { low_mtu: 0.1, ..create_spec() },
        Spec { liars: 0.1, lie: Some(ByzantineMode::Busy), ..create_spec() },
    ];
    for spec in specs {
        let net = Testnet::start(&spec).await.unwrap();
        let (report, ms, _) = measure_put(&net, &create_put_options(3)).await;
        // Waiting for a busy peer would take 30 s.
        assert!(ms < 5000.0, "{spec:?}: {ms}");
        assert_readable(&net.node(1), &report, &samples(SAMPLE_COUNT, SAMPLE_SIZE, 1)).await;
    }
}
