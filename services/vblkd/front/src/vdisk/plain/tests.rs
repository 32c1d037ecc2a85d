use fastrand::Rng;
use vblk_os::Poller;

use super::super::directory::tests::directory;
use super::*;

const SIZE: usize = 2 << 20;

/// An offset, and the caller's buffer.
impl Caller for (usize, Vec<u8>) {
    fn receive(&mut self, at: usize, from: &Slice) {
        from.read(0, &mut self.1[at..][..from.len()]);
    }

    fn provide(&self, at: usize, into: &Slice) {
        into.write(0, &self.1[at..][..into.len()]);
    }
}

/// A disk with a cache, which finishes requests in any order.
struct Rig {
    claim: Claim,
    cached: Vec<u8>,
    durable: Vec<u8>,
    in_flight: Vec<(Request, Option<Slice>)>,
    most_in_flight: usize,
    failing: bool,
    rng: Rng,
}

impl Port for Rig {
    fn submit(&mut self, request: Request, data: &mut Vec<Slice>) {
        assert_eq!((request.offset | request.len) % u64::from(self.claim.disk.block_size), 0);
        self.in_flight.push((request, data.pop()));
        self.most_in_flight = self.most_in_flight.max(self.in_flight.len());
    }

    fn poller(&self) -> &Poller {
        unreachable!()
    }

    fn key(&self, _: u32) -> u64 {
        unreachable!()
    }
}

type Finished = Vec<((usize, Vec<u8>), Result<usize, Status>)>;

impl Rig {
    fn new(seed: u64, writes: bool) -> Self {
        let mut rng = Rng::with_seed(seed);
        let mut directory = directory(&[("web", "")], SIZE as u64, 512 << rng.u8(..4));
        let (claim, cached) = (directory.claim("web", writes).unwrap(), vec![0xee; SIZE]);
        let durable = cached.clone();
        Self {
            claim,
            cached,
            durable,
            in_flight: Vec::new(),
            most_in_flight: 0,
            failing: false,
            rng,
        }
    }

    /// Makes all of these calls at once, and waits for them.
    fn run(&mut self, op: Op, write_through: bool, calls: Vec<(usize, Vec<u8>)>) -> Finished {
        let (mut plain, count) =
            (Plain::new(Slice::anonymous(STAGING_BYTES).unwrap()), calls.len());
        for caller in calls {
            let (claim, offset, len) = (self.claim.clone(), caller.0 as u64, caller.1.len());
            plain.start(Call { caller, claim, op, offset, len, write_through, impatient: false });
        }
        while plain.finished.len() < count {
            plain.poll(self);
            let (request, data) =
                self.in_flight.swap_remove(self.rng.usize(..self.in_flight.len()));
            let at = usize::try_from(request.offset).unwrap();
            match (request.op, data) {
                (Op::Read, Some(data)) => data.write(0, &self.cached[at..][..data.len()]),
                (Op::Write, Some(data)) => data.read(0, &mut self.cached[at..][..data.len()]),
                _ => {}
            }
            if request.op == Op::Flush || (request.op == Op::Write && request.write_through) {
                self.durable.copy_from_slice(&self.cached);
            }
            plain.complete(request.token, if self.failing { Status::Io } else { Status::Ok });
        }
        plain.finished
    }
}

#[test]
fn writes_that_never_finish_leave_room_for_a_read() {
    let (mut rig, mut plain) =
        (Rig::new(0, true), Plain::new(Slice::anonymous(STAGING_BYTES).unwrap()));
    for (at, op) in (0..).step_by(4096).zip([Op::Write; 2 * SLOTS].into_iter().chain([Op::Read])) {
        let (caller, claim, offset) = ((at, vec![0; 4096]), rig.claim.clone(), at as u64);
        plain.start(Call {
            caller,
            claim,
            op,
            offset,
            len: 4096,
            write_through: true,
            impatient: false,
        });
    }
    plain.poll(&mut rig);
    let ops: Vec<_> = rig.in_flight.iter().map(|(request, _)| request.op).collect();
    assert_eq!(ops, [&[Op::Write; WRITE_SLOTS_OF_A_DISK][..], &[Op::Read]].concat());
}

#[test]
fn neighbours_that_share_blocks_all_land_and_are_durable_when_answered() {
    for seed in 0..20 {
        let (mut rig, mut rng) = (Rig::new(seed, true), Rng::with_seed(seed));
        let (mut expected, mut calls, mut at) = (rig.cached.clone(), Vec::new(), 0);
        while calls.len() < 100 && at < SIZE - 600_000 {
            let most = if rng.u8(..20) == 0 { 590_000 } else { 700 };
            let (start, len) = (at + rng.usize(..3), rng.usize(1..most));
            rng.fill(&mut expected[start..][..len]);
            calls.push((start, expected[start..][..len].to_vec()));
            at = start + len;
        }
        rng.shuffle(&mut calls);
        for ((_, data), result) in rig.run(Op::Write, true, calls.clone()) {
            assert_eq!(result, Ok(data.len()));
        }
        assert!(rig.durable == expected, "seed {seed}");

        calls.iter_mut().for_each(|call| call.1.fill(0));
        let count = calls.len();
        for ((offset, data), result) in rig.run(Op::Read, true, calls) {
            assert!(result == Ok(data.len()) && data == expected[offset..][..data.len()]);
        }
        assert_eq!(rig.most_in_flight, count.min(SLOTS));
    }
}

#[test]
fn write_back_is_durable_after_a_flush() {
    let mut rig = Rig::new(1, true);
    rig.run(Op::Write, false, vec![(176, vec![1; 336])]);
    assert_eq!((rig.cached[176], rig.durable[176]), (1, 0xee));
    assert_eq!(rig.run(Op::Flush, false, vec![(0, vec![])])[0].1, Ok(0));
    assert_eq!(rig.durable[175..177], [0xee, 1]);
}

#[test]
fn end_of_the_disk_rights_and_errors_are_those_of_a_file() {
    let once = |rig: &mut Rig, op, offset| rig.run(op, true, vec![(offset, vec![1; 100])])[0].1;
    let rig = &mut Rig::new(1, true);
    assert_eq!(
        [SIZE - 7, SIZE, usize::MAX].map(|at| once(rig, Op::Read, at)),
        [Ok(7), Ok(0), Ok(0)]
    );
    assert_eq!([SIZE - 7, SIZE].map(|at| once(rig, Op::Write, at)), [Ok(7), Err(Status::NoSpace)]);
    assert_eq!(once(&mut Rig::new(1, false), Op::Write, 0), Err(Status::ReadOnly));
    // A block that cannot be read is not written with half of it made up.
    rig.failing = true;
    assert_eq!((once(rig, Op::Write, 0), rig.cached[0]), (Err(Status::Io), 0xee));
}
