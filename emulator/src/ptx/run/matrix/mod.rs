//! The instructions in which a whole warp loads, stores or multiplies matrices.

mod dot;
mod layout;

use cudrive_sys::CUresult;

use self::dot::Types;
use self::layout::{Fragment, Role, Shape};
use super::check::Shadow;
use super::memory::{Manner, Pointer, Value, window_of};
use super::team::Team;
use super::thread::{Step, malformed};
use super::{Outcome, Trap};
use crate::ReportKind;
use crate::ptx::isa::{Class, Mod, Opcode, Type};
use crate::ptx::module::{Instruction, Operand};

const HALF: Type = Type::new(Class::Unsigned, 16);
/// What `ldmatrix` puts in one register: 8 rows of 8 halves.
const TILE: Fragment = Fragment { role: Role::C, shape: Shape { m: 8, n: 8, k: 8 }, ty: HALF };

/// Its elements, row by row.
struct Matrix {
    elements: Vec<Value>,
    columns: usize,
}

impl Matrix {
    fn new(
        [rows, columns]: [usize; 2],
        element: impl FnMut([usize; 2]) -> Outcome<Value>,
    ) -> Outcome<Self> {
        let places = (0..rows * columns).map(|index| [index / columns, index % columns]);
        Ok(Self { elements: places.map(element).collect::<Result<_, _>>()?, columns })
    }

    fn at(&self, [row, column]: [usize; 2]) -> Value {
        self.elements[row * self.columns + column]
    }
}

/// One warp at one instruction.
struct Warp<'t, 'a, 'm> {
    team: &'t mut Team<'a, 'm>,
    first: usize,
    instruction: &'a Instruction,
}

impl Team<'_, '_> {
    pub fn matrix_instruction(&mut self, warp: usize, lanes: u32) -> Outcome {
        let rank = 32 * warp + lanes.trailing_zeros() as usize;
        if lanes != u32::MAX {
            let what = format!(
                "lane {} is absent from an instruction for the whole warp",
                lanes.trailing_ones()
            );
            return Err(self.step(rank).locate(Trap::Mistake(
                ReportKind::Divergence,
                CUresult::CUDA_ERROR_ILLEGAL_INSTRUCTION,
                what,
            )));
        }
        let instruction = self.threads[rank].current(self.launch);
        let mut warp = Warp { team: self, first: rank, instruction };
        match instruction.opcode {
            Opcode::Ldmatrix | Opcode::Stmatrix => warp.move_tiles(),
            Opcode::Movmatrix => {
                let tile = warp.gather(1, TILE)?;
                warp.scatter(0, TILE, |[row, column]| tile.at([column, row]))
            }
            Opcode::Wmma if !instruction.mods.has(Mod::Mma) => warp.move_fragment(),
            _ => warp.multiply(),
        }
    }
}

