//! MSI-X vectors: at most one interrupt each in a turn, and fewer if the host coalesces (7.5.1).

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use vblk_os::Interrupt;

use crate::nvme::Controller;
use crate::vmm::Held;

/// A worker cannot sleep for less, so it would rather interrupt early.
const SHORTEST_SLEEP: Duration = Duration::from_millis(1);

#[derive(Default)]
struct Vector {
    handle: Option<Held<Interrupt>>,
    /// It was raised while it had no handle.
    missed: bool,
    /// The completions that the host has not been told of.
    untold: u32,
    due: Option<Instant>,
}

impl Vector {
    fn raise(&mut self) {
        self.untold = 0;
        self.due = None;
        self.ring();
    }

    fn ring(&mut self) {
        self.missed = self.handle.is_none();
        self.handle.iter().for_each(|held| held.handle.ring());
    }
}

pub struct Interrupts {
    vectors: Vec<Vector>,
    /// Those with something untold.
    waiting: Vec<u16>,
}

impl Interrupts {
    pub fn new(count: u16) -> Self {
        Self { vectors: (0..count).map(|_| Vector::default()).collect(), waiting: Vec::new() }
    }

    pub fn count(&self) -> u16 {
        self.vectors.len().try_into().expect("as many as it was made with")
    }

    pub fn connect(&mut self, vector: usize, handle: Option<Held<OwnedFd>>) {
        let vector = &mut self.vectors[vector];
        vector.handle = handle.map(|held| held.map(Interrupt));
        if vector.missed {
            vector.ring();
        }
    }

    /// Where the keeper has the handle of each vector, up to the last that has one.
    pub fn parts(&self) -> Vec<Option<u16>> {
        let count = self.vectors.iter().rposition(|it| it.handle.is_some()).map_or(0, |at| at + 1);
        self.vectors[..count].iter().map(|it| it.handle.as_ref().map(Held::number)).collect()
    }

    pub fn reset(&mut self) {
        self.waiting.clear();
        for vector in &mut self.vectors {
            *vector = Vector { handle: vector.handle.take(), ..Vector::default() };
        }
    }

    #[inline]
    pub fn note(&mut self, number: u16, completions: u32) {
        let vector = &mut self.vectors[usize::from(number)];
        if vector.untold == 0 {
            self.waiting.push(number);
        }
        vector.untold += completions;
    }

    /// Raises those that are due. Vector 0 is the admin queue's, which is never held back.
    #[inline]
    pub fn publish(&mut self, controller: &Controller) {
        let [threshold, time] = controller.features.coalescing.map(u32::from);
        self.waiting.retain(|number| {
            let vector = &mut self.vectors[usize::from(*number)];
            let waits = vector.untold <= threshold
                && time > 0
                && *number != 0
                && !controller.features.prompt_vectors.contains(number)
                && {
                    let now = Instant::now();
                    now < *vector.due.get_or_insert(now + Duration::from_micros(100) * time)
                };
            if !waits {
                vector.raise();
            }
            waits
        });
    }

    pub fn prepare_to_sleep(&mut self) {
        self.waiting.retain(|number| {
            let vector = &mut self.vectors[usize::from(*number)];
            let waits = vector.due.is_some_and(|due| due > Instant::now() + SHORTEST_SLEEP);
            if !waits {
                vector.raise();
            }
            waits
        });
    }

    pub fn deadline(&self) -> Option<Instant> {
        let first = self.waiting.iter().filter_map(|it| self.vectors[usize::from(*it)].due).min();
        first.and_then(|due| due.checked_sub(SHORTEST_SLEEP))
    }
}
