//! Requests and responses, encoded as SSZ.

pub mod provider;

mod count;
mod list;
mod probe;
mod retrieval;
mod routing;
mod samples;
mod subscription;

pub use count::{Count, Leases};
pub(crate) use list::join_chunks;
pub use list::{Bits, Octets, bits, list, positions};
pub use probe::{Address, Probe, Probed};
pub use retrieval::{Found, Get};
pub use routing::{
    CloserNodes, Confirm, Directions, Find, Hints, Keys, MAX_KEYS, MAX_KNOWN_PEERS, MAX_RECORDS,
    Store, Style,
};
pub use samples::{Ack, MAX_VALUES, Place, Replicate, Samples, Verdict};
use ssz::{Decode, Encode};
use ssz_derive::{Decode, Encode};
pub use subscription::{Deliver, Subscribe, Subscribed};

use crate::{Peer, Refusal, budget, packet::Reason};

/// The size of the SSZ offset that each variable-size item adds to a list.
pub const OFFSET: usize = ssz::BYTES_PER_LENGTH_OFFSET;

/// The RLP of an ENR.
pub type Record = Octets<{ budget::MAX_RECORD }>;

/// The value of a sample.
pub type Value = Octets<{ budget::MAX_VALUE }>;

/// A request to a participant.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
#[ssz(enum_behaviour = "union")]
pub enum Request {
    /// KEYS: offers samples by key, and requests closer nodes for those that the receiver declines.
    Keys(Keys),
    /// SAMPLES: values to store.
    Samples(Samples),
    /// GET: requests values, or closer nodes for the missing keys.
    Get(Get),
    /// FIND: requests the closest nodes to keys.
    Find(Find),
    /// Announces one provider record.
    Store(provider::Store),
    /// Announces a batch of provider records.
    BatchStore(provider::BatchStore),
    /// Requests a token, to be sent to the address in the sender's ENR.
    Prove(provider::Prove),
    /// Delivers the token that `Prove` requested.
    Grant(provider::Grant),
    /// Requests the providers of keys.
    GetProviders(provider::GetProviders),
    /// REPLICATE: values to store and to forward.
    Replicate(Replicate),
    /// PROBE: requests the sender's source address, and a test of its reachability.
    Probe(Probe),
    /// COUNT: requests the leases of samples.
    Count(Count),
    /// PLACE: values to store, with their number of replicas.
    Place(Place),
    /// SUBSCRIBE: requests samples that may not have arrived yet.
    Subscribe(Subscribe),
    /// DELIVER: the samples of a subscription.
    Deliver(Deliver),
    /// CONFIRM: KEYS whose response waits for forwarded samples.
    Confirm(Confirm),
}

/// A participant's response.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
#[ssz(enum_behaviour = "union")]
pub enum Answer {
    /// CLOSER_NODES only, in response to FIND or KEYS.
    CloserNodes(CloserNodes),
    /// STORE and CLOSER_NODES, in response to KEYS and CONFIRM.
    Directions(Directions),
    /// The response to SAMPLES and to REPLICATE.
    Ack(Ack),
    /// The response to GET.
    Found(Found),
    /// The response to an announcement, with one bit per hash. Empty for `Prove`, `Grant` and DELIVER.
    Accepted(Bits),
    /// The response to `GetProviders`.
    Providers(provider::Providers),
    /// The response to PROBE.
    Probed(Probed),
    /// The response to COUNT.
    Leases(Leases),
    /// The response to SUBSCRIBE.
    Subscribed(Subscribed),
}

impl Request {
    /// Builds the simplest request that has `to` store `replicate` as samples with this many replicas.
    pub fn from_replicate(replicate: Replicate, replicas: u16, to: &Peer) -> Self {
        if replicate.samples.among != replicas && to.supports_version(Place::VERSION) {
            Self::Place(Place { replicas: replicas.try_into().unwrap_or(u8::MAX), replicate })
        } else if replicate.masks.is_empty() {
            Self::Samples(replicate.samples)
        } else {
            Self::Replicate(replicate)
        }
    }

    /// Whether the SSZ union selector of the encoded `request` is that of a provider request.
    pub fn is_provider_request(request: &[u8]) -> bool {
        matches!(request.first(), Some(4..=8))
    }

    /// Encodes the request as SSZ.
    pub fn encode(&self) -> Vec<u8> {
        encode_ssz(self)
    }

    /// Decodes a request. The error is the refusal to send.
    pub fn decode(bytes: &[u8]) -> Result<Self, Refusal> {
        Self::from_ssz_bytes(bytes).or(Err(Reason::Invalid.into()))
    }
}

impl Answer {
    /// Encodes the response as SSZ.
    pub fn encode(&self) -> Vec<u8> {
        encode_ssz(self)
    }

    /// Decodes a response. Returns `None` if `bytes` is malformed.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        Self::from_ssz_bytes(bytes).ok()
    }

    /// The closer nodes that the response names, if its type has any.
    pub fn get_closer_nodes(&self) -> Option<&CloserNodes> {
        match self {
            Self::CloserNodes(closer)
            | Self::Directions(Directions { closer, .. })
            | Self::Leases(Leases { closer, .. })
            | Self::Subscribed(Subscribed { closer, .. })
            | Self::Ack(Ack { closer, .. })
            | Self::Found(Found { closer, .. })
            | Self::Providers(provider::Providers { closer, .. }) => Some(closer),
            Self::Accepted(_) | Self::Probed(_) => None,
        }
    }

    /// The length of [`Self::encode`].
    pub fn size(&self) -> usize {
        self.ssz_bytes_len()
    }
}

/// As `as_ssz_bytes`, but with one allocation for the result.
pub(crate) fn encode_ssz(item: &impl Encode) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(item.ssz_bytes_len());
    item.ssz_append(&mut bytes);
    bytes
}
