//! The ring that plain calls go to. The process at its other end may die at any time.

use std::io;
use std::os::fd::OwnedFd;

use vblk_os::{Doorbell, Slice, Words, shm};
use vblk_ring::{Channel, Side, Status, ToDriver, ToRouter};

/// A backend hangs once it has ignored a ping for this many ticks. The router may be waiting for
/// a slow file system that long.
const PATIENCE: u32 = 30;

/// How often the core is offered to the backend before its doorbell is asked for.
const YIELDS: u32 = 3;

pub struct Backend {
    pub generation: u64,
    pub heard: OwnedFd,
    bell: Doorbell,
    channel: Channel<Words>,
    pub pool: Slice,
    silent_ticks: u32,
}

impl Backend {
    pub fn map(generation: u64, [heard, rung, ring, pool]: [OwnedFd; 4]) -> io::Result<Self> {
        let channel = Channel::new(shm::map(ring)?.into_words(), Side::Router);
        let (channel, pool) = (channel.map_err(io::Error::other)?, shm::map(pool)?);
        Ok(Self { generation, heard, bell: rung.into(), channel, pool, silent_ticks: 0 })
    }

    /// Returns false if the ring is full, which it is only if the other end has garbled it.
    pub fn push(&mut self, command: &ToDriver) -> bool {
        self.channel.push(&command.encode())
    }

    /// The next answer's tag and status.
    pub fn pop(&mut self) -> Option<(u32, Status)> {
        loop {
            if let Ok(ToRouter::Answer { tag, status }) =
                ToRouter::decode(self.channel.pop().ok()??)
            {
                return Some((tag, status));
            }
        }
    }

    pub fn publish(&mut self) {
        if self.channel.publish() {
            self.bell.ring();
        }
    }

    /// Asks for the doorbell. Returns false if there is an answer already. One that `is_awaited`
    /// often comes while the backend has this core, which spares both sides the doorbell.
    pub fn prepare_to_sleep(&mut self, is_awaited: bool) -> bool {
        let comes_soon = (0..YIELDS).take_while(|_| is_awaited).any(|_| {
            std::thread::yield_now();
            self.channel.has_entry()
        });
        !comes_soon && self.channel.prepare_to_sleep(false)
    }

    pub fn awake(&mut self) {
        self.channel.awake();
    }

    /// Counts a tick during which commands were in flight. Returns true once, when it hangs.
    pub fn tick(&mut self) -> bool {
        if self.channel.is_echoed() {
            self.silent_ticks = 0;
            self.channel.ping();
            self.bell.ring();
        }
        self.silent_ticks += 1;
        self.silent_ticks == PATIENCE
    }
}
