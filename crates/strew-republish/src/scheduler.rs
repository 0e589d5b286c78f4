//! Schedules the announcements of each record. No I/O.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::RangeInclusive,
    time::{Duration, SystemTime},
};

use foldhash::HashMap;
use rand::{Rng, RngExt};
use strew_wire::{Key, NodeId, clock};

use crate::settings::{Mode, Settings, SettingsError};

/// A region is split at about this number of records. Its packets are full at that size, and a
/// larger region would only lengthen the burst.
const REGION_RECORDS: usize = 256;

/// Seconds since the Unix epoch. Four bytes, since there are two for each record.
type Second = u32;

/// The due time of a record that waits for its first announcement.
const DUE_IMMEDIATELY: Second = 0;

/// Stores the due time of every record, and returns the records to announce.
///
/// Each `receivers` argument returns the closest nodes to a key that the host currently knows.
#[derive(Debug)]
pub struct RepublishScheduler {
    settings: Settings,
    records: BTreeMap<Key, Record>,
    /// A priority queue that, unlike a binary heap, supports the removal of any record.
    by_due: BTreeSet<(Second, Key)>,
    last_drain: Option<Second>,
}

#[derive(Clone, Copy, Debug)]
struct Record {
    due: Second,
    /// Whether a receiver has accepted it.
    is_announced: bool,
}

fn to_unix_second(time: SystemTime) -> Second {
    clock::unix(time).try_into().unwrap_or(Second::MAX)
}

fn to_seconds(duration: Duration) -> Second {
    duration.as_secs().try_into().unwrap_or(Second::MAX)
}

fn to_system_time(second: Second) -> SystemTime {
    clock::from_unix(second.into())
}

impl RepublishScheduler {
    /// Creates an empty schedule.
    pub fn new(settings: Settings) -> Result<Self, SettingsError> {
        settings.check()?;
        Ok(Self { settings, records: BTreeMap::new(), by_due: BTreeSet::new(), last_drain: None })
    }

    /// The number of scheduled records.
    pub fn len(&self) -> usize {
        self.records.len()
    }

    /// Whether no record is scheduled.
    pub fn is_empty(&self) -> bool {
        self.records.is_empty()
    }

    /// Adds a key that has become advertisable. Unless a receiver has accepted it,
    /// [`Self::take_first_announcements`] returns it immediately.
    pub fn insert(&mut self, key: Key) {
        if !self.is_announced(&key) {
            self.set_due(key, DUE_IMMEDIATELY);
        }
    }

    /// Removes a record from the schedule.
    pub fn remove(&mut self, key: &Key) {
        if let Some(record) = self.records.remove(key) {
            self.by_due.remove(&(record.due, *key));
        }
    }

    /// Draws a due time within `cold_start_max` for each key in `held` that has none.
    pub fn seed(
        &mut self,
        mut held: Vec<Key>,
        now: SystemTime,
        rng: &mut impl Rng,
        receivers: impl Fn(&Key) -> Vec<NodeId>,
    ) {
        held.retain(|key| !self.records.contains_key(key));
        let span =
            to_unix_second(now)..=to_unix_second(now) + to_seconds(self.settings.cold_start_max);
        self.draw_due_times(&held, span.clone(), span, rng, receivers);
    }

    /// Every due time, to be given to [`Self::restore`] after a restart.
    pub fn due_times(&self) -> impl Iterator<Item = (Key, SystemTime)> {
        self.by_due.iter().map(|(due, key)| (*key, to_system_time(*due)))
    }

    /// Restores saved due times. Overdue records are sent oldest first, at the rate that one
    /// receiver admits. Records that are already scheduled are unchanged.
    pub fn restore(&mut self, mut saved: Vec<(Key, SystemTime)>, now: SystemTime) {
        saved.retain(|(key, _)| !self.records.contains_key(key));
        saved.sort_unstable_by_key(|(key, due)| (*due, *key));
        let (now, count) = (to_unix_second(now), saved.len());
        let latest = now + to_seconds(self.settings.steady_state_max);
        for (index, (key, due)) in saved.into_iter().enumerate() {
            let paced = now + self.compute_backlog_delay(index, count);
            let is_overdue = to_unix_second(due) < now;
            self.set_due(key, if is_overdue { paced } else { to_unix_second(due).min(latest) });
            self.set_announced(&key, !is_overdue);
        }
    }

