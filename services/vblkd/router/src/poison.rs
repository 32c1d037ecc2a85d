//! Finds the request that kills a function, so that replaying it does not go on for ever.
//!
//! A request that a function held at two crashes is a *suspect*. Each suspect gets a *trial*: it
//! is replayed alone, and everything else waits. One that crashes the function in two trials is
//! poison, and is failed. A hang counts as a crash.
//!
//! One disk may have many such requests in flight, and two rules keep that from harming the
//! function's other disks. A suspect's second trial follows its first at once, so that there is a
//! verdict long before the supervisor would give up on the function. And after a verdict, what
//! the other disks have waiting is served before that disk's next trial.
//!
//! Where several workers call one function, they take turns at their trials. Otherwise one worker's
//! poison would be held against the suspect that another has on trial.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::sync::Arc;

use crate::peers::Flag;
use crate::request::{Id, Request, Requests, Stage};

/// How many crashes make a request a suspect, and how many make it poison.
const SUSPECT: u8 = 2;
const POISON: u8 = 4;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Trial {
    #[default]
    None,
    /// The next suspect to arrive is let through. It may be a piece of the one that was started.
    Next,
    Of(Id),
}

#[derive(Default)]
pub(crate) struct Trials {
    current: Trial,
    /// The export that had a poison request at the last crash.
    poisoned: Option<u16>,
    /// That export's other suspects, and how many requests must end before their trials.
    postponed: Vec<Id>,
    ahead: usize,
    /// Shared by all workers that have the function, and set while it is the turn of one.
    turn: Arc<Flag>,
    has_turn: bool,
}

impl Drop for Trials {
    fn drop(&mut self) {
        self.end_turn();
    }
}

impl Trials {
    pub fn new(turn: Arc<Flag>) -> Self {
        Self {
            current: Trial::None,
            poisoned: None,
            postponed: Vec::new(),
            ahead: 0,
            turn,
            has_turn: false,
        }
    }

    pub fn is_suspect(request: &Request) -> bool {
        request.crashes >= SUSPECT
    }

    /// Returns false if it is another worker's turn.
    pub fn take_turn(&mut self) -> bool {
        self.has_turn = self.has_turn || self.turn.set();
        self.has_turn
    }

    pub fn end_turn(&mut self) {
        if std::mem::take(&mut self.has_turn) {
            self.turn.clear();
        }
    }

    /// Whether a request may go on. One that may not is given to [`Self::park`].
    #[inline]
    pub fn admits(&mut self, id: Id, crashes: u8) -> bool {
        if self.current == Trial::Next && crashes >= SUSPECT {
            self.current = Trial::Of(id);
        }
        self.current == Trial::None || self.current == Trial::Of(id)
    }

    /// Has a request wait for the end of a trial. Suspects stay at the front.
    pub fn park(parked: &mut VecDeque<Id>, id: Id, crashes: u8) {
        if crashes >= SUSPECT { parked.push_front(id) } else { parked.push_back(id) }
    }

    /// Counts a crash against a request that was unanswered. Returns whether it is poison.
    pub fn blame(&mut self, id: Id, request: &mut Request) -> bool {
        let was_alone = self.current == Trial::Of(id);
        let was_held = matches!(request.stage, Stage::Called { .. });
        if was_held && (was_alone || request.crashes < SUSPECT) {
            request.crashes += 1;
        }
        let is_poison = request.crashes >= POISON;
        if is_poison {
            self.poisoned = Some(request.extent.export);
        }
        is_poison
    }

    /// The function has died, so no request is alone with it any more.
    pub fn interrupt(&mut self) {
        self.current = Trial::None;
    }

    /// Puts the requests that wait for a new process in the order of their trials.
    pub fn schedule(&mut self, parked: &mut VecDeque<Id>, requests: &mut Requests) {
        let order = |id: &Id| Reverse(requests[*id].crashes.max(SUSPECT - 1));
        parked.make_contiguous().sort_by_key(order);
        let Some(export) = self.poisoned.take().filter(|_| self.ahead == 0) else { return };
        for &id in parked.iter() {
            if requests[id].extent.export != export {
                requests[id].delays_trials = true;
                self.ahead += 1;
            }
        }
        if self.ahead > 0 {
            parked.retain(|&id| {
                let waits = requests[id].extent.export == export && requests[id].crashes >= SUSPECT;
                self.postponed.extend(waits.then_some(id));
                !waits
            });
        }
    }

    /// Takes the suspect to start next. If there is none, all that is parked may start.
    pub fn next_suspect(&mut self, parked: &mut VecDeque<Id>, requests: &Requests) -> Option<Id> {
        let is_suspect = parked.front().is_some_and(|id| requests[*id].crashes >= SUSPECT);
        self.current = if is_suspect { Trial::Next } else { Trial::None };
        is_suspect.then(|| parked.pop_front()).flatten()
    }

    /// Whether a suspect is alone with the function.
    pub fn is_running(&self) -> bool {
        matches!(self.current, Trial::Of(_))
    }

    /// Notes the end of a request that has seen a crash or delays trials. Returns whether it is
    /// time to look at what is parked.
    pub fn note_end(&mut self, id: Id, request: &mut Request, parked: &mut VecDeque<Id>) -> bool {
        request.crashes = 0;
        self.ahead -= usize::from(std::mem::take(&mut request.delays_trials));
        let resumes = self.ahead == 0 && !self.postponed.is_empty();
        if resumes {
            self.postponed.drain(..).rev().for_each(|id| parked.push_front(id));
        }
        self.current == Trial::Of(id) || (resumes && self.current == Trial::None)
    }
}
