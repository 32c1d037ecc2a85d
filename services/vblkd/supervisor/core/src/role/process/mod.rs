//! The life of a function or a driver, from the start of its process to what follows its death.
//!
//! This file has the states. `start.rs`, `update.rs` and `end.rs` have the ways between them, and
//! `reports.rs` sorts what the process says.

mod commands;
mod end;
mod given;
mod key;
mod mirror;
mod readings;
mod reports;
mod start;
mod update;

use std::time::Duration;

use serde_json::Value;
use vblk_function::control::{self, DriverOrder};

use self::commands::Commands;
use self::given::{Given, Update};
use self::key::KeySearch;
use self::mirror::Mirror;
use self::readings::Readings;
use super::{Deaths, Program, Programs, Retry};
use crate::effect::Effect;
use crate::event::Generation;
use crate::facts::Phase;
use crate::graph::{Edge, NodeId};
use crate::stack::{Asker, Stack};

#[derive(Debug, PartialEq)]
enum State {
    /// For its children, the router, or the end of a back-off.
    Waiting {
        until: Duration,
    },
    /// The executor is starting a process.
    Launching,
    /// The process has its handles, and is opening its store.
    Opening,
    /// A remote that has never reached its server. It counts as failed while it keeps trying.
    Unreached(String),
    Serving,
    /// It serves, and an update waits for the router to allow what that brings.
    Reshaping(Box<Update>),
    /// It serves, and is working on an update.
    Updating(Box<Update>),
    Stopping,
    /// The process has ended or been killed, and the node is in the state `then` once that is safe.
    Fencing {
        awaits_exit: bool,
        /// How many workers have yet to see all of its I/O finish.
        awaited_workers: usize,
        then: Box<State>,
    },
    /// For a key file to be made, or a passphrase to be typed.
    AwaitingKey,
    /// A mirror whose legs name another owner, for a look at that owner's config.
    AwaitingOwner,
    Stopped,
    Failed(String),
}

impl State {
    const DUE: Self = Self::Waiting { until: Duration::ZERO };

    fn serves(&self) -> bool {
        matches!(self, Self::Serving | Self::Reshaping(_) | Self::Updating(_))
    }

    /// The state that it is in, or will be in after fencing.
    fn eventual(&mut self) -> &mut Self {
        if let Self::Fencing { then, .. } = self { then } else { self }
    }
}

pub struct Process {
    node: NodeId,
    state: State,
    /// That of the last launch.
    generation: Generation,
    pub pid: Option<u32>,
    /// What the present process has been told.
    given: Option<Given>,
    pub programs: Programs,
    /// A user's program that a change has replaced. Going back must not depend on what has its
    /// path now.
    replaced: Option<Program>,
    /// Known once it has been open.
    changes_data: Option<bool>,
    pub deaths: Deaths,
    retry: Retry,
    /// Why it counts as failed, although it is still being tried.
    given_up: Option<String>,
    waiting_notes: usize,
    commands: Commands,
    pub readings: Readings,
    key: KeySearch,
    mirror: Mirror,
}

impl Process {
    pub fn new(node: NodeId, program: Program) -> Self {
        Self {
            node,
            state: State::DUE,
            generation: 0,
            pid: None,
            given: None,
            programs: Programs::new(program),
            replaced: None,
            changes_data: None,
            deaths: Deaths::default(),
            retry: Retry::default(),
            given_up: None,
            waiting_notes: 0,
            commands: Commands::default(),
            readings: Readings::default(),
            key: KeySearch::default(),
            mirror: Mirror::default(),
        }
    }

    pub fn phase(&self) -> Phase {
        let state = if let State::Fencing { then, .. } = &self.state { then } else { &self.state };
        match state {
            State::Failed(reason) | State::Unreached(reason) => Phase::Failed(reason.clone()),
            State::Stopped if self.state == State::Stopped => Phase::Stopped,
            State::Stopping | State::Stopped => Phase::Stopping,
            _ if state.serves() => Phase::Up,
            _ => self.given_up.clone().map_or(Phase::Starting, Phase::Failed),
        }
    }

