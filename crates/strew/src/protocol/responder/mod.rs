//! Serves the requests of other nodes. Each request is a state machine that yields jobs until it has
//! a response.

mod closer;
mod context;
mod forwarding;
mod get;
mod keys;
mod probe;
mod request;
mod samples;
mod styles;
mod subscribe;

pub(crate) use context::{Context, ResponderState, Step};
pub(crate) use request::InboundRequest;
