//! Keeps the router's requests going over one connection after another: cuts them to the
//! server's limits, notices silence, and reconnects.

use std::collections::VecDeque;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use anyhow::{anyhow, bail, ensure};
use slab::Slab;
use vblk_function::control::{self, Report, Updated};
use vblk_function::{Geometry, Health, Offer};
use vblk_os::Slice;
use vblk_ring::{Op, Status};

use crate::hidden::HiddenHeaders;
use crate::keep::{AnotherDisk, Disk, Flag, Keep, SECTOR, TAKEN_OVER, mark_of};
use crate::recover;
use crate::server::{Command, Dialer, HAS_A_WRITER, MAX_DATA, Server, Shape, Site, silence};
use crate::watch::Watch;

/// The pause between attempts doubles from the first to the last.
const RETRY: [Duration; 2] = [Duration::from_millis(50), Duration::from_secs(2)];
/// A connection that has lasted this long wipes the slate clean.
const STEADY: Duration = Duration::from_secs(60);
/// One command may take this many timeouts while others end. So may all, if giving up is no option.
const SLOW: u32 = 6;
/// How long a stop waits for the commands in flight, whatever the timeout.
const LONGEST_DRAIN: Duration = Duration::from_secs(5);
const WATCH_EVERY: Duration = Duration::from_millis(250);

/// The router's tag for a request, and its end.
pub type Answers = VecDeque<(u32, Status)>;

struct Job {
    tag: u32,
    whole: Command,
    /// What has not been sent on this connection.
    rest: Command,
    in_flight: usize,
    status: Status,
}

enum Purpose {
    /// A part of the job with this number, and whether it writes the first sector.
    Job {
        number: usize,
        is_header: bool,
    },
    Flush,
    /// The read of the first block that [`Watch`] has asked for.
    Look,
}

/// A command in flight, and since when.
struct Sent(Purpose, Duration);

struct Connection<S> {
    server: S,
    shape: Shape,
    since: Duration,
    /// By id.
    sent: Slab<Sent>,
    /// How much of the log the flush in flight covers. There is one at a time: if another could
    /// succeed beside one that fails, the log would be dropped.
    flush: Option<usize>,
    /// The mark of the last write to the first sector that has ended, and of the last that the
    /// flush in flight covers.
    marks: [Option<u32>; 2],
    watch: Watch,
}

type Opening<S> = Pin<Box<dyn Future<Output = anyhow::Result<(S, Shape)>>>>;

#[expect(clippy::large_enum_variant, reason = "there is one, and it is nearly always open")]
enum State<S> {
    Opening(Opening<S>),
    Open(Connection<S>),
    /// It has been told to stop, and takes its leave of the server.
    Leaving(Pin<Box<dyn Future<Output = ()>>>),
    Left,
    /// Another stack has taken the disk over.
    Replaced,
}

pub struct Engine<D: Dialer> {
    site: Rc<Site>,
    dialer: Rc<D>,
    keep: Keep,
    zeros: Slice,
    first_block: Slice,
    state: State<D::Server>,
    jobs: Slab<Job>,
    waiting: VecDeque<usize>,
    /// The tags of the flushes that the one in flight answers, and of those that came later.
    flushes: [Vec<u32>; 2],
    done: Vec<(u16, Status)>,
    /// When a request last ended, or came while there was none.
    progress: Duration,
    next_watch: Duration,
    retry: Duration,
    /// How many connections have been lost since one was steady.
    lapses: u32,
    /// Since when the server has refused every write.
    refused_since: Option<Duration>,
    /// The connection was asked for under other settings, and is to be replaced.
    is_outdated: bool,
    /// Why there is no connection.
    trouble: String,
    /// That reason is an [`AnotherDisk`].
    is_another_disk: bool,
    reported: (Health, String),
    reported_server: Option<control::Server>,
}

