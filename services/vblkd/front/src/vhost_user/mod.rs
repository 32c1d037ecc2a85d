//! vhost-user-blk: a virtio block device for a VMM on the same host.
//!
//! There is one client at a time. Once it has gone its rings are left alone, because it may have
//! reset the guest since. What it had in flight stays marked in its inflight region, and the next
//! client is accepted only when all of that has finished, so a replay never races the original.
//!
//! A request passes from [`ring`] through [`chain`] to [`block`], driven by [`queue`]. Section
//! numbers refer to virtio 1.2, and quoted headings to QEMU's "Vhost-user Protocol".

mod block;
mod chain;
mod channel;
mod client;
mod control;
mod error;
mod inflight;

mod queue;
mod ring;

use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;

use slab::Slab;
use vblk_os::Ready;
use vblk_ring::Status;

use self::chain::Chain;
use self::client::Client;
use self::queue::Pending;
use crate::listener::Listener;
use crate::warnings::Warnings;
use crate::{Disk, FrontEnd, News, Port};

const LISTENER: u32 = 0;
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
    listener: Listener,
    client: Option<Client>,
    /// A client has connected since we last looked.
    knocked: bool,
}

impl VhostUser {
    pub fn new(listener: OwnedFd, mut disk: Disk, port: &mut dyn Port) -> io::Result<Self> {
        disk.queues = disk.queues.clamp(1, MAX_QUEUES);
        let warnings = Warnings::new(&disk.name, "vhost-user");
        Ok(Self {
            device: Device { disk, pending: Slab::new(), chain: Chain::default(), warnings },
            listener: Listener::new(listener, LISTENER, port)?,
            client: None,
            knocked: false,
        })
    }

    fn may_accept(&self) -> bool {
        self.client.is_none() && self.listener.is_ready() && self.device.pending.is_empty()
    }

    fn accept(&mut self, port: &dyn Port) {
        let Some((socket, _)) = self.listener.accept(&mut self.device.warnings) else { return };
        match Client::new(socket, self.device.disk.zero_copy, port) {
            Ok(client) => self.client = Some(client),
            Err(error) => self.device.warnings.warn(format_args!("cannot serve a client: {error}")),
        }
    }

    fn hang_up(&mut self, port: &dyn Port) {
        if let Some(client) = self.client.take() {
            client.close(port);
        }
    }
}

impl FrontEnd for VhostUser {
    fn event(&mut self, id: u32, _: Ready, _: &mut dyn Port) {
        match (id, &mut self.client) {
            (LISTENER, client) => {
                self.listener.event();
                self.knocked = client.is_some();
            }
            (SOCKET, Some(client)) => client.channel.event(),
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
        let Some(client) = &mut self.client else {
            let accepts = self.may_accept();
            if accepts {
                self.knocked = false;
                self.accept(port);
            }
            return accepts;
        };
        if client.memory.is_cut_short() {
            self.device.warnings.warn("dropped the client: it has cut its memory short");
            self.hang_up(port);
            return true;
        }
        let has_messages = client.has_messages();
        if has_messages && let Err(error) = client.converse(&mut self.device, port) {
            if !error.is_hang_up() {
                self.device.warnings.warn(format_args!("dropped the client: {error}"));
            }
            self.hang_up(port);
            return true;
        }
        if self.knocked {
            self.knocked = false;
            self.device.warnings.warn("a second client is waiting for the first to disconnect");
        }
        client.serve(&mut self.device, port) || has_messages
    }

    fn complete(&mut self, token: u64, status: Status, _: &[Range<u64>]) {
        let pending = usize::try_from(token).ok().and_then(|at| self.device.pending.try_remove(at));
        // Zeros may have been written in place of what is gone, so that is never acknowledged.
        if let (Some(pending), Some(client)) = (pending, &mut self.client)
            && !client.memory.is_cut_short()
        {
            client.complete(&pending, block::status_code(status));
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
        }
    }

    fn prepare_to_sleep(&mut self) -> bool {
        match &self.client {
            Some(client) => client.prepare_to_sleep(&self.device),
            None => !self.may_accept(),
        }
    }

    fn awake(&mut self) {
        self.listener.awake();
        if let Some(client) = &self.client {
            client.awake();
        }
    }

    fn needs_events(&self) -> bool {
        false
    }

    fn has_clients(&self, _: usize) -> bool {
        self.client.is_some()
    }

    fn stranded(&self) -> Option<String> {
        let client = self.client.as_ref().filter(|client| client.keeps_no_record());
        client.map(|_| "a vhost-user client that keeps no record of its requests".into())
    }

    fn close(&mut self, port: &mut dyn Port) {
        self.hang_up(port);
        self.listener.close(port);
    }
}
