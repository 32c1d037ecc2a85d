//! What a mirror is told at its start, and `mirror force`.

use serde_json::{Value, json};
use vblk_config::{Kind, Mirror};

use super::{Answer, Phase, Supervisor, above};

impl Supervisor {
    pub(super) fn mirror_settings(&self, node: usize, mirror: &Mirror) -> Value {
        json!({
            "resync_rate": mirror.resync_rate,
            "force": self.nodes[node].function.force,
            "legs": self.changed_legs(node),
            "far": self.far_children(node),
        })
    }

    /// What has become of a mirror's legs since it last opened.
    pub(super) fn changed_legs(&self, node: usize) -> Value {
        let (before, mut new, mut reopened) = (&self.nodes[node].children, Vec::new(), Vec::new());
        for edge in self.config.nodes[node].on.iter().filter(|_| !before.is_empty()) {
            let name = self.config.edge_name(*edge);
            match before.iter().find(|(known, _)| *known == name) {
                None => new.push(name),
                Some((_, old)) if old != edge => {
                    let has_moved = match [old, edge].map(|it| &self.config.nodes[it.node].kind) {
                        [Kind::File(a), Kind::File(b)] => a.path != b.path,
                        [Kind::Remote(a), Kind::Remote(b)] => a.target != b.target,
                        [Kind::Slice(a), Kind::Slice(b)] => a.offset != b.offset,
                        [a, b] => a.name() != b.name(),
                    };
                    new.extend(has_moved.then(|| name.clone()));
                    reopened.push(name);
                }
                Some(_) => {}
            }
        }
        // With nothing to go back to, doing without a leg is better than not starting.
        new.retain(|_| self.reload.as_ref().is_some_and(|reload| reload.can_go_back()));
        let overwrite = self.reload.as_ref().map_or(&[][..], |reload| reload.may_overwrite());
        let dropped = before.iter().any(|(_, old)| !self.config.nodes[node].on.contains(old));
        json!({"dropped": dropped, "new": new, "reopened": reopened, "overwrite": overwrite})
    }

    /// A mirror that never opened is started again with the leg forced, and so is what failed
    /// for lack of it. One that is running is asked.
    pub(super) fn force(&mut self, node: usize, params: Value, answer: Answer) {
        let leg = params["leg"].as_str().unwrap_or_default().to_owned();
        let never_opened =
            |node: &super::Node| matches!(node.phase, Phase::Failed(_)) && node.exports.is_none();
        if !never_opened(&self.nodes[node]) || self.stopping.is_some() {
            return self.command(node, "force", json!({"leg": leg}), answer);
        }
        let state = &mut self.nodes[node].function;
        (state.force, state.forcer) = (Some(leg), Some(answer));
        for node in above(&self.config, node) {
            if never_opened(&self.nodes[node]) {
                self.nodes[node].phase = Phase::Waiting;
            }
        }
    }
}
