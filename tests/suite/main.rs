//! cudrive's tests. They run on a GPU if there is one, and on the emulator otherwise.

#[macro_use]
mod support;

mod arguments;
mod bindings;
mod block_cache;
mod blocked_threads;
mod blocking_calls;
mod callbacks;
mod capture;
mod captured_events;
#[cfg(feature = "nvrtc")]
mod compiling;
mod context_settings;
mod contexts;
mod declared;
mod devices;
#[cfg(feature = "dlpack")]
mod dlpack;
mod failing_calls;
mod faults;
mod files;
mod finished_work;
#[cfg(feature = "decompress")]
mod foreign_kernels;
mod foreign_memory;
mod futures;
mod graph_attributes;
mod graph_building;
mod graph_conditions;
mod graph_inspection;
mod graph_update_failures;
mod graph_updates;
mod graphics;
mod image_info;
mod images;
mod in_flight;
mod interleavings;
mod joined_fatbins;
mod kernel_attributes;
mod kernel_checks;
mod launch_attributes;
mod launch_bounds;
mod libraries;
mod managed;
mod many_streams;
mod memory;
mod old_drivers;
mod ordering;
mod overlap;
mod parallelize;
mod pinned;
mod pool_limits;
mod pools;
#[cfg(unix)]
mod processes;
mod ptx_variables;
mod random_programs;
mod raw_handles;
mod refusals;
mod repeated_replays;
mod replay;
mod running_out;
mod scanning;
mod scratch;
mod shaped_copies;
mod sketch;
mod sleeping;
mod static_libraries;
mod step_cache;
mod step_memory;
mod step_neighbours;
mod steps;
mod stream_values;
mod streams;
mod tensor_maps;
mod textures;
mod transfers;
mod triton;
mod two_devices;
mod virtual_memory;
mod writes;
