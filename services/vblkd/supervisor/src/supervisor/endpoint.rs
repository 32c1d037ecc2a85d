//! A disk's sockets, and what their clients are told. They stay open here, so clients find them
//! while a router restarts.

mod loopback;

use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::Context as _;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};
use serde::{Deserialize, Serialize};
use serde_json::json;
use vblk_config::{Address, Disk, Kind};
use vblk_front::ForVmm;
use vblk_os::scheme::SUPPORTED;

use super::Supervisor;
use crate::socket_file::SocketFile;
use vblk_protocol::Endpoint;

const IN_URI: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_');

/// Where a disk is served now. `nbd` is a URI.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Endpoints {
    pub vhost_user: Option<String>,
    pub vfio_user: Option<String>,
    pub nbd: Option<String>,
    pub nvme_tcp: Option<String>,
    pub vdisk: Option<String>,
}

/// A socket that the config asks for.
pub struct Wanted {
    address: Address,
    pub endpoint: Endpoint,
    /// What a client is given to use it.
    usage: String,
}

pub struct Listener {
    /// The router's name for it.
    pub number: u64,
    pub wanted: Wanted,
    pub handle: OwnedFd,
    _file: Option<SocketFile>,
    announced: bool,
    pub keeper: Option<vblk_keeper::Keeper>,
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.keeper.iter().for_each(|keeper| keeper.close(self.number));
    }
}

impl Wanted {
    fn is(&self, other: &Self) -> bool {
        (&self.address, &self.endpoint) == (&other.address, &other.endpoint)
    }
}

impl Listener {
    pub fn path(&self) -> Option<&Path> {
        let Address::Unix(path) = &self.wanted.address else { return None };
        Some(path)
    }

    /// How to use it, unless that has been said.
    pub fn announcement(&mut self, title: &str) -> Option<String> {
        let kind = match self.wanted.endpoint {
            Endpoint::ForVmm(ForVmm::VhostUser) => "QEMU, with shared guest RAM",
            Endpoint::ForVmm(ForVmm::VfioUser) => "QEMU as NVMe, with shared guest RAM",
            Endpoint::NvmeTcp => "NVMe/TCP",
            Endpoint::Vdisk => "a vdisk client",
            Endpoint::Nbd { .. } => "NBD",
        };
        let is_new = !std::mem::replace(&mut self.announced, true);
        is_new.then(|| format!("{title} for {kind}: {}", self.wanted.usage))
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

fn listen(wanted: Wanted, number: u64) -> anyhow::Result<Listener> {
    let (handle, file) = match &wanted.address {
        Address::Tcp(address) => (
            TcpListener::bind(address)
                .with_context(|| format!("cannot listen on {address}"))?
                .into(),
            None,
        ),
        Address::Unix(path) => {
            let (listener, file) = SocketFile::bind(path)?;
            (listener.into(), Some(file))
        }
    };
    Ok(Listener { number, wanted, handle, _file: file, announced: false, keeper: None })
}

fn endpoints(name: &str, disk: &Disk, uuid: u128) -> Vec<Wanted> {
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

impl Supervisor {
    /// Tries the addresses that are not ours yet.
    pub(super) fn check_endpoints(&self, name: &str, disk: &Disk) -> anyhow::Result<()> {
        let ours =
            || self.nodes.iter().flat_map(|node| &node.listeners).map(|it| &it.wanted.address);
        let may_be_ours = |new: &Address| {
            ours().any(|old| match (old, new) {
                (Address::Tcp(old), Address::Tcp(new)) => old.port() == new.port(),
                _ => old == new,
            })
        };
        endpoints(name, disk, 0)
            .into_iter()
            .filter(|it| !may_be_ours(&it.address))
            .try_for_each(|it| listen(it, 0).map(drop))
    }

    pub(super) fn unwanted_endpoints(&self, node: usize, disk: &Disk) -> Vec<u64> {
        let wanted = endpoints("", disk, 0);
        let unwanted = self.nodes[node]
            .listeners
            .iter()
            .filter(|old| !wanted.iter().any(|new| new.is(&old.wanted)));
        unwanted.map(|it| it.number).collect()
    }

    pub(super) fn open_endpoints(&mut self, node: usize, config: &Disk) -> anyhow::Result<()> {
        let name = self.config.nodes[node].name.clone();
        for wanted in endpoints(&name, config, self.disk_uuid(node, config)) {
            if !self.nodes[node].listeners.iter().any(|old| old.wanted.is(&wanted)) {
                self.serials += 1;
                self.nodes[node].listeners.push(listen(wanted, self.serials)?);
            }
        }
        Ok(())
    }

    pub(super) fn endpoints_of(&self, node: usize) -> Option<Endpoints> {
        let Kind::Disk(_) = self.config.nodes[node].kind else { return None };
        let mut all = Endpoints::default();
        for Wanted { address, endpoint, usage } in
            self.nodes[node].listeners.iter().map(|it| &it.wanted)
        {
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
        Some(all)
    }
}
