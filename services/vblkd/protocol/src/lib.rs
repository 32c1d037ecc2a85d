//! What the supervisor and a router worker say to each other. Nodes go by their slot in
//! the supervisor's graph, and most belong to one worker. A drive can have several, and so can a pool
//! with all that is below it. An order's `slot` is the worker's position among those of its node.

pub mod keeper;
pub mod pulse;

use std::net::SocketAddr;
use std::time::Duration;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use vblk_front::{Client, Disk, ForVmm, Writer};
use vblk_router::{Edge, Event, Share};

/// Processes of two releases work together only if this is equal. It stands for all that passes
/// between them, on links and rings, in keeps and in front ends' deposits, so it moves on with any change to that which
/// an older process would not understand.
pub const VERSION: u32 = 6;

/// The first message to a router. It comes with the memory of the counters and of traces, then a link for
/// each worker after the first, then each worker's link to the keeper, and then what the first worker needs to serve the schemes, if there are any.
#[derive(Debug, Deserialize, Serialize)]
pub struct Boot {
    pub workers: usize,
    /// The disks are the namespaces and partitions of one drive.
    pub of_a_drive: bool,
}

#[derive(Debug, Deserialize, Serialize)]
pub enum Order {
    /// Comes with the file, and its fence if it has one. `alignment` is set for direct I/O. A
    /// worker that has the file already goes on with the handles that it has.
    AddFile {
        node: usize,
        slot: usize,
        alignment: Option<u32>,
    },
    /// Comes with our doorbell, the function's, the ring, the own pool and the lower pool; and
    /// the table of sums if it `has_sums`, or else the upper pool if it changes data.
    Attach {
        node: usize,
        slot: usize,
        children: Vec<Option<Edge>>,
        exports: usize,
        has_sums: bool,
    },
    /// Comes with our doorbell, the driver's, the ring and its pool.
    AttachDriver {
        node: usize,
        seat: Seat,
        echoes: bool,
    },
    /// Answers [`Notice::Region`].
    Mapped {
        node: usize,
        region: u32,
        mapped: bool,
    },
    Serve {
        node: usize,
        boundary: u64,
        barred: Vec<u16>,
    },
    /// Gives a running process the same children, perhaps grown, and more exports. A withdrawn
    /// export loses its leases and its bar, so that its number can be used again. Answered by
    /// [`Notice::Reshaped`].
    Reshape {
        node: usize,
        children: Vec<Option<Edge>>,
        exports: usize,
        withdrawn: Vec<u16>,
    },
    /// For a function, answered by [`Event::Fenced`].
    Detach {
        node: usize,
        crashed: bool,
    },
    Fail {
        node: usize,
    },
    /// The file is now this long.
    Grown {
        node: usize,
        size: u64,
    },
    /// For a node that has stopped or failed. Answered by [`Event::Removed`].
    Remove {
        node: usize,
    },
    /// Precedes `Classify` and `OpenDisk`. `edge` is the first of `nodes`, in the disk's shape.
    SetDisk {
        node: usize,
        edge: Edge,
        nodes: Vec<Option<Edge>>,
        share: Share,
    },
    /// A program comes with its object and its maps. Answered by [`Notice::Classified`], unless the
    /// disk has had this serial number already.
    Classify {
        node: usize,
        serial: u64,
        program: Option<Program>,
    },
    /// The keeper has a listener for each endpoint. Answered by [`Notice::Opened`]. If the disk is
    /// open, endpoints that it has by the same number go on, and the others are closed.
    OpenDisk {
        node: usize,
        disk: Disk,
        endpoints: Vec<(u64, Endpoint)>,
        /// Where TCP clients may come from.
        allow: Vec<IpNet>,
        /// Several clients may write at once.
        shared: bool,
    },
    /// Keeps a disk for the writer that it had under the last router, for at most `within`. If it
    /// comes with a handle of that writer's process, then only until that has ended.
    Reserve {
        node: usize,
        writer: Writer,
        within: Option<Duration>,
    },
    /// Hangs up on a client, and refuses its claims. That ends as a reservation does.
    Evict {
        node: usize,
        client: Client,
        within: Option<Duration>,
        /// Asks for [`Notice::Evicted`].
        confirms: bool,
    },
    /// Answers [`Notice::Identify`] with the client's process, or with why it is refused.
    Identified {
        node: usize,
        question: u64,
        answer: Result<Option<u32>, String>,
    },
    /// Hangs up on its clients and flushes. Answered by [`Notice::Closed`].
    CloseDisk {
        node: usize,
    },
    /// Drives the watchdog. The processes of `awaited` owe the supervisor an answer.
    Tick {
        awaited: Vec<usize>,
    },
    /// Asks which of these disks (with `None`) or endpoints have a client, and makes new clients
    /// of theirs wait until `Unseal`. With nothing to seal, it asks which clients of any disk would
    /// not outlive the router. Answered by [`Notice::Clients`].
    Survey {
        question: u64,
        seal: Vec<(usize, Option<u64>)>,
    },
    Unseal {
        question: u64,
    },
}

#[derive(Debug, Deserialize, Serialize)]
pub struct Program {
    /// Of its object.
    pub len: usize,
    pub is_stopped: bool,
}

/// One ring of one of a driver's processes.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Seat {
    pub serial: u64,
    pub ring: usize,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub enum Endpoint {
    ForVmm(ForVmm),
    Vdisk,
    NvmeTcp,
    Nbd { is_tcp: bool },
}

#[derive(Debug, Default, Deserialize, Serialize)]
pub struct Clients {
    /// Those that would not outlive the router, each with its disk if it has one.
    pub stranded: Vec<(Option<usize>, String)>,
    /// The sealed disks that have any, each with the number of that endpoint unless it is a scheme.
    pub attached: Vec<(usize, Option<u64>)>,
}

#[derive(Debug, Deserialize, Serialize)]
pub enum Notice {
    Router(Event),
    /// This worker wants one [`Order::Tick`].
    NeedsTick {
        worker: usize,
    },
    Clients {
        question: u64,
        clients: Clients,
    },
    Reshaped {
        node: usize,
    },
    /// The worker had no handles or memory for an order about this node, which gets no other
    /// answer. Requests to the node wait. A disk's `Classify` and `OpenDisk` are ignored until its
    /// next `SetDisk`.
    Lacks {
        node: usize,
        reason: String,
    },
    /// This file is served by system calls that the worker waits for.
    Blocking {
        node: usize,
        reason: String,
    },
    /// Who has a disk now.
    Writer {
        node: usize,
        writer: Option<Writer>,
    },
    Evicted {
        node: usize,
    },
    /// A client has connected to a disk over loopback.
    Identify {
        node: usize,
        question: u64,
        here: SocketAddr,
        peer: SocketAddr,
    },
    /// For the driver to map, if it comes with memory and a range in it, or else to unmap.
    Region {
        node: usize,
        seat: Seat,
        region: u32,
        range: Option<(u64, u64)>,
    },
    Opened {
        node: usize,
        result: Result<(), String>,
    },
    /// Comes again, with the reason, if that classifier is stopped.
    Classified {
        node: usize,
        serial: u64,
        result: Result<(), String>,
    },
    Closed {
        node: usize,
        result: Result<(), String>,
    },
}
