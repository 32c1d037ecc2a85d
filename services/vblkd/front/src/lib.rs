//! The front ends: what turns a client's protocol into requests for the router.
//!
//! A front end serves one endpoint of one disk, or on Redox the schemes of all, inside a router
//! worker. It never blocks, and nothing that a client sends may panic it or make it grow without bound.

#![forbid(unsafe_code)]

mod acceptor;
mod claiming;
#[cfg(target_os = "linux")]
mod guest_memory;
mod kept;
mod listener;
mod nbd;
mod nvme;
mod nvme_tcp;
mod stream;
mod vdisk;
#[cfg(target_os = "linux")]
mod vfio_user;
#[cfg(target_os = "linux")]
mod vhost_user;
#[cfg(target_os = "linux")]
mod vmm;
mod warnings;
mod writers;

use std::io;
use std::net::SocketAddr;
use std::ops::Range;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::Instant;

use ipnet::IpNet;
use vblk_os::{Poller, Ready, Slice};
use vblk_ring::{Op, Status};

pub use kept::{
    Accepted, Deposit, Deposits, Inherited, Kept, Key, SOCKETS_OUTLIVE_THE_ROUTER, Survivor,
};
pub use nbd::Nbd;
pub use nvme::nqn;
pub use nvme_tcp::NvmeTcp;
pub use vdisk::{VdiskSocket, schemes};
#[cfg(target_os = "linux")]
pub use vfio_user::VfioUser;
#[cfg(target_os = "linux")]
pub use vhost_user::VhostUser;
pub use writers::{Client, Standing, Ticket, Witness, Writer, Writers};

/// The id of the event that tells a front end of a connection for [`Port::accept`].
pub const ARRIVAL: u32 = 0;

/// What a front end tells its clients about the disk.
#[derive(Clone, Debug, serde::Deserialize, serde::Serialize)]
pub struct Disk {
    pub name: String,
    /// A multiple of `block_size`.
    pub size: u64,
    pub block_size: u32,
    /// The unit in which space is allocated and freed below; at least `block_size`.
    pub granularity: u32,
    pub read_only: bool,
    /// Writing zeros with permission to unmap is cheap.
    pub unmaps: bool,
    pub serial: String,
    pub uuid: u128,
    pub queues: u16,
    /// A guest's RAM may be lent to drivers.
    pub zero_copy: bool,
}

/// The router checks a request's range, alignment and rights, and fails it if they are wrong.
#[derive(Clone, Copy, Debug)]
pub struct Request {
    /// Comes back in [`FrontEnd::complete`].
    pub token: u64,
    pub op: Op,
    pub offset: u64,
    pub len: u64,
    /// Follow a write with a flush before completing it.
    pub write_through: bool,
    /// The client may change the buffers while the request is in flight.
    pub volatile: bool,
}

/// The worker, as a front end sees it.
pub trait Port {
    /// Starts a request. `data` holds exactly `len` bytes for a read or write and is otherwise
    /// empty. It is left empty. The completion comes later, never from within this call.
    fn submit(&mut self, request: Request, data: &mut Vec<Slice>);

    /// The same for the disk with this number, for a front end that has several.
    fn submit_to(&mut self, _disk: usize, request: Request, data: &mut Vec<Slice>) {
        self.submit(request, data);
    }

    /// Asks the supervisor about a client that has connected over loopback. Returns the number that
    /// [`News::Identified`] will have, or `None` if there is nobody to ask.
    fn identify(&mut self, _here: SocketAddr, _peer: SocketAddr) -> Option<u64> {
        None
    }

    /// The clients of the disk with this number, or else of the front end's own.
    fn writers(&self, _disk: Option<usize>) -> Writers {
        Writers::default()
    }

    /// Takes a non-blocking connection that the keeper has accepted, unless none may come in now.
    /// Until [`Self::introduce`], a successor gets it as a new one.
    fn accept(&self) -> Option<(Key, OwnedFd)> {
        None
    }

    /// Whether the disk with this number may get no new client now, for a front end that does not
    /// get its clients from [`Self::accept`].
    fn is_sealed(&self, _disk: usize) -> bool {
        false
    }

    /// Says who is at the other end of a connection. From now on a successor inherits it.
    fn introduce(&self, _key: Key, _client: &Client) {}

    /// Takes what this front end's predecessors left, while it is being opened.
    fn inherit(&self) -> Inherited {
        Inherited::default()
    }

    /// Deposits up to 128 handles and a short note under a part of a key, in place of what was
    /// there. Once this has returned they outlive the router. It costs a system call.
    fn keep_noted(&self, _key: Key, _note: &[u8], _handles: &[BorrowedFd]) -> io::Result<()> {
        Ok(())
    }

