//! Byzantine participants. Every mode discards the samples that it receives.

use std::{
    sync::{Arc, LazyLock},
    time::Duration,
};

use clap::ValueEnum;
use futures::{FutureExt, future::BoxFuture};
use rand::{SeedableRng, rngs::StdRng};
use strew::{Bytes, Key, Kind, NodeId, Peer};
use strew_sim::generate_key;
use strew_wire::{
    Entry, Link, LinkConfig, Refusal, Response, Service,
    message::{
        Ack, Answer, CloserNodes, Directions, Found, Keys, Leases, Record, Request, Store,
        Subscribed, Value, Verdict, bits, list, provider::Providers,
    },
    packet::Reason,
};

use crate::{
    host::Host,
    spec::{ByzantineMode, Role, Spec},
    tables::NodeIndex,
};

/// The number of ENRs in one Byzantine response.
const ENRS_PER_RESPONSE: usize = 48;

/// The response delay of `Late`. With the round trip, it is just below discv5's request timeout.
const LATE_RESPONSE_DELAY: Duration = Duration::from_millis(850);

/// ENRs, indexed by node id.
struct EnrIndex(Vec<Peer>, NodeIndex);

impl EnrIndex {
    fn new(peers: Vec<Peer>) -> Self {
        let node_index = NodeIndex::new(peers.iter().map(|peer| *peer.id()).zip(0..));
        Self(peers, node_index)
    }

    fn select_closest_records(
        &self,
        keys: &[Key],
        is_excluded: impl Fn(&Peer) -> bool,
    ) -> Vec<Vec<u8>> {
        let enrs_per_key = ENRS_PER_RESPONSE.div_ceil(keys.len().clamp(1, ENRS_PER_RESPONSE));
        let select_for_key = |key| {
            self.1
                .find_closest(key, ENRS_PER_RESPONSE + enrs_per_key)
                .into_iter()
                .map(|index| &self.0[index])
                .filter(|p| !is_excluded(p))
                .take(enrs_per_key)
        };
        keys.iter()
            .take(ENRS_PER_RESPONSE)
            .flat_map(select_for_key)
            .map(|peer| peer.record().to_vec())
            .collect()
    }
}

/// The state that all Byzantine nodes share.
struct ByzantineState {
    current: EnrIndex,
    outdated: EnrIndex,
    /// Four fake ENRs per real node. They have the address of a Byzantine node, which cannot
    /// decrypt their packets.
    fake: LazyLock<EnrIndex, Box<dyn FnOnce() -> EnrIndex + Send>>,
}

struct ByzantineNode {
    mode: ByzantineMode,
    state: Arc<ByzantineState>,
}

/// Makes the hosts of `--liars` Byzantine. They cycle through the modes unless `spec.lie` is set.
pub(crate) fn install_configured_byzantine_nodes(
    hosts: &[Arc<Host>],
    spec: &Spec,
    link_config: &LinkConfig,
) {
    let indices = (0..spec.nodes).filter(|index| spec.get_role(*index) == Role::Byzantine);
    let modes =
        ByzantineMode::value_variants().iter().cycle().map(|mode| spec.lie.unwrap_or(*mode));
    install_byzantine_nodes(hosts, spec, link_config, "liar", indices.zip(modes).collect());
}

/// For each index and mode in `modes`, makes that host Byzantine.
pub(crate) fn install_byzantine_nodes(
    hosts: &[Arc<Host>],
    spec: &Spec,
    link_config: &LinkConfig,
    role: &'static str,
    modes: Vec<(usize, ByzantineMode)>,
) {
    let first_address = modes.first().and_then(|(index, _)| hosts[*index].record().udp4());
    let Some(address) = first_address else { return };
    let (count, mut rng) = (4 * spec.nodes.min(2000), StdRng::seed_from_u64(spec.seed ^ 0x11a2));
    let mut generate_record = move || {
        let mut enr = discv5::Enr::builder();
        enr.ip(address.ip()).udp4(address.port()).add_value(Entry::KEY, &Entry::new(0).encode());
        enr.build(&generate_key(&mut rng)).ok().map(Peer::from_enr)
    };
    let state = Arc::new(ByzantineState {
        current: EnrIndex::new(hosts.iter().map(|host| host.record().clone()).collect()),
        outdated: EnrIndex::new(hosts.iter().map(|host| host.get_first_record().clone()).collect()),
        fake: LazyLock::new(Box::new(move || {
            EnrIndex::new((0..count).filter_map(|_| generate_record()).collect())
        })),
    });
    for (index, mode) in modes {
        let host = &hosts[index];
        let Some(transport) = host.get_transport() else { continue };
        if mode == ByzantineMode::Endless {
            LazyLock::force(&state.fake);
        }
        let link = Link::new(
            transport,
            Arc::new(ByzantineNode { mode, state: state.clone() }),
            link_config,
        );
        host.make_byzantine(role, move |inbound| link.receive(inbound));
    }
}

