//! The manual's tables of calls that block are complete: every other public call returns behind a held stream.
#![allow(unused_unsafe, reason = "the cases share one unsafe block, which only some need")]

use std::any::Any;
use std::collections::BTreeSet;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use crate::support::*;

const API: &str = include_str!("../../api/cudrive.txt");
const MANUAL: &str = include_str!("../../docs/safety.md");

/// These make no driver call that involves a context. Each is a type, a module or a method of any type.
const HOST_ONLY: &str = "Device Error ImageInfo ImageVariant driver_sys driver_version nvrtc Uuid \
    cast cast_mut into_cast try_slice try_slice_mut view view_mut Tensor::with_strides";

/// What the calls work on. `x`, `y`, `pinned`, `managed` and `exec` are in use behind the gate on `a`.
struct Kit<'a> {
    gpu: &'a Gpu,
    ctx: &'a Context,
    a: &'a Stream,
    x: DeviceSlice<u32>,
    y: DeviceSlice<u32>,
    plain: DeviceSlice<u32>,
    pinned: PinnedSlice<u32>,
    idle_pinned: PinnedSlice<u32>,
    managed: ManagedSlice<u32>,
    pool: MemoryPool,
    event: Event,
    bump: Kernel,
    /// A kernel, a copy and a fill.
    graph: Graph,
    nodes: Vec<Node>,
    exec: GraphExec,
    /// Whatever must not be dropped behind the gate.
    kept: Vec<Box<dyn Any>>,
}

impl<'a> Kit<'a> {
    fn new(gpu: &'a Gpu) -> Result<Self> {
        let (ctx, a) = (&gpu.ctx, &gpu.a);
        let (x, mut y) = (a.zeros(4)?, a.zeros(4)?);
        let graph =
            a.capture(|| gpu.bump(a, &x, 1).and(a.copy(&x, &mut y)).and(a.fill(&mut y, 1)))?;
        // The first upload pins its staging.
        a.upload_into(&[0; 4], &mut y)?;
        Ok(Self {
            plain: a.alloc_plain(1)?,
            pinned: ctx.alloc_pinned(4)?,
            idle_pinned: ctx.alloc_pinned(4)?,
            managed: ctx.alloc_managed(4)?,
            pool: ctx.create_pool(&PoolOptions::new())?,
            event: ctx.create_event_with(EventFlags::TIMING)?,
            bump: gpu.library.kernel("bump")?,
            nodes: graph.nodes()?,
            exec: graph.instantiate()?,
            kept: Vec::new(),
            graph,
            x,
            y,
            gpu,
            ctx,
            a,
        })
    }

    fn enqueue_uses(&mut self) -> Result<()> {
        self.gpu.bump(self.a, &self.pinned, 1).and(self.gpu.bump(self.a, &self.managed, 1))?;
        replay(&mut self.exec, self.a).and(self.a.record(&self.event))
    }

    fn keep<T: 'static>(&mut self, value: T) -> &mut T {
        self.kept.push(Box::new(value));
        self.kept.last_mut().unwrap().downcast_mut().unwrap()
    }

    /// A pool buffer that is in use behind the gate, on both streams.
    fn busy(&self) -> Result<DeviceSlice<u32>> {
        let buffer = self.a.zeros(1)?;
        self.gpu.bump(&self.gpu.b, &buffer, 1).map(|()| buffer)
    }

    fn running_exec(&self) -> Result<GraphExec> {
        let mut exec = self.graph.instantiate()?;
        replay(&mut exec, self.a).map(|()| exec)
    }
}

/// The calls that it stands for, and what it does.
type Case = (&'static str, fn(&mut Kit<'_>) -> Outcome);

/// Each case's result is dropped behind the gate too.
macro_rules! cases {
    ($kit:ident: $($names:literal => $body:expr,)*) => {
        // SAFETY: each launch gives `bump` a buffer of that length, and each raw handle is live and has one owner.
        &[$(($names, |$kit| unsafe { _ = $body; Ok(()) }),)*]
    };
}

