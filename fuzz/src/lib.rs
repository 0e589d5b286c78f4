//! Each target passes bytes to one component that parses peer input or stored files, and panics if the component
//! panics, hangs or violates an invariant. `cargo fuzz` and the seeded tests run the targets.
//!
//! An input is a sequence of segments, each with a two-byte length prefix.

mod database;
mod harness;
mod seeds;
mod targets;

pub use database::fuzz_database;
pub use seeds::TARGETS;
pub use targets::{fuzz_decoder, fuzz_manifest, fuzz_parts, fuzz_responder, fuzz_utp};
