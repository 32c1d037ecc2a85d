//! A stand-in for a router worker: a RAM disk that completes requests in a seeded, random order.
//!
//! It sleeps whenever the front end lets it, so a lost wake-up shows as a test that times out.

use std::cell::RefCell;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use vblk_front::{ARRIVAL, Client, Disk, FrontEnd, Inherited, Key, Port, Request, Writers};
use vblk_os::{Doorbell, Interest, Poller, Ready, Slice, shm};
use vblk_ring::{Op, Status};

use crate::keeper::Keeper;

pub const PATIENCE: Duration = Duration::from_secs(20);
pub const SIZE: u64 = 2 << 30;
const ORDERS: u64 = u64::MAX;

pub fn disk() -> Disk {
    Disk {
        name: "web".into(),
        size: SIZE,
        block_size: 512,
        granularity: 64 << 10,
        read_only: false,
        serial: "serial-7".into(),
        uuid: 1,
        queues: 256,
        zero_copy: false,
        unmaps: true,
    }
}

/// Sparse, and independent of any worker, so that it outlives a killed one.
pub fn medium() -> File {
    shm::create("medium", SIZE.try_into().unwrap()).unwrap().into()
}

pub fn noise(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

pub fn eventually(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "timed out");
        thread::sleep(Duration::from_micros(200));
    }
}

pub struct Below {
    poller: Poller,
    medium: Slice,
    in_flight: Vec<(Request, Vec<Slice>)>,
    /// Every request so far.
    pub seen: Vec<Request>,
    /// Says which requests are not to complete yet.
    pub holds: fn(&Request) -> bool,
    /// Those requests wait for space, so they end when the front end abandons them.
    pub takes_back_held: bool,
    /// Shared, unless a test says otherwise.
    pub writers: Writers,
    pub status: Status,
    pub holes: Vec<Range<u64>>,
    /// Keeps the worker from sleeping.
    pub spins: bool,
    /// The front end's, after the last turn.
    pub deadline: Option<Instant>,
    turns: u64,
    keeper: Keeper,
    inherited: RefCell<Inherited>,
    is_killed: bool,
}

impl Port for Below {
    fn submit(&mut self, request: Request, data: &mut Vec<Slice>) {
        let len: u64 = data.iter().map(|slice| slice.len() as u64).sum();
        assert_eq!(len, if request.op.has_data() { request.len } else { 0 });
        assert!(self.in_flight.iter().all(|(other, _)| other.token != request.token));
        self.seen.push(request);
        self.in_flight.push((request, std::mem::take(data)));
    }

    fn writers(&self, _: Option<usize>) -> Writers {
        self.writers.clone()
    }

    fn accept(&self) -> Option<(Key, OwnedFd)> {
        self.keeper.accept()
    }

    fn introduce(&self, key: Key, client: &Client) {
        self.keeper.introduce(key, client);
    }

    fn inherit(&self) -> Inherited {
        self.inherited.take()
    }

    fn keep_noted(&self, key: Key, note: &[u8], handles: &[BorrowedFd]) -> io::Result<()> {
        self.keeper.keep(key, note, handles);
        Ok(())
    }

    fn release(&self, key: Key) {
        self.keeper.release(key);
    }

    fn poller(&self) -> &Poller {
        &self.poller
    }

    fn key(&self, id: u32) -> u64 {
        id.into()
    }
}

impl Below {
    fn carry_out(&self, request: &Request, data: &[Slice]) -> Result<(), Status> {
        self.status.result()?;
        let size = |bytes| usize::try_from(bytes).unwrap();
        let aligned = (request.offset | request.len).is_multiple_of(512);
        let range = self.medium.get(size(request.offset), size(request.len)).filter(|_| aligned);
        let range = range.ok_or(Status::Invalid)?;
        let mut at = 0;
        for slice in data {
            match request.op {
                Op::Read => slice.copy_from(0, &range.slice(at, slice.len())),
                _ => range.copy_from(at, slice),
            }
            at += slice.len();
        }
        if matches!(request.op, Op::Zero | Op::Unmap) {
            range.zero();
        }
        Ok(())
    }

    /// Completes about half of what it may, and returns whether there was any.
    fn complete_some(&mut self, front: &mut dyn FrontEnd, rng: &mut fastrand::Rng) -> bool {
        let mut any = false;
        rng.shuffle(&mut self.in_flight);
        for at in (0..self.in_flight.len()).rev() {
            let due = !(self.holds)(&self.in_flight[at].0);
            any |= due;
            if due && rng.bool() {
                let (request, data) = self.in_flight.swap_remove(at);
                front.complete(request.token, self.carry_out(&request, &data).into(), &self.holes);
            } else if !due && self.takes_back_held && front.is_abandoned(self.in_flight[at].0.token)
            {
                front.complete(self.in_flight.swap_remove(at).0.token, Status::NoSpace, &[]);
                any = true;
            }
        }
        any
    }

    fn run(&mut self, front: &mut dyn FrontEnd, orders: &Receiver<Order>) {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut ready = vec![Ready { key: ARRIVAL.into(), closed: false }];
        loop {
            match orders.try_recv() {
                Ok(order) => order(self),
                Err(TryRecvError::Empty) => {}
                Err(TryRecvError::Disconnected) => return,
            }
            if self.is_killed {
                return;
            }
            self.turns += 1;
            for &ready in ready.iter().filter(|ready: &&Ready| ready.key != ORDERS) {
                front.event(ready.key.try_into().unwrap(), ready, self);
            }
            let worked = front.poll(self) | self.complete_some(front, &mut rng);
            front.publish(self);
            let tries_to_sleep = !worked && !self.spins;
            let sleeps = tries_to_sleep && front.prepare_to_sleep();
            self.deadline = front.deadline();
            let left = self.deadline.map(|it| it.saturating_duration_since(Instant::now()));
            self.poller.wait(&mut ready, if sleeps { left } else { Some(Duration::ZERO) }).unwrap();
            if tries_to_sleep {
                front.awake();
            }
        }
    }
}

