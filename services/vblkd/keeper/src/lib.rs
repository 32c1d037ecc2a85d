//! The keeper holds clients' connections while the router is replaced.
//!
//! It lives in the supervisor's process. It accepts every connection, so that none is ever only the
//! router's, and holds whatever front ends deposit ([`store`]). Each new router gets all of that,
//! once the links of the one before have been read to their end ([`links`]). It also watches each
//! worker's pulse, and reports a router that hangs ([`watch`]).
//!
//! One lock guards all of its state, and nothing that can wait is done under it. Each link has a
//! thread that reads and a thread that writes, so a stalled worker holds up only the latter.

#![forbid(unsafe_code)]

mod accept;
mod links;
mod store;
mod watch;

pub use accept::has_room_for_an_endpoint;

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use vblk_os::{Doorbell, Interest, Poller};
use vblk_protocol::keeper::ToWorker;

use links::{Outboxes, Router};
use store::Store;

/// Poller keys. A listener's is its endpoint's number.
const BELL: u64 = u64::MAX;
/// Any worker that is not being watched has work.
const SLEEPER: u64 = u64::MAX - 1;

/// A router that crashes after this long has not crashed on what it inherited.
const GOOD_SERVICE: Duration = Duration::from_secs(60);
/// After this many crashes in a row, routers try the disks' clients one disk at a time.
const CRASHES_UNTIL_WARY: u32 = 2;

#[derive(Default)]
struct State {
    store: Store,
    outboxes: Outboxes,
    router: Option<Router>,
    /// How many routers there have been.
    routers: u64,
    /// By the serial number of a router: how many of its links have yet to be read to their end.
    unread: BTreeMap<u64, usize>,
    crashes_in_a_row: u32,
    /// The disks whose clients the next router does not get.
    blamed: Vec<usize>,
}

impl State {
    fn forget_router(&mut self, poller: &Poller) {
        if let Some(old) = self.router.take() {
            if !old.has_crashed {
                self.crashes_in_a_row = 0;
            }
            old.end(poller);
        }
        self.outboxes = Outboxes::default();
    }
}

struct Shared {
    state: Mutex<State>,
    link_has_ended: Condvar,
    poller: Poller,
    /// Wakes the thread that waits for the poller.
    bell: Doorbell,
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// No method waits for a router or a client. A clone refers to the same keeper, whose first thread
/// lasts as long as the process.
#[derive(Clone)]
pub struct Keeper(Arc<Shared>);

impl Keeper {
    /// `on_hang` is called at most once for each router, with its generation.
    pub fn new(on_hang: impl Fn(u64) + Send + Sync + 'static) -> io::Result<Self> {
        let (heard, bell) = Doorbell::pair()?;
        let poller = Poller::new()?;
        poller.add(&heard, BELL, Interest::Bell)?;
        let shared = Arc::new(Shared {
            state: Mutex::default(),
            link_has_ended: Condvar::new(),
            poller,
            bell,
        });
        let keeper = Self(shared.clone());
        thread::Builder::new().name("keeper".into()).spawn(move || {
            let _heard = heard;
            watch::run(&shared, on_hang);
        })?;
        Ok(keeper)
    }

    /// Forgets the last router, which must have exited or been killed, and returns the next one's
    /// end of a link for each of its workers.
    pub fn new_router(&self, generation: u64, workers: usize) -> io::Result<Vec<OwnedFd>> {
        let mut state = self.0.lock();
        state.forget_router(&self.0.poller);
        state.routers += 1;
        let (router, ends) = Router::start(&self.0, &mut state, generation, workers)?;
        state.router = Some(router);
        self.0.bell.ring();
        Ok(ends)
    }

    /// Forgets the last router, which must have exited or been killed. Until the next one, an
    /// endpoint can move to another worker with all of its clients.
    pub fn forget_router(&self) {
        self.0.lock().forget_router(&self.0.poller);
    }

    /// Says that the last router died by its own hand, or was killed because it hung. Returns the
    /// disk whose clients are to blame, if that is known by now. The next router does not get them.
    pub fn router_crashed(&self) -> Option<usize> {
        let state = &mut *self.0.lock();
        let router = state.router.as_mut().filter(|it| !it.has_crashed && !it.was_stopped)?;
        router.has_crashed = true;
        if router.started.elapsed() >= GOOD_SERVICE {
            state.crashes_in_a_row = 0;
        }
        state.crashes_in_a_row += 1;
        let disk = router.pulse.suspect()?;
        state.blamed.push(disk);
        Some(disk)
    }

    /// Accepts an endpoint's clients from now on, for one worker. A known endpoint keeps its
    /// listener. It keeps its clients too, unless it moves to another worker of a running router.
    pub fn listen(&self, endpoint: u64, worker: usize, listener: OwnedFd) {
        let state = &mut *self.0.lock();
        if !state.store.add_endpoint(endpoint, worker, listener) {
            return state.store.move_endpoint(endpoint, worker, &state.outboxes);
        }
        state.accept(endpoint, &self.0);
    }

    /// Does for a known endpoint what [`Self::listen`] would.
    pub fn move_endpoint(&self, endpoint: u64, worker: usize) {
        let state = &mut *self.0.lock();
        state.store.move_endpoint(endpoint, worker, &state.outboxes);
    }

    /// Closes an endpoint's listener, and drops its clients' connections and deposits.
    pub fn close(&self, endpoint: u64) {
        let state = &mut *self.0.lock();
        if let Some(closed) = state.store.remove_endpoint(endpoint) {
            self.0.poller.remove(&closed.listener);
            state.outboxes.send(closed.worker, ToWorker::Closed { endpoint }, Vec::new());
        }
    }

    /// Whether anyone is connected to an endpoint, as far as the keeper has heard.
    pub fn has_clients(&self, endpoint: u64) -> bool {
        self.0.lock().store.has_clients(endpoint)
    }

    /// Whether it has stopped looking at the workers' pulses, as it does once all of them are idle.
    pub fn is_resting(&self) -> bool {
        !self.0.lock().needs_ticks()
    }
}
