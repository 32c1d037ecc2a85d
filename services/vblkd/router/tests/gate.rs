//! Limits and weights, on a backend and a clock that the test moves.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::time::Duration;

use vblk_os::Slice;
use vblk_ring::{Op, Status};
use vblk_router::{Client, Edge, Files, POOL_BYTES, Router, Share, Submission};

const SECOND: Duration = Duration::from_secs(1);
/// What the backend takes for a request. It serves one at a time, in order.
const SERVICE: Duration = Duration::from_micros(50);
/// The file that never answers.
const STUCK: u32 = 1;

#[derive(Default)]
struct Queue(VecDeque<u32>);

impl Files for Queue {
    fn submit(
        &mut self,
        file: u32,
        token: u32,
        _: Op,
        _: Range<u64>,
        _: impl Iterator<Item = Slice>,
    ) -> Option<io::Result<()>> {
        self.0.extend((file != STUCK).then_some(token));
        None
    }

    fn is_whole(&mut self, _: u32) -> bool {
        true
    }

    fn first_hole(&mut self, _: u32, _: Range<u64>) -> Option<Range<u64>> {
        None
    }
}

/// A client that keeps `depth` requests in flight.
#[derive(Default)]
struct Guest {
    op: Option<(Op, usize)>,
    depth: usize,
    in_flight: usize,
    has_left: bool,
    /// When each request ended, and how long it took.
    ended: Vec<(Duration, Duration)>,
}

struct Rig {
    router: Router<Queue>,
    now: Duration,
    memory: Slice,
    guests: [Guest; 2],
}

fn weight(weight: u32) -> Share {
    Share { weight: Some((0, weight)), ..Share::default() }
}

impl Rig {
    fn new(shares: [Share; 2], depths: [usize; 2]) -> Self {
        let (mut router, memory) =
            (Router::new(Queue::default()), Slice::anonymous(POOL_BYTES).unwrap());
        (0..2).for_each(|file| router.add_file(file as usize, file, 1, memory.clone()));
        let guests = depths.map(|depth| Guest { depth, ..Guest::default() });
        let mut rig = Self { router, now: Duration::ZERO, memory, guests };
        (0..2).for_each(|guest| rig.set(guest, 0, shares[guest]));
        rig
    }

    fn set(&mut self, guest: usize, file: u32, share: Share) {
        let edge =
            Edge { node: file as usize, export: 0, size: 1 << 40, block_size: 512, writable: true };
        self.router.set_disk(2 + guest, edge, vec![Some(edge)], share, None);
    }

    /// Returns how many requests of each guest have ended meanwhile.
    fn run(&mut self, time: Duration) -> [usize; 2] {
        let (end, before) = (self.now + time, self.guests.each_ref().map(|it| it.ended.len()));
        while self.now < end {
            self.router.begin(self.now);
            for (guest, id) in self.guests.iter_mut().zip(0..) {
                for _ in guest.in_flight..guest.depth {
                    let (op, len) = guest.op.unwrap_or((Op::Write, 4096));
                    let (client, mut data) = (
                        Client { id, token: 0 },
                        Vec::from_iter(op.has_data().then(|| self.memory.slice(0, len))),
                    );
                    let request = Submission {
                        client,
                        op,
                        offset: 0,
                        len: len as u64,
                        write_through: false,
                        volatile: false,
                    };
                    self.router.submit_to(2 + id as usize, request, &mut data);
                    guest.in_flight += 1;
                }
            }
            self.router.admit();
            self.router.release_abandoned(|client| self.guests[client.id as usize].has_left);
            // As a worker does, it sleeps until it has a reason not to.
            match self.router.files.0.pop_front() {
                Some(token) => {
                    self.now += SERVICE;
                    self.router.file_finished(token, Ok(()));
                }
                None => self.now = self.router.deadline().unwrap_or(end).min(end),
            }
            for done in self.router.completions.drain(..) {
                assert_eq!(done.status, Status::Ok);
                let guest = &mut self.guests[done.client.id as usize];
                guest.ended.push((self.now, self.now - done.visit.unwrap().arrived));
                guest.in_flight -= 1;
            }
        }
        [0, 1].map(|guest| self.guests[guest].ended.len() - before[guest])
    }
}

#[track_caller]
fn assert_near(got: usize, want: usize, percent: usize) {
    assert!(got.abs_diff(want) * 100 <= want * percent, "{got} is not within {percent}% of {want}");
}

