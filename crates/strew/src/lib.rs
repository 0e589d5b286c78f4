//! Stores batches of samples on the closest nodes of a discv5 network, and retrieves them.
//!
//! [`Node::bind`] starts a node on a port of its own. [`Node::attach`] and [`Node::attach_borrowed`]
//! share the `Discv5` of a host.
//!
//! ```no_run
//! # #[cfg(feature = "discv5")]
//! # async fn run(bootnode: &str) -> Result<(), Box<dyn std::error::Error>> {
//! use strew::{BindConfig, Config, Node};
//!
//! let bind = BindConfig::new(["0.0.0.0:9010".parse()?]).with_bootnodes([bootnode.parse()?]);
//! let node = Node::bind(bind, Config::default()).await?;
//! let report = node.put(["one", "two"], &Default::default()).await?;
//! let found = node.get(report.keys(), &Default::default()).await?;
//! node.shutdown().await;
//! # Ok(()) }
//! ```

#![warn(missing_debug_implementations)]

#[cfg(feature = "discv5")]
mod bind;
mod config;
mod deadline;
mod driver;
mod events;
mod file;
mod hold_guard;
mod host;
mod metrics;
mod monitoring;
mod node;
mod pin;
mod protocol;
mod repair;
mod samples;
mod store;
#[cfg(test)]
mod tests;
mod types;
mod validator;

pub use self::metrics::Metric;
pub use async_trait::async_trait;
#[cfg(feature = "discv5")]
pub use bind::{BindConfig, BindError};
pub use bytes::Bytes;
pub use config::{Admission, Config, ConfigError};
pub use events::{EventStream, NodeEvent};
pub use file::{
    FILE_CHUNK, FileCheck, FileError, FileFormat, FileHasher, FileInfo, FileReport,
    count_shard_replicas, cut_file, file_samples,
};
pub use host::EventHandler;
pub use node::Node;
pub use pin::PinError;
pub use store::{
    interface::{ExpiryListener, Hold, LeaseEntry, SampleStore, StoreError, Usage},
    memory::MemoryStore,
};
pub use strew_republish::{self as republish, Coverage, Provider};
pub use strew_wire::{
    self as wire, Discv5Driver, Family, Inbound, Key, Kind, NodeId, Peer, Transport,
    budget::MAX_VALUE, message::Style,
};
pub use types::{
    failure::{FailedPeers, PeerFailure},
    get::{GetError, GetOptions, GetReport, Retrieval},
    limits::{Budgets, Crowding},
    peers::{PeerInfo, WarmUp},
    pin::{PinInfo, PinOptions},
    progress::Progress,
    provider::{ProvideError, Records},
    put::{Grouping, KeysMode, PutOptions, Replicas},
    reachability::{AddressCheck, Reachability},
    report::{Lease, Placement, PutError, PutReport, Shortfall},
};
pub use validator::{ContentHash, Validator, Validity};
