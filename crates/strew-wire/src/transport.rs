//! The interface that strew requires of a discv5 service, independent of the discv5 version.

use std::{fmt, io, net::SocketAddr};

use futures::{FutureExt, future::BoxFuture};

use crate::{
    address::Family,
    budget::PROTOCOL_ID_LEN,
    id::{Key, NodeId},
    peer::{Entry, Peer},
};

/// A TALK protocol that strew owns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Protocol {
    /// Frames of requests and responses.
    Frames,
    /// uTP packets. Not Portal's `utp`: two sockets on one id reset each other's streams.
    Utp,
}

impl Protocol {
    /// The protocol id on the wire.
    pub const fn id(self) -> &'static [u8; PROTOCOL_ID_LEN] {
        match self {
            Self::Frames => b"stw",
            Self::Utp => b"stu",
        }
    }

    /// The protocol with this id, if it is one of strew's.
    pub fn from_id(id: &[u8]) -> Option<Self> {
        [Self::Frames, Self::Utp].into_iter().find(|protocol| protocol.id() == id)
    }
}

/// Why a TALK_REQ got no TALK_RESP. The request may still have been delivered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum TransportError {
    /// No response arrived before the timeout.
    #[error("timed out")]
    Timeout,
    /// The session was reset, for example because the peer lost its session keys.
    #[error("the session was reset")]
    Reset,
    /// The peer has no address that the transport can send to.
    #[error("no usable address")]
    Unreachable,
    /// The local discv5 service is not running.
    #[error("the transport has stopped")]
    Stopped,
}

/// Why the local ENR could not be updated.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum AdvertiseError {
    /// The ENR would exceed 300 bytes.
    #[error("the ENR has no room for the 14 bytes of the strew entry")]
    NoRoom,
    /// The host could not sign a new ENR.
    #[error("cannot update the ENR: {0}")]
    Unsigned(String),
}

/// Sends TALK requests on behalf of strew.
///
/// An implementation needs no retries, deadlines or flow control: the [`Link`](crate::Link) has
/// them. Incoming requests go to [`Link::receive`](crate::Link::receive).
pub trait Transport: Send + Sync + 'static {
    /// Returns the current local ENR.
    fn local(&self) -> Peer;

    /// Inserts [`Entry::encode`] into the local ENR under [`Entry::KEY`].
    fn advertise(&self, entry: Entry) -> Result<(), AdvertiseError>;

    /// Replaces the entry with an empty string, when the node is found to be unreachable. By default
    /// the entry stays, and peers learn from the node's refusals that it is a client.
    fn withdraw_entry(&self) -> Result<(), AdvertiseError> {
        Ok(())
    }

    /// Sets the UDP address of its family in the local ENR. By default that is left to the host.
    fn set_address(&self, address: SocketAddr) {
        let _ = address;
    }

    /// Adds a discv5 node, which need not be a participant, to the routing table. By default the
    /// transport has none.
    fn add_bootnode(&self, peer: &Peer) {
        let _ = peer;
    }

    /// Resolves once the updates of the local ENR and the routing table so far have taken effect. By
    /// default they do so at once.
    fn flush_updates(&self) -> BoxFuture<'static, ()> {
        async {}.boxed()
    }

    /// Releases the discv5 service, when the node is shut down.
    fn close(&self) {}

    /// Sends one TALK_REQ to a verified peer, and returns the body of its TALK_RESP.
    fn request(
        &self,
        to: &Peer,
        protocol: Protocol,
        body: Vec<u8>,
    ) -> BoxFuture<'static, Result<Vec<u8>, TransportError>>;

    /// As [`Self::request`], to one of the two addresses of a peer that has both families. By
    /// default the transport selects the address itself.
    fn send_request_to(
        &self,
        to: &Peer,
        address: SocketAddr,
        protocol: Protocol,
        body: Vec<u8>,
    ) -> BoxFuture<'static, Result<Vec<u8>, TransportError>> {
        let _ = address;
        self.request(to, protocol, body)
    }

    /// Returns whether the discv5 node `to` responds at `address` to a packet from a new UDP port.
    /// A real transport calls [`send_probe`](crate::send_probe). By default the node tests no addresses.
    fn probe_address(
        &self,
        to: NodeId,
        address: SocketAddr,
    ) -> BoxFuture<'static, io::Result<bool>> {
        let _ = (to, address);
        async { Err(io::ErrorKind::Unsupported.into()) }.boxed()
    }

    /// Whether the transport has a socket of `family`. By default it has those of the local ENR, or
    /// IPv4 if that has no address.
    fn supports_family(&self, family: Family) -> bool {
        self.local().implies_socket(family)
    }

    /// Whether the peer has an address of a family that the transport can send to.
    fn reaches(&self, peer: &Peer) -> bool {
        peer.udp4().is_some() || peer.udp6().is_some()
    }

    /// Returns the participants in the host's routing table whose id and sequence number satisfy
    /// `predicate`, each with the host's liveness status.
    fn table(&self, predicate: &dyn Fn(&NodeId, u64) -> bool) -> Vec<(Peer, bool)> {
        let _ = predicate;
        Vec::new()
    }

    /// Searches the host's network for participants of `network` around `target`.
    fn discover(&self, target: Key, network: u32) -> BoxFuture<'static, Vec<Peer>> {
        let _ = (target, network);
        async { Vec::new() }.boxed()
    }
}

/// Sends the TALK_RESP to one request.
pub(crate) type Responder = Box<dyn FnOnce(Vec<u8>) + Send>;

/// An inbound TALK_REQ.
pub struct Inbound {
    /// The sender's node id.
    pub from: NodeId,
    /// The TALK protocol.
    pub protocol: Protocol,
    /// The request body.
    pub body: Vec<u8>,
    pub(crate) respond: Responder,
}

impl Inbound {
    /// Wraps a request. `respond` sends its TALK_RESP, and must not block.
    pub fn new(
        from: NodeId,
        protocol: Protocol,
        body: Vec<u8>,
        respond: impl FnOnce(Vec<u8>) + Send + 'static,
    ) -> Self {
        Self { from, protocol, body, respond: Box::new(respond) }
    }

    /// Sends `body` as the TALK_RESP, bypassing the link.
    pub fn respond(self, body: Vec<u8>) {
        (self.respond)(body);
    }
}

impl fmt::Debug for Inbound {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Inbound({:?}, {} bytes from {:?})", self.protocol, self.body.len(), self.from)
    }
}
