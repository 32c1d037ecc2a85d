//! All that a function can do: grant and revoke leases, use its children, wait, and report.
//!
//! The router acts on a function's messages in the order in which they were made. One of vblk's
//! own functions may have several rings, and then that holds for each of them: see `rings.rs`.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use serde_json::Value;
use vblk_os::Slice;
use vblk_ring::{Delay, Extent, Fault, Leg, Legs, MAX_LEGS, Op, Own, Status, ToRouter};
use zeroize::Zeroizing;

use crate::control::{Cause, Gauge, Health, Progress, Remembered, Report, Situation, Space};
use crate::durable::Durability;
use crate::own_pool::{BUFFER_BYTES, OwnPool};
use crate::rings::{FIRST_RING, Rings};
use crate::task::{Scheduler, Signal, Ticket, join_all};

/// What a function is given by whoever runs it.
pub struct Environment {
    pub ring: Slice,
    /// [`crate::OWN_BYTES`] long.
    pub own: Slice,
    /// The upper and lower pool of a function that changes data.
    pub pools: Option<(Slice, Slice)>,
    pub keep: Slice,
    /// A mirror's table of sums.
    pub sums: Option<Slice>,
    /// The content of its key file.
    pub secret: Option<Zeroizing<Vec<u8>>>,
    pub random: fn(&mut [u8]),
    pub remembered: Remembered,
}

pub(crate) struct Shared {
    pub scheduler: Rc<Scheduler>,
    pub rings: RefCell<Rings>,
    pub reports: RefCell<Vec<Report>>,
    pub pools: Option<(Slice, Slice)>,
    pub durability: Option<Durability>,
    /// The router's last report, until it is taken.
    pub delays: Cell<Option<[Delay; MAX_LEGS]>>,
    pub delayed: Signal,
    pub own: OwnPool,
    keep: Slice,
    sums: Option<Slice>,
    secret: Cell<Option<Zeroizing<Vec<u8>>>>,
    random: fn(&mut [u8]),
    remembered: Remembered,
    health: RefCell<(Health, String)>,
    cause: Cell<Option<Cause>>,
    progress: Cell<Option<Progress>>,
    whole_children: RefCell<Vec<String>>,
}

#[derive(Clone)]
pub struct Context(pub(crate) Rc<Shared>);

impl Context {
    pub(crate) fn new(
        environment: Environment,
        more_rings: Vec<Slice>,
        tracks_durability: bool,
    ) -> Result<Self, Fault> {
        let Environment { ring, own, pools, keep, sums, secret, random, remembered } = environment;
        let scheduler = Rc::<Scheduler>::default();
        Ok(Self(Rc::new(Shared {
            rings: RefCell::new(Rings::new([ring].into_iter().chain(more_rings))?),
            reports: RefCell::default(),
            pools,
            durability: tracks_durability.then(|| Durability::new(&keep)),
            delays: Cell::new(None),
            delayed: Signal::on(scheduler.clone()),
            own: OwnPool::new(own, Signal::on(scheduler.clone())),
            sums,
            scheduler,
            keep,
            secret: Cell::new(secret),
            random,
            remembered,
            health: RefCell::default(),
            cause: Cell::default(),
            progress: Cell::default(),
            whole_children: RefCell::default(),
        })))
    }

    pub(crate) fn scheduler(&self) -> &Rc<Scheduler> {
        &self.0.scheduler
    }

    pub(crate) fn send(&self, ring: usize, message: ToRouter) {
        self.0.rings.borrow_mut().send(ring, message);
    }

    fn send_to_callers(&self, extent: Extent, message: ToRouter) {
        self.0.rings.borrow_mut().send_to_callers(extent.export, message);
    }

    /// Has the router send the extent's reads to `legs`, until it is revoked or evicted.
    pub fn lease_reads(&self, extent: Extent, legs: Legs) {
        self.send_to_callers(extent, ToRouter::Lease { extent, writes: false, legs });
    }

    /// The same for writes and write-zeroes.
    pub fn lease_writes(&self, extent: Extent, legs: Legs) {
        self.send_to_callers(extent, ToRouter::Lease { extent, writes: true, legs });
    }

    /// Drops the extent's leases. Finishes when all that was routed there has finished below,
    /// and after the calls that tell of its errors have begun.
    pub fn revoke(&self, extent: Extent) -> Ticket {
        self.ask_callers(extent, |ticket| ToRouter::Revoke { ticket, extent, writes_only: false })
    }

    /// Drops the extent's leases, and does not wait for what was routed there. No worker uses one
    /// of those leases once any worker has acted on a later message of this function's.
    #[doc(hidden)]
    pub fn drop_leases(&self, extent: Extent) {
        drop(self.revoke(extent));
        self.0.rings.borrow_mut().barrier();
    }

    /// As [`Self::revoke`], leaving reads alone.
    pub fn revoke_writes(&self, extent: Extent) -> Ticket {
        self.ask_callers(extent, |ticket| ToRouter::Revoke { ticket, extent, writes_only: true })
    }

