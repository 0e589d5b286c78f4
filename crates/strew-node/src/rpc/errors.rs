//! Maps the library's errors to JSON-RPC errors.

use jsonrpsee::types::ErrorObjectOwned;
use strew::{FileError, GetError, PinError, ProvideError, PutError, StoreError};

use super::types::PutResult;

/// The code of an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i32)]
pub enum Code {
    /// The parameters are invalid. JSON-RPC defines this code.
    InvalidParams = -32602,
    /// The closest nodes do not have it.
    NotFound = -39001,
    /// Too few nodes have responded, or have stored replicas.
    Incomplete = -39002,
    /// The key is not that of a file.
    NotAFile = -39003,
    /// A setting or a limit of the node forbids the call.
    Refused = -39004,
    /// The node's store is full or has failed.
    Store = -39005,
}

impl Code {
    pub(super) fn with_message(self, message: impl ToString) -> ErrorObjectOwned {
        ErrorObjectOwned::owned(self as i32, message.to_string(), None::<()>)
    }
}

pub(super) trait ToRpcError: ToString + Sized {
    fn get_code(&self) -> Code;

    fn into_rpc(self) -> ErrorObjectOwned {
        self.get_code().with_message(self)
    }
}

impl ToRpcError for StoreError {
    fn get_code(&self) -> Code {
        Code::Store
    }
}

impl ToRpcError for ProvideError {
    fn get_code(&self) -> Code {
        Code::Refused
    }
}

impl ToRpcError for PutError {
    fn get_code(&self) -> Code {
        match self {
            Self::UnknownKind(_) | Self::NoLease => Code::InvalidParams,
            _ => Code::Incomplete,
        }
    }

    fn into_rpc(self) -> ErrorObjectOwned {
        let samples = match &self {
            Self::Incomplete(report) => {
                Some(Vec::from_iter(report.samples.iter().map(PutResult::from)))
            }
            _ => None,
        };
        ErrorObjectOwned::owned(self.get_code() as i32, self.to_string(), samples)
    }
}

impl ToRpcError for GetError {
    fn get_code(&self) -> Code {
        match self {
            Self::Store(_) => Code::Store,
            _ => Code::InvalidParams,
        }
    }
}

impl ToRpcError for FileError {
    fn get_code(&self) -> Code {
        match self {
            Self::Put(error) => error.get_code(),
            Self::Get(error) => error.get_code(),
            Self::NotThere(_) => Code::NotFound,
            Self::Malformed(_) => Code::NotAFile,
            Self::OutOfRange { .. } => Code::InvalidParams,
            Self::NoRoom => Code::Store,
            Self::TooLarge { .. } => Code::Refused,
            _ => Code::Incomplete,
        }
    }
}

impl ToRpcError for PinError {
    fn get_code(&self) -> Code {
        match self {
            Self::Fetch(error) => error.get_code(),
            Self::Provide(error) => error.get_code(),
            Self::Store(error) => error.get_code(),
            Self::Ended => Code::InvalidParams,
            _ => Code::Incomplete,
        }
    }
}
