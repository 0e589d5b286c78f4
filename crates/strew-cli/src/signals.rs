//! The signals that request a shutdown.

use std::io;

/// Installs handlers for SIGINT, SIGTERM and SIGHUP, and returns a future for the first to arrive.
#[cfg(unix)]
pub(crate) fn listen_for_shutdown() -> io::Result<impl Future<Output = ()>> {
    use tokio::signal::unix::{SignalKind, signal};

    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut hangup = can_handle_sighup().then(|| signal(SignalKind::hangup())).transpose()?;
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
            Some(()) = async { hangup.as_mut()?.recv().await } => {}
        }
    })
}

/// A handler would replace the `SIG_IGN` that `nohup` sets. Only procfs reports that disposition
/// without `unsafe`, so SIGHUP keeps its inherited disposition on systems without procfs.
#[cfg(unix)]
fn can_handle_sighup() -> bool {
    const SIGHUP_MASK: u128 = 1;
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    (status.lines().find_map(|line| line.strip_prefix("SigIgn:")))
        .and_then(|mask| u128::from_str_radix(mask.trim(), 16).ok())
        .is_some_and(|ignored| ignored & SIGHUP_MASK == 0)
}

/// Installs handlers for Ctrl-C and for closing the console, and returns a future for either.
#[cfg(windows)]
pub(crate) fn listen_for_shutdown() -> io::Result<impl Future<Output = ()>> {
    use tokio::signal::windows::{ctrl_c, ctrl_close};

    let (mut interrupt, mut close) = (ctrl_c()?, ctrl_close()?);
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = close.recv() => {}
        }
    })
}
