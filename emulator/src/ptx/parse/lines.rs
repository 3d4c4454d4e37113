//! `.file` and `.loc`, which `-lineinfo` and `-G` put into PTX.

use std::collections::HashMap;

use super::Parser;
use super::tokens::Parsed;
use crate::ptx::module::SourceLine;

/// A file's number, a line and a column.
type Position = [usize; 3];

#[derive(Default)]
pub(super) struct Lines {
    /// What the next instruction gets.
    pub current: Option<[SourceLine; 2]>,
    /// For each position so far, the innermost line of this function's own file that it was inlined into.
    in_own_file: HashMap<Position, SourceLine>,
}

impl Parser<'_> {
    pub(super) fn source_file(&mut self) -> Parsed<()> {
        let (number, name) = (self.tokens.count()?, self.tokens.take()?);
        self.module.files.insert(number, name.trim_matches('"').replace(r"\\", r"\"));
        self.tokens.skip_rest_of_line();
        Ok(())
    }

    pub(super) fn source_line(&mut self) -> Parsed<()> {
        let line_of = |[file, line, _]: Position| SourceLine { file, line };
        let own = self.position()?;
        let outer = if self.tokens.eat(",") {
            self.tokens.skip_through("inlined_at")?;
            let caller = self.position()?;
            let outer = self.lines.in_own_file.get(&caller).copied().unwrap_or(line_of(caller));
            if outer.file == own[0] { line_of(own) } else { outer }
        } else {
            line_of(own)
        };
        self.lines.in_own_file.insert(own, outer);
        self.lines.current = Some([line_of(own), outer]);
        Ok(())
    }

    fn position(&mut self) -> Parsed<Position> {
        Ok([self.tokens.count()?, self.tokens.count()?, self.tokens.count()?])
    }
}
