//! Serves SAMPLES and REPLICATE: derives the keys, checks ownership, verifies the values and stores
//! them. The stored values of REPLICATE are then forwarded.

use bytes::Bytes;
use strew_wire::{
    Key, Peer, Refusal,
    message::{Ack, Answer, Hints, Place, Replicate, Samples, Value, Verdict, list},
    packet::Reason,
};

use super::{
    context::{Context, MAX_PIGGYBACK_BYTES, Origin, Step},
    forwarding::select_targets,
};
use crate::{
    protocol::{
        job::{JobResult, Offer, Sample, SampleJob},
        query::SEARCH_WIDTH,
    },
    store::memory::MemoryStore,
};

pub(super) struct SamplesRequest {
    message: Samples,
    /// The number of replicas that the holders maintain.
    replicas: u16,
    /// One verdict per value. It is `Verdict::Stored` while the value has passed every check so
    /// far.
    verdicts: Vec<Verdict>,
    unowned_keys: Vec<Key>,
    /// The key of each verified sample, and the bytes that it is charged for.
    charges: Vec<(Key, u64)>,
    /// The targets and the masks of REPLICATE.
    forwarding: Option<(Vec<u32>, Vec<u16>)>,
    /// With `forwarding`, the verified samples.
    verified: Vec<Sample>,
    /// The bytes that have been queued for other holders.
    pub(super) forwarded_bytes: usize,
}

impl SamplesRequest {
    pub(super) fn new(message: Samples) -> Self {
        let verdicts = vec![Verdict::Stored; message.values.len()];
        let (unowned_keys, charges, verified) = Default::default();
        Self {
            replicas: message.among,
            message,
            verdicts,
            unowned_keys,
            charges,
            forwarding: None,
            verified,
            forwarded_bytes: 0,
        }
    }

    /// Returns `None` unless the request has one mask per value.
    pub(super) fn from_replicate(Replicate { samples, targets, masks }: Replicate) -> Option<Self> {
        let is_valid = masks.len() == samples.values.len();
        is_valid.then(|| Self {
            forwarding: Some((targets.into(), masks.into())),
            ..Self::new(samples)
        })
    }

    pub(super) fn from_place(Place { replicas, replicate }: Place) -> Option<Self> {
        let request = if replicate.masks.is_empty() {
            Self::new(replicate.samples)
        } else {
            Self::from_replicate(replicate)?
        };
        Some(Self { replicas: replicas.into(), ..request })
    }

    pub(super) fn advance(
        &mut self,
        context: &mut Context,
        job_result: Option<JobResult>,
    ) -> Result<Step, Refusal> {
        let offer = context.accept_offer(self.message.kind, self.message.lease)?;
        let job = match job_result {
            Some(JobResult::DerivedKeys(samples)) => self.check_ownership(context, offer, samples),
            Some(JobResult::CheckedSamples(samples)) => self.claim_storage(context, offer, samples),
            Some(JobResult::Stored(is_held)) => {
                self.forward_samples(context, &is_held);
                self.charge_storage(context, offer, &is_held);
                if !context.subscriptions.is_empty() {
                    self.queue_deliveries(context, &is_held);
                }
                return self.build_ack(context, offer, is_held);
            }
            Some(JobResult::Renewed(is_held)) => return self.build_ack(context, offer, is_held),
            _ => {
                let values = std::mem::take(&mut self.message.values).into_iter();
                SampleJob::DeriveKeys { offer, values: values.map(Bytes::from).collect() }
            }
        };
        Ok(Step::RunJob(job.into()))
    }

    fn check_ownership(
        &mut self,
        context: &Context,
        offer: Offer,
        samples: Vec<Option<Sample>>,
    ) -> SampleJob {
        let is_owned = context.build_ownership_check(self.message.among);
        let results = samples.into_iter().map(|sample| match sample {
            Some((key, _)) if !is_owned(&key) => {
                self.unowned_keys.push(key);
                Err(Verdict::NotClosest)
            }
            sample => sample.ok_or(Verdict::Invalid),
        });
        SampleJob::CheckSamples { offer, samples: apply_results(&mut self.verdicts, results) }
    }

    fn claim_storage(
        &mut self,
        context: &Context,
        offer: Offer,
        results: Vec<Result<Sample, Verdict>>,
    ) -> SampleJob {
        let samples = apply_results(&mut self.verdicts, results.into_iter());
        if self.forwarding.is_some() {
            self.verified = samples.clone();
        }
        let compute_charge =
            |(key, value): &Sample| (*key, (value.len() + MemoryStore::OVERHEAD) as u64);
        self.charges = samples.iter().map(compute_charge).collect();
        let (quotas, bytes) =
            (&context.state.storage_quotas, self.charges.iter().map(|(_, bytes)| bytes).sum());
        let mut claim = quotas.build_claim(context.sender, bytes, context.now.wall);
        if self.forwarding.is_some() {
            // The other holders forward about as much to this node as it does to them.
            claim.incoming_bytes = context.forwards.count_pending_bytes() as u64;
        }
        let replicas = self.replicas.min(SEARCH_WIDTH as u16) as u8;
        SampleJob::StoreSamples { offer, samples, replicas, claim }
    }

