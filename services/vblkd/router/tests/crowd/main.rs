//! Many disks and many processes on one router: what one does must not cost or harm the others.

mod poison;
mod quiet;
mod workers;

use std::io;
use std::ops::Range;

use vblk_os::{Slice, Words};
use vblk_ring::{
    CHANNEL_BYTES, Call, Channel, Extent, Legs, Op, Side, Status, ToFunction, ToRouter,
};
use vblk_router::{Attachment, Client, Edge, Event, Files, POOL_BYTES, Router, Submission};

const SIZE: u64 = 1 << 20;
/// The nodes of the file, and of the first function on it.
const FILE: usize = 0;
const POOL: usize = 1;
/// Where the file cannot be read or written.
const BAD_BLOCK: u64 = SIZE - 512;

struct OneBadBlock;

impl Files for OneBadBlock {
    fn submit(
        &mut self,
        _: u32,
        _: u32,
        _: Op,
        range: Range<u64>,
        _: impl Iterator<Item = Slice>,
    ) -> Option<io::Result<()>> {
        Some(if range.contains(&BAD_BLOCK) { Err(io::ErrorKind::Other.into()) } else { Ok(()) })
    }

    fn is_whole(&mut self, _: u32) -> bool {
        true
    }

    fn first_hole(&mut self, _: u32, _: Range<u64>) -> Option<Range<u64>> {
        None
    }
}

fn edge(node: usize, export: u16) -> Edge {
    Edge { node, export, size: SIZE, block_size: 512, writable: true }
}

/// A function's end of its ring.
struct Function(Channel<Words>);

impl Function {
    /// Returns whether it has had to ring the router's doorbell.
    fn say(&mut self, message: ToRouter) -> bool {
        assert!(self.0.push(&message.encode()));
        self.0.publish()
    }

    fn next_call(&mut self) -> Option<Call> {
        match ToFunction::decode(self.0.pop().unwrap()?).unwrap() {
            ToFunction::Call(call) => Some(call),
            other => panic!("{other:?}"),
        }
    }

    /// Sends all of an export's reads to the file.
    fn lease(&mut self, export: u16) -> bool {
        let extent = Extent { export, offset: 0, len: SIZE };
        self.say(ToRouter::Lease { extent, writes: false, legs: Legs::one(0, 0) })
    }
}

struct Rig {
    router: Router<OneBadBlock>,
    /// Stands in for every buffer.
    memory: Slice,
}

impl Rig {
    fn new() -> Self {
        let mut router = Router::new(OneBadBlock);
        let memory = Slice::anonymous(POOL_BYTES).unwrap();
        router.add_file(FILE, 0, 1, memory.clone());
        Self { router, memory }
    }

    /// Starts a function on the file.
    fn start(&mut self, node: usize, exports: usize, barred: Vec<u16>) -> Function {
        let ring = Slice::anonymous(CHANNEL_BYTES).unwrap();
        let channel = Channel::new(ring.clone().into_words(), Side::Function).unwrap();
        let attachment = Attachment {
            ring,
            own: self.memory.clone(),
            upper: None,
            lower: self.memory.clone(),
            sums: None,
            children: vec![Some(edge(FILE, 0))],
            exports,
        };
        self.router.attach(node, attachment).unwrap();
        self.router.bar(node, barred);
        self.router.serve(node, 0);
        Function(channel)
    }

    /// The export's number is also that of the front end.
    fn read(&mut self, node: usize, export: u16, offset: u64) {
        let submission = Submission {
            client: Client { id: export.into(), token: offset },
            op: Op::Read,
            offset,
            len: 512,
            write_through: false,
            volatile: false,
        };
        self.router.submit(&edge(node, export), submission, &mut vec![self.memory.slice(0, 512)]);
    }

    fn turn(&mut self) {
        while self.router.poll() {}
        self.router.publish(|_| ());
    }

    /// Reads an export. Returns the status, or `None` if the read has not ended at once.
    fn read_at_once(&mut self, node: usize, export: u16) -> Option<Status> {
        self.read(node, export, 0);
        self.router.completions.pop().map(|completion| completion.status)
    }
}

