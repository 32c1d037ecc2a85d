//! What the benchmarks share: a 4 KiB random load, and the spread of its rounds.

use std::time::{Duration, Instant};

use crate::{MIB, Op, Vhost, assert_same, noise};

const BLOCK: usize = 4096;

#[derive(Clone, Copy)]
pub struct Cell {
    pub write: bool,
    pub depth: usize,
}

impl Cell {
    pub fn parse(text: &str) -> Result<Self, String> {
        match text.split_once('-').map(|(kind, depth)| (kind, depth.parse())) {
            Some((kind @ ("read" | "write"), Ok(depth @ 1..=Vhost::SLOTS))) => {
                Ok(Self { write: kind == "write", depth })
            }
            _ => Err(format!("expected read-DEPTH or write-DEPTH, up to {}", Vhost::SLOTS)),
        }
    }

    /// IOPS over `seconds`, after a warm-up that lets caches fill and polling adapt.
    pub fn measure(self, client: &mut Vhost, seconds: f64) -> f64 {
        // Random data, so that neither side can take a short cut for zeros.
        for slot in 0..self.depth {
            fastrand::fill(&mut client.buffer(slot)[..BLOCK]);
        }
        self.drive(client, Duration::from_millis(200));
        self.drive(client, Duration::from_secs_f64(seconds))
    }

    fn drive(self, client: &mut Vhost, time: Duration) -> f64 {
        let blocks = client.size() / BLOCK;
        let op = if self.write { Op::Write } else { Op::Read };
        let mut rng = fastrand::Rng::new();
        let mut next = || op(rng.usize(..blocks) * BLOCK, BLOCK);
        let (start, mut done, mut count) = (Instant::now(), Vec::new(), 0u32);
        (0..self.depth).for_each(|slot| client.submit(slot, next()));
        while !client.is_idle() {
            client.complete(&mut done);
            let go_on = start.elapsed() < time;
            for (slot, result) in done.drain(..) {
                result.unwrap();
                count += 1;
                if go_on {
                    client.submit(slot, next());
                }
            }
        }
        f64::from(count) / start.elapsed().as_secs_f64()
    }
}

/// Writes the whole disk and reads it back: no request meets a hole, and each side is seen to work.
pub fn prefill(client: &mut Vhost, size: usize) {
    assert_eq!(client.size(), size);
    let offsets = (0..size).step_by(MIB);
    let data = |offset| noise(offset as u64, MIB);
    offsets.clone().for_each(|offset| client.write(offset, &data(offset)).unwrap());
    client.flush().unwrap();
    offsets.for_each(|at| assert_same(&client.read(at, MIB).unwrap(), &data(at), "the prefill"));
}

/// Each round's IOPS, lowest first.
#[derive(Default)]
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

    /// For figures that are not in thousands.
    pub fn ratios(&self) -> String {
        let Some(median) = self.median() else { return "-".into() };
        format!("{median:.2} ({:.2}–{:.2})", self.0[0], self.0[self.0.len() - 1])
    }

    pub fn summary(&self) -> String {
        let Some(median) = self.median() else { return "-".into() };
        let [median, low, high] = [median, self.0[0], self.0[self.0.len() - 1]].map(|n| n / 1e3);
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
