//! What outlives a connection and this process: which disk it is, and the writes that the server
//! has acknowledged and not flushed. Those are written again after each reconnect, so a server
//! that loses its cache loses nothing.

use anyhow::ensure;
use vblk_function::store::{Block, Uuid};
use vblk_os::Slice;
use vblk_ring::Op;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::hidden::HiddenHeaders;
use crate::server::{Command, Shape};

const LOG_BYTES: usize = 64 << 20;
/// A flush is sent unasked from here on.
const WANTS_FLUSH: usize = 24 << 20;
/// No write starts from here on. Those in flight have less data than the rest holds.
const IS_FULL: usize = LOG_BYTES - (16 << 20);

const DISK: usize = 0;
const FLAGS: usize = 64;
/// The start and the length of the log, in one word, so that a kill cannot part them.
const BOUNDS: usize = 72;
const MARKS: usize = 80;
const HIDDEN: usize = 256;
const LOG: usize = 4096;
pub const KEEP_BYTES: usize = LOG + LOG_BYTES;

pub const SECTOR: usize = 512;
/// How the reason for turning such a disk away begins.
pub const ANOTHER_DISK: &str = "it is another disk";
/// The reason for using a disk no more.
pub const TAKEN_OVER: &str =
    "another stack has taken it over, so this one neither reads nor writes it until `vblk down`";

/// The error for a server that does not have the disk that it had. It holds the rest of the sentence.
#[derive(Debug, thiserror::Error)]
#[error("{ANOTHER_DISK}{0}")]
pub struct AnotherDisk(pub String);

#[derive(Clone, Copy)]
pub enum Flag {
    /// Requests fail until there is a connection again.
    HasGivenUp,
    /// The server has taken a write.
    HasWritten,
    /// This node has had the server's reservation, and so never takes it from another host again.
    HasReserved,
    /// Another stack has written a later header of the same store.
    IsTaken,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Disk {
    pub identity: [u8; 16],
    pub block_size: u32,
    pub read_only: u16,
    pub unmaps: u16,
    /// Zero until a connection has been opened.
    pub size: u64,
}

/// The checksums of what has last been sent to the first sector, newest first.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Marks {
    sums: [u32; 8],
    /// The newest is a header that one of our functions keeps.
    is_ours: u64,
    /// The newest's store and generation, if it is in vblk's own format.
    store: Uuid,
    generation: u64,
}

