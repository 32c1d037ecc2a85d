//! nvmed on QEMU's NVMe controllers, behind an IOMMU, judged by Linux's own driver. Each test
//! runs inside a guest.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, chown};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, setrlimit};
use serde_json::{Value, json};
use vblk_testkit::{
    Drive, KIB, Lab, Load, MIB, Model, Process, Signal, Stack, Vhost, assert_same, assert_says,
    noise, wait_until,
};

use crate::{VBLK, assert_filled, fill, stack, unaligned};

const A: &str = Lab::PCI[0];
const B: &str = Lab::PCI[1];
const SPAN: usize = 8 * MIB;

const UPPER_STACK: &str = r#"
snap.pool = { on = "safe", volumes = { web = "16M" } }
crypt.secret = { on = "pool/web", key_file = "web.key", format = "plain", allow_discards = true }
disk.web = { on = "secret", vhost_user = "web.vhost", nbd = "web.nbd" }
"#;

/// The full stack on the first namespace of both drives, and a disk on a partition of each.
fn on_nvmed(stack: &mut Stack) {
    for pci in [A, B] {
        stack.run(&format!("nvme bind {pci}")).ok();
    }
    stack.configure(&format!(
        r#"nvme = {{ a.pci = "{A}", b.pci = "{B}" }}
        mirror.safe.on = ["a/1", "b/1"]
        {UPPER_STACK}
        disk.gpt = {{ on = "a/200p3", nbd = "gpt.nbd" }}
        disk.mbr = {{ on = "b/200p6", nbd = "mbr.nbd" }}"#
    ));
    stack.up();
}

/// The same stack through the kernel's driver. Gives the partitions' devices.
fn on_linux(stack: &Stack, drives: &[&str]) -> Vec<String> {
    let mut paths = ["/dev/gone-a", "/dev/gone-b"].map(String::from);
    for (path, pci) in paths.iter_mut().zip(drives) {
        stack.run(&format!("nvme release {pci}")).ok();
        *path = Lab::device(pci, 1);
    }
    stack.configure(&format!(
        r#"file.a = {{ path = "{}", direct = true }}
        file.b = {{ path = "{}", direct = true }}
        mirror.safe.on = ["a", "b"]
        {UPPER_STACK}"#,
        paths[0], paths[1]
    ));
    drives
        .iter()
        .zip([3, 6])
        .map(|(pci, number)| format!("{}p{number}", Lab::device(pci, 200)))
        .collect()
}

fn partition(stack: &Stack, device: &str, table: &str) {
    let mut sfdisk = stack.tool("sfdisk -q").arg(device).spawn();
    sfdisk.tell(table);
    sfdisk.wait().ok();
}

fn verify_on_linux(stack: &mut Stack, model: &Model) {
    stack.up();
    model.verify(&stack.nbd("web.nbd").read(0, SPAN).unwrap());
    stack.down();
}