impl<D: Dialer> Engine<D> {
    pub fn new(site: Rc<Site>, dialer: D, keep: Keep) -> anyhow::Result<Self> {
        let (dialer, zeros) = (Rc::new(dialer), Slice::anonymous(MAX_DATA as usize)?);
        keep.set(Flag::HasGivenUp, keep.has(Flag::HasGivenUp) && site.settings().gives_up);
        let (jobs, waiting, flushes, done, progress, next_watch, retry, lapses, reported) =
            Default::default();
        let state = State::Opening(Box::pin(std::future::pending()));
        let trouble = "its process has been started again".into();
        let mut engine = Self {
            site,
            dialer,
            keep,
            zeros,
            first_block: Slice::anonymous(4096)?,
            refused_since: None,
            state,
            jobs,
            waiting,
            flushes,
            done,
            progress,
            next_watch,
            retry,
            lapses,
            trouble,
            is_outdated: false,
            is_another_disk: false,
            reported,
            reported_server: None,
        };
        engine.dial(Duration::ZERO);
        if let Some(disk) = engine.keep.disk() {
            engine.offer(disk)?;
            if engine.keep.has(Flag::HasGivenUp) {
                engine.report()?;
            }
        }
        Ok(engine)
    }

    fn offer(&self, Disk { size, block_size, read_only, unmaps, .. }: Disk) -> anyhow::Result<()> {
        let (read_only, unmaps, fresh) = (read_only != 0, unmaps != 0, self.site.settings().fresh);
        let geometry = Geometry { size, block_size, granularity: 4096, read_only, unmaps, fresh };
        Ok(self.site.link.send(&Report::Ready(Offer::of_a_driver(vec![Ok(geometry)])), &[])?)
    }

    fn note_trouble(&mut self, error: &anyhow::Error) {
        self.trouble = format!("{error:#}");
        self.is_another_disk = error.is::<AnotherDisk>();
    }

    /// Tells the supervisor how things stand with the server, if that has changed.
    fn report(&mut self) -> anyhow::Result<()> {
        let server = match self.state {
            _ if self.keep.has(Flag::IsTaken) => control::Server::TakenOver,
            State::Open(_) => control::Server::Connected,
            _ if self.is_another_disk => control::Server::AnotherDisk,
            _ => control::Server::Away,
        };
        if self.keep.disk().is_some() && self.reported_server.replace(server) != Some(server) {
            self.site.link.send(&Report::Server(server), &[])?;
        }
        let health = match (&self.state, self.keep.has(Flag::HasGivenUp)) {
            _ if self.keep.has(Flag::IsTaken) => (Health::Failed, TAKEN_OVER.into()),
            (State::Open(_), _) => Default::default(),
            (_, false) => (Health::Degraded, format!("reconnecting: {}", self.trouble)),
            (_, true) => (Health::Failed, format!("reconnecting: {}", self.trouble)),
        };
        if std::mem::replace(&mut self.reported, health.clone()) != health {
            let report = match self.keep.disk() {
                Some(_) => Report::Health(health.0, health.1),
                None => Report::Away(self.trouble.clone()),
            };
            self.site.link.send(&report, &[])?;
        }
        Ok(())
    }

    /// Takes on new settings. Those that a connection is made with cost a new connection.
    pub fn update(&mut self, new: crate::Settings) -> Updated {
        let old = self.site.settings();
        // The keep has the disk as read-only or not, and so has the node above.
        if new.writes != old.writes {
            return Updated::NeedsRestart;
        }
        if let State::Open(connection) = &self.state
            && let Err(error) = D::check(&connection.shape, new)
        {
            return Updated::Refused(format!("{error:#}"));
        }
        // A socket's limit on retransmission follows these, and so does the wish to reserve.
        let for_connecting = |it: crate::Settings| (it.gives_up.then_some(it.timeout), it.is_leg);
        self.is_outdated |= for_connecting(new) != for_connecting(old);
        self.site.set_settings(crate::Settings { fresh: old.fresh, ..new });
        self.keep.set(Flag::HasGivenUp, self.keep.has(Flag::HasGivenUp) && new.gives_up);
        // Requests that wait get the new timeout in full.
        self.progress = self.site.now();
        let size = self.keep.disk().map_or(0, |disk| disk.size);
        Updated::Done { exports: Vec::new(), size, made: Vec::new() }
    }

    fn dial(&mut self, after: Duration) {
        self.is_outdated = false;
        let (site, dialer, keep, zeros) =
            (self.site.clone(), self.dialer.clone(), self.keep.clone(), self.zeros.clone());
        self.state = State::Opening(Box::pin(async move {
            site.sleep(after).await;
            recover::connect(&site, &*dialer, &keep, &zeros).await
        }));
    }