const NEVER_BLOCK: &[Case] = cases! { k:
    "Stream::alloc Stream::zeros Stream::duplicate DeviceSlice::try_clone" => (k.a.alloc::<u8>(1)?, k.a.zeros::<u8>(1)?, k.a.duplicate(&k.x)?, k.x.try_clone()?),
    "Stream::alloc_in Context::create_pool" => k.a.alloc_in::<u8>(&k.ctx.create_pool(&PoolOptions::new())?, 1)?,
    "Stream::alloc_plain" => k.keep(k.a.alloc_plain::<u8>(1)?),
    "DeviceSlice::free_async" => (k.busy()?.free_async()?, k.busy()?),
    "DeviceSlice::into_raw DeviceSlice::from_raw" => DeviceSlice::from_raw(k.a, k.busy()?.into_raw()?)?,
    "DeviceSlice::borrow_raw" => DeviceSlice::borrow_raw(k.a, k.x.as_span())?,
    "Stream::zero Stream::fill" => (k.a.zero(&mut k.pinned)?, k.a.fill(&mut k.pinned, 7)?, k.a.fill(&mut k.x.cast_mut()?, 0.1f64)?),
    "Stream::copy" => (k.a.copy(&k.x, &mut k.pinned)?, k.gpu.b.copy(&k.pinned, &mut k.y)?),
    "Stream::copy_2d" => k.a.copy_2d(&k.x, 2, &mut k.y, 2, [1, 2])?,
    "Stream::copy_3d" => k.a.copy_3d(&k.x, [2, 2], &mut k.y, [2, 2], [1, 1, 1])?,
    "Stream::copy_batch" => k.a.copy_batch([(k.x.as_view(), k.y.as_view_mut())])?,
    "Stream::upload Stream::upload_into" => (k.a.upload(&[1u8; 1 << 16])?, k.gpu.b.upload_into(&[1; 4], &mut k.x)?),
    "Stream::launch" => k.gpu.b.launch(&k.bump, threads(1), (&mut k.x, 1u32, 1u32))?,
    "Stream::launch_unchecked" => k.a.launch_unchecked(&k.bump, threads(1), (&mut k.x, 1u32, 1u32))?,
    "Stream::launch_typed Kernel::typed" => k.a.launch_typed(&k.bump.typed::<(Out<u32>, u32, u32)>()?, threads(1), (&mut k.x, 1, 1))?,
    "Stream::record Stream::record_event Stream::record_external" => (k.a.record(&k.event)?, k.a.record_event()?, k.a.record_external(&k.event)?),
    "Stream::wait Stream::wait_for_stream" => (k.gpu.b.wait(&k.event)?, k.gpu.b.wait_for_stream(k.a)?),
    "Stream::is_done Event::is_done Stream::priority" => (k.a.is_done()?, k.event.is_done()?, k.a.priority()?),
    "Stream::completion Event::completion" => (poll_once(k.a.completion()), poll_once(k.event.completion())),
    "PinnedSlice::read_async PinnedSlice::write_async" => (poll_once(k.pinned.read_async()), poll_once(k.pinned.write_async())),
    "ManagedSlice::read_async ManagedSlice::write_async" => (poll_once(k.managed.read_async()), poll_once(k.managed.write_async())),
    "PinnedSlice::read PinnedSlice::write" => (k.idle_pinned.read().map(drop)?, k.idle_pinned.write()?),
    "Stream::add_callback Stream::launch_host_fn Stream::keep_alive" => (k.a.add_callback(drop)?, k.a.launch_host_fn(|| ())?, k.a.keep_alive(1)?),
    "Stream::write_value Stream::wait_value" => (k.a.write_value(&mut k.plain, 1)?, k.gpu.b.wait_value(&k.plain, Until::Equal(1))?),
    "Stream::prefetch ManagedSlice::advise" => (k.a.prefetch(&k.managed, Location::Host)?, k.managed.advise(.., Advice::ReadMostly(true))?),
    "Stream::set_persisting Stream::clear_persisting" => (k.a.set_persisting(&k.x, 0.5)?, k.a.clear_persisting()?),
    "Stream::declare Context::make_current" => (drop(k.gpu.b.declare(&mut k.x)?), on_another_thread(|| k.gpu.ctx.make_current())?),
    "Stream::with_ptrs Stream::export Stream::export_mut" => (k.gpu.b.with_ptrs(&mut k.x, drop)?, k.a.export(&k.x)?, k.gpu.b.export_mut(&mut k.y)?),
    "Stream::with_ptrs_keyed" => k.gpu.b.with_ptrs_keyed((), &mut k.x, |_| Result::<_>::Ok(()))?,
    "Stream::import Stream::import_read_only" => (k.a.import(k.x.as_span(), ())?, k.a.import_read_only(k.y.as_span(), ())?),
    "Context::create_stream Context::create_stream_with" => {
        k.ctx.create_stream_with(&StreamOptions::new())?.wait(&k.event).and(k.ctx.create_stream())?
    },
    "Stream::into_raw Stream::from_raw Stream::borrow_raw" => {
        (Stream::from_raw(k.ctx, k.ctx.create_stream()?.into_raw()?)?, Stream::borrow_raw(k.ctx, k.a.as_raw())?)
    },
    "Context::legacy_stream Context::thread_stream" => on_another_thread(|| k.ctx.legacy_stream().and(k.ctx.thread_stream()).map(drop))?,
    "Context::create_event Context::create_event_with Event::into_raw" => {
        (Event::from_raw(k.ctx, k.ctx.create_event()?.into_raw()?, EventFlags::empty()), k.ctx.create_event_with(EventFlags::TIMING)?)
    },
    "Context::new Context::enter Context::borrow_current Context::borrow_raw" => {
        (Context::new(0)?, k.ctx.enter()?, Context::borrow_current()?, Context::borrow_raw(k.ctx.as_raw())?)
    },
    "Context::into_raw Context::from_raw" => k.ctx.clone().into_raw().map(|raw| Context::from_raw(raw)),
    "Context::flags Context::set_flags Context::limit Context::stream_priorities Context::memory_info" => {
        (k.ctx.set_flags(k.ctx.flags()?)?, k.ctx.limit(Limit::STACK_SIZE)?, k.ctx.stream_priorities()?, k.ctx.memory_info()?)
    },
    "Context::set_cache_config Kernel::set_cache_config" => (k.ctx.set_cache_config(CacheConfig::default())?, k.bump.set_cache_config(CacheConfig::default())?),
    "Context::pool_stats Context::trim_pool" => (k.busy().map(drop)?, k.ctx.pool_stats()?, k.ctx.trim_pool(0)?),
    "MemoryPool::stats MemoryPool::trim MemoryPool::set_retention MemoryPool::grant_access" => {
        (k.a.alloc_in::<u8>(&k.pool, 1).map(drop)?, k.pool.stats()?, k.pool.trim(0)?, k.pool.set_retention(0)?, k.pool.grant_access(k.ctx)?)
    },
    "MemoryPool::into_raw" => MemoryPool::from_raw(k.ctx, k.ctx.create_pool(&PoolOptions::new())?.into_raw()?),
    "Context::alloc_pinned Context::alloc_pinned_from Context::alloc_write_combined" => {
        k.keep((k.ctx.alloc_pinned::<u8>(1)?, k.ctx.alloc_pinned_from(&[1u8])?, k.ctx.alloc_write_combined::<u8>(1)?))
    },
    "Context::register_owner Context::register_owner_read_only" => {
        let page = || memmap2::MmapMut::map_anon(4096);
        k.keep((k.ctx.register_owner::<u8, _>(page()?)?, k.ctx.register_owner_read_only::<u8, _>(page()?)?))
    },
    "Context::memory_usage Context::set_block_cache_limit" => (k.a.zeros::<u8>(1).map(drop)?, k.ctx.memory_usage()?, k.ctx.set_block_cache_limit(64 << 20)?),
    "Context::create_scratch" => k.a.capture_with(&CaptureOptions::new().scratch(&k.ctx.create_scratch()?), || k.a.zeros::<u8>(3 << 20))?,
    "Context::register_pinned Context::alloc_managed" => k.keep((k.ctx.register_pinned(vec![0u8; 4096])?, k.ctx.alloc_managed::<u8>(1)?)),
    "Context::alloc_growable GrowableSlice::grow_to GrowableSlice::grant_access" => {
        let mut growable = k.ctx.alloc_growable::<u32>(1 << 20)?;
        growable.grow_to(1).and(k.gpu.use_new(k.a, &growable)).and(growable.grow_to(1 << 20)).and(growable.grant_access(k.ctx))?
    },
    "Context::mapping_granularity Context::reserve_addresses Context::alloc_physical AddressRange::map AddressRange::grant_access" => {
        let page = k.ctx.mapping_granularity()?;
        let mut range = k.ctx.reserve_addresses(page)?;
        (range.map(0, k.ctx.alloc_physical(page)?)?, range.grant_access(k.ctx)?)
    },
    "Kernel::params Kernel::attribute Kernel::set_attribute Kernel::set_max_dynamic_shared_memory" => {
        let attribute = KernelAttribute::MAX_DYNAMIC_SHARED_MEMORY;
        (k.bump.params()?, k.bump.set_attribute(attribute, k.bump.attribute(attribute)?)?, k.bump.set_max_dynamic_shared_memory(1024)?)
    },
    "Kernel::max_active_blocks Kernel::suggested_block_size Kernel::available_shared_memory" => {
        (k.bump.max_active_blocks(32, 0)?, k.bump.suggested_block_size(0)?, k.bump.available_shared_memory(1, 32)?)
    },
    "Kernel::max_active_clusters Kernel::max_cluster_size" => {
        (k.bump.max_active_clusters(threads(1).cluster(1))?, k.bump.max_cluster_size(threads(1))?)
    },
    "Kernel::borrow_raw_function" => Kernel::borrow_raw_function(k.ctx, k.bump.as_raw_function())?,
    "Library::kernel Library::kernel_count" => (k.gpu.library.kernel("bump")?, k.gpu.library.kernel_count()?),
    "Stream::capture Stream::capture_with Stream::capture_status Stream::last_captured_node" => {
        let work = || k.a.upload(&[1u8]).and(k.a.capture_status()).and(k.a.last_captured_node());
        (k.a.capture(|| work().map(drop))?, k.a.capture_with(&CaptureOptions::new(), work)?)
    },
    "Stream::begin_capture Capture::finish Stream::capture_into" => {
        (k.a.begin_capture(&CaptureOptions::new())?.finish()?, k.a.capture_into(&CaptureOptions::new(), &k.graph, &[], || k.a.zero(&mut k.x))?)
    },
    "Context::create_graph Graph::add_child Graph::add_empty Graph::add_edge Graph::add_host_fn" => {
        let graph = k.ctx.create_graph()?;
        (graph.add_edge(graph.add_child(&[], &k.graph)?, graph.add_empty(&[])?)?, graph.add_host_fn(&[], || ())?)
    },
    "Graph::add_copy Graph::add_fill Graph::add_kernel" => {
        (k.graph.add_copy(&[], &k.x, &mut k.y)?, k.graph.add_fill(&[], &mut k.x, 1)?, k.gpu.add_mix(&k.graph, &[], &k.x, &k.y, 1)?)
    },
    "Graph::add_event_record Graph::add_event_wait" => (k.graph.add_event_record(&[], &k.event)?, k.graph.add_event_wait(&[], &k.event)?),
    "Graph::create_condition Graph::add_if Graph::add_while Graph::add_if_else Graph::add_switch" => {
        let condition = || k.graph.create_condition(0);
        (k.graph.add_if(&[], condition()?)?, k.graph.add_while(&[], condition()?)?, k.graph.add_if_else(&[], condition()?)?, k.graph.add_switch(&[], condition()?, 2)?)
    },
    "Graph::nodes Graph::edges Graph::node_count Graph::node_kind Graph::kernel_node Graph::to_dot" => {
        (k.graph.nodes()?, k.graph.edges()?, k.graph.node_count()?, k.graph.node_kind(k.nodes[0])?, k.graph.kernel_node(k.nodes[0])?, k.graph.to_dot()?)
    },
    "Graph::try_clone Graph::find_cloned_node Graph::parallelize" => (k.graph.try_clone()?.find_cloned_node(&k.graph, k.nodes[0])?, k.graph.parallelize()?),
    "Graph::instantiate GraphExec::launch GraphExec::preload" => (k.running_exec()?, k.exec.preload(k.a)?, k.exec.launch(&k.gpu.b)?),
    "GraphExec::update GraphExec::set_enabled" => (k.exec.update(&k.graph)?, k.exec.set_enabled(k.nodes[0], false)?),
    "GraphExec::set_kernel GraphExec::set_copy GraphExec::set_fill" => {
        k.exec.set_kernel(k.nodes[0], &k.bump, threads(1), (&mut k.y, 1u32, 1u32))?;
        (k.exec.set_copy(k.nodes[1], &k.y, &mut k.x)?, k.exec.set_fill(k.nodes[2], &mut k.x, 2)?)
    },
};

