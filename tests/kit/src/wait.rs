//! Waiting with a deadline, so that a hang is a failure with a name.

use std::thread;
use std::time::{Duration, Instant};

/// Long enough for a busy machine: it is there to end hangs, not to judge speed.
pub const DEADLINE: Duration = Duration::from_secs(120);

/// Polls `probe` until it gives a value.
#[track_caller]
pub fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = probe() {
            return value;
        }
        let waited = start.elapsed();
        assert!(waited < DEADLINE, "gave up waiting for {what}");
        // Back off, so that long waits leave the cores to what is being waited for.
        thread::sleep((waited / 8).clamp(Duration::from_millis(1), Duration::from_millis(50)));
    }
}

/// Polls `probe` until it holds.
#[track_caller]
pub fn wait_until(what: &str, mut probe: impl FnMut() -> bool) {
    wait_for(what, || probe().then_some(()));
}

/// Gives a deadline to a call that has none of its own.
#[track_caller]
pub fn bounded<T: Send + 'static>(what: &str, call: impl FnOnce() -> T + Send + 'static) -> T {
    let thread = thread::spawn(call);
    wait_until(what, || thread.is_finished());
    thread.join().expect(what)
}
