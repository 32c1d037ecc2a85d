//! Bringing a controller up, resetting it and shutting it down.
//!
//! Workers ring their doorbells without a lock, so a reset has to wait for them. Whoever wants
//! one makes the epoch odd. Each queue sees that at its next turn, rings nothing more, and counts
//! itself as parked. When all have, the controller's thread resets the drive and makes the epoch
//! even, and each queue sends its commands again.

use alloc::vec::Vec;
use core::sync::atomic::{AtomicU8, AtomicU32, AtomicUsize, Ordering};
use core::time::Duration;

use spin::{Mutex, Once};
use vblk_nvme::command::admin;
use vblk_nvme::register::{Capabilities, DOORBELLS};
use vblk_nvme::{Command, PAGE_BYTES};

use crate::admin::Admin;
use crate::memory::{Access, COMPLETIONS, EVENT_INDICES, QUEUE_ENTRIES, SHADOW_DOORBELLS};
use crate::pair::Place;
use crate::{
    Clock, Dma, Drive, Error, Interrupts, MAX_QUEUES, Namespace, Platform, Queue, Registers,
    Stopped, Witness, memory_bytes, power,
};

const SHORTEST_SHUTDOWN: Duration = Duration::from_secs(5);
const LONGEST_SHUTDOWN: Duration = Duration::from_secs(45);
/// Far longer than a worker that runs at all needs for a turn.
const PARKING: Duration = Duration::from_secs(5);

pub struct Controller<P> {
    pub(crate) admin: Admin<P>,
    pub(crate) drive: Drive,
    pub(crate) epoch: AtomicU32,
    pub(crate) parked: AtomicUsize,
    pub(crate) failure: Once<Error>,
    /// The namespaces in use, which must stay as they are.
    pub(crate) claimed: Mutex<Vec<Namespace>>,
    pub(crate) warnings: AtomicU8,
    capabilities: Capabilities,
    queues: u16,
    shadowed: bool,
    power_cycles: u64,
    handed_out: Once,
}

/// Asks for I/O queues (5.21.1.7), and returns how many of them the drive gives.
fn negotiate<P: Platform>(admin: &Admin<P>, wanted: u16) -> Result<u16, Error> {
    let last = u32::from(wanted - 1);
    let given = admin.set_feature(admin::NUMBER_OF_QUEUES, last << 16 | last)?;
    Ok(u16::try_from((given & 0xffff).min(given >> 16).min(last) + 1).unwrap_or(1))
}

impl<P: Platform> Controller<P> {
    /// Starts a controller with up to `wanted` I/O queues, and at least one.
    pub fn open(platform: P, stopped: Stopped, wanted: usize) -> Result<Self, Error> {
        let capabilities = stopped.capabilities;
        let stride = capabilities.doorbell_stride();
        let pairs =
            (platform.registers().bytes() - DOORBELLS).saturating_add(stride - 4) / stride / 2;
        for (lacks, what) in [
            (!capabilities.has_nvm_commands(), "it does not have the NVM command set"),
            (capabilities.min_page_bytes() > PAGE_BYTES, "it needs pages of more than 4 KiB"),
            (capabilities.max_queue_entries() < 2, "its queues hold nothing"),
            (pairs < 2, "its doorbells are outside its registers"),
        ] {
            if lacks {
                return Err(Error::Unsupported(what));
            }
        }
        let vectors = usize::from(platform.interrupts().vectors());
        let wanted = wanted.min(pairs - 1).min(vectors - 1).clamp(1, MAX_QUEUES);
        assert!(platform.memory().words().len() * 4 >= memory_bytes(wanted));

        let admin = Admin::new(platform, capabilities);
        admin.start(&stopped)?;
        let drive = admin.drive()?;
        let mut controller = Self {
            queues: negotiate(&admin, wanted.try_into().unwrap_or(1))?,
            shadowed: drive.shadow_doorbells && (wanted + 1) * 2 * stride <= PAGE_BYTES,
            admin,
            drive,
            epoch: AtomicU32::new(0),
            parked: AtomicUsize::new(0),
            failure: Once::new(),
            claimed: Mutex::default(),
            warnings: AtomicU8::new(0),
            capabilities,
            power_cycles: 0,
            handed_out: Once::new(),
        };
        match controller.share_doorbells() {
            Err(Error::Refused { .. }) => controller.shadowed = false,
            other => other?,
        }
        controller.create_queues()?;
        controller.power_cycles = controller.watch_health()?;
        Ok(controller)
    }

    pub fn drive(&self) -> &Drive {
        &self.drive
    }

    /// How often the drive had been switched on when it was opened.
    pub fn power_cycles(&self) -> u64 {
        self.power_cycles
    }

