//! Encodes a stream as a file, and puts its samples.

use std::{pin::pin, slice, time::SystemTime};

use futures::{StreamExt, stream::FuturesUnordered};
use strew_wire::Kind;
use tokio::io::{AsyncRead, AsyncReadExt};

use super::{
    builder::{Builder, EncodedStripe},
    layout::FileFormat,
    placement::{ROOT_REPLICAS, plan_replicas},
    report::{FileError, FileReport},
    retry::put_with_retries,
    transfer::{BATCH_STRIPES, MAX_CONCURRENT_BATCHES, pin_samples, run_io_until_deadline},
};
use crate::{
    driver::Handle, hold_guard::HoldGuard, protocol::job::Sample, samples::PutRequest,
    types::report::PutError,
};

pub(crate) struct Writer<'a> {
    handle: &'a Handle,
    request: PutRequest,
    /// If it is given, the root and the data shards are pinned under it.
    hold_guard: Option<&'a HoldGuard>,
    /// Whether the other batches are still put after one has too few replicas.
    is_restoring: bool,
}

/// The outcome of the puts so far.
#[derive(Default)]
pub(super) struct Summary {
    pub(super) copies: u64,
    pub(super) until: Option<SystemTime>,
    pub(super) error: Option<PutError>,
}

impl<'a> Writer<'a> {
    pub(crate) fn new(
        handle: &'a Handle,
        mut request: PutRequest,
        hold_guard: Option<&'a HoldGuard>,
    ) -> Self {
        request.options.kind = Kind::CONTENT;
        Self { handle, request, hold_guard, is_restoring: false }
    }

    pub(super) fn new_restoring(handle: &'a Handle, request: PutRequest) -> Self {
        Self { is_restoring: true, ..Self::new(handle, request, None) }
    }

    pub(crate) async fn put_file(
        &self,
        mut source: impl AsyncRead + Unpin,
    ) -> Result<FileReport, FileError> {
        let (mut builder, mut summary) = (Builder::default(), Summary::default());
        let (mut puts, mut stripes) = (FuturesUnordered::new(), Vec::new());
        let (batch_size, mut buffer) =
            (BATCH_STRIPES * FileFormat::default().get_stripe_size(), Vec::new());
        loop {
            buffer.clear();
            let mut batch = (&mut source).take(batch_size as u64);
            // Earlier batches continue while the next is read.
            let len = {
                let mut read = pin!(run_io_until_deadline(
                    self.request.deadline,
                    batch.read_to_end(&mut buffer)
                ));
                loop {
                    tokio::select! {
                        biased;
                        Some(result) = puts.next() => summary.add_summary(result?),
                        len = &mut read, if puts.len() < MAX_CONCURRENT_BATCHES => break len?,
                    }
                }
            };
            builder.append_bytes(&buffer, &mut |stripe| stripes.push(stripe));
            // A short batch ends the file, even if `source` yields more bytes, as a growing file does.
            if len < batch_size {
                break;
            }
            puts.push(self.put_stripes(std::mem::take(&mut stripes)));
        }
        let (len, root) = builder.finish_tree(&mut |stripe| stripes.push(stripe));
        puts.push(self.put_stripes(stripes));
        while let Some(result) = puts.next().await {
            summary.add_summary(result?);
        }
        self.put_root(root, len, summary).await
    }

    /// Completes a file of `len` bytes, of whose other samples this is the `summary`.
    pub(super) async fn put_root(
        &self,
        root: Sample,
        len: u64,
        mut summary: Summary,
    ) -> Result<FileReport, FileError> {
        let (key, replicas) = (root.0, self.request.options.replicas);
        let request = self.request.clone_with_replicas(replicas, replicas.max(ROOT_REPLICAS));
        request.options.progress.add_to_total(1);
        let (put, pin) = (
            self.put_samples(slice::from_ref(&root), &request),
            pin_samples(self.hold_guard, vec![root.clone()]),
        );
        summary.add_summary(tokio::try_join!(put, pin)?.0);
        let Summary { copies, until, error } = summary;
        let report =
            FileReport { key, len, copies, until: until.unwrap_or(SystemTime::UNIX_EPOCH) };
        error.map_or(Ok(report), |error| Err(error.into()))
    }

    async fn put_stripes(&self, stripes: Vec<EncodedStripe>) -> Result<Summary, FileError> {
        let data_shards = stripes.iter().flat_map(|(stripe, shards)| &shards[..stripe.data_count]);
        let pinned = Vec::from_iter(data_shards.take_while(|_| self.hold_guard.is_some()).cloned());
        self.handle.prepare_view(self.request.deadline).await;
        let (replicas, [shards, extra_replica_shards]) =
            plan_replicas(stripes, self.request.options.replicas, &self.handle.lock_state().view);
        self.request
            .options
            .progress
            .add_to_total((shards.len() + extra_replica_shards.len()) as u64);
        let [request, extra_replica_request] = [0, 1].map(|count| {
            self.request.clone_with_replicas(replicas, replicas.saturating_add(count))
        });
        let (mut summary, other, ()) = tokio::try_join!(
            self.put_samples(&shards, &request),
            self.put_samples(&extra_replica_shards, &extra_replica_request),
            pin_samples(self.hold_guard, pinned),
        )?;
        summary.add_summary(other);
        Ok(summary)
    }

    pub(super) async fn put_samples(
        &self,
        samples: &[Sample],
        request: &PutRequest,
    ) -> Result<Summary, FileError> {
        if samples.is_empty() {
            return Ok(Summary::default());
        }
        match put_with_retries(self.handle, samples, request).await {
            Ok(report) => {
                let until = report.find_first_lease_end();
                Ok(Summary { copies: report.copies() as u64, until, error: None })
            }
            Err(error @ PutError::Incomplete(_)) if self.is_restoring => {
                Ok(Summary { error: Some(error), ..Summary::default() })
            }
            Err(error) => Err(error.into()),
        }
    }
}

impl Summary {
    pub(super) fn add_summary(&mut self, other: Self) {
        self.copies += other.copies;
        self.until = self.until.into_iter().chain(other.until).min();
        self.error = self.error.take().or(other.error);
    }
}
