//! What a protocol has to provide, and what it may use. Nothing here waits: the process polls the
//! futures on every turn, and takes a turn after each event and at the time that was asked for.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::task::Poll;
use std::time::Duration;

use anyhow::{Context as _, anyhow, bail};
use vblk_os::{Interest, Link, Poller, Slice};
use vblk_ring::{Op, Status, ToDriver};

use crate::Settings;

/// The poller key of all that belongs to a server.
pub const SERVER: u64 = 2;
/// The most data in one of the router's requests, and so in a command.
pub const MAX_DATA: u32 = 128 << 10;

/// Why a server refuses writes, which a protocol reports as [`Status::ReadOnly`].
pub const HAS_A_WRITER: &str = "the server refuses writes, most likely because another client \
    writes this disk (on a vblk server, `vblk disk evict` ends that)";

#[derive(Clone)]
pub struct Command {
    pub op: Op,
    pub offset: u64,
    pub len: u64,
    /// For a read or a write. It may be used until the command ends or its [`Server`] is dropped.
    pub data: Option<Slice>,
}

impl Command {
    pub fn from_ring(message: ToDriver, pool: &Slice) -> anyhow::Result<(u32, Self)> {
        let ToDriver::Command { tag, op, extent, last } = message else {
            bail!("the router sent scattered data")
        };
        let data = pool.get(last.offset.try_into()?, last.len.try_into()?);
        let data = Some(data.context("a buffer is outside the pool")?).filter(|_| op.has_data());
        Ok((tag, Self { op, offset: extent.offset, len: extent.len, data }))
    }
}

/// What a server says of its disk. Each limit is in bytes, and is zero if it lacks that command.
#[derive(Clone, Copy)]
pub struct Shape {
    pub size: u64,
    pub block_size: u32,
    pub read_only: bool,
    /// Zeros if the protocol has none.
    pub identity: [u8; 16],
    /// What names the disk from one run of the stack to the next, or zeros.
    pub lasting_identity: [u8; 16],
    /// Why this connection may only look at the disk's header.
    pub refusal: Option<&'static str>,
    /// Other hosts are kept out by [`Dialer::reserve`].
    pub reserves: bool,
    /// Zeros that may be unmapped are not written out.
    pub unmaps: bool,
    /// It may lose what has not been flushed. Otherwise it is sent no flush.
    pub has_cache: bool,
    pub max_data: u64,
    pub max_zeros: u64,
    pub max_discard: u64,
    /// Ids are below this.
    pub depth: u16,
}

/// One open connection. Any error ends it, and what was in flight is sent again on the next.
pub trait Server {
    /// The command is within the limits of the [`Shape`].
    fn submit(&mut self, id: u16, command: Command);

    /// Sends, and adds what has ended to `done`. Returns whether it got any further.
    fn poll(&mut self, done: &mut Vec<(u16, Status)>) -> anyhow::Result<bool>;

    /// Gives back what keeps other hosts out, before an orderly stop.
    async fn leave(&mut self) -> anyhow::Result<()> {
        Ok(())
    }
}

pub trait Dialer: 'static {
    type Server: Server;

    /// Ends only once earlier connections can write no more, as far as the protocol can tell.
    async fn open(&self) -> anyhow::Result<(Self::Server, Shape)>;

    /// Refuses a server that cannot do what these settings ask for.
    fn check(_shape: &Shape, _settings: Settings) -> anyhow::Result<()> {
        Ok(())
    }

    /// Makes this host the only one that can write. No command is in flight.
    async fn reserve(&self, _server: &mut Self::Server, _may_preempt: bool) -> anyhow::Result<()> {
        Ok(())
    }
}

/// The process, as a protocol sees it.
pub struct Site {
    pub link: Link,
    settings: Cell<Settings>,
    pub poller: RefCell<Poller>,
    /// The supervisor's answer to a request for sockets.
    pub dialed: Cell<Option<Result<Vec<OwnedFd>, String>>>,
    now: Cell<Duration>,
    wake: Cell<Option<Duration>>,
    events: Cell<u64>,
}

impl Site {
    pub fn new(link: Link, settings: Settings) -> io::Result<Self> {
        let (dialed, now, wake, events) = Default::default();
        Ok(Self {
            link,
            settings: Cell::new(settings),
            poller: Poller::new()?.into(),
            dialed,
            now,
            wake,
            events,
        })
    }

    pub fn settings(&self) -> Settings {
        self.settings.get()
    }

    pub fn set_settings(&self, settings: Settings) {
        self.settings.set(settings);
    }

    pub fn begin(&self, now: Duration) {
        self.now.set(now);
        self.wake.set(None);
    }

    pub fn now(&self) -> Duration {
        self.now.get()
    }

    /// If it has not, the process wakes then. That holds until the next turn.
    pub fn has_come(&self, time: Duration) -> bool {
        let has_come = self.now() >= time;
        if !has_come {
            self.wake.update(|wake| Some(wake.map_or(time, |wake| wake.min(time))));
        }
        has_come
    }

    pub fn time_to_sleep(&self) -> Option<Duration> {
        self.wake.get().map(|time| time - self.now())
    }

    /// Has each change of the handle counted in [`Self::events`].
    pub fn watch(&self, handle: impl AsFd, interest: Interest) -> io::Result<()> {
        self.poller.borrow().add(handle, SERVER, interest)
    }

    pub fn events(&self) -> u64 {
        self.events.get()
    }

    pub fn note_event(&self) {
        self.events.update(|count| count + 1);
    }

    /// Waits until `look` finds something, for no longer than `patience`.
    pub async fn until<T>(
        &self,
        patience: Duration,
        mut look: impl FnMut() -> anyhow::Result<Option<T>>,
    ) -> anyhow::Result<T> {
        let deadline = self.now().saturating_add(patience);
        poll_fn(|_| match look().transpose() {
            Some(result) => Poll::Ready(result),
            None if self.has_come(deadline) => Poll::Ready(Err(silence(patience))),
            None => Poll::Pending,
        })
        .await
    }

    pub async fn sleep(&self, time: Duration) {
        let _ = self.until(time, || Ok(None::<()>)).await;
    }
}

pub fn silence(time: Duration) -> anyhow::Error {
    anyhow!("the server has not answered for {time:?}")
}

impl Shape {
    /// The first part of `rest` that the server takes as one command, which is cut off it. `None`
    /// for a discard that it cannot do. `zeros` has [`MAX_DATA`] of them.
    pub fn cut(&self, rest: &mut Command, zeros: &Slice) -> Option<Command> {
        let (op, most) = match rest.op {
            Op::Discard => (rest.op, self.max_discard),
            Op::Zero | Op::Unmap if self.max_zeros > 0 => (rest.op, self.max_zeros),
            Op::Read => (Op::Read, self.max_data.min(MAX_DATA.into())),
            _ => (Op::Write, self.max_data.min(MAX_DATA.into())),
        };
        let len = rest.len.min(most - most % u64::from(self.block_size));
        let bytes = usize::try_from(len).ok().filter(|len| *len > 0)?;
        let data = op.has_data().then(|| rest.data.as_ref().unwrap_or(zeros).slice(0, bytes));
        let first = Command { op, offset: rest.offset, len, data };
        (rest.offset, rest.len) = (rest.offset + len, rest.len - len);
        rest.data = rest.data.as_ref().map(|data| data.slice(bytes, data.len() - bytes));
        Some(first)
    }
}
