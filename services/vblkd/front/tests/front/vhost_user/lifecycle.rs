//! Setting up, stopping, reconnecting, and clients that misuse the socket.

use std::io::{Read, Write};
use std::thread;

use vblk_front::Disk;
use vblk_ring::Status;
use vhost::vhost_user::VhostUserFrontend;
use vhost::vhost_user::message::VhostUserConfigFlags;
use vhost::{VhostBackend, VhostUserMemoryRegionInfo};

use super::peer::*;
use crate::worker::{Worker, disk, eventually};

fn message(request: u32, body: &[u8]) -> Vec<u8> {
    let header = [request, 1, body.len().try_into().unwrap()].map(u32::to_ne_bytes);
    [header.as_flattened(), body].concat()
}

#[test]
fn config_reads_take_any_offset_and_length() {
    let server = Server::new(Disk { read_only: true, ..disk() });
    let _worker = server.start();
    let mut vmm = server.connect(0);
    assert_eq!(vmm.get_queue_num().unwrap(), 256);
    assert_eq!(vmm.get_features().unwrap() & (1 << 5 | 1 << 13), 1 << 5);
    let mut read = |offset: u32, len: u32| {
        let flags = VhostUserConfigFlags::empty();
        vmm.get_config(offset, len, flags, &vec![0xff; len as usize]).unwrap().1
    };
    let all = read(0, 256);
    assert_eq!(all[..8], (disk().size / 512).to_le_bytes());
    assert_eq!((&all[20..25], &all[34..36]), (&[0, 2, 0, 0, 3][..], &[0, 1][..]));
    for (offset, len) in [(0, 1), (3, 7), (33, 2), (57, 100), (200, 56)] {
        assert_eq!(read(offset, len), all[offset as usize..][..len as usize]);
    }
    assert_eq!(read(0x100, 60), all[..60], "as cloud-hypervisor before v51 asks for it");
    assert_eq!(all[12..16], 126u32.to_le_bytes(), "with a header and a status, QEMU's ring of 128");
}

#[test]
fn kick_before_the_queue_is_enabled_is_served_afterwards() {
    let server = Server::new(disk());
    let worker = server.start();
    let (mut vmm, mut guest) = (server.connect(0), Guest::new(0));
    guest.describe(&mut vmm);
    guest.send_write(0, &[1; 512]);
    guest.kick();
    worker.settle();
    assert!(worker.seen().is_empty());
    vmm.set_vring_enable(0, true).unwrap();
    guest.wait_for_all();
}

#[test]
fn stop_and_reset_are_answered_once_requests_have_completed() {
    let (_server, worker, mut vmm, mut guest) = running(0);
    for (count, resets) in [(1, false), (2, true)] {
        worker.hold(|_| true);
        guest.send_write(0, &[1; 512]);
        worker.wait_for_requests(count);
        thread::scope(|scope| {
            let stop = scope.spawn(|| match resets {
                true => vmm.reset_device().unwrap(),
                false => assert_eq!(vmm.get_vring_base(0).unwrap(), 1),
            });
            worker.settle();
            assert!(!stop.is_finished());
            worker.hold(|_| false);
        });
        assert_eq!(guest.used(), guest.available);
        guest.attach(&mut vmm);
    }
    assert_eq!(guest.read(0, 512), [1; 512]);
}

/// Stops the queue while its writes to even sectors wait for space. Returns its base.
fn stop_while_full(worker: &Worker, vmm: &Frontend) -> u32 {
    worker.settle();
    worker.with(|below| below.takes_back_held = true);
    let base = vmm.get_vring_base(0).unwrap();
    worker.with(|below| below.takes_back_held = false);
    base
}

#[test]
fn writes_that_wait_for_space_outlast_stops_and_a_kill_and_are_done_once() {
    for kills in [false, true] {
        let (server, mut worker, mut vmm, mut guest) = running(0);
        worker.hold(|request| request.offset / 512 % 2 == 0);
        let statuses: Vec<_> = (0..6).map(|sector| guest.send_write(sector, &[7; 512])).collect();
        assert_eq!((stop_while_full(&worker, &vmm), guest.used()), (6, 3));
        guest.attach(&mut vmm);
        assert_eq!((stop_while_full(&worker, &vmm), guest.used()), (6, 3));
        if kills {
            drop(worker);
            worker = server.start();
            vmm = server.connect(0);
        }
        let before = worker.seen().len();
        worker.hold(|_| false);
        guest.attach(&mut vmm);
        guest.wait_for_all();
        let sectors: Vec<_> = worker.seen()[before..].iter().map(|it| it.offset / 512).collect();
        assert_eq!(sectors, [0, 2, 4]);
        assert!(statuses.into_iter().all(|at| guest.get(at, 1) == [0]));
        worker.with(|below| below.status = Status::NoSpace);
        assert_eq!(guest.request(OUT, 0, &[(REGION, 512, 0)]), 1, "a pool may be set to fail");
    }
}

