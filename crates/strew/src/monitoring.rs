//! What the host learns from its node, and how it acts on that.

use std::time::Duration;

use strew_wire::NodeId;

use crate::{events::EventStream, metrics::Metric, node::Node};

/// Events, bans and metrics.
impl Node {
    /// Returns a stream of the events from now on. The node never waits for it.
    ///
    /// ```no_run
    /// # async fn run(node: strew::Node) {
    /// let (mut events, handler) = (node.subscribe_events(), node.create_event_handler());
    /// tokio::spawn(async move {
    ///     while let Some(event) = events.recv().await {
    ///         if let strew::NodeEvent::InvalidSamples { peer, is_authenticated: true, .. } = event {
    ///             handler.ban_peer(peer, std::time::Duration::from_secs(3600));
    ///         }
    ///     }
    /// });
    /// # }
    /// ```
    pub fn subscribe_events(&self) -> EventStream {
        self.handle.get_event_bus().create_stream()
    }

    /// Refuses the strew requests of `peer`, and keeps it out of the view, for `duration`. It
    /// replaces an earlier ban, so a zero duration lifts one. The node keeps 16,384 bans.
    pub fn ban_peer(&self, peer: NodeId, duration: Duration) {
        self.handle.ban_peer(peer, duration);
    }

    /// Returns the current metrics of this node. They need no recorder or other global state.
    ///
    /// ```no_run
    /// # fn run(node: strew::Node) {
    /// node.get_metrics().iter().for_each(|metric| println!("{metric}"));
    /// # }
    /// ```
    pub fn get_metrics(&self) -> Vec<Metric> {
        let (peers, usage) = (self.peers(), self.usage());
        let gauges = [
            ("strew_peers_known", peers.len() as u64),
            ("strew_peers_alive", peers.iter().filter(|peer| peer.alive).count() as u64),
            ("strew_pending_packets", self.pending_packets() as u64),
            ("strew_store_samples", usage.samples),
            ("strew_store_bytes", usage.bytes),
            ("strew_store_capacity_bytes", usage.capacity),
            ("strew_reachable", self.get_reachability().is_holder().into()),
        ];
        let gauges = gauges.map(|(name, value)| Metric::new_gauge(name, value as f64));
        self.handle.get_recorder().list_counters().chain(gauges).collect()
    }
}
