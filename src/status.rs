//! `vblk status`: the graph with each node's health, and what to do next.

use std::path::Path;

use anyhow::ensure;
use serde::Deserialize;
use serde_json::json;
use vblk_config::format_size;
use vblk_function::Health;
use vblk_function::control::Cause;
use vblk_supervisor::{NodeStatus, Status};

use crate::client::call;
use crate::progress;
use crate::render::{Drawn, node_of, or_dash, pretty, print, row, tree};

/// In percent. The pool logs its first warning there.
const FILLING: u64 = 80;

pub fn run(path: &Path, json: bool, check: bool) -> anyhow::Result<()> {
    let reply = call(path, "status", json!({}))?;
    let status = Status::deserialize(&reply)?;
    print(&if json { pretty(&reply) } else { render(&status) })?;
    let unwell = status.nodes.iter().filter(|node| node.state != Health::Ok);
    let unwell: Vec<_> = unwell.map(|node| format!("{} is {}", node.name, node.state)).collect();
    ensure!(!check || unwell.is_empty(), "{}", unwell.join(", "));
    Ok(())
}

fn render(Status { router, nodes }: &Status) -> String {
    let drawn = nodes.iter().map(|node| {
        let client = node.client.as_ref().map(|client| format!("written by {client}"));
        let detail = [Some(node.detail.clone()).filter(|it| !it.is_empty()), client];
        let cells = row([
            &node.kind,
            &node.state.to_string(),
            &or_dash(node.size.map(format_size)),
            &or_dash(node.process.pid),
            &or_dash(node.process.pid.map(|_| node.process.restarts)),
            &detail.into_iter().flatten().collect::<Vec<_>>().join("; "),
        ]);
        Drawn { name: &node.name, on: node.on.clone(), cells }
    });
    let heading = row(["NODE", "KIND", "STATE", "SIZE", "PID", "RESTARTS"]);
    let mut text = tree(heading, &drawn.collect::<Vec<_>>());
    text += &format!("router: pid {}, {} restarts\n", or_dash(router.pid), router.restarts);
    text.extend(nodes.iter().filter_map(progress::describe).map(|line| line + "\n"));
    let steps = nodes.iter().filter_map(|node| Some((node, advice(node, nodes)?)));
    let steps: String = steps.map(|(node, step)| format!("  {}: {step}\n", node.name)).collect();
    if steps.is_empty() { text } else { format!("{text}\nWhat to do next:\n{steps}") }
}

/// Only the node where a trouble begins has any.
fn advice(node: &NodeStatus, nodes: &[NodeStatus]) -> Option<String> {
    use Health::{Degraded, Failed, Full};
    let NodeStatus { name, state, .. } = node;
    let is_below = |it: &&NodeStatus| node.on.iter().any(|edge| node_of(edge) == it.name);
    let below = |state| nodes.iter().filter(is_below).find(|it| it.state == state);
    let is_filling = node.space.is_some_and(|it| it.used / FILLING >= it.capacity.div_ceil(100));
    let mirror = nodes.iter().find(|it| {
        it.kind == "mirror"
            && it.state == Degraded
            && it.on.iter().any(|edge| node_of(edge) == name)
    });
    let is_for = |cause| node.cause == Some(cause);
    let has_opened = node.size.is_some();
    let room = "delete snapshots (`vblk snap list` shows what each holds), or raise the `size` of \
        what is below it and run `vblk reload`";
    Some(match (node.kind.as_str(), *state) {
        ("file", Degraded) if node.is_adrift && mirror.is_some_and(|it| !it.is_adrift) => {
            format!("move its file back, or fill a new one with `vblk reload --overwrite {name}`")
        }
        ("file", Degraded) if node.is_adrift => {
            "move its file back; if that was deleted, copy its disks off before the stack stops"
                .into()
        }
        ("crypt", Degraded) if node.is_adrift && is_for(Cause::KeyFile) => {
            "put its key file back; if that is lost, copy its disks off before the stack stops"
                .into()
        }
        _ if node.is_adrift => return None,
        ("disk", Degraded) if is_for(Cause::Sockets) => {
            "`vblk down` and `vblk up` make them again".into()
        }
        ("remote", _) if is_for(Cause::TakenOver) => return None,
        ("mirror", Failed) if is_for(Cause::TakenOver) => format!(
            "use the other host. To use this one again, run `vblk down`, and `vblk mirror force {name} LEG` with the leg whose data is to stay"
        ),
        ("mirror", Degraded) if is_for(Cause::ScrubFaults) => format!(
            "`vblk mirror scrub {name}` lists the blocks; mend them with `--repair`, and `--trust LEG` where nothing else decides"
        ),
        ("mirror", Degraded) if is_for(Cause::DataLost) => {
            format!("`vblk mirror scrub {name}` lists the blocks; restore what was in them")
        }
        ("mirror", Degraded) if is_for(Cause::LegFailing) => format!(
            "run `vblk mirror scrub {name} --repair`, and replace that leg; a scrub that finds nothing wrong with it clears this"
        ),
        ("mirror", Degraded) if is_for(Cause::LegSlow) => {
            "see to that leg's drive or server; the leg then returns by itself".into()
        }
        ("mirror", Degraded) if is_for(Cause::OtherHostMayRun) => return None,
        ("mirror", Degraded) if is_for(Cause::LegFull) => {
            "make room on that leg's file system; the leg then returns by itself".into()
        }
        ("mirror", Degraded) if node.progress.is_none() && is_for(Cause::LegOut) => {
            format!(
                "bring the leg back, or give it a new place in the config; then run `vblk reload` (with `--overwrite LEG` to fill it anew) and `vblk mirror wait {name}`"
            )
        }
        (_, Failed | Degraded) if below(Failed).is_some() => return None,
        (_, Full) if below(Full).is_some() => return None,
        ("file", Full) => "make room on its file system".into(),
        ("snap", Full) => room.into(),
        (_, Full) => "make room on what is below it".into(),
        ("snap", Degraded) => {
            format!("`vblk snap check {name}` lists the damage; copy the other volumes off")
        }
        ("nvme", Degraded) => format!("`vblk nvme health {name}` shows the drive's warnings"),
        ("remote", Degraded | Failed) if node.process.pid.is_some() => {
            "see to its server and the network; vblk keeps reconnecting".into()
        }
        ("disk", Failed) if node.classifier.is_some() && has_opened => {
            format!("`vblk classifier load {name} FILE` replaces its classifier")
        }
        (_, Failed) if !has_opened => "mend the cause above, and run `vblk reload`".into(),
        ("file" | "nvme" | "remote", Failed) if mirror.is_some() => return None,
        ("file" | "nvme" | "remote", Failed) => {
            "it may have lost writes; check it, and run `vblk down` and `vblk up`".into()
        }
        ("disk", Failed) => "mend the cause above, and run `vblk reload`".into(),
        (_, Failed) => format!("mend the cause above, and run `vblk restart {name}`"),
        _ if is_filling => format!("before it is full, {room}"),
        _ => return None,
    })
}
