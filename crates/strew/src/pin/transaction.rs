//! Creates pins: stores their samples locally, commits their labels, and renews their replicas.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use strew_republish::Coverage;
use strew_wire::{Key, Kind};
use tokio::io::AsyncRead;

use super::{
    error::{PinError, log_pin_error},
    manager::PinManager,
    renewal::{BATCH_SIZE, build_put_request, postpone_renewal, renew_pins},
};
use crate::{
    deadline::compute_deadline,
    file::{FileError, FileReport, Reader, Writer, get_with_retries, pin_samples},
    hold_guard::{HoldGuard, spawn_release},
    protocol::pin_table::Pin,
    samples::PutRequest,
    store::interface::{Hold, StoreError},
    types::{get::GetOptions, pin::PinOptions, put::PutOptions},
};

/// Pins that are being created and are not yet committed.
pub(crate) struct PinTransaction<'a> {
    manager: &'a PinManager,
    options: PinOptions,
    hold_guard: HoldGuard,
    is_file: bool,
    deadline: Option<Instant>,
}

impl<'a> PinTransaction<'a> {
    /// Allocates one hold for each of the distinct `keys`.
    pub(crate) async fn begin(
        manager: &'a PinManager,
        keys: &[Key],
        options: &PinOptions,
        kind: Kind,
    ) -> Result<Self, PinError> {
        let handle = &manager.handle;
        if options.until.is_some_and(|until| until <= handle.get_clock().now()) {
            return Err(PinError::Ended);
        }
        if !manager.wait_until_loaded().await {
            return Err(StoreError("its pins could not be read".into()).into());
        }
        let deadline = compute_deadline(options.put.timeout);
        // The new pins may need the capacity of removed ones.
        drop(manager.release_lock.write().await);
        handle.prepare_view(deadline).await;
        let mut state = handle.lock_state();
        state.check_record_capacity(keys)?;
        let hold_guard =
            HoldGuard::new(handle.clone(), state.announced_keys.pins.allocate_holds(keys.len()));
        let options = PinOptions { put: PutOptions { kind, ..options.put.clone() }, ..*options };
        Ok(Self { manager, options, hold_guard, is_file: false, deadline })
    }

    pub(crate) async fn fetch_samples(
        &self,
        keys: &[Key],
        part_of: Option<Key>,
    ) -> Result<(), FileError> {
        let options = GetOptions { kind: self.options.put.kind, part_of, ..GetOptions::default() };
        for keys in keys.chunks(BATCH_SIZE) {
            let values =
                get_with_retries(&self.manager.handle, keys, &options, self.deadline).await?;
            pin_samples(Some(&self.hold_guard), keys.iter().copied().zip(values).collect()).await?;
        }
        Ok(())
    }

    pub(crate) async fn fetch_file(&mut self, key: Key) -> Result<u64, FileError> {
        let options = GetOptions { max_file: self.options.max_file, ..GetOptions::default() };
        self.is_file = true;
        let reader =
            Reader::new(&self.manager.handle, Some(&self.hold_guard), key, &options, self.deadline);
        reader.read_range(&reader.read_root().await?, 0..u64::MAX, tokio::io::sink()).await
    }

    pub(crate) async fn put_file(
        &mut self,
        source: impl AsyncRead + Unpin,
    ) -> Result<FileReport, FileError> {
        self.is_file = true;
        Writer::new(&self.manager.handle, self.build_put_request(), Some(&self.hold_guard))
            .put_file(source)
            .await
    }

    /// Commits one pin for all samples.
    pub(crate) async fn commit_item(
        &mut self,
        key: Key,
        coverage: Coverage,
    ) -> Result<Vec<Pin>, PinError> {
        self.commit_pins([(key, Some(self.hold_guard.count_samples()), coverage)].into_iter()).await
    }

    /// Commits the pin of the file that [`Self::put_file`] has stored.
    pub(crate) async fn commit_file(&mut self, file: &FileReport) -> Result<(), PinError> {
        let pins = self.commit_item(file.key, Coverage::whole()).await?;
        postpone_renewal(&self.manager.handle, &pins, file.until);
        Ok(())
    }

    /// Commits one pin for each sample.
    pub(crate) async fn commit_samples(&mut self, keys: &[Key]) -> Result<Vec<Pin>, PinError> {
        self.commit_pins(keys.iter().map(|key| (*key, None, Coverage::whole()))).await
    }

    pub(crate) async fn renew_pins(&self, pins: &[Pin]) -> Result<(), PinError> {
        self.options.put.progress.add_to_total(
            pins.iter().filter(|pin| !pin.is_file).map(|pin| pin.members.unwrap_or(1)).sum(),
        );
        if pins.is_empty() {
            return Ok(());
        }
        renew_pins(&self.manager.handle, pins, self.build_put_request()).await
    }

    /// Commits one pin per hold, pairing the holds with `items` in order.
    async fn commit_pins(
        &mut self,
        items: impl Iterator<Item = (Key, Option<u64>, Coverage)>,
    ) -> Result<Vec<Pin>, PinError> {
        let (handle, mut unused_holds) = (&self.manager.handle, Vec::new());
        let put = PutOptions { progress: Default::default(), ..self.options.put.clone() };
        let (options, renewed) =
            (Arc::new(PinOptions { put, ..self.options }), handle.get_clock().now());
        let pin = |(hold, (key, members, coverage))| Pin {
            key,
            hold: Hold(hold),
            members,
            coverage,
            options: options.clone(),
            renewed,
            next_renewal: renewed,
            is_file: self.is_file,
            closest_nodes: None,
        };
        let mut pins: Vec<_> = self.hold_guard.holds.clone().zip(items).map(pin).collect();

        let update_guard = self.manager.update_lock.lock().await;
        for pin in pins.iter_mut().filter(|pin| pin.members.is_none()) {
            // Pinning only the root of a pinned file must not release the file's other samples.
            let table = &handle.lock_state().announced_keys.pins;
            if let Some(old) = table.by_key.get(&pin.key).filter(|old| old.members.is_some()) {
                unused_holds.push(pin.hold);
                (pin.hold, pin.members, pin.is_file) = (old.hold, old.members, old.is_file);
            }
        }
        handle.get_config().store.label(pins.iter().map(Pin::encode_label).collect()).await?;
        handle.update_state(|state| {
            state.announce_keys(pins.iter().map(|pin| pin.key).collect(), |keys| {
                unused_holds.extend(pins.iter().filter_map(|pin| keys.pins.insert(pin.clone())));
            })
        })?;
        self.hold_guard.holds = 0..0;
        drop(update_guard);
        handle.get_pin_notifier().notify_one();
        spawn_release(handle, unused_holds, ()).await.unwrap_or_else(log_pin_error);
        Ok(pins)
    }

    fn build_put_request(&self) -> PutRequest {
        build_put_request(&self.manager.handle, &self.options, self.get_min_lease(), self.deadline)
    }

    /// The shortest lease that receivers may grant. A pin is renewed, so the default lease only has
    /// to last until the next renewal.
    fn get_min_lease(&self) -> Duration {
        match self.options.put.lease {
            lease if lease == PutOptions::default().lease => {
                lease.min(self.manager.handle.get_config().republish.steady_state_max)
            }
            lease => lease,
        }
    }
}
