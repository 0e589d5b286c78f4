//! The discv5 setup that a host needs with or without strew.

use std::{net::Ipv4Addr, sync::Arc};

use anyhow::{Result, anyhow};
use discv5::{ConfigBuilder, Discv5, Enr, ListenConfig};
use enr::CombinedKey;
use tokio::net::UdpSocket;

/// Starts a stock discv5 service on loopback.
pub(crate) async fn start_discv5(
    bootnode: Option<Enr>,
    configure: impl FnOnce(&mut ConfigBuilder),
) -> Result<Arc<Discv5>> {
    let socket = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    let key = CombinedKey::generate_secp256k1();
    let enr =
        Enr::builder().ip4(Ipv4Addr::LOCALHOST).udp4(socket.local_addr()?.port()).build(&key)?;
    let mut config =
        ConfigBuilder::new(ListenConfig::FromSockets { ipv4: Some(Arc::new(socket)), ipv6: None });
    configure(config.disable_enr_update());
    let mut discv5 = Discv5::new(enr, key, config.build()).map_err(|error| anyhow!(error))?;
    discv5.start().await.map_err(|error| anyhow!("{error}"))?;
    if let Some(bootnode) = bootnode {
        discv5.add_enr(bootnode).map_err(|error| anyhow!(error))?;
    }
    Ok(Arc::new(discv5))
}