    /// Makes every scheduled record due, in its present order and paced as overdue records are.
    pub fn advance_all(&mut self, now: SystemTime) {
        let scheduled = Vec::from_iter(self.iter_scheduled().copied());
        for (index, (due, key)) in scheduled.iter().enumerate() {
            let paced = to_unix_second(now) + self.compute_backlog_delay(index, scheduled.len());
            self.set_due(*key, paced.min(*due));
        }
    }

    /// Makes the record of `key` due at `now`, if it is scheduled for later.
    pub fn advance_record(&mut self, key: Key, now: SystemTime) {
        if self.records.get(&key).is_some_and(|record| record.due > to_unix_second(now)) {
            self.set_due(key, to_unix_second(now));
        }
    }

    /// The delay of record `index` in a backlog of `count`. A backlog that one receiver's rate
    /// would spread over more than `cold_start_max` has many receivers, and takes that long.
    fn compute_backlog_delay(&self, index: usize, count: usize) -> Second {
        let cold_start_rate = count as f64 / self.settings.cold_start_max.as_secs_f64();
        (index as f64 / self.settings.compute_send_rate().per_second.max(cold_start_rate)) as Second
    }

    /// Returns the earliest time at which [`Self::drain`] can return a record.
    pub fn get_next_drain_time(&self) -> Option<SystemTime> {
        let due = self.iter_scheduled().next()?.0;
        let tick = self.last_drain.map_or(0, |last| last + to_seconds(self.settings.tick));
        Some(to_system_time(due.max(tick)))
    }

    /// Whether a record waits for its first announcement.
    pub fn has_first_announcement(&self) -> bool {
        self.by_due.first().is_some_and(|(due, _)| *due == DUE_IMMEDIATELY)
    }

    /// Takes up to `max_count` records that wait for their first announcement, and starts their
    /// cycles.
    pub fn take_first_announcements(
        &mut self,
        max_count: usize,
        now: SystemTime,
        rng: &mut impl Rng,
        receivers: impl Fn(&Key) -> Vec<NodeId>,
    ) -> Vec<Key> {
        let waiting = self.by_due.iter().take_while(|(due, _)| *due == DUE_IMMEDIATELY);
        let keys: Vec<_> = waiting.take(max_count).map(|(_, key)| *key).collect();
        self.start_cycles(&keys, to_unix_second(now), rng, receivers);
        keys
    }

    /// Runs one drain cycle: returns the due records and those that look-ahead allows. Records that
    /// are no longer held are dropped, and the others get their next due time.
    pub fn drain(
        &mut self,
        now: SystemTime,
        rng: &mut impl Rng,
        is_held: impl Fn(&Key) -> bool,
        receivers: impl Fn(&Key) -> Vec<NodeId>,
    ) -> Vec<Key> {
        if self.get_next_drain_time().is_none_or(|next| now < next) {
            return Vec::new();
        }
        let Settings { lookahead, lookahead_min_spacing, lookahead_receiver_cap, mode, .. } =
            self.settings;
        let now = to_unix_second(now);
        let has_min_spacing =
            |last: Second| Duration::from_secs((now - last).into()) >= lookahead_min_spacing;
        // In region mode, a region's records already share a due time, which can be just after the
        // minimum interval, so there is no look-ahead.
        let looks_ahead = mode == Mode::PerRecord && self.last_drain.is_none_or(has_min_spacing);
        let lookahead_end = now + if looks_ahead { to_seconds(lookahead) } else { 0 };

        let (mut taken, mut dropped, mut receiver_counts) =
            (Vec::new(), Vec::new(), HashMap::<_, usize>::default());
        for &(due, key) in self.iter_scheduled().take_while(|(due, _)| *due <= lookahead_end) {
            if due > now && taken.is_empty() {
                break;
            }
            if !is_held(&key) {
                dropped.push(key);
                continue;
            }
            let receivers = if lookahead_end > now { receivers(&key) } else { Vec::new() };
            let is_full =
                |id| receiver_counts.get(id).is_some_and(|count| *count >= lookahead_receiver_cap);
            if due > now && receivers.iter().any(is_full) {
                break;
            }
            receivers.into_iter().for_each(|id| *receiver_counts.entry(id).or_default() += 1);
            taken.push(key);
        }
        dropped.iter().for_each(|key| self.remove(key));
        if !taken.is_empty() {
            self.last_drain = Some(now);
        }
        self.start_cycles(&taken, now, rng, receivers);
        taken
    }

    /// Marks the record as accepted by a receiver.
    pub fn on_accepted(&mut self, key: &Key) {
        self.set_announced(key, true);
    }

