//! The registers (3.1), which a fabric calls properties, and the state that a reset clears.

use serde::{Deserialize, Serialize};
use vblk_nvme::command::halves;
use vblk_nvme::register::{self, configuration, status};

use super::events::Events;
use super::features::Features;

pub const VERSION: u32 = 0x0001_0400;
/// CAP.TO, in half seconds: a reset waits for requests, and they may wait out a hung function.
const TIMEOUT: u64 = 60;

#[derive(Clone, Copy, PartialEq, Eq, Deserialize, Serialize)]
pub enum Transport {
    Pci,
    /// A command brings up to `inline` bytes with it.
    Fabric {
        inline: u32,
    },
    Discovery,
}

/// What a transport can do.
#[derive(Clone, Copy, PartialEq, Eq, Deserialize, Serialize)]
pub struct Profile {
    pub transport: Transport,
    /// A power of two of pages.
    pub max_transfer: u32,
    pub max_entries: u16,
    /// Besides the admin queue.
    pub max_queues: u16,
}

/// What a write to CC asks of the transport.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Change {
    None,
    /// Make the admin queue, or call [`Controller::fail`].
    Enable,
    /// Drop all queues, and call [`Controller::has_drained`] when no request is in flight.
    Reset,
    /// Flush, and call [`Controller::has_shut_down`].
    Shutdown,
}

/// A transport saves it for the next router. One that has been read back must pass [`Self::is_sound`].
#[derive(Deserialize, Serialize)]
pub struct Controller {
    pub profile: Profile,
    pub id: u16,
    pub features: Features,
    pub events: Events,
    configuration: u32,
    status: u32,
}

impl Controller {
    pub fn new(profile: Profile, id: u16) -> Self {
        let (features, events) = (Features::new(profile), Events::default());
        Self { profile, id, features, events, configuration: 0, status: 0 }
    }

    /// Whether a controller that an earlier router saved is in a state that commands can lead to.
    pub fn is_sound(&self) -> bool {
        let Profile { max_transfer, max_entries, max_queues, .. } = self.profile;
        max_transfer.is_power_of_two()
            && max_transfer as usize >= vblk_nvme::PAGE_BYTES
            && max_entries > 1
            && self.features.queues.iter().all(|count| (1..=max_queues).contains(count))
            && self.events.is_sound()
    }

    fn capabilities(&self) -> u64 {
        const CONTIGUOUS_QUEUES: u64 = 1 << 16;
        const NVM_COMMANDS: u64 = 1 << 37;
        u64::from(self.profile.max_entries - 1) | CONTIGUOUS_QUEUES | TIMEOUT << 24 | NVM_COMMANDS
    }

    /// `None` if the register is not one that all transports have.
    pub fn read(&self, offset: usize) -> Option<u32> {
        Some(match offset {
            0 | 4 => halves(self.capabilities())[offset / 4],
            register::VERSION => VERSION,
            register::CONFIGURATION => self.configuration,
            register::STATUS => self.status,
            _ => return None,
        })
    }

    pub fn configure(&mut self, value: u32) -> Change {
        let old = std::mem::replace(&mut self.configuration, value & configuration::DEFINED);
        match [old, value].map(|it| it & configuration::ENABLE != 0) {
            [true, false] => {
                self.reset();
                Change::Reset
            }
            // Also if the last reset has not ended: old requests would meet new ones.
            [false, true]
                if value & configuration::OPTIONS != 0 || self.status & status::READY != 0 =>
            {
                self.fail();
                Change::None
            }
            [false, true] => {
                self.status = status::READY;
                Change::Enable
            }
            _ if old & configuration::SHUTDOWN == 0 && value & configuration::SHUTDOWN != 0 => {
                self.status = self.status & !status::SHUTDOWN | status::SHUTTING_DOWN;
                Change::Shutdown
            }
            _ => Change::None,
        }
    }

    /// It stays ready until [`Self::has_drained`].
    pub fn reset(&mut self) {
        self.configuration = 0;
        self.status &= status::READY;
        self.features =
            Features { keep_alive: self.features.keep_alive, ..Features::new(self.profile) };
        self.events.reset();
    }

    pub fn is_resetting(&self) -> bool {
        self.status & status::READY != 0 && self.configuration & configuration::ENABLE == 0
    }

    pub fn has_drained(&mut self) {
        self.status &= !status::READY;
    }

    /// Whether it waits for the flush of [`Change::Shutdown`].
    pub fn is_shutting_down(&self) -> bool {
        self.status & status::SHUTDOWN == status::SHUTTING_DOWN
    }

    pub fn has_shut_down(&mut self, flushed: bool) {
        if self.is_shutting_down() {
            self.status = self.status & !status::SHUTDOWN | status::SHUTDOWN_COMPLETE;
            self.status |= if flushed { 0 } else { status::FATAL };
        }
    }

    pub fn fail(&mut self) {
        self.status |= status::FATAL;
    }

    /// Whether it takes commands.
    pub fn is_running(&self) -> bool {
        self.status & (status::READY | status::FATAL) == status::READY && !self.is_resetting()
    }

    /// Whether CC names the only entry sizes that there are, as it must before I/O queues are made.
    pub fn has_entry_sizes(&self) -> bool {
        self.configuration >> 16 == configuration::ENTRY_SIZES >> 16
    }
}
