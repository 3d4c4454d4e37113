//! A tensor library's storage: shared by reference counting, viewed through strides, and changed in place.

use std::error::Error;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use cudrive::{Context, DeviceSlice, DeviceView, LaunchConfig, Library};
use half::f16;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// As in `tensor.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Layout {
    rank: u32,
    len: u32,
    shape: [u32; 4],
    strides: [u32; 4],
}

/// Clones and views share the storage. Every layout lies within it, and reaches no element twice.
#[derive(Clone)]
struct Tensor {
    storage: Arc<DeviceSlice<f32>>,
    offset: usize,
    layout: Layout,
    kernels: Library,
}

impl Tensor {
    fn matrix(storage: DeviceSlice<f32>, columns: u32, kernels: &Library) -> Result<Self> {
        let len = u32::try_from(storage.len())?;
        let rows = len
            .checked_div(columns)
            .filter(|rows| rows * columns == len)
            .ok_or("the rows are uneven")?;
        let layout =
            Layout { rank: 2, len, shape: [rows, columns, 0, 0], strides: [columns, 1, 0, 0] };
        Ok(Self { storage: Arc::new(storage), offset: 0, layout, kernels: kernels.clone() })
    }

    fn transposed(&self) -> Self {
        let mut view = self.clone();
        view.layout.shape.swap(0, 1);
        view.layout.strides.swap(0, 1);
        view
    }

    fn without_first_row(&self) -> Result<Self> {
        let (mut view, Layout { shape: [rows, columns, ..], strides, .. }) =
            (self.clone(), self.layout);
        view.layout.shape[0] = rows.checked_sub(1).ok_or("there is no row")?;
        view.layout.len -= columns;
        view.offset += strides[0] as usize;
        Ok(view)
    }

    fn elements(&self) -> Result<(DeviceView<'_, f32>, LaunchConfig)> {
        Ok((
            self.storage.try_slice(self.offset..)?,
            LaunchConfig::for_elements(self.layout.len as usize),
        ))
    }

    /// Every tensor that shares the storage sees this.
    fn affine_in_place(&self, scale: f32, shift: f32) -> Result<()> {
        let ((elements, config), kernel) = (self.elements()?, self.kernels.kernel("affine")?);
        // SAFETY: the layout lies within the elements, which are declared as written.
        Ok(unsafe {
            self.storage.stream().launch(
                &kernel,
                config,
                (elements.shared_mut(), self.layout, scale, shift),
            )
        }?)
    }

    fn to_contiguous<T: Element>(&self) -> Result<DeviceSlice<T>> {
        let ((elements, config), stream) = (self.elements()?, self.storage.stream());
        let mut out = stream.alloc(self.layout.len as usize)?;
        // SAFETY: the layout lies within the elements, and the kernel writes `len` of this type.
        unsafe {
            stream.launch(
                &self.kernels.kernel(T::GATHER)?,
                config,
                (elements, self.layout, &mut out),
            )?
        };
        Ok(out)
    }

    fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        Ok(self.storage.stream().download(&self.to_contiguous()?)?)
    }
}

trait Element: Pod {
    const GATHER: &str;
}

impl Element for f32 {
    const GATHER: &str = "gather_f32";
}

impl Element for f16 {
    const GATHER: &str = "gather_f16";
}

fn main() -> Result<()> {
    println!("Running on {}", cudrive_emulator::install_if_no_gpu()?);
    let ctx = Context::new(0)?;
    let (stream, kernels) =
        (ctx.create_stream()?, ctx.load_library(include_str!("../kernels/tensor.ptx"))?);
    let matrix = Tensor::matrix(stream.upload(&[1.0, 2.0, 3.0, 4.0, 5.0, 6.0])?, 3, &kernels)?;

    let last_columns = matrix.transposed().without_first_row()?;
    assert_eq!(last_columns.to_vec::<f32>()?, [2.0, 5.0, 3.0, 6.0]);
    last_columns.affine_in_place(10.0, 0.1)?;
    let changed = matrix.to_vec::<f32>()?;
    println!("A change through a strided view shows in the matrix: {changed:?}");
    assert_eq!(changed, [1.0, 20.1, 30.1, 4.0, 50.1, 60.1]);

    let halves = matrix.to_vec::<f16>()?;
    println!("As half-precision floats: {halves:?}");
    assert!(halves.into_iter().eq(changed.into_iter().map(f16::from_f32)));

    // Raw parts can sit in a C struct or another allocator, and come back.
    let parts = last_columns.to_contiguous::<f32>()?.into_raw()?;
    drop((matrix, last_columns));
    println!("Given away: {parts:?}");
    // SAFETY: this is the allocation that was given away, and nothing else has it.
    let back = Tensor::matrix(unsafe { DeviceSlice::from_raw(&stream, parts)? }, 2, &kernels)?;
    assert_eq!(back.transposed().to_vec::<f32>()?, [20.1, 30.1, 50.1, 60.1]);

    drop(back);
    stream.synchronize()?;
    assert_eq!(ctx.pool_stats()?.used, 0);
    println!("Taken back, used and freed");
    Ok(())
}