    fn charge_storage(&self, context: &mut Context, offer: Offer, is_held: &[bool]) {
        let charges = self.charges.iter().zip(is_held).filter(|(_, is_held)| **is_held);
        // The other holders charge forwarded values to this node, so this node charges the sender.
        let bytes = charges.map(|((_, bytes), _)| bytes).sum::<u64>() + self.forwarded_bytes as u64;
        let now = context.now.wall;
        // A short lease can be renewed by key, so it counts as the longest.
        let until = now + context.grant_lease(u32::MAX);
        context.state.storage_quotas.charge_bytes(context.sender, bytes, until, now);
        context.expiry_timer.schedule_removal(now + offer.lease);
    }

    /// Queues one request per target, with the values that this node has stored.
    fn forward_samples(&mut self, context: &mut Context, is_held: &[bool]) {
        let Some((targets, _)) = &self.forwarding else { return };
        let Samples { kind, among, lease, .. } = self.message;
        let stored = self.verified.iter().zip(self.iter_masks()).zip(is_held);
        let mut batches: Vec<(&Peer, Vec<Value>)> = Vec::new();
        for (((key, value), mask), _) in stored.filter(|(_, is_held)| **is_held) {
            for to in select_targets(context.view, key, among, targets, mask) {
                context.subscriptions.remove_subscription(key, to.id());
                let value = Value::new(value.clone());
                match batches.iter_mut().find(|(other, _)| other.id() == to.id()) {
                    Some((_, values)) => values.extend(value),
                    None => batches.push((to, Vec::from_iter(value))),
                }
            }
        }
        for (to, values) in batches {
            let samples =
                Samples { kind, among, lease, hints: Hints::default(), values: list(values) };
            self.forwarded_bytes +=
                context.forwards.enqueue_request(to.clone(), samples, self.replicas);
        }
    }

    fn queue_deliveries(&self, context: &mut Context, is_held: &[bool]) {
        let stored =
            || self.charges.iter().zip(is_held).map(|((key, _), is_held)| is_held.then_some(key));
        if self.forwarding.is_none() {
            return context.queue_deliveries(stored().flatten(), Origin::Direct(self.replicas));
        }
        for origin in [Origin::FirstReplica, Origin::Forwarded] {
            let keys = stored().zip(self.iter_masks());
            let keys = keys.filter(|(_, mask)| (*mask == 0) == (origin == Origin::Forwarded));
            context.queue_deliveries(keys.filter_map(|(key, _)| key), origin);
        }
    }

    /// The masks of the values that have been verified.
    fn iter_masks(&self) -> impl Iterator<Item = u16> {
        let masks = self.forwarding.iter().flat_map(|(_, masks)| masks).zip(&self.verdicts);
        masks.filter_map(|(mask, verdict)| (*verdict == Verdict::Stored).then_some(*mask))
    }

    fn build_ack(
        &mut self,
        context: &Context,
        offer: Offer,
        is_held: Vec<bool>,
    ) -> Result<Step, Refusal> {
        let results = is_held.into_iter().map(|is_held| is_held.then_some(()).ok_or(Verdict::Full));
        apply_results(&mut self.verdicts, results.chain(std::iter::repeat(Err(Verdict::Full))));
        if !self.verdicts.is_empty()
            && self.verdicts.iter().all(|verdict| *verdict == Verdict::Full)
        {
            return Err(Reason::Full.into());
        }
        let Samples { among, ref hints, .. } = self.message;
        let closer =
            context.find_closer_nodes(&self.unowned_keys, among, hints, MAX_PIGGYBACK_BYTES);
        let ack = Ack::new(offer.lease.as_secs() as u32, &self.verdicts, closer);
        Ok(Answer::Ack(ack).into())
    }
}

/// Records the `results` of a check of the values that have passed all earlier checks. Returns the
/// items that pass this one.
fn apply_results<T>(
    verdicts: &mut [Verdict],
    results: impl Iterator<Item = Result<T, Verdict>>,
) -> Vec<T> {
    let mut passed = Vec::with_capacity(verdicts.len());
    for (verdict, result) in verdicts.iter_mut().filter(|v| **v == Verdict::Stored).zip(results) {
        match result {
            Ok(item) => passed.push(item),
            Err(rejection) => *verdict = rejection,
        }
    }
    passed
}
