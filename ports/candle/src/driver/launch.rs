//! Launching a kernel.

use cudrive::{Arg, DeviceView, Param};
use smallvec::SmallVec;

use super::memory::bytes_of;
use super::pointer::Loans;
use super::{
    CudaFunction, CudaSlice, CudaStream, CudaView, CudaViewMut, DeviceRepr, DeviceSlice, Result,
};

/// Few of candle's kernels have more parameters.
type List<T> = SmallVec<[T; 16]>;

/// The shape of a launch.
#[derive(Clone, Copy, Debug)]
pub struct LaunchConfig {
    /// The number of blocks along each axis.
    pub grid_dim: (u32, u32, u32),
    /// The number of threads in a block along each axis.
    pub block_dim: (u32, u32, u32),
    /// The size of dynamic shared memory.
    pub shared_mem_bytes: u32,
}

impl LaunchConfig {
    /// Returns blocks of 1,024 threads, with at least one thread for each element.
    pub fn for_num_elems(count: u32) -> Self {
        Self {
            grid_dim: (count.div_ceil(1024), 1, 1),
            block_dim: (1024, 1, 1),
            shared_mem_bytes: 0,
        }
    }
}

/// A launch whose arguments are being gathered.
#[derive(Debug)]
pub struct LaunchArgs<'a> {
    stream: &'a CudaStream,
    function: &'a CudaFunction,
    /// candle drops arguments before their launch, which the borrow checker allows only with a `Vec`.
    args: Vec<Given<'a>>,
}

#[derive(Clone, Copy, Debug)]
enum Given<'a> {
    Value(&'a [u8]),
    /// A number that is narrower than its parameter, with zeros after it.
    Widened([u8; 8]),
    /// candle passes outputs as `&` too, so the kernel's code decides whether this is written.
    Buffer(DeviceView<'a, u8>),
}

/// Adds an argument to a launch.
pub trait PushKernelArg<T> {
    /// Adds the next argument.
    fn arg(&mut self, arg: T) -> &mut Self;
}

impl<'a, 'b: 'a, T: DeviceRepr> PushKernelArg<&'b T> for LaunchArgs<'a> {
    fn arg(&mut self, value: &'b T) -> &mut Self {
        self.args.push(Given::Value(bytes_of(std::slice::from_ref(value))));
        self
    }
}

impl PushKernelArg<&bool> for LaunchArgs<'_> {
    fn arg(&mut self, value: &bool) -> &mut Self {
        self.args.push(Given::Value(if *value { &[1] } else { &[0] }));
        self
    }
}

macro_rules! buffers {
    ($($ty:ty),*) => {$(
        impl<'a, 'b: 'a, T> PushKernelArg<$ty> for LaunchArgs<'a> {
            fn arg(&mut self, buffer: $ty) -> &mut Self {
                self.args.push(Given::Buffer(DeviceSlice::as_view(buffer).as_bytes()));
                self
            }
        }
    )*};
}

buffers!(&'b CudaSlice<T>, &'b mut CudaSlice<T>, &'b CudaView<'_, T>, &'b mut CudaViewMut<'_, T>);

impl CudaStream {
    /// Begins a launch of `function`.
    pub fn launch_builder<'a>(&'a self, function: &'a CudaFunction) -> LaunchArgs<'a> {
        LaunchArgs { stream: self, function, args: Vec::with_capacity(12) }
    }
}

impl<'a> Given<'a> {
    /// Returns what the kernel would get through cudarc, which lets the driver read as many bytes as `param` has.
    fn fit(self, param: &Param, loans: Loans<'a>) -> Self {
        let Self::Value(bytes) = self else { return self };
        match (bytes.get(..param.size()), param.size()) {
            (Some(bytes), _) => {
                let lent = bytes
                    .try_into()
                    .ok()
                    .and_then(|address| loans.claim(u64::from_ne_bytes(address)));
                lent.map_or(Self::Value(bytes), Self::Buffer)
            }
            (None, 8) => {
                Self::Widened(std::array::from_fn(|index| bytes.get(index).copied().unwrap_or(0)))
            }
            (None, _) => self,
        }
    }

    fn as_arg(&self) -> Arg<'_> {
        match self {
            Self::Value(bytes) => Arg::bytes(bytes),
            Self::Widened(bytes) => Arg::bytes(bytes),
            Self::Buffer(view) => Arg::inferred(view),
        }
    }
}

impl LaunchArgs<'_> {
    /// Enqueues the launch. Arguments beyond the kernel's parameters are ignored, as in cudarc.
    ///
    /// # Safety
    /// As for [`cudrive::Stream::launch`], except that the kernel may write any of its buffers.
    pub unsafe fn launch(&mut self, config: LaunchConfig) -> Result<()> {
        let (stream, kernel) = (self.stream.as_cudrive()?, &self.function.0);
        let LaunchConfig { grid_dim, block_dim, shared_mem_bytes } = config;
        let config = cudrive::LaunchConfig::new(grid_dim, block_dim)
            .shared_memory(shared_mem_bytes as usize);
        let params = kernel.params()?;
        Loans::with(|loans| {
            let fitted = List::from_iter(
                self.args.iter().zip(params).map(|(arg, param)| arg.fit(param, loans)),
            );
            let args = List::from_iter(fitted.iter().map(Given::as_arg));
            // SAFETY: as the caller promises. Each buffer is declared as written unless the kernel only reads it.
            Ok(unsafe { stream.launch(kernel, config, &args[..]) }?)
        })
    }
}
