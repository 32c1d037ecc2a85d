//! What the next router is told of a function, and how it goes on from that and from the record.
//!
//! A snapshot follows each message but a doorbell's, and each admin command. It has the admin queue
//! whole: how many commands have been carried out, and the completions that the host may not have
//! seen. So no admin command is ever carried out twice.

use std::io;

use serde::{Deserialize, Serialize};
use vblk_nvme::log::Event;
use vblk_nvme::{Command, Completion};
use zerocopy::transmute;

use super::config::Config;
use super::function::{Function, MAX_QUEUES};
use super::interrupts::Interrupts;
use super::queues::{Completions, Finished, Queues, Submissions};
use super::record::{Mark, Place, Stage};
use super::ring::{Layout, Ring, Shadow};
use crate::guest_memory::Memory;
use crate::nvme::{Controller, Profile};
use crate::vmm::{Handles, nonsense};

/// No register past these can be written.
const CONFIG_BYTES: usize = 0x80;

/// `C` is a [`Controller`], which is only borrowed to be saved.
#[derive(Deserialize, Serialize)]
pub struct Snapshot<C> {
    /// That of the disk, as far as the controller knew.
    size: u64,
    config: Vec<u8>,
    controller: C,
    admin_registers: [u32; 5],
    /// The part that has each vector's handle.
    vectors: Vec<Option<u16>>,
    deleting: Option<(u16, u16)>,
    queues: SavedQueues,
}

#[derive(Deserialize, Serialize)]
struct SavedQueues {
    /// By id, each with its vector.
    completions: Vec<Option<(Layout, Option<u16>)>>,
    /// By id, each with its completion queue.
    submissions: Vec<Option<(Layout, u16)>>,
    shadow: Option<[u64; 2]>,
    mistake: Option<u32>,
    admin: SavedAdmin,
}

#[derive(Default, Deserialize, Serialize)]
struct SavedAdmin {
    taken: u64,
    /// How many completions came before `backlog`.
    posted: u64,
    backlog: Vec<[u64; 2]>,
}

impl Function {
    pub fn snapshot(&self, size: u64) -> Snapshot<&Controller> {
        Snapshot {
            size,
            config: self.config.bytes[..CONFIG_BYTES].into(),
            controller: &self.controller,
            admin_registers: self.admin_registers,
            vectors: self.interrupts.parts(),
            deleting: self.deleting,
            queues: self.queues.save(),
        }
    }

    /// Makes a new function what the last router had, on a disk that is now of this size. Its
    /// memory must have been restored. This router may die at any point too.
    pub fn restore(
        &mut self,
        snapshot: Snapshot<Controller>,
        size: u64,
        handles: &mut Handles,
    ) -> io::Result<()> {
        // The disk's `queues` may have changed since the guest was told.
        let max_queues = snapshot.controller.profile.max_queues;
        let is_sound = snapshot.controller.profile
            == Profile { max_queues, ..self.controller.profile }
            && max_queues <= MAX_QUEUES
            && snapshot.controller.is_sound()
            && snapshot.config.len() == CONFIG_BYTES
            && snapshot.vectors.len() <= usize::from(max_queues) + 1;
        if !is_sound {
            return Err(nonsense("its controller"));
        }
        self.interrupts = Interrupts::new(max_queues + 1);
        self.config = Config::new(max_queues + 1);
        self.config.write(0, &snapshot.config);
        self.controller = snapshot.controller;
        self.admin_registers = snapshot.admin_registers;
        self.deleting = snapshot.deleting;
        for (vector, part) in snapshot.vectors.into_iter().enumerate() {
            self.interrupts.connect(vector, handles.adopt(part)?);
        }
        let restored = self.queues.restore(snapshot.queues, &self.memory, &mut self.interrupts);
        self.replay = restored.ok_or_else(|| nonsense("its queues"))?;
        self.owes_flush = self.controller.is_shutting_down();
        if snapshot.size != size {
            self.controller.announce_growth();
        }
        Ok(())
    }
}

