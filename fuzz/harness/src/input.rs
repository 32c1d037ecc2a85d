//! Bytes as a series of choices. Past their end, every choice is the first.

pub struct Input<'a>(pub &'a [u8]);

impl Input<'_> {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    pub fn bytes<const N: usize>(&mut self) -> [u8; N] {
        std::array::from_fn(|_| self.byte())
    }

    /// True once in `odds` times.
    pub fn one_in(&mut self, odds: u8) -> bool {
        self.byte() % odds == odds - 1
    }

    /// `end` is 1 to 65,536.
    pub fn below(&mut self, end: usize) -> usize {
        let high = if end > 256 { self.byte() } else { 0 };
        usize::from(u16::from_be_bytes([high, self.byte()])) % end
    }

    pub fn pick<T: Clone>(&mut self, all: &[T]) -> T {
        all[self.below(all.len())].clone()
    }

    /// Any number, but mostly a small one or one at the edge of a power of two.
    pub fn number(&mut self) -> u64 {
        match self.below(8) {
            0 | 1 => self.below(8) as u64,
            2 => self.byte().into(),
            3 => 512 * u64::from(self.byte()),
            4 => 1 << self.below(64),
            5 => u64::MAX >> self.below(64),
            6 => (1u64 << self.below(64)).wrapping_neg(),
            _ => u64::from_le_bytes(self.bytes()),
        }
    }

    /// Mostly one of `usual`, and else any number.
    pub fn mostly(&mut self, usual: &[u64]) -> u64 {
        if self.one_in(8) { self.number() } else { self.pick(usual) }
    }

    /// Changes one aligned little-endian field in up to eight bytes.
    pub fn alter(&mut self, word: &mut [u8]) {
        let width = self.pick(&[8, 4, 2, 1]);
        let count = word.len().div_ceil(width);
        let field = word.chunks_mut(width).nth(self.below(count)).unwrap();
        let old = field.iter().rev().fold(0, |value, byte| value << 8 | u64::from(*byte));
        let new = match self.below(4) {
            0 | 1 => self.number(),
            2 => old ^ 1 << self.below(8 * field.len()),
            _ => old.wrapping_add_signed(self.pick(&[1, -1, 2, -2, 8, -8, 504, 4096, -4096])),
        };
        field.copy_from_slice(&new.to_le_bytes()[..field.len()]);
    }

    /// Changes one field of a message, once in `odds` times.
    pub fn spoil(&mut self, odds: u8, message: &mut [u8]) {
        if !message.is_empty() && self.one_in(odds) {
            let word = self.below(message.len().div_ceil(8));
            self.alter(message.chunks_mut(8).nth(word).unwrap());
        }
    }
}

/// A number cut to the width of a field.
pub fn low<T: zerocopy::FromBytes>(number: u64) -> T {
    T::read_from_prefix(&number.to_le_bytes()).unwrap().0
}
