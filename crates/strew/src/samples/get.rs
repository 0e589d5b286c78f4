//! Runs a get: reads the local store, fetches the other values, and polls for those not yet stored.

use std::time::Instant;

use bytes::Bytes;
use strew_wire::{Key, clock};
use tokio::time::sleep_until;

use super::local::{LocalValue, read_local_values};
use crate::{
    driver::Handle,
    metrics::{Counter, Timer},
    protocol::{
        operation::{GetOperation, SearchLimits},
        polling::PollSchedule,
    },
    types::{
        get::{GetError, GetOptions, GetReport, Retrieval},
        progress::Progress,
    },
};

pub(crate) async fn get_samples(
    handle: &Handle,
    keys: &[Key],
    options: &GetOptions,
    deadline: Option<Instant>,
) -> Result<GetReport, GetError> {
    search_samples(handle, keys, options, SearchLimits::default(), deadline).await
}

#[tracing::instrument(name = "get", level = "debug", skip_all, fields(keys = keys.len()))]
pub(crate) async fn search_samples(
    handle: &Handle,
    keys: &[Key],
    options: &GetOptions,
    limits: SearchLimits,
    deadline: Option<Instant>,
) -> Result<GetReport, GetError> {
    let search = Search { handle, options, limits: &limits, start: clock::now(), deadline };
    let report = if options.wait.is_zero() || limits.skips_tail {
        search.find_values(keys).await
    } else {
        Box::pin(search.poll_values(keys)).await
    }?;
    record_get(handle, &report, search.start);
    Ok(report)
}

/// One search, without polling and without metrics.
pub(super) async fn find_values(
    handle: &Handle,
    keys: &[Key],
    options: &GetOptions,
    limits: &SearchLimits,
    deadline: Option<Instant>,
) -> Result<GetReport, GetError> {
    Search { handle, options, limits, start: clock::now(), deadline }.find_values(keys).await
}

pub(super) fn record_get(handle: &Handle, report: &GetReport, start: Instant) {
    let found = report.retrievals.iter().filter(|retrieval| retrieval.value().is_some()).count();
    let recorder = handle.get_recorder();
    recorder.record_duration(Timer::Get, clock::now() - start);
    recorder.add_count(Counter::FoundSamples, found);
    recorder.add_count(Counter::MissingSamples, report.retrievals.len() - found);
}

struct Search<'a> {
    handle: &'a Handle,
    options: &'a GetOptions,
    limits: &'a SearchLimits,
    start: Instant,
    deadline: Option<Instant>,
}

impl Search<'_> {
    /// Reads the local store, and queries the network once for the other keys.
    async fn find_values(&self, keys: &[Key]) -> Result<GetReport, GetError> {
        let Self { handle, options, limits, start, deadline } = *self;
        let config = handle.get_config();
        let validator =
            config.find_validator(options.kind).ok_or(GetError::UnknownKind(options.kind))?;
        let local_values = read_local_values(handle, keys, validator, options.max_bytes).await?;
        let missing = keys
            .iter()
            .zip(&local_values)
            .filter(|(_, local)| !matches!(local, LocalValue::Valid(_)));
        let mut missing: Vec<_> = missing.map(|(key, _)| *key).collect();
        missing.sort_unstable();
        missing.dedup();
        options.progress.advance(keys.len() - missing.len());
        let mut fetched = GetReport::default();
        if !missing.is_empty() {
            let mut limits = limits.clone();
            let found = keys
                .iter()
                .zip(&local_values)
                .filter(|(_, local)| matches!(local, LocalValue::Valid(_)));
            found.for_each(|(key, _)| limits.quorums.record_value(key));
            let operation = GetOperation::new(&missing, limits, options, start, deadline);
            fetched = handle.run_operation(operation).await.into_report();
            if !handle.lock_state().view.has_family() {
                // A holder that seems dead may respond on the network's family.
                let misses = fetched.retrievals.iter_mut().filter(|r| **r == Retrieval::NotThere);
                misses.for_each(|retrieval| *retrieval = Retrieval::CouldNotAsk);
            }
        }

        let (mut results, mut repairs) = (Vec::with_capacity(keys.len()), Vec::new());
        for (key, local) in keys.iter().zip(local_values) {
            let remote =
                || fetched.retrievals[missing.partition_point(|other| other < key)].clone();
            results.push(match local {
                LocalValue::Valid(value) => Retrieval::Found(value),
                LocalValue::Unverified if remote().value().is_none() => Retrieval::CouldNotAsk,
                LocalValue::Absent | LocalValue::Unverified => remote(),
                LocalValue::Damaged => {
                    repairs.extend(remote().value().map(|value| (*key, value.clone())));
                    remote()
                }
            });
        }
        if !repairs.is_empty()
            && let Err(error) = config.store.repair(repairs).await
        {
            tracing::debug!(%error, "cannot replace damaged values");
        }
        let byte_count: usize = results.iter().filter_map(Retrieval::value).map(Bytes::len).sum();
        if byte_count > options.max_bytes {
            return Err(GetError::TooLarge(options.max_bytes));
        }
        Ok(GetReport { retrievals: results, ..fetched })
    }

    /// Repeats narrow searches for the missing keys until `wait` has passed, and then runs this one.
    async fn poll_values(&self, keys: &[Key]) -> Result<GetReport, GetError> {
        let mut schedule = PollSchedule::new(self.options.wait, self.deadline, self.start);
        let options = &GetOptions { progress: Progress::default(), ..self.options.clone() };
        let mut retrievals = vec![Retrieval::CouldNotAsk; keys.len()];
        let mut missing = Vec::from_iter(0..keys.len());
        loop {
            let round = schedule.begin_round(clock::now());
            let search = match &round {
                Some(round) => &Search {
                    options,
                    limits: &SearchLimits { width: round.width, ..SearchLimits::default() },
                    deadline: Some(round.deadline),
                    ..*self
                },
                None => self,
            };
            let missing_keys = Vec::from_iter(missing.iter().map(|index| keys[*index]));
            let found = search.find_values(&missing_keys).await?;
            missing
                .iter()
                .zip(found.retrievals)
                .for_each(|(index, result)| retrievals[*index] = result);
            let Some(round) = round else {
                return Ok(GetReport { retrievals, failed_peers: found.failed_peers });
            };
            missing.retain(|index| retrievals[*index].value().is_none());
            self.options.progress.advance(missing_keys.len() - missing.len());
            if missing.is_empty() {
                return Ok(GetReport { retrievals, ..GetReport::default() });
            }
            sleep_until(schedule.end_round(&round, clock::now()).into()).await;
        }
    }
}
