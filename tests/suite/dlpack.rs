//! DLPack's structs, in both directions.

use std::ptr::{NonNull, null_mut};
use std::sync::atomic::{AtomicU32, Ordering};

use cudrive::dlpack::abi::*;
use cudrive::dlpack::{DataType, Tensor, stream_code};

use crate::support::*;

/// A producer's struct, whose deleter counts in `deletions`.
fn produce(
    data: DevicePtr<u32>,
    shape: &[i64],
    strides: &[i64],
    deletions: &AtomicU32,
) -> DLManagedTensorVersioned {
    unsafe extern "C" fn count(managed: *mut DLManagedTensorVersioned) {
        // SAFETY: the struct and the counter outlive the tensor.
        unsafe { &*(*managed).manager_ctx.cast::<AtomicU32>() }.fetch_add(1, Ordering::SeqCst);
    }
    let array =
        |values: &[i64]| if values.is_empty() { null_mut() } else { values.as_ptr().cast_mut() };
    let (data, ndim, dtype) = (data.as_raw() as _, shape.len() as i32, DataType::U32);
    let dl_tensor = DLTensor {
        data,
        device_type: DEVICE_CUDA,
        device_id: 0,
        ndim,
        dtype,
        shape: array(shape),
        strides: array(strides),
        byte_offset: 0,
    };
    DLManagedTensorVersioned {
        version: [1, 3],
        manager_ctx: deletions.as_ptr().cast(),
        deleter: Some(count),
        flags: 0,
        dl_tensor,
    }
}

fn consume(gpu: &Gpu, managed: &mut DLManagedTensorVersioned) -> Result<Tensor> {
    // SAFETY: the tests keep the struct and its memory for longer than the tensor.
    unsafe { Tensor::from_versioned(&gpu.a, NonNull::from(managed)) }
}

#[test]
fn the_structs_have_the_c_layout() {
    use std::mem::offset_of;
    assert_eq!(
        [size_of::<DLTensor>(), offset_of!(DLTensor, dtype), offset_of!(DLTensor, byte_offset)],
        [48, 20, 40]
    );
    assert_eq!(
        [offset_of!(DLManagedTensor, deleter), offset_of!(DLManagedTensorVersioned, dl_tensor)],
        [56, 32]
    );
}

#[test]
fn offsets_strides_scalars_and_empty_tensors_import_as_the_memory_that_they_reach() {
    anywhere(|gpu| {
        let (buffer, deletions) =
            (gpu.a.upload(&(0..12u32).collect::<Vec<_>>())?, AtomicU32::new(0));
        let cases: [(&[i64], &[i64], _, _, _); 6] = [
            (&[2, 3], &[], 4..10, 0, true),
            (&[2, 1], &[1, 99], 4..6, 0, true),
            (&[2, 2], &[-4, 3], 0..8, 4, false),
            (&[5], &[0], 4..5, 0, false),
            (&[], &[], 4..5, 0, true),
            (&[3, 0], &[], 0..0, 0, true),
        ];
        for (shape, strides, reached, offset, is_contiguous) in cases {
            let mut managed = produce(buffer.as_ptr(), shape, strides, &deletions);
            managed.dl_tensor.byte_offset = 16;
            let tensor = consume(gpu, &mut managed)?;
            assert_eq!(
                (tensor.shape(), tensor.offset(), tensor.is_contiguous()),
                (shape, offset, is_contiguous)
            );
            assert!(gpu.b.download(&tensor.view::<u32>()?)?.into_iter().eq(reached));
            fails(tensor.view::<u16>(), ErrorKind::InvalidInput, &["u16"]);
            drop(tensor);
            gpu.ctx.synchronize()?;
            assert_eq!(deletions.swap(0, Ordering::SeqCst), 1);
        }
        Ok(())
    });
}

