//! Rows for bringing a model's weights to the device. Each is timed until the data has arrived.

use std::fs::File;
use std::io::Write;
use std::ops::Range;

use anyhow::{Result, ensure};
use cudrive::{AsViewMut, DeviceSlice, Stream};

use crate::Table;
use crate::api::{Api, Cudrive, Raw};
use crate::copies::{self, Direction};
use crate::measure::{Round, time};

const TENSORS: usize = 300;

/// Values, and a file of them that is in the page cache.
struct Checkpoint<'a> {
    values: &'a [f32],
    file: File,
    tensors: Vec<Range<usize>>,
}

impl<'a> Checkpoint<'a> {
    fn save(values: &'a [f32]) -> Result<Self> {
        let mut file = tempfile::tempfile()?;
        file.write_all(bytemuck::cast_slice(values))?;
        // Otherwise the first rounds would compete with the writing.
        file.sync_all()?;
        let start = |tensor| values.len() * tensor / TENSORS;
        let tensors = (0..TENSORS).map(|tensor| start(tensor)..start(tensor + 1)).collect();
        Ok(Self { values, file, tensors })
    }

    /// A round of `load`, which allocates and fills a buffer for each tensor.
    fn round<A: Api>(
        &'a self,
        api: &'a A,
        load: impl Fn(&Self, &A, &A::Stream) -> Result<Vec<A::Buffer>> + 'a,
    ) -> Result<Option<Round<'a>>> {
        let stream = api.stream()?;
        Ok(Some(Box::new(move |check| {
            let mut buffers = Vec::new();
            let time = time(|| {
                buffers = load(self, api, &stream)?;
                api.synchronize(&stream)
            })?;
            for (buffer, tensor) in buffers.iter().zip(&self.tensors).filter(|_| check) {
                let is_right = api.download(&stream, buffer)? == self.values[tensor.clone()];
                ensure!(is_right, "the tensor at {tensor:?} is wrong");
            }
            Ok(time)
        })))
    }

    fn map_and_upload<A: Api>(&self, api: &A, stream: &A::Stream) -> Result<Vec<A::Buffer>> {
        // SAFETY: the file has no name, and nothing writes it any more.
        let map = unsafe { memmap2::Mmap::map(&self.file) }?;
        let values = bytemuck::cast_slice(&map);
        self.tensors.iter().map(|tensor| api.upload_new(stream, &values[tensor.clone()])).collect()
    }

    fn upload_each(&self, _: &Cudrive, stream: &Stream) -> Result<Vec<DeviceSlice<f32>>> {
        let upload = |tensor| Ok(stream.upload_file(&self.file, offset(tensor), tensor.len())?);
        self.tensors.iter().map(upload).collect()
    }

    fn upload_together(&self, api: &Cudrive, stream: &Stream) -> Result<Vec<DeviceSlice<f32>>> {
        let buffers = self.tensors.iter().map(|tensor| api.alloc(stream, tensor.len()));
        let mut buffers = buffers.collect::<Result<Vec<_>>>()?;
        let views = buffers.iter_mut().map(|buffer| buffer.as_view_mut());
        stream.upload_file_ranges(
            &self.file,
            self.tensors.iter().map(offset).zip(views),
            |_, _| {},
        )?;
        Ok(buffers)
    }
}

fn offset(tensor: &Range<usize>) -> u64 {
    4 * tensor.start as u64
}

fn wake<'a>(api: &'a Cudrive, values: &'a [f32]) -> Result<Round<'a>> {
    let (stream, mut buffer) = (api.stream()?, api.ctx.alloc_growable(values.len())?);
    buffer.grow_to(values.len())?;
    stream.upload_into(values, &mut buffer)?;
    Ok(Box::new(move |check| {
        buffer.save_and_sleep()?;
        let time = time(|| Ok(buffer.wake()?))?;
        ensure!(!check || stream.download(&buffer)? == values, "the buffer has changed");
        Ok(time)
    }))
}

pub fn add_rows(table: &mut Table, raw: &Raw, cudrive: &Cudrive, bytes: usize) -> Result<()> {
    let values = std::cell::LazyCell::new(|| copies::pattern(bytes));
    let pinned = || copies::pinned(raw, Direction::Upload, &values).map(Some);
    if table.wants("upload_file") {
        let saved = Checkpoint::save(&values)?;
        table.add("upload_file", 5, || {
            Ok(vec![
                ("raw", saved.round(raw, Checkpoint::map_and_upload)?),
                ("cudrive", saved.round(cudrive, Checkpoint::upload_together)?),
                ("cudrive_each", saved.round(cudrive, Checkpoint::upload_each)?),
                ("pinned", pinned()?),
            ])
        })?;
    }
    table.add("wake", 5, || {
        Ok(vec![("cudrive", Some(wake(cudrive, &values)?)), ("pinned", pinned()?)])
    })
}
