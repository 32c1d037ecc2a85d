//! The server's loop. `calls.rs` takes the calls that have to wait, and `handles.rs` has the others.

mod calls;
mod handles;

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use redox_scheme::scheme::SchemeState;
use redox_scheme::{Request, Response, SignalBehavior, Socket};
use slab::Slab;
use vblk_os::{Doorbell, Interest, Link, Poller, scheme};

use crate::backend::Backend;
use crate::plain::{self, Plain, Route, Target};
use crate::seats::{Seats, Standing};
use crate::{Listed, Order, Owner, SchemeServer, Supervisor};
use calls::{Opening, Pending, Reply};
use handles::Handle;

const BATCH: usize = 64;
/// While answers keep coming, new calls are looked for after this many turns.
const LOOK_EVERY: u32 = 4;
const TICK: Duration = Duration::from_secs(1);

/// Poller keys. A scheme's is its index.
const ORDERS: u64 = u64::MAX;
const ROUTER: u64 = u64::MAX - 1;
const ANSWERS: u64 = u64::MAX - 2;

struct Scheme {
    name: String,
    socket: Socket,
    state: SchemeState,
    responses: VecDeque<Response>,
}

struct Server {
    owner: Owner,
    supervisor: Box<dyn Supervisor>,
    this: SchemeServer,
    poller: Poller,
    schemes: Vec<Scheme>,
    handles: Slab<Handle>,
    disks: BTreeMap<usize, Listed>,
    seats: Seats,
    router: Option<Arc<Link>>,
    backend: Option<Backend>,
    /// The exports of a drive that cannot be used. `None` stands for all.
    barred: Option<Vec<u16>>,
    plain: Plain<Pending>,
    /// By seat: the calls that wait for the router to let it in.
    openings: BTreeMap<usize, Opening>,
    /// The calls that wait for an answer from the supervisor.
    questions: Slab<Reply>,
    requests: Vec<Request>,
    /// Asks for one [`Order::Tick`].
    ticker: mpsc::Sender<()>,
    tick_is_coming: bool,
}

pub fn start(
    names: Vec<String>,
    owner: Owner,
    supervisor: Box<dyn Supervisor>,
) -> io::Result<SchemeServer> {
    let ((sender, orders), (heard, bell)) = (mpsc::channel(), Doorbell::pair()?);
    let this = SchemeServer { orders: sender, bell: bell.into() };
    let ((opened, result), for_thread) = (mpsc::channel(), this.clone());
    // Callers' buffers appear for as long as the thread that has made their scheme lives.
    thread::Builder::new().name("schemes".into()).spawn(move || {
        let server = Server::open(names, owner, supervisor, for_thread);
        match server.and_then(|it| it.poller.add(&heard, ORDERS, Interest::Bell).map(|()| it)) {
            Ok(server) => {
                let _ = opened.send(Ok(()));
                server.run(&orders);
            }
            Err(error) => drop(opened.send(Err(error))),
        }
    })?;
    result.recv().map_err(io::Error::other)?.map(|()| this)
}

impl Server {
    fn open(
        names: Vec<String>,
        owner: Owner,
        supervisor: Box<dyn Supervisor>,
        this: SchemeServer,
    ) -> io::Result<Self> {
        let (poller, mut handles, mut schemes) = (Poller::new()?, Slab::new(), Vec::new());
        for (name, key) in names.into_iter().zip(0..) {
            let socket = scheme::create(&name, handles.insert(Handle::Root))?;
            poller.add(scheme::handle(&socket), key, Interest::Edge)?;
            schemes.push(Scheme {
                name,
                socket,
                state: SchemeState::new(),
                responses: VecDeque::new(),
            });
        }
        let ((ticker, wanted_ticks), for_ticks) = (mpsc::channel(), this.clone());
        thread::Builder::new().spawn(move || {
            for () in wanted_ticks {
                thread::sleep(TICK);
                for_ticks.send(Order::Tick);
            }
        })?;
        Ok(Self {
            owner,
            supervisor,
            this,
            poller,
            schemes,
            handles,
            disks: BTreeMap::new(),
            seats: Seats::default(),
            router: None,
            backend: None,
            barred: Some(Vec::new()),
            plain: Plain::new(),
            openings: BTreeMap::new(),
            questions: Slab::new(),
            requests: Vec::with_capacity(BATCH),
            ticker,
            tick_is_coming: false,
        })
    }

    fn run(mut self, orders: &mpsc::Receiver<Order>) {
        let (mut ready, mut turns_without_a_look) = (Vec::new(), 0);
        loop {
            let is_awaited = self.plain.has_commands_in_flight();
            let may_sleep = self.backend.as_mut().is_none_or(|it| it.prepare_to_sleep(is_awaited));
            turns_without_a_look += 1;
            if may_sleep || turns_without_a_look == LOOK_EVERY {
                turns_without_a_look = 0;
                if let Err(error) =
                    self.poller.wait(&mut ready, (!may_sleep).then_some(Duration::ZERO))
                {
                    log::error!("the schemes cannot wait for calls: {error}");
                    thread::sleep(TICK);
                }
            }
            self.backend.iter_mut().for_each(Backend::awake);
            self.take_answers();
            let mut has_orders = false;
            for event in ready.drain(..) {
                match event.key {
                    ORDERS => has_orders = true,
                    ROUTER => self.hear_router(),
                    ANSWERS => {}
                    scheme => self.take_calls(scheme.try_into().expect("a scheme's index")),
                }
            }
            // These come last, because a new router makes an event of the old one's link stale.
            while has_orders && let Ok(order) = orders.try_recv() {
                match order {
                    Order::Stop(stopped) => return self.stop(stopped),
                    order => {
                        self.obey(order).unwrap_or_else(|error| log::error!("the schemes: {error}"))
                    }
                }
            }
            self.advance();
            self.respond();
        }
    }

