//! What the keeper and a router's worker say to each other, on a link of their own.
//!
//! Neither ever waits for an answer. A handle that has been sent belongs to the link, so it
//! outlives a worker that dies before the keeper has read of it.

use serde::{Deserialize, Serialize};
use vblk_front::{Client, Key, Standing};
use vblk_os::thread::ThreadId;

/// A connection that a front end has let in.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Introduction {
    pub disk: usize,
    pub client: Client,
}

/// A worker first gets `Pulse`, then all that the keeper holds for it, and then `Complete`.
/// It takes no order from the supervisor before that.
#[derive(Debug, Deserialize, Serialize)]
pub enum ToWorker {
    /// Comes with the memory of [`crate::pulse`].
    Pulse,
    /// Comes with a connection that an earlier router was serving.
    Survivor { endpoint: u64, key: Key, introduction: Introduction, standing: Option<Standing> },
    /// Comes with the handles of a part of the last `Survivor`, or of the endpoint.
    Deposit { endpoint: u64, key: Key, note: Vec<u8> },
    /// `is_wary` says that routers keep crashing, so disks with survivors open one at a time.
    Complete { is_wary: bool },
    /// Comes with a connection that no front end has let in yet.
    Arrival { endpoint: u64, key: Key },
    /// Whether the endpoint has a client whose deposits the keeper had no room for.
    Endangered { endpoint: u64, is_so: bool },
    /// The keeper has dropped all that it had of this endpoint.
    Closed { endpoint: u64 },
}

#[derive(Debug, Deserialize, Serialize)]
pub enum ToKeeper {
    /// Comes with the worker's poller, if the system can share one.
    Hello {
        thread: Option<ThreadId>,
    },
    /// The worker has woken from a sleep in which the keeper had stopped looking at its pulse.
    Awake,
    Introduce {
        key: Key,
        introduction: Introduction,
    },
    Standing {
        key: Key,
        standing: Standing,
    },
    /// Comes with the handles.
    Keep {
        endpoint: u64,
        key: Key,
        note: Vec<u8>,
    },
    Release {
        endpoint: u64,
        key: Key,
    },
    /// The endpoint's front end has closed. Only connections that it had not let in remain.
    Clear {
        endpoint: u64,
    },
}
