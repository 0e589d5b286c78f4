//! Provider records. A node that holds key H announces it to the nodes closest to H, and
//! republishes the record before it expires.
//!
//! - The [`RepublishScheduler`] decides when each record is announced, and the [`Handler`] which
//!   announcements a receiver admits. Neither does I/O; the caller passes the time and the RNG.
//! - A [`RepublishState`] combines both for one node, as a state machine without I/O.
//! - A [`Republisher`] serves that state as the [`Service`](strew_wire::Service) of a
//!   [`Link`](strew_wire::Link), and [`run_republish`] is the task that sends its announcements.
//!   The [`Host`] supplies the held keys and their closest nodes.

#![warn(missing_debug_implementations)]

mod delivery;
mod handler;
mod outbox;
mod publisher;
mod records;
mod republisher;
mod run;
mod scheduler;
mod settings;
mod state;

pub use handler::{Handler, MayPublish};
pub use publisher::{Action, Holder, Publisher};
pub use records::{HolderRecords, Provider};
pub use republisher::Republisher;
pub use run::{Host, run_republish};
pub use scheduler::RepublishScheduler;
pub use settings::{
    COLD_START_MAX, LOOKAHEAD_MIN_SPACING, LOOKAHEAD_RECEIVER_CAP, Limits, Mode, REPUBLISH_FANOUT,
    REPUBLISH_LOOKAHEAD, STEADY_STATE_MAX, STEADY_STATE_MIN, Settings, SettingsError,
};
pub use state::{PendingProof, RepublishState, ServeStep};
pub use strew_wire::message::provider::{Coverage, MAX_BATCH_STORE_HASHES};
pub use strew_wire::rate::Rate;
