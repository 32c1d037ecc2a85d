//! `vblk mirror`: looking after a mirror's legs.

use std::path::Path;

use anyhow::{Context as _, bail, ensure};
use clap::Subcommand;
use serde_json::json;
use vblk_config::{Config, format_size};
use vblk_function::Health;
use vblk_mirror::Scrubbed;
use vblk_supervisor::control;
use vblk_supervisor::{self as supervisor, Job, Preview};

use crate::client::{Call, confirm, find, misuse, status, with_node};
use crate::progress::{self, Line};
use crate::render::{pretty, print, row, table};

#[derive(Subcommand)]
pub enum Command {
    /// Declare one leg the truth; the others are overwritten with it
    Force {
        name: String,
        leg: String,
        /// Do not ask
        #[arg(long)]
        yes: bool,
    },
    /// Wait until a resync has ended; fails if the mirror is not whole then
    Wait { name: String },
    /// Verify all of every leg; fails if damage is found and not repaired
    Scrub {
        name: String,
        /// Write the right data over what is wrong or cannot be read
        #[arg(long)]
        repair: bool,
        /// Where no checksum and no majority decides, take this leg to be right
        #[arg(long, value_name = "LEG", requires = "repair")]
        trust: Option<String>,
        /// End the scrub that is running, which otherwise goes on in the mirror
        #[arg(long, conflicts_with_all = ["repair", "json"])]
        cancel: bool,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
}

pub fn run(command: Command, path: &Path) -> anyhow::Result<()> {
    match command {
        Command::Force { name, leg, yes } => {
            force(Config::load(path, vblk_kinds::ALL)?, &name, &leg, yes)
        }
        Command::Wait { name } => wait(path, &name),
        Command::Scrub { name, cancel: true, .. } => {
            let cancel = |call: Call| call("mirror.cancel_scrub", json!({"mirror": name}));
            with_node(path, "mirror", &name, cancel)?;
            print(&format!("the scrub of mirror \"{name}\" has been cancelled\n"))
        }
        Command::Scrub { name, repair, trust, json, .. } => {
            let params = json!({"mirror": name, "repair": repair, "trust": trust});
            let reply = with_node(path, "mirror", &name, |call| {
                progress::during(call, &name, || call("mirror.scrub", params))
            })?;
            let found = serde_json::from_value::<Scrubbed>(reply.clone())?;
            print(&if json { pretty(&reply) } else { render(&found) })?;
            let hint = match repair {
                _ if found.undecided > 0 => {
                    "nothing says which is right: find that out, and name it with --repair --trust LEG"
                }
                _ if found.lost > 0 => {
                    "no leg is right in places: overwrite those, or accept what a leg has with --repair --trust LEG"
                }
                true => "not all could be repaired",
                false => "--repair mends that",
            };
            let fault = if found.lost > 0 { "are damaged" } else { "differ" };
            ensure!(found.repaired == found.damaged, "the legs of {name} {fault}; {hint}");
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
            match (fault.unreadable, fault.undecided) {
                (true, _) => "unreadable",
                (false, _) if fault.lost => "wrong, as on every leg",
                (false, true) => "differs, and may be right",
                (false, false) => "differs",
            },
        );
        rows.push(row([&leg, &fault.offset.to_string(), &format_size(fault.length), what]));
    }
    let [compared, damaged, repaired] =
        [found.compared, found.damaged, found.repaired].map(format_size);
    match found.damaged {
        0 if found.legs == 1 => format!("compared {compared}: its one leg in sync is sound\n"),
        0 => format!("compared {compared}: the legs are identical\n"),
        _ => {
            format!("{}compared {compared}: {damaged} damaged, {repaired} repaired\n", table(&rows))
        }
    }
}

/// Logs nothing while `run` runs.
pub fn quietly<T>(run: impl FnOnce() -> T) -> T {
    let level = log::max_level();
    log::set_max_level(log::LevelFilter::Off);
    let result = run();
    log::set_max_level(level);
    result
}

/// Says what a force would cost, for a stack that is down. It opens everything read-only.
fn preview(mut config: Config, mirror: usize, leg: &str) -> anyhow::Result<String> {
    config.nodes.iter_mut().for_each(|node| node.writes = false);
    let run = || supervisor::run(config.clone(), Job::Force { mirror, leg: leg.to_owned() });
    // The mirror answers by refusing to open, which is no error to show.
    let refusal = quietly(run).err().and_then(|error| error.downcast::<Preview>().ok());
    let again = || run().err().context("the mirror has not said how stale the leg is")?.downcast();
    refusal.map_or_else(again, Ok).map(|Preview(cost)| cost)
}

fn force(config: Config, name: &str, leg: &str, yes: bool) -> anyhow::Result<()> {
    let mirror = control::find(&config, name, "mirror")?;
    let legs: Vec<_> = config.nodes[mirror].on.iter().map(|edge| config.edge_name(*edge)).collect();
    if !legs.iter().any(|known| known == leg) {
        return Err(misuse(format!(
            "mirror {name} has no leg {leg}; its legs are {}",
            legs.join(", ")
        )));
    }
    ensure!(config.nodes[mirror].writes, "mirror \"{name}\" is read-only");
    let call = |dry_run: bool| {
        let params = json!({"mirror": name, "leg": leg, "dry_run": dry_run});
        control::call(&config.control_socket(), "mirror.force", params)
    };
    let warning = match call(true)? {
        Some(reply) => reply["warning"].as_str().unwrap_or_default().replace(char::is_control, " "),
        None => preview(config.clone(), mirror, leg)?,
    };
    eprintln!("{}", warning.replace(". ", ".\n"));
    confirm(yes)?;
    if call(false)?.is_none() {
        supervisor::run(config, Job::Force { mirror, leg: leg.to_owned() })?;
        log::logger().flush();
    }
    print(&format!(
        "mirror \"{name}\" goes on from leg {leg}, which is copied to the others while the stack is up\n"
    ))
}
