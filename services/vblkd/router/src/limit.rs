//! A token bucket, kept as the time at which it will be full again.

use std::time::Duration;

/// What an idle disk may do at once: 2% of what it may do in five seconds.
const BURST: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(crate) struct Limit {
    /// Tokens a second.
    rate: Option<u64>,
    full_at: Duration,
}

impl Limit {
    /// What is owed at an earlier rate is forgiven.
    pub fn set(&mut self, rate: Option<u64>) {
        if rate != self.rate {
            *self = Self { rate, full_at: Duration::ZERO };
        }
    }

    /// When it will next have a token. A request then takes all that it needs, on credit, so
    /// none is too large for the bucket.
    pub fn opens_at(&self) -> Duration {
        self.full_at.saturating_sub(BURST)
    }

    pub fn take(&mut self, now: Duration, tokens: u64) {
        if let Some(rate) = self.rate {
            let nanoseconds = tokens.saturating_mul(1_000_000_000).div_ceil(rate);
            self.full_at = self.full_at.max(now) + Duration::from_nanos(nanoseconds);
        }
    }
}
