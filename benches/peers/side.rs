//! One side of a comparison, and what is noted of its rounds.

use std::fs::OpenOptions;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, Instant};

use vblk_testkit::bench::{Cell, Mix, Order, Rounds};
use vblk_testkit::{Proc, Signal, Vhost};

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
    /// It is stopped outside its rounds, because it would keep a core from the other sides.
    pub is_paused: bool,
}

impl Drop for Server {
    fn drop(&mut self) {
        self.signal(Signal::CONT);
    }
}

pub fn cpu_time(processes: &[Proc]) -> Duration {
    processes.iter().flat_map(|it| it.activity().into_values()).map(|it| it.cpu).sum()
}

impl Server {
    pub fn new(client: Vhost, processes: Vec<Proc>) -> Self {
        Self { client, processes, is_paused: false }
    }

    pub fn signal(&self, signal: Signal) {
        self.processes.iter().filter(|_| self.is_paused).for_each(|it| it.signal(signal));
    }

    /// Returns the round's score, of which more is better.
    pub fn round(&mut self, cell: Cell, seconds: f64, figures: &mut Figures) -> f64 {
        self.signal(Signal::CONT);
        cell.run([&mut self.client], seconds / 5.0);
        let before = cpu_time(&self.processes);
        let sample = cell.run([&mut self.client], seconds);
        let cpu = cpu_time(&self.processes).saturating_sub(before);
        self.signal(Signal::STOP);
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
pub fn bare_loop(path: &Path, cell: Cell, seconds: f64) -> f64 {
    let file = OpenOptions::new().read(true).write(true).open(path).unwrap();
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
