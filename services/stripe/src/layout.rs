//! Where a stripe's bytes are: its chunks go to the members in turn.

use std::ops::Range;

/// Where in each member the chunks start.
pub const DATA_OFFSET: u64 = 1 << 20;
/// How many chunks the router's table holds, at one lease for reads and one for writes.
pub const LEASED_CHUNKS: u64 = 1 << 18;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    pub members: u64,
    pub chunk_size: u64,
    /// How many chunks each member holds.
    pub rows: u64,
}

impl Layout {
    /// For members of at least `member_size` bytes.
    ///
    /// The usual chunk is the smallest that lets all of the stripe be leased. It has an upper
    /// limit because a sequential stream keeps only the members under its requests busy.
    pub fn new(members: u64, member_size: u64, chunk_size: Option<u64>) -> Self {
        let data = member_size.saturating_sub(DATA_OFFSET).saturating_mul(members);
        let usual = data.div_ceil(LEASED_CHUNKS).next_power_of_two().clamp(512 << 10, 16 << 20);
        Self { members, chunk_size: chunk_size.unwrap_or(usual), rows: 0 }.on(member_size)
    }

    /// The same chunks, filling members of this size.
    pub fn on(self, member_size: u64) -> Self {
        let rows = member_size.saturating_sub(DATA_OFFSET) / self.chunk_size;
        Self { rows: rows.min(self.most_rows()), ..self }
    }

    /// Keeps the size below 2^62 bytes, which is all that a node may have.
    pub fn most_rows(&self) -> u64 {
        ((1 << 62) - 1) / self.chunk_size / self.members
    }

    pub fn chunks(&self) -> u64 {
        self.rows * self.members
    }

    pub fn size(&self) -> u64 {
        self.chunks() * self.chunk_size
    }

    /// How long each member must be.
    pub fn member_size(&self) -> u64 {
        DATA_OFFSET + self.rows * self.chunk_size
    }

    /// The position of the member that holds a byte, and where in it that is.
    pub fn locate(&self, offset: u64) -> (u64, u64) {
        let chunk = offset / self.chunk_size;
        let row = chunk / self.members;
        (chunk % self.members, DATA_OFFSET + row * self.chunk_size + offset % self.chunk_size)
    }

    /// A member's share of a range, which is always in one piece there. It may be empty.
    pub fn share(&self, position: u64, range: Range<u64>) -> Range<u64> {
        let row_size = self.members * self.chunk_size;
        let next_at = |offset: u64| {
            let in_chunk = (offset % row_size).saturating_sub(position * self.chunk_size);
            DATA_OFFSET + offset / row_size * self.chunk_size + in_chunk.min(self.chunk_size)
        };
        next_at(range.start)..next_at(range.end)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn usual_chunks_can_all_be_leased_up_to_4_tib() {
        let chunk_size = |size: u64| Layout::new(4, DATA_OFFSET + size / 4, None).chunk_size >> 10;
        let sizes = [8 << 20, 128 << 30, 129 << 30, 1 << 40, 4 << 40, 1 << 50];
        assert_eq!(sizes.map(chunk_size), [512, 512, 1024, 4096, 16_384, 16_384]);
        assert_eq!(Layout::new(4, DATA_OFFSET + (1 << 40), None).chunks(), LEASED_CHUNKS);
    }

    #[test]
    fn shares_are_exactly_the_sectors_of_the_range() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let layout =
                Layout { members: rng.u64(2..=16), chunk_size: 4096 << rng.u32(..3), rows: 5 };
            let first = rng.u64(..layout.size() / 512);
            let range = first * 512..rng.u64(first..=layout.size() / 512) * 512;
            let mut located: Vec<_> =
                range.clone().step_by(512).map(|offset| layout.locate(offset)).collect();
            located.sort_unstable();
            let shared = (0..layout.members).flat_map(|position| {
                layout.share(position, range.clone()).step_by(512).map(move |at| (position, at))
            });
            assert_eq!(shared.collect::<Vec<_>>(), located, "{layout:?}, {range:?}");
        }
    }
}
