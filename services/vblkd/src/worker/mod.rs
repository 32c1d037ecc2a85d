//! The router's process. Each worker is one thread that ties a [`Router`] to front ends, files
//! and doorbells, and shares nothing with the others.

mod classifier;
mod disks;

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Barrier;
use std::time::{Duration, Instant};

use anyhow::Context as _;
use vblk_front::{FrontEnd, News, Port, Request};
use vblk_os::sandbox::{self, Policy};
use vblk_os::{Doorbell, FileIo, Interest, Link, Pace, Pacer, Poller, Ready, Slice, process, shm};
use vblk_ring::{Op, Status};
use vblk_router::{
    Attachment, Client, Completion, Event, Files, Loan, POOL_BYTES, Router, Submission,
};

use crate::counters::Counters;
use crate::protocol::{Boot, Notice, Order, Seat};
use disks::Front;

/// Poller keys. Those of a front end have its number, plus one, in the upper half.
const LINK: u64 = 0;
const WAKE_ONLY: u64 = 1;
/// The client that flushes a closed disk.
const CLOSER: u32 = u32::MAX;

/// The `main` of the router.
pub fn run() -> anyhow::Result<()> {
    let first = process::attach("router")?;
    process::raise_handle_limit();
    sandbox::isolate().context("the sandbox could not be set up")?;
    let (boot, mut handles) = first.receive::<Boot>()?;
    handles.split_off(boot.workers).into_iter().for_each(shm::adopt_source);
    let others = handles.split_off(1);
    let counters = &handles[0];
    let (built, confined) = (Barrier::new(others.len() + 1), Barrier::new(others.len() + 1));
    let work = |link, number: usize| {
        let is_first = number == 0;
        let result = Worker::new(number, link, counters).and_then(|mut worker| {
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

struct HostFiles(FileIo);

impl Files for HostFiles {
    fn submit(
        &mut self,
        file: u32,
        token: u32,
        op: Op,
        range: Range<u64>,
        data: impl Iterator<Item = Slice>,
    ) -> Option<io::Result<()>> {
        self.0.submit(file, token, op, range, data)
    }

    fn reads_at_once(&self, file: u32, len: u64) -> bool {
        self.0.serves_at_once(file, len)
    }

    fn is_whole(&mut self, file: u32) -> bool {
        self.0.is_whole(file)
    }

    fn first_hole(&mut self, file: u32, range: Range<u64>) -> Option<Range<u64>> {
        self.0.first_hole(file, range)
    }

    fn close(&mut self, file: u32) {
        self.0.close(file);
    }
}

/// The part of a worker that front ends call into.
struct Core {
    router: Router<HostFiles>,
    poller: Poller,
    /// By node: whether it is a disk that is open.
    is_open: Vec<bool>,
    questions: Vec<Notice>,
}

struct DiskPort<'a> {
    core: &'a mut Core,
    /// `None` for the schemes, which have every disk.
    node: Option<usize>,
    id: u32,
}

impl Port for DiskPort<'_> {
    fn submit(&mut self, request: Request, data: &mut Vec<Slice>) {
        self.submit_to(self.node.unwrap_or(usize::MAX), request, data);
    }

    fn submit_to(&mut self, disk: usize, request: Request, data: &mut Vec<Slice>) {
        let Request { token, op, offset, len, write_through, volatile } = request;
        let (client, router) = (Client { id: self.id, token }, &mut self.core.router);
        if self.core.is_open.get(disk) == Some(&true) {
            router.submit_to(
                disk,
                Submission { client, op, offset, len, write_through, volatile },
                data,
            );
        } else {
            data.clear();
            router.completions.push(Completion {
                client,
                status: Status::Io,
                holes: Vec::new(),
                visit: None,
            });
        }
    }

    fn ask(&mut self, question: usize, method: &str) {
        self.core.questions.push(Notice::Question { question, method: method.into() });
    }

    fn poller(&self) -> &Poller {
        &self.core.poller
    }

    fn key(&self, id: u32) -> u64 {
        u64::from(self.id + 1) << 32 | u64::from(id)
    }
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
    leaving: Vec<usize>,
    bells: Vec<Bells>,
    counters: Counters,
    /// The serial number of each disk's classifier.
    classifiers: BTreeMap<usize, u64>,
    pacer: Pacer,
    finished: Vec<(u32, io::Result<()>)>,
    tick_is_coming: bool,
    held: bool,
}

impl Worker {
    fn new(number: usize, link: io::Result<Link>, counters: &OwnedFd) -> anyhow::Result<Self> {
        let (link, poller, files) = (link?, Poller::new()?, FileIo::new()?);
        poller.add(&link, LINK, Interest::Level)?;
        if let Some(completions) = files.handle() {
            poller.add(completions, WAKE_ONLY, Interest::Level)?;
        }
        let core = Core {
            router: Router::new(HostFiles(files)),
            poller,
            is_open: Vec::new(),
            questions: Vec::new(),
        };
        let counters = Counters::map(counters)?;
        Ok(Self {
            number,
            link,
            core,
            fronts: Vec::new(),
            closed: Vec::new(),
            leaving: Vec::new(),
            bells: Vec::new(),
            counters,
            classifiers: BTreeMap::new(),
            pacer: Pacer::default(),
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
                if let Some(visit) = visit {
                    self.counters.count(
                        &visit,
                        status,
                        *now.get_or_insert_with(|| self.pacer.now()),
                    );
                }
                front.front_end.complete(client.token, status, &holes);
            } else if client.id == CLOSER {
                let result =
                    status.result().map_err(|status| format!("its last flush failed: {status}"));
                self.link.send(&Notice::Closed { node: client.token.try_into()?, result }, &[])?;
            }
        }
        self.each_front(|front, port| front.publish(port));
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
            if calls != bells.counted {
                self.counters.add_calls(bells.node, calls - bells.counted);
                bells.counted = calls;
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
                let number = router.files.0.add(next()?)?;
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
                self.leaving.push(node);
            }
            Order::SetDisk { node, edge, nodes, share } => {
                let copies = (nodes.len() > 1).then(|| Slice::anonymous(POOL_BYTES)).transpose()?;
                router.set_disk(node, edge, nodes, share, copies);
            }
            Order::Classify { node, serial, program } => {
                self.classify(node, serial, program, handles)?
            }
            Order::OpenDisk { node, disk, endpoints, allow } => {
                let endpoints = endpoints.into_iter().zip(handles).collect();
                let result = self.open_disk(node, &disk, endpoints, &allow);
                let result = result
                    .inspect_err(|_| self.close_fronts(node))
                    .map_err(|error| error.to_string());
                self.link.send(&Notice::Opened { node, result }, &[])?;
            }
            Order::CloseDisk { node } => self.close_disk(node),
        }
        Ok(())
    }
}
