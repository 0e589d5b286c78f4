//! The [`Transport`] over a [`Discv5Service`].

use std::{fmt, io, net::SocketAddr, sync::Arc};

use futures::{FutureExt, future::BoxFuture};
use parking_lot::RwLock;

use super::interface::{Discv5Service, Discv5State, TalkResponse};
use crate::{
    address::Family,
    id::{Key, NodeId},
    peer::{Entry, Peer},
    probe::send_probe,
    transport::{AdvertiseError, Protocol, Transport, TransportError},
};

/// Sends through a running `Discv5`.
#[derive(Clone)]
pub struct Discv5Transport {
    /// `None` after [`Transport::close`].
    service: Arc<RwLock<Option<Arc<dyn Discv5Service>>>>,
    state: Discv5State,
}

impl Discv5Transport {
    /// Wraps the host's service.
    pub fn new(discv5: Arc<impl Discv5Service>) -> Self {
        Self { state: discv5.share_state(), service: Arc::new(RwLock::new(Some(discv5))) }
    }

    /// Converts `request` if its protocol is one of strew's, and otherwise returns it as the error.
    #[cfg(feature = "discv5")]
    #[expect(clippy::result_large_err, reason = "the host gets its own request back")]
    pub fn claim(request: discv5::TalkRequest) -> Result<crate::Inbound, discv5::TalkRequest> {
        super::releases::v0_12::claim_request(request)
    }

    fn call_service<T>(&self, call: impl FnOnce(&dyn Discv5Service) -> T) -> Option<T> {
        self.service.read().as_deref().map(call)
    }

    fn select_address(&self, peer: &Peer) -> Option<SocketAddr> {
        [Family::Ipv6, Family::Ipv4]
            .into_iter()
            .find_map(|family| peer.get_address(family).filter(|_| self.supports_family(family)))
    }

    fn insert_entry(&self, value: &[u8]) -> Result<(), AdvertiseError> {
        self.call_service(|service| service.insert_entry(value))
            .unwrap_or_else(|| Err(AdvertiseError::Unsigned(TransportError::Stopped.to_string())))
    }
}

impl Transport for Discv5Transport {
    fn local(&self) -> Peer {
        (self.state.read_local)()
    }

    fn advertise(&self, entry: Entry) -> Result<(), AdvertiseError> {
        // Inserting raises the sequence number even if nothing changes.
        if self.local().entry() == Some(entry) {
            return Ok(());
        }
        self.insert_entry(&entry.encode())
    }

    fn withdraw_entry(&self) -> Result<(), AdvertiseError> {
        self.local().entry().map_or(Ok(()), |_| self.insert_entry(&[]))
    }

    fn set_address(&self, address: SocketAddr) {
        self.call_service(|service| service.set_address(address));
    }

    fn add_bootnode(&self, peer: &Peer) {
        self.call_service(|service| service.add_bootnode(peer));
    }

    fn flush_updates(&self) -> BoxFuture<'static, ()> {
        self.call_service(Discv5Service::flush_calls).unwrap_or_else(|| async {}.boxed())
    }

    fn close(&self) {
        self.service.write().take();
    }

    fn request(&self, to: &Peer, protocol: Protocol, body: Vec<u8>) -> TalkResponse {
        match self.select_address(to) {
            Some(address) => self.send_request_to(to, address, protocol, body),
            None => async { Err(TransportError::Unreachable) }.boxed(),
        }
    }

    fn send_request_to(
        &self,
        to: &Peer,
        address: SocketAddr,
        protocol: Protocol,
        body: Vec<u8>,
    ) -> TalkResponse {
        self.call_service(|service| service.send_talk_request(to, address, protocol, body))
            .unwrap_or_else(|| async { Err(TransportError::Stopped) }.boxed())
    }

    fn probe_address(
        &self,
        to: NodeId,
        address: SocketAddr,
    ) -> BoxFuture<'static, io::Result<bool>> {
        send_probe(*self.local().id(), to, address).boxed()
    }

    fn supports_family(&self, family: Family) -> bool {
        match self.state.families {
            Some(families) => families[usize::from(family == Family::Ipv6)],
            None => self.local().implies_socket(family),
        }
    }

    fn reaches(&self, peer: &Peer) -> bool {
        self.select_address(peer).is_some()
    }

    fn table(&self, predicate: &dyn Fn(&NodeId, u64) -> bool) -> Vec<(Peer, bool)> {
        (self.state.read_table)(predicate)
    }

    fn discover(&self, target: Key, network: u32) -> BoxFuture<'static, Vec<Peer>> {
        self.call_service(|service| service.find_participants(target, network))
            .unwrap_or_else(|| async { Vec::new() }.boxed())
    }
}

impl fmt::Debug for Discv5Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Discv5Transport").field(&self.state).finish()
    }
}
