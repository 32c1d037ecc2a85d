//! A function or a driver that breaks the rules gets errors or is detached, and harms nothing else.

mod driver;

use std::io;
use std::ops::Range;

use vblk_os::{Slice, Words};
use vblk_ring::{
    CHANNEL_BYTES, Call, Channel, Leg, Legs, Op, Own, Route, Side, Status, ToFunction, ToRouter,
};
use vblk_router::{Attachment, Client, Edge, Event, Files, POOL_BYTES, Router, Submission};

const SIZE: u64 = 1 << 20;

/// Checks that nothing but reads within the child gets through.
struct ReadOnly;

impl Files for ReadOnly {
    fn submit(
        &mut self,
        _: u32,
        _: u32,
        op: Op,
        range: Range<u64>,
        _: impl Iterator<Item = Slice>,
    ) -> Option<io::Result<()>> {
        assert!(op == Op::Read && range.end <= SIZE, "{op:?} of {range:?}");
        Some(Ok(()))
    }

    fn is_whole(&mut self, _: u32) -> bool {
        true
    }

    fn first_hole(&mut self, _: u32, _: Range<u64>) -> Option<Range<u64>> {
        None
    }
}

struct Rig {
    router: Router<ReadOnly>,
    function: Channel<Words>,
}

fn memory(len: usize) -> Slice {
    Slice::anonymous(len).unwrap()
}

impl Rig {
    /// A function on a read-only file, which has been called for one write.
    fn new() -> (Self, Call) {
        let edge = |node, writable| Edge { node, export: 0, size: SIZE, block_size: 512, writable };
        let (mut router, ring) = (Router::new(ReadOnly), memory(CHANNEL_BYTES));
        let function = Channel::new(ring.clone().into_words(), Side::Function).unwrap();
        router.add_file(0, 0, 1, memory(POOL_BYTES));
        let (own, lower, children) = (memory(4096), memory(POOL_BYTES), vec![Some(edge(0, false))]);
        router
            .attach(
                1,
                Attachment { ring, own, upper: None, lower, sums: None, children, exports: 1 },
            )
            .unwrap();
        router.serve(1, 0);
        let client = Client { id: 0, token: 0 };
        let write = Submission {
            client,
            op: Op::Write,
            offset: 0,
            len: 512,
            write_through: false,
            volatile: true,
        };
        router.submit(&edge(1, true), write, &mut vec![memory(512)]);
        let mut rig = Self { router, function };
        let ToFunction::Call(call) = rig.hear() else { panic!("not a call") };
        (rig, call)
    }

    fn say(&mut self, message: ToRouter) {
        let _ = self.function.push(&message.encode());
        let _ = self.function.publish();
        self.router.poll();
    }

    fn hear(&mut self) -> ToFunction {
        self.router.publish(|_| ());
        ToFunction::decode(self.function.pop().unwrap().unwrap()).unwrap()
    }

    fn is_detached(&self) -> bool {
        matches!(
            self.router.events[..],
            [Event::Misbehaved { node: 1, .. }, Event::Fenced { node: 1 }]
        )
    }
}

#[test]
fn requests_beyond_a_childs_bounds_or_rights_fail() {
    let (mut rig, _) = Rig::new();
    for (op, child, offset, status) in [
        (Op::Read, 0, 0, Status::Ok),
        (Op::Read, 0, SIZE, Status::Invalid),
        (Op::Read, 0, u64::MAX - 511, Status::Invalid),
        (Op::Read, 0, 1, Status::Invalid),
        (Op::Read, 1, 0, Status::Invalid),
        (Op::Write, 0, 0, Status::ReadOnly),
    ] {
        rig.say(ToRouter::Own(Own {
            ticket: 7,
            op,
            leg: Leg { child, offset },
            len: 512,
            buffer: 0,
        }));
        assert_eq!(rig.hear(), ToFunction::Done { ticket: 7, status });
    }
}

#[test]
fn a_second_answer_detaches_the_function() {
    let (mut rig, Call { tag, .. }) = Rig::new();
    rig.say(ToRouter::Answer { tag, status: Status::Ok });
    rig.say(ToRouter::Answer { tag, status: Status::Ok });
    assert!(rig.is_detached());
    assert_eq!(rig.router.completions.len(), 1);
}

#[test]
fn a_function_that_never_reads_cannot_make_the_router_grow() {
    let (mut rig, Call { tag, .. }) = Rig::new();
    for _ in 0..1000 {
        rig.say(ToRouter::Route {
            tag,
            route: Route { legs: Legs::default(), as_zeros: false, resume: Some(0) },
        });
        rig.router.publish(|_| ());
    }
    assert!(rig.is_detached());
}

#[test]
fn a_function_with_over_256_unanswered_requests_is_detached() {
    let (mut rig, _) = Rig::new();
    let revoke = ToRouter::Revoke { ticket: 0, extent: Default::default(), writes_only: false };
    // It reads nothing, so 512 answers fill its ring.
    for _ in 0..512 + 256 {
        rig.say(revoke);
        rig.router.publish(|_| ());
    }
    assert!(rig.router.events.is_empty());
    rig.say(revoke);
    assert!(rig.is_detached());
}

#[test]
fn a_function_reaches_the_new_end_of_its_child_after_a_reshape() {
    let (mut rig, _) = Rig::new();
    let leg = Leg { child: 0, offset: SIZE / 2 };
    let read = ToRouter::Own(Own { ticket: 7, op: Op::Read, leg, len: 512, buffer: 0 });
    for (size, status) in [(SIZE / 2, Status::Invalid), (SIZE, Status::Ok)] {
        let child = Edge { node: 0, export: 0, size, block_size: 512, writable: false };
        rig.router.reshape(1, vec![Some(child)], 1, &[]);
        rig.say(read);
        assert_eq!(rig.hear(), ToFunction::Done { ticket: 7, status });
    }
}
