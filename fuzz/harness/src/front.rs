//! A front end on a socket of its own, driven turn by turn, with nothing behind it.

use std::cell::Cell;
use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::Duration;

use rustix::net::{
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketFlags, accept_with, sendmsg,
};
use tempfile::TempDir;
use vblk_front::{ARRIVAL, Disk, FrontEnd, Key, Port, Request};
use vblk_os::{Interest, Poller, Slice};
use vblk_ring::{Op, Status};

use crate::input::Input;

pub const SIZE: u64 = 1 << 32;
/// Far more than any input here needs.
const MAX_TURNS: usize = 10_000;

/// Sends a VMM's message, with up to 33 handles.
pub fn send(socket: &UnixStream, header: &[u8], body: &[u8], handles: &[BorrowedFd]) {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(33))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    assert!(handles.is_empty() || control.push(SendAncillaryMessage::ScmRights(handles)));
    // It fails once the front end has hung up.
    let _ = sendmsg(socket, &[header, body].map(IoSlice::new), &mut control, SendFlags::NOSIGNAL);
}

pub struct Below {
    poller: Poller,
    listener: OwnedFd,
    accepted: Cell<u64>,
    /// What this front end must never let through.
    check: fn(&Request),
    pub in_flight: Vec<(Request, Vec<Slice>)>,
    pub submitted: usize,
}

impl Below {
    fn watch_listener(&self) {
        rustix::io::ioctl_fionbio(&self.listener, true).unwrap();
        self.poller.add(&self.listener, ARRIVAL.into(), Interest::Edge).unwrap();
    }
}

impl Port for Below {
    fn submit(&mut self, request: Request, data: &mut Vec<Slice>) {
        let len: u64 = data.iter().map(|slice| slice.len() as u64).sum();
        assert_eq!(len, if request.op.has_data() { request.len } else { 0 });
        assert!(self.in_flight.iter().all(|(other, _)| other.token != request.token));
        (self.check)(&request);
        // Faults if a buffer is not backed by memory.
        data.iter().for_each(|slice| _ = std::hint::black_box(slice.load::<u8>(slice.len() - 1)));
        self.submitted += 1;
        self.in_flight.push((request, std::mem::take(data)));
    }

    fn accept(&self) -> Option<(Key, OwnedFd)> {
        let socket = accept_with(&self.listener, SocketFlags::NONBLOCK).ok()?;
        self.accepted.set(self.accepted.get() + 1);
        Some((Key::of_connection(self.accepted.get()), socket))
    }

    fn poller(&self) -> &Poller {
        &self.poller
    }

    fn key(&self, id: u32) -> u64 {
        id.into()
    }
}

pub struct Rig<F> {
    pub below: Below,
    front: F,
    directory: TempDir,
}

impl<F: FrontEnd> Rig<F> {
    pub fn new(
        input: &mut Input,
        check: fn(&Request),
        make: impl FnOnce(OwnedFd, Disk, &mut dyn Port) -> io::Result<F>,
    ) -> Self {
        let disk = Disk {
            name: "web".into(),
            size: SIZE,
            block_size: input.pick(&[512, 4096]),
            granularity: 64 << 10,
            read_only: input.one_in(8),
            unmaps: true,
            serial: "serial".into(),
            uuid: 1,
            queues: 4,
            zero_copy: input.one_in(2),
        };
        let directory = TempDir::new().unwrap();
        let listener = UnixListener::bind(directory.path().join("s")).unwrap();
        let poller = Poller::new().unwrap();
        let mut below = Below {
            poller,
            listener: listener.into(),
            accepted: Cell::new(0),
            check,
            in_flight: Vec::new(),
            submitted: 0,
        };
        let unused = UnixListener::bind(directory.path().join("unused")).unwrap();
        below.watch_listener();
        Self { front: make(unused.into(), disk, &mut below).unwrap(), below, directory }
    }

    /// Takes its clients from `listener` instead of its own socket.
    pub fn listen(&mut self, listener: OwnedFd) {
        self.below.listener = listener;
        self.below.watch_listener();
    }

    pub fn connect(&mut self) -> UnixStream {
        let socket = UnixStream::connect(self.directory.path().join("s")).unwrap();
        socket.set_nonblocking(true).unwrap();
        self.settle();
        socket
    }

    /// Takes turns until a worker would sleep.
    pub fn settle(&mut self) {
        let (mut ready, mut sleeps) = (Vec::new(), false);
        for _ in 0..MAX_TURNS {
            self.below.poller.wait(&mut ready, Some(Duration::ZERO)).unwrap();
            if sleeps && ready.is_empty() {
                return;
            }
            self.front.awake();
            for &ready in &ready {
                self.front.event(ready.key.try_into().unwrap(), ready, &mut self.below);
            }
            let worked = self.front.poll(&mut self.below);
            self.front.publish(&mut self.below);
            sleeps = !worked && self.front.prepare_to_sleep();
        }
        panic!("it never sleeps");
    }

    pub fn complete_one(&mut self, input: &mut Input) {
        if !self.below.in_flight.is_empty() {
            let which = input.below(self.below.in_flight.len());
            let (Request { token, op, offset, len, .. }, _) = self.below.in_flight.remove(which);
            let status = input.pick(&[Status::Ok, Status::Ok, Status::Io, Status::NoSpace]);
            let hole = (op == Op::Holes).then(|| offset + len / 4..offset + len / 2);
            self.front.complete(token, status, hole.as_slice());
        }
    }

    /// Completes what is in flight, and what that lets in.
    pub fn drain(&mut self) {
        for _ in 0..MAX_TURNS {
            self.settle();
            if self.below.in_flight.is_empty() {
                return;
            }
            for (request, _) in self.below.in_flight.drain(..) {
                self.front.complete(request.token, Status::Ok, &[]);
            }
        }
        panic!("its requests never end");
    }
}