fn survives_kills_errors_and_removal(options: [&str; 2], format: &str) {
    let namespaces = &[(1, 48, format), (200, 16, format)];
    let drives = &options.map(|options| Drive { options, namespaces });
    Lab { drives, programs: &["sfdisk"], ..Lab::default() }.test(VBLK, || {
        println!("Linux writes");
        let mut stack = stack("");
        stack.write("web.key", noise(99, 64));
        let parts = on_linux(&stack, &[A, B]);
        partition(&stack, &Lab::device(A, 200), "label: gpt\n,1M\n,2M\n,3M\n,1M");
        partition(&stack, &Lab::device(B, 200), "label: dos\n,1M\n,,E\n,1M\n,3M\n,1M");
        for (part, seed) in parts.iter().zip(10..) {
            File::options()
                .write(true)
                .open(part)
                .unwrap()
                .write_all_at(&noise(seed, 3 * MIB), 0)
                .unwrap();
        }
        stack.run("format safe --yes").ok();
        stack.up();
        fill(&stack, 1);
        stack.down();
        let mut tables = [A, B].map(|pci| fs::read(Lab::device(pci, 200)).unwrap());

        println!("nvmed reads it");
        on_nvmed(&mut stack);
        assert_filled(&stack, 1);
        let mut written = noise(20, 3 * MIB);
        written[4 * KIB..][..MIB].fill(0);
        // QEMU's drives read as zeros where they have been deallocated.
        written[2 * MIB..][..64 * KIB].fill(0);
        for ((socket, seed), table) in ["gpt.nbd", "mbr.nbd"].into_iter().zip(10..).zip(&mut tables)
        {
            let mut disk = stack.nbd(socket);
            assert_same(&disk.read_all().unwrap(), &noise(seed, 3 * MIB), socket);
            disk.write(0, &noise(20, 3 * MIB)).unwrap();
            disk.zero(4 * KIB, MIB, seed == 10).unwrap();
            disk.trim(2 * MIB, 64 * KIB).unwrap();
            assert!(disk.write(3 * MIB, &[1; 4096]).is_err());
            let start = table.chunks(MIB).position(|it| *it == noise(seed, MIB)).unwrap() * MIB;
            table[start..][..3 * MIB].copy_from_slice(&written);
        }
        stack.wait_for_state("safe", "ok");

        let load = Load::start(stack.vhost("web.vhost"), 1, 16, SPAN);
        for node in ["a", "b", "secret", "safe"] {
            println!("{node} is killed");
            load.advance(100);
            stack.kill(node);
            load.advance(100);
            stack.freeze_and_kill(node);
        }
        println!("a hangs, and b is upgraded");
        stack.freeze("a");
        stack.run("restart b").ok();
        load.advance(100);
        stack.wait_for_state("safe", "ok");
        assert_eq!(["a", "b", "router"].map(|node| stack.restarts(node)), [3, 3, 0]);

        println!("a has media errors");
        Lab::set_media_errors("a1", true);
        stack.wait_for_state("safe", "degraded");
        load.advance(200);
        let (_, model) = load.finish();
        assert_eq!(stack.node("a")["state"], "ok");
        wait_until("the cause", || {
            ["write fault", "unrecovered read"]
                .iter()
                .any(|it| stack.supervisor().stderr().contains(it))
        });
        assert_same(&stack.nbd("gpt.nbd").read_all().unwrap(), &written, "another namespace");
        Lab::set_media_errors("a1", false);
        println!("the router is killed");
        stack.kill("router");
        stack.wait_for_state("web", "ok");
        stack.wait_for_state("safe", "ok");
        stack.down();

        println!("Linux reads it");
        on_linux(&stack, &[A, B]);
        let [a, b] = [A, B].map(|pci| fs::read(Lab::device(pci, 1)).unwrap());
        assert_same(&a[MIB..], &b[MIB..], "leg a against leg b");
        for (pci, expected) in [A, B].into_iter().zip(tables) {
            assert_same(
                &fs::read(Lab::device(pci, 200)).unwrap(),
                &expected,
                "in and around the partition",
            );
        }
        verify_on_linux(&mut stack, &model);

        println!("b is removed");
        on_nvmed(&mut stack);
        let load = Load::start(stack.vhost("web.vhost"), 2, 16, SPAN);
        load.advance(100);
        Lab::qmp("device_del", json!({"id": "b"}));
        wait_until("the drive to be let go", || {
            !fs::exists(format!("/sys/bus/pci/devices/{B}")).unwrap()
        });
        load.advance(200);
        let (_, model) = load.finish();
        let states = ["a", "b", "safe", "web", "mbr"].map(|node| stack.node(node)["state"].clone());
        assert_eq!(states, ["ok", "failed", "degraded", "ok", "failed"]);
        // The disk that was on that drive alone cannot be flushed.
        assert_says(&stack.run("down").fails(1), &["disk \"mbr\""]);
        stack.ended().fails(1);
        on_linux(&stack, &[A]);
        verify_on_linux(&mut stack, &model);
    });
}

#[test]
#[ignore = "needs QEMU, a guest kernel and sfdisk"]
fn full_stack_survives_kills_media_errors_and_a_removal() {
    survives_kills_errors_and_removal(["", ""], "");
}

#[test]
#[ignore = "needs QEMU, a guest kernel and sfdisk"]
fn so_it_does_with_small_transfers_one_queue_and_4k_blocks() {
    survives_kills_errors_and_removal(
        [",mdts=1,max_ioqpairs=1,msix_qsize=1", ",mdts=2,max_ioqpairs=1,mqes=15"],
        ",logical_block_size=4096,physical_block_size=4096",
    );
}

