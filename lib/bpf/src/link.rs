//! Turns a listing into ops: fills in addresses, and finds where each jump and call leads.
//!
//! Afterwards every way on from an op leads to another op, and never to the filler of an `lddw`.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::Error;
use crate::data::Layout;
use crate::decode::decode;
use crate::elf::{Home, Object, R_BPF_64_32, R_BPF_64_64, Relocation};
use crate::listing::Listing;
use crate::op::{Kind, Op};
use crate::slot::{self, Slot};

/// The `src` of a call by offset (RFC 9669, section 4.3.2).
const LOCAL_CALL: u8 = 1;

pub(crate) struct Linker<'a> {
    pub object: &'a Object<'a>,
    pub layout: &'a Layout<'a>,
    pub helpers: &'a [&'a str],
    pub listing: &'a mut Listing,
}

impl Linker<'_> {
    pub fn link(mut self) -> Result<Vec<Op>, Error> {
        let mut ops = Vec::with_capacity(self.listing.slots.len());
        for (index, section) in self.listing.sections.clone() {
            let mut relocations = self.relocations(index)?;
            while ops.len() < section.end {
                let at = ops.len();
                let op = self.op(at, &section, relocations.remove(&at));
                let op = op.map_err(|why| self.listing.refuse(at, why))?;
                ops.push(op);
                ops.extend((op.kind == Kind::Lddw).then_some(Op::FILLER));
            }
            if let Some((at, _)) = relocations.pop_first() {
                return Err(self.listing.refuse(at - 1, "its second half is relocated".into()));
            }
        }
        Ok(ops)
    }

    fn relocations(&self, section: usize) -> Result<BTreeMap<usize, Relocation>, Error> {
        let mut all = BTreeMap::new();
        for &relocation in &self.object.sections[section].relocations {
            let at = self.listing.at(section, relocation.offset);
            let at = at.ok_or_else(|| Error::damaged("a relocation is for no instruction"))?;
            if all.insert(at, relocation).is_some() {
                return Err(self.listing.refuse(at, "it has two relocations".into()));
            }
        }
        Ok(all)
    }

    fn op(
        &mut self,
        at: usize,
        section: &Range<usize>,
        relocation: Option<Relocation>,
    ) -> Result<Op, String> {
        let slot = self.listing.slots[at];
        let mut op = decode(slot)?;
        let symbol = match (op.kind, relocation) {
            (_, None) => None,
            (Kind::Lddw, Some(Relocation { kind: R_BPF_64_64, symbol, .. }))
            | (Kind::Call, Some(Relocation { kind: R_BPF_64_32, symbol, .. })) => Some(symbol),
            (_, Some(Relocation { kind, .. })) => {
                return Err(format!("it has a relocation of the unsupported type {kind}"));
            }
        };
        match (op.kind, slot.class()) {
            (Kind::Lddw, _) => op.imm = self.lddw(at, section, symbol)?,
            (Kind::Call, _) => op = self.call(at, section, symbol)?,
            (Kind::Return, _) => {}
            (_, slot::JMP | slot::JMP32) => {
                let far = slot.opcode == slot::GOTOL;
                let distance = if far { slot.imm.get() } else { slot.offset.get().into() };
                op.target = self.target(section, at, distance)?;
            }
            _ => {}
        }
        let next = at + if op.kind == Kind::Lddw { 2 } else { 1 };
        let is_last = next == section.end || self.listing.functions.contains_key(&next);
        if is_last && !matches!(op.kind, Kind::Return | Kind::Goto) {
            return Err("the function ends after it, without an exit".into());
        }
        Ok(op)
    }

    fn lddw(
        &mut self,
        at: usize,
        section: &Range<usize>,
        symbol: Option<usize>,
    ) -> Result<u64, String> {
        let is_half = |it: &Slot| it.opcode == 0 && it.registers == 0 && it.offset == 0;
        let next = self.listing.slots[..section.end].get(at + 1).copied().filter(is_half);
        let next = next.filter(|_| !self.listing.functions.contains_key(&(at + 1)));
        let number = self.listing.slots[at].wide(next.ok_or("its second half is missing")?);
        let Some(symbol) = symbol else { return Ok(number) };
        let (address, name) = self.layout.resolve(symbol, number)?;
        self.listing.references.insert(at, name.into());
        Ok(address)
    }

    fn call(
        &mut self,
        at: usize,
        section: &Range<usize>,
        symbol: Option<usize>,
    ) -> Result<Op, String> {
        let slot = self.listing.slots[at];
        let (section, from) = match symbol.map(|symbol| &self.object.symbols[symbol]) {
            Some(symbol) if symbol.home == Home::Undefined => return self.helper(at, symbol.name),
            _ if slot.src() != LOCAL_CALL => {
                return Err(format!("it calls a helper by number, as on Linux ({})", self.offer()));
            }
            Some(symbol) => (self.listing.find(symbol))
                .ok_or_else(|| format!("it calls `{}`, which is not code", symbol.name))?,
            None => (section.clone(), at),
        };
        let target = self.target(&section, from, slot.imm.get())?;
        if let Some(name) = self.listing.functions.get(&target.into()) {
            self.listing.references.insert(at, name.clone());
        }
        Ok(Op { kind: Kind::Call, target, ..Op::FILLER })
    }

    fn helper(&mut self, at: usize, name: &str) -> Result<Op, String> {
        self.listing.references.insert(at, name.into());
        let index = self.helpers.iter().position(|helper| *helper == name).ok_or_else(|| {
            format!("it calls `{name}`, which is neither defined nor a helper ({})", self.offer())
        })?;
        Ok(Op { kind: Kind::Helper, imm: index as u64, ..Op::FILLER })
    }

    fn offer(&self) -> String {
        match self.helpers {
            [] => "there are no helpers".into(),
            helpers => format!("the helpers are `{}`", helpers.join("`, `")),
        }
    }

    /// Distances count from the slot after `from`.
    fn target(&self, section: &Range<usize>, from: usize, distance: i32) -> Result<u16, String> {
        let target = (from + 1).checked_add_signed(distance as isize);
        let target = target.filter(|it| section.contains(it)).ok_or("it leads out of the code")?;
        // A second half has the opcode 0, so whatever looks like an `lddw` is one or is refused.
        if target > section.start && self.listing.slots[target - 1].opcode == slot::LDDW {
            let whole = self.listing.describe(target - 1);
            return Err(format!("it leads into the middle of {whole}"));
        }
        Ok(u16::try_from(target).expect("the code's length is bounded"))
    }
}
