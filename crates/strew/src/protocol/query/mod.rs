//! The batched query that put, get and the searches for peers and providers share.
//!
//! A query has no rounds: a response advances only its own keys, and a slow peer delays only the
//! keys that are queued for it. On every event for a key:
//!
//! 1. `candidates` ranks the usable peers for the key.
//! 2. A `policy` decides which of them receive it next.
//! 3. The `router` appends the key to the queues of those peers.
//! 4. The `batcher` converts each queue into requests, which a [`QueryHandler`] encodes.
//!
//! `lookup` tracks the requests in flight, and `state` adds deadlines and verification.
//! `replication` lets holders make the further replicas of a put, and `lag` finds slow peers.

mod batcher;
mod candidates;
mod context;
mod event;
mod handler;
mod key_table;
mod lag;
mod lookup;
mod overdue;
mod peer_queue;
mod peer_table;
mod policy;
mod replication;
mod request;
mod router;
mod state;

pub(crate) use batcher::Capacity;
pub(crate) use context::{QueryKind, SEARCH_WIDTH};
pub(crate) use event::QueryEvent;
pub(crate) use handler::{ParsedResponse, QueryHandler, pack_key_run, pack_keys};
pub(crate) use key_table::{KeyResult, KeyTable};
pub(crate) use lookup::Transmit;
pub(crate) use request::{KeyIndex, Outcome, PendingRequest, RequestId, RequestKind};
pub(crate) use state::{Query, QueryStatus, compute_soft_deadline};