/// In MiB: how much is pinned for a drive.
fn pinned(stack: &Stack) -> usize {
    stack.proc("a").bytes("status", "VmLck") / MIB
}

/// Writes a block, and says whether the router copied anything for the driver.
fn write_is_copied(stack: &Stack, client: &mut Vhost) -> bool {
    let router = stack.proc("router");
    let before = router.contents("vblk-bounce");
    client.write(0, &noise(fastrand::u64(..), 4 * KIB)).unwrap();
    before != router.contents("vblk-bounce")
}

#[test]
#[ignore = "needs QEMU and a guest kernel"]
fn drive_reaches_only_pools_and_zero_copy_guests_and_idles_for_free() {
    let drive = Drive { options: "", namespaces: &[(1, 16, ""), (2, 16, ""), (3, 16, "")] };
    Lab { drives: &[drive], ..Lab::default() }.test(VBLK, || {
        let mut stack = stack(&format!(
            r#"nvme.a.pci = "{A}"
            crypt.secret = {{ on = "a/3", key_file = "web.key", format = "plain" }}
            disk.copied = {{ on = "a/1", vhost_user = "copied.vhost" }}
            disk.direct = {{ on = "a/2", vhost_user = "direct.vhost", zero_copy = true }}
            disk.web = {{ on = "secret", vhost_user = "web.vhost", zero_copy = true }}"#
        ));
        stack.write("web.key", noise(99, 64));
        stack.run(&format!("nvme bind {A}")).ok();
        stack.up();
        let identity: Value = stack.run("nvme identify a --json").ok().parse().unwrap();
        assert_eq!(identity["queues"], 2, "one for each of the router's workers");
        // A pool for each of those, and the one that crypt has read its first sector into.
        let base = 2 * 14 + 8;
        wait_until("those to be mapped", || pinned(&stack) == base);

        let mut copied = stack.vhost("copied.vhost");
        assert!((0..3).all(|_| write_is_copied(&stack, &mut copied)) && pinned(&stack) == base);

        println!("under crypt it is the ciphertext's pool that is lent, whatever the disk allows");
        let mut web = stack.vhost("web.vhost");
        // The first few are copied, while the memory is being mapped.
        wait_until("a write in place", || !write_is_copied(&stack, &mut web));
        assert_eq!(pinned(&stack), base + 14);

        println!("a zero_copy client's memory is lent for as long as it stays");
        let mut direct = stack.vhost("direct.vhost");
        wait_until("a write in place", || !write_is_copied(&stack, &mut direct));
        assert_eq!(pinned(&stack), base + 14 + 64);
        for skew in [1, 4, 512] {
            direct = direct.misaligned(skew);
            direct.write(0, &noise(5, MIB)).unwrap();
            assert_same(&direct.read(0, MIB).unwrap(), &noise(5, MIB), "a buffer off its page");
        }
        let driver = stack.proc("a");
        assert_eq!(
            [driver.status("Seccomp"), driver.status("CapEff")],
            [["2"], ["0000000000000000"]]
        );
        let mapped: Vec<_> = driver.shared_memory().into_iter().map(|(name, _)| name).collect();
        let is_own = |name: &String| {
            ["vblk-ring", "vblk-queues", "vblk-keep", "vfio"].iter().any(|it| name.contains(it))
        };
        assert!(mapped.iter().all(is_own), "{mapped:?}");

        let loads = [(direct, 3), (copied, 4), (web, 5)]
            .map(|(client, seed)| Load::start(client, seed, 16, SPAN));
        for _ in 0..2 {
            loads.iter().for_each(|load| load.advance(200));
            stack.freeze_and_kill("a");
        }
        loads.iter().for_each(|load| load.advance(200));
        drop(loads.map(Load::finish));
        stack.kill("secret");
        wait_until("the memory to be taken back", || pinned(&stack) <= base);

        println!("idle");
        wait_until("two seconds in which the driver does not run", || {
            let (driver, quiet) = (stack.proc("a"), Duration::from_secs(2));
            let before = driver.activity();
            sleep(quiet);
            before == driver.activity()
        });
        stack.down();
    });
}

