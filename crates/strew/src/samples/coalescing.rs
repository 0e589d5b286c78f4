//! Merges calls that run at the same time into groups.
//!
//! A few calls run at once by themselves. Further ones collect in a group, which starts when a
//! running one ends, or after [`MAX_DELAY`]. Every member of a group polls its shared future, so
//! the group is cancelled when the last of them is dropped.

use std::{sync::Arc, time::Duration};

use futures::{
    FutureExt,
    future::{BoxFuture, Shared, WeakShared},
};
use parking_lot::Mutex;
use tokio::{
    sync::{Semaphore, SemaphorePermit},
    time::timeout,
};

/// The calls and groups that run without a delay.
const MAX_UNDELAYED_CALLS: usize = 2;

const MAX_DELAY: Duration = Duration::from_millis(2);

const MAX_GROUP_ITEMS: usize = 8192;

/// Calls have items of type `T`, and are merged if their options `O` are equal. A group's result is `R`.
pub(super) struct Coalescer<O, T, R> {
    slots: Arc<Semaphore>,
    /// The groups that may not have started.
    groups: Mutex<Vec<Group<O, T, R>>>,
}

struct Group<O, T, R> {
    options: O,
    /// `None` once the group has started.
    items: Arc<Mutex<Option<Vec<T>>>>,
    result: WeakShared<BoxFuture<'static, Arc<R>>>,
}

impl<O, T, R> Default for Coalescer<O, T, R> {
    fn default() -> Self {
        Self { slots: Arc::new(Semaphore::new(MAX_UNDELAYED_CALLS)), groups: Mutex::default() }
    }
}

impl<O: PartialEq, T: Clone + Send + 'static, R: Send + Sync + 'static> Coalescer<O, T, R> {
    /// Returns a slot if the caller may run by itself.
    pub(super) fn try_acquire_slot(&self) -> Option<SemaphorePermit<'_>> {
        self.slots.try_acquire().ok()
    }

    /// Returns the result of `run` for a group that contains `items`, and the index of their first.
    pub(super) fn join_group<F: Future<Output = R> + Send>(
        &self,
        options: O,
        items: &[T],
        run: impl FnOnce(Vec<T>) -> F + Send + 'static,
    ) -> (Shared<BoxFuture<'static, Arc<R>>>, usize) {
        let mut groups = self.groups.lock();
        groups.retain(|group| Arc::strong_count(&group.items) > 1 && group.items.lock().is_some());
        for group in groups.iter().filter(|group| group.options == options) {
            if let Some(all) = group.items.lock().as_mut().filter(|all| all.len() < MAX_GROUP_ITEMS)
                && let Some(result) = group.result.upgrade()
            {
                all.extend_from_slice(items);
                return (result, all.len() - items.len());
            }
        }
        let (slots, items) = (self.slots.clone(), Arc::new(Mutex::new(Some(items.to_vec()))));
        let group_items = items.clone();
        let result = async move {
            let _slot = timeout(MAX_DELAY, slots.acquire()).await;
            let items = group_items.lock().take().unwrap_or_default();
            Arc::new(run(items).await)
        };
        let result = result.boxed().shared();
        groups.extend(result.downgrade().map(|result| Group { options, items, result }));
        (result, 0)
    }
}
