//! The kept memory of a connection: how far its messages have been handled, the last reply, and
//! the snapshot of the device.
//!
//! [`Progress`] is the only thing that is committed. All that it refers to is written beforehand,
//! in places of which the progress before it has no further need.

use std::io;

use vblk_os::Slice;
use vblk_os::stream::Tally;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::{Handles, MAX_MESSAGE, nonsense, part};
use crate::{Kept, Port};

/// Changes whenever a router could misread what an earlier release has kept for a VMM.
const FORMAT: u64 = 1;
/// Enough for a device with 32,768 regions of memory.
const MAX_SNAPSHOT: usize = 2 << 20;

const FORMAT_AT: usize = 0;
const PROGRESS_AT: usize = FORMAT_AT + size_of::<u64>();
const TALLIES_AT: usize = PROGRESS_AT + Kept::room_for::<Progress>();
const SINK_AT: usize = TALLIES_AT + 2 * Tally::BYTES;
const REPLY_AT: usize = SINK_AT + MAX_MESSAGE;
const PARTIAL_AT: usize = REPLY_AT + MAX_MESSAGE;
const SNAPSHOTS_AT: usize = PARTIAL_AT + MAX_MESSAGE;
const BYTES: usize = SNAPSHOTS_AT + 2 * MAX_SNAPSHOT;

/// Positions count bytes from the start of the connection.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Progress {
    /// The end of the last message that has been handled.
    pub handled: u64,
    /// Where the last reply starts among all that is sent.
    pub reply_start: u64,
    reply_len: usize,
    /// Zero if there is no snapshot yet.
    snapshot_len: usize,
    /// The part that has the reply's handle, or zero.
    pub reply_handle: u16,
    /// Which of the two places has the snapshot.
    snapshot_place: u16,
    padding: u32,
}

impl Progress {
    #[inline]
    pub fn reply_end(&self) -> u64 {
        self.reply_start + self.reply_len as u64
    }
}

pub struct Journal {
    kept: Kept,
    /// What the next commit will say.
    pub progress: Progress,
}

impl Journal {
    /// Goes on with the last router's journal, or starts one if it left none.
    pub fn open(handles: &mut Handles, port: &dyn Port) -> io::Result<Self> {
        let kept = match handles.take_deposit(part::JOURNAL) {
            Some(deposit) => Kept::adopt(deposit, BYTES)?,
            None => Kept::create(port, handles.key(part::JOURNAL), BYTES)?,
        };
        if ![0, FORMAT].contains(&kept.load(FORMAT_AT)) {
            return Err(io::Error::other("another release has kept its state in another format"));
        }
        kept.store(FORMAT_AT, &FORMAT);
        let progress = kept.committed(PROGRESS_AT).unwrap_or_else(Progress::new_zeroed);
        let is_sound = progress.reply_len <= MAX_MESSAGE
            && progress.snapshot_len <= MAX_SNAPSHOT
            && progress.snapshot_place < 2
            && i64::try_from(progress.handled | progress.reply_start).is_ok();
        is_sound.then_some(Self { kept, progress }).ok_or_else(|| nonsense("its messages"))
    }

    /// The counts of the bytes that have been received, and sent.
    pub fn tallies(&self) -> [Tally; 2] {
        [0, Tally::BYTES].map(|at| Tally::new(self.kept.slice(TALLIES_AT + at, Tally::BYTES)))
    }

    /// Room for up to `len` bytes that are only to be taken out of the socket.
    #[inline]
    pub fn sink(&self, len: u64) -> Slice {
        self.kept.slice(SINK_AT, len.try_into().unwrap_or(usize::MAX).min(MAX_MESSAGE))
    }

    /// Holds what has left the socket of a message that is not whole yet.
    pub fn partial_message(&self) -> Slice {
        self.kept.slice(PARTIAL_AT, MAX_MESSAGE)
    }

    pub fn reply(&self) -> Slice {
        self.kept.slice(REPLY_AT, self.progress.reply_len)
    }

    /// The reply before this one must have been sent whole.
    pub fn set_reply(&mut self, header: &[u8], body: &[u8], handle: Option<u16>) {
        self.progress.reply_start = self.progress.reply_end();
        self.progress.reply_len = header.len() + body.len();
        self.progress.reply_handle = handle.unwrap_or(0);
        let reply = self.kept.slice(REPLY_AT, MAX_MESSAGE);
        reply.write(0, header);
        reply.write(header.len(), body);
    }

    fn snapshot_at(&self) -> usize {
        SNAPSHOTS_AT + usize::from(self.progress.snapshot_place) * MAX_SNAPSHOT
    }

    pub fn snapshot(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.progress.snapshot_len];
        self.kept.read(self.snapshot_at(), &mut bytes);
        bytes
    }

    /// A commit must come between any two calls.
    pub fn set_snapshot(&mut self, bytes: &[u8]) -> io::Result<()> {
        if bytes.len() > MAX_SNAPSHOT {
            return Err(io::Error::other("the state of its device takes more than 2 MiB"));
        }
        self.progress.snapshot_place ^= 1;
        self.progress.snapshot_len = bytes.len();
        self.kept.write(self.snapshot_at(), bytes);
        Ok(())
    }

    #[inline]
    pub fn commit(&self) {
        self.kept.commit(PROGRESS_AT, &self.progress);
    }
}