#[test]
fn writes_that_were_taken_back_are_dropped_if_the_guest_has_reset_the_device() {
    for completed in [0, 1] {
        let (_server, worker, mut vmm, mut guest) = running(0);
        worker.hold(|request| request.offset == 0);
        (0..=completed).for_each(|sector| _ = guest.send_write(sector, &[1; 512]));
        stop_while_full(&worker, &vmm);
        worker.hold(|_| false);
        // The descriptors stay as they were, and the VMM keeps its record.
        guest.skip_to(0);
        guest.attach(&mut vmm);
        assert_eq!((guest.read(0, 512), guest.used()), (vec![0; 512], 1));
    }
}

#[test]
fn requests_complete_exactly_once_across_kills() {
    let (server, worker, _vmm, mut guest) = running(0);
    worker.hold(|request| request.offset / 512 % 2 == 0);
    for sector in 0..10 {
        guest.send_write(sector, &[7; 512]);
    }
    eventually(|| guest.used() == 5);
    drop(worker);
    guest.forge_completion(4);
    guest.send_write(10, &[7; 512]);

    for holds in [true, false] {
        let worker = server.start();
        worker.hold(if holds { |_| true } else { |_| false });
        let _ = guest.call.read();
        let mut vmm = server.connect(0);
        guest.attach(&mut vmm);
        worker.settle();
        let sectors: Vec<_> = worker.seen().iter().map(|request| request.offset / 512).collect();
        assert_eq!(sectors, [0, 2, 6, 8, 10]);
        assert!(guest.call.read().is_ok());
    }
    assert_eq!(guest.used(), 11);
    let mut heads: Vec<_> = (0..11).map(|index| guest.used_entry(index)[0]).collect();
    heads.sort_unstable();
    assert_eq!(heads, Vec::from_iter(0..11));
}

#[test]
fn second_client_is_refused_and_the_next_waits_for_the_last_ones_requests() {
    let (server, worker, vmm, mut guest) = running(0);
    worker.hold(|_| true);
    guest.send_write(0, &[1; 512]);
    worker.wait_for_requests(1);
    assert_eq!(server.socket().read(&mut [0]).unwrap(), 0);
    drop(vmm);
    thread::scope(|scope| {
        let next = scope.spawn(|| server.connect(0));
        worker.settle();
        assert!(!next.is_finished());
        worker.hold(|_| false);
        let mut vmm = next.join().unwrap();
        assert_eq!(guest.used(), 0, "the rings of a client that has left were written to");
        guest.attach(&mut vmm);
        guest.wait_for_all();
    });
}

#[test]
fn request_waits_while_its_memory_is_being_remapped() {
    let (_server, worker, mut vmm, mut guest) = running(0);
    for number in [0, 1] {
        vmm.remove_mem_region(&guest.region(number)).unwrap();
    }
    guest.heap = REGION - 100;
    let status = guest.send_write(0, &[1; 512]);
    for number in [0, 1] {
        worker.settle();
        assert_eq!(guest.used(), 0);
        vmm.add_mem_region(&guest.region(number)).unwrap();
    }
    guest.wait_for_all();
    assert_eq!(guest.get(status, 1), [0]);
}

#[test]
fn region_that_overlaps_or_outruns_its_file_is_refused() {
    let (_server, _worker, mut vmm, mut guest) = running(0);
    assert!(vmm.add_mem_region(&guest.region(1)).is_err());
    assert!(vmm.add_mem_region(&guest.region(2)).is_err());
    let unaligned = VhostUserMemoryRegionInfo { mmap_offset: 100, ..guest.region(2) };
    vmm.add_mem_region(&unaligned).unwrap();
    let data = guest.put(&[9; 512]);
    assert_eq!(guest.request(OUT, 0, &[(2 * REGION + data - 100, 512, 0)]), 0);
    assert_eq!(guest.read(0, 512), [9; 512]);
}

#[test]
fn half_a_message_and_unread_replies_block_nothing() {
    let server = Server::new(disk());
    let worker = server.start();
    let mut socket = server.socket();
    let get_features = message(1, &[]);
    socket.write_all(&get_features[..5]).unwrap();
    worker.settle();
    socket.write_all(&get_features[5..]).unwrap();
    socket.write_all(&get_features.repeat(4999)).unwrap();
    worker.settle();
    let mut replies = vec![0; 5000 * 20];
    socket.read_exact(&mut replies).unwrap();
    assert!(replies.chunks(20).all(|reply| reply == &replies[..20]));
}
