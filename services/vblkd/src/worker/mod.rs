//! The router's process. Each worker is one thread that ties a router to front ends, files
//! and doorbells. It shares nothing with the others but a flag for each node: see [`Peers`].
//!
//! This file has a worker's loop. A turn costs only what is busy: front ends that have been idle
//! for a while are left asleep ([`fronts`]), and so are the rings of idle processes.

mod bells;
mod classifier;
mod disks;
mod fronts;
mod keeper;
mod orders;
mod port;
mod survey;
mod trial;
mod writers;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::sync::Barrier;
use std::time::{Duration, Instant};

use anyhow::Context as _;
use vblk_os::sandbox::{self, Policy};
use vblk_os::{FileIo, Interest, Link, Pace, Pacer, Poller, Ready, process, shm};
use vblk_protocol::{Boot, Notice};
use vblk_ring::Awaited;
use vblk_router::{Completion, Counters, Event, Meters, Peers, Traces};

use bells::Bells;
use disks::Draining;
use fronts::Fronts;
use keeper::KeeperLink;
use port::Core;
use survey::Surveys;
use trial::Trial;

/// Poller keys. Those of a front end have its number, plus one, in the upper half.
const LINK: u64 = 0;
const KEEPER: u64 = 1;
const FILES: u64 = 2;
/// A process's doorbell has this plus its node's number.
const FIRST_BELL: u64 = 3;
/// The client that flushes a closed disk.
const CLOSER: u32 = u32::MAX;
/// A process that has been called may want the core for this long.
const CALLEE_RUNS_FOR: Duration = Duration::from_millis(1);
/// A worker with this many requests under way keeps its core to itself, for this long.
const CROWD: usize = 8;
const CROWDED_FOR: Duration = Duration::from_millis(5);
const TIDY_EVERY: Duration = Duration::from_millis(1);
/// How long a turn may take messages. After a takeover each disk waits for a few, so one to a turn
/// would let the disks that are back keep the others out. A longer time would stall the busy ones.
const MESSAGES_FOR: Duration = Duration::from_millis(1);
/// The keeper watches over a sleep that a timer will end within this time.
const SOON: Duration = Duration::from_secs(1);

/// The `main` of the router.
pub fn run() -> anyhow::Result<()> {
    let first = process::attach("router")?;
    process::raise_handle_limit();
    sandbox::isolate().context("the sandbox could not be set up")?;
    let (boot, mut handles) = first.receive::<Boot>()?;
    let schemes = handles.split_off(2 * boot.workers + 1);
    let mut to_keeper = handles.split_off(boot.workers + 1).into_iter();
    let others = handles.split_off(2);
    let (built, confined) = (Barrier::new(boot.workers), Barrier::new(boot.workers));
    let peers = Peers::default();
    let work = |link, keeper, number: usize, schemes: Vec<OwnedFd>| {
        let is_first = number == 0;
        let result = Worker::new(number, &boot, link, keeper, &handles).and_then(|mut worker| {
            worker.core.router.peers = peers.clone();
            if !schemes.is_empty() {
                worker.open_schemes(schemes, boot.of_a_drive).context("the schemes are gone")?;
            }
            built.wait();
            if is_first {
                sandbox::filter(Policy::Router).context("the sandbox could not be set up")?;
            }
            confined.wait();
            worker.run()
        });
        if let Err(error) = result {
            log::error!("{error:#}");
        }
        std::process::exit(1)
    };
    let first_to_keeper = to_keeper.next().context("a handle is missing")?;
    std::thread::scope(|scope| {
        for ((link, keeper), number) in others.into_iter().zip(to_keeper).zip(1..) {
            scope.spawn(move || work(Link::adopt(link), keeper, number, Vec::new()));
        }
        work(Ok(first), first_to_keeper, 0, schemes)
    })
}

struct Worker {
    number: usize,
    link: Link,
    core: Core,
    fronts: Fronts,
    /// The front ends that have been closed and still have requests in flight.
    draining: Vec<Draining>,
    /// The nodes that are removed once none of those is theirs.
    leaving: Vec<usize>,
    /// The disks that are not to be opened, because part of their set-up is missing.
    lacking: BTreeSet<usize>,
    bells: Bells,
    /// The serial number of each disk's classifier.
    classifiers: BTreeMap<usize, u64>,
    surveys: Surveys,
    trial: Option<Trial>,
    pacer: Pacer,
    /// When this turn began.
    now: Duration,
    last_call: Duration,
    crowded_until: Duration,
    last_tidied: Duration,
    finished: Vec<(u32, io::Result<()>)>,
    tick_is_coming: bool,
}

