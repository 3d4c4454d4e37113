//! A framework's public tensor interface, which takes its callers' memory and lends them its own.

use std::error::Error;
use std::sync::mpsc;

use cudrive::{Context, Deleter, DeviceSlice, DeviceSpan, ErrorKind, Exported, Result, Stream};

struct Framework {
    stream: Stream,
}

struct Tensor(DeviceSlice<f32>);

impl Framework {
    fn zeros(&self, len: usize) -> Result<Tensor> {
        self.stream.zeros(len).map(Tensor)
    }

    /// The data is ready once the work on `ready_on` is done. `delete` runs after its last use.
    ///
    /// # Safety
    /// The data is device memory that nothing else uses until `delete` runs.
    unsafe fn import(
        &self,
        data: DeviceSpan<f32>,
        ready_on: &Stream,
        delete: impl FnOnce() + Send + 'static,
    ) -> Result<Tensor> {
        // SAFETY: as the caller promises.
        unsafe { ready_on.import(data, Deleter::new(delete)) }.map(Tensor)
    }

    /// The caller may read it on `stream` for as long as it has the result.
    fn export(&self, tensor: &Tensor, stream: &Stream) -> Result<Exported<f32>> {
        stream.export(&tensor.0)
    }

    fn write(&self, from: &[f32], to: &mut Tensor) -> Result<()> {
        self.stream.upload_into(from, &mut to.0)
    }

    fn read(&self, from: &Tensor, to: &mut [f32]) -> Result<()> {
        self.stream.download_into(&from.0, to)
    }

    fn copy(&self, from: &Tensor, to: &mut Tensor) -> Result<()> {
        self.stream.copy(&from.0, &mut to.0)
    }

    fn wait_for_stream(&self) -> Result<()> {
        self.stream.synchronize()
    }

    fn wait_for_device(&self) -> Result<()> {
        self.stream.context().synchronize()
    }
}

fn current_context() -> Result<Option<Context>> {
    // SAFETY: this program has only primary contexts.
    unsafe { Context::borrow_current() }
}

/// The framework's caller, which has a stream and memory of its own.
fn main() -> std::result::Result<(), Box<dyn Error>> {
    println!("Running on {}", cudrive_emulator::install_if_no_gpu()?);
    let (framework, before) =
        (Framework { stream: Context::new(0)?.create_stream()? }, current_context()?);
    let callers_stream = Context::new(0)?.create_stream()?;
    let callers_buffer = callers_stream.upload(&[1.0f32, 2.0, 3.0])?;

    let ((report, reports), data) = (mpsc::channel(), callers_buffer.as_span());
    // SAFETY: the deleter owns the buffer, which nothing else uses.
    let imported = unsafe {
        framework.import(data, &callers_stream, move || _ = report.send(callers_buffer))?
    };
    let (mut own, mut host) = (framework.zeros(3)?, [0.0; 3]);
    framework.copy(&imported, &mut own)?;
    assert!(reports.try_recv().is_err());
    drop(imported);
    framework.wait_for_device()?;
    assert_eq!(reports.try_iter().count(), 1);
    framework.read(&own, &mut host)?;
    assert_eq!(host, [1.0, 2.0, 3.0]);
    println!("An import was copied, and its deleter ran once");

    let too_long = framework.write(&[0.0; 4], &mut own).expect_err("the lengths differ");
    assert_eq!(too_long.kind(), ErrorKind::InvalidInput);
    println!("Copies are checked: {too_long}");

    framework.write(&[7.0, 8.0, 9.0], &mut own)?;
    let exported = framework.export(&own, &callers_stream)?;
    drop(own);
    let _likely_in_its_place = framework.zeros(3)?;
    framework.wait_for_stream()?;
    // SAFETY: the export outlives this view and the download, and nothing writes the memory.
    let view = unsafe { DeviceSlice::borrow_raw(&callers_stream, exported.as_span())? };
    assert_eq!(callers_stream.download(&view)?, [7.0, 8.0, 9.0]);
    drop((view, exported));
    println!("An export outlived its tensor");

    assert_eq!(current_context()?, before);
    println!("The thread's current context is still {before:?}");
    Ok(())
}
