use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use bytes::Bytes;
use strew_sim::{Conditions, Endpoint, Network};
use strew_wire::{
    Event, LinkError, Protocol, Refusal, Response, Transport,
    budget::{DATAGRAM, MAX_MESSAGE, REQUEST_CHUNK, RESPONSE_CHUNK},
    message::Octets,
    packet::{Frame, Part, Push, Reason, Reply},
};
use tokio::time::{Instant, sleep};

use crate::harness::{
    RTT, TestNode, collect_results, create_connected_pair, create_wan_conditions, generate_bytes,
};

#[tokio::test(start_paused = true)]
async fn messages_up_to_size_limit_round_trip() {
    let network = Network::new(1, create_wan_conditions());
    let (a, b) = (TestNode::new_echo(&network), TestNode::new_echo(&network));
    let boundaries = [REQUEST_CHUNK, RESPONSE_CHUNK, 2 * REQUEST_CHUNK, 2 * RESPONSE_CHUNK];
    for len in boundaries
        .into_iter()
        .flat_map(|boundary| boundary - 1..=boundary + 1)
        .chain([1, MAX_MESSAGE])
    {
        assert!(
            a.send_request(&b, generate_bytes(len)).await == Ok(generate_bytes(len)),
            "{len} bytes"
        );
    }
    assert_eq!(network.get_traffic().largest, DATAGRAM);
    let sent_count = network.get_traffic().requests;
    let expected_error = Err(LinkError::Refused(Reason::TooLarge.into()));
    assert_eq!(a.send_request(&b, generate_bytes(MAX_MESSAGE + 1)).await, expected_error);
    assert_eq!(network.get_traffic().requests, sent_count);
}

#[tokio::test(start_paused = true)]
async fn response_takes_one_round_trip_if_size_is_known_and_two_otherwise() {
    let network = Network::new(1, create_wan_conditions());
    let (a, b) = (
        TestNode::new_echo(&network),
        TestNode::new(&network, |_, _| Ok(Response::Whole(generate_bytes(5000)))),
    );
    a.send_request(&b, "").await.unwrap();
    for (expected, round_trips) in [(5000, 1), (20_000, 1), (2000, 2), (0, 2)] {
        let (mut flow, start) = (a.link.open_flow(), Instant::now());
        flow.send(0, &b.get_peer(), "get", expected);
        assert!(collect_results(&mut flow, 1).await == [Ok(generate_bytes(5000))]);
        assert_eq!(start.elapsed(), round_trips * RTT, "expecting {expected}");
    }
}

