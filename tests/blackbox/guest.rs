//! A real Linux guest on the full stack, over vhost-user-blk. Its scripts are in `guest/`.

use std::path::Path;
use std::{env, fs, thread};

use rustix::thread::{CpuSet, Pid, sched_setaffinity};
use vblk_testkit::{Guest, Load, MIB, Machine, Signal, Stack, Vhost};

use crate::{FULL_STACK, FUNCTIONS, plain_stack, small, started, up};

/// What Linux logs of a failed request, and of a completion that is lost or that it did not expect.
const COMPLAINTS: &str =
    "I/O error|is not a head|out of range|nvme.*(timeout|invalid id|could not locate|genctr|reset)";

const SNAPSHOT_DISK: &str = r#"
[crypt.then]
on = "pool/web@t"
key_file = "web.key"

[disk.past]
on = "then"
nbd = "past.nbd"
read_only = true
"#;

fn boot(stack: &Stack, machine: Machine) -> Guest {
    Machine { disks: &[&stack.path("web.vhost")], ..machine }.boot()
}

fn on_ext4(script: &str) -> Machine<'_> {
    Machine { script, modules: &["ext4"], ..Machine::default() }
}

#[test]
#[ignore = "needs QEMU, a guest kernel, nbdcopy and e2fsprogs"]
fn ext4_survives_a_snapshot_under_load_and_a_restart() {
    let mut stack = up(FULL_STACK);
    let script = concat!(include_str!("guest/probe.sh"), include_str!("guest/fill.sh"));
    let machine = Machine { programs: &["mke2fs"], queue_size: 1024, ..on_ext4(script) };
    let mut guest = boot(&stack, machine);
    assert_eq!(guest.hear("serial"), "web");
    assert_eq!(guest.hear("queues"), "2");
    let requests = guest.hear("requests");
    let is_few = |count: &str| (4..=12).contains(&count.parse().unwrap());
    assert!(requests.split(' ').all(is_few), "4 MiB take {requests} requests of up to 126 pages");
    assert_eq!(guest.hear("discarded"), "4096");

    // The writers go on until they are told to stop, so the snapshot falls inside their work.
    let synced = guest.hear_more("synced", 12);
    stack.run("snap create pool/web@t").ok();
    guest.hear_more("synced", 12);
    guest.tell("stop");
    let manifest = guest.hear("manifest");
    guest.finish();

    stack.down();
    stack.configure(&format!("{FULL_STACK}{SNAPSHOT_DISK}"));
    stack.up();
    assert_snapshot_holds(&stack, &synced);

    let mut guest = boot(&stack, on_ext4(include_str!("guest/verify.sh")));
    assert_eq!(guest.hear("manifest"), manifest);
    guest.finish();
    stack.tool("nbdcopy nbd+unix:///?socket=web.nbd web.img").ok();
    stack.tool("e2fsck -fn web.img").ok();
    stack.down();
}

/// `synced` has a line of `md5sum` for each file that was durable before the snapshot.
fn assert_snapshot_holds(stack: &Stack, synced: &[String]) {
    assert!(stack.nbd("past.nbd").is_read_only());
    stack.tool("nbdcopy nbd+unix:///?socket=past.nbd past.img").ok();
    let superblock = stack.tool("dumpe2fs -h past.img").ok();
    assert!(superblock.contains("needs_recovery"), "it was not mounted:\n{superblock}");

    // Status 1 says that something was changed, which is what a replay does.
    let replay = stack.tool("e2fsck -p -E journal_only past.img").run();
    assert!(matches!(replay.code, Some(0 | 1)), "{replay:?}");
    stack.tool("e2fsck -fn past.img").ok();

    stack.tool("debugfs past.img -R").arg("rdump /kept .").ok();
    stack.write("synced.md5", synced.join("\n") + "\n");
    stack.tool("md5sum --check --strict synced.md5").ok();
    assert!(!stack.path("kept/last").exists(), "a later write reached the snapshot");
}

/// Boots a guest that runs the calling test, which must begin with [`run_load_if_in_guest`]. The
/// guest says "verified" as it goes, and fails if its kernel has seen anything wrong with the disk.
pub fn boot_with_a_load(device: &str, machine: Machine) -> Guest {
    let program = env::current_exe().unwrap();
    let script = &format!(
        "until [ -b {device} ]; do sleep 0.1; done
        VBLK_IN_GUEST={device} '{}' --exact {} --include-ignored --nocapture
        if dmesg | grep -i -E '{COMPLAINTS}'; then exit 1; fi",
        program.display(),
        thread::current().name().unwrap(),
    );
    Machine { script, own_programs: &[&program], ..machine }.boot()
}

