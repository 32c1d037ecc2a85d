//! What a driver puts in its queue, well-formed or not.

use std::os::unix::fs::FileExt;

use vblk_ring::{Op, Status};
use vhost::VhostBackend;

use super::peer::*;
use crate::worker::{SIZE, eventually, noise};

const FLUSH: u32 = 4;
const GET_ID: u32 = 8;
const DISCARD: u32 = 11;
const WRITE_ZEROES: u32 = 13;

fn erase(guest: &mut Guest, kind: u32, sectors: u32, flags: u32) -> u8 {
    let range = guest
        .put(&[&8u64.to_le_bytes()[..], &sectors.to_le_bytes(), &flags.to_le_bytes()].concat());
    guest.request(kind, 0, &[(range, 5, 0), (range + 5, 11, 0)])
}

fn cut(rng: &mut fastrand::Rng, at: usize, len: usize, flags: u16) -> Vec<Buffer> {
    let cuts = (0..rng.usize(..6)).map(|_| [rng.usize(..=len), rng.usize(..=len.min(16))]);
    let mut cuts: Vec<_> = cuts.flatten().chain([0, len]).collect();
    cuts.sort_unstable();
    cuts.windows(2).map(|pair| (at + pair[0], pair[1] - pair[0], flags)).collect()
}

#[test]
fn descriptors_may_split_a_request_anywhere() {
    let (_server, _worker, _vmm, mut guest) = running(0);
    let mut rng = fastrand::Rng::with_seed(2);
    for round in 0..100 {
        let data = noise(round, 4608);
        for (kind, out, expected) in [(OUT, &data[..], &[][..]), (IN, &[], &data)] {
            let readable = guest.put(&[&header(kind, round), out].concat());
            let writable = guest.put(&vec![0xff; expected.len() + 1]);
            let mut buffers = cut(&mut rng, readable, 16 + out.len(), 0);
            buffers.extend(cut(&mut rng, writable, expected.len() + 1, WRITABLE));
            let indirect = buffers.split_off(rng.usize(..=buffers.len()));
            if !indirect.is_empty() {
                buffers.push(guest.table(&indirect));
            }
            let head = guest.chain(&buffers);
            guest.offer(head);
            guest.wait_for_all();
            assert_eq!(guest.get(writable, expected.len() + 1), [expected, &[0]].concat());
            let [used_head, len] = guest.used_entry(guest.used() - 1);
            assert_eq!((used_head, len as usize), (head.into(), expected.len() + 1));
        }
    }
}

#[test]
fn megabyte_in_pages_may_cross_memory_regions() {
    let (server, _worker, _vmm, mut guest) = running(0);
    let data = noise(3, 1 << 20);
    guest.heap = REGION - 5000;
    let start = guest.put(&data);
    let pages: Vec<_> = (0..256).map(|page| (start + page * 4096, 4096, 0)).collect();
    assert_eq!(guest.request(OUT, 2, &pages), 0);
    let mut stored = vec![0; data.len()];
    server.medium.read_exact_at(&mut stored, 1024).unwrap();
    assert!(stored == data);
}

#[test]
fn each_request_type_reaches_the_router_as_its_op() {
    let (_server, worker, _vmm, mut guest) = running(0);
    assert_eq!(guest.request(FLUSH, 0, &[]), 0);
    assert_eq!(erase(&mut guest, DISCARD, 1 << 21, 0), 0);
    assert_eq!(erase(&mut guest, WRITE_ZEROES, 3, 0), 0);
    assert_eq!(erase(&mut guest, WRITE_ZEROES, 1, 1), 0);
    let seen: Vec<_> = worker.seen().iter().map(|r| (r.op, r.offset, r.len)).collect();
    let erased = [(Op::Discard, 4096, 1 << 30), (Op::Zero, 4096, 1536), (Op::Unmap, 4096, 512)];
    assert_eq!(seen, [&[(Op::Flush, 0, 0)], &erased[..]].concat());

    let id = guest.put(&[0xff; 20]);
    assert_eq!(guest.request(GET_ID, 0, &[(id, 3, WRITABLE), (id + 3, 17, WRITABLE)]), 0);
    assert_eq!(guest.get(id, 20), b"serial-7\0\0\0\0\0\0\0\0\0\0\0\0");
    worker.with(|below| below.status = Status::NoSpace);
    assert_eq!(guest.request(FLUSH, 0, &[]), 1);
}

