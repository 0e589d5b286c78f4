//! Implements the adapter's traits once for all releases of discv5.

use std::any::Any;

use alloy_rlp::{Decodable, Encodable};

use crate::peer::{Enr, Peer};

/// The number of participants that one predicate lookup searches for: the size of a k-bucket.
const DISCOVERY_PEER_COUNT: usize = 16;

/// Converts an ENR of any release of `enr`.
fn convert_to_peer<E: Any + Encodable>(enr: &E) -> Option<Peer> {
    match (enr as &dyn Any).downcast_ref::<Enr>() {
        Some(enr) => Some(Peer::from_enr(enr.clone())),
        None => Peer::parse(&alloy_rlp::encode(enr)).ok(),
    }
}

/// Converts a peer to an ENR of any release of `enr`, with its public key. Decoding verifies the
/// signature, which is too slow for each packet, so the peer caches the result.
fn convert_from_peer<E, K>(peer: &Peer, read_key: fn(&E) -> K) -> Option<(E, K)>
where
    E: Any + Clone + Decodable + Send + Sync,
    K: Any + Clone + Send + Sync,
{
    let (enr, key): (&dyn Any, &dyn Any) = (peer.enr()?, peer.get_public_key()?);
    if let (Some(enr), Some(key)) = (enr.downcast_ref::<E>(), key.downcast_ref::<K>()) {
        return Some((enr.clone(), key.clone()));
    }
    peer.get_or_convert(|| {
        let enr = alloy_rlp::decode_exact(peer.record()).ok()?;
        let key = read_key(&enr);
        Some((enr, key))
    })
}

/// The functions that differ between releases, by the type that `talk_req` takes.
macro_rules! define_dialing {
    ($discv5:ident, Enr) => {
        fn build_contact(enr: Enr, _: CombinedPublicKey, _: SocketAddr) -> Enr {
            enr
        }

        fn get_families(_: &Discv5) -> Option<[bool; 2]> {
            None
        }
    };
    ($discv5:ident, $contact:ty) => {
        use $discv5::IpMode;

        // A contact without its ENR would time out spuriously a second after the handshake.
        fn build_contact(enr: Enr, key: CombinedPublicKey, address: SocketAddr) -> $contact {
            <$contact>::new(key, address, Some(enr))
        }

        fn get_families(discv5: &Discv5) -> Option<[bool; 2]> {
            Some([IpMode::Ip6, IpMode::Ip4].map(|other| discv5.ip_mode() != other))
        }
    };
}

