//! The statements in the body of a PTX function.

use std::iter::Peekable;
use std::ops::Range;

use crate::image::tokens::{Tokens, is_name, number};

pub(super) enum Statement<'a> {
    OpenScope,
    CloseScope,
    Label,
    /// The names that a `.reg` or a `.param` declares.
    Declaration {
        names: Vec<&'a str>,
        is_param: bool,
    },
    /// A declaration such as `.reg .b32 r<8>`.
    NumberedDeclaration,
    /// It is in [`Statements::instruction`].
    Instruction,
    /// A directive that has no effect on values.
    Other,
}

#[derive(Default)]
pub(super) struct Instruction<'a> {
    pub is_predicated: bool,
    pub opcode: &'a str,
    /// Without their dots.
    pub modifiers: Vec<&'a str>,
    pub operands: Vec<Operand>,
    /// The names and numbers of all operands.
    words: Vec<&'a str>,
}

pub(super) struct Operand {
    words: Range<usize>,
    pub form: Form,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Form {
    /// One name or number.
    Plain,
    /// In square brackets.
    Address,
    /// In parentheses.
    List,
    /// A vector, a part of one, or an expression.
    Compound,
}

impl<'a> Instruction<'a> {
    pub fn has(&self, modifier: &str) -> bool {
        self.modifiers.contains(&modifier)
    }

    pub fn words(&self, operand: &Operand) -> &[&'a str] {
        &self.words[operand.words.clone()]
    }

    pub fn names(&self, operand: &Operand) -> impl Iterator<Item = &'a str> {
        self.words(operand).iter().copied().filter(|word| is_name(word))
    }

    /// Returns the operand's value, if it is a plain number.
    pub fn number(&self, operand: &Operand) -> Option<usize> {
        self.words(operand).first().filter(|_| operand.form == Form::Plain).and_then(|n| number(n))
    }
}

pub(super) struct Statements<'a> {
    tokens: Peekable<Tokens<'a>>,
    /// The last instruction. Its lists are reused.
    pub instruction: Instruction<'a>,
}

impl<'a> Statements<'a> {
    pub fn new(tokens: Tokens<'a>) -> Self {
        Self { tokens: tokens.peekable(), instruction: Instruction::default() }
    }

    /// Returns `None` for anything unknown, which might hide a write.
    pub fn next(&mut self) -> Option<Statement<'a>> {
        Some(match self.tokens.next()? {
            "{" => Statement::OpenScope,
            "}" => Statement::CloseScope,
            ";" => Statement::Other,
            "@" => {
                self.tokens.next_if_eq(&"!");
                self.tokens.next().filter(|predicate| is_name(predicate))?;
                let opcode = self.tokens.next()?;
                self.instruction(opcode, true)?
            }
            ".loc" => self.location(),
            directive @ (".reg" | ".param") => self.declaration(directive == ".param")?,
            ".local" | ".shared" | ".global" | ".const" | ".extern" | ".pragma"
            | ".callprototype" | ".calltargets" | ".branchtargets" => {
                self.tokens.find(|&token| token == ";").map(|_| Statement::Other)?
            }
            _ if self.tokens.next_if_eq(&":").is_some() => Statement::Label,
            opcode => self.instruction(opcode, false)?,
        })
    }

    /// Skips a `.loc`, which has no semicolon: `1 2 3, function_name label + 4, inlined_at 1 2 3`.
    fn location(&mut self) -> Statement<'a> {
        let goes_on =
            |token: &&str| number(token).is_some() || [",", "+", "inlined_at"].contains(token);
        loop {
            if self.tokens.next_if_eq(&"function_name").is_some() {
                self.tokens.next();
            } else if self.tokens.next_if(goes_on).is_none() {
                return Statement::Other;
            }
        }
    }

    fn declaration(&mut self, is_param: bool) -> Option<Statement<'a>> {
        let (mut names, mut is_numbered) = (Vec::new(), false);
        loop {
            match self.tokens.next()? {
                ";" if is_numbered && is_param => return None,
                ";" if is_numbered => return Some(Statement::NumberedDeclaration),
                ";" => return Some(Statement::Declaration { names, is_param }),
                "<" => is_numbered = true,
                token => names.extend(is_name(token).then_some(token)),
            }
        }
    }

    fn instruction(&mut self, opcode: &'a str, is_predicated: bool) -> Option<Statement<'a>> {
        let Self { tokens, instruction } = self;
        let Instruction { modifiers, operands, words, .. } = instruction;
        modifiers.clear();
        operands.clear();
        words.clear();
        while let Some(modifier) = tokens.next_if(|token| token.starts_with(['.', ':'])) {
            if modifier != ":" {
                modifiers.push(&modifier[1..]);
            } else if tokens.peek() != Some(&":") {
                // After `::`, a number such as `128B` takes the following modifiers into its token.
                modifiers.extend(tokens.next()?.split('.').skip(1));
            }
        }
        let (mut depth, mut start, mut form) = (0usize, 0, None);
        loop {
            let token = tokens.next()?;
            if token == ";" || (token == "," && depth == 0) {
                operands
                    .extend(form.take().map(|form| Operand { words: start..words.len(), form }));
                start = words.len();
                if token == ";" {
                    break;
                }
                continue;
            }
            let is_word = is_name(token) || token.starts_with(|c: char| c.is_ascii_digit());
            words.extend(is_word.then_some(token));
            form = Some(match (form, token) {
                (Some(Form::Address), _) | (_, "[") => Form::Address,
                (Some(Form::List), _) | (None, "(") => Form::List,
                (None, _) if is_word => Form::Plain,
                _ => Form::Compound,
            });
            match token {
                "[" | "(" | "{" => depth += 1,
                "]" | ")" | "}" => depth = depth.checked_sub(1)?,
                _ => {}
            }
        }
        (instruction.opcode, instruction.is_predicated) = (opcode, is_predicated);
        is_name(opcode).then_some(Statement::Instruction)
    }
}
