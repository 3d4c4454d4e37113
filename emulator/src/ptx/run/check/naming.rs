//! The words in which a report names threads, buffers and variables.

use super::races::Access;
use crate::ptx::Space;
use crate::ptx::run::memory::{Location, Manner, Scope};
use crate::ptx::run::thread::Step;

impl Step<'_, '_> {
    pub(super) fn name_access(&self, access: &Access) -> String {
        let how = match access.manner {
            Manner::Plain => "",
            manner if manner.scope() == Some(Scope::Block) => " with the scope of its block",
            Manner::Strong(_) => " as a flag",
            _ => " atomically",
        };
        let verb = if access.manner.is_update() {
            "updates"
        } else if access.is_write {
            "writes"
        } else {
            "reads"
        };
        let block = self.block.placement.index_of(access.thread.block().into(), self.launch);
        let place = self.launch.describe(access.site, access.thread.rank(), block);
        format!("{place}, which {verb}{how}")
    }

    pub(super) fn name_bytes(&self, address: u64, location: Location) -> String {
        let (module, addresses) = (&self.launch.module, &self.launch.addresses);
        let in_variable = |kind: &str, number: usize, address: u64| {
            let (variable, offset) =
                (&module.variables[number], address.checked_sub(addresses[number])?);
            let is_inside = offset < variable.size as u64 || variable.space == Space::DynamicShared;
            is_inside.then(|| format!("byte {offset} of the {kind} variable `{}`", variable.name))
        };
        match location {
            Location::Shared { index, .. } => {
                let mut used = module.shared_layout(self.launch.kernel).0.into_iter();
                let name = used.find_map(|(number, _)| in_variable("shared", number, index as u64));
                name.unwrap_or_else(|| format!("byte {index} of shared memory"))
            }
            Location::Global(_) => {
                let mut globals = (0..addresses.len())
                    .filter(|&number| module.variables[number].space == Space::Global);
                globals.find_map(|number| in_variable("global", number, address)).unwrap_or_else(
                    || {
                        let (start, allocation) = self.memory.describe(address);
                        match self
                            .arguments()
                            .filter(|&(_, value)| (start..=address).contains(&value))
                            .max_by_key(|argument| argument.1)
                        {
                            Some((number, value)) => format!(
                                "byte {} of argument {number}, in {allocation}",
                                address - value
                            ),
                            None => format!("byte {} of {allocation}", address - start),
                        }
                    },
                )
            }
            Location::Local(index) => format!("byte {index} of the thread's local memory"),
            Location::Param | Location::Workspace => {
                "the driver's memory for the launch".to_owned()
            }
        }
    }

    pub(super) fn name_view(&self, start: u64) -> String {
        let number =
            self.arguments().find(|&(_, value)| value == start).map_or(0, |(number, _)| number);
        format!("argument {number}, in {}", self.memory.describe(start).1)
    }

    /// Each word of the arguments that could be a pointer, with the number of its argument.
    fn arguments(&self) -> impl Iterator<Item = (usize, u64)> {
        let params = self.launch.module.functions[self.launch.kernel].params.iter().enumerate();
        params.flat_map(|(number, slot)| {
            let words = self.launch.params[slot.offset..][..slot.size].as_chunks().0;
            words.iter().map(move |&word| (number, u64::from_le_bytes(word)))
        })
    }
}
