//! Tests of the view's IP limits, source scores and eviction, without sockets.

use std::{
    net::SocketAddr,
    time::{Duration, Instant},
};

use enr::{CombinedKey, Enr};
use strew_wire::Peer;

use super::{table::MAX_CAPACITY_FACTOR, *};

fn create_record(key: &CombinedKey, address: &str, seq: u64) -> Peer {
    let (address, mut enr): (SocketAddr, _) = (address.parse().unwrap(), Enr::builder());
    enr.seq(seq).ip(address.ip());
    if address.is_ipv4() {
        enr.udp4(address.port())
    } else {
        enr.udp6(address.port())
    };
    Peer::from_enr(enr.build(key).unwrap())
}

fn create_peer(address: &str) -> Peer {
    create_record(&CombinedKey::generate_ed25519(), address, 1)
}

fn create_view(address: &str, capacity: usize) -> (View, Instant) {
    let now = Instant::now();
    (
        View::new(
            create_peer(address),
            true,
            ViewConfig { capacity, ..ViewConfig::new(std::sync::Arc::new(|_| true)) },
            now,
        ),
        now,
    )
}

#[test]
fn ip_limits_apply_to_public_addresses_only() {
    let admitted = |address: &dyn Fn(usize) -> String| {
        let (mut view, now) = create_view("10.0.0.1:1", 256);
        (1..=40)
            .filter(|n| view.add_host_peer(create_peer(&address(*n)), PeerStatus::Alive, now))
            .count()
    };
    assert_eq!(admitted(&|n| format!("203.0.113.1:{n}")), 4);
    assert_eq!(admitted(&|n| format!("203.0.113.{n}:1")), 16);
    assert_eq!(admitted(&|n| format!("[2001:db8::{n}]:1")), 4);
    assert_eq!(admitted(&|n| format!("[2001:db8:0:{n}::1]:1")), 16);
    assert_eq!(admitted(&|n| format!("203.0.{n}.1:1")), 40);
    assert_eq!(admitted(&|n| format!("192.168.0.7:{n}")), 40);
    assert_eq!(admitted(&|n| format!("127.0.0.1:{n}")), 40);
}

#[test]
fn ip_limits_apply_on_verification_and_address_change() {
    let (mut view, now) = create_view("10.0.0.1:1", 256);
    let same_address_peers =
        Vec::from_iter((1..=8).map(|port| create_peer(&format!("203.0.113.1:{port}"))));
    for (peer, source) in same_address_peers.iter().zip(1..) {
        assert!(view.add_reported_peer(
            peer.clone(),
            &create_peer(&format!("198.51.{source}.1:1")),
            now
        ));
    }
    same_address_peers
        .iter()
        .for_each(|peer| view.update_peer_status(peer, PeerStatus::Alive, now));
    assert_eq!(view.count_live_peers(), 4);
    let key = CombinedKey::generate_ed25519();
    assert!(view.add_host_peer(create_record(&key, "192.0.2.1:1", 1), PeerStatus::Alive, now));
    assert!(!view.add_host_peer(create_record(&key, "203.0.113.1:99", 2), PeerStatus::Alive, now));
}

#[test]
fn source_cannot_report_address_of_narrower_scope() {
    let sources = ["198.51.100.1:1", "192.168.0.2:1", "127.0.0.1:1"];
    for (address, expected) in [
        ("203.0.113.1:1", [true, true, true]),
        ("10.1.2.3:1", [false, true, true]),
        ("169.254.0.1:1", [false, true, true]),
        ("100.64.0.1:1", [false, true, true]),
        ("[fd00::1]:1", [false, true, true]),
        ("127.0.0.1:2", [false, false, true]),
        ("[::1]:2", [false, false, true]),
        ("224.0.0.1:1", [false; 3]),
        ("255.255.255.255:1", [false; 3]),
        ("0.0.0.0:1", [false; 3]),
        ("[ff02::1]:1", [false; 3]),
        ("203.0.113.1:0", [false; 3]),
    ] {
        let (mut view, now) = create_view("192.168.0.1:1", 256);
        assert_eq!(
            sources.map(|source| view.add_reported_peer(
                create_peer(address),
                &create_peer(source),
                now
            )),
            expected,
            "{address}"
        );
    }
}