    pub fn is_starting(&self) -> bool {
        matches!(self.state, State::Launching | State::Opening)
    }

    pub fn shortage(&self) -> Option<&String> {
        self.retry.shortage.as_ref()
    }

    pub fn awaits_a_person(&self) -> bool {
        self.state == State::AwaitingKey && self.key.is_asking()
    }

    /// Whether the process owes us an answer, so that the watchdog has to ping it. The first start
    /// of one of our own is exempt: it may hash a passphrase for as long as that takes.
    pub fn is_awaited(&self, stack: &Stack) -> bool {
        self.pid.is_some()
            && match self.state {
                State::Stopping | State::Updating(_) => true,
                State::Opening => stack.has_opened(self.node) || self.is_a_users(),
                _ => self.commands.any_is_sent(),
            }
    }

    fn is_a_users(&self) -> bool {
        self.programs.current.exec.is_some()
    }

    pub fn given_children(&self) -> impl Iterator<Item = Edge> {
        self.given.iter().flat_map(|given| given.spec.on.iter().copied())
    }

    pub fn drive(&mut self, stack: &mut Stack) {
        let node = self.node;
        if stack.must_stop(node) {
            self.stop(stack);
        }
        match self.state {
            State::Waiting { until }
                if stack.can_start(node) && stack.has_come(node, until) && stack.admit(node) =>
            {
                self.launch(stack).unwrap_or_else(|it| self.fail(stack, format!("{it:#}")));
            }
            State::Serving if self.mirror.needs_a_new_process(stack, node) => self.replace(stack),
            State::Serving if stack.facts[node].refresh.is_due() => self.refresh(stack),
            _ => {}
        }
        let phase = self.phase();
        self.commands.pursue(stack, node, &phase);
        if phase != Phase::Starting {
            self.key.end(stack, node);
        }
    }

    pub fn enter_in_record(&self, stack: &mut Stack) {
        self.readings.enter_in_record(stack, self.node);
    }

    fn tell(&self, stack: &mut Stack, order: control::Order) {
        stack.effects.push(Effect::TellProcess(self.node, DriverOrder::Order(order)));
    }

    pub fn try_again(&mut self) {
        if let state @ State::Failed(_) = self.state.eventual() {
            *state = State::DUE;
            self.deaths.reset();
        }
    }

    /// `vblk restart`.
    pub fn upgrade(&mut self, stack: &mut Stack, program: &Program) {
        log::info!("{}: restarting, as asked", stack.title(self.node));
        self.programs.upgrade(program, stack.now.elapsed);
        self.deaths.total += 1;
        self.deaths.reset();
        self.replace(stack);
    }

    /// Ends a command that takes too long, so that it cannot take effect later.
    pub fn cancel_commands(&mut self, stack: &mut Stack) {
        if self.commands.any_is_sent() {
            self.replace(stack);
        }
    }

    pub fn command(&mut self, stack: &mut Stack, asker: Asker, method: String, params: Value) {
        self.commands.add(stack, asker, method, params);
    }

    /// A mirror that has never opened is started again with the leg forced. One that is running is
    /// asked. Returns whether what failed for lack of the mirror should be tried again.
    pub fn force(
        &mut self,
        stack: &mut Stack,
        asker: Option<Asker>,
        force: control::Force,
    ) -> bool {
        let failure = self.phase().failure().cloned();
        let is_down = failure.is_some() && !stack.has_opened(self.node) && !stack.is_stopping;
        let is_preview = force.is_preview;
        match asker {
            Some(asker) if !is_down => {
                let params = serde_json::json!({"leg": force.leg, "dry_run": is_preview});
                self.command(stack, asker, "force".into(), params);
                return false;
            }
            _ => self.mirror.force(force, asker, failure),
        }
        self.try_again();
        !is_preview
    }

    /// A server below a mirror has come back.
    pub fn may_heal(&mut self) {
        self.mirror.may_heal = true;
        // One that was started again without its only good leg has lost nothing.
        self.try_again();
    }
}
