//! What a process says, and what the executor says of it. Nothing that a process says is trusted.

use std::time::Duration;

use anyhow::ensure;
use serde_json::Value;
use vblk_config::Kind;
use vblk_function::control::{self, Report, Server};
use vblk_protocol::Order;

use super::key::Need;
use super::{Process, State, mirror};
use crate::effect::Effect;
use crate::event::{Generation, ProcessEvent};
use crate::record::Waiter;
use crate::stack::{Note, Stack, printable};

/// The most that a function may keep in the record, as text, and how many such notes may wait.
const MAX_NOTES_BYTES: usize = 16 << 10;
const MAX_WAITING_NOTES: usize = 4096;

impl Process {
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
}
