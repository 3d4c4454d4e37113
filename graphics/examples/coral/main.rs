//! A kernel simulates two chemicals, and wgpu draws each frame from the same memory. The last frame is saved
//! as `coral.png`, or under the path that is given.

use anyhow::{Result, ensure};
use cudrive::{GraphCache, LaunchConfig};
use graphics::webgpu::WebGpu;

const WIDTH: u32 = 320;
const HEIGHT: u32 = 120;
const PICTURE: wgpu::Extent3d =
    wgpu::Extent3d { width: 2 * WIDTH, height: 2 * HEIGHT, depth_or_array_layers: 1 };
const FORMAT: wgpu::TextureFormat = wgpu::TextureFormat::Rgba8Unorm;
const FRAMES: u64 = 1000;
const ROUNDS_PER_FRAME: usize = 4;

fn main() -> Result<()> {
    let gpu = WebGpu::new()?;
    let ctx = gpu.exporter.open_context()?;
    let (stream, react) =
        (ctx.create_stream()?, ctx.compile(include_str!("react.cu"))?.kernel("react")?);
    let seeds = Vec::from_iter((0..WIDTH * HEIGHT).map(|index| {
        let is_seed = (index % WIDTH + index / WIDTH / 30 * 17) % 53 < 6 && index / WIDTH % 30 < 6;
        [1.0f32, f32::from(is_seed)]
    }));
    // SAFETY: the timeline orders the two APIs' uses, its values grow, and `gpu` is dropped last.
    let ((buffer, mut cells), timeline) =
        unsafe { (gpu.shared_buffer(&stream, seeds.len())?, gpu.share_timeline(&ctx)?) };
    stream.upload_into(&seeds, &mut cells)?;
    let (mut spare, mut cache) = (stream.duplicate(&cells)?, GraphCache::new());
    let (painter, config) =
        (Painter::new(&gpu.device, &buffer), LaunchConfig::for_elements(seeds.len()));

    for frame in 0..FRAMES {
        // SAFETY: both buffers have a cell for each thread, and no other code uses the stream.
        unsafe {
            cache.run(&stream, || {
                stream.wait_semaphore(timeline.at(2 * frame), &mut cells)?;
                for _ in 0..ROUNDS_PER_FRAME {
                    stream.launch(&react, config, (&cells, &mut spare, WIDTH, HEIGHT))?;
                    stream.launch(&react, config, (&spare, &mut cells, WIDTH, HEIGHT))?;
                }
                stream.signal_semaphore(timeline.at(2 * frame + 1), &mut cells)
            })?
        };
        gpu.submit(2 * frame + 1, 2 * frame + 2, |encoder| painter.draw(encoder))?;
    }

    let pixels = gpu.host_buffer(u64::from(4 * PICTURE.width * PICTURE.height));
    let layout = wgpu::TexelCopyBufferLayout {
        bytes_per_row: Some(4 * PICTURE.width),
        ..Default::default()
    };
    gpu.submit(2 * FRAMES, 2 * FRAMES + 1, |encoder| {
        let to = wgpu::TexelCopyBufferInfo { buffer: &pixels, layout };
        encoder.copy_texture_to_buffer(painter.target.as_image_copy(), to, PICTURE);
    })?;
    let pixels = gpu.read(&pixels)?;
    let coral = pixels.iter().filter(|&&pixel| pixel as u8 > 128).count();
    ensure!(
        (pixels.len() / 5..pixels.len() * 4 / 5).contains(&coral),
        "no pattern has grown: {coral} pixels"
    );

    let path = std::env::args().nth(1).unwrap_or("coral.png".to_owned());
    let mut png = png::Encoder::new(std::fs::File::create(&path)?, PICTURE.width, PICTURE.height);
    png.set_color(png::ColorType::Rgba);
    png.set_compression(png::Compression::High);
    png.set_filter(png::Filter::NoFilter);
    png.write_header()?.write_image_data(bytemuck::cast_slice(&pixels))?;
    println!("drew {FRAMES} frames, and saved the last as {path:?}");
    Ok(())
}

struct Painter {
    pipeline: wgpu::RenderPipeline,
    cells: wgpu::BindGroup,
    target: wgpu::Texture,
}

impl Painter {
    fn new(device: &wgpu::Device, cells: &wgpu::Buffer) -> Self {
        let module = &device.create_shader_module(wgpu::include_wgsl!("shade.wgsl"));
        let constants = &[("WIDTH", WIDTH.into()), ("HEIGHT", HEIGHT.into())];
        let options = || wgpu::PipelineCompilationOptions { constants, ..Default::default() };
        let pipeline = device.create_render_pipeline(&wgpu::RenderPipelineDescriptor {
            label: None,
            layout: None,
            vertex: wgpu::VertexState {
                module,
                entry_point: None,
                compilation_options: options(),
                buffers: &[],
            },
            fragment: Some(wgpu::FragmentState {
                module,
                entry_point: None,
                compilation_options: options(),
                targets: &[Some(FORMAT.into())],
            }),
            primitive: Default::default(),
            depth_stencil: None,
            multisample: Default::default(),
            multiview_mask: None,
            cache: None,
        });
        let cells = device.create_bind_group(&wgpu::BindGroupDescriptor {
            label: None,
            layout: &pipeline.get_bind_group_layout(0),
            entries: &[wgpu::BindGroupEntry { binding: 0, resource: cells.as_entire_binding() }],
        });
        let target = device.create_texture(&wgpu::TextureDescriptor {
            label: None,
            size: PICTURE,
            mip_level_count: 1,
            sample_count: 1,
            dimension: wgpu::TextureDimension::D2,
            format: FORMAT,
            usage: wgpu::TextureUsages::RENDER_ATTACHMENT | wgpu::TextureUsages::COPY_SRC,
            view_formats: &[],
            texture_binding_view_dimension: None,
        });
        Self { pipeline, cells, target }
    }

    fn draw(&self, encoder: &mut wgpu::CommandEncoder) {
        let view = &self.target.create_view(&Default::default());
        let attachment = wgpu::RenderPassColorAttachment {
            view,
            depth_slice: None,
            resolve_target: None,
            ops: Default::default(),
        };
        let color_attachments = &[Some(attachment)];
        let mut pass = encoder.begin_render_pass(&wgpu::RenderPassDescriptor {
            color_attachments,
            ..Default::default()
        });
        pass.set_pipeline(&self.pipeline);
        pass.set_bind_group(0, &self.cells, &[]);
        pass.draw(0..3, 0..1);
    }
}
