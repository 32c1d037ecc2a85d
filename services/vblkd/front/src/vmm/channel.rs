//! A VMM's socket: whole messages in, replies out, and never a wait.
//!
//! Messages are only peeked at, which copies their handles too. They leave the socket after they
//! have been committed, and a reply enters it after it has been. The kernel counts both in kept
//! memory, so the next router knows what is left to do of either.
//!
//! An NVMe doorbell is a message, so one peek takes as many as there are, and none allocates. The
//! kernel ends a peek with the first bytes that carry handles, so those belong to its last message.

use std::io::{self, ErrorKind, IoSliceMut};
use std::iter::once;
use std::mem::{self, MaybeUninit};
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;

use rustix::io::Errno;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, recvmsg};
use serde::Serialize;
use serde::de::DeserializeOwned;
use vblk_os::stream::Tally;
use vblk_os::{Interest, Ready};
use zerocopy::{FromBytes, IntoBytes};

use super::journal::Journal;
use super::{Connection, Handles, Held, Seat, nonsense, part};
use crate::Port;
use crate::guest_memory::Memory;

/// For one message or reply.
pub const MAX_HANDLES: usize = 32;
pub const MAX_MESSAGE: usize = 8192;

/// Gives the length of the message that starts with these bytes, up to [`MAX_MESSAGE`]. While they
/// are too few to tell, it gives the length of a header.
pub type Framing = fn(&[u8]) -> io::Result<usize>;

pub struct Channel {
    socket: Rc<OwnedFd>,
    framing: Framing,
    pub handles: Handles,
    journal: Journal,
    received: Tally,
    sent: Tally,
    /// There may be something to do, or no event would tell of it.
    is_ready: bool,
    /// Bytes may have come since the last peek.
    may_have_input: bool,
    /// The client has closed its end, which takes one more peek to reach.
    is_closing: bool,
    input: Box<[u8]>,
    /// What follows the last message that was given out.
    unread: Range<usize>,
    /// The handles of the last message in `unread`, and how many of them the keeper has.
    early_handles: Vec<OwnedFd>,
    kept_early_handles: usize,
    has_early_deposit: bool,
    /// It goes with the first byte of the reply.
    reply_handle: Option<Held<OwnedFd>>,
}

impl Channel {
    /// Goes on from where the last router was, if it left any deposits. Events come with `id`.
    pub fn open(
        Connection { key, socket, deposits }: Connection,
        framing: Framing,
        id: u32,
        port: &dyn Port,
    ) -> io::Result<Self> {
        let mut handles = Handles::new(key, deposits);
        let journal = Journal::open(&mut handles, port)?;
        let [received, sent] = journal.tallies();
        port.poller().add(&*socket, port.key(id), Interest::EdgeBothWays)?;
        let mut channel = Self {
            socket,
            framing,
            handles,
            journal,
            received,
            sent,
            is_ready: true,
            may_have_input: true,
            is_closing: false,
            input: vec![0; MAX_MESSAGE].into(),
            unread: 0..0,
            early_handles: Vec::new(),
            kept_early_handles: 0,
            has_early_deposit: false,
            reply_handle: None,
        };
        channel.recover_input()?;
        channel.recover_output()?;
        Ok(channel)
    }

    fn recover_input(&mut self) -> io::Result<()> {
        let (handled, received) = (self.journal.progress.handled, self.received.count());
        let gap = usize::try_from(handled.abs_diff(received)).ok().filter(|it| *it <= MAX_MESSAGE);
        let gap = gap.ok_or_else(|| nonsense("its messages"))?;
        if received > handled {
            self.unread = 0..gap;
            self.journal.partial_message().read(0, &mut self.input[..gap]);
        }
        let Some(mut deposit) = self.handles.take_deposit(part::EARLY_HANDLES) else {
            return Ok(());
        };
        self.has_early_deposit = true;
        let [start, end, earlier] =
            <[u64; 3]>::read_from_bytes(&deposit.note).map_err(|_| nonsense("its messages"))?;
        if start == handled {
            if received < end {
                // The newest are still in the socket.
                deposit.handles.truncate(earlier.try_into().unwrap_or(0));
            }
            self.kept_early_handles = deposit.handles.len();
            self.early_handles = deposit.handles;
        }
        Ok(())
    }

    fn recover_output(&mut self) -> io::Result<()> {
        let (progress, sent) = (self.journal.progress, self.sent.count());
        if !(progress.reply_start..=progress.reply_end()).contains(&sent) {
            return Err(nonsense("a reply"));
        }
        let has_handle = progress.reply_handle != 0 && sent == progress.reply_start;
        self.reply_handle = self.handles.adopt(has_handle.then_some(progress.reply_handle))?;
        Ok(())
    }

    pub fn event(&mut self, ready: Ready) {
        self.is_ready = true;
        self.may_have_input = true;
        self.is_closing |= ready.closed;
    }

    #[inline]
    pub fn is_ready(&self) -> bool {
        self.is_ready
    }

    /// Puts the next message into `message` and returns its handles, once it is whole and the last
    /// reply has been sent. The message before it must have been committed.
    #[inline]
    pub fn receive(
        &mut self,
        message: &mut Vec<u8>,
        port: &dyn Port,
    ) -> io::Result<Option<Vec<OwnedFd>>> {
        self.flush()?;
        while !self.owes_reply() {
            let unread = &self.input[self.unread.clone()];
            let len = (self.framing)(unread)?;
            if let Some(whole) = unread.get(..len) {
                message.clear();
                message.extend_from_slice(whole);
                self.unread.start += len;
                self.journal.progress.handled += len as u64;
                if !self.unread.is_empty() {
                    return Ok(Some(Vec::new()));
                }
                self.kept_early_handles = 0;
                return Ok(Some(mem::take(&mut self.early_handles)));
            }
            self.keep_partial_message(port)?;
            self.consume()?;
            if !self.may_have_input {
                break;
            }
            // With handles in hand, no further than the end of their message.
            self.peek(if self.early_handles.is_empty() { MAX_MESSAGE } else { len })?;
        }
        self.is_ready = false;
        Ok(None)
    }

