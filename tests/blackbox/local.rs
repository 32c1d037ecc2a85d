//! A fault of a file system, or a lack of handles, harms only the disks above it.

use std::fs;

use vblk_testkit::{KIB, Load, MIB, Nbd, Stack, assert_same, noise, wait_until};

use crate::VBLK;
use crate::files::host::Mount;

/// Enough that every worker has some of each.
const FROZEN: usize = 32;
const HEALTHY: usize = 32;
/// For each frozen disk. Together they are more than a worker's ring takes for one file system.
const WRITES: usize = 200;
const BLOCK: usize = 4 * KIB;

/// Disks `cold0`… on `mount`, and `warm0`… on another file system. Every other warm one is direct.
fn stack_beside(mount: &Mount, is_direct: bool) -> Stack {
    let disk = |name: String, path: &str, is_direct: bool| {
        format!(
            "file.{name}-file = {{ path = {path:?}, size = '4M', direct = {is_direct} }}
            disk.{name} = {{ on = '{name}-file', nbd = '{name}.nbd', vhost_user = '{name}.vhost' }}\n"
        )
    };
    let on_mount = |number| mount.path(&format!("{number}.img")).display().to_string();
    let cold = (0..FROZEN).map(|it| disk(format!("cold{it}"), &on_mount(it), is_direct));
    let warm = (0..HEALTHY).map(|it| disk(format!("warm{it}"), &format!("{it}.img"), it % 2 == 1));
    // Not in /tmp, which may be a tmpfs, where io_uring is never used.
    let mut stack = Stack::new_in("/var/tmp".as_ref(), VBLK, &cold.chain(warm).collect::<String>());
    stack.up();
    stack
}

/// Sends writes and a zeroing to each frozen disk, and waits until they have all reached its file.
fn flood(stack: &Stack) -> Vec<Nbd> {
    let send = |number| {
        let mut nbd = stack.nbd(&format!("cold{number}.nbd"));
        nbd.send(Nbd::WRITE_ZEROES, 0, MIB, MIB, &[]).unwrap();
        for (block, data) in noise(1, WRITES * BLOCK).chunks(BLOCK).enumerate() {
            nbd.send(Nbd::WRITE, 0, block * BLOCK, BLOCK, data).unwrap();
        }
        nbd
    };
    let clients = (0..FROZEN).map(send).collect();
    wait_until("the writes to reach their files", || {
        let status = stack.call("metrics", serde_json::json!({})).unwrap();
        let nodes = status["nodes"].as_array().unwrap().iter();
        nodes.filter(|node| node["traffic"]["write"]["requests"] == WRITES).count() == FROZEN
    });
    clients
}

/// Takes the replies to [`flood`], in any order, and reads its data back.
fn assert_flood_has_landed(clients: Vec<Nbd>) {
    for mut nbd in clients {
        for _ in 0..=WRITES {
            assert_eq!(nbd.receive_raw(16).unwrap()[4..8], [0; 4], "a request has failed");
        }
        assert_same(&nbd.read(0, WRITES * BLOCK).unwrap(), &noise(1, WRITES * BLOCK), "the writes");
    }
}

/// Has each healthy disk do one request of every kind.
fn assert_the_healthy_serve(stack: &Stack) {
    for number in 1..HEALTHY {
        let mut nbd = stack.nbd(&format!("warm{number}.nbd"));
        nbd.write(0, &noise(2, 3 * BLOCK)).unwrap();
        nbd.zero(BLOCK, BLOCK, true).unwrap();
        nbd.trim(2 * BLOCK, BLOCK).unwrap();
        nbd.flush().unwrap();
        let expected = [&noise(2, 3 * BLOCK)[..BLOCK], &[0; BLOCK]].concat();
        assert_same(&nbd.read(0, 2 * BLOCK).unwrap(), &expected, "a healthy disk");
    }
}

fn only_its_own_disks_wait(system: &str, is_direct: bool) {
    let mount = Mount::new(system, 512 * MIB);
    let stack = stack_beside(&mount, is_direct);
    let frozen = mount.freeze();
    let clients = flood(&stack);
    assert_the_healthy_serve(&stack);
    assert_eq!(stack.restarts("router"), 0);
    drop(frozen);
    assert_flood_has_landed(clients);
}

#[test]
#[ignore = "needs root"]
fn a_frozen_ext4_holds_up_only_its_own_disks() {
    only_its_own_disks_wait("ext4", false);
}

#[test]
#[ignore = "needs root"]
fn a_frozen_xfs_holds_up_only_its_own_disks() {
    only_its_own_disks_wait("xfs", false);
}

#[test]
#[ignore = "needs root"]
fn a_frozen_file_system_with_direct_files_holds_up_only_its_own_disks() {
    only_its_own_disks_wait("ext4", true);
}

#[test]
#[ignore = "needs root"]
fn a_router_that_is_killed_while_it_waits_for_a_frozen_file_system_hands_on_the_other_files() {
    let mount = Mount::new("ext4", 512 * MIB);
    let stack = stack_beside(&mount, false);
    let load = Load::start(stack.vhost("warm0.vhost"), 1, 16, 4 * MIB);
    let frozen = mount.freeze();
    let clients = flood(&stack);
    load.advance(100);

    let router = stack.proc("router");
    router.kill();
    load.advance(1000);
    assert_the_healthy_serve(&stack);
    let threads = fs::read_dir(router.path("task")).unwrap().count();
    assert!(threads > 1, "no thread of the old router is stuck, so this shows nothing");

    drop(frozen);
    assert_flood_has_landed(clients);
    load.finish();
}
