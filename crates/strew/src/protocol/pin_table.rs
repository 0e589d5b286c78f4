//! The pin table of a node, and the encoding of pins as store labels.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::{Bound, Range},
    sync::Arc,
    time::{Duration, SystemTime},
};

use ssz::{Decode, Encode};
use ssz_derive::{Decode, Encode};
use strew_republish::Coverage;
use strew_wire::{
    Key, Kind,
    clock::{from_unix, unix},
};

use super::view::View;
use crate::{
    store::interface::Hold,
    types::{pin::PinOptions, put::PutOptions},
};

/// A pin is republished early if this many closest nodes to its key change, but not within
/// `MIN_RENEWAL_INTERVAL` of its last renewal.
pub(crate) const WATCHED_NODE_COUNT: u16 = 3;
const MIN_RENEWAL_INTERVAL: Duration = Duration::from_secs(300);

#[derive(Clone)]
pub(crate) struct Pin {
    pub(crate) key: Key,
    pub(crate) hold: Hold,
    /// The number of samples in the hold, or `None` if it has only the sample with the pin's key.
    pub(crate) members: Option<u64>,
    pub(crate) coverage: Coverage,
    pub(crate) options: Arc<PinOptions>,
    pub(crate) renewed: SystemTime,
    /// Until this time its leases are far from their end.
    pub(crate) next_renewal: SystemTime,
    /// Whether the hold has the root and the data shards of a file, from which a renewal computes
    /// the parity.
    pub(crate) is_file: bool,
    /// A digest of the closest nodes to its key, once they have been looked up.
    pub(crate) closest_nodes: Option<u32>,
}

/// This is persisted, so a format change requires a new variant.
#[derive(Encode, Decode)]
#[ssz(enum_behaviour = "union")]
enum Label {
    First(PinMetadata),
    File(PinMetadata),
}

#[derive(Encode, Decode)]
struct PinMetadata {
    key: Key,
    members: Option<u64>,
    coverage: Coverage,
    kind: Kind,
    replicas: u16,
    lease: u64,
    until: Option<u64>,
}

impl Pin {
    pub(crate) fn encode_label(&self) -> (Hold, Vec<u8>) {
        let PinOptions { until, put, .. } = &*self.options;
        let metadata = PinMetadata {
            key: self.key,
            members: self.members,
            coverage: self.coverage.clone(),
            kind: put.kind,
            replicas: put.replicas.get(),
            lease: put.lease.as_secs(),
            until: until.map(unix),
        };
        let label = if self.is_file { Label::File(metadata) } else { Label::First(metadata) };
        (self.hold, label.as_ssz_bytes())
    }

    pub(crate) fn from_label(hold: Hold, label: &[u8]) -> Option<Self> {
        let (is_file, PinMetadata { key, members, coverage, kind, replicas, lease, until }) =
            match Label::from_ssz_bytes(label).ok()? {
                Label::First(metadata) => (false, metadata),
                Label::File(metadata) => (true, metadata),
            };
        let (replicas, lease) = (replicas.try_into().ok()?, Duration::from_secs(lease));
        let put = PutOptions { kind, replicas, lease, ..PutOptions::default() };
        let options =
            Arc::new(PinOptions { until: until.map(from_unix), put, ..PinOptions::default() });
        Some(Self {
            key,
            hold,
            members,
            coverage,
            options,
            renewed: SystemTime::UNIX_EPOCH,
            next_renewal: SystemTime::UNIX_EPOCH,
            is_file,
            closest_nodes: None,
        })
    }
}

#[derive(Default)]
pub(crate) struct PinTable {
    pub(crate) by_key: BTreeMap<Key, Pin>,
    ends: BTreeSet<(SystemTime, Key)>,
    /// The keys of the pins that are due for renewal.
    due: BTreeSet<Key>,
    /// The next hold id to allocate. It and all higher ids are unused.
    pub(crate) next_hold: u64,
}

impl PinTable {
    pub(crate) fn len(&self) -> usize {
        self.by_key.len()
    }

    pub(crate) fn allocate_holds(&mut self, count: usize) -> Range<u64> {
        self.next_hold += count as u64;
        self.next_hold - count as u64..self.next_hold
    }

    pub(crate) fn get_coverage(&self, key: &Key) -> Option<&Coverage> {
        self.by_key.get(key).map(|pin| &pin.coverage)
    }

