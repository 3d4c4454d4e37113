//! A launch through generated bindings, beside the same launch through a typed kernel.

use anyhow::Result;
use cudrive::{Context, In, LaunchConfig, Out};

use crate::measure::{Round, time_each};

mod saxpy {
    include!("../../kernels/saxpy.rs");
}

const CALLS: usize = 200;

pub fn launch(ctx: &Context, is_generated: bool) -> Result<Option<Round<'static>>> {
    let (kernels, stream) = (saxpy::Kernels::load(ctx)?, ctx.create_stream()?);
    let typed = kernels.handles().saxpy()?.typed::<(f32, In<f32>, Out<f32>, u32)>()?;
    let (x, mut y, config) = (stream.zeros(1)?, stream.zeros(1)?, LaunchConfig::new(1, 1));
    Ok(Some(Box::new(move |_| {
        // SAFETY: saxpy reads one float of x and updates one of y.
        unsafe {
            match is_generated {
                true => {
                    time_each(CALLS, || Ok(kernels.saxpy(&stream, config, 2.0, &x, &mut y, 1)?))
                }
                false => time_each(CALLS, || {
                    Ok(stream.launch_typed(&typed, config, (2.0, &x, &mut y, 1))?)
                }),
            }
        }
    })))
}
