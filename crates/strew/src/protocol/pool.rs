//! Runs the steps of all operations, and polls their queries in turn.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use hashlink::LinkedHashSet;

use super::{
    environment::OperationId,
    job::{JobResult, PeerJob},
    operation::{Context, Operation, Step},
    output::{JobOwner, Output},
    query::{Capacity, QueryEvent, QueryStatus},
};

/// The minimum interval between reads of the host's routing table, which occur at the start of an
/// operation.
const TABLE_READ_INTERVAL: Duration = Duration::from_secs(1);

/// No further operation is polled once this many outputs are pending, so that the link receives
/// them early and the lock on the state is released.
const MAX_OUTPUTS_PER_POLL: usize = 64;

#[derive(Default)]
pub(super) struct OperationPool {
    entries: BTreeMap<OperationId, Box<Entry>>,
    /// The operations that can make progress, in the order in which they are polled.
    ready: LinkedHashSet<OperationId>,
    timers: BTreeSet<(Instant, OperationId)>,
    host: HostStatus,
    last_id: u64,
}

/// The state that [`Step::PrepareView`] depends on.
#[derive(Default)]
struct HostStatus {
    has_joined: bool,
    last_table_read: Option<Instant>,
}

struct Entry {
    id: OperationId,
    operation: Box<dyn Operation>,
    state: State,
    /// Identifies the current step, so that the result of an earlier step's job is ignored.
    step_index: u32,
    job_result: Option<JobResult>,
    timeout: Option<Instant>,
}

#[derive(Clone, Copy)]
enum State {
    /// The previous step has ended.
    Advancing,
    ReadingRoutingTable {
        deadline: Option<Instant>,
    },
    WaitingForJoin {
        deadline: Option<Instant>,
    },
    RunningQuery {
        handshake_payload_limit: usize,
    },
    RunningJob,
}

/// The result of polling one operation.
enum Status {
    Ready,
    /// It waits for an input, or until this time.
    Waiting(Option<Instant>),
    Done,
}

impl OperationPool {
    pub(super) fn insert_operation(&mut self, operation: Box<dyn Operation>) -> OperationId {
        self.last_id += 1;
        let (id, state) = (OperationId(self.last_id), State::Advancing);
        let entry = Entry { id, operation, state, step_index: 0, job_result: None, timeout: None };
        self.entries.insert(id, Box::new(entry));
        self.ready.insert(id);
        id
    }

    pub(super) fn remove_operation(&mut self, id: OperationId) -> Option<Box<dyn Operation>> {
        let entry = self.entries.remove(&id)?;
        entry.timeout.inspect(|timeout| _ = self.timers.remove(&(*timeout, id)));
        Some(entry.operation)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Whether a put or many operations are running.
    pub(super) fn has_bulk_work(&mut self) -> bool {
        self.entries.len() > 64
            || self.entries.values_mut().any(|entry| {
                entry.operation.get_query().is_some_and(|query| query.get_kind().is_put())
            })
    }

    /// Resumes the operations that wait for the join.
    pub(super) fn set_joined(&mut self) {
        let is_first = !std::mem::replace(&mut self.host.has_joined, true);
        self.ready.extend(self.entries.keys().copied().filter(|_| is_first));
    }

    pub(super) fn handle_query_event(&mut self, id: OperationId, event: QueryEvent) {
        if let Some(query) = self.entries.get_mut(&id).and_then(|entry| entry.operation.get_query())
        {
            query.handle_event(event);
            self.ready.replace(id);
        }
    }

    pub(super) fn handle_job_result(
        &mut self,
        id: OperationId,
        step_index: u32,
        result: JobResult,
    ) {
        if let Some(entry) = self.entries.get_mut(&id).filter(|e| e.step_index == step_index) {
            entry.job_result = Some(result);
            self.ready.replace(id);
        }
    }

    pub(super) fn handle_timeout(&mut self, now: Instant) {
        for (_, id) in self.timers.range(..=(now, OperationId(u64::MAX))) {
            self.ready.replace(*id);
        }
    }

    pub(super) fn poll_timeout(&self, now: Instant) -> Option<Instant> {
        if self.ready.is_empty() {
            self.timers.first().map(|(timeout, _)| *timeout)
        } else {
            Some(now)
        }
    }

    /// Polls each ready operation at most once.
    pub(super) fn poll_outputs(&mut self, context: &mut Context, outputs: &mut Vec<Output>) {
        for _ in 0..self.ready.len() {
            if outputs.len() >= MAX_OUTPUTS_PER_POLL {
                return;
            }
            let Some(id) = self.ready.pop_front() else { return };
            let Some(entry) = self.entries.get_mut(&id) else { continue };
            match entry.poll_outputs(context, &mut self.host, outputs) {
                Status::Ready => _ = self.ready.insert(id),
                Status::Waiting(timeout) if timeout == entry.timeout => {}
                Status::Waiting(timeout) => {
                    let old_timeout = std::mem::replace(&mut entry.timeout, timeout);
                    old_timeout.inspect(|timeout| _ = self.timers.remove(&(*timeout, id)));
                    self.timers.extend(timeout.map(|timeout| (timeout, id)));
                }
                Status::Done => {
                    let operation = self.remove_operation(id);
                    outputs.extend(operation.map(|operation| Output::Finished(id, operation)));
                }
            }
        }
    }

    /// Ends every operation with its partial result, by skipping its remaining steps.
    pub(super) fn end_operations(
        &mut self,
        context: &mut Context,
    ) -> Vec<(OperationId, Box<dyn Operation>)> {
        self.timers.clear();
        let end_operation = |(id, mut entry): (_, Box<Entry>)| {
            while !matches!(entry.operation.advance(context, None), Step::Done) {}
            (id, entry.operation)
        };
        std::mem::take(&mut self.entries).into_iter().map(end_operation).collect()
    }
}

impl Entry {
    fn poll_outputs(
        &mut self,
        context: &mut Context,
        host: &mut HostStatus,
        outputs: &mut Vec<Output>,
    ) -> Status {
        let now = context.now.monotonic;
        loop {
            self.state = match self.state {
                State::Advancing => {
                    self.step_index += 1;
                    let step = self.operation.advance(context, self.job_result.take());
                    match self.begin_step(step, context, host, outputs) {
                        Some(state) => state,
                        None => return Status::Done,
                    }
                }
                State::ReadingRoutingTable { deadline } => {
                    let Some(JobResult::HostPeers(peers)) = self.job_result.take() else {
                        return Status::Waiting(None);
                    };
                    context.view.add_host_peers(peers, now);
                    check_view(context, deadline)
                }
                State::WaitingForJoin { deadline } => {
                    if !host.has_joined && deadline.is_none_or(|deadline| now < deadline) {
                        return Status::Waiting(deadline);
                    }
                    State::Advancing
                }
                State::RunningQuery { handshake_payload_limit } => {
                    match self.poll_query(context, handshake_payload_limit, outputs) {
                        Status::Done => outputs.push(Output::CloseFlow(self.id)),
                        status => return status,
                    }
                    State::Advancing
                }
                State::RunningJob if self.job_result.is_none() => return Status::Waiting(None),
                State::RunningJob => State::Advancing,
            };
        }
    }

