//! Submission and completion queues in the guest's memory (4.1), and their doorbells.
//!
//! With shadow doorbells (7.13) the host leaves its indices in memory, and rings the real one only
//! when it passes an *event index* of ours. While the worker polls, that is kept just behind what
//! we have seen, where the host cannot get to. So a busy guest never traps.

use std::collections::VecDeque;
use std::sync::atomic::{Ordering, fence};

use vblk_nvme::log::Event;
use vblk_nvme::{Command, Completion, PAGE_BYTES};
use vblk_os::Slice;
use zerocopy::IntoBytes;

use super::interrupts::Interrupts;
use crate::guest_memory::{GuestAddress, Memory};

/// What both kinds of queue have.
pub struct Ring {
    address: u64,
    len: usize,
    /// `None` while the VMM has taken that memory away.
    bytes: Option<Slice>,
    entries: u16,
    head: u16,
    tail: u16,
    /// The offset of its doorbell among all.
    doorbell: usize,
    /// Its doorbell was given a value that makes no sense. It is left alone until it is deleted.
    broken: bool,
}

fn slice_at(memory: &Memory, address: u64, len: usize) -> Option<Slice> {
    memory.find(GuestAddress(address)).and_then(|(region, offset)| region.get(offset, len))
}

impl Ring {
    /// `None` unless it lies, aligned, in one region of the guest's memory.
    pub fn new<T>(memory: &Memory, address: u64, entries: u16, doorbell: usize) -> Option<Self> {
        let len = usize::from(entries) * size_of::<T>();
        let bytes = slice_at(memory, address, len).filter(|it| it.atomic_u16(0).is_some());
        Some(Self {
            address,
            len,
            bytes: Some(bytes?),
            entries,
            head: 0,
            tail: 0,
            doorbell,
            broken: false,
        })
    }

    /// No more commands are taken from it.
    pub fn close(&mut self) {
        self.broken = true;
    }

    #[inline]
    fn after(&self, index: u16) -> u16 {
        if index + 1 == self.entries { 0 } else { index + 1 }
    }

    #[inline]
    fn before(&self, index: u16) -> u16 {
        index.checked_sub(1).unwrap_or(self.entries - 1)
    }

    #[inline]
    fn distance(&self, from: u16, to: u16) -> u16 {
        if to >= from { to - from } else { self.entries - from + to }
    }

    /// Takes the host's new tail or head. Returns false if that breaks the queue.
    #[inline]
    fn accept(&mut self, value: u32) -> bool {
        let is_tail = self.doorbell.is_multiple_of(8);
        let used = self.distance(self.head, self.tail);
        match u16::try_from(value).ok().filter(|new| *new < self.entries) {
            _ if self.broken => {}
            Some(new) if is_tail && self.distance(self.head, new) >= used => self.tail = new,
            Some(new) if !is_tail && self.distance(self.head, new) <= used => self.head = new,
            _ => {
                self.broken = true;
                return false;
            }
        }
        true
    }
}

pub struct Submissions {
    pub ring: Ring,
    pub completions: u16,
    pub in_flight: usize,
}

pub struct Completions {
    pub ring: Ring,
    pub vector: Option<u16>,
    phase: bool,
    /// What has not been put in the ring yet. No command is taken while that is full.
    pub backlog: VecDeque<Completion>,
    is_full: bool,
}

impl Completions {
    pub fn new(ring: Ring, vector: Option<u16>) -> Self {
        Self { ring, vector, phase: true, backlog: VecDeque::new(), is_full: false }
    }
}

/// The host's indices, and our event indices.
struct Shadow {
    addresses: [u64; 2],
    pages: Option<[Slice; 2]>,
}

impl Shadow {
    fn find(memory: &Memory, addresses: [u64; 2]) -> Option<[Slice; 2]> {
        let [doorbells, events] = addresses
            .map(|it| slice_at(memory, it, PAGE_BYTES).filter(|it| it.atomic_u32(0).is_some()));
        Some([doorbells?, events?])
    }

    #[inline]
    fn load(&self, ring: &Ring) -> Option<u32> {
        Some(u32::from_le(
            self.pages.as_ref()?[0].atomic_u32(ring.doorbell)?.load(Ordering::Acquire),
        ))
    }

    #[inline]
    fn store(&self, page: usize, ring: &Ring, index: u16) {
        if let Some(word) = self.pages.as_ref().and_then(|it| it[page].atomic_u32(ring.doorbell)) {
            word.store(u32::from(index).to_le(), Ordering::Relaxed);
        }
    }

    #[inline]
    fn set_event(&self, ring: &Ring, index: u16) {
        self.store(1, ring, index);
    }
}

/// By id. The admin queues are 0, and have no shadow.
#[derive(Default)]
pub struct Queues {
    pub submissions: Vec<Option<Submissions>>,
    pub completions: Vec<Option<Completions>>,
    shadow: Option<Shadow>,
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
    pub fn submissions(&mut self, id: u16) -> Option<&mut Submissions> {
        get(&mut self.submissions, id)
    }

    pub fn completions(&mut self, id: u16) -> Option<&mut Completions> {
        get(&mut self.completions, id)
    }

    pub fn add_submissions(&mut self, id: u16, ring: Ring, completions: u16) {
        self.prepare_shadow(&ring);
        put(&mut self.submissions, id, Submissions { ring, completions, in_flight: 0 });
    }

    pub fn add_completions(&mut self, id: u16, queue: Completions) {
        self.prepare_shadow(&queue.ring);
        put(&mut self.completions, id, queue);
    }

