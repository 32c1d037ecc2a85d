//! The keeper's first thread: it waits for new clients, and looks at the workers' pulses.
//!
//! A worker hangs if it has work and finishes no turn. That is measured in ticks of this thread and
//! in the worker's own time on a core, never by the clock. So neither a busy machine nor a pause of
//! the whole stack looks like a hang. There are no ticks while every worker is idle: this thread
//! then waits for the workers' own pollers, which show work that a stopped worker fails to take.

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use vblk_os::thread::{Activity, ThreadId};
use vblk_os::{Interest, Poller, socket};
use vblk_protocol::pulse::{Beat, Pulse};

use crate::{BELL, SLEEPER, Shared, State};

const TICK: Duration = Duration::from_millis(500);
/// A worker hangs once it has spent this long in one turn. Its successor has to serve before 5 s
/// have passed, when QEMU gives up on a vfio-user register and an NVMe host on a keep-alive.
const PATIENCE: Duration = Duration::from_secs(3);
/// What a tick counts for if the worker is starting, or waits for a disk or for memory: 30 s in all.
/// That may only be slow, and a kill would not end the wait.
const TICK_WHILE_SLOW: Duration = Duration::from_millis(50);

#[derive(Default, PartialEq, Eq)]
enum Attention {
    #[default]
    Ticking,
    /// The worker is idle, and its poller is in ours.
    Resting,
    /// The system tells too little about the worker.
    Never,
}

/// What is known about one worker.
#[derive(Default)]
pub struct Watch {
    attention: Attention,
    thread: Option<ThreadId>,
    poller: Option<OwnedFd>,
    last: Beat,
    /// How long it has had work without finishing a turn.
    stalled: Duration,
    /// Its time on a core when it was last seen runnable in this turn.
    cpu: Option<Duration>,
    is_stopped: bool,
}

impl Watch {
    pub fn greet(&mut self, thread: Option<ThreadId>, poller: Option<OwnedFd>) {
        self.thread = thread;
        self.poller = poller;
        if thread.is_none() {
            self.attention = Attention::Never;
        }
    }

    /// Has the ticks look at this worker again.
    pub fn resume(&mut self, ours: &Poller) {
        if self.attention == Attention::Resting {
            self.attention = Attention::Ticking;
            self.poller.iter().for_each(|theirs| ours.remove(theirs));
        }
    }

    /// Returns whether the worker hangs.
    fn tick(&mut self, worker: usize, pulse: &Pulse, ours: &Poller) -> bool {
        let beat = pulse.read(worker);
        if std::mem::replace(&mut self.last, beat) != beat {
            self.stalled = Duration::ZERO;
            self.cpu = None;
            return false;
        }
        let has_work = !beat.is_asleep() || self.poller.as_ref().is_some_and(socket::is_readable);
        let activity = self.thread.and_then(ThreadId::activity);
        // One that is stopped or has yet to get a core may have taken an event from its poller.
        if !has_work
            && !matches!(activity, Some(Activity::Stopped | Activity::Runnable(_)))
            && !beat.expects_work()
            && let Some(theirs) = &self.poller
        {
            if pulse.stop_watching(worker, beat)
                && ours.add(theirs, SLEEPER, Interest::Level).is_ok()
            {
                self.attention = Attention::Resting;
                self.last = pulse.read(worker);
                self.stalled = Duration::ZERO;
            }
            return false;
        }
        self.count(activity, has_work)
    }

    /// Counts a tick in which the worker has finished no turn. Returns whether it hangs.
    fn count(&mut self, activity: Option<Activity>, has_work: bool) -> bool {
        self.is_stopped = activity == Some(Activity::Stopped);
        self.stalled += match activity {
            Some(Activity::Stopped) => TICK,
            // It waits for a function, a device or a timer, and nothing keeps it from waking.
            _ if !has_work => Duration::ZERO,
            Some(Activity::Blocked) => TICK,
            Some(Activity::Runnable(cpu)) => {
                cpu.saturating_sub(self.cpu.replace(cpu).unwrap_or(cpu))
            }
            Some(Activity::Uninterruptible) | None => TICK_WHILE_SLOW,
        };
        self.stalled >= PATIENCE
    }
}

impl State {
    fn watches(&mut self) -> impl Iterator<Item = &mut Watch> {
        self.router.iter_mut().flat_map(|router| &mut router.watches)
    }

    pub(crate) fn needs_ticks(&mut self) -> bool {
        !self.store.starved.is_empty()
            || self.watches().any(|it| it.attention == Attention::Ticking)
    }

    /// Returns the router's generation if it hangs.
    fn tick(&mut self, shared: &Shared) -> Option<u64> {
        for endpoint in std::mem::take(&mut self.store.starved) {
            self.accept(endpoint, shared);
        }
        let router = self.router.as_mut()?;
        let hung = router.watches.iter_mut().enumerate().position(|(worker, watch)| {
            watch.attention == Attention::Ticking
                && watch.tick(worker, &router.pulse, &shared.poller)
        })?;
        router.was_stopped = router.watches[hung].is_stopped;
        router.stop_watching(&shared.poller);
        Some(router.generation)
    }
}

pub fn run(shared: &Shared, on_hang: impl Fn(u64)) -> ! {
    let mut ready = Vec::new();
    let mut next_tick: Option<Instant> = None;
    loop {
        let timeout = next_tick.map(|due| due.saturating_duration_since(Instant::now()));
        if let Err(error) = shared.poller.wait(&mut ready, timeout) {
            log::error!("the keeper cannot wait for clients: {error}");
            std::thread::sleep(TICK);
        }
        for event in ready.drain(..) {
            match event.key {
                BELL => {}
                SLEEPER => shared.lock().watches().for_each(|it| it.resume(&shared.poller)),
                endpoint => shared.lock().accept(endpoint, shared),
            }
        }
        let mut state = shared.lock();
        let is_due = next_tick.take_if(|due| Instant::now() >= *due).is_some();
        let hung = if is_due { state.tick(shared) } else { None };
        if next_tick.is_none() && state.needs_ticks() {
            next_tick = Some(Instant::now() + TICK);
        }
        drop(state);
        hung.into_iter().for_each(&on_hang);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// After how many ticks a worker that finishes no turn counts as hung, if within 1,000.
    fn ticks_to_hang(has_work: bool, activity: impl Fn(u32) -> Option<Activity>) -> Option<u32> {
        let mut watch = Watch::default();
        (1..1000).find(|tick| watch.count(activity(*tick), has_work))
    }

    #[test]
    fn worker_that_is_stopped_blocked_or_spinning_hangs_within_four_seconds() {
        assert_eq!(ticks_to_hang(true, |_| Some(Activity::Stopped)), Some(6));
        assert_eq!(ticks_to_hang(false, |_| Some(Activity::Stopped)), Some(6));
        assert_eq!(ticks_to_hang(true, |_| Some(Activity::Blocked)), Some(6));
        assert_eq!(ticks_to_hang(true, |tick| Some(Activity::Runnable(TICK * tick))), Some(7));
    }

    #[test]
    fn worker_that_gets_no_core_or_waits_for_an_answer_does_not_hang() {
        assert_eq!(ticks_to_hang(true, |_| Some(Activity::Runnable(TICK * 100))), None);
        assert_eq!(ticks_to_hang(false, |_| Some(Activity::Blocked)), None);
    }

    #[test]
    fn worker_that_waits_for_a_disk_gets_half_a_minute() {
        assert_eq!(ticks_to_hang(true, |_| Some(Activity::Uninterruptible)), Some(60));
    }
}
