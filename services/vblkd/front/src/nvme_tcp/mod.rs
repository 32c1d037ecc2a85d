//! NVMe/TCP: a subsystem with the disk as its namespace, and a discovery controller beside it.
//!
//! Each connection is one queue. [`connection`] has its PDUs, [`slots`] its commands, and
//! [`target`] the controllers that the queues belong to.
//!
//! Each connection is a [`Stream`], and so outlives the router. An admin queue keeps its controller.

mod connection;
mod framing;
mod slots;
mod target;

use std::io;
use std::ops::Range;
use std::time::Instant;

use ipnet::IpNet;
use slab::Slab;
use vblk_os::Ready;
use vblk_ring::Status;

use self::connection::Connection;
use self::target::{Tag, Target};
use crate::acceptor::Acceptor;
use crate::stream::Stream;
use crate::{ARRIVAL, Disk, FrontEnd, News, Port, Survivor, Ticket};

const PROTOCOL: &str = "NVMe/TCP";
/// Beyond this, a new connection takes the place of the one that has been without a queue longest.
const MAX_UNCONNECTED: usize = 64;

pub struct NvmeTcp {
    target: Target,
    listener: Acceptor,
    connections: Slab<Connection>,
    /// Those of connections that have ended, until no orphan is left.
    departed: Vec<Ticket>,
}

impl NvmeTcp {
    /// `allow` lists the addresses that may connect. An empty list stands for loopback.
    pub fn new(allow: Vec<IpNet>, disk: Disk, port: &mut dyn Port) -> io::Result<Self> {
        let mut front = Self {
            target: Target::new(disk),
            listener: Acceptor::open(PROTOCOL, Some(allow)),
            connections: Slab::new(),
            departed: Vec::new(),
        };
        front.take_over(port);
        Ok(front)
    }

    /// Serves the connections that the last router left.
    fn take_over(&mut self, port: &dyn Port) {
        for survivor in port.inherit().clients {
            if let Err(error) = self.add(survivor, port) {
                self.target.warnings.warn(format_args!("dropped a client: {error}"));
            }
        }
        // Only now is every controller back.
        for (id, connection) in &self.connections {
            let io_queue = connection.slots.queue.filter(|queue| queue.id > 0);
            if io_queue.is_some_and(|queue| !self.target.rebind(queue, id)) {
                self.target.doomed.push(id);
            }
        }
        while let Some(admin) = self.target.unannounced.pop() {
            self.connections[admin].slots.announce_growth(&mut self.target);
        }
        self.hang_up_on_the_doomed(port);
    }

    fn accept(&mut self, port: &mut dyn Port) -> io::Result<()> {
        let Some(accepted) = self.listener.next(port)? else {
            return Ok(());
        };
        let unconnected = self.connections.iter().filter(|(_, other)| other.slots.queue.is_none());
        if unconnected.clone().count() >= MAX_UNCONNECTED
            && let Some((oldest, _)) = unconnected.min_by_key(|(_, other)| other.slots.stream.key)
        {
            self.target.warnings.warn("dropped a client that did not connect a queue");
            self.hang_up(oldest, port);
        }
        self.add(Survivor { accepted, ticket: None, deposits: Default::default() }, port)
    }

    /// Serves a connection from where its deposits say that it is, or else from its start.
    fn add(&mut self, survivor: Survivor, port: &dyn Port) -> io::Result<()> {
        let Survivor { accepted, ticket, deposits } = survivor;
        let id = self.connections.vacant_key();
        // A connection's poller id is one more than its place.
        let stream = Stream::open(accepted, deposits, &connection::LAYOUT, id + 1, port)?;
        self.connections.insert(Connection::open(stream, ticket, id, &mut self.target, port)?);
        Ok(())
    }

