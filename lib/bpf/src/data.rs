//! Gives each variable of an object a region of its own, so that an index which runs off one
//! does not reach the next.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::address::{self, FIRST_CONSTANT, FIRST_MAP, REGIONS};
use crate::elf::{Home, Object, R_BPF_64_ABS64, Relocation, Role, Symbol, SymbolKind};
use crate::{Error, MAX_MAP_BYTES, MAX_MAPS, MAX_OBJECT};

/// A writable global variable. Its bytes lie in the words in little-endian order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Map {
    pub name: String,
    pub words: usize,
    /// May be shorter than `words`. The rest is zero.
    pub initial: Vec<u64>,
}

/// A constant variable, or a whole section for what has no name, such as strings.
#[derive(Debug)]
pub(crate) struct Constant {
    pub name: String,
    /// In `Data::read_only`.
    pub range: Range<usize>,
    is_variable: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Data {
    pub maps: Vec<Map>,
    /// The size of each map as C has it, which need not fill the last word.
    pub map_bytes: [usize; MAX_MAPS],
    pub constants: Vec<Constant>,
    pub read_only: Vec<u8>,
}

// Each constant costs the object a symbol of 24 bytes or a section header of 64, which may overlap.
const _: () = assert!(FIRST_CONSTANT + MAX_OBJECT / 24 + MAX_OBJECT / 64 < REGIONS);

/// Which region each part of an object has become.
pub(crate) struct Layout<'a> {
    object: &'a Object<'a>,
    /// By the index of the symbol.
    regions: BTreeMap<usize, usize>,
    /// The symbol of each variable, by its section and offset.
    variables: BTreeMap<(usize, u64), usize>,
    /// The region of each section of constants, by its index.
    sections: BTreeMap<usize, usize>,
}

impl Data {
    pub fn lay_out<'a>(object: &'a Object<'a>) -> Result<(Self, Layout<'a>), Error> {
        let mut data = Self::default();
        let mut layout = Layout::new(object)?;
        data.add_constants(&mut layout);
        let maps = layout.choose_maps()?;

        let mut variables = BTreeMap::new();
        for (index, section) in object.sections.iter().enumerate() {
            if section.role == Role::Variables {
                variables.insert(index, layout.relocated(index)?);
            } else if let Some(region) = layout.sections.get(&index) {
                let range = data.constants[region - FIRST_CONSTANT].range.clone();
                data.read_only[range].copy_from_slice(&layout.relocated(index)?);
            }
        }
        for symbol in maps {
            let stored = match symbol.home {
                Home::Section(index) => variables[&index].get(span(symbol)),
                _ => None,
            };
            data.add_map(symbol, stored.unwrap_or_default());
        }
        Ok((data, layout))
    }

    pub fn constant(&self, name: &str) -> Option<u64> {
        let constant = self.constants.iter().find(|it| it.is_variable && it.name == name)?;
        Some(u64::from_le_bytes(self.read_only[constant.range.clone()].try_into().ok()?))
    }

    fn add_constants(&mut self, layout: &mut Layout) {
        for (index, section) in layout.object.sections.iter().enumerate() {
            if section.role != Role::Constants {
                continue;
            }
            let (start, end) = (self.read_only.len(), self.read_only.len() + section.bytes.len());
            self.read_only.resize(end, 0);
            layout.sections.insert(index, self.add_constant(section.name, start..end, false));
            for (_, &at) in layout.variables.range((index, 0)..(index + 1, 0)) {
                let symbol = &layout.object.symbols[at];
                let range = start + span(symbol).start..start + span(symbol).end;
                layout.regions.insert(at, self.add_constant(symbol.name, range, true));
            }
        }
    }

    fn add_constant(&mut self, name: &str, range: Range<usize>, is_variable: bool) -> usize {
        self.constants.push(Constant { name: name.into(), range, is_variable });
        FIRST_CONSTANT + self.constants.len() - 1
    }

    fn add_map(&mut self, symbol: &Symbol, stored: &[u8]) {
        let bytes = usize::try_from(symbol.size).expect("the maps' size is bounded");
        let used = stored.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
        let word = |bytes: &[u8]| bytes.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte));
        let initial = stored[..used].chunks(8).map(word).collect();
        self.map_bytes[self.maps.len()] = bytes;
        self.maps.push(Map { name: symbol.name.into(), words: bytes.div_ceil(8), initial });
    }
}

/// Where a variable lies in its section.
fn span(symbol: &Symbol) -> Range<usize> {
    let index = |offset| usize::try_from(offset).unwrap_or(usize::MAX);
    index(symbol.offset)..index(symbol.offset.saturating_add(symbol.size))
}

fn is_variable(symbol: &Symbol) -> bool {
    symbol.kind == SymbolKind::Variable && symbol.size > 0
}

