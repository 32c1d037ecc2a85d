//! The doorbells of the functions and drivers that a worker talks to, and the memory that it lends
//! to drivers.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use vblk_os::{Doorbell, Interest};
use vblk_protocol::{Notice, Seat};
use vblk_router::{Loan, Router};

use super::port::HostFiles;
use super::{FIRST_BELL, Worker};

struct Pair {
    ours: OwnedFd,
    theirs: Doorbell,
    /// Set for a driver.
    seat: Option<Seat>,
}

/// By node.
#[derive(Default)]
pub struct Bells(Vec<Option<Pair>>);

impl Bells {
    fn get(&self, node: usize) -> Option<&Pair> {
        self.0.get(node)?.as_ref()
    }

    pub fn ring(&self, node: usize) {
        self.get(node).iter().for_each(|pair| pair.theirs.ring());
    }
}

impl Worker {
    /// Listens to a process's doorbell and has `attach` give its ring to the router, or does neither.
    pub(super) fn attach_process(
        &mut self,
        node: usize,
        [ours, theirs]: [OwnedFd; 2],
        seat: Option<Seat>,
        attach: impl FnOnce(&mut Router<HostFiles>) -> Result<(), vblk_ring::Fault>,
    ) -> io::Result<()> {
        self.core.poller.add(&ours, FIRST_BELL + node as u64, Interest::Bell)?;
        if let Err(fault) = attach(&mut self.core.router) {
            self.core.poller.remove(&ours);
            return Err(io::Error::other(fault));
        }
        let bells = &mut self.bells.0;
        bells.resize_with(bells.len().max(node + 1), || None);
        bells[node] = Some(Pair { ours, theirs: theirs.into(), seat });
        Ok(())
    }

    pub(super) fn detach_process(&mut self, node: usize, crashed: bool) {
        self.core.router.detach(node, crashed);
        if let Some(pair) = self.bells.0.get_mut(node).and_then(Option::take) {
            self.core.poller.remove(&pair.ours);
        }
    }

    #[inline]
    pub(super) fn publish_to_rings(&mut self) {
        if self.core.router.count_calls() {
            self.last_call = self.now;
        }
        self.core.router.publish(|node| self.bells.ring(node));
    }

    /// Sends drivers the memory that the router lends them, through the supervisor. Returns whether
    /// there was any.
    #[inline]
    pub(super) fn pass_on_loans(&mut self) -> io::Result<bool> {
        let any = !self.core.router.loans.is_empty();
        while !self.core.router.loans.is_empty() {
            let loan = self.core.router.loans.remove(0);
            self.pass_on(loan)?;
        }
        Ok(any)
    }

    /// Memory that cannot be sent is not lent, and the router copies instead.
    fn pass_on(&mut self, Loan { node, region, memory }: Loan) -> io::Result<()> {
        let Some(seat) = self.bells.get(node).and_then(|it| it.seat) else { return Ok(()) };
        let Some(memory) = memory else {
            return self.link.send(&Notice::Region { node, seat, region, range: None }, &[]);
        };
        let is_sent = memory.handle().is_some_and(|(handle, offset, len)| {
            let notice = Notice::Region { node, seat, region, range: Some((offset, len)) };
            self.link.send(&notice, &[handle.as_fd()]).is_ok()
        });
        if !is_sent {
            self.core.router.lent(node, region, false);
        }
        Ok(())
    }
}
