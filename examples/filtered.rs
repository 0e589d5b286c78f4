//! A host with discv5's packet filter at its default limits advertises its maximum packet rate.
//! Peers stay within that rate, so the host receives its samples and bans no peer.
//!
//! discv5's ban list is global to the process, so the host runs in a child process.
//!
//!     cargo run --example filtered

mod common;

use std::{
    env,
    io::{BufRead, BufReader},
    num::NonZeroU16,
    process::{Command, Stdio},
};

use anyhow::{Context, Result, anyhow, ensure};
use strew::{Config, Node, Peer, PutOptions};
use strew_testnet::{Spec, Testnet, samples};

/// The filter bans a node that sends more packets than this in a second.
const RATE: Option<NonZeroU16> = NonZeroU16::new(8);

/// Prints the host's ENR, and runs until stdin closes.
#[tokio::main]
async fn run_host() -> Result<()> {
    let discv5 = common::start_discv5(None, |config| _ = config.enable_packet_filter()).await?;
    let mut events = discv5.event_stream().await.map_err(|error| anyhow!("{error}"))?;
    let node = Node::attach(discv5, Config { rate: RATE, ..Config::default() })?;
    println!("{}", node.local());
    tokio::spawn(async move {
        while let Some(event) = events.recv().await {
            node.handle_event(event);
        }
    });
    tokio::task::spawn_blocking(|| std::io::stdin().lines().count()).await?;
    Ok(())
}

/// Three nodes put concurrently with 4 replicas, so the host must store all their samples.
#[tokio::main]
async fn run_senders(host: Peer) -> Result<()> {
    let net = Testnet::start(&Spec::real(3, 1)).await?;
    let options = PutOptions { replicas: 4.try_into()?, ..PutOptions::default() };
    let put = async |index| {
        let node = net.node(index);
        node.add_peers([host.clone()]);
        node.put(samples(20, 1000, index as u64), &options).await
    };
    let reports = futures::future::try_join_all((0..3).map(put)).await?;

    // A ban lasts an hour, so a sender that is still served has never been banned.
    for index in 0..3 {
        net.node(index).put([format!("once more from {index}")], &options).await?;
    }
    let copies =
        reports.iter().flat_map(|report| &report.samples).flat_map(|sample| sample.copies());
    let stored_count = copies.filter(|copy| copy.node == *host.id()).count();
    ensure!(stored_count == 60, "the host holds {stored_count} of 60 samples");
    println!("the filtered host took 60 samples from three senders, and still serves them all");
    Ok(())
}

fn main() -> Result<()> {
    if env::args().any(|argument| argument == "host") {
        return run_host();
    }
    let mut command = Command::new(env::current_exe()?);
    let mut child = command.arg("host").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let enr = BufReader::new(child.stdout.take().context("no output")?)
        .lines()
        .next()
        .context("no ENR")??;
    let result = run_senders(enr.parse()?);
    drop(child.stdin.take());
    ensure!(child.wait()?.success(), "the host has failed");
    result
}
