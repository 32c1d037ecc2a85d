//! Each limit on a size or a count, at the limit and just past it.

use std::io::{Read, Write};
use std::os::fd::AsRawFd;

use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use vblk_front::Disk;
use vblk_os::shm;
use vhost::vhost_user::VhostUserFrontend;
use vhost::vhost_user::message::VhostUserInflight;
use vhost::{VhostBackend, VhostUserMemoryRegionInfo, VringConfigData};
use vmm_sys_util::eventfd::EventFd;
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
fn queue_that_the_disk_lacks_is_refused_and_one_of_an_odd_size_does_not_start() {
    let server = Server::new(Disk { queues: 2, ..disk() });
    let worker = server.start();
    let (mut vmm, mut guest) = (server.connect(0), Guest::new(0));
    assert!(vmm.set_vring_base(1, 0).is_ok() && vmm.set_vring_base(2, 0).is_err());
    for (size, starts) in [(1000, false), (1024, true)] {
        guest.describe(&mut vmm);
        vmm.set_vring_num(0, size).unwrap();
        vmm.set_vring_enable(0, true).unwrap();
        assert_eq!(guest.error.read().is_err(), starts);
        vmm.set_vring_enable(0, false).unwrap();
    }
    assert!(worker.seen().is_empty());
}

#[test]
fn queue_of_32768_entries_is_served_with_and_without_a_record() {
    // crosvm's size. It keeps no record.
    const ENTRIES: u16 = 32768;
    let [descriptors, available, used] = [1, 2, 3].map(|part: usize| part << 20);
    for keeps_a_record in [false, true] {
        let server = Server::new(disk());
        let _worker = server.start();
        let (mut vmm, mut guest) = (server.connect(0), Guest::new(0));
        let (header, status) = (guest.put(&header(FLUSH, 0)), guest.put(&[0xff]));
        let table = guest.table(&[(header, 16, 0), (status, 1, WRITABLE)]);
        guest.descriptor(descriptors + 16 * usize::from(ENTRIES - 1), table, 0);
        guest.ram.store(available, &[0, 1, ENTRIES - 1].map(u16::to_le));
        if keeps_a_record {
            let (at, file) =
                vmm.get_inflight_fd(&VhostUserInflight::new(0, 0, 1, ENTRIES)).unwrap();
            vmm.set_inflight_fd(&at, file.as_raw_fd()).unwrap();
        }
        let address = |at: usize| guest.region(0).userspace_addr + at as u64;
        let rings = VringConfigData {
            queue_max_size: ENTRIES,
            queue_size: ENTRIES,
            desc_table_addr: address(descriptors),
            avail_ring_addr: address(available),
            used_ring_addr: address(used),
            ..VringConfigData::default()
        };
        vmm.set_mem_table(&[guest.region(0)]).unwrap();
        vmm.set_vring_num(0, ENTRIES).unwrap();
        vmm.set_vring_addr(0, &rings).unwrap();
        vmm.set_vring_kick(0, &EventFd::new(0).unwrap()).unwrap();
        vmm.set_vring_enable(0, true).unwrap();
        eventually(|| guest.get(used + 2, 4) == [1, 0, 0xff, 0x7f]);
        assert_eq!(guest.get(status, 1), [0]);
    }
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
fn huge_pages_that_nobody_has_reserved_can_be_mapped() {
    // As virtio-mem's are, until the guest plugs them.
    let file = memfd_create("ram", MemfdFlags::HUGETLB).unwrap();
    ftruncate(&file, 1 << 40).unwrap();
    let (_server, _worker, mut vmm, mut guest) = running(0);
    let region = VhostUserMemoryRegionInfo {
        memory_size: 1 << 40,
        mmap_offset: 0,
        mmap_handle: file.as_raw_fd(),
        ..guest.region(2)
    };
    vmm.add_mem_region(&region).unwrap();
    assert_eq!(guest.read(0, 512), [0; 512]);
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