#[test]
fn an_error_of_one_volume_leaves_the_leases_of_the_others() {
    let mut rig = Rig::new();
    let mut pool = rig.start(POOL, 3, Vec::new());
    pool.lease(0);
    pool.lease(1);
    rig.turn();
    rig.read(POOL, 0, BAD_BLOCK);
    rig.turn();
    let error = pool.next_call().unwrap();
    assert_eq!(error.outcome.unwrap().status(), Status::Io);

    pool.lease(0);
    pool.lease(2);
    rig.turn();
    let reads = [0, 1, 2].map(|export| rig.read_at_once(POOL, export));
    assert_eq!(reads, [None, Some(Status::Ok), Some(Status::Ok)]);

    pool.say(ToRouter::Answer { tag: error.tag, status: Status::Io });
    pool.lease(0);
    rig.turn();
    assert_eq!(rig.read_at_once(POOL, 0), Some(Status::Ok));
}

#[test]
fn a_withdrawn_export_loses_its_leases_and_its_bar_and_a_new_one_can_have_leases() {
    let mut rig = Rig::new();
    let mut pool = rig.start(POOL, 3, vec![1]);
    pool.lease(0);
    pool.lease(2);
    rig.turn();
    let reads = [0, 1].map(|export| rig.read_at_once(POOL, export));
    assert_eq!(reads, [Some(Status::Ok), Some(Status::Io)]);

    rig.router.reshape(POOL, vec![Some(edge(FILE, 0))], 4, &[0, 1]);
    pool.lease(3);
    rig.turn();
    let reads = [0, 1, 2, 3].map(|export| rig.read_at_once(POOL, export));
    assert_eq!(reads, [None, None, Some(Status::Ok), Some(Status::Ok)]);
}

#[test]
fn a_front_end_is_owed_until_its_completion_has_been_taken() {
    let mut rig = Rig::new();
    let mut pool = rig.start(POOL, 2, Vec::new());
    rig.read(POOL, 1, 0);
    rig.turn();
    assert_eq!([0, 1, u32::MAX].map(|front| rig.router.owes(front)), [false, true, false]);
    let tag = pool.next_call().unwrap().tag;
    pool.say(ToRouter::Answer { tag, status: Status::Ok });
    rig.turn();
    assert!(rig.router.owes(1));
    rig.router.completions.clear();
    assert!(!rig.router.owes(1));
}

#[test]
fn a_removed_nodes_number_is_not_reached_by_the_old_edges() {
    let mut rig = Rig::new();
    let mut pool = rig.start(POOL, 1, Vec::new());
    pool.lease(0);
    rig.router.remove(FILE);
    rig.turn();
    assert_eq!(rig.router.events, [Event::Removed { node: FILE }]);

    rig.router.add_file(FILE, 0, 1, rig.memory.clone());
    assert_eq!(rig.read_at_once(POOL, 0), None);
    rig.turn();
    assert_eq!(pool.next_call().unwrap().outcome.unwrap().status(), Status::Io);
}

#[test]
fn requests_wait_for_a_paused_node_until_it_is_set_up_or_removed() {
    let mut rig = Rig::new();
    for node in [1, 2, 3] {
        rig.router.pause(node);
        assert_eq!(rig.read_at_once(node, 0), None);
    }
    rig.router.add_file(1, 0, 1, rig.memory.clone());
    assert_eq!(rig.router.completions.pop().unwrap().status, Status::Ok);
    rig.router.remove(2);
    assert_eq!(rig.router.completions.pop().unwrap().status, Status::Io);
    let mut function = rig.start(3, 1, Vec::new());
    rig.turn();
    assert!(function.next_call().is_some());
}

#[test]
fn requests_that_are_stuck_at_one_node_do_not_narrow_the_window_of_another() {
    const STUCK: usize = 2;
    let mut rig = Rig::new();
    let mut pool = rig.start(POOL, 1, Vec::new());
    rig.router.serve(POOL, 4096);
    rig.router.pause(STUCK);
    (0..5000).for_each(|_| rig.read(STUCK, 0, 0));
    let zero = Submission {
        client: Client { id: 1, token: 0 },
        op: Op::Zero,
        offset: 0,
        len: SIZE,
        write_through: false,
        volatile: false,
    };
    rig.router.submit(&edge(POOL, 0), zero, &mut Vec::new());
    rig.turn();
    assert_eq!(std::iter::from_fn(|| pool.next_call()).count(), 16);
}