#[tokio::test(start_paused = true)]
async fn exchange_recovers_from_loss_of_any_early_packet() {
    for (lost_index, expected) in
        (0..20).flat_map(|lost_index| [(lost_index, 0), (lost_index, 5000)])
    {
        let network = Network::new(1, create_wan_conditions());
        let (a, b) = create_connected_pair(&network).await;
        let mut indices = 0..;
        network.set_filter(move |_| indices.next() != Some(lost_index));
        let mut flow = a.link.open_flow();
        flow.send(0, &b.get_peer(), generate_bytes(5000), expected);
        assert!(
            collect_results(&mut flow, 1).await == [Ok(generate_bytes(5000))],
            "packet {lost_index}"
        );
        assert_eq!(b.service.call_count.load(Relaxed), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn lost_single_packet_response_or_refusal_costs_one_retransmission() {
    for expected in [Ok(Bytes::from("stored")), Err(Refusal::from(Reason::Full))] {
        for lost_index in 0..10 {
            let (network, result) = (Network::new(1, create_wan_conditions()), expected.clone());
            let a = TestNode::new_echo(&network);
            let b = TestNode::new(&network, move |_, _| result.clone().map(Response::Whole));
            a.send_request(&b, "").await.unwrap();
            let (mut indices, request_count) = (0.., network.get_traffic().requests);
            network.set_filter(move |_| indices.next() != Some(lost_index));
            assert_eq!(
                a.send_request(&b, generate_bytes(5000)).await,
                expected.clone().map_err(LinkError::Refused)
            );
            assert_eq!(b.service.call_count.load(Relaxed), 1, "packet {lost_index}");
            // The final response supersedes the lost acknowledgement of an earlier part.
            let expected_count = if (5..9).contains(&lost_index) { 5 } else { 6 };
            let sent_count = network.get_traffic().requests - request_count;
            assert_eq!(sent_count, expected_count, "packet {lost_index}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn concurrent_transfers_tolerate_duplication_reordering_and_loss() {
    let network = Network::new(2, create_wan_conditions());
    let (a, b) = create_connected_pair(&network).await;
    network.set_conditions(Conditions {
        loss: 0.02,
        duplication: 0.2,
        jitter: RTT,
        ..create_wan_conditions()
    });
    let transfer = |i: usize| {
        let mut flow = a.link.open_flow();
        flow.send(0, &b.get_peer(), generate_bytes(200_000 + i), i % 2 * 200_000);
        async move {
            let result = collect_results(&mut flow, 1).await.remove(0);
            assert!(result.unwrap() == generate_bytes(200_000 + i), "transfer {i}");
        }
    };
    futures::future::join_all((0..50).map(transfer)).await;
}

#[tokio::test(start_paused = true)]
async fn series_parts_are_delivered_as_separate_events() {
    let network = Network::new(1, create_wan_conditions());
    let series = |_, _| Ok(Response::Series(["one", "two", "three"].map(Bytes::from).into()));
    let (a, b) = (TestNode::new_echo(&network), TestNode::new(&network, series));
    // From another node, and from the node itself.
    for from in [&a, &b] {
        let mut flow = from.link.open_flow();
        flow.send((), &b.get_peer(), "go", 0);
        assert_eq!(flow.next().await, Event::Partial((), "one".into()));
        assert_eq!(flow.next().await, Event::Partial((), "two".into()));
        assert_eq!(flow.next().await, Event::Done((), Ok("three".into())));
    }
}

#[tokio::test(start_paused = true)]
async fn interrupted_or_truncated_transfer_fails() {
    let network = Network::new(1, create_wan_conditions());
    let (a, b) = create_connected_pair(&network).await;
    let mut allowed_packets = 0..150;
    network.set_filter(move |_| allowed_packets.next().is_some());
    assert_eq!(a.send_request(&b, generate_bytes(50_000)).await, Err(LinkError::Offline));

    network.set_filter(|_| true);
    let part =
        |total, len| Part { index: 0, total, chunk: Octets::new(generate_bytes(len)).unwrap() };
    for invalid_part in
        [part(2, 10), part(0, 10), part(u16::MAX, RESPONSE_CHUNK), part(3, RESPONSE_CHUNK)]
    {
        let byzantine_peer = network.add_endpoint();
        byzantine_peer
            .listen(move |inbound| inbound.respond(Reply::Slice(invalid_part.clone()).encode()));
        assert_eq!(a.link.request(&byzantine_peer.local(), "get").await, Err(LinkError::Malformed));
    }
}

/// Sends the first part of a request that declares `total` parts.
async fn send_first_part(from: &Endpoint, to: &TestNode, id: u32, total: u16) -> Reply {
    let push =
        Push { id, index: 0, total, chunk: Octets::new(generate_bytes(REQUEST_CHUNK)).unwrap() };
    let reply = from.request(&to.get_peer(), Protocol::Frames, Frame::Push(push).encode()).await;
    Reply::decode(&reply.unwrap()).unwrap()
}

/// Returns the number of incomplete 1 MiB requests that `to` admits from `from`.
async fn count_admitted_requests(from: &Endpoint, to: &TestNode) -> u32 {
    for id in 0..100 {
        match send_first_part(from, to, id, 905).await {
            Reply::Received(0) => {}
            Reply::Refused(Refusal::Busy(_)) => return id,
            other => panic!("{other:?}"),
        }
    }
    panic!("the receiver admitted 100 requests without a Busy refusal");
}

#[tokio::test(start_paused = true)]
async fn incomplete_requests_have_peer_and_global_limits_and_expire() {
    let network = Network::new(1, Conditions::default());
    let b = TestNode::new_echo(&network);
    let senders: Vec<_> = (0..12).map(|_| network.add_endpoint()).collect();
    let mut counts = Vec::new();
    for sender in &senders {
        sender.request(&b.get_peer(), Protocol::Frames, Vec::new()).await.unwrap();
        counts.push(count_admitted_requests(sender, &b).await);
    }
    // Nine senders fill the table. Each later sender evicts exchanges of those nine, until it has
    // half of their per-peer usage.
    assert_eq!(counts, [7, 7, 7, 7, 7, 7, 7, 7, 7, 3, 3, 3]);
    assert_eq!(
        send_first_part(&senders[0], &b, 6, 904).await,
        Reply::Refused(Reason::Invalid.into())
    );
    sleep(Duration::from_secs(11)).await;
    assert_eq!(
        send_first_part(&senders[0], &b, 6, 904).await,
        Reply::Received(0),
        "exchange 6 should have expired"
    );
    assert_eq!(count_admitted_requests(&senders[11], &b).await, 7);
    assert_eq!(
        send_first_part(&senders[1], &b, 9, 1000).await,
        Reply::Refused(Reason::TooLarge.into())
    );
}
