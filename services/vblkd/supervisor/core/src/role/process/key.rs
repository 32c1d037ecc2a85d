//! How a node that has never been open comes by its passphrase. Its process says that it needs one
//! and exits, and is started again once there is something to start it with.

use anyhow::{bail, ensure};

use crate::effect::Effect;
use crate::event::{NoPassphrase, Obstacle};
use crate::graph::NodeId;
use crate::stack::{Note, Stack};

const TRIES: u8 = 3;

/// What a passphrase is wanted for.
#[derive(Clone, Copy, PartialEq)]
pub enum Need {
    ToMake,
    ToOpen,
}

#[derive(Default)]
pub struct KeySearch {
    has_made_a_file: bool,
    /// How often the user has been asked.
    questions: u8,
}

impl KeySearch {
    pub fn is_asking(&self) -> bool {
        self.questions > 0
    }

    /// Has a key file made or the user asked, unless that has been tried enough.
    pub fn search(&mut self, stack: &mut Stack, node: NodeId, need: Need) -> anyhow::Result<()> {
        let key = |node| stack.graph.spec(node).layer().and_then(|layer| layer.key.as_ref());
        let Some(own) = key(node) else { bail!("it has no key file") };
        ensure!(!stack.has_opened(node), "it has lost its volume key");
        let effect = if let Some(path) = own.file.clone() {
            ensure!(
                !std::mem::replace(&mut self.has_made_a_file, true) && need == Need::ToMake,
                "its key file {} cannot be found or made",
                path.display()
            );
            let was_made_with_it = |other: &&NodeId| {
                let entry = || stack.recorder.record().get(&stack.graph, **other);
                key(**other) == Some(own) && entry().is_some_and(|it| it.identity.is_some())
            };
            let other = stack.graph.wanted().iter().find(was_made_with_it);
            Effect::MakeKeyFile { node, path, made_with: other.map(|it| stack.title(*it)) }
        } else {
            ensure!(
                self.questions < TRIES,
                "none of the {TRIES} passphrases that were typed opens a key slot"
            );
            self.questions += 1;
            Effect::AskPassphrase {
                node,
                is_new: need == Need::ToMake,
                is_again: self.questions > 1,
            }
        };
        stack.effects.push(effect);
        Ok(())
    }

    /// The node has opened, failed or stopped.
    pub fn end(&mut self, stack: &mut Stack, node: NodeId) {
        if std::mem::take(self).is_asking() {
            stack.effects.push(Effect::ForgetPassphrase(node));
        }
    }
}

/// Takes what has come of a question.
pub fn typed(stack: &mut Stack, result: Result<(), NoPassphrase>) -> Result<(), Obstacle> {
    result.map_err(|trouble| match trouble {
        NoPassphrase::Interrupted(reason) => {
            stack.notes.push_back(Note::Declined(reason.clone()));
            Obstacle::Refused(reason)
        }
        NoPassphrase::Failed(reason) => Obstacle::Refused(reason),
    })
}
