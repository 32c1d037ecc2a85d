//! The threads that do whatever might wait, so that the main thread never does.
//!
//! A job that never ends costs one thread and holds up no other job, as a pool grows whenever all
//! of its threads are busy. If the host has no thread to give, jobs wait for one of those.

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};

type Job = Box<dyn FnOnce() + Send>;

/// A stack has two of these threads for each process, and they only read and parse.
const DEDICATED_STACK_BYTES: usize = 512 << 10;

static GENERAL: Pool = Pool::new(8);
/// Linux kills a child when the thread that started it ends, so these threads never do.
static PARENTS: Pool = Pool::new(usize::MAX);

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("nobody panics with it")
}

/// Makes sure that each pool has threads before the host can run short of them.
pub fn prepare() -> io::Result<()> {
    for pool in [&GENERAL, &GENERAL, &GENERAL, &PARENTS] {
        pool.add_thread(&mut lock(&pool.queue))?;
    }
    Ok(())
}

pub fn run(job: impl FnOnce() + Send + 'static) {
    GENERAL.run(Box::new(job));
}

/// For a job that starts a process which outlives the job.
pub fn run_as_parent(job: impl FnOnce() + Send + 'static) {
    PARENTS.run(Box::new(job));
}

/// For a job that lasts as long as a process does.
pub fn dedicated(job: impl FnOnce() + Send + 'static) -> io::Result<()> {
    std::thread::Builder::new().stack_size(DEDICATED_STACK_BYTES).spawn(job).map(drop)
}

struct Pool {
    queue: Mutex<Queue>,
    has_job: Condvar,
    /// A thread that finds no job ends if this many others are idle.
    most_idle: usize,
}

struct Queue {
    jobs: VecDeque<Job>,
    /// The threads that will look for a job before they do anything else.
    idle: usize,
}

impl Pool {
    const fn new(most_idle: usize) -> Self {
        let queue = Mutex::new(Queue { jobs: VecDeque::new(), idle: 0 });
        Self { queue, has_job: Condvar::new(), most_idle }
    }

    fn run(&'static self, job: Job) {
        let mut queue = lock(&self.queue);
        queue.jobs.push_back(job);
        self.see_to_jobs(&mut queue);
    }

    /// While there are jobs, one thread must be on its way to them.
    fn see_to_jobs(&'static self, queue: &mut Queue) {
        match (queue.jobs.len(), queue.idle) {
            (0, _) => {}
            (_, 0) => drop(self.add_thread(queue)),
            _ => self.has_job.notify_one(),
        }
    }

    fn add_thread(&'static self, queue: &mut Queue) -> io::Result<()> {
        std::thread::Builder::new().spawn(|| self.work())?;
        queue.idle += 1;
        Ok(())
    }

    fn work(&'static self) {
        let mut queue = lock(&self.queue);
        loop {
            if let Some(job) = queue.jobs.pop_front() {
                queue.idle -= 1;
                self.see_to_jobs(&mut queue);
                drop(queue);
                job();
                queue = lock(&self.queue);
                queue.idle += 1;
            } else if queue.idle > self.most_idle {
                queue.idle -= 1;
                return;
            } else {
                queue = self.has_job.wait(queue).expect("nobody panics with it");
            }
        }
    }
}

/// Runs jobs on some state, one after another in their order, and has a thread only meanwhile.
pub struct Lane<T>(Arc<Mutex<LaneQueue<T>>>);

type LaneJob<T> = Box<dyn FnOnce(&mut T) + Send>;

struct LaneQueue<T> {
    jobs: VecDeque<LaneJob<T>>,
    /// `None` while a thread has it.
    state: Option<T>,
}

impl<T: Send + 'static> Lane<T> {
    pub fn new(state: T) -> Self {
        Self(Arc::new(Mutex::new(LaneQueue { jobs: VecDeque::new(), state: Some(state) })))
    }

    pub fn is_idle(&self) -> bool {
        lock(&self.0).state.is_some()
    }

    pub fn run(&self, job: impl FnOnce(&mut T) + Send + 'static) {
        let mut queue = lock(&self.0);
        queue.jobs.push_back(Box::new(job));
        let Some(mut state) = queue.state.take() else { return };
        let shared = self.0.clone();
        run(move || {
            loop {
                let mut queue = lock(&shared);
                let Some(job) = queue.jobs.pop_front() else { return queue.state = Some(state) };
                drop(queue);
                job(&mut state);
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn a_lane_keeps_its_order_and_a_stuck_one_holds_up_no_other() {
        let (sender, done) = mpsc::channel();
        let mut releases = Vec::new();
        for _ in 0..100 {
            let (release, stuck) = mpsc::channel::<()>();
            Lane::new(()).run(move |()| _ = stuck.recv());
            releases.push(release);
        }
        let lane = Lane::new(Vec::new());
        (0..1000).for_each(|number| lane.run(move |seen| seen.push(number)));
        lane.run(move |seen| sender.send(seen.clone()).unwrap());
        assert_eq!(done.recv().unwrap(), Vec::from_iter(0..1000));
    }
}
