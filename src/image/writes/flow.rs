//! A function's values as a graph, and what each value has to do with the function's writes.

/// What a value may be to a write. Each role includes the lesser ones.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Role {
    #[default]
    Unrelated,
    /// Only its lowest bits matter, as in a test for alignment, and those cannot make an address.
    LowBits,
    /// It goes into an address by some arithmetic, or to a place where it cannot be followed.
    Part,
    /// A written address is loaded from memory that it points to.
    Holder,
    /// It is a written address, give or take an offset.
    Base,
}

use Role::{Base, Holder, LowBits, Part, Unrelated};

impl Role {
    pub const ALL: [Self; 5] = [Unrelated, LowBits, Part, Holder, Base];
}

/// How an instruction passes an operand on: the operand's role, for each role of the result.
#[derive(Clone, Copy)]
pub(super) struct Flow(pub [Role; 5]);

impl Flow {
    /// A copy, or the addition of an offset.
    pub const CARRY: Self = Self(Role::ALL);
    /// Arithmetic that moves no bit downwards.
    pub const SCALE: Self = Self([Unrelated, LowBits, Part, Part, Part]);
    /// Any other arithmetic.
    pub const MIX: Self = Self([Unrelated, Part, Part, Part, Part]);
    /// Clearing all but the lowest bits.
    pub const MASK: Self = Self([Unrelated, LowBits, LowBits, LowBits, LowBits]);
    /// Between two values that are tested for equality, after which a compiler may use either for the other.
    pub const EQUAL: Self = Self([Unrelated, Unrelated, Unrelated, Part, Part]);
    /// From an address to what is loaded from there. An index that is loaded says nothing of its table.
    pub const LOAD: Self = Self([Unrelated, Unrelated, Unrelated, Holder, Holder]);
}

#[derive(Clone, Copy)]
pub(super) struct Value(usize);

struct Edge {
    source: Value,
    flow: Flow,
    /// The previous edge of the same result.
    previous: Option<usize>,
}

#[derive(Default)]
pub(super) struct Values {
    /// By value.
    last_edges: Vec<Option<usize>>,
    edges: Vec<Edge>,
}

impl Values {
    pub fn add(&mut self) -> Value {
        self.last_edges.push(None);
        Value(self.last_edges.len() - 1)
    }

    pub fn derive(&mut self, result: Value, source: Value, flow: Flow) {
        let previous = self.last_edges[result.0].replace(self.edges.len());
        self.edges.push(Edge { source, flow, previous });
    }

    /// Follows the `known` roles back to their sources, and returns the roles of the `wanted` values.
    ///
    /// A value's role only rises, so each edge is followed at most four times.
    pub fn trace(&self, mut known: Vec<(Value, Role)>, wanted: &[Value]) -> Vec<Role> {
        let mut roles = vec![Unrelated; self.last_edges.len()];
        while let Some((Value(index), role)) = known.pop() {
            if role > roles[index] {
                roles[index] = role;
                let edge = |at: Option<usize>| at.map(|at| &self.edges[at]);
                let edges =
                    std::iter::successors(edge(self.last_edges[index]), |last| edge(last.previous));
                known.extend(edges.map(|edge| (edge.source, edge.flow.0[role as usize])));
            }
        }
        wanted.iter().map(|value| roles[value.0]).collect()
    }
}
