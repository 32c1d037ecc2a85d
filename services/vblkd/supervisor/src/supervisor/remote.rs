//! A disk that something else serves. Its driver cannot connect to anything: it asks us for
//! sockets, and so reaches only its own server. When that returns, the mirrors above are healed.

use std::io::{self, ErrorKind};
use std::net::{TcpStream, ToSocketAddrs};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use anyhow::{Context as _, bail, ensure};
use rustix::net::sockopt;
use vblk_config::{Edge, Kind, Place, Remote, Target};
use vblk_function::control::{DriverOrder, Making};
use vblk_function::{Geometry, Health, Offer};
use vblk_os::scheme;
use vblk_remote::{KEEP_BYTES, NvmeTcp, Protocol, Rbd, Settings, Start};

use super::{Event, Phase, Supervisor, above};
use vblk_protocol::Seat;

#[derive(Default)]
pub struct State {
    /// The sockets that writes may have been sent on. A successor has to see them closed.
    used: Vec<OwnedFd>,
    /// Those that the driver was given last, until it says that it uses them.
    trying: Vec<OwnedFd>,
    /// The process that waits for sockets.
    dialing: Option<u64>,
    /// For a mirror above remotes.
    pub mirror: super::mirror::State,
    /// Its process fails requests after the timeout.
    gives_up: bool,
}

/// With `gives_up`, the mirror above goes on without the server after `timeout`.
fn connect(place: &Place, timeout: Duration, gives_up: bool) -> io::Result<OwnedFd> {
    let socket: OwnedFd = match place {
        Place::Unix(path) => UnixStream::connect(path)?.into(),
        Place::Tcp(host, port) => {
            let mut result = Err(ErrorKind::NotFound.into());
            for address in (&**host, *port).to_socket_addrs()? {
                result =
                    result.or_else(|_: io::Error| TcpStream::connect_timeout(&address, timeout));
            }
            let stream = result?;
            stream.set_nodelay(true)?;
            // What has not been sent when the last holder closes it, or is killed, must never be.
            sockopt::set_socket_linger(&stream, Some(Duration::ZERO))?;
            // Nor may a write arrive when a link is mended, after another host has taken over.
            if gives_up {
                vblk_os::socket::limit_retransmission(&stream, 2 * timeout)?;
            }
            stream.into()
        }
    };
    vblk_os::socket::set_nonblocking(&socket)?;
    Ok(socket)
}

impl Supervisor {
    /// Whether a mirror above can do without this node.
    pub(super) fn is_dispensable(&self, node: usize) -> bool {
        let nodes = &self.config.nodes;
        matches!(nodes[node].kind, Kind::Remote(_))
            && above(&self.config, node)
                .into_iter()
                .any(|it| nodes[it].kind.has_copies() && nodes[it].on.len() > 1)
    }

    /// Whether this is a remote whose requests, a last flush too, wait for a server that is away.
    pub(super) fn waits_for_its_server(&self, node: usize) -> bool {
        let state = &self.nodes[node];
        matches!(self.config.nodes[node].kind, Kind::Remote(_))
            && state.phase == Phase::Up
            && state.health.0 != Health::Ok
            && !state.remote.gives_up
            && !self.is_taken_over(node)
    }

    /// Whether this is a remote whose driver has found that another stack writes the disk.
    pub(super) fn is_taken_over(&self, node: usize) -> bool {
        matches!(self.config.nodes[node].kind, Kind::Remote(_))
            && self.nodes[node].health.1 == vblk_remote::TAKEN_OVER
    }

    /// For each of a node's children, whether any of it is on the network.
    pub(super) fn far_children(&self, node: usize) -> Vec<bool> {
        let nodes = &self.config.nodes;
        let is_on_the_network = |node: usize| matches!(&nodes[node].kind, Kind::Remote(it) if !matches!(it.target, Target::Scheme(_)));
        let is_far = |edge: &Edge| self.all_below(edge).into_iter().any(is_on_the_network);
        nodes[node].on.iter().map(is_far).collect()
    }

