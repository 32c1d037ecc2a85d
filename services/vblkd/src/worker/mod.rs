//! The router's process. Each worker is one thread that ties a router to front ends, files
//! and doorbells, and shares nothing with the others.

mod classifier;
mod disks;
mod port;
mod writers;

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Barrier;
use std::time::{Duration, Instant};

use anyhow::Context as _;
use vblk_front::{FrontEnd, News, Port, Ticket};
use vblk_os::sandbox::{self, Policy};
use vblk_os::{Doorbell, FileIo, Interest, Link, Pace, Pacer, Poller, Ready, Slice, process, shm};
use vblk_router::{
    Attachment, Client, Completion, Counters, Event, Loan, Meters, POOL_BYTES, Traces,
};

use disks::Front;
use port::{Core, DiskPort};
use vblk_protocol::{Boot, Notice, Order, Seat};

/// Poller keys. Those of a front end have its number, plus one, in the upper half.
const LINK: u64 = 0;
const WAKE_ONLY: u64 = 1;
/// The client that flushes a closed disk.
const CLOSER: u32 = u32::MAX;
/// A process that has been called may want the core for this long.
const COMPANY: Duration = Duration::from_millis(1);

/// The `main` of the router.
pub fn run() -> anyhow::Result<()> {
    let first = process::attach("router")?;
    process::raise_handle_limit();
    sandbox::isolate().context("the sandbox could not be set up")?;
    let (boot, mut handles) = first.receive::<Boot>()?;
    handles.split_off(boot.workers + 1).into_iter().for_each(shm::adopt_source);
    let others = handles.split_off(2);
    let (built, confined) = (Barrier::new(others.len() + 1), Barrier::new(others.len() + 1));
    let work = |link, number: usize| {
        let is_first = number == 0;
        let result = Worker::new(number, link, &handles).and_then(|mut worker| {
            if is_first && !boot.schemes.is_empty() {
                worker.open_schemes(&boot)?;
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
    std::thread::scope(|scope| {
        for (link, number) in others.into_iter().zip(1..) {
            scope.spawn(move || work(Link::adopt(link), number));
        }
        work(Ok(first), 0)
    })
}

struct Bells {
    node: usize,
    theirs: Doorbell,
    ours: OwnedFd,
    /// How many of the node's calls are in the shared counter.
    counted: u64,
    /// Set for a driver.
    seat: Option<Seat>,
}

fn ring(bells: &[Bells], node: usize) {
    bells.iter().filter(|it| it.node == node).for_each(|it| it.theirs.ring());
}

fn is_abandoned(fronts: &[Option<Front>], client: Client) -> bool {
    let front = fronts.get(client.id as usize).and_then(Option::as_ref);
    front.is_none_or(|front| front.front_end.is_abandoned(client.token))
}

struct Worker {
    number: usize,
    link: Link,
    core: Core,
    /// A closed front end's number is not used again while it may have late completions.
    fronts: Vec<Option<Front>>,
    /// Those numbers, each with its disk.
    closed: Vec<(u32, usize)>,
    /// Those of them that have requests in flight, each with what keeps the next writer waiting.
    draining: Vec<(u32, Ticket)>,
    leaving: Vec<usize>,
    bells: Vec<Bells>,
    /// The serial number of each disk's classifier.
    classifiers: BTreeMap<usize, u64>,
    pacer: Pacer,
    has_called: bool,
    last_call: Duration,
    finished: Vec<(u32, io::Result<()>)>,
    tick_is_coming: bool,
    held: bool,
}

impl Worker {
    fn new(number: usize, link: io::Result<Link>, memory: &[OwnedFd]) -> anyhow::Result<Self> {
        let (link, poller, files) = (link?, Poller::new()?, FileIo::new()?);
        poller.add(&link, LINK, Interest::Level)?;
        if let Some(completions) = files.handle() {
            poller.add(completions, WAKE_ONLY, Interest::Level)?;
        }
        let mut core = Core::new(files, poller);
        let counters = Counters::new(shm::map(&memory[0])?);
        let traces = Traces::new(shm::map(&memory[1])?);
        core.router.meters = Some(Meters::new(counters, traces, number, vblk_os::now));
        Ok(Self {
            number,
            link,
            core,
            fronts: Vec::new(),
            closed: Vec::new(),
            draining: Vec::new(),
            leaving: Vec::new(),
            bells: Vec::new(),
            classifiers: BTreeMap::new(),
            pacer: Pacer::default(),
            has_called: false,
            last_call: Duration::ZERO,
            finished: Vec::new(),
            tick_is_coming: false,
            held: false,
        })
    }

    fn run(&mut self) -> anyhow::Result<()> {
        let mut ready = Vec::new();
        loop {
            let now = self.pacer.begin();
            self.core.router.begin(now);
            let mut worked = false;
            for event in ready.drain(..) {
                worked |= self.dispatch(event)?;
            }
            worked |= self.turn()?;
            if self.held {
                self.hold()?;
                continue;
            }
            if std::mem::take(&mut self.has_called) {
                self.last_call = now;
            }
            self.pacer.is_alone = now > self.last_call + COMPANY;
            self.pacer.await_answer(!self.core.router.is_empty());
            let pace = self.pacer.end(worked);
            if pace != Pace::Poll
                && self.core.router.pardon(|client| is_abandoned(&self.fronts, client))
            {
                continue;
            }
            let mut fronts = self.fronts.iter_mut().flatten().map(|front| &mut front.front_end);
            match pace {
                Pace::Poll if !fronts.any(|front| front.needs_events()) => {}
                Pace::Poll | Pace::Look => {
                    self.core.poller.wait(&mut ready, Some(Duration::ZERO))?
                }
                Pace::Sleep => {
                    if fronts.all(|front| front.prepare_to_sleep())
                        && self.core.router.prepare_to_sleep()
                    {
                        let dues =
                            self.fronts.iter().flatten().filter_map(|it| it.front_end.deadline());
                        let limit = self.core.router.deadline().map(|due| due.saturating_sub(now));
                        let timeout = dues
                            .map(|due| due.saturating_duration_since(Instant::now()))
                            .chain(limit)
                            .chain(self.core.router.files.0.rest(now))
                            .min();
                        self.core.poller.wait(&mut ready, timeout)?;
                    }
                    self.fronts.iter_mut().flatten().for_each(|front| front.front_end.awake());
                    self.core.router.awake();
                }
            }
        }
    }

    /// Follows a turn, so that clients which have just left are not counted.
    fn hold(&mut self) -> anyhow::Result<()> {
        self.link.send(&Notice::Held(self.clients()), &[])?;
        while self.held {
            self.take_order()?;
        }
        Ok(())
    }

    fn each_front(&mut self, mut visit: impl FnMut(&mut dyn FrontEnd, &mut dyn Port)) {
        for (front, id) in self.fronts.iter_mut().zip(0..) {
            if let Some(Front { node, front_end, .. }) = front {
                visit(front_end.as_mut(), &mut DiskPort { core: &mut self.core, node: *node, id });
            }
        }
    }

    /// Moves everything on that can be. Returns whether anything could.
    fn turn(&mut self) -> anyhow::Result<bool> {
        let mut worked = self.core.router.resume();
        self.each_front(|front, port| worked |= front.poll(port));
        self.report_writers()?;
        worked |= self.core.router.admit();
        // Early, so that the functions work on these while we see to their answers.
        self.publish_to_rings();
        worked |= self.core.router.poll();

        let (router, finished) = (&mut self.core.router, &mut self.finished);
        router.files.0.poll(|token, result| finished.push((token, result)));
        worked |= !finished.is_empty();
        finished.drain(..).for_each(|(token, result)| router.file_finished(token, result));
        worked |= router.files.0.has_unsent();
        router.abandon_stalled(|client| is_abandoned(&self.fronts, client));
        self.publish_to_rings();

        let mut now = None;
        for Completion { client, status, holes, visit } in self.core.router.completions.drain(..) {
            worked = true;
            if let Some(Some(front)) = self.fronts.get_mut(client.id as usize) {
                if let (Some(visit), Some(meters)) = (visit, &self.core.router.meters) {
                    meters.counters.count(&visit, status, *now.get_or_insert_with(vblk_os::now));
                }
                front.front_end.complete(client.token, status, &holes);
            } else if client.id == CLOSER {
                let result =
                    status.result().map_err(|status| format!("its last flush failed: {status}"));
                self.link.send(&Notice::Closed { node: client.token.try_into()?, result }, &[])?;
            }
        }
        self.each_front(|front, port| front.publish(port));
        self.report_writers()?;
        self.release_the_drained();
        if !self.leaving.is_empty() {
            self.remove_the_drained();
        }
        let events = self.core.router.events.drain(..).map(|event| match event {
            Event::ClassifierStopped { node, reason } => {
                let serial = self.classifiers.get(&node).copied().unwrap_or(0);
                Notice::Classified { node, serial, result: Err(reason) }
            }
            event => Notice::Router(event),
        });
        for notice in events.chain(self.core.questions.drain(..)) {
            self.link.send(&notice, &[])?;
        }
        if !self.tick_is_coming && self.core.router.needs_tick() {
            self.tick_is_coming = true;
            self.link.send(&Notice::NeedsTick { worker: self.number }, &[])?;
        }
        while !self.core.router.loans.is_empty() {
            let loan = self.core.router.loans.remove(0);
            self.pass_on(loan)?;
            worked = true;
        }
        Ok(worked)
    }

    fn pass_on(&mut self, Loan { node, region, memory }: Loan) -> io::Result<()> {
        let Some(seat) = self.bells.iter().find(|it| it.node == node).and_then(|it| it.seat) else {
            return Ok(());
        };
        let (handle, range) = match memory.map(|memory| memory.handle()) {
            Some(None) => {
                self.core.router.lent(node, region, false);
                return Ok(());
            }
            Some(Some((handle, offset, len))) => (Some(handle), Some((offset, len))),
            None => (None, None),
        };
        self.link.send(
            &Notice::Region { node, seat, region, range },
            handle.as_ref().map(AsFd::as_fd).as_slice(),
        )
    }

    fn listen_to(
        &mut self,
        node: usize,
        [ours, theirs]: [OwnedFd; 2],
        seat: Option<Seat>,
    ) -> io::Result<()> {
        self.core.poller.add(&ours, WAKE_ONLY, Interest::Bell)?;
        let counted = self.core.router.calls(node);
        self.bells.push(Bells { node, theirs: theirs.into(), ours, counted, seat });
        Ok(())
    }

    fn publish_to_rings(&mut self) {
        for bells in &mut self.bells {
            let calls = self.core.router.calls(bells.node);
            if let Some(meters) =
                self.core.router.meters.as_ref().filter(|_| calls != bells.counted)
            {
                meters.counters.add_calls(bells.node, calls - bells.counted);
                (bells.counted, self.has_called) = (calls, true);
            }
        }
        self.core.router.publish(|node| ring(&self.bells, node));
    }

    fn dispatch(&mut self, event: Ready) -> anyhow::Result<bool> {
        let (number, id) =
            (u32::try_from(event.key >> 32)?, u32::try_from(event.key & 0xffff_ffff)?);
        if let Some(number) = number.checked_sub(1)
            && let Some(Front { node, front_end, .. }) = &mut self.fronts[number as usize]
        {
            front_end.event(
                id,
                event,
                &mut DiskPort { core: &mut self.core, node: *node, id: number },
            );
        } else if event.key == LINK {
            self.take_order()?;
        }
        Ok(event.key == LINK)
    }

    fn take_order(&mut self) -> anyhow::Result<()> {
        let (order, handles) = self.link.receive().context("the supervisor is gone")?;
        let mut handles = handles.into_iter();
        let mut next = || handles.next().context("a handle is missing");
        let router = &mut self.core.router;
        match order {
            Order::AddFile { node, alignment } => {
                let number = router.files.0.add(next()?, next().ok())?;
                if let Some(reason) = router.files.0.why_blocking(number) {
                    self.link.send(&Notice::Blocking { node, reason }, &[])?;
                }
                router.add_file(
                    node,
                    number,
                    alignment.unwrap_or(1) as usize,
                    Slice::anonymous(POOL_BYTES)?,
                );
            }
            Order::Attach { node, children, exports } => {
                let (bells, ring) = ([next()?, next()?], shm::map(next()?)?);
                let (own, lower) = (shm::map_lendable(next()?)?, shm::map_lendable(next()?)?);
                // The plaintext is never lent, nor does any request below refer to it.
                let upper = next().ok().map(shm::map).transpose()?;
                router.attach(node, Attachment { ring, own, upper, lower, children, exports })?;
                self.listen_to(node, bells, None)?;
            }
            Order::AttachDriver { node, seat, echoes } => {
                let bells = [next()?, next()?];
                router.attach_driver(node, shm::map(next()?)?, shm::map(next()?)?, echoes)?;
                self.listen_to(node, bells, Some(seat))?;
            }
            Order::Mapped { node, region, mapped } => router.lent(node, region, mapped),
            Order::Serve { node, boundary, barred } => {
                router.bar(node, barred);
                router.serve(node, boundary);
            }
            Order::Detach { node, crashed } => {
                router.detach(node, crashed);
                for bells in self.bells.extract_if(.., |bells| bells.node == node) {
                    self.core.poller.remove(&bells.ours);
                }
            }
            Order::Fail { node } => router.fail(node),
            Order::Tick { awaited } => {
                self.tick_is_coming = false;
                router.tick(&awaited, |node| ring(&self.bells, node));
            }
            Order::Hold => self.held = true,
            Order::Resume => self.held = false,
            Order::Answer { question, answer } => {
                self.announce(None, &News::Answer(question, answer))
            }
            Order::Grown { node, size } => {
                router.file_of(node).into_iter().for_each(|file| router.files.0.grown(file, size))
            }
            Order::Remove { node } => {
                self.close_fronts(node);
                self.core.writers.remove(&node);
                self.leaving.push(node);
            }
            Order::SetDisk { node, edge, nodes, share } => {
                let copies = (nodes.len() > 1).then(|| Slice::anonymous(POOL_BYTES)).transpose()?;
                router.set_disk(node, edge, nodes, share, copies);
            }
            Order::Classify { node, serial, program } => {
                self.classify(node, serial, program, handles)?
            }
            Order::OpenDisk { node, disk, endpoints, allow, shared } => {
                let endpoints = endpoints.into_iter().zip(handles).collect();
                let result = self.open_disk(node, &disk, endpoints, &allow, shared);
                let result = result
                    .inspect_err(|_| self.close_fronts(node))
                    .map_err(|error| error.to_string());
                self.link.send(&Notice::Opened { node, result }, &[])?;
            }
            Order::Reserve { node, writer, within } => {
                self.core.writers_of(node).reserve(writer, within, next().ok())
            }
            Order::Evict { node, client, within, confirms } => {
                self.evict(node, client, within, next().ok());
                self.core.questions.extend(confirms.then_some(Notice::Evicted { node }));
            }
            Order::Identified { node, question, answer } => {
                self.announce(Some(node), &News::Identified(question, answer))
            }
            Order::CloseDisk { node } => self.close_disk(node),
        }
        Ok(())
    }
}
