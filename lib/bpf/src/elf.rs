//! The parts of an ELF object that matter, as plain values.
//!
//! Headers may point at the same bytes many times over. Names and the sum of the sections are
//! bounded here, so that later work is in proportion to the object's size.

use object::LittleEndian as LE;
use object::SectionIndex;
use object::elf::{self, FileHeader64, SectionHeader64};
use object::read::elf::{FileHeader, Rel, SectionHeader, Sym};

use crate::{Error, MAX_OBJECT};

const MAX_NAME: usize = 255;

// The kernel's Documentation/bpf/llvm_reloc.rst describes these.
pub(crate) const R_BPF_64_64: u32 = 1;
pub(crate) const R_BPF_64_ABS64: u32 = 2;
pub(crate) const R_BPF_64_32: u32 = 10;

pub(crate) struct Object<'a> {
    pub sections: Vec<Section<'a>>,
    pub symbols: Vec<Symbol<'a>>,
}

pub(crate) struct Section<'a> {
    pub name: &'a str,
    pub role: Role,
    /// Empty if the section is all zeros and not stored, as `.bss` is.
    pub bytes: &'a [u8],
    pub size: u64,
    pub relocations: Vec<Relocation>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Role {
    Code,
    Constants,
    Variables,
    /// Debug information and the like.
    Ignored,
}

pub(crate) struct Symbol<'a> {
    pub name: &'a str,
    pub kind: SymbolKind,
    pub global: bool,
    pub home: Home,
    pub offset: u64,
    pub size: u64,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum SymbolKind {
    Function,
    Variable,
    Section,
    Other,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Home {
    /// A valid index into `sections`.
    Section(usize),
    /// A variable without a section, from `-fcommon`.
    Common,
    Undefined,
}

/// The addend is in the bytes that it changes.
#[derive(Clone, Copy)]
pub(crate) struct Relocation {
    pub offset: u64,
    pub kind: u32,
    /// A valid index into `symbols`.
    pub symbol: usize,
}

impl<'a> Object<'a> {
    pub fn parse(file: &'a [u8]) -> Result<Self, Error> {
        let header = header(file)?;
        let table = header.sections(LE, file).map_err(Error::damaged)?;
        let stored = table.iter().filter_map(|section| section.file_range(LE));
        if stored.fold(0, |sum, (_, size)| size.saturating_add(sum)) > file.len() as u64 {
            return Err(Error::damaged("its sections are larger than the file"));
        }
        let bytes_of = |index| table.section(index)?.data(LE, file);

        let names = header.section_strings_index(LE, file).and_then(bytes_of);
        let names = names.map_err(Error::damaged)?;
        let sections = table.iter().map(|header| section(header, file, names));
        let sections = sections.collect::<Result<Vec<_>, _>>()?;

        let symbols = table.symbols(LE, file, elf::SHT_SYMTAB).map_err(Error::damaged)?;
        let names = bytes_of(symbols.string_section()).unwrap_or_default();
        let symbols = symbols.iter().map(|entry| symbol(entry, names, &sections));
        let mut object = Self { symbols: symbols.collect::<Result<_, _>>()?, sections };

        table.iter().try_for_each(|header| object.add_relocations(header, file))?;
        Ok(object)
    }

    pub fn role(&self, symbol: &Symbol) -> Role {
        match symbol.home {
            Home::Section(index) => self.sections[index].role,
            Home::Common => Role::Variables,
            Home::Undefined => Role::Ignored,
        }
    }

    fn add_relocations(&mut self, header: &SectionHeader64<LE>, file: &[u8]) -> Result<(), Error> {
        if ![elf::SHT_REL, elf::SHT_RELA, elf::SHT_CREL].contains(&header.sh_type(LE)) {
            return Ok(());
        }
        let SectionIndex(index) = header.info_link(LE);
        let section = self.sections.get_mut(index);
        let section = section.ok_or_else(|| Error::damaged("relocations are for no section"))?;
        if section.role == Role::Ignored {
            return Ok(());
        }
        let Some((entries, _)) = header.rel(LE, file).map_err(Error::damaged)? else {
            let why = "its relocations are not of the form SHT_REL".into();
            return Err(Error::Data { place: section.name.into(), why });
        };
        for entry in entries.iter().filter(|entry| entry.r_type(LE) != elf::R_BPF_NONE) {
            let symbol = entry.r_sym(LE) as usize;
            if symbol >= self.symbols.len() {
                return Err(Error::damaged("a relocation is for no symbol"));
            }
            let (offset, kind) = (entry.r_offset(LE), entry.r_type(LE).0);
            section.relocations.push(Relocation { offset, kind, symbol });
        }
        Ok(())
    }
}

/// Tells the usual mistakes apart.
fn header(file: &[u8]) -> Result<&FileHeader64<LE>, Error> {
    let is_text =
        || !file.iter().any(|byte| byte.is_ascii_control() && !byte.is_ascii_whitespace());
    match file {
        [] => return Err(Error::Empty),
        _ if file.len() > MAX_OBJECT => return Err(Error::TooLarge),
        [0x7f, b'E', b'L', b'F', ..] => {}
        [b'B', b'C', 0xc0, 0xde, ..] => return Err(Error::Bitcode),
        _ if is_text() => return Err(Error::Text),
        _ => return Err(Error::NotElf),
    }
    // The fields up to the processor lie alike in 32-bit objects, which `parse` would refuse.
    let (header, _) = object::pod::from_bytes::<FileHeader64<LE>>(file)
        .map_err(|()| Error::damaged("it ends within its header"))?;
    let (machine, big_endian) = (header.e_machine(LE).0, header.is_big_endian());
    match elf::Machine(if big_endian { machine.swap_bytes() } else { machine }) {
        elf::EM_BPF if big_endian => Err(Error::BigEndian),
        elf::EM_BPF if header.e_type(LE) != elf::ET_REL => Err(Error::Linked),
        elf::EM_BPF => FileHeader64::parse(file).map_err(Error::damaged),
        elf::EM_X86_64 => Err(Error::Processor("x86-64".into())),
        elf::EM_386 => Err(Error::Processor("x86".into())),
        elf::EM_AARCH64 => Err(Error::Processor("AArch64".into())),
        elf::Machine(other) => Err(Error::Processor(format!("ELF machine {other}"))),
    }
}

fn section<'a>(
    header: &SectionHeader64<LE>,
    file: &'a [u8],
    names: &'a [u8],
) -> Result<Section<'a>, Error> {
    let name = name(names, header.sh_name(LE))?;
    let has = |flag| header.sh_flags(LE).contains(flag);
    let role = match () {
        () if !has(elf::SHF_ALLOC) || name == ".eh_frame" => Role::Ignored,
        () if has(elf::SHF_EXECINSTR) => Role::Code,
        // Constants that hold addresses are writable only for the sake of a dynamic linker.
        () if has(elf::SHF_WRITE) && !name.starts_with(".data.rel.ro") => Role::Variables,
        () => Role::Constants,
    };
    let bytes = header.data(LE, file).map_err(Error::damaged)?;
    Ok(Section { name, role, bytes, size: header.sh_size(LE), relocations: Vec::new() })
}

