//! Binds a UDP socket, and selects the address that the ENR starts with.

use std::{
    io,
    net::{IpAddr, SocketAddr},
};

use socket2::{Domain, Socket, Type};
use strew_wire::{AddressScope, Family, Peer};
use tokio::net::UdpSocket;

use super::config::{BindConfig, find_address};

/// The requested size. The system may grant less.
const RECEIVE_BUFFER_BYTES: usize = 4 << 20;

/// Returns the socket, its address and the size of its receive buffer.
pub(super) fn bind_socket(address: SocketAddr) -> io::Result<(UdpSocket, SocketAddr, usize)> {
    let socket = Socket::new(Domain::for_address(address), Type::DGRAM, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(true)?;
    }
    socket.set_recv_buffer_size(RECEIVE_BUFFER_BYTES)?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    let (buffer_size, socket) = (socket.recv_buffer_size()?, UdpSocket::from_std(socket.into())?);
    socket.local_addr().map(|bound| (socket, bound, buffer_size))
}

/// Selects the address that the ENR starts with, for the socket at `bound`.
pub(super) fn select_initial_address(bound: SocketAddr, bind: &BindConfig) -> Option<SocketAddr> {
    if let Some(address) = find_address(&bind.advertise, Family::of(bound)) {
        let port = if address.port() == 0 { bound.port() } else { address.port() };
        return Some(SocketAddr::new(address.ip(), port));
    }
    let local_ip = Some(bound.ip()).filter(|ip| !ip.is_unspecified());
    let local_ip = local_ip.or_else(|| find_route_source(&bind.bootnodes, bound));
    // Only a private address can be behind NAT.
    let is_usable = |(address, local_port): &(SocketAddr, u16)| {
        (Family::of(*address), *local_port) == (Family::of(bound), bound.port())
            && local_ip.is_none_or(|ip| AddressScope::of(ip) == AddressScope::Local)
    };
    let last_address = bind.last_address.filter(is_usable).map(|(address, _)| address);
    last_address.or(local_ip.map(|ip| SocketAddr::new(ip, bound.port())))
}

/// Returns the source address of the route to the first peer, unless NAT is likely to change it.
/// Connecting a UDP socket sends no packet.
fn find_route_source(peers: &[Peer], bound: SocketAddr) -> Option<IpAddr> {
    let peer = peers.iter().find_map(|peer| peer.get_address(Family::of(bound)))?;
    let socket = std::net::UdpSocket::bind((bound.ip(), 0)).ok()?;
    let source = socket.connect(peer).and_then(|()| socket.local_addr()).ok()?.ip();
    (AddressScope::of(source) >= AddressScope::of(peer.ip())).then_some(source)
}
