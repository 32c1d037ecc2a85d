//! What each node serves, and what its parents see of that.

use anyhow::ensure;
use vblk_function::Geometry;
use vblk_function::control::Making;
use vblk_router::Edge;

use super::{Job, Node, Phase, Supervisor};

impl Supervisor {
    pub(super) fn making(&self, node: usize) -> Making {
        match &self.job {
            _ if self.nodes[node].exports.is_some() => Making::Never,
            Job::Format(nodes) if nodes.contains(&node) => Making::Always,
            Job::Format(_) | Job::Serve => Making::IfBlank,
            Job::ServeDrive { .. } | Job::Ask { .. } | Job::Force { .. } => Making::Never,
        }
    }

    /// What `parent` sees over one of its edges, or why there is nothing.
    pub(super) fn geometry(
        &self,
        parent: usize,
        edge: vblk_config::Edge,
    ) -> Result<Geometry, String> {
        let geometry = match &self.nodes[edge.node] {
            Node { phase: Phase::Failed(reason), .. } => Err(reason.clone()),
            Node { exports, .. } => {
                exports.iter().flatten().nth(edge.export).ok_or("it has not started")?.clone()
            }
        }?;
        Ok(Geometry {
            read_only: geometry.read_only || !self.config.nodes[parent].writes,
            fresh: geometry.fresh && self.nodes[parent].children.iter().all(|it| it.1 != edge),
            ..geometry
        })
    }

    /// What `parent` sees of its only child.
    pub(super) fn only_geometry(&self, parent: usize) -> anyhow::Result<Geometry> {
        let edge = self.config.nodes[parent].on[0];
        self.geometry(parent, edge).map_err(|why| match self.nodes[edge.node].phase {
            Phase::Failed(_) => {
                anyhow::anyhow!("{}, which it sits on, has failed", self.title(edge.node))
            }
            _ => anyhow::Error::msg(why),
        })
    }

    /// Notes what a node serves. After a restart that must include all that it served before.
    pub(super) fn opened(
        &mut self,
        node: usize,
        mut exports: Vec<Result<Geometry, String>>,
        size: u64,
    ) -> anyhow::Result<()> {
        for (old, new) in self.nodes[node].exports.iter().flatten().zip(&mut exports) {
            let fits = |old: &Geometry| {
                new.as_ref()
                    .is_ok_and(|new| new.size >= old.size && new.block_size <= old.block_size)
            };
            ensure!(old.as_ref().map_or(true, fits), "what it serves has shrunk or changed shape");
            if let (Ok(old), Ok(new)) = (old, new) {
                (new.fresh, new.block_size) = (old.fresh, old.block_size);
            }
        }
        let children =
            self.config.nodes[node].on.iter().map(|it| (self.config.edge_name(*it), *it));
        let state = &mut self.nodes[node];
        (state.exports, state.children) = (Some(exports), children.collect());
        (state.phase, state.size) = (Phase::Up, Some(size));
        self.record_opening(node);
        Ok(())
    }
}

pub(super) fn grant(edge: vblk_config::Edge, geometry: Geometry) -> Edge {
    let Geometry { size, block_size, read_only, .. } = geometry;
    let export = edge.export.try_into().expect("a config has fewer nodes than that");
    Edge { node: edge.node, export, size, block_size, writable: !read_only }
}
