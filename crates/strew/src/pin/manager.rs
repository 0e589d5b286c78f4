//! Loads the pins, renews them when they are due, and removes them.

use std::{sync::Arc, time::Duration};

use strew_wire::Key;
use tokio::sync::{Mutex, RwLock, watch};

use super::{
    error::{PinError, log_pin_error},
    renewal::{build_put_request, renew_pins},
};
use crate::{
    driver::Handle,
    hold_guard::spawn_release,
    protocol::pin_table::Pin,
    store::interface::StoreError,
    types::{pin::PinInfo, report::PutError},
};

pub(crate) struct PinManager {
    pub(super) handle: Handle,
    /// Whether the pins could be read from the store, once that has been tried.
    is_loaded: watch::Sender<Option<bool>>,
    /// Serializes pin updates, so that the store and the pin table remain consistent.
    pub(super) update_lock: Mutex<()>,
    /// Held for reading while the samples of a removed pin are being released.
    pub(super) release_lock: Arc<RwLock<()>>,
}

impl PinManager {
    pub(crate) fn new(handle: Handle) -> Self {
        Self {
            handle,
            is_loaded: watch::Sender::new(None),
            update_lock: Mutex::new(()),
            release_lock: Arc::default(),
        }
    }

    /// Loads the pins and starts publishing. Then renews pins when they are due, and releases those
    /// that expire.
    pub(crate) async fn run_renewal(self: Arc<Self>) {
        let (handle, clock) = (&self.handle, self.handle.get_clock());
        self.load_pins().await.unwrap_or_else(log_pin_error);
        if self.abandon_loading() {
            handle.start_publishing();
        }
        loop {
            let update_guard = self.update_lock.lock().await;
            let (ended, due, next_end) = {
                let pins = &mut handle.lock_state().announced_keys.pins;
                (pins.take_ended(clock.now()), pins.take_due(), pins.get_next_end())
            };
            drop(update_guard);
            spawn_release(handle, ended, ()).await.unwrap_or_else(log_pin_error);
            self.renew_due_pins(due).await;
            tokio::select! {
                biased;
                () = handle.get_pin_notifier().notified() => {}
                () = clock.sleep_until(next_end) => {}
            }
        }
    }

    /// Ends the wait for pins that have not been loaded, and returns whether they had not.
    pub(crate) fn abandon_loading(&self) -> bool {
        self.is_loaded
            .send_if_modified(|is_loaded| is_loaded.is_none() && !*is_loaded.insert(false))
    }

    /// Waits until the pins are loaded, and returns whether loading succeeded.
    pub(super) async fn wait_until_loaded(&self) -> bool {
        let mut is_loaded = self.is_loaded.subscribe();
        is_loaded.wait_for(Option::is_some).await.is_ok_and(|is_loaded| *is_loaded == Some(true))
    }

    pub(crate) async fn list_pins(&self) -> Vec<PinInfo> {
        self.wait_until_loaded().await;
        let describe_pin = |pin: &Pin| PinInfo {
            key: pin.key,
            samples: pin.members.unwrap_or(1),
            until: pin.options.until,
        };
        self.handle.lock_state().announced_keys.pins.by_key.values().map(describe_pin).collect()
    }

    /// Returns how many of the pins existed.
    pub(crate) async fn remove_pins(&self, keys: &[Key]) -> Result<usize, StoreError> {
        self.wait_until_loaded().await;
        let release_guard = self.release_lock.clone().read_owned().await;
        let update_guard = self.update_lock.lock().await;
        let remove_pin = |key| self.handle.lock_state().announced_keys.pins.remove(key);
        let holds = Vec::from_iter(keys.iter().filter_map(remove_pin));
        let (count, release) = (holds.len(), spawn_release(&self.handle, holds, release_guard));
        drop(update_guard);
        release.await.map(|()| count)
    }

    /// Loads the pins from the store, and releases the holds that a crash left uncommitted or
    /// superseded.
    async fn load_pins(&self) -> Result<(), StoreError> {
        let store = &self.handle.get_config().store;
        let (mut holds, mut unused_holds) = (store.holds().await?, Vec::new());
        holds.sort_unstable_by_key(|(hold, _)| *hold);
        for (hold, label) in holds {
            let pins = &mut self.handle.lock_state().announced_keys.pins;
            pins.next_hold = hold.0 + 1;
            match Pin::from_label(hold, &label) {
                Some(pin) => unused_holds.extend(pins.insert(pin)),
                None if label.is_empty() => unused_holds.push(hold),
                None => {
                    log_pin_error("cannot decode the label of a hold; its samples remain pinned")
                }
            }
        }
        self.is_loaded.send_replace(Some(true));
        self.handle.start_publishing();
        store.unpin(&unused_holds).await?;
        self.handle.update_state(|state| state.schedule_expiry());
        Ok(())
    }

    /// Pins with equal options are renewed together, even if separate calls created them.
    async fn renew_due_pins(&self, mut due: Vec<Pin>) {
        let get_group = |Pin { options, .. }: &Pin| {
            (options.put.kind, options.put.replicas, options.put.lease, options.until)
        };
        due.sort_by_key(get_group);
        for group in Vec::from_iter(due.chunk_by(|a, b| get_group(a) == get_group(b))) {
            // Any lease is accepted, since there is no caller that could request a shorter one.
            let request = build_put_request(&self.handle, &group[0].options, Duration::ZERO, None);
            let result = renew_pins(&self.handle, group, request).await;
            let mut state = self.handle.lock_state();
            if matches!(result, Err(PinError::Copies(PutError::NoPeers))) || state.view.is_offline()
            {
                state.announced_keys.pins.reset_renewal_times(group);
            }
            result.unwrap_or_else(log_pin_error);
        }
    }
}