    /// Every I/O queue, once. Each must be polled whenever it is woken, or no reset can begin.
    pub fn take_queues(&self) -> Vec<Queue<'_, P>> {
        let mut queues = Vec::new();
        self.handed_out
            .call_once(|| queues.extend((1..=self.queues).map(|id| Queue::new(self, id))));
        queues
    }

    pub(crate) fn place(&self, id: u16) -> Place {
        let entries = self.capabilities.max_queue_entries().try_into().unwrap_or(u16::MAX);
        let submissions = memory_bytes(usize::from(id) - 1);
        Place {
            id,
            entries: entries.min(QUEUE_ENTRIES),
            submissions,
            completions: submissions + COMPLETIONS,
            doorbell_stride: self.capabilities.doorbell_stride(),
            shadowed: self.shadowed,
        }
    }

    pub(crate) fn vector(&self, id: u16) -> u16 {
        id.min(self.admin.platform.interrupts().vectors() - 1)
    }

    fn share_doorbells(&self) -> Result<(), Error> {
        if self.shadowed {
            let mut command = Command::new(admin::DOORBELL_BUFFERS, 0, []);
            let memory = self.admin.platform.memory();
            command.data = [SHADOW_DOORBELLS, EVENT_INDICES].map(|at| memory.address_of(at).into());
            self.admin.execute(command)?;
        }
        Ok(())
    }

    fn create_queues(&self) -> Result<(), Error> {
        let platform = &self.admin.platform;
        platform.interrupts().mask(0, false);
        for id in 1..=self.queues {
            let (place, vector) = (self.place(id), self.vector(id));

            let shape = u32::from(place.entries - 1) << 16 | u32::from(id);
            let raising = u32::from(vector) << 16 | admin::INTERRUPTS;
            for (opcode, at, link) in [
                (admin::CREATE_COMPLETION_QUEUE, place.completions, raising),
                (admin::CREATE_SUBMISSION_QUEUE, place.submissions, u32::from(id) << 16),
            ] {
                let command = Command::new(opcode, 0, [shape, link | admin::CONTIGUOUS]);
                self.admin.execute(command.pointing_at(platform.memory().address_of(at)))?;
            }
            // A predecessor may have died while it was polling.
            platform.interrupts().mask(vector, false);
        }
        Ok(())
    }

    /// Tells every queue to park. Unless a shutdown follows, a reset does.
    pub fn halt(&self) {
        self.epoch.fetch_or(1, Ordering::AcqRel);
        self.admin.platform.interrupts().wake_all();
    }

    /// Gives the drive up. No request is answered from here on.
    pub fn fail(&self, error: Error) -> Error {
        self.admin.platform.witness().note_failure();
        let first = *self.failure.call_once(|| error);
        self.halt();
        first
    }

    pub(crate) fn is_halted(&self) -> bool {
        self.epoch.load(Ordering::Acquire) % 2 == 1
    }

    pub(crate) fn all_are_parked(&self) -> bool {
        self.parked.load(Ordering::Acquire) == usize::from(self.queues)
    }

    /// Only while all queues are parked.
    pub(crate) fn reset(&self) -> Result<(), Error> {
        let platform = &self.admin.platform;
        let stopped = power::stop(platform.registers(), platform.clock(), || {
            if self.drive.volatile_cache {
                self.fail(Error::CacheLost("had a fatal error"));
            }
        })?;
        self.failure.get().copied().map_or(Ok(()), Err)?;
        self.admin.start(&stopped)?;
        if stopped.capabilities != self.capabilities
            || negotiate(&self.admin, self.queues)? < self.queues
        {
            return Err(Error::Replaced);
        }
        self.share_doorbells()?;
        self.create_queues()?;
        let (drive, power_cycles) = (self.admin.drive()?, self.watch_health()?);
        drive.continues(&self.drive, power_cycles != self.power_cycles)?;
        // Commands that were cut for one firmware's limits are about to be sent again.
        let limits = |it: &Drive| (it.max_transfer, it.sgl, it.write_zeroes, it.deallocate);
        if limits(&drive) != limits(&self.drive) {
            return Err(Error::Replaced);
        }
        self.check_claimed()?;
        self.parked.store(0, Ordering::Relaxed);
        self.epoch.fetch_add(1, Ordering::Release);
        platform.interrupts().wake_all();
        Ok(())
    }

    /// Deletes the queues and has the drive make everything durable (7.6.2), also after a
    /// failure. The queues must go on being polled until this returns. It waits for as long
    /// as the drive says it needs, up to `limit`.
    pub fn shut_down(&self, limit: Duration) -> Result<(), Error> {
        let (registers, clock) = (self.admin.platform.registers(), self.admin.platform.clock());
        self.halt();
        let deadline = clock.now() + PARKING.min(limit);
        while !self.all_are_parked() {
            if clock.now() > deadline {
                return Err(Error::Resetting);
            }
            clock.pause();
        }
        // A drive that has failed may take long over these, and shuts down without them.
        if self.failure.get().is_none() {
            for opcode in [admin::DELETE_SUBMISSION_QUEUE, admin::DELETE_COMPLETION_QUEUE] {
                for id in 1..=self.queues {
                    let _ = self.admin.execute(Command::new(opcode, 0, [id.into()]));
                }
            }
        }
        let expected = Duration::from_micros(self.drive.shutdown_micros.into());
        power::shut_down(
            registers,
            clock,
            expected.clamp(SHORTEST_SHUTDOWN, LONGEST_SHUTDOWN).min(limit),
        )
    }
}

impl Drive {
    /// Checks that this is the drive that `earlier` was, and that it has every completed write.
    pub fn continues(&self, earlier: &Self, cycled: bool) -> Result<(), Error> {
        if (&self.model, &self.serial) != (&earlier.model, &earlier.serial) {
            Err(Error::Replaced)
        } else if earlier.volatile_cache && cycled {
            Err(Error::CacheLost("lost its power"))
        } else {
            Ok(())
        }
    }
}
