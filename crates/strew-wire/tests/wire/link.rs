use std::{
    num::NonZeroU16,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use futures::{
    FutureExt,
    future::{BoxFuture, join_all},
};
use parking_lot::Mutex;
use strew_sim::{Conditions, Endpoint, Network};
use strew_wire::{
    AdvertiseError, Entry, Event, Link, LinkConfig, LinkError, Peer, Protocol, Refusal, Response,
    Transport, TransportError,
    budget::{DATAGRAM, REQUEST_CHUNK},
    packet::{Reason, Reply, VERSION},
};
use tokio::time::{Instant, sleep};

use crate::harness::{
    RTT, TestNode, assert_echoes, collect_results, create_connected_pair, create_wan_conditions,
    generate_bytes,
};

#[tokio::test(start_paused = true)]
async fn handshake_carries_request_only_within_payload_limit() {
    for (extra, requests) in [(0, 1), (1, 2)] {
        let network = Network::new(1, create_wan_conditions());
        let (a, b) = (TestNode::new_echo(&network), TestNode::new_echo(&network));
        a.endpoint.set_enr_key("pad", &[0xff; 150]).unwrap();
        let request = generate_bytes(a.link.get_handshake_payload_limit() + extra);
        assert_eq!(a.send_request(&b, request.clone()).await, Ok(request));
        assert_eq!(network.get_traffic().requests, requests);
        assert!(network.get_traffic().largest <= DATAGRAM);
    }
}

#[tokio::test(start_paused = true)]
async fn one_packet_is_in_flight_until_first_response() {
    let network = Network::new(1, create_wan_conditions());
    let (a, b) = (TestNode::new_echo(&network), TestNode::new_echo(&network));
    let mut flow = a.link.open_flow();
    (0..10).for_each(|i| flow.send(i, &b.get_peer(), "small", 0));
    sleep(2 * RTT - Duration::from_millis(5)).await;
    assert_eq!(network.get_traffic().requests, 1);
    sleep(Duration::from_millis(10)).await;
    assert_eq!(network.get_traffic().requests, 10);
}

#[tokio::test(start_paused = true)]
async fn lost_packet_is_retransmitted_before_discv5_timeout() {
    let network = Network::new(1, create_wan_conditions());
    let (a, b) = create_connected_pair(&network).await;
    let mut first = true;
    network.set_filter(move |_| !std::mem::take(&mut first));
    let start = Instant::now();
    assert_eq!(a.send_request(&b, "again").await.unwrap(), "again");
    assert!(start.elapsed() < 5 * RTT, "{:?}", start.elapsed());
}

#[tokio::test(start_paused = true)]
async fn packet_that_later_ones_overtake_is_retransmitted_before_its_timeout() {
    let network = Network::new(1, create_wan_conditions());
    let (a, b) = create_connected_pair(&network).await;
    let (request_times, start) = (Arc::new(Mutex::new(Vec::new())), Instant::now());
    let times = request_times.clone();
    network.set_filter(move |packet| {
        times.lock().extend((!packet.is_response).then(|| start.elapsed()));
        times.lock().len() > 1
    });
    a.send_request(&b, generate_bytes(8 * REQUEST_CHUNK)).await.unwrap();
    // The timeout is 185 ms.
    assert!(request_times.lock()[8] < RTT * 8 / 5, "{request_times:?}");
}

#[tokio::test(start_paused = true)]
async fn requests_succeed_with_loss_duplication_and_reordering() {
    for seed in 0..10 {
        let network = Network::new(seed, create_wan_conditions());
        let (a, b) = create_connected_pair(&network).await;
        network.set_conditions(Conditions {
            loss: 0.1,
            duplication: 0.1,
            jitter: RTT / 2,
            ..create_wan_conditions()
        });
        assert_echoes(&a, &b.get_peer(), 500).await;
    }
}

#[tokio::test(start_paused = true)]
async fn small_request_reestablishes_session_after_peer_restart() {
    let network = Network::new(1, create_wan_conditions());
    let (a, b) = create_connected_pair(&network).await;
    let restart = async {
        sleep(2 * RTT).await;
        network.clear_sessions(b.get_peer().id());
    };
    let peer = b.get_peer();
    tokio::join!(assert_echoes(&a, &peer, 500), restart);
    assert!(
        network.get_traffic().largest > DATAGRAM,
        "expected an oversized handshake packet after the restart"
    );
}

#[tokio::test(start_paused = true)]
async fn dead_peer_is_reported_slow_then_times_out() {
    let network = Network::new(1, create_wan_conditions());
    let ((a, b), live_peer) = (create_connected_pair(&network).await, TestNode::new_echo(&network));
    a.send_request(&live_peer, "").await.unwrap();
    network.set_down(b.get_peer().id(), true);
    let (mut flow, start) = (a.link.open_flow(), Instant::now());
    (0..100).for_each(|i| flow.send(i, &b.get_peer(), "anyone?", 0));
    assert_eq!(flow.next().await, Event::Slow(*b.get_peer().id()));
    assert!(start.elapsed() < Duration::from_secs(1));
    assert_eq!(collect_results(&mut flow, 100).await, vec![Err(LinkError::Timeout); 100]);
    assert!(start.elapsed() < Duration::from_secs(5));
    assert_eq!(a.link.count_pending_packets(), 0);
}

#[tokio::test(start_paused = true)]
async fn local_outage_of_any_duration_is_not_reported_as_dead_peer() {
    for outage_ms in (100..6000).step_by(100) {
        let network = Network::new(1, create_wan_conditions());
        let ((a, b), live_peer) =
            (create_connected_pair(&network).await, TestNode::new_echo(&network));
        a.send_request(&live_peer, "").await.unwrap();
        network.set_down(a.get_peer().id(), true);
        let reconnect = async {
            tokio::time::sleep(Duration::from_millis(outage_ms)).await;
            network.set_down(a.get_peer().id(), false);
        };
        let (result, ()) = tokio::join!(a.send_request(&b, "request"), reconnect);
        assert!(matches!(result, Ok(_) | Err(LinkError::Offline)), "{outage_ms} ms: {result:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn empty_responses_are_retried_then_reported_as_protocol_unsupported() {
    let network = Network::new(1, create_wan_conditions());
    let (a, b) = create_connected_pair(&network).await;
    let (receiver, request_count) = (b.link.clone(), AtomicUsize::new(0));
    b.endpoint.listen(move |inbound| {
        if request_count.fetch_add(1, Relaxed) % 7 != 0 {
            receiver.receive(inbound);
        }
    });
    assert_echoes(&a, &b.get_peer(), 200).await;
    let non_participant = network.add_endpoint().local();
    assert_eq!(
        a.link.request(&non_participant, "hello").await,
        Err(LinkError::ProtocolUnsupported)
    );
}

#[tokio::test(start_paused = true)]
async fn busy_peer_is_retried_after_its_delay_until_busy_timeout() {
    let network = Network::new(1, create_wan_conditions());
    let a = TestNode::new_echo(&network);
    let b = TestNode::new(&network, |call, request| match call {
        0 => Err(Refusal::Busy(3000)),
        _ => Ok(Response::Whole(request)),
    });
    let start = Instant::now();
    assert_eq!(a.send_request(&b, "later").await.unwrap(), "later");
    assert!(start.elapsed() > Duration::from_secs(3));
    assert_eq!(b.service.call_count.load(Relaxed), 2);

    let always_busy_node = TestNode::new(&network, |_, _| Err(Refusal::Busy(1000)));
    assert_eq!(
        a.send_request(&always_busy_node, "ever?").await,
        Err(LinkError::Refused(Refusal::Busy(1000)))
    );
    assert!(always_busy_node.service.call_count.load(Relaxed) <= 31);
}

#[tokio::test(start_paused = true)]
async fn advertised_rate_limit_is_respected() {
    let network = Network::new(1, create_wan_conditions());
    let (a, b) = (TestNode::new_echo(&network), TestNode::new_echo(&network));
    b.endpoint.advertise(Entry { rate: NonZeroU16::new(8), ..Entry::new(0) }).unwrap();
    let times = Arc::new(Mutex::new(Vec::new()));
    let log = times.clone();
    network.set_filter(move |packet| {
        log.lock().extend((!packet.is_response).then(Instant::now));
        true
    });
    assert_echoes(&a, &b.get_peer(), 40).await;
    assert!(times.lock().windows(9).all(|window| window[8] - window[0] > Duration::from_secs(1)));
}

#[tokio::test(start_paused = true)]
async fn packets_are_sent_in_bursts_and_large_flow_does_not_starve_small_flow() {
    let network = Network::new(1, create_wan_conditions());
    let a = TestNode::new_echo(&network);
    let peers: Vec<_> = (0..100).map(|_| TestNode::new_echo(&network)).collect();
    join_all(peers.iter().map(|peer_node| a.send_request(peer_node, ""))).await;
    let order = Arc::new(Mutex::new(Vec::new()));
    let log = order.clone();
    network.set_filter(move |packet| {
        log.lock().extend((!packet.is_response).then_some(packet.to));
        true
    });
    let mut large_flow = a.link.open_flow();
    (0..50_000).for_each(|i| large_flow.send(i, &peers[i % 100].get_peer(), "bulk", 0));
    sleep(RTT / 2).await;
    let first_window = order.lock().clone();
    assert!(
        first_window.len() >= 256
            && first_window.chunk_by(PartialEq::eq).all(|burst| burst.len() == 16)
    );

    let start = Instant::now();
    a.send_request(&peers[99], "urgent").await.unwrap();
    assert!(start.elapsed() <= 2 * RTT);
    assert!(a.link.count_pending_packets() > 40_000);
    assert!(collect_results(&mut large_flow, 50_000).await.iter().all(Result::is_ok));
    // A fixed window of 256 would need 195 round trips.
    assert!(start.elapsed() < 20 * RTT, "{:?}", start.elapsed());
}

#[tokio::test(start_paused = true)]
async fn dropping_flow_cancels_unsent_packets() {
    let network = Network::new(1, create_wan_conditions());
    let (a, b) = create_connected_pair(&network).await;
    let mut flow = a.link.open_flow();
    (0..1000).for_each(|i| flow.send(i, &b.get_peer(), generate_bytes(3 * REQUEST_CHUNK), 0));
    sleep(RTT / 4).await;
    drop(flow);
    assert_eq!(a.link.count_pending_packets(), 0);
    let sent_count = network.get_traffic().requests;
    sleep(Duration::from_secs(60)).await;
    assert_eq!(network.get_traffic().requests, sent_count);
}

#[tokio::test(start_paused = true)]
async fn forged_record_is_never_dialled() {
    let network = Network::new(1, create_wan_conditions());
    let (a, b) = (TestNode::new_echo(&network), TestNode::new_echo(&network));
    let mut record = b.get_peer().record().to_vec();
    *record.last_mut().unwrap() ^= 1;
    assert_eq!(a.link.request(&Peer::parse(&record).unwrap(), "hi").await, Err(LinkError::Forged));
    assert_eq!(network.get_traffic().requests, 0);
}

#[tokio::test(start_paused = true)]
async fn invalid_frame_is_refused_with_reason() {
    let network = Network::new(1, create_wan_conditions());
    let (a, b) = create_connected_pair(&network).await;
    let invalid = Refusal::from(Reason::Invalid);
    let cases = [
        (vec![], invalid),
        (vec![VERSION, 9], invalid),
        (vec![VERSION + 1, 0], Refusal::Version(VERSION)),
    ];
    for (frame, refusal) in cases {
        let reply = a.endpoint.request(&b.get_peer(), Protocol::Frames, frame).await.unwrap();
        assert_eq!(Reply::decode(&reply), Some(Reply::Refused(refusal)));
    }
}

/// Never completes its first request, which can happen in discv5.
struct HangingTransport(Arc<Endpoint>, AtomicUsize);

impl Transport for HangingTransport {
    fn local(&self) -> Peer {
        self.0.local()
    }

    fn advertise(&self, entry: Entry) -> Result<(), AdvertiseError> {
        self.0.advertise(entry)
    }

    fn request(
        &self,
        to: &Peer,
        protocol: Protocol,
        body: Vec<u8>,
    ) -> BoxFuture<'static, Result<Vec<u8>, TransportError>> {
        match self.1.fetch_add(1, Relaxed) {
            0 => std::future::pending().boxed(),
            _ => self.0.request(to, protocol, body),
        }
    }
}

#[tokio::test(start_paused = true)]
async fn request_that_hangs_in_transport_is_retransmitted() {
    let network = Network::new(1, create_wan_conditions());
    let b = TestNode::new_echo(&network);
    let transport = Arc::new(HangingTransport(network.add_endpoint(), AtomicUsize::new(0)));
    let link = Link::new(transport, b.service.clone(), &LinkConfig::default());
    assert_eq!(link.request(&b.get_peer(), "stuck").await.unwrap(), "stuck");
}

#[tokio::test(start_paused = true)]
async fn shutdown_fails_pending_and_later_requests() {
    let network = Network::new(1, create_wan_conditions());
    let (a, b) = create_connected_pair(&network).await;
    let (result, ()) = tokio::join!(a.send_request(&b, "last"), a.link.shutdown());
    assert_eq!(result, Err(LinkError::Stopped));
    assert_eq!(a.send_request(&b, "too late").await, Err(LinkError::Stopped));
}
