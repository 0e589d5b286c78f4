//! The thread that applies changes, and makes all that are queued durable with one sync.

use std::{
    path::PathBuf,
    sync::{
        Arc,
        mpsc::{self, RecvTimeoutError},
    },
    thread,
    time::{Duration, Instant},
};

use fjall::PersistMode;
use parking_lot::Mutex;
use strew::{ExpiryListener, Usage};
use tokio::sync::{Semaphore, oneshot, watch};

use super::{
    error::{DiskError, catch_damage},
    reclaiming::Reclaimer,
    space::{SpaceLimit, compute_reserve},
    tables::Tables,
};

const MAX_QUEUED_CHANGES: usize = 1024;

/// A commit takes no further changes after this long, which is far below a sender's timeout.
const MAX_COMMIT_TIME: Duration = Duration::from_millis(20);

const RECLAIMER_POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Returns the callback to run once the change is durable.
type Change = Box<dyn FnOnce(&mut Tables) -> Result<Reply, DiskError> + Send>;

type Reply = Box<dyn FnOnce()>;

pub(super) struct Writer {
    /// `None` once the writer is closed.
    changes: Mutex<Option<mpsc::Sender<Change>>>,
    queue_slots: Arc<Semaphore>,
    thread: Mutex<Option<thread::JoinHandle<()>>>,
    pub(super) status: Arc<Status>,
}

/// What the thread publishes after each commit.
#[derive(Default)]
pub(super) struct Status {
    pub(super) usage: Mutex<Usage>,
    /// When the first sample is due for an expiry check.
    pub(super) first_due: Mutex<Option<u64>>,
    pub(super) expiry_listener: Mutex<Option<ExpiryListener>>,
    failure: watch::Sender<Option<DiskError>>,
}

struct WriterThread {
    tables: Tables,
    queue: mpsc::Receiver<Change>,
    status: Arc<Status>,
    path: PathBuf,
    space_limit: SpaceLimit,
    reclaimer: Reclaimer,
}

impl Writer {
    pub(super) fn start(tables: Tables, path: PathBuf) -> Result<Self, DiskError> {
        let ((changes, queue), status) = (mpsc::channel(), Arc::<Status>::default());
        status.publish_tables(&tables);
        let (space_limit, reclaimer) = Default::default();
        let mut state =
            WriterThread { tables, queue, status: status.clone(), path, space_limit, reclaimer };
        let thread = thread::Builder::new().name("strew-disk".into()).spawn(move || {
            let result = catch_damage(|| state.run_commits());
            result.unwrap_or_else(|error| state.status.report_failure(error));
        })?;
        Ok(Self {
            changes: Mutex::new(Some(changes)),
            queue_slots: Arc::new(Semaphore::new(MAX_QUEUED_CHANGES)),
            thread: Mutex::new(Some(thread)),
            status,
        })
    }

    /// Applies `change`, and returns once it is durable. Changes are applied in call order.
    pub(super) async fn commit_change<T: Send + 'static>(
        &self,
        change: impl FnOnce(&mut Tables) -> Result<T, DiskError> + Send + 'static,
    ) -> Result<T, DiskError> {
        let (slot, (reply, durable)) =
            (self.queue_slots.clone().acquire_owned().await, oneshot::channel());
        let change: Change = Box::new(|tables| {
            let result = change(tables)?;
            drop(slot);
            Ok(Box::new(|| _ = reply.send(result)))
        });
        _ = self.changes.lock().as_ref().ok_or(DiskError::Closed)?.send(change);
        match durable.await {
            Ok(result) => Ok(result),
            Err(_) => Err(self.status.wait_for_failure().await),
        }
    }

    /// Applies the queued changes, and ends the thread.
    pub(super) async fn close(&self) -> Result<(), DiskError> {
        self.changes.lock().take();
        let thread = self.thread.lock().take();
        _ = tokio::task::spawn_blocking(|| thread.map(thread::JoinHandle::join)).await;
        self.status.failure.borrow().clone().map_or(Ok(()), Err)
    }
}

impl Status {
    /// Stops all writing.
    pub(super) fn report_failure(&self, error: DiskError) {
        self.failure.send_modify(|failure| _ = failure.get_or_insert(error));
    }

    pub(super) async fn wait_for_failure(&self) -> DiskError {
        let mut failure = self.failure.subscribe();
        let error = failure.wait_for(Option::is_some).await.ok().and_then(|error| error.clone());
        error.unwrap_or(DiskError::Closed)
    }

    fn publish_tables(&self, tables: &Tables) {
        *self.usage.lock() = tables.get_usage();
        *self.first_due.lock() = tables.summary.first_expiry.map(|(due, _)| due);
    }
}

impl WriterThread {
    fn run_commits(&mut self) -> Result<(), DiskError> {
        loop {
            self.reclaimer.poll_pass(&self.tables.keyspaces, &mut self.tables.summary.counters)?;
            let timeout =
                if self.reclaimer.is_running() { RECLAIMER_POLL_INTERVAL } else { Duration::MAX };
            match self.queue.recv_timeout(timeout) {
                _ if self.status.failure.borrow().is_some() => return Ok(()),
                Ok(change) => self.commit_changes(change)?,
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => break,
            }
        }
        self.reclaimer.wait_for_pass()?;
        // fjall takes a damaged entry of the journal for its end, and discards the later ones.
        self.tables.keyspaces.flush_memtables()
    }

    fn commit_changes(&mut self, first: Change) -> Result<(), DiskError> {
        let (start, tables) = (Instant::now(), &mut self.tables);
        let free_bytes = fs4::available_space(&self.path).unwrap_or(u64::MAX);
        let charged_bytes = tables.summary.counters.bytes;
        if self.space_limit.update_ceiling(free_bytes, charged_bytes) {
            let reserve_mib = compute_reserve(charged_bytes) >> 20;
            tracing::error!(path = ?self.path, "the disk is full: the store will not grow until {reserve_mib} MiB are free");
        }
        tables.ceiling = self.space_limit.get_ceiling();
        let (seqno, mut replies) = (tables.keyspaces.database.seqno(), vec![first(tables)?]);
        while start.elapsed() < MAX_COMMIT_TIME
            && let Ok(change) = self.queue.try_recv()
        {
            replies.push(change(tables)?);
        }
        if tables.keyspaces.database.seqno() != seqno {
            tables.keyspaces.database.persist(PersistMode::SyncData)?;
            metrics::histogram!("strew_commit_seconds").record(start.elapsed());
        }
        self.status.publish_tables(tables);
        let expired_keys = std::mem::take(&mut tables.expired_keys);
        self.status.expiry_listener.lock().as_ref().inspect(|listener| listener(&expired_keys));
        replies.into_iter().for_each(|reply| reply());
        Ok(())
    }
}