#[test]
#[ignore = "needs QEMU, a guest kernel and e2fsprogs"]
fn commands_show_the_drives_and_every_refusal_says_how_to_go_on() {
    let namespaces = &[
        (1, 16, ""),
        (5, 16, ",ms=8"),
        (9, 16, ",logical_block_size=8192,physical_block_size=8192"),
    ];
    let lab = Lab {
        drives: &[Drive { options: "", namespaces }],
        // The functions of one device cannot be told apart by the IOMMU.
        qemu_args: "-device nvme,serial=x,addr=10.0,multifunction=on -device nvme,serial=y,addr=10.1",
        modules: &["ext4", "loop"],
        programs: &["mke2fs"],
        ..Lab::default()
    };
    lab.test(VBLK, || {
        let mut stack =
            stack(&format!("nvme.a.pci = '{A}'\ndisk.web = {{ on = 'a/1', nbd = 'web.nbd' }}"));
        let (device, bind) = (Lab::device(A, 1), format!("nvme bind {A}"));
        stack.refuses("up", 1, &[&format!("`vblk {bind}`")]);
        stack.refuses(
            "nvme bind 00:10.0",
            1,
            &["shares IOMMU group", "0000:00:10.1 (nvme)", "slot"],
        );
        stack.refuses("nvme bind 00:1f.0", 1, &["not an NVMe drive"]);
        stack.refuses("nvme bind 0000:77:00.0", 1, &["no PCI device"]);
        stack.refuses("nvme bind nvme0", 2, &["not a PCI address"]);

        stack.tool("mke2fs -q -t ext4").arg(&device).ok();
        for (hold, free, says) in [
            (format!("mount {device} /mnt"), "umount /mnt", "is mounted on /mnt"),
            (format!("losetup /dev/loop0 {device}"), "losetup -d /dev/loop0", "behind /dev/loop0"),
            (format!("mkswap {device} && swapon {device}"), &format!("swapoff {device}"), "swap"),
        ] {
            stack.tool("sh -c").arg(hold).ok();
            stack.refuses(&bind, 1, &[&device, says]);
            assert_says(&stack.run("nvme list").ok(), &[says]);
            stack.tool(free).ok();
        }
        let open = File::open(&device).unwrap();
        stack.refuses(&bind, 1, &[&format!("pid {}", std::process::id())]);
        drop(open);
        let listed =
            |stack: &Stack| stack.run("nvme list --json").ok().parse::<Value>().unwrap()[2].take();
        let it = listed(&stack);
        assert_eq!([&it["pci"], &it["driver"], &it["serial"]], [A, "nvme", "a"]);
        assert!(it["devices"].as_array().unwrap().contains(&json!(device)));
        let group = stack.run(&bind).ok().split_whitespace().last().unwrap().to_owned();

        assert_eq!(fs::read_to_string(format!("/sys/bus/pci/devices/{A}/power/control")).unwrap(), "on\n");

println!("with the stack down");
        let identity = unaligned(&stack.run("nvme identify a").ok());
        assert_says(
            &identity,
            &[
                "QEMU NVMe",
                "shadow_doorbells",
                "a/1 16",
                "a/5 - - it is formatted with 8 bytes of metadata",
                "a/9 - - its blocks have 2^13",
            ],
        );
        assert_says(
            &unaligned(&stack.run("nvme health a").ok()),
            &["warnings none temperature 50 °C"],
        );
        for (on, says) in [
            ("a/5", "metadata"),
            ("a/2", "no namespace 2; it has 1, 5, 9"),
            ("a/1p1", "no partition 1"),
        ] {
            stack.set(&format!("disk.web.on = '{on}'"));
            stack.refuses("up", 1, &[says]);
        }
        stack.set("snap.pool = { on = 'a/1', volumes.web = '8M' }\ndisk.web.on = 'pool/web'");
        stack.refuses("up", 1, &["vblk format pool"]);
        stack.run("format pool --yes").ok();

        println!("as an ordinary user");
        let as_user = |stack: &Stack, limit: &str| {
            let mut command = Command::new("/bin/sh");
            command.arg("-c").arg(format!("ulimit -l {limit} && exec '{VBLK}' up"));
            command.current_dir(stack.dir()).uid(1000).gid(1000);
            command
        };
        let refusal =
            |stack: &Stack, limit| Process::spawn(&mut as_user(stack, limit)).wait().fails(1);
        stack.tool("chown -R 1000 .").ok();
        stack.tool("chmod 666 /dev/vfio/vfio").ok();
        setrlimit(Resource::Memlock, Rlimit { current: None, maximum: None }).unwrap();
        assert_says(&refusal(&stack, "unlimited"), &[&group, "chown"]);
        chown(&group, Some(1000), None).unwrap();
        assert_says(&refusal(&stack, "8192"), &["limit is 8192 KiB", "ulimit -l", "LimitMEMLOCK"]);
        assert_says(&refusal(&stack, "16384"), &["`workers`"]);
        // Enough for the driver's own pool for one worker, and for no other.
        stack.set("workers = 1");
        stack.up_with(&mut as_user(&stack, "16384"));
        fill(&stack, 1);
        assert_filled(&stack, 1);
        stack.wait_for_log(&["data will be copied"]);

        println!("with the stack up");
        stack.refuses(&format!("nvme release {A}"), 1, &["in use", "vblk down"]);
        assert!(listed(&stack)["in_use"].is_string());
        let second = crate::stack(&format!(
            "nvme.a.pci = '{A}'\ndisk.web = {{ on = 'a/1', nbd = 'web.nbd' }}"
        ));
        second.refuses("up", 1, &["in use"]);
        Lab::qmp("qom-set", json!({"path": "/machine/peripheral/a", "property": "smart_critical_warning", "value": 4}));
        stack.wait_for_state("a", "degraded");
        let health: Value = stack.run("nvme health a --json").ok().parse().unwrap();
        assert_eq!(health["warnings"], json!(["reliability is degraded"]));

        println!("after the death of everything");
        fill(&stack, 2);
        let _ = stack.stop(Signal::KILL);
        stack.up();
        assert_filled(&stack, 2);
        stack.down();
        assert_says(&stack.run(&format!("nvme release {A}")).ok(), &["nvme driver"]);
    });
}

