//! Selects the cells to verify next. No I/O.
//!
//! Invalid cells and node ids cost nothing to create. So the time spent on a failed batch is followed
//! by a proportional cooldown, during which only senders with a better reputation are served.

use std::{collections::VecDeque, time::Duration};

use hashlink::{LinkedHashMap, LruCache};
use strew::NodeId;
use tokio::time::Instant;

/// The maximum number of queued cells per sender, and per reputation.
const MAX_CELLS_PER_SENDER: usize = 512;
const MAX_CELLS_PER_REPUTATION: usize = 4096;

/// A larger batch saves little per cell, and makes bisection more expensive.
const BATCH_SIZE: usize = 128;

/// The number of senders whose reputation is tracked.
const MAX_TRACKED_SENDERS: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Reputation {
    Good,
    New,
    /// Its last batch had an invalid cell.
    Suspect,
}

/// For each reputation, its cooldown as a multiple of the wasted time. So failed checks take a quarter
/// of one core at most, and those of one sender a twentieth.
const COOLDOWN_FACTORS: [u32; 3] = [0, 4, 19];

struct ReputationQueue<T> {
    senders: LinkedHashMap<NodeId, VecDeque<T>>,
    len: usize,
    cooldown_end: Option<Instant>,
}

pub(super) struct Queue<T> {
    queues: [ReputationQueue<T>; 3],
    reputations: LruCache<NodeId, Reputation>,
    /// The index of the queue of the last batch.
    last_served: usize,
}

impl<T> Queue<T> {
    pub(super) fn new() -> Self {
        let queue =
            |_| ReputationQueue { senders: LinkedHashMap::new(), len: 0, cooldown_end: None };
        Self {
            queues: std::array::from_fn(queue),
            reputations: LruCache::new(MAX_TRACKED_SENDERS),
            last_served: 0,
        }
    }

    /// Drops the item if the queue is full.
    pub(super) fn push(&mut self, from: NodeId, item: T) {
        let queue = &mut self.queues
            [self.reputations.get(&from).copied().unwrap_or(Reputation::New) as usize];
        if queue.len < MAX_CELLS_PER_REPUTATION
            && queue.senders.get(&from).map_or(0, VecDeque::len) < MAX_CELLS_PER_SENDER
        {
            queue.len += 1;
            queue.senders.entry(from).or_insert_with(VecDeque::new).push_back(item);
        }
    }

    /// Returns the next batch, taken round-robin from the senders of one reputation. The error is the
    /// time at which a cooldown ends, or `None` if the queue is empty.
    pub(super) fn pop_batch(&mut self, now: Instant) -> Result<Vec<(NodeId, T)>, Option<Instant>> {
        let get_ready_time =
            |queue: &ReputationQueue<T>| queue.cooldown_end.map_or(now, |until| until.max(now));
        let waiting = (0..self.queues.len()).filter(|index| self.queues[*index].len > 0);
        self.last_served =
            waiting.min_by_key(|index| get_ready_time(&self.queues[*index])).ok_or(None)?;
        let queue = &mut self.queues[self.last_served];
        if get_ready_time(queue) > now {
            return Err(Some(get_ready_time(queue)));
        }
        let mut batch = Vec::new();
        while batch.len() < BATCH_SIZE
            && let Some((from, mut items)) = queue.senders.pop_front()
        {
            batch.extend(items.pop_front().map(|item| (from, item)));
            if !items.is_empty() {
                queue.senders.insert(from, items);
            }
        }
        queue.len -= batch.len();
        Ok(batch)
    }

