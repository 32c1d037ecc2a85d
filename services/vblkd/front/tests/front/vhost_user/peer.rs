//! The front end on a socket of its own, for the test kit's mock VMM.

use std::fs::File;
use std::os::unix::net::{UnixListener, UnixStream};

use tempfile::TempDir;
use vblk_front::{Disk, VhostUser};
pub use vblk_testkit::virtio::*;

use crate::worker::{self, PATIENCE, Worker};

pub struct Server {
    directory: TempDir,
    listener: UnixListener,
    pub medium: File,
    disk: Disk,
}

impl Server {
    pub fn new(disk: Disk) -> Self {
        let directory = TempDir::new().unwrap();
        let listener = UnixListener::bind(directory.path().join("s")).unwrap();
        Self { directory, listener, medium: worker::medium(), disk }
    }

    pub fn start(&self) -> Worker {
        let (listener, disk) = (self.listener.try_clone().unwrap(), self.disk.clone());
        Worker::listen(&self.medium, listener.into(), move |port| {
            VhostUser::new(disk.clone(), port)
        })
    }

    pub fn socket(&self) -> UnixStream {
        let socket = UnixStream::connect(self.directory.path().join("s")).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket
    }

    /// Negotiates every feature but `without`.
    pub fn connect(&self, without: u64) -> Frontend {
        negotiate(self.socket(), without)
    }
}

/// A running disk with one started queue.
pub fn running(without: u64) -> (Server, Worker, Frontend, Guest) {
    let server = Server::new(worker::disk());
    let worker = server.start();
    let (mut vmm, mut guest) = (server.connect(without), Guest::new(without));
    guest.attach(&mut vmm);
    (server, worker, vmm, guest)
}