    /// Returns `None` if the operation is done.
    fn begin_step(
        &mut self,
        step: Step,
        context: &mut Context,
        host: &mut HostStatus,
        outputs: &mut Vec<Output>,
    ) -> Option<State> {
        let (now, owner) = (context.now.monotonic, JobOwner::Operation(self.id, self.step_index));
        Some(match step {
            Step::PrepareView(deadline) => {
                let is_due =
                    host.last_table_read.is_none_or(|last| now >= last + TABLE_READ_INTERVAL);
                if !context.settings.discovery || (!is_due && context.view.has_usable_peer()) {
                    return Some(check_view(context, deadline));
                }
                host.last_table_read = Some(now);
                let known = context.view.iter_peers().map(|c| (c.id, c.peer.seq())).collect();
                outputs.push(Output::RunJob(owner, PeerJob::ReadRoutingTable(known).into()));
                State::ReadingRoutingTable { deadline }
            }
            Step::RunQuery(deadline) => {
                self.operation.get_query()?.begin_routing(context.view, deadline, now);
                // Reading the local ENR is expensive, so it is done once. The link remains correct
                // if the ENR grows during the query.
                let handshake_payload_limit = context.link.get_handshake_payload_limit();
                State::RunningQuery { handshake_payload_limit }
            }
            Step::RunJob(job) => {
                outputs.push(Output::RunJob(owner, job));
                State::RunningJob
            }
            Step::Done => return None,
        })
    }

    fn poll_query(
        &mut self,
        context: &mut Context,
        handshake_payload_limit: usize,
        outputs: &mut Vec<Output>,
    ) -> Status {
        let (id, link) = (self.id, context.link);
        let Some(query) = self.operation.get_query() else { return Status::Done };
        if let Some(result) = self.job_result.take() {
            query.handle_job_result(result);
        }
        let capacity = Capacity {
            link: link.estimate_capacity(),
            undelivered: link.count_undelivered(id),
            handshake_payload_limit,
            is_open: &|peer| link.is_open(peer),
        };
        let emit = &mut |transmit| outputs.push(Output::Transmit(id, transmit));
        match query.poll_transmits(context.view, &capacity, context.now.monotonic, emit) {
            QueryStatus::Ready => return Status::Ready,
            QueryStatus::Finished => return Status::Done,
            QueryStatus::Waiting => {}
            QueryStatus::Verifying(job) => {
                outputs.push(Output::RunJob(JobOwner::Operation(id, self.step_index), job));
            }
        }
        Status::Waiting(query.poll_timeout(context.now.monotonic))
    }
}

/// The last part of [`Step::PrepareView`].
fn check_view(context: &mut Context, deadline: Option<Instant>) -> State {
    context.view.reset_if_all_dead(context.now.monotonic);
    if context.view.has_usable_peer() {
        State::Advancing
    } else {
        State::WaitingForJoin { deadline }
    }
}
