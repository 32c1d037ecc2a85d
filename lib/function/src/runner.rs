//! Drives a [`Function`]: takes messages off its rings and resumes the tasks that they are for.

use std::cell::{Cell, OnceCell, RefCell};
use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{self, Poll, Waker};
use std::time::Duration;

use serde_json::Value;
use slab::Slab;
use vblk_os::Slice;
use vblk_ring::{Fault, Outcome, Status, ToFunction};

use crate::control::{Locked, NeedsKey, Order, Preview, Question, Report, Update, Updated};
use crate::delays::Delays;
use crate::durable::Durability;
use crate::{Call, Context, Environment, Function, Start, join_all};

/// How many messages are taken off a ring before the answers are published. Small, so that the
/// router can work on one batch while we work on the next.
const BATCH: usize = 8;
const RETRY_WHEN_FULL: Duration = Duration::from_millis(500);

type Task = Pin<Box<dyn Future<Output = ()>>>;

/// Calls go to tasks that loop for ever, so that a call allocates nothing.
#[derive(Default)]
struct Crew {
    idle: RefCell<Vec<usize>>,
    /// A task, and the call that it is to take, with the ring that brought that.
    handed: Cell<Option<(usize, (usize, vblk_ring::Call))>>,
}

/// One incarnation of a function.
pub struct Runner {
    cx: Context,
    tasks: Slab<Task>,
    crew: Rc<Crew>,
    delays: Delays,
    /// Makes a task that serves calls, or one that obeys an order.
    new_task: Box<dyn Fn(Option<Order>) -> Result<Task, Fault>>,
}

impl Runner {
    pub fn new<F: Function>(start: Start, environment: Environment) -> Result<Self, Fault> {
        Self::with_rings::<F>(start, environment, Vec::new())
    }

    /// For a function that several workers call. `more_rings` follow that of the environment.
    pub fn with_rings<F: Function>(
        start: Start,
        environment: Environment,
        more_rings: Vec<Slice>,
    ) -> Result<Self, Fault> {
        let cx = Context::new(environment, more_rings, F::RELIES_ON_OWN_WRITES_ONLY)?;
        let crew = Rc::<Crew>::default();
        let opened = Rc::new(OnceCell::<Rc<F>>::new());
        let first = Box::pin(open(cx.clone(), start, opened.clone()));
        let shared = (cx.clone(), crew.clone());
        let new_task = Box::new(move |order| -> Result<Task, Fault> {
            let function = opened.get().ok_or(Fault("it was given work before it had opened"))?;
            let (cx, crew) = shared.clone();
            Ok(match order {
                Some(order) => Box::pin(obey(cx, function.clone(), order)),
                None => Box::pin(serve(cx, function.clone(), crew)),
            })
        });
        let mut runner = Self { cx, tasks: Slab::new(), crew, delays: Delays::default(), new_task };
        runner.spawn(first);
        Ok(runner)
    }

    fn spawn(&mut self, task: Task) {
        self.cx.scheduler().ready.borrow_mut().push_back(self.tasks.insert(task));
    }

    pub fn order(&mut self, order: Order) -> Result<(), Fault> {
        if let Order::Remembered { ticket, is_durable } = order {
            let status = if is_durable { Status::Ok } else { Status::ReadOnly };
            return self.cx.scheduler().answer(ticket, status, Outcome::default());
        }
        self.spawn((self.new_task)(Some(order))?);
        Ok(())
    }

    /// Does a batch of work at the time `now`. Returns whether there was any.
    pub fn turn(&mut self, now: Duration) -> Result<bool, Fault> {
        self.cx.scheduler().advance(now);
        let mut worked = self.run_ready();
        let rings = self.cx.0.rings.borrow().count();
        for ring in 0..rings {
            worked |= self.take_batch(ring)?;
        }
        Ok(worked)
    }

    /// Returns whether the ring had any message.
    fn take_batch(&mut self, ring: usize) -> Result<bool, Fault> {
        let mut worked = false;
        for _ in 0..BATCH {
            let Some(entry) = self.cx.0.rings.borrow_mut().receive(ring)? else { break };
            match ToFunction::decode(entry)? {
                ToFunction::Call(call) => {
                    self.cx.0.rings.borrow_mut().note_call(ring, call.extent.export);
                    let idle = self.crew.idle.borrow_mut().pop();
                    let task = match idle {
                        Some(task) => task,
                        None => self.tasks.insert((self.new_task)(None)?),
                    };
                    self.crew.handed.set(Some((task, (ring, call))));
                    self.resume(task);
                }
                ToFunction::Routed { ticket, outcome } => {
                    self.cx.scheduler().answer(ticket, Status::Ok, outcome)?;
                }
                ToFunction::Delays(delays) => {
                    if let Some(merged) = self.delays.merge(ring, delays, self.cx.now()) {
                        self.cx.0.delays.set(Some(merged));
                        self.cx.0.delayed.notify();
                    }
                }
                ToFunction::Done { ticket, status } => {
                    if self.cx.0.rings.borrow_mut().note_done(ring, ticket)? {
                        self.cx.0.durability.iter().for_each(|it| it.end(ticket, status));
                        self.cx.scheduler().answer(ticket, status, Outcome::default())?;
                    }
                }
            }
            self.run_ready();
            worked = true;
        }
        Ok(worked)
    }

    fn run_ready(&mut self) -> bool {
        let mut any = false;
        loop {
            let Some(task) = self.cx.scheduler().ready.borrow_mut().pop_front() else { return any };
            self.resume(task);
            any = true;
        }
    }

    fn resume(&mut self, number: usize) {
        self.cx.scheduler().current.set(number);
        if let Some(task) = self.tasks.get_mut(number)
            && task.as_mut().poll(&mut task::Context::from_waker(Waker::noop())).is_ready()
        {
            drop(self.tasks.remove(number));
        }
    }