impl Queues {
    fn save(&self) -> SavedQueues {
        let admin = match (self.submissions.first(), self.completions.first()) {
            (Some(Some(from)), Some(Some(to))) => SavedAdmin {
                taken: from.ring.count,
                posted: to.ring.count,
                backlog: to.backlog.iter().map(|it| transmute!(it.completion)).collect(),
            },
            _ => SavedAdmin::default(),
        };
        let completions = |it: &Completions| (it.ring.layout(), it.vector);
        let submissions = |it: &Submissions| (it.ring.layout(), it.completions);
        SavedQueues {
            completions: self.completions.iter().map(|it| it.as_ref().map(completions)).collect(),
            submissions: self.submissions.iter().map(|it| it.as_ref().map(submissions)).collect(),
            shadow: self.shadow.as_ref().map(|shadow| shadow.addresses),
            mistake: self.mistake.map(|event| event.0),
            admin,
        }
    }

    /// Returns the commands to do again, the oldest last.
    fn restore(
        &mut self,
        saved: SavedQueues,
        memory: &Memory,
        interrupts: &mut Interrupts,
    ) -> Option<Vec<(Place, Mark)>> {
        let ids = || 0..=MAX_QUEUES;
        self.shadow = saved.shadow.map(|addresses| Shadow::new(memory, addresses));
        self.mistake = saved.mistake.map(Event);
        for (id, queue) in ids().zip(saved.completions) {
            self.completions.push(None);
            let Some((layout, vector)) = queue else { continue };
            let ring =
                self.restore_ring::<Completion>(layout, memory, usize::from(id) * 8 + 4, None)?;
            if let Some(vector) = vector {
                (vector < interrupts.count()).then_some(())?;
                // The last router may have died between posting and interrupting.
                interrupts.note(vector, 1);
            }
            self.completions[usize::from(id)] = Some(Completions::new(ring, vector));
        }
        for (id, queue) in ids().zip(saved.submissions) {
            self.submissions.push(None);
            let Some((layout, completions)) = queue else { continue };
            self.completions(completions)?;
            let count = (id == 0).then_some(saved.admin.taken);
            let ring = self.restore_ring::<Command>(layout, memory, usize::from(id) * 8, count)?;
            self.submissions[usize::from(id)] =
                Some(Submissions { ring, completions, in_flight: 0 });
        }
        self.restore_admin_backlog(&saved.admin)?;
        let mut unanswered = self.record.marks();
        unanswered.retain_mut(|(place, mark)| self.settle(*place, mark));
        unanswered.sort_by_key(|(_, mark)| std::cmp::Reverse(mark.number));
        Some(unanswered)
    }

    /// The ring's count is `count`, or else the record's.
    fn restore_ring<T>(
        &self,
        layout: Layout,
        memory: &Memory,
        doorbell: usize,
        count: Option<u64>,
    ) -> Option<Ring> {
        let count = count.unwrap_or_else(|| self.record.count(doorbell));
        let is_shadowed = self.shadow.is_some() && doorbell >= 8;
        let rung = (!is_shadowed).then(|| self.record.doorbell(doorbell));
        Ring::restore::<T>(layout, memory, doorbell, count, rung)
    }

    fn restore_admin_backlog(&mut self, saved: &SavedAdmin) -> Option<()> {
        let Some(Some(queue)) = self.completions.first_mut() else { return Some(()) };
        let posted = usize::try_from(queue.ring.count.checked_sub(saved.posted)?).ok()?;
        let mut rest = saved.backlog.get(posted..)?;
        if !rest.is_empty() && queue.ring.count_in_last_post(&self.record) {
            rest = &rest[1..];
        }
        for words in rest {
            self.enqueue(0, Finished { completion: transmute!(*words), place: None });
        }
        Some(())
    }

    /// Finishes the step that the last router was at with a command. Returns whether the command
    /// has been taken and the host has no completion for it.
    fn settle(&mut self, place: Place, mark: &mut Mark) -> bool {
        let from = self.submissions.get_mut(usize::from(mark.queue)).and_then(Option::as_mut);
        let Some(from) = from.filter(|_| mark.queue != 0) else {
            self.record.remove(place);
            return false;
        };
        let is_unanswered = match &mut self.completions[usize::from(from.completions)] {
            Some(Completions { ring, .. }) if mark.stage == Stage::Posting => {
                mark.number > ring.count && !ring.count_in_last_post(&self.record)
            }
            _ => mark.number <= from.ring.count,
        };
        if !is_unanswered {
            self.record.remove(place);
            return false;
        }
        if mark.stage == Stage::Posting {
            // Another completion may be posted under that number now.
            *mark = Mark { stage: Stage::Taken, queue: mark.queue, number: 0 };
            self.record.set_mark(place, *mark);
        }
        from.in_flight += 1;
        true
    }
}
