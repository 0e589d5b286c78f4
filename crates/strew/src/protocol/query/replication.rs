//! Replication by holders: when to use it, and which holders a request names.
//!
//! The originator sends each value once, and its receiver forwards it to the other holders. That
//! saves the originator's uplink, and costs one hop. The other holders are asked for confirmation
//! while the value is still on its way, and respond when it has arrived.

use std::time::Duration;

use smallvec::SmallVec;
use strew_wire::{
    LinkEstimate, NodeId, Peer,
    budget::{REQUEST_CHUNK, RUN},
    message::{Confirm, Replicate},
};

use super::{
    candidates::{Candidate, KeyContext},
    context::Context,
    key_table::{KeyPeerState, Phase},
    request::{Forwarding, KeyIndex, Outcome, PendingRequest, RequestKind},
    router::Router,
};

const MAX_CONFIRMATION_DELAY: Duration = Duration::from_millis(Confirm::MAX_DELAY_MS as u64);

/// Limits the time for which values are sent without an offer, since they may go to dead peers. Offers to
/// distant peers take less time.
const MAX_EARLY_TIME: Duration = Duration::from_millis(450);

/// Decides whether a put of `key_count` keys forwards replicas over this `link`. It keeps
/// `is_forwarding` unless the other choice is clearly faster, since a change routes its unsent keys again.
pub(super) fn select_replication(
    context: &mut Context,
    link: &LinkEstimate,
    key_count: usize,
    is_forwarding: bool,
) {
    let (Some(bytes), Some(window_size)) =
        (context.handler.get_forwardable_bytes(), link.upload_window_size)
    else {
        return;
    };
    // Forwarding pays off once the further replicas would occupy the uplink for a round trip.
    let min_packets = window_size.max(RUN) / if is_forwarding { 2 } else { 1 };
    let (packets, replicas) = (bytes / REQUEST_CHUNK, context.peer_count);
    if replicas <= Replicate::MAX_REPLICAS && (replicas - 1) * packets > min_packets {
        let early_time = (2 * link.mean_rtt).min(MAX_EARLY_TIME.max(link.rtt + link.rtt / 4));
        context.forwards_replicas = true;
        context.early_share =
            (window_size as f32 * early_time.div_duration_f32(link.mean_rtt)) / packets as f32;
        context.mean_value_size = bytes / key_count.max(1);
        context.packets_per_holder = replicas * packets / context.view.count_contacts().max(1);
    }
}

/// Whether `request` offers a large first replica, or sends one that has already waited for a slow peer.
pub(super) fn needs_priority(router: &Router, context: &Context, request: &PendingRequest) -> bool {
    let is_waiting = |index: &KeyIndex| {
        let key = &router.keys[*index];
        let is_slow = |state: &KeyPeerState| !router.peers[state.queue].is_reliable();
        key.phase == Phase::First
            && (request.kind == RequestKind::Keys || key.peer_states.iter().any(is_slow))
    };
    context.has_large_values() && request.key_indices.iter().any(is_waiting)
}

/// Selects the other holders of the first replicas that `request` carries. If those can wait for
/// the values, their keys are deferred only until no first replica is unsent.
pub(super) fn plan_forwarding(
    router: &mut Router,
    context: &Context,
    request: &PendingRequest,
) -> Option<Box<Forwarding>> {
    if !context.forwards_replicas
        || request.kind != RequestKind::Values
        || !request.peer.can_forward(Replicate::VERSION)
    {
        return None;
    }
    let mut forwarding = Forwarding::default();
    for &index in &request.key_indices {
        let (mut mask, mut can_wait) = (0, request.packets <= 2 * RUN);
        for target in select_targets(&router.build_key_context(context, index), request.peer.id()) {
            if let bit @ 1.. = add_target(&mut forwarding.targets, target.id().get_suffix()) {
                let queue = router.peers.find_or_create_queue(target);
                router.keys[index].find_or_create_peer_state(queue).is_target = true;
                (mask, can_wait) = (mask | bit, can_wait && can_confirm(target));
            }
        }
        if mask != 0 && can_wait {
            router.defer_key(index, context.now);
        }
        forwarding.masks.push(mask);
    }
    (!forwarding.targets.is_empty()).then(|| Box::new(forwarding))
}

