//! Lets a second link share a host's transport with its node, at no cost in bytes.

use std::sync::Arc;

use futures::future::BoxFuture;
use strew_wire::{
    AdvertiseError, Entry, Inbound, Peer, Protocol, Transport, TransportError, packet::VERSION,
};

/// Replaces the version byte in the frames of the second link.
const MARK: u8 = 0xfe;

pub(super) struct MarkedTransport(pub(super) Arc<dyn Transport>);

/// Restores the version byte of `inbound`, and returns whether it was `MARK`.
pub(super) fn restore_version_byte(inbound: &mut Inbound) -> bool {
    let mark = inbound.body.first_mut().filter(|first| **first == MARK);
    mark.map(|first| *first = VERSION).is_some()
}

impl Transport for MarkedTransport {
    fn local(&self) -> Peer {
        self.0.local()
    }

    fn advertise(&self, _: Entry) -> Result<(), AdvertiseError> {
        Ok(())
    }

    fn request(
        &self,
        to: &Peer,
        protocol: Protocol,
        mut body: Vec<u8>,
    ) -> BoxFuture<'static, Result<Vec<u8>, TransportError>> {
        body[0] = MARK;
        self.0.request(to, protocol, body)
    }
}
