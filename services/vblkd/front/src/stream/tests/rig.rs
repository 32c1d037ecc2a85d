//! A worker, a keeper, a RAM disk and the clients' sockets, all on one thread.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::os::unix::net::UnixStream;
use std::panic::{self, AssertUnwindSafe};
use std::time::{Duration, Instant};

use vblk_os::{Poller, Ready, Slice, socket};
use vblk_ring::{Op, Status};

use super::Killed;
use super::scripts::Script;
use crate::{
    ARRIVAL, Accepted, Client, Deposit, Disk, FrontEnd, Inherited, Key, Port, Request, Survivor,
    Ticket, Writers,
};

const SIZE: usize = 4 << 20;
const PATIENCE: Duration = Duration::from_secs(60);

/// What the keeper has of a connection.
struct Held {
    socket: OwnedFd,
    client: Option<Client>,
    memory: Option<File>,
    has_joined: bool,
}

struct Below {
    poller: Poller,
    held: RefCell<BTreeMap<Key, Held>>,
    in_flight: Vec<(Request, Vec<Slice>)>,
}

impl Port for Below {
    fn submit(&mut self, request: Request, data: &mut Vec<Slice>) {
        let len: u64 = data.iter().map(|slice| slice.len() as u64).sum();
        assert_eq!(len, if request.op.has_data() { request.len } else { 0 });
        self.in_flight.push((request, std::mem::take(data)));
    }

    fn accept(&self) -> Option<(Key, OwnedFd)> {
        let held = self.held.borrow();
        let (key, new) = held.iter().find(|(_, it)| it.client.is_none())?;
        Some((*key, new.socket.try_clone().unwrap()))
    }

    fn introduce(&self, key: Key, client: &Client) {
        self.held.borrow_mut().get_mut(&key).unwrap().client = Some(client.clone());
    }

    fn inherit(&self) -> Inherited {
        let survivor = |(key, held): (&Key, &Held)| {
            let (client, socket) = (held.client.clone()?, held.socket.try_clone().unwrap());
            let join = || Writers::default().join_kept(*key, client.clone(), "", &socket).unwrap();
            let ticket = held.has_joined.then(join).inspect(|ticket| drop(ticket.claim()));
            let handles = held.memory.iter().map(|it| vec![it.try_clone().unwrap().into()]);
            let deposits = handles.map(|handles| (1, Deposit { note: Vec::new(), handles }));
            let accepted = Accepted { key: *key, socket, client };
            Some(Survivor { accepted, ticket, deposits: deposits.collect() })
        };
        let clients = self.held.borrow().iter().filter_map(survivor).collect();
        Inherited { clients, ..Inherited::default() }
    }

    fn keep_noted(&self, key: Key, _: &[u8], handles: &[BorrowedFd]) -> io::Result<()> {
        let memory = handles[0].try_clone_to_owned()?.into();
        self.held.borrow_mut().get_mut(&key.part(0)).unwrap().memory = Some(memory);
        Ok(())
    }

    fn release(&self, key: Key) {
        self.held.borrow_mut().remove(&key);
    }

    fn join(&self, key: Key, client: Client, name: &str, socket: &OwnedFd) -> io::Result<Ticket> {
        self.held.borrow_mut().get_mut(&key).unwrap().has_joined = true;
        Writers::default().join_kept(key, client, name, socket)
    }

    fn poller(&self) -> &Poller {
        &self.poller
    }

    fn key(&self, id: u32) -> u64 {
        id.into()
    }
}

pub struct Rig<'a> {
    script: &'a Script,
    below: Below,
    front: Option<Box<dyn FrontEnd>>,
    medium: Slice,
    /// The clients' ends.
    sockets: Vec<File>,
    pub kills: usize,
    /// If set, a kill also damages the kept memory, and after that no reply is waited for.
    pub damage: Option<fastrand::Rng>,
}

fn disk() -> Disk {
    Disk {
        name: "web".into(),
        size: SIZE as u64,
        block_size: 512,
        granularity: 64 << 10,
        read_only: false,
        unmaps: true,
        serial: "serial".into(),
        uuid: 1,
        queues: 4,
        zero_copy: false,
    }
}

impl<'a> Rig<'a> {
    pub fn new(script: &'a Script) -> Self {
        let poller = Poller::new().unwrap();
        Self {
            script,
            below: Below { poller, held: RefCell::default(), in_flight: Vec::new() },
            front: None,
            medium: Slice::anonymous(SIZE).unwrap(),
            sockets: Vec::new(),
            kills: 0,
            damage: None,
        }
    }

    /// Returns the new connection's number.
    pub fn connect(&mut self) -> usize {
        let (ours, theirs): (OwnedFd, OwnedFd) = if self.script.is_tcp {
            let listener = TcpListener::bind("127.0.0.1:0").unwrap();
            let theirs = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
            theirs.set_nodelay(true).unwrap();
            // Or closed connections use up the ports.
            rustix::net::sockopt::set_socket_linger(&theirs, Some(Duration::ZERO)).unwrap();
            let ours = listener.accept().unwrap().0;
            rustix::net::sockopt::set_socket_linger(&ours, Some(Duration::ZERO)).unwrap();
            rustix::net::sockopt::set_socket_send_buffer_size(&ours, 128 << 10).unwrap();
            (ours.into(), theirs.into())
        } else {
            UnixStream::pair().map(|(ours, theirs)| (ours.into(), theirs.into())).unwrap()
        };
        [&ours, &theirs].into_iter().for_each(|it| socket::set_nonblocking(it).unwrap());
        self.sockets.push(theirs.into());
        let held = Held { socket: ours, client: None, memory: None, has_joined: false };
        self.below.held.borrow_mut().insert(Key::of_connection(self.sockets.len() as u64), held);
        self.sockets.len() - 1
    }

