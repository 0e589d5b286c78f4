//! One pass over the store, which sends the samples that have new closest nodes to those nodes.
//!
//! A sample gains at most one replica for each node that has entered its closest, and with less than
//! its remaining lease. So a sender can neither multiply its upload nor extend a lease through repair.

use std::{collections::BTreeMap, time::Duration};

use bytes::Bytes;
use futures::{StreamExt, stream};
use strew_wire::{
    Kind, NodeId, clock,
    rate::{Bucket, Rate},
};

use crate::{
    driver::Handle,
    metrics::Counter,
    protocol::{
        job::Sample,
        operation::Batch,
        query::SEARCH_WIDTH,
        view::{Neighbourhood, PeerStatus},
    },
    samples::{PutRequest, count_replicas, put_batch},
    store::interface::LeaseEntry,
    types::{
        get::GetError,
        put::{KeysMode, PutOptions, Replicas},
    },
};

/// The entries that are read from the store at once, and the samples whose holders are counted at once.
const PAGE_SIZE: usize = 32_768;
const BATCH_SIZE: usize = 1024;

/// The limit on the bytes of values that a pass sends.
const SEND_RATE: Rate = Rate { per_second: (2 << 20) as f64, burst: 4 << 20 };

/// A new holder starts the lease when it receives the sample, so the lease is shortened by this much.
const LEASE_MARGIN: Duration = Duration::from_secs(10);

/// Samples whose leases end within this time share a put, and the earliest of those ends.
const LEASE_WINDOW: Duration = Duration::from_secs(60);

const REPAIR_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_CONCURRENT_PUTS: usize = 16;

pub(super) struct RepairPass<'a> {
    handle: &'a Handle,
    bucket: Bucket,
    is_complete: bool,
}

impl<'a> RepairPass<'a> {
    pub(super) fn new(handle: &'a Handle) -> Self {
        Self { handle, bucket: Bucket::FULL, is_complete: true }
    }

    /// Repairs the samples whose closest nodes in `new` differ from those in either of `old`. Returns
    /// whether all of them now have their replicas.
    pub(super) async fn repair_samples(
        mut self,
        old: [&Neighbourhood; 2],
        new: &Neighbourhood,
    ) -> bool {
        let result = self.scan_store(old, new).await;
        result.inspect_err(|error| tracing::debug!(%error, "cannot repair samples")).is_ok()
            && self.is_complete
    }

    async fn scan_store(
        &mut self,
        old: [&Neighbourhood; 2],
        new: &Neighbourhood,
    ) -> Result<(), GetError> {
        let (store, local) =
            (&self.handle.get_config().store, *self.handle.lock_state().view.get_local_id());
        let changes = Vec::from_iter(
            (1..=SEARCH_WIDTH)
                .map(|replicas| old.map(|old| old.compare_with(new, local, replicas))),
        );
        let (mut last_key, mut has_more) = (None, changes.iter().flatten().any(Option::is_some));
        while has_more {
            let min_until = self.handle.get_clock().now() + LEASE_MARGIN + REPAIR_TIMEOUT;
            let entries = store.list_leases(last_key, PAGE_SIZE, min_until).await?;
            (last_key, has_more) =
                (entries.last().map(|entry| entry.key), entries.len() == PAGE_SIZE);
            let mut affected = BTreeMap::<usize, Vec<_>>::new();
            for entry in entries {
                let default = PutOptions::default().replicas.get().into();
                let replicas = if entry.replicas == 0 {
                    default
                } else {
                    SEARCH_WIDTH.min(entry.replicas.into())
                };
                let changes = changes[replicas - 1].iter().flatten();
                if let Some(count @ 1..) = changes.map(|c| c.count_new_holders(&entry.key)).max() {
                    affected.entry(replicas).or_default().push((entry, count));
                }
            }
            for (replicas, entries) in affected {
                for batch in entries.chunks(BATCH_SIZE) {
                    let targets = self.select_targets(batch, replicas).await?;
                    self.send_samples(targets, replicas).await?;
                }
            }
        }
        Ok(())
    }

