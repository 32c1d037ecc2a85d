//! One side of a comparison, and what is noted of its rounds.

use std::time::Duration;

use vblk_testkit::bench::{Cell, Rounds};
use vblk_testkit::{Proc, Signal, Vhost};

#[derive(Clone, Default)]
pub struct Figures {
    pub name: String,
    pub tuning: &'static str,
    pub iops: Rounds,
    /// These two are in microseconds. The CPU time is the server's, for each request.
    pub median: Rounds,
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

/// Precedes a round. The kernel slows every writer once too many pages are dirty, so one side would
/// otherwise pay for what the other has written.
pub fn write_out_the_cache() {
    rustix::fs::sync();
}

/// With that of the threads that have ended.
#[allow(unsafe_code)]
fn cpu_time(processes: &[Proc]) -> Duration {
    let of = |process: &Proc| {
        let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
        // SAFETY: each call writes only to the variable that it is given.
        unsafe {
            assert_eq!(libc::clock_getcpuclockid(process.0.cast_signed(), &raw mut clock), 0);
            assert_eq!(libc::clock_gettime(clock, &raw mut time), 0);
        }
        Duration::new(time.tv_sec.cast_unsigned(), time.tv_nsec.try_into().unwrap())
    };
    processes.iter().map(of).sum()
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
        write_out_the_cache();
        self.signal(Signal::CONT);
        cell.run([&mut self.client], seconds / 5.0);
        let before = cpu_time(&self.processes);
        let sample = cell.run([&mut self.client], seconds);
        let cpu = cpu_time(&self.processes) - before;
        self.signal(Signal::STOP);
        figures.iops.add(sample.iops());
        figures.cpu.add(cpu.as_secs_f64() * 1e6 / f64::from(sample.requests));
        let Some(median) = sample.percentile(50) else {
            return sample.iops();
        };
        figures.median.add(median);
        1.0 / median
    }
}
