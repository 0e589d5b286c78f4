//! The announcement queue of each receiver, paced to that receiver's rate limit. No I/O.

use std::{
    collections::{BTreeSet, VecDeque, hash_map::Entry},
    time::{Duration, SystemTime},
};

use foldhash::{HashMap, HashSet};
use strew_wire::{
    Key, NodeId, Peer,
    rate::{Bucket, Rate},
};

use crate::settings::Settings;

/// The maximum number of times that one announcement is sent to one receiver.
const MAX_ATTEMPTS: u8 = 4;

/// One record that is pending for one receiver.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Item {
    pub(crate) key: Key,
    attempt_count: u8,
}

/// The result of an announcement across all its receivers.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum AnnouncementResult {
    /// The first receiver has accepted it.
    Accepted(Key),
    /// All attempts have ended, and no receiver has accepted it.
    Failed(Key),
}

#[derive(Debug, Default)]
struct Announcement {
    /// The fingerprints of the receivers that it has been queued for.
    receivers: Vec<u32>,
    unresolved_count: usize,
    is_accepted: bool,
    is_first: bool,
}

#[derive(Debug)]
struct Queue {
    peer: Peer,
    items: VecDeque<Item>,
    /// The number of items at the front of `items` that refresh existing records, which would
    /// expire if they were queued behind a burst of new ones.
    urgent_count: usize,
    /// The keys of `items`, so a backlogged receiver is not sent the same key once per cycle.
    queued_keys: HashSet<Key>,
    /// The items that were refused or lost, ordered by retry time.
    retries: VecDeque<(SystemTime, Item)>,
    /// The local estimate of the receiver's token bucket.
    bucket: Bucket,
    /// Only one batch is in flight at a time, so that two cannot arrive together.
    has_batch_in_flight: bool,
    wake_time: Option<SystemTime>,
}

impl Queue {
    /// Returns whether the key was not queued yet.
    fn push_item(&mut self, item: Item, is_urgent: bool) -> bool {
        let is_new = self.queued_keys.insert(item.key);
        if is_new {
            self.items.insert(if is_urgent { self.urgent_count } else { self.items.len() }, item);
            self.urgent_count += usize::from(is_urgent);
        }
        is_new
    }

    fn take_items(&mut self, count: usize) -> Vec<Item> {
        self.urgent_count = self.urgent_count.saturating_sub(count);
        self.items.drain(..count).inspect(|item| _ = self.queued_keys.remove(&item.key)).collect()
    }
}

#[derive(Debug)]
pub(crate) struct Outbox {
    send_rate: Rate,
    max_batch: usize,
    retry_delay: Duration,
    announcements: HashMap<Key, Announcement>,
    unaccepted_count: usize,
    queues: HashMap<NodeId, Queue>,
    wake_times: BTreeSet<(SystemTime, NodeId)>,
    results: Vec<AnnouncementResult>,
}

impl Outbox {
    pub(crate) fn new(settings: &Settings) -> Self {
        Self {
            send_rate: settings.compute_send_rate(),
            max_batch: settings.max_batch.min(settings.compute_send_rate().burst),
            retry_delay: settings.compute_retry_delay(),
            announcements: HashMap::default(),
            unaccepted_count: 0,
            queues: HashMap::default(),
            wake_times: BTreeSet::new(),
            results: Vec::new(),
        }
    }

    /// Returns the number of announcements that no receiver has accepted yet.
    pub(crate) fn count_unaccepted(&self) -> usize {
        self.unaccepted_count
    }

    /// Returns the keys of the announcements that no receiver has accepted yet.
    pub(crate) fn iter_unaccepted_keys(&self) -> impl Iterator<Item = &Key> {
        self.announcements
            .iter()
            .filter(|(_, announcement)| !announcement.is_accepted)
            .map(|(key, _)| key)
    }

    /// Registers an announcement whose receiver lookup is pending until [`Self::on_located`].
    pub(crate) fn begin_announcement(&mut self, key: Key, is_first: bool) {
        let announcement = self.announcements.entry(key).or_default();
        self.unaccepted_count +=
            usize::from(announcement.is_accepted || announcement.unresolved_count == 0);
        announcement.is_first = is_first;
        // An item pending from the previous cycle must not make this cycle skip its receivers.
        announcement.receivers.clear();
        announcement.is_accepted = false;
        announcement.unresolved_count += 1;
    }

    /// Queues an announcement for those of `receivers` that it has not been queued for.
    pub(crate) fn on_located(&mut self, key: Key, receivers: Vec<Peer>, now: SystemTime) {
        self.enqueue_announcement(key, receivers, now);
        self.resolve_announcement(key);
    }

    fn enqueue_announcement(&mut self, key: Key, receivers: Vec<Peer>, now: SystemTime) {
        for peer in receivers {
            let Some(announcement) = self.announcements.get_mut(&key) else { return };
            if announcement.receivers.contains(&peer.fingerprint()) {
                continue;
            }
            announcement.receivers.push(peer.fingerprint());
            let id = *peer.id();
            let queue = self.queues.entry(id).or_insert_with(|| Queue {
                peer: peer.clone(),
                items: VecDeque::new(),
                urgent_count: 0,
                queued_keys: HashSet::default(),
                retries: VecDeque::new(),
                bucket: Bucket::FULL,
                has_batch_in_flight: false,
                wake_time: None,
            });
            queue.peer = peer;
            announcement.unresolved_count += usize::from(
                queue.push_item(Item { key, attempt_count: 0 }, !announcement.is_first),
            );
            self.schedule_wake(id, now);
        }
    }

