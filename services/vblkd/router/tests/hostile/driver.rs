//! What a driver is shown, and what becomes of its requests when it lies or dies.

use vblk_os::{Slice, Words};
use vblk_ring::{CHANNEL_BYTES, Channel, Op, Segment, Side, Status, ToDriver, ToRouter};
use vblk_router::{Client, Edge, Event, POOL_BYTES, Router, Submission};

use crate::{ReadOnly, SIZE, memory};

struct Rig {
    router: Router<ReadOnly>,
    driver: Channel<Words>,
    pool: Slice,
}

fn lendable(len: usize) -> Slice {
    let file = tempfile::tempfile().unwrap();
    file.set_len(len as u64).unwrap();
    Slice::map_lendable(file.into(), 0, len).unwrap()
}

impl Rig {
    fn start(mut router: Router<ReadOnly>) -> Self {
        let (ring, pool) = (memory(CHANNEL_BYTES), memory(POOL_BYTES));
        router.attach_driver(0, ring.clone(), pool.clone(), true).unwrap();
        router.serve(0, 0);
        Self { router, driver: Channel::new(ring.into_words(), Side::Function).unwrap(), pool }
    }

    fn submit(&mut self, op: Op, mut buffers: Vec<Slice>) {
        let edge = Edge { node: 0, export: 0, size: SIZE, block_size: 512, writable: true };
        let (client, len) =
            (Client { id: 0, token: 0 }, buffers.iter().map(|it| it.len() as u64).sum());
        let submission =
            Submission { client, op, offset: 0, len, write_through: false, volatile: true };
        self.router.submit(&edge, submission, &mut buffers);
    }

    /// The next command's tag and data.
    fn hear(&mut self) -> (u32, Vec<Segment>) {
        self.router.publish(|_| ());
        let mut segments = Vec::new();
        loop {
            match ToDriver::decode(self.driver.pop().unwrap().unwrap()).unwrap() {
                ToDriver::Segment(segment) => segments.push(segment),
                ToDriver::Command { tag, last, .. } => {
                    return (tag, [segments, vec![last]].concat());
                }
            }
        }
    }

    fn say(&mut self, message: ToRouter) {
        assert!(self.driver.push(&message.encode()));
        let _ = self.driver.publish();
        self.router.poll();
    }

    /// The regions that a write of these buffers comes in.
    fn regions_of(&mut self, buffers: Vec<Slice>) -> Vec<u32> {
        self.submit(Op::Write, buffers);
        let (tag, segments) = self.hear();
        self.say(ToRouter::Answer { tag, status: Status::Ok });
        segments.iter().map(|segment| segment.region).collect()
    }

    fn loans(&mut self) -> Vec<(u32, bool)> {
        self.router.publish(|_| ());
        self.router.loans.drain(..).map(|loan| (loan.region, loan.memory.is_some())).collect()
    }
}

#[test]
fn memory_is_used_in_place_only_while_it_is_lent_and_suits_a_device() {
    let (mut rig, guest) = (Rig::start(Router::new(ReadOnly)), lendable(1 << 20));
    let pages = |starts: &[usize]| starts.iter().map(|at| guest.slice(*at, 4096)).collect();
    assert_eq!((rig.regions_of(vec![memory(4096)]), rig.loans()), (vec![0], vec![]));
    assert_eq!((rig.regions_of(pages(&[0, 8192])), rig.loans()), (vec![0], vec![(1, true)]));
    assert_eq!((rig.regions_of(pages(&[0])), rig.loans()), (vec![0], vec![]));
    rig.router.lent(0, 1, true);
    assert_eq!(rig.regions_of(pages(&[4, 8192])), [1, 1]);
    assert_eq!(rig.regions_of(pages(&[2])), [0]);
    assert_eq!(rig.regions_of(vec![guest.slice(0, 256), guest.slice(512, 256)]), [0]);

    rig.submit(Op::Read, pages(&[0]));
    drop(guest);
    assert_eq!(rig.loans(), [], "a request still uses it");
    let (tag, _) = rig.hear();
    rig.say(ToRouter::Answer { tag, status: Status::Ok });
    assert_eq!(rig.loans(), [(1, false)]);
}

#[test]
fn requests_wait_out_a_death_and_are_sent_to_the_successor() {
    let (mut rig, buffer) = (Rig::start(Router::new(ReadOnly)), memory(512));
    // More than the ring and the pool hold.
    (0..1000).for_each(|_| rig.submit(Op::Read, vec![buffer.clone()]));
    rig.router.detach(0, false);
    assert!(rig.router.completions.is_empty());
    let mut rig = Rig::start(rig.router);
    for count in 0..1000u64 {
        let (tag, segments) = rig.hear();
        rig.pool.store(segments[0].offset.try_into().unwrap(), &count);
        rig.say(ToRouter::Answer { tag, status: Status::Ok });
        assert_eq!(buffer.load::<u64>(0), count);
    }
    assert_eq!(rig.router.completions.len(), 1000);
}

#[test]
fn driver_that_talks_nonsense_is_detached_and_its_requests_wait() {
    for message in [ToRouter::Answer { tag: 9, status: Status::Ok }, ToRouter::Room] {
        let mut rig = Rig::start(Router::new(ReadOnly));
        rig.submit(Op::Read, vec![memory(512)]);
        rig.say(message);
        assert!(matches!(rig.router.events[..], [Event::Misbehaved { node: 0, .. }]));
        assert!(rig.router.completions.is_empty());
        rig.router.fail(0);
        assert_eq!(rig.router.completions[0].status, Status::Io);
    }
}