/// Objects that only a call which may block can make. So these make them before the gate closes.
const PREPARED: &[(Case, Case)] = &[
    (
        ("", |k| Ok(_ = k.keep(Some(k.ctx.load_library(TESTING)?)))),
        ("Library::into_raw Library::borrow_raw Library::from_raw", |k| {
            let raw =
                k.kept[0].downcast_mut::<Option<Library>>().unwrap().take().unwrap().into_raw()?;
            // SAFETY: the library is live, and only the second handle unloads it.
            _ = unsafe {
                k.keep((Library::borrow_raw(k.ctx, raw)?, Library::from_raw(k.ctx, raw)?))
            };
            Ok(())
        }),
    ),
    (
        ("", |k| Ok(_ = k.keep(k.ctx.split(1, 16)?.0))),
        (
            "GreenContext::create_stream GreenContext::create_stream_with GreenContext::into_raw GreenContext::borrow_raw GreenContext::from_raw",
            |k| {
                let green = k.kept[0].downcast_mut::<Vec<GreenContext>>().unwrap().remove(0);
                drop((green.create_stream()?, green.create_stream_with(&StreamOptions::new())?));
                let raw = green.into_raw()?;
                // SAFETY: the green context is live, and only the second handle destroys it.
                _ = unsafe {
                    k.keep((
                        GreenContext::borrow_raw(k.ctx, raw)?,
                        GreenContext::from_raw(k.ctx, raw)?,
                    ))
                };
                Ok(())
            },
        ),
    ),
];

