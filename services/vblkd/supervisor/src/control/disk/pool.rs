//! What the `disk` commands ask of a pool. Each step can be repeated, so it outlives the pool's process.

use std::time::{Duration, Instant};

use serde::Deserialize;
use serde_json::json;
use uuid::Uuid;
use vblk_function::Health;

use crate::control::{Error, Server};

/// How often a step is tried, since a pool may be killed in the middle of it.
const TRIES: usize = 4;
/// The longest wait for a pool that is restarting, before each further try.
const RESTART_PATIENCE: Duration = Duration::from_secs(10);
const LOOK_EVERY: Duration = Duration::from_millis(20);

/// The answer to a pool's command `describe`.
#[derive(Deserialize)]
pub(super) struct Description {
    store: [u8; 16],
    pub volume: Option<Volume>,
}

/// A volume or a snapshot.
#[derive(Deserialize)]
pub(super) struct Volume {
    pub size: u64,
    /// Some of its snapshots. Empty only if it has none.
    snapshots: Vec<String>,
    /// Where the data starts, if it begins with a LUKS header.
    pub luks_data_offset: Option<u64>,
}

impl Description {
    /// Tells the pool from another that has had its name.
    pub fn store(&self) -> Uuid {
        Uuid::from_bytes(self.store)
    }
}

pub(super) struct Pool<'a> {
    pub server: &'a Server,
    pub name: &'a str,
}

impl Pool<'_> {
    /// `volume` is `VOLUME` or `VOLUME@NAME`.
    pub fn describe(&self, volume: &str) -> Result<Description, Error> {
        self.retry(|| self.describe_once(volume))
    }

    /// The caller has locked the name `volume`, and has seen that the pool does not have it.
    pub fn clone_snapshot(&self, snapshot: &str, volume: &str) -> Result<(), Error> {
        self.retry(|| match self.describe_once(volume)?.volume {
            Some(_) => Ok(()),
            None => self.server.clone_in_pool(self.name, snapshot, volume).map(drop),
        })
    }

    /// Deletes a volume with its snapshots, unless the pool is another store than `store` by now.
    pub fn delete(&self, volume: &str, store: Uuid) -> Result<(), Error> {
        let delete = |name: String| self.server.command("snap", self.name, "delete", name.into());
        self.retry(|| {
            loop {
                let found = self.describe_once(volume)?;
                if found.store() != store {
                    log::warn!("pool \"{}\" is another one now, and keeps its volumes", self.name);
                    return Ok(());
                }
                let Some(Volume { snapshots, .. }) = found.volume else { return Ok(()) };
                if snapshots.is_empty() {
                    return delete(volume.to_owned()).map(drop);
                }
                for snapshot in snapshots {
                    delete(format!("{volume}@{snapshot}"))?;
                }
            }
        })
    }

    fn describe_once(&self, volume: &str) -> Result<Description, Error> {
        let answer = self.server.command("snap", self.name, "describe", json!(volume))?;
        Description::deserialize(answer).map_err(Error::failed)
    }

    fn retry<T>(&self, step: impl Fn() -> Result<T, Error>) -> Result<T, Error> {
        let is_restarting =
            || self.server.node_status(self.name).is_ok_and(|it| it.state == Health::Restarting);
        for _ in 1..TRIES {
            if let Ok(result) = step() {
                return Ok(result);
            }
            let began = Instant::now();
            while is_restarting() && began.elapsed() < RESTART_PATIENCE {
                std::thread::sleep(LOOK_EVERY);
            }
        }
        step()
    }
}
