//! Maps all of the volume "web" in a stack that is down. The real router and snap do it, in this
//! process, on a backend that stores only metadata.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use serde_json::json;
use vblk_function::control::{Child, KEEP_BYTES, Making, Order, Report};
use vblk_function::{Environment, Geometry, Health, OWN_BYTES, Runner, Start};
use vblk_os::Slice;
use vblk_ring::{CHANNEL_BYTES, Op, Status};
use vblk_router::{Attachment, Client, Edge, Files, POOL_BYTES, Router, Submission};

/// Guests' data is written as zeros, and dropped.
struct MetadataOnly {
    copies: Vec<File>,
    start: u64,
}

impl Files for MetadataOnly {
    fn submit(
        &mut self,
        _: u32,
        _: u32,
        op: Op,
        range: Range<u64>,
        mut data: impl Iterator<Item = Slice>,
    ) -> Option<io::Result<()>> {
        let Some(slice) = data.next() else { return Some(Ok(())) };
        let (mut bytes, at) = (vec![0; slice.len()], self.start + range.start);
        slice.read(0, &mut bytes);
        Some(match op {
            Op::Read => {
                self.copies[0].read_exact_at(&mut bytes, at).map(|()| slice.write(0, &bytes))
            }
            _ => self.copies.iter().try_for_each(|leg| leg.write_all_at(&bytes, at)),
        })
    }

    fn is_whole(&mut self, _: u32) -> bool {
        true
    }

    fn first_hole(&mut self, _: u32, _: Range<u64>) -> Option<Range<u64>> {
        None
    }
}

/// Each of `copies` holds the pool from the byte `start` on.
pub fn fill(copies: Vec<File>, start: u64, size: u64) {
    let memory = |len| Slice::anonymous(len).unwrap();
    let edge = |node, size| Edge { node, export: 0, size, block_size: 512, writable: true };
    let below = copies[0].metadata().unwrap().len() - start;
    let mut router = Router::new(MetadataOnly { copies, start });
    router.add_file(0, 0, 1, memory(POOL_BYTES));
    let (ring, own, lower) = (memory(CHANNEL_BYTES), memory(OWN_BYTES), memory(POOL_BYTES));
    let (keep, random) = (memory(KEEP_BYTES), fastrand::fill);
    let environment = Environment {
        remembered: Default::default(),
        ring: ring.clone(),
        own: own.clone(),
        pools: None,
        keep,
        sums: None,
        secret: None,
        random,
    };
    let children = vec![Some(edge(0, below))];
    router
        .attach(1, Attachment { ring, own, upper: None, lower, sums: None, children, exports: 1 })
        .unwrap();
    let geometry = Geometry {
        size: below,
        block_size: 512,
        granularity: 4096,
        read_only: false,
        unmaps: true,
        fresh: false,
    };
    let start = Start {
        name: "pool".into(),
        settings: json!({"fail_when_full": true}),
        children: vec![Child { name: "safe".into(), geometry: Ok(geometry) }],
        exports: vec!["web".into()],
        making: Making::Never,
        boot: 0,
        transforms: false,
    };
    let mut snap = Runner::new::<vblk_snap::Snap>(start, environment).unwrap();
    let (client, op) = (Client { id: 0, token: 0 }, Op::Zero);
    let all =
        Submission { client, op, offset: 0, len: size, write_through: false, volatile: false };
    router.submit(&edge(1, size), all, &mut Vec::new());
    loop {
        snap.turn(Duration::ZERO).unwrap();
        let _ = snap.publish();
        router.poll();
        router.publish(|_| ());
        if let Some(completion) = router.completions.pop() {
            assert_eq!(completion.status, Status::Ok);
            snap.order(Order::Stop).unwrap();
        }
        for report in snap.take_reports() {
            match report {
                Report::Health(Health::Ok, _)
                | Report::Space(_)
                | Report::Identity(_)
                | Report::WholeChildren(_)
                | Report::Gauges(_) => {}
                Report::Ready(offer) => router.serve(1, offer.boundary),
                Report::Stopped(Ok(())) => return,
                report => panic!("{report:?}"),
            }
        }
    }
}
