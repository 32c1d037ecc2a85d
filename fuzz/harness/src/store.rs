//! One real function on its devices, under the real router, on this thread.

use std::cell::RefCell;
use std::time::Duration;

use serde_json::Value;
use vblk_function::control::{
    Child, KEEP_BYTES, Making, Order, Remembered, Report, Situation, Whereabouts,
};
use vblk_function::{Environment, Function, Geometry, OWN_BYTES, Runner, Start};
use vblk_os::Slice;
use vblk_ring::{CHANNEL_BYTES, Op, Status};
use vblk_router::{Attachment, Client, Edge, Event, POOL_BYTES, Router, Submission};

use crate::image::{CLIENT_DATA, Image, Images, PAGE};
use crate::input::Input;
use crate::memory;

/// Far more than any request here needs.
const MAX_TURNS: usize = 100_000;

thread_local! {
    static RANDOM: RefCell<fastrand::Rng> = const { RefCell::new(fastrand::Rng::with_seed(0)) };
}

pub struct Setup<'a> {
    pub settings: Value,
    pub situation: Situation,
    pub exports: &'a [&'a str],
    pub making: Making,
    pub boot: u128,
}

pub struct Store {
    pub router: Router<Images>,
    /// Of the exports that are there.
    pub edges: Vec<Edge>,
    runner: Runner,
    reports: Vec<Report>,
    now: Duration,
    writes: u64,
}

impl Store {
    /// Fails with the reason if the function refuses. Its children are `0`, `1` and so on.
    pub fn open<F: Function>(images: Vec<Image>, setup: Setup) -> Result<Self, String> {
        let (node, mut children, mut edges) = (images.len(), Vec::new(), Vec::new());
        let mut router = Router::new(Images(images));
        for child in 0..node {
            let Image { size, read_only, .. } = router.files.0[child];
            let (block_size, granularity, unmaps, fresh) = (4096, 4096, true, false);
            let geometry = Geometry { size, block_size, granularity, read_only, unmaps, fresh };
            router.add_file(child, child.try_into().unwrap(), 1, memory(POOL_BYTES));
            children.push(Child { name: child.to_string(), geometry: Ok(geometry) });
            edges.push(Some(edge(child, 0, geometry)));
        }
        let Setup { settings, mut situation, exports, making, boot } = setup;
        situation.host.previous = Some(Whereabouts::Unknown);
        let (ring, own, lower) = (memory(CHANNEL_BYTES), memory(OWN_BYTES), memory(POOL_BYTES));
        let sums = situation.sums_bytes.map(memory);
        RANDOM.with_borrow_mut(|rng| rng.seed((making == Making::Always).into()));
        let environment = Environment {
            remembered: Remembered { situation, ..Remembered::default() },
            ring: ring.clone(),
            own: own.clone(),
            pools: None,
            keep: memory(KEEP_BYTES),
            sums: sums.clone(),
            secret: None,
            random: |bytes| RANDOM.with_borrow_mut(|rng| rng.fill(bytes)),
        };
        let attachment = Attachment {
            ring,
            own,
            upper: None,
            lower,
            sums,
            children: edges,
            exports: exports.len(),
        };
        router.attach(node, attachment).unwrap();
        let (name, exports) = ("store".into(), exports.iter().map(ToString::to_string).collect());
        let start = Start { name, settings, children, exports, making, boot, transforms: false };
        let runner = Runner::new::<F>(start, environment).unwrap();
        let (edges, reports, now, writes) = Default::default();
        let mut store = Self { router, edges, runner, reports, now, writes };
        let offer = match store.until(|store| store.reports.pop()) {
            Report::Ready(offer) => offer,
            Report::Refused(why) => return Err(why),
            report => panic!("{report:?}"),
        };
        store.router.serve(node, offer.boundary);
        let offered = offer.exports.into_iter().zip(0..);
        store.edges =
            offered.filter_map(|(it, export)| Some(edge(node, export, it.ok()?))).collect();
        Ok(store)
    }

