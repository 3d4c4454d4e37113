//! A list of objects that it does not keep alive.

use std::sync::{Arc, Weak};

use super::Mutex;

pub(crate) struct WeakList<T>(Mutex<Vec<Weak<T>>>);

impl<T> Default for WeakList<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T> WeakList<T> {
    pub fn push(&self, object: &Arc<T>) {
        // Dropped after the lock, since an object may have lost its last other owner meanwhile.
        let mut live = Vec::new();
        let mut all = self.0.lock();
        // Only a full list is swept, so that a push takes constant time on average.
        if all.len() == all.capacity() {
            live.extend(all.drain(..).filter_map(|object| object.upgrade()));
            all.reserve(2 * live.len());
            all.extend(live.iter().map(Arc::downgrade));
        }
        all.push(Arc::downgrade(object));
    }

    pub fn live(&self) -> Vec<Arc<T>> {
        self.0.lock().iter().filter_map(Weak::upgrade).collect()
    }
}
