//! `vblk check`: validates the config, and draws its graph.

use std::path::Path;

use serde_json::{Value, json};
use vblk_config::{Address, Config, Kind, Layer, format_size};
use vblk_supervisor::check_classifiers;

use crate::client::misuse;
use crate::render::{Drawn, pretty, print, row, tree};

const MAX_VOLUMES_NAMED: usize = 8;

pub fn run(path: &Path, json: bool) -> anyhow::Result<()> {
    let config = Config::load(path, vblk_kinds::ALL)?;
    check_classifiers(&config).map_err(|error| misuse(format!("{error:#}")))?;
    print(&if json { pretty(&to_json(&config)) } else { render(&config) })
}

fn render(config: &Config) -> String {
    let nodes = config.nodes.iter().map(|node| {
        let mut facts = match &node.kind {
            Kind::File(file) => [file.path.display().to_string()]
                .into_iter()
                .chain(file.size.map(format_size))
                .collect(),
            Kind::Nvme(nvme) => vec![nvme.pci.clone()],
            Kind::Remote(remote) => vec![remote.url.clone()],
            // A pool has a row below each of its disks.
            Kind::Layer(Layer { volumes: Some(all), facts, .. })
                if all.len() > MAX_VOLUMES_NAMED =>
            {
                facts.iter().cloned().chain([format!("{} volumes", all.len())]).collect()
            }
            Kind::Layer(layer) => {
                let volumes = layer.volumes.iter().flatten();
                let volumes = volumes.map(|(name, size)| format!("{name} {}", format_size(*size)));
                layer.facts.iter().cloned().chain(volumes).collect()
            }
            Kind::Function(function) => vec![function.exec.display().to_string()],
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

fn to_json(config: &Config) -> Value {
    let nodes = config.nodes.iter().map(|node| {
        let on: Vec<_> = node.on.iter().map(|edge| config.edge_name(*edge)).collect();
        json!({"name": node.name, "kind": node.kind.name(), "on": on})
    });
    json!({"nodes": nodes.collect::<Vec<_>>()})
}