    /// Ends a batch of a function that has one ring. Returns true if the router's doorbell must be rung.
    #[must_use]
    pub fn publish(&mut self) -> bool {
        let mut must_ring = false;
        self.publish_rings(|_| must_ring = true);
        must_ring
    }

    /// Ends a batch, and names each ring whose worker's doorbell must be rung.
    pub fn publish_rings(&mut self, ring_doorbell: impl FnMut(usize)) {
        self.cx.0.rings.borrow_mut().publish(ring_doorbell);
    }

    /// The core of the worker that has made all recent calls, if one has.
    pub(crate) fn callers_core(&self) -> Option<usize> {
        self.cx.0.rings.borrow().callers_core()
    }

    /// What the supervisor should be told.
    pub fn take_reports(&mut self) -> Vec<Report> {
        self.cx.0.reports.take()
    }

    /// Asks the router for a doorbell. Returns false if there is work already.
    pub fn prepare_to_sleep(&mut self) -> bool {
        self.cx.0.rings.borrow_mut().prepare_to_sleep()
    }

    pub fn awake(&mut self) {
        self.cx.0.rings.borrow_mut().awake();
    }

    /// When the next turn is due even without a message.
    pub fn deadline(&self) -> Option<Duration> {
        self.cx.scheduler().deadline()
    }
}

/// Our predecessor may have left writes in a cache, and we are about to rely on them. A child that
/// lacks the space to flush is waited for, as a client would wait, unless `F` can do without it.
async fn flush_children<F: Function>(cx: &Context, start: &Start) -> Vec<Result<(), Status>> {
    if cx.0.durability.as_ref().is_some_and(Durability::is_all_durable) {
        return Vec::new();
    }
    let flush = async |child| {
        cx.check_other_workers_reach(child).await?;
        cx.flush(child).await
    };
    loop {
        let flushes = join_all((0..).zip(&start.children).map(|(child, _)| flush(child))).await;
        let has_enough = F::NEEDS_ONE_CHILD && flushes.contains(&Ok(()));
        if has_enough || !flushes.iter().any(|flush| flush.is_err_and(Status::is_out_of_space)) {
            return flushes;
        }
        cx.sleep(RETRY_WHEN_FULL).await;
    }
}

async fn open<F: Function>(cx: Context, mut start: Start, opened: Rc<OnceCell<Rc<F>>>) {
    let flushes = flush_children::<F>(&cx, &start).await;
    for (child, flush) in start.children.iter_mut().zip(flushes) {
        if let (Ok(_), Err(status)) = (&child.geometry, flush) {
            child.geometry = Err(format!("a flush failed: {status}"));
        }
    }
    let result = match read_settings::<F>(start.settings.take()) {
        Ok(settings) => F::open(cx.clone(), start, settings).await,
        Err(error) => Err(error),
    };
    match result {
        Ok((function, offer)) => {
            cx.report(Report::Ready(offer));
            opened.get_or_init(|| Rc::new(function)).background().await;
        }
        Err(error) => cx.report(failure_to_open(&error)),
    }
}

fn read_settings<F: Function>(settings: Value) -> anyhow::Result<F::Settings> {
    serde_json::from_value(settings)
        .map_err(|error| anyhow::anyhow!("its settings are not what it takes: {error}"))
}

/// Some errors are requests to the supervisor, and have a report of their own.
fn failure_to_open(error: &anyhow::Error) -> Report {
    if error.is::<NeedsKey>() {
        Report::NeedsKey
    } else if error.is::<Locked>() {
        Report::Locked
    } else if let Some(Question(place)) = error.downcast_ref() {
        Report::Question(place.clone())
    } else if let Some(Preview(cost)) = error.downcast_ref() {
        Report::Preview(cost.clone())
    } else {
        Report::Refused(format!("{error:#}"))
    }
}

async fn update<F: Function>(
    cx: &Context,
    function: &F,
    mut update: Update,
) -> anyhow::Result<Updated> {
    let settings = update.settings.take().map(read_settings::<F>).transpose()?;
    let withdrawn = update.exports.iter().filter(|(_, name)| name.is_empty());
    let withdrawn: Vec<_> = withdrawn.flat_map(|(export, _)| u16::try_from(*export)).collect();
    let updated = function.update(settings, update).await?;
    if let Updated::Done { .. } = updated {
        withdrawn.into_iter().for_each(|export| cx.0.rings.borrow_mut().forget_callers(export));
    }
    Ok(updated)
}

async fn serve<F: Function>(cx: Context, function: Rc<F>, crew: Rc<Crew>) {
    let me = cx.scheduler().current.get();
    loop {
        let call = poll_fn(|_| match crew.handed.get() {
            Some((task, call)) if task == me => Poll::Ready(call),
            _ => Poll::Pending,
        });
        let (ring, call) = call.await;
        let call = Call::new(cx.clone(), ring, call);
        crew.handed.set(None);
        let reply = function.serve(&call).await;
        call.reply(reply);
        crew.idle.borrow_mut().push(me);
    }
}

async fn obey<F: Function>(cx: Context, function: Rc<F>, order: Order) {
    let text = |error| format!("{error:#}");
    cx.report(match order {
        Order::Command { id, method, params } => {
            Report::Reply { id, result: function.command(&method, params).await.map_err(text) }
        }
        Order::Update(change) => {
            let result = update(&cx, &*function, change).await;
            Report::Updated(result.unwrap_or_else(|error| Updated::Refused(text(error))))
        }
        Order::Stop => Report::Stopped(function.stop().await.map_err(text)),
        Order::Remembered { .. } => unreachable!("the runner takes that itself"),
    });
}
