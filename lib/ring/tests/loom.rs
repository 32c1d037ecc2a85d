//! The real `channel.rs` with a ring of two entries, under loom's schedules and weak memory.
//!
//! A lost wake-up shows as a deadlock, and an entry that is not ordered by the indices as a race.

#[expect(dead_code, reason = "pings order nothing")]
#[path = "../src/channel.rs"]
mod channel;

use std::rc::Rc;
use std::sync::atomic::Ordering;

use channel::{CHANNEL_BYTES, Channel, Entry, Side};
use loom::cell::Cell;
use loom::sync::atomic::{self, fence};
use loom::sync::{Condvar, Mutex};

const SLOTS: usize = 2;

/// loom never lets an atomic load see a later store, so it would miss a slot that is reused too
/// soon. It does report any two unordered accesses to a cell.
enum AtomicU64 {
    Header(atomic::AtomicU64),
    Slot(Cell<u64>),
}

impl AtomicU64 {
    fn load(&self, order: Ordering) -> u64 {
        match self {
            Self::Header(word) => word.load(order),
            Self::Slot(word) => word.get(),
        }
    }

    /// loom leaves a store unordered with another thread's earlier swap, and lets that thread
    /// read its own value for ever, which no machine does. It does order two swaps.
    fn store(&self, value: u64, order: Ordering) {
        self.swap(value, order);
    }

    fn swap(&self, value: u64, order: Ordering) -> u64 {
        match self {
            Self::Header(word) => word.swap(value, order),
            Self::Slot(word) => word.replace(value),
        }
    }
}

fn memory() -> Rc<[AtomicU64]> {
    let half = CHANNEL_BYTES / size_of::<u64>() / 2;
    let header = half - SLOTS * Entry::default().len();
    let word = |index| match index % half < header {
        true => AtomicU64::Header(atomic::AtomicU64::new(0)),
        false => AtomicU64::Slot(Cell::new(0)),
    };
    (0..2 * half).map(word).collect()
}

/// Stays rung until it is heard, like an eventfd.
#[derive(Default)]
struct Doorbell(Mutex<bool>, Condvar);

impl Doorbell {
    fn ring(&self) {
        *self.0.lock().unwrap() = true;
        self.1.notify_one();
    }

    fn wait(&self) {
        let mut rung = self.0.lock().unwrap();
        while !std::mem::take(&mut *rung) {
            rung = self.1.wait(rung).unwrap();
        }
    }
}

fn entry(side: usize, number: usize) -> Entry {
    std::array::from_fn(|word| (1000 * side + 10 * number + word + 1) as u64)
}

/// What each side does, the router first.
#[derive(Clone, Copy)]
struct Plan {
    sends: [usize; 2],
    /// The function has no use for entries until it has sent all of its own.
    sends_first: bool,
}

fn run(side: usize, plan: Plan, memory: Rc<[AtomicU64]>, bells: &[Doorbell; 2]) {
    let mut end = Channel::new(memory, [Side::Router, Side::Function][side]).unwrap();
    let (peer, mut sent, mut received) = (1 - side, 0, 0);
    loop {
        while sent < plan.sends[side] && end.push(&entry(side, sent)) {
            sent += 1;
        }
        let needs_space = sent < plan.sends[side];
        let takes = !(plan.sends_first && side == 1 && needs_space);
        while takes
            && received < plan.sends[peer]
            && let Some(popped) = end.pop().unwrap()
        {
            assert_eq!(popped, entry(peer, received));
            received += 1;
        }
        if end.publish() {
            bells[peer].ring();
        }
        if !needs_space && received == plan.sends[peer] {
            return;
        }
        if end.prepare_to_wait(takes, needs_space) {
            bells[side].wait();
        }
        end.awake();
    }
}

/// Tries every schedule with up to two preemptions, or as many as `LOOM_MAX_PREEMPTIONS` says.
fn check(plan: Plan) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound.get_or_insert(2);
    model.check(move || {
        let (memory, bells) = (memory(), Rc::<[Doorbell; 2]>::default());
        let shared = (memory.clone(), bells.clone());
        let function = loom::thread::spawn(move || run(1, plan, shared.0, &shared.1));
        run(0, plan, memory, &bells);
        function.join().unwrap();
    });
}

#[test]
fn the_routers_entries_arrive_whole_and_in_order_on_every_lap() {
    check(Plan { sends: [2 * SLOTS + 1, 0], sends_first: false });
}

#[test]
fn the_functions_entries_arrive_whole_and_in_order_on_every_lap() {
    check(Plan { sends: [0, 2 * SLOTS + 1], sends_first: false });
}

#[test]
fn no_wake_up_is_lost_when_both_rings_fill() {
    check(Plan { sends: [SLOTS + 1; 2], sends_first: false });
}

#[test]
fn a_side_that_takes_no_entries_is_woken_for_space() {
    check(Plan { sends: [1, SLOTS + 1], sends_first: true });
}
