//! A client of the `vdisk` ring: many requests in flight, and no system call while both sides
//! are busy. On Redox the path is `/scheme/vdisk/NAME`, and on Linux a disk's `vdisk` socket.
//!
//! ```no_run
//! use vblk_vdisk::{Client, Op, Request, Status};
//!
//! # fn main() -> std::io::Result<()> {
//! let mut disk = Client::open("/scheme/vdisk/web".as_ref())?;
//! disk.pool().write(0, &[7; 4096]);
//! disk.submit(Request { tag: 1, op: Op::Write, offset: 0, len: 4096, buffer: 0 })?;
//! disk.wait(|tag, status| assert_eq!((tag, status), (1, Status::Ok)))?;
//! disk.submit(Request::flush(2))?;
//! disk.wait(|_, status| assert_eq!(status, Status::Ok))?;
//! # Ok(())
//! # }
//! ```
//!
//! [`Client::read_at`] and its neighbours take any range of bytes, and wait for the answer.

#![forbid(unsafe_code)]

mod blocking;
mod handshake;

use std::io::{self, ErrorKind};
use std::path::Path;
use std::time::Duration;

use vblk_os::{Doorbell, Interest, Pace, Pacer, Poller, Ready, Words, shm};
use vblk_ring::{Awaited, Channel, Extent, Segment, Side, ToDriver, ToRouter};

pub use blocking::{SCRATCH_OFFSET, status_to_result};
pub use handshake::{Connection, Geometry, Greeting, POOL_BYTES, Refusal, VERSION};
pub use vblk_os::Slice;
pub use vblk_ring::{Op, Status};

/// The most requests that [`Client::submit`] takes without an answer.
pub const DEPTH: usize = 256;

const BELL: u64 = 0;
const LINK: u64 = 1;

/// Offsets and lengths are multiples of the disk's block size. Requests in flight have no order.
#[derive(Clone, Copy, Debug)]
pub struct Request {
    /// Comes back with its status.
    pub tag: u32,
    /// `Read`, `Write`, `Flush`, `Discard`, `Zero` or `Unmap`. A write is durable only after a
    /// flush that was submitted once the write had been answered.
    pub op: Op,
    pub offset: u64,
    pub len: u64,
    /// For a read or write: where its data is in [`Client::pool`].
    pub buffer: usize,
}

impl Request {
    pub fn flush(tag: u32) -> Self {
        Self { tag, op: Op::Flush, offset: 0, len: 0, buffer: 0 }
    }
}

fn hung_up() -> io::Error {
    io::Error::new(ErrorKind::BrokenPipe, "the disk's server has gone")
}

/// The disk's only writer, for as long as it lasts.
pub struct Client {
    geometry: Geometry,
    channel: Channel<Words>,
    pool: Slice,
    server: Doorbell,
    in_flight: usize,
    /// `wait` has found that the server is gone.
    is_hung_up: bool,
    pacer: Pacer,
    poller: Poller,
    ready: Vec<Ready>,
    connection: Connection,
}

impl Client {
    /// Fails with `WouldBlock` while the disk has another writer. On Redox it also does while the
    /// last one's requests are still in flight.
    pub fn open(path: &Path) -> io::Result<Self> {
        let connection = Connection::open(path, None)?;
        let disk = connection.disks.first().cloned().ok_or(ErrorKind::InvalidData)?;
        let [heard, rung, ring, pool] = &connection.handles;
        let poller = Poller::new()?;
        poller.add(heard, BELL, Interest::Bell)?;
        poller.add(&*connection.link, LINK, Interest::Level)?;
        Ok(Self {
            geometry: disk.map_err(io::Error::other)?,
            channel: Channel::new(shm::map(ring)?.into_words(), Side::Router)
                .map_err(io::Error::other)?,
            pool: shm::map(pool)?,
            server: rung.try_clone()?.into(),
            in_flight: 0,
            is_hung_up: false,
            pacer: Pacer::awaiting(Awaited::Answer),
            poller,
            ready: Vec::new(),
            connection,
        })
    }

    pub fn geometry(&self) -> Geometry {
        self.geometry
    }

    /// [`POOL_BYTES`] of memory that is shared with the server, to be laid out as the caller likes.
    pub fn pool(&self) -> &Slice {
        &self.pool
    }

    pub fn in_flight(&self) -> usize {
        self.in_flight
    }

    /// Queues a request; the server sees it at the next `poll` or `wait`. Fails with `WouldBlock`
    /// if [`DEPTH`] are in flight. One that is out of range is answered with `Invalid`.
    pub fn submit(&mut self, request: Request) -> io::Result<()> {
        let Request { tag, op, offset, len, buffer } = request;
        let data = if op.has_data() { len.try_into().unwrap_or(u32::MAX) } else { 0 };
        let last = Segment { region: 0, len: data, offset: buffer as u64 };
        let command =
            ToDriver::Command { tag, op, extent: Extent { export: 0, offset, len }, last };
        if self.in_flight == DEPTH || !self.channel.push(&command.encode()) {
            return Err(ErrorKind::WouldBlock.into());
        }
        self.in_flight += 1;
        Ok(())
    }

    /// Sends what was submitted, and tells `done` of each request that has been answered.
    /// Returns how many those were.
    pub fn poll(&mut self, mut done: impl FnMut(u32, Status)) -> io::Result<usize> {
        let before = self.in_flight;
        while self.in_flight > 0
            && let Some(entry) = self.channel.pop().map_err(io::Error::other)?
        {
            let Ok(ToRouter::Answer { tag, status }) = ToRouter::decode(entry) else {
                return Err(ErrorKind::InvalidData.into());
            };
            self.in_flight -= 1;
            done(tag, status);
        }
        if self.channel.publish() {
            self.server.ring();
        }
        Ok(before - self.in_flight)
    }

    /// Like `poll`, but waits for an answer if any request is in flight. Fails with `BrokenPipe`
    /// if the server has hung up: open the disk again, and repeat what was not answered. The death
    /// of the server's router is only a pause.
    pub fn wait(&mut self, mut done: impl FnMut(u32, Status)) -> io::Result<usize> {
        loop {
            self.pacer.begin();
            let answered = self.poll(&mut done)?;
            let pace = self.pacer.end(answered > 0);
            if answered > 0 || self.in_flight == 0 {
                return Ok(answered);
            } else if self.ready.iter().any(|event| event.key == LINK) {
                if !self.connection.take_repeated_greeting() {
                    self.is_hung_up = true;
                    return Err(hung_up());
                }
                self.ready.clear();
            } else if pace == Pace::Sleep {
                let timeout = (!self.channel.prepare_to_sleep(false)).then_some(Duration::ZERO);
                self.poller.wait(&mut self.ready, timeout)?;
                self.channel.awake();
            }
        }
    }
}