    /// Some hosts leave there what an earlier queue had, or tell us of the page only now.
    fn prepare_shadow(&self, ring: &Ring) {
        if let Some(shadow) = self.shadow.as_ref().filter(|_| ring.doorbell >= 8) {
            let index = if ring.doorbell.is_multiple_of(8) { ring.tail } else { ring.head };
            shadow.store(0, ring, index);
            shadow.set_event(ring, ring.before(ring.head));
        }
    }

    fn rings(&mut self) -> impl Iterator<Item = &mut Ring> {
        let submissions = self.submissions.iter_mut().flatten().map(|queue| &mut queue.ring);
        submissions.chain(self.completions.iter_mut().flatten().map(|queue| &mut queue.ring))
    }

    /// Returns false if the pages are not in the guest's memory.
    pub fn use_shadow(&mut self, memory: &Memory, addresses: [u64; 2]) -> bool {
        let Some(pages) = Shadow::find(memory, addresses) else { return false };
        self.shadow = Some(Shadow { addresses, pages: Some(pages) });
        self.submissions.iter().flatten().for_each(|queue| self.prepare_shadow(&queue.ring));
        self.completions.iter().flatten().for_each(|queue| self.prepare_shadow(&queue.ring));
        true
    }

    pub fn is_shadowed(&self) -> bool {
        self.shadow.is_some()
    }

    pub fn remap(&mut self, memory: &Memory) {
        self.rings().for_each(|ring| ring.bytes = slice_at(memory, ring.address, ring.len));
        self.shadow.iter_mut().for_each(|it| it.pages = Shadow::find(memory, it.addresses));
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
            }
        }
    }

    /// How many commands can be taken from a queue now.
    #[inline]
    pub fn waiting(&mut self, id: u16) -> u16 {
        let Some(queue) = get(&mut self.submissions, id) else { return 0 };
        let ring = &mut queue.ring;
        if let Some(tail) = self.shadow.as_ref().filter(|_| id > 0).and_then(|it| it.load(ring))
            && tail != u32::from(ring.tail)
            && !ring.accept(tail)
        {
            self.mistake = Some(Event::BAD_DOORBELL_VALUE);
        }
        let is_open = !ring.broken
            && ring.bytes.is_some()
            && ring.head != ring.tail
            && get(&mut self.completions, queue.completions).is_some_and(|it| !it.is_full);
        if is_open { ring.distance(ring.head, ring.tail) } else { 0 }
    }

    /// Takes one of those. It must be given to [`Self::complete`].
    #[inline]
    pub fn take(&mut self, id: u16) -> Option<Command> {
        let queue = get(&mut self.submissions, id)?;
        let ring = &mut queue.ring;
        let command = ring.bytes.as_ref()?.load(usize::from(ring.head) * size_of::<Command>());
        ring.head = ring.after(ring.head);
        queue.in_flight += 1;
        Some(command)
    }

    /// Follows a batch of [`Self::take`].
    #[inline]
    pub fn took(&mut self, id: u16) {
        if let (Some(shadow), Some(queue), 1..) = (&self.shadow, get(&mut self.submissions, id), id)
        {
            shadow.set_event(&queue.ring, queue.ring.before(queue.ring.head));
        }
    }

    #[inline]
    pub fn complete(&mut self, mut completion: Completion) {
        let Some(from) = get(&mut self.submissions, completion.queue.get()) else { return };
        from.in_flight -= 1;
        completion.submission_head = from.ring.head.into();
        let Some(to) = get(&mut self.completions, from.completions) else { return };
        if !self.unpublished.contains(&from.completions) {
            self.unpublished.push(from.completions);
        }
        to.backlog.push_back(completion);
    }

    /// Posts the completions that there is room for.
    #[inline]
    pub fn publish(&mut self, interrupts: &mut Interrupts) {
        self.unpublished.retain(|&id| {
            let Some(queue) = get(&mut self.completions, id) else { return false };
            let ring = &mut queue.ring;
            if let Some(shadow) = self.shadow.as_ref().filter(|_| id > 0)
                && let Some(head) = shadow.load(ring).filter(|head| *head != u32::from(ring.head))
            {
                if !ring.accept(head) {
                    self.mistake = Some(Event::BAD_DOORBELL_VALUE);
                }
                shadow.set_event(ring, ring.before(ring.head));
            }
            let mut posted = 0;
            while let Some(bytes) =
                ring.bytes.as_ref().filter(|_| !ring.broken && ring.after(ring.tail) != ring.head)
                && let Some(completion) = queue.backlog.pop_front()
            {
                let at = usize::from(ring.tail) * size_of::<Completion>();
                let tagged = completion.tagged_status.get() | u16::from(queue.phase);
                bytes.write(at, &completion.as_bytes()[..14]);
                bytes
                    .atomic_u16(at + 14)
                    .iter()
                    .for_each(|it| it.store(tagged.to_le(), Ordering::Release));
                ring.tail = ring.after(ring.tail);
                queue.phase ^= ring.tail == 0;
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
            shadow.set_event(ring, if wanted { ring.tail } else { ring.before(ring.head) });
        }
        for Completions { ring, .. } in
            self.completions.iter().skip(1).flatten().filter(|it| it.is_full)
        {
            shadow.set_event(ring, if wanted { ring.head } else { ring.before(ring.head) });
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
                let has_moved = shadow
                    .and_then(|it| it.load(ring))
                    .is_some_and(|it| it != u32::from(ring.head));
                !ring.broken
                    && ring.bytes.is_some()
                    && (has_moved || ring.after(ring.tail) != ring.head)
            })
        })
    }
}
