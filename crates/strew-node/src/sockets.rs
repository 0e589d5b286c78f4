//! Converts the UDP addresses and the bootnodes of the settings to a [`BindConfig`].

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use strew::{BindConfig, BindError};

use crate::{error::Error, settings::Settings};

const DEFAULT_LISTEN_ADDRESS: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::UNSPECIFIED), 9010);

/// Logs a warning for each bootnode that has no address of a family in `listen`.
pub(crate) fn build_bind_config(settings: &Settings) -> Result<BindConfig, Error> {
    let default = settings.listen.is_empty().then_some(DEFAULT_LISTEN_ADDRESS);
    let bootnodes = settings.bootnode.iter().map(|peer| &peer.0);
    let bind = BindConfig::new(settings.listen.iter().copied().chain(default))
        .with_advertised_addresses(settings.advertise.iter().copied())
        .with_bootnodes(bootnodes.clone().cloned());
    bind.check_settings()?;
    for peer in bootnodes.filter(|peer| !bind.can_reach(peer)) {
        let error = Error::from(BindError::UnreachableBootnode(*peer.id()));
        tracing::warn!("{error}, and is skipped");
    }
    Ok(bind)
}
