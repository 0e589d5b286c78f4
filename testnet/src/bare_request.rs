//! The requests of the floor measurement, which a host acknowledges without its node.

/// The first byte of a bare request. It is not a frame version, so a host can respond without its
/// node.
pub(crate) const BARE_MARKER: u8 = 0;
pub(crate) const BARE_RESPONSE: [u8; 1] = [1];

pub(crate) fn is_bare_request(body: &[u8]) -> bool {
    body.first() == Some(&BARE_MARKER)
}
