//! What a guest may read from each sector of a disk.

use std::ops::Range;

use crate::device::Bytes;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Value {
    /// Never written, or discarded, under encryption.
    Noise,
    Zeros,
    /// Unique to one write of one sector of one disk.
    Tag(u64),
}

impl Value {
    pub fn bytes(self) -> Bytes {
        let word = if let Self::Tag(tag) = self { tag } else { 0 };
        let mut bytes = [0; 512];
        bytes.as_chunks_mut().0.fill(word.to_le_bytes());
        bytes
    }

    fn of(bytes: &Bytes) -> Self {
        match u64::from_le_bytes(bytes.as_chunks().0[0]) {
            _ if bytes[8..] != bytes[..504] => Self::Noise,
            0 => Self::Zeros,
            tag => Self::Tag(tag),
        }
    }
}

/// After a power cut any of its values may be read; otherwise the last acknowledged, or a later one.
#[derive(Clone)]
struct Sector {
    durable: Value,
    /// Each with the time of its acknowledgement, if any.
    since: Vec<(Value, Option<u64>)>,
    /// Nothing has been written since a power cut, so whatever is read now stays.
    is_final: bool,
    /// Anything was ever written to it, here or in what this is a copy of.
    is_touched: bool,
}

impl Sector {
    fn allowed(&self) -> impl Iterator<Item = Value> + Clone {
        let acknowledged = self.since.iter().rposition(|(_, at)| at.is_some());
        let later = self.since[acknowledged.unwrap_or(0)..].iter().map(|(value, _)| *value);
        acknowledged.is_none().then_some(self.durable).into_iter().chain(later)
    }
}

#[derive(Clone)]
pub struct Model(Vec<Sector>);

impl Model {
    pub fn new(sectors: usize, durable: Value) -> Self {
        Self(vec![
            Sector { durable, since: Vec::new(), is_final: false, is_touched: false };
            sectors
        ])
    }

    pub fn begin_write(&mut self, sector: usize, value: Value) {
        self.0[sector].since.push((value, None));
        (self.0[sector].is_final, self.0[sector].is_touched) = (false, true);
    }

    pub fn acknowledge(&mut self, sectors: Range<usize>, now: u64) {
        for sector in &mut self.0[sectors] {
            sector.since.last_mut().unwrap().1 = Some(now);
        }
    }

    /// A flush that began at `began` has succeeded.
    pub fn flushed(&mut self, sectors: Range<usize>, began: u64) {
        for Sector { durable, since, .. } in &mut self.0[sectors] {
            if let Some(last) = since.iter().rposition(|(_, at)| at.is_some_and(|at| at < began)) {
                *durable = since[last].0;
                since.drain(..=last);
            }
        }
    }

    pub fn lose_power(&mut self) {
        for sector in &mut self.0 {
            sector.since.iter_mut().for_each(|(_, acknowledged)| *acknowledged = None);
            sector.is_final = true;
        }
    }

    /// Nothing is written from now on.
    pub fn freeze(&mut self) {
        self.0.iter_mut().for_each(|sector| sector.is_final = true);
    }

    /// A copy in which all that was acknowledged is durable.
    pub fn durable(&self) -> Self {
        let mut copy = self.clone();
        copy.flushed(0..self.0.len(), u64::MAX);
        copy
    }

    /// It may have been replaced by `other`.
    pub fn or(&mut self, other: &Self) {
        for (sector, other) in self.0.iter_mut().zip(&other.0) {
            if sector.is_touched || other.is_touched {
                sector.since.extend(other.allowed().map(|value| (value, None)));
                (sector.is_final, sector.is_touched) = (false, true);
            }
        }
    }

    pub fn is_touched(&self, sector: usize) -> bool {
        self.0[sector].is_touched
    }

    pub fn may_equal(&self, other: &Self, sector: usize) -> bool {
        let agree = |pair: [Value; 2]| pair[0] == pair[1] || pair.contains(&Value::Noise);
        self.0[sector].allowed().any(|one| other.0[sector].allowed().any(|it| agree([one, it])))
    }

    /// Checks what was read. `steady` says that no leg can fail, and take its version along.
    pub fn check(&mut self, index: usize, bytes: &Bytes, steady: bool) {
        let (sector, seen) = (&mut self.0[index], Value::of(bytes));
        assert!(
            sector.allowed().any(|value| value == seen || value == Value::Noise),
            "sector {index} reads as {seen:x?}, but may only be one of {:x?}",
            sector.allowed().collect::<Vec<_>>()
        );
        if steady && sector.is_final {
            sector.durable = seen;
            sector.since.clear();
        }
    }
}