    /// Returns the entries whose closest nodes lack a replica, each with the number that it should have.
    /// `entries` has the number of new closest nodes of each.
    async fn select_targets(
        &mut self,
        entries: &[(LeaseEntry, usize)],
        replicas: usize,
    ) -> Result<Vec<LeaseEntry>, GetError> {
        let keys = Vec::from_iter(entries.iter().map(|(entry, _)| entry.key));
        let (results, _) =
            count_replicas(self.handle, &keys, replicas, Some(clock::now() + REPAIR_TIMEOUT))
                .await?;
        self.is_complete &= results.iter().all(Option::is_some);
        let view = &self.handle.lock_state().view;
        let mut targets = Vec::new();
        for ((entry, new_count), holders) in entries.iter().zip(results) {
            let Some(holders) = holders else { continue };
            let usable =
                view.iter_closest(&entry.key).filter(|contact| contact.status != PeerStatus::Dead);
            let closest = Vec::from_iter(usable.take(replicas).map(|contact| contact.id));
            let is_holder = |id: &&NodeId| {
                *id == view.get_local_id() || holders.iter().any(|(other, _)| other == *id)
            };
            let held_count = closest.iter().filter(is_holder).count();
            if held_count < closest.len() {
                targets.push(LeaseEntry {
                    replicas: replicas.min(held_count + new_count) as u8,
                    ..*entry
                });
            }
        }
        Ok(targets)
    }

    /// `replicas` is the number that the samples should have, of which an entry may allow fewer.
    async fn send_samples(
        &mut self,
        entries: Vec<LeaseEntry>,
        replicas: usize,
    ) -> Result<(), GetError> {
        let (handle, clock) = (self.handle, self.handle.get_clock());
        let list_keys =
            |entries: &[LeaseEntry]| Vec::from_iter(entries.iter().map(|entry| entry.key));
        let sizes = handle.get_config().store.sizes(&list_keys(&entries), clock.now()).await?;
        let max_size = sizes.into_iter().flatten().max().unwrap_or(0).max(1);
        for entries in entries.chunks((SEND_RATE.burst / max_size).max(1)) {
            clock.sleep_until(Some(self.bucket.compute_ready_time(1, SEND_RATE))).await;
            let values = handle.get_config().store.get(&list_keys(entries), clock.now()).await?;
            self.bucket.take(
                values.iter().flatten().map(|value| value.len()).sum(),
                SEND_RATE,
                clock.now(),
            );
            let samples = entries.iter().zip(values).filter_map(|(entry, value)| {
                let value = value?;
                let mut validators = handle.get_config().validators.iter();
                Some((
                    validators.find(|validator| validator.key(&value) == Some(entry.key))?.kind(),
                    *entry,
                    value,
                ))
            });
            let puts = Vec::from_iter(
                group_samples(samples.collect())
                    .into_iter()
                    .map(|group| put_group(handle, group, replicas)),
            );
            let results: Vec<bool> =
                stream::iter(puts).buffer_unordered(MAX_CONCURRENT_PUTS).collect().await;
            self.is_complete &= !results.contains(&false);
        }
        Ok(())
    }
}

/// Samples of one kind, and the lease and replicas with which all of them are put.
type Group = (Kind, LeaseEntry, Vec<Sample>);

fn group_samples(mut samples: Vec<(Kind, LeaseEntry, Bytes)>) -> Vec<Group> {
    samples
        .sort_unstable_by_key(|(kind, entry, _)| (*kind, entry.replicas, entry.until, entry.key));
    let mut groups = Vec::<Group>::new();
    for (kind, entry, value) in samples {
        let sample = (entry.key, value);
        match groups.last_mut() {
            Some((other_kind, first, samples))
                if (*other_kind, first.replicas) == (kind, entry.replicas)
                    && entry.until < first.until + LEASE_WINDOW =>
            {
                samples.push(sample);
            }
            _ => groups.push((kind, entry, vec![sample])),
        }
    }
    groups
}

/// Returns whether the put has succeeded or is not needed.
async fn put_group(handle: &Handle, (kind, entry, samples): Group, full_replicas: usize) -> bool {
    let remaining = entry.until.duration_since(handle.get_clock().now()).unwrap_or_default();
    let (Some(replicas), Some(lease)) =
        (Replicas::new(entry.replicas.into()), remaining.checked_sub(LEASE_MARGIN))
    else {
        return true;
    };
    handle.get_recorder().add_count(Counter::RepairedSamples, samples.len());
    let options = PutOptions {
        kind,
        replicas,
        lease,
        keys: KeysMode::Always,
        timeout: Some(REPAIR_TIMEOUT),
        ..PutOptions::default()
    };
    // A network may have fewer nodes than a sample has replicas.
    let node_count = handle.lock_state().view.count_live_peers().clamp(1, replicas.get().into());
    let min_replicas = Replicas::new(node_count as u16).unwrap_or(replicas);
    // A larger claim is not passed on, since each new holder would add replicas of its own.
    let maintained_replicas = Replicas::new(full_replicas as u16)
        .filter(|count| *count <= PutOptions::default().replicas);
    let request = PutRequest {
        min_lease: Duration::ZERO,
        min_replicas,
        maintained_replicas,
        ..PutRequest::new(options)
    };
    put_batch(handle, Batch::from_samples(samples), &request).await.is_ok()
}
