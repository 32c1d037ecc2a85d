//! Submission and completion queues in the guest's memory (4.1), and their doorbells.
//!
//! With shadow doorbells (7.13) the host leaves its indices in memory, and rings the real one only
//! when it passes an *event index* of ours. While the worker polls, that is kept just behind what
//! we have seen, where the host cannot get to. So a busy guest never traps.

use std::collections::VecDeque;
use std::sync::atomic::{Ordering, fence};

use vblk_nvme::log::Event;
use vblk_nvme::{Command, Completion};

use super::interrupts::Interrupts;
use super::record::{Mark, Place, Record, Stage};
use super::ring::{Ring, Shadow};
use crate::guest_memory::Memory;

pub struct Submissions {
    pub ring: Ring,
    pub completions: u16,
    /// How many I/O commands have been taken, and have no completion yet.
    pub in_flight: usize,
}

/// A completion that has not been put in its ring yet.
pub struct Finished {
    pub completion: Completion,
    /// Admin commands have none.
    pub place: Option<Place>,
}

pub struct Completions {
    pub ring: Ring,
    pub vector: Option<u16>,
    /// No command is taken while the ring has no room for this.
    pub backlog: VecDeque<Finished>,
    is_full: bool,
}

impl Completions {
    pub fn new(ring: Ring, vector: Option<u16>) -> Self {
        Self { ring, vector, backlog: VecDeque::new(), is_full: false }
    }
}

/// By id. The admin queues are 0, and have no shadow.
pub struct Queues {
    pub submissions: Vec<Option<Submissions>>,
    pub completions: Vec<Option<Completions>>,
    pub shadow: Option<Shadow>,
    pub record: Record,
    /// The completion queues that have a backlog.
    unpublished: Vec<u16>,
    /// A doorbell has been misused, and the host has not been told.
    pub mistake: Option<Event>,
}

#[inline]
fn get<T>(all: &mut [Option<T>], id: u16) -> Option<&mut T> {
    all.get_mut(usize::from(id))?.as_mut()
}

fn put<T>(all: &mut Vec<Option<T>>, id: u16, queue: T) {
    all.resize_with(all.len().max(usize::from(id) + 1), || None);
    all[usize::from(id)] = Some(queue);
}

impl Queues {
    pub fn new(record: Record) -> Self {
        let (submissions, completions, unpublished) = Default::default();
        Self { submissions, completions, shadow: None, record, unpublished, mistake: None }
    }

    /// Drops every queue, with its commands, and the shadow doorbells.
    pub fn clear(&mut self) {
        self.submissions.clear();
        self.completions.clear();
        self.unpublished.clear();
        self.shadow = None;
        self.mistake = None;
        self.record.marks().into_iter().for_each(|(place, _)| self.record.remove(place));
    }

    pub fn submissions(&mut self, id: u16) -> Option<&mut Submissions> {
        get(&mut self.submissions, id)
    }

    pub fn completions(&mut self, id: u16) -> Option<&mut Completions> {
        get(&mut self.completions, id)
    }

    pub fn add_submissions(&mut self, id: u16, ring: Ring, completions: u16) {
        self.prepare(&ring);
        put(&mut self.submissions, id, Submissions { ring, completions, in_flight: 0 });
    }

    pub fn add_completions(&mut self, id: u16, queue: Completions) {
        self.prepare(&queue.ring);
        put(&mut self.completions, id, queue);
    }

    fn prepare(&self, ring: &Ring) {
        self.record.set_count(ring.doorbell, 0);
        self.record.set_doorbell(ring.doorbell, 0);
        self.shadow.iter().for_each(|shadow| shadow.prepare(ring));
    }

    /// Its commands must have completed. Completions that have not been posted go with it.
    pub fn remove_submissions(&mut self, id: u16) {
        let gone = self.submissions.get_mut(usize::from(id)).and_then(Option::take);
        let Some(to) = gone.and_then(|it| get(&mut self.completions, it.completions)) else {
            return;
        };
        to.backlog.retain(|finished| {
            let stays = finished.completion.queue != id;
            if let Some(place) = finished.place.filter(|_| !stays) {
                self.record.remove(place);
            }
            stays
        });
    }

    fn rings(&mut self) -> impl Iterator<Item = &mut Ring> {
        let submissions = self.submissions.iter_mut().flatten().map(|queue| &mut queue.ring);
        submissions.chain(self.completions.iter_mut().flatten().map(|queue| &mut queue.ring))
    }

    /// Returns false if the pages are not in the guest's memory.
    pub fn use_shadow(&mut self, memory: &Memory, addresses: [u64; 2]) -> bool {
        let shadow = Shadow::new(memory, addresses);
        if !shadow.is_mapped() {
            return false;
        }
        self.rings().for_each(|ring| shadow.prepare(ring));
        self.shadow = Some(shadow);
        true
    }

    pub fn is_shadowed(&self) -> bool {
        self.shadow.is_some()
    }

    pub fn remap(&mut self, memory: &Memory) {
        self.rings().for_each(|ring| ring.remap(memory));
        self.shadow = self.shadow.as_ref().map(|it| Shadow::new(memory, it.addresses));
    }

