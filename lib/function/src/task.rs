//! The things that a task can wait for. Each notes which task is waiting, and the runner
//! resumes that task when it is due; a task that is resumed needlessly just waits again.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::task::{self, Poll};
use std::time::Duration;

use slab::Slab;
use vblk_ring::{Fault, Outcome, Status};

use crate::Context;

enum Answer {
    Awaited(Option<usize>),
    Given(Status, Outcome),
    Unwanted,
}

#[derive(Default)]
pub(crate) struct Scheduler {
    pub current: Cell<usize>,
    pub ready: RefCell<VecDeque<usize>>,
    pub now: Cell<Duration>,
    timers: RefCell<Vec<(Duration, usize)>>,
    answers: RefCell<Slab<Answer>>,
}

impl Scheduler {
    pub fn ticket(self: &Rc<Self>) -> Ticket {
        let number = self.answers.borrow_mut().insert(Answer::Awaited(None));
        Ticket { scheduler: self.clone(), number }
    }

    pub fn answer(&self, ticket: u32, status: Status, outcome: Outcome) -> Result<(), Fault> {
        let mut answers = self.answers.borrow_mut();
        match answers.get_mut(ticket as usize) {
            Some(answer @ &mut Answer::Awaited(task)) => {
                *answer = Answer::Given(status, outcome);
                self.ready.borrow_mut().extend(task);
            }
            Some(Answer::Unwanted) => drop(answers.remove(ticket as usize)),
            _ => return Err(Fault("the router answered a request that was never made")),
        }
        Ok(())
    }

    pub async fn sleep(&self, time: Duration) {
        let timer = (self.now.get() + time, self.current.get());
        self.timers.borrow_mut().push(timer);
        poll_fn(|_| if self.now.get() >= timer.0 { Poll::Ready(()) } else { Poll::Pending }).await;
    }

    pub fn advance(&self, now: Duration) {
        self.now.set(self.now.get().max(now));
        let mut timers = self.timers.borrow_mut();
        let due = timers.extract_if(.., |(deadline, _)| *deadline <= now);
        self.ready.borrow_mut().extend(due.map(|(_, task)| task));
    }

    pub fn deadline(&self) -> Option<Duration> {
        self.timers.borrow().iter().map(|(deadline, _)| *deadline).min()
    }
}

/// The answer to a request that is already on its way. Dropping it cancels nothing.
pub struct Ticket {
    scheduler: Rc<Scheduler>,
    number: usize,
}

impl Ticket {
    pub(crate) fn number(&self) -> u32 {
        self.number.try_into().expect("fewer tickets than the router has requests")
    }

    fn look(&self) -> Poll<(Status, Outcome)> {
        match &mut self.scheduler.answers.borrow_mut()[self.number] {
            Answer::Given(status, outcome) => Poll::Ready((*status, *outcome)),
            answer => {
                *answer = Answer::Awaited(Some(self.scheduler.current.get()));
                Poll::Pending
            }
        }
    }

    pub(crate) async fn outcome(self) -> Outcome {
        poll_fn(|_| self.look()).await.1
    }
}

impl Future for Ticket {
    type Output = Result<(), Status>;

    fn poll(self: Pin<&mut Self>, _: &mut task::Context) -> Poll<Self::Output> {
        self.look().map(|(status, _)| status.result())
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let mut answers = self.scheduler.answers.borrow_mut();
        match &mut answers[self.number] {
            Answer::Given(..) => drop(answers.remove(self.number)),
            answer => *answer = Answer::Unwanted,
        }
    }
}

/// A condition variable.
pub struct Signal {
    scheduler: Rc<Scheduler>,
    waiting: RefCell<Vec<usize>>,
    round: Cell<u64>,
}

impl Signal {
    pub fn new(cx: &Context) -> Self {
        Self::on(cx.scheduler().clone())
    }

    pub(crate) fn on(scheduler: Rc<Scheduler>) -> Self {
        Self { scheduler, waiting: RefCell::default(), round: Cell::new(0) }
    }

    /// Has every waiting task test its condition again.
    pub fn notify(&self) {
        self.round.set(self.round.get() + 1);
        self.scheduler.ready.borrow_mut().extend(self.waiting.borrow_mut().drain(..));
    }

    /// Returns when `condition` holds. It still holds for the caller until its next `await`.
    pub async fn until(&self, mut condition: impl FnMut() -> bool) {
        let mut listed = None;
        poll_fn(|_| {
            if condition() {
                return Poll::Ready(());
            }
            // One task may wait here many times over, through `join_all`.
            let (task, mut waiting) = (self.scheduler.current.get(), self.waiting.borrow_mut());
            if listed.replace(self.round.get()) != Some(self.round.get())
                && waiting.last() != Some(&task)
            {
                waiting.push(task);
            }
            Poll::Pending
        })
        .await;
    }
}

/// Lets one task at a time through a stretch of code that has `await`s in it, in turn.
pub struct Lock {
    next: Cell<u64>,
    serving: Cell<u64>,
    released: Signal,
}

pub struct Held<'a>(&'a Lock);

impl Lock {
    pub fn new(cx: &Context) -> Self {
        Self { next: Cell::new(0), serving: Cell::new(0), released: Signal::new(cx) }
    }

    /// The returned future must be awaited to its end.
    pub async fn take(&self) -> Held<'_> {
        let turn = self.next.replace(self.next.get() + 1);
        self.released.until(|| self.serving.get() == turn).await;
        Held(self)
    }
}

impl Drop for Held<'_> {
    fn drop(&mut self) {
        self.0.serving.set(self.0.serving.get() + 1);
        self.0.released.notify();
    }
}

/// Runs two futures at once, without allocating. The first is begun first.
#[doc(hidden)]
pub async fn join<A: Future, B: Future>(first: A, second: B) -> (A::Output, B::Output) {
    fn step<F: Future>(
        future: Pin<&mut F>,
        output: &mut Option<F::Output>,
        cx: &mut task::Context,
    ) {
        if output.is_none()
            && let Poll::Ready(value) = future.poll(cx)
        {
            *output = Some(value);
        }
    }
    let (mut first, mut second) = (pin!(first), pin!(second));
    let mut outputs = (None, None);
    poll_fn(|cx| {
        step(first.as_mut(), &mut outputs.0, cx);
        step(second.as_mut(), &mut outputs.1, cx);
        match outputs {
            (Some(_), Some(_)) => {
                Poll::Ready(outputs.0.take().zip(outputs.1.take()).expect("both"))
            }
            _ => Poll::Pending,
        }
    })
    .await
}

/// Runs a few futures at once. It allocates, so it is for metadata and not for each request.
pub async fn join_all<F: Future>(futures: impl IntoIterator<Item = F>) -> Vec<F::Output> {
    let mut all: Vec<_> = futures.into_iter().map(|future| (Box::pin(future), None)).collect();
    poll_fn(|cx| {
        for (future, output) in all.iter_mut().filter(|(_, output)| output.is_none()) {
            if let Poll::Ready(value) = future.as_mut().poll(cx) {
                *output = Some(value);
            }
        }
        if all.iter().all(|(_, output)| output.is_some()) { Poll::Ready(()) } else { Poll::Pending }
    })
    .await;
    all.into_iter().filter_map(|(_, output)| output).collect()
}