impl Worker {
    fn new(
        number: usize,
        boot: &Boot,
        link: io::Result<Link>,
        keeper: OwnedFd,
        memory: &[OwnedFd],
    ) -> anyhow::Result<Self> {
        let (link, poller, files) = (link?, Poller::new()?, FileIo::new()?);
        let keeper = KeeperLink::greet(Link::adopt(keeper)?, number, boot.workers, &poller)
            .context("the keeper is gone")?;
        poller.add(&link, LINK, Interest::Level)?;
        poller.add(&keeper, KEEPER, Interest::Level)?;
        if let Some(completions) = files.handle() {
            poller.add(completions, FILES, Interest::Level)?;
        }
        let mut core = Core::new(files, poller, Rc::new(keeper));
        let counters = Counters::for_workers(shm::map(&memory[0])?, boot.workers);
        let traces = Traces::new(shm::map(&memory[1])?);
        core.router.meters = Some(Meters::new(counters, traces, number, vblk_os::now));
        Ok(Self {
            number,
            link,
            core,
            fronts: Fronts::default(),
            draining: Vec::new(),
            leaving: Vec::new(),
            lacking: BTreeSet::new(),
            bells: Bells::default(),
            classifiers: BTreeMap::new(),
            surveys: Surveys::default(),
            trial: None,
            pacer: Pacer::default(),
            now: Duration::ZERO,
            last_call: Duration::ZERO,
            crowded_until: Duration::ZERO,
            last_tidied: Duration::ZERO,
            finished: Vec::new(),
            tick_is_coming: false,
        })
    }

    fn run(&mut self) -> anyhow::Result<()> {
        self.core.keeper.take_hand_over().context("the keeper is gone")?;
        let mut ready = Vec::new();
        loop {
            self.now = self.pacer.begin();
            self.core.keeper.beat();
            self.core.router.begin(self.now);
            self.core.router.core = self.core_to_share();
            let more_may_wait = self.take_events(&mut ready)?;
            let worked = self.turn()? || more_may_wait;
            self.core.router.quiet_idle_rings();

            let files = self.core.router.files.0.awaited();
            self.pacer.is_alone =
                self.now > self.last_call + CALLEE_RUNS_FOR && files != Some(Awaited::Answer);
            self.pacer.has_sleeping_clients = self.fronts.has_sleeping_clients();
            let others = if self.core.router.is_empty() { Awaited::Work } else { Awaited::Answer };
            self.pacer.awaits(files.unwrap_or(others));
            let mut pace = self.pacer.end(worked);
            if (pace == Pace::Sleep || self.now >= self.last_tidied + TIDY_EVERY) && self.tidy() {
                pace = Pace::Look;
            }
            match pace {
                Pace::Poll if !more_may_wait && !self.fronts.needs_events() => {}
                Pace::Poll | Pace::Look => {
                    self.core.poller.wait(&mut ready, Some(Duration::ZERO))?
                }
                Pace::Sleep => self.sleep(&mut ready)?,
            }
        }
    }

    /// The core on which functions should run their short calls. A worker that has many requests
    /// under way needs all of its own, and has other work while a function wakes elsewhere.
    fn core_to_share(&mut self) -> Option<usize> {
        if self.core.router.request_count() >= CROWD {
            self.crowded_until = self.now + CROWDED_FOR;
        }
        vblk_os::current_core().filter(|_| self.now >= self.crowded_until)
    }

    /// Does what takes a look at every waiting request or every front end that is awake, and so is
    /// too dear for each turn. Returns whether that has made work.
    fn tidy(&mut self) -> bool {
        self.last_tidied = self.now;
        let router = &mut self.core.router;
        router.abandon_stalled(|client| self.fronts.is_abandoned(client));
        let has_released = router.release_abandoned(|client| self.fronts.is_abandoned(client));
        let has_woken = self.fronts.rest_the_idle(self.now);
        has_released || has_woken || !router.completions.is_empty()
    }

    /// Waits for an event or a timer, unless there turns out to be work.
    fn sleep(&mut self, ready: &mut Vec<Ready>) -> io::Result<()> {
        let Core { router, poller, keeper, .. } = &mut self.core;
        if self.fronts.prepare_to_sleep()
            && router.prepare_to_sleep()
            && router.files.0.prepare_to_sleep()
        {
            let of_requests = router.deadline().map(|due| due.saturating_sub(self.now));
            let of_fronts = self.fronts.deadline();
            let of_fronts = of_fronts.map(|due| due.saturating_duration_since(Instant::now()));
            let of_trial = self.trial.as_ref().map(|_| trial::LOOK_EVERY);
            let timers = [of_requests, of_fronts, of_trial];
            let expects_work = !router.is_empty()
                || of_requests.is_some()
                || of_fronts.is_some_and(|time| time <= SOON);
            keeper
                .sleep(expects_work, || poller.wait(ready, timers.into_iter().flatten().min()))?;
        }
        self.fronts.awake();
        router.awake();
        Ok(())
    }

