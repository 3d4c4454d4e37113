//! A list that is usually short.

/// Holds two items without the heap, which is all that one stream's uses of a buffer need.
pub(super) struct Few<T> {
    inline: [Option<T>; 2],
    pub spilled: Vec<T>,
}

impl<T> Default for Few<T> {
    fn default() -> Self {
        Self { inline: [None, None], spilled: Vec::new() }
    }
}

impl<T> Few<T> {
    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.inline.iter().flatten().chain(&self.spilled)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.inline.iter_mut().flatten().chain(&mut self.spilled)
    }

    #[inline]
    pub fn push(&mut self, item: T) {
        match self.inline.iter_mut().find(|slot| slot.is_none()) {
            Some(slot) => *slot = Some(item),
            None => self.spilled.push(item),
        }
    }

    /// Removes each item that `goes`, and hands it to `taker`.
    pub fn remove(&mut self, mut goes: impl FnMut(&T) -> bool, mut taker: impl FnMut(T)) {
        self.inline
            .iter_mut()
            .filter_map(|slot| slot.take_if(|item| goes(item)))
            .for_each(&mut taker);
        self.spilled.extract_if(.., |item| goes(item)).for_each(taker);
    }
}
