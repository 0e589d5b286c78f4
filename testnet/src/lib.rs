//! Local strew networks, for tests and for measurements.
//!
//! A [`Testnet`] runs either stock discv5 services on loopback UDP or the same strew nodes on a
//! simulated network with virtual time. It has a global list of nodes, which no node has, and uses
//! it only to fill routing tables during setup and to verify results. [`Run`] is one experiment:
//! start, put, read back, report. [`sweep`] and [`bench`](mod@bench) repeat it.

pub mod bench;
pub mod slot;
pub mod sweep;

mod bare_request;
mod byzantine;
mod charts;
mod dispatch;
mod error;
mod experiment;
mod faults;
mod floor;
mod host;
mod jobs;
mod meter;
mod network;
mod outputs;
mod reading;
mod relay;
mod report;
mod run;
mod snapshot;
mod spec;
mod statistics;
mod strategy;
mod strategy_options;
mod tables;
mod talk_counter;
mod trace;
mod udp;
mod validator;
mod workload;

pub use error::Error;
pub use faults::add_sybils;
pub use host::Host;
pub use jobs::{Gauge, Watcher};
pub use meter::{Cost, count_written_bytes, read_resident_memory};
pub use network::Testnet;
pub use outputs::{Outputs, Provenance, write_csv};
pub use report::{
    GetMetrics, Load, NodeRow, PutMetrics, Report, Rows, SampleRow, SamplerMetrics, SamplerRow,
    Slot, WarmUpMetrics,
};
pub use run::Run;
pub use snapshot::StoreSnapshot;
pub use spec::{ByzantineMode, Geography, Spec, Tables, ValidatorCost};
pub use statistics::MedianRange;
pub use strategy_options::{Forwarding, Recursion, Replication, Strategy};
pub use udp::{Loopback, Service};
pub use workload::{Workload, samples};
