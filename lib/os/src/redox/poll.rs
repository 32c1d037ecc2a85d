//! Waiting for many handles at once.
//!
//! The kernel queues an event for each write to a handle, and one when a handle that is ready is
//! registered. An event can thus be stale, which suits every [`Interest`] but `Level`.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use syscall::{EVENT_TIMEOUT_ID, Event, EventFlags};

use super::{number, open};
use crate::socket::set_nonblocking;
use crate::{Interest, Ready};

/// A doorbell's pipe holds 8,192 rings, and is emptied after this many.
const RINGS_BETWEEN_READS: u32 = 256;

/// A pipe.
pub fn doorbell() -> io::Result<(OwnedFd, OwnedFd)> {
    let (heard, rung) = io::pipe()?;
    set_nonblocking(&heard)?;
    set_nonblocking(&rung)?;
    Ok((heard.into(), rung.into()))
}

/// The end that is rung has flags of its own, which the client cannot change.
pub fn ring_for_client(bell: BorrowedFd) {
    // It fails only if the client has gone or has jammed it, and that client alone sleeps on.
    let _ = rustix::io::write(bell, &1u64.to_ne_bytes());
}

struct Watched {
    key: u64,
    interest: Interest,
    rings: u32,
}

/// One thread may add and remove handles while another waits.
pub struct Poller {
    queue: File,
    /// Empty but for the moment in which it is asked whether a handle is ready.
    probe: File,
    watched: Mutex<BTreeMap<usize, Watched>>,
}

fn register(mut queue: &File, id: usize, flags: EventFlags, data: usize) -> io::Result<()> {
    queue.write_all(&Event { id, flags, data })
}

impl Poller {
    /// The most events that one wait returns.
    pub const BATCH: usize = 64;

    /// Must be called before the sandbox is closed.
    pub fn new() -> io::Result<Self> {
        let queue = || open("/scheme/event", libredox::flag::O_RDWR).map(File::from);
        let probe = queue()?;
        set_nonblocking(&probe)?;
        Ok(Self { queue: queue()?, probe, watched: Mutex::default() })
    }

    /// Another process cannot see whether an event waits here.
    pub fn handle(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn watched(&self) -> MutexGuard<'_, BTreeMap<usize, Watched>> {
        self.watched.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn add(&self, handle: impl AsFd, key: u64, interest: Interest) -> io::Result<()> {
        let (id, mut flags) = (number(handle), EventFlags::EVENT_READ);
        flags.set(EventFlags::EVENT_WRITE, interest == Interest::EdgeBothWays);
        // Held from before the first event, which another thread may be waiting for.
        let mut watched = self.watched();
        register(&self.queue, id, flags, 0)?;
        watched.insert(id, Watched { key, interest, rings: 0 });
        Ok(())
    }

    /// Must precede closing a handle.
    pub fn remove(&self, handle: impl AsFd) {
        let id = number(handle);
        // This fails if the handle's scheme has died. `wait` then drops any event that is left.
        let _ = register(&self.queue, id, EventFlags::empty(), 0);
        self.watched().remove(&id);
    }

    /// If it is, this also leaves a new event in the main queue, so it will be looked at again.
    fn is_readable(&self, id: usize) -> io::Result<bool> {
        register(&self.probe, id, EventFlags::EVENT_READ, 0)?;
        let mut any = false;
        while (&self.probe).read(&mut Event::default()).is_ok_and(|len| len > 0) {
            any = true;
        }
        register(&self.probe, id, EventFlags::empty(), 0)?;
        // One that came in between would be taken for the next handle's.
        while (&self.probe).read(&mut Event::default()).is_ok_and(|len| len > 0) {}
        Ok(any)
    }

    /// Replaces the content of `ready`, waiting for the first event for up to `timeout`.
    pub fn wait(&self, ready: &mut Vec<Ready>, timeout: Option<Duration>) -> io::Result<()> {
        const SIZE: usize = size_of::<Event>();
        ready.clear();
        if let Some(timeout) = timeout {
            let millis = timeout.as_nanos().div_ceil(1_000_000).min(3_600_000);
            let millis = millis.try_into().unwrap_or_default();
            register(&self.queue, EVENT_TIMEOUT_ID, EventFlags::EVENT_READ, millis)?;
        }
        let mut bytes = [0; Self::BATCH * SIZE];
        let len = match (&self.queue).read(&mut bytes) {
            Err(error) if error.kind() == ErrorKind::Interrupted => 0,
            other => other?,
        };
        let (mut watched, mut seen, mut count) = (self.watched(), [0; Self::BATCH], 0);
        for bytes in bytes[..len].chunks_exact(SIZE) {
            let mut event = Event::default();
            event.copy_from_slice(bytes);
            let Some(it) = watched.get_mut(&event.id) else { continue };
            it.rings += u32::from(it.interest == Interest::Bell);
            if it.rings == RINGS_BETWEEN_READS {
                it.rings = 0;
                match libredox::call::read(event.id, &mut [0; 16 * RINGS_BETWEEN_READS as usize]) {
                    Err(error) if !error.is_wouldblock() => return Err(error.into()),
                    _ => {}
                }
            }
            if !seen[..count].contains(&event.id) {
                (seen[count], count) = (event.id, count + 1);
                if it.interest != Interest::Level || self.is_readable(event.id)? {
                    ready.push(Ready { key: it.key, closed: false });
                }
            }
        }
        Ok(())
    }
}
