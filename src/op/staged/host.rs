//! The host's part of a large copy, which memory bandwidth and page faults limit.

use std::mem::MaybeUninit;

/// If `uncached`, it goes around the cache where it can. That spares reading the destination first.
///
/// # Safety
/// As for [`std::ptr::copy_nonoverlapping`].
pub(super) unsafe fn copy(from: *const u8, to: *mut u8, bytes: usize, uncached: bool) {
    #[cfg(target_arch = "x86_64")]
    if uncached && is_x86_feature_detected!("avx") {
        // SAFETY: the processor has AVX, and the caller vouches for the rest.
        return unsafe { copy_with_streaming_stores(from, to, bytes) };
    }
    _ = uncached;
    // SAFETY: as the caller promises.
    unsafe { to.copy_from_nonoverlapping(from, bytes) }
}

/// # Safety
/// As for [`std::ptr::copy_nonoverlapping`], on a processor with AVX.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
unsafe fn copy_with_streaming_stores(from: *const u8, to: *mut u8, bytes: usize) {
    const LINE: usize = 64;
    let head = (to.addr().wrapping_neg() % LINE).min(bytes);
    let tail = bytes - (bytes - head) % LINE;
    // SAFETY: the three parts lie within `bytes`, and the middle one is whole aligned lines of the
    // destination. The fence makes those stores visible before anything else touches them.
    unsafe {
        to.copy_from_nonoverlapping(from, head);
        // In assembly, so that a debug build copies as fast. The processor's own prefetching stops at the end of
        // each page.
        std::arch::asm!(
            "jmp 3f",
            "2:",
            "prefetcht1 [{from} + {at} + 4096]",
            "vmovdqu {low}, [{from} + {at}]",
            "vmovdqu {high}, [{from} + {at} + 32]",
            "vmovntdq [{to} + {at}], {low}",
            "vmovntdq [{to} + {at} + 32], {high}",
            "add {at}, 64",
            "3:",
            "cmp {at}, {tail}",
            "jb 2b",
            "sfence",
            from = in(reg) from,
            to = in(reg) to,
            at = inout(reg) head => _,
            tail = in(reg) tail,
            low = out(ymm_reg) _,
            high = out(ymm_reg) _,
            options(nostack),
        );
        std::arch::x86_64::_mm256_zeroupper();
        to.add(tail).copy_from_nonoverlapping(from.add(tail), bytes - tail);
    }
}

/// Asks for huge pages behind memory that is about to be written for the first time.
pub(crate) fn prefer_huge_pages(memory: &mut [MaybeUninit<u8>]) {
    const HUGE_PAGE: usize = 2 << 20;
    let skipped = (memory.as_ptr().addr().wrapping_neg() % HUGE_PAGE).min(memory.len());
    let pages = memory[skipped..].as_chunks_mut::<HUGE_PAGE>().0;
    if !pages.is_empty() {
        #[cfg(target_os = "linux")]
        {
            use std::ffi::{c_int, c_void};
            const MADV_HUGEPAGE: c_int = 14;
            unsafe extern "C" {
                fn madvise(start: *mut c_void, bytes: usize, advice: c_int) -> c_int;
            }
            // SAFETY: the pages are the caller's, and this advice changes none of their contents.
            unsafe { madvise(pages.as_mut_ptr().cast(), size_of_val(pages), MADV_HUGEPAGE) };
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_alignment_and_length_is_copied_exactly() {
        let source: Vec<u8> = (1..=255).collect();
        for (offset, bytes) in (0..70).flat_map(|offset| (0..200).map(move |n| (offset, n))) {
            let (mut found, mut expected) = ([0; 300], [0; 300]);
            expected[offset..][..bytes].copy_from_slice(&source[3..][..bytes]);
            // SAFETY: both arrays have that many bytes from there on.
            unsafe { super::copy(source[3..].as_ptr(), found[offset..].as_mut_ptr(), bytes, true) };
            assert_eq!(found, expected);
        }
    }
}
