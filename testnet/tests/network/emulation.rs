//! Tests each link flag and fault flag on a case with a known expected result.

use std::sync::Arc;

use strew_testnet::{
    Geography, NodeRow, Report, Run, Spec, Strategy, Testnet, ValidatorCost, Workload, samples,
};

use crate::harness::RTT;

/// Runs an experiment, which may report errors.
fn run_experiment(network: Spec, workload: Workload) -> Report {
    let run = Run::new(network, Workload { skip_floor: true, ..workload });
    run.run_experiment(Arc::new(|_, _| ())).unwrap()
}

fn create_warm_workload(sample_count: usize, size: usize) -> Workload {
    Workload { warm: true, ..Workload::new_generated(sample_count, size) }
}

fn compute_found_share(report: &Report) -> f64 {
    report.first.get.found as f64 / report.first.get.asked as f64
}

fn sum_rows(report: &Report, get_field: impl Fn(&NodeRow) -> u64) -> u64 {
    report.rows.nodes.iter().map(get_field).sum()
}

#[test]
fn put_time_is_bounded_by_origin_uplink() {
    for strategy in [Strategy::Iterative, Strategy::Recursive] {
        for network in [Spec::simulated(50, 1), Spec::real(50, 1)] {
            let network = Spec { origin_uplink_mbps: Some(10.0), ..network };
            let report =
                run_experiment(network, Workload { strategy, ..create_warm_workload(1000, 560) });
            let put = &report.first.put;
            assert_eq!(report.errors, [""; 0]);
            assert!(put.origin_sent_bytes >= put.payload_bytes, "{put:?}");
            assert!(put.cost.ms >= put.payload_bytes as f64 * 8.0 / 10_000.0, "{put:?}");
        }
    }
}

#[test]
fn holders_are_not_replaced_because_origin_uplink_has_dropped_their_packets() {
    let network =
        Spec { origin_uplink_mbps: Some(10.0), cpu_scale: None, ..Spec::simulated(200, 1) };
    let workload = Workload { replicas: 3.try_into().unwrap(), ..create_warm_workload(2000, 560) };
    assert_eq!(run_experiment(network, workload).first.put.on_closest, 1.0);
}

#[test]
fn put_time_is_bounded_by_busiest_downlink() {
    let network = Spec { downlink_mbps: Some(1.0), ..Spec::simulated(5, 1) };
    let report = run_experiment(network, create_warm_workload(2000, 560));
    let max_stored_bytes = report.rows.nodes[1..].iter().map(|row| row.stored_bytes).max().unwrap();
    let min_ms = max_stored_bytes as f64 * 8.0 / 1000.0;
    assert_eq!(report.errors, [""; 0]);
    assert!((min_ms..2.0 * min_ms).contains(&report.first.put.cost.ms), "{min_ms} {report:?}");
}

#[test]
fn received_bytes_equal_sent_bytes_without_loss() {
    let count_missing_bytes = |network| {
        let report = run_experiment(network, Workload::new_generated(500, 560));
        let sent_bytes = sum_rows(&report, |row| row.sent_bytes);
        assert!(sent_bytes > 2 * 450 * 560);
        (sent_bytes - sum_rows(&report, |row| row.received_bytes)) as f64 / sent_bytes as f64
    };
    assert_eq!(count_missing_bytes(Spec::simulated(100, 1)), 0.0);
    assert_eq!(count_missing_bytes(Spec { relay: true, ..Spec::real(20, 1) }), 0.0);
    let lost_share = count_missing_bytes(Spec { loss: 0.1, ..Spec::simulated(100, 1) });
    assert!((0.07..0.13).contains(&lost_share), "{lost_share}");
}

#[test]
fn short_queue_drops_datagrams_and_long_queue_does_not() {
    let count_dropped_bytes = |queue_ms| {
        let network =
            Spec { uplink_mbps: Some(10.0), queue_ms: Some(queue_ms), ..Spec::simulated(20, 1) };
        let report = run_experiment(network, create_warm_workload(200, 560));
        assert_eq!(
            sum_rows(&report, |row| row.sent_bytes),
            sum_rows(&report, |row| row.received_bytes)
        );
        sum_rows(&report, |row| row.dropped_bytes)
    };
    assert!(count_dropped_bytes(5) > 0);
    assert_eq!(count_dropped_bytes(1000), 0);
}

