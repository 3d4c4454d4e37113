//! Memory as one running operation sees it.

use std::collections::BTreeMap;
use std::sync::Weak;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use cudrive_sys::CUresult;
use cudrive_sys::checker::Extent;

use super::definedness::{Definedness, Masks};
use super::memory::Block;
use super::race::Ranges;
use super::{AddressSpace, Context, Memory, Place, Rows, Word};
use crate::ReportKind;
use crate::ptx::{GlobalMemory, Touch, Trap};

/// What an operation has touched, by the block's address.
pub(super) type Footprint = BTreeMap<(u64, Touch), Ranges>;

pub(super) struct Reach<'a> {
    pub memory: &'a mut Memory,
    pub footprint: &'a mut Footprint,
    pub context: Context,
}

/// Bytes that lie together in the emulator's own memory.
#[derive(Clone, Copy)]
struct Piece {
    start: *mut u8,
    bytes: usize,
    /// The block's address and the offset in it, unless this is ordinary host memory.
    within: Option<(u64, usize)>,
}

impl Reach<'_> {
    pub fn touch(
        &mut self,
        address: u64,
        size: usize,
        touch: Touch,
    ) -> Result<(*mut u8, &Block), Trap> {
        let (block, offset) = self.memory.find(address, size)?;
        block.initialise(offset..offset + size);
        self.footprint.entry((block.address, touch)).or_default().add(offset..offset + size);
        Ok((block.start().wrapping_add(offset), block))
    }

    /// The `size` bytes at `offset` from `place`, or as many of them as lie in one mapping.
    fn piece(
        &mut self,
        place: &Place,
        offset: usize,
        size: usize,
        touch: Touch,
    ) -> Result<Piece, Trap> {
        let on_host = |start| Ok(Piece { start, bytes: size, within: None });
        let (address, bytes, serial) = match *place {
            Place::Pageable(address) => {
                return on_host(std::ptr::with_exposed_provenance_mut(address + offset));
            }
            Place::Snapshot(ref bytes) => return on_host(bytes[offset..].as_ptr().cast_mut()),
            Place::Block(address, serial) => (address + offset as u64, size, Some(serial)),
            Place::Mapped(address, device) => {
                let (physical, rest) =
                    self.memory.space.translate(address + offset as u64, device, touch)?;
                (physical, size.min(rest), None)
            }
        };
        let (start, block) = self.touch(address, bytes, touch)?;
        if serial.is_some_and(|serial| serial != block.serial) {
            let what = format!("the pinned or managed memory at {address:#x} was freed");
            return Err(Trap::Mistake(
                ReportKind::UseAfterFree,
                CUresult::CUDA_ERROR_ILLEGAL_ADDRESS,
                what,
            ));
        }
        Ok(Piece {
            start,
            bytes,
            within: Some((block.address, (address - block.address) as usize)),
        })
    }

    pub fn copy(&mut self, to: &Place, from: &Place, rows: &Rows) -> Result<(), Trap> {
        for (to_offset, from_offset) in rows.offsets() {
            let mut done = 0;
            while done < rows.bytes {
                let source =
                    self.piece(from, from_offset + done, rows.bytes - done, Touch::Read)?;
                let target = self.piece(to, to_offset + done, source.bytes, Touch::Write)?;
                // SAFETY: each end lies in a live block or snapshot, or in memory that the caller vouched for.
                unsafe { target.start.copy_from(source.start, target.bytes) };
                self.copy_definedness(&target, Some(&source));
                done += target.bytes;
            }
        }
        Ok(())
    }

    pub fn fill(&mut self, to: &Place, pattern: &[u8], bytes: usize) -> Result<(), Trap> {
        let mut done = 0;
        while done < bytes {
            let piece = self.piece(to, done, bytes - done, Touch::Write)?;
            // SAFETY: as for a copy.
            let target = unsafe { std::slice::from_raw_parts_mut(piece.start, piece.bytes) };
            // A copy for each word would be slow in a debug build.
            let page = pattern.repeat(piece.bytes.min(4096) / pattern.len());
            for part in target.chunks_mut(page.len()) {
                part.copy_from_slice(&page[..part.len()]);
            }
            self.copy_definedness(&piece, None);
            done += piece.bytes;
        }
        Ok(())
    }

    fn definedness(&mut self, block: u64) -> Option<&mut Definedness> {
        self.memory.blocks.get_mut(&block)?.definedness.as_mut()
    }

    /// With no source, the bytes become defined.
    fn copy_definedness(&mut self, target: &Piece, source: Option<&Piece>) {
        let Some((block, mut offset)) = target.within.filter(|_| self.memory.follows_definedness)
        else {
            return;
        };
        let source = source.and_then(|source| source.within);
        let runs = source.and_then(|(block, start)| {
            Some(self.definedness(block)?.runs(start..start + target.bytes))
        });
        let Some(definedness) = self.definedness(block) else { return };
        for (len, masks) in runs.unwrap_or_else(|| vec![(target.bytes, Masks::Same(0))]) {
            definedness.set(offset..offset + len, &masks);
            offset += len;
        }
    }

    /// The block that has the byte at `address`, the byte's offset there, and how many follow it in both.
    fn block_at(&self, address: u64) -> Option<(&Block, usize, usize)> {
        let (address, mapped) = match AddressSpace::covers(address) {
            true => self.memory.space.translate(address, self.context.device, Touch::Read).ok()?,
            false => (address, usize::MAX),
        };
        let (start, block) = self.memory.blocks.range(..=address).next_back()?;
        let offset = (address - start) as usize;
        (offset < block.size).then(|| (block, offset, mapped.min(block.size - offset)))
    }

    /// Gives each extent's bytes to its tenant.
    pub fn hand_over(&mut self, extents: &[Extent]) {
        for extent in extents.iter().filter(|extent| extent.tenant != 0) {
            let mut done = 0;
            while let Some((block, offset, rest)) =
                self.block_at(extent.address + done as u64).filter(|_| done < extent.bytes)
            {
                let (block, bytes) = (block.address, rest.min(extent.bytes - done));
                self.definedness(block)
                    .into_iter()
                    .for_each(|own| own.hand_over(offset..offset + bytes, extent.tenant));
                done += bytes;
            }
        }
    }

    /// Call when the operation has finished. What it wrote beyond its `extents` may be any tenant's.
    pub fn settle_tenants(&mut self, extents: &[Extent]) {
        for ((block, _), ranges) in
            self.footprint.iter().filter(|((_, touch), _)| *touch != Touch::Read)
        {
            if let Some(own) =
                self.memory.blocks.get_mut(block).and_then(|block| block.definedness.as_mut())
            {
                ranges.iter().for_each(|bytes| own.hand_over(bytes, 0));
            }
        }
        self.hand_over(extents);
    }

    /// Gives the word's block and offset, and the value that it now has. `writes` tells whether to store it first.
    pub fn access_word(&mut self, word: &Word, writes: bool) -> Result<((u64, usize), u64), Trap> {
        let piece @ Piece { start, within, .. } =
            self.piece(&word.place, 0, word.bytes, Touch::Atomic)?;
        if writes {
            self.copy_definedness(&piece, None);
        }
        // SAFETY: the word is aligned, in a live block. The host may access it meanwhile, as on a GPU.
        let value = unsafe {
            match (word.bytes, writes) {
                (4, false) => AtomicU32::from_ptr(start.cast()).load(Ordering::Acquire).into(),
                (_, false) => AtomicU64::from_ptr(start.cast()).load(Ordering::Acquire),
                (4, true) => {
                    AtomicU32::from_ptr(start.cast()).store(word.value as u32, Ordering::Release);
                    word.value
                }
                (_, true) => {
                    AtomicU64::from_ptr(start.cast()).store(word.value, Ordering::Release);
                    word.value
                }
            }
        };
        Ok((within.expect("a word is in the driver's memory"), value))
    }
}

