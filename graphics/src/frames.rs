//! The work of every frame: the graphics API writes the frame's number to each word, a kernel makes word `i`
//! `3 * word + i`, and the graphics API reads the words back.

use anyhow::{Result, ensure};
use cudrive::{AsViewMut, Context, Kernel, LaunchConfig, Stream, Surface};

const FRAMES: u32 = 1000;
/// A leak of 1 KiB in each frame would pass this.
const MOST_HOST_GROWTH: usize = 900 << 10;

pub struct Kernels {
    words: Kernel,
    texels: Kernel,
}

impl Kernels {
    pub fn load(ctx: &Context) -> Result<Self> {
        let library = ctx.compile(include_str!("kernels.cu"))?;
        Ok(Self {
            words: library.kernel("change_words")?,
            texels: library.kernel("change_texels")?,
        })
    }

    pub fn change_words(
        &self,
        stream: &Stream,
        words: &mut impl AsViewMut<u32>,
    ) -> cudrive::Result<()> {
        let words = words.as_view_mut();
        let (config, len) = (LaunchConfig::for_elements(words.len()), words.len() as u32);
        // SAFETY: the kernel updates that many words.
        unsafe { stream.launch(&self.words, config, (words, len)) }
    }

    /// Takes each texel as one word.
    ///
    /// # Safety
    /// The surface has that shape, and texels of 4 bytes.
    pub unsafe fn change_texels(
        &self,
        stream: &Stream,
        image: &mut Surface,
        [width, height]: [u32; 2],
    ) -> cudrive::Result<()> {
        let config = LaunchConfig::for_elements((width * height) as usize);
        // SAFETY: as the caller promises.
        unsafe { stream.launch(&self.texels, config, (image, width, width * height)) }
    }
}

pub fn check_frame(frame: u32, words: &[u32]) -> Result<()> {
    let wrong = words.iter().zip(0..).find(|&(&word, index)| word != 3 * frame + index);
    ensure!(
        !words.is_empty() && wrong.is_none(),
        "frame {frame} has this value and index: {wrong:?}"
    );
    Ok(())
}

/// Runs 1,000 frames twice, counted from 1. Fails if one gives wrong words, or if the GPU's or the process's memory
/// grows in the second run. OpenGL's driver takes several hundred frames to allocate what it reuses.
pub fn run_frames(ctx: &Context, mut run: impl FnMut(u32) -> Result<Vec<u32>>) -> Result<()> {
    let mut run_up_to = |frames: std::ops::RangeInclusive<u32>| {
        frames.into_iter().try_for_each(|frame| check_frame(frame, &run(frame)?))?;
        anyhow::Ok((ctx.memory_info()?.free, resident_bytes()?))
    };
    let (before, after) = (run_up_to(1..=FRAMES)?, run_up_to(FRAMES + 1..=2 * FRAMES)?);
    let (device, host) = (before.0.saturating_sub(after.0), after.1.saturating_sub(before.1));
    println!(
        "all frames are right. The last {FRAMES} took {device} bytes on the GPU, and {host} on the host"
    );
    ensure!(device == 0 && host <= MOST_HOST_GROWTH, "memory is not flat");
    Ok(())
}

fn resident_bytes() -> Result<usize> {
    let pages = std::fs::read_to_string("/proc/self/statm")?;
    Ok(4096 * pages.split(' ').nth(1).unwrap_or_default().parse::<usize>()?)
}
