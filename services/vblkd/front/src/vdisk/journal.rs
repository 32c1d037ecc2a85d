//! The record of one ring's unanswered commands, from which a new router carries on.
//!
//! A client may overwrite a ring entry once it has been taken, so each command is copied to a slot
//! here. A slot's one *header* word says what the slot holds, and how far the ring had been read or
//! written when it came to hold that. Storing the header is the only step that counts, so a kill at
//! any instant leaves every command either in the ring, or here, or answered, and never two of those.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed, Ordering::Release};

use vblk_os::{Slice, Words};
use vblk_ring::{Entry, Segment};

/// A command has a slot until its answer is in the ring.
const LAST_SLOT: u16 = 1023;
const SLOTS: usize = LAST_SLOT as usize + 1;
pub const MAX_SEGMENTS: usize = 256;

/// Where things are, in words. The two positions repeat those of the latest headers, so that a
/// slot can be used again.
const CONSUMED: usize = 0;
const PRODUCED: usize = 1;
const HEADERS: usize = 8;
const COMMANDS: usize = HEADERS + SLOTS;
const ENTRY_WORDS: usize = size_of::<Entry>() / size_of::<u64>();
const SEGMENTS: usize = COMMANDS + SLOTS * ENTRY_WORDS;
/// Most of it is never touched, as few commands have a second segment.
pub const BYTES: usize = (SEGMENTS + SLOTS * MAX_SEGMENTS * 2) * size_of::<u64>();

/// A header has a stage, above it a count of segments, and above that a position in the ring.
const STAGE_BITS: u32 = 2;
const COUNT_BITS: u32 = 9;
/// The slot is free. The position follows its last answer.
const ANSWERED: u64 = 0;
/// The position follows the last segment that has come ahead of its command.
const ARRIVING: u64 = 1;
/// The position follows its command.
const TAKEN: u64 = 2;

#[derive(Clone, Copy)]
struct Header {
    stage: u64,
    /// One more than [`MAX_SEGMENTS`] stands for too many.
    segments: usize,
    position: u64,
}

pub struct Journal {
    words: Words,
    /// The last one is for the command that is arriving.
    free: Vec<u16>,
    /// How many segments of that command have come.
    segments: usize,
}

/// Where a journal says that its ring stands.
pub struct Recovery {
    pub consumed: u64,
    pub produced: u64,
    /// The slots of the unanswered commands, with the latest first.
    pub unanswered: Vec<u16>,
}

impl Journal {
    /// Opens [`BYTES`] of memory that are zeros, or as an earlier router left them.
    pub fn open(memory: Slice) -> (Self, Recovery) {
        let mut journal = Self { words: memory.into_words(), free: Vec::new(), segments: 0 };
        let mut consumed = journal.word(CONSUMED).load(Relaxed);
        let mut produced = journal.word(PRODUCED).load(Relaxed);
        let (mut unanswered, mut arriving) = (Vec::new(), None);
        for slot in (0..=LAST_SLOT).rev() {
            let header = journal.header(slot);
            if header.stage == ANSWERED {
                produced = produced.max(header.position);
                journal.free.push(slot);
                continue;
            }
            consumed = consumed.max(header.position);
            if header.stage == ARRIVING {
                arriving = Some(slot);
                journal.segments = header.segments;
            } else {
                unanswered.push(slot);
            }
        }
        journal.free.extend(arriving);
        journal.word(CONSUMED).store(consumed, Release);
        journal.word(PRODUCED).store(produced, Release);
        unanswered.sort_by_key(|slot| std::cmp::Reverse(journal.header(*slot).position));
        (journal, Recovery { consumed, produced, unanswered })
    }

    #[inline]
    fn word(&self, at: usize) -> &AtomicU64 {
        &self.words.as_ref()[at]
    }

    #[inline]
    fn header(&self, slot: u16) -> Header {
        let word = self.word(HEADERS + usize::from(slot)).load(Relaxed);
        Header {
            stage: word & ((1 << STAGE_BITS) - 1),
            segments: (word >> STAGE_BITS & 0x1ff) as usize,
            position: word >> (STAGE_BITS + COUNT_BITS),
        }
    }

    #[inline]
    fn commit(&self, slot: u16, Header { stage, segments, position }: Header) {
        let word = (position << COUNT_BITS | segments as u64) << STAGE_BITS | stage;
        self.word(HEADERS + usize::from(slot)).store(word, Release);
        self.word(if stage == ANSWERED { PRODUCED } else { CONSUMED }).store(position, Release);
    }

