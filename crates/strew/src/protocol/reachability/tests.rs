//! Runs rounds against scripted witnesses.

use std::{net::SocketAddr, sync::Arc, time::Instant};

use enr::{CombinedKey, Enr};
use rand::{SeedableRng, rngs::StdRng};
use strew_wire::{Entry, Family, Peer, message::Probed};

use super::round::{MAX_WITNESSES, ProbeTarget, Round, select_witnesses};
use crate::{
    protocol::view::{View, ViewConfig},
    types::reachability::Reachability,
};

fn create_address(subnet: u8) -> SocketAddr {
    ([203, 0, subnet, 1], 9000).into()
}

fn create_peer(subnet: u8) -> Peer {
    let mut enr = Enr::builder();
    enr.ip(create_address(subnet).ip()).udp4(9000).add_value(Entry::KEY, &Entry::new(0).encode());
    Peer::from_enr(enr.build(&CombinedKey::generate_ed25519()).unwrap())
}

/// The node is at address 100, behind NAT unless `is_open`. Witness 0 reports
/// `claimed`, if it is set, and that it reaches every address.
fn run_round(witness_count: u8, claimed: Option<SocketAddr>, is_open: bool) -> Reachability {
    let (now, actual) = (Instant::now(), create_address(100));
    let mut view = View::new(create_peer(100), false, ViewConfig::new(Arc::new(|_| true)), now);
    view.add_host_peers(
        (0..witness_count).map(|subnet| (create_peer(subnet), true)).collect(),
        now,
    );
    let witnesses = select_witnesses(&view, MAX_WITNESSES, &mut StdRng::seed_from_u64(1));
    let (mut round, mut probes) = (Round::new(witnesses, Family::Ipv4, None, true), Vec::new());
    for _ in 0..20 {
        if let Some(result) = round.poll_probes(*view.get_local_id(), &mut probes) {
            return result;
        }
        for (id, target) in probes.drain(..) {
            let address = match target {
                ProbeTarget::Witness(_, probe) => probe.address.map(SocketAddr::from),
                ProbeTarget::Local(address) => Some(address),
            };
            let claimed = claimed.filter(|_| id == Some(0));
            let is_reached =
                address.map(|address| claimed.is_some() || (address == actual && is_open));
            round.handle_response(
                id,
                Some(Probed { source: Some(claimed.unwrap_or(actual).into()), is_reached }),
            );
        }
    }
    panic!("the round does not end");
}

#[test]
fn honest_witnesses_find_address_in_network_of_any_size() {
    for count in [1, 2, 3, 10] {
        assert_eq!(run_round(count, None, true), Reachability::Reachable(create_address(100)));
        assert_eq!(run_round(count, None, false), Reachability::Unreachable(create_address(100)));
    }
}

#[test]
fn one_liar_cannot_make_node_advertise_address_at_which_it_is_not_reached() {
    let (victim, private) = (create_address(200), ([192, 168, 0, 2], 9000).into());
    for count in 1..=6 {
        for claimed in [victim, private] {
            let result = run_round(count, Some(claimed), true);
            assert_eq!(
                result == Reachability::Reachable(create_address(100)),
                count > 1,
                "{count}"
            );
            assert!(result != Reachability::Reachable(claimed));
        }
        assert!(!run_round(count, Some(create_address(100)), false).is_holder(), "{count}");
    }
}
