//! The keys of each kind of node: all that can be checked by looking at one table. A layer's keys
//! are read by its own service.

use std::ops::RangeInclusive;
use std::time::Duration;

use crate::disk::disk;
use crate::error::{Fault, Span, quote, suggest};
use crate::graph::{File, Function, Kind, Nvme, Remote};
use crate::layer::{Children, LayerKind};
use crate::paths::Home;
use crate::pci::parse_pci_address;
use crate::table::{Entry, Table};
use crate::url;

/// The largest size of a file, and of any range of a child.
pub const MAX_FILE_BYTES: u64 = i64::MAX as u64 & !511;

/// A node that is valid by itself, and not yet tied to the others.
pub(crate) struct Draft<'a> {
    pub table: Table<'a>,
    pub kind: Kind,
    /// What `on` says, and where.
    pub on: Vec<(&'a str, Span)>,
    pub read_only: bool,
}

pub(crate) fn check_kind(entry: &Entry, layers: &[LayerKind]) -> Result<(), Fault> {
    let (key, span) = (entry.key, &entry.key_span);
    let layers = layers.iter().map(|layer| layer.name);
    let kinds: Vec<_> =
        ["file", "nvme", "remote"].into_iter().chain(layers).chain(["function", "disk"]).collect();
    if kinds.contains(&key) {
        Ok(())
    } else if entry.value.is_table() || entry.value.is_array() {
        Err(Fault::new(span, format!("unknown kind {}", quote(key)))
            .help(suggest(key, "kinds", &kinds)))
    } else {
        let help =
            suggest(key, "keys that go above the first [KIND.NAME]", &crate::source::TOP_KEYS);
        Err(Fault::new(span, format!("unknown key {}", quote(key))).help(help))
    }
}

/// Reads a table whose kind has passed [`check_kind`].
pub(crate) fn draft<'a>(
    table: Table<'a>,
    home: &Home,
    layers: &[LayerKind],
) -> Result<Draft<'a>, Fault> {
    let (kind, on) = match table.kind {
        "file" => (Kind::File(file(&table, home)?), Vec::new()),
        "nvme" => (Kind::Nvme(nvme(&table)?), Vec::new()),
        "remote" => (Kind::Remote(remote(&table, home)?), Vec::new()),
        "function" => (Kind::Function(function(&table, home)?), several(&table, "node", 1..=16)?),
        "disk" if table.get("classifier").is_some() => {
            (Kind::Disk(disk(&table, home)?.into()), several(&table, "node", 1..=4)?)
        }
        "disk" => (Kind::Disk(disk(&table, home)?.into()), child(&table)?),
        name => {
            let kind = layers.iter().find(|kind| kind.name == name).expect("a checked kind");
            let layer = (kind.parse)(&table, home)?;
            let on = match layer.children {
                Children::Copies => several(&table, "leg", 1..=4)?,
                Children::Parts => several(&table, "member", 2..=16)?,
                Children::One => child(&table)?,
            };
            (Kind::Layer(layer), on)
        }
    };
    Ok(Draft { read_only: table.flag("read_only")?, table, kind, on })
}

fn children<'a>(on: &Entry<'a>) -> Result<Vec<(&'a str, Span)>, Fault> {
    on.list().into_iter().map(|item| Ok((item.string()?, item.span))).collect()
}

fn child<'a>(table: &Table<'a>) -> Result<Vec<(&'a str, Span)>, Fault> {
    let on = table.required("on", "\"NODE\"")?;
    let children = children(on)?;
    match children.len() {
        1 => Ok(children),
        n => Err(on.fault(format!("a {} sits on one node, not {n}", table.kind)).help(
            "name one; a mirror, a stripe, a function and a disk with a classifier take several",
        )),
    }
}

fn several<'a>(
    table: &Table<'a>,
    what: &str,
    counts: RangeInclusive<usize>,
) -> Result<Vec<(&'a str, Span)>, Fault> {
    const EXAMPLE: &str = "[\"a\", \"b\"]";
    let on = table.required("on", EXAMPLE)?;
    let all = children(on)?;
    if !counts.contains(&all.len()) {
        let (kind, (least, most)) = (table.kind, counts.into_inner());
        let message = format!("a {kind} has {least} to {most} {what}s, not {}", all.len());
        return Err(on.fault(message).help(format!("list them, as in on = {EXAMPLE}")));
    }
    for (i, (name, span)) in all.iter().enumerate() {
        if all[..i].iter().any(|(earlier, _)| earlier == name) {
            let message = format!("the {what} {} is listed twice", quote(name));
            return Err(Fault::new(span, message).help("list it once"));
        }
    }
    Ok(all)
}

fn file(table: &Table, home: &Home) -> Result<File, Fault> {
    table.only(&["path", "size", "direct", "read_only", "format"])?;
    let raw = |entry: &Entry| match entry.string()? {
        "raw" => Ok(()),
        _ => Err(entry
            .must_be("\"raw\"")
            .help("convert other images first: qemu-img convert -O raw IMAGE NEW.img")),
    };
    Ok(File {
        path: home.path(table.required("path", &format!("\"{}.img\"", table.name))?)?,
        size: table.optional("size", |entry| entry.capacity(MAX_FILE_BYTES))?,
        direct: table.flag("direct")?,
        declared_raw: table.optional("format", raw)?.is_some(),
    })
}

fn nvme(table: &Table) -> Result<Nvme, Fault> {
    table.only(&["pci"])?;
    let entry = table.required("pci", "\"0000:01:00.0\"")?;
    let pci = parse_pci_address(entry.string()?);
    Ok(Nvme {
        pci: pci.map_err(|why| entry.fault(why).help("`vblk nvme list` shows each drive's"))?,
    })
}

fn remote(table: &Table, home: &Home) -> Result<Remote, Fault> {
    table.only(&["url", "timeout", "needs_flush", "read_only"])?;
    let entry = table.required("url", url::EXAMPLE)?;
    let timeout = table.optional("timeout", Entry::timeout)?.unwrap_or(Duration::from_secs(5));
    Ok(Remote {
        url: entry.string()?.trim().into(),
        target: url::target(entry, home)?,
        timeout,
        needs_flush: table.optional("needs_flush", Entry::boolean)?.unwrap_or(true),
    })
}

fn function(table: &Table, home: &Home) -> Result<Function, Fault> {
    table.only(&["on", "exec", "args", "read_only"])?;
    let args = |entry: &Entry| entry.list().iter().map(|it| Ok(it.string()?.to_owned())).collect();
    Ok(Function {
        exec: home.path(table.required("exec", &format!("\"bin/{}\"", table.name))?)?,
        args: table.optional("args", args)?.unwrap_or_default(),
    })
}
