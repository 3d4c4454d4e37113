//! `cudrive devices`.

use std::io::Write;

use anyhow::Result;
use cudrive::{Device, DeviceAttribute};
use serde_json::{Value, json};

use crate::output;

pub fn run(out: &mut impl Write, as_json: bool) -> Result<()> {
    let devices = Device::all()?;
    if as_json {
        let devices = devices.into_iter().map(describe).collect::<Result<Vec<_>>>()?;
        let driver = cudrive::driver_version()?.to_string();
        return Ok(output::json(out, &json!({ "driver": driver, "devices": devices }))?);
    }
    if devices.is_empty() {
        return Ok(writeln!(out, "The driver sees no GPU; `cudrive doctor` may tell why.")?);
    }
    let mut rows = vec![
        ["#", "name", "capability", "memory", "multiprocessors", "PCI", "UUID"]
            .map(String::from)
            .to_vec(),
    ];
    for device in devices {
        rows.push(vec![
            device.ordinal().to_string(),
            device.name()?,
            device.compute_capability()?.to_string(),
            format!("{} MiB", device.total_memory()? >> 20),
            device.attribute(DeviceAttribute::MULTIPROCESSOR_COUNT)?.to_string(),
            device.pci_bus_id()?,
            device.uuid()?.to_string(),
        ]);
    }
    Ok(output::table(out, "", &rows)?)
}

fn describe(device: Device) -> Result<Value> {
    Ok(json!({
        "ordinal": device.ordinal(),
        "name": device.name()?,
        "compute_capability": device.compute_capability()?.to_string(),
        "memory": device.total_memory()?,
        "multiprocessors": device.attribute(DeviceAttribute::MULTIPROCESSOR_COUNT)?,
        "pci_bus_id": device.pci_bus_id()?,
        "uuid": device.uuid()?.to_string(),
    }))
}