#[test]
fn world_geography_assigns_about_half_of_nodes_to_europe() {
    let network = Spec { geography: Geography::World, latency_ms: 0, ..Spec::simulated(1000, 1) };
    let report = run_experiment(network, Workload::new_generated(1, 1));
    let europe_count = sum_rows(&report, |row| (row.region == "europe").into());
    assert!((450..=550).contains(&europe_count), "{europe_count}");
}

#[test]
fn nodes_behind_nat_store_nothing() {
    let network = Spec { nat: 0.3, ..Spec::simulated(100, 1) };
    let report = run_experiment(network, Workload::new_generated(500, 560));
    assert_eq!(sum_rows(&report, |row| row.nat.into()), 30);
    assert_eq!(sum_rows(&report, |row| u64::from(row.nat) * row.stored_samples), 0);
    assert_eq!(compute_found_share(&report), 1.0);
}

#[test]
fn nodes_with_a_low_mtu_receive_only_small_datagrams() {
    let count_stored_samples = |size| {
        let network = Spec { low_mtu: 0.2, ..Spec::simulated(50, 1) };
        let report = run_experiment(network, create_warm_workload(50, size));
        assert_eq!(sum_rows(&report, |row| row.low_mtu.into()), 10);
        sum_rows(&report, |row| u64::from(row.low_mtu) * row.stored_samples)
    };
    // A value of 5,000 B is sent in full packets.
    assert_eq!(count_stored_samples(5000), 0);
    assert!(count_stored_samples(10) > 0);
}

#[test]
fn packet_filter_limits_nodes_to_eight_packets_per_second() {
    let network = Spec { rate_limited: 0.2, ..Spec::simulated(20, 1) };
    // Each sample fills one packet.
    let report = run_experiment(network, Workload::new_generated(2000, 1000));
    let filtered_rows = Vec::from_iter(report.rows.nodes.iter().filter(|row| row.rate_limited));
    let max_packet_count = filtered_rows.iter().map(|row| row.stored_samples).max().unwrap();
    assert!(filtered_rows.len() == 4 && max_packet_count > 50, "{filtered_rows:?}");
    // The filter allows a burst of one second.
    let min_ms = 1000.0 * (max_packet_count - 8) as f64 / 8.0;
    assert!(report.first.put.cost.ms >= min_ms, "{min_ms} {:?}", report.first.put.cost);
}

#[test]
fn crash_before_delays_put_without_data_loss() {
    let network = Spec { crash_before: 0.3, ..Spec::simulated(100, 1) };
    let report = run_experiment(network, create_warm_workload(500, 560));
    assert_eq!(report.warm.unwrap().open, 99);
    assert_eq!(sum_rows(&report, |row| (!row.running).into()), 30);
    assert_eq!(sum_rows(&report, |row| u64::from(!row.running) * row.stored_samples), 0);
    assert!(report.first.put.cost.ms > 1000.0 && compute_found_share(&report) == 1.0);
}

#[test]
fn crash_after_loss_rate_is_share_to_the_power_of_replicas() {
    for (replicas, expected_share) in [(1, 0.70), (2, 0.91)] {
        let network = Spec { crash_after: Some(0.3), ..Spec::simulated(400, 1) };
        let replicas = strew::Replicas::new(replicas).unwrap();
        let report =
            run_experiment(network, Workload { replicas, ..Workload::new_generated(2000, 16) });
        let share = compute_found_share(&report);
        assert!((share - expected_share).abs() < 0.05, "{replicas}: {share}");
        assert!(!report.rows.nodes[0].running);
    }
}

#[test]
fn single_replicas_decay_exponentially_under_churn() {
    let network =
        Spec { churn_hours: Some(0.05), session_hours: Some(0.1), ..Spec::simulated(150, 1) };
    let report = run_experiment(network, Workload::new_generated(1000, 16));
    let share = compute_found_share(&report);
    assert!((share - (-0.5f64).exp()).abs() < 0.1, "{share}");
    // The originator has left, and the reader has joined.
    assert_eq!(sum_rows(&report, |row| row.running.into()), 150);
}