impl GlobalMemory for Reach<'_> {
    fn bytes(&mut self, address: u64, size: usize, touch: Touch) -> Result<&mut [u8], Trap> {
        let context = self.context;
        // An access is aligned, so it never crosses the end of a mapping.
        let address = match AddressSpace::covers(address) {
            true => self.memory.space.translate(address, context.device, touch)?.0,
            false => address,
        };
        let (start, block) = self.touch(address, size, touch)?;
        if block.context != context {
            let block_start = block.address;
            self.memory.check_reachable(block_start, context).map_err(|what| {
                Trap::Mistake(ReportKind::WrongContext, CUresult::CUDA_ERROR_ILLEGAL_ADDRESS, what)
            })?;
        }
        // SAFETY: the bytes lie in a live block, and only this thread plays the device.
        Ok(unsafe { std::slice::from_raw_parts_mut(start, size) })
    }

    fn undefined_bits(&self, address: u64, size: usize) -> u64 {
        self.block_at(address)
            .and_then(|(block, offset, _)| Some(block.definedness.as_ref()?.bits(offset, size)))
            .unwrap_or(0)
    }

    fn set_undefined_bits(&mut self, address: u64, size: usize, bits: u64) {
        if let Some((block, offset)) =
            self.block_at(address).map(|(block, offset, _)| (block.address, offset))
        {
            self.definedness(block).into_iter().for_each(|own| own.set_bits(offset, size, bits));
        }
    }

    fn describe(&self, address: u64) -> (u64, String) {
        let found = self
            .block_at(address)
            .map(|(block, offset, _)| (address - offset as u64, block.to_string()));
        found.unwrap_or((address, format!("the memory at {address:#x}")))
    }

    fn set_condition(&mut self, handle: u64, value: u32) -> Result<(), Trap> {
        let condition = self.memory.conditions.get(&handle).and_then(Weak::upgrade);
        condition.map(|condition| condition.value.store(value, Ordering::Relaxed)).ok_or_else(
            || {
                let what = format!("{handle:#x} is not a live conditional handle");
                Trap::Mistake(ReportKind::StaleHandle, CUresult::CUDA_ERROR_ILLEGAL_ADDRESS, what)
            },
        )
    }
}