#[test]
fn public_source_with_loopback_address_cannot_report_loopback_peer() {
    let ((mut view, now), mut enr) = (create_view("10.0.0.1:1", 256), Enr::builder());
    enr.ip4([198, 51, 100, 1].into()).udp4(1).ip6(std::net::Ipv6Addr::LOCALHOST).udp6(1);
    let source = Peer::from_enr(enr.build(&CombinedKey::generate_ed25519()).unwrap());
    assert!(!view.add_reported_peer(create_peer("127.0.0.1:2"), &source, now));
}

#[test]
fn may_dial_rejects_unverified_private_address_once_public_peer_is_known() {
    let ((mut view, now), [known_peer, unknown_peer]) =
        (create_view("192.168.0.1:1", 256), ["192.168.0.2:1", "192.168.0.3:1"].map(create_peer));
    assert!(view.may_dial(&unknown_peer));
    view.add_host_peer(known_peer.clone(), PeerStatus::Alive, now);
    view.add_host_peer(create_peer("203.0.113.1:1"), PeerStatus::Alive, now);
    assert!(view.may_dial(&known_peer) && !view.may_dial(&unknown_peer));
}

#[test]
fn source_causes_at_most_four_dials_and_does_not_block_subnet() {
    let ((mut view, now), byzantine_source) =
        (create_view("10.0.0.1:1", 256), create_peer("198.51.100.1:1"));
    let (keys, mut dial_count) =
        (Vec::from_iter((0..50).map(|_| CombinedKey::generate_ed25519())), 0);
    for (seq, key) in (1..=500).zip(keys.iter().cycle()) {
        let fake = create_record(key, &format!("203.0.113.{}:{seq}", seq % 250), seq);
        if view.add_reported_peer(fake.clone(), &byzantine_source, now) {
            dial_count += 1;
            view.update_peer_status(&fake, PeerStatus::Dead, now);
        }
    }
    assert_eq!(dial_count, 4);
    assert!(view.add_reported_peer(create_peer("203.0.113.1:1"), &create_peer("192.0.2.1:1"), now));
}

#[test]
fn source_of_dead_peers_is_banned_and_its_records_are_removed() {
    let ((mut view, now), byzantine_source) =
        (create_view("10.0.0.1:1", 256), create_peer("198.51.100.1:1"));
    let fakes = Vec::from_iter((0..50).map(|n| create_peer(&format!("203.0.{n}.1:1"))));
    assert!(fakes.iter().all(|fake| view.add_reported_peer(fake.clone(), &byzantine_source, now)));
    fakes[..8].iter().for_each(|fake| view.update_peer_status(fake, PeerStatus::Dead, now));
    assert!(
        !view.has_usable_peer()
            && !view.add_reported_peer(create_peer("192.0.2.1:1"), &byzantine_source, now)
    );
    assert!(view.add_reported_peer(
        create_peer("192.0.2.1:1"),
        &byzantine_source,
        now + Duration::from_secs(300)
    ));
}

#[test]
fn trim_retains_long_lived_peers_after_flood() {
    let (mut view, start) = create_view("10.0.0.1:1", 256);
    let old = Vec::from_iter((0..60).map(|_| create_peer("10.0.0.2:1")));
    old.iter().for_each(|peer| _ = view.add_host_peer(peer.clone(), PeerStatus::Alive, start));
    let later = start + Duration::from_secs(600);
    (0..6000)
        .for_each(|_| _ = view.add_host_peer(create_peer("10.0.0.3:1"), PeerStatus::Alive, later));
    assert_eq!(view.contacts.len(), 256 * MAX_CAPACITY_FACTOR);
    view.trim(later);
    view.trim(later + Duration::from_secs(600));
    let retained_count = old.iter().filter(|peer| view.get(peer.id()).is_some()).count();
    assert!(view.contacts.len() == 256 && retained_count >= 45, "{retained_count}");
}

#[test]
fn source_score_counts_peers_verified_by_host() {
    let ((mut view, now), source) = (create_view("10.0.0.1:1", 256), create_peer("10.0.0.2:1"));
    let named = Vec::from_iter((0..20).map(|_| create_peer("10.0.0.3:1")));
    assert!(named.iter().all(|peer| view.add_reported_peer(peer.clone(), &source, now)));
    named[..10]
        .iter()
        .for_each(|peer| _ = view.add_host_peer(peer.clone(), PeerStatus::Alive, now));
    named[10..].iter().for_each(|peer| view.update_peer_status(peer, PeerStatus::Dead, now));
    assert!(view.add_reported_peer(create_peer("10.0.0.4:1"), &source, now));
}
