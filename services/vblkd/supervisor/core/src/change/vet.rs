//! The reasons to refuse a change, all found before anything has been touched.

use std::collections::BTreeSet;

use anyhow::{bail, ensure};
use vblk_config::Kind;
use vblk_function::control::Server;

use super::Change;
use super::plan::Plan;
use crate::effect::Checks;
use crate::event::Trouble;
use crate::facts::Phase;
use crate::graph::{Graph, NodeId, Presence, Spec};
use crate::stack::Stack;
use crate::status::lost_without;

/// Refuses what the graph itself shows to be wrong. Returns what has to be checked on the host.
pub fn vet(stack: &Stack, change: &Change, plan: &Plan) -> anyhow::Result<Checks> {
    for spec in change.edits.nodes.values().flatten() {
        if let Some(Err(refusal)) = &spec.classifier {
            bail!("{refusal}");
        }
    }
    check_servers(stack, change, plan)?;
    plan.leaving.iter().try_for_each(|node| check_lock_is_free(stack, *node, plan))?;
    if !change.force {
        check_last_copies(stack, plan)?;
    }
    let mirrors =
        plan.graph.wanted().iter().map(|it| plan.graph.spec(*it)).filter(|it| it.is_mirror());
    let legs: BTreeSet<_> =
        mirrors.flat_map(|it| &it.on).map(|it| plan.graph.edge_name(*it)).collect();
    if let Some(name) = change.overwrite.difference(&legs).next() {
        bail!("no mirror has a leg {name}");
    }
    plan.edited().try_for_each(|node| check_layer(stack, plan, node))?;
    Ok(checks(stack, change, plan))
}

fn checks(stack: &Stack, change: &Change, plan: &Plan) -> Checks {
    let mut checks = Checks::default();
    let mut new_paths = Vec::new();
    for node in plan.edited() {
        let spec = plan.graph.spec(node);
        match (stack.graph.find(&spec.name).map(|old| &stack.graph.spec(old).kind), &spec.kind) {
            (Some(old), new) if old == new => {}
            (_, Kind::Disk(disk)) => checks.disks.push((spec.title(), (**disk).clone())),
            (old, Kind::File(file)) => {
                checks.files.push((spec.title(), file.clone()));
                let is_as_before = matches!(old, Some(Kind::File(old)) if old.path == file.path);
                new_paths.extend(
                    (!is_as_before && !change.overwrite.contains(&spec.name)).then_some(node),
                );
            }
            _ => {}
        }
    }
    if !new_paths.is_empty() {
        let mut record = stack.recorder.record().clone();
        record.welcome(&plan.graph, &Vec::from_iter(plan.added.keys().copied()));
        let failure = stack.recorder.failure.as_ref().map(|failure| &*failure.message);
        let expect = |node| record.expect_file(&plan.graph, node, failure);
        checks.expected = new_paths.into_iter().filter_map(expect).collect();
    }
    if !change.force {
        let is_disk = |node: &NodeId| stack.graph.spec(*node).disk().is_some();
        checks.closing = plan.leaving.iter().copied().filter(is_disk).collect();
    }
    checks
}

/// What needs a server that is away would only wait for its deadline.
fn check_servers(stack: &Stack, change: &Change, plan: &Plan) -> anyhow::Result<()> {
    for &node in plan.leaving.iter().filter(|node| !change.force && stack.has_opened(**node)) {
        if let Some(remote) = stack.absent_server_below(node) {
            bail!(
                "{} has no connection, so it cannot be flushed (--force gives up what the server has not made durable)",
                stack.title(remote)
            );
        }
    }
    let grown = change.edits.volumes.iter().filter(|(_, size)| size.is_some());
    let pools: BTreeSet<_> = grown.filter_map(|((pool, _), _)| stack.graph.find(pool)).collect();
    for &pool in pools.difference(&plan.leaving) {
        if let Some(remote) = stack.absent_server_below(pool) {
            bail!(
                "{} cannot change while {} has no connection",
                stack.title(pool),
                stack.title(remote)
            );
        }
    }
    Ok(())
}

/// A mirror holds its old leg until it has opened with the new, so both cannot be one file.
fn check_lock_is_free(stack: &Stack, leaving: NodeId, plan: &Plan) -> anyhow::Result<()> {
    let facts = &stack.facts[leaving];
    let Kind::File(old) = &stack.graph.spec(leaving).kind else { return Ok(()) };
    let is_wanted = |node: &NodeId| matches!(&plan.graph.spec(*node).kind, Kind::File(new) if new.path == old.path);
    if facts.phase == Phase::Up
        && facts.sight.trouble != Some(Trouble::FileGone)
        && plan.added.keys().any(is_wanted)
        && let above = stack.graph.above([leaving])
        && let Some(holder) =
            above.difference(&plan.leaving).find(|it| stack.graph.spec(**it).is_mirror())
    {
        bail!(
            "{} uses {}, which cannot be opened anew below it; this change needs `vblk down`",
            stack.title(*holder),
            old.path.display()
        );
    }
    Ok(())
}

