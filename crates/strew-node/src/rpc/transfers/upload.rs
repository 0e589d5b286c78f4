//! The state of one file that a client sends.

use jsonrpsee::core::RpcResult;
use strew::{FileHasher, FileReport, Node, wire::clock::unix};
use tokio::io::{AsyncWriteExt, DuplexStream};

use super::worker::{TimedOptions, Worker, WorkerPool};
use crate::{
    rpc::{
        denylist::Denylist,
        errors::{Code, ToRpcError},
        types::{FileInfo, Options},
    },
    text::Text,
};

pub(super) enum UploadSession {
    Active(Box<ActiveUpload>),
    /// The result is kept for a repeated `finishFile`.
    Finished(FileInfo),
}

pub(super) struct ActiveUpload {
    worker: Worker<FileReport>,
    denylist: Denylist,
    /// Computes the key to check against `denylist`, unless that is empty.
    hasher: Option<FileHasher>,
    /// The data of the last `appendFile`, which identifies a retry.
    chunk: Vec<u8>,
    chunk_offset: u64,
    /// The number of bytes of `chunk` that have been written to the pipe.
    written_count: usize,
    is_closed: bool,
}

impl UploadSession {
    pub(super) async fn start(
        pool: &WorkerPool,
        node: Node,
        denylist: Denylist,
        options: Options,
    ) -> RpcResult<Self> {
        let run = |source, options| put_file(node, source, options);
        Ok(Self::Active(Box::new(ActiveUpload {
            worker: pool.spawn_worker(TimedOptions::new(options), run).await?,
            hasher: (!denylist.is_empty()).then(FileHasher::default),
            denylist,
            chunk: Vec::new(),
            chunk_offset: 0,
            written_count: 0,
            is_closed: false,
        })))
    }

    pub(super) async fn append_chunk(&mut self, offset: u64, data: Vec<u8>) -> RpcResult<()> {
        match self {
            Self::Active(upload) if !upload.is_closed => upload.append_chunk(offset, data).await,
            _ => Err(Code::InvalidParams.with_message("appendFile was called after finishFile")),
        }
    }

    pub(super) async fn finish_file(&mut self) -> RpcResult<FileInfo> {
        let file = match self {
            Self::Active(upload) => upload.finish_file().await?,
            Self::Finished(file) => *file,
        };
        *self = Self::Finished(file);
        Ok(file)
    }
}

impl ActiveUpload {
    async fn append_chunk(&mut self, offset: u64, data: Vec<u8>) -> RpcResult<()> {
        self.flush_chunk().await?;
        if offset == self.chunk_offset && data == self.chunk {
            return Ok(());
        }
        let size = self.chunk_offset + self.chunk.len() as u64;
        if offset != size {
            let message = format!("offset is {offset}, but {size} bytes have been appended");
            return Err(Code::InvalidParams.with_message(message));
        }
        if let Some(hasher) = &mut self.hasher {
            hasher.update(&data);
        }
        (self.chunk, self.chunk_offset, self.written_count) = (data, offset, 0);
        self.flush_chunk().await
    }

    async fn finish_file(&mut self) -> RpcResult<FileInfo> {
        self.flush_chunk().await?;
        // The worker stores the root only after the pipe is closed.
        if let Some(hasher) = self.hasher.take() {
            self.denylist.check_key(hasher.finish())?;
        }
        self.is_closed = true;
        _ = self.worker.pipe.shutdown().await;
        let FileReport { key, len, copies, until, .. } = self.worker.join_task().await?;
        Ok(FileInfo { key: Text(key), size: len, copies, until: unix(until) })
    }

    /// Writes the remainder of `chunk`, which a dropped call may have left.
    async fn flush_chunk(&mut self) -> RpcResult<()> {
        while self.written_count < self.chunk.len() {
            match self.worker.pipe.write(&self.chunk[self.written_count..]).await {
                Ok(count) => self.written_count += count,
                Err(error) => {
                    self.worker.join_task().await?;
                    return Err(Code::Incomplete.with_message(error));
                }
            }
        }
        Ok(())
    }
}

async fn put_file(node: Node, source: DuplexStream, options: Options) -> RpcResult<FileReport> {
    if options.pin {
        let options = options.to_pin_options();
        node.put_and_pin_file(source, &options).await.map_err(ToRpcError::into_rpc)
    } else {
        node.put_file(source, &options.to_put_options()).await.map_err(ToRpcError::into_rpc)
    }
}
