//! The virtual NVMe controller over vfio-user, driven by nvmed's core, against vhost-user-blk,
//! driven by libblkio. Both clients sleep on an eventfd, and take turns on one disk of cached files.

use std::cell::Cell as Counter;
use std::path::Path;
use std::sync::atomic::AtomicU32;
use std::time::{Duration, Instant};

use vblk_nvmed_core::{
    Clock, Controller, Dma, Interrupts, Queue, Registers, Request, Run, Volume, Witness,
    memory_bytes, stop,
};
use vblk_os::SharedWords;
use vblk_ring::{Op, Status};
use vblk_testkit::bench::{Cell, Mix, Rounds, prefill};
use vblk_testkit::vfio_user::{BAR, RAM, Vmm};
use vblk_testkit::{MIB, Stack, noise};

const SIZE: usize = 1024 * MIB;
/// Where the data goes, after the driver's own memory.
const BUFFERS: usize = MIB;
const ROUNDS: usize = 9;
const SECONDS: f64 = 0.7;

const PLAIN: &str = r#"
file.a = { path = "a.img", size = "1G" }
disk.web = { on = "a", vhost_user = "web.vhost", vfio_user = "web.vfio" }
"#;
const FULL: &str = r#"
file = { a.size = "1100M", b = { path = "b.img", size = "1100M" } }
mirror.safe.on = ["a", "b"]
snap.pool = { on = "safe", volumes.web = "1G" }
crypt.secret = { on = "pool/web", key_file = "web.key", format = "plain" }
disk.web.on = "secret"
"#;

struct Machine {
    vmm: Vmm,
    memory: SharedWords,
    start: Instant,
    /// Writes to registers. Each would be an exit.
    traps: Counter<u64>,
}

impl Registers for Machine {
    fn bytes(&self) -> usize {
        0x2000
    }

    fn read(&self, offset: usize) -> u32 {
        self.vmm.read(BAR, offset)
    }

    fn write(&self, offset: usize, value: u32) {
        self.traps.update(|count| count + 1);
        self.vmm.write(BAR, offset, value);
    }
}

impl Dma for Machine {
    fn words(&self) -> &[AtomicU32] {
        self.memory.words()
    }

    fn address(&self) -> u64 {
        RAM
    }
}

impl Interrupts for Machine {
    fn vectors(&self) -> u16 {
        2
    }

    fn mask(&self, _: u16, _: bool) {}

    fn wake_all(&self) {}
}

impl Clock for Machine {
    fn now(&self) -> Duration {
        self.start.elapsed()
    }

    fn pause(&self) {
        std::thread::yield_now();
    }
}

impl Witness for Machine {
    fn note_failure(&self) {
        panic!("the controller has failed");
    }
}

/// Returns how many requests were done, and in how many seconds.
fn drive(
    machine: &Machine,
    queue: &mut Queue<&Machine>,
    volume: &Volume,
    cell: Cell,
    time: f64,
) -> (f64, f64) {
    let (op, start) = (if cell.mix == Mix::Write { Op::Write } else { Op::Read }, Instant::now());
    let (mut free, mut count): (Vec<_>, u32) = ((0..cell.depth as u64).collect(), 0);
    loop {
        let now = machine.now();
        if start.elapsed().as_secs_f64() < time {
            for tag in free.drain(..) {
                let offset = fastrand::u64(..volume.bytes() / 4096) * 4096;
                let run = Run { address: RAM + BUFFERS as u64 + tag * 4096, len: 4096 };
                assert_eq!(
                    queue.submit(Request { tag, op, volume, offset, len: 4096 }, [run]),
                    None
                );
                count += 1;
            }
        } else if free.len() == cell.depth {
            return (count.into(), start.elapsed().as_secs_f64());
        }
        let before = free.len();
        queue.turn(now, |tag, status| {
            free.extend(Some(tag).inspect(|_| assert_eq!(status, Status::Ok)))
        });
        if free.len() == before && queue.prepare_to_sleep() {
            machine.vmm.interrupts(1);
        }
    }
}

fn compare(name: &str, changes: &str) {
    let mut stack =
        Stack::new_in(Path::new(env!("CARGO_TARGET_TMPDIR")), env!("CARGO_BIN_EXE_vblk"), PLAIN);
    stack.set(changes);
    stack.write("web.key", noise(1, 64));
    stack.up();
    let mut vhost = stack.vhost("web.vhost");
    prefill(&mut vhost, SIZE);

    let vmm = Vmm::connect(&stack.path("web.vfio"), 2 * MIB);
    std::os::unix::fs::FileExt::write_all_at(&vmm.ram, &noise(2, MIB), BUFFERS as u64).unwrap();
    let memory = SharedWords::map(&vmm.ram, memory_bytes(1)).unwrap();
    let machine = &Machine { vmm, memory, start: Instant::now(), traps: Counter::new(0) };
    let controller = Controller::open(machine, stop(machine, machine, || ()).unwrap(), 1).unwrap();
    let volume = Volume::whole(controller.namespace(1).unwrap().unwrap());
    let mut queue = controller.take_queues().remove(0);

    for cell in ["read-1", "write-1", "read-32", "write-32"].map(|it| Cell::parse(it).unwrap()) {
        let (mut nvme, mut virtio, mut requests, traps) =
            (Rounds::default(), Rounds::default(), 0.0, machine.traps.get());
        for _ in 0..ROUNDS {
            let [warm_up, round] =
                [0.2, SECONDS].map(|time| drive(machine, &mut queue, &volume, cell, time));
            requests += warm_up.0 + round.0;
            nvme.add(round.0 / round.1);
            virtio.add(cell.measure(&mut vhost, SECONDS));
        }
        let (kind, ratio) = (
            if cell.mix == Mix::Write { "write" } else { "read" },
            nvme.median().unwrap() / virtio.median().unwrap(),
        );
        let traps = (machine.traps.get() - traps) as f64 / requests * 1e3;
        println!(
            "| {name}, {kind}, depth {} | {} | {} | {ratio:.2} | {traps:.1} |",
            cell.depth,
            nvme.summary(),
            virtio.summary()
        );
    }

    let activity = || stack.proc("router").activity();
    std::thread::sleep(Duration::from_secs(12));
    let before = activity();
    std::thread::sleep(Duration::from_secs(3));
    eprintln!(
        "{name}: the idle router {} in three seconds",
        if activity() == before { "did not run" } else { "ran" }
    );
}

fn main() {
    println!(
        "| 4 KiB random | NVMe | vhost-user-blk | Ratio | Doorbells in 1,000 requests |\n|---|--:|--:|--:|--:|"
    );
    compare("plain", "");
    compare("full stack", FULL);
}
