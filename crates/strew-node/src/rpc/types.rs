//! Parameters and results. Times are seconds since 1970.

use std::{num::NonZeroU32, time::Duration};

use serde::{Deserialize, Serialize};
use strew::{
    FileCheck, GetOptions, Key, NodeId, Peer, PinOptions, Placement, Provider, PutOptions,
    Reachability, Replicas, Retrieval,
    wire::clock::{from_unix, unix},
};

use super::limits::MAX_VALUE_BYTES;
use crate::{
    kind_name::KindName,
    text::{Hex, Text},
};

/// The options of a call. A method ignores the fields that do not apply to it.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Options {
    /// The kind of the samples.
    pub kind: KindName,
    /// Replicas of each sample. Default: 3.
    pub replicas: Option<Replicas>,
    /// The requested lease. Default: 24 h.
    pub lease_secs: Option<NonZeroU32>,
    /// The timeout. Default: none, so the call runs until no peer is left to query.
    pub timeout_ms: Option<u64>,
    /// Whether to pin what is put. Default: no.
    pub pin: bool,
    /// When the pin ends. Default: never.
    pub until: Option<u32>,
    /// The maximum size of a file to read. Default: 16 GiB.
    pub max_file: Option<u64>,
    /// The first byte of the file that `openFile` reads. Default: 0.
    pub offset: Option<u64>,
    /// The number of bytes that it reads. Default: up to the end of the file.
    pub length: Option<u64>,
}

impl Options {
    pub(super) fn get_timeout(&self) -> Option<Duration> {
        self.timeout_ms.map(Duration::from_millis)
    }

    pub(super) fn to_put_options(self) -> PutOptions {
        let defaults = PutOptions::default();
        PutOptions {
            kind: self.kind.into(),
            replicas: self.replicas.unwrap_or(defaults.replicas),
            lease: self
                .lease_secs
                .map_or(defaults.lease, |secs| Duration::from_secs(secs.get().into())),
            timeout: self.get_timeout(),
            ..defaults
        }
    }

    pub(super) fn to_get_options(self) -> GetOptions {
        let defaults = GetOptions::default();
        let max_file = self.max_file.unwrap_or(defaults.max_file);
        GetOptions {
            kind: self.kind.into(),
            timeout: self.get_timeout(),
            max_file,
            max_bytes: MAX_VALUE_BYTES,
            ..defaults
        }
    }

    pub(super) fn to_pin_options(self) -> PinOptions {
        let until = self.until.map(|until| from_unix(until.into()));
        PinOptions { until, put: self.to_put_options(), max_file: self.to_get_options().max_file }
    }
}

/// A node's record and state.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeInfo {
    /// Its record.
    pub enr: Text<Peer>,
    /// Its id.
    pub node_id: Text<NodeId>,
    /// Its version.
    pub version: String,
    /// The number of live peers.
    pub peers: usize,
    /// The number of pins.
    pub pins: usize,
    /// The number of stored samples.
    pub samples: u64,
    /// The bytes that they count against `capacity`.
    pub bytes: u64,
    /// The capacity of the store in bytes.
    pub capacity: u64,
    /// Whether other nodes can reach it.
    pub reachability: ReachabilityInfo,
}

/// Whether other nodes can reach a node.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ReachabilityInfo {
    /// The result of [`Reachability::get_name`].
    pub status: String,
    /// Whether the node stores samples for other nodes.
    pub stores: bool,
    /// The address that `status` refers to.
    pub address: Option<std::net::SocketAddr>,
    /// A description, which says what to do if the node is not reachable.
    pub message: String,
}

impl From<Reachability> for ReachabilityInfo {
    fn from(status: Reachability) -> Self {
        Self {
            status: status.get_name().into(),
            stores: status.is_holder(),
            address: status.get_address(),
            message: status.to_string(),
        }
    }
}

/// A peer.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PeerInfo {
    /// Its record, as text. It is unverified if the peer has not responded yet.
    pub enr: String,
    /// Its id.
    pub node_id: Text<NodeId>,
    /// Its address.
    pub address: Option<std::net::SocketAddr>,
    /// Whether it is known to be alive.
    pub alive: bool,
    /// Whether a connection to it is open.
    pub open: bool,
}

impl From<strew::PeerInfo> for PeerInfo {
    fn from(strew::PeerInfo { peer, alive, open, .. }: strew::PeerInfo) -> Self {
        let address = peer.udp4().or(peer.udp6());
        Self { enr: peer.to_string(), node_id: Text(*peer.id()), address, alive, open }
    }
}

