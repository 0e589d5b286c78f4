//! The tasks that put or get a file through a pipe, and the limit on their number.

use std::sync::Arc;

use jsonrpsee::core::RpcResult;
use tokio::{
    io::{DuplexStream, duplex},
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{Instant, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use crate::rpc::{errors::Code, types::Options};

const MAX_WORKERS: usize = 32;

/// The capacity of a pipe, and the size of one `readFile` result.
pub(super) const CHUNK_SIZE: usize = 1 << 20;

/// Options whose `timeoutMs` runs from the first call of a transfer.
#[derive(Clone, Copy)]
pub(super) struct TimedOptions {
    options: Options,
    start_time: Instant,
}

impl TimedOptions {
    pub(super) fn new(options: Options) -> Self {
        Self { options, start_time: Instant::now() }
    }

    /// The options, with the elapsed time subtracted from `timeoutMs`.
    pub(super) fn get_remaining(&self) -> Options {
        let elapsed_ms = self.start_time.elapsed().as_millis() as u64;
        let timeout_ms = self.options.timeout_ms.map(|total| total.saturating_sub(elapsed_ms));
        Options { timeout_ms, ..self.options }
    }
}

#[derive(Clone)]
pub(super) struct WorkerPool(Arc<Semaphore>);

impl Default for WorkerPool {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(MAX_WORKERS)))
    }
}

impl WorkerPool {
    /// Waits in FIFO order for a permit, then spawns `run` with one end of the worker's pipe.
    pub(super) async fn spawn_worker<T: Send + 'static, F>(
        &self,
        options: TimedOptions,
        run: impl FnOnce(DuplexStream, Options) -> F,
    ) -> RpcResult<Worker<T>>
    where
        F: Future<Output = RpcResult<T>> + Send + 'static,
    {
        let wait_limit = options.get_remaining().get_timeout().unwrap_or(std::time::Duration::MAX);
        let Ok(Ok(_permit)) = timeout(wait_limit, self.0.clone().acquire_owned()).await else {
            let message = format!("timed out waiting for one of {MAX_WORKERS} transfers to end");
            return Err(Code::Refused.with_message(message));
        };
        let (pipe, task_pipe) = duplex(CHUNK_SIZE);
        let task = AbortOnDropHandle::new(tokio::spawn(run(task_pipe, options.get_remaining())));
        Ok(Worker { task, pipe, _permit })
    }
}

pub(super) struct Worker<T> {
    /// Declared before `pipe`, so the task is aborted before it can read an end of file.
    task: AbortOnDropHandle<RpcResult<T>>,
    pub(super) pipe: DuplexStream,
    _permit: OwnedSemaphorePermit,
}

impl<T> Worker<T> {
    /// Waits for the task. The worker must be dropped once this has returned.
    pub(super) async fn join_task(&mut self) -> RpcResult<T> {
        (&mut self.task).await.unwrap_or_else(|error| Err(Code::Incomplete.with_message(error)))
    }
}
