//! The settings of one experiment, and their validation.

use clap::Args;
use tokio::runtime::{Builder, Runtime};

use crate::{
    error::Error,
    outputs::Outputs,
    report::{Report, Rows, Slot, WarmUpMetrics},
    spec::{Spec, Tables},
    strategy_options::{Recursion, Strategy},
    workload::Workload,
};

/// The maximum number of forwarded samples with `--forward every`.
const MAX_FORWARDS: u64 = 10_000_000;

/// One experiment.
#[derive(Clone, Debug, Args)]
#[group(skip)]
pub struct Run {
    /// The workload settings.
    #[command(flatten)]
    pub workload: Workload,
    /// The network settings.
    #[command(flatten)]
    pub network: Spec,
    /// The files to write besides the report.
    #[command(flatten)]
    pub outputs: Outputs,
}

/// Creates a runtime for `spec`, with a paused clock if `spec.simulate` is set.
pub(crate) fn create_runtime(spec: &Spec) -> std::io::Result<Runtime> {
    match spec.simulate {
        true => Builder::new_current_thread().enable_time().start_paused(true).build(),
        false => Builder::new_multi_thread().enable_all().build(),
    }
}

impl Run {
    /// An experiment that writes no files.
    pub fn new(network: Spec, workload: Workload) -> Self {
        Self { workload, network, outputs: Outputs::default() }
    }

    /// Rejects settings that are out of range, that conflict, or that would have no effect.
    pub fn check_settings(&self) -> Result<(), Error> {
        let Self { network, workload, outputs } = self;
        network.check_settings()?;
        let (sample_count, strategy) = (workload.check_settings()?, workload.strategy);
        if let Some(flag) = network.find_post_put_flag().filter(|_| workload.slots.get() > 1) {
            return Err(Error::Settings(format!(
                "{flag} stops the originator, so --slots must be 1"
            )));
        }
        let is_plain_loopback = !network.simulate
            && !network.is_relayed()
            && network.count_honest() == network.nodes
            && network.find_put_dependent_flag().is_none()
            && network.tables != Tables::Joined;
        let path_count = workload.recursion.count_max_paths(network.nodes) as u64;
        let defaults = Workload::new_generated(1, 1);
        let live_count = network.count_honest() - network.count_share(network.crash_before);
        Error::check_conflicts(&[
            (
                strategy == Strategy::Libp2p && !cfg!(feature = "libp2p"),
                "this build has no libp2p; build it with `--features libp2p`",
            ),
            (
                strategy == Strategy::Libp2p
                    && (!is_plain_loopback
                        || workload.samplers > 0
                        || workload.batch.is_some()
                        || *outputs != Outputs::default()),
                "libp2p runs over TCP, which the datagram link model cannot carry: it takes no link or fault flags, \
                 --simulate, --tables joined, --samplers, --batch or output files",
            ),
            (
                strategy == Strategy::Recursive
                    && path_count > 1
                    && sample_count.saturating_mul(path_count) > MAX_FORWARDS,
                "forwarding every copy multiplies them at each hop, to over 10 million here; \
                 use fewer nodes or samples, a smaller fanout, or `--forward first`",
            ),
            (
                strategy != Strategy::Iterative && (network.liars > 0.0 || network.sybils > 0),
                "--liars and --sybils speak only the iterative strategy",
            ),
            (
                strategy == Strategy::PerKey && network.simulate,
                "per-key takes discv5's lookup, so not --simulate",
            ),
            (strategy != Strategy::PerKey && workload.narrow, "--narrow needs --strategy per-key"),
            (
                strategy != Strategy::Recursive && workload.recursion != Recursion::default(),
                "--replication, --fanout and --forward need --strategy recursive",
            ),
            (
                strategy != Strategy::Iterative
                    && (workload.keys, workload.answers) != (defaults.keys, defaults.answers),
                "--keys and --answers need --strategy iterative",
            ),
            (
                matches!(strategy, Strategy::PerKey | Strategy::Libp2p)
                    && workload.grouping != defaults.grouping,
                "--grouping needs --strategy iterative or recursive",
            ),
            (
                workload.slots.get() == 1 && workload.slot_ms != defaults.slot_ms,
                "--slot-ms needs --slots above 1",
            ),
            (
                workload.samplers.saturating_add(2) > live_count,
                "--samplers must leave two live participants, to put and to read",
            ),
            (
                outputs.samplers_csv.is_some() && workload.samplers == 0,
                "--samplers-csv needs --samplers",
            ),
        ])
    }

    /// A report with this run's settings. There is at least one slot.
    pub(crate) fn create_report(
        &self,
        warm: Option<WarmUpMetrics>,
        mut slots: Vec<Slot>,
        errors: Vec<String>,
    ) -> Report {
        Report {
            commit: String::new(),
            network: self.network.clone(),
            workload: self.workload.convert_to_json(),
            key: None,
            warm,
            first: slots.remove(0),
            later_slots: slots,
            repair: None,
            errors,
            rows: Rows::default(),
        }
    }
}