fn store_of(sector: &[u8; SECTOR]) -> Option<(Uuid, u64)> {
    let mut block = Block::new_zeroed();
    block.as_mut_bytes()[..SECTOR].copy_from_slice(sector);
    let is_header = sector.starts_with(b"vblk") && !vblk_function::store::is_marker(sector);
    is_header.then(|| (block.store, block.generation.get()))
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Entry {
    op: u64,
    offset: u64,
    len: u64,
}

#[inline]
fn first_sector(command: &Command) -> Option<[u8; SECTOR]> {
    (command.offset == 0 && command.op.writes())
        .then(|| command.data.as_ref().map_or([0; SECTOR], |data| data.load(0)))
}

/// What the first sector is known by after this command, if that changes it.
#[inline]
pub fn mark_of(command: &Command) -> Option<u32> {
    first_sector(command).map(|sector| crc32c::crc32c(&sector))
}

#[derive(Clone)]
pub struct Keep {
    head: Slice,
    log: Slice,
    pub hidden: HiddenHeaders,
}

impl Keep {
    pub fn new(memory: &Slice) -> Self {
        Self {
            head: memory.slice(0, LOG),
            log: memory.slice(LOG, LOG_BYTES),
            hidden: HiddenHeaders(memory.slice(HIDDEN, LOG - HIDDEN)),
        }
    }

    pub fn disk(&self) -> Option<Disk> {
        Some(self.head.load::<Disk>(DISK)).filter(|disk| disk.size != 0)
    }

    pub fn has(&self, flag: Flag) -> bool {
        self.head.load::<u8>(FLAGS + flag as usize) != 0
    }

    pub fn set(&self, flag: Flag, value: bool) {
        self.head.store(FLAGS + flag as usize, &u8::from(value));
    }

    /// Whether the first sector is a header, which shows who has used the disk last.
    pub fn has_header(&self) -> bool {
        self.head.load::<Marks>(MARKS).is_ours != 0
    }

    /// Fails, now and for good, if a writer finds a later header of its store than it has written.
    pub fn check_not_taken(&self, sector: &[u8; SECTOR]) -> anyhow::Result<()> {
        let marks: Marks = self.head.load(MARKS);
        let is_later = |(store, generation)| store == marks.store && generation > marks.generation;
        if self.disk().is_some_and(|disk| disk.read_only == 0)
            && store_of(sector).is_some_and(is_later)
            && !marks.sums.contains(&crc32c::crc32c(sector))
        {
            self.set(Flag::IsTaken, true);
        }
        ensure!(!self.has(Flag::IsTaken), TAKEN_OVER);
        Ok(())
    }

    /// Checks that a connection is to the disk of the first one.
    pub fn check_shape(&self, new: &Shape) -> anyhow::Result<()> {
        let Some(old) = self.disk() else { return Ok(()) };
        ensure!(new.identity == old.identity, AnotherDisk(": its identity has changed".into()));
        let has_grown = new.size > old.size && old.identity != [0; 16];
        ensure!(
            new.size == old.size || has_grown,
            AnotherDisk(format!(": it has {} bytes, not {}", new.size, old.size))
        );
        ensure!(
            new.block_size <= old.block_size,
            "its blocks have grown to {} bytes",
            new.block_size
        );
        ensure!(!new.read_only || old.read_only != 0, "it has become read-only");
        Ok(())
    }

    /// The same by its first sector.
    pub fn check_sector(
        &self,
        shape: &Shape,
        writes: bool,
        sector: &[u8; SECTOR],
    ) -> anyhow::Result<()> {
        if self.disk().is_none() {
            self.mark(sector);
            let Shape { identity, block_size, size, .. } = *shape;
            let (read_only, unmaps) = ((shape.read_only || !writes).into(), shape.unmaps.into());
            let disk = Disk { identity, block_size, read_only, unmaps, size: 0 };
            self.head.store(DISK, &disk);
            self.head.store(DISK, &Disk { size, ..disk });
        }
        let marks: Marks = self.head.load(MARKS);
        // A reader has no say in what a header becomes.
        ensure!(
            marks.is_ours == 0 || !writes || marks.sums.contains(&crc32c::crc32c(sector)),
            AnotherDisk(", or someone else has used it: its header has changed".into())
        );
        Ok(())
    }

    fn mark(&self, sector: &[u8; SECTOR]) {
        let (mut marks, sum) = (self.head.load::<Marks>(MARKS), crc32c::crc32c(sector));
        if marks.sums[0] != sum {
            marks.sums.rotate_right(1);
            marks.sums[0] = sum;
        }
        marks.is_ours = (sector.starts_with(b"vblk") || sector.starts_with(b"LUKS")).into();
        (marks.store, marks.generation) = store_of(sector).unwrap_or_default();
        self.head.store(MARKS, &marks);
    }

    /// Precedes the sending of each command.
    #[inline]
    pub fn note(&self, command: &Command) {
        if let Some(sector) = first_sector(command) {
            self.mark(&sector);
        }
        if command.op.writes() {
            self.hidden.note(command);
        }
    }

    /// The first sector has durably had this mark, so a disk with an older one is an old copy.
    pub fn forget_marks_before(&self, mark: u32) {
        let mut marks = self.head.load::<Marks>(MARKS);
        if let Some(position) = marks.sums.iter().position(|sum| *sum == mark) {
            marks.sums[position..].fill(mark);
            self.head.store(MARKS, &marks);
        }
    }

    fn bounds(&self) -> [usize; 2] {
        self.head.load::<[u32; 2]>(BOUNDS).map(|it| it as usize)
    }

    fn set_bounds(&self, bounds: [usize; 2]) {
        std::sync::atomic::fence(std::sync::atomic::Ordering::Release);
        self.head.store(BOUNDS, &bounds.map(|it| u32::try_from(it).expect("inside the log")));
    }

    /// How many bytes the log has.
    pub fn logged(&self) -> usize {
        self.bounds()[1]
    }

    pub fn wants_flush(&self) -> bool {
        self.logged() >= WANTS_FLUSH
    }

    pub fn is_full(&self) -> bool {
        self.logged() >= IS_FULL
    }

    /// The bytes from `at` on, before and after the point where the log wraps.
    fn parts(&self, at: usize, len: usize) -> [Slice; 2] {
        let start = (self.bounds()[0] + at) % LOG_BYTES;
        let first = len.min(LOG_BYTES - start);
        [self.log.slice(start, first), self.log.slice(0, len - first)]
    }

    pub fn append(&self, Command { op, offset, len, data }: &Command) {
        let [start, mut end] = self.bounds();
        let entry = Entry { op: *op as u64, offset: *offset, len: *len };
        let [first, second] = self.parts(end, size_of::<Entry>());
        first.write(0, &entry.as_bytes()[..first.len()]);
        second.write(0, &entry.as_bytes()[first.len()..]);
        end += size_of::<Entry>();
        if let Some(data) = data {
            let [first, second] = self.parts(end, data.len());
            first.copy_from(0, &data.slice(0, first.len()));
            second.copy_from(0, &data.slice(first.len(), second.len()));
            end += data.len();
        }
        assert!(end <= LOG_BYTES, "the router's pool is smaller than the room that is left");
        self.set_bounds([start, end]);
    }

    /// Drops the first `len` bytes. An empty log starts over, so that few pages are ever touched.
    pub fn flushed(&self, len: usize) {
        let [start, logged] = self.bounds();
        self.set_bounds(if len == logged {
            [0, 0]
        } else {
            [(start + len) % LOG_BYTES, logged - len]
        });
    }

    /// The entry at `at`, which moves on past it. Its data is copied to `buffer`.
    pub fn read(&self, at: &mut usize, buffer: &Slice) -> Option<Command> {
        let mut take = |len: usize| {
            let [first, second] = (*at + len <= self.logged()).then(|| self.parts(*at, len))?;
            let taken = buffer.get(0, len)?;
            taken.copy_from(0, &first);
            taken.copy_from(first.len(), &second);
            *at += len;
            Some(taken)
        };
        let Entry { op, offset, len } = take(size_of::<Entry>())?.load(0);
        let op = [Op::Write, Op::Zero, Op::Unmap].into_iter().find(|it| *it as u64 == op)?;
        let data = if op == Op::Write { Some(take(len.try_into().ok()?)?) } else { None };
        Some(Command { op, offset, len, data })
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    #[test]
    fn log_gives_back_what_was_not_flushed_however_it_wraps() {
        let keep = Keep::new(&Slice::anonymous(KEEP_BYTES).unwrap());
        let [data, buffer] = [(); 2].map(|()| Slice::anonymous(128 << 10).unwrap());
        let (mut rng, mut model) = (fastrand::Rng::with_seed(1), VecDeque::new());
        for serial in 0..6000u64 {
            let (len, before) = (rng.usize(1..=256) * 512, keep.logged());
            let data = rng.bool().then(|| data.slice(0, len));
            data.iter()
                .for_each(|data| [0, len - 8].into_iter().for_each(|at| data.store(at, &serial)));
            let op = if data.is_some() { Op::Write } else { Op::Unmap };
            keep.append(&Command { op, offset: serial, len: len as u64, data });
            model.push_back((op, serial, len, keep.logged() - before));
            if keep.wants_flush() {
                keep.flushed(model.drain(..rng.usize(..model.len())).map(|it| it.3).sum());
                let mut at = 0;
                for &(op, serial, len, _) in &model {
                    let found = keep.read(&mut at, &buffer).unwrap();
                    assert_eq!((found.op, found.offset, found.len), (op, serial, len as u64));
                    let ends = found.data.map(|data| [data.load(0), data.load(len - 8)]);
                    assert_eq!(ends, (op == Op::Write).then_some([serial; 2]));
                }
                assert!(keep.read(&mut at, &buffer).is_none());
            }
        }
    }
}
