//! What strew uses of a `Discv5` and its events, independent of the release.

use std::{fmt, net::SocketAddr, sync::Arc};

use futures::{FutureExt, future::BoxFuture};

use crate::{
    id::{Key, NodeId},
    peer::Peer,
    transport::{AdvertiseError, Inbound, Protocol, TransportError},
};

pub(super) type TalkResponse = BoxFuture<'static, Result<Vec<u8>, TransportError>>;

/// Selects rows of the routing table by node id and sequence number.
pub(super) type RowPredicate<'a> = &'a dyn Fn(&NodeId, u64) -> bool;

type ReadTable = dyn Fn(RowPredicate<'_>) -> Vec<(Peer, bool)> + Send + Sync;

/// The `Discv5` of a release whose feature is enabled. For any other discv5 implementation,
/// implement [`Transport`](crate::Transport).
pub trait Discv5Service: Send + Sync + 'static {
    /// Returns live views of the local ENR and the routing table.
    fn share_state(&self) -> Discv5State;

    /// Sets the value of the strew entry in the local ENR.
    fn insert_entry(&self, value: &[u8]) -> Result<(), AdvertiseError>;

    /// Sets the UDP address of its family in the local ENR.
    fn set_address(&self, address: SocketAddr);

    /// Adds `peer` to the routing table, if its bucket has room.
    fn add_bootnode(&self, peer: &Peer);

    /// Resolves once the calls so far have taken effect.
    fn flush_calls(&self) -> BoxFuture<'static, ()> {
        async {}.boxed()
    }

    /// Sends one TALK_REQ. Releases before 0.10 select the address themselves.
    fn send_talk_request(
        &self,
        to: &Peer,
        address: SocketAddr,
        protocol: Protocol,
        body: Vec<u8>,
    ) -> TalkResponse;

    /// Runs a lookup for participants of `network` around `target`.
    fn find_participants(&self, target: Key, network: u32) -> BoxFuture<'static, Vec<Peer>>;
}

/// The parts of a `Discv5` that can be read without a reference to it.
#[derive(Clone)]
pub struct Discv5State {
    pub(super) read_local: Arc<dyn Fn() -> Peer + Send + Sync>,
    pub(super) read_table: Arc<ReadTable>,
    /// Whether it has an IPv4 and an IPv6 socket. Releases before 0.10 do not report that.
    pub(super) families: Option<[bool; 2]>,
}

impl fmt::Debug for Discv5State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Discv5State").field("local", &(self.read_local)()).finish_non_exhaustive()
    }
}

/// The `Event` of a release whose feature is enabled.
pub trait Discv5Event: Sized {
    /// Converts a TALK_REQ of one of strew's protocols, and returns any other event as the error.
    fn claim_request(self) -> Result<Inbound, Self>;

    /// Returns the session whose handshake this event reports.
    fn get_session(&self) -> Option<Session>;

    /// Returns the ENR of an established session, if it matches the session's address.
    fn read_session_record(&self) -> Option<Peer>;
}

/// A session that a `Discv5` has established.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Session {
    /// The id of the peer.
    pub id: NodeId,
    /// The source address of its packets.
    pub address: SocketAddr,
    /// Whether its ENR has the key of the strew entry.
    pub has_entry: bool,
}
