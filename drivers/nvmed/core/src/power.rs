//! Stopping, starting and shutting down a controller through its registers (7.6).

use core::time::Duration;

use vblk_nvme::command::halves;
use vblk_nvme::register::{self, Capabilities, GONE, configuration, status};

use crate::{Clock, Error, Registers};

/// Some controllers say that they need no time at all.
const SHORTEST_WAIT: Duration = Duration::from_millis(500);

/// Proof that a controller has been stopped, and so has let go of all memory.
pub struct Stopped {
    pub(crate) capabilities: Capabilities,
}

pub(crate) fn read_status(registers: &impl Registers) -> Result<u32, Error> {
    Some(registers.read(register::STATUS)).filter(|value| *value != GONE).ok_or(Error::Gone)
}

fn wait(
    registers: &impl Registers,
    clock: &impl Clock,
    limit: Duration,
    done: impl Fn(u32) -> bool,
) -> Result<Option<u32>, Error> {
    let deadline = clock.now() + limit.max(SHORTEST_WAIT);
    loop {
        // In this order, so that a wait in which we did not run is not held against the drive.
        let late = clock.now() > deadline;
        let status = read_status(registers)?;
        if done(status) || late {
            return Ok(done(status).then_some(status));
        }
        clock.pause();
    }
}

/// Resets a controller, whatever state it was left in. No doorbell may be rung meanwhile.
/// `on_fatal` is called if it is in a fatal error, before the reset hides that.
pub fn stop(
    registers: &impl Registers,
    clock: &impl Clock,
    on_fatal: impl FnOnce(),
) -> Result<Stopped, Error> {
    if registers.bytes() < register::DOORBELLS {
        return Err(Error::Unsupported("it has too few registers"));
    }
    let [low, high] = [0, 4].map(|half| u64::from(registers.read(register::CAPABILITIES + half)));
    let capabilities = Capabilities(low | high << 32);
    if read_status(registers)? & status::FATAL != 0 {
        on_fatal();
    }
    let (current, limit) = (registers.read(register::CONFIGURATION), capabilities.timeout());
    if current & configuration::ENABLE != 0 {
        // Disabling one that is still on its way up is undefined (3.1.5), so it is the last resort.
        wait(registers, clock, limit, |now| now & (status::READY | status::FATAL) != 0)?;
        let disabled = current & !(configuration::ENABLE | configuration::SHUTDOWN);
        registers.write(register::CONFIGURATION, disabled);
    }
    wait(registers, clock, limit, |now| now & status::READY == 0)?.ok_or(Error::Slow("stop"))?;
    Ok(Stopped { capabilities })
}

/// Enables a stopped controller, with admin queues of `entries` at these two addresses.
pub(crate) fn start(
    registers: &impl Registers,
    clock: &impl Clock,
    stopped: &Stopped,
    entries: u16,
    [submissions, completions]: [u64; 2],
) -> Result<(), Error> {
    let last = u32::from(entries - 1);
    registers.write(register::ADMIN_QUEUE_SIZES, last << 16 | last);
    for (offset, address) in [
        (register::ADMIN_SUBMISSION_QUEUE, submissions),
        (register::ADMIN_COMPLETION_QUEUE, completions),
    ] {
        let [low, high] = halves(address);
        registers.write(offset, low);
        registers.write(offset + 4, high);
    }
    for value in [configuration::ENTRY_SIZES, configuration::ENTRY_SIZES | configuration::ENABLE] {
        registers.write(register::CONFIGURATION, value);
    }
    let limit = stopped.capabilities.timeout();
    let ready = wait(registers, clock, limit, |now| now & status::READY != 0)?;
    match (ready, read_status(registers)? & status::FATAL) {
        (Some(_), 0) => Ok(()),
        (None, 0) => Err(Error::Slow("become ready")),
        _ => Err(Error::Fatal),
    }
}

/// Has the drive make all its state durable, so that the power may go.
pub(crate) fn shut_down(
    registers: &impl Registers,
    clock: &impl Clock,
    limit: Duration,
) -> Result<(), Error> {
    if read_status(registers)? & (status::READY | status::FATAL) != status::READY {
        return Err(Error::Fatal);
    }
    let current = registers.read(register::CONFIGURATION) & !configuration::SHUTDOWN;
    registers.write(register::CONFIGURATION, current | configuration::SHUTDOWN_NORMAL);
    let done = |now| now & status::SHUTDOWN == status::SHUTDOWN_COMPLETE;
    wait(registers, clock, limit, done)?.map(drop).ok_or(Error::Slow("shut down"))
}
