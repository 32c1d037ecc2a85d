//! What a mirror is told at its start, when it gets a new process, and `mirror force`.

mod place;
mod shared;

use std::collections::BTreeSet;
use std::sync::mpsc;
use std::time::{Duration, Instant, SystemTime};

use serde_json::{Value, json};
use vblk_config::{Edge, Kind, Target};
use vblk_function::Health;
use vblk_function::control::{DriverOrder, Force, Host, Situation, Standing, Whereabouts};

use super::{Answer, Ask, Event, Job, Phase, Supervisor, above};

/// A mirror that is started only to say what a force would cost refuses with this, and that.
pub(super) const PREVIEW: &str = "not forced yet: ";
/// How long a status waits for mirrors to read their headers. A later one shows what they found.
const LOOK_PATIENCE: Duration = Duration::from_millis(250);

impl Job {
    /// What a force would cost, if an error says so. [`Job::Force`] ends with such an error, and
    /// changes nothing, if the config's mirror does not write.
    pub fn preview_in(error: &str) -> Option<String> {
        error.split_once(PREVIEW)?.1.lines().next().map(String::from)
    }
}

#[derive(Default)]
pub struct State {
    /// A server below has come back since it last started.
    pub may_heal: bool,
    /// How many of its legs another stack had taken over when it was last started for that.
    taken_legs: usize,
    /// Why it had failed, while it is started only to say what a force would cost.
    failure_before_preview: Option<String>,
    /// The answer to its question, until it has opened or failed.
    previous_owner: Option<Whereabouts>,
    /// Part of that answer: the local legs that the owner's config has too.
    owners_legs: Vec<Edge>,
}

impl Supervisor {
    pub(super) fn situation(&self, node: usize, key_name: Option<String>) -> Situation {
        let (this, state) = (&self.config.nodes[node], &self.nodes[node]);
        let now = SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        let is_preview = state.remote.mirror.failure_before_preview.is_some() || !this.writes;
        Situation {
            is_reloaded: self.reload.is_some(),
            is_forced: self.reload.as_ref().is_some_and(|reload| reload.is_forced()),
            has_dropped_a_child: state.children.iter().any(|(_, old)| !this.on.contains(old)),
            children: this.on.iter().map(|edge| self.standing(node, edge)).collect(),
            force: state.function.force.clone().map(|leg| Force { leg, is_preview }),
            host: Host {
                id: self.uuid_of(&this.name).to_be_bytes(),
                name: format!("{}:{}", place::host_name(), self.config.path.display()),
                place: place::place_of(&self.config.path),
                previous: state.remote.mirror.previous_owner,
            },
            now: now.as_secs(),
            key_name,
            volumes: this.kind.volumes().cloned().unwrap_or_default(),
        }
    }

    /// Whether a mirror may ask what it cannot see from its sandbox.
    pub(super) fn may_ask(&self, node: usize) -> bool {
        self.config.nodes[node].kind.has_copies()
            && self.nodes[node].remote.mirror.previous_owner.is_none()
    }

    /// Starts the mirror again, with the answer in its situation.
    pub(super) fn answer_question(&mut self, node: usize, place: &str) {
        let (found, files) =
            (place::look_up(place, &self.config.path), place::files_of(place, &self.config));
        let is_the_owners = |node: usize| {
            matches!(&self.config.nodes[node].kind,
                Kind::File(file) if file.path.canonicalize().is_ok_and(|it| files.contains(&it)))
        };
        let all = &self.config.nodes[node].on;
        let mut legs = all.clone();
        legs.retain(|leg| self.all_below(leg).into_iter().any(is_the_owners));
        // Two configs with the same legs are one stack, whose legs cannot go different ways.
        if legs == *all {
            legs.clear();
        }
        let state = &mut self.nodes[node].remote.mirror;
        state.previous_owner = Some(found);
        state.owners_legs = legs;
        self.end_function(node, false);
        self.nodes[node].phase = Phase::Waiting;
    }

