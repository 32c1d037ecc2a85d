//! The scheme server: one thread of the supervisor, which holds Redox's disk schemes.
//!
//! Redox never ends a call whose daemon has died, and a dead scheme's handles stay dead. So the
//! schemes belong to the one process that nothing restarts, and it does as little as it can: it
//! copies a call's data to or from a buffer, and puts a command on a ring. When the process at the
//! other end is replaced, the commands that have no answer go to its successor.
//!
//! | File | Has |
//! |---|---|
//! | `redox` | The sockets, the handles and the loop |
//! | `seats.rs` | The clients, and what each router is told of them |
//! | `plain.rs` | Reads and writes of any byte range, as whole blocks |
//! | `backend.rs` | The ring that those go to: the router's, or for a drive nvmed's |
//!
//! The server waits for nothing but its next event, and opens no file.

#![forbid(unsafe_code)]
#![cfg_attr(not(target_os = "redox"), allow(dead_code, reason = "only Redox has schemes"))]

mod backend;
mod plain;
#[cfg(target_os = "redox")]
mod redox;
mod seats;

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, mpsc};

use vblk_front::Disk;
use vblk_front::schemes::RingHandles;
use vblk_os::{Doorbell, Link};

/// What the server needs of the rest of the supervisor. No method may wait.
pub trait Supervisor: Send {
    /// Finds the content of a drive's `status`, `identify` or `health`, and calls `answer`.
    fn ask(&self, question: String, answer: Box<dyn FnOnce(Result<String, String>) + Send>);

    /// Serves a client of the control protocol, given the pipe to read and the pipe to write.
    fn serve_control(&self, pipes: (File, File));

    /// The backend of this generation has commands, and has long given no sign of life.
    fn backend_hangs(&self, generation: u64);
}

/// Whose disks the schemes have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    Stack,
    /// The stack below the root file system. Its scheme has its control socket too.
    Root,
    Drive,
}

/// A disk as the schemes list it.
pub struct Listed {
    pub disk: Disk,
    /// For a drive's disk: the export of nvmed that it is.
    pub export: u16,
}

enum Order {
    AddDisk(usize, Listed),
    RemoveDisk(usize),
    Router {
        generation: u64,
        link: Link,
        ring: [OwnedFd; 4],
    },
    Driver {
        generation: u64,
        ring: [OwnedFd; 4],
        barred: Vec<u16>,
    },
    DriverFailed,
    Answer(usize, Result<String, String>),
    /// A second has passed, with commands in flight.
    Tick,
    /// The sender is dropped once every call has had its answer.
    Stop(mpsc::Sender<()>),
}

/// No method but [`Self::stop`] waits. A clone refers to the same server.
#[derive(Clone)]
pub struct SchemeServer {
    orders: mpsc::Sender<Order>,
    bell: Arc<Doorbell>,
}

impl SchemeServer {
    /// Makes the schemes, which list no disk yet.
    pub fn start(
        names: Vec<String>,
        owner: Owner,
        supervisor: Box<dyn Supervisor>,
    ) -> io::Result<Self> {
        #[cfg(target_os = "redox")]
        return redox::start(names, owner, supervisor);
        #[cfg(not(target_os = "redox"))]
        {
            drop((names, owner, supervisor));
            Err(io::ErrorKind::Unsupported.into())
        }
    }

    fn send(&self, order: Order) {
        // It fails only after the server has stopped.
        if self.orders.send(order).is_ok() {
            self.bell.ring();
        }
    }

    /// Lists a disk, or changes it. A client that opens it waits until the router has it.
    pub fn add_disk(&self, number: usize, disk: Listed) {
        self.send(Order::AddDisk(number, disk));
    }

    /// Every call on the disk's handles fails from now on.
    pub fn remove_disk(&self, number: usize) {
        self.send(Order::RemoveDisk(number));
    }

    /// Forgets the last router, and returns the handles that the next one needs.
    pub fn new_router(&self, generation: u64) -> io::Result<Vec<OwnedFd>> {
        let (link, theirs) = Link::pair()?;
        let (handles, [heard, rung]) = RingHandles::create()?;
        let [ring, pool] = handles.memory().map(|it| it.try_clone_to_owned());
        self.send(Order::Router { generation, link, ring: [heard, rung, ring?, pool?] });
        [Ok(theirs)].into_iter().chain(handles.all().iter().map(OwnedFd::try_clone)).collect()
    }

    /// Sends a drive's plain calls to a new nvmed, which has stopped all that the last one left
    /// running. `ring` is the doorbell to wait for, the one to ring, the ring and its pool. Calls to
    /// the `barred` exports fail.
    pub fn new_driver(&self, generation: u64, ring: [OwnedFd; 4], barred: Vec<u16>) {
        self.send(Order::Driver { generation, ring, barred });
    }

    /// Makes a drive's plain calls fail until it has a new driver.
    pub fn driver_failed(&self) {
        self.send(Order::DriverFailed);
    }

    /// Fails every call that is in hand, and removes the schemes.
    pub fn stop(&self) {
        let (stopped, wait) = mpsc::channel();
        self.send(Order::Stop(stopped));
        let _ = wait.recv();
    }
}
