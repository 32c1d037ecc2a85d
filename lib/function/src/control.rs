//! What the supervisor and a function or a driver say to each other, off the data path.
//!
//! The source of users' functions writes out the structs that are not hidden in full, so
//! those may not gain a field.

mod situation;
mod update;

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::Value;

#[doc(hidden)]
pub use situation::{Force, Host, Preview, Question, Situation, Standing, Whereabouts};
#[doc(hidden)]
pub use update::{Update, Updated};

/// The version of all that passes between vblk and a user's function: these messages and their
/// handles, the ring, the pools and the system calls of the kit. It moves on with any change to
/// those. vblk serves this version only, and tells the user of any other function to rebuild it.
#[doc(hidden)]
pub const PROTOCOL: u32 = 2;

/// The first message of a user's function, which is answered with its [`Start`].
#[doc(hidden)]
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Hello {
    /// Its [`PROTOCOL`]. Every version has this field, whatever else it has.
    pub vblk_function: u32,
    pub changes_data: bool,
}

/// The size of the memory that outlives a function's process.
pub const KEEP_BYTES: usize = 4096;

/// The shape of something that can be read and written: a file, or a function's export.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Geometry {
    /// A multiple of `block_size`.
    pub size: u64,
    /// Offsets and lengths are multiples of this power of two.
    pub block_size: u32,
    /// The unit in which space is taken and given back.
    pub granularity: u32,
    pub read_only: bool,
    /// Writing zeros with permission to unmap is cheap.
    pub unmaps: bool,
    /// It has just been made, so it holds nobody's data, whatever it reads as.
    pub fresh: bool,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Child {
    /// As the config names it.
    pub name: String,
    /// Or why it could not be opened.
    pub geometry: Result<Geometry, String>,
}

impl Child {
    fn available(&self) -> anyhow::Result<Geometry> {
        self.geometry
            .clone()
            .map_err(|why| anyhow::anyhow!("{} is not available: {why}", self.name))
    }
}

fn only_child(children: &[Child]) -> anyhow::Result<(&str, Geometry)> {
    let [child] = children else { anyhow::bail!("it sits on exactly one node") };
    Ok((&child.name, child.available()?))
}

/// When a function may make its store.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub enum Making {
    Never,
    IfBlank,
    /// The user has asked for it, whatever is there.
    Always,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Start {
    pub name: String,
    /// Null by the time that a function opens: it gets them as an argument.
    pub settings: Value,
    pub children: Vec<Child>,
    /// The names of what the config uses of this node. An [`crate::Extent`] holds an index.
    pub exports: Vec<String>,
    pub making: Making,
    /// Differs between any two boots of the machine.
    pub boot: u128,
    /// Whether an upper and a lower pool come with it.
    pub transforms: bool,
}

/// What the stack's record has of a node from its earlier starts. It is empty if the node is new
/// or is being formatted, and if the record has been lost.
#[doc(hidden)]
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct Remembered {
    /// What the node last gave to [`crate::store::recognise`].
    pub identity: Option<String>,
    /// An edit or a command has pointed the node at another store, which must exist.
    pub may_differ: bool,
    /// Those of [`Start::exports`] that must not be made: it has served them, or a node that has had
    /// data is on them.
    pub exports: Vec<String>,
    /// What the node last gave to [`crate::Context::remember`].
    pub notes: Value,
    /// The circumstances of this start, which are not from the record.
    #[serde(default)]
    pub situation: Situation,
}

impl Start {
    /// The geometry of a function's only child.
    pub fn only_child(&self) -> anyhow::Result<(&str, Geometry)> {
        only_child(&self.children)
    }

    /// The geometries of a function that has this many children, and needs them all.
    pub fn geometries<const N: usize>(&self) -> anyhow::Result<[Geometry; N]> {
        let all: Vec<_> = self.children.iter().map(Child::available).collect::<Result<_, _>>()?;
        all.try_into().map_err(|_| anyhow::anyhow!("its `on` must be a list of {N}"))
    }
}

/// What an opened function serves.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Offer {
    /// One for each of [`Start::exports`], or why that one is not there.
    pub exports: Vec<Result<Geometry, String>>,
    /// If not zero, a power of two. A call then lies between two multiples of it, except that
    /// a discard or unmap may be a run of whole such units; and those two always come as calls.
    pub boundary: u64,
    /// The node's own size, for display.
    pub size: u64,
    /// What it made while opening, for display: "a thin pool".
    pub made: Vec<String>,
}

impl Offer {
    /// One export, as a user's function has, and no boundary.
    pub fn of(geometry: Geometry) -> Self {
        Self { exports: vec![Ok(geometry)], boundary: 0, size: geometry.size, made: Vec::new() }
    }

