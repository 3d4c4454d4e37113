//! Which values a register or a `.param` variable may hold at a point in a function.
//!
//! Branches are not followed. After a label, a variable may hold any value that it is ever given.

use std::collections::HashMap;

use super::flow::{Flow, Role, Value, Values};

/// What a variable seems to hold. A wrong guess costs precision, and never hides a write.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Guess {
    #[default]
    Anything,
    Pointer,
    /// The distance between two pointers, which turns one into the other.
    Distance,
}

#[derive(Clone, Copy)]
struct Variable {
    /// Derives from all that the variable is given.
    any: Value,
    /// What the variable was last given, and the number of labels before that.
    latest: Option<(Value, usize)>,
    guess: Guess,
    is_param: bool,
}

/// What a pair of braces has changed.
#[derive(Default)]
struct Scope<'a> {
    hidden: Vec<(&'a str, Option<Variable>)>,
    /// Names such as `r<8>` are declared in it or around it, and cannot be told from those that they hide.
    has_ambiguous_names: bool,
}

#[derive(Default)]
pub(super) struct Variables<'a> {
    pub values: Values,
    /// The roles that instructions give to their operands.
    pub roles: Vec<(Value, Role)>,
    by_name: HashMap<&'a str, Variable>,
    inner_scopes: Vec<Scope<'a>>,
    labels: usize,
}

impl<'a> Variables<'a> {
    /// Returns a value that derives from all that the new variable is given.
    pub fn declare(&mut self, name: &'a str, is_param: bool, guess: Guess) -> Value {
        let any = self.values.add();
        let hidden = self.by_name.insert(name, Variable { any, latest: None, guess, is_param });
        if let Some(scope) = self.inner_scopes.last_mut() {
            scope.hidden.push((name, hidden));
        }
        any
    }

    pub fn declare_numbered(&mut self) {
        if let Some(scope) = self.inner_scopes.last_mut() {
            scope.has_ambiguous_names = true;
        }
    }

    pub fn open_scope(&mut self) {
        let has_ambiguous_names = self.has_ambiguous_names();
        self.inner_scopes.push(Scope { has_ambiguous_names, ..Scope::default() });
    }

    /// Returns false at the end of the function.
    pub fn close_scope(&mut self) -> bool {
        let Some(scope) = self.inner_scopes.pop() else { return false };
        for (name, hidden) in scope.hidden.into_iter().rev() {
            match hidden {
                Some(variable) => self.by_name.insert(name, variable),
                None => self.by_name.remove(name),
            };
        }
        true
    }

    pub fn pass_label(&mut self) {
        self.labels += 1;
    }

    /// Returns the value of an operand that is a register, or the address of a variable.
    pub fn read(&mut self, name: &'a str) -> (Value, Guess) {
        let variable = *self.find(name);
        let value = self.current(variable);
        if variable.is_param {
            // Whatever the parameter holds can now be loaded through that address.
            self.roles.push((value, Role::Part));
        }
        (value, variable.guess)
    }

    /// Returns what a register or a `.param` variable holds.
    pub fn read_contents(&mut self, name: &'a str) -> (Value, Guess) {
        let variable = *self.find(name);
        (self.current(variable), variable.guess)
    }

    /// Gives `value` to a variable, which keeps its old value too unless the write is sure to `replace` that.
    pub fn write(&mut self, name: &'a str, value: Value, guess: Guess, replaces: bool) {
        let (labels, replaces) = (self.labels, replaces && !self.has_ambiguous_names());
        let variable = self.find(name);
        let (any, earlier) = (variable.any, variable.latest.filter(|&(_, at)| at == labels));
        variable.guess = guess;
        variable.latest = replaces.then_some((value, labels));
        self.values.derive(any, value, Flow::CARRY);
        if let (false, Some((earlier, _))) = (replaces, earlier) {
            let either = self.values.add();
            self.values.derive(either, earlier, Flow::CARRY);
            self.values.derive(either, value, Flow::CARRY);
            self.find(name).latest = Some((either, labels));
        }
    }

    fn current(&self, variable: Variable) -> Value {
        let latest = variable.latest.filter(|&(_, labels)| labels == self.labels);
        latest.map_or(variable.any, |(value, _)| value)
    }

    fn has_ambiguous_names(&self) -> bool {
        self.inner_scopes.last().is_some_and(|scope| scope.has_ambiguous_names)
    }

    fn find(&mut self, name: &'a str) -> &mut Variable {
        self.by_name.entry(name).or_insert_with(|| Variable {
            any: self.values.add(),
            latest: None,
            guess: Guess::Anything,
            is_param: false,
        })
    }
}
