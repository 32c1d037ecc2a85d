//! `vblk format`: says what would be destroyed, and asks.

use anyhow::ensure;
use vblk_config::{Config, Header, Kind, Layer};
use vblk_supervisor::{self as supervisor, Job};

use crate::client::{confirm, is_running, misuse};

pub fn run(config: Config, name: &str, yes: bool) -> anyhow::Result<()> {
    let node = config.find(name).ok_or_else(|| misuse(format!("the config has no node {name}")))?;
    if let Kind::Disk(_) = config.nodes[node].kind {
        return Err(misuse(format!("disk {name} stores nothing itself; name a node below it")));
    }
    ensure!(config.nodes[node].writes, "{name} is read-only");
    ensure!(!is_running(&config.path)?, "the stack is in use; stop it with `vblk down` first");

    let mut nodes = supervisor::above(&config, node);
    eprintln!("This destroys all that is stored in:");
    for node in nodes.iter().map(|node| &config.nodes[*node]) {
        let on: Vec<_> = node.on.iter().map(|edge| config.edge_name(*edge)).collect();
        let what = match &node.kind {
            Kind::File(file) => file.path.display().to_string(),
            Kind::Nvme(nvme) => format!("whatever the config uses of {}", nvme.pci),
            Kind::Remote(remote) => remote.url.clone(),
            kind if kind.is_pool() => {
                format!("every volume and snapshot, and whatever else is on {}", on.join(", "))
            }
            Kind::Disk(_) | Kind::Layer(Layer { header: Header::None, key: None, .. }) => {
                "all that it shows".into()
            }
            Kind::Layer(_) | Kind::Function(_) => {
                format!("whatever is on {}", on.join(" and "))
            }
        };
        eprintln!("  {} \"{}\": {what}", node.kind.name(), node.name);
    }
    confirm(yes)?;
    nodes.retain(|node| {
        config.nodes[*node].writes && !matches!(config.nodes[*node].kind, Kind::Disk(_))
    });
    supervisor::run(config, Job::Format(nodes))
}
