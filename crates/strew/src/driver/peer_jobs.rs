//! Runs the jobs that involve other nodes or their records.

use bytes::Bytes;
use strew_wire::{Link, LinkError, Peer};

use crate::protocol::job::{JobResult, PeerJob};

/// `link` is `None` once the node has been dropped.
pub(super) async fn run_peer_job(job: PeerJob, link: Option<Link>, network: u32) -> JobResult {
    let Some(link) = link else { return JobResult::Response(Err(LinkError::Stopped)) };
    match job {
        PeerJob::VerifyRecords(records) => {
            let verify = |record: Bytes| {
                let peer = Peer::parse(&record).ok().filter(Peer::verify);
                (record, peer)
            };
            JobResult::Records(records.into_iter().map(verify).collect())
        }
        PeerJob::ReadRoutingTable(known) => JobResult::HostPeers(
            link.transport().table(&|id, seq| known.get(id).is_none_or(|known| *known < seq)),
        ),
        PeerJob::Discover(target) => {
            let peers = link.transport().discover(target, network).await;
            JobResult::HostPeers(peers.into_iter().map(|peer| (peer, false)).collect())
        }
        PeerJob::ProbeAddress(node, address) => {
            JobResult::Reached(link.transport().probe_address(node, address).await.ok())
        }
        PeerJob::UpdateRecord(update) => {
            let transport = link.transport();
            let result = update.map_or_else(
                || transport.withdraw_entry(),
                |(address, entry)| {
                    address.inspect(|address| transport.set_address(*address));
                    transport.advertise(entry)
                },
            );
            result.unwrap_or_else(|error| tracing::error!(%error, "cannot update the ENR"));
            transport.flush_updates().await;
            JobResult::LocalPeer(transport.local())
        }
        PeerJob::Sleep(duration) => {
            drop(link);
            tokio::time::sleep(duration).await;
            JobResult::Slept
        }
        PeerJob::SendRequest(to, request) => {
            let request = request.map(|request| request.encode()).unwrap_or_default();
            JobResult::Response(link.request(&to, request).await)
        }
    }
}
