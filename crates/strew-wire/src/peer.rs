//! A participant, as its ENR describes it.

use std::{
    cell::RefCell,
    fmt,
    marker::PhantomData,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    num::NonZeroU16,
    rc::Rc,
    str::FromStr,
    sync::{Arc, OnceLock},
};

use alloy_rlp::{Decodable, Header};
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use enr::{CombinedKey, CombinedPublicKey, EnrKeyUnambiguous, ed25519_dalek, k256};
use foldhash::HashMap;

use crate::{
    address::{AddressScope, Family},
    budget::MAX_RECORD,
    id::{NodeId, normalize_input},
};

pub(crate) type Enr = enr::Enr<CombinedKey>;

/// The strew entry in a participant's ENR.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry {
    /// The newest protocol version that the participant supports.
    pub version: u8,
    /// The network id. Networks with different ids can share one discv5 network and remain
    /// isolated.
    pub network: u32,
    /// The address family on which every holder of that network is reachable.
    pub family: Family,
    /// The host's rate limit in packets per second per peer, if it has one.
    pub rate: Option<NonZeroU16>,
}

impl Entry {
    /// The ENR key of the entry.
    pub const KEY: &str = "strew";

    /// The newest protocol version that this crate supports.
    pub const VERSION: u8 = 3;

    /// The oldest protocol version whose entry states `family`.
    pub const FAMILY_VERSION: u8 = 3;

    /// The bit of the first byte that is set in an IPv6 network.
    const IPV6_FLAG: u8 = 0x80;

    /// Creates an entry with the current protocol version, IPv4 and no rate limit.
    pub fn new(network: u32) -> Self {
        Self { version: Self::VERSION, network, family: Family::Ipv4, rate: None }
    }

    /// Encodes the entry, which is stored under [`Self::KEY`] as an RLP string.
    pub fn encode(&self) -> [u8; 7] {
        let [a, b, c, d] = self.network.to_le_bytes();
        let [low, high] = self.rate.map_or(0, NonZeroU16::get).to_le_bytes();
        let flag = if self.family == Family::Ipv6 { Self::IPV6_FLAG } else { 0 };
        [self.version | flag, a, b, c, d, low, high]
    }

    /// Decodes an entry. Ignores trailing bytes, which later versions may append.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let [version, a, b, c, d, low, high] = *bytes.first_chunk()?;
        let rate = NonZeroU16::new(u16::from_le_bytes([low, high]));
        let family = if version & Self::IPV6_FLAG == 0 { Family::Ipv4 } else { Family::Ipv6 };
        let (version, network) = (version & !Self::IPV6_FLAG, u32::from_le_bytes([a, b, c, d]));
        Some(Self { version, network, family, rate })
    }

    #[cfg(feature = "releases")]
    pub(crate) fn decode_rlp(mut rlp: &[u8]) -> Option<Self> {
        Self::decode(Header::decode_bytes(&mut rlp, false).ok()?)
    }
}

/// An error from [`Peer::parse`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum RecordError {
    /// The record exceeds [`MAX_RECORD`] bytes.
    #[error("an ENR has at most {MAX_RECORD} bytes, this one has {0}")]
    TooLarge(usize),
    /// Not the RLP of an ENR.
    #[error("malformed ENR: {0}")]
    Malformed(#[from] alloy_rlp::Error),
    /// No public key that a node id could be derived from.
    #[error("the ENR has no valid public key")]
    NoKey,
}

/// A node's ENR and its parsed fields. Cheap to clone.
///
/// Verifying the signature costs ten times as much as parsing the record, and most received records
/// are never dialled. So a `Peer` is initially unverified, and [`Peer::verify`] checks the
/// signature on first use and caches the result.
#[derive(Clone)]
pub struct Peer(Arc<Record>);

struct Record {
    id: NodeId,
    fields: Fields,
    bytes: Box<[u8]>,
    key: OnceLock<Box<CombinedPublicKey>>,
    verified: OnceLock<Option<Enr>>,
    /// The record as a type of another release of `enr`.
    #[cfg(feature = "releases")]
    converted: OnceLock<Box<dyn std::any::Any + Send + Sync>>,
}