    /// Takes the server's reservation before the first write. The header has just been checked.
    fn reserve(&mut self) {
        let State::Open(Connection { mut server, shape, .. }) =
            std::mem::replace(&mut self.state, State::Left)
        else {
            unreachable!("only an open connection has a write to send")
        };
        let (dialer, keep) = (self.dialer.clone(), self.keep.clone());
        self.state = State::Opening(Box::pin(async move {
            dialer.reserve(&mut server, true).await?;
            keep.set(Flag::HasReserved, true);
            Ok((server, shape))
        }));
    }

    /// Sends nothing more, and closes the connection once the commands in flight have ended. A
    /// write that was left behind could land after the next user's, and crashes some servers.
    pub fn leave(&mut self) {
        let State::Open(Connection { mut server, sent, .. }) =
            std::mem::replace(&mut self.state, State::Left)
        else {
            return;
        };
        let site = self.site.clone();
        self.state = State::Leaving(Box::pin(async move {
            let mut done = Vec::new();
            let drained = site.until(site.settings().timeout.min(LONGEST_DRAIN), || {
                while done.len() < sent.len() && server.poll(&mut done)? {}
                Ok((done.len() >= sent.len()).then_some(()))
            });
            if let Err(error) = drained.await {
                log::warn!("it stops with commands in flight: {error:#}");
            } else if let Err(error) = server.leave().await {
                log::warn!("its reservation was not given back: {error:#}");
            }
        }));
    }

    pub fn hidden_headers(&self) -> &HiddenHeaders {
        &self.keep.hidden
    }

    pub fn has_left(&self) -> bool {
        matches!(self.state, State::Left)
    }

    fn fail_all(&mut self, status: Status, answers: &mut Answers) {
        self.waiting.clear();
        let flushes = self.flushes.iter_mut().flat_map(|tags| tags.drain(..));
        answers
            .extend(self.jobs.drain().map(|job| job.tag).chain(flushes).map(|tag| (tag, status)));
    }

    fn is_idle(&self) -> bool {
        self.jobs.is_empty() && self.flushes.iter().all(Vec::is_empty)
    }

    pub fn take(&mut self, tag: u32, whole: Command) {
        if self.is_idle() {
            self.progress = self.site.now();
        }
        match whole.op {
            Op::Flush => self.flushes[1].push(tag),
            _ => self.waiting.push_back(self.jobs.insert(Job {
                tag,
                rest: whole.clone(),
                whole,
                in_flight: 0,
                status: Status::Ok,
            })),
        }
    }

    /// Returns whether it got any further.
    pub fn turn(&mut self, answers: &mut Answers) -> anyhow::Result<bool> {
        let had_opened = self.keep.disk().is_some();
        let mut context = Context::from_waker(Waker::noop());
        let polled = match &mut self.state {
            State::Left => return Ok(false),
            State::Leaving(leaving) => {
                if leaving.as_mut().poll(&mut context).is_ready() {
                    self.state = State::Left;
                }
                return Ok(false);
            }
            State::Opening(opening) if !self.keep.has(Flag::IsTaken) => {
                opening.as_mut().poll(&mut context)
            }
            State::Open(_) if self.is_outdated => {
                return self.lose(&anyhow!("its settings have changed")).map(|()| true);
            }
            State::Open(_) => {
                return self.serve(answers).or_else(|error| self.lose(&error).map(|()| true));
            }
            // A mirror takes this status as the sign to stop.
            State::Opening(_) | State::Replaced => {
                let had_work = !self.is_idle();
                self.state = State::Replaced;
                self.report()?;
                self.fail_all(Status::ReadOnly, answers);
                return Ok(had_work);
            }
        };
        if let Some(disk) = self.keep.disk().filter(|_| !had_opened) {
            self.offer(disk)?;
        }
        match polled {
            Poll::Pending => return self.give_up_in_time(answers),
            Poll::Ready(Ok((server, shape))) => {
                let (since, sent) = (self.site.now(), Slab::with_capacity(shape.depth.into()));
                self.state = State::Open(Connection {
                    server,
                    shape,
                    since,
                    sent,
                    flush: None,
                    marks: [None; 2],
                    watch: Watch::default(),
                });
                self.retry = Duration::ZERO;
                // Requests do not get a new timeout from a server that only ever shakes hands.
                if self.keep.has(Flag::HasGivenUp) || !self.site.settings().gives_up {
                    self.progress = since;
                }
                self.keep.set(Flag::HasGivenUp, false);
            }
            Poll::Ready(Err(error)) => {
                self.retry = (self.retry * 2).clamp(RETRY[0], RETRY[1]);
                self.note_trouble(&error);
                self.dial(self.retry);
            }
        }
        self.report().map(|()| true)
    }

