//! Waiting for many handles at once, and waking a process that does.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, eventfd};
use rustix::io::Errno;

/// Wakes whoever waits for it with [`Interest::Edge`]. It never has to be read.
pub struct Doorbell(OwnedFd);

impl Doorbell {
    pub fn new() -> io::Result<Self> {
        Ok(Self(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?))
    }

    pub fn ring(&self) {
        // It fails only if the peer filled the counter, and that peer alone sleeps on.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }
}

impl From<OwnedFd> for Doorbell {
    fn from(handle: OwnedFd) -> Self {
        Self(handle)
    }
}

impl From<Doorbell> for OwnedFd {
    fn from(bell: Doorbell) -> Self {
        bell.0
    }
}

impl AsFd for Doorbell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interest {
    /// Reported for as long as there is something to read.
    Level,
    /// Reported once each time that more can be read: doorbells.
    Edge,
    /// Reported once each time that more can be read or written: sockets.
    EdgeBothWays,
}

#[derive(Clone, Copy, Debug)]
pub struct Ready {
    pub key: u64,
    /// The peer has hung up, or the handle is in error.
    pub closed: bool,
}

pub struct Poller {
    epoll: OwnedFd,
    events: Vec<epoll::Event>,
}

impl Poller {
    pub fn new() -> io::Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        Ok(Self { epoll, events: Vec::with_capacity(64) })
    }

    pub fn add(&self, handle: impl AsFd, key: u64, interest: Interest) -> io::Result<()> {
        let flags = match interest {
            Interest::Level => EventFlags::empty(),
            Interest::Edge => EventFlags::ET,
            Interest::EdgeBothWays => EventFlags::ET | EventFlags::OUT,
        } | EventFlags::IN
            | EventFlags::RDHUP;
        Ok(epoll::add(&self.epoll, handle, EventData::new_u64(key), flags)?)
    }

    /// Must precede closing a handle that another process also holds, or its events go on.
    pub fn remove(&self, handle: impl AsFd) {
        let _ = epoll::delete(&self.epoll, handle);
    }

    /// Replaces the content of `ready`, waiting for the first event for up to `timeout`.
    pub fn wait(&mut self, ready: &mut Vec<Ready>, timeout: Option<Duration>) -> io::Result<()> {
        // Whole milliseconds need no newer system call; rounding up avoids waking early.
        let timeout = timeout.map(|time| {
            let millis = time.as_nanos().div_ceil(1_000_000).min(3_600_000);
            let time = Duration::from_millis(millis.try_into().unwrap_or_default());
            time.try_into().unwrap_or_default()
        });
        match epoll::wait(&self.epoll, spare_capacity(&mut self.events), timeout.as_ref()) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
        ready.clear();
        ready.extend(self.events.drain(..).map(|event| Ready {
            key: event.data.u64(),
            closed:
                { event.flags }.intersects(EventFlags::RDHUP | EventFlags::HUP | EventFlags::ERR),
        }));
        Ok(())
    }
}
