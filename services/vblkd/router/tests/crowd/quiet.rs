//! The rings of idle processes are not polled, and nothing that they say is missed.

use std::time::Duration;

use vblk_os::Slice;
use vblk_ring::{CHANNEL_BYTES, Channel, Op, Side, Status, ToDriver, ToRouter};
use vblk_router::{Client, Submission};

use crate::{POOL, Rig, edge};

impl Rig {
    fn begin(&mut self, now: Duration) {
        self.router.begin(now);
        self.router.quiet_idle_rings();
    }

    /// Lets enough time pass for every idle ring to go quiet.
    fn idle(&mut self) {
        [0, 20, 40].into_iter().for_each(|millis| self.begin(Duration::from_millis(millis)));
    }
}

#[test]
fn an_idle_function_is_not_polled_until_it_rings() {
    let mut rig = Rig::new();
    let mut functions: Vec<_> = (1..=500).map(|node| rig.start(node, 1, Vec::new())).collect();
    rig.idle();
    // The end of a sleep must not take back the request for a doorbell.
    assert!(rig.router.prepare_to_sleep());
    rig.router.awake();
    assert!(functions.iter_mut().all(|function| function.lease(0)), "one has not rung");
    assert!(!rig.router.poll(), "a quiet ring has been polled");

    rig.router.rung(77);
    rig.turn();
    assert_eq!([77, 78].map(|node| rig.read_at_once(node, 0)), [Some(Status::Ok), None]);
}

#[test]
fn a_call_makes_a_quiet_ring_active() {
    let mut rig = Rig::new();
    let mut pool = rig.start(POOL, 1, Vec::new());
    rig.idle();
    rig.read(POOL, 0, 0);
    assert!(rig.router.count_calls());
    rig.turn();
    let tag = pool.next_call().unwrap().tag;
    assert!(!pool.say(ToRouter::Answer { tag, status: Status::Ok }), "a needless doorbell");
    rig.turn();
    assert_eq!(rig.router.completions.len(), 1);
}

#[test]
fn a_ring_with_an_unread_message_does_not_go_quiet() {
    let mut rig = Rig::new();
    let mut pool = rig.start(POOL, 1, Vec::new());
    assert!(!pool.lease(0));
    rig.idle();
    assert!(rig.router.poll());
}

#[test]
fn a_quiet_driver_gives_back_memory_that_is_gone_and_then_nothing_wakes_the_worker() {
    const DRIVER: usize = 1;
    let mut rig = Rig::new();
    let ring = Slice::anonymous(CHANNEL_BYTES).unwrap();
    let mut driver = Channel::new(ring.clone().into_words(), Side::Function).unwrap();
    rig.router.attach_driver(DRIVER, ring, rig.memory.clone(), true).unwrap();
    rig.router.serve(DRIVER, 0);
    let guest = vblk_os::shm::map_lendable(vblk_os::shm::create("guest", 4096).unwrap()).unwrap();
    let write = Submission {
        client: Client { id: 0, token: 0 },
        op: Op::Write,
        offset: 0,
        len: 4096,
        write_through: false,
        volatile: true,
    };
    rig.router.submit(&edge(DRIVER, 0), write, &mut vec![guest.clone()]);
    rig.turn();
    let command = ToDriver::decode(driver.pop().unwrap().unwrap()).unwrap();
    let ToDriver::Command { tag, .. } = command else { panic!("not a command") };
    assert!(driver.push(&ToRouter::Answer { tag, status: Status::Ok }.encode()));
    let _ = driver.publish();
    let loan = rig.router.loans.pop().unwrap();
    rig.router.lent(DRIVER, loan.region, true);
    rig.turn();
    rig.idle();

    let sleep_until_idle = |rig: &mut Rig| {
        if rig.router.prepare_to_sleep() {
            rig.begin(rig.router.deadline().unwrap());
            rig.router.prepare_to_sleep();
        }
        assert_eq!(rig.router.deadline(), None);
    };
    sleep_until_idle(&mut rig);
    assert!(rig.router.loans.is_empty());
    drop(guest);
    sleep_until_idle(&mut rig);
    let recall = rig.router.loans.pop().unwrap();
    assert!(recall.region == loan.region && recall.memory.is_none());
}
