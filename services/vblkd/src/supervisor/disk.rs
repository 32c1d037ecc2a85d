//! Opens a disk's sockets and hands them to the router. They stay open here, so clients find
//! them while a router restarts.

use std::net::TcpListener;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::time::UNIX_EPOCH;

use anyhow::{Context as _, anyhow, ensure};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};
use serde_json::json;
use uuid::Uuid;
use vblk_config::{Address, Disk, Kind};
use vblk_front::ForVmm;
use vblk_function::Geometry;
use vblk_os::scheme::SUPPORTED;
use vblk_router::Edge;

use super::{Phase, Supervisor, grant, share};
use crate::protocol::{Endpoint, Order};
use crate::socket_file::SocketFile;

const IN_URI: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_');

/// A socket that the config asks for.
struct Wanted {
    address: Address,
    endpoint: Endpoint,
    /// What a client is given to use it.
    usage: String,
}

pub struct Listener {
    /// The router's name for it.
    number: u64,
    wanted: Wanted,
    handle: OwnedFd,
    _file: Option<SocketFile>,
    announced: bool,
}

impl Wanted {
    fn is(&self, other: &Self) -> bool {
        (&self.address, &self.endpoint) == (&other.address, &other.endpoint)
    }
}

/// One word for a shell.
pub fn quoted(word: &str) -> String {
    shlex::try_quote(word).map_or_else(|_| word.to_owned(), Into::into)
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
    Ok(Listener { number, wanted, handle, _file: file, announced: false })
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
        let socket = path.to_string_lossy().replace(',', ",,");
        let chardev = format!("socket,id=vblk-{name},path={socket},reconnect-ms=200");
        // The quoting crate would put every `=` and `,` in quotes.
        let chardev = if quoted(&socket) == socket { chardev } else { quoted(&chardev) };
        let usage = format!("-chardev {chardev} -device vhost-user-blk-pci,chardev=vblk-{name}");
        add(Address::Unix(path.clone()), Endpoint::ForVmm(ForVmm::VhostUser), usage);
    }
    if let Some(path) = &disk.vfio_user
        && !SUPPORTED
    {
        let socket = json!({"type": "unix", "path": path.to_string_lossy()});
        let usage = format!(
            "-device {}",
            quoted(&json!({"driver": "vfio-user-pci", "socket": socket}).to_string())
        );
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
    /// A disk on several nodes needs all of them to open, and then goes on with any.
    fn shape(&self, node: usize, disk: &Disk) -> anyhow::Result<(Geometry, Vec<Option<Edge>>)> {
        let on = &self.config.nodes[node].on;
        let is_there = |edge: &&vblk_config::Edge| self.geometry(node, **edge).is_ok();
        if let Some(last) = self.nodes[node].shape
            && (1..on.len()).contains(&on.iter().filter(is_there).count())
        {
            return Ok((
                last,
                on.iter().map(|it| Some(grant(*it, self.geometry(node, *it).ok()?))).collect(),
            ));
        }
        let below = self.only_geometry(node)?;
        let (mut nodes, mut block_size) = (Vec::new(), disk.block_size.unwrap_or(0));
        for &edge in on {
            let name = self.config.edge_name(edge);
            let child = self
                .geometry(node, edge)
                .map_err(|why| anyhow!("{name} is not available: {why}"))?;
            ensure!(
                disk.block_size.is_none() || block_size >= child.block_size,
                "block_size = {block_size} is less than the {}-byte blocks of {name}",
                child.block_size
            );
            block_size = block_size.max(child.block_size);
            nodes.push(Some(grant(edge, child)));
        }
        let size = below.size - below.size % u64::from(block_size);
        ensure!(size > 0, "{} is smaller than one block", self.config.edge_name(on[0]));
        let geometry =
            Geometry { size, block_size, granularity: below.granularity.max(block_size), ..below };
        Ok((geometry, nodes))
    }

    /// A host takes two namespaces with one UUID for two paths to one disk, so the name is not enough.
    pub(super) fn uuid_of(&self, name: &str) -> u128 {
        const VBLK: Uuid = Uuid::from_u128(0x5d0c_8f0e_6b1a_4c57_9a43_7662_6c6b_0001);
        let ids = ["/etc/machine-id", "/etc/hostname"]
            .map(|path| std::fs::read(path).unwrap_or_default());
        let config = self.config.path.canonicalize().unwrap_or_else(|_| self.config.path.clone());
        let machine = ids.iter().find(|id| !id.is_empty()).map_or(&[][..], |id| id.trim_ascii());
        Uuid::new_v5(&VBLK, &[machine, config.as_os_str().as_bytes(), name.as_bytes()].join(&0))
            .as_u128()
    }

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

    pub(super) fn close_unwanted_endpoints(&mut self, node: usize) {
        let Kind::Disk(disk) = self.config.nodes[node].kind.clone() else { return };
        let (unwanted, state) = (self.unwanted_endpoints(node, &disk), &mut self.nodes[node]);
        state.listeners.retain(|it| !unwanted.contains(&it.number));
        if !unwanted.is_empty()
            && state.phase == Phase::Up
            && let Err(error) = self.serve_disk(node, &disk)
        {
            log::warn!("{}: {error:#}", self.title(node));
        }
    }

    /// Opens a disk, or brings one that is open up to date.
    pub(super) fn start_disk(&mut self, node: usize, config: &Disk) -> anyhow::Result<()> {
        self.shape(node, config)?;
        if self.choose_classifier(node)? && self.reload.is_none() {
            self.save_classifier(node);
        }
        let name = self.config.nodes[node].name.clone();
        for wanted in endpoints(&name, config, config.uuid.unwrap_or_else(|| self.uuid_of(&name))) {
            if !self.nodes[node].listeners.iter().any(|old| old.wanted.is(&wanted)) {
                self.serials += 1;
                self.nodes[node].listeners.push(listen(wanted, self.serials)?);
            }
        }
        self.serve_disk(node, config)
    }

    fn serve_disk(&mut self, node: usize, config: &Disk) -> anyhow::Result<()> {
        let (geometry, nodes) = self.shape(node, config)?;
        let (edge, mut share) =
            (grant(self.config.nodes[node].on[0], geometry), share::of(&self.config, node));
        share.writes_zeros = share.weight.is_some() && !geometry.unmaps;
        self.tell_router(node, &Order::SetDisk { node, edge, nodes, share }, &[]);
        self.send_classifier(node);
        let Geometry { size, block_size, granularity, read_only, unmaps, .. } = geometry;
        let name = self.config.nodes[node].name.clone();
        let uuid = config.uuid.unwrap_or_else(|| self.uuid_of(&name));
        let sockets = std::mem::take(&mut self.nodes[node].listeners);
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
        let (endpoints, handles): (_, Vec<_>) = sockets
            .iter()
            .map(|it| ((it.number, it.wanted.endpoint.clone()), it.handle.as_fd()))
            .unzip();
        self.tell_router(
            node,
            &Order::OpenDisk { node, disk, endpoints, allow: config.allow.clone() },
            &handles,
        );
        let state = &mut self.nodes[node];
        (state.phase, state.size, state.listeners) = (Phase::Starting, Some(size), sockets);
        state.shape = Some(geometry);
        if state.counted_since.is_none() {
            // One that replaces another within a second must still be told from it.
            let earliest = self.last_counted + u64::from(self.reload.is_some());
            self.last_counted = UNIX_EPOCH.elapsed().map_or(0, |it| it.as_secs()).max(earliest);
            state.counted_since = Some(self.last_counted);
        }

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
        let mut lines = Vec::new();
        if state.exports.replace(Vec::new()).is_none() && !paths.is_empty() {
            lines.push(format!("{title}: {}", paths.join(" and ")));
        }
        for Listener { wanted: Wanted { endpoint, usage, .. }, announced, .. } in
            &mut state.listeners
        {
            if !std::mem::replace(announced, true) {
                let kind = match endpoint {
                    Endpoint::ForVmm(ForVmm::VhostUser) => "QEMU, with shared guest RAM",
                    Endpoint::ForVmm(ForVmm::VfioUser) => "QEMU as NVMe, with shared guest RAM",
                    Endpoint::NvmeTcp => "NVMe/TCP",
                    Endpoint::Vdisk => "a vdisk client",
                    Endpoint::Nbd { .. } => "NBD",
                };
                lines.push(format!("{title} for {kind}: {usage}"));
            }
        }
        lines.into_iter().for_each(|line| self.say(line));
    }

    /// Its counts end with it, and whoever bills by them needs the last ones.
    pub(super) fn log_usage(&self, node: usize) {
        let usage = self.counters.1.usage(node, self.nodes[node].counted_since.unwrap_or(0));
        if [usage.read, usage.write, usage.flush, usage.zero].iter().any(|it| it.requests > 0) {
            log::info!("{} has closed, with the usage {}", self.title(node), json!(usage));
        }
    }

    pub(super) fn close_disk(&mut self, node: usize, config: &Disk) -> Phase {
        self.nodes[node].listeners.clear();
        match self.shape(node, config) {
            Ok(_) => {
                self.tell_router(node, &Order::CloseDisk { node }, &[]);
                Phase::Stopping
            }
            Err(error) => {
                self.stopped(node, Err(format!("it cannot be flushed: {error}")));
                Phase::Stopped
            }
        }
    }
}
