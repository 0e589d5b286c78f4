//! The subscriptions of other nodes to samples that this node expects.

use std::{
    collections::{BTreeMap, VecDeque},
    time::{Duration, Instant},
};

use bytes::Bytes;
use foldhash::{HashMap, HashSet};
use strew_wire::{
    Key, Kind, NodeId, Peer,
    message::{MAX_VALUES, Subscribe},
};

use super::quota::Sender;

/// The limits on the keys that are subscribed to or being delivered.
const MAX_KEYS_PER_PEER: usize = 1024;
const MAX_KEYS: usize = 65_536;

/// The limit on the keys that this node subscribes to for others.
const MAX_RELAYED_KEYS: usize = 4096;

/// The latest relayed values are kept for late subscribers, up to this many and this size.
const MAX_CACHED_VALUES: usize = 32;
const MAX_CACHED_VALUE_SIZE: usize = 64 << 10;
const CACHE_TTL: Duration = Duration::from_secs(4);

pub(crate) const MAX_SUBSCRIPTION: Duration = Duration::from_secs(30);

/// Bounds the time that a request spends on estimating the load.
const MAX_SCANNED_KEYS: usize = 512;

/// A full table is searched for expired subscriptions at most this often.
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub(crate) struct Subscription {
    pub(crate) subscriber: Peer,
    pub(crate) sender: Sender,
    /// As [`Subscribe::rank`].
    pub(crate) rank: u8,
    pub(crate) since: Instant,
    pub(crate) until: Instant,
}

/// One DELIVER request. Without keys it only measures the round trip for a later one.
pub(crate) struct Delivery {
    pub(crate) subscriber: Peer,
    pub(crate) sender: Sender,
    /// The keys whose values are sent, and those that are only announced.
    pub(crate) pushed: Vec<Key>,
    pub(crate) announced: Vec<Key>,
    /// The value of the only pushed key, if it is relayed instead of being read from the store.
    pub(crate) relayed_value: Option<Bytes>,
    /// Whether the subscriber has asked this node as a holder. Others then usually wait for it to pass the value on.
    pub(crate) has_priority: bool,
}

/// The samples of one kind that this node is to subscribe to for others.
pub(crate) struct Relay {
    pub(crate) kind: Kind,
    pub(crate) keys: Vec<Key>,
    pub(crate) until: Instant,
}

#[derive(Default)]
pub(crate) struct Subscriptions {
    by_key: HashMap<Key, Vec<Subscription>>,
    counts: KeyCounts,
    due: VecDeque<Delivery>,
    relayed_keys: HashSet<(Kind, Key)>,
    due_relays: Vec<Relay>,
    /// Each value, and the time until which it is passed on.
    cached_values: VecDeque<(Kind, Key, Bytes, Instant)>,
    next_sweep: Option<Instant>,
}

#[derive(Default)]
struct KeyCounts {
    by_peer: HashMap<NodeId, usize>,
    total: usize,
}

impl Delivery {
    fn new(subscription: &Subscription) -> Self {
        let Subscription { subscriber, sender, rank, .. } = subscription.clone();
        Self {
            subscriber,
            sender,
            pushed: Vec::new(),
            announced: Vec::new(),
            relayed_value: None,
            has_priority: rank != Subscribe::RELAY,
        }
    }

    /// The share of the limits that it holds until it ends.
    pub(crate) fn get_charge(&self) -> usize {
        (self.pushed.len() + self.announced.len()).max(1)
    }
}

impl KeyCounts {
    fn try_add(&mut self, peer: NodeId) -> bool {
        let peer_count = self.by_peer.get(&peer).copied().unwrap_or(0);
        let has_capacity = self.total < MAX_KEYS && peer_count < MAX_KEYS_PER_PEER;
        if has_capacity {
            self.by_peer.insert(peer, peer_count + 1);
            self.total += 1;
        }
        has_capacity
    }

    fn subtract(&mut self, peer: &NodeId, count: usize) {
        self.total -= count;
        if let Some(peer_count) = self.by_peer.remove(peer).filter(|held| *held > count) {
            self.by_peer.insert(*peer, peer_count - count);
        }
    }
}

impl Subscriptions {
    pub(crate) fn is_empty(&self) -> bool {
        self.by_key.is_empty()
    }

