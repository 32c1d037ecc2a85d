//! `vblk reload`, beside a load that must notice nothing.

use std::fs;

use serde_json::{Value, json};
use vblk_testkit::{
    KIB, Load, MIB, Machine, Process, Signal, Stack, assert_same, assert_says, noise, reserve_port,
    wait_until,
};

use crate::{
    FUNCTIONS, OTHER_DISK, SNAP, assert_filled, fill, luks_stack, plain_stack, small, started,
};

pub fn load(stack: &Stack) -> Load {
    let load = Load::start(stack.vhost("web.vhost"), 1, 32, 8 * MIB);
    load.advance(200);
    load
}

/// Merges `changes` into the config, and returns what the reload says that it did.
#[track_caller]
pub fn reload(stack: &Stack, changes: &str) -> Value {
    stack.set(changes);
    stack.run("reload --json").ok().parse().unwrap()
}

fn pids(stack: &Stack) -> Vec<u32> {
    FUNCTIONS.iter().chain(&["router"]).map(|node| stack.pid(node)).collect()
}

#[test]
fn a_stack_comes_and_goes_and_leaves_nothing_behind() {
    let mut stack = started(plain_stack());
    let (load, before, config) = (load(&stack), pids(&stack), stack.read("vblk.toml"));
    assert_eq!(stack.run("reload").ok(), "nothing has changed\n");
    let handles = || stack.proc("router").handles().len();
    let had = handles();
    for round in 0..3 {
        stack.set(OTHER_DISK);
        stack.set("snap.spare = { on = 'c', volumes.v = '1M' }\ndisk.other.on = 'spare/v'");
        let said = stack.run("reload").ok();
        assert_says(&said, &["added c, spare, other\n", "nbd+unix:///other"]);
        let expected = if round == 0 { vec![0; KIB] } else { noise(round - 1, KIB) };
        assert_same(&stack.nbd("other.nbd").read(0, KIB).unwrap(), &expected, "the new disk");
        stack.nbd("other.nbd").write(0, &noise(round, KIB)).unwrap();

        let pool = stack.proc("spare");
        stack.write("vblk.toml", &config);
        assert_eq!(stack.run("reload").ok(), "removed c, spare, other\n");
        assert!(pool.has_ended() && !stack.path("other.nbd").exists());
        assert_eq!((handles(), stack.status()["nodes"].as_array().unwrap().len()), (had, 6));
        load.advance(100);
    }
    assert_eq!(pids(&stack), before);
    load.finish();
    stack.down();
}

#[test]
fn files_mirror_pool_volume_and_crypt_grow_in_one_go() {
    let mut stack = started(luks_stack());
    let (load, mut old_client) = (load(&stack), stack.nbd("web.nbd"));
    let changes = reload(
        &stack,
        "file = { a.size = '200M', b.size = '256M' }\nsnap.pool.volumes.web = '150M'",
    );
    assert_eq!(changes["changed"], json!(["a", "b", "safe", "pool", "secret", "web"]));
    let size = |node| stack.node(node)["size"].as_u64().unwrap() >> 20;
    assert_eq!(["a", "b", "safe", "web"].map(size), [200, 256, 198, 134]);
    assert_eq!(old_client.read(0, 512).unwrap().len(), 512);

    // More than the old pool could hold.
    let (mut client, data) = (stack.nbd("web.nbd"), noise(2, 32 * MIB));
    for at in [38, 70, 102] {
        client.write(at * MIB, &data).unwrap();
    }
    let (_, model) = load.finish();
    stack.wait_for_state("safe", "ok");
    stack.run("mirror scrub safe").ok();
    stack.restart();
    let mut client = stack.nbd("web.nbd");
    model.verify(&client.read(0, model.span()).unwrap());
    assert_same(&client.read(102 * MIB, 32 * MIB).unwrap(), &data, "the end of the disk");
}

