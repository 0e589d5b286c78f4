//! Builds CLOSER_NODES from the view.

use std::collections::BTreeMap;

use strew_wire::{
    Key, NodeId,
    message::{CloserNodes, Hints, MAX_RECORDS, OFFSET, Record, list},
};

use crate::protocol::view::{Contact, View};

/// The maximum number of peers returned for one key. An originator that needs more queries those
/// peers.
const MAX_PER_KEY: usize = 64;

/// Bounds the work for one request, however many keys it has.
const MAX_STEPS: usize = 32_768;

/// The same for crowded keys, whose peers are mostly the same.
const MAX_CROWDED_KEYS: usize = 4;

pub(super) struct CloserQuery<'a> {
    pub(super) from: &'a NodeId,
    pub(super) keys: &'a [Key],
    pub(super) among: u16,
    pub(super) hints: &'a Hints,
    /// The maximum total size of the ENRs in bytes.
    pub(super) max_record_bytes: usize,
}

pub(super) fn build_closer_nodes<'a>(view: &'a View, query: &CloserQuery<'_>) -> CloserNodes {
    let CloserQuery { from, hints, mut max_record_bytes, .. } = *query;
    if query.keys.is_empty() && hints.scope == Hints::NO_SCOPE {
        return CloserNodes::default();
    }
    let is_third_party =
        |contact: &Contact| contact.id != *from && contact.id != *view.get_local_id();
    let is_known = |contact: &Contact| hints.known.contains(&contact.peer.fingerprint());
    let mut selected: Vec<&Contact> = Vec::new();
    let mut try_select = |selected: &mut Vec<_>, contact: &'a Contact| {
        let size = OFFSET + contact.peer.record().len();
        let fits = selected.len() < MAX_RECORDS && size <= max_record_bytes;
        if fits {
            max_record_bytes -= size;
            selected.push(contact);
        }
        fits
    };
    for contact in rank_contacts(view, query).filter(|c| is_third_party(c) && !is_known(c)) {
        try_select(&mut selected, contact);
    }

    let mut answer = CloserNodes::default();
    if hints.scope != Hints::NO_SCOPE {
        let (around, depth) = (view.get_local_id().key(), view.compute_depth());
        let (mut complete, mut common_peer_count) = (depth, 0u8);
        let neighbours = view.iter_closest(&around).filter(|c| c.is_alive() && is_third_party(c));
        for contact in neighbours.take(MAX_RECORDS) {
            let shared = around.shared_bits(&contact.id);
            let fills_neighbours =
                shared >= hints.scope.into() && selected.len() < hints.neighbours.into();
            if shared < depth && !fills_neighbours {
                break;
            }
            if is_known(contact) {
                common_peer_count = common_peer_count.saturating_add((shared >= depth).into());
            } else if selected.iter().all(|c| c.id != contact.id) {
                let is_added = fills_neighbours && try_select(&mut selected, contact);
                complete = complete.max(if is_added { 0 } else { shared + 1 });
            }
        }
        let byte = |bits: usize| bits.try_into().unwrap_or(Hints::NO_SCOPE);
        (answer.depth, answer.familiar, answer.complete) =
            (byte(depth), common_peer_count, byte(complete));
    }
    answer.records = list(selected.iter().filter_map(|c| Record::new(c.peer.record().to_vec())));
    answer
}

/// Orders the live nodes closest to the keys by their best rank for any key, and then by the number
/// of keys for which they are among the closest.
fn rank_contacts<'a>(view: &'a View, query: &CloserQuery<'_>) -> impl Iterator<Item = &'a Contact> {
    let per_key = usize::from(query.among).clamp(1, MAX_PER_KEY);
    let stride = (query.keys.len() * per_key).div_ceil(MAX_STEPS).max(1);
    let mut uses = BTreeMap::new();
    let (crowd_test, mut crowded_count) = (view.build_crowd_test(), 0);
    for key in query.keys.iter().step_by(stride) {
        // For a crowded key, the requester needs the peers beyond the crowd, and enough of the crowd
        // to detect it.
        let diverse =
            view.select_diverse_peers(key, crowd_test.filter(|_| crowded_count < MAX_CROWDED_KEYS));
        crowded_count += usize::from(!diverse.is_empty());
        let count = if diverse.is_empty() { per_key } else { MAX_PER_KEY };
        let closest = view.iter_closest(key).filter(|contact| contact.is_alive()).take(count);
        let diverse = diverse
            .into_iter()
            .filter(|contact| contact.is_alive())
            .map(|contact| (per_key, contact));
        for (rank, contact) in closest.enumerate().chain(diverse) {
            let (best, keys, _) = uses.entry(contact.id).or_insert((rank, 0usize, contact));
            (*best, *keys) = (rank.min(*best), *keys + 1);
        }
    }
    let mut uses: Vec<_> = uses.into_values().collect();
    uses.sort_by_key(|(rank, keys, _)| (*rank, std::cmp::Reverse(*keys)));
    uses.into_iter().map(|(.., contact)| contact)
}
