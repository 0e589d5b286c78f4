//! Transfers over links with a rate, on virtual time.

use std::{num::NonZeroU64, time::Duration};

use bytes::Bytes;
use strew_sim::{AccessLink, Network};
use strew_wire::{
    LinkConfig, LinkError, Response,
    budget::{REQUEST_CHUNK, RESPONSE_CHUNK, RUN},
};
use tokio::time::Instant;

use crate::harness::*;

/// A full datagram with its IP and UDP headers.
const PACKET_BITS: f64 = 1308.0 * 8.0;

const PEER_COUNT: usize = 40;

/// Creates a node that responds to a one-byte request with a run of full packets, and to any other
/// with one byte.
fn create_node(network: &Network, config: LinkConfig) -> TestNode {
    TestNode::with_config(network, config, |_, request| {
        Ok(Response::Whole(generate_bytes(if request.len() == 1 {
            RUN * RESPONSE_CHUNK
        } else {
            1
        })))
    })
}

/// Transfers `run_count` runs of packets in equal shares to or from `peers`. Returns the useful bits
/// per second, and the requests per useful packet.
async fn measure_transfer(
    network: &Network,
    node: &TestNode,
    peers: &[TestNode],
    is_upload: bool,
    run_count: usize,
) -> (f64, f64) {
    for peer in peers {
        node.send_request(peer, "").await.unwrap();
    }
    let (mut flow, start, requests) =
        (node.link.open_flow(), Instant::now(), network.get_traffic().requests);
    let (request, expected_size) = match is_upload {
        true => (generate_bytes(RUN * REQUEST_CHUNK), 0),
        false => (Bytes::from("?"), RUN * RESPONSE_CHUNK),
    };
    for (index, peer) in peers.iter().cycle().take(run_count).enumerate() {
        flow.send(index, &peer.get_peer(), request.clone(), expected_size);
    }
    assert!(collect_results(&mut flow, run_count).await.iter().all(Result::is_ok));
    let packet_count = (run_count * RUN) as f64;
    let request_count = (network.get_traffic().requests - requests) as f64;
    (packet_count * PACKET_BITS / start.elapsed().as_secs_f64(), request_count / packet_count)
}

fn create_peers(network: &Network) -> Vec<TestNode> {
    (0..PEER_COUNT).map(|_| create_node(network, LinkConfig::default())).collect()
}

#[tokio::test(start_paused = true)]
async fn transfer_fills_access_link_with_few_retransmissions() {
    let mut misses = Vec::new();
    for (bps, run_count) in [(0.5e6, 1000), (5e6, 1000), (50e6, 3000)] {
        for (queue_ms, is_upload) in [(20, true), (20, false), (1000, true), (1000, false)] {
            let network = Network::new(1, create_wan_conditions());
            let (node, peers) =
                (create_node(&network, LinkConfig::default()), create_peers(&network));
            let (uplink_bps, downlink_bps, max_queue_delay) =
                (Some(bps), Some(bps), Duration::from_millis(queue_ms));
            let access =
                AccessLink { uplink_bps, downlink_bps, max_queue_delay, ..AccessLink::default() };
            network.lock_links().set_access_link(node.get_peer().id(), access);
            let (rate, request_ratio) =
                measure_transfer(&network, &node, &peers, is_upload, run_count).await;
            let case = format!("{bps} bit/s, {queue_ms} ms, upload: {is_upload}");
            println!(
                "{case}: {:.3} of the link, {request_ratio:.3} requests per packet",
                rate / bps
            );
            misses.extend((rate < 0.85 * bps || request_ratio >= 1.05).then_some(case));
        }
    }
    assert!(misses.is_empty(), "{misses:?}");
}

#[tokio::test(start_paused = true)]
async fn rate_limits_apply_to_requests_and_to_responses() {
    let limit = NonZeroU64::new(250_000);
    for (is_requester_limited, is_upload) in
        [(true, true), (true, false), (false, true), (false, false)]
    {
        let (network, unlimited) =
            (Network::new(1, create_wan_conditions()), LinkConfig::default());
        let limited = match is_requester_limited == is_upload {
            true => LinkConfig { max_upload_rate: limit, ..LinkConfig::default() },
            false => LinkConfig { max_download_rate: limit, ..LinkConfig::default() },
        };
        let configs =
            if is_requester_limited { [limited, unlimited] } else { [unlimited, limited] };
        let [node, peer] = configs.map(|config| create_node(&network, config));
        let (rate, _) = measure_transfer(&network, &node, &[peer], is_upload, 200).await;
        assert!((1.6e6..2.02e6).contains(&rate), "{is_requester_limited}, {is_upload}: {rate}");
    }
}

#[tokio::test(start_paused = true)]
async fn request_fails_if_path_drops_full_packets() {
    let network = Network::new(1, create_wan_conditions());
    let (a, b) = create_connected_pair(&network).await;
    let access = AccessLink { max_payload_size: Some(1200), ..AccessLink::default() };
    network.lock_links().set_access_link(b.get_peer().id(), access);
    let request = a.send_request(&b, generate_bytes(5 * REQUEST_CHUNK));
    let result = tokio::time::timeout(Duration::from_secs(30), request).await.unwrap();
    assert!(matches!(result, Err(LinkError::Timeout | LinkError::Offline)), "{result:?}");
}
