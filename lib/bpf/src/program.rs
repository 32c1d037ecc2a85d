//! An object that has been checked and linked.

use crate::Error;
use crate::data::{Data, Map};
use crate::elf::{Object, Role, SymbolKind};
use crate::link::Linker;
use crate::listing::Listing;
use crate::op::Op;

/// How many functions a message lists.
const MAX_LISTED: usize = 8;

/// It holds no state of any run.
#[derive(Debug)]
pub struct Program {
    pub(crate) ops: Vec<Op>,
    pub(crate) entry: usize,
    pub(crate) data: Data,
    listing: Listing,
}

impl Program {
    /// `entry` is the name of a global function. `helpers` are the names of the functions that the
    /// object may call without defining them.
    pub fn load(object: &[u8], entry: &str, helpers: &[&str]) -> Result<Self, Error> {
        let object = &Object::parse(object)?;
        let mut listing = Listing::new(object)?;
        let entry = find_entry(object, &listing, entry)?;
        let (data, layout) = Data::lay_out(object)?;
        let ops = Linker { object, layout: &layout, helpers, listing: &mut listing }.link()?;
        Ok(Self { ops, entry, data, listing })
    }

    /// In the order of their names.
    pub fn maps(&self) -> &[Map] {
        &self.data.maps
    }

    /// The value of a `const` global of eight bytes.
    pub fn constant(&self, name: &str) -> Option<u64> {
        self.data.constant(name)
    }

    /// Names the instruction of an [`Exit`](crate::Exit) or a [`Trap`](crate::Trap) as
    /// `llvm-objdump -d` does: "instruction 12 (r1 = *(u32 *)(r2 + 8))".
    pub fn describe(&self, at: usize) -> String {
        self.listing.describe(at)
    }
}

fn find_entry(object: &Object, listing: &Listing, entry: &str) -> Result<usize, Error> {
    let functions = (object.symbols.iter())
        .filter(|symbol| symbol.kind == SymbolKind::Function && object.role(symbol) == Role::Code);
    let Some(symbol) = functions.clone().find(|symbol| symbol.name == entry) else {
        let global = functions.filter(|symbol| symbol.global).take(MAX_LISTED);
        let names: Vec<_> = global.map(|symbol| format!("`{}`", symbol.name)).collect();
        let found = if names.is_empty() { "none".into() } else { names.join(", ") };
        return Err(Error::NoEntry { entry: entry.into(), found });
    };
    if !symbol.global {
        return Err(Error::StaticEntry(entry.into()));
    }
    let (_, at) = (listing.find(symbol))
        .ok_or_else(|| Error::damaged(format!("`{entry}` starts at no instruction")))?;
    Ok(at)
}
