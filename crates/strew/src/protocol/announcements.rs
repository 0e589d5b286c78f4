//! The keys that a node announces as their provider.

use std::collections::BTreeMap;

use strew_republish::{Coverage, Holder};
use strew_wire::{Key, Peer};

use super::{
    environment::LinkStatus,
    pin_table::PinTable,
    settings::Settings,
    view::{PeerStatus, View},
};
use crate::types::provider::ProvideError;

#[derive(Default)]
pub(crate) struct AnnouncedKeys {
    pub(crate) provided: BTreeMap<Key, Coverage>,
    pub(crate) pins: PinTable,
}

impl AnnouncedKeys {
    pub(crate) fn get_coverage(&self, key: &Key) -> Option<&Coverage> {
        self.pins.get_coverage(key).or(self.provided.get(key))
    }

    pub(super) fn list_keys(&self) -> Vec<Key> {
        self.provided.keys().chain(self.pins.keys()).copied().collect()
    }

    /// Checks that a network of `nodes` participants admits the distinct `keys` besides these.
    pub(super) fn check_capacity(
        &self,
        keys: &[Key],
        nodes: usize,
        settings: &Settings,
    ) -> Result<(), ProvideError> {
        let new_count = keys.iter().filter(|key| self.get_coverage(key).is_none()).count();
        let records = self.provided.len() + self.pins.len() + new_count;
        match settings.republish.capacity(nodes) {
            _ if settings.client_only => Err(ProvideError::ClientOnly),
            capacity if records > capacity => {
                Err(ProvideError::NetworkTooSmall { nodes, capacity, records })
            }
            _ => Ok(()),
        }
    }
}

/// The node, as its publisher sees it.
pub(super) struct LocalHolder<'a> {
    pub(super) keys: &'a AnnouncedKeys,
    pub(super) view: &'a View,
    pub(super) link: &'a dyn LinkStatus,
}

impl Holder for LocalHolder<'_> {
    fn get_local_peer(&self) -> Peer {
        self.link.get_local_peer()
    }

    fn get_coverage(&self, key: &Key) -> Option<Coverage> {
        self.keys.get_coverage(key).cloned()
    }

    fn select_receivers(&self, key: &Key, count: usize) -> Vec<Peer> {
        // A reader could not fetch anything from a node that is not reachable.
        if !self.view.is_participant() {
            return Vec::new();
        }
        let usable = self.view.iter_closest(key).filter(|c| c.status != PeerStatus::Dead);
        let mut receivers = Vec::from_iter(usable.take(count).map(|contact| contact.peer.clone()));
        for contact in self.view.select_diverse_peers(key, self.view.build_crowd_test()) {
            if !receivers.contains(&contact.peer) {
                receivers.push(contact.peer.clone());
            }
        }
        receivers
    }
}
