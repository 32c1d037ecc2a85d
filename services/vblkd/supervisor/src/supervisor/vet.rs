//! The reasons to refuse a reload, all found before anything has been touched.

use std::collections::BTreeSet;

use anyhow::{bail, ensure};
use vblk_config::Kind;

use super::plan::Plan;
use super::upgrade::Survey;
use super::{Phase, Request, Supervisor, above};

impl Supervisor {
    pub(super) fn check_plan(&self, request: &Request, plan: &Plan) -> anyhow::Result<()> {
        let is_idle = self.restart.is_none() && self.reload.is_none() && self.router.is_some();
        ensure!(
            is_idle && self.settled && self.stopping.is_none(),
            "the stack is starting, stopping or being changed"
        );
        ensure!(
            request.config.run_dir == self.config.run_dir,
            "`run_dir` cannot change while the stack is up"
        );
        for &slot in &plan.order {
            let node = &plan.graph.nodes[slot];
            let before = self.find(&node.name).map(|old| &self.config.nodes[old].kind);
            let checked = match &node.kind {
                kind if before == Some(kind) => Ok(()),
                Kind::File(file) => super::file::check(file),
                Kind::Disk(disk) => self.check_endpoints(&node.name, disk),
                _ => Ok(()),
            };
            checked.map_err(|error| {
                error.context(format!("{} \"{}\"", node.kind.name(), node.name))
            })?;
        }

        for &slot in &plan.leaving {
            ensure!(
                request.force || !self.waits_for_its_server(slot),
                "{} has no connection, so it cannot be flushed (--force gives up what the server has not made durable)",
                self.title(slot)
            );
            self.check_lock_is_free(slot, plan)?;
        }
        if !request.force {
            self.check_no_vm_returns(&plan.leaving)?;
            self.check_last_copies(request, plan)?;
        }
        let mirrors = request.config.nodes.iter().filter(|it| it.kind.has_copies());
        let legs: Vec<_> =
            mirrors.flat_map(|it| &it.on).map(|it| request.config.edge_name(*it)).collect();
        for name in &request.overwrite {
            ensure!(legs.contains(name), "no mirror has a leg {name}");
        }
        self.check_layers(plan)?;
        self.check_new_files(request)
    }

    /// A mirror holds its old leg until it has opened with the new, so both cannot be one file.
    fn check_lock_is_free(&self, leaving: usize, plan: &Plan) -> anyhow::Result<()> {
        let (Kind::File(old), Phase::Up, None) = (
            &self.config.nodes[leaving].kind,
            &self.nodes[leaving].phase,
            &self.nodes[leaving].gone,
        ) else {
            return Ok(());
        };
        let is_wanted = |slot: &usize| matches!(&plan.graph.nodes[*slot].kind, Kind::File(new) if new.path == old.path);
        let holder = above(&self.config, leaving).into_iter().find(|it| plan.order.contains(it));
        match holder.filter(|_| plan.added.keys().any(is_wanted)) {
            Some(holder) => bail!(
                "{} uses {}, which cannot be opened anew below it; this change needs `vblk down`",
                self.title(holder),
                old.path.display()
            ),
            None => Ok(()),
        }
    }

    /// The disks that leave, and the endpoints that kept ones lose.
    pub(super) fn doomed_endpoints(&self, plan: &Plan) -> Vec<(usize, Option<u64>)> {
        let mut doomed = Vec::new();
        for &slot in &self.order {
            match &plan.graph.nodes[slot].kind {
                Kind::Disk(_) if plan.leaving.contains(&slot) => doomed.push((slot, None)),
                Kind::Disk(disk) => doomed.extend(
                    self.unwanted_endpoints(slot, disk).into_iter().map(|it| (slot, Some(it))),
                ),
                _ => {}
            }
        }
        doomed
    }

    pub(super) fn objection(
        &self,
        survey: &Survey,
        plan: &Plan,
        is_interlude: bool,
    ) -> Option<String> {
        if survey.unanswered > 0 || survey.was_cut_short {
            return Some("the router did not say who is attached; try again".into());
        }
        let is_doomed = |(disk, endpoint): &&(usize, Option<u64>)| {
            survey
                .clients
                .attached
                .iter()
                .any(|(used, by)| used == disk && (endpoint.is_none() || by == endpoint))
        };
        let doomed = self.doomed_endpoints(plan);
        let disks: BTreeSet<_> =
            doomed.iter().filter(is_doomed).map(|it| self.title(it.0)).collect();
        let disks = disks.into_iter().reduce(|all, next| format!("{all} and {next}"))?;
        Some(match is_interlude {
            true => format!("a client is attached to {disks}; nothing was changed"),
            false => format!(
                "this would cut off a client of {disks}; nothing was changed (--force hangs up on it)"
            ),
        })
    }
}
