//! Ethereum data availability (EIP-7594) on strew.
//!
//! A [`Blob`] extends to 128 [`Cell`]s, of which any 64 recover it. Each is a sample whose key
//! follows from the blob's [`Commitment`] and the cell's index, so a block is all that a sampler
//! needs. Give every node a [`CellValidator`], and then:
//!
//! ```no_run
//! # async fn run(node: strew::Node, blob: strew_das::Blob) -> Result<(), Box<dyn std::error::Error>> {
//! use strew_das::{Availability, Das, SampleOptions};
//!
//! let das = Das::new(node);
//! let commitment = das.publish(vec![blob], &Default::default()).await?[0];
//! let sampled = das.sample(commitment, &SampleOptions::default()).await?;
//! assert!(matches!(sampled, Availability::Available { .. }));
//! # Ok(()) }
//! ```

#![warn(missing_debug_implementations)]

mod blob;
mod blob_file;
mod block;
mod blocking;
mod cell;
mod das;
mod kzg;
mod sampling;
mod search;
mod setup;
mod validator;

pub use blob::{BLOB_BYTES, Blob, BlobError};
pub use block::{
    BlockCommitments, BlockError, BlockSampleOptions, BlockVerdict, Column, MAX_SEGMENT_CELLS,
    ProvenBlob, SEGMENT, SamplingEvent, SegmentValidator, VersionedHash,
};
pub use cell::{
    CELL, CELL_BYTES, CELL_VALUE_BYTES, CELLS, Cell, CellError, Commitment, ParseCommitmentError,
    RECOVERY_THRESHOLD,
};
pub use das::Das;
pub use kzg::{TooFewCells, prove_blobs, recover_cells, verify_cells};
pub use sampling::{Availability, Confidence, InvalidConfidence, SampleOptions};
pub use search::RecoverError;
pub use setup::{load_setup, preload_setup};
pub use validator::CellValidator;
