//! The driver's own cost for each command, against a controller that completes it at once.
//!
//! The time includes that controller's few stores, so it is an upper bound. Real doorbells and
//! memory that a device has just written cost more than they do here.

use std::cell::Cell;
use std::hint::black_box;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use vblk_nvmed_core::{
    Clock, Controller, Dma, Interrupts, Registers, Request, Run, Volume, Witness, memory_bytes,
    stop,
};
use vblk_ring::{Op, Status};

const COMMANDS: u32 = 1 << 20;

/// Where its two queues are, in words; its next entry; and its phase tag.
#[derive(Clone, Copy, Default)]
struct Pair {
    submissions: usize,
    completions: usize,
    next: usize,
    flipped: bool,
}

/// Addresses are offsets into `memory`.
struct Instantly {
    memory: Vec<AtomicU32>,
    sgl: bool,
    enabled: Cell<u32>,
    pairs: [Cell<Pair>; 2],
}

impl Instantly {
    /// Returns false for a command that stays outstanding.
    fn admin(&self, command: &[AtomicU32]) -> bool {
        let [first, data, dword] = [0, 6, 10].map(|index| command[index].load(Relaxed));
        let (data, pair) = (data as usize / 4, &self.pairs[1]);
        let fields: &[_] = match (first & 0xff, dword) {
            (0x06, 0) => &[(0, u32::MAX), (32, 9 << 16)],
            (0x06, 1) => &[(129, 1), (134, self.sgl.into())],
            _ => &[],
        };
        fields.iter().for_each(|(at, value)| self.memory[data + at].store(*value, Relaxed));
        match first & 0xff {
            0x01 => pair.set(Pair { submissions: data, ..pair.get() }),
            0x05 => pair.set(Pair { completions: data, ..pair.get() }),
            _ => {}
        }
        first & 0xff != 0x0c
    }

    fn complete(&self, queue: u16, tail: usize) {
        let (mut pair, entries) =
            (self.pairs[usize::from(queue)].get(), [32, 256][usize::from(queue)]);
        while pair.next != tail {
            let command = &self.memory[pair.submissions + pair.next * 16..][..16];
            let out = &self.memory[pair.completions + pair.next * 4..][..4];
            // To keep both queues in step, a request for events is failed and not held.
            let status = if queue > 0 || self.admin(command) { 0 } else { 1 << 17 };
            out[2].store(u32::from(queue) << 16, Relaxed);
            out[3].store(
                command[0].load(Relaxed) >> 16 | u32::from(!pair.flipped) << 16 | status,
                Relaxed,
            );
            pair.next = (pair.next + 1) & (entries - 1);
            pair.flipped ^= pair.next == 0;
        }
        self.pairs[usize::from(queue)].set(pair);
    }
}

impl Registers for Instantly {
    fn bytes(&self) -> usize {
        0x2000
    }

    fn read(&self, offset: usize) -> u32 {
        match offset {
            0x00 => 255,
            0x04 => 1 << 5,
            _ => self.enabled.get(),
        }
    }

    fn write(&self, offset: usize, value: u32) {
        let (admin, words) = (&self.pairs[0], black_box(value) as usize / 4);
        match offset {
            0x14 => self.enabled.set(value & 1),
            0x28 => admin.set(Pair { submissions: words, ..admin.get() }),
            0x30 => admin.set(Pair { completions: words, ..admin.get() }),
            0x1000 => self.complete(0, value as usize),
            0x1008 => self.complete(1, value as usize),
            _ => {}
        }
    }
}

impl Dma for Instantly {
    fn words(&self) -> &[AtomicU32] {
        &self.memory
    }

    fn address(&self) -> u64 {
        0
    }
}

impl Interrupts for Instantly {
    fn vectors(&self) -> u16 {
        2
    }

    fn mask(&self, _: u16, _: bool) {}

    fn wake_all(&self) {}
}

impl Witness for Instantly {
    fn note_failure(&self) {
        unreachable!("nothing fails");
    }
}

impl Clock for Instantly {
    fn now(&self) -> Duration {
        Duration::ZERO
    }

    fn pause(&self) {
        unreachable!("nothing takes time");
    }
}

/// Nanoseconds for each command in seven rounds, lowest first, and the allocations in all of them.
fn measure(sgl: bool, runs: &[Run], depth: u32) -> ([f64; 7], u64) {
    let memory = (0..memory_bytes(1) / 4).map(|_| AtomicU32::new(0)).collect();
    let drive = &Instantly { memory, sgl, enabled: Cell::new(0), pairs: Default::default() };
    let controller = Controller::open(drive, stop(drive, drive, || ()).unwrap(), 1).unwrap();
    let volume = &Volume::whole(controller.namespace(1).unwrap().unwrap());
    let (mut queue, len) = (controller.take_queues().remove(0), runs.iter().map(|it| it.len).sum());
    let (mut rounds, mut rng) = ([0.0; 7], fastrand::Rng::with_seed(1));
    let allocations = allocation_counter::measure(|| {
        rounds = rounds.map(|_| {
            let (start, mut done) = (Instant::now(), 0);
            for _ in 0..COMMANDS / depth {
                for tag in 0..depth.into() {
                    let request = Request {
                        tag,
                        op: Op::Read,
                        volume,
                        offset: rng.u64(..1 << 20) << 12,
                        len,
                    };
                    assert_eq!(
                        queue.submit(black_box(request), black_box(runs).iter().copied()),
                        None
                    );
                }
                // One turn sends them, and the next reaps them.
                for _ in 0..2 {
                    queue.turn(black_box(Duration::ZERO), |_, status| {
                        done += u32::from(status == Status::Ok)
                    });
                }
            }
            assert_eq!(done, COMMANDS);
            start.elapsed().as_secs_f64() * 1e9 / f64::from(COMMANDS)
        });
    });
    rounds.sort_by(f64::total_cmp);
    (rounds, allocations.count_total)
}

fn main() {
    let pages = |count, apart: u64| -> Vec<_> {
        (0..count).map(|page| Run { address: (1 << 32) + page * apart, len: 4096 }).collect()
    };
    let whole = [Run { address: 1 << 32, len: 128 << 10 }];
    println!("| Read | Pointer | Depth | ns a command: median (range) | Allocations |");
    println!("|---|---|--:|--:|--:|");
    for (what, sgl, runs, depth) in [
        ("4 KiB", false, &pages(1, 0)[..], 1),
        ("4 KiB", false, &pages(1, 0), 32),
        ("128 KiB", false, &whole, 32),
        ("128 KiB", true, &whole, 32),
        ("128 KiB in scattered pages", false, &pages(32, 8192), 32),
    ] {
        let ([low, _, _, median, .., high], allocations) = measure(sgl, runs, depth);
        let pointer = if sgl { "SGL" } else { "PRP" };
        println!(
            "| {what} | {pointer} | {depth} | {median:.0} ({low:.0}–{high:.0}) | {allocations} |"
        );
    }
}
