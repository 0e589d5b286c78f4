//! The request counts and round trips of the benchmark workloads, on seeded simulated networks.

use std::sync::Arc;

use strew::KeysMode;
use strew_testnet::{Report, Run, Slot, Spec, Tables, Workload};

fn run_experiment(network: Spec, workload: Workload) -> Report {
    let report = Run::new(network, workload).run_experiment(Arc::new(|_, _| ())).unwrap();
    assert_eq!(report.errors, [""; 0]);
    assert_eq!(report.first.put.acked_copies, report.first.put.stored_copies);
    report
}

/// Runs seeds 1 to 5 with 800 nodes and 256 samples.
fn run_seeds(tables: Tables, configure: impl Fn(&mut Workload)) -> Vec<Report> {
    let mut workload = Workload::new_generated(256, 560);
    configure(&mut workload);
    (1..=5)
        .map(|seed| run_experiment(Spec { tables, ..Spec::simulated(800, seed) }, workload.clone()))
        .collect()
}

fn compute_median(reports: &[Report], get_metric: impl Fn(&Report) -> f64) -> f64 {
    let mut values: Vec<_> = reports.iter().map(get_metric).collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

#[test]
fn cold_put_takes_at_most_360_requests_and_9_round_trips_and_sampling_150_requests() {
    let reports = run_seeds(Tables::Converged, |workload| workload.sample = Some(75));
    for Report { first: Slot { put, get, .. }, .. } in &reports {
        assert_eq!((put.stored_copies, put.on_closest, get.found), (256, 1.0, 75));
        assert!(put.cost.requests <= 360 && get.cost.requests <= 150, "{put:?} {get:?}");
    }
    assert!(compute_median(&reports, |report| report.first.put.cost.ms) <= 900.0);
}

#[test]
fn keys_always_takes_at_most_500_requests() {
    for Report { first: Slot { put, .. }, .. } in
        run_seeds(Tables::Converged, |workload| workload.keys = KeysMode::Always)
    {
        assert!(put.cost.requests <= 500 && put.on_closest == 1.0, "{put:?}");
    }
}

#[test]
fn warm_put_takes_at_most_225_requests_and_one_round_trip() {
    for Report { first: Slot { put, .. }, .. } in
        run_seeds(Tables::Converged, |workload| workload.warm = true)
    {
        assert!(
            put.cost.requests <= 225 && put.cost.ms == 100.0 && put.on_closest == 1.0,
            "{put:?}"
        );
    }
}

#[test]
fn sparse_tables_take_at_most_420_requests_and_store_80_percent_on_closest() {
    let reports = run_seeds(Tables::Sparse, |_| ());
    assert!(compute_median(&reports, |report| report.first.put.cost.requests as f64) <= 420.0);
    assert!(compute_median(&reports, |report| report.first.put.on_closest) >= 0.8);
}

#[test]
fn large_cold_put_has_low_request_overhead() {
    let put = run_experiment(
        Spec::simulated(300, 1),
        Workload { sample: Some(10), ..Workload::new_generated(40_000, 560) },
    )
    .first
    .put;
    assert!(put.cost.requests <= 21_500 && put.on_closest == 1.0, "{put:?}");
}

#[test]
fn put_stores_all_replicas_under_heavy_loss() {
    let workload =
        Workload { replicas: 3.try_into().unwrap(), ..Workload::new_generated(256, 560) };
    let report = Run::new(Spec { loss: 0.1, ..Spec::simulated(400, 1) }, workload);
    let report = report.run_experiment(Arc::new(|_, _| ())).unwrap();
    assert_eq!((report.first.put.acked_copies, report.first.get.found), (768, 256));
}

#[test]
fn simulated_run_is_deterministic_for_seed() {
    let format_costs = || {
        let report = run_experiment(
            Spec { dead: 0.1, ..Spec::simulated(200, 3) },
            Workload::new_generated(100, 560),
        );
        format!("{:?} {:?}", report.first.put.cost, report.first.get.cost)
    };
    assert_eq!(format_costs(), format_costs());
}
