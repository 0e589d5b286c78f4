//! Exit codes and error messages.

use std::{
    io::{self, Write},
    process::ExitCode,
};

use strew_node::rpc::{ClientError, Code};

pub(crate) const HELP: &str = "Exit codes: 0 done, 1 failed in the network or the store, or timed \
    out, 2 bad input, 3 not found, 4 no access to the node, 130 interrupted";

/// An error message with its exit code.
#[derive(Debug, thiserror::Error)]
#[error("{1}")]
pub(crate) struct Exit(pub(crate) Status, pub(crate) String);

#[derive(Clone, Copy, Debug)]
pub(crate) enum Status {
    Failed = 1,
    BadInput = 2,
    NotFound = 3,
    NoAccess = 4,
    Interrupted = 130,
}

pub(crate) fn build_interrupt_error() -> anyhow::Error {
    Exit(Status::Interrupted, "interrupted".into()).into()
}

pub(crate) fn has_code(error: &ClientError, code: Code) -> bool {
    matches!(error, ClientError::Call(error) if error.code() == code as i32)
}

/// Prints `error`, and returns its exit code.
pub(crate) fn report_error(error: &anyhow::Error) -> ExitCode {
    let Exit(status, message) = match (error.downcast_ref(), error.downcast_ref()) {
        (Some(Exit(status, _)), _) => Exit(*status, format!("{error:#}")),
        (_, Some(call @ ClientError::Call(object))) => {
            let status = match () {
                () if has_code(call, Code::NotFound) => Status::NotFound,
                () if has_code(call, Code::Incomplete) || has_code(call, Code::Store) => {
                    Status::Failed
                }
                () => Status::BadInput,
            };
            Exit(status, object.message().into())
        }
        (_, Some(_)) => Exit(
            Status::NoAccess,
            format!("cannot call the node (see --rpc and --token-file): {}", error.root_cause()),
        ),
        // The reader of the output has closed it, which needs no message.
        _ if error
            .downcast_ref()
            .is_some_and(|error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe) =>
        {
            return ExitCode::from(Status::Failed as u8);
        }
        _ => Exit(Status::BadInput, format!("{error:#}")),
    };
    // The write fails after the terminal has closed.
    _ = writeln!(io::stderr(), "error: {}", sanitize_text(&message));
    ExitCode::from(status as u8)
}

/// Replaces control characters, so text from a server or a file cannot contain escape sequences.
pub(crate) fn sanitize_text(text: &str) -> String {
    text.replace("\r\n", "\n").replace(|c: char| c.is_control() && c != '\n', "\u{fffd}")
}
