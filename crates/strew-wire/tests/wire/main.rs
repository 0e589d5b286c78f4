//! The codec, and the link on the simulated network.

mod codec;
mod congestion;
mod harness;
mod link;
mod parity;
mod parts;
mod streams;
