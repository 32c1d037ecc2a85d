//! Opens a disk's sockets and hands them to the router. They stay open here, so clients find
//! them while a router restarts.

use std::net::TcpListener;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;

use anyhow::{Context as _, ensure};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};
use serde_json::json;
use uuid::Uuid;
use vblk_config::{Address, Disk};
use vblk_front::ForVmm;
use vblk_function::Geometry;
use vblk_os::scheme::SUPPORTED;
use vblk_router::Edge;

use super::{Phase, Supervisor, grant, say};
use crate::protocol::{Endpoint, Order};
use crate::socket_file::SocketFile;

const IN_URI: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_');

pub struct Listener {
    handle: OwnedFd,
    endpoint: Endpoint,
    /// What a client is given to use it.
    pub usage: String,
    _file: Option<SocketFile>,
}

/// One word for a shell.
pub fn quoted(word: &str) -> String {
    shlex::try_quote(word).map_or_else(|_| word.to_owned(), Into::into)
}

fn listen(address: &Address, endpoint: Endpoint, usage: String) -> anyhow::Result<Listener> {
    let (handle, file) = match address {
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
    Ok(Listener { handle, endpoint, usage, _file: file })
}

fn listeners(name: &str, disk: &Disk, uuid: u128) -> anyhow::Result<Vec<Listener>> {
    let mut all = Vec::new();
    if let Some(path) = &disk.vdisk
        && !SUPPORTED
    {
        all.push(listen(
            &Address::Unix(path.clone()),
            Endpoint::Vdisk,
            path.display().to_string(),
        )?);
    }
    // With schemes, those for a VMM are not needed, and the same config still works.
    if let Some(path) = &disk.vhost_user
        && !SUPPORTED
    {
        let socket = path.to_string_lossy().replace(',', ",,");
        let chardev = format!("socket,id=vblk-{name},path={socket},reconnect-ms=200");
        // The quoting crate would put every `=` and `,` in quotes.
        let chardev = if quoted(&socket) == socket { chardev } else { quoted(&chardev) };
        let usage = format!("-chardev {chardev} -device vhost-user-blk-pci,chardev=vblk-{name}");
        all.push(listen(&Address::Unix(path.clone()), Endpoint::ForVmm(ForVmm::VhostUser), usage)?);
    }
    if let Some(path) = &disk.vfio_user
        && !SUPPORTED
    {
        let socket = json!({"type": "unix", "path": path.to_string_lossy()});
        let usage = format!(
            "-device {}",
            quoted(&json!({"driver": "vfio-user-pci", "socket": socket}).to_string())
        );
        all.push(listen(&Address::Unix(path.clone()), Endpoint::ForVmm(ForVmm::VfioUser), usage)?);
    }
    if let Some(address) = disk.nvme_tcp {
        let host =
            if address.ip().is_unspecified() { "HOST".into() } else { address.ip().to_string() };
        let usage = format!(
            "nvme connect -t tcp -a {host} -s {} -n {}",
            address.port(),
            vblk_front::nqn(uuid)
        );
        all.push(listen(
            &Address::Tcp(address),
            Endpoint::NvmeTcp { allow: disk.allow.clone() },
            usage,
        )?);
    }
    if let Some(address) = &disk.nbd {
        let (allow, usage) = match address {
            Address::Tcp(address) => (Some(disk.allow.clone()), format!("nbd://{address}/{name}")),
            Address::Unix(path) => (
                None,
                format!(
                    "nbd+unix:///{name}?socket={}",
                    percent_encode(path.as_os_str().as_bytes(), IN_URI)
                ),
            ),
        };
        all.push(listen(address, Endpoint::Nbd { allow }, usage)?);
    }
    Ok(all)
}

impl Supervisor {
    fn shape(&self, node: usize, disk: &Disk) -> anyhow::Result<(Geometry, Edge)> {
        let (below, edge) = (self.only_geometry(node)?, self.config.nodes[node].on[0]);
        let block_size = disk.block_size.unwrap_or(below.block_size);
        ensure!(
            block_size >= below.block_size,
            "block_size = {block_size} is less than the {}-byte blocks of {}",
            below.block_size,
            self.config.edge_name(edge)
        );
        let size = below.size - below.size % u64::from(block_size);
        ensure!(size > 0, "{} is smaller than one block", self.config.edge_name(edge));
        let geometry =
            Geometry { size, block_size, granularity: below.granularity.max(block_size), ..below };
        Ok((geometry, grant(edge, geometry)))
    }

    /// A host takes two namespaces with one UUID for two paths to one disk, so the name is not enough.
    fn uuid_of(&self, name: &str) -> u128 {
        const VBLK: Uuid = Uuid::from_u128(0x5d0c_8f0e_6b1a_4c57_9a43_7662_6c6b_0001);
        let ids = ["/etc/machine-id", "/etc/hostname"]
            .map(|path| std::fs::read(path).unwrap_or_default());
        let config = self.config.path.canonicalize().unwrap_or_else(|_| self.config.path.clone());
        let machine = ids.iter().find(|id| !id.is_empty()).map_or(&[][..], |id| id.trim_ascii());
        Uuid::new_v5(&VBLK, &[machine, config.as_os_str().as_bytes(), name.as_bytes()].join(&0))
            .as_u128()
    }

    pub(super) fn start_disk(&mut self, node: usize, config: &Disk) -> anyhow::Result<()> {
        let (Geometry { size, block_size, granularity, read_only, unmaps, .. }, edge) =
            self.shape(node, config)?;
        let name = self.config.nodes[node].name.clone();
        let uuid = config.uuid.unwrap_or_else(|| self.uuid_of(&name));
        let mut sockets = std::mem::take(&mut self.nodes[node].listeners);
        if sockets.is_empty() {
            sockets = listeners(&name, config, uuid)?;
        }
        let (serial, queues, zero_copy) = (config.serial.clone(), config.queues, config.zero_copy);
        let disk = vblk_front::Disk {
            name,
            size,
            block_size,
            granularity,
            read_only,
            serial,
            uuid,
            queues,
            zero_copy,
            unmaps,
        };
        let (endpoints, handles): (_, Vec<_>) =
            sockets.iter().map(|it| (it.endpoint.clone(), it.handle.as_fd())).unzip();
        self.tell_router(node, &Order::OpenDisk { node, edge, disk, endpoints }, &handles);
        let state = &mut self.nodes[node];
        (state.phase, state.size, state.listeners) = (Phase::Starting, Some(size), sockets);
        Ok(())
    }

    pub(super) fn disk_opened(&mut self, node: usize) {
        let name = &self.config.nodes[node].name;
        let paths: Vec<_> =
            self.job.schemes().iter().map(|it| format!("/scheme/{it}/{name}")).collect();
        let (title, state) = (self.title(node), &mut self.nodes[node]);
        if state.phase == Phase::Starting {
            state.phase = Phase::Up;
        }
        if state.exports.replace(Vec::new()).is_none() {
            if !paths.is_empty() {
                say(&format!("{title}: {}", paths.join(" and ")));
            }
            for Listener { endpoint, usage, .. } in &state.listeners {
                let kind = match endpoint {
                    Endpoint::ForVmm(ForVmm::VhostUser) => "QEMU, with shared guest RAM",
                    Endpoint::ForVmm(ForVmm::VfioUser) => "QEMU as NVMe, with shared guest RAM",
                    Endpoint::NvmeTcp { .. } => "NVMe/TCP",
                    Endpoint::Vdisk => "a vdisk client",
                    Endpoint::Nbd { .. } => "NBD",
                };
                say(&format!("{title} for {kind}: {usage}"));
            }
        }
    }

    pub(super) fn close_disk(&mut self, node: usize, config: &Disk) -> Phase {
        self.nodes[node].listeners.clear();
        match self.shape(node, config) {
            Ok((_, edge)) => {
                self.tell_router(node, &Order::CloseDisk { node, edge }, &[]);
                Phase::Stopping
            }
            Err(error) => {
                self.stopped(node, Err(format!("it cannot be flushed: {error}")));
                Phase::Stopped
            }
        }
    }
}
