//! Log lines about one endpoint, at a rate that no client can raise.

use std::fmt::Display;
use std::time::{Duration, Instant};

const LINES_PER_PERIOD: u64 = 10;
const PERIOD: Duration = Duration::from_secs(30);

pub struct Warnings {
    source: String,
    period_start: Instant,
    count: u64,
}

impl Warnings {
    pub fn new(disk: &str, protocol: &str) -> Self {
        let source = format!("disk \"{disk}\": {protocol}");
        Self { source, period_start: Instant::now(), count: 0 }
    }

    #[cold]
    pub fn warn(&mut self, cause: impl Display) {
        if self.period_start.elapsed() >= PERIOD {
            if let left_out @ 1.. = self.count.saturating_sub(LINES_PER_PERIOD) {
                log::warn!("{}: {left_out} more warnings were left out", self.source);
            }
            (self.period_start, self.count) = (Instant::now(), 0);
        }
        self.count += 1;
        if self.count <= LINES_PER_PERIOD {
            log::warn!("{}: {cause}", self.source);
        }
    }
}
