//! The interface between an operation and the pool that runs it.

use std::{any::Any, time::Instant};

use rand::rngs::StdRng;
use strew_republish::RepublishState;

use crate::protocol::{
    environment::{LinkStatus, Time},
    job::{Job, JobResult},
    query::{Query, QueryHandler},
    settings::Settings,
    view::View,
};

pub(crate) trait Operation: Any + Send {
    /// Returns the next step. Called at the start, and whenever the previous step has ended.
    /// `job_result` is `None` unless that step was a job, and the job was run.
    fn advance(&mut self, context: &mut Context, job_result: Option<JobResult>) -> Step;

    /// The query of the current [`Step::RunQuery`].
    fn get_query(&mut self) -> Option<&mut Query>;
}

pub(crate) enum Step {
    /// Imports the host's peers. If the view then has no usable peer, waits until the node has
    /// joined or until the deadline.
    PrepareView(Option<Instant>),
    /// Runs the operation's query until it finishes or until the deadline.
    RunQuery(Option<Instant>),
    RunJob(Job),
    Done,
}

/// The state that all operations share.
pub(crate) struct Context<'a> {
    pub(crate) view: &'a mut View,
    pub(crate) republish: &'a mut RepublishState,
    pub(crate) rng: &'a mut StdRng,
    pub(crate) settings: &'a Settings,
    pub(crate) link: &'a dyn LinkStatus,
    pub(crate) now: Time,
}

/// Only prepares the view, for a caller that reads it next.
pub(crate) struct PrepareViewOperation(Option<Step>);

impl PrepareViewOperation {
    pub(crate) fn new(deadline: Option<Instant>) -> Self {
        Self(Some(Step::PrepareView(deadline)))
    }
}

impl Operation for PrepareViewOperation {
    fn advance(&mut self, _: &mut Context, _: Option<JobResult>) -> Step {
        self.0.take().unwrap_or(Step::Done)
    }

    fn get_query(&mut self) -> Option<&mut Query> {
        None
    }
}

/// Prepares the view, and runs one query.
pub(crate) struct QueryOperation<H: QueryHandler> {
    pub(super) query: Query<H>,
    steps: std::array::IntoIter<Step, 2>,
}

impl<H: QueryHandler> QueryOperation<H> {
    pub(super) fn from_query(query: Query<H>, deadline: Option<Instant>) -> Self {
        Self { query, steps: [Step::PrepareView(deadline), Step::RunQuery(deadline)].into_iter() }
    }
}

impl<H: QueryHandler + Send + 'static> Operation for QueryOperation<H> {
    fn advance(&mut self, _: &mut Context, _: Option<JobResult>) -> Step {
        self.steps.next().unwrap_or(Step::Done)
    }

    fn get_query(&mut self) -> Option<&mut Query> {
        Some(&mut self.query)
    }
}