    /// Returns whether it is within the limits. It replaces the peer's earlier one to `key`.
    pub(crate) fn insert_subscription(
        &mut self,
        key: Key,
        new: &Subscription,
        now: Instant,
    ) -> bool {
        self.remove_expired(now);
        let mut existing = self.by_key.get_mut(&key).into_iter().flatten();
        if let Some(old) = existing.find(|old| old.sender.id == new.sender.id) {
            *old = new.clone();
            return true;
        }
        let is_accepted = self.counts.try_add(new.sender.id);
        if is_accepted {
            self.by_key.entry(key).or_default().push(new.clone());
        }
        is_accepted
    }

    pub(crate) fn remove_subscription(&mut self, key: &Key, subscriber: &NodeId) {
        self.take_subscriptions(key, |subscription| subscription.sender.id == *subscriber)
            .for_each(|_| self.counts.subtract(subscriber, 1));
    }

    /// Whether `key_count` more keys can be relayed. `max_load` is as in [`Subscribe`].
    pub(crate) fn can_relay(&self, key_count: usize, max_load: u16) -> bool {
        self.relayed_keys.len() + key_count <= MAX_RELAYED_KEYS
            && (max_load == 0 || self.estimate_load() < max_load.into())
    }

    /// The values that this node is to send. Of the three holders that a node subscribes at, only one sends it.
    fn estimate_load(&self) -> usize {
        if self.counts.total > MAX_SCANNED_KEYS {
            return self.counts.total;
        }
        let subscriptions = self.by_key.values().flatten();
        let non_relay_count = subscriptions.filter(|s| s.rank != Subscribe::RELAY).count();
        self.counts.total - non_relay_count * 2 / 3
    }

    /// Queues a relay of `key`, unless one is running or no subscriber waits for it.
    pub(crate) fn queue_relay(&mut self, kind: Kind, key: Key, now: Instant) {
        let relayed =
            self.by_key.get(&key).into_iter().flatten().filter(|s| s.rank == Subscribe::RELAY);
        let Some(until) = relayed.map(|s| s.until).max().filter(|until| *until > now) else {
            return;
        };
        let mut cached = self.cached_values.iter().filter(|(.., until)| now < *until);
        if let Some((_, _, value, _)) = cached.find(|entry| (entry.0, entry.1) == (kind, key)) {
            return self.queue_relayed_value(key, value.clone());
        }
        if !self.relayed_keys.insert((kind, key)) {
            return;
        }
        match self.due_relays.iter_mut().find(|relay| relay.kind == kind) {
            Some(relay) => {
                relay.keys.push(key);
                relay.until = relay.until.max(until);
            }
            None => self.due_relays.push(Relay { kind, keys: vec![key], until }),
        }
    }

    /// Returns the next relay. [`Self::end_relay`] must follow for each of its keys.
    pub(crate) fn begin_relay(&mut self) -> Option<Relay> {
        self.due_relays.pop()
    }

    /// Queues the deliveries of `value`, if the relay has received it.
    pub(crate) fn end_relay(&mut self, kind: Kind, key: Key, value: Option<Bytes>, now: Instant) {
        self.relayed_keys.remove(&(kind, key));
        let Some(value) = value else { return };
        if value.len() <= MAX_CACHED_VALUE_SIZE {
            self.cached_values.retain(|(.., until)| now < *until);
            self.cached_values.truncate(MAX_CACHED_VALUES - 1);
            // A copy, since `value` may be a slice of a larger message.
            self.cached_values.push_front((
                kind,
                key,
                Bytes::copy_from_slice(&value),
                now + CACHE_TTL,
            ));
        }
        self.queue_relayed_value(key, value);
    }

    fn queue_relayed_value(&mut self, key: Key, value: Bytes) {
        let subscriptions = self.take_subscriptions(&key, |s| s.rank == Subscribe::RELAY);
        self.due.extend(subscriptions.map(|subscription| Delivery {
            pushed: vec![key],
            relayed_value: Some(value.clone()),
            ..Delivery::new(&subscription)
        }));
    }

    /// Queues an empty delivery, so that the link has a session and a round-trip time for the next.
    pub(crate) fn prepare_connection(&mut self, subscription: &Subscription) {
        if self.counts.try_add(subscription.sender.id) {
            self.due.push_back(Delivery::new(subscription));
        }
    }

