//! Finds the data that exists only while this stack runs: in files that are no longer at their
//! paths, or under a key whose file is gone. Such a node is *adrift*.

use std::os::unix::fs::MetadataExt;

use anyhow::bail;
use vblk_config::{Edge, Kind, Node};
use vblk_os::file;

use super::plan::Plan;
use super::{Request, Supervisor, above};

impl Supervisor {
    fn is_open(&self, slot: usize) -> bool {
        self.nodes[slot].is_active() && self.nodes[slot].exports.is_some()
    }

    /// By slot: the open nodes that have no data left without those that `is_lost`.
    fn lost_without(&self, is_lost: impl Fn(usize) -> bool) -> Vec<bool> {
        let mut lost = vec![false; self.nodes.len()];
        for &slot in self.order.iter().filter(|slot| self.is_open(**slot)) {
            let Node { kind, on, .. } = &self.config.nodes[slot];
            let is_a_whole_copy = |leg: &Edge| {
                self.nodes[slot].whole_children.contains(&self.config.edge_name(*leg))
                    && self.is_open(leg.node)
                    && !lost[leg.node]
            };
            let has_another_copy = kind.has_copies() && on.iter().any(is_a_whole_copy);
            lost[slot] = is_lost(slot) || (on.iter().any(|it| lost[it.node]) && !has_another_copy);
        }
        lost
    }

    /// By slot.
    pub(super) fn adrift(&self) -> Vec<bool> {
        self.lost_without(|slot| self.nodes[slot].gone.is_some() || self.lost_key(slot).is_some())
    }

    /// Why a node could not be opened again in the new config, once it has been closed.
    fn why_it_cannot_return(&self, slot: usize, request: &Request) -> Option<String> {
        let state = &self.nodes[slot];
        match &self.config.nodes[slot].kind {
            // A file that has only been moved keeps its data.
            Kind::File(_) if state.gone.is_some() => {
                let open = file::peek(state.file.as_ref()?, false).ok()?.metadata().ok()?;
                (open.is_file() && open.nlink() == 0).then(|| "its file has been deleted".into())
            }
            old if old.key().is_some() => {
                let needs_that_file = |new: &Node| new.kind.key() == old.key();
                self.lost_key(slot).filter(|_| request.config.nodes.iter().any(needs_that_file))
            }
            _ => None,
        }
    }

    /// Refuses a change that closes the last copy of the data or the key of a disk that is to stay.
    pub(super) fn check_last_copies(&self, request: &Request, plan: &Plan) -> anyhow::Result<()> {
        let cause = |slot| {
            plan.leaving.contains(&slot).then(|| self.why_it_cannot_return(slot, request)).flatten()
        };
        let lost = self.lost_without(|slot| cause(slot).is_some());
        let is_a_lost_disk = |slot: &usize| {
            let Node { kind, name, .. } = &self.config.nodes[*slot];
            lost[*slot] && matches!(kind, Kind::Disk(_)) && request.config.find(name).is_some()
        };
        for (slot, why) in plan.leaving.iter().filter_map(|slot| Some((*slot, cause(*slot)?))) {
            if let Some(disk) = above(&self.config, slot).into_iter().find(is_a_lost_disk) {
                bail!(
                    "{} would lose its data, as this closes {}: {why}. Put that file back, or first \
                     copy the disk off (`vblk reload --force` gives it up)",
                    self.title(disk),
                    self.title(slot)
                );
            }
        }
        Ok(())
    }
}
