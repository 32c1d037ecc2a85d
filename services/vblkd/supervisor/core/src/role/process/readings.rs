//! What a process reports of itself that is only kept: for `status`, and for the record.

use std::collections::BTreeMap;

use anyhow::ensure;
use vblk_function::control::{Cause, Gauge, Progress, Report, Space};

use crate::graph::NodeId;
use crate::record::Amendment;
use crate::stack::{Purpose, Stack, printable};

/// A function cannot make the supervisor keep more figures than this, or longer names.
const MAX_GAUGES: usize = 16;
const MAX_GAUGE_NAME: usize = 64;

#[derive(Default)]
pub struct Readings {
    /// What it calls the store that it has opened.
    identity: Option<String>,
    pub cause: Option<Cause>,
    pub space: Option<Space>,
    pub progress: Option<Progress>,
    pub gauges: BTreeMap<String, u64>,
    pub healed_bytes: BTreeMap<String, u64>,
}

impl Readings {
    /// Returns false for a report of any other sort.
    pub fn take(&mut self, stack: &mut Stack, node: NodeId, report: Report) -> bool {
        match report {
            Report::Identity(identity) => self.identity = Some(printable(&identity)),
            Report::Cause(cause) => self.cause = cause,
            Report::Space(space) => self.space = Some(space),
            Report::Progress(progress) => self.progress = progress.filter(|it| it.percent <= 100),
            Report::Gauges(gauges) => gauges.into_iter().for_each(|gauge| self.set(gauge)),
            Report::Healed(legs) => {
                let children = stack.spec(node).on.len();
                let healed =
                    legs.into_iter().take(children).map(|it| (printable(&it.name), it.value));
                self.healed_bytes = healed.collect();
            }
            Report::WholeChildren(names) => stack.facts[node].whole_children = names,
            Report::Health(health, detail) => stack.set_health(node, health, printable(&detail)),
            _ => return false,
        }
        true
    }

    fn set(&mut self, Gauge { name, value }: Gauge) {
        let has_room = self.gauges.len() < MAX_GAUGES || self.gauges.contains_key(&name);
        if has_room && name.len() <= MAX_GAUGE_NAME {
            self.gauges.insert(name, value);
        }
    }

    /// A function checks its own store before it writes. A driver writes nothing of itself, so its
    /// disk is checked here, unless a header on it tells more.
    pub fn check_device_is_the_same(&self, stack: &Stack, node: NodeId) -> anyhow::Result<()> {
        let (graph, record) = (&stack.graph, stack.recorder.record());
        let known = record.get(graph, node).and_then(|entry| entry.identity.as_ref());
        if let (Some(known), Some(found)) = (known, &self.identity)
            && graph.spec(node).on.is_empty()
            && graph.is_wanted(node)
        {
            ensure!(
                known == found || graph.has_header(node) || record.may_differ(graph, node),
                "it had {known}, and now finds {found}; bring that back, or `vblk adopt {}` accepts this one",
                graph.spec(node).name
            );
        }
        Ok(())
    }

    /// Enters a node that has just opened, or been updated.
    pub fn enter_in_record(&self, stack: &mut Stack, node: NodeId) {
        // The graph has another node by its name, or has it in a place where it is not yet.
        if !stack.graph.is_wanted(node) || stack.facts[node].pinned.is_some() {
            return;
        }
        let spec = stack.graph.spec(node);
        stack.recorder.edit_around(&stack.graph, node, |record| {
            if matches!(&stack.purpose, Purpose::Format(nodes) if nodes.contains(&node)) {
                record.amend(Amendment::Adopt, &spec.name);
            }
            let entry = record.opened(&stack.graph, node);
            entry.identity.clone_from(&self.identity);
            // A volume that is missing stays known, or the next start would make it.
            let served = stack.facts[node].served.iter().filter(|_| spec.is_pool());
            for (name, geometry) in served.flat_map(|served| served.exports.iter().flatten()) {
                if geometry.is_ok() && !entry.exports.contains(name) {
                    entry.exports.insert(name.clone());
                }
            }
        });
    }
}
