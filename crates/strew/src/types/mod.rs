//! The options, results and errors of the public API.

pub(crate) mod failure;
pub(crate) mod get;
pub(crate) mod limits;
pub(crate) mod peers;
pub(crate) mod pin;
pub(crate) mod progress;
pub(crate) mod provider;
pub(crate) mod put;
pub(crate) mod reachability;
pub(crate) mod report;
