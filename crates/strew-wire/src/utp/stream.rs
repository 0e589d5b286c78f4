//! One stream: a `utp-rs` connection with added resource limits.
//!
//! The library's `UtpSocket` and `UtpStream` are not used. The socket's task cannot be stopped, and
//! the stream allocates 1 MiB, reads without bound and busy-loops once its channel closes. The
//! library's `Connection` is a plain future, which ends when it is dropped.

use std::{panic::AssertUnwindSafe, pin::pin, time::Duration};

use bytes::Bytes;
use futures::{FutureExt, StreamExt, stream::FuturesUnordered};
use tokio::{
    sync::{mpsc, oneshot},
    time::{Instant, sleep, timeout},
};
use utp_rs::{
    cid::ConnectionId,
    conn::{Connection, ConnectionConfig},
    event::{SocketEvent, StreamEvent},
    packet::{Packet, PacketType},
    peer::ConnectionPeer,
};

use crate::{
    budget::{MAX_RECORD, compute_handshake_body_limit},
    dialer::Dialer,
    peer::Peer,
    transport::Protocol,
};

/// The TALK_RESP to a uTP packet reports whether its stream exists. A sender uses it to detect that
/// the receiver has completed or aborted, which `utp-rs` does not report reliably.
pub(super) const OPEN: [u8; 1] = [1];
pub(super) const CLOSED: [u8; 1] = [0];

/// Every packet must fit in a handshake packet.
const MAX_PACKET_SIZE: usize = compute_handshake_body_limit(MAX_RECORD);

/// The connection's buffer in each direction, and so its largest window.
const BUFFER_SIZE: usize = 32 << 10;

/// The maximum number of pending TALK_REQs. Further packets are dropped, as by a full queue.
const MAX_IN_FLIGHT: usize = 512;

/// A stream ends after this long without a packet, or after [`MAX_LIFETIME`] in total.
const IDLE_TIMEOUT: Duration = Duration::from_secs(3);
const MAX_LIFETIME: Duration = Duration::from_secs(60);

pub(super) enum Role {
    Send(Bytes),
    Receive(usize),
}

pub(super) struct Stream {
    pub(super) dialer: Dialer,
    pub(super) peer: Peer,
    /// The connection id in the SYN packet.
    pub(super) syn_connection_id: u16,
    pub(super) role: Role,
    pub(super) packets: mpsc::Receiver<Vec<u8>>,
}

/// A placeholder peer. Each connection has its own channels, so the library needs no peer id.
#[derive(Clone, Debug)]
struct Remote;

impl ConnectionPeer for Remote {
    type Id = ();

    fn id(&self) {}

    fn consolidate(first: Self, _: Self) -> Self {
        first
    }
}

impl Stream {
    /// Runs the stream. Returns the data if this is a receiver and it has read the expected length.
    pub(super) async fn run_transfer(self) -> Option<Bytes> {
        // `decode_allowed_packet` drops the packets that are known to make the library panic.
        // `catch_unwind` covers unknown cases.
        timeout(MAX_LIFETIME, AssertUnwindSafe(self.drive_connection()).catch_unwind())
            .await
            .ok()?
            .ok()?
    }

