//! Clients' writes that wait for room in a thin pool.
//!
//! They wait here, at the top, and not in the pool. So they hold no buffer, hold up no revoke
//! and no restart, and can be given up when their client leaves.

use vblk_ring::Status;

use crate::flow::Parent;
use crate::{Client, Files, Id, Router};

#[derive(Default)]
pub(crate) struct Stalled {
    requests: Vec<Id>,
    /// Counts the times that there may have been new room.
    pub epoch: u64,
}

impl Stalled {
    pub fn len(&self) -> usize {
        self.requests.len()
    }
}

impl<F: Files> Router<F> {
    /// Takes a client's request that has ended with [`Status::Full`].
    pub(crate) fn stall(&mut self, id: Id) {
        let request = &mut self.requests[id as usize];
        // The news of room can overtake the request on its way up.
        if request.start_over(self.stalled.epoch) {
            self.arrive(id);
        } else {
            self.gates.release(id);
            self.stalled.requests.push(id);
        }
    }

    pub(crate) fn retry_stalled(&mut self) {
        self.stalled.epoch += 1;
        for id in std::mem::take(&mut self.stalled.requests) {
            self.stall(id);
        }
    }

    /// Fails the waiting writes of clients that no longer wait for them.
    pub fn abandon_stalled(&mut self, mut is_abandoned: impl FnMut(Client) -> bool) {
        let requests = &self.requests;
        let abandoned = self.stalled.requests.extract_if(.., |id| {
            matches!(requests[*id as usize].parent, Parent::Client { client, .. } if is_abandoned(client))
        });
        self.ended.extend(abandoned.map(|id| (id, Status::NoSpace)));
        self.settle();
    }
}
