//! JSON-RPC over HTTP: the methods, a server and a client.

mod access;
mod api;
mod blobs;
mod blocks;
mod client;
mod denylist;
mod dispatch;
mod errors;
mod idle;
mod limits;
mod methods;
mod metrics;
mod router;
mod server;
mod transfers;
mod types;

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr},
    sync::Arc,
};

use strew_das::{CellValidator, SegmentValidator};

pub use access::Access;
pub use api::Api;
pub use blobs::{BlobsClient, CellParts, SamplingResult};
pub use blocks::{BlobParts, BlockResult, BlocksClient, ColumnParts};
pub use client::{Client, ClientBackend, connect};
pub use errors::Code;
pub use jsonrpsee::core::ClientError;
pub use methods::StrewClient;
pub use metrics::record_metrics;
pub use server::Server;
pub use types::*;

/// The default address of a node's server.
pub const DEFAULT_ADDRESS: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 9011);

/// Adds a validator to `config` for each kind that the RPC names.
pub fn add_validators(config: &mut strew::Config) {
    let cells = Arc::new(CellValidator::default());
    config.validators.push(cells.clone());
    config.validators.push(Arc::new(SegmentValidator(cells)));
}