    async fn drive_connection(mut self) -> Option<Bytes> {
        let (syn_id, next_id) = (self.syn_connection_id, self.syn_connection_id + 1);
        let (len, (recv, send), syn) = match &self.role {
            Role::Send(response) => (response.len(), (syn_id, next_id), None),
            Role::Receive(len) => (
                *len,
                (next_id, syn_id),
                Some(timeout(IDLE_TIMEOUT, self.wait_for_syn()).await.ok()??),
            ),
        };
        let config = ConnectionConfig {
            max_packet_size: MAX_PACKET_SIZE as u16,
            initial_timeout: Duration::from_millis(500),
            ..ConnectionConfig::default()
        };
        let (on_connect, mut connected) = oneshot::channel();
        let (to_socket, mut outgoing) = mpsc::unbounded_channel();
        let (to_reader, mut reads) = mpsc::unbounded_channel();
        let (incoming, from_socket) = mpsc::unbounded_channel();
        let (writes, from_writer) = mpsc::unbounded_channel();
        let (_keep_open, shutdown) = oneshot::channel();
        let (id, remote) =
            (ConnectionId { send, recv, peer_id: () }, utp_rs::peer::Peer::new(Remote));
        let mut connection = Connection::<BUFFER_SIZE, _>::new(
            id, remote, config, syn, on_connect, to_socket, to_reader,
        );
        let mut connection = pin!(connection.event_loop(from_socket, from_writer, shutdown).fuse());

        // Bounds the library's queues. The factor is high because it shrinks packets to fit its
        // window.
        let mut remaining_packet_count = 64 + 64 * len / MAX_PACKET_SIZE;
        let (mut received, mut in_flight, mut idle_timer) =
            (Vec::new(), FuturesUnordered::new(), pin!(sleep(IDLE_TIMEOUT)));
        let (mut to_write, mut written) = (None, pin!(futures::future::Fuse::terminated()));
        if let Role::Send(response) = &self.role {
            to_write = Some(response.to_vec());
        }
        loop {
            tokio::select! {
                biased;
                _ = &mut connection => {}
                Some(event) = outgoing.recv() => match event {
                    SocketEvent::Outgoing((packet, _)) if in_flight.len() < MAX_IN_FLIGHT => {
                        in_flight.push(self.dialer.send_request(&self.peer, false, Protocol::Utp, packet.encode()));
                    }
                    SocketEvent::Outgoing(_) => {}
                    SocketEvent::Shutdown(_) if reads.is_empty() => return None,
                    SocketEvent::Shutdown(_) => {}
                },
                Some(response) = in_flight.next() => {
                    // A receiver must still process the packets that were sent before the sender
                    // closed.
                    if response.is_ok_and(|body| body == CLOSED) && matches!(self.role, Role::Send(_)) {
                        return None;
                    }
                }
                Some(data) = reads.recv() => {
                    // An empty read is a premature end of stream.
                    received.extend(data.ok().filter(|data| !data.is_empty())?);
                    if received.len() >= len {
                        return (received.len() == len).then(|| received.into());
                    }
                }
                _ = &mut connected, if to_write.is_some() => {
                    let (on_written, done) = oneshot::channel();
                    writes.send((to_write.take()?, on_written)).ok()?;
                    written.set(done.fuse());
                }
                // The library sends its FIN once its buffer has drained.
                _ = &mut written => incoming.send(StreamEvent::Shutdown).ok()?,
                Some(bytes) = self.packets.recv() => {
                    remaining_packet_count = remaining_packet_count.checked_sub(1)?;
                    if let Some(packet) = decode_allowed_packet(&self.role, &bytes) {
                        idle_timer.as_mut().reset(Instant::now() + IDLE_TIMEOUT);
                        incoming.send(StreamEvent::Incoming(packet)).ok()?;
                    }
                }
                () = &mut idle_timer => return None,
            }
        }
    }

    async fn wait_for_syn(&mut self) -> Option<Packet> {
        loop {
            let packet = decode_allowed_packet(&self.role, &self.packets.recv().await?);
            if let Some(syn) = packet.filter(|packet| packet.packet_type() == PacketType::Syn) {
                return Some(syn);
            }
        }
    }
}

