//! `vblk mirror`: looking after a mirror's legs.

use std::path::Path;

use clap::Subcommand;
use serde_json::json;
use vblk_config::Config;
use vblkd::control;
use vblkd::supervisor::{self, Job};

use crate::commands::{misuse, print};

#[derive(Subcommand)]
pub enum Command {
    /// Declare one leg the truth; the others are overwritten with it
    Force { name: String, leg: String },
}

pub fn run(command: Command, path: &Path) -> anyhow::Result<()> {
    match command {
        Command::Force { name, leg } => force(Config::load(path)?, &name, &leg),
    }
}

fn force(config: Config, name: &str, leg: &str) -> anyhow::Result<()> {
    let mirror = control::find(&config, name, "mirror")?;
    let legs: Vec<_> = config.nodes[mirror].on.iter().map(|edge| config.edge_name(*edge)).collect();
    if !legs.iter().any(|known| known == leg) {
        return Err(misuse(format!(
            "mirror {name} has no leg {leg}; its legs are {}",
            legs.join(", ")
        )));
    }
    if control::call(&config.control_socket(), "mirror.force", json!({"mirror": name, "leg": leg}))?
        .is_none()
    {
        supervisor::run(config, Job::Force { mirror, leg: leg.to_owned() })?;
        log::logger().flush();
    }
    print(&format!(
        "mirror \"{name}\" goes on from leg {leg}, which is copied to the others while the stack is up\n"
    ))
}
