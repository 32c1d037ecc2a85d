//! `vblk trace`: records requests, and shows where their time went.

mod perfetto;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context as _;
use clap::Args;
use serde::Deserialize;
use serde_json::json;
use vblk_config::format_size;
use vblk_router::{Class, Place};
use vblk_supervisor::control::trace::{Hop, Trace};

use crate::client::call;
use crate::commands::parse_seconds;
use crate::render::{bar, print, row, table, time};
use perfetto::Output;

#[derive(Args)]
pub struct Options {
    /// Only this disk's requests
    disk: Option<String>,
    /// How long to record, at most
    #[arg(short, long, default_value = "1", value_parser = parse_seconds)]
    seconds: Duration,
    /// Also write every request to this file, which Perfetto opens
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Print every request as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(options: &Options, path: &Path) -> anyhow::Result<()> {
    let refused =
        || format!("{} cannot be written", options.output.clone().unwrap_or_default().display());
    let output = options.output.as_deref().map(Output::open).transpose().with_context(refused)?;
    let params = json!({"disk": options.disk, "seconds": options.seconds.as_secs_f64()});
    let reply = call(path, "trace", params)?;
    let Trace { requests, full } = Trace::deserialize(&reply)?;
    if full {
        log::info!("the trace ended early, with the {} requests that fit", requests.len());
    } else if requests.is_empty() {
        log::info!("no request came and ended in that time");
    }
    print(&if options.json { format!("{reply}\n") } else { render(&requests) })?;
    output.map_or(Ok(()), |output| output.write(&requests)).with_context(refused)
}

fn took(hop: &Hop) -> u64 {
    hop.end.saturating_sub(hop.start)
}

/// What the requests have spent at each node and place, in the order in which they came there.
#[derive(Default)]
struct Spent<'a>(Vec<((&'a str, Place), u64)>);

impl<'a> Spent<'a> {
    /// Gives each instant from `from` on to one hop: of those that run side by side, the first.
    fn add(&mut self, hop: &'a Hop, from: u64, until: u64) {
        let key = (hop.node.as_str(), hop.place);
        let index = self.0.iter().position(|(known, _)| *known == key).unwrap_or_else(|| {
            self.0.push((key, 0));
            self.0.len() - 1
        });
        let mut at = from;
        for inner in &hop.hops {
            let start = inner.start.clamp(at, until);
            self.0[index].1 += start - at;
            at = inner.end.clamp(start, until);
            self.add(inner, start, at);
        }
        self.0[index].1 += until - at;
    }
}

fn summary(requests: &mut [&Hop]) -> String {
    requests.sort_by_key(|request| took(request));
    let (first, count) = (requests[0], requests.len());
    let mut spent = Spent::default();
    requests.iter().for_each(|it| spent.add(it, it.start, it.start + took(it)));
    let total: u64 = requests.iter().map(|request| took(request)).sum();
    let mut rows = vec![row(["  NODE", "IN", "MEAN", "SHARE"])];
    for ((node, place), sum) in spent.0.into_iter().filter(|((_, it), _)| *it != Place::Own) {
        let percent = (200 * sum / total.max(1)).div_ceil(2);
        let share = format!("{percent:3}% {}", bar(percent).trim_end_matches('░'));
        rows.push(row([
            &format!("  {node}"),
            &place.to_string(),
            &time(sum / count as u64),
            &share,
        ]));
    }
    let [mean, median, p99] =
        [total / count as u64, took(requests[count / 2]), took(requests[count * 99 / 100])]
            .map(time);
    let own = if first.place == Place::Own { "'s own I/O" } else { "" };
    format!(
        "{}{own}, {}: {count} requests, mean {mean}, median {median}, 99th percentile {p99}\n{}\n",
        first.node,
        first.op,
        table(&rows)
    )
}

fn hop_by_hop(hop: &Hop, origin: u64, depth: usize, rows: &mut Vec<Vec<String>>) {
    /// A large request can have thousands.
    const SHOWN: usize = 8;
    let (indent, failed) = ("  ".repeat(depth), if hop.failed { ", failed" } else { "" });
    let what = match hop.op {
        Class::Flush => format!("flush{failed}"),
        op => format!("{op} {} at {}{failed}", format_size(hop.length), hop.offset),
    };
    let (after, took) = (time(hop.start.saturating_sub(origin)), time(took(hop)));
    rows.push(row([
        &format!("{indent}{}", hop.node),
        &hop.place.to_string(),
        &after,
        &took,
        &what,
    ]));
    hop.hops.iter().take(SHOWN).for_each(|inner| hop_by_hop(inner, origin, depth + 1, rows));
    if let more @ 1.. = hop.hops.len().saturating_sub(SHOWN) {
        rows.push(row([&format!("{indent}  and {more} more")]));
    }
}

fn render(requests: &[Hop]) -> String {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for it in requests {
        groups.entry((it.place == Place::Own, &it.node, it.op)).or_default().push(it);
    }
    let mut text: String = groups.values_mut().map(|group| summary(group)).collect();
    if let Some(slowest) = requests.iter().max_by_key(|it| (it.place != Place::Own, took(it))) {
        let mut rows = vec![row(["  NODE", "IN", "AFTER", "TOOK"])];
        hop_by_hop(slowest, slowest.start, 1, &mut rows);
        text += &format!("The slowest request\n{}", table(&rows));
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    pub fn hop(node: &str, start: u64, end: u64, hops: Vec<Hop>) -> Hop {
        let (node, place, op) = (node.into(), Place::Router, Class::Write);
        Hop { node, place, op, offset: 0, length: 512, failed: false, start, end, hops }
    }

    /// Its legs overlap, and the second has a hop that would also fit into the first.
    pub fn mirrored() -> Hop {
        let second = hop("b", 30, 90, vec![hop("c", 40, 45, vec![]), hop("d", 45, 70, vec![])]);
        hop("top", 0, 100, vec![hop("a", 10, 50, vec![]), second])
    }

    #[test]
    fn each_instant_is_counted_once() {
        let (request, mut spent) = (mirrored(), Spent::default());
        spent.add(&request, 0, 100);
        let spent: Vec<_> = spent.0.iter().map(|((node, _), time)| (*node, *time)).collect();
        assert_eq!(spent, [("top", 20), ("a", 40), ("b", 20), ("c", 0), ("d", 20)]);
    }
}
