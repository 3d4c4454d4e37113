//! Reuse of the memory that is allocated and dropped during a capture.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use super::Region;
use crate::base::Mutex;
use crate::driver::process;

/// The regions that one captured stream may allocate again, by size.
#[derive(Default)]
pub(crate) struct Scratch(Mutex<BTreeMap<usize, Vec<Arc<Region>>>>);

impl Scratch {
    /// The smallest region that has `bytes`.
    pub fn take(&self, bytes: usize) -> Option<Arc<Region>> {
        self.0.lock().range_mut(bytes..).find_map(|(_, regions)| regions.pop())
    }
}

/// Returns a region to its scratch when dropped, unless the capture has ended.
pub(crate) struct ScratchLease {
    region: Arc<Region>,
    scratch: Weak<Scratch>,
}

impl ScratchLease {
    pub fn new(region: &Arc<Region>, scratch: &Arc<Scratch>) -> Self {
        Self { region: region.clone(), scratch: Arc::downgrade(scratch) }
    }

    pub fn is_from(&self, scratch: &Arc<Scratch>) -> bool {
        self.scratch.as_ptr() == Arc::as_ptr(scratch)
    }

    pub fn has_expired(&self) -> bool {
        self.scratch.upgrade().is_none()
    }
}

impl Drop for ScratchLease {
    fn drop(&mut self) {
        if let Some(scratch) = self.scratch.upgrade().filter(|_| !process::is_forked()) {
            scratch.0.lock().entry(self.region.bytes()).or_default().push(self.region.clone());
        }
    }
}
