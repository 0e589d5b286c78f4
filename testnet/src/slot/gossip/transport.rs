//! A libp2p transport whose substreams are those of a [`StreamNetwork`].

use std::{
    future::{Ready, ready},
    io,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use futures::{AsyncRead, AsyncWrite};
use libp2p_core::{
    Multiaddr, PeerId, StreamMuxer, Transport,
    multiaddr::Protocol,
    muxing::{StreamMuxerBox, StreamMuxerEvent},
    transport::{DialOpts, ListenerId, TransportError, TransportEvent},
};
use parking_lot::Mutex;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::streams::{PipeId, StreamNetwork};

pub(super) type SharedNetwork = Arc<Mutex<StreamNetwork>>;
type Connection = (PeerId, StreamMuxerBox);

/// A peer, which is dialled at `/memory/` and its index.
struct Listener {
    id: PeerId,
    host: usize,
    connections: UnboundedSender<Connection>,
}

pub(super) struct ModelTransport {
    network: SharedNetwork,
    listeners: Arc<[Listener]>,
    index: usize,
    listener_id: Option<ListenerId>,
    connections: UnboundedReceiver<Connection>,
}

struct Muxer {
    network: SharedNetwork,
    path: (usize, usize),
    inbound: UnboundedReceiver<Substream>,
    outbound: UnboundedSender<Substream>,
}

struct Substream {
    network: SharedNetwork,
    read_pipe: PipeId,
    write_pipe: PipeId,
}

pub(super) fn build_address(index: usize) -> Multiaddr {
    Protocol::Memory(index as u64).into()
}

impl ModelTransport {
    /// Creates one peer on each of `hosts`, which can dial all others.
    pub(super) fn create_peers(
        network: &SharedNetwork,
        hosts: impl Iterator<Item = usize>,
    ) -> Vec<Self> {
        let create_listener = |host| {
            let (connections, receiver) = unbounded_channel();
            (Listener { id: PeerId::random(), host, connections }, receiver)
        };
        let (listeners, receivers): (Vec<_>, Vec<_>) = hosts.map(create_listener).unzip();
        let listeners = Arc::<[Listener]>::from(listeners);
        let create_peer = |(index, connections)| Self {
            network: network.clone(),
            listeners: listeners.clone(),
            index,
            listener_id: None,
            connections,
        };
        receivers.into_iter().enumerate().map(create_peer).collect()
    }

    pub(super) fn get_peer_id(&self) -> PeerId {
        self.listeners[self.index].id
    }
}

impl Transport for ModelTransport {
    type Dial = Ready<io::Result<Connection>>;
    type Error = io::Error;
    type ListenerUpgrade = Self::Dial;
    type Output = Connection;

    fn listen_on(&mut self, id: ListenerId, _: Multiaddr) -> Result<(), TransportError<io::Error>> {
        self.listener_id = Some(id);
        Ok(())
    }

    fn remove_listener(&mut self, id: ListenerId) -> bool {
        self.listener_id.take_if(|own| *own == id).is_some()
    }

    fn dial(
        &mut self,
        address: Multiaddr,
        _: DialOpts,
    ) -> Result<Self::Dial, TransportError<io::Error>> {
        let Some(Protocol::Memory(index)) = address.iter().next() else {
            return Err(TransportError::MultiaddrNotSupported(address));
        };
        let (local, remote) = (&self.listeners[self.index], &self.listeners[index as usize]);
        let ((to_remote, from_local), (to_local, from_remote)) =
            (unbounded_channel(), unbounded_channel());
        let create_muxer = |path, inbound, outbound| {
            StreamMuxerBox::new(Muxer { network: self.network.clone(), path, inbound, outbound })
        };
        _ = remote
            .connections
            .send((local.id, create_muxer((remote.host, local.host), from_local, to_local)));
        Ok(ready(Ok((remote.id, create_muxer((local.host, remote.host), from_remote, to_remote)))))
    }

    fn poll(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<TransportEvent<Self::Dial, io::Error>> {
        let connection = ready!(self.connections.poll_recv(cx));
        let Some((connection, listener_id)) = connection.zip(self.listener_id) else {
            return Poll::Pending;
        };
        Poll::Ready(TransportEvent::Incoming {
            listener_id,
            upgrade: ready(Ok(connection)),
            local_addr: build_address(self.index),
            send_back_addr: Multiaddr::empty(),
        })
    }
}

impl StreamMuxer for Muxer {
    type Error = io::Error;
    type Substream = Substream;

    fn poll_inbound(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<Substream>> {
        self.inbound.poll_recv(cx).map(|stream| stream.ok_or(io::ErrorKind::ConnectionReset.into()))
    }

    fn poll_outbound(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<Substream>> {
        let (from, to) = self.path;
        let [forward, backward] =
            [(from, to), (to, from)].map(|path| self.network.lock().open_pipe(path));
        let create_stream = |read_pipe, write_pipe| Substream {
            network: self.network.clone(),
            read_pipe,
            write_pipe,
        };
        _ = self.outbound.send(create_stream(forward, backward));
        Poll::Ready(Ok(create_stream(backward, forward)))
    }

    fn poll_close(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<StreamMuxerEvent>> {
        Poll::Pending
    }
}

impl AsyncRead for Substream {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        let size = self.network.lock().poll_read(self.read_pipe, buffer, cx.waker());
        size.map_or(Poll::Pending, |size| Poll::Ready(Ok(size)))
    }
}

impl AsyncWrite for Substream {
    fn poll_write(
        self: Pin<&mut Self>,
        _: &mut Context<'_>,
        buffer: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.network.lock().write_bytes(self.write_pipe, buffer);
        Poll::Ready(Ok(buffer.len()))
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let is_sent = self.network.lock().poll_flush(self.write_pipe, cx.waker());
        if is_sent { Poll::Ready(Ok(())) } else { Poll::Pending }
    }

    fn poll_close(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_flush(cx)
    }
}
