//! Sparse devices with volatile write caches, whose requests finish in any order, or fail.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io;
use std::ops::Range;

use fastrand::Rng;
use vblk_os::Slice;
use vblk_ring::Op;
use vblk_router::Files;

pub const SECTOR: u64 = 512;
pub type Bytes = [u8; 512];

/// A write that no flush has covered.
#[derive(Clone)]
struct Cached {
    serial: u64,
    sector: usize,
    /// `None` is a hole.
    before: Option<Bytes>,
}

/// What becomes of a write that is acknowledged all the same.
#[derive(Clone, Copy)]
pub enum Lie {
    Lose,
    /// It lands from this sector on.
    Misdirect(usize),
}

#[derive(Clone, Default)]
pub struct Device {
    /// What a read should return. A hole holds zeros.
    bytes: Vec<u8>,
    filled: Vec<bool>,
    /// Oldest first.
    cache: VecDeque<Cached>,
    serial: u64,
    pub dead: bool,
    /// How many of its next reads and writes fail, and whether its next flush does.
    pub errors: u8,
    pub flush_fails: bool,
    /// It cannot be read until it is written again.
    pub bad_sector: Option<usize>,
    /// Its file system has no space to fill a hole.
    pub full: bool,
    /// Its file system needs space for an overwrite too.
    pub copies_on_write: bool,
    /// It has just failed a request, or taken a header.
    pub is_at_a_turn: bool,
    /// The sectors that read as something else, until they are written again. `None` is a hole.
    pub lies: BTreeMap<usize, Option<Bytes>>,
    pub next_lie: Option<Lie>,
    /// It lies only about blocks whose number leaves the first remainder when divided by the second.
    pub share: Option<(usize, usize)>,
    /// It has failed a request, or lied.
    pub has_been_faulty: bool,
    pub discards: u64,
    /// Otherwise it ignores half of them.
    pub honours_discards: bool,
}

fn sectors(range: &Range<u64>) -> Range<usize> {
    let [start, end] = [range.start, range.end].map(|at| (at / SECTOR).try_into().unwrap());
    start..end
}

impl Device {
    pub fn new(size: u64) -> Self {
        let count = sectors(&(0..size)).len();
        Self { bytes: vec![0; count * 512], filled: vec![false; count], ..Self::default() }
    }

    pub fn grow(&mut self, size: u64) {
        let count = sectors(&(0..size)).len();
        self.bytes.resize(count * 512, 0);
        self.filled.resize(count, false);
    }

    /// Keeps any subset of the cache: now and then nearly all of it, or nearly none.
    pub fn lose_cache(&mut self, rng: &mut Rng) {
        let share = [0.0, 0.1, 0.5, 0.9, 0.99, 1.0][rng.usize(..6)];
        let mut kept = BTreeSet::new();
        while let Some(Cached { sector, before, .. }) = self.cache.pop_back() {
            if rng.f64() < share {
                kept.insert(sector);
            } else if !kept.contains(&sector) {
                self.set(sector, before.as_ref());
            }
        }
    }

    /// Whether a power cut could undo a write to any of these sectors.
    pub fn has_unflushed(&self, sectors: Range<usize>) -> bool {
        self.cache.iter().any(|it| sectors.contains(&it.sector))
    }

    /// How many sectors take space on its file system.
    pub fn allocated(&self) -> usize {
        self.filled.iter().filter(|it| **it).count()
    }

    /// How many sectors have been written or punched.
    pub fn writes(&self) -> u64 {
        self.serial
    }

    pub fn peek(&self, sectors: Range<usize>) -> &[u8] {
        &self.bytes[sectors.start * 512..sectors.end * 512]
    }

    /// Has a sector durably hold these bytes, as if another user had left them.
    pub fn plant(&mut self, sector: usize, bytes: &Bytes) {
        self.set(sector, Some(bytes));
    }

    /// Flips a bit in silence.
    pub fn rot(&mut self, sector: usize) {
        self.bytes[sector * 512] ^= 1;
        self.has_been_faulty = true;
    }

    pub fn sectors(&self) -> usize {
        self.filled.len()
    }

    /// What a read of a sector returns, or `None` for a hole.
    fn shown_at(&self, sector: usize) -> Option<Bytes> {
        let truth = || self.filled[sector].then(|| self.bytes.as_chunks().0[sector]);
        self.lies.get(&sector).copied().unwrap_or_else(truth)
    }

    pub fn shown(&self, sectors: Range<usize>) -> Vec<u8> {
        sectors.flat_map(|sector| self.shown_at(sector).unwrap_or([0; 512])).collect()
    }

    /// No device lies about a mirror's headers, and only the first about its bitmaps.
    fn lie(&mut self, sector: usize, bytes: Option<Bytes>) {
        let is_its_turn =
            |(own, all)| if sector < 2048 { own == 0 } else { sector / 8 % all == own };
        if (16..self.sectors()).contains(&sector) && self.share.is_some_and(is_its_turn) {
            self.lies.insert(sector, bytes);
            self.has_been_faulty = true;
        }
    }

