//! The limits of the vdisk ring, from a client that does not keep to them, and its takeover.

use std::io;
use std::os::unix::net::UnixListener;

use tempfile::TempDir;
use vblk_front::{Disk, VdiskSocket};
use vblk_os::{Doorbell, Words, shm};
use vblk_ring::{Channel, Extent, Op, Segment, Side, Status, ToDriver, ToRouter};
use vblk_vdisk::Connection;

use crate::worker::{Worker, disk, eventually, medium};

struct Server {
    directory: TempDir,
    worker: Worker,
}

struct Client {
    channel: Channel<Words>,
    bell: Doorbell,
    _connection: Connection,
}

impl Server {
    /// Read-only, so that it takes more than one client.
    fn new() -> Self {
        let (directory, disk) = (TempDir::new().unwrap(), Disk { read_only: true, ..disk() });
        let listener = UnixListener::bind(directory.path().join("s")).unwrap();
        let worker = Worker::listen(&medium(), listener.into(), move |port| {
            Ok(VdiskSocket::new(0, disk.clone(), port))
        });
        Self { directory, worker }
    }

    fn connect(&self) -> io::Result<Client> {
        let connection = Connection::open(&self.directory.path().join("s"), None)?;
        let [_, bell, ring, _] = &connection.handles;
        let channel = Channel::new(shm::map(ring)?.into_words(), Side::Router).unwrap();
        Ok(Client { channel, bell: bell.try_clone()?.into(), _connection: connection })
    }
}

impl Client {
    fn send(&mut self, message: ToDriver) {
        eventually(|| self.channel.push(&message.encode()));
        if self.channel.publish() {
            self.bell.ring();
        }
    }

    fn read(&mut self, tag: u32, segments: u64) {
        let last = Segment { region: 0, len: 512, offset: 0 };
        (1..segments).for_each(|_| self.send(ToDriver::Segment(last)));
        let extent = Extent { export: 0, offset: 0, len: 512 * segments };
        self.send(ToDriver::Command { tag, op: Op::Read, extent, last });
    }

    fn answer(&mut self) -> ToRouter {
        let mut entry = None;
        eventually(|| {
            entry = self.channel.pop().unwrap();
            entry.is_some()
        });
        ToRouter::decode(entry.unwrap()).unwrap()
    }

    fn answered_tag(&mut self) -> u32 {
        match self.answer() {
            ToRouter::Answer { tag, status: Status::Ok } => tag,
            other => panic!("{other:?}"),
        }
    }
}

#[test]
fn request_of_over_256_segments_is_invalid() {
    let server = Server::new();
    let mut client = server.connect().unwrap();
    for (segments, status) in [(257, Status::Invalid), (2000, Status::Invalid), (256, Status::Ok)] {
        client.read(7, segments);
        assert_eq!(client.answer(), ToRouter::Answer { tag: 7, status });
    }
}

#[test]
fn requests_wait_behind_1024_others() {
    let server = Server::new();
    let mut client = server.connect().unwrap();
    server.worker.hold(|_| true);
    (0..1025).for_each(|tag| client.read(tag, 1));
    server.worker.wait_for_requests(1024);
    server.worker.settle();
    assert_eq!(server.worker.seen().len(), 1024);
    server.worker.hold(|_| false);
    server.worker.wait_for_requests(1025);
}

#[test]
fn successor_answers_each_request_once_also_one_that_had_half_arrived() {
    let mut server = Server::new();
    let mut client = server.connect().unwrap();
    server.worker.hold(|request| request.len == 1024);
    (1..=3).for_each(|tag| client.read(tag, tag.into()));
    let mut tags = vec![client.answered_tag(), client.answered_tag()];
    client.send(ToDriver::Segment(Segment { region: 0, len: 512, offset: 0 }));
    server.worker.settle();

    server.worker.take_over();
    let last = Segment { region: 0, len: 1536, offset: 0 };
    let extent = Extent { export: 0, offset: 0, len: 2048 };
    client.send(ToDriver::Command { tag: 4, op: Op::Read, extent, last });
    tags.extend([client.answered_tag(), client.answered_tag()]);
    tags.sort_unstable();
    assert_eq!((tags, server.worker.seen().len()), (vec![1, 2, 3, 4], 2));

    server.worker.take_over();
    server.worker.settle();
    assert_eq!((client.channel.pop(), server.worker.seen().len()), (Ok(None), 0));
    drop(client);
    eventually(|| server.worker.kept() == 0);
}

#[test]
fn answers_that_the_ring_had_no_room_for_outlive_the_router() {
    let mut server = Server::new();
    let mut client = server.connect().unwrap();
    (0..1200).for_each(|tag| client.read(tag, 1));
    server.worker.settle();
    server.worker.take_over();
    let mut tags = Vec::new();
    while tags.len() < 1200 {
        tags.push(client.answered_tag());
        if client.channel.publish() {
            client.bell.ring();
        }
    }
    tags.sort_unstable();
    assert!(tags.into_iter().eq(0..1200));
}

#[test]
fn client_behind_64_others_gets_no_ring() {
    let server = Server::new();
    let _clients: Vec<_> = (0..64).map(|_| server.connect().unwrap()).collect();
    assert_eq!(server.connect().err().unwrap().to_string(), "there are too many rings");
}
