//! The keeper's links to one router's workers, and the hand-over from one router to the next.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use vblk_os::{Link, Poller};
use vblk_protocol::keeper::{ToKeeper, ToWorker};
use vblk_protocol::pulse::Pulse;

use crate::store::{Deposit, Handle};
use crate::watch::Watch;
use crate::{CRASHES_UNTIL_WARY, Shared, State, accept};

/// How long to wait before sending again, when the system has too many handles in transit.
const RETRY_AFTER: Duration = Duration::from_millis(10);

/// What is on its way to each worker of the present router that has had its hand-over.
#[derive(Default)]
pub struct Outboxes(BTreeMap<usize, Sender<(ToWorker, Vec<Handle>)>>);

impl Outboxes {
    pub fn has(&self, worker: usize) -> bool {
        self.0.contains_key(&worker)
    }

    /// A worker that has no outbox yet needs no news, as its hand-over is still to come.
    pub fn send(&self, worker: usize, message: ToWorker, handles: Vec<Handle>) {
        if let Some(outbox) = self.0.get(&worker) {
            let _ = outbox.send((message, handles));
        }
    }
}

pub struct Router {
    /// The supervisor's name for it.
    pub generation: u64,
    pub started: Instant,
    pub pulse: Pulse,
    /// By worker. Empty once it has died or has been reported as hung.
    pub watches: Vec<Watch>,
    /// It hung because it was stopped from outside, which is no client's fault.
    pub was_stopped: bool,
    pub has_crashed: bool,
    /// Some worker has had its hand-over.
    has_inherited: bool,
    links: Vec<Arc<Link>>,
}

/// One worker's link, for the threads that serve it.
#[derive(Clone)]
struct Line {
    shared: Arc<Shared>,
    link: Arc<Link>,
    /// The serial number of its router.
    router: u64,
    worker: usize,
}

impl Router {
    /// Returns the workers' ends too. On failure those are closed, which ends the threads.
    pub fn start(
        shared: &Arc<Shared>,
        state: &mut State,
        generation: u64,
        workers: usize,
    ) -> io::Result<(Self, Vec<OwnedFd>)> {
        let (pulse, memory) = Pulse::create(workers)?;
        let (mut links, mut ends) = (Vec::new(), Vec::new());
        for worker in 0..workers {
            let (link, end) = Link::pair()?;
            // The link is empty, so this does not wait.
            link.send(&ToWorker::Pulse, &[memory.as_fd()])?;
            let line =
                Line { shared: shared.clone(), link: link.into(), router: state.routers, worker };
            links.push(line.link.clone());
            ends.push(end);
            let reader = line.clone();
            thread::Builder::new().name("keeper-read".into()).spawn(move || reader.read())?;
            *state.unread.entry(line.router).or_default() += 1;
            thread::Builder::new().name("keeper-write".into()).spawn(move || line.write())?;
        }
        let router = Self {
            generation,
            started: Instant::now(),
            pulse,
            watches: (0..workers).map(|_| Watch::default()).collect(),
            was_stopped: false,
            has_crashed: false,
            has_inherited: false,
            links,
        };
        Ok((router, ends))
    }

    pub fn stop_watching(&mut self, poller: &Poller) {
        self.watches.drain(..).for_each(|mut watch| watch.resume(poller));
    }

    /// What its workers have sent so far is still read. They can send nothing more.
    pub fn end(mut self, poller: &Poller) {
        self.stop_watching(poller);
        self.links.iter().for_each(|link| link.end());
    }
}

