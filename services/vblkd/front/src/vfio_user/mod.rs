//! vfio-user: an NVMe controller as a PCI function, for a VMM on the same host.
//!
//! There is one client at a time. [`client`] has its messages, [`config`] and [`function`] what
//! the guest finds in the function's registers, and [`queues`] how commands come and go.
//!
//! A client outlives the router: [`snapshot`] has what it has set up, and [`record`] the commands
//! that the next router has to do again.

mod client;
mod config;
mod function;
mod interrupts;
mod manage;
mod message;
mod pointer;
mod queues;
mod record;
mod ring;
mod snapshot;

use std::io;
use std::ops::Range;
use std::time::Instant;

use vblk_os::Ready;
use vblk_ring::Status;

use self::client::Client;
use self::function::Tag;
use crate::nvme::Namespace;
use crate::vmm::{self, Seat};
use crate::warnings::Warnings;
use crate::{ARRIVAL, Disk, FrontEnd, News, Port};

const PROTOCOL: &str = "vfio-user";

const SOCKET: u32 = 1;

pub struct VfioUser {
    namespace: Namespace<Tag>,
    warnings: Warnings,
    seat: Seat,
    client: Option<Box<Client>>,
}

impl VfioUser {
    pub fn new(disk: Disk, port: &mut dyn Port) -> io::Result<Self> {
        Ok(Self {
            warnings: Warnings::new(&disk.name, PROTOCOL),
            namespace: Namespace::new(disk),
            seat: Seat::open(PROTOCOL, port),
            client: None,
        })
    }

    fn admit(&mut self, port: &dyn Port) {
        let Some(connection) = self.seat.admit(&mut self.warnings, port) else { return };
        match Client::new(connection, &self.namespace.disk, port) {
            Ok(client) => self.client = Some(Box::new(client)),
            Err(error) => {
                self.warnings.warn(format_args!("cannot serve a client: {error}"));
                self.hang_up(port);
            }
        }
    }

    fn hang_up(&mut self, port: &dyn Port) {
        match self.client.take() {
            Some(client) => client.channel.close(&mut self.seat, port),
            None => self.seat.hang_up(port),
        }
        self.namespace.orphan(|_| true);
    }
}

impl FrontEnd for VfioUser {
    fn event(&mut self, id: u32, ready: Ready, _: &mut dyn Port) {
        match (id, &mut self.client) {
            (ARRIVAL, _) => self.seat.event(),
            (_, Some(client)) => client.channel.event(ready),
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
        if self.seat.has_arrival() {
            self.admit(port);
            worked = true;
        }
        if self.seat.has_client_left() {
            self.hang_up(port);
            return true;
        }
        let Some(client) = &mut self.client else { return worked };
        match client.poll(&mut self.namespace, &mut self.warnings, port) {
            Ok(any) => worked || any,
            Err(error) => {
                if !vmm::is_hang_up(&error) {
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
            self.seat.vacate();
        }
    }

    fn prepare_to_sleep(&mut self) -> bool {
        self.client.as_mut().is_none_or(|client| client.prepare_to_sleep(&self.namespace))
            && !self.seat.has_arrival()
            && !self.seat.has_client_left()
            && !self.namespace.has_work()
    }

    fn deadline(&self) -> Option<Instant> {
        self.client.as_ref()?.function.interrupts.deadline()
    }

    fn awake(&mut self) {
        if let Some(client) = &mut self.client {
            client.function.queues.want_doorbells(false);
        }
    }

    fn needs_events(&self) -> bool {
        self.client.as_ref().is_some_and(|client| !client.function.queues.is_shadowed())
    }

    fn has_clients(&self, _: usize) -> bool {
        self.seat.is_taken()
    }

    fn close(&mut self, port: &mut dyn Port) {
        self.hang_up(port);
        self.seat.close(port);
    }
}
