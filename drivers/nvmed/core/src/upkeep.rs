//! What the controller's thread does while the queues work: events, health, and questions.

use alloc::vec::Vec;
use core::sync::atomic::Ordering;

use vblk_nvme::command::admin;
use vblk_nvme::{PAGE_BYTES, log as page};
use vblk_ring::{Op, Status};

use crate::memory::{Access, SCRATCH};
use crate::{
    Clock, Controller, Error, Health, Namespace, Platform, Queue, Request, Run, Unusable, Volume,
    describe,
};

const ALL_WARNINGS: u8 = (1 << page::WARNINGS.len()) - 1;

/// Turns the drive's refusal of something optional into `None`.
fn optional<T>(result: Result<T, Error>) -> Result<Option<T>, Error> {
    match result {
        Err(Error::Refused { .. }) => Ok(None),
        other => other.map(Some),
    }
}

impl<P: Platform> Controller<P> {
    /// Does what is due. Call it after vector 0 or a wake-up, after any other call here, and
    /// again while it returns true. An error is final.
    pub fn look_after(&self) -> Result<bool, Error> {
        if let Some(error) = self.failure.get() {
            return Err(*error);
        }
        if self.admin.is_stuck() && !self.is_halted() {
            log::warn!("an admin command has not come back; resetting the drive");
            self.halt();
        }
        let result = match self.is_halted() {
            true if self.all_are_parked() => self.reset().map(|()| true),
            true => Ok(false),
            false => self.take_event().or_else(|error| match error {
                Error::Silent | Error::Fatal => Ok(true),
                error => Err(error),
            }),
        };
        result.map_err(|error| self.fail(error))
    }

    fn take_event(&self) -> Result<bool, Error> {
        let Some(event) = self.admin.take_event() else { return Ok(false) };
        match event.log_page() {
            page::HEALTH => drop(self.watch_health()?),
            page::CHANGED_NAMESPACES => {
                optional(self.admin.log_page::<[u8; PAGE_BYTES]>(page::CHANGED_NAMESPACES))?;
                self.check_claimed()?;
            }
            other => {
                log::warn!("the drive reports event {:#010x}", event.0);
                optional(self.admin.log_page::<[u8; page::ERROR_ENTRY_BYTES]>(other))?;
            }
        }
        self.admin.ask_for_event();
        Ok(true)
    }

    /// Reads the health log and asks to hear of changes. Returns the count of power cycles.
    pub(crate) fn watch_health(&self) -> Result<u64, Error> {
        let health = optional(self.read_health())?;
        self.admin.ask_for_event();
        Ok(health.map_or(0, |health| health.power_cycles))
    }

    fn read_health(&self) -> Result<Health, Error> {
        let health: page::Health = self.admin.log_page(page::HEALTH)?;
        self.warnings.store(health.warnings, Ordering::Relaxed);
        // A warning that stands would be reported again each time that the log is read.
        let notices = if self.drive.namespace_notices { admin::NAMESPACE_NOTICES } else { 0 };
        let events = u32::from(ALL_WARNINGS & !health.warnings) | notices;
        optional(self.admin.set_feature(admin::EVENT_CONFIGURATION, events))?;
        Ok((&health).into())
    }

    fn while_running(&self) -> Result<(), Error> {
        match self.failure.get() {
            Some(error) => Err(*error),
            None if self.is_halted() => Err(Error::Resetting),
            None => Ok(()),
        }
    }

    pub fn health(&self) -> Result<Health, Error> {
        self.while_running()?;
        self.read_health()
    }

    /// The critical warnings, as of the last event or [`Self::health`].
    pub fn warnings(&self) -> impl Iterator<Item = &'static str> + use<P> {
        describe::warnings(self.warnings.load(Ordering::Relaxed))
    }

    /// The ids of the active namespaces.
    pub fn namespace_ids(&self) -> Result<Vec<u32>, Error> {
        self.while_running()?;
        self.admin.namespace_ids(&self.drive)
    }

    pub fn namespace(&self, id: u32) -> Result<Result<Namespace, Unusable>, Error> {
        self.while_running()?;
        self.admin.namespace(&self.drive, id)
    }

    /// Checks that a namespace is as it was found, now and after each reset and event.
    pub fn claim(&self, namespace: Namespace) -> Result<(), Error> {
        if !self.claimed.lock().contains(&namespace) {
            self.check(&namespace)?;
            self.claimed.lock().push(namespace);
        }
        Ok(())
    }

    pub(crate) fn check_claimed(&self) -> Result<(), Error> {
        let claimed = self.claimed.lock().clone();
        claimed.iter().try_for_each(|namespace| self.check(namespace))
    }

    fn check(&self, old: &Namespace) -> Result<(), Error> {
        let same = self.admin.namespace(&self.drive, old.id)?.is_ok_and(|new| {
            (new.block_shift, new.unique_ids) == (old.block_shift, old.unique_ids)
                && new.blocks >= old.blocks
        });
        same.then_some(()).ok_or(Error::NamespaceChanged(old.id))
    }

    /// Reads one block and waits for it, for a caller that still holds all of the idle queues.
    /// Returns false if the drive cannot read it.
    pub fn read_block(
        &self,
        queues: &mut [Queue<'_, P>],
        namespace: Namespace,
        block: u64,
        into: &mut [u8],
    ) -> Result<bool, Error> {
        let (platform, len) = (&self.admin.platform, 1 << namespace.block_shift);
        let (volume, offset) = (Volume::whole(namespace), block.saturating_mul(len));
        let run = Run { address: platform.memory().address_of(SCRATCH), len };
        let request = Request { tag: 0, op: Op::Read, volume: &volume, offset, len };
        let mut result = queues[0].submit(request, [run]);
        while result.is_none() {
            // Events wait, as they too use the scratch page. After a reset the read is done again.
            if self.is_halted() {
                self.look_after()?;
            }
            platform.clock().pause();
            for queue in &mut *queues {
                queue.turn(platform.clock().now(), |_, status| result = Some(status));
            }
        }
        // Their workers have clocks of their own.
        queues.iter_mut().for_each(|queue| queue.next_watch = core::time::Duration::ZERO);
        platform.memory().load(SCRATCH, into);
        Ok(result == Some(Status::Ok))
    }
}
