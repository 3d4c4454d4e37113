//! Asking about the driver and the devices.

use crate::support::*;

#[test]
fn a_device_describes_itself() {
    anywhere(|gpu| {
        let device = gpu.ctx.device();
        assert!(is_available() && driver_version()? >= Version::new(12, 0));
        assert_eq!(
            (Device::all()?.len(), Device::all()?[0], device.ordinal()),
            (Device::count()?, device, 0)
        );
        assert!(device.name()?.contains(
            if test_harness::backend() == test_harness::Backend::Gpu {
                "NVIDIA"
            } else {
                "emulator"
            }
        ));
        assert_eq!(
            device.uuid()?.to_string().split('-').map(str::len).collect::<Vec<_>>(),
            [8, 4, 4, 4, 12]
        );
        assert_eq!(device.pci_bus_id()?.split([':', '.']).count(), 4);
        assert!(device.compute_capability()? >= Version::new(7, 5));
        assert_eq!(device.attribute(DeviceAttribute::WARP_SIZE)?, 32);
        let memory = gpu.ctx.memory_info()?;
        assert!(
            0 < memory.free
                && memory.free <= memory.total
                && memory.total == device.total_memory()?
        );
        Ok(())
    });
}

#[test]
fn a_missing_device_or_attribute_is_an_error() {
    anywhere(|gpu| {
        fails(Context::new(99), ErrorKind::NoDevice, &["GPU 99"]);
        fails(Device::new(usize::MAX), ErrorKind::NoDevice, &[]);
        fails(
            gpu.ctx.device().attribute(DeviceAttribute::from_raw(9999)),
            ErrorKind::InvalidInput,
            &["9999"],
        );
        Ok(())
    });
}

#[test]
fn a_driver_with_no_gpu_is_no_panic() {
    test_harness::emulated_as(Config::new().devices(0), || {
        assert_eq!((is_available(), Device::count()?), (false, 0));
        fails(Context::new(0), ErrorKind::NoDevice, &["sees 0"]);
        Ok(())
    });
}

#[test]
fn an_unknown_status_keeps_its_number() {
    emulated(|gpu| {
        let _current = gpu.ctx.enter()?;
        // The context query and the change of capture mode come first.
        cudrive_emulator::fail_call(3, CUresult(123_456));
        let error = fails(
            gpu.a.synchronize(),
            ErrorKind::Driver,
            &["123456", "the test made this call fail"],
        );
        assert_eq!(
            (error.code(), error.function(), error.is_fatal()),
            (Some(123_456), Some("cuStreamSynchronize"), false)
        );
        Ok(())
    });
}

#[test]
fn a_device_is_found_by_its_uuid_as_tools_print_it() {
    anywhere(|gpu| {
        let (device, uuid) = (gpu.ctx.device(), gpu.ctx.device().uuid()?);
        let text = uuid.to_string();
        assert_eq!(Uuid::from_bytes(*uuid.as_bytes()), uuid);
        for typed in [
            format!("GPU-{text}\r\n"),
            format!(" MIG-{}", text.to_uppercase()),
            text.replace('-', ""),
        ] {
            assert_eq!(Device::from_uuid(typed.parse()?)?, device);
        }
        for wrong in ["", &text[1..], &format!("+{}", &text[1..]), &format!("{text},{text}")] {
            fails(wrong.parse::<Uuid>(), ErrorKind::InvalidInput, &["not a UUID"]);
        }
        fails(
            Device::from_uuid(Uuid::from_bytes([0xab; 16])),
            ErrorKind::NoDevice,
            &["abababab-", &text],
        );
        Ok(())
    });
}

#[test]
fn a_device_is_found_by_its_pci_address_as_tools_print_it() {
    anywhere(|gpu| {
        let (device, id) = (gpu.ctx.device(), gpu.ctx.device().pci_bus_id()?);
        for typed in [id.to_lowercase(), format!("0000{id}\n")] {
            assert_eq!(Device::from_pci_bus_id(&typed)?, device);
        }
        fails(Device::from_pci_bus_id("0007:fe:1f.0"), ErrorKind::NoDevice, &["0007:fe:1f.0"]);
        fails(Device::from_pci_bus_id("gpu"), ErrorKind::InvalidInput, &["PCI address"]);
        fails(Device::from_pci_bus_id("0\0"), ErrorKind::InvalidInput, &["NUL"]);
        Ok(())
    });
}

#[test]
fn marks_for_a_profiler_change_no_work_and_leave_a_capture_intact() {
    anywhere(|gpu| {
        let count = gpu.a.zeros::<u32>(1)?;
        let marked = || {
            gpu.ctx.start_profiler().and(gpu.bump(&gpu.a, &count, 1)).and(gpu.ctx.stop_profiler())
        };
        marked()?;
        run_once(&gpu.a.capture(marked)?, &gpu.a)?;
        assert_eq!(gpu.a.download(&count)?, [2]);
        Ok(())
    });
}
