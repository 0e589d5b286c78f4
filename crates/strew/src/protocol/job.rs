//! Slow work, described as data. The driver runs it outside the lock on the state.

use std::{
    net::SocketAddr,
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use foldhash::HashMap;
use strew_wire::{
    Entry, Key, Kind, LinkError, NodeId, Peer,
    message::{Deliver, Request, Verdict},
};

use super::{quota::StorageClaim, subscriptions::Delivery};
use crate::{store::interface::StoreError, validator::Validity};

pub(crate) type Sample = (Key, Bytes);

pub(crate) enum Job {
    Sample(SampleJob),
    Peer(PeerJob),
    /// Sends samples to a subscriber. Yields [`JobResult::Done`].
    SendDelivery(Delivery),
    /// Passes the samples of this sender to the local subscribers. Yields [`JobResult::Done`].
    ReceiveDelivery(NodeId, Deliver),
    /// Yields [`JobResult::Done`] once the store has all of these samples, or after this long.
    WaitForSamples(Vec<Key>, Duration),
}

/// Work for the validators and the store. Any store operation can yield
/// [`JobResult::StoreFailure`].
pub(crate) enum SampleJob {
    /// Yields [`JobResult::DerivedKeys`].
    DeriveKeys { offer: Offer, values: Vec<Bytes> },
    /// Applies the admission hook and then the validator. Yields [`JobResult::CheckedSamples`].
    CheckSamples { offer: Offer, samples: Vec<Sample> },
    /// Verifies that each value is valid for the key that it was requested by. Yields
    /// [`JobResult::Validities`].
    VerifyValues { kind: Kind, samples: Vec<Sample>, senders: Vec<NodeId> },
    /// Stores samples if `claim` fits the store's usage, and yields [`JobResult::Stored`].
    /// Otherwise it renews those that are held, and yields [`JobResult::Renewed`].
    StoreSamples { offer: Offer, samples: Vec<Sample>, replicas: u8, claim: StorageClaim },
    /// Renews the held samples that the admission hook accepts. Yields [`JobResult::Renewed`].
    RenewSamples { offer: Offer, keys: Vec<Key> },
    /// Yields [`JobResult::Sizes`].
    ReadSizes(Vec<Key>),
    /// Yields [`JobResult::Leases`].
    ReadLeases(Vec<Key>),
    /// Yields [`JobResult::Values`].
    ReadValues(Vec<Key>),
    /// Yields [`JobResult::NextExpiry`].
    RemoveExpired,
}

/// Work that involves other nodes or their records.
pub(crate) enum PeerJob {
    /// Parses ENRs and verifies their signatures. Yields [`JobResult::Records`].
    VerifyRecords(Vec<Bytes>),
    /// Reads the participants in the host's routing table that are newer than these sequence
    /// numbers. Yields [`JobResult::HostPeers`].
    ReadRoutingTable(HashMap<NodeId, u64>),
    /// Runs a discv5 lookup around this key. Yields [`JobResult::HostPeers`].
    Discover(Key),
    /// Sends one request outside any query, or an empty one that only checks liveness. Yields
    /// [`JobResult::Response`].
    SendRequest(Peer, Option<Request>),
    /// Dials this node at this address from a new port. Yields [`JobResult::Reached`].
    ProbeAddress(NodeId, SocketAddr),
    /// Sets the address and the entry of the local ENR, or with `None` withdraws the entry. Yields
    /// [`JobResult::LocalPeer`].
    UpdateRecord(Option<(Option<SocketAddr>, Entry)>),
    /// Yields [`JobResult::Slept`] after this long.
    Sleep(Duration),
}

/// The terms on which a peer offers samples.
#[derive(Clone, Copy)]
pub(crate) struct Offer {
    pub(crate) sender: NodeId,
    pub(crate) kind: Kind,
    /// The lease that this node grants.
    pub(crate) lease: Duration,
}

/// The result of a job. Each list has one item per input item, except that of `HostPeers`.
pub(crate) enum JobResult {
    /// `None` for a malformed value.
    DerivedKeys(Vec<Option<Sample>>),
    CheckedSamples(Vec<Result<Sample, Verdict>>),
    Validities(Vec<Validity>),
    /// Whether each sample is held.
    Stored(Vec<bool>),
    /// Whether each sample is held.
    Renewed(Vec<bool>),
    Sizes(Vec<Option<usize>>),
    Leases(Vec<Option<SystemTime>>),
    Values(Vec<Option<Bytes>>),
    /// When to remove expired samples again.
    NextExpiry(Option<SystemTime>),
    StoreFailure(StoreError),
    /// Each record, with its peer if it is authentic.
    Records(Vec<(Bytes, Option<Peer>)>),
    /// Verified records, each with whether the host knows the peer to be alive.
    HostPeers(Vec<(Peer, bool)>),
    Response(Result<Bytes, LinkError>),
    /// `None` if the probe could not be sent.
    Reached(Option<bool>),
    LocalPeer(Peer),
    Slept,
    Done,
}

impl From<SampleJob> for Job {
    fn from(job: SampleJob) -> Self {
        Self::Sample(job)
    }
}

impl From<PeerJob> for Job {
    fn from(job: PeerJob) -> Self {
        Self::Peer(job)
    }
}
