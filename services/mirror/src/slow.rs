//! Legs that are slow or frozen.
//!
//! A leg is put out when it has kept requests waiting for its timeout while another leg in sync has
//! not. Legs that are slow together all stay. The leg is then tried now and then, and catches up
//! once it answers promptly.

use std::time::Duration;

use vblk_function::store::Block;
use vblk_function::{Delay, MAX_LEGS, Status, join_all};
use zerocopy::{FromZeros, IntoBytes};

use crate::Mirror;
use crate::format::bitmap_offset;

/// The time between two ticks of the router's watchdog.
const TICK: Duration = Duration::from_millis(500);
/// A flush may take this many timeouts, as it may have a whole cache to write.
const FLUSH_TIMEOUTS: u32 = 6;
/// A leg that has not been late for this long starts with a clean slate.
const CAUGHT_UP: Duration = Duration::from_secs(2);
/// A leg returns when a read, a write and a flush take less than this part of its timeout.
const PROMPT: u32 = 5;
/// The pause before a leg is tried doubles from the first to the last with each lapse. Each return of
/// a leg that is still slow costs the clients a timeout.
const PAUSE: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(300)];
/// The longest pause between two tries that fail.
const RETRY: Duration = Duration::from_secs(5);
/// A leg that has kept up for this long is forgiven its lapses.
const STEADY: Duration = Duration::from_secs(600);

impl Mirror {
    fn timeout_of(&self, child: u8) -> Duration {
        let of_remote = self.remote_timeouts.borrow().get(usize::from(child)).copied().flatten();
        of_remote.unwrap_or(self.settings.get().timeout)
    }

    /// Never returns, and never waits for a leg.
    pub(crate) async fn watch_for_slow_legs(&self) {
        // By child: at how many ticks it has been late while another leg was not, and when last.
        let mut lags = [(0, Duration::ZERO); MAX_LEGS];
        loop {
            let delays = self.cx.delays().await;
            let (count, now) = (self.members.borrow().list.len(), self.cx.now());
            for ((child, delay), (lag, last)) in (0..).zip(delays).zip(&mut lags).take(count) {
                let is_ahead = |other: &u8| {
                    let longest = delays[usize::from(*other)].longest();
                    *other != child && (longest < Delay::LATE || 2 * longest < delay.longest())
                };
                let is_behind =
                    delay.longest() >= Delay::LATE && self.legs_in_sync().iter().any(is_ahead);
                if is_behind {
                    *lag = if now > *last + CAUGHT_UP { 1 } else { *lag + 1 };
                    *last = now;
                }
                // A request is not late at its first tick.
                let has_lagged = |ticks: u32, limit| TICK * ticks.min(*lag + 1) >= limit;
                let timeout = self.timeout_of(child);
                let is_overdue = has_lagged(delay.of_others, timeout)
                    || has_lagged(delay.of_flushes, timeout * FLUSH_TIMEOUTS);
                let is_live = self.members.borrow().live().any(|it| it == child);
                match is_live {
                    true if is_behind && is_overdue => self.put_out_slow_leg(child),
                    false if TICK * delay.longest() >= timeout => self.give_up_on(child),
                    _ => {}
                }
            }
        }
    }

    fn put_out_slow_leg(&self, child: u8) {
        let others = self.legs_in_sync().into_iter().filter(|other| *other != child);
        if self.weigh(others.map(|it| (it, Status::Ok)).chain([(child, Status::Io)])).is_ok() {
            let name = self.members.borrow().name_of(child);
            log::warn!("leg {name} has kept requests waiting for too long, and is put out");
            self.members.borrow_mut().list[usize::from(child)].was_slow = true;
            self.give_up_on(child);
        }
    }

    /// Stops waiting for a leg that is out. Clients' writes are let go only once the headers say that
    /// it is out: their buffers are then used again, so anything may still land on it.
    fn give_up_on(&self, child: u8) {
        let mut members = self.members.borrow_mut();
        let member = &mut members.list[usize::from(child)];
        member.was_slow |= std::mem::take(&mut member.was_full);
        self.cx.abandon(child, members.is_recorded());
        drop(members);
        self.report();
    }

    pub(crate) async fn bring_back_slow_legs(&self) {
        let count = self.members.borrow().list.len();
        join_all((0..).take(count).map(|child| self.bring_back_when_slow(child))).await;
    }

    async fn bring_back_when_slow(&self, child: u8) {
        let is_slow = || self.members.borrow().slow().any(|it| it == child);
        let (mut pause, mut returned_at) = (PAUSE[0], Duration::ZERO);
        loop {
            self.changed.until(is_slow).await;
            if self.record().await.is_ok() {
                self.give_up_on(child);
            }
            if self.cx.now() > returned_at + STEADY {
                pause = PAUSE[0];
            }
            self.cx.sleep(pause).await;
            pause = (2 * pause).min(PAUSE[1]);
            let mut retry = PAUSE[0];
            while !self.has_ended() && self.probe(child).await.is_err() {
                self.cx.sleep(retry).await;
                retry = (2 * retry).min(RETRY);
            }
            if self.has_ended() {
                return;
            }
            returned_at = self.cx.now();
            self.take_back(&[child]).await;
        }
    }

    /// Succeeds if the leg has ended all that it was sent, and answers promptly.
    async fn probe(&self, child: u8) -> Result<(), Status> {
        self.record().await?;
        self.cx.take_back(child).await?;
        let (began, mut block) = (self.cx.now(), Block::new_zeroed());
        self.cx.read(child, bitmap_offset(0), block.as_mut_bytes()).await?;
        if !self.geometry.read_only {
            self.check_owner_of(vec![child]).await?;
            self.cx.write(child, bitmap_offset(0), block.as_bytes()).await?;
        }
        self.cx.flush(child).await?;
        (self.cx.now() < began + self.timeout_of(child) / PROMPT).then_some(()).ok_or(Status::Io)
    }
}
