//! The supervisor's end of [`vblk_function::process::hashing`]. Each link has a thread, which
//! ends when the process at the other end has opened or died.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Condvar, Mutex};

use serde_json::Value;
use vblk_function::process::hashing::LiveHeader;
use vblk_os::Link;

use super::budget::Budget;
use super::place::Place;
use crate::control::{Error, Server};

/// The pool may die while it is being asked.
const TRIES: usize = 3;

#[derive(Debug, Default)]
pub struct Turns {
    budget: Mutex<Budget>,
    freed: Condvar,
}

impl Turns {
    /// Runs `hash` when `bytes` of memory can be spared.
    pub fn take<T>(&self, bytes: u64, hash: impl FnOnce() -> T) -> T {
        let budget = || self.budget.lock().expect("nobody panics with it");
        drop(self.freed.wait_while(budget(), |budget| !budget.try_take(bytes)));
        let result = hash();
        budget().give_back(bytes);
        self.freed.notify_all();
        result
    }
}

/// Asks the pool for the key slots that open a crypt node on a snapshot. For others it is null.
pub fn live_header(server: &Server, places: &[Place]) -> Result<Value, Error> {
    match places.iter().find(|place| place.is_a_snapshot()) {
        Some(place) => server.command_to(&place.pool, "live-header", place.params()),
        None => Ok(Value::Null),
    }
}

/// Returns the end for a crypt process whose header is at `places`.
pub fn serve(server: Server, places: Vec<Place>) -> io::Result<OwnedFd> {
    let (link, theirs) = Link::pair()?;
    std::thread::Builder::new().spawn(move || -> io::Result<()> {
        let ask = || live_header(&server, &places);
        let header = (1..TRIES).fold(ask(), |header, _| header.or_else(|_| ask()));
        let header: LiveHeader = header.map_err(|error| {
            format!("the key slots of its snapshot's volume cannot be read: {error}")
        });
        link.send(&header, &[])?;
        drop(header);
        loop {
            let (bytes, _) = link.receive()?;
            let hash = || link.send(&(), &[]).and_then(|()| link.receive::<u64>());
            server.key_files.turns.take(bytes, hash)?;
        }
    })?;
    Ok(theirs)
}
