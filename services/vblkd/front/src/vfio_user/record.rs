//! What the next router needs to know of the queues and changes with each command: how far each
//! queue has got, and a copy of every I/O command whose completion the host has yet to see.
//!
//! The copy is needed because Linux reuses an entry of a submission queue without regard to whether
//! its command has ended. Each step is one store, and they come in this order:
//!
//! | Step | A router that finds only this much |
//! |---|---|
//! | The command is copied, and marked [`Stage::Taken`] with its number | Forgets it, and takes it from the queue again |
//! | Its submission queue's count reaches that number | Does it again |
//! | It is marked [`Stage::Posting`] with the number of its completion | Does it again |
//! | The completion's phase tag is set in the guest's memory | Sees the tag, and forgets it |
//! | Its completion queue's count reaches that number | Forgets it |
//! | Its place is freed | |

use std::io;
use std::sync::atomic::{Ordering, compiler_fence};

use vblk_nvme::Command;
use vblk_os::{Slice, Words};

use super::function::MAX_QUEUES;
use crate::vmm::{Handles, nonsense, part};
use crate::{Kept, Port};

/// For the commands that are in the stack, and as many that wait for room in a completion queue.
const PLACES: u16 = 8192;
const RINGS: usize = 2 * (MAX_QUEUES as usize + 1);

// The commands come first, each in a cache line of its own. Words follow, at these indices.
const COMMAND_BYTES: usize = PLACES as usize * size_of::<Command>();
/// How many places have ever been used, so that no others are touched.
const USED_AT: usize = 0;
/// For each ring, by its doorbell: its count, and the last value of that doorbell.
const RINGS_AT: usize = USED_AT + 1;
const MARKS_AT: usize = RINGS_AT + 2 * RINGS;
const WORD_BYTES: usize = (MARKS_AT + PLACES as usize) * size_of::<u64>();

/// Where in the record a command is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Place(u16);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    Taken = 1,
    /// Taken, and the host has asked to abort it.
    Aborted = 2,
    Posting = 3,
}

/// What a place that is in use says. It fits in a word, which is zero for a free place.
#[derive(Clone, Copy)]
pub struct Mark {
    pub stage: Stage,
    /// The command's submission queue.
    pub queue: u16,
    /// Counts from one, among the commands or the completions of a queue. It has 48 bits.
    pub number: u64,
}

impl Mark {
    #[inline]
    fn to_word(self) -> u64 {
        self.number << 16 | u64::from(self.queue) << 2 | self.stage as u64
    }

    fn from_word(word: u64) -> Option<Self> {
        let stages = [Stage::Taken, Stage::Aborted, Stage::Posting];
        let stage = stages.into_iter().find(|stage| *stage as u64 == word & 3)?;
        Some(Self { stage, queue: (word & 0xffff) as u16 >> 2, number: word >> 16 })
    }
}

pub struct Record {
    commands: Slice,
    words: Words,
    used: u16,
    /// Those of the used places that have no command.
    free: Vec<Place>,
}

impl Record {
    /// Goes on with the last router's record, or starts one if it left none.
    pub fn open(handles: &mut Handles, port: &dyn Port) -> io::Result<Self> {
        let kept = match handles.take_deposit(part::REQUESTS) {
            Some(deposit) => Kept::adopt(deposit, COMMAND_BYTES + WORD_BYTES)?,
            None => Kept::create(port, handles.key(part::REQUESTS), COMMAND_BYTES + WORD_BYTES)?,
        };
        let words = kept.slice(COMMAND_BYTES, WORD_BYTES).into_words();
        let mut record =
            Self { commands: kept.slice(0, COMMAND_BYTES), words, used: 0, free: Vec::new() };
        let used = u16::try_from(record.load(USED_AT)).ok().filter(|used| *used <= PLACES);
        record.used = used.ok_or_else(|| nonsense("its commands"))?;
        record.free = record.places().filter(|place| record.mark(*place).is_none()).collect();
        Ok(record)
    }

    fn load(&self, index: usize) -> u64 {
        self.words.as_ref()[index].load(Ordering::Relaxed)
    }

    /// A kill leaves behind all the stores up to some point, provided that the compiler has kept
    /// their order. The next reader is a later process, so no more is needed.
    #[inline]
    fn store(&self, index: usize, value: u64) {
        compiler_fence(Ordering::SeqCst);
        self.words.as_ref()[index].store(value, Ordering::Relaxed);
        compiler_fence(Ordering::SeqCst);
    }

    /// `doorbell` is the offset of a ring's doorbell among all, here and below.
    pub fn count(&self, doorbell: usize) -> u64 {
        self.load(RINGS_AT + doorbell / 2)
    }

    #[inline]
    pub fn set_count(&self, doorbell: usize, count: u64) {
        self.store(RINGS_AT + doorbell / 2, count);
    }

    pub fn doorbell(&self, doorbell: usize) -> u64 {
        self.load(RINGS_AT + doorbell / 2 + 1)
    }

    #[inline]
    pub fn set_doorbell(&self, doorbell: usize, value: u16) {
        self.store(RINGS_AT + doorbell / 2 + 1, value.into());
    }

    #[inline]
    pub fn has_room(&self) -> bool {
        !self.free.is_empty() || self.used < PLACES
    }

    /// There must be room.
    #[inline]
    pub fn add(&mut self, command: &Command, mark: Mark) -> Place {
        let place = self.free.pop().unwrap_or_else(|| {
            self.used += 1;
            self.store(USED_AT, self.used.into());
            Place(self.used - 1)
        });
        self.commands.store(usize::from(place.0) * size_of::<Command>(), command);
        self.set_mark(place, mark);
        place
    }

    pub fn command(&self, place: Place) -> Command {
        self.commands.load(usize::from(place.0) * size_of::<Command>())
    }

    fn mark(&self, place: Place) -> Option<Mark> {
        Mark::from_word(self.load(MARKS_AT + usize::from(place.0)))
    }

    #[inline]
    pub fn set_mark(&self, place: Place, mark: Mark) {
        self.store(MARKS_AT + usize::from(place.0), mark.to_word());
    }

    #[inline]
    pub fn remove(&mut self, place: Place) {
        self.store(MARKS_AT + usize::from(place.0), 0);
        self.free.push(place);
    }

    fn places(&self) -> impl Iterator<Item = Place> + use<> {
        (0..self.used).map(Place)
    }

    /// Every command's place and mark.
    pub fn marks(&self) -> Vec<(Place, Mark)> {
        self.places().filter_map(|place| Some((place, self.mark(place)?))).collect()
    }

    /// Has the next router too give up this command, rather than let it wait for space.
    pub fn abort(&self, queue: u16, id: u16) {
        for (place, mark) in self.marks() {
            if mark.queue == queue && self.command(place).id == id {
                self.set_mark(place, Mark { stage: Stage::Aborted, ..mark });
            }
        }
    }
}
