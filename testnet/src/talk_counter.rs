//! Counts the traffic of a real discv5 service at its [`Transport`], without a relay.
//!
//! It sees TALK requests, their responses, and the first handshake of each pair of nodes. Only the
//! relay also sees discv5's own PING and FINDNODE, and repeated handshakes.

use std::{io, net::SocketAddr, sync::Arc};

use foldhash::{HashMap, HashSet};
use futures::{FutureExt, TryFutureExt, future::BoxFuture};
use parking_lot::Mutex;
use strew_sim::{HANDSHAKE_PREAMBLE_SIZES, NodeTraffic, Traffic};
use strew_wire::{
    AdvertiseError, Entry, Key, NodeId, Peer, Protocol, Transport, TransportError,
    budget::{self, OVERHEAD},
    packet::VERSION,
};

/// The pairs of nodes that have made a handshake, the lower id first.
pub(crate) type SessionRegistry = Mutex<HashSet<(NodeId, NodeId)>>;

/// The exchanges that one service has started.
#[derive(Default)]
pub(crate) struct TalkCounts {
    /// The traffic of its strew node. `other_traffic` is that of a baseline or of the floor.
    pub(crate) node_traffic: Traffic,
    pub(crate) other_traffic: Traffic,
    /// The bytes of all exchanges, by direction.
    pub(crate) directions: NodeTraffic,
    /// The bytes of its strew node's exchanges with each peer that it has contacted.
    pub(crate) by_peer: HashMap<NodeId, NodeTraffic>,
}

pub(crate) struct CountingTransport<T> {
    pub(crate) inner: T,
    pub(crate) counts: Arc<Mutex<TalkCounts>>,
    pub(crate) sessions: Arc<SessionRegistry>,
}

/// Whether a request was sent by a strew node. Baselines and the floor use other first bytes.
pub(crate) fn is_node_request(protocol: Protocol, body: &[u8]) -> bool {
    protocol == Protocol::Utp || body.first() == Some(&VERSION)
}

impl TalkCounts {
    fn get_traffic(&mut self, is_node_request: bool) -> &mut Traffic {
        if is_node_request { &mut self.node_traffic } else { &mut self.other_traffic }
    }

    fn add_sent(&mut self, peer: NodeId, is_node_request: bool, size: usize) {
        self.get_traffic(is_node_request).add_datagram(size);
        self.directions.sent_bytes += size as u64;
        self.by_peer.entry(peer).or_default().sent_bytes +=
            size as u64 * u64::from(is_node_request);
    }

    fn add_received(&mut self, peer: NodeId, is_node_request: bool, size: usize) {
        self.get_traffic(is_node_request).add_datagram(size);
        self.directions.received_bytes += size as u64;
        self.by_peer.entry(peer).or_default().received_bytes +=
            size as u64 * u64::from(is_node_request);
    }
}

impl<T: Transport> Transport for CountingTransport<T> {
    fn local(&self) -> Peer {
        self.inner.local()
    }

    fn advertise(&self, entry: Entry) -> Result<(), AdvertiseError> {
        self.inner.advertise(entry)
    }

    fn request(
        &self,
        to: &Peer,
        protocol: Protocol,
        body: Vec<u8>,
    ) -> BoxFuture<'static, Result<Vec<u8>, TransportError>> {
        let peer = *to.id();
        let (is_node, mut size) = (is_node_request(protocol, &body), OVERHEAD.0 + body.len());
        {
            let mut counts = self.counts.lock();
            if !counts.by_peer.contains_key(&peer)
                && let local = self.local()
                && self.sessions.lock().insert((*local.id().min(to.id()), *local.id().max(to.id())))
            {
                let [random_size, challenge_size] = HANDSHAKE_PREAMBLE_SIZES;
                counts.add_sent(peer, is_node, random_size);
                counts.add_received(peer, is_node, challenge_size);
                size +=
                    budget::TALK_REQ - budget::compute_handshake_body_limit(local.record().len());
            }
            counts.add_sent(peer, is_node, size);
            counts.get_traffic(is_node).requests += 1;
        }
        let counts = self.counts.clone();
        let count_response = move |body: &Vec<u8>| {
            counts.lock().add_received(peer, is_node, OVERHEAD.1 + body.len())
        };
        self.inner.request(to, protocol, body).inspect_ok(count_response).boxed()
    }

    fn withdraw_entry(&self) -> Result<(), AdvertiseError> {
        self.inner.withdraw_entry()
    }

    fn set_address(&self, address: SocketAddr) {
        self.inner.set_address(address);
    }

    fn probe_address(
        &self,
        to: NodeId,
        address: SocketAddr,
    ) -> BoxFuture<'static, io::Result<bool>> {
        self.inner.probe_address(to, address)
    }

    fn reaches(&self, peer: &Peer) -> bool {
        self.inner.reaches(peer)
    }

    fn table(&self, is_selected: &dyn Fn(&NodeId, u64) -> bool) -> Vec<(Peer, bool)> {
        self.inner.table(is_selected)
    }

    fn discover(&self, target: Key, network: u32) -> BoxFuture<'static, Vec<Peer>> {
        self.inner.discover(target, network)
    }
}

pub(crate) fn sum_traffic(parts: impl Iterator<Item = Traffic>) -> Traffic {
    parts.fold(Traffic::default(), |sum, part| Traffic {
        requests: sum.requests + part.requests,
        datagrams: sum.datagrams + part.datagrams,
        bytes: sum.bytes + part.bytes,
        largest: sum.largest.max(part.largest),
    })
}
