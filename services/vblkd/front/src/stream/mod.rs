//! A connection that outlives the router, for the protocols that run over a byte stream.
//!
//! The supervisor's keeper holds the socket and one piece of shared memory. That memory has all
//! that a successor needs: the bytes that were read and not yet parsed ([`inbox`]), the replies
//! that are not yet sent ([`outbox`]), the protocol's records of its requests, and their data.
//! Zeroed memory is a new connection, so opening one and taking one over are the same code.
//!
//! The router may be killed at any instruction, so a protocol keeps to three rules:
//!
//! 1. It changes records and queues replies in transactions ([`journal`]). Consuming a request's
//!    header and recording the request are one. So are finishing a request and queuing its reply.
//! 2. It commits before it reuses a buffer that it has freed.
//! 3. After a takeover it starts every recorded request again that has no reply in the outbox. So
//!    a request that has been answered is never done again.

mod inbox;
mod journal;
mod layout;
mod outbox;
#[cfg(all(test, target_os = "linux"))]
mod tests;

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::net::{Shutdown, shutdown};
use vblk_os::stream::discard_pages;
use vblk_os::{Interest, Slice, socket};

pub use self::inbox::{CAPACITY as INBOX_BYTES, Inbox};
pub use self::journal::{Records, narrow};
use self::layout::Contents;
pub use self::layout::Layout;
pub use self::outbox::{MAX_SEGMENTS, Outbox};
use crate::{Accepted, Client, Deposits, Kept, Key, Port};

/// The part of a connection's key under which its memory is kept.
const MEMORY: u16 = 1;
/// No stream gets this long, so sums of positions cannot overflow.
const MAX_POSITION: u64 = 1 << 62;

/// A connection gives its buffers back when it has moved less than [`BUSY_BYTES`] in this time.
const QUIET_PERIOD: Duration = Duration::from_secs(1);
const BUSY_BYTES: u64 = 4 << 20;
/// Until it has moved this much since the last time, there is too little to wake up for.
const NEGLIGIBLE_BYTES: u64 = 64 << 10;

/// Kept memory makes no sense. It names the part that does not.
#[derive(Debug, thiserror::Error)]
#[error("what the last router kept of its {0} makes no sense")]
pub struct Damaged(pub &'static str);

impl From<Damaged> for io::Error {
    fn from(damaged: Damaged) -> Self {
        Self::new(io::ErrorKind::InvalidData, damaged)
    }
}

/// The start of a period in which a connection may turn out to be quiet.
#[derive(Clone, Copy)]
struct Period {
    ends: Instant,
    moved_before: u64,
}

pub struct Stream {
    pub key: Key,
    pub socket: OwnedFd,
    pub client: Client,
    pub inbox: Inbox,
    pub outbox: Outbox,
    /// The protocol's own.
    pub records: Records,
    pub buffers: Slice,
    /// The memory that holds nothing while no request does.
    transient: Slice,
    period: Option<Period>,
    /// How much it had moved when it last gave its buffers back.
    moved_at_release: u64,
}

impl Stream {
    /// Takes a connection over from what is in `deposits`, or else starts it. Its events come with
    /// this `id`. If that fails, the client has been hung up on.
    pub fn open(
        accepted: Accepted,
        mut deposits: Deposits,
        layout: &Layout,
        id: usize,
        port: &dyn Port,
    ) -> io::Result<Self> {
        let Accepted { key, socket, client } = accepted;
        let mut recover = || {
            let memory = match deposits.remove(&MEMORY) {
                Some(deposit) => Kept::adopt(deposit, layout.len())?,
                None => Kept::create(port, key.part(MEMORY), layout.len())?,
            };
            let id = id.try_into().map_err(io::Error::other)?;
            port.poller().add(&socket, port.key(id), Interest::EdgeBothWays)?;
            io::Result::Ok(Contents::recover(&memory, layout)?)
        };
        let contents = recover().inspect_err(|_| port.hang_up(key, socket.as_fd()))?;
        Ok(Self::new(Accepted { key, socket, client }, contents))
    }

    fn new(accepted: Accepted, contents: Contents) -> Self {
        let Accepted { key, socket, client } = accepted;
        let Contents { inbox, outbox, records, buffers, transient } = contents;
        let mut stream = Self {
            key,
            socket,
            client,
            inbox,
            outbox,
            records,
            buffers,
            transient,
            period: None,
            moved_at_release: 0,
        };
        // A predecessor may have had the events already.
        stream.event(socket::has_hung_up(&stream.socket));
        stream
    }

    /// Ends the connection for good: no successor gets it.
    pub fn hang_up(&self, port: &dyn Port) {
        port.hang_up(self.key, self.socket.as_fd());
    }

    pub fn event(&mut self, closed: bool) {
        self.inbox.event(closed);
        self.outbox.event();
    }

    /// Commits, and reads once. `payload` is where the payload that is coming belongs, if any.
    pub fn read(&mut self, payload: &[Slice]) {
        self.inbox.read(self.socket.as_fd(), payload);
    }

    /// Commits, and sends once. Follow it with [`Outbox::next_ended`], as also [`Self::open`].
    pub fn send(&mut self) {
        self.outbox.send(self.socket.as_fd());
    }

    /// Ends both directions for the client, while requests may still be in flight.
    pub fn shut_down(&mut self) {
        let _ = shutdown(&self.socket, Shutdown::Read);
        self.outbox.end(self.socket.as_fd());
    }

    /// Gives the pages of the buffers back to the system once a burst is over. Call it before
    /// sleeping. `are_buffers_free` says that no request has any data in them.
    pub fn release_memory_if_quiet(&mut self, are_buffers_free: bool) {
        let is_idle = are_buffers_free && self.inbox.is_empty() && self.outbox.is_empty();
        let moved = self.inbox.received() + self.outbox.sent();
        if let Some(period) = self.period.take_if(|it| Instant::now() >= it.ends)
            && is_idle
            && moved - period.moved_before < BUSY_BYTES
        {
            self.records.commit();
            discard_pages(&self.transient);
            self.moved_at_release = moved;
        }
        if self.period.is_none() && is_idle && moved - self.moved_at_release >= NEGLIGIBLE_BYTES {
            self.period = Some(Period { ends: Instant::now() + QUIET_PERIOD, moved_before: moved });
        }
    }

    /// When to call [`Self::release_memory_if_quiet`] again at the latest.
    pub fn deadline(&self) -> Option<Instant> {
        self.period.map(|it| it.ends)
    }
}