impl<'a> Warp<'_, 'a, '_> {
    /// Gives `action` each lane, and its own form of the instruction's operands.
    fn each_lane(
        &mut self,
        mut action: impl FnMut(&mut Step<'_, '_>, usize, &'a [Operand]) -> Outcome,
    ) -> Outcome {
        (0..32).try_for_each(|lane| {
            let operands = &self.team.threads[self.first + lane].current(self.team.launch).operands;
            self.team.as_thread(self.first + lane, |step| action(step, lane, operands))
        })
    }

    fn unsupported(&mut self) -> Box<Trap> {
        self.team.step(self.first).locate(Trap::Unsupported("this instruction".into()))
    }

    fn form(&mut self) -> Outcome<(Shape, Vec<Type>)> {
        let words = self.instruction.name.split('.');
        let (shape, types) =
            (words.clone().find_map(Shape::parse), Vec::from_iter(words.filter_map(Type::parse)));
        shape
            .filter(|_| !types.is_empty())
            .map(|shape| (shape, types))
            .ok_or_else(|| self.unsupported())
    }

    fn gather(&mut self, operand: usize, fragment: Fragment) -> Outcome<Matrix> {
        let mut matrix = Matrix::new(fragment.size(), |_| Ok(Value::default()))?;
        self.each_lane(|step, lane, operands| {
            let registers =
                operands.get(operand).and_then(|list| list.elements().get(..fragment.registers()));
            for (index, register) in registers.ok_or_else(malformed)?.iter().enumerate() {
                let value = step.value(register, fragment.ty)?;
                for ([row, column], shift) in fragment.elements(lane, index) {
                    matrix.elements[row * matrix.columns + column] =
                        value.field(shift, fragment.ty.bits);
                }
            }
            Ok(())
        })?;
        Ok(matrix)
    }

    fn scatter(
        &mut self,
        operand: usize,
        fragment: Fragment,
        element: impl Fn([usize; 2]) -> Value,
    ) -> Outcome {
        self.each_lane(|step, lane, operands| {
            operands[operand].elements().iter().enumerate().try_for_each(|(index, register)| {
                let mut value = Value::default();
                fragment
                    .elements(lane, index)
                    .for_each(|(place, shift)| value.insert(element(place), shift));
                step.assign(register, value)
            })
        })
    }

    /// Has each lane load or store the elements of its own registers. `address` gets a register's number and a place.
    fn transfer(
        &mut self,
        is_store: bool,
        fragment: Fragment,
        address: impl Fn(usize, [usize; 2]) -> Pointer,
    ) -> Outcome {
        let (size, bits) = (fragment.ty.bytes(), fragment.ty.bits);
        self.each_lane(|step, lane, operands| {
            for (index, register) in operands[usize::from(is_store)].elements().iter().enumerate() {
                let mut value =
                    if is_store { step.value(register, fragment.ty)? } else { Value::default() };
                for (place, shift) in fragment.elements(lane, index) {
                    match is_store {
                        true => step.store(
                            address(index, place),
                            size,
                            value.field(shift, bits),
                            Manner::Plain,
                        )?,
                        false => value
                            .insert(step.load(address(index, place), size, Manner::Plain)?, shift),
                    }
                }
                if !is_store {
                    step.assign(register, value)?;
                }
            }
            Ok(())
        })
    }

    /// `ldmatrix` and `stmatrix`. Each lane gives the address of one row.
    fn move_tiles(&mut self) -> Outcome {
        let Instruction { opcode, mods, ref operands, .. } = *self.instruction;
        let (is_store, mut rows) = (opcode == Opcode::Stmatrix, Vec::new());
        let tiles = operands[usize::from(is_store)].elements().len();
        if tiles > 4 || self.instruction.ty != HALF {
            return Err(self.unsupported());
        }
        self.each_lane(|step, lane, operands| {
            let row = (lane < 8 * tiles).then(|| {
                step.pointer(&operands[usize::from(!is_store)], window_of(mods))?.aligned(16)
            });
            row.transpose().map(|row| rows.extend(row))
        })?;
        self.transfer(is_store, TILE, |tile, [row, column]| {
            let [row, column] = if mods.has(Mod::Trans) { [column, row] } else { [row, column] };
            rows[8 * tile + row].plus(2 * column)
        })
    }

    /// `wmma.load` and `wmma.store`.
    fn move_fragment(&mut self) -> Outcome {
        let (Instruction { mods, operands, .. }, (shape, types)) = (self.instruction, self.form()?);
        let role = if mods.has(Mod::A) {
            Role::A
        } else if mods.has(Mod::B) {
            Role::B
        } else {
            Role::C
        };
        let (fragment, is_store, is_by_rows) =
            (Fragment { role, shape, ty: types[0] }, mods.has(Mod::Store), mods.has(Mod::Row));
        if fragment.ty.bits < 8 || fragment.registers() == 0 {
            return Err(self.unsupported());
        }
        let (start, stride) = self.team.as_thread(self.first, |step| {
            let start = step.pointer(&operands[usize::from(!is_store)], window_of(*mods))?;
            let stride = operands.get(2).map(|stride| step.read(stride, Type::U32)).transpose()?;
            let stride = stride
                .map_or(fragment.size()[usize::from(is_by_rows)], |stride| stride as u32 as usize);
            start.plus(stride * fragment.ty.bytes()).aligned(fragment.ty.bytes().max(4))?;
            Ok((start.aligned(fragment.ty.bytes().max(4))?, stride))
        })?;
        self.transfer(is_store, fragment, |_, [row, column]| {
            start.plus(
                fragment.ty.bytes()
                    * if is_by_rows { row * stride + column } else { column * stride + row },
            )
        })
    }

    fn multiply(&mut self) -> Outcome {
        let (shape, types) = self.form()?;
        let types = match types[..] {
            [result, left, right, addend] => {
                let is_split =
                    self.instruction.opcode == Opcode::Wmma && left.class == Class::TensorFloat;
                Types {
                    result,
                    factors: [left, right],
                    addend,
                    fused: shape.k >> u32::from(is_split),
                }
            }
            [result, addend] => {
                Types { result, factors: [Type::new(Class::Float, 16); 2], addend, fused: shape.k }
            }
            _ => return Err(self.unsupported()),
        };
        let fragment = |role, ty| Fragment { role, shape, ty };
        // On halves, `m8n8k4` is four products with a layout of their own.
        if fragment(Role::A, types.factors[0]).registers() == 0
            || fragment(Role::B, types.factors[1]).registers() == 0
        {
            return Err(self.unsupported());
        }
        let a = self.gather(1, fragment(Role::A, types.factors[0]))?;
        let b = self.gather(2, fragment(Role::B, types.factors[1]))?;
        let c = self.gather(3, fragment(Role::C, types.addend))?;
        let (mods, is_checked) = (self.instruction.mods, self.team.block.checker.is_some());
        let d = Matrix::new([shape.m, shape.n], |[row, column]| {
            let pairs = (0..shape.k).map(|k| [a.at([row, k]), b.at([k, column])]);
            let inputs =
                pairs.clone().take_while(|_| is_checked).flatten().chain([c.at([row, column])]);
            let shadow =
                inputs.map(|input| input.shadow).fold(Shadow::default(), Shadow::merged).computed();
            let pairs = Vec::from_iter(pairs.map(|pair| pair.map(|factor| factor.bits)));
            let bits = dot::dot(types, mods, &pairs, c.at([row, column]).bits)?;
            Ok(Value { bits, shadow }.field(0, types.result.bits))
        })?;
        self.scatter(0, fragment(Role::C, types.result), |place| d.at(place))
    }
}
