//! Selects the address at which a peer with both address families is dialled.

use std::{net::SocketAddr, sync::Arc};

use futures::future::BoxFuture;

use crate::{AddressScope, Family, Peer, Protocol, Transport, TransportError};

#[derive(Clone)]
pub(crate) struct Dialer {
    pub(crate) transport: Arc<dyn Transport>,
    /// The family that is dialled first.
    pub(crate) family: Family,
}

impl Dialer {
    /// With `prefers_fallback`, dials the other family if that is allowed.
    pub(crate) fn send_request(
        &self,
        to: &Peer,
        prefers_fallback: bool,
        protocol: Protocol,
        body: Vec<u8>,
    ) -> BoxFuture<'static, Result<Vec<u8>, TransportError>> {
        let (Some(first), Some(other)) =
            (to.get_address(self.family), to.get_address(self.family.get_other()))
        else {
            return self.transport.request(to, protocol, body);
        };
        let address =
            if prefers_fallback && self.allows_fallback(first, other) { other } else { first };
        self.transport.send_request_to(to, address, protocol, body)
    }

    /// Only the scope of `first` has been checked. So `other` must have the same scope, or a narrower
    /// one in which this node has an address too.
    fn allows_fallback(&self, first: SocketAddr, other: SocketAddr) -> bool {
        let (family, max_scope) = (Family::of(other), AddressScope::of_socket(first));
        let local = self.transport.local().get_address(family);
        let min_scope = local.map_or(max_scope, AddressScope::of_socket).min(max_scope);
        self.transport.supports_family(family)
            && (min_scope..=max_scope).contains(&AddressScope::of_socket(other))
    }
}
