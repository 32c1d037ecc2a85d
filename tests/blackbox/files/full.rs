//! A host's file system that has no space left.

use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::thread::{self, JoinHandle};

use rustix::fs::{FallocateFlags, fallocate};
use vblk_function::store::Block;
use vblk_testkit::{KIB, MIB, Stack, assert_same, noise, wait_until};
use zerocopy::FromBytes;

use super::host::{Mount, allocated};
use crate::check::assert_sound;
use crate::{CRYPT, FILLED, MIRROR, SNAP, assert_filled, fill, small, started};

const SYSTEMS: [&str; 2] = ["tmpfs", "ext4"];
const STRIPE: &str = "file.b.size = '32M'\nstripe.wide.on = ['a', 'b']\ndisk.web.on = 'wide'";
/// With counts in several groups, and nodes far from the data.
const POOL: &str = "file.a.size = '8G'\nsnap.pool.volumes.web = '1G'";

/// A running stack whose files are on `mount`, and whose disk holds the data of seed 1.
fn stack_on(mount: &Mount, layers: &[&str]) -> Stack {
    let stack = small(layers);
    stack.set(&format!("file.a.path = {:?}", mount.path("a.img")));
    if layers.contains(&STRIPE) || layers.contains(&MIRROR) {
        stack.set(&format!("file.b.path = {:?}", mount.path("b.img")));
    }
    let stack = started(stack);
    fill(&stack, 1);
    stack
}

/// Writes the data of seed 2 to a part of the disk that has no space yet, and sees that wait.
fn waiting_write(stack: &Stack, offset: usize) -> JoinHandle<io::Result<()>> {
    let mut nbd = stack.nbd("web.nbd");
    let writer = thread::spawn(move || nbd.write(offset, &noise(2, FILLED)));
    stack.wait_for_state("a", "full");
    writer
}

#[track_caller]
fn assert_goes_on(stack: &Stack, writer: JoinHandle<io::Result<()>>, offset: usize) {
    writer.join().unwrap().unwrap();
    assert_same(
        &stack.nbd("web.nbd").read(offset, FILLED).unwrap(),
        &noise(2, FILLED),
        "the write",
    );
    stack.wait_for_state("a", "ok");
}

#[test]
#[ignore = "needs root"]
fn writes_wait_and_reads_work_until_there_is_room() {
    thread::scope(|scope| {
        for (system, layer) in
            SYSTEMS.into_iter().flat_map(|it| ["", CRYPT, SNAP, STRIPE].map(|layer| (it, layer)))
        {
            scope.spawn(move || {
                let mount = Mount::new(system, 32 * MIB);
                let stack = stack_on(&mount, &[layer]);
                mount.fill_up();
                let writer = waiting_write(&stack, 8 * MIB);
                assert_filled(&stack, 1);
                stack.nbd("web.nbd").flush().unwrap();
                assert!(!writer.is_finished(), "{system} {layer}");
                mount.make_room();
                assert_goes_on(&stack, writer, 8 * MIB);
            });
        }
    });
}

#[test]
#[ignore = "needs root"]
fn a_stack_stops_and_starts_on_a_full_file_system_and_loses_nothing() {
    for layers in [&[][..], &[SNAP, POOL, CRYPT, "crypt.secret.on = 'pool/web'"]] {
        let mount = Mount::new("ext4", 48 * MIB);
        let mut stack = stack_on(&mount, layers);
        mount.fill_up();
        let writer = waiting_write(&stack, 8 * MIB);
        stack.down();
        writer.join().unwrap().unwrap_err();
        stack.up();
        assert_filled(&stack, 1);
        fill(&stack, 3);
        stack.restart();
        assert_filled(&stack, 3);
    }
}

#[test]
#[ignore = "needs root"]
fn a_deletion_or_a_trim_gives_space_back_to_the_host_even_after_a_kill() {
    for (system, deletes) in [("tmpfs", true), ("ext4", true), ("ext4", false)] {
        let mount = Mount::new(system, 96 * MIB);
        let stack = stack_on(&mount, &[SNAP, POOL]);
        let mut nbd = stack.nbd("web.nbd");
        (1..=2).for_each(|part| nbd.write(part * 20 * MIB, &vec![7; 20 * MIB]).unwrap());
        if deletes {
            stack.run("snap create pool/web@old").ok();
            nbd.trim(20 * MIB, 40 * MIB).unwrap();
        }
        mount.fill_up();
        let before = allocated(&mount.path("a.img"));
        let writer = waiting_write(&stack, 512 * MIB);
        stack.kill("pool");
        assert!(!writer.is_finished());
        match deletes {
            true => drop(stack.run("snap delete pool/web@old").ok()),
            false => nbd.trim(20 * MIB, 40 * MIB).unwrap(),
        }
        assert_goes_on(&stack, writer, 512 * MIB);
        wait_until("the file to shrink", || allocated(&mount.path("a.img")) + 36 * MIB < before);
        assert_filled(&stack, 1);
        assert_sound(&stack);
    }
}

