//! Which core a thread runs on.

use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};

/// The calling thread's core, found without a system call.
#[inline]
pub fn current() -> Option<usize> {
    Some(sched_getcpu())
}

/// Keeps the calling thread on one core, within what the operator allows it.
#[derive(Default)]
pub struct Pin {
    /// What the thread was allowed before, and what it has been kept to instead.
    narrowed: Option<(CpuSet, CpuSet)>,
}

impl Pin {
    /// With `None`, or a core that is not allowed, lets the thread run wherever it may.
    /// Returns whether it is now kept on that core.
    pub fn set(&mut self, core: Option<usize>) -> bool {
        let Ok(present) = sched_getaffinity(None) else { return false };
        // Any set but our own has been given to the thread from outside since.
        let allowed = match self.narrowed.take() {
            Some((allowed, ours)) if ours == present => allowed,
            _ => present,
        };
        let core = core.filter(|core| *core < CpuSet::MAX_CPU && allowed.is_set(*core));
        let wanted = core.map_or(allowed, |core| {
            let mut only = CpuSet::new();
            only.set(core);
            only
        });
        let is_set = wanted == present || sched_setaffinity(None, &wanted).is_ok();
        self.narrowed = Some((allowed, if is_set { wanted } else { present }));
        is_set && core.is_some()
    }
}
