//! A random, self-checking load on a thread of its own, for a test to do harm under.
//!
//! It mixes reads, writes, zeroing and flushes, and checks every read against a model of what was
//! acknowledged. Requests in flight never overlap, so each read has exactly one right answer.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread::{self, JoinHandle};

use fastrand::Rng;

use crate::{Op, Vhost, assert_same, noise, wait_until};

const BLOCK: usize = 4096;
/// Longer than a default cluster, so that requests get split.
const MAX_BLOCKS: usize = 24;

/// A client that can have many requests in flight, each in a slot with a buffer of its own.
pub trait Device: Send + 'static {
    fn buffer(&mut self, slot: usize) -> &mut [u8];
    fn submit(&mut self, slot: usize, op: Op);
    /// Sleeps until it is told of progress, and appends the slot and result of all that has finished.
    fn complete(&mut self, done: &mut Vec<(usize, io::Result<()>)>);
    fn is_idle(&self) -> bool;
    fn read(&mut self, offset: usize, len: usize) -> io::Result<Vec<u8>>;
}

impl Device for Vhost {
    fn buffer(&mut self, slot: usize) -> &mut [u8] {
        self.buffer(slot)
    }

    fn submit(&mut self, slot: usize, op: Op) {
        self.submit(slot, op);
    }

    fn complete(&mut self, done: &mut Vec<(usize, io::Result<()>)>) {
        self.complete(done);
    }

    fn is_idle(&self) -> bool {
        self.is_idle()
    }

    fn read(&mut self, offset: usize, len: usize) -> io::Result<Vec<u8>> {
        self.read(offset, len)
    }
}

#[derive(Clone, Copy)]
enum Block {
    /// Never written by this load: under crypt, that reads as anything.
    Unknown,
    Zero,
    Noise(u64),
}

impl Block {
    fn bytes(self) -> Option<Vec<u8>> {
        match self {
            Self::Unknown => None,
            Self::Zero => Some(vec![0; BLOCK]),
            Self::Noise(seed) => Some(noise(seed, BLOCK)),
        }
    }
}

/// What a load left on the disk.
pub struct Model(Vec<Block>);

impl Model {
    /// How much of the start of the disk the load covered, in bytes.
    pub fn span(&self) -> usize {
        self.0.len() * BLOCK
    }

    /// Asserts that `image`, the first [`Model::span`] bytes of a disk, holds all that was written.
    #[track_caller]
    pub fn verify(&self, image: &[u8]) {
        assert_eq!(image.len(), self.span());
        self.check(0, image);
    }

    #[track_caller]
    fn check(&self, first: usize, data: &[u8]) {
        for (block, got) in (first..).zip(data.chunks(BLOCK)) {
            if let Some(want) = self.0[block].bytes().filter(|want| want != got) {
                assert_same(got, &want, &format!("the block at {:#x}", block * BLOCK));
            }
        }
    }
}

#[derive(Default)]
struct Shared {
    stop: AtomicBool,
    completed: AtomicU64,
}

/// A running load. Any error or wrong byte fails the next call on it.
pub struct Load<D = Vhost> {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<(D, Model)>>,
}

impl<D: Device> Load<D> {
    /// Keeps `depth` requests in flight on the first `span` bytes of the disk.
    pub fn start(client: D, seed: u64, depth: usize, span: usize) -> Self {
        assert!(span / BLOCK >= 2 * depth * MAX_BLOCKS, "the span is too small for this depth");
        let shared = Arc::<Shared>::default();
        let worker = Worker {
            client,
            rng: Rng::with_seed(seed),
            model: Model(vec![Block::Unknown; span / BLOCK]),
            slots: vec![(Op::Flush, 0..0); depth],
            shared: shared.clone(),
        };
        Self { shared, thread: Some(thread::spawn(|| worker.run())) }
    }

    /// Waits until `requests` more have completed.
    #[track_caller]
    pub fn advance(&self, requests: u64) {
        let goal = self.shared.completed.load(Relaxed) + requests;
        wait_until("the load to advance", || {
            assert!(!self.thread.as_ref().unwrap().is_finished(), "the load failed");
            self.shared.completed.load(Relaxed) >= goal
        });
    }

    /// Stops, without a flush, and checks the whole span.
    #[track_caller]
    pub fn finish(mut self) -> (D, Model) {
        self.shared.stop.store(true, Relaxed);
        let (mut client, model) = self.thread.take().unwrap().join().expect("the load failed");
        model.verify(&client.read(0, model.span()).unwrap());
        (client, model)
    }
}

impl<D> Drop for Load<D> {
    fn drop(&mut self) {
        self.shared.stop.store(true, Relaxed);
    }
}

struct Worker<D> {
    client: D,
    rng: Rng,
    /// Updated at submission: nothing reads those blocks before the request completes.
    model: Model,
    /// Each slot's request and the blocks that it has to itself.
    slots: Vec<(Op, Range<usize>)>,
    shared: Arc<Shared>,
}

impl<D: Device> Worker<D> {
    fn run(mut self) -> (D, Model) {
        (0..self.slots.len()).for_each(|slot| self.submit(slot));
        let mut done = Vec::new();
        while !self.client.is_idle() {
            self.client.complete(&mut done);
            for (slot, result) in done.drain(..) {
                let (op, _) = self.slots[slot];
                result.unwrap_or_else(|error| panic!("{op:x?} failed: {error}"));
                if let Op::Read(offset, len) = op {
                    self.model.check(offset / BLOCK, &self.client.buffer(slot)[..len]);
                }
                self.shared.completed.fetch_add(1, Relaxed);
                if !self.shared.stop.load(Relaxed) {
                    self.submit(slot);
                }
            }
        }
        (self.client, self.model)
    }

    fn submit(&mut self, slot: usize) {
        let blocks = self.free_range();
        let (offset, len) = (blocks.start * BLOCK, blocks.len() * BLOCK);
        let buffer = &mut self.client.buffer(slot)[..len];
        let model = &mut self.model.0[blocks.clone()];
        let op = match self.rng.u8(..200) {
            0 => Op::Flush,
            1..10 => {
                model.fill(Block::Zero);
                Op::Zero { offset, len, unmap: self.rng.bool() }
            }
            10..110 => {
                for (block, bytes) in model.iter_mut().zip(buffer.chunks_mut(BLOCK)) {
                    *block = Block::Noise(self.rng.u64(..));
                    bytes.copy_from_slice(&block.bytes().unwrap());
                }
                Op::Write(offset, len)
            }
            _ => {
                buffer.fill(0xa5);
                Op::Read(offset, len)
            }
        };
        self.client.submit(slot, op);
        self.slots[slot] = (op, blocks);
    }

    fn free_range(&mut self) -> Range<usize> {
        loop {
            let len = if self.rng.bool() { 1 } else { self.rng.usize(1..=MAX_BLOCKS) };
            let start = self.rng.usize(..=self.model.0.len() - len);
            let clear = |taken: &Range<usize>| taken.end <= start || start + len <= taken.start;
            if self.slots.iter().all(|(_, taken)| clear(taken)) {
                return start..start + len;
            }
        }
    }
}
