//! Attaches a node to the `Discv5` of a host.

use std::{fmt, sync::Arc, time::Duration};

use strew_wire::{Discv5Driver, Discv5Event, Discv5Service, Discv5Transport, NodeId};

use crate::{
    config::{Config, ConfigError},
    driver::WeakHandle,
    node::Node,
};

/// Sharing the host's `Discv5`.
impl Node {
    /// Starts a node on a running `Discv5`, and adds the strew entry to its ENR. The host has to
    /// pass every event to [`Node::handle_event`], or to an [`EventHandler`].
    ///
    /// ```no_run
    /// # #[cfg(feature = "discv5")]
    /// # async fn run(discv5: std::sync::Arc<discv5::Discv5>) -> Result<(), strew::ConfigError> {
    /// let mut events = discv5.event_stream().await.expect("discv5 is running");
    /// let node = strew::Node::attach(discv5, strew::Config::default())?;
    /// let handler = node.create_event_handler();
    /// tokio::spawn(async move {
    ///     while let Some(event) = events.recv().await {
    ///         let _host_event = handler.handle_event(event);
    ///     }
    /// });
    /// # Ok(()) }
    /// ```
    pub fn attach(discv5: Arc<impl Discv5Service>, config: Config) -> Result<Self, ConfigError> {
        Self::new(Arc::new(Discv5Transport::new(discv5)), config)
    }

    /// As [`Node::attach`], for a host that holds its `Discv5` by value or behind a wrapper. The
    /// host also polls the driver, and passes it a reference to the `Discv5` each time.
    ///
    /// ```no_run
    /// # #[cfg(feature = "discv5")]
    /// # async fn run(discv5: discv5::Discv5) -> Result<(), strew::ConfigError> {
    /// let mut events = discv5.event_stream().await.expect("discv5 is running");
    /// let (node, mut driver) = strew::Node::attach_borrowed(&discv5, strew::Config::default())?;
    /// loop {
    ///     tokio::select! {
    ///         Some(event) = events.recv() => drop(node.handle_event(event)),
    ///         () = driver.run_calls(&discv5) => break,
    ///     }
    /// }
    /// # Ok(()) }
    /// ```
    pub fn attach_borrowed(
        discv5: &impl Discv5Service,
        config: Config,
    ) -> Result<(Self, Discv5Driver), ConfigError> {
        let (mut driver, transport) = Discv5Driver::new(discv5);
        let node = Self::start_tasks(Arc::new(transport), config, &mut || {
            driver.run_queued_calls(discv5)
        })?;
        Ok((node, driver))
    }

    /// Handles an event of the host's discv5, and returns it unless it is a strew request.
    ///
    /// This does not block. The calling loop should not block either, because discv5 drops events
    /// when 100 are queued.
    pub fn handle_event<E: Discv5Event>(&self, event: E) -> Option<E> {
        self.handle.handle_discv5_event(event)
    }

    /// Creates a handler for the host's event task. Unlike a clone of the node, it keeps neither the
    /// node nor the `Discv5` running.
    pub fn create_event_handler(&self) -> EventHandler {
        EventHandler(self.handle.downgrade())
    }
}

/// Passes discv5 events and bans to a node for as long as that exists.
#[derive(Clone)]
pub struct EventHandler(WeakHandle);

impl EventHandler {
    /// As [`Node::handle_event`]. Returns every event once the node has been dropped.
    pub fn handle_event<E: Discv5Event>(&self, event: E) -> Option<E> {
        match self.0.upgrade() {
            Some(handle) => handle.handle_discv5_event(event),
            None => Some(event),
        }
    }

    /// As [`Node::ban_peer`].
    pub fn ban_peer(&self, peer: NodeId, duration: Duration) {
        self.0.upgrade().inspect(|handle| handle.ban_peer(peer, duration));
    }
}

impl fmt::Debug for EventHandler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("EventHandler").finish_non_exhaustive()
    }
}
