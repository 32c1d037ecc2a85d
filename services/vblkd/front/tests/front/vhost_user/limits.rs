//! Each limit on a size or a count, at the limit and just past it.

use std::io::{Read, Write};
use std::os::fd::AsRawFd;

use vblk_front::Disk;
use vblk_os::shm;
use vhost::vhost_user::VhostUserFrontend;
use vhost::vhost_user::message::VhostUserInflight;
use vhost::{VhostBackend, VhostUserMemoryRegionInfo};
use vmm_sys_util::sock_ctrl_msg::ScmSocket;

use super::peer::*;
use crate::worker::{disk, eventually};

const FLUSH: u32 = 4;

fn get_features(len: u32) -> Vec<u8> {
    [1, 1, len].map(u32::to_ne_bytes).concat()
}

#[test]
fn message_over_4_kib_ends_the_connection_at_its_header() {
    let server = Server::new(disk());
    let _worker = server.start();
    let mut socket = server.socket();
    socket.write_all(&[get_features(4096), vec![0; 4096], get_features(4097)].concat()).unwrap();
    assert_eq!(socket.read_to_end(&mut Vec::new()).unwrap(), 20);
}

#[test]
fn message_with_over_32_handles_ends_the_connection() {
    let server = Server::new(disk());
    let _worker = server.start();
    let (mut socket, message) = (server.socket(), get_features(0));
    let handles = [server.medium.as_raw_fd(); 17];
    for second in [&handles[..15], &handles[..16]] {
        socket.send_with_fds(&[&message[..6]], &handles).unwrap();
        socket.send_with_fds(&[&message[6..]], second).unwrap();
    }
    assert_eq!(socket.read_to_end(&mut Vec::new()).unwrap(), 20);
}

#[test]
fn queue_that_the_disk_lacks_is_refused_and_one_over_1024_entries_does_not_start() {
    let server = Server::new(Disk { queues: 2, ..disk() });
    let worker = server.start();
    let (mut vmm, mut guest) = (server.connect(0), Guest::new(0));
    assert!(vmm.set_vring_base(1, 0).is_ok() && vmm.set_vring_base(2, 0).is_err());
    for (size, starts) in [(2048, false), (1024, true)] {
        guest.describe(&mut vmm);
        vmm.set_vring_num(0, size).unwrap();
        vmm.set_vring_enable(0, true).unwrap();
        assert_eq!(guest.error.read().is_err(), starts);
        vmm.set_vring_enable(0, false).unwrap();
    }
    assert!(worker.seen().is_empty());
}

#[test]
fn memory_is_refused_past_509_regions_or_8_tib() {
    let file = shm::create("ram", 8 << 40).unwrap();
    for (count, size) in [(509, 4096), (2, 4 << 40)] {
        let server = Server::new(disk());
        let _worker = server.start();
        let mut vmm = server.connect(0);
        let mut add = |number: u64, memory_size| {
            vmm.add_mem_region(&VhostUserMemoryRegionInfo {
                guest_phys_addr: number * size,
                memory_size,
                userspace_addr: number * size,
                mmap_offset: 0,
                mmap_handle: file.as_raw_fd(),
            })
        };
        assert!((0..count).all(|number| add(number, size).is_ok()));
        assert!(add(count, 4096).is_err());
    }
}

#[test]
fn inflight_region_is_refused_past_64_mib_or_256_queues() {
    let server = Server::new(disk());
    let _worker = server.start();
    let mut vmm = server.connect(0);
    let mut takes = |len, queues| {
        let region = VhostUserInflight::new(len, 0, queues, QUEUE_SIZE);
        vmm.set_inflight_fd(&region, server.medium.as_raw_fd()).is_ok()
    };
    assert!(takes(64 << 20, 256) && !takes((64 << 20) + 1, 256) && !takes(64 << 20, 257));
}

#[test]
fn chain_of_over_1026_descriptors_stops_its_queue() {
    let (_server, worker, _vmm, mut guest) = running(0);
    let data = [(REGION, 512, 0); 1025];
    assert_eq!(guest.request(OUT, 0, &data[1..]), 0);
    guest.send(OUT, 0, &data);
    eventually(|| guest.error.read().is_ok());
    assert_eq!(worker.seen().len(), 1);
}

#[test]
fn request_of_4_gib_is_refused() {
    let (_server, worker, _vmm, mut guest) = running(0);
    let mut data = [(REGION, REGION, 0); 1024];
    guest.request(OUT, 0, &data);
    data[0].1 -= 512;
    guest.request(OUT, 0, &data);
    assert_eq!(Vec::from_iter(worker.seen().iter().map(|it| it.len)), [(4 << 30) - 512]);
}

#[test]
fn requests_wait_behind_4096_others() {
    let (_server, worker, mut vmm, mut guest) = running(0);
    worker.hold(|_| true);
    (0..QUEUE_SIZE).for_each(|_| _ = guest.send(FLUSH, 0, &[]));
    // Each further queue has the same full ring.
    for index in 1..=64 {
        guest.index = index;
        guest.attach(&mut vmm);
    }
    worker.wait_for_requests(4096);
    worker.settle();
    assert_eq!(worker.seen().len(), 4096);
    worker.hold(|_| false);
    worker.wait_for_requests(4096 + 64);
}