    /// Sends `bytes`, and returns what comes until there are `len` bytes and the worker is idle.
    pub fn exchange(&mut self, connection: usize, mut bytes: &[u8], len: usize) -> Vec<u8> {
        let (start, mut heard) = (Instant::now(), Vec::new());
        loop {
            let sent = (&self.sockets[connection]).write(bytes).unwrap_or(0);
            bytes = &bytes[sent..];
            let worked = self.turn();
            let before = heard.len();
            let result = (&self.sockets[connection]).read_to_end(&mut heard);
            let is_idle = !worked && sent == 0 && heard.len() == before;
            if self.damage.is_some() && self.kills > 0 {
                if is_idle {
                    heard.resize(len, 0);
                    return heard;
                }
            } else if is_idle && bytes.is_empty() && heard.len() >= len {
                assert_eq!(heard.len(), len);
                return heard;
            } else {
                assert_eq!(result.map_err(|error| error.kind()), Err(ErrorKind::WouldBlock));
            }
            assert!(start.elapsed() < PATIENCE, "only {} of {len} bytes came", heard.len());
        }
    }

    /// Returns false if the worker would sleep.
    fn turn(&mut self) -> bool {
        let error = match panic::catch_unwind(AssertUnwindSafe(|| self.try_to_turn())) {
            Ok(worked) => return worked,
            Err(error) => error,
        };
        if !error.is::<Killed>() {
            panic::resume_unwind(error);
        }
        self.kills += 1;
        self.front = None;
        self.below.in_flight.clear();
        self.below.poller = Poller::new().unwrap();
        if let Some(rng) = &mut self.damage {
            let held = self.below.held.borrow();
            held.values().filter_map(|it| it.memory.as_ref()).for_each(|it| damage(it, rng));
        }
        true
    }

    fn try_to_turn(&mut self) -> bool {
        let (below, mut ready) = (&mut self.below, Vec::new());
        let front = self.front.get_or_insert_with(|| (self.script.open)(disk(), below));
        below.poller.wait(&mut ready, Some(Duration::ZERO)).unwrap();
        ready.extend(below.accept().map(|_| Ready { key: ARRIVAL.into(), closed: false }));
        for ready in &ready {
            front.event(ready.key.try_into().unwrap(), *ready, below);
        }
        let mut worked = front.poll(below);
        // In the order of their offsets, once all have come, so that a kill changes no order.
        below.in_flight.sort_by_key(|(request, _)| std::cmp::Reverse(request.offset));
        if !worked && let Some((request, data)) = below.in_flight.pop() {
            front.complete(request.token, carry_out(&self.medium, request, &data), &[]);
            worked = true;
        }
        front.publish(below);
        worked || !front.prepare_to_sleep()
    }

    pub fn has_hung_up(&self) -> bool {
        self.below.held.borrow().len() < self.sockets.len()
    }

    pub fn resident_bytes(&self) -> u64 {
        let held = self.below.held.borrow();
        let memories = held.values().filter_map(|it| it.memory.as_ref());
        memories.map(|memory| memory.metadata().unwrap().blocks() * 512).sum()
    }

    pub fn sleep_until_no_deadline(&mut self) {
        while let Some(deadline) = self.front.as_ref().unwrap().deadline() {
            std::thread::sleep(deadline.saturating_duration_since(Instant::now()));
            self.turn();
        }
    }
}

fn carry_out(medium: &Slice, request: Request, data: &[Slice]) -> Status {
    let [offset, len] = [request.offset, request.len].map(|it| it.try_into().unwrap());
    let Some(range) = medium.get(offset, len) else { return Status::Invalid };
    let mut at = 0;
    for slice in data {
        match request.op {
            Op::Read => slice.copy_from(0, &range.slice(at, slice.len())),
            _ => range.copy_from(at, slice),
        }
        at += slice.len();
    }
    Status::Ok
}

/// Changes a byte or two in words that are in use, among those that precede the buffers.
fn damage(memory: &File, rng: &mut fastrand::Rng) {
    let mut bytes = vec![0; 96 << 10];
    memory.read_exact_at(&mut bytes, 0).unwrap();
    let words = bytes.chunks(8).enumerate().filter(|(_, word)| *word != [0; 8]);
    let used: Vec<usize> = words.map(|(index, _)| index).collect();
    for _ in 0..rng.usize(1..=2) {
        // Half of the time, among the first words, which are the stream's own.
        let limit = if rng.bool() { used.len() } else { used.len().min(24) };
        let Some(word) = rng.choice(&used[..limit]) else { return };
        let value = if rng.bool() { rng.u8(..4) } else { rng.u8(..) };
        memory.write_all_at(&[value], (word * 8 + rng.usize(..8)) as u64).unwrap();
    }
}