    /// Whether another entry may be taken from the ring.
    #[inline]
    pub fn has_room(&self) -> bool {
        !self.free.is_empty()
    }

    /// Records a segment that has come ahead of its command, and returns their slot. `consumed`
    /// follows it in the ring.
    pub fn add_segment(&mut self, segment: Segment, consumed: u64) -> u16 {
        let slot = *self.free.last().expect("there is room");
        if self.segments < MAX_SEGMENTS {
            let at = SEGMENTS + (usize::from(slot) * MAX_SEGMENTS + self.segments) * 2;
            self.word(at).store(u64::from(segment.region) << 32 | u64::from(segment.len), Relaxed);
            self.word(at + 1).store(segment.offset, Relaxed);
        }
        self.segments = MAX_SEGMENTS.min(self.segments) + 1;
        self.commit(slot, Header { stage: ARRIVING, segments: self.segments, position: consumed });
        slot
    }

    /// Records a command, and returns its slot. `consumed` follows it in the ring.
    #[inline]
    pub fn add_command(&mut self, command: &Entry, consumed: u64) -> u16 {
        let slot = self.free.pop().expect("there is room");
        let words = &self.words.as_ref()[COMMANDS + usize::from(slot) * ENTRY_WORDS..];
        words.iter().zip(command).for_each(|(word, value)| word.store(*value, Relaxed));
        let segments = std::mem::take(&mut self.segments);
        self.commit(slot, Header { stage: TAKEN, segments, position: consumed });
        slot
    }

    #[inline]
    pub fn command(&self, slot: u16) -> Entry {
        let words =
            &self.words.as_ref()[COMMANDS + usize::from(slot) * ENTRY_WORDS..][..ENTRY_WORDS];
        std::array::from_fn(|at| words[at].load(Relaxed))
    }

    /// The segments that came ahead of a command, unless there were too many.
    #[inline]
    pub fn segments(&self, slot: u16) -> Option<impl Iterator<Item = Segment>> {
        let count = self.header(slot).segments;
        (count <= MAX_SEGMENTS).then(|| {
            (0..count).map(move |number| {
                let at = SEGMENTS + (usize::from(slot) * MAX_SEGMENTS + number) * 2;
                let (both, offset) = (self.word(at).load(Relaxed), self.word(at + 1).load(Relaxed));
                Segment { region: (both >> 32) as u32, len: (both & 0xffff_ffff) as u32, offset }
            })
        })
    }

    /// Frees a slot whose answer is in the ring and not yet published. `produced` follows that answer.
    #[inline]
    pub fn note_answer(&mut self, slot: u16, produced: u64) {
        self.commit(slot, Header { stage: ANSWERED, segments: 0, position: produced });
        // A command that has begun to arrive keeps its slot.
        self.free.insert(self.free.len() - usize::from(self.segments > 0), slot);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn segment(offset: u64) -> Segment {
        Segment { region: 0, len: 512, offset }
    }

    #[test]
    fn successor_finds_what_is_unanswered_and_what_has_half_arrived() {
        let memory = Slice::anonymous(BYTES).unwrap();
        let (mut journal, _) = Journal::open(memory.clone());
        let slots = [1, 2, 3].map(|position| journal.add_command(&[position; 8], position));
        journal.add_segment(segment(7), 4);
        journal.note_answer(slots[1], 1);

        let (mut journal, found) = Journal::open(memory);
        assert_eq!((found.consumed, found.produced), (4, 1));
        let commands: Vec<_> = found.unanswered.iter().map(|it| journal.command(*it)).collect();
        assert_eq!(commands, [[3; 8], [1; 8]]);
        journal.note_answer(slots[0], 2);
        journal.add_segment(segment(8), 5);
        let slot = journal.add_command(&[6; 8], 6);
        assert_eq!(journal.segments(slot).unwrap().collect::<Vec<_>>(), [segment(7), segment(8)]);
    }

    #[test]
    fn kill_right_after_a_header_counts_as_the_whole_step() {
        let memory = Slice::anonymous(BYTES).unwrap();
        let (mut journal, _) = Journal::open(memory.clone());
        let slot = journal.add_command(&[1; 8], 1);
        journal.word(CONSUMED).store(0, Relaxed);
        let (mut journal, found) = Journal::open(memory.clone());
        assert_eq!((found.consumed, found.produced, found.unanswered), (1, 0, vec![slot]));

        journal.note_answer(slot, 1);
        journal.word(PRODUCED).store(0, Relaxed);
        let (_, found) = Journal::open(memory);
        assert_eq!((found.consumed, found.produced, found.unanswered), (1, 1, vec![]));
    }
}
