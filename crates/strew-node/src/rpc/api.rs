//! The implementation of the methods.

use std::{collections::HashSet, fmt, sync::Arc};

use jsonrpsee::core::RpcResult;
use strew::{Coverage, FileError, Key, Node, async_trait};
use tokio::sync::Mutex;

use super::{
    denylist::Denylist,
    errors::{Code, ToRpcError},
    methods::StrewServer,
    transfers::Transfers,
    types::{
        CheckResult, Download, FileInfo, GetResult, NodeInfo, Options, PeerInfo, PinInfo,
        ProviderInfo, PutResult, Transfer,
    },
};
use crate::{
    disk::DiskStore,
    kind_name::KindName,
    text::{Hex, Text},
};

/// The maximum number of keys or values in one call.
const MAX_ITEMS: usize = 65_536;

/// The methods of one node.
#[derive(Clone)]
pub struct Api {
    pub(super) node: Node,
    pub(super) denylist: Denylist,
    /// Persists the provided keys. The lock keeps the store consistent with the node.
    store: Arc<Mutex<Option<Arc<DiskStore>>>>,
    transfers: Transfers,
}

impl fmt::Debug for Api {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Api").field("node", &self.node).finish_non_exhaustive()
    }
}

impl Api {
    /// The methods of `node`.
    pub fn new(node: Node) -> Self {
        Self {
            node,
            denylist: Denylist::default(),
            store: Arc::default(),
            transfers: Transfers::default(),
        }
    }

    pub(crate) fn with_denied_keys(self, denied: Arc<HashSet<Key>>) -> Self {
        Self { denylist: Denylist(denied), ..self }
    }

    pub(crate) fn with_store(self, store: Arc<DiskStore>) -> Self {
        Self { store: Arc::new(Mutex::new(Some(store))), ..self }
    }

    fn check_keys(&self, keys: Vec<Text<Key>>) -> RpcResult<Vec<Key>> {
        check_item_count(keys)?.map(|key| self.denylist.check_key(key.0)).collect()
    }

    /// Starts to announce keys with this coverage, or stops.
    async fn set_provided(&self, keys: Vec<Key>, coverage: Option<Coverage>) -> RpcResult<()> {
        let store = self.store.lock().await;
        match &coverage {
            Some(coverage) => {
                let items = keys.iter().map(|key| (*key, coverage.clone()));
                self.node.provide(Vec::from_iter(items)).await.map_err(ToRpcError::into_rpc)?;
            }
            None => self.node.unprovide(keys.iter().copied()),
        }
        let Some(store) = &*store else { return Ok(()) };
        store.set_provided(keys, coverage).await.map_err(ToRpcError::into_rpc)
    }
}

fn check_item_count<T>(items: Vec<T>) -> RpcResult<impl Iterator<Item = T>> {
    match items.len() {
        ..=MAX_ITEMS => Ok(items.into_iter()),
        count => Err(Code::InvalidParams
            .with_message(format!("a call takes at most {MAX_ITEMS} items, not {count}"))),
    }
}

#[async_trait]
impl StrewServer for Api {
    async fn node_info(&self) -> RpcResult<NodeInfo> {
        let (local, usage) = (self.node.local(), self.node.usage());
        Ok(NodeInfo {
            node_id: Text(*local.id()),
            enr: Text(local),
            version: env!("CARGO_PKG_VERSION").into(),
            peers: self.node.peers().iter().filter(|peer| peer.alive).count(),
            pins: self.node.pins().await.len(),
            samples: usage.samples,
            bytes: usage.bytes,
            capacity: usage.capacity,
            reachability: self.node.get_reachability().into(),
        })
    }

    async fn peers(&self) -> RpcResult<Vec<PeerInfo>> {
        Ok(self.node.peers().into_iter().map(PeerInfo::from).collect())
    }

    async fn put(&self, values: Vec<Hex>, options: Option<Options>) -> RpcResult<Vec<PutResult>> {
        let (values, options) = (
            Vec::from_iter(check_item_count(values)?.map(|value| value.0)),
            options.unwrap_or_default(),
        );
        for key in values
            .iter()
            .filter(|_| !self.denylist.is_empty())
            .filter_map(|value| self.node.key(options.kind.into(), value))
        {
            self.denylist.check_key(key)?;
        }
        if options.kind == KindName::Cell && !self.denylist.is_empty() {
            values.iter().try_for_each(|value| self.check_cell_value(value))?;
        }
        self.check_pin_options(&options).await?;
        let report =
            self.node.put(values, &options.to_put_options()).await.map_err(ToRpcError::into_rpc)?;
        if options.pin {
            self.node
                .pin(Vec::from_iter(report.keys()), &options.to_pin_options())
                .await
                .map_err(ToRpcError::into_rpc)?;
        }
        Ok(report.samples.iter().map(PutResult::from).collect())
    }

