//! SAMPLES and its acknowledgement.

use ssz_derive::{Decode, Encode};
use ssz_types::{
    VariableList,
    typenum::{U16, U256, Unsigned},
};

use super::{
    OFFSET, Value,
    list::list,
    routing::{CloserNodes, Hints},
};
use crate::id::Kind;

/// The maximum number of values in one message.
pub const MAX_VALUES: usize = U256::USIZE;

/// SAMPLES: values to store. The receiver derives their keys.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Samples {
    /// The kind of the samples.
    pub kind: Kind,
    /// The receiver stores a sample only if it is one of the `among` closest nodes to its key. 0
    /// disables the check.
    pub among: u16,
    /// The requested lease in seconds.
    pub lease: u32,
    /// The peers that the originator knows.
    pub hints: Hints,
    /// The values.
    pub values: VariableList<Value, U256>,
}

impl Samples {
    /// The size of the request without values or hints.
    pub const BASE: usize = 1 + 1 + 2 + 4 + Hints::BASE + OFFSET;
}

/// REPLICATE: values to store, and to forward to their other holders.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Replicate {
    /// The values, and the terms on which every holder stores them.
    pub samples: Samples,
    /// The other holders, each as [`NodeId::get_suffix`](crate::NodeId::get_suffix).
    pub targets: VariableList<u32, U16>,
    /// For each value, bit `i` is set if it is to be forwarded to `targets[i]`.
    pub masks: VariableList<u16, U256>,
}

impl Replicate {
    /// The oldest protocol version that serves this request.
    pub const VERSION: u8 = 2;

    /// The maximum number of targets in one request.
    pub const MAX_TARGETS: usize = U16::USIZE;

    /// The maximum number of replicas of one value, including that of the receiver.
    pub const MAX_REPLICAS: usize = 8;

    /// The most bytes that the request adds to SAMPLES with `value_count` values.
    pub const fn compute_max_overhead(value_count: usize) -> usize {
        3 * OFFSET + 4 * Self::MAX_TARGETS + 2 * value_count
    }
}

/// PLACE: REPLICATE for samples whose number of replicas is not `among`.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Place {
    /// The number of replicas that the holders maintain.
    pub replicas: u8,
    /// The request. Its masks may be empty, and nothing is forwarded then.
    pub replicate: Replicate,
}

impl Place {
    /// The oldest protocol version that serves this request.
    pub const VERSION: u8 = 3;
}

/// The result of storing one sample.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
#[ssz(enum_behaviour = "tag")]
pub enum Verdict {
    /// The sample is stored until the lease expires.
    Stored,
    /// The receiver knows enough closer nodes.
    NotClosest,
    /// The receiver's store has no capacity for the sample.
    Full,
    /// The validator rejects the sample.
    Invalid,
    /// The validator cannot verify the sample yet.
    Unverified,
    /// The host's admission policy rejects the sample.
    Denied,
}

/// The acknowledgement of SAMPLES.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Ack {
    /// The granted lease of the stored samples, in seconds from now.
    pub lease: u32,
    /// One [`Verdict`] for each value, in order.
    verdicts: VariableList<u8, U256>,
    /// The nodes that are closer to the samples that were [`Verdict::NotClosest`].
    pub closer: CloserNodes,
}

impl Ack {
    /// An acknowledgement of at most [`MAX_VALUES`] samples.
    pub fn new(lease: u32, verdicts: &[Verdict], closer: CloserNodes) -> Self {
        Self { lease, verdicts: list(verdicts.iter().map(|v| *v as u8)), closer }
    }

    /// The verdict for each value. An unknown code, from a later version, decodes as
    /// [`Verdict::Denied`].
    pub fn verdicts(&self) -> impl ExactSizeIterator<Item = Verdict> {
        let decode_verdict =
            |code: &u8| ssz::Decode::from_ssz_bytes(&[*code]).unwrap_or(Verdict::Denied);
        self.verdicts.iter().map(decode_verdict)
    }
}
