//! Token buckets. No I/O.

use std::{
    hash::Hash,
    time::{Duration, SystemTime},
};

use hashlink::LruCache;

/// The capacity of the LRU cache in [`Buckets`].
const MAX_BUCKETS: usize = 16_384;

/// The capacity and the refill rate of a token bucket.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rate {
    /// Tokens added each second.
    pub per_second: f64,
    /// The capacity in tokens.
    pub burst: usize,
}

/// The state of one bucket.
#[derive(Clone, Copy, Debug)]
pub struct Bucket {
    /// Tokens that were consumed and not yet refilled, as of `updated_at`.
    debt: f64,
    updated_at: SystemTime,
}

impl Default for Bucket {
    fn default() -> Self {
        Self::FULL
    }
}

impl Bucket {
    /// A full bucket.
    pub const FULL: Self = Self { debt: 0.0, updated_at: SystemTime::UNIX_EPOCH };

    /// The number of tokens available at `now`.
    pub fn available(&self, rate: Rate, now: SystemTime) -> usize {
        // The 1e-6 margin keeps rounding from withholding a token at the time that `compute_ready_time`
        // returns.
        (rate.burst as f64 - self.compute_debt(rate, now) + 1e-6) as usize
    }

    /// Consumes `tokens`. The balance may become negative.
    pub fn take(&mut self, tokens: usize, rate: Rate, now: SystemTime) {
        *self = Self { debt: self.compute_debt(rate, now) + tokens as f64, updated_at: now };
    }

    /// Clamps the debt, which is the capacity minus the balance, to `tokens`.
    pub fn clamp_debt(&mut self, tokens: usize) {
        self.debt = self.debt.min(tokens as f64);
    }

    /// The time at which `tokens` are available.
    pub fn compute_ready_time(&self, tokens: usize, rate: Rate) -> SystemTime {
        let deficit = (self.debt + tokens as f64 - rate.burst as f64).max(0.0);
        self.updated_at + Duration::from_secs_f64(deficit / rate.per_second)
    }

    fn compute_debt(&self, rate: Rate, now: SystemTime) -> f64 {
        let elapsed = now.duration_since(self.updated_at).unwrap_or_default();
        (self.debt - elapsed.as_secs_f64() * rate.per_second).max(0.0)
    }
}

/// One bucket per key, in an LRU cache. The bucket of an evicted key is full.
#[derive(Debug)]
pub struct Buckets<K: Hash + Eq>(LruCache<K, Bucket>);

impl<K: Hash + Eq> Default for Buckets<K> {
    fn default() -> Self {
        Self(LruCache::new(MAX_BUCKETS))
    }
}

impl<K: Hash + Eq + Copy> Buckets<K> {
    /// Returns the bucket of `key`, and inserts a full one if there is none.
    pub fn of(&mut self, key: K) -> &mut Bucket {
        if !self.0.contains_key(&key) {
            self.0.insert(key, Bucket::FULL);
        }
        self.0.get_mut(&key).expect("the bucket of key exists")
    }
}
