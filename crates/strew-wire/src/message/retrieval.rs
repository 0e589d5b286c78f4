//! GET and its response.

use ssz_derive::{Decode, Encode};
use ssz_types::{
    VariableList,
    typenum::{U256, U16384},
};

use super::{
    OFFSET, Value,
    list::Bits,
    routing::{CloserNodes, Hints},
};
use crate::id::Key;

/// GET: requests values by key.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Get {
    /// The number of closest nodes to return for each key that is not held.
    pub among: u16,
    /// The size limit of the response in bytes. The first value may exceed it.
    pub limit: u32,
    /// The peers that the originator knows.
    pub hints: Hints,
    /// The keys.
    pub keys: VariableList<Key, U16384>,
}

impl Get {
    /// The size of the request without keys or hints.
    pub const BASE: usize = 1 + 2 + 4 + Hints::BASE + OFFSET;
}

/// The response to GET.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Found {
    /// Which keys the responder holds.
    pub held: Bits,
    /// The values of the first held keys, in order. The remaining ones must be requested again.
    pub values: VariableList<Value, U256>,
    /// The closest nodes to the keys that are not held.
    pub closer: CloserNodes,
}

impl Found {
    /// The size of the response for `key_count` keys, without values or ENRs.
    pub const fn base(key_count: usize) -> usize {
        1 + 3 * OFFSET + (key_count / 8 + 1) + (3 + OFFSET)
    }
}
