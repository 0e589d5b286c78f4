//! Tests that need real discv5 services.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use discv5::{Event, NodeContact};
use strew::{Config, KeysMode, MemoryStore, Node, PutOptions, Style};
use strew_sim::Conditions;
use strew_testnet::{Loopback, Service, Spec, Tables, Testnet, samples};
use strew_wire::{
    Entry, Protocol,
    budget::{self, DATAGRAM},
    packet::Frame,
};
use tokio::{
    task::JoinSet,
    time::{Instant, sleep},
};

use crate::harness::*;

/// A host that serves its own TALK protocol in addition to strew's.
struct Host {
    service: Service,
    node: Node,
    /// The bytes received over uTP.
    utp_bytes: Arc<AtomicUsize>,
    _events: JoinSet<()>,
}

impl Host {
    async fn attach_node(service: Service, config: Config) -> Self {
        let mut events = service.discv5.event_stream().await.unwrap();
        let node =
            Node::attach(service.discv5.clone(), Config { refresh: None, ..config }).unwrap();
        let (handler, mut task) = (node.clone(), JoinSet::new());
        let utp_bytes = Arc::new(AtomicUsize::new(0));
        let counter = utp_bytes.clone();
        task.spawn(async move {
            while let Some(event) = events.recv().await {
                if let Event::TalkRequest(request) = &event
                    && request.protocol() == Protocol::Utp.id()
                {
                    counter.fetch_add(request.body().len(), Relaxed);
                }
                if let Some(Event::TalkRequest(request)) = handler.handle_event(event) {
                    request.respond(b"the host's".to_vec()).unwrap();
                }
            }
        });
        Self { service, node, utp_bytes, _events: task }
    }
}

fn create_relayed_loopback() -> Loopback {
    Loopback::new(&Spec { relay: true, ..Spec::real(50, 1) }).unwrap()
}

#[tokio::test]
async fn packet_budgets_fill_datagram_exactly() {
    for size in ["handshake", "request", "response"] {
        let loopback = create_relayed_loopback();
        let (a, b) = (loopback.start().await.unwrap(), loopback.start().await.unwrap());
        let mut events = b.discv5.event_stream().await.unwrap();
        let mut responder = JoinSet::new();
        responder.spawn(async move {
            while let Some(event) = events.recv().await {
                if let Event::TalkRequest(request) = event {
                    request
                        .respond(vec![1; if size == "response" { budget::TALK_RESP } else { 1 }])
                        .unwrap();
                }
            }
        });
        let requests = match size {
            "handshake" => {
                vec![budget::compute_handshake_body_limit(a.transport.local().record().len())]
            }
            "request" => vec![1, budget::TALK_REQ],
            _ => vec![1],
        };
        for len in requests {
            a.transport
                .request(&b.transport.local(), Protocol::Frames, vec![1; len])
                .await
                .unwrap();
        }
        assert_eq!(loopback.get_traffic().largest, DATAGRAM, "{size}");
    }
}

#[tokio::test]
async fn datagrams_fit_limit_with_max_size_enrs_cold_and_warm() {
    let (loopback, mut hosts) = (create_relayed_loopback(), Vec::new());
    for _ in 0..24 {
        let service = loopback.start().await.unwrap();
        service.transport.advertise(Entry::new(0)).unwrap();
        pad_enr(&service.discv5);
        hosts.push(Host::attach_node(service, Config::default()).await);
    }
    for host in &hosts[2..] {
        host.node.add_peers(hosts[2..].iter().map(|other| other.node.local()));
    }
    hosts[..2].iter().for_each(|host| _ = host.node.add_peers([hosts[2].node.local()]));
    for seed in 0..2 {
        let sizes = [1, 560, 730, 740, 750, 900, 1134, 1135, 2145];
        let values: Vec<_> =
            sizes.iter().flat_map(|size| samples(12, *size, seed + *size as u64)).collect();
        let report = hosts[0].node.put(values.clone(), &create_put_options(3)).await.unwrap();
        assert_readable(&hosts[1].node, &report, &values).await;
    }
    assert_eq!(loopback.get_traffic().largest, DATAGRAM);
}

