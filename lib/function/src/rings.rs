//! A function's rings, one to each router worker that may call it.
//!
//! A worker has leases and routed requests only for the exports that it has called for, so news of
//! an export goes to those workers and wakes no other. Each worker acts on its own ring in order.
//! Across rings there is no order, except at a [`Rings::barrier`].

use std::collections::VecDeque;

use vblk_os::{Slice, Words};
use vblk_ring::{Channel, Entry, Extent, Fault, MAX_OWN, Side, ToRouter};

/// The ring that the function's own requests go by.
pub(crate) const FIRST_RING: usize = 0;
/// The ticket of a barrier's messages. The scheduler's tickets never get this high.
const BARRIER: u32 = u32::MAX;

/// A function that has been called by another worker follows this one after this many calls in a row.
const CALLS_TO_FOLLOW: u8 = 16;

/// A bit for each ring.
#[derive(Clone, Copy, Default, PartialEq)]
struct RingSet(u32);

impl RingSet {
    const FIRST: Self = Self(1 << FIRST_RING);

    fn insert(&mut self, ring: usize) {
        self.0 |= 1 << ring;
    }

    fn iter(self) -> impl Iterator<Item = usize> {
        (0..(u32::BITS - self.0.leading_zeros()) as usize).filter(move |it| self.0 >> it & 1 != 0)
    }
}

struct Ring {
    channel: Channel<Words>,
    /// What the channel, or the limit on own requests, had no room for.
    backlog: VecDeque<ToRouter>,
    own_in_flight: usize,
}

impl Ring {
    /// Whether the worker would take this message now.
    fn may_send(&self, message: &ToRouter) -> bool {
        !is_own(message) || self.own_in_flight < MAX_OWN
    }

    fn push(&mut self, message: &ToRouter) -> bool {
        let pushed = self.may_send(message) && self.channel.push(&message.encode());
        self.own_in_flight += usize::from(pushed && is_own(message));
        pushed
    }

    fn send(&mut self, message: ToRouter) {
        if !(self.backlog.is_empty() && self.push(&message)) {
            self.backlog.push_back(message);
        }
    }
}

/// What waits behind a barrier.
enum Held {
    Message(usize, ToRouter),
    Barrier(RingSet),
}

pub(crate) struct Rings {
    all: Vec<Ring>,
    /// By export: the rings whose workers may have leases or routed requests for it.
    callers: Vec<RingSet>,
    /// The first ring, and every other that has brought a call.
    used: RingSet,
    /// By ticket: how many answers are to come before the last.
    early_answers: Vec<usize>,
    /// How many workers have yet to reach the barrier.
    before_barrier: usize,
    held: VecDeque<Held>,
    /// The ring of the last call, and how many more it must bring before its worker is followed.
    last_caller: usize,
    calls_to_follow: u8,
}

impl Rings {
    pub fn new(memory: impl Iterator<Item = Slice>) -> Result<Self, Fault> {
        let ring = |memory: Slice| {
            let channel = Channel::new(memory.into_words(), Side::Function)?;
            Ok(Ring { channel, backlog: VecDeque::new(), own_in_flight: 0 })
        };
        let all: Vec<_> = memory.map(ring).collect::<Result<_, _>>()?;
        if all.len() > u32::BITS as usize {
            return Err(Fault("it has too many rings"));
        }
        Ok(Self {
            all,
            callers: Vec::new(),
            used: RingSet::FIRST,
            early_answers: Vec::new(),
            before_barrier: 0,
            held: VecDeque::new(),
            last_caller: FIRST_RING,
            calls_to_follow: 0,
        })
    }

    pub fn count(&self) -> usize {
        self.all.len()
    }

    /// Whether no own request is in flight, and no message is waiting to be sent.
    pub fn are_idle(&self) -> bool {
        self.all.iter().all(|ring| ring.own_in_flight == 0 && ring.backlog.is_empty())
    }

    pub fn receive(&mut self, ring: usize) -> Result<Option<Entry>, Fault> {
        self.all[ring].channel.pop()
    }

    fn callers_of(&mut self, export: u16) -> &mut RingSet {
        let export = usize::from(export);
        if self.callers.len() <= export {
            self.callers.resize(export + 1, RingSet::default());
        }
        &mut self.callers[export]
    }

    pub fn note_call(&mut self, ring: usize, export: u16) {
        self.callers_of(export).insert(ring);
        self.used.insert(ring);
        self.calls_to_follow = match std::mem::replace(&mut self.last_caller, ring) == ring {
            true => self.calls_to_follow.saturating_sub(1),
            false => CALLS_TO_FOLLOW,
        };
    }

