//! All that the core can have done. The executor carries effects out in order, and waits for none.

use std::path::PathBuf;
use std::sync::Arc;

use serde_json::Value;
use vblk_config::{Disk, File, Nvme, Remote};
use vblk_function::Start;
use vblk_function::control::{DriverOrder, Making, Remembered};
use vblk_protocol::Order;

use crate::event::{Generation, Ticket};
use crate::graph::{NodeId, Spec};
use crate::record::{Mark, Record};
use crate::role::Program;

#[derive(Debug)]
pub enum Effect {
    Answer(Ticket, Result<Value, String>),
    /// A line for standard output.
    Print(String),
    /// Every node has started or failed, and the job can begin.
    Ready,
    /// The last effect of a run.
    Exit(Outcome),

    LaunchRouter(Generation, Program),
    KillRouter,
    /// The executor adds the handles that the order comes with, and a disk's endpoints.
    TellWorker(usize, Order),
    /// Gives a worker a disk's classifier, and says who may write to the disk.
    EquipDisk {
        node: NodeId,
        worker: usize,
    },

    /// A node has come to exist, with counts that are zero.
    Define(NodeId, Arc<Spec>),
    /// Closes all that a node had. Later answers to its effects are dropped.
    Release(NodeId),

    Launch(NodeId, Generation, Box<Launch>),
    /// Also ends a launch that is under way.
    Kill(NodeId),
    /// Functions take only [`DriverOrder::Order`].
    TellProcess(NodeId, DriverOrder),
    /// Tells a remote's driver of new settings, as an update.
    UpdateRemote(NodeId, Remote, RemoteTerms),
    /// Stops a drive from using any memory that it was given, or closes a file that was refused.
    CutOff(NodeId),

    OpenFile(NodeId, Box<FileOpening>),
    /// Raises a file's length to `size`, unless it is shorter than `least`, and finds that length.
    GrowFile {
        node: NodeId,
        size: Option<u64>,
        least: u64,
    },
    SampleFile {
        node: NodeId,
        has_header: bool,
    },

    /// Gives a disk exactly the sockets of its spec, and chooses its classifier.
    PrepareDisk {
        node: NodeId,
        spec: Arc<Spec>,
        /// What it sits on, by name.
        on: Vec<String>,
        uuid: u128,
        worker: usize,
    },
    /// Comes between two routers. The next one hands the disk's clients to this worker.
    MoveDisk {
        node: NodeId,
        worker: usize,
    },
    /// The disk's config is there to stay, so what that has overruled can be forgotten.
    CommitDisk(NodeId),
    CloseEndpoints(NodeId),

    MakeKeyFile {
        node: NodeId,
        path: PathBuf,
        /// A node that was made with that file, which must therefore not be made anew.
        made_with: Option<String>,
    },
    AskPassphrase {
        node: NodeId,
        /// It is for a header that is about to be made.
        is_new: bool,
        is_again: bool,
    },
    /// Also takes back the question.
    ForgetPassphrase(NodeId),
    /// Looks for the config at `place`, and for which of `files` it has.
    FindOwner {
        node: NodeId,
        place: String,
        files: Vec<(NodeId, PathBuf)>,
    },

    Check(Ticket, Checks),
    WriteRecord(Record),
}

/// How a run has ended.
#[derive(Clone, Debug, Default)]
pub struct Outcome {
    pub errors: Vec<String>,
    /// What forcing a mirror would cost, if the run was only to find that out.
    pub preview: Option<String>,
}

#[derive(Debug)]
pub struct Launch {
    pub program: Program,
    pub what: Launched,
}

#[derive(Debug)]
pub enum Launched {
    /// One of vblk's own functions.
    Function {
        role: &'static str,
        start: Start,
        remembered: Remembered,
        key: Option<KeySource>,
    },
    /// A user's function. Its greeting says whether it changes data.
    UsersFunction {
        start: Start,
        remembered: Remembered,
    },
    Remote(Remote, RemoteTerms),
    Drive {
        drive: Nvme,
        start: Start,
        /// By export: whether it is written, and whether it has been served.
        usage: Vec<(bool, bool)>,
        /// The worker at the end of each ring.
        workers: Vec<usize>,
    },
}

/// Where a node that has never been open gets its passphrase.
#[derive(Clone, Debug, PartialEq)]
pub enum KeySource {
    File(PathBuf),
    /// The last one that was typed for it, if any.
    Typed,
    /// The one that came with the job.
    Given,
}

/// What the graph means for a remote's driver.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RemoteTerms {
    /// The id by which its server knows this node of this stack.
    pub uuid: u128,
    pub may_write: bool,
    /// A node above it does write.
    pub is_written: bool,
    pub is_formatted: bool,
    /// A mirror above can go on without it, so it fails requests after its timeout.
    pub gives_up: bool,
    pub is_leg: bool,
    /// What sits on it keeps no header.
    pub is_raw: bool,
}

#[derive(Debug)]
pub struct FileOpening {
    pub file: File,
    pub writes: bool,
    pub making: Making,
    pub has_header: bool,
    /// It has not been open in this run.
    pub is_first: bool,
    /// A worker of the present router could not take it. The others may have it, and be using it.
    pub is_offered_again: bool,
    /// How many workers are to be given it.
    pub workers: usize,
    pub expected: Option<ExpectedFile>,
}

/// What the record says must be at a file's path.
#[derive(Debug)]
pub struct ExpectedFile {
    pub name: String,
    pub file: File,
    /// The node whose data would be replaced by blank space if the file were made.
    pub owner: Option<String>,
    /// Why the record cannot be written, in which case it may know too little.
    pub record_failure: Option<String>,
    /// The file that was there before.
    pub mark: Option<Mark>,
    /// A command has allowed another file that has data.
    pub may_differ: bool,
    pub has_header: bool,
    /// The other legs of the mirrors on it, each with its path if it is a file.
    pub other_legs: Vec<Option<PathBuf>>,
}

/// What must hold on the host before a change may begin.
#[derive(Debug, Default)]
pub struct Checks {
    /// Each is there or could be made. Like the next, it comes with its node's title.
    pub files: Vec<(String, File)>,
    /// The addresses of each are free, or are this stack's.
    pub disks: Vec<(String, Disk)>,
    /// No VM is waiting to reconnect to these.
    pub closing: Vec<NodeId>,
    pub expected: Vec<ExpectedFile>,
    /// The disks that lose endpoints, each with those that it keeps.
    pub reduced: Vec<(NodeId, Disk)>,
}
