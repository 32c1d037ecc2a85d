//! vfio-user: an NVMe controller as a PCI function, for a VMM on the same host.
//!
//! There is one client at a time. [`client`] has its messages, [`config`] and [`function`] what
//! the guest finds in the function's registers, and [`queues`] how commands come and go.

mod client;
mod config;
mod function;
mod interrupts;
mod manage;
mod pointer;
mod queues;
mod socket;

use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::time::Instant;

use vblk_os::Ready;
use vblk_ring::Status;

use self::client::Client;
use self::function::Tag;
use crate::claiming::{Arrival, ClaimingListener};
use crate::nvme::Namespace;
use crate::warnings::Warnings;
use crate::{Disk, FrontEnd, News, Port, Ticket};

const PROTOCOL: &str = "vfio-user";

const LISTENER: u32 = 0;
const SOCKET: u32 = 1;

pub struct VfioUser {
    namespace: Namespace<Tag>,
    warnings: Warnings,
    listener: ClaimingListener,
    client: Option<Client>,
    /// That of the client, or of the last one until its requests have finished.
    ticket: Option<Ticket>,
}

impl VfioUser {
    pub fn new(listener: OwnedFd, disk: Disk, port: &mut dyn Port) -> io::Result<Self> {
        Ok(Self {
            warnings: Warnings::new(&disk.name, PROTOCOL),
            namespace: Namespace::new(disk),
            listener: ClaimingListener::new(listener, LISTENER, PROTOCOL, port)?,
            client: None,
            ticket: None,
        })
    }

    fn accept(&mut self, port: &dyn Port) {
        let arrival = self.listener.poll(self.ticket.as_ref(), &mut self.warnings, port);
        let Some(Arrival::Admitted(socket, ticket)) = arrival else { return };
        match Client::new(socket, &self.namespace.disk, port) {
            Ok(client) => {
                self.client = Some(client);
                self.ticket = Some(ticket);
            }
            Err(error) => self.warnings.warn(format_args!("cannot serve a client: {error}")),
        }
    }

    #[inline]
    fn has_client_left(&self) -> bool {
        self.client.is_some() && self.ticket.as_ref().is_some_and(Ticket::has_left)
    }

    fn hang_up(&mut self, port: &dyn Port) {
        if let Some(client) = self.client.take() {
            client.socket.close(port);
            self.namespace.orphan(|_| true);
        }
        self.ticket.iter().for_each(Ticket::hang_up);
    }
}

impl FrontEnd for VfioUser {
    fn event(&mut self, id: u32, _: Ready, _: &mut dyn Port) {
        match (id, &mut self.client) {
            (LISTENER, _) => self.listener.event(),
            (_, Some(client)) => client.socket.event(),
            _ => {}
        }
    }

    fn hear(&mut self, news: News, _: &mut dyn Port) {
        if let News::Changed(_, disk, _) = news
            && self.namespace.change(disk)
            && let Some(client) = &mut self.client
        {
            client.function.controller.announce_growth();
        }
    }

    fn poll(&mut self, port: &mut dyn Port) -> bool {
        let mut worked = self.namespace.poll(port);
        if self.listener.has_work(self.ticket.is_none()) {
            self.accept(port);
            worked = true;
        }
        if self.has_client_left() {
            self.hang_up(port);
            return true;
        }
        let Some(client) = &mut self.client else { return worked };
        match client.poll(&mut self.namespace, &mut self.warnings, port) {
            Ok(any) => worked || any,
            Err(error) => {
                if !crate::unix::is_hang_up(&error) {
                    self.warnings.warn(format_args!("dropped the client: {error}"));
                }
                self.hang_up(port);
                true
            }
        }
    }

    fn complete(&mut self, token: u64, status: Status, _: &[Range<u64>]) {
        // Zeros may have been written in place of what is gone, so that is never acknowledged.
        if let Some((tag, outcome)) = self.namespace.complete(token, status)
            && let Some(client) =
                self.client.as_mut().filter(|it| !it.function.memory.is_cut_short())
        {
            client.function.complete(tag, outcome);
        }
    }

    fn is_abandoned(&self, token: u64) -> bool {
        self.namespace.is_abandoned(token)
    }

    fn publish(&mut self, _: &mut dyn Port) {
        if let Some(client) = &mut self.client {
            client.function.publish();
        } else if !self.namespace.has_orphans() {
            self.ticket = None;
        }
    }

    fn prepare_to_sleep(&mut self) -> bool {
        self.client.as_mut().is_none_or(|client| client.prepare_to_sleep(&self.namespace))
            && !self.listener.has_work(self.ticket.is_none())
            && !self.has_client_left()
            && !self.namespace.has_work()
    }

    fn deadline(&self) -> Option<Instant> {
        self.client.as_ref()?.function.interrupts.deadline()
    }

    fn awake(&mut self) {
        self.listener.awake();
        if let Some(client) = &mut self.client {
            client.function.queues.want_doorbells(false);
        }
    }

    fn needs_events(&self) -> bool {
        self.client.as_ref().is_some_and(|client| !client.function.queues.is_shadowed())
    }

    fn has_clients(&self, _: usize) -> bool {
        self.client.is_some()
    }

    fn stranded(&self) -> Option<String> {
        crate::counted(self.client.iter().len(), "vfio-user client")
    }

    fn close(&mut self, port: &mut dyn Port) {
        self.hang_up(port);
        self.listener.close(port);
    }
}
