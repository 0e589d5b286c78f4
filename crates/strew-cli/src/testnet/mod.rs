//! `strew testnet`.

mod bench;
mod commit;
mod disk;
mod run;
mod slot;
mod sweep;
mod up;

use std::{path::PathBuf, process::ExitCode};

use clap::Subcommand;
use strew_testnet::{Run, Spec, bench::Bench, sweep::Sweep};

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Start a network, put, read back from another node, report, and stop
    Run {
        /// Print the report as one JSON object
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        run: Box<Run>,
    },
    /// Run an Ethereum slot, in which a builder publishes a block and every other node samples it
    Slot(Box<slot::SlotCommand>),
    /// Time a file and single puts on five node processes with disks
    Disk(disk::DiskCommand),
    /// Keep a network running, with RPC on a few of its nodes
    #[command(mut_args(up::hide_inapplicable_flag))]
    Up {
        /// Print the bootnodes and the RPC addresses as one JSON object
        #[arg(long)]
        json: bool,
        /// On exit, write a row for each node; datagrams then go through the relay
        #[arg(long, value_name = "FILE")]
        csv: Option<PathBuf>,
        #[command(flatten)]
        network: Box<Spec>,
    },
    /// Vary one flag of `run` over values, strategies and seeds, and write a CSV and charts
    Sweep(Sweep),
    /// Run every workload over several seeds, and write tables, JSON and charts
    Bench {
        /// Where to write results.json, report.html and the SVG charts
        #[arg(long, default_value = "strew-bench", value_name = "DIR")]
        out: PathBuf,
        /// Print the results as JSON, in place of tables
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        bench: Bench,
    },
}

impl Command {
    pub(crate) fn run_command(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Run { json, run } => run::run_experiment(&run, json),
            Self::Slot(command) => slot::run_slot(*command),
            Self::Disk(command) => disk::run_disk_benchmark(command),
            Self::Up { json, csv, network } => up::run_network(*network, csv, json),
            Self::Sweep(sweep) => sweep::run_sweep(&sweep),
            Self::Bench { out, json, bench } => bench::run_benchmarks(&bench, &out, json),
        }
    }
}
