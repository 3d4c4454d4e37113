//! The emulator, through the driver's C interface. Most of these tests run on a GPU too.
#![allow(
    clippy::undocumented_unsafe_blocks,
    reason = "every test is raw calls, many wrong on purpose"
)]

#[macro_use]
mod raw;

mod checks;
mod contexts;
mod driver_facts;
mod faults;
mod graph_nodes;
mod instructions;
mod isolation;
mod language;
mod launch_attributes;
mod managed;
mod pools;
mod steering;
mod stream_values;
mod virtual_memory;
