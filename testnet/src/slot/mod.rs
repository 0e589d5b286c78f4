//! One Ethereum slot: a builder publishes a block, and every other node samples it.

mod block;
mod experiment;
mod gossip;
mod report;
mod settings;

pub use report::{GossipMetrics, SlotBytes, SlotReport, SlotSampling};
pub use settings::{GossipSettings, SlotRun, SlotStrategy, SlotWorkload};
