//! A host with Lighthouse's constraints: discv5 0.7 held by value, a packet filter that admits 10
//! packets a second, and a large ENR. strew binds a second port, and joins through the host's peers.
//! The cells of 21 blobs are then put there, and on hosts without those constraints.
//!
//!     cargo run --release --example lighthouse
//!
//! Each host has its own loopback address, as Linux provides them.

mod host;

use std::{
    net::{IpAddr, Ipv4Addr},
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow, ensure};
use discv5_0_7::{Discv5, enr::NodeId};
use futures::future::try_join_all;
use strew::{BindConfig, Bytes, Config, Node};
use strew_testnet::{Spec, Testnet};
use tokio::time::sleep;
use tracing_subscriber::{Layer, filter::Targets, layer::Context, prelude::*};

const HOST_COUNT: u8 = 10;
const CELL_COUNT: u32 = 21 * 128;
const ROUND_COUNT: u32 = 7;

/// The complete integration.
async fn start_node(discv5: &Discv5, ip: IpAddr) -> Result<Node> {
    let peers = discv5.table_entries_enr();
    let bootnodes = peers.iter().filter_map(|enr| enr.to_base64().parse().ok());
    let bind = BindConfig::new([(ip, 0).into()]).with_bootnodes(bootnodes);
    Ok(Node::bind(bind, Config::default()).await?)
}

static BAN_COUNT: AtomicUsize = AtomicUsize::new(0);

/// discv5 reports a ban only as a warning of its packet filter.
struct BanCounter;

impl<S: tracing::Subscriber> Layer<S> for BanCounter {
    fn on_event(&self, _: &tracing::Event<'_>, _: Context<'_, S>) {
        BAN_COUNT.fetch_add(1, Relaxed);
    }
}

/// The hosts start a second apart, since their own lookups count against the filter too.
async fn start_hosts() -> Result<(Vec<host::Discovery>, Vec<Node>)> {
    let (mut hosts, mut nodes) = (Vec::<host::Discovery>::new(), Vec::new());
    let get_ip = |index| Ipv4Addr::new(127, 0, index + 1, 1);
    for index in 0..HOST_COUNT {
        let bootnodes = hosts.iter().map(|host| host.discv5.local_enr()).collect();
        hosts.push(host::Discovery::start(get_ip(index), bootnodes).await?);
    }
    for (index, host) in (0..HOST_COUNT).zip(&hosts).rev() {
        run_lookup(&host.discv5).await?;
        let node = start_node(&host.discv5, get_ip(index).into()).await?;
        node.joined().await;
        nodes.push(node);
        sleep(Duration::from_secs(1)).await;
    }
    Ok((hosts, nodes))
}

/// Returns how many hosts a lookup of the host's own discv5 has found.
async fn run_lookup(discv5: &Discv5) -> Result<usize> {
    let enrs = discv5.find_node(NodeId::random()).await.map_err(|error| anyhow!("{error}"))?;
    Ok(enrs.iter().filter(|enr| enr.get_raw_rlp("eth2").is_some()).count())
}

/// Times a put of values of a cell's size, and reads them back on another node.
async fn time_put(nodes: &[Node], round: u32) -> Result<Duration> {
    let build_cell =
        |index: u32| Bytes::from((round * CELL_COUNT + index).to_le_bytes().repeat(537));
    let (cells, start) = (Vec::from_iter((0..CELL_COUNT).map(build_cell)), Instant::now());
    let report = nodes[0].put(cells.clone(), &Default::default()).await?;
    let elapsed = start.elapsed();
    let results = nodes[1].get(report.keys(), &Default::default()).await?;
    ensure!(
        results.iter().map(|result| result.value()).eq(cells.iter().map(Some)),
        "a cell differs"
    );
    Ok(elapsed)
}

#[tokio::main]
async fn main() -> Result<()> {
    let filter = Targets::new().with_target("discv5::socket::filter", tracing::Level::WARN);
    tracing_subscriber::registry().with(BanCounter.with_filter(filter)).try_init()?;
    let (hosts, nodes) = start_hosts().await?;
    let plain_hosts = Testnet::start(&Spec::real(HOST_COUNT.into(), 1)).await?;
    let plain_nodes = [plain_hosts.node(0), plain_hosts.node(1)];
    let is_connected = || nodes.iter().all(|node| node.peers().len() == nodes.len() - 1);
    for _ in (0..120).take_while(|_| !is_connected()) {
        sleep(Duration::from_millis(500)).await;
    }
    ensure!(is_connected(), "the nodes have not found each other");

    let (mut times, mut plain_times) = (Vec::new(), Vec::new());
    for (round, host) in (0..ROUND_COUNT).zip(&hosts) {
        let (time, found_count) =
            tokio::try_join!(time_put(&nodes, round), run_lookup(&host.discv5))?;
        ensure!(found_count > 0, "the lookup of host {round} has found no other host");
        times.push(time);
        plain_times.push(time_put(&plain_nodes, round).await?);
    }
    let next_hosts = hosts.iter().cycle().skip(1).map(|host| host.discv5.local_enr());
    let pings = hosts.iter().zip(next_hosts).map(|(host, enr)| host.discv5.send_ping(enr));
    try_join_all(pings).await.map_err(|error| anyhow!("a host does not respond: {error}"))?;
    ensure!(BAN_COUNT.load(Relaxed) == 0, "the hosts have banned a peer");

    let [time, plain_time] = [times, plain_times].map(|mut times| {
        times.sort_unstable();
        times[times.len() / 2]
    });
    println!("hosts with ENRs of {} B have banned no peer", hosts[0].discv5.local_enr().size());
    println!(
        "the median put of {CELL_COUNT} cells took {time:.0?}, and {plain_time:.0?} on plain hosts"
    );
    Ok(())
}

#[test]
fn example_succeeds() -> Result<()> {
    main()
}