#[test]
fn a_file_that_someone_else_has_grown_is_followed_and_none_is_shrunk() {
    let stack = started(small(&[]));
    stack.open("a.img").set_len(40 * MIB as u64).unwrap();
    assert_eq!(reload(&stack, "")["changed"], json!(["a", "web"]));
    assert_says(
        &reload(&stack, "file.a.size = '1M'")["notes"].to_string(),
        &["keeps its 41943040 bytes"],
    );
    stack.nbd("web.nbd").write(39 * MIB, &noise(1, MIB)).unwrap();
    stack.open("a.img").set_len(39 * MIB as u64).unwrap();
    reload(&stack, "file.a.size = '64M'");
    assert!(stack.nbd("web.nbd").flush().is_err(), "the cut has been hidden");
}

#[test]
fn a_write_that_waits_on_a_full_pool_goes_on_once_that_has_grown() {
    let stack = started(small(&[SNAP, "file.a.size = '8M'"]));
    let (mut client, data) = (stack.nbd("web.nbd"), noise(1, 16 * MIB));
    std::thread::scope(|scope| {
        scope.spawn(|| client.write(0, &data).unwrap());
        stack.wait_for_state("pool", "full");
        reload(&stack, "file.a.size = '32M'");
    });
    assert_same(&client.read_all().unwrap(), &data, "the disk");
    stack.wait_for_state("pool", "ok");
}

#[test]
fn a_snapshot_is_served_and_then_deleted_and_its_name_used_again() {
    let stack = started(small(&[SNAP]));
    for seed in 1..3 {
        fill(&stack, seed);
        stack.run("snap create pool/web@t").ok();
        let load = load(&stack);
        reload(&stack, "disk.past = { on = 'pool/web@t', nbd = 'past.nbd' }");
        assert_same(
            &stack.nbd("past.nbd").read(0, MIB).unwrap(),
            &noise(seed, 2 * MIB)[..MIB],
            "the snapshot",
        );
        stack.unset("disk.past");
        assert_says(&stack.run("snap delete pool/web@t").fails(1), &["vblk reload"]);
        assert_eq!(reload(&stack, "")["changed"], json!([]));
        stack.run("snap delete pool/web@t").ok();
        load.finish();
    }
}

#[test]
fn a_bad_config_changes_nothing() {
    let mut stack = started(plain_stack());
    let (load, config, (taken, _reserved)) =
        (load(&stack), stack.read("vblk.toml"), reserve_port());
    let _listener = std::net::TcpListener::bind(taken).unwrap();
    stack.write("used.img", noise(1, MIB).repeat(64));
    let graph = |stack: &Stack| {
        let status = stack.status();
        let nodes = status["nodes"].as_array().unwrap().iter();
        nodes
            .map(|it| json!([it["name"], it["on"], it["size"], it["state"] == "failed"]))
            .collect::<Vec<_>>()
    };
    let before = graph(&stack);
    let third_leg = |file| format!("file.c = {file}\nmirror.safe.on = ['a', 'b', 'c']");
    for (changes, code, why) in [
        ("disk.web.on = 'secert'".into(), 2, "did you mean"),
        ("file.c = { path = 'no/c.img', size = '1M' }".into(), 1, "does not exist"),
        (format!("disk.web.nvme_tcp = '{taken}'"), 1, "cannot listen"),
        ("disk.web.serial = 'other'".into(), 1, "cut off a client of disk \"web\""),
        ("disk.web.vhost_user = 'other.vhost'".into(), 1, "cut off a client"),
        ("crypt.secret.key_file = 'other.key'".into(), 1, "cut off a client"),
        ("disk.past = { on = 'pool/web@never', nbd = 'past.nbd' }".into(), 1, "no snapshot"),
        ("file.c.path = 'used.img'\nsnap.new.on = 'c'".into(), 1, "other data"),
        (third_leg("{ path = 'used.img' }"), 1, "vblk reload --overwrite c"),
        (third_leg("{ path = 'short.img', size = '8M' }"), 1, "shorter than the mirror"),
    ] {
        stack.set(&changes);
        assert_says(&stack.run("reload").fails(code), &[why]);
        assert_eq!(graph(&stack), before, "{changes}");
        load.advance(100);
        stack.write("vblk.toml", &config);
    }
    assert_same(&stack.read("used.img"), &noise(1, MIB).repeat(64), "the file");
    assert!(!stack.path("past.nbd").exists());
    assert_eq!(stack.run("reload").ok(), "nothing has changed\n");
    load.finish();
    stack.down();
}

