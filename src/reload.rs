//! `vblk reload`: switches the running stack to the changed config.

use std::path::Path;

use serde_json::json;
use vblk_config::Config;
use vblk_supervisor::Changes;

use crate::client::{call, is_running};
use crate::render::{pretty, print};

pub fn run(path: &Path, force: bool, overwrite: &[String], json: bool) -> anyhow::Result<()> {
    // A running stack checks the config itself.
    if !is_running(path)? {
        Config::load(path, vblk_kinds::ALL)?;
    }
    let changes = call(path, "reload", json!({"force": force, "overwrite": overwrite}))?;
    print(&if json { pretty(&changes) } else { render(&serde_json::from_value(changes)?) })
}

fn render(Changes { added, removed, changed, notes }: &Changes) -> String {
    let lists = [("removed", removed), ("added", added), ("changed", changed)];
    let lists = lists.iter().filter(|(_, names)| !names.is_empty());
    let summary =
        lists.map(|(verb, names)| format!("{verb} {}", names.join(", "))).collect::<Vec<_>>();
    let summary =
        if summary.is_empty() { "nothing has changed".into() } else { summary.join("; ") };
    notes.iter().chain([&summary]).map(|line| format!("{line}\n")).collect()
}
