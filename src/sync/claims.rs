//! The bytes of one region that the host holds, or that a thread is still enqueueing work on.

use std::sync::Arc;

use super::StreamClock;
use crate::base::{AccessKind, ByteRange, InlineVec, RangeMap};
use crate::driver::process::ThreadTag;

/// Further claims go into a map, so that thousands of them need no scan.
const MOST_LISTED: usize = 8;

/// Why no work may use a region for now.
pub(crate) struct Barred {
    pub reason: &'static str,
    /// The driver would not even take the addresses for a graph's node.
    pub is_unmapped: bool,
}

#[derive(Clone)]
pub(super) enum Holder {
    HostGuard,
    Bar(&'static Barred),
    /// The thread is enqueueing work on that stream, so no event can cover the use yet.
    RangeLock(ThreadTag, Arc<StreamClock>),
}

impl PartialEq for Holder {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::HostGuard, Self::HostGuard) => true,
            (Self::Bar(a), Self::Bar(b)) => std::ptr::eq(*a, *b),
            (Self::RangeLock(a, on_a), Self::RangeLock(b, on_b)) => {
                a == b && Arc::ptr_eq(on_a, on_b)
            }
            _ => false,
        }
    }
}

type Claim = (Holder, AccessKind);

#[derive(Default)]
pub(super) struct Claims {
    listed: InlineVec<(ByteRange, Claim)>,
    mapped: Option<Box<RangeMap<CountedClaims>>>,
}

/// One byte's claims, with how often each was made.
type CountedClaims = Vec<(Claim, usize)>;

impl Claims {
    pub fn is_empty(&self) -> bool {
        self.listed.is_empty() && self.mapped.is_none()
    }

    /// Whether `test` holds for any claim that conflicts with this access.
    pub fn any_against(
        &self,
        range: ByteRange,
        kind: AccessKind,
        test: &mut dyn FnMut(&Holder) -> bool,
    ) -> bool {
        let mut test = |claim: &Claim| claim.1.conflicts_with(kind) && test(&claim.0);
        self.listed.iter().any(|(claimed, claim)| claimed.overlaps(range) && test(claim))
            || self.mapped.as_ref().is_some_and(|mapped| {
                mapped
                    .overlapping(range)
                    .any(|(_, claims)| claims.iter().any(|(claim, _)| test(claim)))
            })
    }

    pub fn add(&mut self, range: ByteRange, claim: Claim) {
        if self.listed.len() < MOST_LISTED || range.len() == 0 {
            return self.listed.push((range, claim));
        }
        self.mapped.get_or_insert_default().update(range, &mut |claims| {
            let claims = claims.get_or_insert_default();
            match claims.iter_mut().find(|other| other.0 == claim) {
                Some((_, count)) => *count += 1,
                None => claims.push((claim.clone(), 1)),
            }
        });
    }

    pub fn remove(&mut self, range: ByteRange, claim: Claim) {
        let mut wanted = Some((range, claim));
        self.listed.retain(|listed| wanted.take_if(|wanted| wanted == listed).is_none());
        let Some(((_, claim), mapped)) = wanted.zip(self.mapped.as_mut()) else { return };
        mapped.update(range, &mut |claims| {
            claims.take_if(|claims| {
                claims.retain_mut(|(other, count)| {
                    *count -= usize::from(*other == claim);
                    *count > 0
                });
                claims.is_empty()
            });
        });
        self.mapped.take_if(|mapped| mapped.hull().is_none());
    }
}
