//! What the supervisor and a router worker say to each other. Nodes go by their position in
//! the config, and each belongs to one worker. Only a driver can serve several.
//!
//! The first message to a router is `null`, with the memory of the call counters and then a
//! link for each worker after the first.

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use vblk_front::Disk;
use vblk_router::{Edge, Event};

#[derive(Debug, Deserialize, Serialize)]
pub enum Order {
    /// Comes with the file. `alignment` is set for direct I/O.
    AddFile {
        node: usize,
        alignment: Option<u32>,
    },
    /// Comes with the function's doorbell, ours, the ring, the own pool and the lower pool; and
    /// the upper pool if it changes data.
    Attach {
        node: usize,
        children: Vec<Option<Edge>>,
        exports: usize,
    },
    /// Comes with the driver's doorbell, ours, the ring and its pool.
    AttachDriver {
        node: usize,
        seat: Seat,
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
    },
    /// For a function, answered by [`Event::Fenced`].
    Detach {
        node: usize,
    },
    Fail {
        node: usize,
    },
    /// Comes with a listener for each endpoint. Answered by [`Notice::Opened`].
    OpenDisk {
        node: usize,
        edge: Edge,
        disk: Disk,
        endpoints: Vec<Endpoint>,
    },
    /// Hangs up on its clients and flushes. Answered by [`Notice::Closed`].
    CloseDisk {
        node: usize,
        edge: Edge,
    },
}

/// One ring of one of a driver's processes.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Seat {
    pub serial: u64,
    pub ring: usize,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub enum Endpoint {
    VhostUser,
    /// `allow` is set for TCP.
    Nbd {
        allow: Option<Vec<IpNet>>,
    },
}

#[derive(Debug, Deserialize, Serialize)]
pub enum Notice {
    Router(Event),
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
    Closed {
        node: usize,
        result: Result<(), String>,
    },
}
