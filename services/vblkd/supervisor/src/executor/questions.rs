//! Asks for passphrases on the terminal, for one node at a time.

use std::collections::VecDeque;
use std::sync::Arc;

use vblk_supervisor_core::{Event, NoPassphrase, NodeEvent, NodeId};

use super::handle::Address;
use super::threads;
use crate::keys::Passphrase;
use crate::terminal::{self, Hidden, Interrupted};

pub struct Question {
    pub address: Address,
    pub title: String,
    /// It is for a header that is about to be made.
    pub is_new: bool,
    pub is_again: bool,
}

pub struct Questions {
    /// It answers every question in place of the terminal.
    given: Option<Passphrase>,
    waiting: VecDeque<Question>,
    /// The node that has the terminal, and the number of its question.
    asking: Option<(NodeId, u64, Hidden)>,
    asked: u64,
}

impl Questions {
    pub fn new(given: Option<Passphrase>) -> Self {
        Self { given, waiting: VecDeque::new(), asking: None, asked: 0 }
    }

    pub fn add(&mut self, question: Question) {
        // A wrong passphrase is asked for again before another node has its turn.
        match question.is_again {
            true => self.waiting.push_front(question),
            false => self.waiting.push_back(question),
        }
    }

    pub fn withdraw(&mut self, node: NodeId) {
        self.waiting.retain(|question| question.address.node != node);
        self.asking.take_if(|(asking, ..)| *asking == node);
    }

    /// Puts the next question if the terminal is free. Returns why that could not be done.
    pub fn pursue(&mut self) -> Option<Event> {
        let Question { address, title, is_new, is_again } =
            self.asking.is_none().then(|| self.waiting.pop_front())??;
        let node = address.node;
        let answered = move |result| Event::Node(node, NodeEvent::PassphraseTyped(result));
        if let Some(given) = self.given.clone() {
            if is_again {
                return Some(answered(Err(NoPassphrase::Failed(format!(
                    "{} opens no key slot",
                    given.name
                )))));
            }
            threads::run(move || {
                address.process(move |process| {
                    process.typed = Some(given.bytes);
                    vec![answered(Ok(()))]
                })
            });
            return None;
        }
        let (hidden, prompt) = match terminal::open() {
            Ok(opened) => opened,
            Err(error) => {
                return Some(answered(Err(NoPassphrase::Failed(format!(
                    "it has no `key_file`, and {error:#}"
                )))));
            }
        };
        self.asked += 1;
        let number = self.asked;
        self.asking = Some((node, number, hidden));
        threads::run(move || {
            let again = if is_again { "That opens no key slot.\n" } else { "" };
            let typed = match is_new {
                true => prompt.ask_new(&format!("New passphrase for {title}")),
                false => prompt.ask(&format!("{again}Passphrase for {title}")),
            };
            let typed = typed.map(Arc::new).map_err(|error| match error.is::<Interrupted>() {
                true => NoPassphrase::Interrupted(error.to_string()),
                false => NoPassphrase::Failed(format!("{error:#}")),
            });
            address.handle.call(move |executor| {
                if executor.questions.asking.take_if(|(_, asking, _)| *asking == number).is_some()
                    && let Some(process) = executor.process(node)
                {
                    let result = typed.map(|typed| process.typed = Some(typed));
                    executor.events.push_back(answered(result));
                }
            });
        });
        None
    }
}
