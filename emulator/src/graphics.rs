//! Stand-ins for Vulkan and OpenGL, for testing code that shares memory with them.
//!
//! The test plays the graphics API: it creates [`Memory`] and [`Semaphore`]s, exports them, and
//! reads, writes, waits and signals from the host.
//!
//! The emulator reports a semaphore that is destroyed too early, a stream's signal that changes nothing, and memory
//! that is used while it is unmapped. It does not report a race between a stream and the test, so check
//! the values. Nor does it report a wait for a binary semaphore that is enqueued before its signal.

use std::marker::PhantomData;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use cudrive_sys::CUDA_ARRAY3D_DESCRIPTOR;

use crate::machine::{
    self, CURRENT_OPENGL, Export, GlObject, Id, Payload, Shared, SharedBytes, fresh_id,
};

/// An allocation of a graphics API's. It starts as zeros.
#[derive(Debug)]
pub struct Memory {
    bytes: Arc<SharedBytes>,
    export: Export,
}

impl Memory {
    /// Allocates `bytes` bytes on the GPU that has the ordinal `device`.
    pub fn new(device: usize, bytes: usize) -> Self {
        let bytes = Arc::new(SharedBytes::new(device, bytes));
        Self { export: Export::new(Shared::Memory(bytes.clone())), bytes }
    }

    /// Returns a new descriptor, which can be imported while this value lives.
    pub fn export(&self) -> OwnedFd {
        self.export.descriptor()
    }

    /// Returns the bytes as they are now.
    pub fn read(&self) -> Vec<u8> {
        self.bytes.with(&mut machine::lock(), |bytes| bytes.to_vec())
    }

    /// Overwrites the bytes from `offset` on.
    ///
    /// # Panics
    /// If they lie beyond the allocation.
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        let end = offset.checked_add(bytes.len()).filter(|&end| end <= self.bytes.len);
        let end = end.expect("the bytes lie beyond the allocation");
        self.bytes.with(&mut machine::lock(), |all| all[offset..end].copy_from_slice(bytes));
    }
}

/// A semaphore of a graphics API's. A binary one counts as 1 while it is signaled, and else as 0.
#[derive(Debug)]
pub struct Semaphore {
    payload: Arc<Payload>,
    export: Export,
}

impl Semaphore {
    /// Creates a binary semaphore, which is not signaled, on the GPU that has the ordinal `device`.
    pub fn binary(device: usize) -> Self {
        Self::new(Payload::new(device, false))
    }

    /// Creates a timeline semaphore, whose count is 0.
    pub fn timeline(device: usize) -> Self {
        Self::new(Payload::new(device, true))
    }

    fn new(payload: Payload) -> Self {
        let payload = Arc::new(payload);
        Self { export: Export::new(Shared::Semaphore(payload.clone())), payload }
    }

    /// Returns a new descriptor, which can be imported while this value lives.
    pub fn export(&self) -> OwnedFd {
        self.export.descriptor()
    }

    /// Returns the count.
    pub fn value(&self) -> u64 {
        self.payload.count.load(Ordering::Relaxed)
    }

    /// Sets the count. A binary semaphore ignores `value`.
    pub fn signal(&self, value: u64) {
        machine::lock().signal_from_host(&self.payload, value);
    }

    /// Blocks until the count has reached `value`. A binary semaphore ignores `value`, and is reset.
    pub fn wait(&self, value: u64) {
        let mut state = machine::lock();
        state.wait_until(|_| self.payload.has_reached(value));
        state.end_wait_on_host(&self.payload);
    }
}

/// An OpenGL context, which is current on this thread until it is dropped.
#[derive(Debug)]
pub struct GlContext {
    id: Id,
    previous: Option<(Id, usize)>,
    not_send: PhantomData<*const ()>,
}

impl GlContext {
    /// Creates a context on the GPU that has the ordinal `device`.
    pub fn new(device: usize) -> Self {
        let id = fresh_id();
        Self { id, previous: CURRENT_OPENGL.replace(Some((id, device))), not_send: PhantomData }
    }

    /// Creates a buffer over all of `memory`, and returns its name.
    pub fn create_buffer(&self, memory: &Memory) -> u32 {
        self.add(GlObject { bytes: memory.bytes.clone(), image: None })
    }

    /// Creates a texture whose texels lie in `memory` row by row, and returns its name.
    ///
    /// # Panics
    /// If the texels do not fit, or their format is not one of integers or floats.
    pub fn create_texture(&self, memory: &Memory, description: CUDA_ARRAY3D_DESCRIPTOR) -> u32 {
        let fits = machine::array_bytes(&description).is_ok_and(|bytes| bytes <= memory.bytes.len);
        assert!(fits, "{description:?} does not describe a texture that fits in the memory");
        self.add(GlObject { bytes: memory.bytes.clone(), image: Some(description) })
    }

    fn add(&self, object: GlObject) -> u32 {
        let mut state = machine::lock();
        let objects = state.graphics.opengl.entry(self.id).or_default();
        objects.push(object);
        objects.len() as u32
    }
}

impl Drop for GlContext {
    fn drop(&mut self) {
        machine::lock().graphics.opengl.remove(&self.id);
        if CURRENT_OPENGL.get().is_some_and(|(id, _)| id == self.id) {
            CURRENT_OPENGL.set(self.previous);
        }
    }
}
