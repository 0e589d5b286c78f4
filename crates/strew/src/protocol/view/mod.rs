//! The participants that a node knows.
//!
//! discv5's routing table is insufficient: most of its 16 entries per bucket hold nodes that do not
//! support strew, and a block builder needs all participants. All operations of a node share this
//! view, so a peer discovered for one key is available for every other key.

mod closest;
mod cluster_depths;
mod contact;
mod crowding;
mod departures;
mod hints;
mod ip_limits;
mod neighbour_stats;
mod neighbourhood;
mod source_scores;
mod subnet_index;
mod table;
#[cfg(test)]
mod tests;
mod trimming;

pub(crate) use contact::{Contact, PeerStatus};
pub(crate) use crowding::CrowdTest;
pub(crate) use departures::MAX_OUTAGE;
pub(crate) use ip_limits::may_report;
pub(crate) use neighbour_stats::ListedPeers;
pub(crate) use neighbourhood::Neighbourhood;
pub(crate) use table::{BUCKET_SIZE, DEAD_PEER_RETRY_DELAY, View, ViewConfig};
