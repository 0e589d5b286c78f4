//! SUBSCRIBE and DELIVER, with which holders push samples as they arrive.

use ssz_derive::{Decode, Encode};
use ssz_types::{
    VariableList,
    typenum::{U256, U16384},
};

use super::{
    OFFSET, Record, Value,
    list::Bits,
    routing::{CloserNodes, Hints},
};
use crate::id::{Key, Kind};

/// SUBSCRIBE: requests one DELIVER for each key, once the responder holds its sample.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Subscribe {
    /// The kind of the samples, by which a relay verifies them.
    pub kind: Kind,
    /// The number of closest nodes to return for each key.
    pub among: u16,
    /// The holder with this rank sends the value. The others only announce that they have it.
    /// It can also be [`Self::RELAY`] or [`Self::ANNOUNCE`].
    pub rank: u8,
    /// The duration of the subscription.
    pub seconds: u8,
    /// A relay accepts no key while it has this many keys to deliver. With 0 there is no limit.
    pub max_load: u16,
    /// The peers that the originator knows.
    pub hints: Hints,
    /// The ENR of the subscriber.
    pub record: Record,
    /// The keys.
    pub keys: VariableList<Key, U16384>,
}

impl Subscribe {
    /// The size of the request without keys, hints or the record.
    pub const BASE: usize = 1 + 1 + 2 + 1 + 1 + 2 + Hints::BASE + 2 * OFFSET;

    /// The `rank` that has any responder send the value, which it subscribes to itself if necessary.
    pub const RELAY: u8 = 255;

    /// The `rank` that has no holder send the value.
    pub const ANNOUNCE: u8 = 254;

    /// The oldest protocol version that serves this request.
    pub const VERSION: u8 = 3;
}

/// The response to SUBSCRIBE.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Subscribed {
    /// The keys whose subscriptions the responder has accepted.
    pub accepted: Bits,
    /// The closest nodes to all keys.
    pub closer: CloserNodes,
}

/// DELIVER: the samples of a subscription.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Deliver {
    /// The keys that the sender holds.
    pub keys: VariableList<Key, U256>,
    /// The values of the first keys, in order. The others can be requested with GET.
    pub values: VariableList<Value, U256>,
}