#[test]
fn endpoints_and_settings_change_under_a_client_and_force_hangs_up_on_one() {
    let (stack, (address, _reserved)) = (started(plain_stack()), reserve_port());
    let load = load(&stack);
    reload(&stack, &format!("disk.web.nbd = '{address}'\ndisk.web.allow = '127.0.0.2'"));
    let from = |last| vblk_testkit::Nbd::connect_tcp([127, 0, 0, last].into(), address, "");
    assert!(from(2).is_ok() && from(3).is_err() && !stack.path("web.nbd").exists());
    let changes = reload(&stack, "disk.web.allow = '127.0.0.3'\nsnap.pool.when_full = 'fail'");
    assert_eq!(changes["changed"], json!(["pool", "web"]));
    assert!(from(2).is_err());

    // The port passes to a disk that is opened before its old owner is looked at.
    let mut client = from(3).unwrap();
    stack.unset("disk.web.nbd");
    stack.set(OTHER_DISK);
    stack.set(&format!("disk.other.nbd = '{address}'"));
    assert_says(&stack.run("reload").fails(1), &["--force"]);
    client.flush().unwrap();
    stack.run("reload --force").ok();
    assert!(client.flush().is_err());
    assert_eq!(from(1).unwrap().size(), 8 * MIB);
    load.finish();
}

#[test]
fn a_disk_without_clients_is_replaced_and_what_had_not_opened_is_tried_again() {
    let stack = small(&[OTHER_DISK]);
    stack.unset("file.c.size");
    let stack = started(stack);
    fill(&stack, 1);
    assert_says(&reload(&stack, "")["notes"].to_string(), &["c.img does not exist"]);
    stack.write("c.img", noise(2, MIB));
    let changes = reload(&stack, "disk.web.read_only = true");
    assert_eq!([&changes["removed"], &changes["added"]], [&json!(["web"]); 2]);
    assert!(stack.nbd("web.nbd").is_read_only());
    assert_filled(&stack, 1);
    assert_same(&stack.nbd("other.nbd").read_all().unwrap(), &noise(2, MIB), "the other disk");
}

#[test]
fn a_file_that_was_made_and_then_used_is_not_taken_for_blank() {
    let stack = started(small(&[]));
    fill(&stack, 1);
    stack.set(SNAP);
    assert_says(&stack.run("reload").fails(1), &["other data", "gone back"]);
    assert_filled(&stack, 1);
}

#[test]
fn reloads_survive_the_death_of_any_process() {
    let mut stack = started(plain_stack());
    let (load, config) = (load(&stack), stack.read("vblk.toml"));
    let change = |stack: &Stack, round: usize, victim| {
        stack.write("vblk.toml", &config);
        if round.is_multiple_of(2) {
            stack.set(
                "disk.new = { on = 'pool/new', nbd = 'new.nbd' }\nsnap.pool.volumes.new = '1M'",
            );
            stack
                .set("file.c = { path = 'c.img', size = '64M' }\nmirror.safe.on = ['a', 'b', 'c']");
            let _ = fs::remove_file(stack.path("c.img"));
        }
        let reload = Process::spawn(&mut stack.command("reload --force"));
        std::thread::sleep(std::time::Duration::from_millis(round as u64));
        stack.kill_if_running(victim);
        // It may have been refused, as the router was starting.
        if reload.wait().code != Some(0) {
            stack.wait_for_state("web", "ok");
            stack.run("reload --force").ok();
        }
        assert_eq!(stack.path("new.nbd").exists(), round.is_multiple_of(2));
    };
    (0..12).for_each(|round| change(&stack, round, FUNCTIONS[round % 3]));
    let (_, model) = load.finish();
    (0..8).for_each(|round| change(&stack, round, "router"));
    model.verify(&stack.nbd("web.nbd").read(0, model.span()).unwrap());
    stack.down();
}