    fn take_answers(&mut self) {
        while let Some(backend) = &mut self.backend
            && let Some((tag, status)) = backend.pop()
        {
            self.plain.complete(tag, status, &backend.pool);
        }
    }

    fn hear_router(&mut self) {
        match self.router.as_ref().map(|link| link.receive()) {
            Some(Ok((message, _))) => self.seats.hear(message),
            _ => self.lose_router(),
        }
    }

    fn lose_router(&mut self) {
        self.router.take().iter().for_each(|link| self.poller.remove(link));
        self.seats.lose_router();
        if self.owner != Owner::Drive {
            self.lose_backend();
        }
    }

    fn lose_backend(&mut self) {
        self.take_answers();
        self.backend.take().iter().for_each(|backend| self.poller.remove(&backend.heard));
        self.plain.forget_commands();
    }

    fn set_backend(&mut self, backend: Backend) -> io::Result<()> {
        assert!(backend.pool.len() >= plain::POOL_BYTES);
        self.poller.add(&backend.heard, ANSWERS, Interest::Bell)?;
        self.backend = Some(backend);
        Ok(())
    }

    fn obey(&mut self, order: Order) -> io::Result<()> {
        match order {
            Order::AddDisk(number, disk) => drop(self.disks.insert(number, disk)),
            Order::RemoveDisk(number) => {
                self.disks.remove(&number);
                self.seats.remove_disk(Some(number));
            }
            // On failure the link is dropped, which ends that router.
            Order::Router { generation, link, ring } => {
                self.lose_router();
                if self.owner != Owner::Drive {
                    self.set_backend(Backend::map(generation, ring)?)?;
                }
                link.never_time_out()?;
                let link = Arc::new(link);
                self.poller.add(&link, ROUTER, Interest::Level)?;
                self.router = Some(link.clone());
                self.seats.meet_router(link).inspect_err(|_| self.lose_router())?;
            }
            Order::Driver { generation, ring, barred } => {
                self.lose_backend();
                self.barred = None;
                self.set_backend(Backend::map(generation, ring)?)?;
                self.barred = Some(barred);
            }
            Order::DriverFailed => {
                self.lose_backend();
                self.barred = None;
            }
            Order::Answer(question, answer) => self.answer_question(question, answer),
            Order::Tick => {
                self.tick_is_coming = false;
                if let Some(backend) = &mut self.backend
                    && self.plain.has_commands_in_flight()
                    && backend.tick()
                {
                    self.supervisor.backend_hangs(backend.generation);
                }
            }
            Order::Stop(_) => unreachable!("it ends the loop"),
        }
        Ok(())
    }

    /// Starts every step of a plain call that can start.
    fn advance(&mut self) {
        let pool = self.backend.as_ref().map(|backend| backend.pool.clone());
        let route = |target: &Target| {
            let export = match (self.seats.standing(target.seat), self.owner) {
                (Standing::Gone, _) => None,
                // Its claim stands while the router is away, as nobody else can get one then.
                (_, Owner::Drive) => {
                    (self.disks.get(&target.disk).map(|disk| disk.export)).filter(|export| {
                        self.barred.as_ref().is_some_and(|barred| !barred.contains(export))
                    })
                }
                (Standing::Joined, _) => target.seat.try_into().ok(),
                (Standing::New | Standing::Rejoining, _) => return Route::Wait,
            };
            export.map_or(Route::Fail, |export| {
                pool.as_ref().map_or(Route::Wait, |it| Route::Export(export, it))
            })
        };
        self.plain
            .advance(route, |command| self.backend.as_mut().is_some_and(|it| it.push(command)));
        self.backend.iter_mut().for_each(Backend::publish);
        self.plain.given_up.drain(..).for_each(|tag| self.seats.give_up(tag));
        if !self.tick_is_coming && self.plain.has_commands_in_flight() {
            self.tick_is_coming = self.ticker.send(()).is_ok();
        }
    }

    fn respond(&mut self) {
        self.answer_openings();
        self.answer_plain_calls();
        for Scheme { socket, responses, .. } in &mut self.schemes {
            while !responses.is_empty() {
                // The kernel stops at one that it cannot take, whose caller is gone.
                if socket.write_responses(responses, SignalBehavior::Restart).is_err() {
                    responses.pop_front();
                }
            }
        }
    }

    /// A call that is still queued when its socket closes never returns, so the queues are emptied
    /// at the last moment.
    fn stop(mut self, stopped: mpsc::Sender<()>) {
        for Scheme { name, .. } in &self.schemes {
            scheme::remove(name)
                .unwrap_or_else(|error| log::warn!("/scheme/{name} stays: {error}"));
        }
        self.lose_router();
        self.lose_backend();
        self.disks.clear();
        self.seats.remove_disk(None);
        // A caller whose call has just failed often makes another at once.
        for pause in [TICK / 50, Duration::ZERO] {
            (0..self.schemes.len()).for_each(|index| self.take_calls(index));
            for question in self.questions.iter().map(|it| it.0).collect::<Vec<_>>() {
                self.answer_question(question, Err("the stack is stopping".into()));
            }
            self.advance();
            self.respond();
            thread::sleep(pause);
        }
        drop((self, stopped));
    }
}
