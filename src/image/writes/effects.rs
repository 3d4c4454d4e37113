//! What each PTX instruction does with its operands. One that is not listed may do anything.

use super::Summary;
use super::flow::{Flow, Role, Value};
use super::statement::{Form, Instruction, Operand};
use super::variables::{Guess, Variables};

/// A value that is masked with less than this is no address.
const LEAST_ADDRESS: usize = 1 << 16;

pub(super) struct Effects<'a, 'b> {
    instruction: &'b Instruction<'a>,
    variables: &'b mut Variables<'a>,
    /// What the instruction computes.
    result: Value,
}

impl<'a, 'b> Effects<'a, 'b> {
    pub fn new(instruction: &'b Instruction<'a>, variables: &'b mut Variables<'a>) -> Self {
        Self { instruction, result: variables.values.add(), variables }
    }

    /// Applies any instruction but a call.
    pub fn apply(mut self) {
        let instruction = self.instruction;
        match &instruction.operands[..] {
            all if all.iter().any(|operand| operand.form == Form::Address) => self.access_memory(),
            [target, sources @ ..] => self.compute(target, sources),
            [] => {}
        }
    }

    fn compute(&mut self, target: &Operand, sources: &[Operand]) {
        let instruction = self.instruction;
        let is_plain = |operand: &Operand| operand.form == Form::Plain;
        let is_constant = |operand| instruction.names(operand).next().is_none();
        let is_narrow = |operand| instruction.number(operand).is_some_and(|n| n < LEAST_ADDRESS);
        let is_integer = || instruction.modifiers.iter().all(|m| m.starts_with(['s', 'u']));
        let mut guess = Guess::Anything;
        match (instruction.opcode, sources) {
            ("setp", [a, b, ..]) if instruction.has("eq") || instruction.has("ne") => {
                return self.equate(a, b);
            }
            // A condition is no address, and a pointer that is rebuilt from conditions is not valid.
            ("setp" | "isspacep" | "testp", _) => return,
            ("mov", [source]) if is_plain(source) && is_plain(target) => {
                guess = self.pass(source, Flow::CARRY);
            }
            ("cvta", [source]) => {
                self.pass(source, Flow::CARRY);
                guess = Guess::Pointer;
            }
            ("add", [a, b]) => guess = self.add(a, b),
            ("sub", [a, b]) => match self.pass(b, Flow::SCALE) {
                Guess::Anything if is_constant(b) || self.guess(a) == Guess::Pointer => {
                    guess = self.pass(a, Flow::CARRY)
                }
                // With no sign of which is a pointer, both may be.
                Guess::Anything => _ = self.pass(a, Flow::SCALE),
                _ => {
                    self.pass(a, Flow::SCALE);
                    guess = Guess::Distance;
                }
            },
            ("mad", [a, b, addend]) if !instruction.has("hi") => {
                self.pass_all([a, b], Flow::SCALE);
                guess = self.pass(addend, Flow::CARRY);
            }
            ("selp", [a, b, _]) => {
                self.pass(a, Flow::CARRY);
                guess = self.pass(b, Flow::CARRY);
            }
            ("and", [a, mask]) if is_narrow(mask) => _ = self.pass(a, Flow::MASK),
            ("and" | "or", [a, b]) if is_constant(b) => guess = self.pass(a, Flow::CARRY),
            ("mul", _) if !instruction.has("hi") => self.pass_all(sources, Flow::SCALE),
            ("cvt", _) if is_integer() => self.pass_all(sources, Flow::SCALE),
            ("shl" | "neg" | "not" | "and" | "or" | "xor", _) => {
                self.pass_all(sources, Flow::SCALE)
            }
            _ => {
                // The first operand may be an input too, as it is of a barrier or an accumulation.
                self.pass_all(sources, Flow::MIX);
                return self.give(target, guess, false);
            }
        }
        self.give(target, guess, true);
    }

    fn add(&mut self, a: &Operand, b: &Operand) -> Guess {
        use Guess::{Anything, Distance, Pointer};
        let (flows, guess) = match [a, b].map(|operand| self.guess(operand)) {
            [Pointer, Anything] => ([Flow::CARRY, Flow::SCALE], Pointer),
            [Anything, Pointer] => ([Flow::SCALE, Flow::CARRY], Pointer),
            [Distance, Pointer] | [Pointer, Distance] => ([Flow::SCALE; 2], Pointer),
            [Distance, _] | [_, Distance] => ([Flow::SCALE; 2], Distance),
            [guess, _] => ([Flow::CARRY; 2], guess),
        };
        self.pass(a, flows[0]);
        self.pass(b, flows[1]);
        guess
    }

    fn equate(&mut self, a: &Operand, b: &Operand) {
        let [a, b] = [a, b].map(|operand| self.instruction.names(operand).next());
        if let Some([a, b]) = a.zip(b).map(|(a, b)| [a, b].map(|name| self.variables.read(name).0))
        {
            self.variables.values.derive(a, b, Flow::EQUAL);
            self.variables.values.derive(b, a, Flow::EQUAL);
        }
    }