    /// Where in the stream the last peek ended.
    fn peeked(&self) -> u64 {
        self.journal.progress.handled + self.unread.len() as u64
    }

    /// A peek cannot see past handles, so the start of a message has to leave the socket early.
    fn keep_partial_message(&mut self, port: &dyn Port) -> io::Result<()> {
        self.input.copy_within(self.unread.clone(), 0);
        self.unread = 0..self.unread.len();
        if !self.unread.is_empty() {
            self.journal.partial_message().write(0, &self.input[self.unread.clone()]);
        }
        let key = self.handles.key(part::EARLY_HANDLES);
        if self.early_handles.len() > self.kept_early_handles {
            let note =
                [self.journal.progress.handled, self.peeked(), self.kept_early_handles as u64];
            let handles: Vec<_> = self.early_handles.iter().map(AsFd::as_fd).collect();
            port.keep_noted(key, note.as_bytes(), &handles)?;
            self.kept_early_handles = handles.len();
            self.has_early_deposit = true;
        } else if self.early_handles.is_empty() && mem::take(&mut self.has_early_deposit) {
            port.release(key);
        }
        Ok(())
    }

    /// Takes all that has been peeked at out of the socket.
    fn consume(&mut self) -> io::Result<()> {
        while let left @ 1.. = self.peeked().saturating_sub(self.received.count()) {
            let sink = self.journal.sink(left);
            if self.received.receive(self.socket.as_fd(), once(&sink), 0)?.len == 0 {
                return Err(ErrorKind::UnexpectedEof.into());
            }
        }
        Ok(())
    }

    /// Adds what the socket has to `unread`, until that is `len` bytes long.
    fn peek(&mut self, len: usize) -> io::Result<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_HANDLES))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let into = &mut [IoSliceMut::new(&mut self.input[self.unread.end..len])];
        let flags = RecvFlags::PEEK | RecvFlags::CMSG_CLOEXEC;
        let peeked = match recvmsg(&*self.socket, into, &mut control, flags) {
            Err(Errno::AGAIN) => {
                self.may_have_input = false;
                return Ok(());
            }
            other => other?,
        };
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(more) = message {
                self.early_handles.extend(more);
            }
        }
        self.unread.end += peeked.bytes;
        if peeked.bytes == 0 {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        if peeked.flags.contains(ReturnFlags::CTRUNC) || self.early_handles.len() > MAX_HANDLES {
            return Err(io::Error::other("a message has too many handles, or we may open no more"));
        }
        // A peek that nothing cut short has seen all there is, and more will come with an event.
        self.may_have_input =
            self.unread.end == len || !self.early_handles.is_empty() || self.is_closing;
        Ok(())
    }

    /// Sets the reply to the last message. The next commit sends it.
    pub fn reply(&mut self, header: &[u8], body: &[u8], handle: Option<Held<OwnedFd>>) {
        self.journal.set_reply(header, body, handle.as_ref().map(Held::number));
        self.reply_handle = handle;
    }

    /// Ends a message that has changed nothing that the snapshot has.
    #[inline]
    pub fn commit(&mut self) -> io::Result<()> {
        self.journal.commit();
        self.flush()
    }

    /// Commits the device as it is now, and with it the last message and its reply.
    pub fn commit_snapshot(
        &mut self,
        device: &impl Serialize,
        memory: &Memory,
        port: &dyn Port,
    ) -> io::Result<()> {
        // A line of JSON, then the regions, which can be too many to spell out each time.
        let mut snapshot = serde_json::to_vec(device)?;
        snapshot.push(b'\n');
        memory.save(&mut snapshot);
        self.journal.set_snapshot(&snapshot)?;
        self.commit()?;
        self.handles.release_unused(port);
        Ok(())
    }

    /// Returns the device of the last snapshot, if there is one, and fills `memory` from it.
    pub fn restore<T: DeserializeOwned>(&mut self, memory: &mut Memory) -> io::Result<Option<T>> {
        let snapshot = self.journal.snapshot();
        if snapshot.is_empty() {
            return Ok(None);
        }
        let mut parts = snapshot.splitn(2, |byte| *byte == b'\n');
        let device = parts.next().and_then(|line| serde_json::from_slice(line).ok());
        let (device, regions) = device.zip(parts.next()).ok_or_else(|| nonsense("its device"))?;
        memory.restore(regions, &mut self.handles)?;
        Ok(Some(device))
    }

    #[inline]
    fn owes_reply(&self) -> bool {
        self.sent.count() < self.journal.progress.reply_end()
    }

    #[inline]
    fn flush(&mut self) -> io::Result<()> {
        while self.owes_reply() {
            let (socket, reply) = (self.socket.as_fd(), self.journal.reply());
            let done = self.sent.count() - self.journal.progress.reply_start;
            let done = usize::try_from(done).map_err(io::Error::other)?;
            let result = match &self.reply_handle {
                Some(held) => self.sent.send_with_handle(socket, &reply, held.handle.as_fd()),
                None => self.sent.send(socket, &reply, once(0..reply.len()), done),
            };
            match result {
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                other => other?,
            }
            self.reply_handle = None;
        }
        Ok(())
    }

    /// Hangs up. Bytes that were left in the socket would show the client a reset instead of an end.
    pub fn close(mut self, seat: &mut Seat, port: &dyn Port) {
        seat.hang_up(port);
        let _ = self.consume();
    }
}
