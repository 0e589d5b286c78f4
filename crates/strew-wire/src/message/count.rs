//! COUNT, which asks for the leases of samples without renewing or fetching them.

use ssz_derive::{Decode, Encode};
use ssz_types::{VariableList, typenum::U16384};

use super::routing::{CloserNodes, Hints};
use crate::id::Key;

/// COUNT: requests the remaining leases of samples.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Count {
    /// The number of closest nodes to return for each key.
    pub among: u16,
    /// The peers that the originator knows.
    pub hints: Hints,
    /// The keys.
    pub keys: VariableList<Key, U16384>,
}

impl Count {
    /// The oldest protocol version that serves this request.
    pub const VERSION: u8 = 3;
}

/// The response to COUNT.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Leases {
    /// For each key, the remaining seconds of its lease, or 0 if the sample is not held.
    pub seconds: VariableList<u32, U16384>,
    /// The closest nodes to all keys.
    pub closer: CloserNodes,
}

impl Leases {
    /// The seconds of a sample that is held by a pin, or whose lease is not known.
    pub const UNKNOWN: u32 = u32::MAX;
}
