//! From `Serving` back to `Serving`: a running process gets new exports, settings or sizes.
//!
//! The router makes room first (`Reshaping`), and then the process is told (`Updating`).

use vblk_function::control::Updated;
use vblk_protocol::Order;

use super::given::{Given, Step};
use super::{Process, State};
use crate::stack::{Note, Stack, printable};

impl Process {
    /// Brings a running process up to date: by a message if it can take one, or else by a restart.
    pub(super) fn refresh(&mut self, stack: &mut Stack) {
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

    pub(super) fn updated(&mut self, stack: &mut Stack, updated: Updated) -> anyhow::Result<()> {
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
            Updated::NeedsRestart => {
                self.replace(stack);
                return Ok(());
            }
        }
        stack.refreshed(node, update.asked);
        Ok(())
    }
}
