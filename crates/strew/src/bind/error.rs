//! Why a node cannot start on a port of its own.

use std::{io, net::SocketAddr};

use strew_wire::NodeId;

use crate::config::ConfigError;

/// Why [`Node::bind`](crate::Node::bind) has failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum BindError {
    /// No address to listen on is set.
    #[error("`listen` has no address")]
    NoAddress,
    /// This setting has two addresses of one family.
    #[error("`{0}` takes one IPv4 and one IPv6 address at most")]
    DuplicateFamily(&'static str),
    /// An advertised address is unspecified, multicast or broadcast.
    #[error("the advertised address {0} is not a unicast address")]
    NotUnicast(SocketAddr),
    /// An advertised address has no socket of its family.
    #[error("the advertised address {0} needs a `listen` address of its family")]
    NoSocket(SocketAddr),
    /// No bootnode can be dialled. This is the first of them.
    #[error("bootnode {0} has no address of a family that `listen` has")]
    UnreachableBootnode(NodeId),
    /// The secret key is zero, or not below the order of the curve.
    #[error("the secret key is not a secp256k1 key")]
    InvalidKey,
    /// An address is in use, or does not belong to this machine.
    #[error("cannot listen on {0}")]
    Listen(SocketAddr, #[source] io::Error),
    /// discv5 did not start.
    #[error("cannot start discv5: {0}")]
    Discv5(String),
    /// The [`Config`](crate::Config) is invalid.
    #[error(transparent)]
    Config(#[from] ConfigError),
}

impl BindError {
    pub(super) fn from_discv5(error: impl ToString) -> Self {
        Self::Discv5(error.to_string())
    }
}
