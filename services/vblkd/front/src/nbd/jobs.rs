//! One connection's requests, from their header to the last byte of their reply, and their memory.
//!
//! Both are bounded, so a client that does not read its replies runs out and stops only itself.
//! Payloads are lists of equal chunks, which cannot fragment. Chunks and jobs are reused last
//! freed first, so that a light load touches few pages.
//!
//! Every change also goes into the stream's records, from which a successor rebuilds all of this.

use vblk_os::Slice;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::wire::{Header, MAX_PAYLOAD};
use crate::stream::{Damaged, MAX_SEGMENTS, Outbox, Records, narrow};

pub const MAX_JOBS: usize = 256;
const CHUNK: usize = 64 << 10;
/// The largest payload, and some more to overlap with it.
const CHUNKS: usize = (MAX_PAYLOAD as usize + (4 << 20)) / CHUNK;
pub const BUFFER_BYTES: usize = CHUNKS * CHUNK;
const _: () = assert!(MAX_JOBS + CHUNKS < MAX_SEGMENTS);

// The records: how many jobs have ever been used, the chunk that follows each chunk in its
// payload, and for each job its status and its header.
const COUNT_AT: usize = 0;
const LINKS_AT: usize = size_of::<u64>();
const JOBS_AT: usize = LINKS_AT + CHUNKS * size_of::<u32>();
const JOB_BYTES: usize = size_of::<Status>() + size_of::<Header>();
pub const RECORD_BYTES: usize = JOBS_AT + MAX_JOBS * JOB_BYTES;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Status {
    is_used: u16,
    first_chunk: u16,
    payload_len: u32,
}

const fn status_at(job: usize) -> usize {
    JOBS_AT + job * JOB_BYTES
}

const fn header_at(job: usize) -> usize {
    status_at(job) + size_of::<Status>()
}

const fn link_at(chunk: usize) -> usize {
    LINKS_AT + chunk * size_of::<u32>()
}

#[derive(Default)]
pub struct Job {
    pub header: Header,
    /// Holds an earlier request's data until the client or the router has filled it.
    pub payload: Vec<Slice>,
}

pub struct Jobs {
    records: Records,
    memory: Slice,
    all: Vec<Job>,
    free: Vec<usize>,
    free_chunks: Vec<u16>,
}

impl Jobs {
    /// Rebuilds the jobs that `records` has. Also returns those that are not among `answered`.
    pub fn open(
        records: Records,
        memory: Slice,
        answered: impl Iterator<Item = usize>,
    ) -> Result<(Self, Vec<usize>), Damaged> {
        let count = records.load::<u32>(COUNT_AT) as usize;
        if count > MAX_JOBS {
            return Err(Damaged("requests"));
        }
        let mut jobs =
            Self { records, memory, all: Vec::new(), free: Vec::new(), free_chunks: Vec::new() };
        let mut is_taken = [false; CHUNKS];
        let mut unanswered = Vec::new();
        for id in 0..count {
            let status: Status = jobs.records.load(status_at(id));
            let mut job = Job::default();
            if status.is_used == 0 {
                jobs.free.insert(0, id);
            } else {
                job.header = jobs.records.load(header_at(id));
                job.payload = jobs.follow_links(&status, job.header, &mut is_taken)?;
                unanswered.push(id);
            }
            jobs.all.push(job);
        }
        let free_chunks = (0..).zip(is_taken).filter(|(_, is_taken)| !is_taken);
        jobs.free_chunks = free_chunks.map(|(chunk, _)| chunk).collect();
        jobs.free_chunks.reverse();
        for id in answered {
            let at = unanswered.iter().position(|other| *other == id);
            unanswered.swap_remove(at.ok_or(Damaged("replies"))?);
        }
        Ok((jobs, unanswered))
    }

    /// A recorded job's payload. No chunk may be in two.
    fn follow_links(
        &self,
        status: &Status,
        header: Header,
        is_taken: &mut [bool],
    ) -> Result<Vec<Slice>, Damaged> {
        if ![0, header.len.get()].contains(&status.payload_len.into()) {
            return Err(Damaged("requests"));
        }
        let len = status.payload_len as usize;
        let mut chunk = usize::from(status.first_chunk);
        let mut payload = Vec::new();
        for done in (0..len).step_by(CHUNK) {
            *is_taken.get_mut(chunk).filter(|it| !**it).ok_or(Damaged("buffers"))? = true;
            payload.push(self.memory.slice(chunk * CHUNK, CHUNK.min(len - done)));
            chunk = self.records.load::<u32>(link_at(chunk)) as usize;
        }
        Ok(payload)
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
            self.records.store(COUNT_AT, &narrow(self.all.len()));
        }
        let id = self.free.pop()?;
        let chunks = &self.free_chunks[remaining..];
        let first_chunk = chunks.last().copied().unwrap_or(0);
        for pair in chunks.windows(2) {
            self.records.store(link_at(pair[1].into()), &u32::from(pair[0]));
        }
        let status = Status { is_used: 1, first_chunk, payload_len: narrow(len) };
        self.records.store(status_at(id), &status);
        self.records.store(header_at(id), &header);

        let job = &mut self.all[id];
        job.header = header;
        for (chunk, done) in self.free_chunks.drain(remaining..).rev().zip((0..len).step_by(CHUNK))
        {
            job.payload.push(self.memory.slice(usize::from(chunk) * CHUNK, CHUNK.min(len - done)));
        }
        Some(id)
    }

    pub fn get(&self, id: usize) -> &Job {
        &self.all[id]
    }

    /// Frees a job's payload ahead of the job itself.
    pub fn free_payload(&mut self, id: usize) {
        if !self.all[id].payload.is_empty() {
            self.free_chunks_of(id);
            self.records.store(status_at(id), &Status { is_used: 1, ..Status::new_zeroed() });
        }
    }

    pub fn end(&mut self, id: usize) {
        self.free_chunks_of(id);
        self.records.store(status_at(id), &Status::new_zeroed());
        self.free.push(id);
    }

    /// Ends the jobs whose replies have gone, and commits.
    pub fn end_answered(&mut self, outbox: &mut Outbox) {
        while let Some(id) = outbox.next_ended() {
            self.end(id);
        }
    }

    fn free_chunks_of(&mut self, id: usize) {
        let base = self.memory.as_ptr().addr();
        for chunk in self.all[id].payload.drain(..).rev() {
            let number = (chunk.as_ptr().addr() - base) / CHUNK;
            self.free_chunks.push(number.try_into().expect("a chunk's number"));
        }
    }
}
