//! Keeps the requests to a block device from waiting for its lock in the kernel.
//!
//! Linux holds that lock for the whole of a zeroing, which can take seconds, and takes it for
//! every buffered read and write. A read would wait for it inside our own system call, and each
//! of the others in a thread of io_uring's. So they wait here instead.

use std::collections::VecDeque;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Access {
    Shared,
    Exclusive,
}

/// A readers-writer lock for jobs, first come first served.
#[derive(Default)]
pub(super) struct Turns {
    /// How the running jobs hold it, and how many they are.
    holders: Option<(Access, u32)>,
    queue: VecDeque<(usize, Access)>,
}

impl Turns {
    fn try_take(&mut self, access: Access) -> bool {
        match (&mut self.holders, access) {
            (None, _) => self.holders = Some((access, 1)),
            (Some((Access::Shared, count)), Access::Shared) => *count += 1,
            _ => return false,
        }
        true
    }

    /// Returns whether the job may run now. If not, [`Self::next_to_start`] names it later.
    pub fn enter(&mut self, job: usize, access: Access) -> bool {
        let may_run = self.queue.is_empty() && self.try_take(access);
        if !may_run {
            self.queue.push_back((job, access));
        }
        may_run
    }

    /// Notes that a running job has ended.
    pub fn leave(&mut self) {
        let fewer = self.holders.map(|(access, count)| (access, count - 1));
        self.holders = fewer.filter(|(_, count)| *count > 0);
    }

    /// Takes a job whose turn has come.
    pub fn next_to_start(&mut self) -> Option<usize> {
        let &(job, access) = self.queue.front()?;
        self.try_take(access).then(|| {
            self.queue.pop_front();
            job
        })
    }
}

#[cfg(test)]
mod tests {
    use super::Access::{Exclusive, Shared};
    use super::*;

    #[test]
    fn a_zeroing_runs_alone_and_nothing_overtakes() {
        let mut turns = Turns::default();
        let jobs = [Shared, Shared, Exclusive, Shared, Shared, Exclusive];
        let ran: Vec<_> = (0..).zip(jobs).map(|(job, access)| turns.enter(job, access)).collect();
        assert_eq!(ran, [true, true, false, false, false, false]);
        let started = jobs.map(|_| {
            turns.leave();
            std::iter::from_fn(|| turns.next_to_start()).collect::<Vec<_>>()
        });
        assert_eq!(started, [vec![], vec![2], vec![3, 4], vec![], vec![5], vec![]]);
        assert!(turns.enter(6, Exclusive));
    }
}
