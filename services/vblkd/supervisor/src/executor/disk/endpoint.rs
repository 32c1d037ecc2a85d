//! A disk's sockets, and what their clients are told.

use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;

use anyhow::Context as _;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};
use serde_json::json;
use vblk_config::{Address, Disk};
use vblk_front::ForVmm;
use vblk_os::scheme::SUPPORTED;

use crate::socket_file::SocketFile;
use vblk_protocol::Endpoint;
use vblk_supervisor_core::Endpoints;

const IN_URI: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_');

/// A socket that the config asks for.
#[derive(Clone)]
pub struct Wanted {
    pub address: Address,
    pub endpoint: Endpoint,
    /// What a client is given to use it.
    usage: String,
}

impl Wanted {
    pub fn is(&self, other: &Self) -> bool {
        (&self.address, &self.endpoint) == (&other.address, &other.endpoint)
    }

    /// How to use it.
    pub fn announcement(&self, title: &str) -> String {
        let kind = match self.endpoint {
            Endpoint::ForVmm(ForVmm::VhostUser) => "QEMU, with shared guest RAM",
            Endpoint::ForVmm(ForVmm::VfioUser) => "QEMU as NVMe, with shared guest RAM",
            Endpoint::NvmeTcp => "NVMe/TCP",
            Endpoint::Vdisk => "a vdisk client",
            Endpoint::Nbd { .. } => "NBD",
        };
        format!("{title} for {kind}: {}", self.usage)
    }
}

/// One word for a shell.
pub fn quoted(word: &str) -> String {
    // The quoting crate would put every `=` and `,` in quotes.
    let bare = word.replace(['=', ','], "-");
    match shlex::try_quote(&bare) {
        Ok(quoted) if quoted != bare => shlex::try_quote(word).unwrap_or_default().into(),
        _ => word.to_owned(),
    }
}

/// QEMU's flags for a vhost-user socket.
pub fn qemu_vhost_user(disk: &str, socket: &str) -> [String; 4] {
    let socket = socket.replace(',', ",,");
    let chardev = format!("socket,id=vblk-{disk},path={socket},reconnect-ms=200");
    [
        "-chardev".into(),
        chardev,
        "-device".into(),
        format!("vhost-user-blk-pci,chardev=vblk-{disk}"),
    ]
}

/// QEMU's flags for a vfio-user socket.
pub fn qemu_vfio_user(socket: &str, bootindex: Option<u32>) -> [String; 2] {
    let mut device = json!({"driver": "vfio-user-pci", "socket": {"type": "unix", "path": socket}});
    bootindex.into_iter().for_each(|index| device["bootindex"] = index.into());
    ["-device".into(), device.to_string()]
}

/// The options of QEMU's `-drive` for one of our NBD URIs. QEMU decodes a URI's query twice, so
/// a socket's path is given apart.
pub fn qemu_nbd(disk: &str, uri: &str) -> String {
    let Some((_, socket)) = uri.split_once("?socket=") else { return format!("file={uri}") };
    let path = percent_encoding::percent_decode_str(socket).decode_utf8_lossy().replace(',', ",,");
    format!("file.driver=nbd,file.export={disk},file.server.type=unix,file.server.path={path}")
}

/// Returns the listener, and its name if it has one in the file system.
pub fn listen(address: &Address) -> anyhow::Result<(OwnedFd, Option<SocketFile>)> {
    let (listener, file) = match address {
        Address::Tcp(address) => {
            let listener = TcpListener::bind(address);
            (listener.with_context(|| format!("cannot listen on {address}"))?.into(), None)
        }
        Address::Unix(path) => {
            let (listener, file) = SocketFile::bind(path)?;
            (listener.into(), Some(file))
        }
    };
    if !vblk_keeper::has_room_for_an_endpoint(&listener) {
        return Err(std::io::Error::from(rustix::io::Errno::MFILE)).context(format!(
            "another endpoint would leave too few of the {} open files that `ulimit -Hn` allows",
            vblk_os::process::handle_limit()
        ));
    }
    Ok((listener, file))
}

/// Two addresses can keep each other from listening only if this is equal.
pub fn slot(address: &Address) -> Result<u16, &std::path::Path> {
    match address {
        Address::Tcp(address) => Ok(address.port()),
        Address::Unix(path) => Err(path),
    }
}

pub fn wanted(name: &str, disk: &Disk, uuid: u128) -> Vec<Wanted> {
    let mut all = Vec::new();
    let mut add = |address, endpoint, usage| all.push(Wanted { address, endpoint, usage });
    if let Some(path) = &disk.vdisk
        && !SUPPORTED
    {
        add(Address::Unix(path.clone()), Endpoint::Vdisk, path.display().to_string());
    }
    // With schemes, those for a VMM are not needed, and the same config still works.
    if let Some(path) = &disk.vhost_user
        && !SUPPORTED
    {
        let usage = qemu_vhost_user(name, &path.to_string_lossy()).map(|it| quoted(&it)).join(" ");
        add(Address::Unix(path.clone()), Endpoint::ForVmm(ForVmm::VhostUser), usage);
    }
    if let Some(path) = &disk.vfio_user
        && !SUPPORTED
    {
        let usage = qemu_vfio_user(&path.to_string_lossy(), None).map(|it| quoted(&it)).join(" ");
        add(Address::Unix(path.clone()), Endpoint::ForVmm(ForVmm::VfioUser), usage);
    }
    if let Some(address) = disk.nvme_tcp {
        let host =
            if address.ip().is_unspecified() { "HOST".into() } else { address.ip().to_string() };
        let usage = format!(
            "nvme connect -t tcp -a {host} -s {} -n {}",
            address.port(),
            vblk_front::nqn(uuid)
        );
        add(Address::Tcp(address), Endpoint::NvmeTcp, usage);
    }
    if let Some(address) = &disk.nbd {
        let (is_tcp, usage) = match address {
            Address::Tcp(address) => (true, format!("nbd://{address}/{name}")),
            Address::Unix(path) => (
                false,
                format!(
                    "nbd+unix:///{name}?socket={}",
                    percent_encode(path.as_os_str().as_bytes(), IN_URI)
                ),
            ),
        };
        add(address.clone(), Endpoint::Nbd { is_tcp }, usage);
    }
    all
}

/// What `status` shows of them.
pub fn describe<'a>(sockets: impl Iterator<Item = &'a Wanted>) -> Endpoints {
    let mut all = Endpoints::default();
    for Wanted { address, endpoint, usage } in sockets {
        let address = Some(match address {
            Address::Unix(path) => path.to_string_lossy().into(),
            Address::Tcp(address) => address.to_string(),
        });
        match endpoint {
            Endpoint::ForVmm(ForVmm::VhostUser) => all.vhost_user = address,
            Endpoint::ForVmm(ForVmm::VfioUser) => all.vfio_user = address,
            Endpoint::NvmeTcp => all.nvme_tcp = address,
            Endpoint::Vdisk => all.vdisk = address,
            Endpoint::Nbd { .. } => all.nbd = Some(usage.clone()),
        }
    }
    all
}
