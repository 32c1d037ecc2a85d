//! The keys of a disk.

use std::net::SocketAddr;

use crate::error::Fault;
use crate::graph::{Address, Disk};
use crate::net;
use crate::paths::Home;
use crate::table::{Entry, Table};

const MAX_QUEUES: u16 = 256;
/// The size of virtio-blk's device ID (virtio 1.2, 5.2.6).
const MAX_SERIAL_BYTES: usize = 20;

/// How a key's value is written in TOML.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ValueType {
    /// A string. A size may be one, too.
    Text,
    Number,
    Flag,
    /// Strings.
    List,
}

/// The keys of a `[disk.NAME]`.
pub const DISK_KEYS: [(&str, ValueType); 18] = [
    ("on", ValueType::List),
    ("vhost_user", ValueType::Text),
    ("vfio_user", ValueType::Text),
    ("nbd", ValueType::Text),
    ("nvme_tcp", ValueType::Text),
    ("allow", ValueType::List),
    ("read_only", ValueType::Flag),
    ("shared", ValueType::Flag),
    ("block_size", ValueType::Text),
    ("serial", ValueType::Text),
    ("uuid", ValueType::Text),
    ("queues", ValueType::Number),
    ("zero_copy", ValueType::Flag),
    ("vdisk", ValueType::Text),
    ("iops", ValueType::Number),
    ("bandwidth", ValueType::Text),
    ("weight", ValueType::Number),
    ("classifier", ValueType::Text),
];

pub(crate) fn disk(table: &Table, home: &Home) -> Result<Disk, Fault> {
    table.only(&DISK_KEYS.map(|(key, _)| key))?;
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

    Ok(Disk {
        vhost_user: table.optional("vhost_user", |entry| home.socket(entry))?,
        vfio_user: table.optional("vfio_user", |entry| home.socket(entry))?,
        nbd: table.optional("nbd", |entry| guard(entry, net::address(entry, home)?))?,
        nvme_tcp: table.optional("nvme_tcp", nvme_tcp)?,
        uuid: table.optional("uuid", uuid)?,
        vdisk: table.optional("vdisk", |entry| home.socket(entry))?,
        own_user_only: allow.is_none(),
        shared: table.flag("shared")?,
        allow: allow.unwrap_or_else(net::loopback),
        block_size: table.optional("block_size", |entry| entry.power_of_two(512..=4096))?,
        serial: table.optional("serial", serial)?.map(String::from),
        queues: table
            .optional("queues", |entry| entry.number(1..=MAX_QUEUES))?
            .unwrap_or(MAX_QUEUES),
        zero_copy: table.flag("zero_copy")?,
        iops: table.optional("iops", |entry| entry.number(1..=1_000_000_000))?,
        bandwidth: table.optional("bandwidth", Entry::rate)?,
        weight: table.optional("weight", |entry| entry.number(1..=10_000))?,
        classifier: table.optional("classifier", |entry| home.path(entry))?,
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