    /// A driver makes nothing, and its size is that of what is used of it.
    #[doc(hidden)]
    pub fn of_a_driver(exports: Vec<Result<Geometry, String>>) -> Self {
        let size = exports.iter().flatten().fold(0, |sum: u64, it| sum.saturating_add(it.size));
        Self { exports, boundary: 0, size, made: Vec::new() }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Health {
    #[default]
    Ok,
    Degraded,
    Resyncing,
    Full,
    Restarting,
    Failed,
}

impl fmt::Display for Health {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// Why a node is not healthy, for the causes that `vblk status` has advice for.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    /// Its key file has gone, or no longer opens it.
    KeyFile,
    /// A socket of a disk has gone.
    Sockets,
    /// Another host has taken its store over.
    TakenOver,
    /// A scrub has found that a mirror's legs differ.
    ScrubFaults,
    /// A leg is left out because another host may be running on it.
    OtherHostMayRun,
    /// A leg is out for lack of space.
    LegFull,
    /// A leg is out because it was too slow.
    LegSlow,
    /// A leg keeps returning wrong data.
    LegFailing,
    /// No leg has the right data for some block.
    DataLost,
    /// A leg is out for any other reason.
    LegOut,
}

/// How much of a thin store is taken, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Space {
    pub used: u64,
    pub capacity: u64,
}

/// A figure that `vblk metrics` prints as `vblk_NAME{node="…"}`.
#[doc(hidden)]
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Gauge {
    pub name: String,
    pub value: u64,
}

/// How far a long job has come.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Progress {
    pub job: Job,
    pub percent: u8,
}

#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Job {
    Resync,
    Scrub,
    Check,
}

impl fmt::Display for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl Job {
    /// It is 100% only when nothing is left.
    pub fn with(self, left: u64, of: u64) -> Progress {
        let left = (u128::from(left) * 100).div_ceil(of.max(1).into());
        Progress { job: self, percent: 100u8.saturating_sub(left.try_into().unwrap_or(100)) }
    }
}

/// The error with which crypt asks to be started again with a secret. It is about to make its
/// store, so any will do.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("it needs a key")]
pub struct NeedsKey;

/// The same, if it has a store, and was given no secret or one that does not open it.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("it needs its passphrase")]
pub struct Locked;

/// To a function, after its [`Start`].
#[doc(hidden)]
#[derive(Clone, Debug, Deserialize, Serialize)]
pub enum Order {
    Command {
        id: u64,
        method: String,
        params: Value,
    },
    /// Answers [`Report::Remember`].
    Remembered {
        ticket: u32,
        is_durable: bool,
    },
    /// Answered by [`Report::Updated`]. A user's function never gets one.
    Update(Update),
    Stop,
}

/// To a driver, after its [`Start`].
#[doc(hidden)]
#[derive(Clone, Debug, Deserialize, Serialize)]
pub enum DriverOrder {
    /// Comes with memory, whose offset and length are to become a region of one of its rings;
    /// that is answered by [`Report::Mapped`]. Without a range, the region is to be forgotten.
    Region { ring: usize, region: u32, range: Option<(u64, u64)> },
    /// Answers [`Report::Dial`], and comes with the sockets.
    Dialed(Result<(), String>),
    /// A mirror that does not sit directly on a remote has its header at this offset of it.
    HeaderAt(u64),
    #[serde(untagged)]
    Order(Order),
}

/// From a function or a driver. It exits after those that [`Report::is_last`] names.
/// A driver also says `Refused` when it gives its device up.
#[doc(hidden)]
#[derive(Clone, Debug, Deserialize, Serialize)]
pub enum Report {
    Ready(Offer),
    Refused(String),
    NeedsKey,
    Locked,
    /// Asks what has become of the config at this place: see [`Question`].
    Question(String),
    /// What a force would cost: see [`Preview`].
    Preview(String),
    Updated(Updated),
    /// Precedes a `Health` or a `Refused` whose cause differs from the last. It starts as none.
    Cause(Option<Cause>),
    /// For people. No decision is made by its text.
    Health(Health, String),
    Space(Space),
    Progress(Option<Progress>),
    /// The identity of the store that it is opening. The record takes it when the node is ready.
    Identity(String),
    /// Notes for the record, which take the place of its earlier ones.
    Remember {
        ticket: u32,
        notes: Value,
    },
    /// Figures for `vblk metrics`, which take the place of its earlier ones of the same names.
    Gauges(Vec<Gauge>),
    /// The bytes that a mirror has healed, by the name of the leg.
    Healed(Vec<Gauge>),
    /// The children that each have all of its data.
    WholeChildren(Vec<String>),
    Reply {
        id: u64,
        result: Result<Value, String>,
    },
    Stopped(Result<(), String>),
    Mapped {
        ring: usize,
        region: u32,
        mapped: bool,
    },
    /// A remote driver wants new sockets to its server.
    Dial,
    /// It is about to write to those, and is done with all earlier ones.
    Fenced,
    /// It has never reached its server, and keeps trying.
    Away(String),
    /// From a remote driver that has reached its server before, at each change.
    Server(Server),
}

impl Report {
    /// Whether its sender exits after it.
    pub fn is_last(&self) -> bool {
        matches!(
            self,
            Self::Refused(_)
                | Self::NeedsKey
                | Self::Locked
                | Self::Question(_)
                | Self::Preview(_)
                | Self::Stopped(_)
        )
    }
}

/// How a remote driver stands with its server.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub enum Server {
    Connected,
    /// The connection is lost, and the driver keeps trying.
    Away,
    /// Another stack writes the disk, so this one never uses it again.
    TakenOver,
    /// The server answers, but not with the disk that it had. The driver keeps trying.
    AnotherDisk,
}
