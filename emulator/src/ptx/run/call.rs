//! Calling device functions, and returning from them.

use cudrive_sys::CUresult;

use super::check::{Mark, Shadow, Target};
use super::memory::{LOCAL_WINDOW, Manner, Pointer, function_address};
use super::thread::{Frame, Step, Thread, Wait, malformed};
use super::{Outcome, Trap};
use crate::ptx::isa::Type;
use crate::ptx::module::{Function, Operand, Slot};

const MOST_STACK_BYTES: usize = 512 << 10;
const FRAME_ALIGNMENT: usize = 256;

impl Thread {
    pub fn enter(&mut self, index: usize, function: &Function) {
        let (first_register, first_byte) =
            (self.registers.len(), self.stack.len().next_multiple_of(FRAME_ALIGNMENT));
        self.frame = Frame { function: index, next: 0, first_register, first_byte };
        self.resize(
            first_register + function.registers,
            first_byte + function.frame_bytes.min(MOST_STACK_BYTES),
        );
    }

    pub fn resize(&mut self, registers: usize, stack_bytes: usize) {
        self.registers.resize(registers, 0);
        self.stack.resize(stack_bytes, crate::UNINITIALIZED);
        if self.is_checked {
            self.shadows.resize(registers, Shadow::default());
            self.marks.resize(stack_bytes, Mark::UNWRITTEN);
        }
    }

    fn pass(&mut self, (sender, from): (Frame, &[Slot]), (receiver, to): (Frame, &[Slot])) {
        for (from, to) in from.iter().zip(to) {
            let (start, target) =
                (sender.first_byte + from.offset, receiver.first_byte + to.offset);
            let bytes = start..start + from.size.min(to.size);
            self.stack.copy_within(bytes.clone(), target);
            if self.is_checked {
                self.marks.copy_within(bytes, target);
            }
        }
    }
}

impl Step<'_, '_> {
    /// `call (results), function, (arguments)`, where either list may be missing.
    pub fn call(&mut self, operands: &[Operand]) -> Outcome {
        let position = usize::from(matches!(operands[0], Operand::List(_)));
        let function = operands.get(position).ok_or_else(malformed)?;
        self.check_operand(function, 64, "is a function's address");
        let index = self.read(function, Type::U64)?.wrapping_sub(function_address(0)) as usize;
        let callee = self
            .launch
            .module
            .functions
            .get(index)
            .ok_or(Trap::Requested(CUresult::CUDA_ERROR_INVALID_PC))?;
        let (caller, arguments) = (self.thread.frame, slots(operands.get(position + 1))?);
        if callee.body.is_none() {
            return self.call_driver(&callee.name, &arguments, &slots(operands.first())?);
        } else if self.thread.stack.len() + callee.frame_bytes + self.thread.callers.len() * 64
            > MOST_STACK_BYTES
        {
            return Err(Trap::Requested(CUresult::CUDA_ERROR_HARDWARE_STACK_ERROR).into());
        }
        self.thread.callers.push(caller);
        self.thread.enter(index, callee);
        self.thread.pass((caller, &arguments), (self.thread.frame, &callee.params));
        Ok(())
    }

    fn call_driver(&mut self, name: &str, arguments: &[Slot], results: &[Slot]) -> Outcome {
        let frame = LOCAL_WINDOW + self.thread.frame.first_byte as u64;
        let at =
            |slot: &Slot| Pointer { address: frame + slot.offset as u64, target: Target::None };
        let values =
            arguments.iter().map(|slot| self.load(at(slot), slot.size.clamp(1, 8), Manner::Plain));
        let values = values.collect::<Result<Vec<_>, _>>()?;
        let result = self.call_builtin(name, &values)?;
        results.iter().try_for_each(|slot| {
            self.store(at(slot), slot.size.clamp(1, 8), result.into(), Manner::Plain)
        })
    }

    pub fn leave(&mut self) -> Outcome {
        let Some(caller) = self.thread.callers.pop() else {
            self.thread.wait = Wait::Exited;
            return Ok(());
        };
        let callee = std::mem::replace(&mut self.thread.frame, caller);
        let wanted = slots(self.thread.current(self.launch).operands.first())?;
        self.thread.pass(
            (callee, &self.launch.module.functions[callee.function].results),
            (caller, &wanted),
        );
        self.thread.resize(callee.first_register, callee.first_byte);
        Ok(())
    }
}

/// The parameter variables that `list` names, if it is a list.
fn slots(list: Option<&Operand>) -> Outcome<Vec<Slot>> {
    let Some(Operand::List(items)) = list else { return Ok(Vec::new()) };
    let slot =
        |item: &Operand| if let Operand::Frame(slot) = item { Ok(*slot) } else { Err(malformed()) };
    items.iter().map(slot).collect()
}
