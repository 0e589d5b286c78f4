//! The provider records that a receiver holds. No I/O.

use std::{
    collections::BTreeSet,
    time::{Duration, SystemTime},
};

use foldhash::HashMap;
use hashlink::LinkedHashMap;
use strew_wire::{
    Key, NodeId, Peer,
    message::provider::{Coverage, Token},
};

use crate::settings::Limits;

/// Above this number of proven holders, the one with the fewest records is evicted.
const MAX_HOLDERS: usize = 65_536;

/// A node that has announced that it holds a key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Provider {
    /// Its ENR.
    pub peer: Peer,
    /// Which blocks of the item it holds.
    pub coverage: Coverage,
}

/// A receiver's state for one holder, to persist across a restart.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HolderRecords {
    /// The ENR that the holder has proven.
    pub peer: Peer,
    /// The token that it was granted.
    pub token: Token,
    /// Its records with their expiry times, ordered by expiry.
    pub records: Vec<(Key, SystemTime, Coverage)>,
}

#[derive(Debug)]
pub(crate) struct Holder {
    pub(crate) peer: Peer,
    pub(crate) token: Token,
    /// The records with their expiry times. All have the same lifetime, so the first expires first.
    records: LinkedHashMap<Key, (SystemTime, Coverage)>,
    /// The time at which the holder is removed if it has no records.
    expires: SystemTime,
}

#[derive(Debug, Default)]
pub(crate) struct Records {
    holders: HashMap<NodeId, Holder>,
    /// The holders of each key, least recently announced first.
    by_key: HashMap<Key, Vec<NodeId>>,
    by_record_count: BTreeSet<(usize, NodeId)>,
    len: usize,
    last_sweep: Option<SystemTime>,
}

impl Records {
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn get_holder(&self, id: &NodeId) -> Option<&Holder> {
        self.holders.get(id)
    }

    pub(crate) fn save_records(&self) -> Vec<HolderRecords> {
        let save_holder = |holder: &Holder| HolderRecords {
            peer: holder.peer.clone(),
            token: holder.token,
            records: holder
                .records
                .iter()
                .map(|(key, (expires, coverage))| (*key, *expires, coverage.clone()))
                .collect(),
        };
        self.holders.values().filter(|holder| !holder.records.is_empty()).map(save_holder).collect()
    }

    /// Expiry times are capped at `now + limits.lifetime`, even if the clock has changed.
    pub(crate) fn restore_holder(
        &mut self,
        holder: HolderRecords,
        limits: &Limits,
        now: SystemTime,
    ) {
        let id = *holder.peer.id();
        self.add_holder(holder.peer, holder.token, now);
        for (key, expires, coverage) in
            holder.records.into_iter().filter(|(_, expires, _)| *expires > now)
        {
            self.insert(&id, key, coverage, limits, now.min(expires - limits.lifetime));
        }
    }

    /// Registers a holder that has responded at the address in its ENR.
    pub(crate) fn add_holder(&mut self, peer: Peer, token: Token, expires: SystemTime) {
        let id = *peer.id();
        if let Some(holder) = self.holders.get_mut(&id) {
            (holder.token, holder.expires) = (token, expires);
            if holder.peer.seq() <= peer.seq() {
                holder.peer = peer;
            }
            return;
        }
        if let Some(&(_, smallest_holder)) =
            self.by_record_count.first().filter(|_| self.holders.len() >= MAX_HOLDERS)
        {
            self.remove_holder(&smallest_holder);
        }
        self.holders.insert(id, Holder { peer, token, records: LinkedHashMap::new(), expires });
        self.by_record_count.insert((0, id));
    }

    /// Adds or refreshes a record of a known holder, and returns whether it was admitted.
    pub(crate) fn insert(
        &mut self,
        id: &NodeId,
        key: Key,
        coverage: Coverage,
        limits: &Limits,
        now: SystemTime,
    ) -> bool {
        self.remove(id, &key);
        let Some(record_count) = self.holders.get(id).map(|holder| holder.records.len()) else {
            return false;
        };
        if record_count >= limits.records_per_holder {
            return false;
        }
        let existing_holders =
            self.by_key.get(&key).filter(|holders| holders.len() >= limits.holders_per_key);
        if let Some(&oldest) = existing_holders.and_then(|holders| holders.first()) {
            self.remove(&oldest, &key);
        }
        if let Some(&(_, largest_holder)) =
            self.by_record_count.last().filter(|_| self.len >= limits.records)
        {
            self.remove_oldest(&largest_holder, |_| true);
        }
        self.update_records(id, |records| {
            _ = records.insert(key, (now + limits.lifetime, coverage))
        });
        self.by_key.entry(key).or_default().push(*id);
        true
    }

    pub(crate) fn get_providers(&self, key: &Key, now: SystemTime) -> Vec<Provider> {
        let get_provider = |id| {
            let holder = self.holders.get(id)?;
            let (_, coverage) = holder.records.get(key).filter(|(expires, _)| *expires > now)?;
            Some(Provider { peer: holder.peer.clone(), coverage: coverage.clone() })
        };
        self.by_key.get(key).into_iter().flatten().filter_map(get_provider).collect()
    }

    /// Removes expired records and holders. It scans every holder, so it runs at most once per
    /// second.
    pub(crate) fn remove_expired(&mut self, now: SystemTime) {
        if self.last_sweep.is_some_and(|last_sweep| now < last_sweep + Duration::from_secs(1)) {
            return;
        }
        self.last_sweep = Some(now);
        let get_next_expiry = |holder: &Holder| {
            holder.records.front().map_or(holder.expires, |(_, (expires, _))| *expires)
        };
        let due = self.holders.iter().filter(|(_, holder)| get_next_expiry(holder) <= now);
        for id in due.map(|(id, _)| *id).collect::<Vec<_>>() {
            while self.remove_oldest(&id, |expires| expires <= now) {}
            if self.holders.get(&id).is_some_and(|h| h.records.is_empty() && h.expires <= now) {
                self.remove_holder(&id);
            }
        }
    }

    fn remove_holder(&mut self, id: &NodeId) {
        while self.remove_oldest(id, |_| true) {}
        self.holders.remove(id);
        self.by_record_count.remove(&(0, *id));
    }

    fn remove_oldest(&mut self, id: &NodeId, should_remove: impl Fn(SystemTime) -> bool) -> bool {
        let oldest = self.holders.get(id).and_then(|holder| holder.records.front());
        let oldest =
            oldest.filter(|(_, (expires, _))| should_remove(*expires)).map(|(key, _)| *key);
        oldest.inspect(|key| self.remove(id, key)).is_some()
    }

    fn remove(&mut self, id: &NodeId, key: &Key) {
        self.update_records(id, |records| _ = records.remove(key));
        if let Some(holders) = self.by_key.get_mut(key) {
            holders.retain(|holder| holder != id);
            if holders.is_empty() {
                self.by_key.remove(key);
            }
        }
    }

    /// Applies `update` to a holder's records, and updates `len` and `by_record_count`.
    fn update_records(
        &mut self,
        id: &NodeId,
        update: impl FnOnce(&mut LinkedHashMap<Key, (SystemTime, Coverage)>),
    ) {
        let Some(holder) = self.holders.get_mut(id) else { return };
        let old_count = holder.records.len();
        update(&mut holder.records);
        self.len = self.len + holder.records.len() - old_count;
        self.by_record_count.remove(&(old_count, *id));
        self.by_record_count.insert((holder.records.len(), *id));
    }
}
