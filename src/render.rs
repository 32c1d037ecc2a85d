//! Results as text for people.

use serde_json::{Value, json};
use vblk_config::{Address, Config, Kind, format_size};

use vblkd::supervisor::{Changes, Status};

/// Lines up columns.
pub fn table(rows: &[Vec<String>]) -> String {
    let width = |column: usize| {
        rows.iter().filter_map(|row| row.get(column)).map(|cell| cell.chars().count()).max()
    };
    let widths: Vec<_> = (0..).map_while(width).collect();
    let line = |row: &Vec<String>| {
        let cells: String =
            row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
        format!("{}\n", cells.trim_end())
    };
    rows.iter().map(line).collect()
}

pub fn row<const N: usize>(cells: [&str; N]) -> Vec<String> {
    cells.map(str::to_owned).into()
}

/// A node to draw: its name, what it sits on, and its further columns.
struct Drawn<'a> {
    name: &'a str,
    on: Vec<String>,
    cells: Vec<String>,
}

/// Draws each node under those that sit on it. One that has several is expanded only once.
fn tree(heading: Vec<String>, nodes: &[Drawn]) -> String {
    let node_of =
        |edge: &str| nodes.iter().position(|node| edge.split('/').next() == Some(node.name));
    let is_top = |index: &usize| {
        !nodes.iter().flat_map(|node| &node.on).any(|edge| node_of(edge) == Some(*index))
    };
    let tops = (0..nodes.len()).filter(is_top).rev();
    let mut todo: Vec<_> = tops.map(|top| (top, nodes[top].name, String::new(), "")).collect();
    let (mut rows, mut drawn) = (vec![heading], vec![false; nodes.len()]);
    while let Some((index, label, indent, branch)) = todo.pop() {
        rows.push(
            [format!("{indent}{branch}{label}")]
                .into_iter()
                .chain(nodes[index].cells.clone())
                .collect(),
        );
        if !std::mem::replace(&mut drawn[index], true) {
            let indent = indent
                + if branch == "├─ " { "│  " } else { &"   "[..branch.chars().count()] };
            for (position, edge) in nodes[index].on.iter().rev().enumerate() {
                let branch = if position == 0 { "└─ " } else { "├─ " };
                todo.extend(
                    node_of(edge).map(|child| (child, edge.as_str(), indent.clone(), branch)),
                );
            }
        }
    }
    table(&rows)
}

pub fn config(config: &Config) -> String {
    let nodes = config.nodes.iter().map(|node| {
        let mut facts = match &node.kind {
            Kind::File(file) => [file.path.display().to_string()]
                .into_iter()
                .chain(file.size.map(format_size))
                .collect(),
            Kind::Nvme(nvme) => vec![nvme.pci.clone()],
            Kind::Remote(remote) => vec![remote.url.clone()],
            Kind::Mirror(_) => vec![],
            Kind::Slice(slice) => vec![format!(
                "{} from {}",
                slice.size.map_or("all".into(), format_size),
                format_size(slice.offset)
            )],
            Kind::Stripe(stripe) => stripe
                .chunk_size
                .iter()
                .map(|it| format!("chunks of {}", format_size((*it).into())))
                .collect(),
            Kind::Cache(cache) => vec![format_size(cache.size)],
            Kind::Function(function) => vec![function.exec.display().to_string()],
            Kind::Snap(snap) => snap
                .volumes
                .iter()
                .map(|(name, size)| format!("{name} {}", format_size(*size)))
                .collect(),
            Kind::Crypt(crypt) => vec![
                if crypt.plain {
                    "plain"
                } else if crypt.luks1 {
                    "luks1"
                } else {
                    "luks2"
                }
                .into(),
                crypt.key_file.as_ref().map_or("asks".into(), |it| it.display().to_string()),
            ],
            Kind::Disk(disk) => {
                let nbd = disk.nbd.iter().map(|address| match address {
                    Address::Unix(path) => format!("nbd {}", path.display()),
                    Address::Tcp(address) => format!("nbd {address}"),
                });
                disk.vhost_user
                    .iter()
                    .map(|path| format!("vhost-user {}", path.display()))
                    .chain(
                        disk.vfio_user.iter().map(|path| format!("vfio-user {}", path.display())),
                    )
                    .chain(nbd)
                    .chain(disk.nvme_tcp.map(|address| format!("nvme-tcp {address}")))
                    .chain(disk.vdisk.iter().map(|path| format!("vdisk {}", path.display())))
                    .chain(disk.iops.map(|iops| format!("{iops} IOPS")))
                    .chain(disk.bandwidth.map(|rate| format!("{}/s", format_size(rate))))
                    .chain(disk.weight.map(|weight| format!("weight {weight}")))
                    .chain(
                        disk.classifier.iter().map(|path| format!("classifier {}", path.display())),
                    )
                    .collect()
            }
        };
        facts.extend((!node.writes).then(|| "read-only".into()));
        let on = node.on.iter().map(|edge| config.edge_name(*edge)).collect();
        Drawn { name: &node.name, on, cells: row([node.kind.name(), &facts.join(", ")]) }
    });
    tree(row(["NODE", "KIND", "DETAIL"]), &nodes.collect::<Vec<_>>())
}

pub fn config_json(config: &Config) -> Value {
    let nodes = config.nodes.iter().map(|node| {
        let on: Vec<_> = node.on.iter().map(|edge| config.edge_name(*edge)).collect();
        json!({"name": node.name, "kind": node.kind.name(), "on": on})
    });
    json!({"nodes": nodes.collect::<Vec<_>>()})
}

pub fn status(status: &Status) -> String {
    let or_dash = |value: Option<String>| value.unwrap_or_else(|| "-".into());
    let pid = |pid: Option<u32>| or_dash(pid.map(|pid| pid.to_string()));
    let nodes = status.nodes.iter().map(|node| {
        let restarts = or_dash(node.process.pid.map(|_| node.process.restarts.to_string()));
        let size = or_dash(node.size.map(format_size));
        let cells = row([
            &node.kind,
            &node.state.to_string(),
            &size,
            &pid(node.process.pid),
            &restarts,
            &node.detail,
        ]);
        Drawn { name: &node.name, on: node.on.clone(), cells }
    });
    let graph =
        tree(row(["NODE", "KIND", "STATE", "SIZE", "PID", "RESTARTS"]), &nodes.collect::<Vec<_>>());
    format!("{graph}router: pid {}, {} restarts\n", pid(status.router.pid), status.router.restarts)
}

pub fn changes(Changes { added, removed, changed, notes }: &Changes) -> String {
    let lists = [("removed", removed), ("added", added), ("changed", changed)];
    let lists = lists.iter().filter(|(_, names)| !names.is_empty());
    let summary =
        lists.map(|(verb, names)| format!("{verb} {}", names.join(", "))).collect::<Vec<_>>();
    let summary =
        if summary.is_empty() { "nothing has changed".into() } else { summary.join("; ") };
    notes.iter().chain([&summary]).map(|line| format!("{line}\n")).collect()
}
