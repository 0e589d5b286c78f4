//! Puts and gets that repeat for the samples that failed, so that a transfer survives an outage.

use std::time::{Duration, Instant};

use bytes::Bytes;
use strew_wire::{Key, clock};
use tokio::time::sleep;

use super::report::FileError;
use crate::{
    deadline::run_until_deadline,
    driver::Handle,
    protocol::{job::Sample, operation::Batch, view::MAX_OUTAGE},
    samples::{PutRequest, get_samples, put_batch},
    types::{
        failure::FailedPeers,
        get::{GetOptions, GetReport, Retrieval},
        progress::Progress,
        reachability::Reachability,
        report::{PutError, PutReport},
    },
};

/// The delay before a retry doubles from `MIN_DELAY` up to `MAX_DELAY`.
const MIN_DELAY: Duration = Duration::from_millis(250);
const MAX_DELAY: Duration = Duration::from_secs(4);

/// Allows retries until the deadline, or until no sample has succeeded for [`MAX_OUTAGE`].
pub(super) struct Backoff {
    deadline: Option<Instant>,
    delay: Duration,
    /// The lowest number of failed samples so far, and when it was reached.
    best: Option<(usize, Instant)>,
}

impl Backoff {
    pub(super) fn new(deadline: Option<Instant>) -> Self {
        Self { deadline, delay: MIN_DELAY, best: None }
    }

    /// Waits for the next attempt of a get, or returns its error. `key` is one of `failure_count` keys.
    pub(super) async fn wait_for_get_retry(
        &mut self,
        handle: &Handle,
        key: Key,
        failure_count: usize,
        failed_peers: FailedPeers,
    ) -> Result<(), FileError> {
        if let Reachability::MissingFamily(family) = handle.lock_state().get_reachability() {
            return Err(FileError::MissingFamily(key, family));
        }
        let has_peers = handle.lock_state().view.iter_peers().next().is_some();
        let may_retry = has_peers && self.wait_for_retry(handle, failure_count).await;
        may_retry.then_some(()).ok_or(FileError::CouldNotAsk(key, failed_peers))
    }

    /// Waits for the next attempt, and returns whether there is one.
    async fn wait_for_retry(&mut self, handle: &Handle, failure_count: usize) -> bool {
        match self.best {
            _ if handle.is_stopped() => return false,
            Some((best, since)) if best <= failure_count && clock::now() >= since + MAX_OUTAGE => {
                return false;
            }
            Some((best, _)) if best <= failure_count => self.delay = MAX_DELAY.min(2 * self.delay),
            _ => (self.best, self.delay) = (Some((failure_count, clock::now())), MIN_DELAY),
        }
        run_until_deadline(self.deadline, sleep(self.delay)).await.is_some()
    }
}

/// Puts samples that all need their replicas.
pub(crate) async fn put_with_retries(
    handle: &Handle,
    samples: &[Sample],
    request: &PutRequest,
) -> Result<PutReport, PutError> {
    let mut report = match put_batch(handle, Batch::from_samples(samples.to_vec()), request).await {
        Err(PutError::Incomplete(report)) => report,
        result => return result,
    };
    let (request, mut backoff) = (request.clone_without_progress(), Backoff::new(request.deadline));
    loop {
        let failed = Vec::from_iter(report.shortfalls().map(|(index, _)| index));
        if failed.is_empty() {
            return Ok(report);
        }
        let is_retryable = failed.iter().all(|index| report.samples[*index].is_retryable);
        // An outage removes no peer from the view, so a smaller view means a smaller network.
        let node_count = handle.lock_state().view.count_contacts();
        let can_succeed = is_retryable && node_count >= request.min_replicas.get().into();
        if !can_succeed || !backoff.wait_for_retry(handle, failed.len()).await {
            return Err(PutError::Incomplete(report));
        }
        let batch =
            Batch::from_samples(failed.iter().map(|index| samples[*index].clone()).collect());
        if let Ok(retry) | Err(PutError::Incomplete(retry)) =
            put_batch(handle, batch, &request).await
        {
            report.merge_retry(&failed, retry);
        }
    }
}

/// Gets samples that all have to exist.
pub(crate) async fn get_with_retries(
    handle: &Handle,
    keys: &[Key],
    options: &GetOptions,
    deadline: Option<Instant>,
) -> Result<Vec<Bytes>, FileError> {
    let GetReport { retrievals: mut results, mut failed_peers } =
        get_samples(handle, keys, options, deadline).await?;
    let mut backoff = Backoff::new(deadline);
    loop {
        if let Some(index) = results.iter().position(|result| *result == Retrieval::NotThere) {
            return Err(FileError::NotThere(keys[index]));
        }
        let failed = Vec::from_iter((0..keys.len()).filter(|i| results[*i].value().is_none()));
        let Some(first) = failed.first() else {
            return Ok(results.iter().filter_map(Retrieval::value).cloned().collect());
        };
        backoff.wait_for_get_retry(handle, keys[*first], failed.len(), failed_peers).await?;
        let failed_keys = Vec::from_iter(failed.iter().map(|index| keys[*index]));
        let options =
            GetOptions { progress: Progress::default(), wait: Duration::ZERO, ..options.clone() };
        let retry = get_samples(handle, &failed_keys, &options, deadline).await?;
        failed
            .into_iter()
            .zip(retry.retrievals)
            .for_each(|(index, result)| results[index] = result);
        failed_peers = retry.failed_peers;
    }
}
