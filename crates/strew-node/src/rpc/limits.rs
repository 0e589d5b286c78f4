//! The size limits of requests and responses.

/// The maximum size of a request or response body.
pub(super) const MAX_BODY_SIZE: u32 = 64 << 20;

/// The maximum total size of the values from one `get`. In hex they fit in `MAX_BODY_SIZE`.
pub(super) const MAX_VALUE_BYTES: usize = 30 << 20;
