//! Size limits of packets and messages, in bytes.
//!
//! discv5 sends an oversized packet without an error; the receiver then fails to decrypt it and
//! both sides lose their session. Every size here therefore derives from the datagram limit.

/// The largest datagram that discv5 receives without truncation.
pub const DATAGRAM: usize = 1280;

/// The length of strew's TALK protocol ids.
pub(crate) const PROTOCOL_ID_LEN: usize = 3;

/// Masking IV, static header, source id and GCM tag.
const ENVELOPE_OVERHEAD: usize = 16 + 23 + 32 + 16;

/// Message type, RLP list header, request id and the RLP header of the body.
const TALK_OVERHEAD: usize = 1 + 3 + 9 + 3;

/// Two size bytes, id signature and ephemeral key. Excludes the sender's ENR.
const HANDSHAKE_OVERHEAD: usize = 2 + 64 + 33;

/// The largest TALK_RESP body.
pub const TALK_RESP: usize = DATAGRAM - ENVELOPE_OVERHEAD - TALK_OVERHEAD;

/// The largest TALK_REQ body on an open connection.
pub const TALK_REQ: usize = TALK_RESP - 1 - PROTOCOL_ID_LEN;

/// The largest TALK_REQ body that fits in a handshake packet with an ENR of `enr_len` bytes.
pub const fn compute_handshake_body_limit(enr_len: usize) -> usize {
    TALK_REQ - HANDSHAKE_OVERHEAD - enr_len
}

/// Version, selector, exchange id, index, total and the offset of the chunk.
pub(crate) const REQUEST_HEADER_LEN: usize = 1 + 1 + 4 + 2 + 2 + 4;

/// Selector, index, total and the offset of the chunk.
const REPLY_HEADER_LEN: usize = 1 + 2 + 2 + 4;

/// The maximum number of request bytes in one packet.
pub const REQUEST_CHUNK: usize = TALK_REQ - REQUEST_HEADER_LEN;

/// The size of a parity part. Its code needs an even size, and its header is one byte shorter.
pub const PARITY_CHUNK: usize = REQUEST_CHUNK + 1;

/// The maximum number of response bytes in one packet.
pub const RESPONSE_CHUNK: usize = TALK_RESP - REPLY_HEADER_LEN;

/// The maximum number of consecutive packets to one peer. discv5 has twice the throughput with
/// bursts as with single packets.
pub const RUN: usize = 16;

/// The largest ENR, by EIP-778.
pub const MAX_RECORD: usize = 300;

/// The largest value of a sample.
pub const MAX_VALUE: usize = 1 << 20;

/// The largest request or response: [`MAX_VALUE`] plus 16 KiB for the other fields.
pub const MAX_MESSAGE: usize = MAX_VALUE + (16 << 10);

/// Bytes that discv5 adds to a TALK_REQ body on an open connection, and to a TALK_RESP body.
pub const OVERHEAD: (usize, usize) = (DATAGRAM - TALK_REQ, DATAGRAM - TALK_RESP);

/// The bytes that a TALK_REQ and a TALK_RESP with these body sizes occupy on an IPv4 link.
pub(crate) const fn compute_link_bytes(request_len: usize, response_len: usize) -> [u32; 2] {
    const IP_AND_UDP_HEADERS: usize = 28;
    [
        (IP_AND_UDP_HEADERS + OVERHEAD.0 + request_len) as u32,
        (IP_AND_UDP_HEADERS + OVERHEAD.1 + response_len) as u32,
    ]
}
