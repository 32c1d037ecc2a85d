//! `vblk mirror`: looking after a mirror's legs.

use std::path::Path;

use anyhow::{bail, ensure};
use clap::Subcommand;
use serde_json::json;
use vblk_config::{Config, format_size};
use vblk_function::Health;
use vblk_mirror::Scrubbed;
use vblkd::control;
use vblkd::supervisor::{self, Job};

use crate::client::{find, misuse, status, with_node};
use crate::progress::{self, Line};
use crate::render::{pretty, print, row, table};

#[derive(Subcommand)]
pub enum Command {
    /// Declare one leg the truth; the others are overwritten with it
    Force { name: String, leg: String },
    /// Wait until a resync has ended; fails if the mirror is not whole then
    Wait { name: String },
    /// Compare the legs; fails if they differ and are not repaired
    Scrub {
        name: String,
        /// Write what most legs have, or else what has been read so far, over the rest
        #[arg(long)]
        repair: bool,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
}

pub fn run(command: Command, path: &Path) -> anyhow::Result<()> {
    match command {
        Command::Force { name, leg } => force(Config::load(path)?, &name, &leg),
        Command::Wait { name } => wait(path, &name),
        Command::Scrub { name, repair, json } => {
            let params = json!({"mirror": name, "repair": repair});
            let reply = with_node(path, "mirror", &name, |call| {
                progress::during(call, &name, || call("mirror.scrub", params))
            })?;
            let found = serde_json::from_value::<Scrubbed>(reply.clone())?;
            print(&if json { pretty(&reply) } else { render(&found) })?;
            let hint = if repair { "not all could be repaired" } else { "--repair mends that" };
            ensure!(found.repaired == found.damaged, "the legs of {name} differ; {hint}");
            Ok(())
        }
    }
}

fn wait(path: &Path, name: &str) -> anyhow::Result<()> {
    let line = Line::default();
    loop {
        let status = status(path, "status")?;
        let mirror = find(&status, name, "mirror")?;
        match mirror.state {
            Health::Ok => break,
            Health::Resyncing | Health::Restarting => {}
            Health::Degraded if mirror.progress.is_some() => {}
            state => bail!("mirror \"{name}\" is {state}: {}", mirror.detail),
        }
        line.show(mirror);
        std::thread::sleep(progress::EVERY);
    }
    drop(line);
    print(&format!("mirror \"{name}\" is whole\n"))
}

fn render(found: &Scrubbed) -> String {
    let mut rows = vec![row(["LEG", "OFFSET", "LENGTH", "FAULT"])];
    for fault in &found.faults {
        let (leg, what) = (
            fault.leg.replace(char::is_control, " "),
            if fault.unreadable { "unreadable" } else { "differs" },
        );
        rows.push(row([&leg, &fault.offset.to_string(), &format_size(fault.length), what]));
    }
    let [compared, damaged, repaired] =
        [found.compared, found.damaged, found.repaired].map(format_size);
    match found.damaged {
        0 => format!("compared {compared}: the legs are identical\n"),
        _ => {
            format!("{}compared {compared}: {damaged} damaged, {repaired} repaired\n", table(&rows))
        }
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
