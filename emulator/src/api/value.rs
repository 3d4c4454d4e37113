//! Writing a word in a stream's order, and waiting for one.

use std::ffi::c_uint;

use cudrive_sys::{CUdeviceptr, CUstream, CUstreamWaitValue_flags};

use super::Call;
use crate::machine::{Action, Id, Kind, Place, Status, Word, fail};

/// The same functions for each width, and under each of their names.
macro_rules! value_functions {
    ($($name:ident($word:ty) => $method:ident;)*) => {$(
        pub(super) fn $name(&mut self, stream: CUstream, address: CUdeviceptr, value: $word, flags: c_uint) -> Status {
            let stream = self.stream_for_work(stream)?;
            let word = self.word(stream, address, size_of::<$word>(), value.into())?;
            self.$method(stream, word, flags)
        }
    )*};
}

impl Call {
    value_functions! {
        cuStreamWriteValue32(u32) => write_value;
        cuStreamWriteValue32_v2(u32) => write_value;
        cuStreamWriteValue64(u64) => write_value;
        cuStreamWriteValue64_v2(u64) => write_value;
        cuStreamWaitValue32(u32) => wait_value;
        cuStreamWaitValue32_v2(u32) => wait_value;
        cuStreamWaitValue64(u64) => wait_value;
        cuStreamWaitValue64_v2(u64) => wait_value;
    }

    fn word(&mut self, stream: Id, address: u64, bytes: usize, value: u64) -> Status<Word> {
        let (place, _) = self.locate(address, bytes, self.streams[&stream].context)?;
        let kind = self.memory.find(address, bytes).map(|(block, _)| block.kind);
        let obstacle = match place {
            Place::Pageable(_) => "is not the driver's memory",
            _ if matches!(kind, Ok(Kind::Pooled(_))) => "is in a pool",
            _ if !address.is_multiple_of(bytes as u64) => "is not aligned",
            _ => return Ok(Word { place, bytes, value }),
        };
        Err(fail!(CUDA_ERROR_INVALID_VALUE, "the word at {address:#x} {obstacle}"))
    }

    fn write_value(&mut self, stream: Id, word: Word, flags: c_uint) -> Status {
        if flags > 1 {
            return Err(fail!(CUDA_ERROR_INVALID_VALUE, "the flags are not valid"));
        }
        self.issue(stream, "a write of a value", Action::WriteValue(word))
    }

    fn wait_value(&mut self, stream: Id, word: Word, flags: c_uint) -> Status {
        let comparison = CUstreamWaitValue_flags(flags);
        if comparison.0 > CUstreamWaitValue_flags::CU_STREAM_WAIT_VALUE_NOR.0 {
            return Err(fail!(
                CUDA_ERROR_INVALID_VALUE,
                "the flags are not valid, or ask for a flush"
            ));
        }
        self.issue(stream, "a wait for a value", Action::WaitValue(word, comparison))
    }
}