#[test]
fn a_bad_tensor_is_refused_and_deleted_once() {
    anywhere(|gpu| {
        let (buffer, deletions) = (gpu.a.zeros::<u32>(4)?, AtomicU32::new(0));
        type Damage = fn(&mut DLManagedTensorVersioned);
        let cases: [(&[i64], Damage, _, _); 8] = [
            (&[4], |m| m.version = [2, 0], ErrorKind::Unsupported, "DLPack 2.0"),
            (&[4], |m| m.dl_tensor.device_type = 1, ErrorKind::Unsupported, "not CUDA"),
            (&[4], |m| m.dl_tensor.device_id = 1, ErrorKind::WrongContext, "GPU 1"),
            (&[4], |m| m.dl_tensor.dtype.bits = 4, ErrorKind::Unsupported, "whole number of bytes"),
            (&[4], |m| m.dl_tensor.shape = null_mut(), ErrorKind::InvalidInput, "no shape"),
            (&[4], |m| m.dl_tensor.data = null_mut(), ErrorKind::InvalidInput, "not all memory"),
            (&[-1], |_| (), ErrorKind::InvalidInput, "[-1]"),
            (&[i64::MAX, 4], |_| (), ErrorKind::InvalidInput, "no tensor has"),
        ];
        for (shape, damage, kind, word) in cases {
            let mut managed = produce(buffer.as_ptr(), shape, &[], &deletions);
            damage(&mut managed);
            fails(consume(gpu, &mut managed), kind, &[word]);
            assert_eq!(deletions.swap(0, Ordering::SeqCst), 1, "{word}");
        }
        gives_back(
            Tensor::new(buffer.try_clone()?, DataType::U32, &[5]),
            ErrorKind::InvalidInput,
            &["within 4"],
        );
        gives_back(
            Tensor::with_strides(buffer.try_clone()?, DataType::U32, &[2], &[-1], 0),
            ErrorKind::InvalidInput,
            &["within 4"],
        );
        gives_back(
            Tensor::new(buffer, DataType::F64, &[2]),
            ErrorKind::InvalidInput,
            &["not as large"],
        );
        Ok(())
    });
}

#[test]
fn read_only_survives_the_trip() {
    anywhere(|gpu| {
        let (buffer, deletions) = (gpu.a.zeros::<u32>(4)?, AtomicU32::new(0));
        let mut managed = DLManagedTensorVersioned {
            flags: FLAG_READ_ONLY,
            ..produce(buffer.as_ptr(), &[4], &[], &deletions)
        };
        let mut tensor = consume(gpu, &mut managed)?;
        fails(tensor.view_mut::<u32>(), ErrorKind::ReadOnly, &[]);
        fails(tensor.to_legacy(&gpu.a), ErrorKind::ReadOnly, &["versioned"]);
        // SAFETY: the struct was just made, for this stream.
        let again = unsafe { Tensor::from_versioned(&gpu.b, tensor.to_versioned(&gpu.b)?)? };
        fails(gpu.b.zero(&mut again.into_storage()), ErrorKind::ReadOnly, &[]);
        drop(tensor);
        gpu.ctx.synchronize().and(gpu.ctx.synchronize())?;
        assert_eq!(deletions.load(Ordering::SeqCst), 1);
        Ok(())
    });
}

#[test]
fn an_export_is_handed_over_on_the_consumers_stream_and_outlives_the_tensor() {
    anywhere(|gpu| {
        let mut tensor =
            Tensor::with_strides(gpu.a.zeros::<u32>(6)?, DataType::U32, &[2, 2], &[3, -1], 1)?;
        gpu.stall(&gpu.a)?;
        gpu.a.upload_into(&[1u32, 2, 3, 4, 5, 6], &mut tensor.view_mut()?)?;
        // SAFETY: the stream is live, and the struct was just made for it.
        let back = unsafe {
            for (code, expected) in [
                (None, gpu.ctx.legacy_stream()?),
                (Some(2), gpu.ctx.legacy_stream()?),
                (Some(-1), gpu.a.clone()),
            ] {
                assert_eq!(tensor.consumer_stream(code)?, expected);
            }
            fails(
                tensor.consumer_stream(Some(0)),
                ErrorKind::InvalidInput,
                &["legacy stream is 1"],
            );
            let consumer = tensor.consumer_stream(Some(stream_code(&gpu.b)))?;
            Tensor::from_legacy(&gpu.b, tensor.to_legacy(&consumer)?)?
        };
        drop(tensor);
        assert_eq!((back.strides(), back.offset(), back.dtype()), (&[3, -1][..], 1, DataType::U32));
        assert_eq!(
            (gpu.b.download(&back.view::<u32>()?)?, stream_code(&gpu.ctx.legacy_stream()?)),
            (vec![1, 2, 3, 4, 5], 1)
        );
        drop(back);
        Ok(gpu.ctx.synchronize()?)
    });
}

/// The version, flags and tensor that a consumer gets. The tensor's pointers must not be followed.
fn exported(gpu: &Gpu, tensor: &Tensor) -> Result<([u32; 2], u64, DLTensor)> {
    let managed = tensor.to_versioned(&gpu.a)?;
    // SAFETY: the struct was just made, and is deleted once.
    unsafe {
        let DLManagedTensorVersioned { version, flags, dl_tensor, deleter, .. } = managed.read();
        deleter.unwrap()(managed.as_ptr());
        Ok((version, flags, dl_tensor))
    }
}

