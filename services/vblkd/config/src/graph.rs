//! The nodes of a config that has passed every check.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;

use crate::layer::Layer;

#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    pub name: String,
    pub kind: Kind,
    /// What it sits on, in the order of `on`.
    pub on: Vec<Edge>,
    /// What other nodes use of it: volume and snapshot names (`web`, `web@monday`) for a pool,
    /// namespaces and partitions (`1`, `1p2`) for a drive, nothing for a disk, and
    /// one empty name for any other.
    pub exports: Vec<String>,
    /// Whether it may write to its children (a file: to its path).
    pub writes: bool,
}

impl Node {
    /// Whether it is of no use once this many of its children have failed.
    pub fn fails_without(&self, children: usize) -> bool {
        children > 0 && (children == self.on.len() || self.kind.has_parts())
    }
}

/// An index into [`crate::Config::nodes`], and one into that node's [`Node::exports`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Edge {
    pub node: usize,
    pub export: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Kind {
    File(File),
    Nvme(Nvme),
    Remote(Remote),
    /// One of vblk's own functions.
    Layer(Layer),
    /// A user's function.
    Function(Function),
    /// Shared, as each command copies the config of thousands of them.
    Disk(Arc<Disk>),
}

#[derive(Clone, Debug, PartialEq)]
pub struct File {
    pub path: PathBuf,
    pub size: Option<u64>,
    pub direct: bool,
    /// `format = "raw"` was given, so the content is not second-guessed.
    pub declared_raw: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Nvme {
    /// As `0000:01:00.0`.
    pub pci: String,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Remote {
    /// As the config has it.
    pub url: String,
    pub target: Target,
    pub timeout: Duration,
    /// False says that the server has no volatile cache, and so may lack a flush command.
    pub needs_flush: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Target {
    /// A disk in another `disk.*` scheme.
    Scheme(PathBuf),
    Nbd {
        place: Place,
        export: String,
    },
    NvmeTcp {
        place: Place,
        subsystem: String,
        namespace: u32,
        host: Option<String>,
        digests: bool,
    },
    /// `namespace` is empty for the usual one.
    Rbd {
        pool: String,
        namespace: String,
        image: String,
        id: Option<String>,
        conf: Option<PathBuf>,
        keyring: Option<PathBuf>,
    },
}

/// Where a server listens. A host's name is resolved at each attempt to connect.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Place {
    Unix(PathBuf),
    Tcp(String, u16),
}

impl std::fmt::Display for Place {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Unix(path) => path.display().fmt(f),
            Self::Tcp(host, port) if host.contains(':') => write!(f, "[{host}]:{port}"),
            Self::Tcp(host, port) => write!(f, "{host}:{port}"),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Function {
    pub exec: PathBuf,
    pub args: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Disk {
    pub vdisk: Option<PathBuf>,
    pub vhost_user: Option<PathBuf>,
    pub vfio_user: Option<PathBuf>,
    pub nbd: Option<Address>,
    pub nvme_tcp: Option<SocketAddr>,
    /// The ranges that TCP clients may come from. Loopback, if the config gives none.
    pub allow: Vec<IpNet>,
    /// The config gives no `allow`, so TCP clients must be of the stack's own user, or root.
    pub own_user_only: bool,
    /// Several clients may write at once.
    pub shared: bool,
    pub block_size: Option<u32>,
    pub serial: Option<String>,
    pub uuid: Option<u128>,
    pub queues: u16,
    pub zero_copy: bool,
    pub iops: Option<u64>,
    /// Bytes a second.
    pub bandwidth: Option<u64>,
    pub weight: Option<u32>,
    pub classifier: Option<PathBuf>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Address {
    Unix(PathBuf),
    Tcp(SocketAddr),
}