impl ByzantineNode {
    fn build_response(&self, request: Request) -> Result<Answer, Refusal> {
        // It acknowledges REPLICATE, and forwards nothing.
        let request = match request {
            Request::Replicate(replicate) => Request::Samples(replicate.samples),
            Request::Confirm(confirm) => Request::Keys(confirm.keys),
            Request::Place(place) => Request::Samples(place.replicate.samples),
            request => request,
        };
        let (keys, hints) = match &request {
            Request::Keys(request) => (request.keys.to_vec(), &request.hints),
            Request::Get(request) => (request.keys.to_vec(), &request.hints),
            Request::Find(request) => (request.keys.to_vec(), &request.hints),
            Request::Count(request) => (request.keys.to_vec(), &request.hints),
            Request::Subscribe(request) => (request.keys.to_vec(), &request.hints),
            Request::GetProviders(request) => (request.keys.to_vec(), &request.hints),
            Request::Samples(request) => (
                request.values.iter().map(|v| Key::new(Kind::CONTENT, v)).collect(),
                &request.hints,
            ),
            _ => return Err(Reason::Unsupported.into()),
        };
        let ByzantineState { current, outdated, fake } = &*self.state;
        let mut records = match self.mode {
            ByzantineMode::Farther => current.select_closest_records(
                &Vec::from_iter(keys.iter().map(|key| key.flip(0))),
                |_| false,
            ),
            ByzantineMode::Forged => current.select_closest_records(&keys, |_| false),
            ByzantineMode::Stale => outdated.select_closest_records(&keys, |_| false),
            ByzantineMode::Endless => {
                fake.select_closest_records(&keys, |peer| hints.known.contains(&peer.fingerprint()))
            }
            _ => Vec::new(),
        };
        if self.mode == ByzantineMode::Forged {
            // Byte 10 is inside the signature, which is the first field of an ENR.
            records.iter_mut().for_each(|record| record[10] ^= 1);
        }
        let (is_accepting, count) =
            (records.is_empty(), keys.len() + usize::from(self.mode == ByzantineMode::WrongCounts));
        let mut closer = CloserNodes {
            records: list(records.into_iter().filter_map(Record::new)),
            ..Default::default()
        };
        if self.mode == ByzantineMode::Complete {
            (closer.depth, closer.complete, closer.familiar) = (0, 0, u8::MAX);
        }
        let fill_bits = |set| bits((0..count).map(move |_| set));
        Ok(match request {
            Request::Keys(Keys { lease, .. }) => {
                let store = Store {
                    first: 0,
                    lease,
                    wanted: fill_bits(is_accepting),
                    held: fill_bits(self.mode == ByzantineMode::WrongValues),
                };
                Answer::Directions(Directions { store, closer })
            }
            Request::Samples(samples) => {
                let verdict = if is_accepting { Verdict::Stored } else { Verdict::NotClosest };
                Answer::Ack(Ack::new(samples.lease, &vec![verdict; count], closer))
            }
            Request::Get(_) => {
                let claims_to_hold = self.mode == ByzantineMode::WrongValues;
                let values = keys
                    .iter()
                    .filter(|_| claims_to_hold)
                    .filter_map(|key| Value::new(key.0.to_vec()));
                Answer::Found(Found {
                    held: fill_bits(claims_to_hold),
                    values: list(values),
                    closer,
                })
            }
            // It claims to hold every sample, so that no holder repairs one for it.
            Request::Count(_) => Answer::Leases(Leases {
                seconds: list((0..count).map(|_| Leases::UNKNOWN)),
                closer,
            }),
            // It accepts every subscription, and delivers nothing.
            Request::Subscribe(_) => {
                Answer::Subscribed(Subscribed { accepted: fill_bits(true), closer })
            }
            Request::GetProviders(_) => Answer::Providers(Providers { listings: list([]), closer }),
            _ => Answer::CloserNodes(closer),
        })
    }
}

impl Service for ByzantineNode {
    fn admit(&self, _: &NodeId, _: usize) -> Result<(), Refusal> {
        if self.mode == ByzantineMode::Busy {
            Err(Refusal::busy(Duration::from_millis(200)))
        } else {
            Ok(())
        }
    }

    fn serve(
        self: Arc<Self>,
        _: NodeId,
        request: Bytes,
    ) -> BoxFuture<'static, Result<Response, Refusal>> {
        async move {
            if self.mode == ByzantineMode::Late {
                tokio::time::sleep(LATE_RESPONSE_DELAY).await;
            }
            Ok(Response::Whole(self.build_response(Request::decode(&request)?)?.encode().into()))
        }
        .boxed()
    }
}
