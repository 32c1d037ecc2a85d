//! Two workers that have the same file.

use std::io;
use std::ops::Range;

use vblk_os::Slice;
use vblk_ring::{Op, Status};
use vblk_router::{Client, Files, POOL_BYTES, Peers, Router, Submission};

use crate::{FILE, edge};

struct FailingFlushes;

impl Files for FailingFlushes {
    fn submit(
        &mut self,
        _: u32,
        _: u32,
        op: Op,
        _: Range<u64>,
        _: impl Iterator<Item = Slice>,
    ) -> Option<io::Result<()>> {
        Some(if op == Op::Flush { Err(io::ErrorKind::Other.into()) } else { Ok(()) })
    }

    fn is_whole(&mut self, _: u32) -> bool {
        true
    }

    fn first_hole(&mut self, _: u32, _: Range<u64>) -> Option<Range<u64>> {
        None
    }
}

#[test]
fn a_file_whose_flush_has_failed_on_one_worker_fails_on_the_other_at_once() {
    let peers = Peers::default();
    let mut workers = [(); 2].map(|()| {
        let mut router = Router::new(FailingFlushes);
        router.peers = peers.clone();
        router.add_file(FILE, 0, 1, Slice::anonymous(POOL_BYTES).unwrap());
        router
    });
    let mut ask = |worker: usize, op, len| {
        let client = Client { id: 0, token: 0 };
        let submission =
            Submission { client, op, offset: 0, len, write_through: false, volatile: false };
        workers[worker].submit(&edge(FILE, 0), submission, &mut Vec::new());
        workers[worker].completions.pop().unwrap().status
    };
    assert_eq!(ask(1, Op::Zero, 512), Status::Ok);
    assert_eq!([ask(0, Op::Flush, 0), ask(1, Op::Zero, 512)], [Status::Io; 2]);
}
