//! Runs a put, and records its metrics.

use std::time::{Duration, Instant};

use strew_wire::clock;

use crate::{
    deadline::compute_deadline,
    driver::Handle,
    metrics::{Counter, Timer},
    protocol::operation::{Batch, PutOperation},
    types::{
        progress::Progress,
        put::{PutOptions, Replicas},
        report::{PutError, PutReport},
    },
};

/// The parameters of a put, which the batches of a file or a pin share.
#[derive(Clone)]
pub(crate) struct PutRequest {
    pub(crate) options: PutOptions,
    /// A peer that grants a shorter lease does not count as a replica.
    pub(crate) min_lease: Duration,
    /// A sample with this many replicas has no shortfall, even if `options` requests more.
    pub(crate) min_replicas: Replicas,
    /// The replicas that the holders are to maintain, if that is more than `options` requests.
    pub(crate) maintained_replicas: Option<Replicas>,
    pub(crate) deadline: Option<Instant>,
}

impl PutRequest {
    /// Starts the timeout of `options`.
    pub(crate) fn new(options: PutOptions) -> Self {
        Self {
            min_lease: options.lease,
            min_replicas: options.replicas,
            maintained_replicas: None,
            deadline: compute_deadline(options.timeout),
            options,
        }
    }

    /// A copy that requests `replicas`, and succeeds with `min_replicas`.
    pub(crate) fn clone_with_replicas(&self, min_replicas: Replicas, replicas: Replicas) -> Self {
        Self { options: PutOptions { replicas, ..self.options.clone() }, min_replicas, ..*self }
    }

    /// A copy for samples that have already been counted.
    pub(crate) fn clone_without_progress(&self) -> Self {
        Self { options: PutOptions { progress: Progress::default(), ..self.options }, ..*self }
    }
}

pub(crate) async fn put_batch(
    handle: &Handle,
    batch: Batch,
    request: &PutRequest,
) -> Result<PutReport, PutError> {
    let start = clock::now();
    record_put(handle, run_put(handle, batch, request, false).await?, start)
}

/// The report may have shortfalls. If `skips_tail`, the put does not wait for its last samples.
#[tracing::instrument(name = "put", level = "debug", skip_all, fields(samples = batch.count_values()))]
pub(super) async fn run_put(
    handle: &Handle,
    batch: Batch,
    request: &PutRequest,
    skips_tail: bool,
) -> Result<PutReport, PutError> {
    let PutRequest { ref options, min_lease, min_replicas, maintained_replicas, deadline } =
        *request;
    handle.get_config().find_validator(options.kind).ok_or(PutError::UnknownKind(options.kind))?;
    if options.lease.as_secs() == 0 {
        return Err(PutError::NoLease);
    }
    let operation = PutOperation::new(batch, options, min_lease, deadline, handle.read_time())
        .with_maintained_replicas(maintained_replicas.unwrap_or(options.replicas))
        .with_tail_skipped(skips_tail);
    let mut report = handle.run_operation(operation).await.into_report()?;
    if min_replicas < options.replicas {
        let sufficient =
            report.samples.iter_mut().filter(|s| s.copies.len() >= min_replicas.get().into());
        sufficient.for_each(|sample| sample.shortfall = None);
    }
    Ok(report)
}

/// Records the metrics of a put that began at `start`, and returns its result.
pub(super) fn record_put(
    handle: &Handle,
    report: PutReport,
    start: Instant,
) -> Result<PutReport, PutError> {
    let (shortfall_count, recorder) = (report.shortfalls().count(), handle.get_recorder());
    recorder.record_duration(Timer::Put, clock::now() - start);
    recorder.add_count(Counter::PlacedSamples, report.samples.len() - shortfall_count);
    recorder.add_count(Counter::ShortSamples, shortfall_count);
    if shortfall_count == 0 { Ok(report) } else { Err(PutError::Incomplete(report)) }
}
