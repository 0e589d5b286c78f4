//! Checks the neighbours of a holder, and the closest nodes to its pins.

use std::time::Duration;

use bytes::Bytes;
use futures::future::join_all;
use strew_wire::{Key, Peer, clock};
use tokio::time::sleep;

use super::pass::RepairPass;
use crate::{
    driver::Handle,
    protocol::{
        operation::LocateOperation,
        pin_table::WATCHED_NODE_COUNT,
        query::QueryKind,
        view::{Neighbourhood, PeerStatus},
    },
};

/// A sample is lost if all of its holders fail within about this time.
const CHECK_INTERVAL: Duration = Duration::from_secs(60);

/// The peers that can share a sample with this many replicas are checked. The refresh checks those
/// that share only samples with more.
const MAX_CHECKED_REPLICAS: usize = 3;

/// A change whose pass keeps failing is given up after this many.
const MAX_PASSES: usize = 5;

/// The pins whose closest nodes are looked up in one interval.
const PINS_PER_CHECK: usize = 32;

pub(crate) async fn run_repair(handle: Handle) {
    handle.wait_until_joined().await;
    let read_neighbourhood = || Neighbourhood::from_view(&handle.lock_state().view);
    // After a restart, every neighbour counts as new.
    let has_samples = || handle.get_config().store.usage().samples > 0;
    let mut last_neighbourhood =
        if has_samples() { Neighbourhood::default() } else { read_neighbourhood() };
    let (mut last_pin, mut pass_count) = (None, 0);
    loop {
        // Holders of one sample act at different times, so usually only the first sends it.
        let delay = CHECK_INTERVAL.mul_f64(handle.lock_state().generate_jitter());
        sleep(delay).await;
        last_pin = check_pins(&handle, last_pin).await;
        if !has_samples() {
            last_neighbourhood = read_neighbourhood();
            continue;
        }
        let neighbourhood = read_neighbourhood();
        check_neighbours(&handle).await;
        if handle.lock_state().view.is_offline() {
            continue;
        }
        let current = read_neighbourhood();
        // A peer that has just failed may have joined, and received samples, since the last pass.
        let old = [&last_neighbourhood, &neighbourhood];
        let is_complete = RepairPass::new(&handle).repair_samples(old, &current).await;
        pass_count += 1;
        if is_complete || pass_count == MAX_PASSES {
            (last_neighbourhood, pass_count) = (current, 0);
        }
    }
}

pub(crate) async fn check_neighbours(handle: &Handle) {
    let neighbourhood = Neighbourhood::from_view(&handle.lock_state().view);
    let peers = neighbourhood.list_possible_holders(MAX_CHECKED_REPLICAS);
    join_all(peers.map(|peer| check_peer(handle, peer))).await;
}

async fn check_peer(handle: &Handle, peer: &Peer) {
    let result = handle.link.request(peer, Bytes::new()).await;
    let view = &mut handle.lock_state().view;
    match result {
        Ok(_) => view.update_peer_status(peer, PeerStatus::Alive, clock::now()),
        Err(error) => _ = view.record_error(peer, error, clock::now()),
    }
}

/// Checks the pins after `last_key`, and returns where to continue.
async fn check_pins(handle: &Handle, last_key: Option<Key>) -> Option<Key> {
    let keys = handle.lock_state().announced_keys.pins.list_keys_after(last_key, PINS_PER_CHECK);
    keys.first()?;
    let (kind, deadline) =
        (QueryKind::FindPeers(WATCHED_NODE_COUNT), clock::now() + CHECK_INTERVAL);
    handle.run_operation(LocateOperation::new(keys.clone(), kind, deadline)).await;
    handle.update_state(|state| state.republish_moved_pins(&keys, handle.get_clock().now()));
    keys.get(PINS_PER_CHECK - 1).copied()
}