    /// Ends the subscriptions to `keys`, which this node now holds, and queues their deliveries.
    /// `is_selected` decides by key and subscription whether this node sends the value.
    pub(crate) fn queue_deliveries<'a>(
        &mut self,
        keys: impl Iterator<Item = &'a Key>,
        is_selected: impl Fn(&Key, &Subscription) -> bool,
        now: Instant,
    ) {
        self.remove_expired(now);
        let mut deliveries = BTreeMap::new();
        for key in keys {
            for subscription in self.by_key.remove(key).into_iter().flatten() {
                let id = subscription.sender.id;
                if subscription.until <= now {
                    self.counts.subtract(&id, 1);
                    continue;
                }
                // Relays come first, since others wait for them.
                let (rank, order) =
                    (subscription.rank, (subscription.rank == Subscribe::RELAY, id));
                let delivery =
                    deliveries.entry(order).or_insert_with(|| Delivery::new(&subscription));
                if rank == Subscribe::RELAY
                    || (rank != Subscribe::ANNOUNCE && is_selected(key, &subscription))
                {
                    delivery.pushed.push(*key);
                } else {
                    delivery.announced.push(*key);
                }
                if delivery.get_charge() == MAX_VALUES {
                    self.due.extend(deliveries.remove(&order));
                }
            }
        }
        self.due.extend(deliveries.into_values());
    }

    pub(crate) fn is_ready(&self) -> bool {
        !self.due.is_empty() || !self.due_relays.is_empty()
    }

    /// Returns the next delivery, which [`Self::end_delivery`] must follow.
    pub(crate) fn begin_delivery(&mut self) -> Option<Delivery> {
        self.due.pop_front()
    }

    pub(crate) fn end_delivery(&mut self, subscriber: &NodeId, charge: usize) {
        self.counts.subtract(subscriber, charge);
    }

    fn take_subscriptions(
        &mut self,
        key: &Key,
        predicate: impl Fn(&Subscription) -> bool,
    ) -> std::vec::IntoIter<Subscription> {
        let subscriptions = self.by_key.remove(key).unwrap_or_default().into_iter();
        let (taken, kept): (Vec<_>, Vec<_>) = subscriptions.partition(predicate);
        self.by_key.extend((!kept.is_empty()).then_some((*key, kept)));
        taken.into_iter()
    }

    fn remove_expired(&mut self, now: Instant) {
        if self.next_sweep.is_some_and(|time| now < time) {
            return;
        }
        self.next_sweep = Some(now + SWEEP_INTERVAL);
        self.by_key.retain(|_, subscriptions| {
            for expired in subscriptions.extract_if(.., |subscription| subscription.until <= now) {
                self.counts.subtract(&expired.sender.id, 1);
            }
            !subscriptions.is_empty()
        });
    }
}

#[cfg(test)]
mod tests {
    use enr::{CombinedKey, Enr};

    use super::*;

    #[test]
    fn relay_declines_from_max_load_unless_that_is_zero() {
        let mut table = Subscriptions::default();
        assert!((0..47).all(|_| table.counts.try_add(NodeId([1; 32]))));
        assert!(table.can_relay(1, 48));
        assert!(table.counts.try_add(NodeId([2; 32])));
        assert!(!table.can_relay(1, 48) && table.can_relay(1, 0));
        assert!(!table.can_relay(MAX_RELAYED_KEYS + 1, 0));
    }

    #[test]
    fn limits_hold_until_subscriptions_expire_or_are_delivered() {
        let (mut table, now) = (Subscriptions::default(), Instant::now());
        let subscriber = Peer::from_enr(Enr::empty(&CombinedKey::generate_secp256k1()).unwrap());
        let keys = Vec::from_iter((0..2000u32).map(|n| Key::new(Kind::CONTENT, &n.to_le_bytes())));
        let subscribe = |table: &mut Subscriptions, peer: u8, now| {
            let sender = Sender { id: NodeId([peer; 32]), ip: None, source: None };
            let (subscriber, until) = (subscriber.clone(), now + MAX_SUBSCRIPTION);
            let subscription = Subscription { subscriber, sender, rank: 0, since: now, until };
            keys.iter().filter(|key| table.insert_subscription(**key, &subscription, now)).count()
        };
        assert_eq!(subscribe(&mut table, 0, now), MAX_KEYS_PER_PEER);
        let total: usize = (0..70).map(|peer| subscribe(&mut table, peer, now)).sum();
        assert_eq!(total, MAX_KEYS);

        let later = now + MAX_SUBSCRIPTION;
        assert_eq!(subscribe(&mut table, 99, later), MAX_KEYS_PER_PEER);
        table.queue_deliveries(keys.iter(), |_, _| true, later);
        assert_eq!(subscribe(&mut table, 99, later), 0);
        while let Some(delivery) = table.begin_delivery() {
            assert_eq!(delivery.pushed.len(), MAX_VALUES);
            table.end_delivery(&delivery.sender.id, delivery.get_charge());
        }
        assert!(table.is_empty() && table.counts.by_peer.is_empty() && table.counts.total == 0);
    }
}
