//! Brings one kept node up to date. A process is simply replaced, so a change of settings, legs,
//! exports or size takes the path that every crash takes.

use std::collections::BTreeSet;
use std::sync::Arc;

use vblk_config::{Edge, Kind};
use vblk_function::{Geometry, Health};
use vblk_router::Share;

use super::{Phase, Supervisor, share};

/// What a node's start depends on.
#[derive(Clone)]
pub struct Given {
    kind: Kind,
    children: Vec<(Edge, Option<Geometry>)>,
    /// With whether a driver has to open it for writing.
    exports: Vec<(String, bool)>,
    far_children: Vec<bool>,
    is_dispensable: bool,
    share: Share,
}

impl Given {
    fn covers(&self, wanted: &Self) -> bool {
        let is_covered =
            |(number, (name, writes)): (usize, &(String, bool))| match self.exports.get(number) {
                Some((had, may_write)) if had == name => may_write >= writes,
                _ => name.is_empty(),
            };
        (&self.kind, &self.children, self.share) == (&wanted.kind, &wanted.children, wanted.share)
            && (&self.far_children, self.is_dispensable)
                == (&wanted.far_children, wanted.is_dispensable)
            && wanted.exports.iter().enumerate().all(is_covered)
    }
}

impl Supervisor {
    pub(super) fn is_written(&self, edge: Edge) -> bool {
        self.config.nodes.iter().any(|parent| parent.writes && parent.on.contains(&edge))
    }

    pub(super) fn wanted(&self, node: usize) -> Given {
        let this = &self.config.nodes[node];
        let child = |edge: &Edge| {
            (*edge, self.geometry(node, *edge).ok().map(|it| Geometry { fresh: false, ..it }))
        };
        let export = |(export, name): (usize, &String)| {
            (name.clone(), this.on.is_empty() && self.is_written(Edge { node, export }))
        };
        let mut given = Given {
            kind: this.kind.clone(),
            far_children: self.far_children(node),
            is_dispensable: self.is_dispensable(node),
            share: share::of(&self.config, node),
            children: this.on.iter().map(child).collect(),
            exports: this.exports.iter().enumerate().map(export).collect(),
        };
        // It goes by its members' headers, so their order is no reason for a new process.
        if this.kind.has_parts() {
            given.children.sort_by_key(|(edge, _)| (edge.node, edge.export));
            given.far_children.clear();
        }
        given
    }

    /// Returns whether anything changed.
    pub(super) fn refresh(&mut self, node: usize) -> anyhow::Result<bool> {
        let (config, state, wanted) = (self.config.clone(), &self.nodes[node], self.wanted(node));
        let this = &config.nodes[node];
        let lost = wanted.children.iter().filter(|it| it.1.is_none()).count();
        if state.phase != Phase::Up || this.fails_without(lost) {
            return Ok(false);
        }
        let is_current = state.given.as_ref().is_some_and(|given| given.covers(&wanted));
        let exports = this.exports.iter().zip(state.exports.iter().flatten());
        let lacks_an_export = exports.into_iter().any(|(name, it)| !name.is_empty() && it.is_err());
        let overwrite = self.reload.as_ref().map_or(&[][..], |reload| reload.may_overwrite());
        let may_heal = state.health.0 == Health::Degraded
            || this.on.iter().any(|it| overwrite.contains(&config.edge_name(*it)));
        let has_new_classifier = self.choose_classifier(node)?;
        match &this.kind {
            Kind::File(file) => return self.grow_file(node, file),
            kind if kind.has_copies() && may_heal => {}
            _ if is_current && !lacks_an_export && !has_new_classifier => return Ok(false),
            Kind::Disk(disk) => {
                self.start_disk(node, disk)?;
                self.nodes[node].given = Some(wanted);
                return Ok(true);
            }
            _ => {}
        }
        self.end_function(node, false);
        self.nodes[node].phase = Phase::Waiting;
        Ok(true)
    }

    /// Frees their numbers. No request has one, as whatever used it has been drained.
    pub(super) fn forget_unused_exports(&mut self) {
        let edges = self.config.nodes.iter().flat_map(|node| &node.on);
        let used: BTreeSet<_> = edges.map(|edge| (edge.node, edge.export)).collect();
        let nodes = Arc::make_mut(&mut self.config).nodes.iter_mut().zip(&mut self.nodes);
        for (slot, (node, state)) in nodes.enumerate() {
            let unused = |(number, name): &(usize, &mut String)| {
                !name.is_empty() && !used.contains(&(slot, *number))
            };
            for (number, name) in node.exports.iter_mut().enumerate().filter(unused) {
                name.clear();
                state
                    .given
                    .iter_mut()
                    .filter_map(|it| it.exports.get_mut(number))
                    .for_each(|it| it.0.clear());
                let geometry = state.exports.iter_mut().filter_map(|it| it.get_mut(number));
                geometry.for_each(|it| *it = Err("it is not open".into()));
            }
        }
    }
}
