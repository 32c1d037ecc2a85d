//! What a guest may read from each sector of a disk.

use std::ops::Range;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Value {
    /// Never written, or discarded, under encryption.
    Noise,
    Zeros,
    /// Unique to one write of one sector of one disk.
    Tag(u64),
}

impl Value {
    pub fn bytes(self) -> [u8; 512] {
        let word = if let Self::Tag(tag) = self { tag } else { 0 };
        let mut bytes = [0; 512];
        bytes.as_chunks_mut().0.fill(word.to_le_bytes());
        bytes
    }

    fn of(bytes: &[u8; 512]) -> Self {
        let tag = Self::Tag(u64::from_le_bytes(bytes.as_chunks().0[0]));
        [Self::Zeros, tag].into_iter().find(|value| value.bytes() == *bytes).unwrap_or(Self::Noise)
    }
}

/// Every value since the last flushed one, each with the time of its acknowledgement, if any.
/// After a power cut any of them may be read; otherwise the last acknowledged, or a later one.
#[derive(Clone)]
pub struct Model(Vec<Vec<(Value, Option<u64>)>>);

impl Model {
    pub fn new(sectors: usize, initial: Value) -> Self {
        Self(vec![vec![(initial, Some(0))]; sectors])
    }

    pub fn begin_write(&mut self, sector: usize, value: Value) {
        self.0[sector].push((value, None));
    }

    pub fn acknowledge(&mut self, sectors: Range<usize>, now: u64) {
        for history in &mut self.0[sectors] {
            history.last_mut().unwrap().1 = Some(now);
        }
    }

    /// A flush that began at `began` has succeeded.
    pub fn flushed(&mut self, sectors: Range<usize>, began: u64) {
        for history in &mut self.0[sectors] {
            let covered = history.iter().rposition(|(_, at)| at.is_some_and(|at| at < began));
            history.drain(..covered.unwrap_or(0));
        }
    }

    pub fn lose_power(&mut self) {
        self.0.iter_mut().flatten().for_each(|(_, acknowledged)| *acknowledged = None);
    }

    /// Checks what was read. With `settle`, every later read has to agree with it.
    pub fn check(&mut self, sector: usize, bytes: &[u8; 512], settle: bool) {
        let (history, seen) = (&mut self.0[sector], Value::of(bytes));
        let allowed = &history[history.iter().rposition(|(_, at)| at.is_some()).unwrap_or(0)..];
        assert!(
            allowed.iter().any(|(value, _)| [seen, Value::Noise].contains(value)),
            "sector {sector} reads as {seen:x?}, but may only be one of {allowed:x?}"
        );
        if settle {
            *history = vec![(seen, Some(0))];
        }
    }
}