    fn give_up_in_time(&mut self, answers: &mut Answers) -> anyhow::Result<bool> {
        let crate::Settings { gives_up, timeout, .. } = self.site.settings();
        if self.is_idle()
            || !gives_up
            || !(self.keep.has(Flag::HasGivenUp) || self.site.has_come(self.progress + timeout))
        {
            return Ok(false);
        }
        self.keep.set(Flag::HasGivenUp, true);
        self.report()?;
        self.fail_all(Status::Io, answers);
        Ok(true)
    }

    /// Ends the connection. All that has not been answered starts over on the next.
    fn lose(&mut self, error: &anyhow::Error) -> anyhow::Result<()> {
        let was_steady =
            matches!(&self.state, State::Open(it) if self.site.now() > it.since + STEADY);
        self.lapses = if was_steady { 0 } else { self.lapses.saturating_add(1) };
        // Each return of a server that keeps going silent costs a mirror's clients a timeout.
        let pause = RETRY[0] * ((1 << self.lapses.saturating_sub(1).min(12)) - 1);
        self.dial(if self.site.settings().gives_up { pause } else { pause.min(RETRY[1]) });
        self.waiting.clear();
        for (number, job) in &mut self.jobs {
            (job.rest, job.in_flight, job.status) = (job.whole.clone(), 0, Status::Ok);
            self.waiting.push_back(number);
        }
        let [sent, later] = &mut self.flushes;
        later.append(sent);
        self.done.clear();
        self.note_trouble(error);
        self.report()
    }