#[cfg(feature = "dlpack")]
const TENSORS: &[Case] = cases! { k:
    "Tensor::new Tensor::to_versioned Tensor::from_versioned Tensor::to_legacy Tensor::from_legacy Tensor::consumer_stream" => {
        use cudrive::dlpack::{DataType, Tensor, stream_code};
        let (tensor, b) = (Tensor::new(k.busy()?, DataType::U32, &[1])?, &k.gpu.b);
        (Tensor::from_versioned(b, tensor.to_versioned(b)?)?, Tensor::from_legacy(b, tensor.to_legacy(b)?)?, tensor.consumer_stream(Some(stream_code(b)))?)
    },
};
#[cfg(not(feature = "dlpack"))]
const TENSORS: &[Case] = &[];

/// The emulator lacks these.
const NEVER_BLOCK_A_GPU: &[Case] = cases! { k:
    "Context::alloc_array Stream::copy_to_array Stream::copy_from_array Array::create_texture Array::create_surface" => {
        let mut array = k.ctx.alloc_array::<u32>(&[2, 2])?;
        k.a.copy_to_array(&k.x, &mut array).and(k.a.copy_from_array(&array, &mut k.y))?;
        k.keep((array.create_texture(&TextureOptions::new())?, array.create_surface()?, array))
    },
    "Context::create_texture" => k.ctx.create_texture(&k.x)?,
    "Context::create_tensor_map" => k.ctx.create_tensor_map(&TensorMapOptions::new(TensorElement::U32, &[4], &[4]), &k.x)?,
};

