//! The table of file transfers: ids, cancellation and expiry.
//!
//! Every call is cancellation-safe, so a client can repeat one whose response it did not receive.
//! A call that returns an error ends its transfer.

mod download;
mod upload;
mod worker;

use std::{collections::HashMap, sync::Arc, time::Duration};

use download::DownloadSession;
use jsonrpsee::{core::RpcResult, types::ErrorObjectOwned};
use parking_lot::Mutex;
use strew::{Key, Node};
use tokio::sync::Mutex as AsyncMutex;
use tokio_util::sync::CancellationToken;
use upload::UploadSession;
use worker::WorkerPool;

use super::{
    denylist::Denylist,
    errors::Code,
    idle::IdleTimer,
    types::{Download, FileInfo, Options, Transfer},
};

/// A transfer expires when no call has arrived for `ARRIVAL_TIMEOUT`, and none has been pending for
/// `PENDING_TIMEOUT`. TCP keepalive drops the pending calls of an unreachable client within 25 s,
/// so both timeouts end within 55 s of the client's failure.
const ARRIVAL_TIMEOUT: Duration = Duration::from_secs(55);
const PENDING_TIMEOUT: Duration = Duration::from_secs(30);

enum Session {
    Upload(UploadSession),
    Download(Box<DownloadSession>),
    Ended,
}

struct Entry {
    /// The lock serializes the calls of one transfer.
    session: AsyncMutex<Session>,
    lifetime: Lifetime,
}

#[derive(Clone)]
struct Lifetime {
    arrival_timer: IdleTimer,
    pending_timer: IdleTimer,
    ended: CancellationToken,
}

impl Lifetime {
    /// Runs `call` without expiring. Returns `None` if the transfer ends first.
    async fn run_call<T>(&self, call: impl Future<Output = T>) -> Option<T> {
        self.arrival_timer.record_activity();
        let _guard = self.pending_timer.begin_call();
        self.ended.run_until_cancelled(call).await
    }

    async fn wait_for_expiry(&self) {
        while self.arrival_timer.get_idle_time() < ARRIVAL_TIMEOUT
            || self.pending_timer.get_idle_time() < PENDING_TIMEOUT
        {
            tokio::join!(
                self.arrival_timer.wait_for_expiry(),
                self.pending_timer.wait_for_expiry()
            );
        }
    }
}

#[derive(Clone, Default)]
pub(super) struct Transfers {
    entries: Arc<Mutex<HashMap<Transfer, Arc<Entry>>>>,
    pool: WorkerPool,
}

impl Transfers {
    pub(super) async fn begin_upload(
        &self,
        node: Node,
        denylist: Denylist,
        options: Options,
    ) -> RpcResult<Transfer> {
        let upload = UploadSession::start(&self.pool, node, denylist, options).await?;
        Ok(self.insert_session(Session::Upload(upload)))
    }

    pub(super) async fn append_chunk(
        &self,
        id: Transfer,
        offset: u64,
        data: Vec<u8>,
    ) -> RpcResult<()> {
        self.run_call(id, async move |session| match session {
            Session::Upload(upload) => upload.append_chunk(offset, data).await,
            _ => Err(build_unknown_error(id)),
        })
        .await
    }

    pub(super) async fn finish_upload(&self, id: Transfer) -> RpcResult<FileInfo> {
        self.run_call(id, async move |session| match session {
            Session::Upload(upload) => upload.finish_file().await,
            _ => Err(build_unknown_error(id)),
        })
        .await
    }

    pub(super) async fn begin_download(
        &self,
        node: Node,
        key: Key,
        options: Options,
    ) -> RpcResult<Download> {
        let download = DownloadSession::start(self.pool.clone(), node, key, options).await?;
        Ok(Download {
            size: download.size,
            format: download.format as u8,
            id: self.insert_session(Session::Download(Box::new(download))),
        })
    }

    pub(super) async fn read_chunk(&self, id: Transfer, offset: Option<u64>) -> RpcResult<Vec<u8>> {
        self.run_call(id, async move |session| match session {
            Session::Download(download) => download.read_chunk(offset).await,
            _ => Err(build_unknown_error(id)),
        })
        .await
    }

    /// Stays pending, and so prevents expiry, until the transfer ends.
    pub(super) async fn hold_transfer(&self, id: Transfer) -> RpcResult<()> {
        self.get_entry(id)?.lifetime.run_call(std::future::pending::<()>()).await;
        Ok(())
    }

    /// Fails the pending calls of the transfer, and aborts its worker.
    pub(super) async fn end_transfer(&self, id: Transfer) {
        let Some(entry) = self.entries.lock().remove(&id) else { return };
        entry.lifetime.ended.cancel();
        *entry.session.lock().await = Session::Ended;
    }

    fn get_entry(&self, id: Transfer) -> RpcResult<Arc<Entry>> {
        self.entries.lock().get(&id).cloned().ok_or_else(|| build_unknown_error(id))
    }

    async fn run_call<T>(
        &self,
        id: Transfer,
        call: impl AsyncFnOnce(&mut Session) -> RpcResult<T>,
    ) -> RpcResult<T> {
        let entry = self.get_entry(id)?;
        let call = async { call(&mut *entry.session.lock().await).await };
        let result = entry.lifetime.run_call(call).await.unwrap_or_else(|| {
            Err(Code::InvalidParams.with_message(format!("transfer {} was cancelled", id.0)))
        });
        if result.is_err() {
            self.end_transfer(id).await;
        }
        result
    }

    fn insert_session(&self, session: Session) -> Transfer {
        // A JavaScript number has 53 bits of precision.
        let id = Transfer(rand::random::<u64>() >> 11);
        let lifetime = Lifetime {
            arrival_timer: IdleTimer::new(ARRIVAL_TIMEOUT),
            pending_timer: IdleTimer::new(PENDING_TIMEOUT),
            ended: CancellationToken::new(),
        };
        let entry = Entry { session: AsyncMutex::new(session), lifetime: lifetime.clone() };
        self.entries.lock().insert(id, Arc::new(entry));
        let entries = Arc::downgrade(&self.entries);
        tokio::spawn(async move {
            lifetime.ended.run_until_cancelled(lifetime.wait_for_expiry()).await;
            entries.upgrade().map(|entries| entries.lock().remove(&id));
            lifetime.ended.cancel();
        });
        id
    }
}

fn build_unknown_error(id: Transfer) -> ErrorObjectOwned {
    let message = format!("transfer {} is unknown, has ended, or does not accept this call", id.0);
    Code::InvalidParams.with_message(message)
}
