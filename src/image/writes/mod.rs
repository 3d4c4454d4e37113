//! Which parameters a kernel writes through, from following each one through the kernel's PTX.
//!
//! [`statement`] splits a function's body, and [`effects`] adds each instruction to a graph of values. The
//! addresses of stores are then traced back to the parameters. A function that is called is read once, and its
//! [`Summary`] stands for it in each call. So the time is linear in the size of the PTX.

mod effects;
mod flow;
mod source;
mod statement;
mod variables;

use std::collections::HashMap;
use std::sync::Arc;

use self::effects::Effects;
use self::flow::{Flow, Role, Value};
pub(crate) use self::source::{Code, Module};
use self::statement::{Form, Statement, Statements};
use self::variables::{Guess, Variables};
use super::tokens::{Tokens, is_name, number};

/// Deeper calls count as calls to unknown functions, which bounds the stack.
const MOST_NESTED_CALLS: usize = 64;

/// What a function does with its parameters.
struct Summary {
    /// Each one's role in the function's writes, and how the function's result derives from it.
    params: Vec<(Role, Flow)>,
}

/// A parameter or a result, as a function declares it.
struct Declared {
    value: Value,
    /// It may hold several pointers, which are not told apart.
    is_large: bool,
}

/// The summaries of a module's functions, by where each starts in the text. None is for one that cannot
/// be read, or that is being read.
type Summaries = HashMap<usize, Option<Arc<Summary>>>;

struct Tracer<'a> {
    text: &'a str,
    /// Where each device function starts in the text, just after its `.func`.
    functions: &'a HashMap<String, usize>,
    summaries: &'a mut Summaries,
}

impl Tracer<'_> {
    fn summary(&mut self, start: usize, depth: usize) -> Option<Arc<Summary>> {
        if let Some(known) = self.summaries.get(&start) {
            return known.clone();
        }
        self.summaries.insert(start, None);
        let summary = self.read_function(start, depth).map(Arc::new);
        self.summaries.insert(start, summary.clone());
        summary
    }

    fn read_function(&mut self, start: usize, depth: usize) -> Option<Summary> {
        let (mut tokens, mut variables) = (Tokens::new(&self.text[start..]), Variables::default());
        let results = declare_list(&mut tokens, &mut variables)?;
        tokens.next().filter(|name| is_name(name))?;
        let params = declare_list(&mut tokens, &mut variables)?;
        tokens.find(|&token| token == "{")?;
        self.read_body(Statements::new(tokens), &mut variables, depth)?;

        let inputs = Vec::from_iter(params.iter().map(|param| param.value));
        let in_writes = variables.values.trace(variables.roles, &inputs);
        let in_results = Role::ALL.map(|role| {
            let known = results.iter().map(|result| (result.value, role));
            variables.values.trace(known.collect(), &inputs)
        });
        // A caller must not take one pointer of a struct to be written because another is.
        let blur = |role: Role, is_large| if is_large { role.min(Role::Holder) } else { role };
        let is_result_large = results.len() > 1 || results.iter().any(|result| result.is_large);
        let params = params.iter().enumerate().map(|(index, param)| {
            let is_large = param.is_large || is_result_large;
            let flow = Flow(in_results.each_ref().map(|roles| blur(roles[index], is_large)));
            (blur(in_writes[index], param.is_large && depth > 0), flow)
        });
        Some(Summary { params: params.collect() })
    }

    fn read_body<'a>(
        &mut self,
        mut statements: Statements<'a>,
        variables: &mut Variables<'a>,
        depth: usize,
    ) -> Option<()> {
        loop {
            match statements.next()? {
                Statement::OpenScope => variables.open_scope(),
                Statement::CloseScope if !variables.close_scope() => return Some(()),
                Statement::CloseScope | Statement::Other => {}
                Statement::Label => variables.pass_label(),
                Statement::Declaration { names, is_param } => {
                    names
                        .iter()
                        .for_each(|name| _ = variables.declare(name, is_param, Guess::Anything));
                }
                Statement::NumberedDeclaration => variables.declare_numbered(),
                Statement::Instruction if statements.instruction.opcode == "call" => {
                    let call = &statements.instruction;
                    // An indirect call also names its prototype or its targets.
                    let mut plain =
                        call.operands.iter().filter(|operand| operand.form != Form::List);
                    let only = plain.next().filter(|_| plain.next().is_none());
                    let start = only.and_then(|only| self.functions.get(call.names(only).next()?));
                    let start = start.copied().filter(|_| depth < MOST_NESTED_CALLS);
                    let callee = start.and_then(|start| self.summary(start, depth + 1));
                    Effects::new(call, variables).call(callee.as_deref());
                }
                Statement::Instruction => Effects::new(&statements.instruction, variables).apply(),
            }
        }
    }
}

/// Declares the parameters or results in parentheses, if those come next.
fn declare_list<'a>(
    tokens: &mut Tokens<'a>,
    variables: &mut Variables<'a>,
) -> Option<Vec<Declared>> {
    let mut list = Vec::new();
    if tokens.clone().next() != Some("(") {
        return Some(list);
    }
    let (mut is_param, mut guess) = (false, Guess::Anything);
    loop {
        match tokens.next()? {
            ")" => return Some(list),
            "," => (is_param, guess) = (false, Guess::Anything),
            ".param" => is_param = true,
            ".ptr" => guess = Guess::Pointer,
            "[" => list.last_mut()?.is_large = tokens.next().and_then(number).is_none_or(|n| n > 8),
            name if is_name(name) => {
                list.push(Declared {
                    value: variables.declare(name, is_param, guess),
                    is_large: false,
                });
            }
            _ => {}
        }
    }
}
