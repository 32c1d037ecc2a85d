//! Ties nodes together: resolves each `on`, and sorts children before their parents.
//! Nothing here recurses, so no shape of graph can exhaust the stack.

use std::collections::BTreeSet;

use crate::error::{Fault, Span, quote, suggest};
use crate::graph::{Edge, Kind, Node};
use crate::kinds::Draft;
use crate::layer::Layer;
use crate::name::check_name;
use crate::pci;

const MAX_DEPTH: usize = 16;

/// An index into the drafts, and the name of an export.
type Target<'a> = (usize, &'a str);

/// The drafts in their final order, and a node for each, with `writes` not yet set.
pub(crate) fn link(drafts: Vec<Draft>) -> Result<(Vec<Draft>, Vec<Node>), Fault> {
    let targets = (drafts.iter())
        .map(|draft| draft.on.iter().map(|(text, span)| resolve(&drafts, text, span)).collect())
        .collect::<Result<Vec<Vec<_>>, _>>()?;
    let place = sort(&drafts, &targets)?;

    // Sorted, so that moving tables around in the file changes no pool.
    let mut exports = vec![BTreeSet::new(); drafts.len()];
    for &(node, export) in targets.iter().flatten() {
        exports[node].insert(export);
    }
    let edge = |&(node, export): &Target| Edge {
        node: place[node],
        export: exports[node].range(..export).count(),
    };
    let mut drafts: Vec<_> = drafts.into_iter().enumerate().collect();
    drafts.sort_by_key(|&(i, _)| place[i]);
    let with_node = |(i, draft): (usize, _)| {
        let Draft { table, kind, .. } = &draft;
        let node = Node {
            name: table.name.to_owned(),
            kind: kind.clone(),
            on: targets[i].iter().map(edge).collect(),
            exports: match kind {
                _ if kind.is_pool() || matches!(kind, Kind::Nvme(_) | Kind::Disk(_)) => {
                    exports[i].iter().map(|&e| e.to_owned()).collect()
                }
                _ => vec![String::new()],
            },
            writes: false,
        };
        (draft, node)
    };
    Ok(drafts.into_iter().map(with_node).unzip())
}

fn resolve<'a>(drafts: &[Draft], text: &'a str, span: &Span) -> Result<Target<'a>, Fault> {
    let fault = |message: String| Fault::new(span, message);
    let (name, rest) = text.split_at(text.find(['/', '@']).unwrap_or(text.len()));
    let Some(node) = drafts.iter().position(|draft| draft.table.name == name) else {
        return Err(fault(format!("no node is named {}", quote(name)))
            .help(unknown_name_help(drafts, name, span)));
    };
    match (&drafts[node].kind, rest.strip_prefix('/')) {
        (Kind::Disk(_), _) => Err(fault(format!("`{name}` is a disk, and nothing sits on a disk"))
            .help(format!("name what is below it: {}", quote(drafts[node].on[0].0)))),
        (Kind::Nvme(_), Some(export)) if pci::is_export(export) => Ok((node, export)),
        (Kind::Nvme(_), _) => {
            Err(fault(format!("`{name}` is a drive, so `on` must name one of its namespaces"))
                .help(format!(
                    "write \"{name}/1\" for namespace 1, or \"{name}/1p2\" for its partition 2"
                )))
        }
        (kind, Some(export)) if kind.is_pool() => {
            export.splitn(2, '@').try_for_each(check_name).map_err(|e| {
                fault(e).help(format!("write \"{name}/VOLUME\" or \"{name}/VOLUME@SNAPSHOT\""))
            })?;
            Ok((node, export))
        }
        (Kind::Layer(Layer { volumes: Some(volumes), .. }), None) => {
            let volume = volumes.keys().next().map_or("VOLUME", String::as_str);
            Err(fault(format!("`{name}` is a pool, so `on` must name one of its volumes"))
                .help(format!("write {}", quote(&format!("{name}/{volume}{rest}")))))
        }
        _ if rest.is_empty() => Ok((node, "")),
        (kind, _) => Err(fault(format!(
            "`{name}` is a {}, and only a pool has volumes and snapshots",
            kind.name()
        ))
        .help(format!("write \"{name}\", or put a [snap.NAME] on it"))),
    }
}

fn unknown_name_help(drafts: &[Draft], name: &str, span: &Span) -> String {
    for Draft { table, kind, .. } in drafts {
        if kind.volumes().is_some_and(|volumes| volumes.contains_key(name)) {
            return format!("did you mean `{}/{name}`?", table.name);
        }
        if name.split_once('.') == Some((table.kind, table.name)) {
            return format!("did you mean `{}`?", table.name);
        }
    }
    let names: Vec<_> = (drafts.iter())
        .filter(|draft| {
            !matches!(draft.kind, Kind::Disk(_)) && draft.on.iter().all(|on| on.1 != *span)
        })
        .map(|draft| draft.table.name)
        .collect();
    suggest(name, "nodes to sit on", &names)
}

/// Each draft's place in the result: always next is the first one whose children have theirs.
fn sort(drafts: &[Draft], targets: &[Vec<Target>]) -> Result<Vec<usize>, Fault> {
    let mut place = vec![0; drafts.len()];
    // Zero until the node is placed.
    let mut depth = vec![0; drafts.len()];
    for next in 0..drafts.len() {
        let ready = |&i: &usize| depth[i] == 0 && targets[i].iter().all(|&(c, _)| depth[c] > 0);
        let i = (0..drafts.len()).find(ready).ok_or_else(|| cycle(drafts, targets, &depth))?;
        place[i] = next;
        depth[i] = 1 + targets[i].iter().map(|&(c, _)| depth[c]).max().unwrap_or(0);
        if depth[i] > MAX_DEPTH {
            let Draft { table, on, .. } = &drafts[i];
            let message = format!("`{}` makes a stack deeper than {MAX_DEPTH} nodes", table.name);
            return Err(Fault::new(&on[0].1, message).help("remove a layer below it"));
        }
    }
    Ok(place)
}

/// Every node that is left has a child that is left, so following those must come round.
fn cycle(drafts: &[Draft], targets: &[Vec<Target>], depth: &[usize]) -> Fault {
    let mut trail: Vec<(usize, usize)> = Vec::new();
    let mut node = depth.iter().position(|&d| d == 0).expect("a node is left");
    while trail.iter().all(|&(seen, _)| seen != node) {
        let leg = targets[node].iter().position(|&(c, _)| depth[c] == 0).expect("a child is left");
        trail.push((node, leg));
        node = targets[node][leg].0;
    }
    let ring = trail.iter().skip_while(|&&(seen, _)| seen != node);
    let mut names: Vec<_> = ring.map(|&(seen, _)| drafts[seen].table.name).collect();
    if names.len() > MAX_DEPTH {
        names.truncate(MAX_DEPTH);
        names.push("...");
    }
    let (last, leg) = trail[trail.len() - 1];
    let message = format!("the nodes form a cycle: {} -> {}", names.join(" -> "), names[0]);
    Fault::new(&drafts[last].on[leg].1, message)
        .help("change one `on`, so that the stack ends in a file or a drive")
}