    /// Flips a bit of what a sector reads as.
    pub fn spoil(&mut self, sector: usize, bit: usize) {
        let mut bytes = self.shown_at(sector).unwrap_or([0; 512]);
        bytes[bit / 8] ^= 1 << (bit % 8);
        self.lie(sector, Some(bytes));
    }

    /// Does a job, and then tells the lie that is due.
    fn execute(&mut self, job: &Job, rng: &mut Rng) -> io::Result<()> {
        let lie = self.next_lie.take_if(|_| job.op.writes());
        let spoiled = lie.map_or(0..0, |_| sectors(&job.range));
        let before: Vec<_> = spoiled.clone().map(|sector| self.shown_at(sector)).collect();
        let result = self.execute_honestly(job, rng);
        self.has_been_faulty |= result.as_ref().is_err_and(|it| it.kind() == io::ErrorKind::Other);
        let written: Vec<_> = spoiled.clone().map(|sector| self.shown_at(sector)).collect();
        spoiled.zip(before).for_each(|(sector, old)| self.lie(sector, old));
        if let Some(Lie::Misdirect(first)) = lie {
            (first..).zip(written).for_each(|(sector, new)| self.lie(sector, new));
        }
        result
    }

    fn set(&mut self, sector: usize, bytes: Option<&Bytes>) {
        self.bytes.as_chunks_mut().0[sector] = *bytes.unwrap_or(&[0; 512]);
        self.filled[sector] = bytes.is_some();
    }

    fn write(&mut self, sector: usize, bytes: Option<&Bytes>) {
        self.bad_sector.take_if(|bad| *bad == sector);
        self.lies.remove(&sector);
        if bytes.is_some() || self.filled[sector] {
            self.serial += 1;
            let before = self.filled[sector].then(|| self.bytes.as_chunks().0[sector]);
            self.cache.push_back(Cached { serial: self.serial, sector, before });
            self.set(sector, bytes);
        }
    }

    fn execute_honestly(&mut self, job: &Job, rng: &mut Rng) -> io::Result<()> {
        let failure = Err(io::ErrorKind::Other.into());
        let mut sectors = sectors(&job.range);
        let fails = job.op != Op::Flush && self.errors > 0;
        if fails {
            self.errors -= 1;
            self.is_at_a_turn = true;
            sectors.end = rng.usize(sectors.start..=sectors.end);
        }
        self.discards += u64::from(job.op == Op::Discard);
        match job.op {
            _ if self.dead => return failure,
            Op::Read if self.bad_sector.is_some_and(|bad| sectors.contains(&bad)) => {
                return failure;
            }
            Op::Read if fails => job.data.iter().for_each(Slice::zero),
            Op::Read => {
                let (mut at, mut bytes) = (0, Cow::from(self.peek(sectors.clone())));
                for (sector, lie) in self.lies.range(sectors.clone()) {
                    bytes.to_mut().as_chunks_mut().0[sector - sectors.start] =
                        lie.unwrap_or([0; 512]);
                }
                for slice in &job.data {
                    slice.write(0, &bytes[at..at + slice.len()]);
                    at += slice.len();
                }
            }
            Op::Write => {
                let data = gather(&job.data);
                self.is_at_a_turn |=
                    [b"vblkpool", b"vblkmirr", b"vblkstrp"].iter().any(|it| data.starts_with(*it));
                for (sector, bytes) in sectors.zip(data.as_chunks().0) {
                    if self.full && (self.copies_on_write || !self.filled[sector]) {
                        let kinds = [io::ErrorKind::StorageFull, io::ErrorKind::QuotaExceeded];
                        return Err(kinds[sector % 2].into());
                    }
                    self.write(sector, Some(bytes));
                }
            }
            // The next one succeeds, as it does on Linux.
            Op::Flush if std::mem::take(&mut self.flush_fails) => {
                self.is_at_a_turn = true;
                self.lose_cache(rng);
                return failure;
            }
            Op::Flush => {
                let end = if sectors.is_empty() { usize::MAX } else { sectors.end };
                self.cache.retain(|it| it.serial > job.serial || it.sector >= end);
            }
            Op::Discard if !self.honours_discards && rng.bool() => {}
            _ => sectors.for_each(|sector| self.write(sector, None)),
        }
        if fails { failure } else { Ok(()) }
    }
}

pub fn gather(slices: &[Slice]) -> Vec<u8> {
    let (mut bytes, mut at) = (vec![0; slices.iter().map(Slice::len).sum()], 0);
    for slice in slices {
        slice.read(0, &mut bytes[at..at + slice.len()]);
        at += slice.len();
    }
    bytes
}

