//! The keys of each kind of node: all that can be checked by looking at one table.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::Duration;

use crate::disk::disk;
use crate::error::{Fault, Span, quote, suggest};
use crate::graph::{Cache, Crypt, File, Function, Kind, Mirror, Nvme, Remote, Slice, Snap, Stripe};
use crate::name::check_name;
use crate::paths::Home;
use crate::pci::parse_pci_address;
use crate::table::{Entry, Table, entries};
use crate::url;

const KINDS: [&str; 11] = [
    "file", "nvme", "remote", "mirror", "snap", "crypt", "slice", "stripe", "cache", "function",
    "disk",
];

const MAX_FILE_BYTES: u64 = i64::MAX as u64 & !511;
const MAX_VOLUME_BYTES: u64 = 1 << 50;

/// A node that is valid by itself, and not yet tied to the others.
pub(crate) struct Draft<'a> {
    pub table: Table<'a>,
    pub kind: Kind,
    /// What `on` says, and where.
    pub on: Vec<(&'a str, Span)>,
    pub read_only: bool,
}

pub(crate) fn check_kind(entry: &Entry) -> Result<(), Fault> {
    let (key, span) = (entry.key, &entry.key_span);
    if KINDS.contains(&key) {
        Ok(())
    } else if entry.value.is_table() || entry.value.is_array() {
        Err(Fault::new(span, format!("unknown kind {}", quote(key)))
            .help(suggest(key, "kinds", &KINDS)))
    } else {
        let help = suggest(key, "keys that go above the first [KIND.NAME]", &["run_dir"]);
        Err(Fault::new(span, format!("unknown key {}", quote(key))).help(help))
    }
}

/// Reads a table whose kind has passed [`check_kind`].
pub(crate) fn draft<'a>(table: Table<'a>, home: &Home) -> Result<Draft<'a>, Fault> {
    let (kind, on) = match table.kind {
        "file" => (Kind::File(file(&table, home)?), Vec::new()),
        "nvme" => (Kind::Nvme(nvme(&table)?), Vec::new()),
        "remote" => (Kind::Remote(remote(&table, home)?), Vec::new()),
        "mirror" => (Kind::Mirror(mirror(&table)?), several(&table, "leg", 1..=4)?),
        "snap" => (Kind::Snap(snap(&table)?), child(&table)?),
        "crypt" => (Kind::Crypt(crypt(&table, home)?), child(&table)?),
        "slice" => (Kind::Slice(slice(&table)?), child(&table)?),
        "stripe" => (Kind::Stripe(stripe(&table)?), several(&table, "member", 2..=16)?),
        "cache" => (Kind::Cache(cache(&table)?), child(&table)?),
        "function" => (Kind::Function(function(&table, home)?), several(&table, "node", 1..=16)?),
        _ if table.get("classifier").is_some() => {
            (Kind::Disk(disk(&table, home)?), several(&table, "node", 1..=4)?)
        }
        _ => (Kind::Disk(disk(&table, home)?), child(&table)?),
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
    let seconds = |entry: &Entry| {
        let text =
            entry.value.as_str().and_then(|it| it.trim().trim_end_matches('s').trim().parse().ok());
        entry
            .integer()
            .or(text)
            .filter(|it| (1..=3600).contains(it))
            .ok_or_else(|| entry.must_be("1 to 3600 seconds, as in 5 or \"5s\""))
    };
    let timeout = Duration::from_secs(table.optional("timeout", seconds)?.unwrap_or(5));
    Ok(Remote {
        url: entry.string()?.trim().into(),
        target: url::target(entry, home)?,
        timeout,
        needs_flush: table.optional("needs_flush", Entry::boolean)?.unwrap_or(true),
    })
}

fn mirror(table: &Table) -> Result<Mirror, Fault> {
    table.only(&["on", "resync_rate"])?;
    Ok(Mirror { resync_rate: table.optional("resync_rate", Entry::rate)? })
}

