//! `strew testnet run`.

use std::{
    io::{self, Write},
    process::{Command, ExitCode},
};

use indicatif::{DecimalBytes, HumanCount};
use serde::de::DeserializeOwned;
use strew_testnet::{Cost, Provenance, Report, Run, Slot, Strategy};

use super::commit::COMMIT;
use crate::bars::StageProgress;

pub(super) fn run_experiment(run: &Run, json: bool) -> anyhow::Result<ExitCode> {
    run.check_settings()?;
    run.outputs.check_writable()?;
    let progress = StageProgress::new();
    let report = Report { commit: COMMIT.into(), ..run.run_experiment(progress.create_watcher())? };
    drop(progress);
    if json {
        writeln!(io::stdout(), "{}", serde_json::to_string(&report)?)?;
    } else {
        print_report(run, &report, &mut io::stdout())?;
    }
    report.errors.iter().for_each(|error| eprintln!("error: {error}"));
    run.outputs.write_files(&report)?;
    Ok(if report.errors.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Runs `strew testnet` in a process of its own, so that it inherits no memory.
pub(super) fn run_in_new_process<T: DeserializeOwned>(arguments: &[String]) -> Result<T, String> {
    let (command, options) = arguments.split_at(1);
    let run = |program| {
        Command::new(program).arg("testnet").args(command).arg("--json").args(options).output()
    };
    let output = std::env::current_exe().and_then(run).map_err(|error| error.to_string())?;
    let describe =
        |_| format!("{}: {}", output.status, String::from_utf8_lossy(&output.stderr).trim());
    serde_json::from_slice(&output.stdout).map_err(describe)
}

fn print_report(run: &Run, report: &Report, out: &mut impl Write) -> io::Result<()> {
    let Report { network, key, warm, first, later_slots, .. } = report;
    let count = HumanCount;
    let nodes = match run.workload.strategy {
        Strategy::Libp2p => "libp2p nodes on loopback",
        _ if network.simulate => "simulated nodes",
        _ => "discv5 nodes on loopback",
    };
    let tables = format!("{:?}", network.tables).to_lowercase();
    writeln!(out, "network    {} {nodes}, {tables} tables", count(network.nodes as u64))?;
    writeln!(out, "source     {}", Provenance::new(&report.commit, network, &report.workload))?;
    if let Some(key) = key {
        writeln!(out, "file key   {key}")?;
    }
    if let Some(warm) = warm {
        writeln!(
            out,
            "warm-up    {} connections in {}",
            count(warm.open as u64),
            format_cost(&warm.cost)
        )?;
        if let Some(bytes) = warm.maintenance_bytes_per_node_hour {
            writeln!(out, "           refreshes cost each node {} an hour", DecimalBytes(bytes))?;
        }
    }
    print_slot(run, first, out)?;
    for (slot, number) in later_slots.iter().zip(2..) {
        writeln!(out, "\nslot       {number}")?;
        print_slot(run, slot, out)?;
    }
    Ok(())
}

fn print_slot(
    run: &Run,
    Slot { put, get, samplers }: &Slot,
    out: &mut impl Write,
) -> io::Result<()> {
    let count = HumanCount;
    // The replica count of a file differs between its root and its shards.
    let replicas = match run.workload.file {
        Some(_) => String::new(),
        None => format!(" × {}", run.workload.replicas),
    };
    let (samples, cost) = (count(put.samples), format_cost(&put.cost));
    writeln!(out, "put        {samples} samples{replicas} in {cost}")?;
    if let Some(floor) = put.floor_ms.filter(|floor| *floor > 0.0 && put.stored_copies > 0) {
        let ratio = put.cost.ms / floor;
        writeln!(out, "           {ratio:.2} × the {floor:.1} ms of bare requests to the owners")?;
    }
    writeln!(
        out,
        "placement  {} copies acknowledged, {} in the stores, {:.1}% on the closest nodes",
        count(put.acked_copies),
        count(put.stored_copies),
        (put.on_closest * 1000.0).floor() / 10.0,
    )?;
    if let Some(load) = &put.load {
        let [originator, median, busiest] =
            [load.originator, load.median, load.busiest].map(DecimalBytes);
        writeln!(
            out,
            "load       originator {originator}, median node {median}, busiest {busiest}"
        )?;
    }
    if let Some(s) = samplers {
        let [median, slowest] = [s.median_ms, s.slowest_ms]
            .map(|ms| ms.map_or("never".into(), |ms| format!("after {ms:.0} ms")));
        let (complete, count) = (s.complete, s.count);
        writeln!(
            out,
            "samplers   {complete} of {count} complete: half {median}, the last {slowest}"
        )?;
        writeln!(out, "           in {}", format_cost(&s.cost))?;
    }
    let (found, asked) = (count(get.found), count(get.asked));
    writeln!(out, "get        {found} of {asked} samples verified in {}", format_cost(&get.cost))
}

fn format_cost(cost: &Cost) -> String {
    let (requests, datagrams) = (HumanCount(cost.requests), HumanCount(cost.datagrams));
    let bytes = DecimalBytes(cost.bytes);
    format!("{:.1} ms: {requests} requests, {datagrams} datagrams, {bytes}", cost.ms)
}
