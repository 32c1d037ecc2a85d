//! `vblk metrics`: every count, in Prometheus's text format 0.0.4.

use std::fmt::Display;
use std::path::Path;

use serde_json::json;
use vblk_function::Health;
use vblk_router::{Class, Flow};
use vblk_snap::Listing;
use vblk_supervisor::{NodeStatus, Status};

use crate::client::{call, try_call};
use crate::render::print;

const STATES: [Health; 6] = {
    use Health::{Degraded, Failed, Full, Ok, Restarting, Resyncing};
    [Ok, Degraded, Resyncing, Full, Restarting, Failed]
};

/// A figure that a node may have: its name, its help, and how to find it.
type Figure = (&'static str, &'static str, fn(&NodeStatus) -> Option<u64>);

#[rustfmt::skip]
const FIGURES: [Figure; 9] = [
    ("node_size_bytes", "The size of a node that has opened.", |it| it.size),
    ("node_restarts_total", "How often a node's process was replaced.", |it| Some(it.process.restarts)),
    ("node_calls_total", "Requests passed to a node's process.", |it| Some(it.calls)),
    ("node_lease_hits_total", "Reads and writes that a lease routed.", |it| Some(it.traffic.as_ref()?.lease_hits)),
    ("node_lease_misses_total", "Reads and writes that found no lease.", |it| Some(it.traffic.as_ref()?.lease_misses)),
    ("pool_used_bytes", "The space that is taken in a pool.", |it| Some(it.space?.used)),
    ("pool_capacity_bytes", "The space that a pool has.", |it| Some(it.space?.capacity)),
    ("disk_errors_total", "Requests to a disk that failed.", |it| Some(it.usage?.errors)),
    ("disk_start_time_seconds", "When a disk's counts began, since 1970.", |it| Some(it.usage?.since)),
];

/// The figures that functions report, with their help.
const GAUGES: [(&str, &str); 4] = [
    ("scrub_compared_bytes", "What a mirror's last finished scrub compared."),
    ("scrub_damaged_bytes", "Where that scrub found a leg wrong or unreadable."),
    ("scrub_repaired_bytes", "How much of that it repaired."),
    ("scrub_finished_seconds", "When that scrub ended, since 1970."),
];

/// A stack that is down is a result too: failing would leave the last figures standing in the file
/// that a collector reads.
pub fn run(path: &Path) -> anyhow::Result<()> {
    let status = try_call(path, "metrics", json!({}))?.map(serde_json::from_value).transpose()?;
    let config = label("config", path.canonicalize()?.display());
    let mut page = Page { text: String::new(), config, family: "" };
    page.family("up", "1 if the stack is running, and 0 if it is not.");
    page.line("", &[], u8::from(status.is_some()));
    if let Some(status) = status {
        add_nodes(&mut page, &status);
        add_volumes(&mut page, path, &status);
    }
    print(&page.text)
}

fn add_volumes(page: &mut Page, path: &Path, status: &Status) {
    let mut volumes = Vec::new();
    for pool in status.nodes.iter().filter(|node| node.kind == "snap") {
        // A pool that has failed or is restarting has none, and its state says so.
        let reply = call(path, "volumes", json!({"pool": pool.name}));
        let listing = reply.ok().and_then(|it| serde_json::from_value::<Listing>(it).ok());
        let all = listing.into_iter().flat_map(|listing| listing.volumes);
        volumes.extend(all.filter(|it| it.created.is_none()).map(|volume| (pool, volume)));
    }
    page.family("volume_size_bytes", "The size of a volume.");
    for (pool, volume) in &volumes {
        page.sample("", pool, &[label("volume", &volume.name)], volume.size);
    }
    page.family("volume_mapped_bytes", "The space that a volume maps, shared or not.");
    for (pool, volume) in &volumes {
        page.sample("", pool, &[label("volume", &volume.name)], volume.mapped);
    }
}

struct Page {
    text: String,
    /// The label that every sample has.
    config: String,
    family: &'static str,
}

fn label(name: &str, value: impl Display) -> String {
    let value = value.to_string().replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
    format!("{name}=\"{value}\"")
}

