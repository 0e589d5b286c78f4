//! Why a node cannot start, or has stopped.

use std::{io, net::SocketAddr, path::PathBuf};

use strew::BindError;

use crate::disk::DiskError;

/// Why a node cannot start, or has stopped.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file or directory cannot be read or created.
    #[error("cannot use {0:?}")]
    File(PathBuf, #[source] io::Error),
    /// The content of a file is invalid.
    #[error("{0:?}: {1}")]
    Content(PathBuf, String),
    /// The settings are invalid or contradict each other.
    #[error("{0}")]
    Settings(String),
    /// The database cannot be opened or written.
    #[error("cannot use {0:?}")]
    Database(PathBuf, #[source] DiskError),
    /// An address is in use, or does not belong to this machine.
    #[error("cannot listen on {0}")]
    Listen(SocketAddr, #[source] io::Error),
    /// discv5 did not start.
    #[error("cannot start discv5: {0}")]
    Discv5(String),
    /// strew did not start.
    #[error(transparent)]
    Node(#[from] strew::ConfigError),
}

/// Names the flags in place of the settings of [`strew::BindConfig`].
impl From<BindError> for Error {
    fn from(error: BindError) -> Self {
        Self::Settings(match error {
            BindError::Listen(address, error) => return Self::Listen(address, error),
            BindError::Discv5(reason) => return Self::Discv5(reason),
            BindError::Config(error) => return Self::Node(error),
            BindError::DuplicateFamily(flag) => {
                format!("--{flag} takes one IPv4 and one IPv6 address at most")
            }
            BindError::NotUnicast(address) => format!("--advertise {address} names no host"),
            BindError::NoSocket(address) => {
                format!("--advertise {address} needs a --listen of its family")
            }
            BindError::UnreachableBootnode(id) => {
                format!("bootnode {id} has no address of a family that --listen has")
            }
            other => other.to_string(),
        })
    }
}