    fn serve(&mut self, answers: &mut Answers) -> anyhow::Result<bool> {
        let (State::Open(connection), now) = (&mut self.state, self.site.now()) else {
            return Ok(false);
        };
        let Connection { server, shape, sent, flush, marks, watch, .. } = connection;
        let id_of = |key: usize| u16::try_from(key).expect("below the depth");
        let has_room = |sent: &Slab<Sent>| sent.len() < shape.depth.into();
        if flush.is_none() && self.keep.logged() == 0 {
            answers.extend(self.flushes[1].drain(..).map(|tag| (tag, Status::Ok)));
        } else if flush.is_none()
            && has_room(sent)
            && (!self.flushes[1].is_empty() || self.keep.wants_flush())
        {
            self.flushes.swap(0, 1);
            (*flush, marks[1]) = (Some(self.keep.logged()), marks[0].take());
            let command = Command { op: Op::Flush, offset: 0, len: 0, data: None };
            server.submit(id_of(sent.insert(Sent(Purpose::Flush, now))), command);
        }
        while let Some(&number) = self.waiting.front().filter(|_| has_room(sent)) {
            let job = &mut self.jobs[number];
            if job.whole.op.writes() && self.keep.is_full() {
                break;
            }
            let is_header = job.rest.op.writes() && job.rest.offset == 0;
            if job.whole.op.writes() && self.keep.has_header() {
                if watch.begins_look(now) {
                    let len = shape.block_size;
                    let data = Some(self.first_block.slice(0, len as usize));
                    let look = Command { op: Op::Read, offset: 0, len: len.into(), data };
                    server.submit(id_of(sent.insert(Sent(Purpose::Look, now))), look);
                    continue;
                } else if !watch.allows_write(is_header, now) {
                    break;
                }
            }
            if job.whole.op.writes() && shape.reserves && !self.keep.has(Flag::HasReserved) {
                if !sent.is_empty() {
                    break;
                }
                self.reserve();
                return Ok(true);
            }
            let command = shape.cut(&mut job.rest, &self.zeros);
            if job.rest.len == 0 || command.is_none() {
                self.waiting.pop_front();
            }
            match command {
                None => answers.push_back((self.jobs.remove(number).tag, Status::Ok)),
                Some(command) => {
                    job.in_flight += 1;
                    self.keep.note(&command);
                    watch.header_writes += usize::from(is_header);
                    let purpose = Purpose::Job { number, is_header };
                    server.submit(id_of(sent.insert(Sent(purpose, now))), command);
                }
            }
        }

        let worked = server.poll(&mut self.done)? | !self.done.is_empty();
        for (id, mut status) in self.done.drain(..) {
            let Sent(purpose, _) =
                sent.try_remove(id.into()).ok_or_else(|| anyhow!("it answered twice"))?;
            if let Purpose::Look = purpose {
                ensure!(status == Status::Ok, "its first block cannot be read: {status}");
                let sector: [u8; SECTOR] = self.first_block.load(0);
                self.keep.check_not_taken(&sector)?;
                self.keep.check_sector(shape, true, &sector)?;
                watch.confirm(now);
                // A server that only reads must not hide that writes are stuck.
                if sent.is_empty() && self.refused_since.is_none() {
                    self.progress = now;
                }
                continue;
            }
            if status == Status::ReadOnly {
                // The next connection finds out whether the other writer has taken over. A node
                // that has written nothing has nothing to wait for, once a dead client had time to go.
                let since = *self.refused_since.get_or_insert(now);
                let is_overdue = now >= since + self.site.settings().timeout;
                ensure!(is_overdue && !self.keep.has(Flag::HasWritten), HAS_A_WRITER);
                log::error!("{HAS_A_WRITER}");
                status = Status::Io;
            }
            self.progress = now;
            let Purpose::Job { number, is_header } = purpose else {
                let failed = status != Status::Ok;
                answers.extend(
                    self.flushes[0]
                        .drain(..)
                        .map(|tag| (tag, if failed { Status::Io } else { status })),
                );
                // A later flush is honest only once the log has been written again.
                ensure!(!failed, "a flush failed: {status}");
                self.keep.flushed(flush.take().unwrap_or(0));
                marks[1].take().inspect(|mark| self.keep.forget_marks_before(*mark));
                continue;
            };
            watch.header_writes -= usize::from(is_header);
            let job = &mut self.jobs[number];
            if status == Status::Ok && job.whole.op.writes() {
                self.keep.set(Flag::HasWritten, true);
                self.refused_since = None;
            }
            (job.in_flight, job.status) = (job.in_flight - 1, job.status.and(status));
            if job.in_flight == 0 && job.rest.len == 0 {
                let Job { tag, whole, status, .. } = self.jobs.remove(number);
                if status == Status::Ok
                    && shape.has_cache
                    && whole.op.writes()
                    && whole.op != Op::Discard
                {
                    self.keep.append(&whole);
                }
                if status == Status::Ok && whole.op == Op::Read {
                    self.keep.hidden.note(&whole);
                }
                match mark_of(&whole).filter(|_| status == Status::Ok) {
                    Some(mark) if !shape.has_cache => self.keep.forget_marks_before(mark),
                    mark => marks[0] = mark.or(marks[0]),
                }
                answers.push_back((tag, status));
            }
        }

        if !sent.is_empty() && self.site.has_come(self.next_watch) {
            self.next_watch = now + WATCH_EVERY;
            self.site.has_come(self.next_watch);
            let crate::Settings { gives_up, timeout, .. } = self.site.settings();
            // A server that is only slow must not be cut off for ever.
            let slow = timeout * SLOW * if gives_up { 1 } else { 1 << self.lapses.min(4) };
            let is_awaited =
                !self.jobs.is_empty() || self.flushes.iter().any(|tags| !tags.is_empty());
            if gives_up && is_awaited && now >= self.progress + timeout {
                bail!(silence(timeout));
            } else if sent.iter().any(|(_, Sent(_, since))| now >= *since + slow) {
                self.progress = self.progress.saturating_sub(timeout);
                bail!(silence(slow));
            }
        }
        Ok(worked)
    }
}
