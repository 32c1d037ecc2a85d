//! The admin queue. The controller's thread waits for one command at a time on it, and keeps
//! one request for events there. Workers add aborts, and wait for nothing.
//!
//! The lock is held only to push or to reap, never while waiting for the drive.

use core::time::Duration;

use spin::Mutex;
use vblk_nvme::command::admin;
use vblk_nvme::log::Event;
use vblk_nvme::register::{Capabilities, status};
use vblk_nvme::{ALL_NAMESPACES, Command, Completion, PAGE_BYTES, Status};
use zerocopy::{FromBytes, IntoBytes};

use crate::memory::{ADMIN_COMPLETIONS, ADMIN_SUBMISSIONS, Access, SCRATCH};
use crate::pair::{Pair, Place};
use crate::{Clock, Error, Platform, Stopped, memory_bytes, power};

const ENTRIES: u16 = 32;
const MAX_ABORTS: u8 = 16;
const TIMEOUT: Duration = Duration::from_secs(30);

/// Command ids. Those below [`ABORT`] count up, so that a late completion fits no later command.
const ABORT: u16 = 0x4000;
const EVENT: u16 = 0x8000;

struct State {
    pair: Pair,
    last_id: u16,
    answer: Option<Completion>,
    /// A command has not come back, and may yet use the scratch page.
    stuck: bool,
    /// A bit for each abort in flight.
    aborts: u16,
    wants_event: bool,
    event: Option<Event>,
}

impl State {
    fn new(capabilities: Capabilities) -> Self {
        let pair = Pair::new(Place {
            id: 0,
            entries: ENTRIES,
            submissions: ADMIN_SUBMISSIONS,
            completions: ADMIN_COMPLETIONS,
            doorbell_stride: capabilities.doorbell_stride(),
            shadowed: capabilities.doorbell_stride() * 2 <= PAGE_BYTES,
        });
        let (answer, event) = (None, None);
        Self { pair, last_id: 0, answer, stuck: false, aborts: 0, wants_event: false, event }
    }

    fn send(&mut self, platform: &impl Platform, id: u16, mut command: Command) {
        command.id = id.into();
        self.pair.push(platform.memory(), &command);
        self.pair.ring(platform);
    }

    fn reap(&mut self, platform: &impl Platform) {
        for _ in 1..ENTRIES {
            let Some(completion) = self.pair.pop(platform.memory()) else { break };
            match completion.id.get() {
                // One that failed is not made again: it would fail again at once.
                EVENT if core::mem::take(&mut self.wants_event) => {
                    let succeeded = completion.status().code() == Status::SUCCESS;
                    self.event = succeeded.then_some(Event(completion.result.get()));
                }
                id if id & !0xf == ABORT => self.aborts &= !(1 << (id & 0xf)),
                id if id == self.last_id => drop(self.answer.get_or_insert(completion)),
                id => {
                    log::warn!("the drive completed admin command {id:#x}, which it did not have")
                }
            }
        }
        self.pair.ring(platform);
    }
}

pub(crate) struct Admin<P> {
    pub platform: P,
    state: Mutex<State>,
}

impl<P: Platform> Admin<P> {
    pub fn new(platform: P, capabilities: Capabilities) -> Self {
        Self { platform, state: Mutex::new(State::new(capabilities)) }
    }

    /// Enables the controller with empty queues.
    pub fn start(&self, stopped: &Stopped) -> Result<(), Error> {
        let (platform, memory) = (&self.platform, self.platform.memory());
        // Not the I/O queues' part: the commands that will be sent again have their lists there.
        memory.clear(0, memory_bytes(0));
        *self.state.lock() = State::new(stopped.capabilities);
        let queues = [ADMIN_SUBMISSIONS, ADMIN_COMPLETIONS].map(|at| memory.address_of(at));
        power::start(platform.registers(), platform.clock(), stopped, ENTRIES, queues)
    }

    /// Whether only a reset makes the queue usable again.
    pub fn is_stuck(&self) -> bool {
        self.state.lock().stuck
    }

    /// Runs a command, and returns its result.
    pub fn execute(&self, command: Command) -> Result<u32, Error> {
        let (platform, clock) = (&self.platform, self.platform.clock());
        let mut state = self.state.lock();
        if core::mem::replace(&mut state.stuck, true) {
            return Err(Error::Resetting);
        }
        let id = (state.last_id + 1) % ABORT;
        (state.last_id, state.answer) = (id, None);
        state.send(platform, id, command);
        drop(state);

        let deadline = clock.now() + TIMEOUT;
        loop {
            let late = clock.now() > deadline;
            let mut state = self.state.lock();
            state.reap(platform);
            if let Some(answer) = state.answer {
                state.stuck = false;
                return match answer.status() {
                    status if status.code() == Status::SUCCESS => Ok(answer.result.get()),
                    status => Err(Error::Refused { opcode: command.opcode, status }),
                };
            }
            drop(state);
            if power::read_status(platform.registers())? & status::FATAL != 0 {
                return Err(Error::Fatal);
            } else if late {
                return Err(Error::Silent);
            }
            clock.pause();
        }
    }

    /// Runs a command that returns up to a page of data.
    pub fn fetch<T: FromBytes + IntoBytes>(&self, command: Command) -> Result<T, Error> {
        const { assert!(size_of::<T>() <= PAGE_BYTES) };
        let memory = self.platform.memory();
        memory.clear(SCRATCH, PAGE_BYTES);
        self.execute(command.pointing_at(memory.address_of(SCRATCH)))?;
        let mut data = T::new_zeroed();
        memory.load(SCRATCH, data.as_mut_bytes());
        Ok(data)
    }

    /// The start of a log page (5.14). Reading it lets its kind of event be reported again.
    pub fn log_page<T: FromBytes + IntoBytes>(&self, page: u8) -> Result<T, Error> {
        let last_dword = u32::try_from(size_of::<T>() / 4 - 1).unwrap_or_default();
        let dword = last_dword << 16 | u32::from(page);
        self.fetch(Command::new(admin::GET_LOG_PAGE, ALL_NAMESPACES, [dword]))
    }

    pub fn set_feature(&self, feature: u32, value: u32) -> Result<u32, Error> {
        self.execute(Command::new(admin::SET_FEATURES, 0, [feature, value]))
    }

    /// Asks the drive to give up a command (5.1). Returns false if too many are being given up.
    pub fn abort(&self, queue: u16, id: u16, limit: u8) -> bool {
        let mut state = self.state.lock();
        let free = (0..limit.min(MAX_ABORTS)).find(|slot| state.aborts & 1 << slot == 0);
        if let Some(slot) = free {
            state.aborts |= 1 << slot;
            let command = Command::new(admin::ABORT, 0, [u32::from(id) << 16 | u32::from(queue)]);
            state.send(&self.platform, ABORT | u16::from(slot), command);
        }
        free.is_some()
    }

    pub fn ask_for_event(&self) {
        let mut state = self.state.lock();
        if !core::mem::replace(&mut state.wants_event, true) {
            state.send(&self.platform, EVENT, Command::new(admin::ASYNC_EVENT, 0, []));
        }
    }

    pub fn take_event(&self) -> Option<Event> {
        let mut state = self.state.lock();
        state.reap(&self.platform);
        state.event.take()
    }
}