fn symbol<'a>(
    entry: &elf::Sym64<LE>,
    names: &'a [u8],
    sections: &[Section<'a>],
) -> Result<Symbol<'a>, Error> {
    let kind = match entry.st_type() {
        elf::STT_FUNC => SymbolKind::Function,
        elf::STT_OBJECT | elf::STT_COMMON => SymbolKind::Variable,
        elf::STT_SECTION => SymbolKind::Section,
        _ => SymbolKind::Other,
    };
    let home = match usize::from(entry.st_shndx(LE).0) {
        _ if entry.is_common(LE) => Home::Common,
        index if (1..sections.len()).contains(&index) => Home::Section(index),
        _ => Home::Undefined,
    };
    let name = match (kind, home) {
        (SymbolKind::Section, Home::Section(index)) => sections[index].name,
        // A source file may be called anything.
        _ if entry.st_type() == elf::STT_FILE => "",
        _ => name(names, entry.st_name(LE))?,
    };
    let (offset, size) = (entry.st_value(LE), entry.st_size(LE));
    Ok(Symbol { name, kind, global: !entry.is_local(), home, offset, size })
}

/// Names end up in messages and on terminals, so they must be printable.
fn name(names: &[u8], offset: u32) -> Result<&str, Error> {
    let rest = names.get(offset as usize..).unwrap_or_default();
    let len = rest.iter().take(MAX_NAME + 1).position(|&byte| byte == 0);
    len.and_then(|len| str::from_utf8(&rest[..len]).ok())
        .filter(|name| !name.contains(char::is_control))
        .ok_or_else(|| Error::damaged(format!("a name is not text of up to {MAX_NAME} bytes")))
}
