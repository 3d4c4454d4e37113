//! A kernel argument of any type, which needs no heap unless it is large.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::mem::MaybeUninit;

use super::{Arg, KernelArg};

/// Room for a view, which is the largest of the usual arguments.
type Room = UnsafeCell<MaybeUninit<[u64; 4]>>;

pub(super) struct ErasedArg<'a> {
    room: Room,
    /// Makes a pointer to the room into a pointer to the argument in it.
    unerase: fn(*mut ()) -> *const (dyn KernelArg + 'a),
    /// It owns the argument, and has the same auto traits as a box of it.
    owned: PhantomData<Box<dyn KernelArg + 'a>>,
}

/// Makes a large argument small.
struct Boxed<A>(Box<A>);

impl<A: KernelArg> KernelArg for Boxed<A> {
    fn as_arg(&self) -> Arg<'_> {
        self.0.as_arg()
    }
}

impl<'a> ErasedArg<'a> {
    #[inline]
    pub fn new<A: KernelArg + 'a>(arg: A) -> Self {
        if Self::has_room_for::<A>() {
            Self::in_room(arg)
        } else {
            Self::in_room(Boxed(Box::new(arg)))
        }
    }

    const fn has_room_for<A>() -> bool {
        size_of::<A>() <= size_of::<Room>() && align_of::<A>() <= align_of::<Room>()
    }

    #[inline]
    fn in_room<A: KernelArg + 'a>(arg: A) -> Self {
        assert!(Self::has_room_for::<A>());
        let room = Room::new(MaybeUninit::uninit());
        // SAFETY: the room is large enough and aligned, as was just asserted.
        unsafe { room.get().cast::<A>().write(arg) };
        Self { room, unerase: |room| room.cast::<A>().cast_const(), owned: PhantomData }
    }

    #[inline]
    pub fn as_arg(&self) -> Arg<'_> {
        // SAFETY: the room holds the argument until the drop.
        unsafe { &*(self.unerase)(self.room.get().cast()) }.as_arg()
    }
}

impl Drop for ErasedArg<'_> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the room holds the argument, which is never used again.
        unsafe { (self.unerase)(self.room.get().cast()).cast_mut().drop_in_place() }
    }
}
