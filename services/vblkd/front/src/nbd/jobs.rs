//! One connection's requests, from their header to the last byte of their reply, and their memory.
//!
//! Both are bounded, so a client that does not read its replies runs out and stops only itself.
//! Payloads are lists of equal chunks, which cannot fragment. Chunks and jobs are reused last
//! freed first, so that a light load touches few pages.

use std::collections::VecDeque;
use std::io;
use std::iter;
use std::os::fd::OwnedFd;

use vblk_os::Slice;
use vblk_os::socket::{self, Part};

use super::wire::{Header, MAX_PAYLOAD};

const MAX_JOBS: usize = 256;
const CHUNK: usize = 64 << 10;
/// The largest payload, and some more to overlap with it.
const CHUNKS: usize = (MAX_PAYLOAD as usize + (4 << 20)) / CHUNK;

#[derive(Default)]
pub struct Job {
    pub header: Header,
    /// Holds an earlier request's data until the client or the router has filled it.
    pub payload: Vec<Slice>,
    /// Sent ahead of the payload.
    pub reply: Vec<u8>,
}

impl Job {
    /// Copies `bytes` to `offset` in the payload.
    pub fn fill(&self, mut offset: usize, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let (chunk, at) = (&self.payload[offset / CHUNK], offset % CHUNK);
            let (here, rest) = bytes.split_at(bytes.len().min(chunk.len() - at));
            chunk.write(at, here);
            (offset, bytes) = (offset + here.len(), rest);
        }
    }

    fn parts(&self) -> impl Iterator<Item = Part<'_>> {
        iter::once(Part::Bytes(&self.reply)).chain(self.payload.iter().map(Part::Slice))
    }
}

#[derive(Default)]
pub struct Jobs {
    all: Vec<Job>,
    free: Vec<usize>,
    memory: Option<Slice>,
    /// Offsets in `memory`.
    free_chunks: Vec<usize>,
    /// The jobs whose replies are ready, and how many bytes of the first have been sent.
    outbox: VecDeque<usize>,
    sent: usize,
}

impl Jobs {
    /// A client gets its buffers only when it has finished the handshake.
    pub fn allocate_buffers(&mut self) -> io::Result<()> {
        self.memory = Some(Slice::anonymous(CHUNKS * CHUNK)?);
        self.free_chunks = (0..CHUNKS).rev().map(|chunk| chunk * CHUNK).collect();
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.free.len() == self.all.len()
    }

    /// Returns a job with a payload of `len` bytes, or `None` until enough others have ended.
    pub fn begin(&mut self, header: Header, len: usize) -> Option<usize> {
        let remaining = self.free_chunks.len().checked_sub(len.div_ceil(CHUNK))?;
        if self.free.is_empty() && self.all.len() < MAX_JOBS {
            self.free.push(self.all.len());
            self.all.push(Job::default());
        }
        let id = self.free.pop()?;
        let job = &mut self.all[id];
        job.header = header;
        if let Some(memory) = &self.memory {
            let chunks = self.free_chunks.drain(remaining..).rev().zip((0..len).step_by(CHUNK));
            job.payload.extend(chunks.map(|(at, done)| memory.slice(at, CHUNK.min(len - done))));
        }
        Some(id)
    }

    pub fn get(&mut self, id: usize) -> &mut Job {
        &mut self.all[id]
    }

    pub fn free_payload(&mut self, id: usize) {
        let base = self.memory.as_ref().map_or(0, |memory| memory.as_ptr().addr());
        let chunks = self.all[id].payload.drain(..).rev();
        self.free_chunks.extend(chunks.map(|chunk| chunk.as_ptr().addr() - base));
    }

    pub fn end(&mut self, id: usize) {
        self.free_payload(id);
        self.all[id].reply.clear();
        self.free.push(id);
    }

    /// The job ends when its reply and its payload have been sent.
    pub fn queue_reply(&mut self, id: usize) {
        self.outbox.push_back(id);
    }

    pub fn has_replies(&self) -> bool {
        !self.outbox.is_empty()
    }

    /// Sends as many replies as one system call will take.
    pub fn send(&mut self, socket: &OwnedFd) -> io::Result<()> {
        let parts = self.outbox.iter().flat_map(|&id| self.all[id].parts());
        self.sent += socket::send(socket, parts, self.sent)?;
        while let Some(&id) = self.outbox.front() {
            let job = &self.all[id];
            let len = job.reply.len() + job.payload.iter().map(Slice::len).sum::<usize>();
            let Some(beyond) = self.sent.checked_sub(len) else { break };
            self.sent = beyond;
            self.outbox.pop_front();
            self.end(id);
        }
        Ok(())
    }

    pub fn discard_replies(&mut self) {
        while let Some(id) = self.outbox.pop_front() {
            self.end(id);
        }
        self.sent = 0;
    }
}