/// In the guest: a verifying load at depth 32, which moves from queue to queue, until told to stop.
/// Returns false at once on the host.
pub fn run_load_if_in_guest() -> bool {
    let Some(device) = env::var_os("VBLK_IN_GUEST") else { return false };
    let load = Load::start(Vhost::on_device(Path::new(&device)).unwrap(), 1, 32, 8 * MIB);
    let told = thread::spawn(|| std::io::stdin().read_line(&mut String::new()));
    for round in (0..).take_while(|_| !told.is_finished()) {
        let mut cpu = CpuSet::new();
        cpu.set(round % 2);
        for thread in fs::read_dir("/proc/self/task").unwrap().flatten() {
            let id = thread.file_name().to_string_lossy().parse().unwrap();
            // Threads come and go.
            let _ = sched_setaffinity(Pid::from_raw(id), &cpu);
        }
        load.advance(100);
        println!("\nverified {round}");
    }
    load.finish();
    true
}

#[test]
#[ignore = "needs QEMU and a guest kernel"]
fn a_guest_notices_no_death_hang_or_upgrade() {
    if run_load_if_in_guest() {
        return;
    }
    let mut stack = up(FULL_STACK);
    let disks = &[&*stack.path("web.vhost")];
    let mut guest = boot_with_a_load("/dev/vda", Machine { disks, ..Machine::default() });
    let mut count = 0;
    let mut under_load = |stack: &mut Stack, event: &dyn Fn(&mut Stack)| {
        // After a snapshot every write allocates again, so snap too dies with work in hand.
        count += 1;
        stack.run(&format!("snap create pool/web@{count}")).ok();
        guest.hear_more("verified", 2);
        event(stack);
        guest.hear_more("verified", 2);
        stack.run(&format!("snap delete pool/web@{count}")).ok();
    };
    for node in FUNCTIONS.into_iter().chain(["router"]) {
        under_load(&mut stack, &|stack| stack.kill(node));
        under_load(&mut stack, &|stack| stack.freeze_and_kill(node));
        under_load(&mut stack, &|stack| drop(stack.run(&format!("restart {node}")).ok()));
    }
    for node in FUNCTIONS {
        // A warm write visits neither snap nor mirror, but a flush does.
        under_load(&mut stack, &|stack| stack.freeze(node));
    }
    under_load(&mut stack, &|stack| {
        let all = FUNCTIONS.into_iter().chain(["router"]).map(|node| stack.proc(node));
        all.collect::<Vec<_>>().into_iter().for_each(|process| process.signal(Signal::STOP));
        assert_eq!(stack.stop(Signal::KILL).code, None);
        stack.up();
    });
    under_load(&mut stack, &|stack| {
        assert_eq!(stack.stop(Signal::KILL).code, None);
        stack.up();
    });
    under_load(&mut stack, &Stack::restart);

    guest.tell("stop");
    guest.finish();
    stack.wait_for_state("safe", "ok");
    stack.down();
    // Past the mirror's header, the legs must have come out identical.
    stack.tool("cmp --ignore-initial=1M a.img b.img").ok();
}

#[test]
#[ignore = "needs QEMU and a guest kernel"]
fn a_guest_sees_the_serial_block_size_and_rights_of_the_config() {
    let keys =
        "disk.web = { serial = 'twenty chars, no NUL', block_size = 4096, read_only = true }";
    let stack = started(small(&[keys]));
    let script = r#"cd /sys/block/vda
        echo "disk $(cat serial)/$(cat queue/logical_block_size)/$(cat ro)""#;
    let mut guest = boot(&stack, Machine { script, ..Machine::default() });
    assert_eq!(guest.hear("disk"), "twenty chars, no NUL/4096/1");
    guest.finish();
}

#[test]
#[ignore = "needs QEMU and a guest kernel"]
fn the_disk_serves_on_after_reboots_and_after_its_vmm_is_killed_under_load() {
    let stack = started(plain_stack());
    stack.nbd("web.nbd").zero(0, 512, false).unwrap();
    let (script, qemu_args) = (include_str!("guest/reboot.sh"), "-action reboot=reset");
    for boots in [&["1", "2", "3"][..], &["4"]] {
        let mut guest = boot(&stack, Machine { script, qemu_args, ..Machine::default() });
        assert_eq!(guest.hear_more("boot", boots.len()), boots);
    }
    assert_eq!(stack.nbd("web.nbd").read(0, 512).unwrap()[..2], *b"4\0");
    assert_eq!(stack.restarts("router"), 0);
}