    /// Gives the status once the mirrors have looked whether their legs are still
    /// theirs. One that is idle has no other occasion to find out.
    pub(super) fn look_and_tell_status(&mut self, with_traffic: bool, answer: Answer) {
        let is_well = |node: &usize| self.nodes[*node].phase == Phase::Up;
        let may_look = |node: &usize| {
            let mut below = self.config.nodes[*node].on.iter().flat_map(|it| self.all_below(it));
            // A read of a server that is away would only wait.
            self.config.nodes[*node].kind.has_copies()
                && self.stopping.is_none()
                && !below.any(|it| self.waits_for_its_server(it))
        };
        let mirrors: Vec<_> = self.order.iter().copied().filter(is_well).filter(may_look).collect();
        if mirrors.is_empty() {
            return self.answer(Ask::Looked { with_traffic }, answer);
        }
        let ((look, looked), events) = (mpsc::channel(), self.events.clone());
        mirrors.into_iter().for_each(|node| self.command(node, "look", Value::Null, look.clone()));
        let deadline = Instant::now() + LOOK_PATIENCE;
        // If there is no thread to be had, the answer is dropped, and the client gets an error.
        let _ = std::thread::Builder::new().spawn(move || {
            while looked.recv_timeout(deadline.saturating_duration_since(Instant::now())).is_ok() {}
            events.send(Event::Ask(Ask::Looked { with_traffic }, answer)).ok()
        });
    }

    /// Precedes a mirror's start. Tells each remote that is below slices or crypt nodes where the
    /// mirror's header lies on it, as its driver cannot recognise that.
    pub(super) fn point_out_headers(&mut self, mirror: usize) {
        for edge in self.config.nodes[mirror].on.clone() {
            let (mut node, mut offset) = (edge.node, 0);
            while let [child] = self.config.nodes[node].on[..] {
                offset += match &self.config.nodes[node].kind {
                    Kind::Layer(it) if it.follows_readers && it.window.is_some() => {
                        it.window.map_or(0, |it| it.offset)
                    }
                    // It is smaller than its child by its header, and by less than a sector.
                    kind if kind.key().is_some() => {
                        let below = self.geometry(node, child).map_or(0, |it| it.size);
                        below.saturating_sub(self.nodes[node].size.unwrap_or(0)) / 4096 * 4096
                    }
                    _ => break,
                };
                node = child.node;
            }
            if node != edge.node && matches!(self.config.nodes[node].kind, Kind::Remote(_)) {
                self.order(node, &DriverOrder::HeaderAt(offset));
            }
        }
    }

    fn reach(&self, mirror: usize, edge: &Edge) -> Standing {
        let is_shared = self.nodes[mirror].remote.mirror.owners_legs.contains(edge);
        let mut reach = Standing { is_shared, ..Standing::default() };
        for node in self.all_below(edge) {
            match &self.config.nodes[node].kind {
                Kind::Remote(remote) if !matches!(remote.target, Target::Scheme(_)) => {
                    reach.is_far = true;
                    reach.is_shared = true;
                    reach.is_layered |= node != edge.node;
                    reach.is_taken |= self.is_taken_over(node);
                }
                Kind::File(file) => reach.is_shared |= shared::is_shared(&file.path),
                _ => {}
            }
        }
        reach
    }

    /// The node at the end of an edge, and all that it sits on, however indirectly.
    pub(super) fn all_below(&self, edge: &Edge) -> BTreeSet<usize> {
        let (mut seen, mut next) = (BTreeSet::new(), vec![edge.node]);
        while let Some(node) = next.pop() {
            if seen.insert(node) {
                next.extend(self.config.nodes[node].on.iter().map(|it| it.node));
            }
        }
        seen
    }

