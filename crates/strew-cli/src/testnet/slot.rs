//! `strew testnet slot`.

use std::{
    io::{self, Write},
    path::PathBuf,
    process::ExitCode,
};

use clap::Args;
use indicatif::DecimalBytes;
use serde_json::json;
use strew_testnet::{
    Outputs, Provenance,
    slot::{GossipMetrics, SlotBytes, SlotReport, SlotRun, SlotSampling},
    write_csv,
};

use super::commit::COMMIT;

#[derive(Args)]
pub(crate) struct SlotCommand {
    /// Print the report as one JSON object
    #[arg(long)]
    json: bool,
    /// Write a row for each node
    #[arg(long, value_name = "FILE")]
    csv: Option<PathBuf>,
    /// Write a row for each sampler
    #[arg(long, value_name = "FILE")]
    samplers_csv: Option<PathBuf>,
    #[command(flatten)]
    run: SlotRun,
}

pub(super) fn run_slot(command: SlotCommand) -> anyhow::Result<ExitCode> {
    let SlotCommand { json, csv, samplers_csv, run } = command;
    let (spec, outputs) = (run.build_spec()?, Outputs { csv, samplers_csv, ..Outputs::default() });
    outputs.check_writable()?;
    let report = run.run_experiment()?;
    if json {
        writeln!(io::stdout(), "{}", serde_json::to_string(&report)?)?;
    } else {
        print_report(&report, &mut io::stdout())?;
    }
    let workload = json!({
        "workload": format!("{:?}", run.workload).to_lowercase(),
        "strategy": format!("{:?}", run.strategy).to_lowercase(),
        "gossip": run.gossip.map(|settings| format!("{settings:?}").to_lowercase()),
        "batch_publish": run.batch_publish,
        "blobs": run.blobs,
        "header_delay_ms": run.header_delay_ms,
        "withhold": run.withhold,
        "earlier_slots": run.earlier_slots,
    });
    let provenance = Provenance::new(COMMIT, &spec, &workload);
    outputs.csv.iter().try_for_each(|path| write_csv(path, &report.nodes, &provenance))?;
    outputs
        .samplers_csv
        .iter()
        .try_for_each(|path| write_csv(path, &report.samplers, &provenance))?;
    let is_complete = report.sampling.completed == report.sampling.nodes;
    Ok(if is_complete { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn print_report(report: &SlotReport, out: &mut impl Write) -> io::Result<()> {
    let SlotSampling { nodes, completed, p50_ms, p99_ms, max_ms } = report.sampling;
    let SlotBytes { builder_sent, node_received_mean, node_sent_mean, node_sent_max } =
        report.bytes;
    let [publish, p50, p99, max] = [report.publish_ms, p50_ms, p99_ms, max_ms]
        .map(|time| time.map_or("never".into(), |time| format!("{time:.0} ms")));
    let [builder, received, sent, max_sent, earlier, maintenance] = [
        builder_sent,
        node_received_mean,
        node_sent_mean,
        node_sent_max,
        report.earlier_slots_node_sent_mean,
        report.maintenance_node_sent_mean,
    ]
    .map(DecimalBytes);
    writeln!(
        out,
        "sampling   {completed} of {nodes} nodes complete: p50 {p50}, p99 {p99}, last {max}"
    )?;
    writeln!(out, "mean node  received {received} and sent {sent}; the busiest sent {max_sent}")?;
    if let Some(GossipMetrics { mean_mesh_size, dropped_messages, max_clock_lag_ms, .. }) =
        report.gossip
    {
        writeln!(out, "builder    sent {builder}")?;
        return writeln!(
            out,
            "gossipsub  meshes of {mean_mesh_size:.1} peers; {dropped_messages} messages dropped; timers up to {max_clock_lag_ms:.0} ms early"
        );
    }
    writeln!(out, "builder    sent {builder}; all replicas confirmed: {publish}")?;
    writeln!(
        out,
        "before     the mean node sent {earlier} in earlier slots, and {maintenance} in a refresh"
    )
}