    pub(crate) fn poll_timeout(&self) -> Option<SystemTime> {
        self.wake_times.first().map(|(time, _)| *time)
    }

    pub(crate) fn poll_results(&mut self) -> Vec<AnnouncementResult> {
        std::mem::take(&mut self.results)
    }

    /// Returns the next batch that may be sent at `now`. The caller must call [`Self::on_sent`] for
    /// it.
    pub(crate) fn poll_batch(&mut self, now: SystemTime) -> Option<(Peer, Vec<Item>)> {
        loop {
            let (_, id) = *self.wake_times.first().filter(|(time, _)| *time <= now)?;
            self.wake_times.pop_first();
            let Entry::Occupied(mut entry) = self.queues.entry(id) else { continue };
            let queue = entry.get_mut();
            queue.wake_time = None;
            while let Some((_, item)) = queue.retries.pop_front_if(|(time, _)| *time <= now) {
                if !queue.push_item(item, false) {
                    // The duplicate in the queue keeps the announcement unresolved.
                    self.announcements
                        .entry(item.key)
                        .and_modify(|announcement| announcement.unresolved_count -= 1);
                }
            }
            let count = queue.items.len().min(self.max_batch);
            if count == 0 && queue.retries.is_empty() {
                entry.remove();
            } else if count == 0 || queue.bucket.available(self.send_rate, now) < count {
                self.schedule_wake(id, now);
            } else {
                queue.has_batch_in_flight = true;
                return Some((queue.peer.clone(), queue.take_items(count)));
            }
        }
    }

    /// Completes a batch that got a response, failed, or was empty and not sent.
    pub(crate) fn on_sent(&mut self, to: &NodeId, token_count: usize, now: SystemTime) {
        if let Some(queue) = self.queues.get_mut(to) {
            // The receiver has charged the batch no later than `now`, regardless of the latency.
            queue.bucket.take(token_count, self.send_rate, now);
            queue.has_batch_in_flight = false;
            self.schedule_wake(*to, now);
        }
    }

    pub(crate) fn on_accepted(&mut self, item: Item) {
        if let Some(announcement) = self.announcements.get_mut(&item.key)
            && !std::mem::replace(&mut announcement.is_accepted, true)
        {
            self.unaccepted_count -= 1;
            self.results.push(AnnouncementResult::Accepted(item.key));
        }
        self.resolve_announcement(item.key);
    }

    /// Schedules a retry of an `item` that was refused or lost. Call it before [`Self::on_sent`].
    pub(crate) fn schedule_retry(&mut self, to: &NodeId, item: Item, now: SystemTime) {
        match self.queues.get_mut(to).filter(|_| item.attempt_count + 1 < MAX_ATTEMPTS) {
            Some(queue) => queue.retries.push_back((
                now + self.retry_delay,
                Item { attempt_count: item.attempt_count + 1, ..item },
            )),
            None => self.resolve_announcement(item.key),
        }
    }

    /// Removes all items queued for an unresponsive receiver, so that they fail together.
    pub(crate) fn take_queued_items(&mut self, to: &NodeId) -> Vec<Item> {
        self.queues.get_mut(to).map(|queue| queue.take_items(queue.items.len())).unwrap_or_default()
    }

    /// Marks the announcement of `key` as resolved for one receiver.
    pub(crate) fn resolve_announcement(&mut self, key: Key) {
        let Entry::Occupied(mut entry) = self.announcements.entry(key) else { return };
        entry.get_mut().unresolved_count -= 1;
        if entry.get().unresolved_count == 0 && !entry.remove().is_accepted {
            self.unaccepted_count -= 1;
            self.results.push(AnnouncementResult::Failed(key));
        }
    }

    fn schedule_wake(&mut self, id: NodeId, now: SystemTime) {
        let Some(queue) = self.queues.get_mut(&id).filter(|queue| !queue.has_batch_in_flight)
        else {
            return;
        };
        // A backlog waits for the tokens of a full batch. An idle queue is kept until its bucket is
        // full again.
        let wake_time = match (queue.items.len().min(self.max_batch), queue.retries.front()) {
            (0, Some((time, _))) => *time,
            (0, None) => queue.bucket.compute_ready_time(self.send_rate.burst, self.send_rate),
            (count, _) => queue.bucket.compute_ready_time(count, self.send_rate),
        };
        if let Some(old_time) = queue.wake_time.replace(wake_time.max(now)) {
            self.wake_times.remove(&(old_time, id));
        }
        self.wake_times.insert((wake_time.max(now), id));
    }
}

#[cfg(test)]
mod tests {
    use strew_sim::Network;
    use strew_wire::Transport;

    use super::*;

    #[test]
    fn batch_is_split_at_wire_limit_regardless_of_receiver_burst() {
        let mut settings = Settings { lookahead_receiver_cap: 1000, ..Settings::default() };
        settings.limits.peer_rate = Rate { per_second: 500.0, burst: 1000 };
        let (mut outbox, now) = (Outbox::new(&settings), SystemTime::UNIX_EPOCH);
        let receiver = Network::new(1, Default::default()).add_endpoint().local();
        for key in (0..600u16).map(|index| Key::new(Default::default(), &index.to_le_bytes())) {
            outbox.begin_announcement(key, false);
            outbox.on_located(key, vec![receiver.clone()], now);
        }
        let batches = std::iter::from_fn(|| {
            let (to, items) = outbox.poll_batch(now)?;
            outbox.on_sent(to.id(), items.len(), now);
            Some(items.len())
        });
        assert!(batches.eq([256, 256, 88]));
    }
}
