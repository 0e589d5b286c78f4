//! The requests KEYS and FIND, and their responses STORE and CLOSER_NODES.

use ssz_derive::{Decode, Encode};
use ssz_types::{
    VariableList,
    typenum::{U64, U256, U16384, Unsigned},
};

use super::{OFFSET, Record, list::Bits};
use crate::id::{Key, Kind};

/// The maximum number of keys in one request.
pub const MAX_KEYS: usize = U16384::USIZE;

/// The maximum number of fingerprints in [`Hints::known`].
pub const MAX_KNOWN_PEERS: usize = U64::USIZE;

/// The maximum number of ENRs in one response.
pub const MAX_RECORDS: usize = U256::USIZE;

/// The responder's neighbours that the originator already knows, so that the response omits them.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Hints {
    /// `known` covers the peers that share at least this many leading bits with the responder.
    pub scope: u8,
    /// Fill the response up to this many ENRs with unknown peers within `scope`, nearest first.
    pub neighbours: u8,
    /// The [fingerprints](crate::Peer::fingerprint) of the peers known within `scope`.
    pub known: VariableList<u32, U64>,
}

impl Hints {
    /// The encoded size of empty hints as a field, in bytes.
    pub const BASE: usize = OFFSET + 1 + 1 + OFFSET;

    /// The encoded size of one fingerprint, in bytes.
    pub const PER_PEER: usize = 4;

    /// The `scope` of hints that cover no peers.
    pub const NO_SCOPE: u8 = u8::MAX;
}

impl Default for Hints {
    fn default() -> Self {
        Self { scope: Self::NO_SCOPE, neighbours: 0, known: VariableList::empty() }
    }
}

/// The response format that the originator requests for KEYS.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Encode, Decode)]
#[ssz(enum_behaviour = "tag")]
pub enum Style {
    /// One message with the STORE list and all closer ENRs, over uTP if it exceeds a packet.
    Full,
    /// Parts of one packet each, which the originator pulls and processes as they arrive.
    #[default]
    Series,
    /// One packet of the most useful ENRs. The originator computes which samples to send.
    Enrs,
}

/// CONFIRM: KEYS for samples that another holder is forwarding to the responder.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Confirm {
    /// The milliseconds for which the responder waits for the samples that it lacks.
    pub max_delay_ms: u16,
    /// The request that it then serves.
    pub keys: Keys,
}

impl Confirm {
    /// The oldest protocol version that serves this request.
    pub const VERSION: u8 = 3;

    /// The limit on `max_delay_ms`. With the round trip, it has to fit discv5's timeout of 1 s.
    pub const MAX_DELAY_MS: u16 = 500;

    /// The bytes that the request adds to KEYS.
    pub const OVERHEAD: usize = 2 + OFFSET;
}

/// KEYS: offers samples by key.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Keys {
    /// The kind of the samples.
    pub kind: Kind,
    /// The response format.
    pub style: Style,
    /// The responder requests a sample only if it is one of the `among` closest nodes to its key.
    pub among: u16,
    /// The lease in seconds for the samples that the responder already stores.
    pub lease: u32,
    /// The peers that the originator knows.
    pub hints: Hints,
    /// The keys.
    pub keys: VariableList<Key, U16384>,
}

impl Keys {
    /// The size of the request without keys or hints.
    pub const BASE: usize = 1 + 1 + 1 + 2 + 4 + Hints::BASE + OFFSET;
}

/// FIND: requests the closest nodes to `keys`, without offering or requesting samples.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Find {
    /// The number of closest nodes to return for each key.
    pub among: u16,
    /// The originator's ENR if it introduces itself as a participant, else empty.
    pub record: Record,
    /// The peers that the originator knows.
    pub hints: Hints,
    /// The keys.
    pub keys: VariableList<Key, U16384>,
}

impl Find {
    /// The size of the request without keys, hints or record.
    pub const BASE: usize = 1 + 2 + OFFSET + Hints::BASE + OFFSET;
}

/// CLOSER_NODES: peers that the originator lacks, and the coverage of the responder's table.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct CloserNodes {
    /// The responder estimates that it knows every participant that shares `depth` leading bits
    /// with it.
    pub depth: u8,
    /// The number of peers in [`Hints::known`] that the responder knows within `depth`.
    pub familiar: u8,
    /// With this response, the originator has every such participant that shares `complete` leading
    /// bits with the responder. [`Hints::NO_SCOPE`] makes no claim.
    pub complete: u8,
    /// The ENRs, most useful first.
    pub records: VariableList<Record, U256>,
}

impl Default for CloserNodes {
    fn default() -> Self {
        let no_scope = Hints::NO_SCOPE;
        Self { depth: no_scope, familiar: 0, complete: no_scope, records: VariableList::empty() }
    }
}

/// STORE: selects keys of a KEYS batch by index.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Store {
    /// The index of the key that corresponds to bit 0 of `wanted` and `held`.
    pub first: u16,
    /// The remaining lease of the samples in `held`, in seconds.
    pub lease: u32,
    /// The samples that the responder requests.
    pub wanted: Bits,
    /// The samples that the responder is responsible for and already stores.
    pub held: Bits,
}

/// The response to KEYS, or one part of it.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Directions {
    /// The keys that the responder is responsible for.
    pub store: Store,
    /// Closer nodes for the other keys.
    pub closer: CloserNodes,
}
