//! Selects the peers that the values of a REPLICATE request are forwarded to.
//!
//! The requester names the targets, but cannot choose them freely. A value goes only to live peers
//! that this node also ranks among the closest to its key, and to fewer than `among` of them.

use smallvec::SmallVec;
use strew_wire::{Key, Peer, message::Replicate};

use crate::protocol::{
    query::SEARCH_WIDTH,
    view::{Contact, View},
};

/// A target may rank this far beyond `among`, since the requester may not know every closer peer.
const MAX_RANK_SLACK: usize = 4;

/// Returns the peers among `targets` that are selected by `mask` and may receive the value of `key`.
pub(super) fn select_targets<'a>(
    view: &'a View,
    key: &Key,
    among: u16,
    targets: &[u32],
    mask: u16,
) -> SmallVec<&'a Peer, 2> {
    let is_named = |contact: &&Contact| {
        let index = targets.iter().position(|suffix| *suffix == contact.id.get_suffix());
        index.is_some_and(|index| mask >> index & 1 == 1)
    };
    // Forwarded packets would count against the total limit of a rate-limited peer.
    let is_eligible = |contact: &&Contact| {
        contact.id != *view.get_local_id()
            && contact.peer.entry().is_some_and(|entry| entry.rate.is_none())
    };
    let among = usize::from(among);
    let max_count =
        among.min(Replicate::MAX_REPLICAS).saturating_sub(1).min(mask.count_ones() as usize);
    let closest = view.iter_closest(key).filter(|contact| contact.is_alive());
    let named = closest.take(SEARCH_WIDTH.min(among + MAX_RANK_SLACK)).filter(is_named);
    named.filter(is_eligible).take(max_count).map(|contact| &contact.peer).collect()
}