#[cfg(unix)]
const SHARING: &[Case] = cases! { k:
    "DeviceSlice::ipc_handle Event::ipc_handle" => (k.plain.ipc_handle()?, k.ctx.create_event_with(EventFlags::INTERPROCESS)?.ipc_handle()?),
    "DeviceSlice::ipc_pool_handle MemoryPool::ipc_descriptor" => {
        let pool = k.ctx.create_pool(&PoolOptions::new().shareable(true))?;
        (pool.ipc_descriptor()?, k.a.alloc_in::<u8>(&pool, 1)?.ipc_pool_handle()?)
    },
    "Context::alloc_physical_shareable PhysicalMemory::ipc_descriptor" => {
        k.ctx.alloc_physical_shareable(k.ctx.mapping_granularity()?)?.ipc_descriptor()?
    },
};
#[cfg(not(unix))]
const SHARING: &[Case] = &[];

/// These need the emulator's stand-ins for graphics APIs.
#[cfg(unix)]
const GRAPHICS: &[Case] = cases! { k:
    "Stream::wait_semaphore Stream::signal_semaphore GraphExec::set_semaphore" => {
        let timeline = crate::graphics::timeline(k.ctx, &cudrive_emulator::graphics::Semaphore::timeline(0))?;
        k.gpu.b.signal_semaphore(timeline.at(1), &k.x).and(k.a.wait_semaphore(timeline.at(1), &k.x))?;
        let graph = k.a.capture(|| k.a.wait_semaphore(timeline.at(0), ()))?;
        graph.instantiate()?.set_semaphore(graph.nodes()?[0], timeline.at(1))?
    },
    "GlBuffer::map GlTexture::map" => {
        let (gl, memory) = (cudrive_emulator::graphics::GlContext::new(0), cudrive_emulator::graphics::Memory::new(0, 16));
        let mut buffer = crate::graphics::gl_buffer(k.ctx, &gl, &memory)?;
        let mut texture = crate::graphics::gl_texture(k.ctx, &gl, &memory)?;
        buffer.map(k.a, |mut words| k.gpu.b.copy(&k.x, &mut words))?;
        texture.map(&k.gpu.b, |array| k.a.copy_to_array(&k.x, array))?;
        k.keep((buffer, texture, gl))
    },
};
#[cfg(not(unix))]
const GRAPHICS: &[Case] = &[];

