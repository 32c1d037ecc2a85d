//! The half of a launch that may wait: opening a key file, a drive or an executable, starting the
//! process, and hearing the greeting of a user's program.

use std::io::ErrorKind;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::Context as _;
use vblk_config::Target;
use vblk_os::pci::{Device, host};
use vblk_os::process::secret;
use vblk_os::scheme;
use vblk_supervisor_core::{KeySource, Launch, Launched, Obstacle, Program};
use zeroize::Zeroizing;

use super::greeting::{self, Trouble};
use super::served;
use crate::control::Server;
use crate::executor::child::Child;
use crate::executor::handle::obstacle;
use crate::executor::programs;
use crate::keys::place::Place;
use crate::keys::{self, Passphrase, Stamp, hashing};

/// What a node that has a passphrase is started with.
pub struct Keys {
    pub server: Server,
    /// Where in pools its header is.
    pub places: Vec<Place>,
    /// The one that came with the job.
    pub given: Option<Passphrase>,
}

pub struct Spawning {
    pub name: String,
    pub title: String,
    pub keys: Keys,
    pub typed: Option<Arc<Zeroizing<Vec<u8>>>>,
    /// An earlier process has had the drive, which is still open.
    pub has_device: bool,
    pub serves_schemes: bool,
    pub is_cancelled: Arc<AtomicBool>,
}

pub enum Spawned {
    /// It waits for its first message.
    Process {
        child: Child,
        program: Program,
        extras: Extras,
    },
    Connection(vblk_vdisk::Connection),
}

/// What has been opened or found out for the process.
#[derive(Default)]
pub struct Extras {
    /// Its passphrase, and the link for hashing that.
    pub key: Vec<OwnedFd>,
    /// What a user's program says of itself.
    pub changes_data: bool,
    pub device: Option<Device>,
    /// A disk in another scheme, with its size and its block size.
    pub scheme_disk: Option<(OwnedFd, u64, u32)>,
}

impl Spawning {
    pub fn spawn(self, Launch { program, what }: &Launch) -> Result<Spawned, Obstacle> {
        let mut extras = Extras::default();
        let role = match what {
            Launched::UsersFunction { .. } => return self.spawn_users(program),
            Launched::Function { role, key, .. } => {
                let key = key.as_ref().map(|source| self.open_key(source)).transpose();
                extras.key = key.map_err(obstacle)?.unwrap_or_default();
                role
            }
            Launched::Remote(remote, terms) => {
                if let Target::Scheme(path) = &remote.target {
                    // A predecessor's last call holds it, which is what fences that call.
                    let (disk, size, block_size) = match scheme::open_disk(path, terms.is_written) {
                        Err(error) if error.kind() == ErrorKind::WouldBlock => {
                            return Err(taken(&remote.url));
                        }
                        other => other
                            .with_context(|| format!("{} cannot be opened", remote.url))
                            .map_err(obstacle)?,
                    };
                    extras.scheme_disk = Some((disk.into(), size, block_size));
                }
                "remote"
            }
            Launched::Drive { drive, start, usage, workers } => {
                if let Some(scheme) = host::scheme_of(&drive.pci).filter(|_| !self.has_device) {
                    let connection =
                        served::connect(&scheme, &start.exports, usage, &self.is_cancelled);
                    return connection.map(Spawned::Connection).map_err(obstacle);
                }
                if !self.has_device {
                    // The kernel takes a moment to reset a drive that a killed stack has left.
                    let rings = workers.len() + usize::from(self.serves_schemes);
                    extras.device = Some(match Device::open(&drive.pci, rings + 1) {
                        Err(error) if error.kind() == ErrorKind::WouldBlock => {
                            return Err(taken(&format!("{}, or its IOMMU group,", drive.pci)));
                        }
                        other => other.map_err(|error| obstacle(error.into()))?,
                    });
                }
                "nvmed"
            }
        };
        let child = Child::spawn(programs::executable(program), role, &self.name, self.title);
        let child = child.context("it cannot be started").map_err(obstacle)?;
        Ok(Spawned::Process { child, program: program.clone(), extras })
    }

    /// Without a passphrase to be had, there are no handles, and the process asks for one.
    fn open_key(&self, source: &KeySource) -> anyhow::Result<Vec<OwnedFd>> {
        let Keys { server, places, given } = &self.keys;
        let key = match source {
            KeySource::File(path) => {
                let file = keys::open_key(path)?;
                if let Some(file) = &file {
                    server.key_files.trust(&self.name, Stamp::of(file)?);
                }
                file.map(Into::into)
            }
            KeySource::Typed => self.typed.clone().map(keys::pipe_of).transpose()?,
            KeySource::Given => {
                given.as_ref().map(|key| keys::pipe_of(key.bytes.clone())).transpose()?
            }
        };
        let Some(key) = key else { return Ok(Vec::new()) };
        secret::expect_secrets();
        Ok(vec![key, hashing::serve(server.clone(), places.clone())?])
    }

    fn spawn_users(self, program: &Program) -> Result<Spawned, Obstacle> {
        let exec = program.exec.clone().unwrap_or_default();
        let program = match program.file {
            Some(_) => program.clone(),
            None => programs::open_users(&exec).map_err(obstacle)?,
        };
        let child = programs::spawn_users(&program, &self.name, self.title).map_err(obstacle)?;
        match greeting::wait(child.link.clone()) {
            Ok(hello) => {
                let extras = Extras { changes_data: hello.changes_data, ..Extras::default() };
                Ok(Spawned::Process { child, program, extras })
            }
            Err(trouble) => {
                let death = child.reap();
                let how = format!("{} {}", exec.display(), trouble.explain(&death));
                let was_killed = trouble == Trouble::Ended && !death.crashed;
                Err(if was_killed { Obstacle::Killed(how) } else { Obstacle::NoGreeting(how) })
            }
        }
    }
}

fn taken(what: &str) -> Obstacle {
    Obstacle::Taken(format!("{what} is in use by another program or node"))
}