    async fn get(
        &self,
        keys: Vec<Text<Key>>,
        options: Option<Options>,
    ) -> RpcResult<Vec<GetResult>> {
        let retrievals = self
            .node
            .get(self.check_keys(keys)?, &options.unwrap_or_default().to_get_options())
            .await;
        Ok(retrievals.map_err(ToRpcError::into_rpc)?.into_iter().map(GetResult::from).collect())
    }

    async fn pin(&self, keys: Vec<Text<Key>>, options: Option<Options>) -> RpcResult<()> {
        self.node
            .pin(self.check_keys(keys)?, &options.unwrap_or_default().to_pin_options())
            .await
            .map_err(ToRpcError::into_rpc)
    }

    async fn pin_file(&self, key: Text<Key>, options: Option<Options>) -> RpcResult<()> {
        self.node
            .pin_file(
                self.denylist.check_key(key.0)?,
                &options.unwrap_or_default().to_pin_options(),
            )
            .await
            .map_err(ToRpcError::into_rpc)
    }

    async fn check_file(&self, key: Text<Key>, options: Option<Options>) -> RpcResult<CheckResult> {
        let (key, options) =
            (self.denylist.check_key(key.0)?, options.unwrap_or_default().to_get_options());
        self.node
            .check_file(key, &options)
            .await
            .map(CheckResult::from)
            .map_err(ToRpcError::into_rpc)
    }

    async fn repair_file(&self, key: Text<Key>, options: Option<Options>) -> RpcResult<()> {
        let (key, options) = (self.denylist.check_key(key.0)?, options.unwrap_or_default());
        let (get, put) = (options.to_get_options(), options.to_put_options());
        if get.kind == strew::Kind::CONTENT
            && !matches!(self.node.get_file_info(key, &get).await, Err(FileError::Malformed(_)))
        {
            return self
                .node
                .repair_file(key, get.max_file, &put)
                .await
                .map(drop)
                .map_err(ToRpcError::into_rpc);
        }
        let retrievals = self.node.get([key], &get).await.map_err(ToRpcError::into_rpc)?;
        let value = retrievals[0].value().ok_or_else(|| FileError::NotThere(key).into_rpc())?;
        self.node.put([value.clone()], &put).await.map(drop).map_err(ToRpcError::into_rpc)
    }

    async fn unpin(&self, keys: Vec<Text<Key>>) -> RpcResult<usize> {
        self.node
            .unpin(check_item_count(keys)?.map(|key| key.0))
            .await
            .map_err(ToRpcError::into_rpc)
    }

    async fn pins(&self) -> RpcResult<Vec<PinInfo>> {
        Ok(self.node.pins().await.into_iter().map(PinInfo::from).collect())
    }

    async fn provide(&self, keys: Vec<Text<Key>>, blocks: Option<Vec<u8>>) -> RpcResult<()> {
        let coverage = blocks.map_or(Some(Coverage::whole()), Coverage::of);
        let coverage =
            coverage.ok_or_else(|| Code::InvalidParams.with_message("blocks is empty"))?;
        self.set_provided(self.check_keys(keys)?, Some(coverage)).await
    }

    async fn unprovide(&self, keys: Vec<Text<Key>>) -> RpcResult<()> {
        self.set_provided(check_item_count(keys)?.map(|key| key.0).collect(), None).await
    }

    async fn find_providers(
        &self,
        keys: Vec<Text<Key>>,
        options: Option<Options>,
    ) -> RpcResult<Vec<Vec<ProviderInfo>>> {
        let found = self
            .node
            .find_providers(self.check_keys(keys)?, options.unwrap_or_default().get_timeout())
            .await;
        Ok(found
            .into_iter()
            .map(|providers| providers.into_iter().map(ProviderInfo::from).collect())
            .collect())
    }

    async fn begin_file(&self, options: Option<Options>) -> RpcResult<Transfer> {
        self.transfers
            .begin_upload(self.node.clone(), self.denylist.clone(), options.unwrap_or_default())
            .await
    }

    async fn append_file(&self, id: Transfer, offset: u64, data: Hex) -> RpcResult<()> {
        self.transfers.append_chunk(id, offset, data.0).await
    }

    async fn finish_file(&self, id: Transfer) -> RpcResult<FileInfo> {
        self.transfers.finish_upload(id).await
    }

    async fn open_file(&self, key: Text<Key>, options: Option<Options>) -> RpcResult<Download> {
        let key = self.denylist.check_key(key.0)?;
        self.transfers.begin_download(self.node.clone(), key, options.unwrap_or_default()).await
    }

    async fn read_file(&self, id: Transfer, offset: Option<u64>) -> RpcResult<Hex> {
        self.transfers.read_chunk(id, offset).await.map(Hex)
    }

    async fn hold_file(&self, id: Transfer) -> RpcResult<()> {
        self.transfers.hold_transfer(id).await
    }

    async fn cancel_file(&self, id: Transfer) -> RpcResult<()> {
        self.transfers.end_transfer(id).await;
        Ok(())
    }
}