#[test]
#[ignore = "needs root"]
fn with_when_full_fail_a_write_fails_and_the_state_still_recovers() {
    let mount = Mount::new("tmpfs", 16 * MIB);
    let stack = stack_on(&mount, &[SNAP, "snap.pool.when_full = 'fail'"]);
    mount.fill_up();
    let refused = waiting_write(&stack, 8 * MIB).join().unwrap();
    assert_eq!(refused.unwrap_err().kind(), ErrorKind::StorageFull);
    mount.make_room();
    stack.wait_for_state("a", "ok");
}

#[test]
#[ignore = "needs root"]
fn a_pool_of_an_earlier_release_takes_its_reserve_at_its_first_write() {
    let mount = Mount::new("tmpfs", 96 * MIB);
    let mut stack = stack_on(&mount, &[SNAP, "file.a.size = '80M'\nsnap.pool.volumes.web = '70M'"]);
    let mut nbd = stack.nbd("web.nbd");
    (1..=3).for_each(|part| nbd.write(part * 16 * MIB, &vec![7; 16 * MIB]).unwrap());
    stack.run("snap create pool/web@old").ok();
    drop(nbd);
    stack.down();

    // As that release leaves it: with a shorter header, and without any filled block.
    let file = stack.open(mount.path("a.img").to_str().unwrap());
    let read = || std::fs::read(mount.path("a.img")).unwrap();
    let filled = |image: Vec<u8>| {
        let blocks = (0..).step_by(4 * KIB).zip(image.chunks(4 * KIB));
        blocks.filter(|(_, it)| *it == [0xff; 4 * KIB]).map(|(at, _)| at).collect::<Vec<u64>>()
    };
    let mut header = Block::read_from_bytes(&read()[..4 * KIB]).unwrap();
    header.words[6..].fill(0.into());
    [0, 4096].into_iter().for_each(|at| file.write_all_at(header.sealed(), at).unwrap());
    for at in filled(read()) {
        fallocate(&file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, at, 4096).unwrap();
    }

    stack.up();
    stack.nbd("web.nbd").trim(16 * MIB, MIB).unwrap();
    wait_until("the header to say so", || {
        // Each of these is a checkpoint, which stores it.
        stack.run("snap create pool/web@tick").ok();
        stack.run("snap delete pool/web@tick").ok();
        Block::read_from_bytes(&read()[..4 * KIB]).unwrap().words[6] != 0
    });
    mount.fill_up();
    let before = allocated(&mount.path("a.img"));
    stack.run("snap delete pool/web@old").ok();
    stack.nbd("web.nbd").trim(16 * MIB, 48 * MIB).unwrap();
    wait_until("the file to shrink", || allocated(&mount.path("a.img")) + 46 * MIB < before);
    assert_sound(&stack);
}

#[test]
#[ignore = "needs root"]
fn the_full_stack_deletes_stops_and_starts_with_both_legs_full() {
    let mount = Mount::new("ext4", 96 * MIB);
    let on = "snap.pool.on = 'safe'\ncrypt.secret.on = 'pool/web'\nfile.b.size = '8G'";
    let mut stack = stack_on(&mount, &[MIRROR, SNAP, POOL, CRYPT, on]);
    let mut nbd = stack.nbd("web.nbd");
    nbd.write(20 * MIB, &vec![7; 12 * MIB]).unwrap();
    stack.run("snap create pool/web@old").ok();
    nbd.write(20 * MIB, &vec![8; 12 * MIB]).unwrap();
    mount.fill_up();
    let writer = waiting_write(&stack, 512 * MIB);
    stack.down();
    writer.join().unwrap().unwrap_err();

    stack.up();
    assert_filled(&stack, 1);
    let writer = waiting_write(&stack, 512 * MIB);
    stack.run("snap delete pool/web@old").ok();
    assert_goes_on(&stack, writer, 512 * MIB);
    stack.wait_for_state("safe", "ok");
    assert_sound(&stack);
}