#[test]
fn a_mirror_that_dies_while_a_disk_on_it_leaves_gets_its_new_leg() {
    for (victim, is_blank) in [("safe", true), ("router", true), ("safe", false)] {
        let stack = plain_stack();
        stack.set("disk.old = { on = 'pool/old', nbd = 'old.nbd' }\nsnap.pool.volumes.old = '1M'");
        let stack = started(stack);
        fill(&stack, 1);
        stack.nbd("old.nbd").write(0, &[1; 512]).unwrap();
        if !is_blank {
            stack.write("c.img", noise(2, MIB).repeat(64));
        }
        // The disk cannot be flushed without it, so the reload stays at its first step.
        stack.proc("safe").signal(Signal::STOP);
        stack.unset("disk.old");
        stack.set("file.c = { path = 'c.img', size = '64M' }\nmirror.safe.on = ['a', 'b', 'c']");
        let mut reload = Process::spawn(&mut stack.command("reload --force"));
        wait_until("the new config", || {
            stack.node("safe")["on"].to_string().contains("\"c\"") || !reload.is_running()
        });
        stack.kill_if_running(victim);
        if is_blank {
            assert_says(&reload.wait().ok(), &["added c", "removed old"]);
        } else {
            assert_says(&reload.wait().fails(1), &["other data", "gone back"]);
            assert_eq!(stack.nbd("old.nbd").read(0, 512).unwrap(), [1; 512]);
        }
        assert_filled(&stack, 1);
        stack.wait_for_state("safe", "ok");
        stack.run("mirror scrub safe").ok();
    }
}

#[test]
#[ignore = "needs QEMU 10.1, a guest kernel and nvme-cli"]
fn a_guest_is_told_of_its_new_size_by_each_transport_and_after_a_reconnect() {
    let (address, _reserved) = reserve_port();
    let mut stack = started(small(&[
        SNAP,
        &format!(
            "snap.pool.volumes = {{ pci = '16M', tcp = '16M' }}
        disk.pci = {{ on = 'pool/pci', vfio_user = 'pci.vfio' }}
        disk.tcp = {{ on = 'pool/tcp', nvme_tcp = '{address}' }}"
        ),
    ]));
    let (attach, network) = crate::nvme_guest::over_tcp(&mut stack, address.port());
    let mut guest = Machine {
        script: &format!("attach() {{ {attach}; }}\n{}", include_str!("guest/grow.sh")),
        disks: &[&stack.path("web.vhost")],
        // ext4 brings the checksum that digests need.
        modules: &["ext4", "nvme", "nvme-tcp", "virtio_net"],
        programs: &["nvme"],
        qemu_args: &format!("{network} {}", crate::nvme_guest::vfio_user_device(&mut stack)),
        ..Machine::default()
    }
    .boot();
    guest.hear("attached");
    for size in [20, 24] {
        reload(
            &stack,
            &format!("snap.pool.volumes = {{ web = '{size}M', pci = '{size}M', tcp = '{size}M' }}"),
        );
        guest.tell(&format!("{size} vda nvme0n1 nvme1n1"));
        guest.hear(&format!("grown-{size}"));
    }
    stack.down();
    stack.set("snap.pool.volumes.web = '28M'");
    stack.up();
    guest.tell("28 vda");
    guest.hear("grown-28");
    assert_eq!(stack.nbd("web.nbd").read(28 * MIB - 512, 512).unwrap()[..4], *b"vda\n");
}