#[test]
fn a_limit_holds_over_any_five_seconds_and_spares_the_neighbour() {
    let iops = Share { iops: Some(1000), ..Share::default() };
    let bandwidth = Share { bandwidth: Some(1000 << 16), iops: Some(5000), ..iops };
    for (share, depth) in [(iops, 1), (iops, 128), (bandwidth, 32)] {
        let mut rig = Rig::new([share, Share::default()], [0, 1]);
        rig.guests[0].op = Some((Op::Read, 1 << 16));
        // Idle time earns no more than the burst.
        rig.run(2 * SECOND);
        rig.guests[0].depth = depth;
        let tenths = [(); 70].map(|()| rig.run(SECOND / 10));
        for window in tenths.windows(50) {
            assert_near(window.iter().map(|it| it[0]).sum(), 5000, 3);
            assert_near(window.iter().map(|it| it[1]).sum(), 95_000, 1);
        }
    }
}

#[test]
fn zeroing_and_flushing_take_no_bandwidth() {
    for op in [(Op::Unmap, 64 << 20), (Op::Flush, 0)] {
        let mut rig = Rig::new([Share { bandwidth: Some(4096), ..Share::default() }; 2], [1, 0]);
        rig.guests[0].op = Some(op);
        assert_near(rig.run(SECOND)[0], 20_000, 1);
    }
}

#[test]
fn a_limit_can_be_changed_or_lifted_with_requests_waiting() {
    let mut rig = Rig::new([Share::default(); 2], [64, 0]);
    for iops in [Some(1), Some(4000), Some(2), None, Some(500)] {
        rig.set(0, 0, Share { iops, ..Share::default() });
        rig.run(SECOND);
        assert_near(
            rig.run(2 * SECOND)[0],
            2 * usize::try_from(iops.unwrap_or(20_000)).unwrap(),
            1,
        );
    }
    rig.guests[0].depth = 0;
    rig.run(SECOND);
    assert_eq!((rig.guests[0].in_flight, rig.router.deadline()), (0, None));
}

#[test]
fn a_client_that_stops_its_queue_is_let_through_once_and_pays_later() {
    let mut rig = Rig::new([Share { iops: Some(10), ..Share::default() }; 2], [100, 0]);
    rig.guests[0].has_left = true;
    assert_eq!(rig.run(SECOND)[0], 100);
    assert_eq!(rig.run(8 * SECOND)[0], 0);
}

#[test]
fn weights_divide_a_backend_and_leave_none_of_it_idle() {
    for (weights, depths, want) in [
        ([100, 300], [32, 32], [5000, 15_000]),
        ([100, 300], [1024, 32], [5000, 15_000]),
        ([100, 100], [1024, 20], [10_000, 10_000]),
        ([1000, 100], [64, 64], [18_182, 1818]),
        ([1, 10_000], [32, 0], [20_000, 0]),
    ] {
        let mut rig = Rig::new(weights.map(weight), depths);
        rig.run(SECOND);
        let got = rig.run(SECOND);
        (0..2).for_each(|guest| assert_near(got[guest], want[guest], 2));
    }
}

#[test]
fn zeroing_counts_by_its_length_where_it_is_written() {
    let mut rig = Rig::new([Share { writes_zeros: true, ..weight(100) }; 2], [32, 32]);
    rig.guests[0].op = Some((Op::Zero, 184 << 10));
    rig.run(SECOND);
    let [zeroes, writes] = rig.run(SECOND);
    assert_near(zeroes * 10, writes, 5);
}

#[test]
fn a_flood_delays_a_neighbour_by_a_short_queue_only() {
    let worst = |share| {
        let mut rig = Rig::new([share; 2], [1, 1024]);
        rig.run(SECOND);
        rig.guests[0].ended.last().unwrap().1.as_micros() / SERVICE.as_micros()
    };
    assert_eq!((worst(Share::default()), worst(weight(100))), (1025, 32));
}

#[test]
fn a_disk_whose_requests_are_stuck_does_not_stop_its_neighbour() {
    let mut rig = Rig::new([weight(100); 2], [256, 0]);
    rig.set(0, STUCK, weight(100));
    rig.run(SECOND);
    rig.guests[1].depth = 32;
    assert_eq!(rig.run(SECOND), [0, 20_000]);
}