    /// Returns false once nothing more would ever happen.
    fn turn(&mut self) -> bool {
        let mut worked = self.runner.turn(self.now).unwrap();
        let _ = self.runner.publish();
        worked |= self.router.poll();
        self.router.publish(|_| ());
        for report in self.runner.take_reports() {
            match report {
                Report::Remember { ticket, .. } => {
                    self.runner.order(Order::Remembered { ticket, is_durable: true }).unwrap();
                    worked = true;
                }
                Report::Health(..)
                | Report::Space(_)
                | Report::Cause(_)
                | Report::Progress(_)
                | Report::Identity(_)
                | Report::WholeChildren(_)
                | Report::Healed(_)
                | Report::Gauges(_) => {}
                report => self.reports.push(report),
            }
        }
        for event in self.router.events.drain(..) {
            assert!(matches!(event, Event::Failed { .. } | Event::Faulted { .. }), "{event:?}");
        }
        // A new request is in the ring only now.
        if worked || !self.runner.prepare_to_sleep() {
            return true;
        }
        self.runner.deadline().map(|deadline| self.now = self.now.max(deadline)).is_some()
    }

    fn until<T>(&mut self, mut outcome: impl FnMut(&mut Self) -> Option<T>) -> T {
        for _ in 0..MAX_TURNS {
            let alive = self.turn();
            if let Some(outcome) = outcome(self) {
                return outcome;
            }
            assert!(alive, "it waits for ever");
        }
        panic!("it works for ever");
    }

    /// Lets the work in the background end.
    pub fn rest(&mut self) {
        assert!((0..MAX_TURNS).any(|_| !self.turn()), "it never comes to rest");
    }

    fn submit(
        &mut self,
        edge: Edge,
        op: Op,
        offset: u64,
        len: u64,
        mut data: Vec<Slice>,
    ) -> Status {
        let client = Client { id: 0, token: 0 };
        let submission =
            Submission { client, op, offset, len, write_through: false, volatile: true };
        self.router.submit(&edge, submission, &mut data);
        self.until(|store| store.router.completions.pop()).status
    }

    /// A write covers one page, which must read back if the write succeeds.
    pub fn request(&mut self, edge: Edge, op: Op, offset: u64, len: u64) -> Status {
        if !op.has_data() {
            return self.submit(edge, op, offset, len, Vec::new());
        }
        let len = if op == Op::Write { PAGE } else { len.min(16 * PAGE) };
        let buffer = memory(len.try_into().unwrap());
        self.writes += 1;
        let content = [CLIENT_DATA, self.writes.to_le_bytes()];
        buffer.store(0, &content);
        let status = self.submit(edge, op, offset, len, vec![buffer.clone()]);
        if (op, status) == (Op::Write, Status::Ok) {
            buffer.zero();
            let read = self.submit(edge, Op::Read, offset, len, vec![buffer.clone()]);
            assert_eq!((read, buffer.load(0)), (Status::Ok, content), "at byte {offset}");
        }
        status
    }

    /// Makes a request near one of `offsets`, or at the end of an export.
    pub fn any_request(&mut self, offsets: &[u64], input: &mut Input) {
        use Op::*;
        if !self.edges.is_empty() {
            let edge = input.pick(&self.edges);
            let op = input
                .pick(&[Read, Write, Write, Write, Flush, Discard, Zero, Unmap, Holes, IsZero]);
            let offset = input.pick(&[offsets, &[u64::MAX]].concat());
            let offset = offset.saturating_add(PAGE * input.pick(&[0, 0, 0, 1, 2, 5, 504]));
            let offset = offset.min(edge.size.saturating_sub(PAGE));
            let pages = input.pick(if op == Zero { &[1, 4, 9] } else { &[1, 4, 1024] });
            self.request(edge, op, offset, (PAGE * pages).min(edge.size - offset).max(PAGE));
        }
    }

    /// Returns whether it succeeded.
    pub fn command(&mut self, method: &str, params: Value) -> bool {
        self.runner.order(Order::Command { id: 0, method: method.into(), params }).unwrap();
        matches!(self.until(|store| store.reports.pop()), Report::Reply { result: Ok(_), .. })
    }

    pub fn stop(mut self) -> Vec<Image> {
        self.runner.order(Order::Stop).unwrap();
        assert!(matches!(self.until(|store| store.reports.pop()), Report::Stopped(_)));
        self.kill()
    }

    pub fn kill(self) -> Vec<Image> {
        self.router.files.0
    }
}

fn edge(node: usize, export: u16, geometry: Geometry) -> Edge {
    let Geometry { size, block_size, read_only, .. } = geometry;
    Edge { node, export, size, block_size, writable: !read_only }
}