    /// A new process finds out what each leg has missed, or that this host has been replaced.
    pub(super) fn heal_mirrors(&mut self) {
        let is_any_taken = self.order.iter().any(|node| self.is_taken_over(*node));
        for node in 0..self.nodes.len() {
            if !self.config.nodes[node].kind.has_copies() {
                continue;
            }
            self.end_failed_force(node);
            let is_taken = |edge: &&Edge| {
                is_any_taken && self.all_below(edge).into_iter().any(|it| self.is_taken_over(it))
            };
            let taken_legs = self.config.nodes[node].on.iter().filter(is_taken).count();
            let state = &mut self.nodes[node];
            let mirror = &mut state.remote.mirror;
            if !matches!(state.phase, Phase::Waiting | Phase::Starting) {
                mirror.previous_owner = None;
                mirror.owners_legs.clear();
            }
            let is_due = (mirror.may_heal && state.health.0 == Health::Degraded)
                || taken_legs > mirror.taken_legs;
            if is_due
                && state.phase == Phase::Up
                && self.stopping.is_none()
                && self.reload.is_none()
            {
                mirror.may_heal = false;
                mirror.taken_legs = taken_legs;
                self.end_function(node, false);
                self.nodes[node].phase = Phase::Waiting;
            }
        }
    }

    /// A force that has failed, or was only a preview, must not take effect at some later start.
    fn end_failed_force(&mut self, node: usize) {
        let state = &mut self.nodes[node];
        let Phase::Failed(reason) = &mut state.phase else { return };
        if state.function.force.take().is_none() {
            return;
        }
        if let Some(before) = state.remote.mirror.failure_before_preview.take() {
            *reason = before;
        } else if matches!(self.job, Job::Force { .. }) && reason.starts_with(PREVIEW) {
            self.errors.push(reason.clone());
        }
    }

    /// What has become of a child since the node last opened, and where it is.
    fn standing(&self, node: usize, edge: &Edge) -> Standing {
        let (before, name) = (&self.nodes[node].children, self.config.edge_name(*edge));
        let mut standing = self.reach(node, edge);
        match before.iter().find(|(known, _)| *known == name) {
            None => standing.is_new = !before.is_empty(),
            Some((_, old)) if old != edge => {
                standing.is_new = match [old, edge].map(|it| &self.config.nodes[it.node].kind) {
                    [Kind::File(a), Kind::File(b)] => a.path != b.path,
                    [Kind::Remote(a), Kind::Remote(b)] => a.target != b.target,
                    [a, b] => {
                        a.name() != b.name()
                            || a.part().map(|it| it.offset) != b.part().map(|it| it.offset)
                    }
                };
                standing.is_reopened = true;
            }
            Some(_) => {}
        }
        // With nothing to go back to, doing without a leg is better than not starting.
        standing.is_new &= self.reload.as_ref().is_some_and(|reload| reload.can_go_back());
        standing.may_overwrite =
            self.reload.as_ref().is_some_and(|reload| reload.may_overwrite().contains(&name));
        standing
    }

    /// A mirror that never opened is started again with the leg forced, and so is what failed
    /// for lack of it. One that is running is asked. With `dry_run`, nothing changes.
    pub(super) fn force(&mut self, node: usize, params: Value, answer: Answer) {
        let leg = params["leg"].as_str().unwrap_or_default().to_owned();
        let dry_run = params["dry_run"] == true;
        let failure = |node: &super::Node| match &node.phase {
            Phase::Failed(reason) if node.exports.is_none() => Some(reason.clone()),
            _ => None,
        };
        let Some(reason) = failure(&self.nodes[node]).filter(|_| self.stopping.is_none()) else {
            return self.command(node, "force", json!({"leg": leg, "dry_run": dry_run}), answer);
        };
        let state = &mut self.nodes[node];
        state.function.force = Some(leg);
        state.function.forcer = Some(answer);
        state.remote.mirror.failure_before_preview = dry_run.then_some(reason);
        for node in if dry_run { vec![node] } else { above(&self.config, node) } {
            if failure(&self.nodes[node]).is_some() {
                self.nodes[node].phase = Phase::Waiting;
            }
        }
    }
}
