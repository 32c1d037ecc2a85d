//! What the `disk` commands ask of a pool. Each step can be repeated, so it outlives the pool's process.

use std::time::{Duration, Instant};

use serde::Deserialize;
use serde_json::json;
use uuid::Uuid;

use crate::control::{Error, Server};

/// How often a step is tried, since a pool may be killed in the middle of it.
const TRIES: usize = 4;
/// How long a pool may take to answer. It obeys its commands in order, so one that has been given up
/// takes effect before the next can look.
const PATIENCE: Duration = Duration::from_secs(60);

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
        self.retry(|pool| pool.describe_once(volume))
    }

    /// The caller has locked the name `volume`, and has seen that the pool does not have it.
    pub fn clone_snapshot(&self, snapshot: &str, volume: &str) -> Result<(), Error> {
        self.retry(|pool| match pool.describe_once(volume)?.volume {
            Some(_) => Ok(()),
            None => pool.server.clone_in_pool(self.name, snapshot, volume).map(drop),
        })
    }

    /// Deletes a volume with its snapshots, unless the pool is another store than `store` by now.
    pub fn delete(&self, volume: &str, store: Uuid) -> Result<(), Error> {
        self.retry(|pool| {
            let delete =
                |name: String| pool.server.command("snap", self.name, "delete", name.into());
            loop {
                let found = pool.describe_once(volume)?;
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

    fn retry<T>(&self, step: impl Fn(&Pool) -> Result<T, Error>) -> Result<T, Error> {
        self.server.check_no_server_is_away(self.name)?;
        let server = Server { patience: Some(PATIENCE), ..self.server.clone() };
        let (pool, began) = (Pool { server: &server, name: self.name }, Instant::now());
        for _ in 1..TRIES {
            match step(&pool) {
                Err(_) if began.elapsed() < PATIENCE => drop(server.status_once_started(self.name)),
                result => return result,
            }
        }
        step(&pool)
    }
}
