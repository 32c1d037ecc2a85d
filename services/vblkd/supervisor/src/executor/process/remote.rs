//! A disk that something else serves. Its driver cannot connect to anything: it asks us for
//! sockets, and so reaches only its own server.

use std::io::{self, ErrorKind};
use std::net::{TcpStream, ToSocketAddrs};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::sockopt;
use vblk_config::{Place, Remote, Target};
use vblk_function::control::DriverOrder;
use vblk_remote::{NvmeTcp, Protocol, Rbd, Settings, Start};
use vblk_supervisor_core::{Generation, RemoteTerms};

use crate::executor::child::Shared;
use crate::executor::handle::Address;
use crate::executor::threads;

/// How many of its predecessors' sockets a driver is given.
const MAX_USED: usize = 16;

#[derive(Default)]
pub struct Sockets {
    /// What the present process goes by.
    server: Option<(Remote, RemoteTerms)>,
    /// The sockets that writes may have been sent on. A successor has to see them closed.
    used: Vec<Shared>,
    /// Those that the driver was given last, until it says that it uses them.
    trying: Vec<Shared>,
    /// The process that waits for sockets.
    dialing: Option<Generation>,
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
            // On Redox `connect` returns before the server has answered, and until then a read
            // finds the end of the stream.
            let (mut waits, timeout_spec) =
                ([PollFd::new(&stream, PollFlags::OUT)], timeout.try_into().ok());
            if rustix::io::retry_on_intr(|| poll(&mut waits, timeout_spec.as_ref()))? == 0 {
                return Err(ErrorKind::TimedOut.into());
            }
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

fn settings(remote: &Remote, terms: RemoteTerms) -> Settings {
    Settings {
        timeout: remote.timeout,
        gives_up: terms.gives_up,
        writes: terms.may_write,
        fresh: terms.is_formatted,
        needs_flush: remote.needs_flush,
        is_leg: terms.is_leg,
        is_raw: terms.is_raw,
    }
}

/// The first message to the driver of a disk on the network.
pub fn start(remote: &Remote, terms: RemoteTerms, boot: u128) -> io::Result<Start> {
    let settings = settings(remote, terms);
    Ok(match remote.target.clone() {
        Target::Nbd { export, .. } => Start::Network(Protocol::Nbd { export }, settings),
        Target::NvmeTcp { subsystem, namespace, host, digests, .. } => {
            let host = host.unwrap_or_else(|| vblk_front::nqn(terms.uuid));
            let host_id = terms.uuid.to_be_bytes();
            let target = NvmeTcp { subsystem, namespace, host, host_id, digests };
            Start::Network(Protocol::NvmeTcp(target), settings)
        }
        Target::Rbd { pool, namespace, image, id, conf, keyring } => {
            let conf = conf.or_else(|| std::env::var_os("CEPH_CONF").map(Into::into));
            let conf = std::path::absolute(conf.unwrap_or_else(|| "/etc/ceph/ceph.conf".into()))?;
            let user = id.unwrap_or_else(|| "admin".into());
            // Machines that were cloned from one image differ only in their boot.
            let node = (terms.uuid ^ boot).to_be_bytes();
            Start::Ceph(Rbd { pool, namespace, image, user, conf, keyring, node }, settings)
        }
        Target::Scheme(_) => return Err(ErrorKind::InvalidInput.into()),
    })
}

impl Sockets {
    /// Returns the sockets that a new process has to see closed. A predecessor may have begun to
    /// use those that it was trying, and died before we heard of that.
    pub fn begin(&mut self, remote: Remote, terms: RemoteTerms) -> &[Shared] {
        self.server = Some((remote, terms));
        self.used.append(&mut self.trying);
        self.used.drain(..self.used.len().saturating_sub(MAX_USED));
        &self.used
    }

    /// Returns the settings to send, unless the process cannot follow them.
    pub fn update(&mut self, remote: Remote, terms: RemoteTerms) -> Option<Settings> {
        let settings =
            (!matches!(remote.target, Target::Scheme(_))).then(|| settings(&remote, terms));
        self.server = Some((remote, terms));
        settings
    }

    /// Has another thread connect. Returns false if the process has no reason to ask for that.
    pub fn dial(&mut self, address: &Address, generation: Generation) -> bool {
        let Some((remote, terms)) = self.server.clone() else { return false };
        let (place, count) = match remote.target {
            Target::Nbd { place, .. } => (place, 1),
            Target::NvmeTcp { place, .. } => (place, 2),
            _ => return false,
        };
        if self.dialing.replace(generation) == Some(generation) {
            return false;
        }
        self.trying.clear();
        let address = address.clone();
        threads::run(move || {
            let connect = |_| connect(&place, remote.timeout, terms.gives_up).map(Arc::new);
            let sockets: io::Result<Vec<_>> = (0..count).map(connect).collect();
            let sockets = sockets.map_err(|error| format!("cannot connect to {place}: {error}"));
            address.process(move |process| {
                if process.generation == generation && process.pid().is_some() {
                    let order =
                        DriverOrder::Dialed(sockets.as_ref().map(drop).map_err(Clone::clone));
                    process.sockets.dialing = None;
                    process.sockets.trying = sockets.unwrap_or_default();
                    process.tell(order, process.sockets.trying.clone());
                }
                Vec::new()
            });
        });
        true
    }

    /// The driver is about to write to the last sockets, and is done with all earlier ones.
    pub fn forget_the_old(&mut self) {
        self.used = std::mem::take(&mut self.trying);
    }
}
