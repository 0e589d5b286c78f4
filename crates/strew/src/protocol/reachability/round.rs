//! One test of the node's reachability: first at the address in its ENR, and then at the addresses
//! that its witnesses report.

use std::{cmp::Reverse, collections::BTreeSet, net::SocketAddr};

use rand::{Rng, seq::SliceRandom};
use strew_wire::{
    AddressScope, Family, NodeId, Peer,
    message::{Probe, Probed},
};

use crate::{
    protocol::view::{Contact, PeerStatus, View},
    types::reachability::Reachability,
};

/// The witnesses of a round, and how many of them are asked at once.
pub(super) const MAX_WITNESSES: usize = 6;
const BATCH_SIZE: usize = 3;

/// An address needs this many witnesses, so that one cannot forge the result.
const QUORUM: usize = 2;

/// The maximum number of addresses that one round tests.
const MAX_CANDIDATES: usize = 3;

/// The index of a probe's witness, or `None` for the node's probe of itself.
pub(super) type WitnessIndex = Option<usize>;

/// Where a probe is sent.
pub(crate) enum ProbeTarget {
    Witness(Peer, Probe),
    /// The node dials this address itself.
    Local(SocketAddr),
}

pub(super) struct Witness {
    pub(super) peer: Peer,
    /// A peer of the witness that this node has never contacted. A NAT that filters only by IP
    /// address would admit the witness itself.
    dialer: Option<NodeId>,
    /// The source address that it has reported.
    pub(super) source: Option<SocketAddr>,
}

pub(super) struct Round {
    pub(super) witnesses: Vec<Witness>,
    family: Family,
    /// The address in the ENR.
    advertised: Option<SocketAddr>,
    tests_reported: bool,
    /// The test of each address so far. The last is running.
    tests: Vec<Test>,
    pending_count: usize,
    has_response: bool,
}

#[derive(Default)]
struct Test {
    /// `None` only collects source addresses.
    address: Option<SocketAddr>,
    asked_count: usize,
    reached_count: usize,
    failed_count: usize,
    /// Whether the node has reached itself at the address.
    local_result: Option<bool>,
}

/// Selects up to `count` random peers that serve PROBE. Live peers come first, and of those the ones
/// that have reported a possible dialer.
pub(super) fn select_witnesses(view: &View, count: usize, rng: &mut impl Rng) -> Vec<Witness> {
    let serves_probes = |contact: &&Contact| {
        contact.status != PeerStatus::Dead && contact.peer.supports_version(Probe::VERSION)
    };
    let mut contacts = Vec::from_iter(view.iter_peers().filter(serves_probes));
    contacts.shuffle(rng);
    let dialers: foldhash::HashMap<_, _> = (contacts.iter())
        .filter_map(|contact| Some((contact.get_source_if_uncontacted()?, contact.id)))
        .collect();
    contacts.sort_by_key(|c| Reverse((c.is_alive(), dialers.contains_key(&c.id))));
    let create_witness = |contact: &Contact| Witness {
        peer: contact.peer.clone(),
        dialer: dialers.get(&contact.id).copied(),
        source: None,
    };
    contacts.into_iter().take(count).map(create_witness).collect()
}

impl Round {
    /// Tests `advertised`, and with `tests_reported` also the reported addresses.
    pub(super) fn new(
        witnesses: Vec<Witness>,
        family: Family,
        advertised: Option<SocketAddr>,
        tests_reported: bool,
    ) -> Self {
        let tests = vec![Test { address: advertised, ..Test::default() }];
        Self {
            witnesses,
            family,
            advertised,
            tests_reported,
            tests,
            pending_count: 0,
            has_response: false,
        }
    }

