//! A submission queue, its completion queue and their doorbells (4.1).
//!
//! The owner keeps fewer commands in flight than there are entries, so neither queue can fill,
//! and the head that the drive reports is never needed.

use core::sync::atomic::{Ordering, fence};

use vblk_nvme::register::DOORBELLS;
use vblk_nvme::{Command, Completion};
use zerocopy::little_endian::U32;
use zerocopy::{FromZeros, IntoBytes};

use crate::memory::{Access, EVENT_INDICES, SHADOW_DOORBELLS};
use crate::{Dma, Platform, Registers};

/// Where a pair is. Queue 0 is the admin queue.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    pub id: u16,
    pub entries: u16,
    pub submissions: usize,
    pub completions: usize,
    pub doorbell_stride: usize,
    /// The drive says when it needs the real doorbell (7.13).
    pub shadowed: bool,
}

pub(crate) struct Pair {
    pub place: Place,
    /// The submission tail and the completion head, and what the drive was last told of them.
    indices: [u16; 2],
    rung: [u16; 2],
    phase: bool,
}

impl Pair {
    /// A pair as it is just after the drive has created it.
    pub fn new(place: Place) -> Self {
        Self { place, indices: [0; 2], rung: [0; 2], phase: true }
    }

    #[inline]
    fn advance(&mut self, which: usize) {
        let next = self.indices[which] + 1;
        self.indices[which] = if next == self.place.entries { 0 } else { next };
    }

    /// The drive does not see it before [`Self::ring`].
    #[inline]
    pub fn push(&mut self, memory: &impl Dma, command: &Command) {
        let at = self.place.submissions + usize::from(self.indices[0]) * size_of::<Command>();
        memory.store(at, command);
        self.advance(0);
    }

    /// A private copy of the next completion.
    #[inline]
    pub fn peek(&self, memory: &impl Dma) -> Option<Completion> {
        let at = self.place.completions + usize::from(self.indices[1]) * size_of::<Completion>();
        let mut completion = Completion::new_zeroed();
        let (rest, tagged) = completion.as_mut_bytes().split_at_mut(12);
        memory.load(at + 12, tagged);
        // The rest, and a read's data, were written before the phase tag.
        fence(Ordering::Acquire);
        memory.load(at, rest);
        (completion.phase() == self.phase).then_some(completion)
    }

    #[inline]
    pub fn pop(&mut self, memory: &impl Dma) -> Option<Completion> {
        let completion = self.peek(memory)?;
        self.advance(1);
        self.phase ^= self.indices[1] == 0;
        Some(completion)
    }

    /// Tells the drive of all that has been popped and pushed, with at most one write for each.
    #[inline]
    pub fn ring(&mut self, platform: &impl Platform) {
        for which in [1, 0] {
            let new = self.indices[which];
            let old = core::mem::replace(&mut self.rung[which], new);
            if new == old {
                continue;
            }
            let at = (usize::from(self.place.id) * 2 + which) * self.place.doorbell_stride;
            fence(Ordering::Release);
            // Controllers differ in whether the admin queue has a shadow, so it gets both.
            if self.place.shadowed
                && !announce(platform.memory(), at, old, new)
                && self.place.id > 0
            {
                continue;
            }
            platform.registers().write(DOORBELLS + at, new.into());
        }
    }
}

/// Moves a shadow doorbell. Returns whether that passed the index at which the drive wants to hear.
#[inline]
fn announce(memory: &impl Dma, at: usize, old: u16, new: u16) -> bool {
    memory.store(SHADOW_DOORBELLS + at, &U32::new(new.into()));
    // The drive sets its index and then looks again, so one of us sees the other.
    fence(Ordering::SeqCst);
    let mut event = [0; 4];
    memory.load(EVENT_INDICES + at, &mut event);
    let event = u16::from_le_bytes([event[0], event[1]]);
    new.wrapping_sub(event).wrapping_sub(1) < new.wrapping_sub(old)
}