/// The first table's rows, as far as the emulator blocks where the driver does.
const ALWAYS_BLOCK: &[Case] = cases! { k:
    "Stream::synchronize" => k.a.synchronize()?,
    "Context::synchronize" => k.ctx.synchronize()?,
    "Event::synchronize" => k.event.synchronize()?,
    "Event::duration_since" => k.event.duration_since(&k.event)?,
    "Stream::download" => k.gpu.b.download(&k.x)?,
    "Stream::download_into" => k.a.download_into(&k.plain, &mut [0])?,
    "Stream::upload" => k.a.upload(&vec![0u8; 3 << 20])?,
    "PinnedSlice::read" => k.pinned.read()?,
    "PinnedSlice::write_range" => k.pinned.write_range(..1)?,
    "PinnedSlice::write" => k.managed.write()?,
    "Graph::into_raw" => k.graph.try_clone()?.into_raw().map(|(raw, owned)| (Graph::from_raw(k.ctx, raw), owned))?,
    "GraphExec::into_raw" => k.running_exec()?.into_raw().map(|(raw, owned)| (GraphExec::from_raw(k.ctx, raw), owned))?,
    "Stream::wait_value" => k.gpu.b.capture(|| k.gpu.b.wait_value(&k.pinned.slice(..1), Until::Equal(1)))?,
    "DeviceSlice::free_sync" => k.busy()?.free_sync()?,
    "Stream::upload_file" => k.a.upload_file::<u8>(&crate::files::file_of(&[1]), 0, 1)?,
    "GrowableSlice::sleep" => {
        let mut growable = k.ctx.alloc_growable::<u32>(1)?;
        growable.grow_to(1).and(k.gpu.use_new(k.a, &growable)).and(growable.sleep())?
    },
    "Stream::copy" => k.a.copy(&k.idle_pinned, &mut k.pinned)?,
    "Stream::upload_into" => k.a.upload_into(&[1; 4], &mut k.idle_pinned)?,
    "Stream::fill" => k.a.fill(&mut k.idle_pinned.cast_mut()?, 0.1f64)?,
    "Context::set_staging_limit" => (k.ctx.set_staging_limit(0)?, k.ctx.set_staging_limit(64 << 20)?),
};

fn poll_once(future: impl Future) -> bool {
    std::pin::pin!(future)
        .poll(&mut std::task::Context::from_waker(std::task::Waker::noop()))
        .is_ready()
}

/// Whether the case was still running behind a gate after `patience`.
fn blocks(
    gpu: &Gpu,
    prepare: Option<&Case>,
    (names, case): &Case,
    patience: Duration,
) -> Outcome<bool> {
    let mut kit = Kit::new(gpu)?;
    prepare.map_or(Ok(()), |(_, prepare)| prepare(&mut kit))?;
    gpu.ctx.synchronize()?;
    let (gate, (running, ended)) = (gpu.gate(&gpu.a)?, mpsc::channel::<()>());
    kit.enqueue_uses()?;
    let (outcome, has_blocked) = std::thread::scope(|scope| {
        let gate = &gate;
        let opener = scope.spawn(move || {
            (ended.recv_timeout(patience) == Err(RecvTimeoutError::Timeout), gate.open()).0
        });
        let outcome = case(&mut kit);
        drop(running);
        (outcome, opener.join().unwrap())
    });
    gpu.ctx.synchronize()?;
    outcome.map(|()| has_blocked).map_err(|error| format!("{names}: {error}").into())
}

