//! Get Features and Set Features (5.21). None can be saved.

use serde::{Deserialize, Serialize};
use vblk_nvme::command::admin::{EVENT_CONFIGURATION, NAMESPACE_NOTICES, NUMBER_OF_QUEUES};
use vblk_nvme::log::{self, Event};
use vblk_nvme::{Command, Status};

use super::{Controller, Outcome, Profile, Transport, dword, words};

const ARBITRATION: u32 = 0x01;
const POWER_STATE: u32 = 0x02;
const TEMPERATURE_THRESHOLD: u32 = 0x04;
const ERROR_RECOVERY: u32 = 0x05;
const WRITE_CACHE: u32 = 0x06;
const COALESCING: u32 = 0x08;
const VECTOR_CONFIGURATION: u32 = 0x09;
const WRITE_ATOMICITY: u32 = 0x0a;
const KEEP_ALIVE: u32 = 0x0f;

const SAVE: u32 = 1 << 31;
const SELECT: u32 = 7 << 8;
const NO_COALESCING: u32 = 1 << 16;
/// What the controller says that it measures, and when it would warn.
pub const KELVIN: u16 = 298;
pub const WARNING_KELVIN: u16 = 343;

#[derive(Deserialize, Serialize)]
pub struct Features {
    pub write_cache: bool,
    /// How many submission and completion queues the host has been given.
    pub queues: [u16; 2],
    /// Their numbers can be set only before the first is made.
    pub has_made_queues: bool,
    /// One less than the completions that make an interrupt, and the hundreds of microseconds.
    pub coalescing: [u8; 2],
    /// The vectors that are left out of that.
    pub prompt_vectors: Vec<u16>,
    /// In milliseconds. Zero for none.
    pub keep_alive: u32,
    /// Over, then under.
    pub(super) thresholds: [u16; 2],
    pub(super) events: u32,
    /// These three are only remembered.
    pub(super) arbitration: u32,
    pub(super) error_recovery: u32,
    pub(super) write_atomicity: u32,
}

impl Features {
    pub fn new(profile: Profile) -> Self {
        Self {
            write_cache: true,
            queues: [profile.max_queues; 2],
            has_made_queues: false,
            coalescing: [0; 2],
            prompt_vectors: Vec::new(),
            keep_alive: 0,
            thresholds: [WARNING_KELVIN, 0],
            events: 0,
            arbitration: 7,
            error_recovery: 0,
            write_atomicity: 0,
        }
    }

    /// The critical warnings of the health log.
    pub fn warnings(&self) -> u8 {
        let [over, under] = self.thresholds;
        if KELVIN >= over || KELVIN <= under { log::TEMPERATURE_WARNING } else { 0 }
    }
}

/// Which threshold of the only sensor is meant.
fn threshold(command: &Command) -> Outcome<usize> {
    match words(command, 1)[1] {
        0x00 | 0x0f => Ok(0),
        0x10 | 0x1f => Ok(1),
        _ => Err(Status::INVALID_FIELD),
    }
}

impl Controller {
    fn feature_of(&self, command: &Command) -> Outcome {
        let feature = dword(command, 0) & 0xff;
        let exists = match (feature, self.profile.transport) {
            (KEEP_ALIVE, transport) => transport != Transport::Pci,
            (EVENT_CONFIGURATION, _) => true,
            (_, Transport::Discovery) => false,
            (COALESCING | VECTOR_CONFIGURATION, transport) => transport == Transport::Pci,
            _ => true,
        };
        exists.then_some(feature).ok_or(Status::INVALID_FIELD)
    }

    fn vector_of(&self, command: &Command) -> Outcome<u16> {
        Some(words(command, 1)[0])
            .filter(|it| *it <= self.profile.max_queues)
            .ok_or(Status::INVALID_FIELD)
    }

    pub(super) fn get_feature(&self, command: &Command) -> Outcome {
        let features = &self.features;
        Ok(match self.feature_of(command)? {
            _ if dword(command, 0) & SELECT != 0 => return Err(Status::INVALID_FIELD),
            ARBITRATION => features.arbitration,
            POWER_STATE => 0,
            TEMPERATURE_THRESHOLD => features.thresholds[threshold(command)?].into(),
            ERROR_RECOVERY => features.error_recovery,
            WRITE_CACHE => features.write_cache.into(),
            NUMBER_OF_QUEUES => self.queue_counts(),
            COALESCING => u16::from_le_bytes(features.coalescing).into(),
            VECTOR_CONFIGURATION => {
                let vector = self.vector_of(command)?;
                u32::from(vector)
                    | if features.prompt_vectors.contains(&vector) { NO_COALESCING } else { 0 }
            }
            WRITE_ATOMICITY => features.write_atomicity,
            EVENT_CONFIGURATION => features.events,
            KEEP_ALIVE => features.keep_alive,
            _ => return Err(Status::INVALID_FIELD),
        })
    }

    fn queue_counts(&self) -> u32 {
        let [submission, completion] = self.features.queues.map(|count| u32::from(count - 1));
        completion << 16 | submission
    }

    pub(super) fn set_feature(&mut self, command: &Command) -> Outcome {
        let (feature, value, had_warnings) =
            (self.feature_of(command)?, dword(command, 1), self.features.warnings());
        let vector = self.vector_of(command);
        let features = &mut self.features;
        match feature {
            _ if dword(command, 0) & SAVE != 0 => return Err(Status::NOT_SAVEABLE),
            ARBITRATION => features.arbitration = value & 0xffff_ff07,
            POWER_STATE if value & 0x1f == 0 => {}
            TEMPERATURE_THRESHOLD => {
                features.thresholds[threshold(command)?] = words(command, 1)[0]
            }
            ERROR_RECOVERY if value >> 16 == 0 => features.error_recovery = value,
            WRITE_CACHE => features.write_cache = value & 1 != 0,
            NUMBER_OF_QUEUES if features.has_made_queues => return Err(Status::OUT_OF_SEQUENCE),
            NUMBER_OF_QUEUES if !words(command, 1).contains(&u16::MAX) => {
                features.queues =
                    words(command, 1).map(|last| self.profile.max_queues.min(last + 1));
                return Ok(self.queue_counts());
            }
            COALESCING => features.coalescing = words(command, 1)[0].to_le_bytes(),
            VECTOR_CONFIGURATION => {
                let vector = vector?;
                features.prompt_vectors.retain(|other| *other != vector);
                features.prompt_vectors.extend((value & NO_COALESCING != 0).then_some(vector));
            }
            WRITE_ATOMICITY => features.write_atomicity = value & 1,
            EVENT_CONFIGURATION => features.events = value & (0xff | NAMESPACE_NOTICES),
            KEEP_ALIVE => features.keep_alive = value,
            _ => return Err(Status::INVALID_FIELD),
        }
        if u32::from(features.warnings() & !had_warnings) & features.events != 0 {
            self.events.raise(Event::TEMPERATURE);
        }
        Ok(0)
    }
}
