//! `vblk top`: what each node has done between two readings of the counts.

mod screen;

use std::io::{self, IsTerminal, Write};
use std::path::Path;
use std::time::{Duration, Instant};

use clap::Args;
use serde::Serialize;
use serde_json::json;
use vblk_function::Health;
use vblk_function::control::Progress;
use vblk_router::{Flow, Histogram};
use vblk_supervisor::{NodeStatus, Status};

use crate::client::{misuse, status};
use crate::commands::parse_seconds;
use crate::progress;
use crate::render::{Drawn, bytes, count, node_of, or_dash, row, time, tree};
use screen::Screen;

#[derive(Args)]
pub struct Options {
    /// Only these nodes, and what is below them
    #[arg(value_name = "NODE")]
    nodes: Vec<String>,
    /// The time between two frames
    #[arg(short, long, value_name = "SECONDS", default_value = "1", value_parser = parse_seconds)]
    interval: Duration,
    /// Print this many frames one after another, and stop
    #[arg(short = 'n', long, value_name = "N")]
    count: Option<usize>,
    /// Print each frame as a line of JSON
    #[arg(long)]
    json: bool,
}

/// Rates are for a second, and times in nanoseconds.
#[derive(Serialize)]
struct Activity {
    iops: f64,
    bytes: f64,
    p50: Option<u64>,
    p99: Option<u64>,
    #[serde(skip)]
    latency: Histogram,
}

#[derive(Serialize)]
struct Rates<'a> {
    name: &'a str,
    kind: &'a str,
    state: Health,
    read: Activity,
    write: Activity,
    flush: Activity,
    zero: Activity,
    lease_hit_ratio: Option<f64>,
    progress: Option<Progress>,
}

fn rates<'a>(node: &'a NodeStatus, before: &Status, seconds: f64) -> Rates<'a> {
    // A node that a reload has replaced counts from zero again.
    let is_same = |old: &&NodeStatus| {
        old.name == node.name && old.usage.map(|it| it.since) == node.usage.map(|it| it.since)
    };
    let [new, old] = [Some(node), before.nodes.iter().find(is_same)]
        .map(|node| node.and_then(|it| it.traffic.clone()).unwrap_or_default());
    let activity = |new: &Flow, old: &Flow| {
        let latency = new.latency.minus(&old.latency);
        Activity {
            iops: new.requests.saturating_sub(old.requests) as f64 / seconds,
            bytes: new.bytes.saturating_sub(old.bytes) as f64 / seconds,
            p50: latency.permille(500),
            p99: latency.permille(990),
            latency,
        }
    };
    let [read, write, flush, zero] =
        [0, 1, 2, 3].map(|at| activity(new.flows()[at], old.flows()[at]));
    let hits = new.lease_hits.saturating_sub(old.lease_hits);
    let all = hits + new.lease_misses.saturating_sub(old.lease_misses);
    let lease_hit_ratio = (all > 0).then(|| hits as f64 / all as f64);
    let NodeStatus { name, kind, state, progress, .. } = node;
    Rates {
        name,
        kind,
        state: *state,
        read,
        write,
        flush,
        zero,
        lease_hit_ratio,
        progress: *progress,
    }
}

fn render(nodes: &[NodeStatus], rates: &[Rates]) -> String {
    let drawn = nodes.iter().zip(rates).map(|(node, it)| {
        let latency = it.read.latency.plus(&it.write.latency);
        let cells = row([
            &it.state.to_string(),
            &count(it.read.iops + it.write.iops + it.flush.iops + it.zero.iops),
            &bytes(it.read.bytes),
            &bytes(it.write.bytes),
            &or_dash(latency.permille(500).map(time)),
            &or_dash(latency.permille(990).map(time)),
            &or_dash(it.lease_hit_ratio.map(|ratio| format!("{:.0}%", (ratio * 100.0).floor()))),
        ]);
        Drawn { name: &node.name, on: node.on.clone(), cells }
    });
    // Wide enough for any figure, so that the columns hold still.
    let heading =
        ["NODE", "STATE", "IOPS ", "READ/s  ", "WRITE/s ", "P50    ", "P99    ", "LEASED"];
    let mut text = tree(row(heading), &drawn.collect::<Vec<_>>());
    text.extend(nodes.iter().filter_map(progress::describe).map(|line| line + "\n"));
    text
}

fn read(path: &Path, wanted: &[String]) -> anyhow::Result<(Status, Instant)> {
    let (mut status, now) = (status(path, "metrics")?, Instant::now());
    let mut kept: Vec<_> = wanted.iter().map(|edge| node_of(edge).to_owned()).collect();
    if let Some(name) = kept.iter().find(|name| status.nodes.iter().all(|it| it.name != **name)) {
        return Err(misuse(format!("the config has no node {name}")));
    }
    for node in status.nodes.iter().rev() {
        if kept.contains(&node.name) {
            kept.extend(node.on.iter().map(|edge| node_of(edge).to_owned()));
        }
    }
    status.nodes.retain(|node| wanted.is_empty() || kept.contains(&node.name));
    Ok((status, now))
}

pub fn run(options: &Options, path: &Path) -> anyhow::Result<()> {
    let (mut before, mut then) = read(path, &options.nodes)?;
    let is_live = options.count.is_none() && !options.json && io::stdout().is_terminal();
    let mut screen = if is_live { Screen::open()? } else { None };
    for frame in 0..options.count.unwrap_or(usize::MAX) {
        match &mut screen {
            Some(screen) => {
                let soon = if frame == 0 { progress::EVERY } else { Duration::MAX };
                if !screen.stays_for(options.interval.min(soon))? {
                    break;
                }
            }
            None => std::thread::sleep(options.interval),
        }
        let (status, now) = read(path, &options.nodes)?;
        let seconds = (now - then).as_secs_f64();
        let rates: Vec<_> = status.nodes.iter().map(|node| rates(node, &before, seconds)).collect();
        let text = match options.json {
            true => json!({"seconds": seconds, "nodes": rates}).to_string(),
            false => render(&status.nodes, &rates),
        };
        match &mut screen {
            Some(screen) => screen.show(&text)?,
            None => match writeln!(io::stdout(), "{text}") {
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => break,
                result => result?,
            },
        }
        (before, then) = (status, now);
    }
    Ok(())
}
