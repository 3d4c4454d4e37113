//! An array library's device: a context, a stream and a cache of kernels behind one struct.
//!
//! With `--features nvrtc` and NVRTC installed, the kernels are compiled from source.

use std::collections::HashMap;
use std::error::Error;
use std::sync::Mutex;

use bytemuck::Pod;
use cudrive::{
    Args, Context, DeviceSlice, Kernel, KernelArg, LaunchConfig, Library, Result, Stream,
};

/// A set of kernels, in both forms.
struct Module {
    name: &'static str,
    #[cfg_attr(not(feature = "nvrtc"), expect(dead_code))]
    source: &'static str,
    ptx: &'static str,
}

const VECTOR: Module = Module {
    name: "vector",
    source: include_str!("../kernels/vector.cu"),
    ptx: include_str!("../kernels/vector.ptx"),
};

struct ComputeDevice {
    stream: Stream,
    /// Each library caches its own kernels.
    libraries: Mutex<HashMap<&'static str, Library>>,
}

impl ComputeDevice {
    fn new(ordinal: usize) -> Result<Self> {
        Ok(Self { stream: Context::new(ordinal)?.create_stream()?, libraries: Mutex::default() })
    }

    fn kernel(&self, module: &Module, name: &str) -> Result<Kernel> {
        let mut libraries = self.libraries.lock().expect("loading does not panic");
        if !libraries.contains_key(module.name) {
            libraries.insert(module.name, self.load(module)?);
        }
        libraries[module.name].kernel(name)
    }

    fn load(&self, module: &Module) -> Result<Library> {
        #[cfg(feature = "nvrtc")]
        if let Ok(version) = cudrive::nvrtc::version() {
            println!("Compiling {} with NVRTC {version}", module.name);
            return self.stream.context().compile(module.source);
        }
        println!("Loading {} from PTX", module.name);
        self.stream.context().load_library(module.ptx)
    }

    /// Launches a thread for each of `len` elements, and passes `len` after `args`.
    ///
    /// # Safety
    /// The kernel touches `len` elements of each buffer, and writes only the mutable ones.
    unsafe fn launch_1d(
        &self,
        name: &str,
        len: usize,
        mut args: Args<'_>,
    ) -> Result<(), Box<dyn Error>> {
        args.push(u32::try_from(len)?);
        // SAFETY: as the caller promises.
        Ok(unsafe {
            self.stream.launch(&self.kernel(&VECTOR, name)?, LaunchConfig::for_elements(len), args)
        }?)
    }

    fn array<T: Pod>(&self, values: &[T]) -> Result<Array<'_, T>> {
        Ok(Array { data: self.stream.upload(values)?, device: self })
    }
}

struct Array<'a, T> {
    data: DeviceSlice<T>,
    device: &'a ComputeDevice,
}

impl<'a, T: Pod> Array<'a, T> {
    fn try_clone(&self) -> Result<Self> {
        Ok(Self { data: self.data.try_clone()?, device: self.device })
    }

    fn reinterpret<U: Pod>(self) -> Result<Array<'a, U>> {
        Ok(Array {
            data: self.data.into_cast().map_err(cudrive::Refused::into_error)?,
            device: self.device,
        })
    }

    fn to_vec(&self) -> Result<Vec<T>> {
        self.device.stream.download(&self.data)
    }
}

/// An array can be passed as its buffer is.
impl<T: Pod> KernelArg for &Array<'_, T> {
    fn as_arg(&self) -> cudrive::Arg<'_> {
        cudrive::Arg::reading(&self.data)
    }
}

impl Array<'_, f32> {
    /// Runs the kernel `name`, whose parameters are `scalars`, `inputs`, this array and the length.
    fn assign(
        &mut self,
        name: &str,
        scalars: &[f32],
        inputs: &[&Self],
    ) -> Result<(), Box<dyn Error>> {
        let len = self.data.len();
        if inputs.iter().any(|input| input.data.len() != len) {
            return Err("the arrays differ in length".into());
        }
        let mut args = Args::new();
        args.extend(scalars.iter().copied());
        args.extend(inputs.iter().copied());
        args.push(&mut self.data);
        // SAFETY: this module's element-wise kernels write only their last buffer, and all have `len` elements.
        unsafe { self.device.launch_1d(name, len, args) }
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    println!("Running on {}", cudrive_emulator::install_if_no_gpu()?);
    let device = ComputeDevice::new(0)?;
    let values: Vec<f32> = (0..1000u16).map(f32::from).collect();
    let (x, ones) = (device.array(&values)?, device.array(&[1.0; 1000])?);

    let mut y = x.try_clone()?;
    y.assign("add", &[], &[&x, &ones])?;
    y.assign("saxpy", &[2.0], &[&x])?;
    assert!(y.to_vec()?.into_iter().eq(values.iter().map(|x| 3.0 * x + 1.0)));
    assert_eq!(x.to_vec()?, values);
    println!("y = 3x + 1 is right, and x is as it was");

    let mistake = y.assign("saxpy", &[], &[&x]).expect_err("a scalar is missing");
    println!("A mistake is an error: {mistake}");
    device.array::<f32>(&[])?.assign("saxpy", &[2.0], &[&device.array(&[])?])?;

    assert_eq!(y.reinterpret::<u32>()?.to_vec()?[..2], [1f32, 4.0].map(f32::to_bits));
    println!("Its bits can be read as integers");
    Ok(())
}
