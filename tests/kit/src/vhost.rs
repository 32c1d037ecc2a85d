//! A vhost-user-blk client on libblkio: it sleeps on its completion eventfd.
//!
//! The shared memory is cut into slots, each the buffer of at most one request. The device may
//! write to a slot while its request is in flight, so only idle slots are ever lent out.
//! libblkio does not reconnect: a client survives the death of the router, but not of the stack.
#![allow(unsafe_code)]

use std::io;
use std::mem::MaybeUninit;
use std::path::Path;

use blkio::{Blkio, Blkioq, Completion, MemoryRegion, ReqFlags};

use crate::forks::ForkGuard;
use crate::traffic::Lane;
use crate::wait::bounded;
use crate::{DEADLINE, MIB};

const VHOST_USER: &str = "virtio-blk-vhost-user";

/// A request. Ranges are an offset and a length, in bytes.
#[derive(Clone, Copy, Debug)]
pub enum Op {
    Read(usize, usize),
    Write(usize, usize),
    Discard(usize, usize),
    Zero { offset: usize, len: usize, unmap: bool },
    Flush,
}

pub struct Vhost {
    // Before `blkio`, which owns the memory that the queues point into. Only benchmarks use
    // any but the first.
    queues: Vec<Blkioq>,
    blkio: Blkio,
    memory: MemoryRegion,
    busy: [bool; Self::SLOTS],
    /// How far past a page boundary each buffer starts.
    skew: usize,
    _forks: ForkGuard,
}

impl Vhost {
    /// The most requests in flight.
    pub const SLOTS: usize = 64;
    pub const QUEUES: usize = 4;
    /// The longest single read or write.
    pub const SLOT_LEN: usize = MIB;
    /// An odd number of pages, or the slots' first pages would all compete for the same cache sets.
    const STRIDE: usize = Self::SLOT_LEN + 4096;

    pub fn connect(socket: &Path) -> io::Result<Self> {
        Self::open(VHOST_USER, socket, ("read-only", false), None)
    }

    /// With up to this many queues, each long enough for any benchmark.
    pub fn with_queues(socket: &Path, queues: usize) -> io::Result<Self> {
        Self::open(VHOST_USER, socket, ("read-only", false), Some(queues))
    }

    /// The same client on a block device, through io_uring and past the page cache.
    pub fn on_device(path: &Path) -> io::Result<Self> {
        Self::open("io_uring", path, ("direct", true), None)
    }

    /// libblkio refuses a read-only disk unless it is asked for one.
    pub fn connect_read_only(socket: &Path) -> io::Result<Self> {
        Self::open(VHOST_USER, socket, ("read-only", true), None)
    }

