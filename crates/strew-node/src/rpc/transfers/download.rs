//! The state of one file that a client reads.

use jsonrpsee::core::RpcResult;
use strew::{FileError, FileFormat, Key, Node};
use tokio::io::AsyncReadExt;

use super::worker::{CHUNK_SIZE, TimedOptions, Worker, WorkerPool};
use crate::rpc::{
    errors::{Code, ToRpcError},
    types::Options,
};

pub(super) struct DownloadSession {
    pub(super) size: u64,
    pub(super) format: FileFormat,
    /// The offset in the file that the offsets of the transfer are relative to.
    start: u64,
    pool: WorkerPool,
    node: Node,
    key: Key,
    options: TimedOptions,
    /// `None` once the client has read the end of the file.
    stream: Option<FileStream>,
    /// The end of the last result, where a call without an offset starts.
    next_offset: u64,
}

/// One sequential pass over the file.
struct FileStream {
    worker: Worker<u64>,
    /// The bytes from the offset of the last call on, which are kept for a retry.
    buffer: Vec<u8>,
    buffer_offset: u64,
}

impl DownloadSession {
    pub(super) async fn start(
        pool: WorkerPool,
        node: Node,
        key: Key,
        options: Options,
    ) -> RpcResult<Self> {
        let (get_options, start, length) =
            (options.to_get_options(), options.offset.unwrap_or(0), options.length);
        let options = TimedOptions::new(options);
        let file = node.get_file_info(key, &get_options).await.map_err(ToRpcError::into_rpc)?;
        let size = file
            .len
            .checked_sub(start)
            .ok_or_else(|| FileError::OutOfRange { offset: start, len: file.len }.into_rpc())?;
        let size = size.min(length.unwrap_or(size));
        if size > get_options.max_file {
            return Err(FileError::TooLarge { len: size, limit: get_options.max_file }.into_rpc());
        }
        let mut session = Self {
            size,
            format: file.format,
            start,
            pool,
            node,
            key,
            options,
            stream: None,
            next_offset: 0,
        };
        session.stream = Some(session.open_stream(0).await?);
        Ok(session)
    }

    /// Returns `CHUNK_SIZE` bytes from `offset` on, or fewer at the end of the file.
    pub(super) async fn read_chunk(&mut self, offset: Option<u64>) -> RpcResult<Vec<u8>> {
        let offset = offset.unwrap_or(self.next_offset).min(self.size);
        let count = (self.size - offset).min(CHUNK_SIZE as u64) as usize;
        // Dropping the stream releases its permit. An earlier offset restarts the stream.
        self.stream.take_if(|stream| count == 0 || offset < stream.buffer_offset);
        let chunk = match &mut self.stream {
            Some(stream) => stream.read_range(offset, count).await?,
            None if count == 0 => Vec::new(),
            None => {
                self.stream
                    .insert(self.open_stream(offset).await?)
                    .read_range(offset, count)
                    .await?
            }
        };
        self.next_offset = offset + count as u64;
        Ok(chunk)
    }

    fn open_stream(&self, offset: u64) -> impl Future<Output = RpcResult<FileStream>> + use<> {
        let (pool, node, key, options) =
            (self.pool.clone(), self.node.clone(), self.key, self.options);
        let range = self.start + offset..self.start + self.size;
        let run = move |sink, options: Options| async move {
            node.get_file_range(key, range, sink, &options.to_get_options())
                .await
                .map_err(ToRpcError::into_rpc)
        };
        async move {
            let worker = pool.spawn_worker(options, run).await?;
            Ok(FileStream { worker, buffer: Vec::new(), buffer_offset: offset })
        }
    }
}

impl FileStream {
    /// `offset` must be at least `buffer_offset`, and `count` must not be zero.
    async fn read_range(&mut self, offset: u64, count: usize) -> RpcResult<Vec<u8>> {
        loop {
            let skipped_count = (offset - self.buffer_offset).min(self.buffer.len() as u64);
            self.buffer.drain(..skipped_count as usize);
            self.buffer_offset += skipped_count;
            if let Some(range) = self.buffer.get(..count) {
                return Ok(range.to_vec());
            }
            self.buffer.reserve_exact(count - self.buffer.len());
            if !matches!(self.worker.pipe.read_buf(&mut self.buffer).await, Ok(1..)) {
                let size = self.worker.join_task().await?;
                let message = format!("the file ended after {size} bytes");
                return Err(Code::Incomplete.with_message(message));
            }
        }
    }
}
