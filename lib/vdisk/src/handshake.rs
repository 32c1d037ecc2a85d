//! How a ring is set up. The server sends one message, and after that the link only says, by
//! ending, that the other side has gone. A router that dies just as it greets has its successor
//! send the same greeting again, which the client ignores.

use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use vblk_os::{Link, scheme};

pub const VERSION: u32 = 1;
pub const POOL_BYTES: usize = 16 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Geometry {
    pub size: u64,
    pub block_size: u32,
    /// The unit in which a discard gives space back.
    pub granularity: u32,
    pub read_only: bool,
    /// Writing zeros with permission to unmap is cheap.
    pub unmaps: bool,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Refusal {
    InUse,
    Other(String),
}

/// Unless it refuses, it comes with the doorbell to wait for, the one to ring, the ring and the pool.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Greeting {
    pub version: u32,
    pub refusal: Option<Refusal>,
    /// By export: each disk, or why it is not there.
    pub disks: Vec<Result<Geometry, String>>,
}

/// A ring that has been granted and not yet mapped.
pub struct Connection {
    pub disks: Vec<Result<Geometry, String>>,
    pub handles: [OwnedFd; 4],
    pub link: Arc<Link>,
    _disk: Option<OwnedFd>,
}

impl Connection {
    /// `exports` is for the scheme of an NVMe drive, whose one ring can reach several of its
    /// parts: their names as a config has them, each after `r` or `w`, with spaces between.
    pub fn open(path: &Path, exports: Option<&str>) -> io::Result<Self> {
        let (link, disk) = scheme::connect(path, exports)?;
        match link.receive()? {
            (Greeting { version: VERSION, refusal: None, disks }, handles) => {
                let handles = handles.try_into().map_err(|_| ErrorKind::InvalidData)?;
                Ok(Self { disks, handles, link: Arc::new(link), _disk: disk })
            }
            (Greeting { refusal: Some(Refusal::InUse), .. }, _) => {
                Err(io::Error::new(ErrorKind::WouldBlock, "the disk has a writer already"))
            }
            (Greeting { refusal: Some(Refusal::Other(why)), .. }, _) => Err(io::Error::other(why)),
            (Greeting { version, .. }, _) => {
                Err(io::Error::other(format!("the server speaks version {version} of the ring")))
            }
        }
    }

    /// Call it when the link is readable. Returns false if that is because the server has hung up.
    pub fn take_repeated_greeting(&self) -> bool {
        self.link.receive_anyway().is_ok_and(|(it, _): (Greeting, _)| it.refusal.is_none())
    }
}
