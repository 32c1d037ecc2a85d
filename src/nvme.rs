//! `vblk nvme`: the machine's drives, and what a configured one says of itself.

use std::path::{Path, PathBuf};

use clap::Subcommand;
use serde_json::{Value, json};
use vblk_config::{Config, format_size, parse_pci_address};
use vblk_nvmed::{Health, Identity};
use vblk_os::pci::{Drive, host};
use vblk_supervisor::control;

use crate::client::{is_running, with_node};
use crate::render::{pretty, print, row, table};

#[derive(Subcommand)]
pub enum Command {
    /// List the machine's drives, and who has each
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Take a drive from the kernel, until the next boot; never one that is in use
    Bind {
        #[arg(value_parser = parse_pci_address)]
        pci: String,
    },
    /// Give a drive back to the kernel
    Release {
        #[arg(value_parser = parse_pci_address)]
        pci: String,
    },
    /// Serve the drive that Redox's pcid-spawner has started this process for
    #[command(hide = true)]
    Serve,
    /// Show what the config's [nvme.NAME] is, with its namespaces and partitions
    Identify {
        name: String,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Show the health log of the config's [nvme.NAME]
    Health {
        name: String,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
}

pub fn run(command: Command, config: anyhow::Result<PathBuf>) -> anyhow::Result<()> {
    print(&match command {
        Command::Serve => return vblk_supervisor::drive_server::run(),
        Command::List { json: true } => pretty(&serde_json::to_value(host::list())?),
        Command::List { json: false } => drives(&host::list()),
        Command::Bind { pci } => {
            let node = host::bind(&pci)?;
            format!("{pci} is bound; whoever runs vblk must be able to open {}\n", node.display())
        }
        Command::Release { pci } => match host::release(&pci)? {
            Some(driver) => format!("{pci} is with the kernel's {driver} driver\n"),
            None => format!("{pci} is released, and no driver has taken it\n"),
        },
        Command::Identify { name, json } => match ask(&config?, &name, "identify")? {
            reply if json => pretty(&reply),
            reply => identity(&name, &serde_json::from_value(reply)?),
        },
        Command::Health { name, json } => match ask(&config?, &name, "health")? {
            reply if json => pretty(&reply),
            reply => health(&serde_json::from_value(reply)?),
        },
    })
}

fn ask(path: &Path, name: &str, method: &str) -> anyhow::Result<Value> {
    // A running stack asks the drive's server itself.
    if !is_running(path).unwrap_or(false)
        && let Ok(config) = Config::load(path, vblk_kinds::ALL)
        && let Some(answer) = control::ask_server(&config, name, method)
    {
        return answer;
    }
    with_node(path, "nvme", name, |call| call(&format!("nvme.{method}"), json!({"drive": name})))
}

/// A driver's words are not trusted with the terminal.
fn plain(rows: &[Vec<String>]) -> String {
    table(rows).replace(|char: char| char.is_control() && char != '\n', " ")
}

fn or_dash(value: Option<&impl ToString>) -> String {
    value.map_or_else(|| "-".into(), ToString::to_string)
}

fn drives(drives: &[Drive]) -> String {
    let mut rows = vec![row(["PCI", "DRIVER", "IOMMU", "MODEL", "SERIAL", "DEVICES", "IN USE"])];
    rows.extend(drives.iter().map(|drive| {
        vec![
            drive.pci.clone(),
            or_dash(drive.driver.as_ref()),
            or_dash(drive.iommu_group.as_ref()),
            or_dash(drive.model.as_ref()),
            or_dash(drive.serial.as_ref()),
            or_dash(Some(&drive.devices.join(",")).filter(|all| !all.is_empty())),
            or_dash(drive.in_use.as_ref()),
        ]
    }));
    plain(&rows)
}

fn identity(name: &str, it: &Identity) -> String {
    let facts = [
        row(["model", &it.model]),
        row(["serial", &it.serial]),
        row(["firmware", &it.firmware]),
        row(["NVMe", &it.version]),
        row(["largest transfer", &it.max_transfer.map_or("any".into(), format_size)]),
        row(["queues in use", &it.queues.to_string()]),
        row(["features", &it.features.join(", ")]),
    ];
    let mut rows = vec![row(["NAME", "SIZE", "BLOCK"])];
    for namespace in &it.namespaces {
        let (name, block) =
            (format!("{name}/{}", namespace.id), or_dash(namespace.block_size.as_ref()));
        let size = or_dash(namespace.size.map(format_size).as_ref());
        rows.push(row([&name, &size, &block, namespace.problem.as_deref().unwrap_or("")]));
        for part in &namespace.partitions {
            let (name, size) = (format!("{name}p{}", part.number), format_size(part.size));
            rows.push(row([&name, &size, &block, part.problem.as_deref().unwrap_or("")]));
        }
    }
    format!("{}\n{}", plain(&facts), plain(&rows))
}

fn health(it: &Health) -> String {
    let warnings = if it.warnings.is_empty() { "none".into() } else { it.warnings.join("; ") };
    plain(&[
        row(["warnings", &warnings]),
        row(["temperature", &format!("{} °C", it.celsius)]),
        row(["spare left", &format!("{}%", it.spare_percent)]),
        row(["life used", &format!("{}%", it.used_percent)]),
        row(["read", &format_size(it.bytes_read)]),
        row(["written", &format_size(it.bytes_written)]),
        row(["power cycles", &it.power_cycles.to_string()]),
        row(["hours on", &it.power_on_hours.to_string()]),
        row(["unsafe shutdowns", &it.unsafe_shutdowns.to_string()]),
        row(["media errors", &it.media_errors.to_string()]),
        row(["logged errors", &it.logged_errors.to_string()]),
    ])
}