impl<'a> Layout<'a> {
    fn new(object: &'a Object<'a>) -> Result<Self, Error> {
        let mut variables = BTreeMap::new();
        for (at, symbol) in object.symbols.iter().enumerate().filter(|(_, it)| is_variable(it)) {
            let Home::Section(index) = symbol.home else { continue };
            let section = &object.sections[index];
            let size = match section.role {
                Role::Constants => section.bytes.len() as u64,
                Role::Variables => section.size,
                Role::Code | Role::Ignored => continue,
            };
            if symbol.offset.checked_add(symbol.size).is_none_or(|end| end > size) {
                return Err(Error::damaged(format!("`{}` lies outside its section", symbol.name)));
            }
            variables.insert((index, symbol.offset), at);
        }
        Ok(Self { object, variables, regions: BTreeMap::new(), sections: BTreeMap::new() })
    }

    /// In the order of their names, which does not depend on the compiler.
    fn choose_maps(&mut self) -> Result<Vec<&'a Symbol<'a>>, Error> {
        let object = self.object;
        let is_map = |symbol| is_variable(symbol) && object.role(symbol) == Role::Variables;
        let mut maps: Vec<_> =
            object.symbols.iter().enumerate().filter(|it| is_map(it.1)).collect();
        if maps.len() > MAX_MAPS {
            return Err(Error::TooManyMaps(maps.len()));
        }
        let words = maps.iter().map(|(_, symbol)| symbol.size.div_ceil(8));
        let bytes = words.fold(0, u64::saturating_add).saturating_mul(8);
        if bytes > MAX_MAP_BYTES as u64 {
            return Err(Error::MapsTooLarge(bytes));
        }
        maps.sort_by_key(|(_, symbol)| symbol.name);
        for (index, &(at, one)) in maps.iter().enumerate() {
            if let Some((_, other)) = maps[..index].iter().find(|(_, other)| clash(one, other)) {
                let why = format!("it shares its name or its memory with `{}`", other.name);
                return Err(Error::Data { place: one.name.into(), why });
            }
            self.regions.insert(at, FIRST_MAP + index);
        }
        Ok(maps.into_iter().map(|(_, symbol)| symbol).collect())
    }

    /// A section's bytes, with the addresses in them filled in.
    fn relocated(&self, index: usize) -> Result<Vec<u8>, Error> {
        let section = &self.object.sections[index];
        let mut bytes = section.bytes.to_vec();
        let mut apply = |&Relocation { offset, kind, symbol }| {
            if kind != R_BPF_64_ABS64 {
                return Err(format!("it has a relocation of the unsupported type {kind}"));
            }
            let rest = usize::try_from(offset).ok().and_then(|offset| bytes.get_mut(offset..));
            let field = rest.and_then(<[u8]>::first_chunk_mut);
            let field = field.ok_or("it has a relocation beyond its end")?;
            *field = self.resolve(symbol, u64::from_le_bytes(*field))?.0.to_le_bytes();
            Ok(())
        };
        let result = section.relocations.iter().try_for_each(&mut apply);
        result.map(|()| bytes).map_err(|why| Error::Data { place: section.name.into(), why })
    }

    /// The address of a symbol plus `addend`, and the name of what lies there.
    pub fn resolve(&self, at: usize, addend: u64) -> Result<(u64, &'a str), String> {
        let symbol = &self.object.symbols[at];
        let name = symbol.name;
        let address = |region: &usize, offset| address::start(*region).wrapping_add(offset);
        if let Some(region) = self.regions.get(&at) {
            return Ok((address(region, addend), name));
        }
        let Home::Section(index) = symbol.home else {
            return Err(format!("it refers to `{name}`, which the object does not define"));
        };
        // A static variable is given as its section and an offset.
        let offset = symbol.offset.wrapping_add(addend);
        let before = self.variables.range((index, 0)..=(index, offset)).next_back();
        let before = before.map(|(_, at)| (self.regions.get(at), &self.object.symbols[*at]));
        let whole = self.sections.get(&index);
        if let Some((Some(region), variable)) = before {
            // A pointer just past the end is the variable's only if nothing else can start there.
            // Among constants, a string can.
            let offset = offset - variable.offset;
            if offset < variable.size || offset == variable.size && whole.is_none() {
                return Ok((address(region, offset), variable.name));
            }
        }
        match (whole, self.object.role(symbol)) {
            (Some(region), _) => Ok((address(region, offset), name)),
            (_, Role::Code) => Err("it takes the address of code, which is not supported".into()),
            _ => Err(format!("it refers to a place in `{name}` where there is no variable")),
        }
    }
}

fn clash(one: &Symbol, other: &Symbol) -> bool {
    let overlap = span(one).start < span(other).end && span(other).start < span(one).end;
    one.name == other.name || one.home == other.home && one.home != Home::Common && overlap
}
