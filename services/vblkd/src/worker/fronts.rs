//! A worker's front ends, and which of them its turns visit.
//!
//! A front end is *awake* or *resting*. One that is awake is polled on every turn, and sleeps and
//! wakes with the worker. After [`LINGER`] without work it is told to prepare for sleep and is left
//! to rest: its clients then notify the poller, and no turn and no sleep touches it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use vblk_front::{ARRIVAL, FrontEnd, Port};
use vblk_os::Ready;
use vblk_router::Client;

use super::port::{Core, DiskPort, Place};

const LINGER: Duration = Duration::from_millis(10);

enum State {
    Awake { last_work: Duration },
    Resting { deadline: Option<Instant>, has_clients: bool },
}

pub struct Front {
    pub place: Place,
    pub front_end: Box<dyn FrontEnd>,
    state: State,
}

impl Front {
    pub fn has_clients(&self) -> bool {
        self.place.disk.is_some_and(|disk| self.front_end.has_clients(disk))
    }

    /// A sealed endpoint without clients is not polled, or a connection that is still in its
    /// handshake could become one.
    #[inline]
    fn is_frozen(&self) -> bool {
        self.place.is_sealed && !self.has_clients()
    }

    fn prepare_to_sleep(&mut self) -> bool {
        self.front_end.prepare_to_sleep() || self.is_frozen()
    }

    fn deadline(&self) -> Option<Instant> {
        self.front_end.deadline().filter(|_| !self.is_frozen())
    }
}

/// Front ends go by small numbers, which their requests and their poller keys carry.
#[derive(Default)]
pub struct Fronts {
    slots: Vec<Option<Front>>,
    free: Vec<u32>,
    awake: Vec<u32>,
    /// The deadlines of those that rest.
    deadlines: BTreeSet<(Instant, u32)>,
    resting_with_clients: usize,
    /// Each front end's number, after its disk's. The schemes, which have every disk, come first.
    by_disk: BTreeSet<(Option<usize>, u32)>,
    by_endpoint: BTreeMap<u64, u32>,
}

impl Fronts {
    /// Takes a number for a new front end, until [`Self::free_number`].
    pub fn take_number(&mut self) -> u32 {
        self.free.pop().unwrap_or_else(|| {
            self.slots.push(None);
            u32::try_from(self.slots.len() - 1).expect("memory runs out first")
        })
    }

    /// No request and no event that has been fetched may carry this number any more.
    pub fn free_number(&mut self, id: u32) {
        self.free.push(id);
    }

    pub fn insert(&mut self, place: Place, front_end: Box<dyn FrontEnd>, now: Duration) {
        let state = State::Awake { last_work: now };
        self.slots[place.id as usize] = Some(Front { place, front_end, state });
        self.awake.push(place.id);
        self.by_disk.insert((place.disk, place.id));
        self.by_endpoint.extend(place.endpoint.map(|endpoint| (endpoint, place.id)));
    }

    /// Its number stays taken.
    pub fn remove(&mut self, id: u32) -> Option<Front> {
        self.wake(id, Duration::ZERO)?;
        let front = self.slots[id as usize].take()?;
        self.awake.retain(|other| *other != id);
        self.by_disk.remove(&(front.place.disk, id));
        front.place.endpoint.and_then(|endpoint| self.by_endpoint.remove(&endpoint));
        Some(front)
    }

    pub fn get(&self, id: u32) -> Option<&Front> {
        self.slots.get(id as usize)?.as_ref()
    }

    pub fn all(&self) -> impl Iterator<Item = &Front> {
        self.slots.iter().flatten()
    }

    /// The numbers of a disk's own front ends, or with `None` of the schemes.
    pub fn of_disk(&self, disk: Option<usize>) -> Vec<u32> {
        self.by_disk.range((disk, 0)..=(disk, u32::MAX)).map(|(_, id)| *id).collect()
    }

    pub fn of_endpoint(&self, endpoint: u64) -> Option<u32> {
        self.by_endpoint.get(&endpoint).copied()
    }

    /// Notes that a front end has work, and has turns visit it if it was resting.
    #[inline]
    pub fn wake(&mut self, id: u32, now: Duration) -> Option<&mut Front> {
        let front = self.slots.get_mut(id as usize)?.as_mut()?;
        let before = std::mem::replace(&mut front.state, State::Awake { last_work: now });
        if let State::Resting { deadline, has_clients } = before {
            if let Some(deadline) = deadline {
                self.deadlines.remove(&(deadline, id));
            }
            self.resting_with_clients -= usize::from(has_clients);
            self.awake.push(id);
            front.front_end.awake();
        }
        Some(front)
    }

