//! NVMe/TCP: a subsystem with the disk as its namespace, and a discovery controller beside it.
//!
//! Each connection is one queue. [`connection`] has its PDUs, [`slots`] its commands, and
//! [`target`] the controllers that the queues belong to.

mod connection;
mod outbox;
mod slots;
mod target;

use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::time::Instant;

use ipnet::IpNet;
use slab::Slab;
use vblk_os::{Interest, Ready};
use vblk_ring::Status;

use self::connection::Connection;
use self::target::{Tag, Target};
use crate::acceptor::Acceptor;
use crate::{Disk, FrontEnd, News, Port, Ticket};

const PROTOCOL: &str = "NVMe/TCP";
/// A connection's poller id is one more than its place.
const LISTENER: u32 = 0;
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
    pub fn new(
        listener: OwnedFd,
        allow: Vec<IpNet>,
        disk: Disk,
        port: &mut dyn Port,
    ) -> io::Result<Self> {
        let listener = Acceptor::new(listener, LISTENER, PROTOCOL, Some(allow), port)?;
        Ok(Self {
            target: Target::new(disk),
            listener,
            connections: Slab::new(),
            departed: Vec::new(),
        })
    }

    fn accept(&mut self, port: &mut dyn Port) -> io::Result<()> {
        let Some((socket, client)) = self.listener.accept(&mut self.target.warnings, port)? else {
            return Ok(());
        };
        let unconnected = self.connections.iter().filter(|(_, other)| other.slots.queue.is_none());
        if unconnected.clone().count() >= MAX_UNCONNECTED
            && let Some((oldest, _)) = unconnected.min_by_key(|(_, other)| other.since)
        {
            self.target.warnings.warn("dropped a client that did not connect a queue");
            self.hang_up(oldest, port);
        }
        let entry = self.connections.vacant_entry();
        let (id, key) = (entry.key(), u32::try_from(entry.key() + 1).map_err(io::Error::other)?);
        port.poller().add(&socket, port.key(key), Interest::EdgeBothWays)?;
        entry.insert(Connection::new(socket, client, id));
        Ok(())
    }

    fn hang_up(&mut self, id: usize, port: &dyn Port) {
        if let Some(connection) = self.connections.try_remove(id) {
            port.poller().remove(&connection.socket);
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
        if id == LISTENER {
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
        worked |= self.target.namespace.poll(port);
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
                self.connections[connection].slots.finish(
                    slot,
                    outcome.map(u64::from),
                    &mut self.target,
                );
            }
            Some((Tag::Shutdown { connection }, outcome)) => {
                let controller = self.target.controller(self.connections[connection].slots.queue);
                controller.into_iter().for_each(|it| it.has_shut_down(outcome.is_ok()));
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
        let has_work = self.connections.iter().any(|(_, it)| it.has_work(&self.target));
        !has_work && !self.listener.is_ready() && !self.target.namespace.has_work()
    }

    fn deadline(&self) -> Option<Instant> {
        self.target.deadline()
    }

    fn awake(&mut self) {
        self.listener.awake();
    }

    fn needs_events(&self) -> bool {
        self.target.has_controllers()
    }

    fn has_clients(&self, _: usize) -> bool {
        self.target.has_controllers()
    }

    /// A host reconnects, and sends again what was not answered.
    fn stranded(&self) -> Option<String> {
        None
    }

    fn close(&mut self, port: &mut dyn Port) {
        self.connections.drain().for_each(|connection| port.poller().remove(connection.socket));
        self.listener.close(port);
    }
}
