//! Waiting for many handles at once.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::EventfdFlags;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;

use crate::{Interest, Ready};

pub(super) fn eventfd() -> io::Result<OwnedFd> {
    Ok(rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?)
}

/// Both ends are one eventfd, whose count never has to be read.
pub fn doorbell() -> io::Result<(OwnedFd, OwnedFd)> {
    let bell = eventfd()?;
    Ok((bell.try_clone()?, bell))
}

/// One thread may add and remove handles while another waits.
pub struct Poller {
    epoll: OwnedFd,
}

impl Poller {
    /// The most events that one wait returns.
    pub const BATCH: usize = 64;

    pub fn new() -> io::Result<Self> {
        Ok(Self { epoll: epoll::create(epoll::CreateFlags::CLOEXEC)? })
    }

    /// A handle that is readable, in any process, while an event waits here.
    pub fn handle(&self) -> Option<BorrowedFd<'_>> {
        Some(self.epoll.as_fd())
    }

    pub fn add(&self, handle: impl AsFd, key: u64, interest: Interest) -> io::Result<()> {
        let flags = match interest {
            Interest::Level => EventFlags::empty(),
            Interest::Edge | Interest::Bell => EventFlags::ET,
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
    pub fn wait(&self, ready: &mut Vec<Ready>, timeout: Option<Duration>) -> io::Result<()> {
        // Whole milliseconds need no newer system call; rounding up avoids waking early.
        let timeout = timeout.map(|time| {
            let millis = time.as_nanos().div_ceil(1_000_000).min(3_600_000);
            let time = Duration::from_millis(millis.try_into().unwrap_or_default());
            time.try_into().unwrap_or_default()
        });
        let mut space = [MaybeUninit::uninit(); Self::BATCH];
        let events: &[epoll::Event] = match epoll::wait(&self.epoll, &mut space, timeout.as_ref()) {
            Ok((events, _)) => events,
            Err(Errno::INTR) => &[],
            Err(error) => return Err(error.into()),
        };
        ready.clear();
        ready.extend(events.iter().map(|event| Ready {
            key: event.data.u64(),
            closed:
                { event.flags }.intersects(EventFlags::RDHUP | EventFlags::HUP | EventFlags::ERR),
        }));
        Ok(())
    }
}
