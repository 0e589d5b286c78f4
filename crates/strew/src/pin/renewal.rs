//! Renews the leases of pinned samples, and sends those that a closest node lacks.

use std::time::{Duration, Instant, SystemTime};

use strew_wire::Key;

use super::error::PinError;
use crate::{
    driver::Handle,
    file::{FileError, put_with_retries, restore_file},
    protocol::{job::Sample, pin_table::Pin},
    samples::{PutRequest, get_samples, renew_leases},
    types::{
        get::GetOptions,
        pin::PinOptions,
        put::{KeysMode, PutOptions},
    },
};

/// The maximum number of samples that are fetched or renewed in one batch.
pub(super) const BATCH_SIZE: usize = 8192;

/// The maximum number of bytes that are renewed in one batch.
const BATCH_BYTES: usize = 16 << 20;

/// Builds the put of pinned samples. Its lease outlasts one failed cycle, but not the pin.
pub(super) fn build_put_request(
    handle: &Handle,
    PinOptions { until, put, .. }: &PinOptions,
    min_lease: Duration,
    deadline: Option<Instant>,
) -> PutRequest {
    let now = handle.get_clock().now();
    let remaining =
        until.map_or(Duration::MAX, |until| until.duration_since(now).unwrap_or_default());
    let two_cycles = 2 * handle.get_config().republish.limits.lifetime;
    let lease = put.lease.max(two_cycles).min(remaining.saturating_add(Duration::from_secs(1)));
    PutRequest {
        maintained_replicas: None,
        options: PutOptions { lease, ..put.clone() },
        min_lease: min_lease.min(lease),
        min_replicas: put.replicas,
        deadline,
    }
}

/// Renews pins that have the same options. A failed batch does not stop the others.
pub(super) async fn renew_pins(
    handle: &Handle,
    pins: &[Pin],
    mut request: PutRequest,
) -> Result<(), PinError> {
    request.options.keys = KeysMode::Always;
    let (store, mut keys, mut results) = (&handle.get_config().store, Vec::new(), Vec::new());
    for pin in pins {
        if pin.is_file {
            results.push(match restore_file(handle, pin.key, request.clone(), u64::MAX).await {
                Err(FileError::Put(error)) => Err(PinError::Copies(error)),
                other => other.map(|file| file.until).map_err(PinError::from),
            });
            continue;
        }
        for skip in (0..pin.members.unwrap_or(1)).step_by(BATCH_SIZE) {
            match pin.members {
                Some(_) => keys.extend(store.pinned(pin.hold, skip, BATCH_SIZE).await?),
                None => keys.push(pin.key),
            }
            if keys.len() >= BATCH_SIZE {
                results.push(renew_samples(handle, std::mem::take(&mut keys), &request).await);
            }
        }
    }
    if !keys.is_empty() {
        results.push(renew_samples(handle, keys, &request).await);
    }
    let lease_ends = results.into_iter().collect::<Result<Vec<_>, _>>()?;
    lease_ends.into_iter().min().inspect(|until| postpone_renewal(handle, pins, *until));
    Ok(())
}

/// Skips the cycles that end before half of the time until `lease_end` has passed.
pub(super) fn postpone_renewal(handle: &Handle, pins: &[Pin], lease_end: SystemTime) {
    let (now, cycle) = (handle.get_clock().now(), handle.get_config().republish.limits.lifetime);
    let delay = (lease_end.duration_since(now).unwrap_or_default() / 2).saturating_sub(cycle);
    let state = &mut *handle.lock_state();
    state.announced_keys.pins.postpone_renewal(pins, &state.view, now + delay);
}

/// Returns the end of the shortest lease.
async fn renew_samples(
    handle: &Handle,
    keys: Vec<Key>,
    request: &PutRequest,
) -> Result<SystemTime, PinError> {
    let renewal = renew_leases(handle, keys, request).await.map_err(PinError::Copies)?;
    let sizes =
        handle.get_config().store.sizes(&renewal.lacking_keys, handle.get_clock().now()).await?;
    let (largest, mut result) = (sizes.into_iter().flatten().max(), Ok(renewal.until));
    for keys in renewal.lacking_keys.chunks(BATCH_BYTES / largest.unwrap_or(1).max(1)) {
        let samples = read_pinned_samples(handle, keys, request).await?;
        let report = put_with_retries(handle, &samples, request).await;
        result =
            result.and_then(|until| Ok(report?.find_first_lease_end().unwrap_or(until).min(until)));
    }
    result.map_err(PinError::Copies)
}

/// Reads samples from the store. A get fetches and replaces those that are damaged.
async fn read_pinned_samples(
    handle: &Handle,
    keys: &[Key],
    request: &PutRequest,
) -> Result<Vec<Sample>, PinError> {
    let (config, kind) = (handle.get_config(), request.options.kind);
    let values = config.store.get(keys, handle.get_clock().now()).await?;
    let (mut samples, mut damaged_keys) = (Vec::with_capacity(keys.len()), Vec::new());
    let validator = config.find_validator(kind);
    for (key, value) in keys.iter().zip(values) {
        match value.filter(|value| validator.is_none_or(|v| v.key(value) == Some(*key))) {
            Some(value) => samples.push((*key, value)),
            None => damaged_keys.push(*key),
        }
    }
    if !damaged_keys.is_empty() {
        let options = GetOptions { kind, ..GetOptions::default() };
        let results = get_samples(handle, &damaged_keys, &options, request.deadline).await;
        let results = damaged_keys.into_iter().zip(results.map_err(FileError::from)?.retrievals);
        samples.extend(results.filter_map(|(key, result)| Some((key, result.value()?.clone()))));
    }
    Ok(samples)
}
