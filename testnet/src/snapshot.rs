//! The actual contents of the stores, independent of any put report.

use std::collections::BTreeMap;

use strew::Key;

use crate::network::Testnet;

/// For each key, the live hosts that hold its sample.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct StoreSnapshot(pub BTreeMap<Key, Vec<usize>>);

impl StoreSnapshot {
    /// Reads the keys in the store of every live participant.
    pub fn from_testnet(net: &Testnet) -> Self {
        let (mut snapshot, now) = (Self::default(), net.get_clock().now());
        for (index, host) in
            net.hosts().iter().enumerate().filter(|(_, host)| host.is_participant())
        {
            for key in host.get_store().keys(now) {
                snapshot.0.entry(key).or_default().push(index);
            }
        }
        snapshot
    }

    /// The total number of replicas.
    pub fn count_replicas(&self) -> usize {
        self.0.values().map(Vec::len).sum()
    }

    /// The share of replicas that are on one of the `replicas` closest live participants.
    /// Without `replicas`, as for a file, each key has as many closest nodes as holders.
    pub fn compute_closest_share(&self, net: &Testnet, replicas: impl Into<Option<usize>>) -> f64 {
        let (participants, replicas) = (net.index_participants(), replicas.into());
        let closest_counts = self.0.iter().map(|(key, holders)| {
            participants
                .find_closest(key, replicas.unwrap_or(holders.len()))
                .iter()
                .filter(|host| holders.contains(host))
                .count()
        });
        closest_counts.sum::<usize>() as f64 / self.count_replicas().max(1) as f64
    }
}