struct Job {
    file: usize,
    worker: usize,
    token: u32,
    op: Op,
    range: Range<u64>,
    data: Vec<Slice>,
    /// The device's last write when this was submitted.
    serial: u64,
    /// How many more times it is passed over.
    delay: u16,
}

#[derive(Default)]
pub struct Devices {
    pub all: Vec<Device>,
    /// Whether requests finish within the call, as they do on a file in memory.
    pub immediate: bool,
    /// One in this many requests is overtaken by many others. Zero for none.
    pub stragglers: u8,
    /// No discard finishes while this is set.
    pub holds_discards: bool,
    pub holds_flushes: bool,
    /// These devices finish nothing but reads.
    pub frozen: Vec<usize>,
    pub rng: Rng,
    /// The worker that is using them just now.
    pub worker: usize,
    jobs: Vec<Job>,
}

impl Devices {
    pub fn is_busy(&self) -> bool {
        self.jobs.iter().any(|job| !self.is_frozen(job))
    }

    fn is_frozen(&self, job: &Job) -> bool {
        job.op != Op::Read && self.frozen.contains(&job.file)
    }

    /// May finish one request, chosen at random. Its token comes with the worker that it is for.
    pub fn finish_one(&mut self) -> Option<(usize, u32, io::Result<()>)> {
        let index = self.rng.choice(0..self.jobs.len())?;
        if self.holds_discards && self.jobs[index].op == Op::Discard
            || self.holds_flushes && self.jobs[index].op == Op::Flush
            || self.is_frozen(&self.jobs[index])
        {
            return None;
        }
        if let Some(delay) = self.jobs[index].delay.checked_sub(1) {
            self.jobs[index].delay = delay;
            return None;
        }
        let job = self.jobs.swap_remove(index);
        Some((job.worker, job.token, self.all[job.file].execute(&job, &mut self.rng)))
    }

    /// Holds one write back for longer than a restart takes.
    pub fn delay_a_write(&mut self) {
        let mut writes: Vec<_> = self.jobs.iter_mut().filter(|job| job.op.writes()).collect();
        if let Some(job) = self.rng.choice(&mut writes) {
            job.delay = self.rng.u16(..1000);
        }
    }

    pub fn is_discarding(&self) -> bool {
        self.jobs.iter().any(|job| job.op == Op::Discard)
    }

    pub fn is_flushing(&self) -> bool {
        self.jobs.iter().any(|job| job.op == Op::Flush)
    }

    /// What was in flight when its router died lands or not, before the next one starts.
    pub fn fence(&mut self) {
        self.jobs.retain(|_| self.rng.bool());
        while self.is_busy() {
            self.finish_one();
        }
    }
}

impl Files for Devices {
    fn submit(
        &mut self,
        file: u32,
        token: u32,
        op: Op,
        range: Range<u64>,
        data: impl Iterator<Item = Slice>,
    ) -> Option<io::Result<()>> {
        let (file, data) = (file as usize, data.collect());
        // The kernel would tell only one of the two of an error, and the other might be answered first.
        let is_rival =
            |job: &Job| (job.op, job.file) == (Op::Flush, file) && job.worker != self.worker;
        assert!(op != Op::Flush || !self.jobs.iter().any(is_rival), "two workers flush one file");
        let straggles = self.stragglers != 0 && self.rng.u8(..self.stragglers) == 0;
        let delay = if straggles { self.rng.u16(..100) } else { (op == Op::Flush).into() };
        let job = Job {
            file,
            worker: self.worker,
            token,
            op,
            range,
            data,
            serial: self.all[file].serial,
            delay,
        };
        if self.immediate {
            return Some(self.all[file].execute(&job, &mut self.rng));
        }
        self.jobs.push(job);
        None
    }

    fn read_at_once(
        &mut self,
        file: u32,
        range: Range<u64>,
        data: impl Iterator<Item = Slice>,
    ) -> bool {
        self.immediate
            && self
                .submit(file, 0, Op::Read, range, data.collect::<Vec<_>>().into_iter())
                .is_some_and(|it| it.is_ok())
    }

    fn is_whole(&mut self, _: u32) -> bool {
        true
    }

    fn first_hole(&mut self, file: u32, range: Range<u64>) -> Option<Range<u64>> {
        let device = Some(&self.all[file as usize]).filter(|device| !device.dead)?;
        let (sectors, mut filled) = (sectors(&range), Cow::from(&device.filled[sectors(&range)]));
        for (sector, lie) in device.lies.range(sectors.clone()) {
            filled.to_mut()[sector - sectors.start] = lie.is_some();
        }
        let start = filled.iter().position(|it| !it)?;
        let end = start + filled[start..].iter().take_while(|it| !**it).count();
        Some(range.start + start as u64 * SECTOR..range.start + end as u64 * SECTOR)
    }
}
