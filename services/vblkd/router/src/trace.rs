//! The memory in which workers record a trace, for the supervisor to read.
//!
//! Its first words are the switch, which a worker looks at once a turn. Each worker then has a
//! part that it fills once for each trace. A span is recorded when it ends, and so after all that
//! it contains: if a request's own span is there, the request is whole.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use serde::{Deserialize, Serialize};
use vblk_os::{Slice, Words};

use crate::Class;

/// How many spans a worker records.
const SPANS: usize = 1 << 15;
const SPAN_WORDS: usize = 8;
/// The switch and each part begin with a cache line, whose first word is a trace's number.
const HEAD: usize = 8;
const NUMBER: usize = 0;
/// In the switch: the disk that is wanted, plus one, or zero for everything.
const DISK: usize = 1;
/// In a part: how many spans it holds.
const COUNT: usize = 1;
const PART: usize = HEAD + SPANS * SPAN_WORDS;

/// Where a span's time goes, as far as no span inside it has it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Place {
    /// To the router's work for this node, or to waiting for its turn or a buffer.
    #[default]
    Router,
    /// To a call of its process, with the rings and wake-ups both ways.
    Process,
    File,
    /// To waiting for a disk's limit or share.
    Limit,
    /// The span stands for a function that has made a request of its own.
    Own,
}

impl Place {
    const ALL: [Self; 5] = [Self::Router, Self::Process, Self::File, Self::Limit, Self::Own];
}

impl std::fmt::Display for Place {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Span {
    /// Unique in its worker. Zero stands for none.
    pub id: u64,
    pub parent: u64,
    pub node: usize,
    pub place: Place,
    pub class: Class,
    pub failed: bool,
    pub offset: u64,
    pub len: u64,
    /// In nanoseconds, by a clock that all workers share.
    pub start: u64,
    pub end: u64,
}

impl Span {
    fn encode(self) -> [u64; SPAN_WORDS] {
        let Self { id, parent, node, place, class, failed, offset, len, start, end } = self;
        let kind = u64::from_le_bytes([place as u8, class as u8, failed.into(), 0, 0, 0, 0, 0]);
        [id, parent, node as u64, kind, offset, len, start, end]
    }

    fn decode(
        [id, parent, node, kind, offset, len, start, end]: [u64; SPAN_WORDS],
    ) -> Option<Self> {
        let [place, class, failed, ..] = kind.to_le_bytes().map(usize::from);
        let (place, class) = (*Place::ALL.get(place)?, *Class::ALL.get(class)?);
        let (node, failed) = (node.try_into().ok()?, failed != 0);
        Some(Self { id, parent, node, place, class, failed, offset, len, start, end })
    }
}

/// Why a request is timed, as it passes that on to those that it leads to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Mark {
    /// How many requests it stands for in a histogram, or zero if it is not sampled.
    pub weight: u32,
    /// The span that theirs lie in, or zero if it is not traced.
    pub span: u64,
}

pub struct Traces(Words);

impl Traces {
    pub const fn bytes_for(workers: usize) -> usize {
        (HEAD + workers * PART) * size_of::<u64>()
    }

    pub fn new(memory: Slice) -> Self {
        Self(memory.into_words())
    }

    /// `number` must differ from that of any earlier trace, and from zero.
    pub fn start(&self, number: u64, disk: Option<usize>) {
        self.0.as_ref()[DISK].store(disk.map_or(0, |disk| disk as u64 + 1), Relaxed);
        self.0.as_ref()[NUMBER].store(number, Release);
    }

    pub fn stop(&self) {
        self.0.as_ref()[NUMBER].store(0, Release);
    }

    /// The spans of each worker that has taken part in a trace.
    fn recorded(&self, number: u64) -> impl Iterator<Item = &[[AtomicU64; SPAN_WORDS]]> {
        let parts = self.0.as_ref()[HEAD..].chunks_exact(PART);
        parts.filter(move |part| part[NUMBER].load(Acquire) == number).map(|part| {
            let count = usize::try_from(part[COUNT].load(Acquire)).unwrap_or(0);
            &part[HEAD..].as_chunks().0[..count.min(SPANS)]
        })
    }

    pub fn is_full(&self, number: u64) -> bool {
        self.recorded(number).any(|spans| spans.len() == SPANS)
    }

    pub fn spans(&self, number: u64) -> impl Iterator<Item = impl Iterator<Item = Span>> {
        let read = |words: &[AtomicU64; SPAN_WORDS]| words.each_ref().map(|it| it.load(Relaxed));
        self.recorded(number).map(move |spans| spans.iter().map(read).filter_map(Span::decode))
    }
}

/// A worker's side.
pub(crate) struct Recorder {
    traces: Traces,
    worker: usize,
    /// The switch, as it was last seen.
    number: u64,
    disk: u64,
    /// Zero while no trace is on.
    room: usize,
    last_id: u64,
    /// Spans up to this one began before the trace.
    stale: u64,
}

impl Recorder {
    pub fn new(traces: Traces, worker: usize) -> Self {
        Self { traces, worker, number: 0, disk: 0, room: 0, last_id: 0, stale: 0 }
    }

    fn part(&self) -> &[AtomicU64] {
        &self.traces.0.as_ref()[HEAD + self.worker * PART..][..PART]
    }

    #[inline]
    pub fn look_at_switch(&mut self) {
        let number = self.traces.0.as_ref()[NUMBER].load(Acquire);
        if number != self.number {
            self.number = number;
            self.stale = self.last_id;
            self.room = 0;
            if number != 0 {
                self.disk = self.traces.0.as_ref()[DISK].load(Relaxed);
                self.room = SPANS;
                self.part()[COUNT].store(0, Relaxed);
                self.part()[NUMBER].store(number, Release);
            }
        }
    }

    /// Whether a request that begins at this node is to be traced.
    #[inline]
    pub fn wants(&self, node: usize) -> bool {
        self.room > 0 && (self.disk == 0 || self.disk == node as u64 + 1)
    }

    pub fn new_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    pub fn record(&mut self, span: Span) {
        if self.room > 0 && span.id > self.stale {
            let index = SPANS - self.room;
            for (to, word) in self.part()[HEAD + index * SPAN_WORDS..].iter().zip(span.encode()) {
                to.store(word, Relaxed);
            }
            self.part()[COUNT].store(index as u64 + 1, Release);
            self.room -= 1;
        }
    }
}
