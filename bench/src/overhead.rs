//! The crate's own time, against a driver that does nothing. It needs no GPU.

use std::collections::HashMap;
use std::ffi::*;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicPtr, Ordering};

use anyhow::Result;
use cudrive::sys::*;

use crate::api::{Api, Cudrive};
use crate::measure::{Round, Row, time_each};
use crate::steps::Kind;
use crate::{bindings, launches, ordering, steps};

const ROUNDS: usize = 201;
const FEW_ROUNDS: usize = 21;

static EMULATOR: LazyLock<Driver> = LazyLock::new(cudrive_emulator::driver);
/// While this is set, it is the current context and every call just succeeds.
static IDLE_IN: AtomicPtr<CUctx_st> = AtomicPtr::new(std::ptr::null_mut());

/// The emulator, which serves to set things up, with a switch.
fn switchable_driver() -> Driver {
    unsafe extern "system" fn get_current(context: *mut CUcontext) -> CUresult {
        let idle_in = IDLE_IN.load(Ordering::Relaxed);
        // SAFETY: the contract is the same.
        unsafe {
            context.write(idle_in);
            if idle_in.is_null() {
                EMULATOR.cuCtxGetCurrent(context)
            } else {
                CUresult::CUDA_SUCCESS
            }
        }
    }
    let mut table = HashMap::new();
    macro_rules! wrap {
        ($(fn $name:ident($($param:ident: $ty:ty),*);)*) => {$(
            #[allow(non_snake_case)]
            unsafe extern "system" fn $name($($param: $ty),*) -> CUresult {
                if !IDLE_IN.load(Ordering::Relaxed).is_null() {
                    return CUresult::CUDA_SUCCESS;
                }
                // SAFETY: the contract is the same.
                unsafe { EMULATOR.$name($($param),*) }
            }
            table.insert(Function::$name, $name as *const c_void);
        )*};
    }
    for_each_function!(wrap);
    table.insert(Function::cuCtxGetCurrent, get_current as *const c_void);
    // SAFETY: each wrapper has its function's signature. The timed work reads no results but that one.
    unsafe { Driver::from_lookup("idle", |function| table[&function]) }
}

/// For each buffer of a graph. A wait between replays makes each note its uses anew.
fn replay(api: &Cudrive, count: usize, waits: bool) -> Result<Option<Round<'_>>> {
    let stream = api.stream()?;
    let mut buffers = (0..count).map(|_| api.alloc(&stream, 1)).collect::<Result<Vec<_>>>()?;
    // Half of them are read, and half are written.
    let work = || {
        buffers
            .chunks_mut(2)
            .try_for_each(|pair| Ok(stream.copy(&pair[0], &mut pair[1].shared_mut())?))
    };
    let mut exec = api.capture(&stream, false, work)?;
    Ok(Some(Box::new(move |_| {
        let time = time_each(5, || {
            // SAFETY: it has no kernels.
            unsafe { api.replay(&stream, &mut exec)? };
            if waits { api.synchronize(&stream) } else { Ok(()) }
        });
        time.map(|time| time / count as f64)
    })))
}

/// This chooses the process's driver.
pub fn rows(wants: &dyn Fn(&str) -> bool) -> Result<Vec<Row>> {
    install(switchable_driver())?;
    let api = Cudrive::new()?;
    type Make = fn(&Cudrive) -> Result<Option<Round<'_>>>;
    let kinds: [(&str, Make); 12] = [
        ("own_launch", |api| launches::launch(api)),
        ("own_launch_typed", |api| bindings::launch(&api.ctx, false)),
        ("own_launch_bindings", |api| bindings::launch(&api.ctx, true)),
        ("own_tensor_op", |api| launches::allocate_and_launch(api, 1, false)),
        ("own_tensor_op_args", |api| launches::allocate_and_launch_lists(api)),
        ("own_step_changing", |api| steps::cached(api, Kind::Changing, 640, false)),
        ("own_step_shapes", |api| steps::cached(api, Kind::Shapes, 640, false)),
        ("own_step_unique", |api| steps::cached(api, Kind::Unique, 640, false)),
        ("own_replay_200", |api| replay(api, 200, false)),
        ("own_replay_20000", |api| replay(api, 20_000, false)),
        ("own_replay_wait_200", |api| replay(api, 200, true)),
        ("own_replay_wait_20000", |api| replay(api, 20_000, true)),
    ];
    let wanted = kinds.into_iter().filter(|kind| wants(kind.0));
    let mut rounds = wanted
        .map(|(name, make)| Ok((name.to_owned(), ROUNDS, make(&api)?)))
        .collect::<Result<Vec<_>>>()?;
    rounds.extend(
        ordering::own_rounds(&api, wants)?
            .into_iter()
            .map(|(name, round)| (name, FEW_ROUNDS, Some(round))),
    );
    IDLE_IN.store(api.ctx.as_raw(), Ordering::Relaxed);
    let measure = |(name, count, round): (String, _, Option<Round<'_>>)| {
        // An idle driver gives no results to check.
        let unchecked = round.map(|mut round| Box::new(move |_| round(false)) as Round<'_>);
        Row::measure(&name, count, vec![("cudrive", unchecked)])
    };
    rounds.into_iter().map(measure).collect()
}
