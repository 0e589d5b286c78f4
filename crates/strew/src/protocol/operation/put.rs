//! The put operation.

use std::time::{Duration, Instant};

use super::{
    batch::Batch,
    interface::{Context, Operation, Step},
    put_handler::PutHandler,
};
use crate::{
    protocol::{
        environment::Time,
        job::JobResult,
        query::{KeyTable, Query, QueryKind},
    },
    types::{
        put::{PutOptions, Replicas},
        report::{PutError, PutReport},
    },
};

pub(crate) struct PutOperation {
    query: Query<PutHandler>,
    deadline: Option<Instant>,
    stage: Stage,
}

#[derive(PartialEq, Eq)]
enum Stage {
    New,
    PreparingView,
    Storing,
}

impl PutOperation {
    /// A peer that grants less than `min_lease` does not count as a replica.
    pub(crate) fn new(
        batch: Batch,
        options: &PutOptions,
        min_lease: Duration,
        deadline: Option<Instant>,
        now: Time,
    ) -> Self {
        options.progress.advance(batch.count_values() - batch.count_keys());
        let (kind, keys) = (
            QueryKind::Put(options.replicas.get(), options.grouping),
            KeyTable::new(batch.iter_keys()),
        );
        let handler = PutHandler::new(batch, options.clone(), min_lease, now.wall);
        let query = Query::new(kind, keys, handler, now.monotonic);
        Self { query: query.with_progress(options.progress.clone()), deadline, stage: Stage::New }
    }

    pub(crate) fn with_maintained_replicas(mut self, replicas: Replicas) -> Self {
        self.query.handler.maintained_replicas = replicas.get();
        self
    }

    pub(crate) fn with_tail_skipped(self, skips_tail: bool) -> Self {
        Self { query: self.query.with_tail_skipped(skips_tail), ..self }
    }

    /// Returns the report, which may have shortfalls.
    pub(crate) fn into_report(self) -> Result<PutReport, PutError> {
        let (keys, handler) = self.query.into_parts();
        (self.stage == Stage::Storing).then(|| handler.into_report(&keys)).ok_or(PutError::NoPeers)
    }
}

impl Operation for PutOperation {
    fn advance(&mut self, context: &mut Context, _: Option<JobResult>) -> Step {
        let step;
        (self.stage, step) = match self.stage {
            Stage::New => (Stage::PreparingView, Step::PrepareView(self.deadline)),
            Stage::PreparingView if context.view.has_usable_peer() => {
                (Stage::Storing, Step::RunQuery(self.deadline))
            }
            Stage::PreparingView | Stage::Storing => return Step::Done,
        };
        step
    }

    fn get_query(&mut self) -> Option<&mut Query> {
        Some(&mut self.query)
    }
}
