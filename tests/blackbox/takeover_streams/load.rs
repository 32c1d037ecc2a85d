//! A pipelined load of small and large requests, which checks every reply against a model.
//!
//! Each lane of the disk has one request in flight, and is written over and over. So each read has
//! exactly one right answer, and a write that is done again after its answer shows.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::mpsc::{self, Sender};
use std::thread::{self, JoinHandle};

use fastrand::Rng;
use rustix::net::sockopt::{self, Timeout};
use vblk_testkit::{DEADLINE, MIB, assert_same, wait_until};

const LANES: usize = 16;
const SECTOR: usize = 512;

/// A socket that is written from a thread of its own, so that sending never holds up reading.
pub struct Socket {
    reader: File,
    writer: Sender<Vec<u8>>,
}

impl Socket {
    pub fn new(socket: OwnedFd) -> Self {
        sockopt::set_socket_timeout(&socket, Timeout::Recv, Some(DEADLINE)).unwrap();
        // This fails on a Unix socket, which needs no such thing.
        let _ = sockopt::set_tcp_nodelay(&socket, true);
        let mut other = File::from(socket.try_clone().unwrap());
        let (writer, messages) = mpsc::channel::<Vec<u8>>();
        thread::spawn(move || messages.iter().try_for_each(|bytes| other.write_all(&bytes)));
        Self { reader: socket.into(), writer }
    }

    pub fn put(&self, bytes: Vec<u8>) {
        self.writer.send(bytes).expect("the connection has ended");
    }

    pub fn take(&mut self, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.reader.read_exact(&mut bytes).expect("the connection has ended");
        bytes
    }
}

/// A client of some protocol. It panics at an error, and at a reply that no request is owed.
pub trait Pipeline: Send + 'static {
    fn read(&mut self, id: u16, offset: usize, len: usize);
    fn write(&mut self, id: u16, offset: usize, data: &[u8]);
    /// The id of the next request to end, and the data if it is a read.
    fn next_reply(&mut self) -> (u16, Vec<u8>);
}

#[derive(Default)]
struct Shared {
    stop: AtomicBool,
    completed: AtomicU64,
}

pub struct Load {
    shared: Arc<Shared>,
    thread: JoinHandle<()>,
}

impl Load {
    /// The first 16 MiB of the disk must hold zeros.
    pub fn start(client: impl Pipeline, seed: u64) -> Self {
        let shared = Arc::<Shared>::default();
        let its = shared.clone();
        Self { shared, thread: thread::spawn(move || run(client, Rng::with_seed(seed), &its)) }
    }

    /// Waits until `requests` more have completed.
    #[track_caller]
    pub fn advance(&self, requests: u64) {
        let goal = self.shared.completed.load(Relaxed) + requests;
        wait_until("the load to advance", || {
            assert!(!self.thread.is_finished(), "the load failed");
            self.shared.completed.load(Relaxed) >= goal
        });
    }

    /// Stops, and checks all of every lane.
    pub fn finish(self) {
        self.shared.stop.store(true, Relaxed);
        self.thread.join().expect("the load failed");
    }
}

fn run(mut client: impl Pipeline, mut rng: Rng, shared: &Shared) {
    let mut model = vec![0; LANES * MIB];
    // By lane: the id of its request, and what that should return.
    let mut in_flight = [const { (0, 0..0) }; LANES];
    let mut idle = Vec::from_iter(0..LANES);
    let mut ids = (0..=u16::MAX).cycle();
    loop {
        while let Some(lane) = idle.pop_if(|_| !shared.stop.load(Relaxed)) {
            let len = SECTOR * (1 + (rng.usize(..MIB / SECTOR) >> rng.u8(..12)));
            let start = lane * MIB + SECTOR * rng.usize(..=(MIB - len).min(2 * len) / SECTOR);
            let id = ids.find(|id| in_flight.iter().all(|(other, _)| other != id)).unwrap();
            in_flight[lane] = if rng.bool() {
                client.read(id, start, len);
                (id, start..start + len)
            } else {
                rng.fill(&mut model[start..start + len]);
                client.write(id, start, &model[start..start + len]);
                (id, 0..0)
            };
        }
        if idle.len() == LANES {
            break;
        }
        let (id, data) = client.next_reply();
        let lane = in_flight.iter().position(|(other, _)| *other == id).unwrap();
        assert_same(&data, &model[in_flight[lane].1.clone()], "a reply");
        idle.push(lane);
        shared.completed.fetch_add(1, Relaxed);
    }
    for (lane, expected) in model.chunks(MIB).enumerate() {
        client.read(0, lane * MIB, MIB);
        assert_same(&client.next_reply().1, expected, "a lane at the end");
    }
}
