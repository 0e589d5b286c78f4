//! The result of serving a request.

use bytes::Bytes;

/// A response, and its transfer mode if it exceeds one packet.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Response {
    /// One message of up to [`MAX_MESSAGE`](crate::budget::MAX_MESSAGE) bytes, sent in slices.
    Whole(Bytes),
    /// Messages of up to [`RESPONSE_CHUNK`](crate::budget::RESPONSE_CHUNK) bytes each.
    Series(Vec<Bytes>),
    /// One message as in `Whole`, sent over uTP where that is possible.
    Stream(Bytes),
}

impl Response {
    /// The total size of the messages in bytes.
    pub fn size(&self) -> usize {
        match self {
            Self::Whole(message) | Self::Stream(message) => message.len(),
            Self::Series(messages) => messages.iter().map(Bytes::len).sum(),
        }
    }

    /// The messages, of which only a series has several.
    pub fn into_messages(self) -> Vec<Bytes> {
        match self {
            Self::Whole(message) | Self::Stream(message) => vec![message],
            Self::Series(messages) => messages,
        }
    }
}
