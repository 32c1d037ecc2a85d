//! Finds the request that kills a function, so that replaying it does not go on for ever.
//!
//! A request that a function held at two crashes is a suspect. Suspects are replayed one at a
//! time, and everything else waits. One that is alone with the function at two more is failed.

use vblk_ring::Status;

use crate::flow::Stage;
use crate::{Event, Files, Id, Router};

const SUSPECT: u8 = 2;
const GUILTY: u8 = 4;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Trial {
    #[default]
    None,
    /// The next suspect to arrive is let through.
    Next,
    Of(Id),
}

impl Trial {
    /// Whether a request may go on. One that may not is parked.
    #[inline]
    pub fn admits(&mut self, id: Id, crashes: u8) -> bool {
        if *self == Self::Next && crashes >= SUSPECT {
            *self = Self::Of(id);
        }
        *self == Self::None || *self == Self::Of(id)
    }
}

impl<F: Files> Router<F> {
    /// Notes a crash against a request. Returns true if that has ended it.
    pub(crate) fn blame(&mut self, id: Id) -> bool {
        let request = &mut self.requests[id as usize];
        let alone = self.nodes[request.node].trial == Trial::Of(id);
        if matches!(request.stage, Stage::Called { .. }) && (alone || request.crashes < SUSPECT) {
            request.crashes += 1;
        }
        let guilty = request.crashes >= GUILTY;
        if guilty {
            let (node, extent) = (request.node, request.extent);
            let what = format!("{:?} of {} bytes at {}", request.op, extent.len, extent.offset);
            self.events.push(Event::Poison { node, export: extent.export, what });
            self.end(id, Status::Io);
        }
        guilty
    }

    /// Starts over the requests that wait at a node: the next suspect, or else all.
    pub(crate) fn unpark(&mut self, index: usize) {
        loop {
            let node = &mut self.nodes[index];
            let suspect = |id: &Id| self.requests[*id as usize].crashes >= SUSPECT;
            let Some(position) = node.parked.iter().position(suspect) else { break };
            node.trial = Trial::Next;
            node.parked.remove(position).into_iter().for_each(|id| self.arrive(id));
            if self.nodes[index].trial != Trial::Next {
                return;
            }
        }
        self.nodes[index].trial = Trial::None;
        for id in std::mem::take(&mut self.nodes[index].parked) {
            self.arrive(id);
        }
    }

    /// A request that has seen a crash has ended.
    pub(crate) fn close_trial(&mut self, id: Id) {
        let request = &mut self.requests[id as usize];
        let index = request.node;
        request.crashes = 0;
        if self.nodes[index].trial == Trial::Of(id) {
            self.unpark(index);
        }
    }
}
