//! The life of a function or a driver, from the start of its process to what follows its death.
//!
//! A successor starts only when its predecessor has exited and the router has *fenced* it, that
//! is, has seen all I/O that it caused finish. Nothing here waits for either, so a process that is
//! stuck in the kernel holds up only its own node.

mod commands;
mod given;
mod key;
mod mirror;
mod readings;

use std::time::Duration;

use anyhow::ensure;
use serde_json::Value;
use vblk_config::Kind;
use vblk_function::Offer;
use vblk_function::control::{self, DriverOrder, Report, Server, Updated};
use vblk_protocol::{Order, Seat};

use self::commands::Commands;
use self::given::{Given, Step, Update};
use self::key::{KeySearch, Need};
use self::mirror::Mirror;
use self::readings::Readings;
use super::{Deaths, Program, Programs, Retry};
use crate::effect::{Effect, Launch};
use crate::event::{Death, Generation, NodeEvent, Obstacle, ProcessEvent};
use crate::facts::{Goal, Phase};
use crate::graph::{Edge, NodeId};
use crate::record::Waiter;
use crate::stack::{Asker, Note, Stack, printable};
use crate::watchdog::TO_NOTICE;

/// The most that a function may keep in the record, as text, and how many such notes may wait.
const MAX_NOTES_BYTES: usize = 16 << 10;
const MAX_WAITING_NOTES: usize = 4096;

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
        awaits_router: bool,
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
            State::Waiting { until } => {
                if stack.can_start(node) && stack.has_come(node, until) && stack.admit(node) {
                    self.launch(stack).unwrap_or_else(|it| self.fail(stack, format!("{it:#}")));
                }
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

    fn launch(&mut self, stack: &mut Stack) -> anyhow::Result<()> {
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

    pub fn hear_process(&mut self, stack: &mut Stack, generation: Generation, event: ProcessEvent) {
        if generation != self.generation {
            return;
        }
        match (event, &mut self.state) {
            (
                ProcessEvent::Exited(_) | ProcessEvent::NotLaunched(_),
                State::Fencing { awaits_exit, .. },
            ) => {
                *awaits_exit = false;
                self.finish_fencing();
            }
            (ProcessEvent::Launched { pid, program, changes_data, echoes }, State::Launching) => {
                self.pid = pid;
                self.programs.current = program;
                self.attach(stack, changes_data, echoes);
            }
            (ProcessEvent::NotLaunched(obstacle), State::Launching) => {
                self.state = State::DUE;
                self.not_launched(stack, obstacle);
            }
            (ProcessEvent::Exited(death), _) if self.given.is_some() => {
                self.died(stack, death, true, Duration::ZERO)
            }
            (ProcessEvent::Report(report), _) if self.given.is_some() => {
                if let Err(error) = self.hear_report(stack, report) {
                    self.refused(stack, format!("{error:#}"));
                }
            }
            _ => {}
        }
    }

    /// Has the router let a new process reach its children, or gives it a driver's rings.
    fn attach(&mut self, stack: &mut Stack, changes_data: bool, echoes: bool) {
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
            stack.tell_router(node, || Order::Attach { node, children: given.grants(), exports });
        }
        self.state = State::Opening;
    }

    fn not_launched(&mut self, stack: &mut Stack, obstacle: Obstacle) {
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
    fn is_unproven(&self, stack: &Stack) -> bool {
        self.is_a_users()
            && (!stack.has_opened(self.node)
                || self.programs.can_fall_back(stack.now.elapsed)
                || stack.facts[self.node].terms().is_some_and(|terms| terms.is_on_trial))
    }

    fn hear_report(&mut self, stack: &mut Stack, report: Report) -> anyhow::Result<()> {
        let node = self.node;
        let spec = stack.spec(node);
        let is_remote = matches!(spec.kind, Kind::Remote(_));
        match (report, &self.state) {
            (Report::Ready(offer), State::Opening | State::Unreached(_)) => {
                self.ready(stack, offer)?
            }
            (Report::Refused(reason), state) if *state == State::Opening || spec.on.is_empty() => {
                anyhow::bail!(printable(&reason))
            }
            (Report::Away(reason), State::Opening | State::Unreached(_))
                if is_remote && !stack.has_opened(node) =>
            {
                let reason = printable(&reason);
                if self.state == State::Opening {
                    log::error!("{}: {reason}", spec.title());
                    stack.refuse_start(node, &reason);
                }
                self.given_up = Some(reason.clone());
                self.state = State::Unreached(reason);
            }
            (Report::Mapped { ring, region, mapped }, _) if spec.on.is_empty() => {
                let worker = stack.facts[node].workers.get(ring);
                let order = Order::Mapped { node, region, mapped };
                stack.effects.extend(worker.map(|worker| Effect::TellWorker(*worker, order)));
            }
            (Report::Server(server), _) if is_remote => self.hear_of_server(stack, server),
            (Report::NeedsKey, State::Opening) => self.await_key(stack, Need::ToMake)?,
            (Report::Locked, State::Opening) => self.await_key(stack, Need::ToOpen)?,
            (Report::Question(place), State::Opening) if self.mirror.may_ask(&spec) => {
                self.end(stack, false, State::AwaitingOwner);
                mirror::find_owner(stack, node, place);
            }
            (Report::Preview(cost), State::Opening) if self.mirror.is_previewing() => {
                let failure = self.mirror.previewed(stack, printable(&cost));
                self.end(stack, false, State::Failed(failure));
                stack.tell_router(node, || Order::Fail { node });
            }
            (Report::Updated(updated), State::Updating(_)) => self.updated(stack, updated)?,
            // It has been told to stop since.
            (Report::Updated(_), State::Stopping) => {}
            (Report::Stopped(result), State::Stopping) => {
                // All that was promised is kept without it: the next start has more to do.
                if let Err(error) = result {
                    log::warn!("{}: stopping: {}", spec.title(), printable(&error));
                }
                self.end(stack, false, State::Stopped);
            }
            (Report::Remember { ticket, notes }, _) => self.take_notes(stack, ticket, notes)?,
            (Report::Reply { id, result }, _) => self.commands.reply(stack, node, id, result),
            (report, _) => {
                if !self.readings.take(stack, node, report) {
                    self.misbehaved(stack, "it spoke out of turn");
                }
            }
        }
        Ok(())
    }

    fn ready(&mut self, stack: &mut Stack, offer: Offer) -> anyhow::Result<()> {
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

    pub fn enter_in_record(&self, stack: &mut Stack) {
        self.readings.enter_in_record(stack, self.node);
    }

    fn hear_of_server(&mut self, stack: &mut Stack, server: Server) {
        let before = stack.facts[self.node].server.replace(server);
        stack.notes.extend(match server {
            _ if before == Some(server) => None,
            Server::Connected => Some(Note::Returned(self.node)),
            Server::TakenOver => Some(Note::TakenOver(self.node)),
            Server::Away | Server::AnotherDisk => Some(Note::Moved(self.node)),
        });
    }

    fn take_notes(&mut self, stack: &mut Stack, ticket: u32, notes: Value) -> anyhow::Result<()> {
        ensure!(notes.to_string().len() <= MAX_NOTES_BYTES, "its notes are longer than 16 KiB");
        ensure!(self.waiting_notes < MAX_WAITING_NOTES, "it keeps sending notes");
        self.waiting_notes += 1;
        let (node, generation, is_erasing) = (self.node, self.generation, notes.is_null());
        stack.recorder.edit().entry(&stack.graph, node).notes = notes;
        stack.recorder.wait(Waiter::Function { node, generation, ticket, is_erasing });
        Ok(())
    }

    /// Tells the process of this generation what has become of its notes.
    pub fn remembered(&mut self, stack: &mut Stack, of: Generation, ticket: u32, is_durable: bool) {
        self.waiting_notes = self.waiting_notes.saturating_sub(1);
        if of == self.generation && self.given.is_some() {
            self.tell(stack, control::Order::Remembered { ticket, is_durable });
        }
    }

    fn tell(&self, stack: &mut Stack, order: control::Order) {
        stack.effects.push(Effect::TellProcess(self.node, DriverOrder::Order(order)));
    }

    fn await_key(&mut self, stack: &mut Stack, need: Need) -> anyhow::Result<()> {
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

    /// Brings a running process up to date: by a message if it can take one, or else by a restart.
    fn refresh(&mut self, stack: &mut Stack) {
        let (node, Some(given)) = (self.node, &self.given) else { return };
        let asked = stack.facts[node].refresh.asked;
        let retries = std::mem::take(&mut stack.facts[node].refresh.retries);
        match given.step_towards(Given::wanted(stack, node), stack, node, retries) {
            Step::None(wanted) => {
                self.given = wanted.map(|it| *it).or(self.given.take());
                stack.refreshed(node, asked);
            }
            Step::Restart => {
                stack.notes.push_back(Note::Changed(node));
                self.replace(stack);
            }
            Step::Update(update) => {
                update.given.forget_other_exports(stack, node);
                update.withdrawn.iter().for_each(|export| self.deaths.forget_export(*export));
                stack.tell_router(node, || Order::Reshape {
                    node,
                    children: update.given.grants(),
                    exports: update.given.exports.len(),
                    withdrawn: update.withdrawn.clone(),
                });
                self.state = State::Reshaping(update);
            }
        }
    }

    /// Takes one worker's answer to [`Order::Reshape`].
    pub fn reshaped(&mut self, stack: &mut Stack) {
        let State::Reshaping(update) = &mut self.state else { return };
        update.unanswered -= 1;
        if update.unanswered == 0
            && let State::Reshaping(update) = std::mem::replace(&mut self.state, State::Serving)
        {
            stack.effects.push(update.effect(self.node));
            self.state = State::Updating(update);
        }
    }

    fn updated(&mut self, stack: &mut Stack, updated: Updated) -> anyhow::Result<()> {
        let node = self.node;
        let State::Updating(update) = std::mem::replace(&mut self.state, State::Serving) else {
            return Ok(());
        };
        if update.is_news {
            stack.notes.push_back(Note::Changed(node));
        }
        match updated {
            Updated::Done { exports, size, made } => {
                update.check_all_are_named(&exports)?;
                update.given.serve(stack, node, exports.into_iter(), size, made)?;
                stack.facts[node].gives_up = update.given.remote.is_some_and(|it| it.gives_up);
                self.given = Some(update.given);
                self.enter_in_record(stack);
            }
            Updated::Refused(reason) => {
                let reason = printable(&reason);
                self.given.iter_mut().for_each(|given| update.refused(given, stack, node, &reason));
                stack.notes.push_back(Note::Refused(node, reason));
            }
            Updated::NeedsRestart => return Ok(self.replace(stack)),
        }
        stack.refreshed(node, update.asked);
        Ok(())
    }

    /// Kills the process, if there is one, and has the router fence it. `crashed` says that one of
    /// its requests may be to blame.
    fn end(&mut self, stack: &mut Stack, crashed: bool, then: State) {
        let node = self.node;
        let is_function = self.given.take().is_some_and(|given| !given.spec.on.is_empty());
        let (awaits_exit, awaits_router) = match self.state {
            State::Fencing { awaits_exit, awaits_router, .. } => (awaits_exit, awaits_router),
            State::Launching => {
                stack.effects.push(Effect::Kill(node));
                (true, false)
            }
            State::Opening
            | State::Unreached(_)
            | State::Serving
            | State::Reshaping(_)
            | State::Updating(_)
            | State::Stopping => {
                stack.effects.push(Effect::Kill(node));
                stack.tell_router(node, || Order::Detach { node, crashed });
                (true, is_function && stack.has_router)
            }
            _ => (false, false),
        };
        self.pid = None;
        self.readings.progress = None;
        self.commands.process_has_ended(stack, node);
        self.state = State::Fencing { awaits_exit, awaits_router, then: then.into() };
        self.finish_fencing();
    }

    /// The router has seen all I/O of the last process finish, or will never have had any.
    pub fn fenced(&mut self) {
        if let State::Fencing { awaits_router, .. } = &mut self.state {
            *awaits_router = false;
            self.finish_fencing();
        }
    }

    fn finish_fencing(&mut self) {
        // The router fences a node that has stopped when it removes it.
        if let State::Fencing { awaits_exit: false, awaits_router, then } = &mut self.state
            && (!*awaits_router || **then == State::Stopped)
        {
            self.state = std::mem::replace(then, State::Stopped);
        }
    }

    fn replace(&mut self, stack: &mut Stack) {
        self.end(stack, false, State::DUE);
    }

    /// Follows the end of a process that had been of no use for `unnoticed`.
    fn died(&mut self, stack: &mut Stack, death: Death, has_exited: bool, unnoticed: Duration) {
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

    fn start_again(&mut self, stack: &mut Stack, how: &str, unnoticed: Duration) {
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
    fn refused(&mut self, stack: &mut Stack, reason: String) {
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

    fn stop(&mut self, stack: &mut Stack) {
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
        self.fenced();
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