    /// Wakes a disk's own front ends. Returns whether any was resting.
    pub fn wake_disk(&mut self, disk: usize, now: Duration) -> bool {
        let (before, mut from) = (self.awake.len(), 0);
        while let Some(&(_, id)) =
            self.by_disk.range((Some(disk), from)..=(Some(disk), u32::MAX)).next()
        {
            self.wake(id, now);
            from = id + 1;
        }
        self.awake.len() > before
    }

    /// Wakes a front end, and calls it.
    #[inline]
    pub fn visit(
        &mut self,
        id: u32,
        now: Duration,
        core: &mut Core,
        call: impl FnOnce(&mut dyn FrontEnd, &mut dyn Port),
    ) {
        if let Some(Front { place, front_end, .. }) = self.wake(id, now) {
            call(front_end.as_mut(), &mut DiskPort { core, place });
        }
    }

    /// Tells a front end that a new connection may be waiting.
    pub fn knock(&mut self, id: u32, now: Duration, core: &mut Core) {
        self.visit(id, now, core, |front, port| {
            front.event(ARRIVAL, Ready { key: port.key(ARRIVAL), closed: false }, port);
        });
    }

    #[inline]
    fn each_awake(&mut self, mut call: impl FnMut(&mut Front)) {
        for id in &self.awake {
            self.slots[*id as usize].iter_mut().for_each(&mut call);
        }
    }

    fn awake_ones(&self) -> impl Iterator<Item = &Front> {
        self.awake.iter().filter_map(|id| self.get(*id))
    }

    /// Returns whether any did work.
    #[inline]
    pub fn poll(&mut self, now: Duration, core: &mut Core) -> bool {
        let mut worked = false;
        self.each_awake(|front| {
            if !front.is_frozen()
                && front.front_end.poll(&mut DiskPort { core, place: &front.place })
            {
                front.state = State::Awake { last_work: now };
                worked = true;
            }
        });
        worked
    }

    #[inline]
    pub fn publish(&mut self, core: &mut Core) {
        self.each_awake(|front| {
            front.front_end.publish(&mut DiskPort { core, place: &front.place })
        });
    }

    /// Leaves those to rest that have been idle for long, and wakes those whose deadline has come.
    /// Returns whether it woke any. The schemes never rest, as changes to any disk concern them.
    pub fn rest_the_idle(&mut self, now: Duration) -> bool {
        self.awake.retain(|&id| {
            let Some(front) = &mut self.slots[id as usize] else { return false };
            let is_idle =
                matches!(front.state, State::Awake { last_work } if now >= last_work + LINGER);
            if !is_idle || front.place.disk.is_none() {
                return true;
            } else if !front.prepare_to_sleep() {
                front.front_end.awake();
                return true;
            }
            let (deadline, has_clients) = (front.deadline(), front.has_clients());
            front.state = State::Resting { deadline, has_clients };
            self.deadlines.extend(deadline.map(|deadline| (deadline, id)));
            self.resting_with_clients += usize::from(has_clients);
            false
        });
        let awake = self.awake.len();
        while let Some(&(deadline, id)) = self.deadlines.first()
            && deadline <= Instant::now()
        {
            self.wake(id, now);
        }
        self.awake.len() > awake
    }

    /// Returns false if there is work already. [`Self::awake`] follows either way.
    pub fn prepare_to_sleep(&mut self) -> bool {
        self.awake
            .iter()
            .all(|id| self.slots[*id as usize].as_mut().is_none_or(Front::prepare_to_sleep))
    }

    /// Follows the worker's sleep.
    pub fn awake(&mut self) {
        self.each_awake(|front| front.front_end.awake());
    }

    pub fn deadline(&self) -> Option<Instant> {
        let of_the_resting = self.deadlines.first().map(|(deadline, _)| *deadline);
        self.awake_ones().filter_map(Front::deadline).chain(of_the_resting).min()
    }

    #[inline]
    pub fn needs_events(&self) -> bool {
        self.awake_ones().any(|front| front.front_end.needs_events())
    }

    pub fn has_sleeping_clients(&self) -> bool {
        self.resting_with_clients > 0
    }

    pub fn is_abandoned(&self, client: Client) -> bool {
        self.get(client.id).is_none_or(|front| front.front_end.is_abandoned(client.token))
    }
}