type Order = Box<dyn FnOnce(&mut Below) + Send>;

type Opened = io::Result<Box<dyn FrontEnd>>;
type Open = Arc<dyn Fn(&mut dyn Port) -> Opened + Send + Sync>;

/// Dropping it closes the front end. What is in flight then never completes.
pub struct Worker {
    medium: File,
    keeper: Keeper,
    open: Option<Open>,
    is_shared: bool,
    orders: Option<Sender<Order>>,
    bell: Arc<Doorbell>,
    thread: Option<JoinHandle<()>>,
}

#[allow(dead_code)]
impl Worker {
    fn new(medium: &File, keeper: Keeper, open: Option<Open>) -> Self {
        let medium = medium.try_clone().unwrap();
        let bell = Arc::new(Doorbell::pair().unwrap().1);
        Self { medium, keeper, open, is_shared: true, orders: None, bell, thread: None }
    }

    pub fn start<F: FrontEnd + 'static>(
        medium: &File,
        make: impl FnOnce(&mut dyn Port) -> io::Result<F> + Send + 'static,
    ) -> Self {
        let mut worker = Self::new(medium, Keeper::default(), None);
        worker.spawn(|port| Ok(Box::new(make(port)?)));
        worker
    }

    /// Serves the clients of `listener`. Each successor is opened with `open` too.
    pub fn listen<F: FrontEnd + 'static>(
        medium: &File,
        listener: OwnedFd,
        open: impl Fn(&mut dyn Port) -> io::Result<F> + Send + Sync + 'static,
    ) -> Self {
        let open: Open = Arc::new(move |port| Ok(Box::new(open(port)?)));
        let mut worker = Self::new(medium, Keeper::new(listener), Some(open));
        worker.revive();
        worker
    }

    fn spawn(&mut self, open: impl FnOnce(&mut dyn Port) -> Opened + Send + 'static) {
        let medium = self.medium.try_clone().unwrap();
        let (orders, inbox) = mpsc::channel();
        let (bell, keeper, is_shared) = (self.bell.clone(), self.keeper.clone(), self.is_shared);
        self.orders = Some(orders);
        self.thread = Some(thread::spawn(move || {
            let poller = Poller::new().unwrap();
            poller.add(&bell, ORDERS, Interest::Edge).unwrap();
            keeper.watch_listener(&poller, ARRIVAL.into());
            let writers = Writers::new(keeper.clone());
            writers.set_shared(is_shared);
            let mut below = Below {
                poller,
                medium: shm::map(medium).unwrap(),
                in_flight: Vec::new(),
                seen: Vec::new(),
                holds: |_| false,
                takes_back_held: false,
                inherited: RefCell::new(keeper.bequeath(&writers)),
                writers,
                status: Status::Ok,
                holes: Vec::new(),
                spins: false,
                deadline: None,
                turns: 0,
                keeper,
                is_killed: false,
            };
            let mut front = open(&mut below).unwrap();
            for ignored in below.inherit().clients {
                below.hang_up(ignored.accepted.key, ignored.accepted.socket.as_fd());
            }
            below.run(front.as_mut(), &inbox);
            if !below.is_killed {
                front.close(&mut below);
            }
        }));
    }

    /// Ends the worker between two turns, and tells neither the front end nor its clients.
    pub fn kill(&mut self) {
        self.is_shared = self.with(|below| {
            below.is_killed = true;
            below.writers.is_shared()
        });
        self.thread.take().unwrap().join().unwrap();
    }

    /// Opens a successor to the front end, with what the keeper holds.
    pub fn revive(&mut self) {
        let open = self.open.clone().unwrap();
        self.spawn(move |port| open(port));
    }

    pub fn take_over(&mut self) {
        self.kill();
        self.revive();
    }

    /// How many connections and deposits the keeper holds.
    pub fn kept(&self) -> usize {
        self.keeper.count()
    }

    pub fn with<T: Send + 'static>(&self, f: impl FnOnce(&mut Below) -> T + Send + 'static) -> T {
        let (answer, result) = mpsc::channel();
        let order: Order = Box::new(move |below| answer.send(f(below)).unwrap());
        self.orders.as_ref().unwrap().send(order).unwrap();
        self.bell.ring();
        result.recv_timeout(PATIENCE).expect("the worker is blocked or dead")
    }

    pub fn hold(&self, holds: fn(&Request) -> bool) {
        self.with(move |below| below.holds = holds);
    }

    pub fn seen(&self) -> Vec<Request> {
        self.with(|below| below.seen.clone())
    }

    pub fn wait_for_requests(&self, count: usize) {
        eventually(|| self.with(|below| below.seen.len()) >= count);
    }

    /// Waits until the worker has done all that it can, and sleeps.
    pub fn settle(&self) {
        eventually(|| {
            let before = self.with(|below| below.turns);
            thread::sleep(Duration::from_millis(5));
            self.with(|below| below.turns) - before <= 2
        });
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.orders = None;
        self.bell.ring();
        let survived = self.thread.take().is_none_or(|thread| thread.join().is_ok());
        assert!(survived || thread::panicking());
    }
}
