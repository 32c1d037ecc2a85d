//! A trace in the JSON Trace Event Format, which Perfetto and Chrome open.
//!
//! Each disk is a process there. Slices of one thread have to nest, so a thread is a *lane*: a
//! request takes one that is free, and so does each hop that runs beside another.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::FileTypeExt;
use std::path::Path;

use anyhow::ensure;
use serde_json::{Value, json};
use vblk_router::Place;
use vblk_supervisor::control::trace::Hop;

struct Process {
    id: usize,
    /// When each lane is free again.
    lanes: Vec<u64>,
}

impl Process {
    /// `lane` is that of the hop that this one lies in, if there is room in it.
    fn add(&mut self, hop: &Hop, lane: Option<usize>, request: usize, events: &mut Vec<Value>) {
        let lane = lane.unwrap_or_else(|| {
            let free = self.lanes.iter().position(|free| *free < hop.start);
            let lane = free.unwrap_or(self.lanes.len());
            self.lanes.resize(self.lanes.len().max(lane + 1), 0);
            self.lanes[lane] = hop.end;
            lane
        });
        let Hop { node, place, op, offset, length, failed, .. } = hop;
        let name = match place {
            Place::Process | Place::Limit => format!("{node}: {place}"),
            _ => format!("{node}: {op}"),
        };
        let [start, took] = [hop.start, super::took(hop)].map(|time| time as f64 / 1000.0);
        events.push(json!({
            "ph": "X", "pid": self.id, "tid": self.id << 16 | (lane + 1), "name": name, "cat": place,
            "ts": start, "dur": took,
            "args": {"request": request, "offset": offset, "length": length, "failed": failed},
        }));
        let mut free = hop.start;
        for inner in &hop.hops {
            let fits = inner.start >= free && inner.end <= hop.end;
            free = if fits { inner.end } else { free };
            self.add(inner, fits.then_some(lane), request, events);
        }
    }
}

fn events(requests: &[Hop]) -> Vec<Value> {
    let (mut processes, mut events) = (BTreeMap::new(), Vec::new());
    for (number, request) in requests.iter().enumerate() {
        let id = processes.len() + 1;
        let process = processes.entry(&request.node).or_insert_with(|| {
            let args = json!({"name": request.node});
            events.push(json!({"ph": "M", "pid": id, "name": "process_name", "args": args}));
            Process { id, lanes: Vec::new() }
        });
        process.add(request, None, number, &mut events);
    }
    events
}

/// A file that holds nothing, or an earlier trace.
pub struct Output(File);

impl Output {
    const HEAD: &str = r#"{"displayTimeUnit":"ns","traceEvents":"#;

    /// One slip of the shell's completion would otherwise destroy an image or a key.
    pub fn open(path: &Path) -> anyhow::Result<Self> {
        let file = File::options().write(true).create(true).truncate(false).open(path)?;
        let (kind, mut head) = (file.metadata()?.file_type(), Vec::new());
        ensure!(!kind.is_block_device(), "it is a block device");
        if kind.is_file() {
            File::open(path)?.take(Self::HEAD.len() as u64).read_to_end(&mut head)?;
        }
        ensure!(
            head.is_empty() || head == Self::HEAD.as_bytes(),
            "it holds something other than a trace"
        );
        Ok(Self(file))
    }

    pub fn write(mut self, requests: &[Hop]) -> io::Result<()> {
        if self.0.metadata()?.is_file() {
            self.0.set_len(0)?;
        }
        self.0.write_all(format!("{}{}}}", Self::HEAD, json!(events(requests))).as_bytes())
    }
}

#[cfg(test)]
mod tests {
    use super::super::tests::{hop, mirrored};
    use super::*;

    #[test]
    fn what_overlaps_gets_a_lane_of_its_own() {
        let events =
            events(&[mirrored(), hop("top", 95, 99, vec![]), hop("top", 101, 102, vec![])]);
        let lanes: Vec<_> =
            events[1..].iter().map(|it| it["tid"].as_u64().unwrap() & 0xffff).collect();
        assert_eq!(lanes, [1, 1, 2, 2, 2, 2, 1]);
    }
}
