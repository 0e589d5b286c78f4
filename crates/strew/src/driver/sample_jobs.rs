//! Runs the jobs that call the validators, the admission hook and the store.

use std::time::SystemTime;

use bytes::Bytes;
use strew_wire::{Key, Kind, NodeId, message::Verdict};

use crate::{
    config::{Admission, Config},
    events::{EventBus, NodeEvent},
    protocol::{
        job::{JobResult, Offer, Sample, SampleJob},
        quota::StorageClaim,
    },
    store::interface::{SampleStore, StoreError},
    validator::{Validity, verify_values},
};

pub(crate) async fn run_sample_job(
    job: SampleJob,
    config: &Config,
    events: &EventBus,
    report_stored: impl Fn(&[Key]),
    read_clock: impl Fn() -> SystemTime,
) -> JobResult {
    let store = &*config.store;
    let result = match job {
        SampleJob::DeriveKeys { offer, values } => {
            let validator = config.find_validator(offer.kind);
            let derive_key = |value: Bytes| Some((validator?.key(&value)?, value));
            let samples = Vec::from_iter(values.into_iter().map(derive_key));
            let malformed = samples.iter().filter(|sample| sample.is_none() && validator.is_some());
            events.send_invalid_samples(offer.kind, malformed.map(|_| offer.sender), false);
            Ok(JobResult::DerivedKeys(samples))
        }
        SampleJob::CheckSamples { offer, samples } => {
            let results = check_samples(config, offer, samples).await;
            let invalid = results.iter().filter(|result| **result == Err(Verdict::Invalid));
            events.send_invalid_samples(offer.kind, invalid.map(|_| offer.sender), false);
            Ok(JobResult::CheckedSamples(results))
        }
        SampleJob::VerifyValues { kind, samples, senders } => {
            let validities =
                verify_fetched_samples(config, events, kind, &samples, senders, true).await;
            Ok(JobResult::Validities(validities))
        }
        // The lease starts after verification, so it has the full duration that is acknowledged.
        SampleJob::StoreSamples { offer, samples, replicas, claim } => {
            let (Offer { sender, kind, lease }, now) = (offer, read_clock());
            let until = now + lease;
            let report_stored = |keys: &[Key]| {
                report_stored(keys);
                events.send_keys(keys, |keys| NodeEvent::Stored { sender, kind, keys, until });
            };
            store_samples(store, report_stored, samples, replicas, claim, until, now).await
        }
        SampleJob::RenewSamples { offer, keys } => {
            renew_samples(config, offer, &keys, read_clock()).await.map(JobResult::Renewed)
        }
        SampleJob::ReadSizes(keys) => store.sizes(&keys, read_clock()).await.map(JobResult::Sizes),
        SampleJob::ReadLeases(keys) => {
            store.get_leases(&keys, read_clock()).await.map(JobResult::Leases)
        }
        SampleJob::ReadValues(keys) => store.get(&keys, read_clock()).await.map(JobResult::Values),
        SampleJob::RemoveExpired => {
            store.remove_expired(read_clock()).await.map(JobResult::NextExpiry)
        }
    };
    result.unwrap_or_else(JobResult::StoreFailure)
}

async fn check_samples(
    config: &Config,
    offer: Offer,
    samples: Vec<Sample>,
) -> Vec<Result<Sample, Verdict>> {
    let admit = |(key, value): Sample| {
        if is_admitted(config, offer, key, value.len()) {
            Ok((key, value))
        } else {
            Err(Verdict::Denied)
        }
    };
    let mut results = Vec::from_iter(samples.into_iter().map(admit));
    let values = Vec::from_iter(results.iter().flatten().map(|(_, value)| value.clone()));
    let validities = verify_values(
        config.find_validator(offer.kind),
        &values,
        &vec![offer.sender; values.len()],
    )
    .await;
    for (result, validity) in results.iter_mut().filter(|result| result.is_ok()).zip(validities) {
        match validity {
            Validity::Valid => {}
            Validity::Invalid => *result = Err(Verdict::Invalid),
            Validity::Unknown => *result = Err(Verdict::Unverified),
        }
    }
    results
}

