//! Nodes with default settings that find their addresses, behind NAT and on both address families.

use std::{
    net::{Ipv6Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use rand::{RngExt, SeedableRng, rngs::StdRng};
use strew::{
    Bytes, Config, Family, FileError, GetOptions, Key, Node, PinOptions, PutOptions, Reachability,
    Retrieval, Transport,
};
use strew_sim::{AccessLink, Conditions, Endpoint, Network, generate_key};
use strew_testnet::{Spec, Testnet};
use tokio::time::{Instant, sleep};

use crate::harness::assert_readable;

const IPV4: &[Family] = &[Family::Ipv4];
const IPV6: &[Family] = &[Family::Ipv6];
const DUAL_STACK: &[Family] = &[Family::Ipv4, Family::Ipv6];

struct Internet {
    network: Network,
    hosts: Vec<(Arc<Endpoint>, Node)>,
    rng: StdRng,
}

#[derive(Clone, Copy, Default)]
struct HostSpec {
    link: AccessLink,
    /// Whether its ENR has its addresses from the start.
    is_advertised: bool,
}

fn create_nat_spec() -> HostSpec {
    HostSpec { link: AccessLink { has_nat: true, ..AccessLink::default() }, is_advertised: false }
}

fn create_advertised_spec() -> HostSpec {
    HostSpec { is_advertised: true, ..HostSpec::default() }
}

fn create_address(index: usize, family: Family) -> SocketAddr {
    match family {
        Family::Ipv4 => ([203, 1, index as u8, 1], 9000).into(),
        Family::Ipv6 => (Ipv6Addr::new(0x2001, 0xdb8, index as u16, 0, 0, 0, 0, 1), 9000).into(),
    }
}

impl Internet {
    /// Starts the bootnode, which is host 0.
    fn new(seed: u64, families: &[Family]) -> Self {
        let conditions =
            Conditions { latency: Duration::from_millis(40), loss: 0.01, ..Conditions::default() };
        let (network, rng) = (Network::new(seed, conditions), StdRng::seed_from_u64(seed));
        let mut internet = Self { network, hosts: Vec::new(), rng };
        internet.start_host(families, create_advertised_spec());
        internet
    }

    fn start_host(&mut self, families: &[Family], spec: HostSpec) -> Node {
        let addresses =
            Vec::from_iter(families.iter().map(|f| create_address(self.hosts.len(), *f)));
        let advertised = if spec.is_advertised { &addresses[..] } else { &[] };
        let endpoint = self.network.add_endpoint_at(
            generate_key(&mut self.rng),
            addresses.clone(),
            advertised,
        );
        self.network.lock_links().set_access_link(endpoint.local().id(), spec.link);
        self.hosts.first().inspect(|(_, bootnode)| endpoint.add_bootnode(bootnode.local()));
        let config = Config { seed: Some(self.rng.random()), ..Config::default() };
        let node = Node::new(endpoint.clone(), config).unwrap();
        let receiver = node.clone();
        endpoint.listen_with_source(move |inbound, source| {
            source.inspect(|source| receiver.note_socket_address(inbound.from, *source));
            receiver.receive(inbound);
        });
        self.hosts.push((endpoint, node.clone()));
        node
    }

    fn start_hosts(&mut self, count: usize, families: &[Family], spec: HostSpec) -> Vec<Node> {
        (0..count).map(|_| self.start_host(families, spec)).collect()
    }

    async fn wait_until_settled(&self) {
        sleep(Duration::from_secs(30)).await;
    }

    fn generate_file(&mut self) -> Vec<u8> {
        (0..50_000).map(|_| self.rng.random()).collect()
    }
}

async fn wait_until(timeout_seconds: u64, predicate: impl Fn() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(timeout_seconds);
    while !predicate() {
        assert!(Instant::now() < deadline, "the condition is false after {timeout_seconds} s");
        sleep(Duration::from_millis(100)).await;
    }
}

fn count_live_peers(node: &Node) -> usize {
    node.peers().iter().filter(|peer| peer.alive).count()
}

async fn read_file(node: &Node, key: Key) -> Result<Vec<u8>, FileError> {
    let mut content = Vec::new();
    node.get_file(key, &mut content, &GetOptions::default()).await.map(|_| content)
}

#[tokio::test(start_paused = true)]
async fn nodes_with_only_a_bootnode_form_a_network_within_30_seconds() {
    for (seed, count) in [(1, 1), (2, 2), (3, 5), (4, 19)] {
        let mut internet = Internet::new(seed, IPV4);
        internet.start_hosts(count, IPV4, HostSpec::default());
        let is_member = |(index, (_, node)): (usize, &(_, Node))| {
            let address = create_address(index, Family::Ipv4);
            node.get_reachability() == Reachability::Reachable(address)
                && node.local().udp4() == Some(address)
                && count_live_peers(node) == count
        };
        wait_until(30, || internet.hosts.iter().enumerate().all(is_member)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn nodes_behind_nat_hold_nothing_and_their_files_are_read_by_a_new_node() {
    for (seed, is_advertised) in [(1, false), (2, true)] {
        let mut internet = Internet::new(seed, IPV4);
        let public = internet.start_hosts(11, IPV4, HostSpec::default());
        internet.wait_until_settled().await;
        let private =
            internet.start_hosts(12, IPV4, HostSpec { is_advertised, ..create_nat_spec() });
        // The first put starts while the addresses are being tested.
        for originator in [&private[0], &public[0], &private[1]] {
            let content = internet.generate_file();
            let key = originator.put_file(&content[..], &PutOptions::default()).await.unwrap().key;
            let reader = internet.start_host(IPV4, HostSpec::default());
            assert_eq!(read_file(&reader, key).await.unwrap(), content);
            internet.wait_until_settled().await;
        }
        for node in &private {
            assert!(matches!(node.get_reachability(), Reachability::Unreachable(_)));
            assert_eq!((node.usage().samples, node.local().entry()), (0, None));
            let is_listed =
                |other: &Node| other.peers().iter().any(|p| p.peer.id() == node.local().id());
            assert!(!public.iter().any(is_listed));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn nat_that_filters_only_by_ip_address_is_detected_by_third_party() {
    let mut internet = Internet::new(1, IPV4);
    internet.start_hosts(200, IPV4, create_advertised_spec());
    sleep(Duration::from_secs(60)).await;
    let link = AccessLink { nat_ignores_port: true, ..create_nat_spec().link };
    for node in internet.start_hosts(5, IPV4, HostSpec { link, is_advertised: false }) {
        node.joined().await;
        assert!(matches!(node.get_reachability(), Reachability::Unreachable(_)));
    }
}

#[tokio::test(start_paused = true)]
async fn node_behind_nat_renews_its_pins_and_stores_once_its_port_is_forwarded() {
    let mut internet = Internet::new(1, IPV4);
    let public = internet.start_hosts(4, IPV4, HostSpec::default());
    let node = internet.start_host(IPV4, create_nat_spec());
    internet.wait_until_settled().await;
    let (content, lease) = (internet.generate_file(), Duration::from_hours(2));
    let options =
        PinOptions { put: PutOptions { lease, ..PutOptions::default() }, ..PinOptions::default() };
    let key = node.put_and_pin_file(&content[..], &options).await.unwrap().key;
    sleep(2 * lease).await;
    assert_eq!(read_file(&public[0], key).await.unwrap(), content);
    assert_eq!(public[0].find_providers([key], None).await[0].len(), 0);

    internet.network.lock_links().set_access_link(node.local().id(), AccessLink::default());
    wait_until(30, || node.get_reachability().is_holder() && count_live_peers(&public[0]) == 5)
        .await;
    internet.network.lock_links().set_access_link(node.local().id(), create_nat_spec().link);
    wait_until(330, || !node.get_reachability().is_holder() && count_live_peers(&public[0]) == 4)
        .await;
}

#[tokio::test(start_paused = true)]
async fn node_that_moves_stores_again_within_60_seconds() {
    for seed in 1..=3 {
        let mut internet = Internet::new(seed, IPV4);
        let nodes = internet.start_hosts(5, IPV4, HostSpec::default());
        internet.wait_until_settled().await;
        let (address, id) = (create_address(99, Family::Ipv4), *nodes[0].local().id());
        internet.hosts[1].0.move_to_address(address);
        let is_known = |node: &Node| {
            node.peers()
                .iter()
                .any(|p| p.alive && *p.peer.id() == id && p.peer.udp4() == Some(address))
        };
        wait_until(60, || nodes[1..].iter().all(is_known)).await;
        nodes[1].put_file(&internet.generate_file()[..], &PutOptions::default()).await.unwrap();
        assert!(nodes[0].usage().samples > 0);
    }
}

#[tokio::test(start_paused = true)]
async fn mixed_families_read_every_file_or_are_told_why_not() {
    let mut internet = Internet::new(1, DUAL_STACK);
    let mut members = internet.start_hosts(6, IPV4, HostSpec::default());
    members.extend(internet.start_hosts(2, DUAL_STACK, create_advertised_spec()));
    let clients = internet.start_hosts(2, IPV6, create_advertised_spec());
    internet.wait_until_settled().await;
    for originator in [&members[0], &members[7], &clients[0]] {
        let content = internet.generate_file();
        let key = originator.put_file(&content[..], &PutOptions::default()).await.unwrap().key;
        for reader in &members {
            assert_eq!(read_file(reader, key).await.unwrap(), content);
        }
        match read_file(&clients[1], key).await {
            Err(FileError::MissingFamily(_, Family::Ipv4)) => {
                assert!(originator.get_reachability().is_holder())
            }
            result => assert_eq!(result.unwrap(), content),
        }
    }
    assert_eq!(clients[0].get_reachability(), Reachability::MissingFamily(Family::Ipv4));
    assert_eq!(clients[0].usage().samples, 0);
    let get_absent_key =
        async |node: &Node| node.get([Key([7; 32])], &GetOptions::default()).await.unwrap();
    assert_eq!(get_absent_key(&clients[0]).await, [Retrieval::CouldNotAsk]);
    assert_eq!(get_absent_key(&members[0]).await, [Retrieval::NotThere]);
}

#[tokio::test(start_paused = true)]
async fn dual_stack_node_adopts_family_of_ipv6_network() {
    let mut internet = Internet::new(1, IPV6);
    let mut nodes = internet.start_hosts(2, IPV6, HostSpec::default());
    nodes.push(internet.start_host(DUAL_STACK, HostSpec::default()));
    wait_until(30, || nodes.iter().all(|node| count_live_peers(node) == 3)).await;
    assert_eq!(
        nodes[2].get_reachability(),
        Reachability::Reachable(create_address(3, Family::Ipv6))
    );
}

#[tokio::test(start_paused = true)]
async fn dual_stack_node_dials_other_family_before_it_gives_up_a_peer() {
    let mut internet = Internet::new(1, DUAL_STACK);
    let nodes = internet.start_hosts(2, DUAL_STACK, create_advertised_spec());
    internet.wait_until_settled().await;
    internet.hosts[2].0.move_to_address(create_address(99, Family::Ipv4));
    let report = nodes[0].put([Bytes::from("value")], &PutOptions::default()).await.unwrap();
    assert_eq!((report.copies(), nodes[1].usage().samples), (3, 1));
}

#[tokio::test(start_paused = true)]
async fn half_of_the_nodes_behind_nat_do_not_slow_a_put() {
    let values =
        Vec::from_iter((0..256u32).map(|index| Bytes::from(index.to_le_bytes().repeat(140))));
    let measure_put = async |nat| {
        let net = Testnet::start(&Spec { nat, ..Spec::simulated(400, 1) }).await.unwrap();
        let (node, options) = (net.node(0), PutOptions::default());
        let (report, cost) = net.measure_cost(node.put(values.clone(), &options)).await;
        assert_readable(&net.node(1), &report.unwrap(), &values).await;
        assert!(net.collect_node_rows().iter().all(|row| !row.nat || row.stored_samples == 0));
        cost.ms
    };
    assert!(measure_put(0.5).await <= 1.25 * measure_put(0.0).await);
}
