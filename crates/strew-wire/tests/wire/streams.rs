use std::{
    num::NonZeroU16,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use futures::future::join_all;
use strew_sim::{Conditions, Network, Packet};
use strew_wire::{
    Entry, LinkError, Protocol, Response, Transport,
    budget::{MAX_MESSAGE, MAX_RECORD, RESPONSE_CHUNK, compute_handshake_body_limit},
    packet::{Frame, Reply},
};
use tokio::time::sleep;

use crate::harness::{RTT, TestNode, create_wan_conditions, generate_bytes};

/// Creates a node that streams the number of bytes that the request gives in decimal.
fn create_stream_server(network: &Network) -> TestNode {
    TestNode::new(network, |_, request| {
        Ok(Response::Stream(generate_bytes(str::from_utf8(&request).unwrap().parse().unwrap())))
    })
}

async fn assert_fetch(from: &TestNode, to: &TestNode, len: usize) {
    assert!(from.send_request(to, len.to_string()).await == Ok(generate_bytes(len)), "{len} bytes");
}

/// Delivers the packets that satisfy `filter`, and returns a counter of `Pull` frames.
fn count_pulls(
    network: &Network,
    mut filter: impl FnMut(Packet<'_>) -> bool + Send + 'static,
) -> Arc<AtomicUsize> {
    let pull_count = Arc::new(AtomicUsize::new(0));
    let counter = pull_count.clone();
    network.set_filter(move |packet| {
        let is_frame = packet.protocol == Protocol::Frames && !packet.is_response;
        let is_pull = is_frame && matches!(Frame::decode(packet.body), Ok(Frame::Pull(_)));
        counter.fetch_add(is_pull.into(), Relaxed);
        assert!(
            is_frame
                || packet.is_response
                || packet.body.len() <= compute_handshake_body_limit(MAX_RECORD)
        );
        filter(packet)
    });
    pull_count
}

fn is_utp(packet: Packet<'_>) -> bool {
    packet.protocol == Protocol::Utp && !packet.is_response
}

#[tokio::test(start_paused = true)]
async fn multi_packet_responses_use_utp_and_close_their_streams() {
    let network = Network::new(1, create_wan_conditions());
    let (a, b, pull_count) = (
        TestNode::new_echo(&network),
        create_stream_server(&network),
        count_pulls(&network, |_| true),
    );
    assert_fetch(&a, &b, RESPONSE_CHUNK).await;
    assert_eq!(network.get_traffic().requests, 1);
    for len in [RESPONSE_CHUNK + 1, 32 << 10, 100_000] {
        assert_fetch(&a, &b, len).await;
        // Shorter than the stream's 3 s idle timeout.
        sleep(Duration::from_secs(2)).await;
        assert_eq!((a.link.count_streams(), b.link.count_streams()), (0, 0));
    }
    assert_eq!(pull_count.load(Relaxed), 0);
}

#[tokio::test(start_paused = true)]
async fn stream_recovers_from_loss_of_any_of_first_ten_packets() {
    for lost_index in 0..10 {
        let (network, mut indices) = (Network::new(1, create_wan_conditions()), 0..);
        let pull_count = count_pulls(&network, move |packet| {
            !is_utp(packet) || indices.next() != Some(lost_index)
        });
        assert_fetch(&TestNode::new_echo(&network), &create_stream_server(&network), 8000).await;
        assert_eq!(pull_count.load(Relaxed), 0, "packet {lost_index}");
    }
}

#[tokio::test(start_paused = true)]
async fn concurrent_streams_tolerate_duplication_and_reordering() {
    let network = Network::new(
        1,
        Conditions { duplication: 0.2, jitter: RTT / 2, ..create_wan_conditions() },
    );
    let (a, b, pull_count) = (
        TestNode::new_echo(&network),
        create_stream_server(&network),
        count_pulls(&network, |_| true),
    );
    join_all((0..50).map(|i| assert_fetch(&a, &b, 20_000 + i))).await;
    assert_eq!(pull_count.load(Relaxed), 0);
}

#[tokio::test(start_paused = true)]
async fn interrupted_stream_falls_back_to_slices() {
    for packets in [0, 6] {
        let (network, mut allowed_packets) = (Network::new(1, create_wan_conditions()), 0..packets);
        let pull_count = count_pulls(&network, move |packet| {
            !is_utp(packet) || allowed_packets.next().is_some()
        });
        let (a, b) = (TestNode::new_echo(&network), create_stream_server(&network));
        assert_fetch(&a, &b, 20_000).await;
        assert!(pull_count.load(Relaxed) >= 20_000 / RESPONSE_CHUNK);
        sleep(Duration::from_secs(4)).await;
        assert_eq!((a.link.count_streams(), b.link.count_streams()), (0, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn streams_over_peer_or_global_limit_fall_back_to_slices() {
    let network = Network::new(1, create_wan_conditions());
    count_pulls(&network, |packet| !is_utp(packet));
    let (b, clients) =
        (create_stream_server(&network), [(); 5].map(|()| TestNode::new_echo(&network)));
    let fetches = clients.iter().flat_map(|a| (0..100).map(|_| assert_fetch(a, &b, 3000)));
    let sample_stream_counts = async {
        let mut max_counts = (0, 0);
        for _ in 0..100 {
            sleep(RTT / 2).await;
            max_counts = (
                max_counts.0.max(clients[0].link.count_streams()),
                max_counts.1.max(b.link.count_streams()),
            );
        }
        max_counts
    };
    assert_eq!(tokio::join!(join_all(fetches), sample_stream_counts).1, (64, 256));
}

#[tokio::test(start_paused = true)]
async fn rate_limited_peer_disables_streams() {
    for rate_limited_index in 0..2 {
        let network = Network::new(1, create_wan_conditions());
        count_pulls(&network, |packet| !is_utp(packet) || panic!("unexpected uTP packet"));
        let nodes = [TestNode::new_echo(&network), create_stream_server(&network)];
        nodes[rate_limited_index]
            .endpoint
            .advertise(Entry { rate: NonZeroU16::new(8), ..Entry::new(0) })
            .unwrap();
        assert_fetch(&nodes[0], &nodes[1], 5000).await;
    }
}

#[tokio::test(start_paused = true)]
async fn oversized_offer_and_unsolicited_packet_open_no_stream() {
    let network = Network::new(1, create_wan_conditions());
    let (a, byzantine_peer) = (TestNode::new_echo(&network), network.add_endpoint());
    byzantine_peer
        .listen(|inbound| inbound.respond(Reply::Stream(MAX_MESSAGE as u32 + 1).encode()));
    assert_eq!(a.link.request(&byzantine_peer.local(), "get").await, Err(LinkError::Malformed));
    for packet in [vec![], [0x41].into_iter().chain([0; 19]).collect()] {
        assert_eq!(byzantine_peer.request(&a.get_peer(), Protocol::Utp, packet).await, Ok(vec![0]));
    }
    assert_eq!(a.link.count_streams(), 0);
}
