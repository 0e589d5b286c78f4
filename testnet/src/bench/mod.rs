//! Runs all workloads over several seeds, and evaluates the results against their targets.

mod cases;
mod disk;
mod page;
mod republish;
mod results;
mod slots;
mod tables;
mod targets;
mod verdict;

use std::{env, fs, num::NonZeroU8};

use cases::{FILE, FILE_BYTES, REPUBLISH, WORKLOADS, get_family};
use clap::{Args, builder::PossibleValuesParser};
use disk::DISK;
pub use disk::DiskReport;
pub use republish::{Packets, RepublishCase};
pub use results::{Case, Results};
use serde::de::DeserializeOwned;
use slots::SLOT_WORKLOADS;
use strew::republish::Mode;
use sysinfo::{CpuRefreshKind, RefreshKind, System};
use tempfile::{NamedTempFile, TempPath};
pub use verdict::Verdict;

use crate::{
    error::Error,
    jobs::{Watcher, count_parallel_puts, count_parallel_simulations, run_jobs},
    workload::samples,
};

/// Runs `strew testnet` with these arguments, and returns its JSON or an error message.
pub type Runner<'a> = dyn Fn(&[String]) -> Result<serde_json::Value, String> + Sync + 'a;

/// Which workloads to run.
#[derive(Clone, Debug, Args)]
#[group(skip)]
pub struct Bench {
    /// Run each case with the seeds from 1 to this
    #[arg(long, default_value = "5", value_name = "N")]
    pub seeds: NonZeroU8,
    /// Run only these workloads [default: all]
    #[arg(long, value_delimiter = ',', value_name = "NAMES", value_parser = create_family_parser())]
    pub only: Vec<String>,
}

fn create_family_parser() -> PossibleValuesParser {
    let mut names: Vec<_> =
        (SLOT_WORKLOADS.iter().map(|w| w.0).chain(WORKLOADS.iter().map(|w| w.name)))
            .map(get_family)
            .chain([DISK, REPUBLISH])
            .collect();
    names.dedup();
    PossibleValuesParser::new(names)
}

impl Bench {
    /// Calls `run` with each case's arguments of `strew testnet`. `run` should start a new process, so
    /// that no run inherits another's memory, and return its JSON.
    pub fn run_benchmarks(
        &self,
        commit: &str,
        run: &Runner,
        watcher: &Watcher,
    ) -> Result<Results, Error> {
        let is_selected =
            |name| self.only.is_empty() || self.only.iter().any(|only| only == get_family(name));
        let seeds = Vec::from_iter(1..=u64::from(self.seeds.get()));
        let file = write_input_file()?;
        let run = &move |arguments: &[String]| {
            let insert_path = |word: &String| {
                if word == FILE { file.display().to_string() } else { word.clone() }
            };
            run(&Vec::from_iter(arguments.iter().map(insert_path)))
        };
        let mut results = Results {
            commit: commit.into(),
            machine: describe_machine(),
            seeds: self.seeds.get(),
            ..Results::default()
        };
        for &(workload, options, variants, _, gigabytes) in
            SLOT_WORKLOADS.iter().filter(|w| is_selected(w.0))
        {
            let create_case = |(strategy, variant): &cases::Variant| {
                Case::new(workload, strategy, format!("{options} {variant}").trim().into())
            };
            let mut cases = Vec::from_iter(variants.iter().map(create_case));
            let thread_count = count_parallel_simulations(gigabytes);
            run_cases("slot", &mut cases, &seeds, thread_count, run, watcher);
            results.slots.extend(cases);
        }
        for workload in WORKLOADS.iter().filter(|workload| is_selected(workload.name)) {
            let is_built = |(_, options): &&cases::Variant| {
                cfg!(feature = "libp2p") || !options.contains("libp2p")
            };
            let mut cases: Vec<_> = (workload.variants.iter().filter(is_built))
                .map(|variant| {
                    Case::new(workload.name, variant.0, workload.build_arguments(*variant))
                })
                .collect();
            let thread_count = count_parallel_puts(workload.is_simulated());
            run_cases("run", &mut cases, &seeds, thread_count, run, watcher);
            results.cases.extend(cases);
        }
        if is_selected(DISK) {
            results.disk.push(Case::new(DISK, cases::ITERATIVE.0, "--file-size 200MB".into()));
            run_cases(DISK, &mut results.disk, &seeds, 1, run, watcher);
        }
        let networks = [500, 10_000].into_iter().filter(|_| is_selected(REPUBLISH));
        for (nodes, mode) in networks.flat_map(|n| [(n, Mode::PerRecord), (n, Mode::PerRegion)]) {
            let runs = run_jobs(&seeds, REPUBLISH, count_parallel_puts(true), watcher, |seed| {
                republish::measure_packets(nodes, mode, *seed)
            });
            let (per_region, runs) =
                (mode == Mode::PerRegion, runs.into_iter().collect::<Result<_, _>>()?);
            results.republish.push(RepublishCase { nodes, per_region, runs });
        }
        results.targets =
            [results.evaluate_slot_targets(), targets::evaluate_targets(&results)].concat();
        for case in &results.disk {
            results
                .targets
                .extend(disk::evaluate_disk_targets(&case.runs, !case.failures.is_empty()));
        }
        Ok(results)
    }
}

/// Strategies alternate, so that a drift of the machine's speed affects all of them equally.
fn run_cases<R: DeserializeOwned + Send>(
    command: &str,
    cases: &mut [Case<R>],
    seeds: &[u64],
    thread_count: usize,
    run: &Runner,
    watcher: &Watcher,
) {
    let list_jobs =
        |seed| cases.iter().map(move |case| format!("{command} {} --seed {seed}", case.options));
    let jobs = Vec::from_iter(seeds.iter().flat_map(list_jobs));
    let reports = run_jobs(&jobs, cases[0].workload, thread_count, watcher, |job| {
        let json = run(&Vec::from_iter(job.split(' ').map(String::from)))?;
        serde_json::from_value(json).map_err(|error| error.to_string())
    });
    for (report, index) in reports.into_iter().zip((0..cases.len()).cycle()) {
        cases[index].add_run(report);
    }
}

fn write_input_file() -> Result<TempPath, Error> {
    let write = || {
        let path = NamedTempFile::new()?.into_temp_path();
        fs::write(&path, samples(1, FILE_BYTES, 1).remove(0)).map(|()| path)
    };
    write().map_err(|error| Error::File(env::temp_dir(), error))
}

fn describe_machine() -> String {
    let system =
        System::new_with_specifics(RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing()));
    let cpus = system.as_ref().map_or(&[][..], System::cpus);
    let brand = cpus.first().map_or("", |cpu| cpu.brand().trim());
    let build = if cfg!(debug_assertions) { "debug" } else { "release" };
    format!("{} cores of {brand}, {}, {build} build", cpus.len(), std::env::consts::OS)
}
