//! Starts a discv5 service with the settings that strew needs.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::SystemTime,
};

use discv5::{ConfigBuilder, Discv5, Enr, Executor, ListenConfig};
use enr::CombinedKey;
use futures::future::BoxFuture;
use strew_wire::{Entry, Family};
use tokio_util::task::TaskTracker;

use super::{
    config::{BindConfig, find_address},
    error::BindError,
    socket::{bind_socket, select_initial_address},
};

/// A running discv5 service.
pub(super) struct Service {
    pub(super) discv5: Discv5,
    pub(super) addresses: Vec<SocketAddr>,
    /// The size of the smallest receive buffer.
    pub(super) receive_buffer: usize,
    pub(super) tasks: TaskTracker,
}

/// Tracks discv5's tasks, which hold its sockets until they end.
#[derive(Clone)]
struct TrackingExecutor(TaskTracker);

impl Executor for TrackingExecutor {
    fn spawn(&self, future: BoxFuture<'static, ()>) {
        self.0.spawn(future);
    }
}

/// If the ENR has an address, it has `entry` from the start.
pub(super) async fn start_service(
    bind: &BindConfig,
    entry: Option<Entry>,
    session_count: usize,
) -> Result<Service, BindError> {
    let key = create_key(bind.secret_key)?;
    let mut enr = Enr::builder();
    enr.seq(bind.sequence_number.unwrap_or_else(read_unix_milliseconds));
    let (mut sockets, mut addresses, mut receive_buffer) = ([None, None], Vec::new(), usize::MAX);
    for (family, slot) in [Family::Ipv4, Family::Ipv6].into_iter().zip(&mut sockets) {
        let Some(listen) = find_address(&bind.listen, family) else { continue };
        let (socket, bound, buffer_size) =
            bind_socket(listen).map_err(|error| BindError::Listen(listen, error))?;
        (*slot, receive_buffer) = (Some(Arc::new(socket)), receive_buffer.min(buffer_size));
        addresses.push(bound);
        let Some(address) = select_initial_address(bound, bind) else { continue };
        match address.ip() {
            IpAddr::V4(ip) => enr.ip4(ip).udp4(address.port()),
            IpAddr::V6(ip) => enr.ip6(ip).udp6(address.port()),
        };
        entry.inspect(|entry| _ = enr.add_value(Entry::KEY, &entry.encode()));
    }

    let ([ipv4, ipv6], tasks) = (sockets, TaskTracker::new());
    let mut config = ConfigBuilder::new(ListenConfig::FromSockets { ipv4, ipv6 });
    // `report_discovered_peers` stays enabled. Without it discv5's event channel has a capacity
    // of 30 instead of 100, and drops most of a sender's window.
    config
        .session_cache_capacity(session_count)
        .executor(Box::new(TrackingExecutor(tasks.clone())));
    if !bind.advertise.is_empty() || addresses.iter().all(|address| address.ip().is_loopback()) {
        config.disable_enr_update();
    }
    let enr = enr.build(&key).map_err(BindError::from_discv5)?;
    let mut discv5 = Discv5::new(enr, key, config.build()).map_err(BindError::from_discv5)?;
    discv5.start().await.map_err(BindError::from_discv5)?;
    Ok(Service { discv5, addresses, receive_buffer, tasks })
}

fn create_key(secret_key: Option<[u8; 32]>) -> Result<CombinedKey, BindError> {
    let Some(mut secret_key) = secret_key else { return Ok(CombinedKey::generate_secp256k1()) };
    CombinedKey::secp256k1_from_bytes(&mut secret_key).map_err(|_| BindError::InvalidKey)
}

fn read_unix_milliseconds() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(1, |elapsed| elapsed.as_millis() as u64)
}