    /// Finishes as [`Self::revoke_writes`] does, but the leases stay.
    #[doc(hidden)]
    pub fn drain_writes(&self, extent: Extent) -> Ticket {
        self.ask_callers(extent, |ticket| ToRouter::Drain { ticket, extent })
    }

    /// For a mirror: waits for the router's next report that some child is late.
    #[doc(hidden)]
    pub async fn delays(&self) -> [Delay; MAX_LEGS] {
        self.0.delayed.until(|| self.0.delays.get().is_some()).await;
        self.0.delays.take().unwrap_or_default()
    }

    /// For a mirror: fails its own requests that a child has not answered, and the routed writes and
    /// flushes if `routed_too`. Reads and writes of that child then fail until [`Self::take_back`].
    #[doc(hidden)]
    pub fn abandon(&self, child: u8, routed_too: bool) {
        self.0.own.abandon(child);
        self.0.rings.borrow_mut().send_to_all(ToRouter::Abandon { child, routed_too });
    }

    /// Flushes an abandoned child. That fails for as long as it has not ended all that it was sent.
    #[doc(hidden)]
    pub async fn take_back(&self, child: u8) -> Result<(), Status> {
        self.check_other_workers_reach(child).await?;
        self.flush(child).await?;
        self.0.own.take_back(child);
        Ok(())
    }

    /// Fails while a worker other than the first has abandoned requests on a mirror's leg. The first
    /// does not know of those, so it would let our own writes through, and they could be overtaken.
    pub(crate) async fn check_other_workers_reach(&self, child: u8) -> Result<(), Status> {
        let rings = if self.0.sums.is_some() { self.0.rings.borrow().count() } else { 0 };
        let nothing = Leg { child, offset: 0 };
        let probes =
            (FIRST_RING + 1..rings).map(|ring| self.own_by(ring, Op::IsZero, nothing, 0, 0));
        join_all(probes).await.into_iter().collect()
    }

    /// Has the router try again what was answered with [`Status::Full`].
    pub fn announce_room(&self) {
        self.0.rings.borrow_mut().send_to_all(ToRouter::Room);
    }

    pub(crate) fn ask(&self, ring: usize, message: impl FnOnce(u32) -> ToRouter) -> Ticket {
        let ticket = self.0.scheduler.ticket();
        self.send(ring, message(ticket.number()));
        ticket
    }

    /// The ticket ends when every worker that has called for the extent's export has answered.
    fn ask_callers(&self, extent: Extent, message: impl FnOnce(u32) -> ToRouter) -> Ticket {
        let ticket = self.0.scheduler.ticket();
        self.send_to_callers(extent, message(ticket.number()));
        ticket
    }

    fn own(&self, op: Op, child: u8, offset: u64, len: u64, buffer: u32) -> Ticket {
        self.own_by(FIRST_RING, op, Leg { child, offset }, len, buffer)
    }

    pub(crate) fn own_by(&self, ring: usize, op: Op, leg: Leg, len: u64, buffer: u32) -> Ticket {
        self.ask(ring, |ticket| {
            if let Some(durability) = &self.0.durability {
                durability.begin(op, ticket, self.0.rings.borrow().are_idle());
            }
            ToRouter::Own(Own { ticket, op, leg, len, buffer })
        })
    }

    /// Sends a child a request that has no data.
    pub fn request(&self, op: Op, child: u8, offset: u64, len: u64) -> Ticket {
        assert!(!op.has_data());
        self.own(op, child, offset, len, 0)
    }

    pub fn flush(&self, child: u8) -> Ticket {
        self.request(Op::Flush, child, 0, 0)
    }

    /// Makes durable what has been written below `end`. On a file, that does not wait for the rest.
    #[doc(hidden)]
    pub fn flush_below(&self, child: u8, end: u64) -> Ticket {
        let (op, leg) = (Op::Flush, Leg { child, offset: 0 });
        let buffer = end.try_into().unwrap_or(0);
        self.ask(FIRST_RING, |ticket| ToRouter::Own(Own { ticket, op, leg, len: 0, buffer }))
    }

    pub async fn read(&self, child: u8, offset: u64, into: &mut [u8]) -> Result<(), Status> {
        let len = into.len();
        self.read_with(child, offset, len, |at, part| part.read(0, &mut into[at..][..part.len()]))
            .await
    }

    /// Reads without a copy. `look` is shown each part as it arrives, and how far in that begins.
    #[doc(hidden)]
    pub async fn read_with(
        &self,
        child: u8,
        offset: u64,
        len: usize,
        mut look: impl FnMut(usize, &Slice),
    ) -> Result<(), Status> {
        let buffer = self.0.own.take_for(child).await?;
        for at in (0..len).step_by(BUFFER_BYTES as usize) {
            let part = buffer.bytes(len - at)?;
            self.own(Op::Read, child, offset + at as u64, part.len() as u64, buffer.offset).await?;
            look(at, &part);
        }
        Ok(())
    }