/// Updates the phase of the key at `index` in `request`, whose peer has responded with `outcome`.
pub(super) fn update_phase(
    router: &mut Router,
    context: &Context,
    request: &PendingRequest,
    index: usize,
    outcome: Outcome,
) {
    let is_forwarded = request.forwarding.as_ref().is_some_and(|plan| plan.masks[index] != 0);
    let key_index = request.key_indices[index];
    let key = &mut router.keys[key_index];
    let settled_count = key.count_outcomes(Outcome::Settled);
    if outcome != Outcome::Settled {
        if is_forwarded && settled_count == 0 {
            key.phase = Phase::First;
            key.peer_states.iter_mut().for_each(|state| state.is_target = false);
        }
    } else if key.phase == Phase::First
        && (is_forwarded || context.forwards_replicas)
        && settled_count < context.peer_count
    {
        let compute_delay = |target: &KeyPeerState| {
            let remote_delay =
                MAX_CONFIRMATION_DELAY * can_confirm(&router.peers[target.queue].peer).into();
            estimate_forwarding_time(request.packets, context.rtt).saturating_sub(remote_delay)
        };
        let targets = key.peer_states.iter().filter(|state| state.is_target);
        let delay = targets.map(compute_delay).max().unwrap_or_default();
        router.defer_key(key_index, context.now + delay);
    }
}

/// How long the receiver of the confirmation `request` is to wait for forwarded values.
pub(super) fn compute_confirmation_delay(
    router: &Router,
    context: &Context,
    request: &PendingRequest,
) -> Duration {
    if !request.is_confirmation || !can_confirm(&request.peer) {
        return Duration::ZERO;
    }
    let get_acknowledgement_time = |state: &KeyPeerState| match state.pending {
        Some(RequestKind::Values) => Some(context.now + context.rtt / 2),
        _ => router.peers[state.queue].last_response.filter(|_| state.is_settled()),
    };
    let states = request.key_indices.iter().flat_map(|index| &router.keys[*index].peer_states);
    let last_time =
        states.filter(|state| !state.is_target).filter_map(get_acknowledgement_time).max();
    let duration = estimate_forwarding_time(context.mean_value_size / REQUEST_CHUNK, context.rtt);
    last_time
        .map_or(Duration::ZERO, |time| (time + duration - context.now).min(MAX_CONFIRMATION_DELAY))
}

fn select_targets<'q>(key: &KeyContext<'_, 'q>, first_holder: &NodeId) -> SmallVec<&'q Peer, 2> {
    let (replicas, local_id) = (key.query.peer_count, key.query.view.get_local_id());
    if key.state.phase != Phase::First {
        return SmallVec::new();
    }
    let candidates = key.select_candidates(replicas).candidates.into_iter().take(replicas);
    let others = candidates.filter(|Candidate { contact, peer_state, .. }| {
        ![first_holder, local_id].contains(&&contact.id)
            && contact.peer.entry().is_some_and(|entry| entry.rate.is_none())
            && peer_state.is_none_or(|state| !state.has_value())
    });
    others.take(replicas - 1).map(|candidate| &candidate.contact.peer).collect()
}

fn can_confirm(peer: &Peer) -> bool {
    peer.supports_version(Confirm::VERSION)
}

/// The time after its acknowledgement by which a holder has forwarded this many packets. It may need
/// a handshake, and then doubles a window of 32 packets in each round trip.
fn estimate_forwarding_time(packet_count: usize, rtt: Duration) -> Duration {
    let packets = packet_count.max(1) as f32;
    rtt.mul_f32(1.0 + (packets / 32.0 + 1.0).log2().ceil() + packets / 500.0)
}

/// Returns the bit of `suffix` in a mask, or 0 if there are too many targets.
fn add_target(targets: &mut Vec<u32>, suffix: u32) -> u16 {
    if !targets.contains(&suffix) && targets.len() < Replicate::MAX_TARGETS {
        targets.push(suffix);
    }
    targets.iter().position(|target| *target == suffix).map_or(0, |index| 1 << index)
}