impl Page {
    fn family(&mut self, name: &'static str, help: &str) {
        let kind = match name {
            _ if name.ends_with("_total") => "counter",
            _ if name.ends_with("_duration_seconds") => "histogram",
            _ => "gauge",
        };
        self.text += &format!("# HELP vblk_{name} {help}\n# TYPE vblk_{name} {kind}\n");
        self.family = name;
    }

    fn line(&mut self, suffix: &str, labels: &[String], value: impl Display) {
        let labels: String = labels.iter().flat_map(|label| [",", label]).collect();
        self.text += &format!("vblk_{}{suffix}{{{}{labels}}} {value}\n", self.family, self.config);
    }

    fn sample(&mut self, suffix: &str, node: &NodeStatus, more: &[String], value: impl Display) {
        let labels = [label("node", &node.name), label("kind", &node.kind)];
        self.line(suffix, &[&labels, more].concat(), value);
    }
}

fn seconds(nanoseconds: u64) -> f64 {
    nanoseconds as f64 / 1e9
}

fn flows(node: &NodeStatus) -> impl Iterator<Item = (Class, &Flow)> {
    Class::ALL.into_iter().zip(node.traffic.iter().flat_map(|traffic| traffic.flows()))
}

fn add_nodes(page: &mut Page, Status { router, nodes }: &Status) {
    page.family("router_restarts_total", "How often the router was replaced.");
    page.line("", &[], router.restarts);
    page.family("node_state", "1 for the state that a node is in, and 0 for the others.");
    for (node, state) in nodes.iter().flat_map(|node| STATES.map(|state| (node, state))) {
        page.sample("", node, &[label("state", state)], u8::from(node.state == state));
    }
    page.family("node_progress_ratio", "How much of a long job is done.");
    for (node, it) in nodes.iter().filter_map(|node| Some((node, node.progress?))) {
        page.sample("", node, &[label("job_name", it.job)], f64::from(it.percent) / 100.0);
    }
    for (name, help, find) in FIGURES {
        page.family(name, help);
        for (node, value) in nodes.iter().filter_map(|node| Some((node, find(node)?))) {
            page.sample("", node, &[], value);
        }
    }
    for (name, help) in GAUGES {
        page.family(name, help);
        for (node, value) in nodes.iter().filter_map(|node| Some((node, node.gauges.get(name)?))) {
            page.sample("", node, &[], value);
        }
    }
    page.family("mirror_healed_bytes_total", "What a leg has had wrong, and has been given again.");
    for (node, (leg, bytes)) in
        nodes.iter().flat_map(|it| it.healed_bytes.iter().map(move |leg| (it, leg)))
    {
        page.sample("", node, &[label("leg", leg)], bytes);
    }
    let all_flows = || nodes.iter().flat_map(|node| flows(node).map(move |flow| (node, flow)));
    page.family("node_requests_total", "Requests that reached a node, or succeeded on a disk.");
    all_flows().for_each(|(node, (op, it))| page.sample("", node, &[label("op", op)], it.requests));
    page.family("node_bytes_total", "The length of those requests.");
    all_flows().for_each(|(node, (op, it))| page.sample("", node, &[label("op", op)], it.bytes));

    let disks = || nodes.iter().filter_map(|node| Some((node, node.usage?)));
    page.family(
        "disk_throttled_seconds_total",
        "The time that requests waited for a limit or share.",
    );
    disks().for_each(|(disk, it)| page.sample("", disk, &[], seconds(it.waited_nanoseconds)));
    page.family("disk_request_duration_seconds", "The time of the requests that succeeded.");
    for (disk, usage) in disks() {
        for ((op, Flow { latency, .. }), tally) in flows(disk).zip(usage.tallies()) {
            let (op, all) = (label("op", op), latency.below(u64::MAX));
            // From 1 µs to 17 s, each four times the last.
            for limit in (10..=34).step_by(2).map(|power| 1 << power) {
                let labels = [op.clone(), label("le", seconds(limit))];
                page.sample("_bucket", disk, &labels, latency.below(limit));
            }
            page.sample("_bucket", disk, &[op.clone(), label("le", "+Inf")], all);
            let op = [op];
            page.sample("_sum", disk, &op, seconds(tally.nanoseconds));
            page.sample("_count", disk, &op, all);
        }
    }
}