/// The result of putting one sample.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PutResult {
    /// Its key, unless its value is too large or malformed.
    pub key: Option<Text<Key>>,
    /// The acknowledged replicas.
    pub copies: Vec<Lease>,
    /// The reason for a shortfall.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

/// A lease that a node has granted for a sample.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Lease {
    /// The node.
    pub node_id: Text<NodeId>,
    /// The end of the lease.
    pub until: u64,
}

impl From<&Placement> for PutResult {
    fn from(sample: &Placement) -> Self {
        let convert_lease =
            |lease: &strew::Lease| Lease { node_id: Text(lease.node), until: unix(lease.until) };
        let error = sample.shortfall().map(|reason| reason.to_string());
        Self {
            key: sample.key().map(Text),
            copies: sample.copies().iter().map(convert_lease).collect(),
            error,
        }
    }
}

/// The result of getting one key.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "status", content = "value", rename_all = "camelCase")]
pub enum GetResult {
    /// Its value.
    Found(Hex),
    /// The closest nodes do not have it.
    NotThere,
    /// Too few of them have responded.
    CouldNotAsk,
}

impl From<Retrieval> for GetResult {
    fn from(retrieval: Retrieval) -> Self {
        match retrieval {
            Retrieval::Found(value) => Self::Found(Hex(value.into())),
            Retrieval::NotThere => Self::NotThere,
            Retrieval::CouldNotAsk => Self::CouldNotAsk,
        }
    }
}

/// A pin.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct PinInfo {
    /// The key that it announces.
    pub key: Text<Key>,
    /// The samples that it keeps.
    pub samples: u64,
    /// When it ends, if ever.
    pub until: Option<u64>,
}

impl From<strew::PinInfo> for PinInfo {
    fn from(pin: strew::PinInfo) -> Self {
        Self { key: Text(pin.key), samples: pin.samples, until: pin.until.map(unix) }
    }
}

/// A node that announces a key.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ProviderInfo {
    /// Its record.
    pub enr: Text<Peer>,
    /// Its id.
    pub node_id: Text<NodeId>,
    /// The blocks that it holds, unless that is the whole item.
    pub blocks: Option<Vec<u8>>,
}

impl From<Provider> for ProviderInfo {
    fn from(Provider { peer, coverage }: Provider) -> Self {
        let blocks = (!coverage.is_whole())
            .then(|| (0..=u8::MAX).filter(|b| coverage.contains(*b)).collect());
        Self { node_id: Text(*peer.id()), enr: Text(peer), blocks }
    }
}

/// The id of an upload or a download.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Transfer(pub(super) u64);

/// A file that has been stored.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct FileInfo {
    /// The key to get it by.
    pub key: Text<Key>,
    /// Its length.
    pub size: u64,
    /// The acknowledged replicas of all its samples.
    pub copies: u64,
    /// When the first of their leases ends.
    pub until: u64,
}

/// A file that is being read.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Download {
    /// The id to pass to `readFile`.
    pub id: Transfer,
    /// The length of the file, or of the requested range.
    pub size: u64,
    /// The version of the file's format.
    pub format: u8,
}

/// What the closest nodes claim to hold of a file, or of a single sample.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CheckResult {
    /// The length of the file, or `None` for a sample that is no file's root.
    pub size: Option<u64>,
    /// The version of the file's format.
    pub format: Option<u8>,
    /// The number of its samples, with the root and the parity.
    pub samples: u64,
    /// The samples that have a replica.
    pub present_samples: u64,
    /// The replicas of all samples.
    pub copies: u64,
    /// The replicas of the root.
    pub root_copies: u64,
    /// How many more shards the weakest stripe can lose.
    pub margin: Option<i64>,
    /// When the first lease ends.
    pub until: Option<u64>,
}

impl From<FileCheck> for CheckResult {
    fn from(check: FileCheck) -> Self {
        let FileCheck {
            file,
            samples,
            present_samples,
            copies,
            root_copies,
            min_margin: margin,
            until,
            ..
        } = check;
        let (size, format) = file.map(|file| (file.len, file.format as u8)).unzip();
        Self {
            size,
            format,
            samples,
            present_samples,
            copies,
            root_copies,
            margin,
            until: until.map(unix),
        }
    }
}
