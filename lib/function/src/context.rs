//! All that a function can do: grant and revoke leases, use its children, wait, and report.
//!
//! The router acts on a function's messages in the order in which they were made.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use serde_json::Value;
use vblk_os::{Slice, Words};
use vblk_ring::{Channel, Extent, Fault, Leg, Legs, MAX_OWN, Op, Own, Side, Status, ToRouter};
use zeroize::Zeroizing;

use crate::control::{Cause, Gauge, Health, Progress, Remembered, Report, Situation, Space};
use crate::durable::Durability;
use crate::task::{Scheduler, Signal, Ticket};

const BUFFER_BYTES: u32 = 128 << 10;
const BUFFERS: u32 = 64;
/// The size of the pool for a function's own requests.
pub const OWN_BYTES: usize = (BUFFER_BYTES * BUFFERS) as usize;

/// What a function is given by whoever runs it.
pub struct Environment {
    pub ring: Slice,
    /// [`OWN_BYTES`] long.
    pub own: Slice,
    /// The upper and lower pool of a function that changes data.
    pub pools: Option<(Slice, Slice)>,
    pub keep: Slice,
    /// The content of its key file.
    pub secret: Option<Zeroizing<Vec<u8>>>,
    pub random: fn(&mut [u8]),
    pub remembered: Remembered,
}

pub(crate) struct Shared {
    pub scheduler: Rc<Scheduler>,
    pub channel: RefCell<Channel<Words>>,
    /// What the ring, or the limit on own requests, had no room for.
    pub backlog: RefCell<VecDeque<ToRouter>>,
    pub own_in_flight: Cell<usize>,
    pub reports: RefCell<Vec<Report>>,
    pub pools: Option<(Slice, Slice)>,
    pub durability: Option<Durability>,
    own: Slice,
    free_buffers: RefCell<Vec<u32>>,
    buffer_freed: Signal,
    keep: Slice,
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

/// One buffer of the own pool. Its owner awaits every request that uses it.
struct Buffer<'a>(&'a Shared, u32);

impl Drop for Buffer<'_> {
    fn drop(&mut self) {
        self.0.free_buffers.borrow_mut().push(self.1);
        self.0.buffer_freed.notify();
    }
}

impl Context {
    pub(crate) fn new(environment: Environment, tracks_durability: bool) -> Result<Self, Fault> {
        let Environment { ring, own, pools, keep, secret, random, remembered } = environment;
        let scheduler = Rc::<Scheduler>::default();
        Ok(Self(Rc::new(Shared {
            channel: RefCell::new(Channel::new(ring.into_words(), Side::Function)?),
            backlog: RefCell::default(),
            own_in_flight: Cell::new(0),
            reports: RefCell::default(),
            pools,
            durability: tracks_durability.then(|| Durability::new(&keep)),
            own,
            free_buffers: RefCell::new(
                (0..BUFFERS).rev().map(|index| index * BUFFER_BYTES).collect(),
            ),
            buffer_freed: Signal::on(scheduler.clone()),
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

    pub(crate) fn send(&self, message: ToRouter) {
        let mut backlog = self.0.backlog.borrow_mut();
        if !(backlog.is_empty() && self.push(&message)) {
            backlog.push_back(message);
        }
    }

    /// Whether the router would take this message now.
    pub(crate) fn may_send(&self, message: &ToRouter) -> bool {
        !is_own(message) || self.0.own_in_flight.get() < MAX_OWN
    }

    pub(crate) fn push(&self, message: &ToRouter) -> bool {
        let pushed = self.may_send(message) && self.0.channel.borrow_mut().push(&message.encode());
        self.0.own_in_flight.update(|count| count + usize::from(pushed && is_own(message)));
        pushed
    }

    /// Has the router send the extent's reads to `legs`, until it is revoked or evicted.
    pub fn lease_reads(&self, extent: Extent, legs: Legs) {
        self.send(ToRouter::Lease { extent, writes: false, legs });
    }

    /// The same for writes and write-zeroes.
    pub fn lease_writes(&self, extent: Extent, legs: Legs) {
        self.send(ToRouter::Lease { extent, writes: true, legs });
    }

    /// Drops the extent's leases. Finishes when all that was routed there has finished below,
    /// and after the calls that tell of its errors have begun.
    pub fn revoke(&self, extent: Extent) -> Ticket {
        self.ask(|ticket| ToRouter::Revoke { ticket, extent, writes_only: false })
    }

    /// The same, leaving reads alone.
    pub fn revoke_writes(&self, extent: Extent) -> Ticket {
        self.ask(|ticket| ToRouter::Revoke { ticket, extent, writes_only: true })
    }

    /// Has the router try again what was answered with [`Status::Full`].
    pub fn announce_room(&self) {
        self.send(ToRouter::Room);
    }

    fn ask(&self, message: impl FnOnce(u32) -> ToRouter) -> Ticket {
        let ticket = self.0.scheduler.ticket();
        self.send(message(ticket.number()));
        ticket
    }

    fn own(&self, op: Op, child: u8, offset: u64, len: u64, buffer: u32) -> Ticket {
        self.ask(|ticket| {
            if let Some(durability) = &self.0.durability {
                let is_alone =
                    self.0.own_in_flight.get() == 0 && self.0.backlog.borrow().is_empty();
                durability.begin(op, ticket, is_alone);
            }
            ToRouter::Own(Own { ticket, op, leg: Leg { child, offset }, len, buffer })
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

    async fn buffer(&self) -> Buffer<'_> {
        self.0.buffer_freed.until(|| !self.0.free_buffers.borrow().is_empty()).await;
        Buffer(&self.0, self.0.free_buffers.borrow_mut().pop().expect("a free buffer"))
    }

    pub async fn read(&self, child: u8, mut offset: u64, into: &mut [u8]) -> Result<(), Status> {
        let buffer = self.buffer().await;
        for part in into.chunks_mut(BUFFER_BYTES as usize) {
            self.own(Op::Read, child, offset, part.len() as u64, buffer.1).await?;
            self.0.own.read(buffer.1 as usize, part);
            offset += part.len() as u64;
        }
        Ok(())
    }

    pub async fn write(&self, child: u8, mut offset: u64, from: &[u8]) -> Result<(), Status> {
        let buffer = self.buffer().await;
        for part in from.chunks(BUFFER_BYTES as usize) {
            self.0.own.write(buffer.1 as usize, part);
            self.own(Op::Write, child, offset, part.len() as u64, buffer.1).await?;
            offset += part.len() as u64;
        }
        Ok(())
    }

    /// Copies `len` bytes. An error comes with the child that caused it.
    pub async fn copy(&self, from: Leg, to: Leg, len: u64) -> Result<(), (u8, Status)> {
        if len == 0 {
            return Ok(());
        }
        let buffer = self.buffer().await;
        for at in (0..len).step_by(BUFFER_BYTES as usize) {
            let part = (len - at).min(BUFFER_BYTES.into());
            for (op, Leg { child, offset }) in [(Op::Read, from), (Op::Write, to)] {
                self.own(op, child, offset + at, part, buffer.1)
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

fn is_own(message: &ToRouter) -> bool {
    matches!(message, ToRouter::Own(_) | ToRouter::Revoke { .. })
}