/// Refuses to close the last copy of the data, or of the key, of a disk that is to stay.
fn check_last_copies(stack: &Stack, plan: &Plan) -> anyhow::Result<()> {
    let key_file = |graph: &Graph, node| graph.spec(node).kind.key_file().map(ToOwned::to_owned);
    let cause = |node: NodeId| {
        let sight = &stack.facts[node].sight;
        let is_needed = |new: &NodeId| key_file(&plan.graph, *new) == key_file(&stack.graph, node);
        match sight.trouble.filter(|_| plan.leaving.contains(&node))? {
            // A file that has only been moved keeps its data.
            Trouble::FileGone if sight.is_deleted => Some("its file has been deleted"),
            Trouble::KeyLost if plan.graph.wanted().iter().any(is_needed) => Some(&*sight.detail),
            _ => None,
        }
    };
    for (node, why) in plan.leaving.iter().filter_map(|node| Some((*node, cause(*node)?))) {
        let lost = lost_without(stack, stack.graph.wanted(), |node| cause(node).is_some());
        let stays = |spec: &&std::sync::Arc<Spec>| {
            spec.disk().is_some() && plan.graph.find(&spec.name).is_some()
        };
        let above = stack.graph.above([node]);
        if let Some(disk) = above.intersection(&lost).map(|it| stack.graph.spec(*it)).find(stays) {
            bail!(
                "{} would lose its data, as this closes {}: {why}. Put that file back, or first \
                 copy the disk off (`vblk reload --force` gives it up)",
                disk.title(),
                stack.title(node)
            );
        }
    }
    Ok(())
}

/// Whether both use only a part of one child, and have a byte in common.
pub fn parts_overlap<On: PartialEq>(one: &Spec<On>, other: &Spec<On>) -> bool {
    let (Some(a), Some(b)) = (one.kind.part(), other.kind.part()) else { return false };
    let (a, b) = (a.range(), b.range());
    one.on == other.on && a.start < b.end && b.start < a.end
}

/// Slices and stripes have their data where their config puts it.
fn check_layer(stack: &Stack, plan: &Plan, node: NodeId) -> anyhow::Result<()> {
    let new = plan.graph.spec(node);
    let is_taken = |old: &&NodeId| {
        plan.graph.presence(**old) == Presence::Lingering
            && parts_overlap(new, plan.graph.spec(**old))
    };
    if new.writes
        && new.kind.part().is_some()
        && let Some(&old) = plan.leaving.iter().find(is_taken)
    {
        bail!(
            "{} would take bytes of {}, which a mirror is using: drop that leg by a reload of its own first",
            new.title(),
            stack.title(old)
        );
    }
    let members = |graph: &Graph, node| -> BTreeSet<_> {
        graph.spec(node).on.iter().map(|edge| graph.edge_name(*edge)).collect()
    };
    if let Some(old) = stack.graph.find(&new.name)
        && new.is_striped()
        && stack.graph.spec(old).is_striped()
        && stack.has_opened(old)
    {
        ensure!(
            members(&stack.graph, old) == members(&plan.graph, node),
            "{}: its members cannot change, as each holds a part of the data: they are {}",
            new.title(),
            Vec::from_iter(members(&stack.graph, old)).join(", ")
        );
    }
    Ok(())
}

/// Only a mirror can make up for what a file has lost, or for a server that has another disk now.
/// Such a leg is replaced by a reload, although its config is the same.
pub fn is_a_lost_leg(stack: &Stack, node: NodeId, overwrite: &BTreeSet<String>) -> bool {
    let (spec, facts) = (stack.graph.spec(node), &stack.facts[node]);
    let is_lost = match (&spec.kind, &facts.phase) {
        (Kind::File(_), Phase::Failed(_)) => true,
        (Kind::File(_), _) => {
            facts.sight.trouble == Some(Trouble::FileGone) && overwrite.contains(&spec.name)
        }
        // One that is only out of reach has writes to fence, and others to send again.
        (Kind::Remote(_), Phase::Up) => facts.server == Some(Server::AnotherDisk),
        _ => false,
    };
    let has_other_legs =
        |user| stack.graph.spec(user).is_mirror() && stack.graph.spec(user).on.len() > 1;
    is_lost && stack.graph.parents(node).all(has_other_legs)
}
