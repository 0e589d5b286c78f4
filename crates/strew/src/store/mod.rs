//! Storage for the samples that a node has acknowledged.

pub(crate) mod flush_guard;
pub(crate) mod interface;
pub(crate) mod memory;