#[test]
#[ignore = "needs QEMU and a guest kernel"]
fn without_an_iommu_the_drive_stays_with_the_kernel() {
    let drives = &[Drive { options: "", namespaces: &[(1, 16, "")] }];
    Lab { drives, without_iommu: true, ..Lab::default() }.test(VBLK, || {
        let stack =
            stack(&format!("nvme.a.pci = '{A}'\ndisk.web = {{ on = 'a/1', nbd = 'web.nbd' }}"));
        let device = Lab::device(A, 1);
        for command in ["up", &format!("nvme bind {A}")] {
            stack.refuses(command, 1, &["no IOMMU", "intel_iommu=on"]);
        }
        assert_eq!(fs::read(device).unwrap().len(), 16 * MIB);
    });
}

#[test]
#[ignore = "needs QEMU and a guest kernel"]
fn a_lost_write_back_fails_the_file_even_if_the_router_dies_first() {
    let drives = &[Drive { options: "", namespaces: &[(1, 16, "")] }];
    Lab { drives, ..Lab::default() }.test(VBLK, || {
        let device = Lab::device(A, 1);
        for router_dies in [false, true] {
            let mut stack = stack(&format!(
                "file.a.path = '{device}'\ndisk.web = {{ on = 'a', nbd = 'web.nbd' }}"
            ));
            stack.up();
            fill(&stack, 1);
            Lab::set_media_errors("a1", true);
            // Once it has told anyone, the kernel tells only those who had the file open before.
            File::open(&device).unwrap().sync_data().unwrap_err();
            Lab::set_media_errors("a1", false);
            if router_dies {
                stack.kill("router");
            } else {
                stack.nbd("web.nbd").flush().unwrap_err();
                stack.nbd("web.nbd").flush().unwrap_err();
            }
            stack.wait_for_state("a", "failed");
            assert_says(&stack.run("status").ok(), &["writes may be lost"]);
        }
    });
}
