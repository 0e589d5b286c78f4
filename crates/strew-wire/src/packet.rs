//! The body of one TALK_REQ ([`Frame`]) and of one TALK_RESP ([`Reply`]).
//!
//! A request and its response form an *exchange*, whose id the requester assigns. Each message is
//! split into indexed parts. discv5 allows one TALK_RESP per TALK_REQ, so the requester pushes the
//! parts of the request and pulls the parts of the response.

use std::time::Duration;

use ssz::{Decode, Encode};
use ssz_derive::{Decode, Encode};

use crate::{
    budget::{MAX_RECORD, PARITY_CHUNK, REQUEST_CHUNK, RESPONSE_CHUNK, TALK_REQ},
    octets::Octets,
};

/// The first byte of every frame. It is the protocol version that last changed the frames.
pub const VERSION: u8 = 1;

/// The body of a TALK_REQ.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
#[ssz(enum_behaviour = "union")]
pub enum Frame {
    /// A part of a request.
    Push(Push),
    /// Requests a part of a response.
    Pull(Pull),
    /// Requests the uTP stream that was offered.
    Open(Open),
    /// Replaces any one lost part of a request.
    Parity(Parity),
}

/// A part of a request. An empty request gets an empty response, and is used to open a session.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Push {
    /// The exchange id.
    pub id: u32,
    /// The zero-based index of this part.
    pub index: u16,
    /// The total number of parts.
    pub total: u16,
    /// The payload of this part.
    pub chunk: Octets<REQUEST_CHUNK>,
}

/// A Reed-Solomon recovery shard of the parts of a request.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Parity {
    /// The exchange id.
    pub id: u32,
    /// The size of the request in bytes.
    pub size: u16,
    /// The zero-based index among the parity parts.
    pub index: u8,
    /// The shard, which has exactly [`PARITY_CHUNK`] bytes.
    pub chunk: Octets<PARITY_CHUNK>,
}

impl Parity {
    /// The oldest protocol version that accepts this frame.
    pub const VERSION: u8 = 3;
}

/// Requests a part of a response.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Pull {
    /// The exchange id.
    pub id: u32,
    /// The index of the requested part.
    pub index: u16,
}

/// Requests the uTP stream that was offered.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Open {
    /// The exchange id.
    pub id: u32,
    /// The requester's ENR. The responder needs it to send uTP packets, and may not have it.
    pub record: Octets<MAX_RECORD>,
}

/// The body of a TALK_RESP.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
#[ssz(enum_behaviour = "union")]
pub enum Reply {
    /// The request is not served. Its encoding is the same in every version.
    Refused(Refusal),
    /// Acknowledges the part with this index of an incomplete request, or an `Open` frame.
    Received(u16),
    /// A fragment of a response, which is decodable only after reassembly.
    Slice(Part),
    /// One independently decodable message of a series.
    Series(Part),
    /// The response is offered as a uTP stream of this length in bytes.
    Stream(u32),
}

/// A part of a response.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Part {
    /// The zero-based index of this part.
    pub index: u16,
    /// The total number of parts.
    pub total: u16,
    /// The payload of this part.
    pub chunk: Octets<RESPONSE_CHUNK>,
}

/// Why a peer does not serve a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode, thiserror::Error)]
#[ssz(enum_behaviour = "union")]
pub enum Refusal {
    /// The version is unsupported. Contains the newest version that the peer supports.
    #[error("it speaks version {0} of the protocol")]
    Version(u8),
    /// The peer is overloaded. Contains the retry delay in milliseconds.
    #[error("it is busy for {0} ms")]
    Busy(u32),
    /// Any other reason.
    #[error("{0}")]
    Other(Reason),
}

/// A refusal that has no argument.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode, thiserror::Error)]
#[ssz(enum_behaviour = "tag")]
pub enum Reason {
    /// The frame or the request does not decode, or is inconsistent.
    #[error("the request is malformed")]
    Invalid,
    /// The peer's store has no capacity for any of the samples.
    #[error("its store is full")]
    Full,
    /// The peer has no validator for the sample kind.
    #[error("it does not take this kind of sample")]
    UnknownKind,
    /// The request exceeds [`MAX_MESSAGE`](crate::budget::MAX_MESSAGE).
    #[error("the request is too large")]
    TooLarge,
    /// The exchange id is unknown or has expired.
    #[error("it does not know the exchange")]
    UnknownExchange,
    /// The peer does not support this request type.
    #[error("it does not serve this request")]
    Unsupported,
    /// The holder has not proven its key, or its token is not the one that it was granted.
    #[error("the holder has not proven its key")]
    Unproven,
    /// The peer's host does not allow the sender to publish.
    #[error("it does not let the sender publish")]
    Denied,
}

impl Refusal {
    /// Creates a refusal that tells the sender to retry after `retry_delay`.
    pub fn busy(retry_delay: Duration) -> Self {
        Self::Busy(retry_delay.as_millis().try_into().unwrap_or(u32::MAX))
    }
}

impl From<Reason> for Refusal {
    fn from(reason: Reason) -> Self {
        Self::Other(reason)
    }
}

impl Frame {
    /// Encodes the frame as the version byte followed by SSZ.
    pub fn encode(&self) -> Vec<u8> {
        let mut body = Vec::with_capacity(1 + self.ssz_bytes_len());
        body.push(VERSION);
        self.ssz_append(&mut body);
        debug_assert!(body.len() <= TALK_REQ);
        body
    }

    /// Decodes a frame. The error is the refusal to send.
    pub fn decode(body: &[u8]) -> Result<Self, Refusal> {
        match body {
            [VERSION, frame @ ..] => Self::from_ssz_bytes(frame).or(Err(Reason::Invalid.into())),
            [_, ..] => Err(Refusal::Version(VERSION)),
            [] => Err(Reason::Invalid.into()),
        }
    }
}

impl Reply {
    /// Encodes the reply as SSZ.
    pub fn encode(&self) -> Vec<u8> {
        let mut body = Vec::with_capacity(self.ssz_bytes_len());
        self.ssz_append(&mut body);
        body
    }

    /// Decodes a reply. Returns `None` if `body` is malformed.
    pub fn decode(body: &[u8]) -> Option<Self> {
        // The derived decoder ignores trailing bytes after a `Reason`.
        Self::from_ssz_bytes(body).ok().filter(|reply| reply.ssz_bytes_len() == body.len())
    }
}
