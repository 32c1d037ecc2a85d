use fastrand::Rng;

use super::*;

const SIZE: usize = 2 << 20;

/// An offset, and the caller's buffer.
type Buffer = (usize, Vec<u8>);

impl Caller for Buffer {
    fn receive(&mut self, at: usize, from: &Slice) {
        from.read(0, &mut self.1[at..][..from.len()]);
    }

    fn provide(&self, at: usize, into: &Slice) {
        into.write(0, &self.1[at..][..into.len()]);
    }
}

/// A backend with a cache, which finishes commands in any order.
struct Rig {
    target: Target,
    pool: Slice,
    cached: Vec<u8>,
    durable: Vec<u8>,
    in_flight: Vec<ToDriver>,
    most_in_flight: usize,
    is_failing: bool,
    /// How many more times it is to be replaced in the middle of its work.
    deaths: usize,
    rng: Rng,
}

fn call(target: Target, op: Op, caller: Buffer, write_through: bool) -> Call<Buffer> {
    let (offset, len) = (caller.0 as u64, caller.1.len());
    Call { caller, target, op, offset, len, write_through, is_impatient: false }
}

impl Rig {
    fn new(seed: u64, writes: bool) -> Self {
        let mut rng = Rng::with_seed(seed);
        let block_size = 512 << rng.u8(..4);
        Self {
            target: Target { seat: 0, disk: 0, size: SIZE as u64, block_size, writes },
            pool: Slice::anonymous(POOL_BYTES).unwrap(),
            cached: vec![0xee; SIZE],
            durable: vec![0xee; SIZE],
            in_flight: Vec::new(),
            most_in_flight: 0,
            is_failing: false,
            deaths: 0,
            rng,
        }
    }

    fn advance(&mut self, plain: &mut Plain<Buffer>) {
        let send = |command: &ToDriver| (self.in_flight.push(*command), true).1;
        plain.advance(|target| Route::Export(target.disk.try_into().unwrap(), &self.pool), send);
        self.most_in_flight = self.most_in_flight.max(self.in_flight.len());
    }

    /// Carries out any one command, and returns its tag.
    fn carry_out(&mut self) -> u32 {
        let command = self.in_flight.swap_remove(self.rng.usize(..self.in_flight.len()));
        let ToDriver::Command { tag, op, extent, last } = command else { unreachable!() };
        assert_eq!((extent.offset | extent.len) % u64::from(self.target.block_size), 0);
        let blocks = &mut self.cached[extent.offset.try_into().unwrap()..][..last.len as usize];
        match op {
            Op::Read => self.pool.write(last.offset.try_into().unwrap(), blocks),
            Op::Write => self.pool.read(last.offset.try_into().unwrap(), blocks),
            _ => self.durable.copy_from_slice(&self.cached),
        }
        tag
    }

    /// Makes all of these calls at once, and waits for them. Each write that goes through must be
    /// durable at the moment of its answer.
    fn run(
        &mut self,
        op: Op,
        write_through: bool,
        callers: Vec<Buffer>,
    ) -> Vec<(Buffer, Result<usize, Status>)> {
        let (mut plain, count, mut finished) = (Plain::new(), callers.len(), Vec::new());
        callers.into_iter().for_each(|it| plain.start(call(self.target, op, it, write_through)));
        loop {
            for (Call { caller, .. }, result) in plain.finished.drain(..) {
                if let (Op::Write, true, Ok(len)) = (op, write_through, result) {
                    assert!(self.durable[caller.0..][..len] == caller.1[..len]);
                }
                finished.push((caller, result));
            }
            if finished.len() == count {
                return finished;
            }
            self.advance(&mut plain);
            let tag = self.carry_out();
            if self.deaths > 0 && self.rng.u8(..20) == 0 {
                self.deaths -= 1;
                self.in_flight.clear();
                self.pool = Slice::anonymous(POOL_BYTES).unwrap();
                plain.forget_commands();
            }
            // After a death this is a stray answer.
            plain.complete(tag, if self.is_failing { Status::Io } else { Status::Ok }, &self.pool);
        }
    }
}

#[test]
fn calls_that_never_finish_leave_room_for_a_read_and_for_other_disks() {
    let (mut rig, mut plain) = (Rig::new(0, true), Plain::new());
    let calls = [
        (0, Op::Write, 100),
        (0, Op::Read, 1),
        (1, Op::Read, 100),
        (2, Op::Read, 100),
        (3, Op::Write, 1),
    ];
    for (disk, op, count) in calls {
        let target = Target { disk, ..rig.target };
        (0..count).for_each(|at| plain.start(call(target, op, (at * 4096, vec![0; 4096]), true)));
    }
    rig.advance(&mut plain);
    let in_flight = calls.map(|(disk, wanted, _)| {
        let is_it = |it: &&ToDriver| {
            matches!(it, ToDriver::Command { op, extent, .. } if (*op, extent.export.into()) == (wanted, disk))
        };
        rig.in_flight.iter().filter(is_it).count()
    });
    assert_eq!(in_flight, [WRITE_SLOTS_OF_A_DISK, 1, 19, 1, 1]);
}

#[test]
fn neighbours_that_share_blocks_all_land_and_are_durable_however_often_the_backend_dies() {
    for seed in 0..20 {
        let (mut rig, mut rng) = (Rig::new(seed, true), Rng::with_seed(seed));
        let (mut expected, mut callers, mut at) = (rig.cached.clone(), Vec::new(), 0);
        while callers.len() < 100 && at < SIZE - 600_000 {
            let most = if rng.u8(..20) == 0 { 590_000 } else { 700 };
            let (start, len) = (at + rng.usize(..3), rng.usize(1..most));
            rng.fill(&mut expected[start..][..len]);
            callers.push((start, expected[start..][..len].to_vec()));
            at = start + len;
        }
        rng.shuffle(&mut callers);
        rig.deaths = rng.usize(..10);
        for ((_, data), result) in rig.run(Op::Write, true, callers.clone()) {
            assert_eq!(result, Ok(data.len()));
        }
        assert!(rig.durable == expected, "seed {seed}");

        callers.iter_mut().for_each(|caller| caller.1.fill(0));
        let count = callers.len();
        rig.deaths = rng.usize(..5);
        for ((offset, data), result) in rig.run(Op::Read, true, callers) {
            assert!(result == Ok(data.len()) && data == expected[offset..][..data.len()]);
        }
        assert_eq!(rig.most_in_flight, count.min(SLOTS_OF_A_DISK));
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
    rig.is_failing = true;
    assert_eq!((once(rig, Op::Write, 0), rig.cached[0]), (Err(Status::Io), 0xee));
}

#[test]
fn every_call_to_a_disk_that_has_gone_fails_although_it_has_more_than_its_slots() {
    let (rig, mut plain) = (Rig::new(0, true), Plain::new());
    (0..200).for_each(|_| plain.start(call(rig.target, Op::Read, (0, vec![0]), true)));
    plain.advance(|_| Route::Fail, |_| unreachable!());
    assert_eq!(plain.finished.iter().filter(|(_, result)| *result == Err(Status::Io)).count(), 200);
}
