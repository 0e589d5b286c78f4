//! The node's methods for files.

use std::ops::Range;

use strew_wire::Key;
use tokio::io::{AsyncRead, AsyncWrite};

use super::Node;
use crate::{
    deadline::compute_deadline,
    file::{FileCheck, FileError, FileInfo, FileReport, Reader, Writer, check_file, restore_file},
    samples::PutRequest,
    types::{get::GetOptions, put::PutOptions},
};

/// Files.
impl Node {
    /// Encodes the bytes of `source` as samples of [`Kind::CONTENT`](crate::Kind::CONTENT) with parity, and puts them. The
    /// file takes about [`PutOptions::replicas`] times its size.
    ///
    /// Samples that fail for lack of responses are retried, until none has succeeded for 90 s. The
    /// root is put last, so a file whose key can be read has been stored completely.
    ///
    /// ```no_run
    /// # async fn run(node: strew::Node) -> Result<(), strew::FileError> {
    /// let file = node.put_file(&b"contents"[..], &Default::default()).await?;
    /// let mut contents = Vec::new();
    /// node.get_file(file.key, &mut contents, &Default::default()).await?;
    /// # Ok(()) }
    /// ```
    #[tracing::instrument(level = "debug", skip_all)]
    pub async fn put_file(
        &self,
        source: impl AsyncRead + Unpin,
        options: &PutOptions,
    ) -> Result<FileReport, FileError> {
        Writer::new(&self.handle, PutRequest::new(options.clone()), None).put_file(source).await
    }

    /// The length of the file with this key, unless it exceeds [`GetOptions::max_file`].
    pub async fn file_len(&self, key: Key, options: &GetOptions) -> Result<u64, FileError> {
        let root = self.create_reader(key, options).read_root().await?;
        root.clamp_range(0..root.len, options.max_file).map(|range| range.end)
    }

    /// The length and the format of the file with this key.
    pub async fn get_file_info(
        &self,
        key: Key,
        options: &GetOptions,
    ) -> Result<FileInfo, FileError> {
        Ok(self.create_reader(key, options).read_root().await?.get_info())
    }

    /// Writes the file with this key to `sink`, and returns its length.
    ///
    /// Samples are retried as in [`Node::put_file`]. Every byte is verified before it is written,
    /// so after an error the sink has a valid prefix of the file.
    #[tracing::instrument(level = "debug", skip_all, fields(%key))]
    pub async fn get_file(
        &self,
        key: Key,
        sink: impl AsyncWrite + Unpin,
        options: &GetOptions,
    ) -> Result<u64, FileError> {
        self.get_file_range(key, 0..u64::MAX, sink, options).await
    }

    /// As [`Node::get_file`], for the part of `range` that is within the file. It fetches only the
    /// shards that contain those bytes or their keys.
    pub async fn get_file_range(
        &self,
        key: Key,
        range: Range<u64>,
        sink: impl AsyncWrite + Unpin,
        options: &GetOptions,
    ) -> Result<u64, FileError> {
        let reader = self.create_reader(key, options);
        reader.read_range(&reader.read_root().await?, range, sink).await
    }

    /// Asks the closest nodes which samples of a file they hold. It fetches only the keys, which
    /// are under 5% of the file's size, and renews nothing.
    pub async fn check_file(&self, key: Key, options: &GetOptions) -> Result<FileCheck, FileError> {
        check_file(&self.handle, key, options, compute_deadline(options.timeout)).await
    }

    /// Renews the leases of a file of up to `max_file` bytes, and restores its missing shards and
    /// replicas. It fetches only the stripes that need that.
    pub async fn repair_file(
        &self,
        key: Key,
        max_file: u64,
        options: &PutOptions,
    ) -> Result<FileReport, FileError> {
        restore_file(&self.handle, key, PutRequest::new(options.clone()), max_file).await
    }

    fn create_reader(&self, key: Key, options: &GetOptions) -> Reader<'_> {
        Reader::new(&self.handle, None, key, options, compute_deadline(options.timeout))
    }
}