#[derive(Default)]
struct Fields {
    seq: u64,
    entry: Option<Entry>,
    ip4: Option<Ipv4Addr>,
    udp4: Option<u16>,
    ip6: Option<Ipv6Addr>,
    udp6: Option<u16>,
}

#[derive(Default)]
struct KeyBytes<'a> {
    secp256k1: Option<&'a [u8]>,
    ed25519: Option<&'a [u8]>,
}

impl Peer {
    /// Parses the RLP of an ENR, without verifying its signature.
    pub fn parse(bytes: &[u8]) -> Result<Self, RecordError> {
        CACHED_PEERS.with_borrow_mut(|cache| {
            if let Some(peer) = cache.as_ref().and_then(|peers| peers.get(bytes)) {
                return Ok(peer.clone());
            }
            let peer = Self::parse_uncached(bytes)?;
            if let Some(peers) = cache {
                peers.insert(bytes.into(), peer.clone());
            }
            Ok(peer)
        })
    }

    fn parse_uncached(bytes: &[u8]) -> Result<Self, RecordError> {
        let (fields, key) = parse_fields(bytes)?;
        let key = key.decode().ok_or(RecordError::NoKey)?;
        Ok(Self(Arc::new(Record {
            id: NodeId(enr::NodeId::from(key.clone()).raw()),
            fields,
            bytes: bytes.into(),
            key: Box::new(key).into(),
            verified: OnceLock::new(),
            #[cfg(feature = "releases")]
            converted: OnceLock::new(),
        })))
    }

    /// Wraps a record of `enr` 0.14, which was verified on construction.
    pub fn from_enr(enr: enr::Enr<CombinedKey>) -> Self {
        let bytes = alloy_rlp::encode(&enr);
        Self(Arc::new(Record {
            id: NodeId(enr.node_id().raw()),
            fields: parse_fields(&bytes).map(|(fields, _)| fields).unwrap_or_default(),
            bytes: bytes.into(),
            key: OnceLock::new(),
            verified: Some(enr).into(),
            #[cfg(feature = "releases")]
            converted: OnceLock::new(),
        }))
    }

    /// Whether the record's signature is valid.
    pub fn verify(&self) -> bool {
        self.enr().is_some()
    }

    /// The record as an `enr` 0.14 type, or `None` if its signature is invalid.
    pub fn enr(&self) -> Option<&enr::Enr<CombinedKey>> {
        self.0.verified.get_or_init(|| Enr::decode(&mut self.record()).ok()).as_ref()
    }

    /// The node's public key, or `None` if the record's signature is invalid.
    pub fn get_public_key(&self) -> Option<&CombinedPublicKey> {
        let enr = self.enr()?;
        Some(self.0.key.get_or_init(|| Box::new(enr.public_key())))
    }

