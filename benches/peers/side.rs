//! One side of a comparison, and what is noted of its rounds.

use std::fs::OpenOptions;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::time::{Duration, Instant};

use vblk_testkit::bench::{Cell, Mix, Order, Rounds};
use vblk_testkit::{Proc, Vhost};

use crate::layers::Medium;

#[derive(Clone, Default)]
pub struct Figures {
    pub name: String,
    pub tuning: &'static str,
    pub iops: Rounds,
    /// These three are in microseconds. The CPU time is the server's, for each request.
    pub median: Rounds,
    pub p99: Rounds,
    pub cpu: Rounds,
    /// How many times better vblk did in the same round: by rate or, if that is fixed, by median.
    pub ratio: Rounds,
}

impl Figures {
    pub fn named(name: &str) -> Self {
        Self { name: name.into(), ..Self::default() }
    }
}

pub struct Server {
    pub client: Vhost,
    pub processes: Vec<Proc>,
}

pub fn cpu_time(processes: &[Proc]) -> Duration {
    processes.iter().flat_map(|it| it.activity().into_values()).map(|it| it.cpu).sum()
}

impl Server {
    /// Returns the round's score, of which more is better.
    pub fn round(&mut self, cell: Cell, seconds: f64, figures: &mut Figures) -> f64 {
        cell.run([&mut self.client], seconds / 5.0);
        let before = cpu_time(&self.processes);
        let sample = cell.run([&mut self.client], seconds);
        let cpu = cpu_time(&self.processes).saturating_sub(before);
        figures.iops.add(sample.iops());
        figures.cpu.add(cpu.as_secs_f64() * 1e6 / f64::from(sample.requests));
        let Some((median, p99)) = sample.percentile(50).zip(sample.percentile(99)) else {
            return sample.iops();
        };
        figures.median.add(median);
        figures.p99.add(p99);
        1.0 / median
    }
}

/// The rate of one thread that does nothing but `pread` and `pwrite`, with one buffer.
pub fn bare_loop(path: &Path, medium: Medium, cell: Cell, seconds: f64) -> f64 {
    let flags = if medium == Medium::Direct { libc::O_DIRECT } else { 0 };
    let file = OpenOptions::new().read(true).write(true).custom_flags(flags).open(path).unwrap();
    let mut memory = vblk_testkit::noise(1, cell.len + 4096);
    let aligned = memory.as_ptr().align_offset(4096);
    let (buffer, len) = (&mut memory[aligned..][..cell.len], cell.len as u64);
    let (blocks, mut rng) = (file.metadata().unwrap().len() / len, fastrand::Rng::new());
    let (start, mut block, mut count) = (Instant::now(), rng.u64(..blocks), 0u32);
    while start.elapsed().as_secs_f64() < seconds {
        for _ in 0..16 {
            block =
                if cell.order == Order::Random { rng.u64(..blocks) } else { (block + 1) % blocks };
            if cell.mix == Mix::Read || (cell.mix == Mix::Mixed && rng.bool()) {
                file.read_exact_at(buffer, block * len).unwrap();
            } else {
                file.write_all_at(buffer, block * len).unwrap();
            }
            count += 1;
        }
    }
    f64::from(count) / start.elapsed().as_secs_f64()
}
