//! The node's methods for provider records and pins.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use strew_republish::{Coverage, Provider};
use strew_wire::{Key, Kind};
use tokio::io::AsyncRead;

use super::Node;
use crate::{
    deadline::compute_deadline,
    file::FileReport,
    pin::{PinError, PinTransaction},
    protocol::operation::FindProvidersOperation,
    store::interface::StoreError,
    types::{
        pin::{PinInfo, PinOptions},
        provider::{ProvideError, Records},
    },
};

/// Provider records and pins.
impl Node {
    /// Announces that this node holds these items, and keeps doing so until [`Node::unprovide`].
    ///
    /// It returns once they are queued. For a key that is already announced, the new coverage is
    /// sent in its next cycle.
    ///
    /// ```no_run
    /// # async fn run(node: strew::Node, key: strew::Key) -> Result<(), strew::ProvideError> {
    /// node.provide([(key, strew::Coverage::whole())]).await?;
    /// let providers = node.find_providers([key], None).await;
    /// # Ok(()) }
    /// ```
    pub async fn provide(
        &self,
        items: impl IntoIterator<Item = (Key, Coverage)>,
    ) -> Result<(), ProvideError> {
        let items = BTreeMap::from_iter(items);
        self.handle.prepare_view(None).await;
        let keys = items.keys().copied().collect();
        self.handle
            .update_state(|state| state.announce_keys(keys, |all| all.provided.extend(items)))
    }

    /// Stops announcing keys. Their records expire at the receivers within an hour.
    pub fn unprovide(&self, keys: impl IntoIterator<Item = Key>) {
        for key in keys {
            self.handle.lock_state().announced_keys.provided.remove(&key);
        }
    }

    /// The records to save, for [`Config::records`](crate::Config::records) at the next start.
    pub fn records(&self) -> Records {
        self.handle.lock_state().save_records(self.handle.read_time())
    }

    /// Whether a receiver has accepted this node's record of a key.
    pub fn is_announced(&self, key: &Key) -> bool {
        self.handle.lock_state().is_announced(key)
    }

    /// For each key, the nodes that announce it and that this node can contact, in random order.
    pub async fn find_providers(
        &self,
        keys: impl IntoIterator<Item = Key>,
        timeout: Option<Duration>,
    ) -> Vec<Vec<Provider>> {
        let operation =
            FindProvidersOperation::new(Vec::from_iter(keys), compute_deadline(timeout));
        self.handle.run_operation(operation).await.providers
    }

    /// Fetches samples that have been put, stores each locally, and announces their keys. Before
    /// half of their leases has passed, those are renewed by key, and a value is sent again only to a closest
    /// node that lacks it. Pinning a key again changes its options.
    ///
    /// ```no_run
    /// # async fn run(node: strew::Node) -> Result<(), Box<dyn std::error::Error>> {
    /// let report = node.put(["one"], &Default::default()).await?;
    /// node.pin(report.keys(), &Default::default()).await?;
    /// # Ok(()) }
    /// ```
    #[tracing::instrument(level = "debug", skip_all)]
    pub async fn pin(
        &self,
        keys: impl IntoIterator<Item = Key>,
        options: &PinOptions,
    ) -> Result<(), PinError> {
        let keys = Vec::from_iter(BTreeSet::from_iter(keys));
        let mut transaction =
            PinTransaction::begin(&self.pins, &keys, options, options.put.kind).await?;
        transaction.fetch_samples(&keys, None).await?;
        let pins = transaction.commit_samples(&keys).await?;
        transaction.renew_pins(&pins).await
    }

    /// Pins samples as parts of an item, with one record that announces the item's key and lists
    /// the blocks that they cover. It replaces an earlier pin of the item.
    #[tracing::instrument(level = "debug", skip_all, fields(%item))]
    pub async fn pin_item(
        &self,
        item: Key,
        coverage: Coverage,
        samples: &[Key],
        options: &PinOptions,
    ) -> Result<(), PinError> {
        let mut transaction =
            PinTransaction::begin(&self.pins, &[item], options, options.put.kind).await?;
        transaction.fetch_samples(samples, Some(item)).await?;
        let pins = transaction.commit_item(item, coverage).await?;
        transaction.renew_pins(&pins).await
    }

    /// Pins a file, as one record that announces its key. Each renewal restores lost shards.
    #[tracing::instrument(level = "debug", skip_all, fields(%key))]
    pub async fn pin_file(&self, key: Key, options: &PinOptions) -> Result<(), PinError> {
        let mut transaction =
            PinTransaction::begin(&self.pins, &[key], options, Kind::CONTENT).await?;
        transaction.fetch_file(key).await?;
        let pins = transaction.commit_item(key, Coverage::whole()).await?;
        transaction.renew_pins(&pins).await
    }

    /// Combines [`Node::put_file`] and [`Node::pin_file`], without fetching the file from the
    /// network.
    #[tracing::instrument(level = "debug", skip_all)]
    pub async fn put_and_pin_file(
        &self,
        source: impl AsyncRead + Unpin,
        options: &PinOptions,
    ) -> Result<FileReport, PinError> {
        // The file's key is not known yet, so a placeholder key is used for the capacity check.
        let mut transaction =
            PinTransaction::begin(&self.pins, &[Key([0; 32])], options, Kind::CONTENT).await?;
        let file = transaction.put_file(source).await?;
        transaction.commit_file(&file).await.map(|()| file)
    }

    /// Removes pins, and returns how many existed. Their samples remain until their leases end.
    pub async fn unpin(&self, keys: impl IntoIterator<Item = Key>) -> Result<usize, StoreError> {
        self.pins.remove_pins(&Vec::from_iter(keys)).await
    }

    /// The pins, sorted by key.
    pub async fn pins(&self) -> Vec<PinInfo> {
        self.pins.list_pins().await
    }
}