#[tokio::test(flavor = "multi_thread")]
async fn puts_complete_after_simultaneous_handshakes() {
    let loopback = create_relayed_loopback();
    // The latency ensures that both first packets are in flight at the same time.
    loopback
        .set_conditions(Conditions { latency: Duration::from_millis(10), ..Conditions::default() });
    let run_pair = async |seed| {
        let a = Host::attach_node(loopback.start().await.unwrap(), Config::default()).await;
        let b = Host::attach_node(loopback.start().await.unwrap(), Config::default()).await;
        a.node.add_peers([b.node.local()]);
        b.node.add_peers([a.node.local()]);
        let options =
            PutOptions { timeout: Some(Duration::from_secs(30)), ..create_put_options(2) };
        let (a_batch, b_batch) = (samples(400, 560, seed), samples(400, 560, seed + 100));
        let (a_result, b_result) =
            tokio::join!(a.node.put(a_batch, &options), b.node.put(b_batch, &options));
        assert_eq!((a_result.unwrap().copies(), b_result.unwrap().copies()), (800, 800));
    };
    futures::future::join_all((0..8).map(run_pair)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn put_completes_when_receiver_restarts_mid_batch() {
    let (loopback, store) = (create_relayed_loopback(), Arc::new(MemoryStore::default()));
    loopback
        .set_conditions(Conditions { latency: Duration::from_millis(5), ..Conditions::default() });
    let config = || Config { store: store.clone(), ..Config::default() };
    let sender = Host::attach_node(
        loopback.start().await.unwrap(),
        Config { client_only: true, ..Config::default() },
    )
    .await;
    let receiver = Host::attach_node(loopback.start().await.unwrap(), config()).await;
    sender.node.add_peers([receiver.node.local()]);
    let (values, options) = (
        samples(8000, 560, 1),
        PutOptions { timeout: Some(Duration::from_secs(60)), ..create_put_options(1) },
    );
    let restart = async {
        for _ in 0..10_000 {
            if options.progress.done() < 500 {
                sleep(Duration::from_millis(2)).await;
            }
        }
        let Host { service, node, _events: mut events, .. } = receiver;
        events.shutdown().await;
        node.shutdown().await;
        drop(node);
        assert!(options.progress.done() < 8000);
        Host::attach_node(service.restart().await.unwrap(), config()).await
    };
    let (report, _restarted) = tokio::join!(sender.node.put(values, &options), restart);
    assert_eq!(report.unwrap().copies(), 8000);
    assert_eq!(store.keys(std::time::SystemTime::now()).len(), 8000);
}

#[tokio::test]
async fn handle_event_returns_host_protocol_requests() {
    let loopback = create_relayed_loopback();
    let (host, other) = (
        Host::attach_node(loopback.start().await.unwrap(), Config::default()).await,
        loopback.start().await.unwrap(),
    );
    let contact =
        NodeContact::try_from_enr(host.service.discv5.local_enr(), discv5::IpMode::Ip4).unwrap();
    assert_eq!(
        other.discv5.talk_req(contact, b"own".to_vec(), vec![1]).await.unwrap(),
        b"the host's"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn put_stores_on_closest_after_join_through_plain_nodes() {
    let spec = Spec { tables: Tables::Joined, plain: 0.9, ..Spec::real(150, 1) };
    let (net, values) = (Testnet::start(&spec).await.unwrap(), samples(200, 560, 1));
    let report = net.node(0).put(values.clone(), &create_put_options(3)).await.unwrap();
    assert_on_closest(&net, &report, 3);
    assert_readable(&net.node(1), &report, &values).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn put_stores_all_replicas_on_live_nodes_with_20_percent_dead() {
    let (net, values) = (
        Testnet::start(&Spec { dead: 0.2, ..Spec::real(120, 1) }).await.unwrap(),
        samples(200, 560, 1),
    );
    let report = net.node(0).put(values.clone(), &create_put_options(3)).await.unwrap();
    assert_on_closest(&net, &report, 3);
    assert_report_matches_stores(&net, &report);
    assert_readable(&net.node(1), &report, &values).await;
}

#[tokio::test]
async fn relay_delays_and_drops_handshakes() {
    let net = Testnet::start(&Spec { latency_ms: 50, ..Spec::real(3, 1) }).await.unwrap();
    let (unlisted_transport, start) =
        (net.create_unlisted_transport().await.unwrap(), Instant::now());
    let request = |host: usize| {
        unlisted_transport.request(net.hosts()[host].record(), Protocol::Frames, vec![9])
    };
    request(0).await.unwrap();
    assert!(start.elapsed() >= 2 * RTT && net.get_traffic().datagrams >= 4);
    net.set_conditions(Conditions { loss: 1.0, ..Conditions::default() });
    assert!(request(1).await.is_err());
    assert!(net.hosts().iter().all(|host| host.record().udp4().unwrap().ip().is_loopback()));
}

#[tokio::test(flavor = "multi_thread")]
async fn multi_packet_store_list_uses_utp_for_sender_outside_routing_table() {
    let (loopback, store) = (create_relayed_loopback(), Arc::new(MemoryStore::default()));
    let sender = Host::attach_node(
        loopback.start().await.unwrap(),
        Config { client_only: true, ..Config::default() },
    )
    .await;
    let receiver = loopback.start().await.unwrap();
    let mut events = receiver.discv5.event_stream().await.unwrap();
    let node =
        Node::attach(receiver.discv5.clone(), Config { store: store.clone(), ..Config::default() })
            .unwrap();
    sender.node.add_peers([node.local()]);
    let (discv5, mut event_loop) = (receiver.discv5.clone(), JoinSet::new());
    let pull_count = Arc::new(AtomicUsize::new(0));
    let counter = pull_count.clone();
    event_loop.spawn(async move {
        while let Some(event) = events.recv().await {
            let Event::TalkRequest(request) = &event else { continue };
            discv5.remove_node(request.node_id());
            let is_frame = request.protocol() == Protocol::Frames.id();
            let is_pull = is_frame && matches!(Frame::decode(request.body()), Ok(Frame::Pull(_)));
            counter.fetch_add(is_pull.into(), Relaxed);
            node.handle_event(event);
        }
    });
    let options =
        PutOptions { keys: KeysMode::Always, answers: Style::Full, ..create_put_options(1) };
    assert_eq!(sender.node.put(samples(16_384, 16, 1), &options).await.unwrap().copies(), 16_384);
    assert_eq!(store.keys(std::time::SystemTime::now()).len(), 16_384);
    assert!(sender.utp_bytes.load(Relaxed) > 2 * 16_384 / 8, "two bits for each key");
    assert_eq!(pull_count.load(Relaxed), 0);
}

#[tokio::test]
async fn shutdown_releases_all_tasks_and_sockets() {
    let count_tasks = || tokio::runtime::Handle::current().metrics().num_alive_tasks();
    let loopback = Loopback::new(&Spec::real(2, 1)).unwrap();
    let a = Host::attach_node(loopback.start().await.unwrap(), Config::default()).await;
    let b = Host::attach_node(loopback.start().await.unwrap(), Config::default()).await;
    let addresses = [&a, &b].map(|host| host.node.local().udp4().unwrap());
    a.node.add_peers([b.node.local()]);
    let options =
        PutOptions { keys: KeysMode::Always, answers: Style::Full, ..create_put_options(2) };
    a.node.put(samples(8000, 16, 1), &options).await.unwrap();
    assert!(a.utp_bytes.load(Relaxed) > 0 && count_tasks() > 0);
    // `a` is shut down explicitly, and `b` is only dropped.
    a.node.shutdown().await;
    drop((a, b, loopback));
    for _ in 0..500 {
        if count_tasks() > 0 {
            sleep(Duration::from_millis(10)).await;
        }
    }
    assert_eq!(count_tasks(), 0);
    addresses.into_iter().for_each(|address| drop(std::net::UdpSocket::bind(address).unwrap()));
}

#[tokio::test]
async fn peer_is_removed_from_view_when_newer_enr_has_no_entry() {
    let loopback = Loopback::new(&Spec::real(2, 1)).unwrap();
    let host = Host::attach_node(loopback.start().await.unwrap(), Config::default()).await;
    let other = loopback.start().await.unwrap();
    let announce_session = || {
        let address = other.transport.local().udp4().unwrap();
        host.node.handle_event(Event::SessionEstablished(other.discv5.local_enr(), address));
        host.node.peers().len()
    };
    other.transport.advertise(Entry::new(0)).unwrap();
    assert_eq!(announce_session(), 1);
    let (enr, key) = (other.discv5.local_enr(), other.generate_key());
    let mut client_enr = discv5::Enr::builder();
    client_enr.seq(enr.seq() + 1).ip4(enr.ip4().unwrap()).udp4(enr.udp4().unwrap());
    *other.discv5.external_enr().write() = client_enr.build(&key).unwrap();
    assert_eq!(announce_session(), 0);
}