    /// Schedules a retry before the next cycle, for a record that no receiver has accepted.
    pub fn on_failed(&mut self, key: &Key, now: SystemTime, rng: &mut impl Rng) {
        if let Some(record) = self.records.get(key) {
            let retry_delay = to_seconds(self.settings.compute_retry_delay());
            self.set_due(
                *key,
                record
                    .due
                    .min(to_unix_second(now) + rng.random_range(retry_delay..=2 * retry_delay)),
            );
            self.set_announced(key, false);
        }
    }

    /// Whether a receiver has accepted the latest completed announcement of `key`.
    pub fn is_announced(&self, key: &Key) -> bool {
        self.records.get(key).is_some_and(|record| record.is_announced)
    }

    fn iter_scheduled(&self) -> impl Iterator<Item = &(Second, Key)> {
        self.by_due.range((DUE_IMMEDIATELY + 1, Key([0; 32]))..)
    }

    fn start_cycles(
        &mut self,
        keys: &[Key],
        now: Second,
        rng: &mut impl Rng,
        receivers: impl Fn(&Key) -> Vec<NodeId>,
    ) {
        let Settings { steady_state_min, steady_state_max, lookahead, tick, .. } = self.settings;
        // A record can be delayed by up to one tick.
        let latest = now
            + to_seconds(steady_state_max)
                .saturating_sub(to_seconds(tick) - 1)
                .max(to_seconds(steady_state_min));
        let earliest = now + to_seconds(steady_state_min);
        self.draw_due_times(
            keys,
            earliest..=latest,
            earliest - to_seconds(lookahead)..=latest,
            rng,
            receivers,
        );
    }

    /// Draws a due time from `span` for each key. In region mode a key instead takes the due time
    /// of another record in its region, if one is within `allowed`. Regions therefore form and
    /// split as the routing table changes, without state of their own.
    fn draw_due_times(
        &mut self,
        keys: &[Key],
        span: RangeInclusive<Second>,
        allowed: RangeInclusive<Second>,
        rng: &mut impl Rng,
        receivers: impl Fn(&Key) -> Vec<NodeId>,
    ) {
        let new_count = keys.iter().filter(|key| !self.records.contains_key(key)).count();
        let min_prefix_bits =
            ((self.records.len() + new_count) / REGION_RECORDS).checked_ilog2().unwrap_or(0);
        let mut drawn = HashMap::default();
        for key in keys {
            let due = match self.settings.mode {
                Mode::PerRecord => rng.random_range(span.clone()),
                Mode::PerRegion => {
                    // The region's prefix is one bit shorter than the prefix that the key shares
                    // with all its receivers, so they get few keys from other regions.
                    let receivers = receivers(key);
                    let shared_bit_count = receivers.iter().map(|id| key.shared_bits(id)).min();
                    let shared_bit_count = shared_bit_count
                        .filter(|_| receivers.len() >= self.settings.fanout)
                        .unwrap_or(0);
                    let region = compute_region(
                        key,
                        shared_bit_count.saturating_sub(1).max(min_prefix_bits as usize),
                    );
                    *drawn.entry(region.clone()).or_insert_with(|| {
                        let others = self.records.range(region).take(4 * REGION_RECORDS);
                        let region_due =
                            others.map(|(_, record)| record.due).find(|due| allowed.contains(due));
                        region_due.unwrap_or_else(|| rng.random_range(span.clone()))
                    })
                }
            };
            self.set_due(*key, due);
        }
    }

    fn set_due(&mut self, key: Key, due: Second) {
        let record = self.records.entry(key).or_insert(Record { due, is_announced: false });
        self.by_due.remove(&(std::mem::replace(&mut record.due, due), key));
        self.by_due.insert((due, key));
    }

    fn set_announced(&mut self, key: &Key, is_announced: bool) {
        self.records.get_mut(key).into_iter().for_each(|record| record.is_announced = is_announced);
    }
}

/// Returns the range of keys that share `bits` leading bits with `key`.
fn compute_region(key: &Key, bits: usize) -> RangeInclusive<Key> {
    let get_suffix_mask = |byte: usize| 0xffu8.unbounded_shr(bits.saturating_sub(8 * byte) as u32);
    Key(std::array::from_fn(|i| key.0[i] & !get_suffix_mask(i)))..=Key(std::array::from_fn(|i| {
        key.0[i] | get_suffix_mask(i)
    }))
}