    fn open(
        driver: &'static str,
        socket: &Path,
        flag: (&'static str, bool),
        queues: Option<usize>,
    ) -> io::Result<Self> {
        let socket = socket.to_str().unwrap().to_owned();
        let handshake = move || -> blkio::Result<Self> {
            let forks = ForkGuard::default();
            let mut blkio = Blkio::new(driver)?;
            blkio.set_str("path", &socket)?;
            blkio.set_bool(flag.0, flag.1)?;
            blkio.connect()?;
            if let Some(queues) = queues {
                let most = blkio.get_i32("max-queues")?;
                blkio.set_i32("num-queues", most.min(queues.try_into().unwrap()))?;
                blkio.set_i32("queue-size", 512)?;
            }
            let queues = blkio.start()?.queues;
            let memory = blkio.alloc_mem_region(Self::SLOTS * Self::STRIDE)?;
            blkio.map_mem_region(&memory)?;
            Ok(Self { queues, blkio, memory, busy: [false; Self::SLOTS], skew: 0, _forks: forks })
        };
        bounded("the vhost-user handshake", handshake).map_err(io::Error::other)
    }

    /// Moves every buffer this many bytes off its page boundary.
    pub fn misaligned(self, skew: usize) -> Self {
        assert!(self.is_idle() && skew <= Self::STRIDE - Self::SLOT_LEN);
        Self { skew, ..self }
    }

    pub fn max_queues(&self) -> usize {
        self.blkio.get_i32("max-queues").unwrap().try_into().unwrap()
    }

    pub fn size(&self) -> usize {
        self.blkio.get_u64("capacity").unwrap().try_into().unwrap()
    }

    pub fn block_size(&self) -> usize {
        self.blkio.get_i32("request-alignment").unwrap().try_into().unwrap()
    }

    /// Reads any length, a slot at a time.
    pub fn read(&mut self, offset: usize, len: usize) -> io::Result<Vec<u8>> {
        let mut data = Vec::with_capacity(len);
        while data.len() < len {
            let piece = Self::SLOT_LEN.min(len - data.len());
            // A read that leaves the buffer alone must not pass by showing the last write.
            self.buffer(0)[..piece].fill(0xa5);
            self.call(Op::Read(offset + data.len(), piece))?;
            data.extend(&self.buffer(0)[..piece]);
        }
        Ok(data)
    }

    /// Writes any length, a slot at a time.
    pub fn write(&mut self, offset: usize, data: &[u8]) -> io::Result<()> {
        for (index, piece) in data.chunks(Self::SLOT_LEN).enumerate() {
            self.buffer(0)[..piece.len()].copy_from_slice(piece);
            self.call(Op::Write(offset + index * Self::SLOT_LEN, piece.len()))?;
        }
        Ok(())
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.call(Op::Flush)
    }

    pub fn discard(&mut self, offset: usize, len: usize) -> io::Result<()> {
        self.call(Op::Discard(offset, len))
    }

    pub fn write_zeroes(&mut self, offset: usize, len: usize, unmap: bool) -> io::Result<()> {
        self.call(Op::Zero { offset, len, unmap })
    }

    fn call(&mut self, op: Op) -> io::Result<()> {
        assert!(self.is_idle(), "other requests are in flight");
        self.submit(0, op);
        let mut done = Vec::new();
        self.complete(&mut done);
        done.remove(0).1
    }

    pub fn is_idle(&self) -> bool {
        !self.busy.contains(&true)
    }

    /// The buffer of a slot that has no request in flight.
    pub fn buffer(&mut self, slot: usize) -> &mut [u8] {
        // SAFETY: the slot lies inside `memory`, which is zero-filled at first and mapped for as
        // long as `self.blkio` lives. It is idle, so the device leaves it alone, and it cannot be
        // submitted or lent again while this borrow of `self` lasts.
        unsafe { std::slice::from_raw_parts_mut(self.idle_slot(slot), Self::SLOT_LEN) }
    }

    pub fn queues(&self) -> usize {
        self.queues.len()
    }

    /// Its first queues, with the memory shared out among them.
    pub(crate) fn lanes(&mut self, count: usize) -> impl Iterator<Item = Lane<'_>> {
        assert!(self.is_idle());
        let (disk_size, MemoryRegion { addr, len, .. }) = (self.size(), self.memory);
        // SAFETY: as in `buffer`. A lane's user waits for each request before it uses the buffer.
        let memory = unsafe { std::slice::from_raw_parts_mut(addr as *mut u8, len) };
        let parts = self.queues[..count]
            .iter_mut()
            .zip(memory.chunks_mut(Self::SLOTS / count * Self::STRIDE));
        parts.map(move |(queue, memory)| Lane { queue, memory, disk_size })
    }

    fn idle_slot(&self, slot: usize) -> *mut u8 {
        assert!(!self.busy[slot], "slot {slot} is in flight");
        (self.memory.addr + slot * Self::STRIDE + self.skew) as *mut u8
    }

    /// Queues a request on an idle slot. The device hears of it in [`Vhost::send`] or [`Vhost::complete`].
    pub fn submit(&mut self, slot: usize, op: Op) {
        let buffer = self.idle_slot(slot);
        if let Op::Read(_, len) | Op::Write(_, len) = op {
            assert!(len <= Self::SLOT_LEN);
        }
        self.busy[slot] = true;
        let (queue, plain) = (&mut self.queues[0], ReqFlags::empty());
        match op {
            Op::Read(offset, len) => queue.read(offset as u64, buffer, len, slot, plain),
            Op::Write(offset, len) => queue.write(offset as u64, buffer, len, slot, plain),
            Op::Discard(offset, len) => queue.discard(offset as u64, len as u64, slot, plain),
            Op::Zero { offset, len, unmap } => {
                let flags = if unmap { plain } else { ReqFlags::NO_UNMAP };
                queue.write_zeroes(offset as u64, len as u64, slot, flags);
            }
            Op::Flush => queue.flush(slot, plain),
        }
    }

    /// Sends what is queued, and leaves it in flight.
    pub fn send(&mut self) {
        self.queues[0].do_io(&mut [], 0, None, None).unwrap();
    }

    /// Sleeps until a request finishes, and appends the slot and result of all that have.
    pub fn complete(&mut self, done: &mut Vec<(usize, io::Result<()>)>) {
        let mut entries = [const { MaybeUninit::<Completion>::uninit() }; Self::SLOTS];
        let count = self.queues[0].do_io(&mut entries, 1, Some(&mut { DEADLINE }), None);
        for entry in &entries[..count.expect("no request completed")] {
            // SAFETY: `do_io` has filled in as many entries as it returned.
            let Completion { user_data: slot, ret, .. } = *unsafe { entry.assume_init_ref() };
            assert!(self.busy[slot], "a request completed twice");
            self.busy[slot] = false;
            done.push(match ret {
                0 => (slot, Ok(())),
                _ => (slot, Err(io::Error::from_raw_os_error(-ret))),
            });
        }
    }
}