    /// Returns the result of `convert`, and caches it if this is the first type that is requested.
    #[cfg(feature = "releases")]
    pub(crate) fn get_or_convert<T: Clone + Send + Sync + 'static>(
        &self,
        convert: impl Fn() -> T,
    ) -> T {
        let cached = self.0.converted.get_or_init(|| Box::new(convert()));
        cached.downcast_ref().cloned().unwrap_or_else(convert)
    }

    /// The node's id.
    #[inline]
    pub fn id(&self) -> &NodeId {
        &self.0.id
    }

    /// The sequence number of the record.
    #[inline]
    pub fn seq(&self) -> u64 {
        self.0.fields.seq
    }

    /// The strew entry, which only participants have.
    pub fn entry(&self) -> Option<Entry> {
        self.0.fields.entry
    }

    /// Whether the peer is a participant with at least this protocol version.
    pub fn supports_version(&self, version: u8) -> bool {
        self.entry().is_some_and(|entry| entry.version >= version)
    }

    /// Whether the peer supports this protocol version, and has no packet limit that forwarding values to
    /// other nodes would use up.
    pub fn can_forward(&self, version: u8) -> bool {
        self.entry().is_some_and(|entry| entry.version >= version && entry.rate.is_none())
    }

    /// The RLP of the record.
    #[inline]
    pub fn record(&self) -> &[u8] {
        &self.0.bytes
    }

    /// The advertised IPv4 address.
    pub fn udp4(&self) -> Option<SocketAddr> {
        Some((self.0.fields.ip4?, self.0.fields.udp4?).into())
    }

    /// The advertised IPv6 address.
    pub fn udp6(&self) -> Option<SocketAddr> {
        let ip = self.0.fields.ip6.filter(|ip| ip.to_ipv4_mapped().is_none())?;
        Some((ip, self.0.fields.udp6?).into())
    }

    /// The advertised address of `family`.
    pub fn get_address(&self, family: Family) -> Option<SocketAddr> {
        if family == Family::Ipv4 { self.udp4() } else { self.udp6() }
    }

    /// Whether the record has an address of `family`. One without any address implies IPv4.
    pub(crate) fn implies_socket(&self, family: Family) -> bool {
        self.get_address(family).is_some() || (family == Family::Ipv4 && self.udp6().is_none())
    }

    /// The advertised IPv4 and IPv6 addresses, where present.
    pub fn addresses(&self) -> impl Iterator<Item = SocketAddr> + Clone + use<> {
        self.udp4().into_iter().chain(self.udp6())
    }

    /// The advertised IP addresses that are public.
    pub fn public_ips(&self) -> impl Iterator<Item = IpAddr> + Clone + use<> {
        self.addresses()
            .map(|address| address.ip())
            .filter(|ip| AddressScope::of(*ip) == AddressScope::Public)
    }

    /// The scope of the address that a node dials first if it prefers `family`.
    pub fn get_scope(&self, family: Family) -> AddressScope {
        let address = self.get_address(family).or_else(|| self.get_address(family.get_other()));
        address.map_or(AddressScope::Unroutable, AddressScope::of_socket)
    }

    /// A 32-bit digest of the node id and sequence number, for lists of known peers.
    #[inline]
    pub fn fingerprint(&self) -> u32 {
        self.0.id.get_suffix() ^ self.seq() as u32
    }
}

thread_local! {
    static CACHED_PEERS: RefCell<Option<HashMap<Box<[u8]>, Peer>>> = const { RefCell::new(None) };
}

/// While it exists, its thread parses and verifies each distinct ENR once, and keeps all of them.
///
/// It is for a simulator, which runs thousands of nodes on one thread, and charges those costs to
/// each node in virtual time.
#[derive(Debug)]
pub struct PeerCache(PhantomData<Rc<()>>);

impl PeerCache {
    /// Starts to cache records on the current thread.
    pub fn install_on_thread() -> Self {
        CACHED_PEERS.set(Some(HashMap::default()));
        Self(PhantomData)
    }
}

impl Drop for PeerCache {
    fn drop(&mut self) {
        CACHED_PEERS.set(None);
    }
}

impl PartialEq for Peer {
    fn eq(&self, other: &Self) -> bool {
        self.record() == other.record()
    }
}

impl Eq for Peer {}

/// `enr:` and the record in base64.
impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "enr:{}", URL_SAFE_NO_PAD.encode(self.record()))
    }
}

/// Text that is not a signed ENR.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("not a valid ENR: {0}")]
pub struct ParseEnrError(String);

/// Parses and verifies an ENR, with or without `enr:`, quotes, whitespace and padding.
impl FromStr for Peer {
    type Err = ParseEnrError;

    fn from_str(text: &str) -> Result<Self, ParseEnrError> {
        let text = normalize_input(text);
        let base64 = text.split_once(':').filter(|(prefix, _)| prefix.eq_ignore_ascii_case("enr"));
        base64
            .map_or(&*text, |(_, rest)| rest)
            .trim_end_matches('=')
            .parse()
            .map(Self::from_enr)
            .map_err(ParseEnrError)
    }
}

impl fmt::Debug for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Peer({:?}, seq {})", self.id(), self.seq())
    }
}