    /// Updates reputations and cooldowns from the `results` of the last batch. `wasted_time` is the
    /// verification time if the batch had an invalid cell.
    pub(super) fn record_results(
        &mut self,
        results: &[(NodeId, bool)],
        wasted_time: Duration,
        now: Instant,
    ) {
        let were_suspects = self.last_served == Reputation::Suspect as usize;
        for (from, _) in results {
            self.reputations
                .insert(*from, if were_suspects { Reputation::New } else { Reputation::Good });
        }
        let mut demoted: Vec<_> =
            results.iter().filter(|(_, is_valid)| !is_valid).map(|(from, _)| *from).collect();
        demoted.iter().for_each(|from| _ = self.reputations.insert(*from, Reputation::Suspect));
        // One valid cell gives `Good`, so an invalid cell from a `Good` sender resets all of them.
        if self.last_served == Reputation::Good as usize && !demoted.is_empty() {
            self.reputations.retain(|_, reputation| *reputation != Reputation::Good);
            demoted.extend(self.queues[self.last_served].senders.keys());
        }
        // Move the queued cells of the demoted senders to their new queue.
        for (from, queue) in
            demoted.into_iter().flat_map(|from| [(from, Reputation::New), (from, Reputation::Good)])
        {
            let items = self.queues[queue as usize].senders.remove(&from).unwrap_or_default();
            self.queues[queue as usize].len -= items.len();
            items.into_iter().for_each(|item| self.push(from, item));
        }
        for (queue, factor) in self.queues.iter_mut().zip(COOLDOWN_FACTORS).skip(self.last_served) {
            queue.cooldown_end =
                Some(queue.cooldown_end.map_or(now, |until| until.max(now)) + wasted_time * factor);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERIFY_TIME: Duration = Duration::from_millis(10);

    fn derive_id(number: u32) -> NodeId {
        NodeId(strew::Key::new(strew::Kind::CONTENT, &number.to_le_bytes()).0)
    }

    /// Floods the queue for 100 s beside one good sender, and returns the share of time wasted.
    fn simulate_flood(attacker: impl Fn(u32) -> NodeId) -> f64 {
        let (mut queue, start, mut wasted_time) = (Queue::new(), Instant::now(), Duration::ZERO);
        queue.record_results(&[(derive_id(0), true)], Duration::ZERO, start);
        let mut now = start;
        for step in 1..=5000 {
            (0..20).for_each(|n| queue.push(attacker(20 * step + n), false));
            queue.push(derive_id(0), true);
            assert_eq!(
                queue.pop_batch(now).unwrap(),
                [(derive_id(0), true)],
                "the good sender was delayed"
            );
            now += VERIFY_TIME;
            if let Ok(batch) = queue.pop_batch(now) {
                wasted_time += VERIFY_TIME;
                queue.record_results(&batch, VERIFY_TIME, now + VERIFY_TIME);
            }
            now += VERIFY_TIME;
            assert!(queue.queues.iter().all(|queue| queue.len <= MAX_CELLS_PER_REPUTATION));
        }
        wasted_time.div_duration_f64(now - start)
    }

    #[test]
    fn good_reputation_does_not_raise_wasted_time_limit() {
        let (mut queue, start, mut wasted_time) = (Queue::new(), Instant::now(), Duration::ZERO);
        let mut now = start;
        for _ in 0..5000 {
            // Each sends a valid cell until that has been seen, and then invalid ones.
            for from in (0..200).map(derive_id) {
                let is_good = queue.reputations.peek(&from) == Some(&Reputation::Good);
                queue.push(from, !is_good);
            }
            let batch = queue.pop_batch(now).unwrap_or_default();
            let batch_wasted_time =
                VERIFY_TIME * u32::from(batch.iter().any(|(_, is_valid)| !is_valid));
            (now, wasted_time) = (now + VERIFY_TIME, wasted_time + batch_wasted_time);
            queue.record_results(&batch, batch_wasted_time, now);
        }
        assert!(
            (0.01..=0.25).contains(&wasted_time.div_duration_f64(now - start)),
            "{wasted_time:?}"
        );
    }

    #[test]
    fn invalid_cells_use_bounded_time_and_do_not_delay_good_senders() {
        let (single_sender, many_senders) =
            (simulate_flood(|_| derive_id(1)), simulate_flood(derive_id));
        assert!(
            (0.01..=0.0501).contains(&single_sender) && (0.01..=0.25).contains(&many_senders),
            "{single_sender} {many_senders}"
        );
    }
}
