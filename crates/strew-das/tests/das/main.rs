//! Blobs on simulated networks, with real proofs.

mod blocks;
mod network;
mod vectors;