    pub async fn write(&self, child: u8, mut offset: u64, from: &[u8]) -> Result<(), Status> {
        let buffer = self.0.own.take_for(child).await?;
        for part in from.chunks(BUFFER_BYTES as usize) {
            buffer.bytes(part.len())?.write(0, part);
            self.own(Op::Write, child, offset, part.len() as u64, buffer.offset).await?;
            offset += part.len() as u64;
        }
        Ok(())
    }

    /// Copies `len` bytes. An error comes with the child that caused it.
    pub async fn copy(&self, from: Leg, to: Leg, len: u64) -> Result<(), (u8, Status)> {
        if len == 0 {
            return Ok(());
        }
        let buffer = self.0.own.take_for(to.child).await.map_err(|status| (to.child, status))?;
        for at in (0..len).step_by(BUFFER_BYTES as usize) {
            let part = (len - at).min(BUFFER_BYTES.into());
            for (op, Leg { child, offset }) in [(Op::Read, from), (Op::Write, to)] {
                self.own(op, child, offset + at, part, buffer.offset)
                    .await
                    .map_err(|status| (child, status))?;
            }
        }
        Ok(())
    }

    /// The time of this turn, from some fixed start.
    pub fn now(&self) -> Duration {
        self.0.scheduler.now.get()
    }

    pub async fn sleep(&self, time: Duration) {
        self.0.scheduler.sleep(time).await;
    }

    /// Sets what `vblk status` shows.
    pub fn set_health(&self, health: Health, detail: String) {
        let new = (health, detail);
        if self.0.health.replace(new.clone()) != new {
            self.report(Report::Health(new.0, new.1));
        }
    }

    /// Says why the health, or the refusal to open, that follows is as it is.
    #[doc(hidden)]
    pub fn set_cause(&self, cause: Option<Cause>) {
        if self.0.cause.replace(cause) != cause {
            self.report(Report::Cause(cause));
        }
    }

    /// Sets the figures that `vblk status --json` shows.
    pub fn report_space(&self, space: Space) {
        self.report(Report::Space(space));
    }

    /// Says how far a long job has come, or that there is none.
    #[doc(hidden)]
    pub fn set_progress(&self, progress: Option<Progress>) {
        if self.0.progress.replace(progress) != progress {
            self.report(Report::Progress(progress));
        }
    }

    /// Names the children that each have all of this node's data.
    #[doc(hidden)]
    pub fn set_whole_children(&self, names: Vec<String>) {
        if self.0.whole_children.replace(names.clone()) != names {
            self.report(Report::WholeChildren(names));
        }
    }

    /// Sets figures that `vblk metrics` shows. They outlive this process.
    #[doc(hidden)]
    pub fn report_gauges(&self, gauges: &[(&str, u64)]) {
        let gauges = gauges.iter().map(|&(name, value)| Gauge { name: name.into(), value });
        self.report(Report::Gauges(gauges.collect()));
    }

    /// Says, for each leg of a mirror, how many bytes it has had wrong and has been given again.
    #[doc(hidden)]
    pub fn report_healed(&self, by_leg: Vec<Gauge>) {
        self.report(Report::Healed(by_leg));
    }

    /// What the stack's record had of this node when this process started.
    #[doc(hidden)]
    pub fn remembered(&self) -> &Remembered {
        &self.0.remembered
    }

    /// The circumstances in which this process was started.
    #[doc(hidden)]
    pub fn situation(&self) -> &Situation {
        &self.0.remembered.situation
    }

    /// Puts `notes` in the stack's record, for [`Remembered::notes`] at later
    /// starts. Returns whether they are durable. If they are not, a later start gets these notes,
    /// none, or, where the record can neither be written nor removed, the ones before. Null
    /// counts as durable once no later start can get the ones before.
    #[doc(hidden)]
    pub async fn remember(&self, notes: Value) -> bool {
        let ticket = self.0.scheduler.ticket();
        self.report(Report::Remember { ticket: ticket.number(), notes });
        ticket.await.is_ok()
    }

    /// Goes back to healthy, if this is what was wrong.
    pub fn recover_from(&self, health: Health) {
        if self.0.health.borrow().0 == health {
            self.set_health(Health::Ok, String::new());
        }
    }

    pub(crate) fn report(&self, report: Report) {
        self.0.reports.borrow_mut().push(report);
    }

    /// Memory that starts as zeros when the stack comes up, passes from each of this node's
    /// processes to the next, and is mapped by no other.
    pub fn keep(&self) -> &Slice {
        &self.0.keep
    }

    /// The memory of a mirror's table of sums. It passes from each process to the next, as the keep does.
    #[doc(hidden)]
    pub fn sums(&self) -> Option<Slice> {
        self.0.sums.clone()
    }

    /// The content of the node's key file, once. Only crypt has one.
    #[doc(hidden)]
    pub fn take_secret(&self) -> Option<Zeroizing<Vec<u8>>> {
        self.0.secret.take()
    }

    /// Fills `bytes` with randomness that is fit for keys.
    pub fn random(&self, bytes: &mut [u8]) {
        (self.0.random)(bytes);
    }
}