    /// Deals with what is `ready`, and with the messages that follow it for a short while. Returns
    /// whether more may be waiting.
    fn take_events(&mut self, ready: &mut Vec<Ready>) -> anyhow::Result<bool> {
        loop {
            let (is_full, mut had_message) = (ready.len() == Poller::BATCH, false);
            for event in ready.drain(..) {
                had_message |= self.dispatch(event)?;
            }
            if !had_message || vblk_os::now() >= self.now + MESSAGES_FOR {
                return Ok(is_full || had_message);
            }
            self.core.poller.wait(ready, Some(Duration::ZERO))?;
        }
    }

    /// Returns whether the event was a message, which another may follow.
    fn dispatch(&mut self, event: Ready) -> anyhow::Result<bool> {
        let id = u32::try_from(event.key & 0xffff_ffff)?;
        match (u32::try_from(event.key >> 32)?.checked_sub(1), event.key) {
            (Some(front), _) => {
                self.fronts.visit(front, self.now, &mut self.core, |front, port| {
                    front.event(id, event, port);
                })
            }
            (None, LINK) => self.take_order()?,
            (None, KEEPER) => {
                let endpoint = self.core.keeper.take_message().context("the keeper is gone")?;
                if let Some(front) = endpoint.and_then(|it| self.fronts.of_endpoint(it)) {
                    self.fronts.knock(front, self.now, &mut self.core);
                }
            }
            (None, FILES) => {}
            (None, bell) => self.core.router.rung(usize::try_from(bell - FIRST_BELL)?),
        }
        Ok(matches!(event.key, LINK | KEEPER))
    }

    /// Moves everything on that can be. Returns whether anything could.
    fn turn(&mut self) -> anyhow::Result<bool> {
        let mut worked = self.core.router.resume();
        worked |= self.fronts.poll(self.now, &mut self.core);
        worked |= self.report_writers()?;
        worked |= self.core.router.admit();
        // Early, so that the functions work on these while we see to their answers.
        self.publish_to_rings();
        worked |= self.core.router.poll();

        let (router, finished) = (&mut self.core.router, &mut self.finished);
        router.files.0.poll(|token, result| finished.push((token, result)));
        worked |= !finished.is_empty();
        finished.drain(..).for_each(|(token, result)| router.file_finished(token, result));
        worked |= router.files.0.has_unsent();
        self.publish_to_rings();

        worked |= self.deliver_completions()?;
        self.fronts.publish(&mut self.core);
        if !self.draining.is_empty() || !self.leaving.is_empty() {
            worked |= self.forget_the_drained();
        }
        if self.trial.is_some() {
            worked |= self.pursue_trial()?;
        }
        worked |= self.report_writers()?;
        if self.surveys.has_unanswered() {
            self.answer_surveys();
        }
        self.send_notices()?;
        Ok(self.pass_on_loans()? || worked)
    }

    /// Returns whether there were any.
    fn deliver_completions(&mut self) -> anyhow::Result<bool> {
        let router = &mut self.core.router;
        let any = !router.completions.is_empty();
        let mut ended_at = None;
        for Completion { client, status, holes, visit } in router.completions.drain(..) {
            if let Some(front) = self.fronts.wake(client.id, self.now) {
                if let (Some(visit), Some(meters)) = (visit, &router.meters) {
                    meters.counters.count(
                        &visit,
                        status,
                        *ended_at.get_or_insert_with(vblk_os::now),
                    );
                }
                front.front_end.complete(client.token, status, &holes);
            } else if client.id == CLOSER {
                let result =
                    status.result().map_err(|status| format!("its last flush failed: {status}"));
                self.core.notices.push(Notice::Closed { node: client.token.try_into()?, result });
            }
        }
        Ok(any)
    }

    fn send_notices(&mut self) -> io::Result<()> {
        let events = self.core.router.events.drain(..).map(|event| match event {
            Event::ClassifierStopped { node, reason } => {
                let serial = self.classifiers.get(&node).copied().unwrap_or(0);
                Notice::Classified { node, serial, result: Err(reason) }
            }
            event => Notice::Router(event),
        });
        for notice in self.core.notices.drain(..).chain(events) {
            self.link.send(&notice, &[])?;
        }
        if !self.tick_is_coming && self.core.router.needs_tick() {
            self.tick_is_coming = true;
            self.link.send(&Notice::NeedsTick { worker: self.number }, &[])?;
        }
        Ok(())
    }
}
