//! The errors that prevent a testnet from running.

use std::{io, path::PathBuf};

/// The errors that prevent a testnet from running.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The settings are out of range or conflict.
    #[error("{0}")]
    Settings(String),
    /// The file to put cannot be read.
    #[error("cannot read {0:?}")]
    File(PathBuf, #[source] io::Error),
    /// A result cannot be written.
    #[error("cannot write {0:?}")]
    Output(PathBuf, #[source] io::Error),
    /// The open-file limit is too low for the sockets of all nodes.
    #[error(
        "this network needs {needed} open files and the limit is {allowed}; \
         raise it with `ulimit -n {needed}`, or use fewer nodes"
    )]
    OpenFiles {
        /// The required number of open files.
        needed: u64,
        /// The highest limit that the process can set without privileges.
        allowed: u64,
    },
    /// A socket or a thread could not be created.
    #[error("cannot set up the network")]
    Io(#[from] io::Error),
    /// A discv5 service did not start.
    #[error("cannot start discv5: {0}")]
    Discv5(String),
    /// A node did not start.
    #[error(transparent)]
    Node(#[from] strew::ConfigError),
}

impl Error {
    /// Fails with the message of the first conflict that applies.
    pub(crate) fn check_conflicts(conflicts: &[(bool, &str)]) -> Result<(), Self> {
        let conflict = conflicts.iter().find(|(applies, _)| *applies);
        conflict.map_or(Ok(()), |(_, message)| Err(Self::Settings((*message).into())))
    }
}
