//! The baselines, the link emulator, slots and samplers.

use std::sync::Arc;

use strew::Grouping;
use strew_testnet::{Forwarding, Recursion, Replication, Report, Run, Spec, Strategy, Workload};

fn run_experiment(network: Spec, workload: Workload) -> Report {
    let report = Run::new(network, workload).run_experiment(Arc::new(|_, _| ())).unwrap();
    assert_eq!(report.errors, [""; 0]);
    report
}

fn create_workload(strategy: Strategy, samples: usize, replicas: u16) -> Workload {
    Workload {
        strategy,
        replicas: replicas.try_into().unwrap(),
        ..Workload::new_generated(samples, 560)
    }
}

#[test]
fn recursive_variants_store_on_closest_and_redundancy_adds_requests() {
    for grouping in [Grouping::Distance, Grouping::Bucket] {
        let count_requests = |replication, fanout: u8, forward| {
            let recursion = Recursion { replication, fanout: fanout.try_into().ok(), forward };
            let workload =
                Workload { grouping, recursion, ..create_workload(Strategy::Recursive, 40, 3) };
            let put =
                run_experiment(Spec::simulated(if fanout == 0 { 24 } else { 300 }, 1), workload)
                    .first
                    .put;
            assert_eq!((put.acked_copies, put.stored_copies, put.on_closest), (120, 120, 1.0));
            put.cost.requests
        };
        let one = count_requests(Replication::Origin, 1, Forwarding::First);
        let origin = count_requests(Replication::Origin, 3, Forwarding::First);
        let some = count_requests(Replication::Some, 3, Forwarding::First);
        let every = count_requests(Replication::Some, 3, Forwarding::Every);
        assert!(one < origin && origin < some && some < every, "{one} {origin} {some} {every}");
        assert!(
            count_requests(Replication::All, 0, Forwarding::First)
                < count_requests(Replication::All, 0, Forwarding::Every)
        );
    }
}

#[test]
fn warm_recursive_put_sends_no_handshakes() {
    let put = run_experiment(
        Spec::simulated(300, 1),
        Workload { warm: true, ..create_workload(Strategy::Recursive, 256, 1) },
    )
    .first
    .put;
    assert_eq!(put.cost.datagrams, 2 * put.cost.requests);
}

#[test]
fn recursive_put_reroutes_around_dead_peers() {
    let put = run_experiment(
        Spec { dead: 0.2, ..Spec::simulated(200, 1) },
        create_workload(Strategy::Recursive, 64, 3),
    )
    .first
    .put;
    assert_eq!((put.acked_copies, put.stored_copies, put.on_closest), (192, 192, 1.0));
    // Without a second peer in parallel, the timeouts of the dead peers add up to about 50 s.
    assert!(put.cost.ms < 20_000.0, "{:?}", put.cost);
}

#[test]
fn baselines_store_samples_over_real_sockets() {
    let libp2p = cfg!(feature = "libp2p").then_some(Strategy::Libp2p);
    for strategy in [Strategy::Recursive, Strategy::PerKey].into_iter().chain(libp2p) {
        let report = run_experiment(
            Spec::real(16, 1),
            Workload { warm: true, ..create_workload(strategy, 20, 2) },
        );
        let (put, get) = (report.first.put, report.first.get);
        assert_eq!(
            (put.acked_copies, put.stored_copies, put.on_closest, get.found),
            (40, 40, 1.0, 20),
            "{strategy:?}"
        );
        assert_eq!(put.timeline.last().unwrap().1, 40);
    }
}

#[test]
fn simulated_request_count_is_within_10_percent_of_real_network() {
    let count_requests =
        |spec| run_experiment(spec, Workload::new_generated(256, 560)).first.put.cost.requests;
    let (real, simulated) =
        (count_requests(Spec::real(800, 1)), count_requests(Spec::simulated(800, 1)));
    assert!(10 * real.abs_diff(simulated) <= real, "{real} {simulated}");
}

#[test]
fn put_saturates_slow_uplink_without_excess_requests() {
    let spec = Spec { uplink_mbps: Some(20.0), jitter_ms: 10, ..Spec::simulated(200, 1) };
    let put = run_experiment(spec, Workload { warm: true, ..Workload::new_generated(20_000, 560) })
        .first
        .put;
    // Two samples make a datagram of 1,290 bytes with its headers.
    let min_ms = 10_000.0 * 1290.0 * 8.0 / 20_000.0;
    assert!((min_ms..1.25 * min_ms).contains(&put.cost.ms), "{:?}", put.cost);
    assert!(put.cost.requests < 11_500, "{:?}", put.cost);
}

#[test]
fn relay_delivers_datagrams_reordered_by_jitter() {
    let spec = Spec { jitter_ms: 10, uplink_mbps: Some(50.0), ..Spec::real(20, 1) };
    let put = run_experiment(spec, Workload::new_generated(50, 5000)).first.put;
    assert!(put.load.unwrap().originator > 45 * 5000 && put.on_closest == 1.0);
}

#[test]
fn concurrent_samplers_complete_in_every_slot() {
    let spec = Spec { uplink_mbps: Some(20.0), ..Spec::simulated(200, 1) };
    let slots = 3.try_into().unwrap();
    let report = run_experiment(
        spec,
        Workload {
            warm: true,
            slots,
            samplers: 10,
            sample: Some(20),
            ..Workload::new_generated(8000, 560)
        },
    );
    assert_eq!(report.later_slots.len(), 2);
    for slot in report.later_slots.iter().chain([&report.first]) {
        let (samplers, put) = (slot.samplers.as_ref().unwrap(), slot.put.cost);
        assert_eq!((samplers.complete, slot.put.stored_copies), (10, 8000));
        // The samplers had to wait for the put, and finished within 1 s of its end.
        assert!(
            samplers.median_ms.unwrap() > put.ms / 2.0
                && samplers.slowest_ms.unwrap() < put.ms + 1000.0,
            "{samplers:?} {put:?}"
        );
    }
}

#[test]
fn prefixed_keys_cluster_on_few_nodes_and_separate_puts_share_packets() {
    let count_requests = |prefix, batch: usize| {
        let batch = batch.try_into().ok();
        let workload = Workload { prefix, batch, warm: true, ..Workload::new_generated(200, 20) };
        let put = run_experiment(Spec::simulated(100, 1), workload).first.put;
        assert_eq!((put.acked_copies, put.stored_copies, put.on_closest), (200, 200, 1.0));
        put.cost.requests
    };
    let (uniform, clustered, single) =
        (count_requests(0, 0), count_requests(10, 0), count_requests(10, 1));
    assert!(uniform > 50 && clustered < 10 && single < 20, "{uniform} {clustered} {single}");
}
