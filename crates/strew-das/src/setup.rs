//! Loads the mainnet trusted setup, once per process. That takes over a second of CPU time.

use std::{sync::OnceLock, thread, time::Instant};

use c_kzg::KzgSettings;

use crate::blocking::run_blocking;

static SETUP: OnceLock<&KzgSettings> = OnceLock::new();

pub(crate) fn get_setup() -> &'static KzgSettings {
    SETUP.get_or_init(|| {
        let start = Instant::now();
        // Precomputed tables would speed up only proving, and cost every node 96 MB.
        let setup = c_kzg::ethereum_kzg_settings(0);
        metrics::gauge!("strew_kzg_setup_seconds").set(start.elapsed());
        setup
    })
}

/// Loads the trusted setup, and blocks until it is loaded.
pub fn load_setup() {
    get_setup();
}

/// Starts to load the trusted setup on another thread. A node that stores cells should call this
/// at its start, since otherwise the sender of its first cell waits for the load.
pub fn preload_setup() {
    // Unlike a blocking task, a detached thread does not delay the exit of the process. If it
    // cannot be spawned, the first use loads the setup.
    _ = thread::Builder::new().name("strew-kzg".into()).spawn(load_setup);
}

/// Callers start their timeouts after this returns.
pub(crate) async fn wait_for_setup() {
    if SETUP.get().is_none() {
        run_blocking(load_setup).await;
    }
}
