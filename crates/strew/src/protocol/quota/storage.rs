//! Limits on the share of the store that one sender or address can fill.

use std::{collections::BTreeMap, time::SystemTime};

use hashlink::LruCache;
use strew_wire::clock::unix;

use super::sender::{MAX_QUOTA_KEYS, QuotaKey, Sender};
use crate::store::interface::Usage;

/// The storage quota of a sender or an address, as a multiple of the free capacity. The first
/// sender can therefore fill 4/5 of a store, and the next 4/5 of the remainder.
const FREE_SPACE_FACTOR: u64 = 4;

/// The minimum storage quota in bytes, which applies while the store has free capacity.
const MIN_STORAGE_QUOTA: u64 = 2 << 20;

/// For quota accounting, lease ends are rounded up to a multiple of this period.
const PERIOD_SECONDS: u64 = 3600;

/// The bytes stored for each quota key, grouped by the period in which their leases end.
pub(crate) struct StorageQuotas(LruCache<QuotaKey, BTreeMap<u64, u64>>);

/// A sender's claim to more storage.
#[derive(Clone, Copy)]
pub(crate) struct StorageClaim {
    held_bytes: u64,
    new_bytes: u64,
    /// Bytes that count as stored, because they are on their way to the store.
    pub(crate) incoming_bytes: u64,
}

impl Default for StorageQuotas {
    fn default() -> Self {
        Self(LruCache::new(MAX_QUOTA_KEYS))
    }
}

impl StorageQuotas {
    pub(crate) fn build_claim(
        &self,
        sender: Sender,
        new_bytes: u64,
        now: SystemTime,
    ) -> StorageClaim {
        let entries = sender.iter_quota_keys().filter_map(|key| self.0.peek(&key));
        let sums = entries.map(|held| held.range(compute_period(now)..).map(|(_, n)| n).sum());
        StorageClaim { held_bytes: sums.max().unwrap_or(0), new_bytes, incoming_bytes: 0 }
    }

    pub(crate) fn charge_bytes(
        &mut self,
        sender: Sender,
        bytes: u64,
        until: SystemTime,
        now: SystemTime,
    ) {
        for key in sender.iter_quota_keys() {
            let mut held = self.0.remove(&key).unwrap_or_default();
            held.extract_if(..compute_period(now), |_, _| true).for_each(drop);
            *held.entry(compute_period(until)).or_default() += bytes;
            self.0.insert(key, held);
        }
    }
}

impl StorageClaim {
    /// Whether the claim is within the quota of a store with this usage.
    pub(crate) fn is_within_quota(self, usage: Usage) -> bool {
        let used_bytes = usage.bytes + self.incoming_bytes;
        let free_bytes = usage.capacity.saturating_sub(used_bytes);
        let quota = MIN_STORAGE_QUOTA.max(FREE_SPACE_FACTOR.saturating_mul(free_bytes));
        // Resent samples are counted twice, so the store's usage can be the smaller number.
        self.held_bytes.min(used_bytes) + self.new_bytes <= quota
    }
}

fn compute_period(time: SystemTime) -> u64 {
    unix(time) / PERIOD_SECONDS
}
