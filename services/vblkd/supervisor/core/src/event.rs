//! All that the core can be told. An event that answers an [`Effect`](crate::Effect) may come at
//! any later time, or never.

use serde_json::Value;
use vblk_function::Health;
use vblk_function::control::{Report, Whereabouts};
use vblk_protocol::Notice;

use crate::change::Change;
use crate::graph::NodeId;
use crate::record::{Amendment, Mark};
use crate::role::Program;

/// Names a request until it is answered.
pub type Ticket = u64;

/// Names one process, so that its last words are not taken for those of its successor.
pub type Generation = u64;

#[derive(Debug)]
pub enum Event {
    /// The time that [`Supervisor::deadline`](crate::Supervisor::deadline) gave has come.
    Timer,
    Signal,
    /// `vblk down`.
    Down,
    Request(Ticket, Request),
    Router(Generation, RouterEvent),
    Process(NodeId, Generation, ProcessEvent),
    Node(NodeId, NodeEvent),
    /// Answers [`Effect::Check`](crate::Effect::Check), with the endpoints that disks would lose.
    Checked(Ticket, Result<Vec<(NodeId, u64)>, String>),
    /// Answers [`Effect::WriteRecord`](crate::Effect::WriteRecord).
    Recorded(Result<(), RecordFailure>),
    /// A write of the record that has failed is to be tried again.
    RetryRecord,
}

/// What a client can ask for. Each gets one [`Effect::Answer`](crate::Effect::Answer).
#[derive(Debug)]
pub enum Request {
    Change(Change),
    /// For a node's process to answer.
    Command {
        name: String,
        method: String,
        params: Value,
    },
    /// Declares a mirror's leg to be right.
    Force {
        name: String,
        leg: String,
        is_preview: bool,
    },
    /// Replaces the process of a node, or without a name the router and all functions.
    Restart {
        name: Option<String>,
        program: Program,
    },
    Amend(Amendment, Vec<String>),
}

/// Why something could not be started or opened.
#[derive(Clone, Debug, PartialEq)]
pub enum Obstacle {
    /// The host lacks processes, handles or memory just now.
    Shortage(String),
    /// Another program has it. That may be a stack or a process that has just died.
    Taken(String),
    /// A dead router's I/O to it has not ended.
    Fenced,
    /// A file has lost writes that were acknowledged.
    LostWrites(String),
    /// A user's program was killed from outside before it had greeted us.
    Killed(String),
    /// A user's program did not greet us as a function does.
    NoGreeting(String),
    /// Trying again will not help.
    Refused(String),
}

impl Obstacle {
    /// For people.
    pub fn into_reason(self) -> String {
        match self {
            Self::Fenced => "a dead router's I/O has not ended".into(),
            Self::Shortage(reason)
            | Self::Taken(reason)
            | Self::LostWrites(reason)
            | Self::Killed(reason)
            | Self::NoGreeting(reason)
            | Self::Refused(reason) => reason,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Death {
    pub how: String,
    /// It was not killed from outside, so its executable or a request may be to blame.
    pub crashed: bool,
}

#[derive(Debug)]
pub enum RouterEvent {
    Launched {
        pid: u32,
    },
    NotLaunched(Obstacle),
    Notice(Notice),
    /// A worker has work, and its heartbeat has stopped.
    Hung,
    /// All that it said has been passed on. `busy` has the disks that clients are waiting for.
    Exited {
        death: Death,
        busy: Vec<NodeId>,
        /// The disk whose clients have made it crash, if that is known. They have been hung up on.
        blamed: Option<NodeId>,
    },
}

#[derive(Debug)]
pub enum ProcessEvent {
    /// A drive that another stack serves has no process here, and so no `pid`.
    Launched {
        pid: Option<u32>,
        program: Program,
        changes_data: bool,
        echoes: bool,
    },
    /// There is no process, so no [`Self::Exited`] follows.
    NotLaunched(Obstacle),
    Report(Report),
    Exited(Death),
}

/// Answers the effect that has a like name.
#[derive(Debug)]
pub enum NodeEvent {
    FileOpened(Result<OpenFile, Obstacle>),
    /// With the file's length.
    FileGrown(Result<(u64, Option<Mark>), String>),
    FileSampled(Option<Mark>),
    /// With what to print once the disk is open.
    DiskPrepared(Result<Vec<String>, Obstacle>),
    KeyFileMade(Result<(), Obstacle>),
    PassphraseTyped(Result<(), NoPassphrase>),
    /// With those of the files that the owner's config has too.
    OwnerFound(Whereabouts, Vec<NodeId>),
    Released,
    /// No effect asks for these two. The first says that a disk's classifier has been stopped or
    /// replaced.
    ClassifierHealth(Health, String),
    Looked(Sight),
}

#[derive(Debug)]
pub enum NoPassphrase {
    /// The user has pressed Ctrl-C.
    Interrupted(String),
    Failed(String),
}

#[derive(Clone, Debug)]
pub struct OpenFile {
    pub length: u64,
    /// What direct I/O needs, if that is used.
    pub alignment: Option<u32>,
    pub unmaps: bool,
    /// It has just been made or emptied.
    pub is_fresh: bool,
    /// It is on storage that other hosts can reach.
    pub is_shared: bool,
    pub mark: Option<Mark>,
    /// What to print about it.
    pub made: Option<String>,
}

/// A write of the record that failed. The file has what it had before, but if possible without the
/// functions' notes: those claim to be the latest, and now are not.
#[derive(Clone, Debug)]
pub struct RecordFailure {
    pub message: String,
    pub has_old_notes: bool,
}

/// What a look at a node's paths has found that the node would notice too late.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sight {
    pub trouble: Option<Trouble>,
    /// For people.
    pub detail: String,
    /// A file that is gone has no other name either.
    pub is_deleted: bool,
}

impl Sight {
    pub fn of(trouble: Trouble, detail: &str) -> Self {
        Self { trouble: Some(trouble), detail: detail.into(), is_deleted: false }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Trouble {
    /// The path of a file no longer leads to it.
    FileGone,
    FileCutShort,
    SocketGone,
    /// The key file that opened the node has gone or changed.
    KeyLost,
    /// Its key file does not open it, as a command has changed the passphrase.
    KeyOutdated,
}
