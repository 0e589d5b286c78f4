//! An idle timeout that does not run while a call is pending.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

/// The idle timeout of a connection or a transfer. Clones share their state.
#[derive(Clone)]
pub(super) struct IdleTimer {
    timeout: Duration,
    state: Arc<Mutex<State>>,
}

struct State {
    pending_count: usize,
    last_activity: Instant,
}

/// Suspends an [`IdleTimer`], which restarts when the guard is dropped.
pub(super) struct CallGuard(IdleTimer);

impl IdleTimer {
    pub(super) fn new(timeout: Duration) -> Self {
        let state = State { pending_count: 0, last_activity: Instant::now() };
        Self { timeout, state: Arc::new(Mutex::new(state)) }
    }

    pub(super) fn record_activity(&self) {
        self.state.lock().last_activity = Instant::now();
    }

    pub(super) fn begin_call(&self) -> CallGuard {
        self.state.lock().pending_count += 1;
        CallGuard(self.clone())
    }

    /// The time since the last activity, or zero while a call is pending.
    pub(super) fn get_idle_time(&self) -> Duration {
        let state = self.state.lock();
        if state.pending_count > 0 { Duration::ZERO } else { state.last_activity.elapsed() }
    }

    pub(super) async fn wait_for_expiry(&self) {
        while let idle_time = self.get_idle_time()
            && idle_time < self.timeout
        {
            sleep_until(Instant::now() + (self.timeout - idle_time)).await;
        }
    }
}

impl Drop for CallGuard {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.pending_count -= 1;
        state.last_activity = Instant::now();
    }
}