    pub(super) fn start_remote(
        &mut self,
        node: usize,
        remote: &Remote,
        now: Instant,
    ) -> anyhow::Result<()> {
        let (writes, fresh) = (self.config.nodes[node].writes, self.making(node) == Making::Always);
        let settings = Settings {
            timeout: remote.timeout,
            gives_up: self.is_dispensable(node),
            writes,
            fresh,
            needs_flush: remote.needs_flush,
            is_leg: above(&self.config, node)
                .into_iter()
                .any(|it| self.config.nodes[it].kind.has_copies()),
            is_raw: !crate::record::has_header(&self.config, node),
        };
        self.nodes[node].remote.gives_up = settings.gives_up;
        let protocol = match &remote.target {
            Target::Nbd { export, .. } => Protocol::Nbd { export: export.clone() },
            Target::NvmeTcp { subsystem, namespace, host, digests, .. } => {
                let id = self.uuid_of(&self.config.nodes[node].name);
                let (subsystem, host) =
                    (subsystem.clone(), host.clone().unwrap_or_else(|| vblk_front::nqn(id)));
                Protocol::NvmeTcp(NvmeTcp {
                    subsystem,
                    namespace: *namespace,
                    host,
                    host_id: id.to_be_bytes(),
                    digests: *digests,
                })
            }
            Target::Rbd { pool, namespace, image, id, conf, keyring } => {
                let conf = conf.clone().or_else(|| std::env::var_os("CEPH_CONF").map(Into::into));
                let target = Rbd {
                    pool: pool.clone(),
                    namespace: namespace.clone(),
                    image: image.clone(),
                    user: id.clone().unwrap_or_else(|| "admin".into()),
                    conf: std::path::absolute(
                        conf.unwrap_or_else(|| "/etc/ceph/ceph.conf".into()),
                    )?,
                    keyring: keyring.clone(),
                    // Machines that were cloned from one image differ only in their boot.
                    node: (self.uuid_of(&self.config.nodes[node].name) ^ self.boot).to_be_bytes(),
                };
                let keep = self.nodes[node].function.keep(KEEP_BYTES)?;
                return self.spawn_remote(node, &Start::Ceph(target, settings), &keep);
            }
            Target::Scheme(path) => {
                let writes = self.is_written(Edge { node, export: 0 });
                let (disk, size, block_size) = match scheme::open_disk(path, writes) {
                    // A predecessor's last call holds it, which is what fences that call.
                    Err(error) if error.kind() == ErrorKind::WouldBlock => {
                        return self.wait_for_holder(node, now, &remote.url);
                    }
                    other => other.with_context(|| format!("{} cannot be opened", remote.url))?,
                };
                let geometry = Geometry {
                    size,
                    block_size,
                    granularity: 4096,
                    read_only: !writes,
                    unmaps: false,
                    fresh,
                };
                return self.spawn_remote(
                    node,
                    &Start::Scheme(Offer::of_a_driver(vec![Ok(geometry)])),
                    &disk,
                );
            }
        };
        let keep = self.nodes[node].function.keep(KEEP_BYTES)?;
        self.spawn_remote(node, &Start::Network(protocol, settings), &keep)
    }

    fn spawn_remote(&mut self, node: usize, start: &Start, last: &impl AsFd) -> anyhow::Result<()> {
        let (serial, link) = self.spawn(node, "remote")?;
        // On a scheme it waits inside each call, for as long as that disk takes.
        let ring =
            self.new_ring(node, Seat { serial, ring: 0 }, !matches!(start, Start::Scheme(_)))?;
        // A predecessor may have begun to use these, and died before we heard of it.
        let state = &mut self.nodes[node].remote;
        state.used.append(&mut state.trying);
        state.used.drain(..state.used.len().saturating_sub(16));
        let handles = ring
            .iter()
            .map(AsFd::as_fd)
            .chain([last.as_fd()])
            .chain(state.used.iter().map(AsFd::as_fd));
        // If it is dead already, its listener says so.
        let _ = link.send(start, &handles.collect::<Vec<_>>());
        Ok(())
    }

    pub(super) fn dial(&mut self, node: usize, serial: u64) -> anyhow::Result<()> {
        let Kind::Remote(Remote { target, timeout, .. }) = self.config.nodes[node].kind.clone()
        else {
            bail!("it has no server")
        };
        let (place, count) = match target {
            Target::Nbd { place, .. } => (place, 1),
            Target::NvmeTcp { place, .. } => (place, 2),
            _ => bail!("it needs no socket"),
        };
        let (state, events) = (&mut self.nodes[node].remote, self.events.clone());
        ensure!(state.dialing.replace(serial) != Some(serial), "it spoke out of turn");
        state.trying.clear();
        let gives_up = state.gives_up;
        std::thread::Builder::new().spawn(move || {
            let sockets: io::Result<_> =
                (0..count).map(|_| connect(&place, timeout, gives_up)).collect();
            let result = sockets.map_err(|error| format!("cannot connect to {place}: {error}"));
            events.send(Event::Dialed { node, serial, result }).ok()
        })?;
        Ok(())
    }

    pub(super) fn dialed(
        &mut self,
        node: usize,
        serial: u64,
        result: Result<Vec<OwnedFd>, String>,
    ) {
        let state = &mut self.nodes[node];
        let Some(link) = state.function.link(serial) else { return };
        let order = DriverOrder::Dialed(result.as_ref().map(drop).map_err(Clone::clone));
        (state.remote.dialing, state.remote.trying) = (None, result.unwrap_or_default());
        if link
            .send(&order, &state.remote.trying.iter().map(AsFd::as_fd).collect::<Vec<_>>())
            .is_err()
        {
            self.function_died(node, Some("it takes no orders"));
        }
    }

    pub(super) fn forget_old_sockets(&mut self, node: usize) {
        let state = &mut self.nodes[node].remote;
        state.used = std::mem::take(&mut state.trying);
    }

    /// It has never reached its server. It counts as failed, while its process keeps trying.
    pub(super) fn remote_is_away(&mut self, node: usize, reason: String) {
        if self.nodes[node].phase == Phase::Starting {
            log::error!("{}: {reason}", self.title(node));
            self.gives_up_reload(node, &reason);
        }
        self.nodes[node].phase = Phase::Failed(reason);
    }

    pub(super) fn remote_has_returned(&mut self, node: usize) {
        for index in above(&self.config, node).into_iter().filter(|it| self.order.contains(it)) {
            let state = &mut self.nodes[index];
            state.remote.mirror.may_heal = self.config.nodes[index].kind.has_copies();
            // A mirror that was started again without its only good leg has lost nothing.
            if (state.exports.is_none() || state.remote.mirror.may_heal)
                && matches!(state.phase, Phase::Failed(_))
            {
                state.try_again();
            }
        }
    }
}
