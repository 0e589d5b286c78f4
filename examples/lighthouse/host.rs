//! A discovery service with the constraints of Lighthouse's. It does not depend on strew.

use std::{
    net::{Ipv4Addr, UdpSocket},
    time::Duration,
};

use anyhow::{Result, anyhow};
use discv5_0_7::{
    ConfigBuilder, Discv5, Enr, Event, ListenConfig, RateLimiterBuilder, enr::CombinedKey,
};
use tokio::{sync::mpsc::Receiver, task::JoinHandle};

/// The size of an IPv4 record. A dual-stack one has 287 B, but discv5 0.7 cannot decode a NODES
/// response with a record of over 257 B.
const ENR_LEN: usize = 240;

/// Holds discv5 0.7 by value.
pub(crate) struct Discovery {
    pub(crate) discv5: Discv5,
    _event_task: JoinHandle<()>,
}

impl Discovery {
    pub(crate) async fn start(ip: Ipv4Addr, bootnodes: Vec<Enr>) -> Result<Self> {
        let port = UdpSocket::bind((ip, 0))?.local_addr()?.port();
        let second = Duration::from_secs(1);
        let limits = RateLimiterBuilder::new()
            .total_n_every(10, second)
            .ip_n_every(9, second)
            .node_n_every(8, second)
            .build()
            .map_err(|error| anyhow!(error))?;
        let config = ConfigBuilder::new(ListenConfig::Ipv4 { ip, port })
            .enable_packet_filter()
            .filter_rate_limiter(Some(limits))
            .filter_max_bans_per_ip(Some(5))
            .filter_max_nodes_per_ip(Some(10))
            .ban_duration(Some(3600 * second))
            .session_cache_capacity(5000)
            .request_timeout(2 * second)
            .query_parallelism(5)
            .disable_report_discovered_peers()
            .ip_limit()
            .incoming_bucket_limit(8)
            .build();
        let key = CombinedKey::generate_secp256k1();
        let mut enr = Enr::builder().ip4(ip).udp4(port).build(&key)?;
        // One value stands for the fork digest, the subnets and the other ports.
        enr.insert("eth2", &&[0xee; 100][..], &key)?;
        enr.insert("eth2", &&vec![0xee; 100 + ENR_LEN - enr.size()][..], &key)?;
        let mut discv5 = Discv5::new(enr, key, config).map_err(|error| anyhow!(error))?;
        discv5.start().await.map_err(|error| anyhow!("{error}"))?;
        bootnodes
            .into_iter()
            .try_for_each(|enr| discv5.add_enr(enr))
            .map_err(|error| anyhow!(error))?;
        let events = discv5.event_stream().await.map_err(|error| anyhow!("{error}"))?;
        Ok(Self { discv5, _event_task: tokio::spawn(drop_events(events)) })
    }
}

/// The host owns the event stream, and drops every TALK_REQ.
async fn drop_events(mut events: Receiver<Event>) {
    while events.recv().await.is_some() {}
}
