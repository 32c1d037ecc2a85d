//! The owner's calls that bring clients' requests in, and that move on or give up those that
//! wait: at a gate, for room, or for a classifier's next turn.

use std::time::Duration;

use vblk_os::Slice;
use vblk_ring::{Op, Status};

use crate::node::Node;
use crate::trace::Mark;
use crate::{Client, Edge, Files, Router, Submission};

impl<F: Files> Router<F> {
    /// Begins a turn. `now` never goes back.
    pub fn begin(&mut self, now: Duration) {
        self.now = now;
        self.turn += 1;
        if let Some(meters) = &mut self.meters {
            meters.recorder.look_at_switch();
        }
    }

    /// Takes up the requests that had to wait for this turn. It precedes the turn's submissions,
    /// which would otherwise overtake them for ever. Returns whether there were any.
    #[inline]
    pub fn resume(&mut self) -> bool {
        let count = self.deferred.len();
        for _ in 0..count {
            self.deferred.pop_front().into_iter().for_each(|id| self.arrive(id));
        }
        let is_due = self.stalled.is_due(self.now);
        if is_due {
            self.probe_for_room();
        }
        self.settle();
        count > 0 || is_due
    }

    #[cold]
    fn probe_for_room(&mut self) {
        let room_under = |node| match self.nodes.get(node) {
            Node::File(file) => self.files.room(file.number),
            _ => None,
        };
        for id in self.stalled.fire(self.now, &self.requests, room_under, &mut self.events) {
            self.requests[id].is_probe = true;
            self.arrive(id);
        }
    }

    /// Starts a request. `buffers` holds `len` bytes for a read or write, and is left empty.
    pub fn submit(&mut self, edge: &Edge, submission: Submission, buffers: &mut Vec<Slice>) {
        self.enter(edge, submission, buffers);
        self.settle();
    }

    /// Starts a request to a disk that has been set, or has it wait at the disk's gate.
    pub fn submit_to(&mut self, disk: usize, submission: Submission, buffers: &mut Vec<Slice>) {
        let Submission { client, op, offset, len, .. } = submission;
        let id = self.requests.next_id();
        let mark = self.meters.as_mut().map_or_else(Mark::default, |it| it.mark(disk, self.now));
        let (first, is_gated) = self.gates.begin_visit(id, disk, &submission, self.now, mark);
        let own = Edge { node: disk, export: 0, ..first };
        if is_gated && own.stops(op, offset, len).is_none() && submission.fits(buffers) {
            self.gates.queue(disk, id, client);
            return self.hold(&own, submission, buffers);
        }
        let is_steered = matches!(self.nodes.get(disk), Node::Disk(it) if it.has_classifier());
        self.submit(if is_steered { &own } else { &first }, submission, buffers);
    }

    /// Starts what has waited at a gate and may go now. It follows a turn's submissions, so that
    /// it can choose among them. Returns whether there was any.
    #[inline]
    pub fn admit(&mut self) -> bool {
        if self.gates.waiting() == 0 {
            return false;
        }
        self.gates.admit(self.now);
        self.start_the_admitted()
    }

    /// Starts all that a limit holds back of a disk whose client has left, or is stopping a queue
    /// and will soon stop the others. This looks at every request that waits at a gate. Returns
    /// whether any went.
    pub fn release_abandoned(&mut self, is_abandoned: impl FnMut(Client) -> bool) -> bool {
        self.gates.release_abandoned(self.now, is_abandoned);
        self.start_the_admitted()
    }

    fn start_the_admitted(&mut self) -> bool {
        let any = !self.gates.admitted.is_empty();
        while let Some(id) = self.gates.admitted.pop_front() {
            self.arrive(id);
        }
        self.settle();
        any
    }

    /// Fails the writes that wait for room, and whose clients no longer wait for them.
    pub fn abandon_stalled(&mut self, is_abandoned: impl FnMut(Client) -> bool) {
        let abandoned = self.stalled.take_abandoned(&self.requests, is_abandoned);
        self.ended.extend(abandoned.map(|id| (id, Status::NoSpace)));
        self.settle();
    }

    /// Fails what waits at a disk's gate, if it has one, and returns that gate's edge.
    pub fn turn_away(&mut self, disk: usize) -> Option<Edge> {
        let (edge, waiting) = self.gates.take_waiting(disk)?;
        self.ended.extend(waiting.map(|id| (id, Status::Io)));
        self.settle();
        Some(edge)
    }

    /// Fails what waits at a disk's gate, and flushes all of its nodes.
    pub fn close_disk(&mut self, disk: usize, client: Client) {
        let Some(edge) = self.turn_away(disk) else { return };
        let flush = Submission {
            client,
            op: Op::Flush,
            offset: 0,
            len: 0,
            write_through: false,
            volatile: false,
        };
        self.submit(&Edge { node: disk, export: 0, ..edge }, flush, &mut Vec::new());
    }

    /// Whether any request of this front end has not been taken from [`Self::completions`].
    pub fn owes(&self, front: u32) -> bool {
        self.requests.has_any_from(front)
            || self.completions.iter().any(|completion| completion.client.id == front)
    }
}
