//! vhost-user-blk: a virtio block device for a VMM on the same host.
//!
//! There is one client at a time. Once it has gone its rings are left alone, because it may have
//! reset the guest since. What it had in flight stays marked in its inflight region, and the next
//! client is served only when all of that has finished, so a replay never races the original.
//!
//! A client outlives the router: [`snapshot`] has what its messages have set up, and [`inflight`]
//! the requests that the next router has to do again.
//!
//! A request passes from [`ring`] through [`chain`] to [`block`], driven by [`queue`]. Section
//! numbers refer to virtio 1.2, and quoted headings to QEMU's "Vhost-user Protocol".

mod block;
mod chain;
mod client;
mod control;
mod error;
mod inflight;
mod message;
mod queue;
mod ring;
mod slot;
mod snapshot;

use std::io;
use std::ops::Range;

use slab::Slab;
use vblk_os::Ready;
use vblk_ring::Status;

use self::chain::Chain;
use self::client::Client;
use self::queue::Pending;
use crate::vmm::Seat;
use crate::warnings::Warnings;
use crate::{ARRIVAL, Disk, FrontEnd, News, Port};

const PROTOCOL: &str = "vhost-user";

const SOCKET: u32 = 1;
/// Every queue's kick. It only has to end the worker's sleep, since all queues are then polled.
const KICK: u32 = 2;

/// The messages that carry a kick or a call have eight bits for the queue.
const MAX_QUEUES: u16 = 256;
const MAX_IN_FLIGHT: usize = 4096;

/// What outlasts a client.
struct Device {
    disk: Disk,
    /// The requests that the router has, by token.
    pending: Slab<Pending>,
    chain: Chain,
    warnings: Warnings,
}

impl Device {
    fn has_room(&self) -> bool {
        self.pending.len() < MAX_IN_FLIGHT
    }
}

pub struct VhostUser {
    device: Device,
    seat: Seat,
    client: Option<Box<Client>>,
}

impl VhostUser {
    pub fn new(mut disk: Disk, port: &mut dyn Port) -> io::Result<Self> {
        disk.queues = disk.queues.clamp(1, MAX_QUEUES);
        let warnings = Warnings::new(&disk.name, PROTOCOL);
        Ok(Self {
            device: Device { disk, pending: Slab::new(), chain: Chain::default(), warnings },
            seat: Seat::open(PROTOCOL, port),
            client: None,
        })
    }

    fn admit(&mut self, port: &dyn Port) -> io::Result<()> {
        let Some(connection) = self.seat.admit(&mut self.device.warnings, port) else {
            return Ok(());
        };
        let client = Client::new(connection, self.device.disk.zero_copy, port)?;
        self.client.insert(Box::new(client)).restore(&mut self.device, port)
    }

    fn hang_up(&mut self, port: &dyn Port) {
        match self.client.take() {
            Some(client) => client.close(&mut self.seat, port),
            None => self.seat.hang_up(port),
        }
    }
}

impl FrontEnd for VhostUser {
    fn event(&mut self, id: u32, ready: Ready, _: &mut dyn Port) {
        match (id, &mut self.client) {
            (ARRIVAL, _) => self.seat.event(),
            (SOCKET, Some(client)) => client.channel.event(ready),
            _ => {}
        }
    }

    fn hear(&mut self, news: News, _: &mut dyn Port) {
        if let News::Changed(_, disk, _) = news {
            self.device.disk.size = disk.size;
            self.client.iter().for_each(|client| client.announce_size(disk.size));
        }
    }

    fn poll(&mut self, port: &mut dyn Port) -> bool {
        let accepts = self.seat.has_arrival();
        if accepts && let Err(error) = self.admit(port) {
            self.device.warnings.warn(format_args!("cannot serve a client: {error}"));
            self.hang_up(port);
        }
        if self.seat.has_client_left() {
            self.hang_up(port);
            return true;
        }
        let Some(client) = &mut self.client else { return accepts };
        if client.memory.is_cut_short() {
            self.device.warnings.warn("dropped the client: it has cut its memory short");
            self.hang_up(port);
            return true;
        }
        let has_messages = client.has_messages() && !client.is_taking_over(&self.device);
        if has_messages && let Err(error) = client.converse(&mut self.device, port) {
            if !error.is_hang_up() {
                self.device.warnings.warn(format_args!("dropped the client: {error}"));
            }
            self.hang_up(port);
            return true;
        }
        if has_messages && client.inflight.is_some() {
            self.seat.note_that_the_client_reconnects();
        }
        client.serve(&mut self.device, port) || has_messages || accepts
    }

    fn complete(&mut self, token: u64, status: Status, _: &[Range<u64>]) {
        let pending = usize::try_from(token).ok().and_then(|at| self.device.pending.try_remove(at));
        // Zeros may have been written in place of what is gone, so that is never acknowledged.
        if let (Some(pending), Some(client)) = (pending, &mut self.client)
            && !client.memory.is_cut_short()
        {
            let lacks_space = matches!(status, Status::NoSpace | Status::Full);
            if lacks_space && client.is_stopping(pending.queue) {
                client.take_back(&pending);
            } else {
                client.complete(&pending, block::status_code(status));
            }
        }
    }

    fn is_abandoned(&self, token: u64) -> bool {
        let pending = usize::try_from(token).ok().and_then(|at| self.device.pending.get(at));
        pending
            .zip(self.client.as_ref())
            .is_none_or(|(pending, client)| client.is_stopping(pending.queue))
    }

    fn publish(&mut self, _: &mut dyn Port) {
        if let Some(client) = &mut self.client {
            client.publish();
        } else if self.device.pending.is_empty() {
            self.seat.vacate();
        }
    }

    fn prepare_to_sleep(&mut self) -> bool {
        !self.seat.has_arrival()
            && !self.seat.has_client_left()
            && self.client.as_ref().is_none_or(|client| client.prepare_to_sleep(&self.device))
    }

    fn awake(&mut self) {
        if let Some(client) = &self.client {
            client.awake();
        }
    }

    fn needs_events(&self) -> bool {
        false
    }

    fn has_clients(&self, _: usize) -> bool {
        self.seat.is_taken()
    }

    fn close(&mut self, port: &mut dyn Port) {
        self.hang_up(port);
        self.seat.close(port);
    }
}
