//! Schedules the tests of the node's reachability, and keeps their result.

use std::{
    net::{IpAddr, SocketAddr},
    time::{Duration, Instant},
};

use rand::{Rng, RngExt};
use strew_wire::{Family, message::Probed};

use super::round::{MAX_WITNESSES, ProbeTarget, Round, WitnessIndex, select_witnesses};
use crate::{
    config::Config,
    protocol::{environment::LinkStatus, view::View},
    types::reachability::{AddressCheck, Reachability},
};

/// The interval at which one witness is asked whether anything has changed.
const POLL_INTERVAL: Duration = Duration::from_secs(15);

/// The interval of full rounds.
const ROUND_INTERVAL: Duration = Duration::from_secs(300);

/// The delay while there is no witness, and before a failed round is repeated.
const RETRY_DELAY: Duration = Duration::from_secs(1);

/// The number of a round, and a witness of it.
pub(crate) type ProbeId = (u64, WitnessIndex);

pub(crate) struct AddressMonitor {
    status: Reachability,
    family: Family,
    updates_address: bool,
    /// The running round. A *poll* is a round with one witness, which can only start a full one.
    round: Option<(Round, RoundKind)>,
    round_number: u64,
    /// When the next round starts. `None` while one runs, before the join, and without tests.
    next_start: Option<Instant>,
    next_full_round: Instant,
    /// The address in the ENR and the reported source addresses, as of the last full round.
    advertised: Option<SocketAddr>,
    sources: Vec<IpAddr>,
    /// Whether the last round has contradicted `Reachability::Reachable`. Lost packets can cause that once.
    has_failed_once: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum RoundKind {
    Poll,
    Full,
}

/// `address` is that of the ENR in the network's `family`. Only `Reachability::Checking` can change.
pub(crate) fn select_initial_status(
    config: &Config,
    family: Family,
    has_family: bool,
    address: Option<SocketAddr>,
) -> Reachability {
    match (config.address_check, address) {
        _ if config.client_only => Reachability::ClientOnly,
        _ if !has_family => Reachability::MissingFamily(family),
        (AddressCheck::Auto, Some(address)) if address.ip().is_loopback() => {
            Reachability::Assumed(address)
        }
        // The host adds an address later.
        (AddressCheck::Never, _) => Reachability::Assumed(address.unwrap_or(([0; 4], 0).into())),
        _ => Reachability::Checking,
    }
}

impl AddressMonitor {
    pub(crate) fn new(
        status: Reachability,
        family: Family,
        updates_address: bool,
        now: Instant,
    ) -> Self {
        Self {
            status,
            family,
            updates_address,
            round: None,
            round_number: 0,
            next_start: None,
            next_full_round: now,
            advertised: None,
            sources: Vec::new(),
            has_failed_once: false,
        }
    }

    pub(crate) fn get_status(&self) -> Reachability {
        self.status
    }

    /// Whether the result of an address's first test is imminent. The node stores nothing meanwhile.
    pub(crate) fn is_testing_first(&self) -> bool {
        self.status == Reachability::Checking
            || (matches!(self.status, Reachability::Assumed(_)) && self.round.is_some())
    }

    /// Starts the first round, unless it has started.
    pub(crate) fn begin_first_round(&mut self, now: Instant) {
        if self.status == Reachability::Checking && self.round.is_none() {
            self.next_start = Some(now);
        }
    }

    pub(crate) fn poll_timeout(&self) -> Option<Instant> {
        self.next_start
    }

    pub(crate) fn handle_response(&mut self, (number, index): ProbeId, response: Option<Probed>) {
        if let Some((round, _)) = self.round.as_mut().filter(|_| number == self.round_number) {
            round.handle_response(index, response);
        }
    }

    /// Appends the probes to send. Returns the status if the ENR may need an update.
    pub(crate) fn poll_probes(
        &mut self,
        view: &View,
        link: &dyn LinkStatus,
        rng: &mut impl Rng,
        now: Instant,
        probes: &mut Vec<(ProbeId, ProbeTarget)>,
    ) -> Option<Reachability> {
        if self.next_start.take_if(|start| *start <= now).is_some() {
            let advertised = link.get_local_peer().get_address(self.family);
            self.round_number += 1;
            self.round = self.create_round(view, advertised, rng, now);
            if self.round.is_none() {
                self.next_start = Some(now + RETRY_DELAY);
                return self.assume_address(advertised);
            }
        }
        let mut targets = Vec::new();
        let result = self.round.as_mut()?.0.poll_probes(*view.get_local_id(), &mut targets);
        probes.extend(
            targets.into_iter().map(|(index, target)| ((self.round_number, index), target)),
        );
        let result = result?;
        let (round, kind) = self.round.take()?;
        let mut sources = round.witnesses.iter().filter_map(|witness| Some(witness.source?.ip()));
        self.next_start = Some(now + POLL_INTERVAL.mul_f64(rng.random_range(0.75..1.0)));
        if kind == RoundKind::Full {
            self.sources = sources.collect();
            return self.apply_result(result, view.is_participant(), now);
        }
        if result.is_holder() || sources.any(|ip| !self.sources.contains(&ip)) {
            (self.next_start, self.next_full_round) = (Some(now), now);
        }
        None
    }

    fn create_round(
        &mut self,
        view: &View,
        advertised: Option<SocketAddr>,
        rng: &mut impl Rng,
        now: Instant,
    ) -> Option<(Round, RoundKind)> {
        let is_current = now < self.next_full_round && advertised == self.advertised;
        let (kind, address) = match self.status {
            Reachability::Reachable(_) if is_current => (RoundKind::Poll, None),
            Reachability::Unreachable(address) if is_current => (RoundKind::Poll, Some(address)),
            _ => (RoundKind::Full, advertised),
        };
        let is_full = kind == RoundKind::Full;
        let witnesses = select_witnesses(view, if is_full { MAX_WITNESSES } else { 1 }, rng);
        witnesses.first()?;
        if is_full {
            (self.advertised, self.next_full_round) = (advertised, now + ROUND_INTERVAL);
        }
        Some((Round::new(witnesses, self.family, address, is_full && self.updates_address), kind))
    }

    /// Without a witness, as for the first node of a network, the ENR is trusted unless it has been
    /// tested.
    fn assume_address(&mut self, advertised: Option<SocketAddr>) -> Option<Reachability> {
        let status = advertised.map_or(Reachability::Unknown, Reachability::Assumed);
        let is_tested =
            matches!(self.status, Reachability::Reachable(_) | Reachability::Unreachable(_));
        (!is_tested && std::mem::replace(&mut self.status, status) != status).then_some(status)
    }

    fn apply_result(
        &mut self,
        result: Reachability,
        is_participant: bool,
        now: Instant,
    ) -> Option<Reachability> {
        let had_failed = std::mem::take(&mut self.has_failed_once);
        self.status = match (self.status, result) {
            (_, Reachability::Reachable(address)) => {
                self.advertised = Some(address);
                result
            }
            // No witness is able to test an address.
            (_, Reachability::Assumed(address)) => return self.assume_address(Some(address)),
            // No witness has responded, so this node may be offline.
            (Reachability::Checking, Reachability::Unknown) => {
                self.advertised.filter(|_| is_participant).map_or(result, Reachability::Assumed)
            }
            (_, Reachability::Unknown) => return None,
            (Reachability::Reachable(_), _) if !had_failed => {
                (self.has_failed_once, self.next_full_round) = (true, now);
                self.next_start = Some(now + RETRY_DELAY);
                return None;
            }
            _ => result,
        };
        Some(self.status)
    }
}
