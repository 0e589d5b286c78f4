//! The node's methods for samples.

use bytes::Bytes;
use futures::{FutureExt, Stream, StreamExt, channel::mpsc, future, stream};
use strew_wire::{Key, Kind};

use super::Node;
use crate::{
    samples::{Role, receive_samples},
    store::interface::Usage,
    types::{
        get::{GetError, GetOptions, GetReport, Retrieval},
        put::PutOptions,
        report::{PutError, PutReport},
    },
};

/// Samples.
impl Node {
    /// The key of a value, unless it is malformed or the node has no validator for its kind.
    pub fn key(&self, kind: Kind, value: &[u8]) -> Option<Key> {
        self.handle.get_config().find_validator(kind)?.key(value)
    }

    /// The usage of this node's store.
    pub fn usage(&self) -> Usage {
        self.handle.get_config().store.usage()
    }

    /// Stores each value on the participants closest to its key, which may include this node.
    ///
    /// Succeeds only if every sample has all its replicas. A value that is too large or malformed
    /// does not stop the others. Small puts that run at the same time are merged. Dropping the future
    /// cancels the put, unless it has been merged with one that continues.
    ///
    /// ```no_run
    /// # async fn run(node: strew::Node) -> Result<(), strew::PutError> {
    /// let lease = std::time::Duration::from_secs(3600);
    /// let report = node.put(["one", "two"], &strew::PutOptions { lease, ..Default::default() }).await?;
    /// report.keys().for_each(|key| println!("{key}"));
    /// # Ok(()) }
    /// ```
    pub async fn put(
        &self,
        values: impl IntoIterator<Item = impl Into<Bytes>>,
        options: &PutOptions,
    ) -> Result<PutReport, PutError> {
        self.calls
            .put_values(&self.handle, values.into_iter().map(Into::into).collect(), options)
            .await
    }

    /// Reads the sample of each key, in the order given: from this node's store, the closest nodes,
    /// or, if those lack it, its providers.
    ///
    /// Dropping the future cancels the get.
    ///
    /// ```no_run
    /// # async fn run(node: strew::Node, key: strew::Key) -> Result<(), strew::GetError> {
    /// for retrieval in node.get([key], &Default::default()).await? {
    ///     println!("{:?}", retrieval.value());
    /// }
    /// # Ok(()) }
    /// ```
    pub async fn get(
        &self,
        keys: impl IntoIterator<Item = Key>,
        options: &GetOptions,
    ) -> Result<Vec<Retrieval>, GetError> {
        Ok(self.get_with_report(keys, options).await?.retrievals)
    }

    /// As [`Node::get`], and also returns the peers whose requests failed.
    pub async fn get_with_report(
        &self,
        keys: impl IntoIterator<Item = Key>,
        options: &GetOptions,
    ) -> Result<GetReport, GetError> {
        self.calls.get_values(&self.handle, &Vec::from_iter(keys), options).await
    }

    /// Yields the verified sample of each key as soon as a holder has it, for [`GetOptions::wait`].
    /// It then searches for the others as [`Node::get`] does, and ends without those that are missing.
    ///
    /// The samples are pushed by nodes near their keys, over which the subscribers spread. A node whose ENR
    /// lacks the address that its peers see polls instead. Dropping the stream cancels it.
    ///
    /// ```no_run
    /// # async fn run(node: strew::Node, keys: Vec<strew::Key>) -> Result<(), strew::GetError> {
    /// use futures::TryStreamExt;
    ///
    /// let options = strew::GetOptions { wait: std::time::Duration::from_secs(4), ..Default::default() };
    /// let mut samples = node.subscribe_samples(keys, options);
    /// while let Some((key, value)) = samples.try_next().await? {
    ///     println!("{key}: {} bytes", value.len());
    /// }
    /// # Ok(()) }
    /// ```
    pub fn subscribe_samples(
        &self,
        keys: Vec<Key>,
        options: GetOptions,
    ) -> impl Stream<Item = Result<(Key, Bytes), GetError>> + Send + Unpin + use<> {
        // The channel holds at most one item per key.
        let (handle, (sender, results)) = (self.handle.clone(), mpsc::unbounded());
        let receive = async move {
            let emit = |sample| _ = sender.unbounded_send(Ok(sample));
            if let Err(error) =
                receive_samples(&handle, Role::Subscriber, keys, &options, emit).await
            {
                _ = sender.unbounded_send(Err(error));
            }
        };
        stream::select(results, receive.boxed().into_stream().filter_map(|()| future::ready(None)))
    }
}
