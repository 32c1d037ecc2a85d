//! An object's code as the compiler wrote it, kept so that messages can name an instruction.
//!
//! The sections of code are joined end to end, and `at` counts slots from the start of the first.

use std::collections::BTreeMap;
use std::ops::Range;

use zerocopy::FromBytes;

use crate::elf::{Home, Object, Role, Symbol, SymbolKind};
use crate::slot::{SLOT_BYTES, Slot};
use crate::spell::spell;
use crate::{Error, MAX_INSTRUCTIONS};

#[derive(Debug, Default)]
pub(crate) struct Listing {
    pub slots: Vec<Slot>,
    /// By the section's index in the object. None is empty.
    pub sections: BTreeMap<usize, Range<usize>>,
    /// By their first instruction.
    pub functions: BTreeMap<usize, String>,
    /// What a call or an `lddw` refers to, which its own bytes do not tell.
    pub references: BTreeMap<usize, String>,
}

impl Listing {
    pub fn new(object: &Object) -> Result<Self, Error> {
        let mut listing = Self::default();
        for (index, section) in object.sections.iter().enumerate() {
            if section.role == Role::Code && !section.bytes.is_empty() {
                let slots = <[Slot]>::ref_from_bytes(section.bytes).map_err(|_| {
                    Error::damaged(format!("`{}` ends within an instruction", section.name))
                })?;
                let start = listing.slots.len();
                listing.slots.extend(slots);
                listing.sections.insert(index, start..listing.slots.len());
            }
        }
        if listing.slots.len() > MAX_INSTRUCTIONS {
            return Err(Error::TooManyInstructions(listing.slots.len()));
        }
        for symbol in object.symbols.iter().filter(|symbol| symbol.kind == SymbolKind::Function) {
            if let Some((_, at)) = listing.find(symbol) {
                listing.functions.insert(at, symbol.name.into());
            }
        }
        Ok(listing)
    }

    /// The section of a symbol in the code, and its instruction.
    pub fn find(&self, symbol: &Symbol) -> Option<(Range<usize>, usize)> {
        let Home::Section(index) = symbol.home else { return None };
        Some((self.sections.get(&index)?.clone(), self.at(index, symbol.offset)?))
    }

    /// The slot that starts `offset` bytes into a section.
    pub fn at(&self, section: usize, offset: u64) -> Option<usize> {
        let offset = usize::try_from(offset).ok().filter(|it| it.is_multiple_of(SLOT_BYTES))?;
        self.sections.get(&section)?.clone().nth(offset / SLOT_BYTES)
    }

    pub fn describe(&self, at: usize) -> String {
        let Some(section) = self.sections.values().find(|section| section.contains(&at)) else {
            return format!("instruction {at}");
        };
        // llvm-objdump counts from 0 in each section.
        let function = self.functions.range(section.start..=at).next_back();
        let function = function.filter(|_| self.sections.len() > 1);
        let function = function.map(|(_, name)| format!(" in `{name}`")).unwrap_or_default();
        let text = spell(self.slots[at], self.slots.get(at + 1).copied().unwrap_or_default());
        let name = self.references.get(&at).map(|name| format!(" <{name}>")).unwrap_or_default();
        format!("instruction {}{function} ({text}{name})", at - section.start)
    }

    pub fn refuse(&self, at: usize, why: String) -> Error {
        Error::Instruction { instruction: self.describe(at), why }
    }
}
