//! A front end in a process that kills itself at a random instruction, over and over.
//!
//! The test's process plays the keeper. It runs its own executable for each router, which finds its
//! link to the keeper on its standard input.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::env;
use std::io::{self, stdin};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{self, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use tempfile::TempDir;
use vblk_front::{Accepted, Client, Deposit, ForVmm, Inherited, Key, Port, Request, Survivor};
use vblk_os::{Interest, Link, Poller, Slice, shm};
use vblk_ring::{Op, Status};
use vblk_testkit::{Signal, die_after};

use crate::worker;

/// Holds the seed of a router's process.
const SEED: &str = "VBLK_MORTAL_SEED";
/// The poller's key for the listener and the link.
const KEEPER: u64 = u64::MAX;

/// A key and its note, or no note for a key that is released. Handles come with it.
type Message = (Key, Option<Vec<u8>>);

pub struct Mortal {
    directory: TempDir,
    deaths: Arc<AtomicU64>,
    is_over: Arc<AtomicBool>,
    keeper: Option<JoinHandle<()>>,
}

impl Mortal {
    /// Must come first in its test. In a router's process it does not return.
    pub fn start(kind: ForVmm) -> Self {
        if let Ok(seed) = env::var(SEED) {
            run_router(kind, seed.parse().unwrap());
        }
        let (directory, test) = (TempDir::new().unwrap(), thread::current());
        let listener = UnixListener::bind(directory.path().join("s")).unwrap();
        listener.set_nonblocking(true).unwrap();
        let (deaths, is_over) = (Arc::<AtomicU64>::default(), Arc::<AtomicBool>::default());
        let (count, stop) = (deaths.clone(), is_over.clone());
        let keeper = thread::spawn(move || {
            let (medium, mut held) = (worker::medium(), BTreeMap::new());
            while !stop.load(Relaxed) {
                let seed = count.fetch_add(1, Relaxed);
                if let Ok((socket, _)) = listener.accept() {
                    socket.set_nonblocking(true).unwrap();
                    let deposit = Deposit { note: Vec::new(), handles: vec![socket.into()] };
                    // It replaces the last client, which has left.
                    held = BTreeMap::from([(Key::of_connection(seed + 1), deposit)]);
                }
                keep(test.name().unwrap(), seed, [medium.as_fd(), listener.as_fd()], &mut held);
            }
        });
        Self { directory, deaths, is_over, keeper: Some(keeper) }
    }

    pub fn path(&self) -> PathBuf {
        self.directory.path().join("s")
    }

    pub fn deaths(&self) -> u64 {
        self.deaths.load(Relaxed)
    }
}

impl Drop for Mortal {
    fn drop(&mut self) {
        self.is_over.store(true, Relaxed);
        let keeper = self.keeper.take().unwrap();
        worker::eventually(|| {
            // It ends a router that sleeps.
            let _ = UnixStream::connect(self.path());
            keeper.is_finished()
        });
        assert!(keeper.join().is_ok() || thread::panicking());
    }
}

/// Starts a router with what is `held`, and keeps that up to date until the router dies.
fn keep(test: &str, seed: u64, handles: [BorrowedFd; 2], held: &mut BTreeMap<Key, Deposit>) {
    let (link, theirs) = Link::pair().unwrap();
    let mut router = Command::new(env::current_exe().unwrap())
        .args([test, "--exact", "--nocapture"])
        .env(SEED, seed.to_string())
        .stdin(theirs)
        .stdout(Stdio::null())
        .spawn()
        .unwrap();
    link.send(&held.len(), &handles).unwrap();
    for (key, Deposit { note, handles }) in held.iter() {
        link.send(&(key, note), &handles.iter().map(AsFd::as_fd).collect::<Vec<_>>()).unwrap();
    }
    while let Ok(((key, note), handles)) = link.receive::<Message>() {
        match note {
            Some(note) => drop(held.insert(key, Deposit { note, handles })),
            None => held.retain(|other, _| *other != key && other.split().0 != key),
        }
    }
    let status = router.wait().unwrap();
    assert!(status.success() || status.signal() == Some(Signal::KILL.as_raw()), "{status}");
}

struct Router {
    link: Link,
    poller: Poller,
    inherited: RefCell<Inherited>,
    in_flight: Vec<(Request, Vec<Slice>)>,
}

impl Port for Router {
    fn submit(&mut self, request: Request, data: &mut Vec<Slice>) {
        self.in_flight.push((request, std::mem::take(data)));
    }

    fn inherit(&self) -> Inherited {
        self.inherited.take()
    }

    fn keep_noted(&self, key: Key, note: &[u8], handles: &[BorrowedFd]) -> io::Result<()> {
        self.link.send(&(key, Some(note)), handles)
    }

    fn release(&self, key: Key) {
        self.link.send(&(key, None::<Vec<u8>>), &[]).unwrap();
    }

    fn poller(&self) -> &Poller {
        &self.poller
    }

    fn key(&self, id: u32) -> u64 {
        id.into()
    }
}

impl Router {
    fn receive_inheritance(&self, count: usize) {
        let clients = &mut self.inherited.borrow_mut().clients;
        for _ in 0..count {
            let ((key, note), mut handles): ((Key, _), Vec<OwnedFd>) = self.link.receive().unwrap();
            if let (_, part @ 1..) = key.split() {
                clients[0].deposits.insert(part, Deposit { note, handles });
                continue;
            }
            let (socket, client) = (handles.remove(0), Client::Process(0));
            let ticket = self.join(key, client.clone(), "test", &socket).ok();
            let accepted = Accepted { key, socket, client };
            clients.push(Survivor { accepted, ticket, deposits: BTreeMap::new() });
        }
    }
}

fn carry_out(request: &Request, data: &[Slice], medium: &Slice) {
    let mut at = request.offset.try_into().unwrap();
    if matches!(request.op, Op::Zero | Op::Unmap) {
        medium.slice(at, request.len.try_into().unwrap()).zero();
    }
    for slice in data {
        match request.op {
            Op::Read => slice.copy_from(0, &medium.slice(at, slice.len())),
            _ => medium.copy_from(at, slice),
        }
        at += slice.len();
    }
}

fn run_router(kind: ForVmm, seed: u64) -> ! {
    let link = Link::adopt(stdin().as_fd().try_clone_to_owned().unwrap()).unwrap();
    let (count, handles) = link.receive().unwrap();
    let (medium, listener) = (shm::map(&handles[0]).unwrap(), &handles[1]);
    let (inherited, in_flight) = Default::default();
    let mut router = Router { link, poller: Poller::new().unwrap(), inherited, in_flight };
    router.receive_inheritance(count);
    router.poller.add(listener, KEEPER, Interest::Level).unwrap();
    router.poller.add(&router.link, KEEPER, Interest::Level).unwrap();
    let mut front = kind.open(worker::disk(), &mut router).unwrap();

    // The clock starts before one of the first few calls, so the takeover itself is hit too. Steps
    // that take nanoseconds are reached by the shortest delays.
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut calls_left = rng.u32(..24);
    let longest = 1 << rng.u32(11..19);
    let delay = Duration::from_nanos(rng.u64(1..longest));
    let mut before_a_call = || {
        if calls_left == 0 {
            die_after(delay);
        }
        calls_left = calls_left.wrapping_sub(1);
    };
    let mut ready = Vec::new();
    loop {
        before_a_call();
        let worked = front.poll(&mut router) || !router.in_flight.is_empty();
        for (request, data) in router.in_flight.extract_if(.., |_| rng.bool()) {
            carry_out(&request, &data, &medium);
            front.complete(request.token, Status::Ok, &[]);
        }
        before_a_call();
        front.publish(&mut router);
        let sleeps = !worked && front.prepare_to_sleep();
        router.poller.wait(&mut ready, (!sleeps).then_some(Duration::ZERO)).unwrap();
        front.awake();
        for ready in &ready {
            // Only the keeper accepts, and only between two routers.
            let Ok(id) = ready.key.try_into() else { process::exit(0) };
            front.event(id, *ready, &mut router);
        }
    }
}