    /// `None` while several workers call, or the function would change cores for each call.
    pub fn callers_core(&self) -> Option<usize> {
        self.all[self.last_caller].channel.peers_core().filter(|_| self.calls_to_follow == 0)
    }

    /// Forgets who has called for an export that has been withdrawn, and so has no leases.
    pub fn forget_callers(&mut self, export: u16) {
        *self.callers_of(export) = RingSet::default();
    }

    pub fn send(&mut self, ring: usize, message: ToRouter) {
        if self.before_barrier == 0 {
            self.all[ring].send(message);
        } else {
            self.held.push_back(Held::Message(ring, message));
        }
    }

    /// Sends news of an export to the workers that have called for it, or else to the first.
    pub fn send_to_callers(&mut self, export: u16, message: ToRouter) {
        let callers = self.callers_of(export);
        if *callers == RingSet::default() {
            // A lease that is granted unasked has to be revoked like any other.
            if !matches!(message, ToRouter::Lease { .. }) {
                return self.send(FIRST_RING, message);
            }
            *callers = RingSet::FIRST;
        }
        let callers = *callers;
        if let ToRouter::Revoke { ticket, .. } | ToRouter::Drain { ticket, .. } = message {
            let ticket = ticket as usize;
            self.early_answers.resize(self.early_answers.len().max(ticket + 1), 0);
            self.early_answers[ticket] = callers.iter().count() - 1;
        }
        callers.iter().for_each(|ring| self.send(ring, message));
    }

    /// Sends a message that has no answer to every worker that has had to do with the function.
    pub fn send_to_all(&mut self, message: ToRouter) {
        self.used.iter().for_each(|ring| self.send(ring, message));
    }

    /// Holds back all later messages until every worker has acted on the earlier ones.
    pub fn barrier(&mut self) {
        if self.used != RingSet::FIRST {
            self.held.push_back(Held::Barrier(self.used));
            self.release_held();
        }
    }

    fn release_held(&mut self) {
        while self.before_barrier == 0
            && let Some(held) = self.held.pop_front()
        {
            match held {
                Held::Message(ring, message) => self.all[ring].send(message),
                Held::Barrier(rings) => {
                    // An empty extent has nothing to wait for, so a worker answers as it gets there.
                    let extent = Extent { export: 0, offset: 0, len: 0 };
                    for ring in rings.iter() {
                        self.all[ring].send(ToRouter::Drain { ticket: BARRIER, extent });
                        self.before_barrier += 1;
                    }
                }
            }
        }
    }

    /// Counts a worker's answer to an own request or a revoke. Returns whether it ends the ticket.
    pub fn note_done(&mut self, ring: usize, ticket: u32) -> Result<bool, Fault> {
        const UNASKED: Fault = Fault("the router answered a request that was never made");
        let in_flight = &mut self.all[ring].own_in_flight;
        *in_flight = in_flight.checked_sub(1).ok_or(UNASKED)?;
        if ticket == BARRIER {
            self.before_barrier = self.before_barrier.checked_sub(1).ok_or(UNASKED)?;
            self.release_held();
            return Ok(false);
        }
        let early = self.early_answers.get_mut(ticket as usize).filter(|count| **count > 0);
        Ok(early.map(|count| *count -= 1).is_none())
    }

    /// Ends a batch, and names each ring whose worker's doorbell must be rung.
    pub fn publish(&mut self, mut ring_doorbell: impl FnMut(usize)) {
        for (number, ring) in self.all.iter_mut().enumerate() {
            while ring.backlog.front().copied().is_some_and(|message| ring.push(&message)) {
                ring.backlog.pop_front();
            }
            ring.channel.echo();
            if ring.channel.publish() {
                ring_doorbell(number);
            }
        }
    }

    /// Asks every worker for a doorbell. Returns false if there is work already.
    pub fn prepare_to_sleep(&mut self) -> bool {
        self.all.iter_mut().all(|ring| {
            let needs_space = ring.backlog.front().is_some_and(|next| ring.may_send(next));
            ring.channel.prepare_to_sleep(needs_space)
        })
    }

    pub fn awake(&mut self) {
        self.all.iter_mut().for_each(|ring| ring.channel.awake());
    }
}

fn is_own(message: &ToRouter) -> bool {
    use ToRouter::{Drain, Own, Revoke, Supply};
    matches!(message, Own(_) | Revoke { .. } | Drain { .. } | Supply { .. })
}
