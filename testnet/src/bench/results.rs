//! The results of a benchmark.

use serde::Serialize;

use super::{cases::Variant, disk::DiskReport, republish::RepublishCase, verdict::Verdict};
use crate::{
    report::{Report, Slot},
    slot::SlotReport,
    statistics::MedianRange,
};

/// The results of a benchmark.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Results {
    /// The commit that the program was built from.
    pub commit: String,
    /// A description of the CPU, the operating system and the build profile.
    pub machine: String,
    /// The number of seeds that each case ran with.
    pub seeds: u8,
    /// The targets of the workloads that ran.
    pub targets: Vec<Verdict>,
    /// Each workload under each strategy.
    pub cases: Vec<Case>,
    /// Each slot under each strategy.
    pub slots: Vec<Case<SlotReport>>,
    /// The nodes with disks, if that workload has run.
    pub disk: Vec<Case<DiskReport>>,
    /// The cost of provider records.
    pub republish: Vec<RepublishCase>,
}

/// One workload under one strategy.
#[derive(Clone, Debug, Serialize)]
pub struct Case<R = Report> {
    /// The name of the workload.
    pub workload: &'static str,
    /// The name of the strategy.
    pub strategy: &'static str,
    /// The options of its `strew testnet` command, without `--seed`.
    pub options: String,
    /// The report of each run that produced one.
    pub runs: Vec<R>,
    /// The error message of each run that produced no report.
    pub failures: Vec<String>,
}

impl Results {
    /// The workload, the strategy and the error of each run that has produced no report.
    pub fn list_failures(&self) -> impl Iterator<Item = [&str; 3]> {
        let slots = self.slots.iter().flat_map(Case::list_failures);
        let cases = self.cases.iter().flat_map(Case::list_failures);
        slots.chain(cases).chain(self.disk.iter().flat_map(Case::list_failures))
    }

    pub(super) fn find_case(&self, workload: &str, (strategy, _): Variant) -> Option<&Case> {
        self.cases.iter().find(|case| (case.workload, case.strategy) == (workload, strategy))
    }

    /// The cases of `workload` that have at least one report.
    pub(super) fn list_cases<'a>(&'a self, workload: &'a str) -> impl Iterator<Item = &'a Case> {
        self.cases.iter().filter(move |case| case.workload == workload && !case.runs.is_empty())
    }
}

impl<R> Case<R> {
    pub(super) fn new(workload: &'static str, strategy: &'static str, options: String) -> Self {
        Self { workload, strategy, options, runs: Vec::new(), failures: Vec::new() }
    }

    fn list_failures(&self) -> impl Iterator<Item = [&str; 3]> {
        self.failures.iter().map(|error| [self.workload, self.strategy, error])
    }

    pub(super) fn add_run(&mut self, run: Result<R, String>) {
        match run {
            Ok(report) => self.runs.push(report),
            Err(message) => self.failures.push(message),
        }
    }
}

impl Case {
    pub(super) fn is_error_free(&self) -> bool {
        self.failures.is_empty() && self.runs.iter().all(|run| run.errors.is_empty())
    }

    /// False for per-key, whose FINDNODEs are not TALK_REQs and are missing from its counts.
    pub(super) fn has_request_counts(&self) -> bool {
        !self.options.contains("per-key")
    }

    pub(super) fn summarize_metric(
        &self,
        get_metric: impl Fn(&Slot) -> Option<f64>,
    ) -> Option<MedianRange> {
        MedianRange::from_values(
            self.runs.iter().map(|run| get_metric(&run.first)).collect::<Option<_>>()?,
        )
    }

    /// The run whose put took the median time.
    pub(super) fn find_median_slot(&self) -> Option<&Slot> {
        let mut slots: Vec<_> = self.runs.iter().map(|run| &run.first).collect();
        slots.sort_by(|a, b| a.put.cost.ms.total_cmp(&b.put.cost.ms));
        slots.get(slots.len() / 2).copied()
    }
}