fn snap(table: &Table) -> Result<Snap, Fault> {
    table.only(&["on", "volumes", "cluster_size", "when_full"])?;
    let when_full = table.optional("when_full", |entry| entry.one_of(&["wait", "fail"]))?;
    Ok(Snap {
        volumes: table.optional("volumes", volumes)?.unwrap_or_default(),
        cluster_size: table.optional("cluster_size", |e| e.power_of_two(4 << 10..=16 << 20))?,
        fail_when_full: when_full == Some("fail"),
    })
}

fn volumes(entry: &Entry) -> Result<BTreeMap<String, u64>, Fault> {
    let table = (entry.value.as_table())
        .ok_or_else(|| entry.must_be("a table of names and sizes, such as { web = \"2G\" }"))?;
    let volume = |volume: Entry| {
        check_name(volume.key).map_err(|e| Fault::new(&volume.key_span, e))?;
        Ok((volume.key.to_owned(), volume.capacity(MAX_VOLUME_BYTES)?))
    };
    entries(table).into_iter().map(volume).collect()
}

fn crypt(table: &Table, home: &Home) -> Result<Crypt, Fault> {
    table.only(&["on", "key_file", "format", "sector_size", "pbkdf", "allow_discards"])?;
    let format = table.optional("format", |entry| entry.one_of(&["luks2", "luks1", "plain"]))?;
    let (plain, luks1) = (format == Some("plain"), format == Some("luks1"));
    if plain {
        table.required("key_file", &format!("\"{}.key\"", table.name))?;
    }
    let not_in_luks1 = |entry: &Entry, only: &str| {
        let fault = entry.fault(format!("LUKS1 has only {} = {only}", entry.key));
        fault.help("remove it, or use format = \"luks2\"")
    };
    let sector_size = |entry: &Entry| match entry.power_of_two(512..=4096)? {
        size if luks1 && size != 512 => Err(not_in_luks1(entry, "512")),
        size => Ok(size),
    };
    let pbkdf = |entry: &Entry| {
        if plain {
            return Err(Fault::new(
                &entry.key_span,
                "`pbkdf` does not apply to format = \"plain\"",
            )
            .help("remove it: the key file is the key itself, and is not hashed"));
        }
        match entry.one_of(&["argon2id", "argon2i", "pbkdf2"])? {
            name if luks1 && name != "pbkdf2" => Err(not_in_luks1(entry, "\"pbkdf2\"")),
            name => Ok(name.to_owned()),
        }
    };
    Ok(Crypt {
        key_file: table.optional("key_file", |entry| home.path(entry))?,
        plain,
        luks1,
        sector_size: table.optional("sector_size", sector_size)?,
        pbkdf: table.optional("pbkdf", pbkdf)?,
        allow_discards: table.flag("allow_discards")?,
    })
}

fn slice(table: &Table) -> Result<Slice, Fault> {
    table.only(&["on", "offset", "size"])?;
    Ok(Slice {
        offset: table.optional("offset", |entry| entry.offset(MAX_FILE_BYTES))?.unwrap_or(0),
        size: table.optional("size", |entry| entry.capacity(MAX_FILE_BYTES))?,
    })
}

fn stripe(table: &Table) -> Result<Stripe, Fault> {
    table.only(&["on", "chunk_size"])?;
    Ok(Stripe { chunk_size: table.optional("chunk_size", |e| e.power_of_two(4 << 10..=1 << 30))? })
}

fn cache(table: &Table) -> Result<Cache, Fault> {
    table.only(&["on", "size"])?;
    let entry = table.required("size", "\"256M\"")?;
    match entry.capacity(1 << 40)? {
        size if size < 1 << 20 => Err(entry.must_be("at least 1M")),
        size => Ok(Cache { size }),
    }
}

fn function(table: &Table, home: &Home) -> Result<Function, Fault> {
    table.only(&["on", "exec", "args", "read_only"])?;
    let args = |entry: &Entry| entry.list().iter().map(|it| Ok(it.string()?.to_owned())).collect();
    Ok(Function {
        exec: home.path(table.required("exec", &format!("\"bin/{}\"", table.name))?)?,
        args: table.optional("args", args)?.unwrap_or_default(),
    })
}