#[test]
fn grow_stops_initial_nodes_after_they_have_handed_samples_over() {
    let network = Spec { grow: Some(3.0), grow_wait_minutes: Some(1), ..Spec::simulated(20, 1) };
    let report = run_experiment(network, Workload::new_generated(50, 16));
    let is_running = Vec::from_iter(report.rows.nodes.iter().map(|row| row.running));
    assert_eq!(is_running, [&[false; 20][..], &[true; 41]].concat());
    // The only replica of about a third of the samples belongs on an initial node.
    assert_eq!(report.first.put.stored_copies, 50);
    assert!((25..45).contains(&report.first.get.found));
}

#[test]
fn sybils_acknowledge_and_discard_replicas_of_target_key() {
    let network = Spec { sybils: 8, ..Spec::simulated(60, 1) };
    let replicas = strew::PutOptions::default().replicas;
    let report = run_experiment(network, Workload { replicas, ..Workload::new_generated(1, 560) });
    let (put, get) = (&report.first.put, &report.first.get);
    assert_eq!(sum_rows(&report, |row| (row.role == "sybil").into()), 8);
    assert_eq!((put.acked_copies, put.stored_copies, get.found), (3, 0, 0));
}

#[test]
fn kzg_validator_adds_proof_cpu_time() {
    let measure_put_ms = |validator| {
        let network = Spec { cpu_scale: None, validator, ..Spec::simulated(2, 1) };
        let replicas = strew::Replicas::new(2).unwrap();
        let workload = Workload { replicas, ..create_warm_workload(4096, 16) };
        run_experiment(network, workload).first.put.cost.ms
    };
    let min_ms = strew_sim::compute_kzg_cost(4096).as_secs_f64() * 1000.0;
    let (hash_ms, kzg_ms) =
        (measure_put_ms(ValidatorCost::Hash), measure_put_ms(ValidatorCost::Kzg));
    assert!(hash_ms < min_ms && kzg_ms > min_ms, "{hash_ms} {min_ms} {kzg_ms}");
}

#[test]
fn sampler_traffic_is_excluded_from_put_cost() {
    let run_with_samplers = |samplers| {
        let workload = Workload { samplers, sample: Some(20), ..create_warm_workload(500, 560) };
        run_experiment(Spec::simulated(100, 1), workload).first
    };
    let (alone, sampled) = (run_with_samplers(0), run_with_samplers(30));
    assert_eq!(sampled.put.cost.requests, alone.put.cost.requests);
    assert_eq!(sampled.put.load.unwrap().busiest, alone.put.load.unwrap().busiest);
    assert!(sampled.samplers.unwrap().cost.requests >= 30 * 10);
}

#[test]
fn incomplete_samplers_rank_as_slowest() {
    // Each Byzantine node discards the only replica of its samples.
    let network = Spec {
        liars: 0.1,
        lie: Some(strew_testnet::ByzantineMode::Discard),
        ..Spec::simulated(50, 1)
    };
    let workload = Workload { samplers: 20, sample: Some(2), ..Workload::new_generated(200, 16) };
    let samplers = run_experiment(network, workload).first.samplers.unwrap();
    assert!((11..20).contains(&samplers.complete), "{samplers:?}");
    assert!(samplers.median_ms.is_some() && samplers.slowest_ms.is_none(), "{samplers:?}");
}

#[test]
fn seed_gives_same_ids_on_real_and_simulated_networks() {
    let list_ids = |network| {
        let rows = run_experiment(network, Workload::new_generated(1, 1)).rows.nodes;
        Vec::from_iter(rows.into_iter().map(|row| row.node_id))
    };
    assert_eq!(list_ids(Spec::simulated(5, 3)), list_ids(Spec { relay: true, ..Spec::real(5, 3) }));
}

#[tokio::test(start_paused = true)]
async fn longer_paths_are_not_taken_for_a_queue() {
    // The nodes join without delay, and then every path has 100 ms.
    let spec = Spec { tables: strew_testnet::Tables::Joined, ..Spec::simulated(40, 1) };
    let (net, values) = (Testnet::start(&spec).await.unwrap(), samples(2000, 560, 1));
    let start = tokio::time::Instant::now();
    net.node(0).put(values, &Default::default()).await.unwrap();
    assert!(start.elapsed() < 15 * RTT, "{:?}", start.elapsed());
}