    fn access_memory(&mut self) {
        let instruction = self.instruction;
        let has = |modifier| instruction.has(modifier);
        let is_store = match instruction.opcode {
            "ld" | "st" if has("param") => return self.access_param(),
            "ld" | "ldu" | "ldmatrix" | "tex" | "tld4" | "txq" | "suld" | "suq" | "prefetch"
            | "prefetchu" | "applypriority" | "createpolicy" | "fence" => false,
            "st" | "stmatrix" | "atom" | "red" | "sust" | "sured" | "mbarrier" | "discard" => true,
            "cp" => !has("prefetch"),
            "wmma" => !has("load"),
            "multimem" => !has("ld_reduce"),
            _ => {
                instruction.operands.iter().for_each(|operand| self.assign(operand, Role::Part));
                return;
            }
        };
        // A copy names the space of its destination first.
        let is_space = |modifier: &&&str| ["global", "shared", "local"].contains(modifier);
        let is_global = instruction.modifiers.iter().find(is_space).is_none_or(|&m| m == "global");
        let at = instruction.operands.iter().position(|operand| operand.form == Form::Address);
        let (targets, rest) = instruction.operands.split_at(at.unwrap_or(0));
        let Some((address, others)) = rest.split_first() else { return };
        self.pass(address, Flow::LOAD);
        if is_store {
            if is_global {
                self.assign_address(address);
            }
            let stored = others.iter().filter(|operand| operand.form != Form::Address);
            stored.for_each(|operand| self.assign(operand, Role::Part));
        }
        let replaces = instruction.opcode == "ld";
        targets.iter().for_each(|target| self.give(target, Guess::Anything, replaces));
    }

    /// After the address of a tensor map or a surface come coordinates.
    fn assign_address(&mut self, address: &Operand) {
        let mut role = Role::Base;
        for name in self.instruction.names(address) {
            let (value, _) = self.variables.read(name);
            self.variables.roles.push((value, std::mem::replace(&mut role, Role::Part)));
        }
    }

    fn access_param(&mut self) {
        match (self.instruction.opcode, &self.instruction.operands[..]) {
            ("ld", [target, address]) => {
                let mut guess = Guess::Anything;
                for name in self.instruction.names(address) {
                    let value;
                    (value, guess) = self.variables.read_contents(name);
                    self.variables.values.derive(self.result, value, Flow::CARRY);
                }
                self.give(target, guess, true);
            }
            ("st", [address, source]) => {
                self.pass(source, Flow::CARRY);
                self.give(address, Guess::Anything, false);
            }
            (_, all) => all.iter().for_each(|operand| self.assign(operand, Role::Part)),
        }
    }

    /// Applies a call. Without a `callee`, anything may become of the arguments.
    pub fn call(mut self, callee: Option<&Summary>) {
        let instruction = self.instruction;
        let (results, rest) = match &instruction.operands[..] {
            [results, rest @ ..] if results.form == Form::List => (Some(results), rest),
            all => (None, all),
        };
        let lists = rest.iter().filter(|operand| operand.form == Form::List);
        let args = Vec::from_iter(lists.flat_map(|list| instruction.words(list)));
        let params = callee.map(|callee| &callee.params[..]).filter(|all| all.len() == args.len());
        for (index, name) in args.into_iter().enumerate() {
            let (role, flow) = params.map_or((Role::Part, Flow::MIX), |params| params[index]);
            let (value, _) = self.variables.read_contents(name);
            self.variables.roles.push((value, role));
            self.variables.values.derive(self.result, value, flow);
        }
        results.inspect(|results| self.give(results, Guess::Anything, false));
    }

    fn guess(&mut self, operand: &Operand) -> Guess {
        let name = self.instruction.names(operand).next();
        name.map_or(Guess::Anything, |name| self.variables.read_contents(name).1)
    }

    /// Derives the result from `operand`.
    fn pass(&mut self, operand: &Operand, flow: Flow) -> Guess {
        let mut guess = Guess::Anything;
        for name in self.instruction.names(operand) {
            let value;
            (value, guess) = self.variables.read(name);
            self.variables.values.derive(self.result, value, flow);
        }
        guess
    }

    fn pass_all<'c>(&mut self, operands: impl IntoIterator<Item = &'c Operand>, flow: Flow) {
        operands.into_iter().for_each(|operand| _ = self.pass(operand, flow));
    }

    fn assign(&mut self, operand: &Operand, role: Role) {
        for name in self.instruction.names(operand) {
            let (value, _) = self.variables.read(name);
            self.variables.roles.push((value, role));
        }
    }

    /// Writes the result to `target`. An instruction that `replaces` does not also read its target.
    fn give(&mut self, target: &Operand, guess: Guess, replaces: bool) {
        let replaces = replaces && target.form == Form::Plain && !self.instruction.is_predicated;
        for name in self.instruction.names(target) {
            self.variables.write(name, self.result, guess, replaces);
        }
    }
}
