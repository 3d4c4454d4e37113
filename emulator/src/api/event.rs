//! Events.

use std::collections::BTreeSet;
use std::ffi::c_uint;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use cudrive_sys::{CUevent, CUevent_flags, CUevent_record_flags, CUresult, CUstream};

use super::Call;
use super::c_values::{Handle, Out};
use crate::machine::{Action, Clock, Context, Event, Id, Membership, Recorded, Status, Work, fail};

impl Call {
    pub(super) fn cuEventCreate(&mut self, event: Out<CUevent>, flags: c_uint) -> Status {
        let (context, has_timing) =
            (self.current()?, flags & CUevent_flags::CU_EVENT_DISABLE_TIMING.0 == 0);
        if flags > 7 || event.is_null() {
            return Err(fail!(CUDA_ERROR_INVALID_VALUE));
        }
        event.set_handle(self.events.add(Event { context, has_timing, recorded: Recorded::Never }))
    }

    pub(super) fn cuEventDestroy_v2(&mut self, Handle(id): Handle) -> Status {
        self.take::<Event>(id).map(drop)
    }

    pub(super) fn cuEventRecord(&mut self, Handle(id): Handle, stream: CUstream) -> Status {
        let stream = self.stream_for_work(stream)?;
        let own = self.get::<Event>(id)?.context;
        self.check_current("the event", own)?;
        self.get::<Event>(id)?.recorded = match self.membership(stream)? {
            Some(member) => Recorded::InCapture(member),
            None => {
                let time = Arc::new(OnceLock::new());
                Recorded::At(
                    self.enqueue(stream, &[], "an event", Action::TakeTime(time.clone())),
                    time,
                )
            }
        };
        Ok(())
    }

    pub(super) fn cuEventRecordWithFlags(
        &mut self,
        event: Handle,
        stream: CUstream,
        flags: c_uint,
    ) -> Status {
        if flags == 0 {
            return self.cuEventRecord(event, stream);
        }
        let stream = self.stream_for_work(stream)?;
        self.capture_external(stream, event.0, flags, Work::Record(event.0))
    }

    /// Captures a record or a wait as a node of its own. The event stays as it is until the graph runs.
    fn capture_external(&mut self, stream: Id, event: Id, flags: c_uint, work: Work<Id>) -> Status {
        self.get::<Event>(event)?;
        match self.membership(stream)? {
            // The flag for a wait has the same value.
            _ if flags != CUevent_record_flags::CU_EVENT_RECORD_EXTERNAL.0 => {
                Err(fail!(CUDA_ERROR_INVALID_VALUE))
            }
            Some(member) => self.capture_work(stream, member, work),
            None => Err(fail!(CUDA_ERROR_ILLEGAL_STATE, "the external flag is for a capture only")),
        }
    }

    pub(super) fn cuStreamWaitEvent(
        &mut self,
        stream: CUstream,
        Handle(id): Handle,
        flags: c_uint,
    ) -> Status {
        let stream = self.stream_for_work(stream)?;
        if flags != 0 {
            return self.capture_external(stream, id, flags, Work::Wait(id));
        }
        let joined = match (self.recorded(id)?, self.membership(stream)?) {
            (Recorded::Never, _) => return Ok(()),
            (Recorded::At(clock, _), None) => {
                self.enqueue(stream, &[&clock], "a wait", Action::Nothing);
                return Ok(());
            }
            (Recorded::At(..), Some(own)) => {
                return Err(self.kill(own.capture, CUresult::CUDA_ERROR_STREAM_CAPTURE_ISOLATION));
            }
            (Recorded::InCapture(event), None) if self.streams[&stream].is_legacy => {
                return Err(self.kill(event.capture, CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT));
            }
            (Recorded::InCapture(event), None) => event,
            (Recorded::InCapture(event), Some(own)) if event.capture != own.capture => {
                self.kill(event.capture, CUresult::CUDA_SUCCESS);
                return Err(self.kill(own.capture, CUresult::CUDA_ERROR_STREAM_CAPTURE_MERGE));
            }
            (Recorded::InCapture(event), Some(Membership { capture, mut frontier })) => {
                frontier.extend(event.frontier);
                let mut seen = BTreeSet::new();
                frontier.retain(|&node| seen.insert(node));
                Membership { capture, frontier }
            }
        };
        self.streams.entry(stream).and_modify(|stream| stream.capture = Some(joined));
        Ok(())
    }

    pub(super) fn cuEventSynchronize(&mut self, Handle(id): Handle) -> Status {
        let (clock, context) = self.awaited_event(id)?;
        self.synchronize(&clock, context)
    }

    pub(super) fn cuEventQuery(&mut self, Handle(id): Handle) -> Status {
        let (clock, context) = self.awaited_event(id)?;
        self.query(&clock, context)
    }

    pub(super) fn cuEventElapsedTime(
        &mut self,
        milliseconds: Out<f32>,
        start: Handle,
        end: Handle,
    ) -> Status {
        let (start, end) = (self.time_of(start.0)?, self.time_of(end.0)?);
        milliseconds.set(1e3 * ((end - start).as_secs_f32() - (start - end).as_secs_f32()))
    }

    pub(super) fn cuEventElapsedTime_v2(
        &mut self,
        milliseconds: Out<f32>,
        start: Handle,
        end: Handle,
    ) -> Status {
        self.cuEventElapsedTime(milliseconds, start, end)
    }

    fn time_of(&mut self, id: Id) -> Status<Instant> {
        match (self.recorded(id)?, self.events[&id].has_timing) {
            (Recorded::At(_, time), true) => {
                time.get().copied().ok_or_else(|| fail!(CUDA_ERROR_NOT_READY))
            }
            _ => Err(fail!(CUDA_ERROR_INVALID_HANDLE)),
        }
    }

    fn recorded(&mut self, id: Id) -> Status<Recorded> {
        match self.get::<Event>(id)?.recorded.clone() {
            Recorded::InCapture(member) if !self.captures.contains_key(&member.capture) => {
                Err(fail!(
                    CUDA_ERROR_INVALID_VALUE,
                    "the event was last recorded in a capture that has ended"
                ))
            }
            recorded => Ok(recorded),
        }
    }

    fn awaited_event(&mut self, id: Id) -> Status<(Clock, Context)> {
        let clock = match self.recorded(id)? {
            Recorded::InCapture(member) => {
                return Err(self.kill(member.capture, CUresult::CUDA_ERROR_CAPTURED_EVENT));
            }
            Recorded::At(clock, _) => clock,
            Recorded::Never => Clock::default(),
        };
        self.check_capture_modes()?;
        Ok((clock, self.events[&id].context))
    }
}
