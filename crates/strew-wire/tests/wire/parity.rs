//! Parity packets, and the other means by which a delivery avoids round trips.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use bytes::Bytes;
use strew_sim::{Conditions, Network};
use strew_wire::{
    Event, Protocol, Response, Transport,
    budget::{PARITY_CHUNK, REQUEST_CHUNK},
    message::Octets,
    packet::{Frame, Parity, Reason, Reply},
};
use tokio::time::{Instant, sleep};

use crate::harness::{
    RTT, TestNode, assert_echoes, create_connected_pair, create_wan_conditions, generate_bytes,
};

/// Drops the pushes with these indices, and returns the counter of the parity frames.
fn drop_pushes(network: &Network, indices: &'static [u16]) -> Arc<AtomicUsize> {
    let parity_count = Arc::<AtomicUsize>::default();
    let counter = parity_count.clone();
    network.set_filter(move |packet| match Frame::decode(packet.body) {
        Ok(Frame::Push(push)) if !packet.is_response => !indices.contains(&push.index),
        Ok(Frame::Parity(_)) if !packet.is_response => {
            counter.fetch_add(1, Relaxed);
            true
        }
        _ => true,
    });
    parity_count
}

async fn send_request_with_parity(from: &TestNode, to: &TestNode, request: Bytes) -> Bytes {
    let mut flow = from.link.open_flow().with_parity();
    flow.send((), &to.get_peer(), request, 0);
    flow.wait_for_response().await.unwrap()
}

#[tokio::test(start_paused = true)]
async fn parity_is_sent_only_after_losses_and_replaces_any_parts() {
    let network = Network::new(1, create_wan_conditions());
    let (a, echo) = create_connected_pair(&network).await;
    let b = TestNode::new(&network, |_, request| {
        Ok(Response::Whole(vec![u8::from(request == generate_bytes(request.len()))].into()))
    });
    let parity_count = drop_pushes(&network, &[]);
    send_request_with_parity(&a, &b, generate_bytes(15_000)).await;
    assert_eq!(parity_count.load(Relaxed), 0);

    network.set_conditions(Conditions { loss: 0.05, ..create_wan_conditions() });
    assert_echoes(&a, &echo.get_peer(), 1000).await;
    network.set_conditions(create_wan_conditions());
    let cases: [(usize, &[u16]); 4] = [
        (15_000, &[0, 5]),
        (15_000, &[11, 12]),
        (13 * REQUEST_CHUNK, &[12]),
        (REQUEST_CHUNK + 1, &[1]),
    ];
    for (size, lost_indices) in cases {
        sleep(20 * RTT).await;
        let (parity_count, start) = (drop_pushes(&network, lost_indices), Instant::now());
        assert_eq!(send_request_with_parity(&a, &b, generate_bytes(size)).await, [1][..]);
        assert!(start.elapsed() < 3 * RTT / 2, "{size}: {:?}", start.elapsed());
        assert!((1..=4).contains(&parity_count.load(Relaxed)));
    }
}

#[tokio::test(start_paused = true)]
async fn malformed_parity_is_refused() {
    let network = Network::new(1, Conditions::default());
    let (a, b) = create_connected_pair(&network).await;
    let cases = [
        (5000, 3, PARITY_CHUNK, Reply::Received(8)),
        (5000, 4, PARITY_CHUNK, Reply::Refused(Reason::Invalid.into())),
        (5000, 0, PARITY_CHUNK - 1, Reply::Refused(Reason::Invalid.into())),
        (0, 0, PARITY_CHUNK, Reply::Refused(Reason::Invalid.into())),
        (u16::MAX, 0, PARITY_CHUNK, Reply::Refused(Reason::Invalid.into())),
    ];
    for (size, index, chunk_size, expected) in cases {
        let chunk = Octets::new(generate_bytes(chunk_size)).unwrap();
        let frame = Frame::Parity(Parity { id: 1, size, index, chunk }).encode();
        let reply = a.endpoint.request(&b.get_peer(), Protocol::Frames, frame).await.unwrap();
        assert_eq!(Reply::decode(&reply), Some(expected));
    }
}

#[tokio::test(start_paused = true)]
async fn inbound_session_carries_long_request_in_one_round_trip() {
    let network = Network::new(1, create_wan_conditions());
    let create_node = || TestNode::new(&network, |_, _| Ok(Response::Whole(Bytes::new())));
    let (a, b) = (create_node(), create_node());
    a.send_request(&b, "").await.unwrap();
    assert!(!b.link.record_inbound_session(&a.get_peer()));
    let start = Instant::now();
    b.send_request(&a, generate_bytes(15_000)).await.unwrap();
    assert!(start.elapsed() < 3 * RTT / 2, "{:?}", start.elapsed());
    assert!(b.link.record_inbound_session(&a.get_peer()));
}

#[tokio::test(start_paused = true)]
async fn prioritized_peer_is_served_before_queued_ones() {
    let network = Network::new(1, create_wan_conditions());
    let (a, peers) = (TestNode::new_echo(&network), [(); 8].map(|()| TestNode::new_echo(&network)));
    for peer in &peers {
        a.send_request(peer, "").await.unwrap();
    }
    let mut flow = a.link.open_flow();
    peers.iter().enumerate().for_each(|(index, peer)| flow.send(index, &peer.get_peer(), "a", 0));
    flow.prioritize_peer(peers[5].get_peer().id());
    assert_eq!(flow.next().await, Event::Done(5, Ok("a".into())));
}