    /// Deposits handles without a note.
    fn keep(&self, key: Key, handles: &[BorrowedFd]) -> io::Result<()> {
        self.keep_noted(key, &[], handles)
    }

    /// Has the keeper drop a part, or a connection with all of its parts.
    fn release(&self, _key: Key) {}

    /// Ends a connection. Closing the socket would not, because the keeper has it too.
    fn hang_up(&self, key: Key, socket: BorrowedFd) {
        self.poller().remove(socket);
        // It fails if the connection has ended already.
        let _ = rustix::net::shutdown(socket, rustix::net::Shutdown::Both);
        self.release(key);
    }

    /// Makes a connection one of the disk's [`Writers`], in this router and in its successors.
    fn join(
        &self,
        key: Key,
        client: Client,
        protocol: &str,
        socket: &OwnedFd,
    ) -> io::Result<Ticket> {
        self.writers(None).join_kept(key, client, protocol, socket)
    }

    fn poller(&self) -> &Poller;

    /// The poller key whose events reach [`FrontEnd::event`] with this `id`.
    fn key(&self, id: u32) -> u64;
}

/// A front end hears what concerns its disk, or all of it if it has every disk.
#[derive(Clone, Debug)]
pub enum News {
    Opened(usize, Disk),
    /// The disk may have grown, and TCP clients may now come from these addresses.
    Changed(usize, Disk, Vec<IpNet>),
    /// Nothing more may be acknowledged on this disk.
    Closed(usize),
    /// The client's process if that is known, or why the client is refused.
    Identified(u64, Result<Option<u32>, String>),
    /// Some [`Ticket`]s may have been evicted.
    Evicted,
}

/// The endpoints that share a VMM's memory.
#[derive(Clone, Copy, Debug, PartialEq, serde::Deserialize, serde::Serialize)]
pub enum ForVmm {
    VhostUser,
    VfioUser,
}

impl ForVmm {
    /// Fails on a system that has none.
    pub fn open(self, disk: Disk, port: &mut dyn Port) -> io::Result<Box<dyn FrontEnd>> {
        #[cfg(target_os = "linux")]
        return Ok(match self {
            Self::VhostUser => Box::new(VhostUser::new(disk, port)?),
            Self::VfioUser => Box::new(VfioUser::new(disk, port)?),
        });
        #[cfg(not(target_os = "linux"))]
        {
            let _ = (disk, port);
            Err(io::ErrorKind::Unsupported.into())
        }
    }
}

/// Each turn of a worker calls `event` for what is ready, `poll`, `complete` for what has
/// finished, and `publish`. Before it sleeps it calls `prepare_to_sleep`, and then `awake`.
///
/// A front end that has been idle for a while is left asleep even though the worker is busy. It is
/// woken by an event, news, a completion, its deadline, or a change among its disk's [`Writers`].
pub trait FrontEnd {
    /// Notes that a handle is ready. The event may be stale or spurious.
    fn event(&mut self, id: u32, ready: Ready, port: &mut dyn Port);

    fn hear(&mut self, _news: News, _port: &mut dyn Port) {}

    /// Submits a bounded batch of requests. Returns whether it did any work. It is called in a
    /// tight loop, so without work it makes no system call.
    fn poll(&mut self, port: &mut dyn Port) -> bool;

    /// `holes` answers [`Op::Holes`]: sorted, merged ranges of the disk that read as zeros.
    fn complete(&mut self, token: u64, status: Status, holes: &[Range<u64>]);

    /// Whether a request that waits for space should be taken back, because its client has left or
    /// is waiting for its queue to drain. It then completes with [`Status::NoSpace`].
    fn is_abandoned(&self, token: u64) -> bool;

    /// Tells clients of this turn's completions.
    fn publish(&mut self, port: &mut dyn Port);

    /// Asks clients for a notification. Returns false if there is work already.
    fn prepare_to_sleep(&mut self) -> bool;

    /// When a sleeping worker must take a turn, whatever happens.
    fn deadline(&self) -> Option<Instant> {
        None
    }

    /// Tells clients that they are being polled and need not notify.
    fn awake(&mut self);

    /// Whether a client's requests arrive through the poller, so that a polling worker has to
    /// ask it on every turn.
    fn needs_events(&self) -> bool;

    /// Whether anyone is attached to the disk with this number.
    fn has_clients(&self, disk: usize) -> bool;

    /// Hangs up on every client and leaves the poller. No other call follows.
    fn close(&mut self, port: &mut dyn Port);
}
