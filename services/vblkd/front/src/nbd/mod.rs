//! NBD: one export, over a Unix socket or TCP, for several pipelining clients.
//!
//! A client that reconnects sends its unanswered writes again and then newer ones. So a new
//! connection is held until the writes of those that have left have finished, or an old write
//! could land on top of a newer one.

mod command;
mod connection;
mod handshake;

mod jobs;
mod wire;

use std::io;

use std::ops::Range;
use std::os::fd::OwnedFd;

use ipnet::IpNet;
use rustix::net::sockopt;
use slab::Slab;
use vblk_os::{Interest, Ready, Slice};
use vblk_ring::Status;

use self::connection::Connection;
use crate::acceptor::Acceptor;
use crate::warnings::Warnings;
use crate::{Disk, FrontEnd, News, Port};

const PROTOCOL: &str = "NBD";
/// A connection's poller id is one more than its place.
const LISTENER: u32 = 0;
const MAX_NEGOTIATED: usize = 32;
/// Beyond this, a new client takes the place of the one that has been negotiating longest.
const MAX_NEGOTIATING: usize = 64;
/// Asked for on a Unix socket, which does not size its own buffer as TCP does.
const SEND_BUFFER: usize = 2 << 20;

fn token(connection: usize, job: usize) -> u64 {
    (connection as u64) << 32 | job as u64
}

/// What the connections share.
struct Export {
    disk: Disk,
    warnings: Warnings,
    /// How many connections are past the handshake, and so have buffers.
    negotiated: usize,
    /// Carries a request's buffers to the port.
    data: Vec<Slice>,
}

impl Export {
    fn has_room(&self) -> bool {
        self.negotiated < MAX_NEGOTIATED
    }
}

pub struct Nbd {
    export: Export,
    listener: Acceptor,
    /// Each stays until the router has finished its requests.
    connections: Slab<Connection>,
    accepted: u64,
}

impl Nbd {
    /// `allow` is `None` for a Unix listener. For a TCP one it lists the addresses that may
    /// connect, and an empty list stands for loopback.
    pub fn new(
        listener: OwnedFd,
        allow: Option<Vec<IpNet>>,
        disk: Disk,
        port: &mut dyn Port,
    ) -> io::Result<Self> {
        let warnings = Warnings::new(&disk.name, PROTOCOL);
        Ok(Self {
            export: Export { disk, warnings, negotiated: 0, data: Vec::new() },
            listener: Acceptor::new(listener, LISTENER, PROTOCOL, allow, port)?,
            connections: Slab::new(),
            accepted: 0,
        })
    }

    fn accept(&mut self, port: &mut dyn Port) -> io::Result<()> {
        let Some((socket, client)) = self.listener.accept(&mut self.export.warnings, port)? else {
            return Ok(());
        };
        if !self.listener.is_tcp() {
            let _ = sockopt::set_socket_send_buffer_size(&socket, SEND_BUFFER);
        }
        if self.connections.len() - self.export.negotiated >= MAX_NEGOTIATING {
            let negotiating = self.connections.iter().filter(|(_, other)| !other.is_negotiated());
            if let Some((oldest, _)) = negotiating.min_by_key(|(_, other)| other.serial) {
                self.export.warnings.warn("dropped a client that did not finish the handshake");
                port.poller().remove(self.connections.remove(oldest).socket);
            }
        }
        let entry = self.connections.vacant_entry();
        let id = entry.key();
        let key = port.key(u32::try_from(id + 1).map_err(io::Error::other)?);
        port.poller().add(&socket, key, Interest::EdgeBothWays)?;
        self.accepted += 1;
        entry.insert(Connection::new(socket, client, id, self.accepted));
        Ok(())
    }

    /// A held connection that no earlier one stands in the way of.
    fn admissible(&self) -> Option<usize> {
        let all = || self.connections.iter();
        let (id, first) =
            all().filter(|(_, one)| one.is_held()).min_by_key(|(_, one)| one.serial)?;
        let waits = all().any(|(_, old)| old.serial < first.serial && old.has_orphaned_writes());
        (!waits).then_some(id)
    }
}

impl FrontEnd for Nbd {
    fn event(&mut self, id: u32, ready: Ready, _: &mut dyn Port) {
        if id == LISTENER {
            self.listener.event();
        } else if let Some(connection) = self.connections.get_mut(id as usize - 1) {
            connection.event(ready.closed);
        }
    }

    fn hear(&mut self, news: News, _: &mut dyn Port) {
        self.listener.hear(&news);
        match news {
            // The protocol cannot tell a client of a new size. It learns of that when it reconnects.
            News::Changed(_, disk, _) => self.export.disk = disk,
            News::Evicted => {
                for (_, connection) in &mut self.connections {
                    connection.hang_up_if_evicted(&mut self.export);
                }
            }
            _ => {}
        }
    }

    fn poll(&mut self, port: &mut dyn Port) -> bool {
        let mut worked = self.listener.is_ready();
        if worked && let Err(error) = self.accept(port) {
            self.export.warnings.warn(format_args!("refused a client: {error}"));
        }
        if let Some(id) = self.admissible() {
            self.connections[id].admit(&mut self.export, port);
        }
        for (_, connection) in &mut self.connections {
            worked |= connection.poll(&mut self.export, port);
        }
        worked
    }

    fn complete(&mut self, token: u64, status: Status, holes: &[Range<u64>]) {
        let (id, job) = ((token >> 32) as usize, (token & 0xffff_ffff) as usize);
        if let Some(connection) = self.connections.get_mut(id) {
            connection.complete(job, status, holes);
        }
    }

    fn is_abandoned(&self, token: u64) -> bool {
        self.connections
            .get((token >> 32) as usize)
            .is_none_or(|it| it.has_ended() || it.has_orphaned_writes())
    }

    fn publish(&mut self, port: &mut dyn Port) {
        self.connections.retain(|_, connection| {
            connection.publish();
            let finished = connection.is_finished();
            if finished {
                self.export.negotiated -= usize::from(connection.is_negotiated());
                port.poller().remove(&connection.socket);
            }
            !finished
        });
    }

    fn prepare_to_sleep(&mut self) -> bool {
        let has_work = self.connections.iter().any(|(_, connection)| connection.has_work());
        !has_work && !self.listener.is_ready() && self.admissible().is_none()
    }

    fn awake(&mut self) {
        self.listener.awake();
    }

    fn needs_events(&self) -> bool {
        self.export.negotiated > 0
    }

    fn has_clients(&self, _: usize) -> bool {
        self.export.negotiated > 0
    }

    fn stranded(&self) -> Option<String> {
        crate::counted(self.export.negotiated, "NBD client")
    }

    fn close(&mut self, port: &mut dyn Port) {
        for connection in self.connections.drain() {
            port.poller().remove(connection.socket);
        }
        self.listener.close(port);
    }
}
