//! The requests that are below, and which of them may be cached when they return.
//!
//! Requests that overlap reach the child in any order, and return in any other. So if either
//! of two changes the data, neither says what the child holds afterwards.

use slab::Slab;
use vblk_function::Extent;

/// More than the router has buffers for.
const USUAL_MOST: usize = 1024;

struct Flight {
    extent: Extent,
    writes: bool,
    raced: bool,
}

pub struct Flights(Slab<Flight>);

impl Flights {
    pub fn new() -> Self {
        Self(Slab::with_capacity(USUAL_MOST))
    }

    /// Returns the number to end it by.
    pub fn begin(&mut self, extent: Extent, writes: bool) -> usize {
        let mut raced = false;
        for (_, other) in &mut self.0 {
            if (writes || other.writes) && other.extent.overlaps(&extent) {
                (other.raced, raced) = (true, true);
            }
        }
        self.0.insert(Flight { extent, writes, raced })
    }

    /// Returns whether its data is what the child now holds, if it succeeded.
    pub fn end(&mut self, number: usize) -> bool {
        !self.0.remove(number).raced
    }

    pub fn distrust_all(&mut self) {
        self.0.iter_mut().for_each(|(_, flight)| flight.raced = true);
    }
}
