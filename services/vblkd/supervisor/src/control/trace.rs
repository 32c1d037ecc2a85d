//! The method `trace`: has the workers record for a while, and makes trees of their spans.

use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use vblk_os::shm;
use vblk_router::{Class, Place, Span, Traces};

use super::{Caller, Error, Server, find, parse};

const MAX_SECONDS: f64 = 60.0;
const LOOK_EVERY: Duration = Duration::from_millis(20);

#[derive(Debug, Deserialize, Serialize)]
pub struct Trace {
    /// In the order of their starts.
    pub requests: Vec<Hop>,
    /// It ended early, because a worker had no room for more.
    pub full: bool,
}

/// The time that a request spent at a node and below it.
#[derive(Debug, Deserialize, Serialize)]
pub struct Hop {
    pub node: String,
    pub place: Place,
    pub op: Class,
    pub offset: u64,
    pub length: u64,
    pub failed: bool,
    /// In nanoseconds, from an instant that is the same for the whole trace.
    pub start: u64,
    pub end: u64,
    /// In the order of their starts.
    pub hops: Vec<Hop>,
}

#[derive(Debug)]
pub(crate) struct Tracer {
    pub memory: Arc<OwnedFd>,
    /// The number of the last trace. Held while one runs.
    last: Mutex<u64>,
}

impl Tracer {
    pub fn new(workers: usize) -> io::Result<Self> {
        let memory = shm::create("vblk-traces", Traces::bytes_for(workers))?;
        Ok(Self { memory: memory.into(), last: Mutex::new(0) })
    }
}

/// A span comes after all that lie in it. What is left over belongs to requests that did not end.
fn trees(spans: impl Iterator<Item = Span>, names: &[Option<String>]) -> Vec<Hop> {
    let mut inside = HashMap::<u64, Vec<Hop>>::new();
    for Span { id, parent, node, place, class: op, failed, offset, len: length, start, end } in
        spans
    {
        let mut hops = inside.remove(&id).unwrap_or_default();
        hops.sort_by_key(|hop| hop.start);
        let node = names.get(node).cloned().flatten().unwrap_or_else(|| "?".into());
        let hop = Hop { node, place, op, offset, length, failed, start, end: end.max(start), hops };
        inside.entry(parent).or_default().push(hop);
    }
    inside.remove(&0).unwrap_or_default()
}

impl Server {
    pub(super) fn trace(&self, params: &Value, caller: &Caller) -> Result<Value, Error> {
        let seconds = parse::<Option<f64>>(params, "seconds")?.unwrap_or(1.0);
        if seconds <= 0.0 || seconds > MAX_SECONDS {
            return Err(Error::misuse(format!(
                "a trace lasts over 0 and up to {MAX_SECONDS} seconds"
            )));
        }
        let disk: Option<String> = parse(params, "disk")?;
        disk.iter().try_for_each(|name| find(&self.config(), name, "disk").map(drop))?;
        let names = self.executor.query(|executor| Ok(executor.names())).map_err(Error::failed)?;
        let disk = disk.and_then(|disk| names.iter().position(|name| name.as_ref() == Some(&disk)));

        let busy = |_| Error::failed("another trace is running");
        let mut number = self.tracer.last.try_lock().map_err(busy)?;
        let traces = Traces::new(shm::map(&self.tracer.memory).map_err(Error::failed)?);
        *number += 1;
        traces.start(*number, disk);
        let end = Instant::now() + Duration::from_secs_f64(seconds);
        while let Some(left) = end.checked_duration_since(Instant::now())
            && !traces.is_full(*number)
            && !caller.has_left()
        {
            std::thread::sleep(left.min(LOOK_EVERY));
        }
        traces.stop();
        let mut requests: Vec<_> = traces.spans(*number).flat_map(|it| trees(it, &names)).collect();
        requests.sort_by_key(|request| request.start);
        Ok(json!(Trace { requests, full: traces.is_full(*number) }))
    }
}
