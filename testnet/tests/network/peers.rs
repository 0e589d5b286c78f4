use std::{sync::Arc, time::Duration};

use strew::{Config, ConfigError, ContentHash, Kind, Node, Peer, Transport};
use strew_sim::{Conditions, Network};
use strew_testnet::{Spec, Tables, samples};
use strew_wire::{AdvertiseError, Entry};
use tokio::time::sleep;

use crate::harness::*;

fn has_peer(node: &Node, peer: &Peer) -> bool {
    node.peers().iter().any(|info| info.peer.id() == peer.id())
}

#[tokio::test(start_paused = true)]
async fn put_stores_on_closest_after_join_through_one_bootnode() {
    let net =
        start_configured(&Spec { tables: Tables::Joined, ..Spec::simulated(300, 1) }, |_, _| ())
            .await;
    let values = samples(500, 560, 1);
    let report = net.node(0).put(values.clone(), &create_put_options(3)).await.unwrap();
    assert_on_closest(&net, &report, 3);
    assert_readable(&net.node(1), &report, &values).await;
}

#[tokio::test(start_paused = true)]
async fn refresh_removes_dead_peers_and_updates_enrs() {
    let mut net =
        start_configured(&Spec { tables: Tables::Joined, ..Spec::simulated(30, 1) }, |_, _| ())
            .await;
    let changing_endpoint = net.get_simulation().unwrap().add_endpoint();
    let node = Node::new(changing_endpoint.clone(), Config::default()).unwrap();
    let receiver = node.clone();
    changing_endpoint.listen(move |inbound| receiver.receive(inbound));
    node.add_peers([net.hosts()[3].record().clone()]);
    let late_index = net.join_new_host(4).await.unwrap();
    sleep(Duration::from_secs(10)).await;
    let stopped_peer = net.hosts()[late_index].record().clone();
    assert!(
        (0..30).all(|host| has_peer(&net.node(host), &stopped_peer)
            && has_peer(&net.node(host), &node.local()))
    );

    net.stop_host(late_index);
    changing_endpoint.set_enr_key("new", b"entry").unwrap();
    sleep(Duration::from_secs(360)).await;
    for host in 0..30 {
        let peers = net.node(host).peers();
        assert!(peers.iter().all(|info| info.peer != stopped_peer));
        assert!(peers.iter().any(|info| info.alive && info.peer == node.local()));
    }
}

#[tokio::test(start_paused = true)]
async fn add_peers_accepts_only_valid_participants_that_pass_filter() {
    let network = Network::new(1, Conditions::default());
    let create_peer = |entry: Option<Entry>| {
        let endpoint = network.add_endpoint();
        entry.inspect(|entry| endpoint.advertise(*entry).unwrap());
        endpoint.local()
    };
    let [valid, banned, target] = [(); 3].map(|()| create_peer(Some(Entry::new(5))));
    let mut forged = target.record().to_vec();
    *forged.last_mut().unwrap() ^= 1;
    let banned_id = *banned.id();
    let config = Config {
        network: 5,
        refresh: None,
        filter: Some(Arc::new(move |peer| *peer.id() != banned_id)),
        ..Config::default()
    };
    let node = Node::new(network.add_endpoint(), config).unwrap();
    let others = [
        create_peer(None),
        create_peer(Some(Entry::new(6))),
        Peer::parse(&forged).unwrap(),
        banned,
        node.local(),
    ];
    assert_eq!(node.add_peers(others), 0);
    assert_eq!(node.add_peers([valid.clone(), valid]), 1);
}

#[tokio::test(start_paused = true)]
async fn client_only_node_puts_and_gets_and_is_in_no_view() {
    let spec = Spec { tables: Tables::Joined, ..Spec::simulated(20, 1) };
    let net = start_configured(&spec, |index, config| config.client_only = index == 0).await;
    let (client, values) = (net.node(0), samples(200, 100, 1));
    let report = client.put(values.clone(), &create_put_options(3)).await.unwrap();
    assert_on_closest(&net, &report, 3);
    assert_readable(&client, &report, &values).await;
    assert_eq!(client.local().entry(), None);
    assert!((1..20).all(|host| !has_peer(&net.node(host), &client.local())));
}

#[tokio::test(start_paused = true)]
async fn warm_up_respects_connection_limit_and_view_shrinks_to_capacity() {
    let net = start_configured(&Spec::simulated(1000, 1), |_, config| {
        (config.connections, config.view_capacity) = (300, 256)
    })
    .await;
    let node = net.node(0);
    let warm = node.warm_up(None).await;
    assert!(warm.open == 300 && warm.known > 900, "{warm:?}");
    sleep(Duration::from_secs(400)).await;
    assert_eq!(node.peers().len(), 255);
    let neighbours = net.find_closest(&net.hosts()[0].get_id().key(), 20);
    assert!(neighbours[1..].iter().all(|host| has_peer(&node, net.hosts()[*host].record())));
    assert_on_closest(
        &net,
        &node.put(samples(500, 100, 1), &create_put_options(2)).await.unwrap(),
        2,
    );
}

#[tokio::test(start_paused = true)]
async fn node_rejects_invalid_config() {
    let network = Network::new(1, Conditions::default());
    let padded_endpoint = network.add_endpoint();
    padded_endpoint.set_enr_key("pad", &[0xff; 150]).unwrap();
    assert_eq!(
        Node::new(padded_endpoint, Config::default()).err(),
        Some(AdvertiseError::NoRoom.into())
    );
    let start = |config| Node::new(network.add_endpoint(), config).err();
    let duplicate_kind_config = Config {
        validators: vec![Arc::new(ContentHash), Arc::new(ContentHash)],
        ..Config::default()
    };
    assert_eq!(start(duplicate_kind_config), Some(ConfigError::DuplicateKind(Kind::CONTENT)));
    let error = start(Config { connections: 0, ..Config::default() }).unwrap();
    assert_eq!(error.to_string(), "`connections` must be at least 1");
}
