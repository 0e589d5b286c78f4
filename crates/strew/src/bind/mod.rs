//! Starts a node on a `Discv5` of its own.

mod config;
mod error;
mod service;
mod socket;

use std::sync::Arc;

pub use config::BindConfig;
pub use error::BindError;
use service::start_service;
use strew_wire::{Discv5Service, Entry};

use crate::{
    config::Config,
    node::{Binding, Node},
};

/// The value of [`Config::connections`] that replaces its default.
const DEFAULT_CONNECTION_COUNT: usize = 7992;

/// The sessions in discv5's cache beyond those, for its own lookups.
const EXTRA_SESSIONS: usize = 200;

/// Running on a port of its own.
impl Node {
    /// Starts a stock discv5 service with its own key, port and event loop, and a node on it. Nothing
    /// of a host's own discv5 applies to it: neither its release, its packet filter nor its ENR.
    ///
    /// It sets [`Config::receive_buffer`], and raises a default [`Config::connections`] to 7,992.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// use strew::{BindConfig, Config, Node};
    ///
    /// let node = Node::bind(BindConfig::new(["127.0.0.1:0".parse()?]), Config::default()).await?;
    /// println!("others can join through {}", node.local());
    /// node.shutdown().await;
    /// # Ok(()) }
    /// ```
    pub async fn bind(bind: BindConfig, mut config: Config) -> Result<Self, BindError> {
        bind.check_settings()?;
        config.check()?;
        if config.connections == Config::default().connections {
            config.connections = DEFAULT_CONNECTION_COUNT;
        }
        let entry = (!config.client_only).then(|| Entry::new(config.network));
        let session_count = config.connections.saturating_add(EXTRA_SESSIONS);
        let service = start_service(&bind, entry, session_count).await?;
        let mut events = service.discv5.event_stream().await.map_err(BindError::from_discv5)?;
        bind.list_newest_bootnodes().for_each(|peer| service.discv5.add_bootnode(peer));

        config.receive_buffer = service.receive_buffer;
        config.update_address &= bind.advertise.is_empty();
        let mut node = Self::attach(Arc::new(service.discv5), config)?;
        node.binding = Arc::new(Binding { addresses: service.addresses, tasks: service.tasks });
        let handle = node.handle.clone();
        node.tasks.lock().spawn(async move {
            while let Some(event) = events.recv().await {
                handle.handle_discv5_event(event);
            }
        });
        Ok(node)
    }
}
