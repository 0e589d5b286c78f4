//! Whole blocks: their blobs are published and sampled by columns.

mod commitments;
mod publishing;
mod reading;
mod segment;

pub use commitments::{BlockCommitments, BlockError, VersionedHash};
pub use publishing::ProvenBlob;
pub use reading::{BlockSampleOptions, BlockVerdict, Column, SamplingEvent};
pub use segment::{MAX_SEGMENT_CELLS, SEGMENT, SegmentValidator};
