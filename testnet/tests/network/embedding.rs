//! What a host sees of its node: the ways to start one, events, bans and metrics.

use std::{sync::Arc, time::Duration};

use futures::{FutureExt, StreamExt};
use strew::{
    BindConfig, BindError, Config, ConfigError, EventStream, GetOptions, Key, Node, NodeEvent,
    PutOptions, Reachability, Retrieval, wire::AdvertiseError,
};
use strew_testnet::{Loopback, Spec, Testnet};
use tokio::time::{sleep, timeout};

use crate::harness::*;

fn drain_events(stream: &mut EventStream) -> Vec<NodeEvent> {
    std::iter::from_fn(|| stream.next().now_or_never().flatten()).collect()
}

fn create_bind_config(addresses: &[&str]) -> BindConfig {
    BindConfig::new(addresses.iter().map(|address| address.parse().unwrap()))
}

/// Node 0 accepts invalid values.
async fn start_with_byzantine_node() -> Testnet {
    start_configured(&Spec::simulated(3, 1), |index, config| {
        config.validators.push(Arc::new(NamedValidator { accepts_all: index == 0 }));
    })
    .await
}

#[tokio::test(start_paused = true)]
async fn holder_reports_stored_and_expired_keys() {
    let net = start_simulated(3, 1).await;
    let mut stream = net.node(1).subscribe_events();
    let options = PutOptions { lease: Duration::from_secs(60), ..PutOptions::default() };
    let expected = Vec::from_iter(net.node(0).put(["one"], &options).await.unwrap().keys());
    let events = drain_events(&mut stream);
    let [NodeEvent::Stored { sender, keys, .. }] = &events[..] else { panic!("{events:?}") };
    assert_eq!((*sender, &keys[..]), (net.hosts()[0].get_id(), &expected[..]));

    sleep(Duration::from_secs(80)).await;
    let events = drain_events(&mut stream);
    let [NodeEvent::Expired { keys, .. }] = &events[..] else { panic!("{events:?}") };
    assert_eq!(keys[..], expected);
}

#[tokio::test(start_paused = true)]
async fn sender_of_invalid_sample_is_reported_in_put_and_in_get() {
    let net = start_with_byzantine_node().await;
    let (mut stream, byzantine) = (net.node(1).subscribe_events(), net.hosts()[0].get_id());
    let mut assert_reported = |expected: bool| {
        let events = drain_events(&mut stream);
        let [NodeEvent::InvalidSamples { peer, is_authenticated, kind, count, .. }] = events[..]
        else {
            panic!("{events:?}")
        };
        assert_eq!((peer, is_authenticated, kind, count), (byzantine, expected, NAMED_KIND, 1));
    };
    let options = PutOptions { kind: NAMED_KIND, ..PutOptions::default() };
    expect_incomplete(net.node(0).put(["a=bad"], &options).await);
    assert_reported(false);
    let options = GetOptions { kind: NAMED_KIND, ..GetOptions::default() };
    let results = net.node(1).get([Key::new(NAMED_KIND, b"a")], &options).await.unwrap();
    assert_eq!(results[0].value(), None);
    assert_reported(true);

    // A get with the wrong kind does not blame the holder.
    net.node(1).get([Key::new(NAMED_KIND, b"a")], &GetOptions::default()).await.unwrap();
    assert_eq!(drain_events(&mut stream), []);
}

#[tokio::test(start_paused = true)]
async fn file_read_ends_at_shutdown() {
    let net = start_simulated(5, 1).await;
    let (node, start) = (net.node(1), tokio::time::Instant::now());
    node.shutdown().await;
    node.get_file(Key([1; 32]), Vec::new(), &GetOptions::default()).await.unwrap_err();
    assert_eq!(start.elapsed(), Duration::ZERO);
}

#[tokio::test(start_paused = true)]
async fn check_counts_replicas_of_sample_of_any_kind() {
    let net = start_with_byzantine_node().await;
    net.node(1)
        .put(["a=good"], &PutOptions { kind: NAMED_KIND, ..PutOptions::default() })
        .await
        .unwrap();
    let options = GetOptions { kind: NAMED_KIND, ..GetOptions::default() };
    let check = net.node(2).check_file(Key::new(NAMED_KIND, b"a"), &options).await.unwrap();
    assert_eq!((check.file, check.copies), (None, 3));
}

#[tokio::test(start_paused = true)]
async fn banned_peer_is_refused_and_stays_out_of_view_until_ban_ends() {
    let net = start_simulated(4, 1).await;
    let (node, banned) = (net.node(1), net.hosts()[0].record().clone());
    node.ban_peer(*banned.id(), Duration::from_secs(600));
    expect_incomplete(net.node(0).put(["one"], &create_put_options(4)).await);
    node.refresh().await;
    assert_eq!((node.usage().samples, node.peers().len()), (0, 2));
    assert_eq!(node.add_peers([banned.clone()]), 0);
    sleep(Duration::from_secs(600)).await;
    assert_eq!(node.add_peers([banned]), 1);
}