    /// A write to the doorbell at this offset among all. With a shadow, it only wakes us.
    #[inline]
    pub fn ring(&mut self, doorbell: usize, value: u32) {
        let id = u16::try_from(doorbell / 8).unwrap_or(u16::MAX);
        let ring = match doorbell % 8 {
            0 => get(&mut self.submissions, id).map(|queue| &mut queue.ring),
            _ => get(&mut self.completions, id).map(|queue| &mut queue.ring),
        };
        match ring {
            None => self.mistake = Some(Event::NO_SUCH_DOORBELL),
            Some(_) if id > 0 && self.shadow.is_some() => {}
            Some(ring) => {
                if !ring.accept(value) {
                    self.mistake = Some(Event::BAD_DOORBELL_VALUE);
                }
                // The next router may get this message again, and the same value changes nothing.
                self.record.set_doorbell(doorbell, ring.host_index());
            }
        }
    }

    /// How many commands can be taken from a queue now.
    #[inline]
    pub fn waiting(&mut self, id: u16) -> u16 {
        let Some(queue) = get(&mut self.submissions, id) else { return 0 };
        let ring = &mut queue.ring;
        if let Some(tail) = self.shadow.as_ref().filter(|_| id > 0).and_then(|it| it.news(ring))
            && !ring.accept(tail)
        {
            self.mistake = Some(Event::BAD_DOORBELL_VALUE);
        }
        let is_open = ring.is_open()
            && ring.head != ring.tail
            && get(&mut self.completions, queue.completions).is_some_and(|it| !it.is_full);
        if is_open { ring.used() } else { 0 }
    }

    /// Takes one of those from the admin queue. A snapshot must follow before the next publishing.
    pub fn take_admin(&mut self) -> Option<Command> {
        get(&mut self.submissions, 0)?.ring.take()
    }

    /// Takes one of those from an I/O queue, if the record has room. It must be given to
    /// [`Self::complete`].
    #[inline]
    pub fn take(&mut self, id: u16) -> Option<(Command, Place)> {
        let queue = get(&mut self.submissions, id).filter(|_| self.record.has_room())?;
        let command = queue.ring.take()?;
        let mark = Mark { stage: Stage::Taken, queue: id, number: queue.ring.count };
        let place = self.record.add(&command, mark);
        self.record.set_count(queue.ring.doorbell, queue.ring.count);
        queue.in_flight += 1;
        Some((command, place))
    }

    /// Follows a batch of [`Self::take`].
    #[inline]
    pub fn took(&mut self, id: u16) {
        if let (Some(shadow), Some(queue), 1..) = (&self.shadow, get(&mut self.submissions, id), id)
        {
            shadow.set_event(&queue.ring, queue.ring.before_head());
        }
    }

    #[inline]
    pub fn complete(&mut self, mut completion: Completion, place: Option<Place>) {
        let Some(from) = get(&mut self.submissions, completion.queue.get()) else { return };
        from.in_flight -= usize::from(place.is_some());
        completion.submission_head = from.ring.head.into();
        let id = from.completions;
        self.enqueue(id, Finished { completion, place });
    }

    /// Adds to the backlog of a completion queue.
    #[inline]
    pub fn enqueue(&mut self, id: u16, finished: Finished) {
        let Some(to) = get(&mut self.completions, id) else { return };
        if !self.unpublished.contains(&id) {
            self.unpublished.push(id);
        }
        to.backlog.push_back(finished);
    }

    /// Posts the completions that there is room for.
    #[inline]
    pub fn publish(&mut self, interrupts: &mut Interrupts) {
        self.unpublished.retain(|&id| {
            let Some(queue) = get(&mut self.completions, id) else { return false };
            let ring = &mut queue.ring;
            if let Some(shadow) = self.shadow.as_ref().filter(|_| id > 0)
                && let Some(head) = shadow.news(ring)
            {
                if !ring.accept(head) {
                    self.mistake = Some(Event::BAD_DOORBELL_VALUE);
                }
                shadow.set_event(ring, ring.before_head());
            }
            let mut posted = 0;
            while ring.is_open()
                && ring.has_room()
                && let Some(Finished { completion, place }) = queue.backlog.pop_front()
            {
                if let Some(place) = place {
                    let (queue, number) = (completion.queue.get(), ring.count + 1);
                    self.record.set_mark(place, Mark { stage: Stage::Posting, queue, number });
                }
                ring.post(&completion, &self.record);
                if let Some(place) = place {
                    self.record.remove(place);
                }
                posted += 1;
            }
            if let Some(vector) = queue.vector.filter(|_| posted > 0) {
                interrupts.note(vector, posted);
            }
            queue.is_full = !queue.backlog.is_empty();
            queue.is_full
        });
    }

    /// Asks the host to ring for each new command, and for room in a full queue; or not to.
    pub fn want_doorbells(&self, wanted: bool) {
        let Some(shadow) = &self.shadow else { return };
        for Submissions { ring, .. } in self.submissions.iter().skip(1).flatten() {
            shadow.set_event(ring, if wanted { ring.tail } else { ring.before_head() });
        }
        for Completions { ring, .. } in
            self.completions.iter().skip(1).flatten().filter(|it| it.is_full)
        {
            shadow.set_event(ring, if wanted { ring.head } else { ring.before_head() });
        }
        if wanted {
            // Either the host sees these, or we see its indices.
            fence(Ordering::SeqCst);
        }
    }

    /// Whether a full queue has room again.
    pub fn can_publish(&self) -> bool {
        self.unpublished.iter().any(|&id| {
            self.completions[usize::from(id)].as_ref().is_none_or(|Completions { ring, .. }| {
                let shadow = self.shadow.as_ref().filter(|_| id > 0);
                let has_moved = shadow.and_then(|it| it.news(ring)).is_some();
                ring.is_open() && (has_moved || ring.has_room())
            })
        })
    }
}
