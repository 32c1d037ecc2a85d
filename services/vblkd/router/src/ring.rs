//! The router's end of the ring to a function or a driver.
//!
//! A ring is *active* or *quiet*. Only active rings are polled and published, so a turn costs
//! nothing for an idle process. A quiet ring has asked its process for a doorbell, and becomes
//! active again when that rings or the router sends something.
//!
//! The ring also carries the watchdog's pings. Their time is counted in the owner's ticks, so a
//! host that was suspended finds nothing overdue, and nothing is done per request.

use std::collections::VecDeque;

use vblk_os::{Slice, Words};
use vblk_ring::{Channel, Entry, Fault, MAX_OWN, Side};

/// How many ticks a process has to answer a ping.
pub const PATIENCE: u8 = 8;

/// The nodes whose rings are active.
pub(crate) type ActiveRings = Vec<usize>;

/// What a tick of the watchdog has found.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Pulse {
    /// No ping is outstanding.
    Idle,
    /// A ping has just been sent, so the doorbell must be rung.
    Pinged,
    Awaited,
    Hung,
}

pub(crate) struct Ring {
    node: usize,
    channel: Channel<Words>,
    /// What the channel had no room for, and whether each is a reply that was owed.
    backlog: VecDeque<(Entry, bool)>,
    /// The process's own requests and revokes whose replies are not in the channel yet.
    owed: usize,
    is_active: bool,
    /// Something has passed since the last call of [`Self::quiet_if_idle`].
    was_used: bool,
    /// False for a driver that may rightly be silent.
    pub answers_pings: bool,
    /// How many ticks ago the unanswered ping was sent.
    ticks_waited: Option<u8>,
}

impl Ring {
    /// The ring is quiet until [`Self::activate`], which must follow.
    pub fn new(node: usize, memory: Slice, answers_pings: bool) -> Result<Self, Fault> {
        Ok(Self {
            node,
            channel: Channel::new(memory.into_words(), Side::Router)?,
            backlog: VecDeque::new(),
            owed: 0,
            is_active: false,
            was_used: false,
            answers_pings,
            ticks_waited: None,
        })
    }

    #[inline]
    pub fn activate(&mut self, active: &mut ActiveRings) {
        self.was_used = true;
        if !self.is_active {
            self.is_active = true;
            self.channel.awake();
            active.push(self.node);
        }
    }

    /// Makes the ring quiet if nothing has passed since the last call. Returns whether it has.
    pub fn quiet_if_idle(&mut self) -> bool {
        if std::mem::take(&mut self.was_used) || !self.backlog.is_empty() {
            return false;
        }
        // From here on the process rings for whatever it sends, unless it has sent it already.
        self.is_active = !self.channel.prepare_to_sleep(false);
        if self.is_active {
            self.channel.awake();
        }
        !self.is_active
    }

    /// `is_reply` says that the entry settles an earlier [`Self::owe_reply`].
    #[inline]
    pub fn send(&mut self, entry: Entry, is_reply: bool, active: &mut ActiveRings) {
        self.activate(active);
        if self.backlog.is_empty() && self.channel.push(&entry) {
            self.owed -= usize::from(is_reply);
        } else {
            self.backlog.push_back((entry, is_reply));
        }
    }

    #[inline]
    pub fn receive(&mut self) -> Result<Option<Entry>, Fault> {
        let entry = self.channel.pop()?;
        self.was_used |= entry.is_some();
        Ok(entry)
    }

    /// Notes a request or revoke of the process's own.
    pub fn owe_reply(&mut self) -> Result<(), Fault> {
        self.owed += 1;
        if self.owed > MAX_OWN { Err(Fault("it has too many requests in flight")) } else { Ok(()) }
    }

    pub fn backlog_len(&self) -> usize {
        self.backlog.len()
    }

    /// Ends a batch. Returns true if the doorbell must be rung.
    #[inline]
    pub fn publish(&mut self) -> bool {
        while let Some((entry, is_reply)) = self.backlog.front()
            && self.channel.push(entry)
        {
            self.owed -= usize::from(*is_reply);
            self.backlog.pop_front();
        }
        self.channel.publish()
    }

    /// Tells the process which core the worker runs on, so that it can follow it there.
    #[inline]
    pub fn set_core(&mut self, core: Option<usize>) {
        self.channel.set_core(core);
    }

    /// Asks for a doorbell. Returns false if there is work already.
    pub fn prepare_to_sleep(&mut self) -> bool {
        self.channel.prepare_to_sleep(!self.backlog.is_empty())
    }

    pub fn awake(&mut self) {
        self.channel.awake();
    }

    /// Counts a tick against an unanswered ping, or else pings a process that has work.
    pub fn tick(&mut self, has_work: bool) -> Pulse {
        let waited = self.ticks_waited.filter(|_| !self.channel.is_echoed());
        self.ticks_waited = match waited {
            Some(waited) => Some(waited + 1),
            None => (self.answers_pings && has_work).then_some(0),
        };
        match self.ticks_waited {
            None => Pulse::Idle,
            Some(0) => {
                self.channel.ping();
                Pulse::Pinged
            }
            Some(PATIENCE) => Pulse::Hung,
            Some(_) => Pulse::Awaited,
        }
    }
}
