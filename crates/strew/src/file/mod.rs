//! Files: any number of bytes under one key, streamed in and out.
//!
//! `layout`, `stripe`, `builder` and `placement` define the format, and do no I/O. `writer`,
//! `reader`, `fetch`, `check` and `restoring` are sequences of puts and gets.

mod builder;
mod check;
mod fetch;
mod layout;
mod placement;
mod reader;
mod report;
mod restoring;
mod retry;
mod stripe;
mod transfer;
mod writer;

pub use builder::{FileHasher, cut_file};
pub(crate) use check::check_file;
pub use layout::{FILE_CHUNK, FileFormat, file_samples};
pub use placement::count_shard_replicas;
pub(crate) use reader::Reader;
pub use report::{FileCheck, FileError, FileInfo, FileReport};
pub(crate) use restoring::restore_file;
pub(crate) use retry::{get_with_retries, put_with_retries};
pub(crate) use transfer::pin_samples;
pub(crate) use writer::Writer;
