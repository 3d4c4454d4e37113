//! Which bits of a block have been given a value.

use std::collections::BTreeMap;
use std::ops::Range;

const PAGE_BYTES: usize = 1024;

/// The undefined bits of each of some bytes.
#[derive(Clone)]
pub(super) enum Masks {
    Same(u8),
    Each(Box<[u8]>),
}

pub(crate) struct Definedness {
    pages: Vec<Masks>,
    /// The end and the tenant of each range that is known to belong to a buffer of scratch, by its start.
    tenants: BTreeMap<usize, (usize, u64)>,
}

/// The parts of `bytes` that lie in one page each, as the page and the range within it.
fn parts(bytes: Range<usize>) -> impl Iterator<Item = (usize, Range<usize>)> {
    (bytes.start / PAGE_BYTES..bytes.end.div_ceil(PAGE_BYTES)).map(move |page| {
        let start = page * PAGE_BYTES;
        (page, bytes.start.saturating_sub(start)..PAGE_BYTES.min(bytes.end - start))
    })
}

impl Masks {
    fn part(&self, range: Range<usize>) -> Self {
        if let Self::Each(masks) = self { Self::Each(masks[range].into()) } else { self.clone() }
    }

    fn spelled_out(&mut self) -> &mut [u8] {
        match self {
            Self::Each(masks) => masks,
            Self::Same(mask) => {
                *self = Self::Each(vec![*mask; PAGE_BYTES].into());
                self.spelled_out()
            }
        }
    }
}

impl Definedness {
    pub fn new(bytes: usize) -> Self {
        Self {
            pages: vec![Masks::Same(u8::MAX); bytes.div_ceil(PAGE_BYTES)],
            tenants: BTreeMap::new(),
        }
    }

    /// The undefined bits of an aligned value.
    pub fn bits(&self, offset: usize, size: usize) -> u64 {
        let mask = |offset: usize| match &self.pages[offset / PAGE_BYTES] {
            Masks::Same(mask) => *mask,
            Masks::Each(masks) => masks[offset % PAGE_BYTES],
        };
        (offset..offset + size).rev().fold(0, |bits, offset| bits << 8 | u64::from(mask(offset)))
    }

    pub fn set_bits(&mut self, offset: usize, size: usize, bits: u64) {
        if self.bits(offset, size) != bits {
            self.pages[offset / PAGE_BYTES].spelled_out()[offset % PAGE_BYTES..][..size]
                .copy_from_slice(&bits.to_le_bytes()[..size]);
        }
    }

    /// The masks of `bytes`, in runs that each come with their length.
    pub(super) fn runs(&self, bytes: Range<usize>) -> Vec<(usize, Masks)> {
        parts(bytes).map(|(page, range)| (range.len(), self.pages[page].part(range))).collect()
    }

    pub(super) fn set(&mut self, bytes: Range<usize>, new: &Masks) {
        let mut done = 0;
        for (page, range) in parts(bytes) {
            let (page, len) = (&mut self.pages[page], range.len());
            match (&*page, new) {
                (Masks::Same(old), Masks::Same(new)) if old == new => {}
                _ if len == PAGE_BYTES => *page = new.part(done..done + len),
                (_, Masks::Same(mask)) => page.spelled_out()[range].fill(*mask),
                (_, Masks::Each(masks)) => {
                    page.spelled_out()[range].copy_from_slice(&masks[done..][..len])
                }
            }
            done += len;
        }
    }

    /// Gives `bytes` to a tenant, or with zero to none. What another tenant has left there is undefined for a new one.
    pub fn hand_over(&mut self, bytes: Range<usize>, tenant: u64) {
        let overlapping =
            self.tenants.range(..bytes.end).rev().take_while(|(_, (end, _))| *end > bytes.start);
        for (start, (end, earlier)) in
            Vec::from_iter(overlapping.map(|(&start, &rest)| (start, rest)))
        {
            self.tenants.remove(&start);
            self.tenants.extend((start < bytes.start).then_some((start, (bytes.start, earlier))));
            self.tenants.extend((end > bytes.end).then_some((bytes.end, (end, earlier))));
            if tenant != 0 && tenant != earlier {
                self.set(start.max(bytes.start)..end.min(bytes.end), &Masks::Same(u8::MAX));
            }
        }
        self.tenants.extend(
            (tenant != 0 && !bytes.is_empty()).then_some((bytes.start, (bytes.end, tenant))),
        );
    }
}