    fn hang_up(&mut self, id: usize, port: &dyn Port) {
        if let Some(connection) = self.connections.try_remove(id) {
            connection.slots.stream.hang_up(port);
            self.target.forget(id, connection.slots.queue);
            // While there are orphans no connection gets a claim, so this list stays short.
            if let Some(ticket) = connection.slots.ticket.filter(Ticket::has_claim) {
                ticket.hang_up();
                self.departed.push(ticket);
            }
        }
    }

    fn hang_up_on_the_doomed(&mut self, port: &dyn Port) {
        while let Some(id) = self.target.doomed.pop() {
            self.hang_up(id, port);
        }
    }
}

impl FrontEnd for NvmeTcp {
    fn event(&mut self, id: u32, ready: Ready, _: &mut dyn Port) {
        if id == ARRIVAL {
            self.listener.event();
        } else if let Some(connection) = self.connections.get_mut(id as usize - 1) {
            connection.event(ready.closed, &mut self.target);
        }
    }

    fn hear(&mut self, news: News, _: &mut dyn Port) {
        self.listener.hear(&news);
        if let News::Evicted = news {
            let is_evicted =
                |it: &Connection| it.slots.ticket.as_ref().is_some_and(Ticket::is_evicted);
            let evicted = self.connections.iter().filter(|(_, it)| is_evicted(it));
            self.target.doomed.extend(evicted.map(|(id, _)| id));
        }
        let News::Changed(_, disk, _) = news else { return };
        if self.target.namespace.change(disk) {
            for (_, connection) in &mut self.connections {
                connection.slots.announce_growth(&mut self.target);
            }
        }
    }

    fn poll(&mut self, port: &mut dyn Port) -> bool {
        let mut worked = self.listener.is_ready();
        if worked && let Err(error) = self.accept(port) {
            self.target.warnings.warn(format_args!("refused a client: {error}"));
        }
        self.hang_up_on_the_doomed(port);
        worked |= self.target.poll(port);
        for (_, connection) in &mut self.connections {
            worked |= connection.poll(&mut self.target, port);
        }
        // Only now, so that what has arrived in time counts, however late we are.
        self.target.expire();
        self.hang_up_on_the_doomed(port);
        worked
    }

    fn complete(&mut self, token: u64, status: Status, _: &[Range<u64>]) {
        match self.target.namespace.complete(token, status) {
            Some((Tag::Command { connection, slot, .. }, outcome)) => {
                let slots = &mut self.connections[connection].slots;
                slots.finish(slot, outcome.map(u64::from), &mut self.target);
                slots.stream.records.commit();
            }
            Some((Tag::Shutdown { connection }, outcome)) => {
                self.connections[connection].slots.finish_shutdown(outcome, &mut self.target);
            }
            None => {}
        }
    }

    fn is_abandoned(&self, token: u64) -> bool {
        self.target.namespace.is_abandoned(token)
    }

    fn publish(&mut self, port: &mut dyn Port) {
        for (id, connection) in &mut self.connections {
            if !connection.publish() {
                self.target.doomed.push(id);
            }
        }
        self.hang_up_on_the_doomed(port);
        if !self.target.namespace.has_orphans() {
            self.departed.clear();
        }
    }

    fn prepare_to_sleep(&mut self) -> bool {
        for (_, connection) in &mut self.connections {
            connection.slots.release_memory_if_quiet();
        }
        let has_work = self.connections.iter().any(|(_, it)| it.has_work(&self.target));
        !has_work && !self.listener.is_ready() && !self.target.namespace.has_work()
    }

    fn deadline(&self) -> Option<Instant> {
        let streams = self.connections.iter().filter_map(|(_, it)| it.slots.stream.deadline());
        streams.chain(self.target.deadline()).min()
    }

    fn awake(&mut self) {}

    fn needs_events(&self) -> bool {
        self.target.has_controllers()
    }

    fn has_clients(&self, _: usize) -> bool {
        self.target.has_controllers()
    }

    fn close(&mut self, port: &mut dyn Port) {
        self.connections.drain().for_each(|connection| connection.slots.stream.hang_up(port));
        self.listener.close(port);
    }
}
