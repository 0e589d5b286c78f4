//! Tests whether a discv5 node receives packets from an address that it has never contacted.
//!
//! The probe is the first packet of a discv5 handshake, sent from a new socket. Only the node with
//! the destination id can unmask it, and that node responds with a WHOAREYOU that repeats its nonce.
//! A second `Discv5` cannot send it, because creating one clears the ban list of the process.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    time::Duration,
};

use aes::cipher::{KeyIvInit, StreamCipher};
use tokio::{net::UdpSocket, time::timeout};

use crate::{NodeId, budget::DATAGRAM};

/// The number of packets of a probe that gets no response, and the timeout of each.
pub const PROBE_ATTEMPTS: u32 = 3;
/// See [`PROBE_ATTEMPTS`]. A response to an earlier packet still counts.
pub const PROBE_TIMEOUT: Duration = Duration::from_millis(400);

/// The protocol id and the version that start a header.
const PROTOCOL: &[u8] = b"discv5\x00\x01";
const MESSAGE_FLAG: u8 = 0;
const WHOAREYOU_FLAG: u8 = 1;

const IV_LEN: usize = 16;
type Nonce = [u8; 12];

/// Returns whether the discv5 node `to` responds at `address` to a packet from a new UDP port. `from`
/// is the local id.
pub async fn send_probe(from: NodeId, to: NodeId, address: SocketAddr) -> io::Result<bool> {
    let any: IpAddr =
        if address.is_ipv6() { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
    let (socket, nonce) = (UdpSocket::bind((any, 0)).await?, rand::random());
    let (packet, mut buffer) = (build_packet(&from, &to, &nonce), [0; DATAGRAM]);
    for _ in 0..PROBE_ATTEMPTS {
        socket.send_to(&packet, address).await?;
        let receive_challenge = async {
            loop {
                let (len, source) = socket.recv_from(&mut buffer).await?;
                if source == address && is_challenge(&mut buffer[..len], &from, &nonce) {
                    return Ok(true);
                }
            }
        };
        if let Ok(result) = timeout(PROBE_TIMEOUT, receive_challenge).await {
            return result;
        }
    }
    Ok(false)
}

/// Builds an ordinary message packet whose ciphertext is random.
fn build_packet(from: &NodeId, to: &NodeId, nonce: &Nonce) -> Vec<u8> {
    let (iv, ciphertext): ([u8; IV_LEN], [u8; 32]) = rand::random();
    let auth_data_len = (from.0.len() as u16).to_be_bytes();
    let mut header = [PROTOCOL, &[MESSAGE_FLAG], nonce, &auth_data_len, &from.0].concat();
    apply_mask(to, &iv, &mut header);
    [&iv[..], &header, &ciphertext].concat()
}

fn is_challenge(packet: &mut [u8], local: &NodeId, nonce: &Nonce) -> bool {
    let Some((iv, header)) = packet.split_first_chunk_mut() else { return false };
    apply_mask(local, iv, header);
    header.starts_with(&[PROTOCOL, &[WHOAREYOU_FLAG], nonce].concat())
}

/// A header is masked with AES-CTR, under the first half of its receiver's id.
fn apply_mask(receiver: &NodeId, iv: &[u8; IV_LEN], header: &mut [u8]) {
    let key: [u8; 16] = std::array::from_fn(|index| receiver.0[index]);
    ctr::Ctr64BE::<aes::Aes128>::new(&key.into(), iv.into()).apply_keystream(header);
}
