//! The puts and gets of callers. Small ones that run at the same time share lookups, packets and commits.
//!
//! A group does not wait for its last keys. The calls with those keys are repeated by themselves, so
//! a slow peer or a missing sample delays no other call.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use strew_wire::{Key, Kind, clock, message::Style};

use super::{
    coalescing::Coalescer,
    get::{find_values, get_samples, record_get},
    keys::derive_keys,
    put::{PutRequest, put_batch, record_put, run_put},
};
use crate::{
    deadline::compute_deadline,
    driver::Handle,
    protocol::operation::SearchLimits,
    types::{
        get::{GetError, GetOptions, GetReport, Retrieval},
        progress::Progress,
        put::{Grouping, KeysMode, PutOptions, Replicas},
        report::{PutError, PutReport, Shortfall},
    },
};

/// A larger call runs by itself.
const MAX_CALL_ITEMS: usize = 32;
const MAX_CALL_BYTES: usize = 16 << 10;

/// A group of gets asks this many of the closest nodes.
const GROUP_SEARCH_WIDTH: usize = 4;

/// The options that the calls of a group have in common.
type PutParameters = (Kind, Replicas, Duration, Option<Duration>, Grouping, KeysMode, Style);
type GetParameters = (Kind, Option<usize>, Option<Key>, usize, Option<Duration>);

#[derive(Default)]
pub(crate) struct Calls {
    /// The flag is whether the group's deadline has passed.
    puts: Coalescer<PutParameters, Bytes, (Result<PutReport, PutError>, bool)>,
    gets: Coalescer<GetParameters, Key, Option<Vec<Retrieval>>>,
}

impl Calls {
    pub(crate) async fn put_values(
        &self,
        handle: &Handle,
        values: Vec<Bytes>,
        options: &PutOptions,
    ) -> Result<PutReport, PutError> {
        let PutOptions { kind, replicas, lease, timeout, grouping, keys, answers, ref progress } =
            *options;
        progress.add_to_total(values.len() as u64);
        let request = PutRequest::new(options.clone());
        let validator = Arc::clone(
            handle.get_config().find_validator(kind).ok_or(PutError::UnknownKind(kind))?,
        );
        let is_small = values.len() <= MAX_CALL_ITEMS
            && values.iter().map(Bytes::len).sum::<usize>() <= MAX_CALL_BYTES;
        let slot = is_small.then(|| self.puts.try_acquire_slot());
        if let Some(None) = slot {
            let (start, group_handle, validator) =
                (clock::now(), handle.clone(), validator.clone());
            let group_request = request.clone_without_progress();
            let run_group = async move |values| {
                let result = run_put(
                    &group_handle,
                    derive_keys(values, validator).await,
                    &group_request,
                    true,
                )
                .await;
                (result, group_request.deadline.is_some_and(|deadline| deadline <= clock::now()))
            };
            let parameters = (kind, replicas, lease, timeout, grouping, keys, answers);
            let (group, index) = self.puts.join_group(parameters, &values, run_group);
            let (result, is_expired) = &*group.await;
            let report = result
                .as_ref()
                .map_err(PutError::clone)?
                .select_values(index..index + values.len());
            if *is_expired
                || report.shortfalls().all(|(_, shortfall)| shortfall != Shortfall::Deadline)
            {
                progress.advance(values.len());
                return record_put(handle, report, start);
            }
        }
        // Boxed, since thousands of calls may wait for their groups.
        Box::pin(async { put_batch(handle, derive_keys(values, validator).await, &request).await })
            .await
    }

    pub(crate) async fn get_values(
        &self,
        handle: &Handle,
        keys: &[Key],
        options: &GetOptions,
    ) -> Result<GetReport, GetError> {
        let GetOptions { kind, size, part_of, max_bytes, wait, timeout, ref progress, .. } =
            *options;
        progress.add_to_total(keys.len() as u64);
        let (start, deadline) = (clock::now(), compute_deadline(timeout));
        let is_small = keys.len() <= MAX_CALL_ITEMS && wait.is_zero() && options.blocks.is_empty();
        let slot = is_small.then(|| self.gets.try_acquire_slot());
        if let Some(None) = slot {
            let (group_handle, options) =
                (handle.clone(), GetOptions { progress: Progress::default(), ..options.clone() });
            let run_group = async move |keys: Vec<Key>| {
                let limits = SearchLimits {
                    width: GROUP_SEARCH_WIDTH,
                    skips_tail: true,
                    ..SearchLimits::default()
                };
                Some(
                    find_values(&group_handle, &keys, &options, &limits, deadline)
                        .await
                        .ok()?
                        .retrievals,
                )
            };
            let (group, index) =
                self.gets.join_group((kind, size, part_of, max_bytes, timeout), keys, run_group);
            let result = group.await;
            let retrievals = Option::as_ref(&result).map(|all| &all[index..index + keys.len()]);
            let is_expired = deadline.is_some_and(|deadline| deadline <= clock::now());
            if let Some(retrievals) =
                retrievals.filter(|all| is_expired || all.iter().all(|r| r.value().is_some()))
            {
                // A narrow search does not show that a sample is missing.
                let convert = |r: &Retrieval| {
                    r.value().cloned().map_or(Retrieval::CouldNotAsk, Retrieval::Found)
                };
                let report = GetReport {
                    retrievals: retrievals.iter().map(convert).collect(),
                    ..GetReport::default()
                };
                progress.advance(keys.len());
                record_get(handle, &report, start);
                return Ok(report);
            }
        }
        Box::pin(get_samples(handle, keys, options, deadline)).await
    }
}
