//! Connections over sockets. This process cannot make one, so it asks the supervisor, which knows
//! the only address.

use std::cell::{Cell, RefCell};
use std::io::{self, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context as _, bail};
use vblk_function::control::Report;
use vblk_os::{Interest, Slice};
use zerocopy::FromBytes;

use crate::server::{MAX_DATA, Site};

/// Room for the longest message, and as much again.
const INBOX: usize = 2 * MAX_DATA as usize + 4096;

/// Of any family: the calls that this type makes are the same for all.
type Socket = Rc<UnixStream>;

pub struct Sockets {
    pub site: Rc<Site>,
    /// Those that writes may have been sent on.
    used: RefCell<Vec<Socket>>,
    /// When it was first seen that they are over.
    ended: Cell<Option<Duration>>,
}

impl Sockets {
    pub fn new(site: Rc<Site>, inherited: Vec<OwnedFd>) -> io::Result<Self> {
        let mut used = Vec::new();
        for socket in inherited.into_iter().map(UnixStream::from) {
            let _ = socket.shutdown(Shutdown::Write);
            site.watch(&socket, Interest::Edge)?;
            used.push(Rc::new(socket));
        }
        Ok(Self { site, used: used.into(), ended: Cell::new(None) })
    }

    pub async fn dial<const N: usize>(&self) -> anyhow::Result<[Stream; N]> {
        self.ended.update(|ended| ended.or(Some(self.site.now())));
        self.site.link.send(&Report::Dial, &[])?;
        let sockets = self.site.until(Duration::MAX, || Ok(self.site.dialed.take())).await?;
        let open = |socket| Stream::new(self.site.clone(), socket);
        let streams: io::Result<Vec<_>> =
            sockets.map_err(anyhow::Error::msg)?.into_iter().map(open).collect();
        streams?.try_into().ok().context("a socket is missing")
    }

    /// Follows a handshake on `new`, which shows that the server is reachable. Waits for it to close
    /// the old sockets, as it does when it has finished with them. One that does not has a timeout
    /// from now, and at least `expiry` from when we fell silent on them.
    pub async fn fence(
        &self,
        new: Vec<Socket>,
        expiry: Duration,
        mut keep_alive: impl FnMut() -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let (site, mut sink) = (&self.site, vec![0; 64 << 10]);
        let deadline = (site.now() + site.settings().timeout)
            .max(self.ended.get().unwrap_or_default() + expiry);
        let mut is_open = |socket: &Socket| {
            let mut reads = (0..256).map(|_| (&**socket).read(&mut sink).map_err(|it| it.kind()));
            reads
                .find(|read| !matches!(read, Ok(1..)))
                .is_none_or(|end| end == Err(ErrorKind::WouldBlock))
        };
        let look = || {
            keep_alive()?;
            Ok((!self.used.borrow().iter().any(&mut is_open) || site.has_come(deadline))
                .then_some(()))
        };
        site.until(Duration::MAX, look).await?;
        self.used.replace(new).iter().for_each(|old| site.poller.borrow().remove(old));
        self.ended.set(None);
        Ok(site.link.send(&Report::Fenced, &[])?)
    }
}

/// A socket with a buffer each way. Dropping it tells the server that nothing more will come.
pub struct Stream {
    site: Rc<Site>,
    pub socket: Socket,
    inbox: Box<[u8]>,
    unread: std::ops::Range<usize>,
    /// The count of events when the socket was last found empty, and last found full.
    emptied: Option<u64>,
    filled: Option<u64>,
    pub outbox: Vec<u8>,
    sent: usize,
}

impl Stream {
    fn new(site: Rc<Site>, socket: OwnedFd) -> io::Result<Self> {
        site.watch(&socket, Interest::EdgeBothWays)?;
        let (socket, inbox) = (Rc::new(socket.into()), vec![0; INBOX].into());
        Ok(Self {
            site,
            socket,
            inbox,
            unread: 0..0,
            emptied: None,
            filled: None,
            outbox: Vec::new(),
            sent: 0,
        })
    }

    pub fn unread(&self) -> &[u8] {
        &self.inbox[self.unread.clone()]
    }

    pub fn consume(&mut self, len: usize) {
        self.unread.start += len;
    }

    /// Adds data to the outbox, and returns it there.
    pub fn append(&mut self, data: &Slice) -> &[u8] {
        let start = self.outbox.len();
        self.outbox.resize(start + data.len(), 0);
        data.read(0, &mut self.outbox[start..]);
        &self.outbox[start..]
    }

    /// Sends and receives once. Returns whether any byte moved. With `expects`, it does not wait to
    /// be told that there is something to read.
    pub fn exchange(&mut self, expects: bool) -> anyhow::Result<bool> {
        let (events, mut moved) = (Some(self.site.events()), false);
        if !self.outbox.is_empty() && self.filled != events {
            match (&*self.socket).write(&self.outbox[self.sent..]) {
                Ok(len) => (self.sent, moved) = (self.sent + len, true),
                Err(error) if error.kind() == ErrorKind::WouldBlock => self.filled = events,
                Err(error) => return Err(error).context("the connection is broken"),
            }
            if self.sent >= self.outbox.len() / 2 {
                self.outbox.drain(..std::mem::take(&mut self.sent));
            }
        }
        if expects || self.emptied != events {
            if self.unread.is_empty() || self.unread.end > INBOX / 2 {
                self.inbox.copy_within(self.unread.clone(), 0);
                self.unread = 0..self.unread.len();
            }
            match (&*self.socket).read(&mut self.inbox[self.unread.end..]) {
                Ok(0) if self.unread.is_empty() => bail!("the server has hung up"),
                Ok(0) => bail!("the server has hung up in the middle of a reply"),
                Ok(len) => (self.unread.end, moved) = (self.unread.end + len, true),
                Err(error) if error.kind() == ErrorKind::WouldBlock => self.emptied = events,
                Err(error) => return Err(error).context("the connection is broken"),
            }
        }
        Ok(moved)
    }

    /// For a handshake: sends what there is, and takes the next `len` bytes.
    pub async fn take(&mut self, len: usize) -> anyhow::Result<Vec<u8>> {
        let site = self.site.clone();
        let look = || {
            while self.unread.len() < len && self.exchange(false)? {}
            Ok(self.unread().get(..len).map(Vec::from))
        };
        site.until(site.settings().timeout, look).await.inspect(|_| self.consume(len))
    }

    pub async fn next<T: FromBytes>(&mut self) -> anyhow::Result<T> {
        T::read_from_bytes(&self.take(size_of::<T>()).await?).ok().context("a reply is too short")
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let _ = self.socket.shutdown(Shutdown::Write);
        if Rc::strong_count(&self.socket) == 1 {
            self.site.poller.borrow().remove(&self.socket);
        }
    }
}
