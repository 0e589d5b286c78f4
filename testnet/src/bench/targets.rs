//! Evaluates the performance targets. Ratios are computed per seed, and their median is compared
//! with the bound.

use Bound::{AtLeast, AtMost};

use super::{
    cases::{ALWAYS, FILE_BYTES, ITERATIVE, LIBP2P, RECURSIVE, REPUBLISH, Variant, get_family},
    republish::Packets,
    results::Results,
    verdict::{Bound, Verdict},
};
use crate::report::Slot;

const ROUND_TRIP_MS: f64 = 100.0;

struct TargetEvaluator<'a> {
    results: &'a Results,
    verdicts: Vec<Verdict>,
}

type CaseId = (&'static str, Variant);

pub(super) fn evaluate_targets(results: &Results) -> Vec<Verdict> {
    let mut evaluator = TargetEvaluator { results, verdicts: Vec::new() };
    let (always_100, ms) = (Bound::Always(100.0), |s: &Slot| s.put.cost.ms);
    let requests = |s: &Slot| Some(s.put.cost.requests as f64);
    let floor = |s: &Slot| Some(s.put.cost.ms / s.put.floor_ms?);
    let closest = |s: &Slot| Some(100.0 * s.put.on_closest);
    let found = |s: &Slot| Some(100.0 * s.get.found as f64 / s.get.asked as f64);
    let round_trips = |s: &Slot| Some(ms(s) / ROUND_TRIP_MS);
    let put_and_get_seconds = |s: &Slot| Some((ms(s) + s.get.cost.ms) / 1000.0);
    let speedup = |measured: &Slot, baseline: &Slot| ms(baseline) / ms(measured);

    let put_ms = |s: &Slot| Some(ms(s));
    evaluator.evaluate_metric("realistic/50", "ms", AtMost(1700.0), put_ms);
    evaluator.evaluate_metric("realistic/50", "bytes sent per payload byte", AtMost(1.4), |s| {
        Some(s.put.origin_sent_bytes as f64 / s.put.payload_bytes as f64)
    });
    for workload in [
        "realistic/25",
        "realistic/50",
        "realistic/100",
        "realistic/300",
        "realistic/10000",
        "realistic/world 50",
        "realistic/world 10000",
    ] {
        evaluator.evaluate_ratio(
            workload,
            "× as fast as recursive",
            AtLeast(1.0),
            (workload, RECURSIVE),
            speedup,
        );
    }
    for workload in ["realistic/liars", "realistic/rate-limited", "realistic/low-mtu"] {
        let clean = ("realistic/50", ITERATIVE);
        evaluator.evaluate_ratio(workload, "× the clean time", AtMost(2.0), clean, |a, b| {
            ms(a) / ms(b)
        });
    }
    evaluator.evaluate_metric("realistic/untuned", "ms", AtMost(2500.0), put_ms);
    evaluator.evaluate_metric("realistic/block", "ms", AtMost(3000.0), put_ms);
    let small_values = ("realistic/small", ITERATIVE);
    evaluator.evaluate_ratio(
        "realistic/large",
        "× small values",
        AtMost(1.25),
        small_values,
        |a, b| ms(a) / ms(b),
    );

    evaluator.evaluate_metric("realistic/1", "s", AtMost(65.0), |s| Some(ms(s) / 1000.0));
    evaluator.evaluate_metric("realistic/1", "MB sent", AtMost(8.0), |s| {
        Some(s.put.origin_sent_bytes as f64 / 1e6)
    });

    evaluator.evaluate_metric("realistic/crash", "% found", always_100, found);
    evaluator.evaluate_metric("realistic/crash", "× its size stored", AtMost(3.3), |s| {
        Some(s.put.stored_bytes as f64 / FILE_BYTES as f64)
    });

    let time_error = |simulated: &Slot, real: &Slot| 100.0 * (ms(simulated) / ms(real) - 1.0).abs();
    let request_error = |simulated: &Slot, real: &Slot| {
        100.0 * simulated.put.cost.requests.abs_diff(real.put.cost.requests) as f64
            / real.put.cost.requests as f64
    };
    for (simulated, real) in [
        ("simulator/uplink", "simulator/uplink, real"),
        ("simulator/world", "simulator/world, real"),
        ("simulator/downlink", "simulator/downlink, real"),
    ] {
        evaluator.evaluate_ratio(
            simulated,
            "% off the real time",
            AtMost(20.0),
            (real, ITERATIVE),
            time_error,
        );
        evaluator.evaluate_ratio(
            simulated,
            "% off the real requests",
            AtMost(10.0),
            (real, ITERATIVE),
            request_error,
        );
    }

    evaluator.evaluate_metric("cold", "requests", AtMost(360.0), requests);
    evaluator.evaluate_ratio(
        "cold",
        "requests with KEYS always",
        AtMost(500.0),
        ("cold", ALWAYS),
        |_, s| s.put.cost.requests as f64,
    );
    evaluator.evaluate_metric("cold", "copies", Bound::Always(256.0), |s| {
        Some(s.put.stored_copies as f64)
    });
    evaluator.evaluate_metric("cold", "% on the closest", always_100, closest);
    evaluator.evaluate_metric("cold", "× floor", AtMost(1.7), floor);
    evaluator.evaluate_ratio(
        "cold",
        "× as fast as libp2p",
        AtLeast(5.0),
        ("cold", LIBP2P),
        speedup,
    );

    evaluator.evaluate_metric("sparse", "requests", AtMost(420.0), requests);
    evaluator.evaluate_metric("sparse", "% on the closest", AtLeast(80.0), closest);
    evaluator.evaluate_metric("sparse", "% found", always_100, found);

    evaluator.evaluate_metric("warm", "requests", AtMost(225.0), requests);
    evaluator.evaluate_metric("warm", "× floor", AtMost(2.0), floor);
    evaluator.evaluate_ratio(
        "warm",
        "× as fast as libp2p",
        AtLeast(20.0),
        ("warm", LIBP2P),
        speedup,
    );

    evaluator.evaluate_metric("block", "× floor", AtMost(1.35), floor);
    evaluator.evaluate_ratio(
        "block",
        "× as fast as recursive",
        AtLeast(1.5),
        ("block", RECURSIVE),
        speedup,
    );
    let bytes = |measured: &Slot, baseline: &Slot| {
        100.0 * measured.put.cost.bytes as f64 / baseline.put.cost.bytes as f64
    };
    evaluator.evaluate_ratio(
        "block",
        "% of recursive's bytes",
        AtMost(55.0),
        ("block", RECURSIVE),
        bytes,
    );
    evaluator.evaluate_ratio(
        "block/4096",
        "× as fast as libp2p",
        AtLeast(100.0),
        ("block/4096", LIBP2P),
        speedup,
    );
    let memory = |s: &Slot| Some(s.put.memory_bytes? as f64 / s.put.payload_bytes as f64);
    evaluator.evaluate_metric("block", "memory, × payload", AtMost(3.0), memory);

    evaluator.evaluate_metric("sampling", "% found", always_100, found);
    evaluator.evaluate_metric("sampling", "requests of the get", AtMost(150.0), |s| {
        Some(s.get.cost.requests as f64)
    });

    evaluator.evaluate_metric("wan/cold", "round trips", AtMost(9.0), round_trips);
    evaluator.evaluate_metric("wan/warm", "round trips", AtMost(1.5), round_trips);
    let extra_round_trips =
        |measured: &Slot, direct: &Slot| (ms(measured) - 1.5 * ms(direct)) / ROUND_TRIP_MS;
    evaluator.evaluate_ratio(
        "wan-bulk",
        "round trips over 1.5 × direct",
        AtMost(8.0),
        ("wan-bulk/direct", ITERATIVE),
        extra_round_trips,
    );

    for (workload, seconds) in [("peerdas", 2.0), ("peerdas/faults", 4.0)] {
        evaluator.evaluate_metric(
            workload,
            "s to put and read",
            AtMost(seconds),
            put_and_get_seconds,
        );
        evaluator.evaluate_metric(workload, "% found", always_100, found);
    }

    evaluator.evaluate_metric("shapes/more puts", "× floor", AtMost(2.0), floor);
    evaluator.evaluate_metric("shapes/million", "× floor", AtMost(3.0), floor);

    for workload in ["untuned", "untuned/bulk"] {
        evaluator.evaluate_metric(workload, "% on the closest", always_100, closest);
    }

    evaluator.evaluate_metric("scale", "% on the closest", always_100, closest);
    evaluator.evaluate_metric("scale", "requests", AtMost(1000.0), requests);
    evaluator.evaluate_ratio(
        "scale/800",
        "% off the real requests",
        AtMost(10.0),
        ("scale/real", ITERATIVE),
        request_error,
    );

    let reduction_factor = |_: &Packets, measured: &Packets| {
        (measured.unbatched + measured.other) as f64 / measured.count_total()
    };
    evaluator.evaluate_republish(
        500,
        false,
        "× fewer than unbatched",
        AtLeast(12.0),
        reduction_factor,
    );
    let reduction_factor =
        |records: &Packets, regions: &Packets| records.count_total() / regions.count_total();
    evaluator.evaluate_republish(10_000, true, "× fewer by region", AtLeast(4.0), reduction_factor);
    evaluator.verdicts
}

impl<'a> TargetEvaluator<'a> {
    fn evaluate_metric(
        &mut self,
        workload: &'static str,
        what: &'static str,
        bound: Bound,
        get_metric: impl Fn(&Slot) -> Option<f64>,
    ) {
        let values = self
            .list_slots((workload, ITERATIVE))
            .and_then(|slots| slots.map(get_metric).collect());
        self.add_verdict_if_run(workload, what, bound, values);
    }

    fn evaluate_ratio(
        &mut self,
        workload: &'static str,
        what: &'static str,
        bound: Bound,
        baseline_case: CaseId,
        ratio: impl Fn(&Slot, &Slot) -> f64,
    ) {
        let pairs = self.list_slots((workload, ITERATIVE)).zip(self.list_slots(baseline_case));
        let values = pairs
            .map(|(measured, baseline)| measured.zip(baseline).map(|(a, b)| ratio(a, b)).collect());
        self.add_verdict_if_run(workload, what, bound, values);
    }

    /// Compares the republish mode `per_region` with the default mode.
    fn evaluate_republish(
        &mut self,
        nodes: usize,
        per_region: bool,
        what: &'static str,
        bound: Bound,
        ratio: impl Fn(&Packets, &Packets) -> f64,
    ) {
        let runs = |mode| {
            self.results
                .republish
                .iter()
                .find(|case| (case.nodes, case.per_region) == (nodes, mode))
        };
        if let Some((default, measured)) = runs(false).zip(runs(per_region)) {
            let values = default.runs.iter().zip(&measured.runs).map(|(a, b)| ratio(a, b));
            self.push_verdict(REPUBLISH, what, bound, Some(values.collect()));
        }
    }

    /// The first slot of each run of a case. `None` if any run failed or reported an error.
    fn list_slots(
        &self,
        (workload, variant): CaseId,
    ) -> Option<impl Iterator<Item = &'a Slot> + use<'a>> {
        let case = self.results.find_case(workload, variant).filter(|case| case.is_error_free())?;
        Some(case.runs.iter().map(|run| &run.first))
    }

    fn add_verdict_if_run(
        &mut self,
        workload: &'static str,
        what: &'static str,
        bound: Bound,
        values: Option<Vec<f64>>,
    ) {
        if self.results.cases.iter().any(|case| get_family(case.workload) == get_family(workload)) {
            self.push_verdict(workload, what, bound, values);
        }
    }

    fn push_verdict(
        &mut self,
        workload: &'static str,
        what: &'static str,
        bound: Bound,
        values: Option<Vec<f64>>,
    ) {
        let has_failed =
            self.results.find_case(workload, ITERATIVE).is_some_and(|case| !case.is_error_free());
        self.verdicts.push(Verdict::new(workload, what, bound, values, has_failed));
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::{bench::results::Case, run::Run, spec::Spec, workload::Workload};

    #[test]
    fn verdict_is_met_missed_or_not_measured() {
        let run = Run::new(Spec::simulated(50, 1), Workload::new_generated(256, 560));
        let (report, mut case) = (
            run.run_experiment(Arc::new(|_, _| ())).unwrap(),
            Case::new("cold", ITERATIVE.0, String::new()),
        );
        for (requests, on_closest) in [(100, 1.0), (361, 1.0), (400, 0.99)] {
            let mut report = report.clone();
            (report.first.put.cost.requests, report.first.put.on_closest) = (requests, on_closest);
            case.add_run(Ok(report));
        }
        let verdicts =
            evaluate_targets(&Results { cases: vec![case.clone()], ..Results::default() });
        let met = |what| verdicts.iter().find(|verdict| verdict.what == what).unwrap().met;
        assert_eq!([met("requests"), met("% on the closest")], [Some(false); 2]);
        assert_eq!([met("copies"), met("× as fast as libp2p")], [Some(true), None]);
        assert!(verdicts.iter().all(|verdict| verdict.workload == "cold"));
        assert_eq!(verdicts[0].met_seeds, 1);

        case.runs[0].errors.push("get: 1 of 256 samples were not read back".into());
        let verdicts = evaluate_targets(&Results { cases: vec![case], ..Results::default() });
        assert!(verdicts.iter().all(|verdict| verdict.met == Some(false)));
    }
}