/// Parses the key-value pairs of a record. The `enr` crate cannot do so without verifying the
/// signature.
fn parse_fields(mut bytes: &[u8]) -> Result<(Fields, KeyBytes<'_>), RecordError> {
    if bytes.len() > MAX_RECORD {
        return Err(RecordError::TooLarge(bytes.len()));
    }
    let rest = &mut Header::decode_bytes(&mut bytes, true)?;
    if !bytes.is_empty() {
        return Err(alloy_rlp::Error::UnexpectedLength.into());
    }
    let _signature = Header::decode_bytes(rest, false)?;
    let mut fields = Fields { seq: u64::decode(rest)?, ..Fields::default() };
    let mut key = KeyBytes::default();
    while !rest.is_empty() {
        match Header::decode_bytes(rest, false)? {
            b"ip" => fields.ip4 = Some(Decodable::decode(rest)?),
            b"udp" => fields.udp4 = Some(Decodable::decode(rest)?),
            b"ip6" => fields.ip6 = Some(Decodable::decode(rest)?),
            b"udp6" => fields.udp6 = Some(Decodable::decode(rest)?),
            b"secp256k1" => key.secp256k1 = Some(Header::decode_bytes(rest, false)?),
            b"ed25519" => key.ed25519 = Some(Header::decode_bytes(rest, false)?),
            name => {
                let header = Header::decode(rest)?;
                let value = rest.split_off(..header.payload_length);
                let value = value.ok_or(alloy_rlp::Error::InputTooShort)?;
                if name == Entry::KEY.as_bytes() && !header.list {
                    fields.entry = Entry::decode(value);
                }
            }
        }
    }
    Ok((fields, key))
}

impl KeyBytes<'_> {
    /// Prefers secp256k1 as `enr` does, so that both derive the same id.
    fn decode(&self) -> Option<CombinedPublicKey> {
        let secp256k1 = || k256::ecdsa::SigningKey::decode_public(self.secp256k1?).ok();
        let ed25519 = || ed25519_dalek::SigningKey::decode_public(self.ed25519?).ok();
        secp256k1().map(Into::into).or_else(|| ed25519().map(Into::into))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_signed_enr(key: &CombinedKey) -> Enr {
        let entry = Entry { rate: NonZeroU16::new(8), ..Entry::new(7) };
        Enr::builder()
            .ip4(Ipv4Addr::LOCALHOST)
            .udp4(9000)
            .ip6(Ipv6Addr::LOCALHOST)
            .udp6(9001)
            .add_value("list", &vec![1u64, 2])
            .add_value(Entry::KEY, &entry.encode())
            .build(key)
            .unwrap()
    }

    #[test]
    fn parsing_matches_enr_crate() {
        for key in [CombinedKey::generate_secp256k1(), CombinedKey::generate_ed25519()] {
            let enr = build_signed_enr(&key);
            let peer = Peer::parse(&alloy_rlp::encode(&enr)).unwrap();
            assert_eq!(peer.id().0, enr.node_id().raw());
            assert_eq!(peer.seq(), enr.seq());
            assert_eq!(peer.udp4(), enr.udp4_socket().map(Into::into));
            assert_eq!(peer.udp6(), enr.udp6_socket().map(Into::into));
            assert_eq!(peer.entry().map(|e| (e.network, e.rate)), Some((7, NonZeroU16::new(8))));
            assert_eq!(peer.enr(), Some(&enr));
        }
    }

    #[test]
    fn enr_parsing_accepts_prefix_case_quotes_and_whitespace() {
        let enr = build_signed_enr(&CombinedKey::generate_secp256k1());
        let (text, peer) = (enr.to_string(), Peer::from_enr(enr));
        assert_eq!(peer.to_string(), text);
        let wrapped = format!(" 'ENR:{}\r\n  {}=' ", &text[4..60], &text[60..]);
        for input in [&text, &text[4..], &wrapped] {
            assert_eq!(input.parse(), Ok(peer.clone()));
        }
        assert!(text[..100].parse::<Peer>().is_err());
    }

    #[test]
    fn modified_record_fails_verification() {
        let bytes = alloy_rlp::encode(build_signed_enr(&CombinedKey::generate_secp256k1()));
        for i in 0..bytes.len() {
            let mut modified = bytes.clone();
            modified[i] ^= 1;
            assert!(!Peer::parse(&modified).is_ok_and(|peer| peer.verify()), "byte {i}");
            assert!(Peer::parse(&bytes[..i]).is_err());
        }
    }
}
