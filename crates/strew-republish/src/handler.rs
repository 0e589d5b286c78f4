//! The receiver of announcements. No I/O.

use std::{
    fmt,
    net::IpAddr,
    sync::Arc,
    time::{Duration, SystemTime},
};

use rand::{Rng, RngExt};
use strew_wire::{
    AddressScope, Key, NodeId, Peer, Refusal,
    message::provider::{BatchStore, Token},
    packet::Reason,
    rate::{Bucket, Buckets, Rate},
};

use crate::{
    records::{HolderRecords, Provider, Records},
    settings::Limits,
};

/// A predicate for the peers that may publish, such as membership in a stake list.
pub type MayPublish = Arc<dyn Fn(&Peer) -> bool + Send + Sync>;

/// Admits announcements within the [`Limits`], from holders that have proven their keys.
///
/// The receiver first sends a token to the address in the holder's ENR, in a request that only the
/// owner of the key can decrypt. The holder includes that token in each batch.
pub struct Handler {
    limits: Limits,
    may_publish: Option<MayPublish>,
    records: Records,
    peer_buckets: Buckets<NodeId>,
    ip_buckets: Buckets<IpAddr>,
    total_bucket: Bucket,
}

impl fmt::Debug for Handler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Handler").field("limits", &self.limits).finish_non_exhaustive()
    }
}

impl Handler {
    /// Creates a handler without records. If `may_publish` is `None`, every peer may publish.
    pub fn new(limits: Limits, may_publish: Option<MayPublish>) -> Self {
        let (peer_buckets, ip_buckets) = Default::default();
        Self {
            limits,
            may_publish,
            records: Records::default(),
            peer_buckets,
            ip_buckets,
            total_bucket: Bucket::FULL,
        }
    }

    /// Takes one rate-limit token for a request, before the request is decoded.
    pub fn admit_request(&mut self, from: &NodeId, now: SystemTime) -> Result<(), Refusal> {
        self.records.remove_expired(now);
        match self.take_tokens(from, 1, now) {
            0 => Err(self.build_busy_refusal()),
            _ => Ok(()),
        }
    }

    /// Checks the verified ENR of a prospective holder, and returns the token to send to it.
    pub fn issue_token(
        &mut self,
        peer: &Peer,
        now: SystemTime,
        rng: &mut impl Rng,
    ) -> Result<Token, Refusal> {
        if !self.is_allowed(peer) {
            return Err(Reason::Denied.into());
        }
        // An ENR can name any address, so `ip_rate` limits the requests sent to that address.
        let rate = self.limits.ip_rate;
        let bucket = self.ip_buckets.of(get_host_address(peer).ok_or(Reason::Invalid)?);
        if bucket.available(rate, now) == 0 {
            return Err(self.build_busy_refusal());
        }
        bucket.take(1, rate, now);
        // The token is reused, so a proof requested in the holder's name cannot invalidate it.
        Ok(self.records.get_holder(peer.id()).map_or_else(|| rng.random(), |holder| holder.token))
    }

    /// Registers `peer` as a holder, after it has responded to the request that carried `token`.
    pub fn on_proven(&mut self, peer: Peer, token: Token, now: SystemTime) {
        self.records.add_holder(peer, token, now + self.limits.lifetime);
    }

    /// Returns for each hash of an [admitted](Self::admit_request) batch whether it is accepted.
    pub fn store_batch(
        &mut self,
        from: &NodeId,
        batch: &BatchStore,
        now: SystemTime,
    ) -> Result<Vec<bool>, Refusal> {
        if batch.holder != *from {
            return Err(Reason::Invalid.into());
        }
        let holder = self.records.get_holder(from).filter(|holder| holder.token == batch.token);
        if !self.is_allowed(&holder.ok_or(Reason::Unproven)?.peer) {
            return Err(Reason::Denied.into());
        }
        let admitted_count = 1 + self.take_tokens(from, batch.hashes.len().saturating_sub(1), now);
        let accept = |(index, (key, coverage))| {
            index < admitted_count && self.records.insert(from, key, coverage, &self.limits, now)
        };
        Ok(batch.entries().enumerate().map(accept).collect())
    }

    /// Returns the unexpired records of `key`, least recently announced first.
    pub fn get_providers(&self, key: &Key, now: SystemTime) -> Vec<Provider> {
        self.records.get_providers(key, now)
    }

    /// Returns all records, for persistence.
    pub fn save_records(&self) -> Vec<HolderRecords> {
        self.records.save_records()
    }

    /// Restores saved records.
    pub fn restore_records(&mut self, holders: Vec<HolderRecords>, now: SystemTime) {
        holders
            .into_iter()
            .for_each(|holder| self.records.restore_holder(holder, &self.limits, now));
    }

    /// Returns the number of stored records.
    pub fn count_records(&self) -> usize {
        self.records.len()
    }

    fn is_allowed(&self, peer: &Peer) -> bool {
        self.may_publish.as_ref().is_none_or(|may_publish| may_publish(peer))
    }

    fn build_busy_refusal(&self) -> Refusal {
        Refusal::busy(Duration::from_secs_f64(1.0 / self.limits.peer_rate.per_second))
    }

    /// Takes up to `requested_count` tokens, limited by the emptiest of the sender's buckets. A
    /// request does not include its source address, so the IP bucket applies only to a proven
    /// holder.
    fn take_tokens(&mut self, from: &NodeId, requested_count: usize, now: SystemTime) -> usize {
        let Limits { peer_rate, ip_rate, total_rate, .. } = self.limits;
        let ip = self.records.get_holder(from).and_then(|holder| get_host_address(&holder.peer));
        let mut buckets: Vec<(&mut Bucket, Rate)> =
            vec![(self.peer_buckets.of(*from), peer_rate), (&mut self.total_bucket, total_rate)];
        buckets.extend(ip.map(|ip| (self.ip_buckets.of(ip), ip_rate)));
        let token_count = buckets
            .iter()
            .map(|(bucket, rate)| bucket.available(*rate, now))
            .fold(requested_count, usize::min);
        buckets.into_iter().for_each(|(bucket, rate)| bucket.take(token_count, rate, now));
        token_count
    }
}

fn get_host_address(peer: &Peer) -> Option<IpAddr> {
    peer.addresses().next().map(|address| AddressScope::host(address.ip()))
}
