//! Accepts clients, within bounds that leave handles for everything else in the supervisor.
//!
//! A new handle gets the lowest free number. So refusing those whose numbers are near the limit
//! keeps that many free, without counting what the rest of the process holds.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{SocketFlags, accept_with};
use vblk_os::{Interest, process, socket};

use crate::store::Endpoint;
use crate::{Shared, State};

/// Further clients of an endpoint stay in the kernel's backlog while this many wait for a front end.
const MAX_WAITING: usize = 32;
/// Front ends have lower limits of their own. Past this one, a client is refused.
const MAX_CONNECTIONS: usize = 4096;
/// The handles that no deposit may take: a sixteenth of the limit, within these bounds. No new
/// client may take twice as many, so that those which are attached have room for their deposits.
/// No new endpoint may take three times as many, so that the disks that exist have room for clients.
const MIN_MARGIN: u64 = 16;
const MAX_MARGIN: u64 = 256;
const WARN_EVERY: Duration = Duration::from_secs(10);

fn leaves_margins(handles: &[OwnedFd], margins: u64) -> bool {
    let limit = process::handle_limit();
    let first_reserved = limit.saturating_sub(margins * (limit / 16).clamp(MIN_MARGIN, MAX_MARGIN));
    handles.iter().all(|it| u64::from(it.as_raw_fd().cast_unsigned()) < first_reserved)
}

/// Whether the keeper may hold the handles of a deposit.
pub fn has_room_for(handles: &[OwnedFd]) -> bool {
    leaves_margins(handles, 1)
}

pub fn has_room_for_an_endpoint(listener: &OwnedFd) -> bool {
    leaves_margins(std::slice::from_ref(listener), 3)
}

/// Logs a line, at a rate that no client can raise.
pub fn warn(line: std::fmt::Arguments) {
    static LAST: Mutex<Option<Instant>> = Mutex::new(None);
    if let Ok(mut last) = LAST.lock()
        && last.is_none_or(|last| last.elapsed() >= WARN_EVERY)
    {
        *last = Some(Instant::now());
        log::warn!("{line}");
    }
}

/// Returns the next client, or `None` if there is none.
fn next_client(
    number: u64,
    endpoint: &mut Endpoint,
    shared: &Shared,
) -> io::Result<Option<OwnedFd>> {
    if !endpoint.is_in_poller {
        socket::set_nonblocking(&endpoint.listener)?;
        shared.poller.add(&endpoint.listener, number, Interest::Edge)?;
        endpoint.is_in_poller = true;
    }
    loop {
        match accept_with(&endpoint.listener, SocketFlags::NONBLOCK | SocketFlags::CLOEXEC) {
            Err(Errno::INTR | Errno::CONNABORTED) => {}
            Err(Errno::AGAIN) => return Ok(None),
            other => return Ok(Some(other?)),
        }
    }
}

impl State {
    /// Accepts what an endpoint's listener has, as far as the bounds allow. The listener is
    /// edge-triggered, so this is called again when a waiting client has been let in or refused.
    pub(crate) fn accept(&mut self, number: u64, shared: &Shared) {
        let Some(endpoint) = self.store.endpoint(number) else { return };
        endpoint.has_backlog = true;
        let mut is_starved = false;
        for _ in endpoint.waiting()..MAX_WAITING {
            let Some(endpoint) = self.store.endpoint(number) else { return };
            let socket = match next_client(number, endpoint, shared) {
                Ok(Some(socket)) => socket,
                Ok(None) => {
                    endpoint.has_backlog = false;
                    return;
                }
                Err(error) => {
                    warn(format_args!("cannot accept a client: {error}"));
                    is_starved = true;
                    break;
                }
            };
            if endpoint.connections() >= MAX_CONNECTIONS {
                warn(format_args!("refused a client: its endpoint has {MAX_CONNECTIONS} already"));
                is_starved = true;
            } else if !leaves_margins(std::slice::from_ref(&socket), 2) {
                warn(format_args!("refused a client: the open-file limit is nearly reached"));
                is_starved = true;
            } else {
                self.store.add_connection(number, socket, &self.outboxes);
            }
        }
        // Trying again at once could spin.
        if is_starved && self.store.starved.insert(number) {
            shared.bell.ring();
        }
    }
}
