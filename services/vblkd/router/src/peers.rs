//! What the workers of one router have in common about a node that several of them serve.
//!
//! The lock is taken only when a node is set up. A request at most reads a [`Flag`].

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::{Arc, Mutex, PoisonError, Weak};

/// Each worker's router has a clone.
#[derive(Clone, Default)]
pub struct Peers(Arc<Mutex<BTreeMap<usize, Weak<Flag>>>>);

/// It has its cache line and that line's neighbour to itself.
#[derive(Default)]
#[repr(align(128))]
pub(crate) struct Flag(AtomicBool);

impl Peers {
    /// The flag that the other workers have for this node, or a new one that is clear. A node's
    /// number is used again only after every worker has dropped the node, and so its flag.
    pub(crate) fn flag_of(&self, node: usize) -> Arc<Flag> {
        let mut flags = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let known = flags.entry(node).or_default();
        let flag = known.upgrade().unwrap_or_default();
        *known = Arc::downgrade(&flag);
        flag
    }
}

impl Flag {
    #[inline]
    pub fn is_set(&self) -> bool {
        self.0.load(Acquire)
    }

    /// Returns whether it was clear.
    pub fn set(&self) -> bool {
        !self.0.swap(true, AcqRel)
    }

    pub fn clear(&self) {
        self.0.store(false, Release);
    }
}