#[tokio::test(start_paused = true)]
async fn nodes_of_one_process_have_separate_metrics() {
    let net = start_simulated(5, 1).await;
    let report = net.node(0).put(["one", "two"], &PutOptions::default()).await.unwrap();
    net.node(1).get(report.keys().chain([Key([1; 32])]), &GetOptions::default()).await.unwrap();
    let expected = [
        (0, r#"strew_put_samples_total{result="placed"} 2"#),
        (0, r#"strew_get_samples_total{result="found"} 0"#),
        (0, "strew_put_seconds_count 1"),
        (1, r#"strew_put_samples_total{result="placed"} 0"#),
        (1, r#"strew_get_samples_total{result="found"} 2"#),
        (1, r#"strew_get_samples_total{result="missing"} 1"#),
        (1, "strew_peers_known 4"),
    ];
    for (index, line) in expected {
        let lines = Vec::from_iter(net.node(index).get_metrics().iter().map(ToString::to_string));
        assert!(lines.iter().any(|actual| actual == line), "{line} is not in {lines:?}");
        assert!(lines.iter().all(|line| line.starts_with("strew_")));
    }
}

#[tokio::test]
async fn bind_names_invalid_setting() {
    let start = async |bind| Node::bind(bind, Config::default()).await;
    let node = start(create_bind_config(&["127.0.0.1:0"])).await.unwrap();
    let ipv4 = || create_bind_config(&["127.0.0.1:0"]);
    let advertise = |address: &str| ipv4().with_advertised_addresses([address.parse().unwrap()]);
    let cases = [
        (create_bind_config(&[]), "`listen` has no address"),
        (create_bind_config(&["127.0.0.1:0", "127.0.0.2:0"]), "`listen` takes one IPv4"),
        (advertise("0.0.0.0:1"), "is not a unicast address"),
        (advertise("[::1]:1"), "needs a `listen` address"),
        (
            create_bind_config(&["[::1]:0"]).with_bootnodes([node.local()]),
            "has no address of a family",
        ),
        (ipv4().with_secret_key([0; 32]), "not a secp256k1 key"),
    ];
    for (bind, expected) in cases {
        let message = start(bind).await.unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
    let result = start(BindConfig::new(node.get_listen_addresses().to_vec())).await;
    assert!(matches!(result, Err(BindError::Listen(..))));
}

#[tokio::test]
async fn bound_nodes_find_each_other_through_host_without_strew() {
    let host = Loopback::new(&Spec::real(1, 1)).unwrap().start().await.unwrap();
    let mut nodes = Vec::new();
    for expected in 0..3 {
        let bind = create_bind_config(&["127.0.0.1:0"]).with_secret_key([expected as u8 + 1; 32]);
        let node = Node::bind(bind, Config::default()).await.unwrap();
        node.join_through([strew::Peer::from_enr(host.discv5.local_enr())]).await;
        // A lookup asks the host only for the buckets around its target.
        for _ in 0..100 {
            if node.peers().len() < expected {
                node.refresh().await;
            }
        }
        assert_eq!(node.peers().len(), expected);
        nodes.push(node);
    }
    let report = nodes[2].put(["one"], &PutOptions::default()).await.unwrap();
    let results = nodes[0].get(report.keys(), &GetOptions::default()).await.unwrap();
    assert_eq!(results, [Retrieval::Found("one".into())]);
}

#[tokio::test]
async fn event_handler_keeps_neither_node_nor_discv5() {
    let service = Loopback::new(&Spec::real(1, 1)).unwrap().start().await.unwrap();
    let (discv5, mut events) =
        (service.discv5.clone(), service.discv5.event_stream().await.unwrap());
    let node = Node::attach(discv5, Config::default()).unwrap();
    let handler = node.create_event_handler();
    drop((service, node));
    let forward_events = async {
        while let Some(event) = events.recv().await {
            handler.handle_event(event);
        }
    };
    timeout(Duration::from_secs(30), forward_events).await.expect("discv5 has stopped");
}

#[tokio::test]
async fn borrowed_discv5_gets_entry_at_once_or_reports_full_enr() {
    let loopback = Loopback::new(&Spec::real(2, 1)).unwrap();
    let (service, full) = (loopback.start().await.unwrap(), loopback.start().await.unwrap());
    let (node, mut driver) = Node::attach_borrowed(&*service.discv5, Config::default()).unwrap();
    assert!(node.local().entry().is_some());
    assert!(matches!(node.get_reachability(), Reachability::Assumed(_)));
    node.shutdown().await;
    timeout(Duration::from_secs(30), driver.run_calls(&*service.discv5)).await.unwrap();

    pad_enr(&full.discv5);
    let error = Node::attach_borrowed(&*full.discv5, Config::default()).unwrap_err();
    assert_eq!(error, ConfigError::Advertise(AdvertiseError::NoRoom));
}