impl Line {
    /// Hands over, once no earlier router has anything left to say, and then passes on all news.
    fn write(&self) {
        let has_unread = |state: &mut State| state.unread.range(..self.router).next().is_some();
        let waited = self.shared.link_has_ended.wait_while(self.shared.lock(), has_unread);
        let mut state = waited.unwrap_or_else(PoisonError::into_inner);
        let Some(router) = self.router_in(&mut state) else { return };
        if !std::mem::replace(&mut router.has_inherited, true) {
            let blamed = std::mem::take(&mut state.blamed);
            state.store.drop_the_unfit(&blamed);
            self.shared.bell.ring();
        }
        let (outbox, messages) = mpsc::channel();
        state.outboxes.0.insert(self.worker, outbox);
        state.store.hand_over(self.worker, &state.outboxes);
        let is_wary = state.crashes_in_a_row >= CRASHES_UNTIL_WARY;
        state.outboxes.send(self.worker, ToWorker::Complete { is_wary }, Vec::new());
        drop(state);

        for (message, handles) in messages {
            let handles: Vec<_> = handles.iter().map(AsFd::as_fd).collect();
            while let Err(error) = self.link.send(&message, &handles) {
                // A message is short enough to go whole or not at all.
                if error.kind() != ErrorKind::WouldBlock && !vblk_os::is_shortage(&error) {
                    return;
                }
                thread::sleep(RETRY_AFTER);
            }
        }
    }

    fn read(&self) {
        while let Ok((message, handles)) = self.link.receive_anyway() {
            self.hear(&mut self.shared.lock(), message, handles.ok());
        }
        let state = &mut *self.shared.lock();
        if let Some(router) = self.router_in(state) {
            router.stop_watching(&self.shared.poller);
            state.outboxes = Outboxes::default();
        }
        state.unread.entry(self.router).and_modify(|links| *links -= 1);
        state.unread.retain(|_, links| *links > 0);
        self.shared.link_has_ended.notify_all();
    }

    /// This link's router, unless that has a successor.
    fn router_in<'a>(&self, state: &'a mut State) -> Option<&'a mut Router> {
        state.router.as_mut().filter(|_| state.routers == self.router)
    }

    fn watch_in<'a>(&self, state: &'a mut State) -> Option<&'a mut Watch> {
        self.router_in(state)?.watches.get_mut(self.worker)
    }

    /// `handles` is `None` if this process had no room for them.
    fn hear(&self, state: &mut State, message: ToKeeper, handles: Option<Vec<OwnedFd>>) {
        match message {
            ToKeeper::Hello { thread } => {
                if let Some(watch) = self.watch_in(state) {
                    watch.greet(thread, handles.and_then(|mut handles| handles.pop()));
                }
            }
            ToKeeper::Awake => {
                if let Some(watch) = self.watch_in(state) {
                    watch.resume(&self.shared.poller);
                    self.shared.bell.ring();
                }
            }
            ToKeeper::Standing { key, standing } => state.store.set_standing(key, standing),
            ToKeeper::Introduce { key, introduction } => {
                if let Some(endpoint) = state.store.owner(key) {
                    self.change(state, endpoint, |state| state.store.introduce(key, introduction));
                }
            }
            ToKeeper::Keep { endpoint, key, note } => {
                let handles = handles.filter(|handles| accept::has_room_for(handles));
                let deposit = handles.map(|handles| Deposit {
                    note,
                    handles: handles.into_iter().map(Arc::new).collect(),
                });
                if deposit.is_none() {
                    accept::warn(format_args!(
                        "a client would not outlive the router: the open-file limit is nearly reached"
                    ));
                }
                self.change(state, endpoint, |state| state.store.keep(endpoint, key, deposit));
            }
            ToKeeper::Release { endpoint, key } => {
                self.change(state, endpoint, |state| state.store.release(endpoint, key));
            }
            ToKeeper::Clear { endpoint } => {
                // An endpoint that has moved to another worker may have that one's clients by now.
                if state.store.endpoint(endpoint).is_some_and(|it| it.worker == self.worker) {
                    self.change(state, endpoint, |state| state.store.clear(endpoint));
                }
            }
        }
    }

    /// Changes what is held for an endpoint. That may endanger its clients or end their danger, and
    /// may make room for others.
    fn change(&self, state: &mut State, number: u64, change: impl FnOnce(&mut State)) {
        let was_endangered = state.store.endpoint(number).is_some_and(|it| it.is_endangered());
        change(state);
        let Some(endpoint) = state.store.endpoint(number) else { return };
        if endpoint.is_endangered() != was_endangered {
            let news = ToWorker::Endangered { endpoint: number, is_so: !was_endangered };
            state.outboxes.send(endpoint.worker, news, Vec::new());
        }
        if endpoint.has_backlog {
            state.accept(number, &self.shared);
        }
    }
}