    /// `response` is `None` if the probe has failed.
    pub(super) fn handle_response(&mut self, id: WitnessIndex, response: Option<Probed>) {
        let Some(test) = self.tests.last_mut() else { return };
        let is_reached = response.and_then(|response| response.is_reached);
        self.pending_count -= 1;
        self.has_response |= response.is_some();
        let Some(witness) = id.and_then(|index| self.witnesses.get_mut(index)) else {
            return test.local_result = Some(is_reached == Some(true));
        };
        // A public witness cannot see a private source address.
        let min_scope = witness.peer.get_scope(self.family);
        witness.source = (response.and_then(|response| response.source).map(SocketAddr::from))
            .filter(|source| Family::of(*source) == self.family)
            .filter(|source| AddressScope::of_socket(*source) >= min_scope);
        if test.address.is_some() {
            test.reached_count += usize::from(is_reached == Some(true));
            test.failed_count += usize::from(is_reached == Some(false));
        }
    }

    /// Appends the next probes, or returns the result once the round has ended.
    pub(super) fn poll_probes(
        &mut self,
        local: NodeId,
        probes: &mut Vec<(WitnessIndex, ProbeTarget)>,
    ) -> Option<Reachability> {
        // A dead witness does not delay a quorum.
        while self.pending_count == 0 || self.tests.last()?.reached_count >= QUORUM {
            let next_candidate = self.select_candidate();
            let test = self.tests.last_mut()?;
            let has_evidence = match test.address {
                Some(_) => {
                    test.reached_count >= QUORUM
                        || (test.reached_count == 0 && test.failed_count >= BATCH_SIZE)
                }
                None => next_candidate.is_some(),
            };
            if !has_evidence && test.asked_count < self.witnesses.len() {
                let batch =
                    self.witnesses.iter().enumerate().skip(test.asked_count).take(BATCH_SIZE);
                self.pending_count = batch.len();
                test.asked_count += batch.len();
                probes.extend(batch.map(|(index, witness)| {
                    let (address, dialer) = (test.address.map(Into::into), witness.dialer);
                    let probe = Probe { node: local, address, dialer };
                    (Some(index), ProbeTarget::Witness(witness.peer.clone(), probe))
                }));
                continue;
            }
            // A single witness cannot have chosen an address that is advertised or that leads here.
            let is_own = test.address == self.advertised || test.local_result == Some(true);
            match test.address {
                Some(address)
                    if test.reached_count >= QUORUM || (test.is_unopposed() && is_own) =>
                {
                    return Some(Reachability::Reachable(address));
                }
                Some(address) if test.is_unopposed() && test.local_result.is_none() => {
                    self.pending_count = 1;
                    probes.push((None, ProbeTarget::Local(address)));
                }
                _ if next_candidate.is_some() => {
                    self.tests.push(Test { address: next_candidate, ..Test::default() });
                }
                _ => return Some(self.describe_failure()),
            }
        }
        None
    }

    /// The untested address that most witnesses have reported.
    fn select_candidate(&self) -> Option<SocketAddr> {
        let has_capacity = self.tests_reported && self.tests.len() <= MAX_CANDIDATES;
        let sources = self.witnesses.iter().filter_map(|witness| witness.source);
        let untested = BTreeSet::from_iter(sources.filter(|_| has_capacity))
            .into_iter()
            .filter(|source| self.tests.iter().all(|test| test.address != Some(*source)));
        untested.max_by_key(|source| self.count_reports(*source))
    }

    fn count_reports(&self, source: SocketAddr) -> usize {
        self.witnesses.iter().filter(|witness| witness.source == Some(source)).count()
    }

    fn describe_failure(&self) -> Reachability {
        let list_addresses = |predicate: fn(&&Test) -> bool| {
            self.tests.iter().filter(predicate).filter_map(|test| test.address)
        };
        let failed = list_addresses(|test| test.failed_count > 0);
        let unconfirmed = list_addresses(|test| test.is_unopposed()).next();
        (unconfirmed.map(Reachability::Unconfirmed))
            .or(failed
                .max_by_key(|address| self.count_reports(*address))
                .map(Reachability::Unreachable))
            .or(self.advertised.filter(|_| self.has_response).map(Reachability::Assumed))
            .unwrap_or(Reachability::Unknown)
    }
}

impl Test {
    fn is_unopposed(&self) -> bool {
        self.reached_count > 0 && self.failed_count == 0
    }
}
