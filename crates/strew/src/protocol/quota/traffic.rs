//! Rate limits on the bytes that a node serves.

use std::{
    net::{IpAddr, SocketAddr},
    time::{Duration, SystemTime},
};

use hashlink::LruCache;
use strew_wire::{
    NodeId, Refusal,
    rate::{Bucket, Buckets, Rate},
};

use super::sender::{MAX_QUOTA_KEYS, QuotaKey, Sender};
use crate::types::limits::Budgets;

/// The minimum cost of a request in bytes.
const MIN_REQUEST_COST: usize = 256;

/// A sender below this rate is served even when high-rate senders have exhausted their half of the
/// total burst.
const LOW_RATE: Rate = Rate { per_second: 16_384.0, burst: 256 << 10 };

/// The maximum retry delay in a busy refusal. The budget may refill earlier than predicted.
const MAX_RETRY_DELAY: Duration = Duration::from_secs(1);

pub(crate) struct TrafficQuotas {
    budgets: Budgets,
    addresses: LruCache<NodeId, (IpAddr, Option<SocketAddr>)>,
    buckets: Buckets<QuotaKey>,
    low_rate_buckets: Buckets<NodeId>,
    total: Bucket,
}

impl TrafficQuotas {
    pub(crate) fn new(budgets: Budgets) -> Self {
        let (buckets, low_rate_buckets) = Default::default();
        let addresses = LruCache::new(MAX_QUOTA_KEYS);
        Self { budgets, addresses, buckets, low_rate_buckets, total: Bucket::FULL }
    }

    /// Keeps the last `source` of `sender` if none is given.
    pub(crate) fn note_address(&mut self, sender: NodeId, ip: IpAddr, source: Option<SocketAddr>) {
        let source = source.or_else(|| self.addresses.get(&sender)?.1);
        self.addresses.insert(sender, (ip, source));
    }

    pub(crate) fn identify_sender(&mut self, id: NodeId) -> Sender {
        let (ip, source) = self.addresses.get(&id).copied().unzip();
        Sender { id, ip, source: source.flatten() }
    }

    /// Charges for a request of `bytes`, unless a budget is exhausted.
    pub(crate) fn admit_request(
        &mut self,
        from: NodeId,
        bytes: usize,
        now: SystemTime,
    ) -> Result<(), Refusal> {
        let sender = self.identify_sender(from);
        let is_low_rate = self.low_rate_buckets.of(from).available(LOW_RATE, now) > 0;
        let reserve = if is_low_rate { 0 } else { self.budgets.total.burst / 2 };
        let mut ready = self.total.compute_ready_time(reserve + 1, self.budgets.total);
        for key in sender.iter_quota_keys() {
            let rate = self.get_rate(key);
            ready = ready.max(self.buckets.of(key).compute_ready_time(1, rate));
        }
        match ready.duration_since(now) {
            Ok(delay) if !delay.is_zero() => Err(Refusal::busy(delay.min(MAX_RETRY_DELAY))),
            _ => {
                self.charge_bytes(sender, bytes.max(MIN_REQUEST_COST), now);
                Ok(())
            }
        }
    }

    pub(crate) fn charge_bytes(&mut self, sender: Sender, bytes: usize, now: SystemTime) {
        self.total.take(bytes, self.budgets.total, now);
        // This bucket measures the sender's recent rate, so its debt is clamped.
        let bucket = self.low_rate_buckets.of(sender.id);
        bucket.take(bytes, LOW_RATE, now);
        bucket.clamp_debt(2 * LOW_RATE.burst);
        for key in sender.iter_quota_keys() {
            let rate = self.get_rate(key);
            self.buckets.of(key).take(bytes, rate, now);
        }
    }

    fn get_rate(&self, key: QuotaKey) -> Rate {
        match key {
            QuotaKey::Sender(_) => self.budgets.sender,
            QuotaKey::Address(_) => self.budgets.address,
        }
    }
}
