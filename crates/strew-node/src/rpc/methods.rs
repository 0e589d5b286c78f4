//! The method definitions, which the server and the client share.

use jsonrpsee::{core::RpcResult, proc_macros::rpc};
use strew::Key;

use super::types::{
    CheckResult, Download, FileInfo, GetResult, NodeInfo, Options, PeerInfo, PinInfo, ProviderInfo,
    PutResult, Transfer,
};
use crate::text::{Hex, Text};

/// The methods of a node.
#[rpc(server, client, namespace = "strew")]
pub trait Strew {
    /// The node's record and state.
    #[method(name = "nodeInfo")]
    async fn node_info(&self) -> RpcResult<NodeInfo>;

    /// The peers that it knows.
    #[method(name = "peers")]
    async fn peers(&self) -> RpcResult<Vec<PeerInfo>>;

    /// Stores samples. If any has too few replicas it fails, with the result in the error's data.
    #[method(name = "put")]
    async fn put(&self, values: Vec<Hex>, options: Option<Options>) -> RpcResult<Vec<PutResult>>;

    /// Reads samples.
    #[method(name = "get")]
    async fn get(
        &self,
        keys: Vec<Text<Key>>,
        options: Option<Options>,
    ) -> RpcResult<Vec<GetResult>>;

    /// Fetches samples, stores them locally and renews their leases.
    #[method(name = "pin")]
    async fn pin(&self, keys: Vec<Text<Key>>, options: Option<Options>) -> RpcResult<()>;

    /// Fetches a file, stores it locally and renews its leases.
    #[method(name = "pinFile")]
    async fn pin_file(&self, key: Text<Key>, options: Option<Options>) -> RpcResult<()>;

    /// Counts the replicas of a file or of a sample, without fetching the file.
    #[method(name = "checkFile")]
    async fn check_file(&self, key: Text<Key>, options: Option<Options>) -> RpcResult<CheckResult>;

    /// Reads a file or a sample, restores its missing shards and replicas, and renews the others.
    #[method(name = "repairFile")]
    async fn repair_file(&self, key: Text<Key>, options: Option<Options>) -> RpcResult<()>;

    /// Removes pins, and returns how many there were.
    #[method(name = "unpin")]
    async fn unpin(&self, keys: Vec<Text<Key>>) -> RpcResult<usize>;

    /// The pins.
    #[method(name = "pins")]
    async fn pins(&self) -> RpcResult<Vec<PinInfo>>;

    /// Announces that this node holds these items, or these blocks of each.
    #[method(name = "provide")]
    async fn provide(&self, keys: Vec<Text<Key>>, blocks: Option<Vec<u8>>) -> RpcResult<()>;

    /// Stops announcing them.
    #[method(name = "unprovide")]
    async fn unprovide(&self, keys: Vec<Text<Key>>) -> RpcResult<()>;

    /// The providers of each key.
    #[method(name = "findProviders")]
    async fn find_providers(
        &self,
        keys: Vec<Text<Key>>,
        options: Option<Options>,
    ) -> RpcResult<Vec<Vec<ProviderInfo>>>;

    /// Starts an upload. At the limit of transfers, it waits for one to end.
    #[method(name = "beginFile")]
    async fn begin_file(&self, options: Option<Options>) -> RpcResult<Transfer>;

    /// Appends `data` at `offset`, the size so far. Repeating the last call has no effect.
    #[method(name = "appendFile")]
    async fn append_file(&self, id: Transfer, offset: u64, data: Hex) -> RpcResult<()>;

    /// Completes an upload, and returns once the file is stored.
    #[method(name = "finishFile")]
    async fn finish_file(&self, id: Transfer) -> RpcResult<FileInfo>;

    /// Starts a download. At the limit of transfers, it waits for one to end.
    #[method(name = "openFile")]
    async fn open_file(&self, key: Text<Key>, options: Option<Options>) -> RpcResult<Download>;

    /// Reads 1 MiB from `offset`, fewer bytes at the end of the file, and none after it. Without
    /// `offset` it continues after the last result, and is not safe to retry.
    #[method(name = "readFile")]
    async fn read_file(&self, id: Transfer, offset: Option<u64>) -> RpcResult<Hex>;

    /// Returns when the transfer ends. While the call is pending, the transfer does not expire.
    #[method(name = "holdFile")]
    async fn hold_file(&self, id: Transfer) -> RpcResult<()>;

    /// Ends a transfer, and fails its pending calls.
    #[method(name = "cancelFile")]
    async fn cancel_file(&self, id: Transfer) -> RpcResult<()>;
}