#[test]
fn driver_that_cannot_flush_writes_through() {
    for without in [0, FLUSH_FEATURE] {
        let (_server, worker, _vmm, mut guest) = running(without);
        guest.send_write(0, &[1; 512]);
        guest.wait_for_all();
        let request = worker.seen()[0];
        assert_eq!((request.write_through, request.volatile), (without != 0, true));
    }
}

#[test]
fn bad_request_gets_an_error_and_the_queue_serves_on() {
    let (_server, worker, _vmm, mut guest) = running(0);
    let data = guest.put(&[0; 1024]);
    assert_eq!(guest.request(99, 0, &[]), 2);
    assert_eq!(guest.request(IN, 0, &[(data, 512, 0)]), 1);
    assert_eq!(guest.request(OUT, 0, &[(data, 512, WRITABLE)]), 1);
    assert_eq!(guest.request(OUT, 0, &[(data, 512, WRITABLE), (data, 512, 0)]), 1);
    assert_eq!(guest.request(OUT, 0, &[(data, 513, 0)]), 1);
    assert_eq!(guest.request(OUT, u64::MAX, &[(data, 512, 0)]), 1);
    assert_eq!(guest.request(OUT, 0, &[(2 * REGION - 256, 512, 0)]), 1);
    assert_eq!(guest.request(IN, 0, &[(usize::MAX - 9, 512, WRITABLE)]), 1);
    assert_eq!(guest.request(DISCARD, 0, &[(data, 15, 0)]), 1);
    assert_eq!(guest.request(DISCARD, 0, &[(data, 32, 0)]), 2);
    assert_eq!(erase(&mut guest, DISCARD, 1, 1), 2);
    assert_eq!(erase(&mut guest, WRITE_ZEROES, 1, 2), 2);
    assert_eq!(erase(&mut guest, WRITE_ZEROES, (1 << 21) + 1, 0), 1);
    assert!(worker.seen().is_empty());
    assert_eq!(guest.request(OUT, SIZE / 512, &[(data, 512, 0)]), 1);
    assert_eq!(guest.read(0, 512), [0; 512]);
}

#[test]
fn unanswerable_request_stops_its_queue_until_a_reset() {
    let (_server, worker, mut vmm, mut guest) = running(0);
    let faults: [fn(&mut Guest) -> u16; 6] = [
        |_| QUEUE_SIZE,
        |guest| guest.chain(&[(0x8000, 16, 0)]),
        |guest| guest.chain(&[(0x8000, 16, 0), (2 * REGION, 1, WRITABLE)]),
        |guest| {
            let head = guest.chain(&[(0, 0, 0)]);
            guest.descriptor(16 * usize::from(head), (0x8000, 16, NEXT), head);
            head
        },
        |guest| {
            let table = guest.table(&[(guest.heap, 16, INDIRECT)]);
            guest.chain(&[table])
        },
        |guest| {
            guest.available += QUEUE_SIZE;
            0
        },
    ];
    for fault in faults {
        let head = fault(&mut guest);
        guest.offer(head);
        guest.kick();
        eventually(|| guest.error.read().is_ok());
        worker.settle();
        vmm.get_vring_base(0).unwrap();
        guest.reset();
        guest.attach(&mut vmm);
        guest.read(0, 512);
    }
}

#[test]
fn notifications_are_suppressed_both_ways_with_and_without_event_idx() {
    for without in [0, EVENT_IDX] {
        let (_server, worker, _vmm, mut guest) = running(without);
        for wanted in [true, false, true] {
            worker.settle();
            let _ = guest.call.read();
            guest.want_calls(wanted);
            guest.read(0, 512);
            worker.settle();
            assert_eq!(guest.call.read().ok(), wanted.then_some(1));
        }
        worker.with(|below| below.spins = true);
        let kicks = guest.kicks;
        (0..5).for_each(|_| drop(guest.read(0, 512)));
        assert_eq!(guest.kicks, kicks);
    }
}

#[test]
fn full_rings_wrap_their_indices_without_a_lost_wake_up() {
    for without in [0, EVENT_IDX] {
        let server = Server::new(crate::worker::disk());
        let _worker = server.start();
        let (mut vmm, mut guest) = (server.connect(without), Guest::new(without));
        guest.index = 255;
        guest.skip_to(u16::MAX - 1000);
        guest.attach(&mut vmm);
        for _ in 0..40 {
            let statuses: Vec<_> = (0..QUEUE_SIZE).map(|_| guest.send(FLUSH, 0, &[])).collect();
            guest.wait_for_all();
            assert!(statuses.into_iter().all(|at| guest.get(at, 1) == [0]));
        }
    }
}
