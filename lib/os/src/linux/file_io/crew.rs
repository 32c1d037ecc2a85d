//! The threads that change the files of one file system, for one worker.
//!
//! A call that changes a file waits for as long as its file system is frozen, and no signal ends
//! that wait. io_uring's own threads are no place for such calls. They belong to the worker, and
//! take buffered writes from 64 queues that all files share, so a frozen file would hold up
//! unrelated ones. And a killed worker waits for them before it closes any handle.
//!
//! So each file system has a *crew*, with a table of handles of its own that holds only its files
//! and their fences. If the router is killed while a crew is stuck, all else is closed. A crew's
//! *writers* make the calls, one writer to a file at a time, as the kernel's lock of the file would
//! have it anyway. Its *steward* makes none, and so can always add a file, close one or hire a writer.
//!
//! A writer that has little to do runs on the worker's core, and a busy one polls before it sleeps.
//! The board's lock is taken once for a batch of calls.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, Scope};

use slab::Slab;

use super::mailbox::Postman;
use super::private_table::PrivateTable;
use super::transfer::SystemCall;
use crate::{Pace, Pacer};

/// How many of a file system's files are changed at one time.
const MAX_WRITERS: usize = 16;
const STACK_BYTES: usize = 128 << 10;

/// A call, and the number of the job that it belongs to.
type Task = (usize, SystemCall);

/// One file's calls.
struct Lane {
    /// In the crew's table.
    handle: Arc<OwnedFd>,
    _fence: Option<OwnedFd>,
    tasks: Vec<Task>,
    /// It is in `ready`, or with a writer.
    is_scheduled: bool,
}

/// What the worker shares with the crew's threads. Only those may use or close its handles.
#[derive(Default)]
struct Board {
    lanes: Slab<Lane>,
    /// The lanes that wait for a writer.
    ready: VecDeque<usize>,
    /// With those that the steward has been asked for.
    writers: usize,
    /// How many of them have a lane.
    working: usize,
    /// How many of them wait for [`Shared::has_work`].
    sleeping: usize,
    workers_core: Option<usize>,
    is_dismissed: bool,
}

#[derive(Default)]
struct Shared {
    board: Mutex<Board>,
    has_work: Condvar,
    /// Whether any lane is ready, for the writers that poll.
    has_ready: AtomicBool,
}

impl Shared {
    fn board(&self) -> MutexGuard<'_, Board> {
        self.board.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// For the steward. Handles are in the worker's table, which keeps them open until the answer.
enum Order {
    Add { file: RawFd, fence: Option<RawFd> },
    Close { lane: usize },
    Hire,
}

/// The worker's side. Dropping it dismisses the threads.
pub(super) struct Crew {
    shared: Arc<Shared>,
    orders: Sender<Order>,
    /// One for the start, and for each `Add` and `Close`.
    answers: Receiver<io::Result<usize>>,
    /// What has been queued in this turn, each with its lane.
    outbox: Vec<(usize, Task)>,
}

fn new_thread() -> thread::Builder {
    thread::Builder::new().stack_size(STACK_BYTES)
}

impl Crew {
    pub fn new(postman: Postman) -> io::Result<Self> {
        let shared = Arc::new(Shared::default());
        shared.board().writers = 1;
        let (orders, inbox) = mpsc::channel();
        let (reply, answers) = mpsc::channel();
        let crew = Self { shared: shared.clone(), orders, answers, outbox: Vec::new() };
        new_thread().spawn(move || {
            if let Err(error) = run_steward(&shared, &postman, &inbox, &reply) {
                let _ = reply.send(Err(error));
            }
        })?;
        crew.answer().map(|_| crew)
    }

    fn answer(&self) -> io::Result<usize> {
        self.answers.recv().map_err(io::Error::other)?
    }

    /// Returns the file's lane.
    pub fn add(&self, file: BorrowedFd, fence: Option<BorrowedFd>) -> io::Result<usize> {
        let fence = fence.map(|fence| fence.as_raw_fd());
        let _ = self.orders.send(Order::Add { file: file.as_raw_fd(), fence });
        self.answer()
    }

    /// Closes the crew's handles of a file that has no call in flight. The caller still has its
    /// own, so this is not the last close, which could wait for a frozen file system.
    pub fn close(&self, lane: usize) {
        let _ = self.orders.send(Order::Close { lane });
        let _ = self.answer();
    }

    /// Queues a call for [`Self::hand_over`]. Returns whether it is the first of this turn.
    #[inline]
    pub fn queue(&mut self, lane: usize, job: usize, call: SystemCall) -> bool {
        self.outbox.push((lane, (job, call)));
        self.outbox.len() == 1
    }

