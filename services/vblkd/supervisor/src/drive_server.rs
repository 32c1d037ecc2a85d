//! What pcid-spawner starts for each NVMe drive on Redox: a small stack of nvmed and a router,
//! with a disk for every namespace and partition, under the scheme that Redox expects.
//!
//! The supervisor holds the calls, so a file system on the drive notices the death of neither. It
//! needs no root file system, and so has no config file, run directory or control socket.

use vblk_config::{Config, Disk, Edge, Kind, Node, Nvme};
use vblk_nvmed::Identity;
use vblk_os::pci::host;

use crate::run::{Job, open_for, run_bare};

/// Redox's name for each part of a drive that can be served, and a config's. Redox counts
/// partitions from 0, in the order of the table.
fn parts(identity: &Identity) -> Vec<(String, String)> {
    let mut parts = Vec::new();
    for namespace in identity.namespaces.iter().filter(|it| it.size.is_some()) {
        let id = namespace.id;
        let served = namespace.partitions.iter().enumerate().filter(|(_, it)| it.problem.is_none());
        parts.push((id.to_string(), id.to_string()));
        parts.extend(
            served.map(|(index, it)| (format!("{id}p{index}"), format!("{id}p{}", it.number))),
        );
    }
    parts
}

fn config(pci: &str, parts: Vec<(String, String)>) -> Config {
    let exports = parts.iter().map(|(_, export)| export.clone()).collect();
    let kind = Kind::Nvme(Nvme { pci: pci.into() });
    let mut nodes = vec![Node { name: pci.into(), kind, on: Vec::new(), exports, writes: true }];
    nodes.extend(parts.into_iter().enumerate().map(|(export, (name, serial))| {
        let kind = Kind::Disk(Disk { serial: Some(serial), ..Disk::default() }.into());
        Node { name, kind, on: vec![Edge { node: 0, export }], exports: Vec::new(), writes: true }
    }));
    Config::of_nodes(nodes)
}

pub fn run() -> anyhow::Result<()> {
    let (pci, scheme) = host::assigned()?;
    let identity = open_for(
        |server| Ok(server.command("nvme", &pci, "identify", serde_json::Value::Null)?),
        |server| run_bare(config(&pci, Vec::new()), Job::Ask { node: 0, key: None, server }, None),
    )?;
    let parts = parts(&serde_json::from_value(identity)?);
    run_bare(config(&pci, parts), Job::ServeDrive { scheme }, None)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn partitions_have_redoxs_numbers_and_keep_their_own_as_serials() {
        let part = |number, problem: Option<&str>| json!({"number": number, "offset": 0, "size": 0, "problem": problem});
        let identity = json!({"model": "", "serial": "", "firmware": "", "version": "", "queues": 1, "features": [],
        "namespaces": [
            {"id": 1, "partitions": []},
            {"id": 7, "size": 512, "partitions": [part(2, None), part(3, Some("")), part(5, None)]},
        ]});
        let config = config("0000:00:04.0", parts(&serde_json::from_value(identity).unwrap()));
        let disks: Vec<_> = config.nodes[1..]
            .iter()
            .map(|it| (&*it.name, &*config.nodes[0].exports[it.on[0].export]))
            .collect();
        assert_eq!(disks, [("7", "7"), ("7p0", "7p2"), ("7p2", "7p5")]);
    }
}
