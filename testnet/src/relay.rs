//! Passes real datagrams through the link model, without root and without touching discv5.
//!
//! Each node's ENR advertises a socket of the relay. A datagram that arrives there is sent from the
//! *sender's* advertised socket to the receiver's real one, so both nodes see the expected
//! addresses.

use std::{collections::HashMap, io, net::SocketAddr, sync::Arc};

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use strew::NodeId;
use strew_sim::{Conditions, InFlight, LinkModel};
use strew_wire::{PROBE_TIMEOUT, clock};
use tokio::{
    net::UdpSocket,
    sync::Notify,
    task::JoinSet,
    time::{timeout, timeout_at},
};

/// Large enough to detect an oversized datagram.
const BUFFER_SIZE: usize = 2048;

pub(crate) struct Relay {
    state: Arc<Mutex<State>>,
    /// Signals a datagram that is due before all others.
    wake: Arc<Notify>,
    tasks: Mutex<JoinSet<()>>,
}

struct State {
    links: LinkModel,
    /// The index of each node in `links` and its advertised socket, by its real address.
    relay_sockets: HashMap<SocketAddr, (usize, Arc<UdpSocket>)>,
    in_flight: InFlight<Datagram>,
}

struct Datagram {
    from: Arc<UdpSocket>,
    to: SocketAddr,
    payload: Vec<u8>,
}

impl Relay {
    pub(crate) fn new(seed: u64) -> Self {
        let (relay_sockets, in_flight) = Default::default();
        let state =
            State { links: LinkModel::new(seed, Conditions::default()), relay_sockets, in_flight };
        let (state, wake) = (Arc::new(Mutex::new(state)), Arc::new(Notify::new()));
        let mut tasks = JoinSet::new();
        tasks.spawn(deliver_datagrams(state.clone(), wake.clone()));
        Self { state, wake, tasks: Mutex::new(tasks) }
    }

    /// Forwards datagrams from `relay_socket` to the node at `real_address`.
    pub(crate) fn add_node(&self, id: NodeId, relay_socket: UdpSocket, real_address: SocketAddr) {
        let (socket, state, wake) = (Arc::new(relay_socket), self.state.clone(), self.wake.clone());
        let index = state.lock().links.add_node(id);
        state.lock().relay_sockets.insert(real_address, (index, socket.clone()));
        self.tasks.lock().spawn(async move {
            let mut buffer = [0; BUFFER_SIZE];
            while let Ok((len, sender)) = socket.recv_from(&mut buffer).await {
                let State { links, relay_sockets, in_flight } = &mut *state.lock();
                let Some((sender_index, from)) = relay_sockets.get(&sender).cloned() else {
                    if links.admits_new_port(None, index, clock::now()) {
                        let exchange = forward_probe(
                            socket.clone(),
                            buffer[..len].to_vec(),
                            sender,
                            real_address,
                        );
                        tokio::spawn(timeout(PROBE_TIMEOUT, exchange));
                    }
                    continue;
                };
                let datagram = Datagram { from, to: real_address, payload: buffer[..len].to_vec() };
                let previous_timeout = in_flight.poll_timeout();
                in_flight.send_datagram(links, (sender_index, index), len, datagram, clock::now());
                if in_flight.poll_timeout() != previous_timeout {
                    wake.notify_one();
                }
            }
        });
    }

    pub(crate) fn lock_links(&self) -> MappedMutexGuard<'_, LinkModel> {
        MutexGuard::map(self.state.lock(), |state| &mut state.links)
    }
}

/// Passes a datagram from a socket that is no node's to the node at `to`, and its response back. The
/// relay cannot tell its sender, so it has no delay.
async fn forward_probe(
    relay_socket: Arc<UdpSocket>,
    payload: Vec<u8>,
    from: SocketAddr,
    to: SocketAddr,
) -> io::Result<usize> {
    let (socket, mut buffer) = (UdpSocket::bind((to.ip(), 0)).await?, [0; BUFFER_SIZE]);
    socket.send_to(&payload, to).await?;
    let len = socket.recv(&mut buffer).await?;
    relay_socket.send_to(&buffer[..len], from).await
}

async fn deliver_datagrams(state: Arc<Mutex<State>>, wake: Arc<Notify>) {
    loop {
        let timeout = state.lock().in_flight.poll_timeout();
        match timeout {
            Some(time) if time <= clock::now() => {
                let datagram = {
                    let State { links, in_flight, .. } = &mut *state.lock();
                    in_flight.handle_next_event(links)
                };
                if let Some(Datagram { from, to, payload }) = datagram {
                    // A datagram that cannot be sent is lost, as on any network.
                    _ = from.send_to(&payload, to).await;
                }
            }
            Some(time) => _ = timeout_at(time.into(), wake.notified()).await,
            None => wake.notified().await,
        }
    }
}
