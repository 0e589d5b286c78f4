//! The protocol logic of a node, as one state machine: [`state::NodeState`].
//!
//! Nothing here performs I/O, takes a lock, reads a clock or uses a global RNG. The time and the
//! link's status are arguments, and slow work is returned as a [`job::Job`].

pub(crate) mod announcements;
pub(crate) mod environment;
pub(crate) mod job;
mod maintenance;
pub(crate) mod operation;
pub(crate) mod output;
pub(crate) mod pin_table;
pub(crate) mod polling;
mod pool;
pub(crate) mod query;
pub(crate) mod quota;
pub(crate) mod reachability;
pub(crate) mod responder;
pub(crate) mod settings;
pub(crate) mod state;
pub(crate) mod subscriptions;
pub(crate) mod view;
