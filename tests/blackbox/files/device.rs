//! A block device as a `[file]`.

use std::fs::File;
use std::thread;

use vblk_testkit::{KIB, MIB, Nbd, assert_same, noise, wait_until};

use super::host::{Loop, Mount, allocated};
use crate::{MIRROR, SNAP, assert_filled, fill, small, started};

#[test]
#[ignore = "needs root"]
fn a_trim_is_a_discard() {
    let mount = Mount::new("ext4", 64 * MIB);
    let device = Loop::new(&mount.path("backing"), 32 * MIB);
    for (direct, has_io_uring) in [(false, true), (true, true), (false, false)] {
        let mut stack =
            small(&[&format!("file.a = {{ path = {:?}, direct = {direct} }}", device.0)]);
        match has_io_uring {
            true => stack.up(),
            false => super::up_without_io_uring(&mut stack),
        }
        let (mut nbd, data, before) =
            (stack.nbd("web.nbd"), noise(1, 20 * MIB), device.bytes_discarded());
        nbd.write(0, &data).unwrap();
        nbd.flush().unwrap();
        // Less than the unit of a discard, and then a range that starts and ends inside one.
        nbd.trim(512, 512).unwrap();
        nbd.trim(MIB - 512, 18 * MIB + 1024).unwrap();
        assert_eq!(device.bytes_discarded() - before, 18 * MIB);
        assert!(allocated(&mount.path("backing")) < 3 * MIB);
        assert_same(&nbd.read(0, MIB).unwrap(), &data[..MIB], "what was not trimmed");
        assert_same(&nbd.read(19 * MIB, MIB).unwrap(), &data[19 * MIB..], "what was not trimmed");
        stack.kill("router");
        fill(&stack, 2);
        assert_filled(&stack, 2);
        stack.down();
    }
}

#[test]
#[ignore = "needs root"]
fn a_trim_through_a_mirror_writes_nothing_to_a_leg_that_cannot_unmap() {
    // ramfs cannot make holes, and so a device on it can neither discard nor zero.
    let mount = Mount::new("ramfs", 0);
    let device = Loop::new(&mount.path("backing"), 8 * MIB);
    for path in [device.0.clone().into(), mount.path("a.img")] {
        let mut stack = small(&[MIRROR, &format!("file.a = {{ path = {path:?}, size = '8M' }}")]);
        stack.run("format safe --yes").ok();
        stack.up();
        stack.wait_for_state("safe", "ok");
        let mut nbd = stack.nbd("web.nbd");
        fill(&stack, 1);
        nbd.trim(0, 4 * MIB).unwrap();
        assert_filled(&stack, 1);
        stack.down();
    }
}

#[test]
#[ignore = "needs root"]
fn a_long_zeroing_does_not_hold_up_the_worker() {
    let mount = Mount::new("ext4", 64 * MIB);
    let device = Loop::new(&mount.path("backing"), 32 * MIB);
    let stack = started(small(&[&format!("file.a.path = {:?}", device.0)]));
    fill(&stack, 1);
    let [mut zeroer, mut reader] = [(); 2].map(|()| stack.nbd("web.nbd"));
    zeroer.flush().unwrap();

    let frozen = mount.freeze();
    let zeroing = thread::spawn(move || zeroer.zero(8 * MIB, 8 * MIB, false));
    wait_until("the zeroing to reach the device", || device.requests_in_flight() > 0);
    let read: [&[u8]; 4] = [
        &[0x25, 0x60, 0x95, 0x13, 0, 0],
        &Nbd::READ.to_be_bytes(),
        &[0; 16],
        &512u32.to_be_bytes(),
    ];
    reader.send_raw(&read.concat()).unwrap();
    // The same worker greets this client, and by its second answer has long seen the read.
    let mut other = stack.nbd("web.nbd");
    (0..2).for_each(|_| drop(other.read(other.size(), 512).unwrap_err()));
    assert!(!zeroing.is_finished());

    drop(frozen);
    zeroing.join().unwrap().unwrap();
    assert_same(&reader.receive_raw(16 + 512).unwrap()[16..], &noise(1, MIB)[..512], "the read");
}

#[test]
#[ignore = "needs root"]
fn a_pool_keeps_its_flushed_data_when_the_device_loses_writes_within_a_boot() {
    for router_dies in [false, true] {
        let mount = Mount::new("tmpfs", 16 * MIB);
        let device = Loop::new(&mount.path("backing"), 32 * MIB);
        let mut stack = small(&[SNAP, &format!("file.a.path = {:?}", device.0)]);
        stack.run("format pool --yes").ok();
        stack.up();
        fill(&stack, 1);
        stack.run("snap create pool/web@old").ok();
        let mut nbd = stack.nbd("web.nbd");
        // This leaves clusters prepared, and the log's first blocks with their space.
        let unchanged = noise(1, 512);
        nbd.write(0, &unchanged).unwrap();
        stack.run("snap clone pool/web@old pool/other").ok();

        // From here on the device takes the log's blocks, but not the new cluster that they map.
        mount.fill_up();
        nbd.write(64 * KIB, &noise(1, MIB)[64 * KIB..][..512]).unwrap();
        if router_dies {
            File::open(&device.0).unwrap().sync_all().unwrap_err();
            stack.kill("router");
        } else {
            nbd.flush().unwrap_err();
        }
        stack.wait_for_state("a", "failed");
        let _ = stack.run("down");
        let _ = stack.ended();
        mount.make_room();
        stack.tool("blockdev --flushbufs").arg(&device.0).ok();
        stack.up();
        assert_filled(&stack, 1);
    }
}
