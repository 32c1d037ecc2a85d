//! The ways in which a process ends, and whether another follows it.
//!
//! A successor starts only when its predecessor has exited and each worker has *fenced* it, that
//! is, has seen all I/O that it caused finish. Nothing here waits for either, so a process that is
//! stuck in the kernel holds up only its own node.

use std::time::Duration;

use vblk_function::control;
use vblk_protocol::Order;

use super::{Process, State};
use crate::effect::Effect;
use crate::event::{Death, Obstacle};
use crate::facts::{Goal, Phase};
use crate::stack::{Note, Stack};
use crate::watchdog::TO_NOTICE;

impl Process {
    /// Kills the process, if there is one, and has the router fence it. `crashed` says that one of
    /// its requests may be to blame.
    pub(super) fn end(&mut self, stack: &mut Stack, crashed: bool, then: State) {
        let node = self.node;
        let is_function = self.given.take().is_some_and(|given| !given.spec.on.is_empty());
        let (awaits_exit, awaited_workers) = match self.state {
            State::Fencing { awaits_exit, awaited_workers, .. } => (awaits_exit, awaited_workers),
            State::Launching => {
                stack.effects.push(Effect::Kill(node));
                (true, 0)
            }
            State::Opening
            | State::Unreached(_)
            | State::Serving
            | State::Reshaping(_)
            | State::Updating(_)
            | State::Stopping => {
                stack.effects.push(Effect::Kill(node));
                stack.tell_router(node, || Order::Detach { node, crashed });
                let is_fenced = is_function && stack.has_router;
                (true, if is_fenced { stack.facts[node].workers.len() } else { 0 })
            }
            _ => (false, 0),
        };
        self.pid = None;
        self.readings.progress = None;
        self.commands.process_has_ended(stack, node);
        self.state = State::Fencing { awaits_exit, awaited_workers, then: then.into() };
        self.finish_fencing();
    }

    /// One worker has seen all I/O of the last process finish, or will never have had any.
    pub fn fenced(&mut self) {
        if let State::Fencing { awaited_workers, .. } = &mut self.state {
            *awaited_workers = awaited_workers.saturating_sub(1);
            self.finish_fencing();
        }
    }

    pub(super) fn finish_fencing(&mut self) {
        // The router fences a node that has stopped when it removes it.
        if let State::Fencing { awaits_exit: false, awaited_workers, then } = &mut self.state
            && (*awaited_workers == 0 || **then == State::Stopped)
        {
            self.state = std::mem::replace(then, State::Stopped);
        }
    }

    pub(super) fn replace(&mut self, stack: &mut Stack) {
        self.end(stack, false, State::DUE);
    }

    /// Follows the end of a process that had been of no use for `unnoticed`.
    pub(super) fn died(
        &mut self,
        stack: &mut Stack,
        death: Death,
        has_exited: bool,
        unnoticed: Duration,
    ) {
        let was_stopping = self.state == State::Stopping;
        self.end(stack, death.crashed, if was_stopping { State::Stopped } else { State::DUE });
        if !was_stopping {
            if death.crashed {
                self.fall_back(stack, &death.how);
            }
            self.start_again(stack, &death.how, unnoticed);
        }
        if let (State::Fencing { awaits_exit, .. }, true) = (&mut self.state, has_exited) {
            *awaits_exit = false;
            self.finish_fencing();
        }
    }

    pub(super) fn start_again(&mut self, stack: &mut Stack, how: &str, unnoticed: Duration) {
        match self.deaths.note(stack.now.elapsed, unnoticed) {
            None => self.fail(stack, format!("it keeps dying ({how})")),
            Some(until) => {
                log::warn!("{} died ({how}); starting it again", stack.title(self.node));
                self.end(stack, false, State::Waiting { until });
            }
        }
    }

    pub fn misbehaved(&mut self, stack: &mut Stack, misdeed: &str) {
        self.kill_for(stack, misdeed, Duration::ZERO);
    }

    pub fn hung(&mut self, stack: &mut Stack) {
        // Ten tries would hold up the start of the stack, or a change's clients, for most of a minute.
        if self.state == State::Opening && self.is_unproven(stack) {
            return self.refused(stack, "it hung while it opened".into());
        }
        self.kill_for(stack, "it hung", TO_NOTICE);
    }

    fn kill_for(&mut self, stack: &mut Stack, misdeed: &str, unnoticed: Duration) {
        // What the router says before it has the new process is about the one before.
        if self.given.is_some() && self.state != State::Launching {
            let death = Death { how: format!("killed because {misdeed}"), crashed: true };
            self.died(stack, death, false, unnoticed);
        }
    }

    fn fall_back(&mut self, stack: &mut Stack, trouble: &str) -> bool {
        let said = self.programs.fall_back(&stack.title(self.node), trouble, stack.now.elapsed);
        said.map(|error| stack.notes.push_back(Note::FellBack(Some(self.node), error))).is_some()
    }

    /// The process will not serve. That fails the node, unless another start would be different.
    pub(super) fn refused(&mut self, stack: &mut Stack, reason: String) {
        // A driver that gives up later may have lost writes, which a second try would hide.
        let is_starting = self.phase() == Phase::Starting;
        let is_outdated = self.given.as_ref().is_some_and(|it| it.spec != stack.spec(self.node));
        if is_starting && (is_outdated || self.fall_back(stack, &reason)) {
            self.replace(stack);
        } else {
            self.fail(stack, reason);
        }
    }

    pub fn fail(&mut self, stack: &mut Stack, reason: String) {
        let node = self.node;
        if self.phase() == Phase::Starting && stack.refuse_start(node, &reason) {
            self.mirror.forget_owner();
            return self.replace(stack);
        }
        let reason = self.mirror.start_has_failed(stack, node, reason);
        self.end(stack, false, State::Failed(reason.clone()));
        self.given_up = None;
        // Before its requests fail, and their buffers go to others.
        stack.effects.push(Effect::CutOff(node));
        stack.report_failure(node, &reason);
    }

    pub(super) fn stop(&mut self, stack: &mut Stack) {
        let is_abandoned = stack.facts[self.node].goal == Goal::Abandon;
        match self.state.eventual() {
            State::Stopped | State::Failed(_) => {}
            _ if is_abandoned => {
                self.end(stack, false, State::Stopped);
                // Not even a process that is stuck in the kernel is waited for.
                self.state = State::Stopped;
                stack.effects.push(Effect::CutOff(self.node));
                if stack.waits_for_its_server(self.node) {
                    let reason = "it is given up, with what its server has not made durable";
                    stack.print(self.node, format!("{}: {reason}", stack.title(self.node)));
                }
            }
            State::Stopping => {}
            state if state.serves() => {
                self.tell(stack, control::Order::Stop);
                self.state = State::Stopping;
            }
            _ => self.end(stack, false, State::Stopped),
        }
    }

    pub fn router_lacks(&mut self, stack: &mut Stack, reason: String) {
        if self.given.is_some() && self.state != State::Launching {
            self.not_launched(stack, Obstacle::Shortage(reason));
        }
        self.fenced();
    }

    /// Functions and drivers start again with the router.
    pub fn router_has_ended(&mut self, stack: &mut Stack) {
        if self.given.is_some() {
            self.deaths.total += u64::from(self.pid.is_some());
            self.replace(stack);
        }
        if let State::Fencing { awaited_workers, .. } = &mut self.state {
            *awaited_workers = 0;
            self.finish_fencing();
        }
    }
}
