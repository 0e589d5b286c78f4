//! Flushes a store once, when its node is shut down or dropped.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::runtime::Handle;

use super::interface::SampleStore;

pub(crate) struct FlushGuard(Mutex<Option<Arc<dyn SampleStore>>>);

impl FlushGuard {
    pub(crate) fn new(store: Arc<dyn SampleStore>) -> Self {
        Self(Mutex::new(Some(store)))
    }

    pub(crate) fn flush_store(&self) -> impl Future<Output = ()> + use<> {
        let store = self.0.lock().take();
        async {
            let Some(store) = store else { return };
            let result = store.flush().await;
            result.unwrap_or_else(|error| tracing::debug!(%error, "cannot flush the store"));
        }
    }
}

impl Drop for FlushGuard {
    fn drop(&mut self) {
        if let (true, Ok(runtime)) = (self.0.get_mut().is_some(), Handle::try_current()) {
            runtime.spawn(self.flush_store());
        }
    }
}