/// Decodes a packet. Returns `None` unless the remote end of a one-way stream may send it to
/// `role`.
fn decode_allowed_packet(role: &Role, bytes: &[u8]) -> Option<Packet> {
    let packet = Packet::decode(bytes).ok()?;
    let is_allowed = match (role, packet.packet_type()) {
        (Role::Receive(_), PacketType::Data) => true,
        // A FIN with a payload makes the library panic once its buffer is full.
        (Role::Receive(_), PacketType::Syn | PacketType::Fin)
        | (Role::Send(_), PacketType::State)
        | (_, PacketType::Reset) => packet.payload().is_empty(),
        _ => false,
    };
    is_allowed.then_some(packet)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use rand::{RngExt, SeedableRng, rngs::StdRng};
    use utp_rs::packet::{PacketBuilder, SelectiveAck};

    use super::*;
    use crate::{
        peer::Entry,
        transport::{AdvertiseError, Transport, TransportError},
    };

    /// Passes the body of each request to a function, and responds with an empty body.
    struct CallbackTransport<F>(Peer, F);

    impl<F: Fn(Vec<u8>) + Send + Sync + 'static> Transport for CallbackTransport<F> {
        fn local(&self) -> Peer {
            self.0.clone()
        }

        fn advertise(&self, _: Entry) -> Result<(), AdvertiseError> {
            Ok(())
        }

        fn request(
            &self,
            _: &Peer,
            _: Protocol,
            body: Vec<u8>,
        ) -> futures::future::BoxFuture<'static, Result<Vec<u8>, TransportError>> {
            self.1(body);
            async { Ok(Vec::new()) }.boxed()
        }
    }

    /// Runs a stream without `catch_unwind` against a mock peer that replies to each packet with
    /// the output of `respond`.
    async fn run_with_mock_peer(
        role: Role,
        initial_packets: Vec<Packet>,
        respond: impl Fn(&Packet) -> Vec<Vec<u8>> + Send + Sync + 'static,
    ) -> Option<Bytes> {
        let peer = Peer::from_enr(enr::Enr::empty(&enr::CombinedKey::generate_ed25519()).unwrap());
        let (sender, packets) = mpsc::channel(1000);
        initial_packets.iter().for_each(|packet| sender.try_send(packet.encode()).unwrap());
        let transport = Arc::new(CallbackTransport(peer.clone(), move |body: Vec<u8>| {
            assert!(body.len() <= MAX_PACKET_SIZE);
            for packet in respond(&Packet::decode(&body).unwrap()) {
                _ = sender.try_send(packet);
            }
        }));
        let dialer = Dialer { transport, family: Default::default() };
        Stream { dialer, peer, syn_connection_id: 0, role, packets }.drive_connection().await
    }

    fn encode_packet(kind: PacketType, seq: u16, ack: u16, payload: usize) -> Vec<u8> {
        let mut bytes = PacketBuilder::new(kind, 1, 0, 1 << 20, seq).ack_num(ack).build().encode();
        bytes.resize(bytes.len() + payload, 7);
        bytes
    }

    /// Sends `script` to a receiver of `len` bytes after it has acknowledged the SYN.
    async fn receive_packets(len: usize, script: Vec<(PacketType, u16, usize)>) -> Option<usize> {
        let syn = PacketBuilder::new(PacketType::Syn, 0, 0, 1 << 20, 0).build();
        let script = parking_lot::Mutex::new(script);
        let respond = move |state: &Packet| {
            let ack = state.seq_num().wrapping_sub(1);
            script
                .lock()
                .drain(..)
                .map(|(kind, seq, len)| encode_packet(kind, seq, ack, len))
                .collect()
        };
        run_with_mock_peer(Role::Receive(len), vec![syn], respond)
            .await
            .map(|received| received.len())
    }

    #[tokio::test(start_paused = true)]
    async fn stream_yields_exact_length_or_fails() {
        use PacketType::{Data, Fin, Reset};
        assert_eq!(
            receive_packets(1000, vec![(Data, 2, 400), (Data, 2, 400), (Data, 1, 600)]).await,
            Some(1000)
        );
        assert_eq!(receive_packets(1000, vec![(Data, 1, 600), (Data, 2, 401)]).await, None);
        let start = Instant::now();
        assert_eq!(receive_packets(1000, vec![(Data, 1, 600), (Fin, 2, 0)]).await, None);
        assert_eq!(receive_packets(1000, vec![(Data, 1, 600), (Reset, 2, 0)]).await, None);
        assert!(start.elapsed() < IDLE_TIMEOUT);
        assert_eq!(receive_packets(1000, vec![(Data, 1, 600)]).await, None);
        assert!(start.elapsed() < 2 * IDLE_TIMEOUT);
    }

    #[tokio::test(start_paused = true)]
    async fn reordered_stream_handles_sequence_number_wraparound() {
        for syn_seq in u16::MAX - 8..=u16::MAX {
            let syn = PacketBuilder::new(PacketType::Syn, 0, 0, 1 << 20, syn_seq).build();
            let offsets = parking_lot::Mutex::new(vec![1, 3, 2, 2, 6, 5, 4, 9, 10, 7, 8]);
            let respond = move |state: &Packet| {
                let encode = |offset: u16| {
                    let (seq, ack) =
                        (syn_seq.wrapping_add(offset), state.seq_num().wrapping_sub(1));
                    [encode_packet(PacketType::Data, seq, ack, 0), vec![offset as u8; 100]].concat()
                };
                offsets.lock().drain(..).map(encode).collect()
            };
            let expected = Bytes::from_iter((1..=10).flat_map(|offset| [offset; 100]));
            let received = run_with_mock_peer(Role::Receive(1000), vec![syn], respond).await;
            assert!(received == Some(expected), "SYN {syn_seq}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn fin_with_payload_on_full_buffer_is_dropped() {
        let mut script: Vec<_> =
            (2..34).map(|seq| (PacketType::Data, seq, BUFFER_SIZE / 32)).collect();
        script.push((PacketType::Fin, 40, 1000));
        assert_eq!(receive_packets(100_000, script).await, None);
    }

    #[tokio::test(start_paused = true)]
    async fn stream_ends_at_inbound_packet_limit() {
        let (syn, start) =
            (PacketBuilder::new(PacketType::Syn, 0, 0, 1, 0).build(), Instant::now());
        let duplicate_syn = syn.encode();
        assert_eq!(
            run_with_mock_peer(Role::Receive(5000), vec![syn], move |_| vec![
                duplicate_syn.clone()
            ])
            .await,
            None
        );
        assert!(start.elapsed() < IDLE_TIMEOUT);
    }

    #[tokio::test(start_paused = true)]
    async fn random_packets_do_not_panic_sender_or_receiver() {
        use PacketType::{Data, Fin, State};
        for seed in 0..600 {
            let rng = parking_lot::Mutex::new(StdRng::seed_from_u64(seed));
            let respond = move |to: &Packet| {
                let rng = &mut *rng.lock();
                let mut add_jitter =
                    |n: u16| n.wrapping_add(rng.random_range(0..4)).wrapping_sub(2);
                let (seq, ack) =
                    (add_jitter(to.ack_num().wrapping_add(2)), add_jitter(to.seq_num()));
                let kind = [Data, Data, Data, State, State, State, Fin][rng.random_range(0..7)];
                let acked = (0..rng.random_range(1..99)).map(|_| rng.random()).collect();
                let selective = rng.random_bool(0.3).then(|| SelectiveAck::new(acked));
                let builder = PacketBuilder::new(kind, 1, rng.random(), rng.random(), seq);
                let builder =
                    builder.ack_num(ack).ts_diff_micros(rng.random()).selective_ack(selective);
                let mut random_packet = builder.build().encode();
                random_packet.resize(
                    random_packet.len() + usize::from(kind == Data) * rng.random_range(0..1100),
                    7,
                );
                let mut corrupted = random_packet.clone();
                corrupted[rng.random_range(0..2)] = rng.random_range(0..3);
                corrupted.truncate(rng.random_range(0..40));
                vec![random_packet, corrupted, encode_packet(State, to.ack_num(), to.seq_num(), 0)]
            };
            let syn = PacketBuilder::new(PacketType::Syn, 0, 0, 1 << 20, seed as u16 * 109).build();
            let role = if seed % 2 == 0 {
                Role::Receive(50_000)
            } else {
                Role::Send(vec![1; 50_000].into())
            };
            assert!(
                run_with_mock_peer(role, vec![syn], respond)
                    .await
                    .is_none_or(|received| received.len() == 50_000)
            );
        }
    }
}
