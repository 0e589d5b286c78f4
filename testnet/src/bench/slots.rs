//! The benchmark's slots: their cases, targets, table and chart.

use super::{
    cases::{ITERATIVE, RECURSIVE, Variant},
    results::{Case, Results},
    verdict::{
        Bound::{self, Always, AtLeast, AtMost},
        Verdict,
    },
};
use crate::{
    charts::{self, Axis, Series},
    slot::SlotReport,
};

const LIGHTHOUSE: Variant = ("gossipsub, Lighthouse", "--strategy gossipsub");
const SPEC: Variant = ("gossipsub, spec", "--strategy gossipsub --gossip spec");
const BATCH: Variant = ("gossipsub, best case", "--strategy gossipsub --batch-publish");

const GOSSIP_VARIANTS: &[Variant] = &[ITERATIVE, LIGHTHOUSE, SPEC, BATCH];
const HEADLINE: &str = "slot";

/// The name, the options of `strew testnet slot`, the strategies, the target for p99 in ms, and the memory of
/// a run in GB.
type SlotWorkload = (&'static str, &'static str, &'static [Variant], Option<f64>, u64);

pub(super) const SLOT_WORKLOADS: &[SlotWorkload] = &[
    (HEADLINE, "--blobs 21", GOSSIP_VARIANTS, Some(2000.0), 9),
    ("builders/200", "--origin-uplink-mbps 200", GOSSIP_VARIANTS, None, 9),
    ("builders/1000", "--origin-uplink-mbps 1000", GOSSIP_VARIANTS, None, 9),
    ("slot-faults", "--crash-before 0.2 --loss 0.03", &[ITERATIVE], Some(3000.0), 4),
    ("slot-faults/header", "--header-delay-ms 500", &[ITERATIVE], Some(2500.0), 4),
    ("slot-recursive", "--blobs 21", &[RECURSIVE], None, 4),
    ("slot-blobs", "--blobs 72", &[ITERATIVE], Some(5000.0), 5),
    ("slot-nodes", "--nodes 10000 --untuned", &[ITERATIVE], Some(3000.0), 20),
    ("pandas", "--workload pandas", &[ITERATIVE], Some(2000.0), 4),
];

/// A percentile that falls on an incomplete node is infinite.
pub(super) fn get_p99(report: &SlotReport) -> f64 {
    report.sampling.p99_ms.unwrap_or(f64::INFINITY)
}

pub(super) fn compute_complete_percent(report: &SlotReport) -> f64 {
    100.0 * report.sampling.completed as f64 / report.sampling.nodes as f64
}

impl Results {
    pub(super) fn evaluate_slot_targets(&self) -> Vec<Verdict> {
        let mut verdicts = Vec::new();
        for &(workload, _, variants, max_p99, _) in SLOT_WORKLOADS {
            let Some(case) = self.find_slot_case(workload, ITERATIVE) else { continue };
            let mut add_verdict = |what, bound: Bound, values| {
                verdicts.push(Verdict::new(
                    workload,
                    what,
                    bound,
                    values,
                    !case.failures.is_empty(),
                ));
            };
            let list_values =
                |get_value: fn(&SlotReport) -> f64| Some(case.runs.iter().map(get_value).collect());
            add_verdict("% complete", Always(100.0), list_values(compute_complete_percent));
            if let Some(max_ms) = max_p99 {
                add_verdict("p99, ms", AtMost(max_ms), list_values(get_p99));
            }
            if workload == "pandas" {
                add_verdict(
                    "last node, ms",
                    AtMost(4000.0),
                    list_values(|run| run.sampling.max_ms.unwrap_or(f64::INFINITY)),
                );
            }
            if variants.contains(&BATCH) {
                let compare_with = |baselines: &[Variant], get_value| {
                    self.compute_ratios(case, baselines, get_value)
                };
                let get_bytes = |run: &SlotReport| run.bytes.node_received_mean as f64;
                add_verdict(
                    "× sooner than gossipsub",
                    AtLeast(2.0),
                    compare_with(&[LIGHTHOUSE, SPEC], get_p99),
                );
                add_verdict(
                    "× fewer bytes than gossipsub",
                    AtLeast(2.0),
                    compare_with(&[LIGHTHOUSE, SPEC], get_bytes),
                );
                add_verdict(
                    "× sooner than its best case",
                    AtLeast(1.0),
                    compare_with(&[BATCH], get_p99),
                );
            }
        }
        verdicts
    }

    /// Renders the CDF of the time to sample as an SVG file.
    pub fn render_slot_chart(&self) -> Option<String> {
        let create_series = |case: &Case<SlotReport>| {
            let runs = Vec::from_iter(case.runs.iter().map(|run| &run.percentiles_ms));
            Series { name: case.strategy.into(), points: charts::compute_cdf(&runs) }
        };
        let series = Vec::from_iter(
            self.slots.iter().filter(|case| case.workload == HEADLINE).map(create_series),
        );
        let labels = ["time since the builder has its cells, ms", "% of nodes that have sampled"];
        let svg = charts::draw_lines(
            "21 blobs, 1,000 nodes, a builder with 50 Mbit/s",
            labels,
            &Axis::Linear,
            &series,
        )?;
        Some(charts::add_description(&svg, &self.describe_method()))
    }

    fn find_slot_case(&self, workload: &str, (strategy, _): Variant) -> Option<&Case<SlotReport>> {
        self.slots.iter().find(|case| (case.workload, case.strategy) == (workload, strategy))
    }

    /// For each seed, the lowest value of `baselines` divided by that of `case`.
    fn compute_ratios(
        &self,
        case: &Case<SlotReport>,
        baselines: &[Variant],
        get_value: fn(&SlotReport) -> f64,
    ) -> Option<Vec<f64>> {
        let find_baseline = |variant: &Variant| {
            self.find_slot_case(case.workload, *variant).filter(|case| case.failures.is_empty())
        };
        let baselines: Vec<_> = baselines.iter().map(find_baseline).collect::<Option<_>>()?;
        let compute_ratio = |(seed, run)| {
            let values = baselines.iter().map(|baseline| get_value(&baseline.runs[seed]));
            values.fold(f64::INFINITY, f64::min) / get_value(run)
        };
        Some(case.runs.iter().enumerate().map(compute_ratio).collect())
    }
}

#[cfg(test)]
mod tests {
    use clap::{Args, Command, FromArgMatches};

    use super::*;
    use crate::slot::SlotRun;

    #[test]
    fn every_case_parses_as_valid_slot_command() {
        for (_, options, variants, ..) in SLOT_WORKLOADS {
            for (_, variant) in *variants {
                let command = SlotRun::augment_args(Command::new("slot").no_binary_name(true));
                let matches = command
                    .try_get_matches_from(format!("{options} {variant}").split_whitespace())
                    .unwrap();
                SlotRun::from_arg_matches(&matches).unwrap().build_spec().unwrap();
            }
        }
    }
}
