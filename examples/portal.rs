//! A Portal-style host keeps its own `Discv5`, event loop, TALK protocol and `utp` socket, which
//! keep working while strew puts 18 MB through the same service.
//!
//!     cargo run --release --example portal

mod common;

use std::{
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, ensure};
use discv5::{Discv5, Enr, Event, IpMode, NodeContact};
use strew::{Config, Node, PutOptions, async_trait};
use strew_testnet::{Spec, Testnet, samples};
use tokio::{sync::mpsc, time::sleep};
use tokio_util::sync::CancellationToken;
use utp_rs::{conn::ConnectionConfig, peer::Peer, socket::UtpSocket, udp::AsyncUdpSocket};

/// The id of Portal's history network.
const HISTORY: &[u8] = &[0x50, 0x00];
const UTP: &[u8] = b"utp";

struct Host {
    discv5: Arc<Discv5>,
    node: Node,
    utp: UtpSocket<std::net::SocketAddr>,
    partner: Enr,
}

impl Host {
    /// The host uses its own protocols with a single `partner`, which keeps the example short.
    async fn start(discv5: Arc<Discv5>, partner: Enr) -> Result<Self> {
        let mut events = discv5.event_stream().await.map_err(|error| anyhow!("{error}"))?;
        let node = Node::attach(discv5.clone(), Config::default())?;
        let (strew, (packets, inbound_packets)) =
            (node.create_event_handler(), mpsc::channel(1024));
        tokio::spawn(async move {
            while let Some(event) = events.recv().await {
                let Some(Event::TalkRequest(request)) = strew.handle_event(event) else { continue };
                let body = request.body().to_vec();
                match request.protocol() {
                    HISTORY => _ = request.respond(body),
                    UTP => _ = packets.try_send(body),
                    _ => {}
                }
            }
        });
        let contact = create_contact(&partner)?;
        let utp =
            UtpSocket::with_socket(Tunnel { discv5: discv5.clone(), contact, inbound_packets });
        Ok(Self { discv5, node, utp, partner })
    }

    /// Sends PINGs and TALK requests until `stop` is cancelled, and returns the sorted round-trip
    /// times of the PINGs.
    async fn send_host_requests(&self, stop: &CancellationToken) -> Result<Vec<Duration>> {
        let mut pings = Vec::new();
        while !stop.is_cancelled() {
            let start = Instant::now();
            self.discv5
                .send_ping(self.partner.clone())
                .await
                .map_err(|error| anyhow!("PING: {error}"))?;
            pings.push(start.elapsed());
            let echo = self.discv5.talk_req(
                create_contact(&self.partner)?,
                HISTORY.into(),
                b"hello".into(),
            );
            ensure!(
                echo.await.map_err(|error| anyhow!("TALK: {error}"))? == b"hello",
                "a request was dropped"
            );
            sleep(Duration::from_millis(5)).await;
        }
        pings.sort_unstable();
        Ok(pings)
    }
}

fn create_contact(enr: &Enr) -> Result<NodeContact> {
    NodeContact::try_from_enr(enr.clone(), IpMode::Ip4).ok().context("no address")
}

/// The host's uTP packets, in TALK requests.
struct Tunnel {
    discv5: Arc<Discv5>,
    contact: NodeContact,
    inbound_packets: mpsc::Receiver<Vec<u8>>,
}

#[async_trait]
impl AsyncUdpSocket<std::net::SocketAddr> for Tunnel {
    async fn send_to(
        &mut self,
        packet: &[u8],
        _: &Peer<std::net::SocketAddr>,
    ) -> io::Result<usize> {
        tokio::spawn(self.discv5.talk_req(self.contact.clone(), UTP.into(), packet.into()));
        Ok(packet.len())
    }

    async fn recv_from(
        &mut self,
        buffer: &mut [u8],
    ) -> io::Result<(usize, Peer<std::net::SocketAddr>)> {
        let packet = self.inbound_packets.recv().await.ok_or(io::ErrorKind::BrokenPipe)?;
        buffer[..packet.len()].copy_from_slice(&packet);
        Ok((packet.len(), Peer::new(self.contact.socket_addr())))
    }
}

/// Sends `content` over the hosts' own uTP sockets.
async fn transfer_over_utp(from: &Host, to: &Host, content: &[u8]) -> Result<()> {
    let send = async {
        let peer = Peer::new(create_contact(&from.partner)?.socket_addr());
        let mut stream = from.utp.connect(peer, ConnectionConfig::default()).await?;
        stream.write(content).await?;
        anyhow::Ok(stream.close().await?)
    };
    let mut received = Vec::new();
    let receive = async {
        Ok(to.utp.accept(ConnectionConfig::default()).await?.read_to_eof(&mut received).await?)
    };
    tokio::try_join!(send, receive)?;
    ensure!(received == content, "the received stream differs from `content`");
    Ok(())
}

/// Returns the maximum round-trip time of the PINGs.
#[tokio::main]
async fn run_example() -> Result<Duration> {
    let net = Testnet::start(&Spec::real(100, 1)).await?;
    let bootnode = net.hosts()[0].record().enr().cloned();
    let host_discv5 = common::start_discv5(bootnode.clone(), |_| ()).await?;
    let partner_discv5 = common::start_discv5(bootnode, |_| ()).await?;
    let host = Host::start(host_discv5.clone(), partner_discv5.local_enr()).await?;
    let partner = Host::start(partner_discv5, host_discv5.local_enr()).await?;
    tokio::join!(host.node.joined(), partner.node.joined());

    let (node, done) = (host.node.clone(), CancellationToken::new());
    let (values, guard) = (samples(32_768, 560, 1), done.clone().drop_guard());
    let put = tokio::spawn(async move {
        let _done = guard;
        node.put(values, &PutOptions::default()).await
    });
    let content = [7; 20_000];
    let (pings, ()) = tokio::try_join!(
        host.send_host_requests(&done),
        transfer_over_utp(&host, &partner, &content)
    )?;
    let (copies, max_rtt) = (put.await??.copies(), *pings.last().context("no PING")?);
    println!(
        "strew placed {copies} copies, beside a uTP stream and {} TALK requests of the host",
        pings.len()
    );
    println!(
        "the host's PINGs took {:.1?} at the median, and {max_rtt:.1?} at most",
        pings[pings.len() / 2]
    );
    Ok(max_rtt)
}

fn main() -> Result<()> {
    ensure!(run_example()? < Duration::from_millis(50), "a PING took over 50 ms");
    Ok(())
}

/// The 50 ms limit assumes an idle machine, so only `main` checks it.
#[test]
fn host_requests_succeed_during_bulk_put() -> Result<()> {
    run_example().map(drop)
}
