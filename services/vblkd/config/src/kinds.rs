//! The keys of each kind of node: all that can be checked by looking at one table.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use crate::error::{Fault, Span, quote, suggest};
use crate::graph::{Address, Crypt, Disk, File, Kind, Mirror, Nvme, Remote, Snap};
use crate::name::check_name;

use crate::paths::Home;
use crate::pci::parse_pci_address;
use crate::table::{Entry, Table, entries};
use crate::{net, url};

const KINDS: [&str; 7] = ["file", "nvme", "remote", "mirror", "snap", "crypt", "disk"];
const FUTURE_KINDS: [&str; 4] = ["slice", "stripe", "cache", "function"];
const FUTURE_DISK_KEYS: [&str; 4] = ["iops", "bandwidth", "weight", "classifier"];

const MAX_FILE_BYTES: u64 = i64::MAX as u64 & !511;
const MAX_VOLUME_BYTES: u64 = 1 << 50;
const MAX_QUEUES: u16 = 256;
/// The size of virtio-blk's device ID (virtio 1.2, 5.2.6).
const MAX_SERIAL_BYTES: usize = 20;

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
    } else if FUTURE_KINDS.contains(&key) {
        let help = format!("the supported kinds are: {}", KINDS.join(", "));
        Err(Fault::unsupported(span, format!("the kind `{key}`")).help(help))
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
        "mirror" => (Kind::Mirror(mirror(&table)?), legs(&table)?),
        "snap" => (Kind::Snap(snap(&table)?), child(&table)?),
        "crypt" => (Kind::Crypt(crypt(&table, home)?), child(&table)?),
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
        n => Err(on
            .fault(format!("a {} sits on one node, not {n}", table.kind))
            .help("name one; only a mirror takes several")),
    }
}

fn legs<'a>(table: &Table<'a>) -> Result<Vec<(&'a str, Span)>, Fault> {
    const EXAMPLE: &str = "[\"a\", \"b\"]";
    let on = table.required("on", EXAMPLE)?;
    let legs = children(on)?;
    if !(1..=4).contains(&legs.len()) {
        let message = format!("a mirror has 1 to 4 legs, not {}", legs.len());
        return Err(on.fault(message).help(format!("list them, as in on = {EXAMPLE}")));
    }
    for (i, (leg, span)) in legs.iter().enumerate() {
        if legs[..i].iter().any(|(earlier, _)| earlier == leg) {
            let message = format!("the leg {} is listed twice", quote(leg));
            return Err(Fault::new(span, message).help("each leg needs a node of its own"));
        }
    }
    Ok(legs)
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
    table.only(&["url", "timeout", "read_only"])?;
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
    Ok(Remote { url: entry.string()?.trim().into(), target: url::target(entry, home)?, timeout })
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

fn disk(table: &Table, home: &Home) -> Result<Disk, Fault> {
    if let Some(entry) = table.entries.iter().find(|entry| FUTURE_DISK_KEYS.contains(&entry.key)) {
        return Err(
            Fault::unsupported(&entry.key_span, format!("`{}`", entry.key)).help("remove it")
        );
    }
    table.only(&[
        "on",
        "vhost_user",
        "vfio_user",
        "nbd",
        "nvme_tcp",
        "allow",
        "read_only",
        "block_size",
        "serial",
        "uuid",
        "queues",
        "zero_copy",
        "vdisk",
    ])?;
    let allow = table.optional("allow", net::ranges)?;
    let is_open = |at: SocketAddr| !at.ip().to_canonical().is_loopback();
    let guard = |entry: &Entry, address| match address {
        Address::Tcp(at) if allow.is_none() && is_open(at) => Err(entry
            .fault(format!("{at} is not a loopback address, so the disk needs `allow`"))
            .help("say who may connect, as in allow = [\"10.0.0.0/24\"], or use 127.0.0.1")),
        address => Ok(address),
    };
    let nvme_tcp = |entry: &Entry| {
        let at = net::tcp_address(entry)?;
        guard(entry, Address::Tcp(at)).map(|_| at)
    };
    let uuid = |entry: &Entry| {
        let uuid = uuid::Uuid::try_parse(entry.string()?.trim()).ok().filter(|it| !it.is_nil());
        uuid.map(|it| it.as_u128()).ok_or_else(|| {
            entry.must_be("a UUID that is not all zeros").help("`uuidgen` makes one")
        })
    };
    let queues = |entry: &Entry| match entry.integer().map(u16::try_from) {
        Some(Ok(n @ 1..=MAX_QUEUES)) => Ok(n),
        _ => Err(entry.must_be(&format!("a number from 1 to {MAX_QUEUES}, without quotes"))),
    };
    let name = &table.name[..table.name.len().min(MAX_SERIAL_BYTES)];
    Ok(Disk {
        vhost_user: table.optional("vhost_user", |entry| home.socket(entry))?,
        vfio_user: table.optional("vfio_user", |entry| home.socket(entry))?,
        nbd: table.optional("nbd", |entry| guard(entry, net::address(entry, home)?))?,
        nvme_tcp: table.optional("nvme_tcp", nvme_tcp)?,
        uuid: table.optional("uuid", uuid)?,
        vdisk: table.optional("vdisk", |entry| home.socket(entry))?,
        allow: allow.unwrap_or_else(net::loopback),
        block_size: table.optional("block_size", |entry| entry.power_of_two(512..=4096))?,
        serial: table.optional("serial", serial)?.unwrap_or(name).to_owned(),
        queues: table.optional("queues", queues)?.unwrap_or(MAX_QUEUES),
        zero_copy: table.flag("zero_copy")?,
    })
}

fn serial<'a>(entry: &Entry<'a>) -> Result<&'a str, Fault> {
    let serial = entry.string()?;
    if serial.len() > MAX_SERIAL_BYTES || !serial.bytes().all(|b| matches!(b, b' '..=b'~')) {
        return Err(
            entry.must_be(&format!("at most {MAX_SERIAL_BYTES} printable ASCII characters"))
        );
    }
    Ok(serial)
}
