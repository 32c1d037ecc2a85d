//! Makes objects from single instructions, for tests that have no compiler or that need what no
//! compiler would write.

use object::elf::RelocationType;
use object::write::{Object, Relocation, StandardSection, Symbol, SymbolSection};
use object::{
    Architecture, BinaryFormat, Endianness, RelocationFlags, SymbolFlags, SymbolKind, SymbolScope,
};
use zerocopy::transmute;

use crate::elf::{R_BPF_64_32, R_BPF_64_64, R_BPF_64_ABS64};
use crate::slot::{self, SLOT_BYTES, Slot};

pub type Instruction = [u8; SLOT_BYTES];

pub const EXIT: Instruction = [slot::EXIT, 0, 0, 0, 0, 0, 0, 0];

pub fn instruction(opcode: u8, dst: u8, src: u8, offset: i16, imm: i32) -> Instruction {
    transmute!(Slot { opcode, registers: src << 4 | dst, offset: offset.into(), imm: imm.into() })
}

/// An object with one section of code, which starts with the function `entry`.
pub struct Forge {
    object: Object<'static>,
    code: Vec<Instruction>,
}

impl Default for Forge {
    fn default() -> Self {
        let object = Object::new(BinaryFormat::Elf, Architecture::Bpf, Endianness::Little);
        Self { object, code: Vec::new() }.function("entry")
    }
}

impl Forge {
    pub fn code(mut self, code: &[Instruction]) -> Self {
        self.code.extend(code);
        self
    }

    pub fn lddw(self, dst: u8, value: u64) -> Self {
        let [low, high]: [zerocopy::little_endian::I32; 2] = transmute!(value.to_le_bytes());
        let first = instruction(slot::LDDW, dst, 0, 0, low.get());
        self.code(&[first, instruction(0, 0, 0, 0, high.get())])
    }

    /// Loads the address of a variable that was added before.
    pub fn address(self, dst: u8, name: &str) -> Self {
        self.relocate(R_BPF_64_64, name).lddw(dst, 0)
    }

    /// Calls a function that was added before, or else a helper.
    pub fn call(self, name: &str) -> Self {
        self.relocate(R_BPF_64_32, name).code(&[instruction(slot::CALL, 0, 1, 0, -1)])
    }

    /// Starts a global function at the next instruction.
    pub fn function(self, name: &str) -> Self {
        let offset = self.offset();
        self.define(name, StandardSection::Text, 0, |_, _| offset)
    }

    pub fn map(self, name: &str, bytes: &[u8]) -> Self {
        self.stored(name, StandardSection::Data, bytes)
    }

    pub fn zeroed_map(self, name: &str, size: u64) -> Self {
        let append = |object: &mut Object, id| object.append_section_bss(id, size, 8);
        self.define(name, StandardSection::UninitializedData, size, append)
    }

    pub fn constant(self, name: &str, bytes: &[u8]) -> Self {
        self.stored(name, StandardSection::ReadOnlyData, bytes)
    }

    /// A constant that holds the address of a variable, given as for a static one: by its section.
    pub fn pointer(mut self, name: &str, target: &str) -> Self {
        let target = self.object.symbol(self.object.symbol_id(target.as_bytes()).unwrap());
        let (section, addend) = (target.section.id().unwrap(), target.value.to_le_bytes());
        let symbol = self.object.section_symbol(section);
        let flags = RelocationFlags::Elf { r_type: RelocationType(R_BPF_64_ABS64) };
        self.define(name, StandardSection::ReadOnlyData, 8, |object, id| {
            let offset = object.append_section_data(id, &addend, 8);
            object.add_relocation(id, Relocation { offset, symbol, addend: 0, flags }).unwrap();
            offset
        })
    }

    /// Puts a relocation on the next instruction.
    pub fn relocate(mut self, kind: u32, name: &str) -> Self {
        let known = self.object.symbol_id(name.as_bytes());
        let symbol = known.unwrap_or_else(|| self.object.add_symbol(undefined(name)));
        let flags = RelocationFlags::Elf { r_type: RelocationType(kind) };
        let relocation = Relocation { offset: self.offset(), symbol, addend: 0, flags };
        let text = self.object.section_id(StandardSection::Text);
        self.object.add_relocation(text, relocation).unwrap();
        self
    }

    pub fn finish(mut self) -> Vec<u8> {
        let text = self.object.section_id(StandardSection::Text);
        self.object.append_section_data(text, self.code.as_flattened(), 8);
        self.object.write().unwrap()
    }

    fn offset(&self) -> u64 {
        (self.code.len() * SLOT_BYTES) as u64
    }

    fn stored(self, name: &str, section: StandardSection, bytes: &[u8]) -> Self {
        let append = |object: &mut Object, id| object.append_section_data(id, bytes, 8);
        self.define(name, section, bytes.len() as u64, append)
    }

    fn define(
        mut self,
        name: &str,
        section: StandardSection,
        size: u64,
        place: impl FnOnce(&mut Object, object::write::SectionId) -> u64,
    ) -> Self {
        let id = self.object.section_id(section);
        let value = place(&mut self.object, id);
        let kind =
            if section == StandardSection::Text { SymbolKind::Text } else { SymbolKind::Data };
        let section = SymbolSection::Section(id);
        self.object.add_symbol(Symbol { value, size, kind, section, ..undefined(name) });
        self
    }
}

fn undefined(name: &str) -> Symbol {
    Symbol {
        name: name.into(),
        value: 0,
        size: 0,
        kind: SymbolKind::Unknown,
        scope: SymbolScope::Dynamic,
        weak: false,
        section: SymbolSection::Undefined,
        flags: SymbolFlags::None,
    }
}
