//! From `Waiting` to `Serving`: a process is launched, attached to the router, and opens its store.

use std::time::Duration;

use anyhow::ensure;
use serde_json::Value;
use vblk_config::Kind;
use vblk_function::Offer;
use vblk_function::control::Server;
use vblk_protocol::{Order, Seat};

use super::given::Given;
use super::key::{self, KeySearch, Need};
use super::{Process, State, mirror};
use crate::effect::{Effect, Launch};
use crate::event::{NodeEvent, Obstacle};
use crate::role::{Program, Programs, Retry};
use crate::stack::{Note, Stack};

impl Process {
    pub(super) fn launch(&mut self, stack: &mut Stack) -> anyhow::Result<()> {
        let node = self.node;
        if !stack.has_opened(node) {
            stack.recorder.record().check_no_header_is_exposed(&stack.graph, node)?;
        }
        let given = Given::wanted(stack, node);
        let what = given.describe(stack, node, &self.mirror)?;
        given.forget_other_exports(stack, node);
        if given.spec.is_mirror() {
            mirror::point_out_headers(stack, node);
        }
        if let Kind::Function(function) = &given.spec.kind {
            self.choose_users_program(stack, &function.exec);
        }
        self.generation = stack.unique();
        let launch = Launch { program: self.programs.current.clone(), what };
        stack.effects.push(Effect::Launch(node, self.generation, launch.into()));
        let facts = &mut stack.facts[node];
        facts.gives_up = given.remote.is_some_and(|terms| terms.gives_up);
        facts.health = Default::default();
        facts.server = None;
        self.readings.cause = None;
        self.mirror.may_heal = false;
        self.given = Some(given);
        self.state = State::Launching;
        Ok(())
    }

    /// A node that has been open keeps its very file, until `exec` changes or it is restarted.
    fn choose_users_program(&mut self, stack: &Stack, exec: &std::path::Path) {
        let is_at_exec = |program: &Program| program.exec.as_deref() == Some(exec);
        let has_opened = stack.has_opened(self.node);
        if has_opened && is_at_exec(&self.programs.current) {
            return;
        }
        let is_undoing = stack.facts[self.node].terms().is_some_and(|it| it.is_undoing);
        let program = self.replaced.take_if(|program| is_undoing && is_at_exec(program));
        let program = program.unwrap_or(Program { file: None, exec: Some(exec.into()) });
        let old = std::mem::replace(&mut self.programs, Programs::new(program));
        self.replaced = has_opened.then_some(old.current);
    }

    /// Has the router let a new process reach its children, or gives it a driver's rings.
    pub(super) fn attach(&mut self, stack: &mut Stack, changes_data: bool, echoes: bool) {
        let (node, Some(given)) = (self.node, &self.given) else { return };
        // The requests that wait for it have been cut up and reworded for its predecessor.
        if stack.has_opened(node) && self.changes_data != Some(changes_data) {
            let exec = self.programs.current.exec.clone().unwrap_or_default();
            let does = if changes_data { "changes" } else { "does not change" };
            let reason = format!(
                "{}: it {does} data, unlike the program before; that takes `vblk down` and `vblk up`",
                exec.display()
            );
            return self.refused(stack, reason);
        }
        self.changes_data = Some(changes_data);
        if given.spec.on.is_empty() {
            for (ring, worker) in stack.facts[node].workers.iter().enumerate() {
                let seat = Seat { serial: self.generation, ring };
                stack
                    .effects
                    .push(Effect::TellWorker(*worker, Order::AttachDriver { node, seat, echoes }));
            }
        } else {
            let exports = given.exports.len();
            let has_sums = given.spec.layer().is_some_and(|it| it.sums_bytes.is_some());
            let attach =
                |slot| Order::Attach { node, slot, children: given.grants(), exports, has_sums };
            stack.tell_each_worker(node, attach);
        }
        self.state = State::Opening;
    }

    pub(super) fn not_launched(&mut self, stack: &mut Stack, obstacle: Obstacle) {
        let node = self.node;
        let locks_released = stack.locks_released.max(self.deaths.last);
        match obstacle {
            Obstacle::Killed(how) => self.start_again(stack, &how, Duration::ZERO),
            // A program that has served this node is a function, however slow the machine is now.
            Obstacle::NoGreeting(how) if !self.is_unproven(stack) => {
                self.start_again(stack, &how, Duration::ZERO)
            }
            other => {
                match self.retry.after(&stack.title(node), other, stack.now.elapsed, locks_released)
                {
                    Ok(until) => self.end(stack, false, State::Waiting { until }),
                    Err(reason) => self.refused(stack, reason),
                }
            }
        }
        if !stack.has_opened(node) && self.retry.is_lasting && self.given_up.is_none() {
            let reason = self.retry.shortage.clone().unwrap_or_default();
            stack.refuse_start(node, &reason);
            stack.report_failure(node, &reason);
            self.given_up = Some(reason);
        }
    }

    /// Whether it is a user's function that has never opened, or that a restart or a change can
    /// take back.
    pub(super) fn is_unproven(&self, stack: &Stack) -> bool {
        self.is_a_users()
            && (!stack.has_opened(self.node)
                || self.programs.can_fall_back(stack.now.elapsed)
                || stack.facts[self.node].terms().is_some_and(|terms| terms.is_on_trial))
    }

    pub(super) fn await_key(&mut self, stack: &mut Stack, need: Need) -> anyhow::Result<()> {
        self.key.search(stack, self.node, need)?;
        self.end(stack, false, State::AwaitingKey);
        Ok(())
    }

    pub fn hear(&mut self, stack: &mut Stack, event: NodeEvent) {
        let result = match (event, &*self.state.eventual()) {
            (NodeEvent::KeyFileMade(result), State::AwaitingKey) => {
                result.inspect_err(|_| self.key = KeySearch::default())
            }
            (NodeEvent::PassphraseTyped(result), State::AwaitingKey) => key::typed(stack, result),
            (NodeEvent::OwnerFound(whereabouts, files), State::AwaitingOwner) => {
                self.mirror.owner_found(stack, self.node, whereabouts, &files);
                Ok(())
            }
            _ => return,
        };
        *self.state.eventual() = State::DUE;
        result.unwrap_or_else(|obstacle| self.not_launched(stack, obstacle));
    }

    pub(super) fn ready(&mut self, stack: &mut Stack, offer: Offer) -> anyhow::Result<()> {
        let (node, Some(given)) = (self.node, &self.given) else { return Ok(()) };
        let boundary = offer.boundary;
        ensure!(
            offer.exports.len() == given.exports.len()
                && (boundary == 0 || (boundary.is_power_of_two() && boundary >= 4096)),
            "what it offers makes no sense"
        );
        self.readings.check_device_is_the_same(stack, node)?;
        if given.remote.is_some() && !stack.has_opened(node) {
            stack.facts[node].server = Some(Server::Connected);
        }
        given.serve(stack, node, offer.exports.into_iter().enumerate(), offer.size, offer.made)?;
        let barred: Vec<_> = self.deaths.barred().collect();
        stack.tell_router(node, || Order::Serve { node, boundary, barred: barred.clone() });
        self.state = State::Serving;
        self.enter_in_record(stack);
        self.deaths.serving_since = Some(stack.now.elapsed);
        self.retry = Retry::default();
        self.mirror.start_has_ended(stack, Ok(Value::Null));
        if self.given_up.take().is_some() {
            log::info!("{}: it has started after all", stack.title(node));
            stack.notes.push_back(Note::Returned(node));
        }
        Ok(())
    }
}
