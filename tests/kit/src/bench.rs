//! What the benchmarks share: filling a disk, taking turns, and the spread of rounds.

pub use crate::traffic::{Cell, Mix, Order, Sample};
use crate::{MIB, Vhost, assert_same, noise};

/// Writes the whole disk and reads it back: no request meets a hole, and each side is seen to work.
pub fn prefill(client: &mut Vhost, size: usize) {
    assert_eq!(client.size(), size);
    let offsets = (0..size).step_by(MIB);
    let data = |offset| noise(offset as u64, MIB);
    offsets.clone().for_each(|offset| client.write(offset, &data(offset)).unwrap());
    client.flush().unwrap();
    offsets.for_each(|at| assert_same(&client.read(at, MIB).unwrap(), &data(at), "the prefill"));
}

/// Each round's figure, lowest first.
#[derive(Clone, Default)]
pub struct Rounds(Vec<f64>);

impl Rounds {
    pub fn add(&mut self, iops: f64) {
        self.0.push(iops);
        self.0.sort_by(f64::total_cmp);
    }

    pub fn median(&self) -> Option<f64> {
        let upper = self.0.get(self.0.len() / 2)?;
        Some((self.0[(self.0.len() - 1) / 2] + upper) / 2.0)
    }

    /// The median, the lowest and the highest.
    pub fn spread(&self) -> Option<[f64; 3]> {
        Some([self.median()?, *self.0.first()?, *self.0.last()?])
    }

    /// For figures that are not in thousands.
    pub fn ratios(&self) -> String {
        let Some([median, low, high]) = self.spread() else { return "-".into() };
        format!("{median:.2} ({low:.2}–{high:.2})")
    }

    pub fn summary(&self) -> String {
        let Some(spread) = self.spread() else { return "-".into() };
        let [median, low, high] = spread.map(|n| n / 1e3);
        format!("{median:.1} ({low:.1}–{high:.1})")
    }
}

/// Both clients' rounds, and the median of their ratios. The host changes pace within seconds, so
/// the rounds are short, and each is set against its neighbour.
pub fn take_turns(cell: Cell, clients: [&mut Vhost; 2]) -> ([Rounds; 2], f64) {
    let [mut first, mut second, mut ratios] = [(); 3].map(|()| Rounds::default());
    for round in 0..61 {
        let mut rates = [0.0; 2];
        for side in [round % 2, 1 - round % 2] {
            rates[side] = cell.measure(clients[side], 0.15);
        }
        first.add(rates[0]);
        second.add(rates[1]);
        ratios.add(rates[0] / rates[1]);
    }
    ([first, second], ratios.median().unwrap())
}