/// Defines `$module`, with the implementations for the crate `$discv5` and its release of `enr`.
macro_rules! adapt_release {
    ($module:ident, $discv5:ident, $($enr:ident)::+, $($contact:tt)+) => {
        pub(super) mod $module {
            use std::{net::SocketAddr, sync::Arc};

            use futures::{FutureExt, TryFutureExt, future::BoxFuture};
            use parking_lot::Mutex;
            use $discv5::{Discv5, Enr, Event, RequestError, TalkRequest};
            use $($enr)::+::{CombinedPublicKey, Error as EnrError, NodeId as EnrNodeId};

            use super::{DISCOVERY_PEER_COUNT, convert_from_peer, convert_to_peer};
            use crate::{
                adapter::interface::{
                    Discv5Event, Discv5Service, Discv5State, RowPredicate, Session, TalkResponse,
                },
                id::{Key, NodeId},
                peer::{Entry, Peer},
                transport::{AdvertiseError, Inbound, Protocol, TransportError},
            };

            define_dialing!($discv5, $($contact)+);

            fn read_entry(enr: &Enr) -> Option<Entry> {
                Entry::decode_rlp(enr.get_raw_rlp(Entry::KEY)?)
            }

            fn convert_error(error: RequestError) -> TransportError {
                match error {
                    RequestError::Timeout => TransportError::Timeout,
                    RequestError::SelfRequest | RequestError::InvalidEnr(_) => {
                        TransportError::Unreachable
                    }
                    RequestError::ServiceNotStarted | RequestError::ChannelFailed(_) => {
                        TransportError::Stopped
                    }
                    _ => TransportError::Reset,
                }
            }

            #[allow(clippy::result_large_err, reason = "the host gets its own request back")]
            pub(crate) fn claim_request(request: TalkRequest) -> Result<Inbound, TalkRequest> {
                let Some(protocol) = Protocol::from_id(request.protocol()) else {
                    return Err(request);
                };
                let (from, body) = (NodeId(request.node_id().raw()), request.body().to_vec());
                // Responding fails only after the service has stopped.
                Ok(Inbound::new(from, protocol, body, |body| _ = request.respond(body)))
            }

            impl Discv5Service for Discv5 {
                fn share_state(&self) -> Discv5State {
                    let (local, cache) = (self.external_enr(), Mutex::new(None::<Peer>));
                    let read_local = move || {
                        let (enr, mut cache) = (local.read(), cache.lock());
                        cache.take_if(|peer| peer.seq() != enr.seq());
                        let convert = || convert_to_peer(&*enr).expect("the local ENR is valid");
                        cache.get_or_insert_with(convert).clone()
                    };
                    // Other accessors take the write lock, which the service needs for each session.
                    let table = self.with_kbuckets(Arc::clone);
                    let read_table = move |predicate: RowPredicate<'_>| {
                        table
                            .read()
                            .iter_ref()
                            .map(|row| (row.node.value, row.status.is_connected()))
                            .filter(|(enr, _)| read_entry(enr).is_some())
                            .filter(|(enr, _)| predicate(&NodeId(enr.node_id().raw()), enr.seq()))
                            .filter_map(|(enr, is_alive)| Some((convert_to_peer(enr)?, is_alive)))
                            .collect()
                    };
                    Discv5State {
                        read_local: Arc::new(read_local),
                        read_table: Arc::new(read_table),
                        families: get_families(self),
                    }
                }

                fn insert_entry(&self, value: &[u8]) -> Result<(), AdvertiseError> {
                    match self.enr_insert(Entry::KEY, &value) {
                        Ok(_) => Ok(()),
                        Err(EnrError::ExceedsMaxSize) => Err(AdvertiseError::NoRoom),
                        Err(other) => Err(AdvertiseError::Unsigned(other.to_string())),
                    }
                }

                fn set_address(&self, address: SocketAddr) {
                    self.update_local_enr_socket(address, false);
                }

                fn add_bootnode(&self, peer: &Peer) {
                    // If the bucket is full, its peers suffice.
                    _ = convert_from_peer(peer, Enr::public_key).map(|(enr, _)| self.add_enr(enr));
                }

                fn send_talk_request(
                    &self,
                    to: &Peer,
                    address: SocketAddr,
                    protocol: Protocol,
                    body: Vec<u8>,
                ) -> TalkResponse {
                    let Some((enr, key)) = convert_from_peer(to, Enr::public_key) else {
                        return async { Err(TransportError::Unreachable) }.boxed();
                    };
                    self.talk_req(build_contact(enr, key, address), protocol.id().to_vec(), body)
                        .map_err(convert_error)
                        .boxed()
                }

                fn find_participants(
                    &self,
                    target: Key,
                    network: u32,
                ) -> BoxFuture<'static, Vec<Peer>> {
                    let is_participant = Box::new(move |enr: &Enr| {
                        read_entry(enr).is_some_and(|entry| entry.network == network)
                    });
                    let target = EnrNodeId::new(&target.0);
                    self.find_node_predicate(target, is_participant, DISCOVERY_PEER_COUNT)
                        .map(|enrs| enrs.iter().flatten().filter_map(convert_to_peer).collect())
                        .boxed()
                }
            }

            impl Discv5Event for Event {
                fn claim_request(self) -> Result<Inbound, Self> {
                    match self {
                        Self::TalkRequest(request) => {
                            claim_request(request).map_err(Self::TalkRequest)
                        }
                        other => Err(other),
                    }
                }

                fn get_session(&self) -> Option<Session> {
                    let (id, address, enr) = match self {
                        Self::SessionEstablished(enr, address) => (enr.node_id(), *address, enr),
                        Self::UnverifiableEnr { enr, socket, node_id } => (*node_id, *socket, enr),
                        _ => return None,
                    };
                    let has_entry = enr.get_raw_rlp(Entry::KEY).is_some();
                    Some(Session { id: NodeId(id.raw()), address, has_entry })
                }

                fn read_session_record(&self) -> Option<Peer> {
                    let Self::SessionEstablished(enr, _) = self else { return None };
                    convert_to_peer(enr)
                }
            }
        }
    };
}

#[cfg(feature = "discv5-0-7")]
adapt_release!(v0_7, discv5_0_7, discv5_0_7::enr, Enr);
#[cfg(feature = "discv5-0-9")]
adapt_release!(v0_9, discv5_0_9, discv5_0_9::enr, Enr);
#[cfg(feature = "discv5-0-10")]
adapt_release!(v0_10, discv5_0_10, discv5_0_10::enr, discv5_0_10::handler::NodeContact);
#[cfg(feature = "discv5-0-11")]
adapt_release!(v0_11, discv5_0_11, discv5_0_11::enr, discv5_0_11::NodeContact);
#[cfg(feature = "discv5")]
adapt_release!(v0_12, discv5, enr, discv5::NodeContact);
