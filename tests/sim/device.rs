//! Sparse devices with volatile write caches, whose requests finish in any order.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::rc::Rc;

use fastrand::Rng;
use vblk_os::Slice;
use vblk_ring::Op;
use vblk_router::Files;

pub const SECTOR: u64 = 512;

/// `None` is a hole.
type Sector = Option<Rc<[u8; 512]>>;
type Sectors = BTreeMap<u64, Rc<[u8; 512]>>;

#[derive(Default)]
pub struct Device {
    current: Sectors,
    durable: Sectors,
    /// Every write that no flush has covered, oldest first, with its serial number.
    cache: Vec<(u64, u64, Sector)>,
    serial: u64,
    pub dead: bool,
    /// Its file system has no space to fill a hole.
    pub full: bool,
}

fn set(sectors: &mut Sectors, index: u64, sector: Sector) {
    match sector {
        Some(bytes) => sectors.insert(index, bytes),
        None => sectors.remove(&index),
    };
}

impl Device {
    /// Keeps any subset of the cache: now and then nearly all of it, or nearly none.
    pub fn lose_power(&mut self, rng: &mut Rng) {
        let share = [0.0, 0.1, 0.5, 0.9, 0.99, 1.0][rng.usize(..6)];
        for (_, index, sector) in self.cache.drain(..).filter(|_| rng.f64() < share) {
            set(&mut self.durable, index, sector);
        }
        self.current = self.durable.clone();
    }

    pub fn read(&self, index: u64) -> [u8; 512] {
        self.current.get(&index).map_or([0; 512], |bytes| **bytes)
    }

    fn write(&mut self, index: u64, sector: Sector) {
        if sector.is_some() || self.current.contains_key(&index) {
            self.serial += 1;
            self.cache.push((self.serial, index, sector.clone()));
            set(&mut self.current, index, sector);
        }
    }

    fn execute(&mut self, job: &Job) -> io::Result<()> {
        if self.dead {
            return Err(io::ErrorKind::Other.into());
        }
        let indices = job.range.start / SECTOR..job.range.end / SECTOR;
        match job.op {
            Op::Read => {
                let (bytes, mut at): (Vec<_>, _) =
                    (indices.map(|index| self.read(index)).collect(), 0);
                for slice in &job.data {
                    slice.write(0, &bytes.as_flattened()[at..at + slice.len()]);
                    at += slice.len();
                }
            }
            Op::Write => {
                let bytes = gather(&job.data);
                for (index, sector) in indices.zip(bytes.as_chunks().0) {
                    if self.full && !self.current.contains_key(&index) {
                        return Err(io::ErrorKind::StorageFull.into());
                    }
                    self.write(index, Some(Rc::new(*sector)));
                }
            }
            Op::Flush => {
                let covered = self.cache.partition_point(|(serial, ..)| *serial <= job.serial);
                for (_, index, sector) in self.cache.drain(..covered) {
                    set(&mut self.durable, index, sector);
                }
            }
            _ => indices.for_each(|index| self.write(index, None)),
        }
        Ok(())
    }
}

pub fn gather(slices: &[Slice]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for slice in slices {
        let at = bytes.len();
        bytes.resize(at + slice.len(), 0);
        slice.read(0, &mut bytes[at..]);
    }
    bytes
}

struct Job {
    file: usize,
    token: u32,
    op: Op,
    range: Range<u64>,
    data: Vec<Slice>,
    /// The device's last write when this was submitted.
    serial: u64,
}

#[derive(Default)]
pub struct Devices {
    pub all: Vec<Device>,
    /// Whether requests finish within the call, as they do on a file in memory.
    pub immediate: bool,
    jobs: Vec<Job>,
}

impl Devices {
    /// Finishes one request, chosen at random. Flushes tend to take longer than the rest.
    pub fn finish_one(&mut self, rng: &mut Rng) -> Option<(u32, io::Result<()>)> {
        let mut pick = || rng.choice(0..self.jobs.len());
        let (first, second) = (pick()?, pick()?);
        let job =
            self.jobs.swap_remove(if self.jobs[first].op == Op::Flush { second } else { first });
        Some((job.token, self.all[job.file].execute(&job)))
    }

    pub fn is_flushing(&self) -> bool {
        self.jobs.iter().any(|job| job.op == Op::Flush)
    }

    /// What was in flight when its router died lands or not, before the next one starts.
    pub fn fence(&mut self, rng: &mut Rng) {
        self.jobs.retain(|_| rng.bool());
        while self.finish_one(rng).is_some() {}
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
        let device = &mut self.all[file as usize];
        let job = Job {
            file: file as usize,
            token,
            op,
            range,
            data: data.collect(),
            serial: device.serial,
        };
        if self.immediate {
            return Some(device.execute(&job));
        }
        self.jobs.push(job);
        None
    }

    fn is_whole(&mut self, _: u32) -> bool {
        true
    }

    fn first_hole(&mut self, file: u32, range: Range<u64>) -> Option<Range<u64>> {
        let device = Some(&self.all[file as usize]).filter(|device| !device.dead)?;
        let start = (range.start / SECTOR..range.end / SECTOR)
            .find(|index| !device.current.contains_key(index))?;
        let end = device
            .current
            .range(start..)
            .next()
            .map_or(range.end, |(index, _)| range.end.min(index * SECTOR));
        Some(start * SECTOR..end)
    }
}
