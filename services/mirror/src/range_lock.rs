//! Lets tasks that work on different ranges run side by side, and those that overlap in turn.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::ops::Range;

use vblk_function::{Context, Signal};

/// So few tasks cannot use up the requests that a function may have in flight, even if a leg hangs.
const MOST_HOLDERS: usize = 32;

pub struct RangeLock {
    /// Each holder and waiter with its turn, oldest first.
    queue: RefCell<VecDeque<(u64, Range<u64>)>>,
    next_turn: Cell<u64>,
    pub released: Signal,
}

pub struct Held<'a>(&'a RangeLock, u64);

fn overlap(one: &Range<u64>, other: &Range<u64>) -> bool {
    one.start < other.end && other.start < one.end
}

impl RangeLock {
    pub fn new(cx: &Context) -> Self {
        Self { queue: RefCell::default(), next_turn: Cell::new(0), released: Signal::new(cx) }
    }

    pub async fn take(&self, range: Range<u64>) -> Held<'_> {
        let held = Held(self, self.next_turn.replace(self.next_turn.get() + 1));
        self.queue.borrow_mut().push_back((held.1, range.clone()));
        let may_go = || {
            let queue = self.queue.borrow();
            let mut earlier = queue.iter().take_while(|(turn, _)| *turn < held.1);
            queue.get(MOST_HOLDERS).is_none_or(|(turn, _)| held.1 < *turn)
                && !earlier.any(|(_, other)| overlap(other, &range))
        };
        self.released.until(may_go).await;
        held
    }

    /// Whether a task holds some of this range, or is about to.
    pub fn is_taken(&self, range: &Range<u64>) -> bool {
        self.queue.borrow().iter().take(MOST_HOLDERS).any(|(_, other)| overlap(other, range))
    }
}

impl Drop for Held<'_> {
    fn drop(&mut self) {
        self.0.queue.borrow_mut().retain(|(turn, _)| *turn != self.1);
        self.0.released.notify();
    }
}
