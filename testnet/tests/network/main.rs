//! Integration tests on simulated networks with virtual time, and on real discv5 services on
//! loopback.

mod churn;
mod coalescing;
mod durability;
mod embedding;
mod emulation;
mod experiments;
mod faults;
mod files;
mod get;
mod harness;
mod hostile;
mod large;
mod loopback;
mod outages;
mod peers;
mod providers;
mod put;
mod reachability;
mod renewal;
mod repair;
mod replication;
mod slots;
mod stores;
mod subscriptions;
mod workloads;