/// Verifies `samples`, and reports the senders of the invalid ones to the host.
pub(crate) async fn verify_fetched_samples(
    config: &Config,
    events: &EventBus,
    kind: Kind,
    samples: &[Sample],
    senders: Vec<NodeId>,
    are_senders_authenticated: bool,
) -> Vec<Validity> {
    let validities = verify_keyed_values(config, kind, samples, &senders).await;
    // GET and SUBSCRIBE name no kind, so an honest holder returns a sample of any kind.
    let is_of_other_kind = |(key, value): &Sample| {
        let mut others = config.validators.iter().filter(|other| other.kind() != kind);
        others.any(|other| other.key(value) == Some(*key))
    };
    let results = samples.iter().zip(&validities).zip(senders);
    let invalid = results.filter(|((sample, validity), _)| {
        **validity == Validity::Invalid && !is_of_other_kind(sample)
    });
    events.send_invalid_samples(kind, invalid.map(|(_, sender)| sender), are_senders_authenticated);
    validities
}

/// A value that does not match its key is invalid.
async fn verify_keyed_values(
    config: &Config,
    kind: Kind,
    samples: &[Sample],
    senders: &[NodeId],
) -> Vec<Validity> {
    let validator = config.find_validator(kind);
    let has_key = |(key, value): &Sample| validator.and_then(|v| v.key(value)) == Some(*key);
    let matches = Vec::from_iter(samples.iter().map(has_key));
    let matching = samples.iter().zip(senders).zip(&matches).filter(|(_, matches)| **matches);
    let (values, senders): (Vec<_>, Vec<_>) =
        matching.map(|(((_, value), sender), _)| (value.clone(), *sender)).unzip();
    let mut validities = verify_values(validator, &values, &senders).await;
    let get_validity =
        |matches: bool| matches.then(|| validities.next()).flatten().unwrap_or(Validity::Invalid);
    matches.into_iter().map(get_validity).collect()
}

async fn store_samples(
    store: &dyn SampleStore,
    report_stored: impl Fn(&[Key]),
    samples: Vec<Sample>,
    replicas: u8,
    claim: StorageClaim,
    until: SystemTime,
    now: SystemTime,
) -> Result<JobResult, StoreError> {
    let mut keys = Vec::from_iter(samples.iter().map(|(key, _)| *key));
    if !claim.is_within_quota(store.usage()) {
        store.remove_expired(now).await?;
        if !claim.is_within_quota(store.usage()) {
            // Samples that are already held need no capacity.
            return store.renew(&keys, until, now).await.map(JobResult::Renewed);
        }
    }
    let is_stored = store.put_replicas(samples, replicas, until, now).await?;
    let mut flags = is_stored.iter();
    keys.retain(|_| flags.next() == Some(&true));
    report_stored(&keys);
    Ok(JobResult::Stored(is_stored))
}

async fn renew_samples(
    config: &Config,
    offer: Offer,
    keys: &[Key],
    now: SystemTime,
) -> Result<Vec<bool>, StoreError> {
    if config.admit.is_none() {
        return config.store.renew(keys, now + offer.lease, now).await;
    }
    let sizes = config.store.sizes(keys, now).await?;
    let admit = |(key, size): (&Key, Option<usize>)| {
        is_admitted(config, offer, *key, size?).then_some(*key)
    };
    let admitted = Vec::from_iter(keys.iter().zip(sizes).map(admit));
    let keys = Vec::from_iter(admitted.iter().flatten().copied());
    let mut is_held = config.store.renew(&keys, now + offer.lease, now).await?.into_iter();
    Ok(admitted.iter().map(|key| key.is_some() && is_held.next() == Some(true)).collect())
}

fn is_admitted(config: &Config, offer: Offer, key: Key, size: usize) -> bool {
    let Offer { sender, kind, lease } = offer;
    config.admit.as_ref().is_none_or(|admit| admit(&Admission { sender, kind, key, size, lease }))
}