/// Names every case that blocks, not only the first.
fn check_none_blocks<'a>(
    gpu: &Gpu,
    cases: impl Iterator<Item = (Option<&'a Case>, &'a Case)>,
) -> Outcome {
    let mut blocking = Vec::new();
    for (prepare, case) in cases {
        blocking.extend(blocks(gpu, prepare, case, Duration::from_secs(5))?.then_some(case.0));
    }
    assert_eq!(blocking, [""; 0], "these block: mend them, or list them in docs/safety.md");
    Ok(gpu.ctx.synchronize()?)
}

#[test]
fn the_calls_that_the_manual_does_not_list_return_behind_a_held_stream() {
    test_harness::isolated(|| {
        check_none_blocks(
            &Gpu::open(0)?,
            NEVER_BLOCK.iter().chain(TENSORS).map(|case| (None, case)),
        )
    });
}

fn check_prepared(gpu: &Gpu) -> Outcome {
    check_none_blocks(gpu, PREPARED.iter().map(|(prepare, case)| (Some(prepare), case)))
}

#[test]
#[cfg(unix)]
fn so_do_those_that_share_with_graphics() {
    emulated(|gpu| check_none_blocks(gpu, GRAPHICS.iter().map(|case| (None, case))));
}

#[test]
fn so_do_those_of_libraries_and_green_contexts() {
    emulated_as(Config::new().multiprocessors(32), check_prepared);
}

#[test]
#[ignore = "needs a GPU of compute capability 9.0"]
fn so_do_those_that_the_emulator_lacks() {
    on_gpu(|gpu| {
        check_none_blocks(gpu, NEVER_BLOCK_A_GPU.iter().chain(SHARING).map(|case| (None, case)))?;
        check_prepared(gpu)
    });
}

/// The names in the manual's section on calls that block.
fn listed() -> BTreeSet<&'static str> {
    let section =
        MANUAL.split("\n## ").find(|section| section.starts_with("Calls that block")).unwrap();
    section.split('`').skip(1).step_by(2).collect()
}

#[test]
fn the_calls_that_the_manual_says_block_do() {
    test_harness::isolated(|| {
        let gpu = Gpu::open(0)?;
        for case in ALWAYS_BLOCK {
            assert!(
                listed().contains(case.0) && blocks(&gpu, None, case, Duration::from_millis(50))?,
                "{}",
                case.0
            );
        }
        Ok(gpu.ctx.synchronize()?)
    });
}

#[test]
fn every_public_call_that_can_fail_is_tried_or_listed() {
    let cases = [NEVER_BLOCK, TENSORS, NEVER_BLOCK_A_GPU, SHARING, GRAPHICS].into_iter().flatten();
    let tried =
        cases.chain(PREPARED.iter().map(|(_, case)| case)).flat_map(|case| case.0.split(' '));
    let known: BTreeSet<&str> = tried.chain(listed()).collect();
    let is_call = |signature: &&str| {
        signature.contains("fn")
            && !signature.starts_with("impl")
            && (signature.contains("Result<") || signature.contains("Completion"))
    };
    let mut missing = BTreeSet::new();
    for (path, _) in API
        .lines()
        .filter_map(|line| line.split_once(": "))
        .filter(|(_, signature)| is_call(signature))
    {
        let path = path.trim_start_matches("interop::graphics::");
        let (owner, method) =
            path.trim_start_matches("dlpack::").rsplit_once("::").unwrap_or((path, path));
        let owner = owner.split('<').next().unwrap().replace(
            "ManagedSlice",
            if method.starts_with("advise") { "ManagedSlice" } else { "PinnedSlice" },
        );
        let name = format!("{owner}::{method}");
        let is_left_out = (owner == "Tensor" && TENSORS.is_empty())
            || (method.ends_with("_semaphore") || owner.starts_with("Gl")) && GRAPHICS.is_empty()
            || (method.contains("ipc") || method.contains("shareable")) && SHARING.is_empty();
        if !is_left_out
            && !known.contains(&*name)
            && !HOST_ONLY.split(' ').any(|key| [&name, &owner, method].contains(&key))
        {
            missing.insert(name);
        }
    }
    assert!(missing.is_empty(), "add a case for each, or list it in docs/safety.md: {missing:?}");
}