    /// Gives the writers all that has been queued.
    pub fn hand_over(&mut self) {
        let mut board = self.shared.board();
        board.workers_core = crate::current_core();
        for (lane, task) in self.outbox.drain(..) {
            board.lanes[lane].tasks.push(task);
            if !std::mem::replace(&mut board.lanes[lane].is_scheduled, true) {
                board.ready.push_back(lane);
            }
        }
        self.shared.has_ready.store(!board.ready.is_empty(), Relaxed);
        let polling = board.writers - board.working - board.sleeping;
        let to_wake = board.ready.len().saturating_sub(polling).min(board.sleeping);
        let wanted = MAX_WRITERS.min(board.working + board.ready.len());
        let missing = wanted.saturating_sub(board.writers);
        board.writers += missing;
        drop(board);
        (0..to_wake).for_each(|_| self.shared.has_work.notify_one());
        (0..missing).for_each(|_| drop(self.orders.send(Order::Hire)));
    }
}

/// Obeys orders until the [`Crew`] is dropped. Returns an error only if it cannot start.
fn run_steward(
    shared: &Shared,
    postman: &Postman,
    orders: &Receiver<Order>,
    reply: &Sender<io::Result<usize>>,
) -> io::Result<()> {
    let table = PrivateTable::enter()?;
    let bell = table.copy(postman.bell_in_workers_table())?;
    let result = thread::scope(|scope| {
        hire(scope, shared, postman, bell.as_fd())?;
        let _ = reply.send(Ok(0));
        for order in orders {
            match order {
                Order::Add { file, fence } => {
                    drop(reply.send(add_lane(shared, &table, file, fence)))
                }
                Order::Close { lane } => {
                    let closed = shared.board().lanes.remove(lane);
                    drop(closed);
                    let _ = reply.send(Ok(lane));
                }
                // Without another thread, the writers that there are do the work.
                Order::Hire if hire(scope, shared, postman, bell.as_fd()).is_err() => {
                    shared.board().writers -= 1;
                    // The worker has counted on the new one for a lane.
                    shared.has_work.notify_one();
                }
                Order::Hire => {}
            }
        }
        shared.board().is_dismissed = true;
        shared.has_work.notify_all();
        Ok(())
    });
    shared.board().lanes.clear();
    result
}

fn add_lane(
    shared: &Shared,
    table: &PrivateTable,
    file: RawFd,
    fence: Option<RawFd>,
) -> io::Result<usize> {
    let lane = Lane {
        handle: Arc::new(table.copy(file)?),
        _fence: fence.map(|fence| table.copy(fence)).transpose()?,
        tasks: Vec::new(),
        is_scheduled: false,
    };
    Ok(shared.board().lanes.insert(lane))
}

fn hire<'scope>(
    scope: &'scope Scope<'scope, '_>,
    shared: &'scope Shared,
    postman: &'scope Postman,
    bell: BorrowedFd<'scope>,
) -> io::Result<()> {
    new_thread().spawn_scoped(scope, move || run_writer(shared, postman, bell)).map(drop)
}

fn run_writer(shared: &Shared, postman: &Postman, bell: BorrowedFd) {
    let (mut tasks, mut pacer) = (Vec::new(), Pacer::default());
    loop {
        pacer.begin();
        let worked = shared.has_ready.load(Relaxed)
            && write_batch(shared, postman, bell, &mut tasks, &mut pacer);
        if pacer.end(worked) != Pace::Sleep {
            continue;
        }
        let mut board = shared.board();
        board.sleeping += 1;
        let is_idle = |board: &mut Board| board.ready.is_empty() && !board.is_dismissed;
        board = shared.has_work.wait_while(board, is_idle).unwrap_or_else(PoisonError::into_inner);
        board.sleeping -= 1;
        if board.is_dismissed {
            return;
        }
    }
}

/// Makes the calls of one lane that is ready. Returns whether there was one.
fn write_batch(
    shared: &Shared,
    postman: &Postman,
    bell: BorrowedFd,
    tasks: &mut Vec<Task>,
    pacer: &mut Pacer,
) -> bool {
    let mut board = shared.board();
    let Some(number) = board.ready.pop_front() else { return false };
    shared.has_ready.store(!board.ready.is_empty(), Relaxed);
    board.working += 1;
    let workers_core = board.workers_core;
    let lane = &mut board.lanes[number];
    let handle = lane.handle.clone();
    std::mem::swap(tasks, &mut lane.tasks);
    drop(board);

    let mut last = None;
    for (job, call) in tasks.drain(..) {
        last.take().into_iter().for_each(|result| postman.deliver(result, bell));
        last = Some((job, call.make(handle.as_fd())));
    }
    drop(handle);

    // The last result is held back until the lane is free, because the worker may then close it.
    board = shared.board();
    board.working -= 1;
    let has_more = !board.lanes[number].tasks.is_empty();
    board.lanes[number].is_scheduled = has_more;
    board.ready.extend(has_more.then_some(number));
    shared.has_ready.store(!board.ready.is_empty(), Relaxed);
    drop(board);
    last.into_iter().for_each(|result| postman.deliver(result, bell));
    pacer.follow(workers_core);
    true
}
