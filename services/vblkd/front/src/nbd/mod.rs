//! NBD: one export, over a Unix socket or TCP, for several pipelining clients.
//!
//! A client that reconnects sends its unanswered writes again and then newer ones. So a new
//! connection is held until the writes of those that have left have finished, or an old write
//! could land on top of a newer one.
//!
//! Each connection is a [`Stream`], and so outlives the router.

mod command;
mod connection;
mod handshake;
mod jobs;
mod wire;

use std::io;
use std::ops::Range;
use std::time::Instant;

use ipnet::IpNet;
use rustix::net::sockopt;
use slab::Slab;
use vblk_os::{Ready, Slice};
use vblk_ring::Status;

use self::connection::Connection;
use crate::acceptor::Acceptor;
use crate::stream::Stream;
use crate::warnings::Warnings;
use crate::{ARRIVAL, Disk, FrontEnd, News, Port, Survivor};

const PROTOCOL: &str = "NBD";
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
}

impl Nbd {
    /// `allow` is `None` for a Unix listener. For a TCP one it lists the addresses that may
    /// connect, and an empty list stands for loopback.
    pub fn new(allow: Option<Vec<IpNet>>, disk: Disk, port: &mut dyn Port) -> io::Result<Self> {
        let warnings = Warnings::new(&disk.name, PROTOCOL);
        let mut nbd = Self {
            export: Export { disk, warnings, negotiated: 0, data: Vec::new() },
            listener: Acceptor::open(PROTOCOL, allow),
            connections: Slab::new(),
        };
        for survivor in port.inherit().clients {
            if let Err(error) = nbd.add(survivor, port) {
                nbd.export.warnings.warn(format_args!("dropped a client: {error}"));
            }
        }
        Ok(nbd)
    }

    fn accept(&mut self, port: &mut dyn Port) -> io::Result<()> {
        let Some(accepted) = self.listener.next(port)? else {
            return Ok(());
        };
        if self.connections.len() - self.export.negotiated >= MAX_NEGOTIATING {
            let negotiating = self.connections.iter().filter(|(_, other)| !other.is_negotiated());
            if let Some((oldest, _)) = negotiating.min_by_key(|(_, other)| other.stream.key) {
                self.export.warnings.warn("dropped a client that did not finish the handshake");
                self.connections.remove(oldest).stream.hang_up(port);
            }
        }
        self.add(Survivor { accepted, ticket: None, deposits: Default::default() }, port)
    }

    /// Serves a connection from where its deposits say that it is, or else from its start.
    fn add(&mut self, survivor: Survivor, port: &dyn Port) -> io::Result<()> {
        let Survivor { accepted, ticket, deposits } = survivor;
        if !self.listener.is_tcp() {
            let _ = sockopt::set_socket_send_buffer_size(&accepted.socket, SEND_BUFFER);
        }
        let id = self.connections.vacant_key();
        // A connection's poller id is one more than its place.
        let stream = Stream::open(accepted, deposits, &connection::LAYOUT, id + 1, port)?;
        let connection = Connection::open(stream, ticket, id, port)?;
        self.export.negotiated += usize::from(connection.is_negotiated());
        self.connections.insert(connection);
        Ok(())
    }

    /// A held connection that no earlier one stands in the way of.
    fn admissible(&self) -> Option<usize> {
        let all = || self.connections.iter();
        let held = all().filter(|(_, one)| one.is_held());
        let (id, key) = held.map(|(id, one)| (id, one.stream.key)).min_by_key(|(_, key)| *key)?;
        let waits = all().any(|(_, old)| old.stream.key < key && old.has_orphaned_writes());
        (!waits).then_some(id)
    }
}

impl FrontEnd for Nbd {
    fn event(&mut self, id: u32, ready: Ready, _: &mut dyn Port) {
        if id == ARRIVAL {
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
                connection.stream.hang_up(port);
            }
            !finished
        });
    }

    fn prepare_to_sleep(&mut self) -> bool {
        for (_, connection) in &mut self.connections {
            connection.release_memory_if_quiet();
        }
        let has_work = self.connections.iter().any(|(_, connection)| connection.has_work());
        !has_work && !self.listener.is_ready() && self.admissible().is_none()
    }

    fn deadline(&self) -> Option<Instant> {
        self.connections.iter().filter_map(|(_, it)| it.stream.deadline()).min()
    }

    fn awake(&mut self) {}

    fn needs_events(&self) -> bool {
        self.export.negotiated > 0
    }

    fn has_clients(&self, _: usize) -> bool {
        self.export.negotiated > 0
    }

    fn close(&mut self, port: &mut dyn Port) {
        for connection in self.connections.drain() {
            connection.stream.hang_up(port);
        }
        self.listener.close(port);
    }
}
