//! How far a long job has come, for `vblk status`.

use std::time::Duration;

#[derive(Clone, Copy)]
pub struct Progress {
    began: Duration,
    /// In any unit.
    total: u64,
    pub left: u64,
}

impl Progress {
    pub fn new(began: Duration, total: u64) -> Self {
        Self { began, total, left: total }
    }

    /// ", about 3 min left" at the pace so far, once there is one.
    pub fn time_left(&self, now: Duration) -> String {
        let done = u128::from(self.total.saturating_sub(self.left));
        let millis =
            (now.saturating_sub(self.began).as_millis() * u128::from(self.left)).checked_div(done);
        match millis.map(|it| it.div_ceil(1000)) {
            None => String::new(),
            Some(seconds @ ..120) => format!(", about {seconds} s left"),
            Some(seconds @ ..7200) => format!(", about {} min left", seconds / 60),
            Some(seconds) => format!(", about {} h left", seconds / 3600),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn time_left_follows_the_pace_so_far() {
        let after = |seconds: u64, left| {
            Progress { left, ..Progress::new(Duration::from_secs(7), 100) }
                .time_left(Duration::from_secs(7 + seconds))
        };
        assert_eq!([after(9, 100), after(9, 200)], ["", ""]);
        assert_eq!(
            [after(10, 75), after(600, 50), after(3600, 90)],
            [", about 30 s left", ", about 10 min left", ", about 9 h left"]
        );
    }
}
