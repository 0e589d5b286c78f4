//! Decides how a node starts: in which address family, with which peers, and whether as a holder.

use std::{
    sync::{Arc, Once},
    time::Instant,
};

use strew_wire::{AdvertiseError, Family, Peer, Transport};

use super::bans::BanList;
use crate::{
    config::{Config, ConfigError},
    protocol::{
        reachability::{get_network_family, select_family, select_initial_status},
        view::{View, ViewConfig},
    },
    types::{
        peers::PeerFilter,
        reachability::{AddressCheck, Reachability},
    },
};

/// Applies the updates of the ENR that the transport has queued.
pub(crate) type ApplyUpdates<'a> = &'a mut dyn FnMut() -> Result<(), AdvertiseError>;

/// Creates the view from the host's routing table, and updates the entry in the host's ENR.
pub(super) fn create_view(
    transport: &Arc<dyn Transport>,
    config: &Config,
    bans: Arc<BanList>,
    apply_updates: ApplyUpdates<'_>,
    now: Instant,
) -> Result<(View, Reachability), ConfigError> {
    let mut peers = if config.discovery { transport.table(&|_, _| true) } else { Vec::new() };
    peers.retain(|(peer, _)| peer.entry().is_some_and(|entry| entry.network == config.network));
    let family = config.family.unwrap_or_else(|| {
        select_family(peers.iter().map(|(peer, _)| peer), transport.supports_family(Family::Ipv4))
    });
    let (local, has_family) = (transport.local(), transport.supports_family(family));
    let address = local.get_address(family);
    let status = select_initial_status(config, family, has_family, address);
    // The first node of a network and a holder that restarts keep their entry during the test.
    let is_first = peers.is_empty() && config.address_check == AddressCheck::Auto;
    let is_likely_holder = address.is_some() && (is_first || local.entry().is_some());
    let is_participant =
        status.is_holder() || (status == Reachability::Checking && is_likely_holder);
    if !config.client_only {
        // This also checks that the ENR has room for the entry.
        transport.advertise(config.build_entry(family))?;
        apply_updates()?;
        if !is_participant {
            transport.withdraw_entry()?;
            apply_updates()?;
        }
    }
    let admits = build_filter(transport.clone(), config, bans, family, has_family);
    let (capacity, crowding) = (config.view_capacity, config.crowding);
    let view_config = ViewConfig { admits, capacity, crowding, family, has_family };
    let mut view = View::new(transport.local(), is_participant, view_config, now);
    view.add_host_peers(peers, now);
    Ok((view, status))
}

/// A node without `family` also admits the holders that it cannot dial, so that it knows their ranks.
fn build_filter(
    transport: Arc<dyn Transport>,
    config: &Config,
    bans: Arc<BanList>,
    family: Family,
    has_family: bool,
) -> PeerFilter {
    let (network, filter, warning) = (config.network, config.filter.clone(), Once::new());
    Arc::new(move |peer: &Peer| {
        if peer.entry().is_none_or(|entry| entry.network != network) {
            return false;
        }
        if let Some(other) = get_network_family(peer).filter(|other| *other != family) {
            warning.call_once(|| {
                tracing::warn!("peer {} stores on {other}, and is ignored because this node's `family` is {family}", peer.id())
            });
            return false;
        }
        peer.get_address(family).is_some()
            && (!has_family || transport.reaches(peer))
            && !bans.is_banned(peer.id())
            && filter.as_ref().is_none_or(|filter| filter(peer))
    })
}