    pub(crate) fn keys(&self) -> impl Iterator<Item = &Key> {
        self.by_key.keys()
    }

    pub(crate) fn list_keys_after(&self, key: Option<Key>, count: usize) -> Vec<Key> {
        let range = (key.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded);
        self.by_key.range(range).take(count).map(|(key, _)| *key).collect()
    }

    /// Returns whether the closest nodes to a pin have changed. It is then due with its next cycle.
    pub(crate) fn update_closest_nodes(&mut self, key: &Key, view: &View, now: SystemTime) -> bool {
        let Some(pin) = self.by_key.get_mut(key) else { return false };
        let digest = compute_closest_digest(key, view);
        let has_moved = *pin.closest_nodes.get_or_insert(digest) != digest
            && now >= pin.renewed + MIN_RENEWAL_INTERVAL;
        if has_moved {
            (pin.closest_nodes, pin.renewed) = (Some(digest), SystemTime::UNIX_EPOCH);
        }
        has_moved
    }

    /// Marks the pins of `keys` as due if they were last renewed at least `min_interval` ago, unless
    /// their leases are far from their end and their closest nodes are the same.
    pub(crate) fn mark_due(
        &mut self,
        keys: &[Key],
        view: &View,
        min_interval: Duration,
        now: SystemTime,
    ) {
        let is_due = |pin: &&mut Pin| {
            pin.renewed == SystemTime::UNIX_EPOCH
                || now >= pin.next_renewal.max(pin.renewed + min_interval)
        };
        for key in keys {
            self.update_closest_nodes(key, view, now);
            if let Some(pin) = self.by_key.get_mut(key).filter(is_due) {
                (pin.renewed, pin.next_renewal) = (now, now);
                self.due.insert(*key);
            }
        }
    }

    pub(crate) fn postpone_renewal(&mut self, pins: &[Pin], view: &View, time: SystemTime) {
        for renewed in pins {
            // The pin may have been replaced by one with other options.
            let pin = self.by_key.get_mut(&renewed.key);
            pin.into_iter().filter(|pin| Arc::ptr_eq(&pin.options, &renewed.options)).for_each(
                |pin| {
                    (pin.next_renewal, pin.closest_nodes) =
                        (time, Some(compute_closest_digest(&pin.key, view)))
                },
            );
        }
    }

    /// Makes these pins due with the next cycle of their records, however soon that is.
    pub(crate) fn reset_renewal_times(&mut self, pins: &[Pin]) {
        for pin in pins {
            self.by_key.entry(pin.key).and_modify(|pin| pin.renewed = SystemTime::UNIX_EPOCH);
        }
    }

    pub(crate) fn take_due(&mut self) -> Vec<Pin> {
        std::mem::take(&mut self.due)
            .iter()
            .filter_map(|key| self.by_key.get(key).cloned())
            .collect()
    }

    pub(crate) fn get_next_end(&self) -> Option<SystemTime> {
        self.ends.first().map(|(until, _)| *until)
    }

    pub(crate) fn take_ended(&mut self, now: SystemTime) -> Vec<Hold> {
        let ended = self.ends.iter().take_while(|(until, _)| *until <= now).map(|(_, key)| *key);
        Vec::from_iter(ended).iter().filter_map(|key| self.remove(key)).collect()
    }

    /// Returns the hold of the pin that it replaces.
    pub(crate) fn insert(&mut self, pin: Pin) -> Option<Hold> {
        let replaced = self.remove(&pin.key).filter(|hold| *hold != pin.hold);
        self.ends.extend(pin.options.until.map(|until| (until, pin.key)));
        self.by_key.insert(pin.key, pin);
        replaced
    }

    pub(crate) fn remove(&mut self, key: &Key) -> Option<Hold> {
        let pin = self.by_key.remove(key)?;
        pin.options.until.inspect(|until| _ = self.ends.remove(&(*until, *key)));
        Some(pin.hold)
    }
}

fn compute_closest_digest(key: &Key, view: &View) -> u32 {
    let closest = view.iter_closest(key).filter(|contact| contact.is_alive());
    closest
        .take(WATCHED_NODE_COUNT.into())
        .fold(0, |digest, contact| digest ^ contact.id.get_suffix())
}
