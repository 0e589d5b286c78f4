//! uTP streams tunnelled in TALK_REQs, for `Response::Stream`.
//!
//! The responder connects and writes, and the requester reads the length given in the stream offer.
//! A packet reaches `utp-rs` only if it belongs to a stream that both sides have negotiated.

mod stream;

use std::{collections::hash_map::Entry, sync::Arc};

use bytes::Bytes;
use foldhash::HashMap;
use futures::{FutureExt, future::BoxFuture};
use parking_lot::Mutex;
use stream::{CLOSED, OPEN, Role, Stream};
use tokio::sync::mpsc;

use crate::{dialer::Dialer, id::NodeId, peer::Peer, transport::Inbound};

const MAX_STREAMS: usize = 256;
const MAX_STREAMS_PER_PEER: usize = 64;

/// The maximum number of queued packets per stream. uTP retransmits the dropped ones.
const BACKLOG_CAPACITY: usize = 512;

const SYN: u8 = 4;

/// The peer, and the connection id of its inbound packets.
type StreamId = (NodeId, u16);

#[derive(Clone)]
pub(crate) struct Tunnel {
    dialer: Dialer,
    is_enabled: bool,
    streams: Arc<Mutex<HashMap<StreamId, mpsc::Sender<Vec<u8>>>>>,
}

/// Removes a stream's entry from the tunnel when dropped.
struct Registration(Tunnel, StreamId);

impl Drop for Registration {
    fn drop(&mut self) {
        self.0.streams.lock().remove(&self.1);
    }
}

impl Tunnel {
    pub(crate) fn new(dialer: Dialer, is_enabled: bool) -> Self {
        Self { dialer, is_enabled, streams: Arc::default() }
    }

    pub(crate) fn count_streams(&self) -> usize {
        self.streams.lock().len()
    }

    /// Dispatches an inbound packet to its stream.
    pub(crate) fn handle_packet(&self, Inbound { from, body, respond, .. }: Inbound) {
        // A SYN carries its sender's receive id, which is its send id minus 1.
        let id = body.first_chunk().map(|&[kind, _, high, low]| {
            u16::from_be_bytes([high, low]).wrapping_add((kind >> 4 == SYN).into())
        });
        let stream = id.and_then(|id| self.streams.lock().get(&(from, id)).cloned());
        respond(if stream.is_some() { OPEN } else { CLOSED }.into());
        _ = stream.map(|stream| stream.try_send(body));
    }

    /// Streams `response` to `to`. Returns `None` if it must be sent in slices instead.
    pub(crate) fn send_stream(
        &self,
        to: Peer,
        exchange_id: u32,
        response: Bytes,
    ) -> Option<BoxFuture<'static, ()>> {
        // A duplicate `Open` frame does not start a second stream.
        if self.streams.lock().contains_key(&(*to.id(), derive_connection_id(exchange_id))) {
            return Some(async {}.boxed());
        }
        Some(self.open_stream(to, exchange_id, Role::Send(response))?.map(drop).boxed())
    }

    /// Receives a response of exactly `len` bytes; the future yields `None` on failure. Returns
    /// `None` if the response must be pulled in slices instead.
    pub(crate) fn receive_stream(
        &self,
        from: &Peer,
        exchange_id: u32,
        len: usize,
    ) -> Option<impl Future<Output = Option<Bytes>> + use<>> {
        self.open_stream(from.clone(), exchange_id, Role::Receive(len))
    }

    fn open_stream(
        &self,
        peer: Peer,
        exchange_id: u32,
        role: Role,
    ) -> Option<impl Future<Output = Option<Bytes>> + use<>> {
        // uTP does not observe a packet rate limit in either direction.
        let is_rate_limited = |peer: &Peer| peer.entry().is_some_and(|entry| entry.rate.is_some());
        if !self.is_enabled
            || is_rate_limited(&peer)
            || !self.dialer.transport.reaches(&peer)
            || !peer.verify()
        {
            return None;
        }
        let syn_connection_id = derive_connection_id(exchange_id);
        let id = (*peer.id(), syn_connection_id + u16::from(matches!(role, Role::Receive(_))));
        let (sender, packets) = mpsc::channel(BACKLOG_CAPACITY);
        let mut streams = self.streams.lock();
        let peer_stream_count = streams.keys().filter(|(other, _)| other == peer.id()).count();
        let has_capacity = streams.len() < MAX_STREAMS && peer_stream_count < MAX_STREAMS_PER_PEER;
        match streams.entry(id) {
            Entry::Vacant(slot) if has_capacity => slot.insert(sender),
            _ => return None,
        };
        let registration = Registration(self.clone(), id);
        let stream = Stream { dialer: self.dialer.clone(), peer, syn_connection_id, role, packets };
        Some(async move {
            let _registration = registration;
            stream.run_transfer().await
        })
    }
}

/// The id is even, so that the ids of streams in opposite directions never collide.
fn derive_connection_id(exchange_id: u32) -> u16 {
    (exchange_id as u16) << 1
}