#[test]
fn an_empty_tensor_is_exported_with_null_data() {
    anywhere(|gpu| {
        for (shape, is_null) in [(&[3, 0][..], true), (&[0], true), (&[], false), (&[1], false)] {
            let strides = vec![1; shape.len()];
            let buffer = gpu.a.zeros::<u32>(4)?;
            let tensor = Tensor::with_strides(buffer, DataType::U32, shape, &strides, 2)?;
            assert_eq!(exported(gpu, &tensor)?.2.data.is_null(), is_null, "{shape:?}");
        }
        Ok(())
    });
}

#[test]
fn pinned_and_managed_tensors_keep_their_device_type() {
    anywhere(|gpu| {
        let (pinned, deletions) = (gpu.ctx.alloc_pinned::<u32>(4)?, AtomicU32::new(0));
        let device = gpu.a.zeros::<u32>(4)?;
        for (device_type, data) in [
            (DEVICE_CUDA, device.as_ptr()),
            (DEVICE_CUDA_HOST, pinned.as_ptr()),
            (DEVICE_CUDA_MANAGED, device.as_ptr()),
        ] {
            let mut managed = produce(data, &[4], &[], &deletions);
            managed.dl_tensor.device_type = device_type;
            let tensor = consume(gpu, &mut managed)?;
            let (.., again) = exported(gpu, &tensor)?;
            assert_eq!(
                [(again.device_type, again.device_id), tensor.device()],
                [(device_type, 0); 2]
            );
            drop(tensor);
            gpu.ctx.synchronize()?;
            assert_eq!(deletions.swap(0, Ordering::SeqCst), 1);
        }
        Ok(())
    });
}

#[test]
fn pinned_memory_has_device_id_zero_on_any_gpu() {
    emulated(|_| {
        let (gpu, deletions) = (&Gpu::open(1)?, AtomicU32::new(0));
        let pinned = gpu.ctx.alloc_pinned::<u32>(4)?;
        let mut managed = produce(pinned.as_ptr(), &[4], &[], &deletions);
        managed.dl_tensor.device_type = DEVICE_CUDA_HOST;
        let on_device = Tensor::new(gpu.a.zeros::<u32>(4)?, DataType::U32, &[4])?;
        assert_eq!(exported(gpu, &consume(gpu, &mut managed)?)?.2.device_id, 0);
        assert_eq!(exported(gpu, &on_device)?.2.device_id, 1);
        Ok(gpu.ctx.synchronize()?)
    });
}

#[test]
fn padded_sub_byte_elements_keep_their_flag() {
    const FLAG_IS_COPIED: u64 = 2;
    anywhere(|gpu| {
        let (buffer, deletions) = (gpu.a.upload(&[0x0403_0201u32])?, AtomicU32::new(0));
        let tensor_of = |code, bits, lanes, flags| {
            let mut managed = produce(buffer.as_ptr(), &[4], &[], &deletions);
            (managed.dl_tensor.dtype, managed.flags) = (DataType { code, bits, lanes }, flags);
            managed
        };
        let padded = FLAG_SUBBYTE_TYPE_PADDED;
        for (code, bits, lanes, flags) in
            [(17, 4, 1, padded), (16, 6, 1, padded), (17, 4, 2, padded), (17, 4, 2, 0)]
        {
            // An export shares the memory, so it is no copy.
            let mut managed = tensor_of(code, bits, lanes, flags | FLAG_IS_COPIED);
            let tensor = consume(gpu, &mut managed)?;
            assert_eq!(gpu.a.download(&tensor.view::<u8>()?)?, [1, 2, 3, 4]);
            let (version, flags_again, again) = exported(gpu, &tensor)?;
            assert_eq!((version, flags_again, again.dtype), ([1, 1], flags, tensor.dtype()));
            assert_eq!(tensor.is_padded(), flags == padded);
            if tensor.is_padded() {
                fails(tensor.to_legacy(&gpu.a), ErrorKind::Unsupported, &["padded", "versioned"]);
            }
            drop(tensor);
            gpu.ctx.synchronize()?;
        }
        assert_eq!(deletions.load(Ordering::SeqCst), 4);
        Ok(())
    });
}

#[test]
fn a_type_whose_bits_do_not_suit_its_code_makes_the_trip_unchanged() {
    anywhere(|gpu| {
        for code in [15, 16, 17] {
            let dtype = DataType { code, bits: 8, lanes: 1 };
            let tensor = Tensor::new(gpu.a.upload(&[1u8, 2, 3, 4])?, dtype, &[4]).unwrap();
            // SAFETY: the struct is valid, and was exported on this stream.
            let back = unsafe { Tensor::from_versioned(&gpu.a, tensor.to_versioned(&gpu.a)?)? };
            assert_eq!(back.dtype(), dtype);
            assert_eq!(gpu.a.download(&back.view::<u8>()?)?, [1, 2, 3, 4]);
        }
        Ok(())
    });
}
