//! One writer: what all front ends of a disk share, so that only one client writes to it.
//!
//! [`rule`] decides. This file ties it to sockets, processes, the clock and the keeper.

mod rule;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::Duration;

use vblk_os::{now, socket};

use crate::Key;

pub use rule::{Client, Standing, Verdict, Writer};
use rule::{Expiry, Presence, Rule};

enum Handle {
    Socket(OwnedFd),
    Process(OwnedFd),
}

impl Presence for Handle {
    fn is_gone(&self) -> bool {
        match self {
            Self::Socket(handle) => socket::has_hung_up(handle),
            Self::Process(handle) => socket::has_ended(handle),
        }
    }
}

fn expiry(within: Option<Duration>, process: Option<OwnedFd>) -> Expiry<Handle> {
    Expiry { at: within.map(|time| now() + time), process: process.map(Handle::Process) }
}

impl Client {
    /// The process at the other end of a Unix socket.
    pub(crate) fn of(socket: &OwnedFd, protocol: &str) -> Self {
        socket::peer_process(socket).map_or_else(|| Self::Unseen(protocol.into()), Self::Process)
    }
}

/// Is told of changes among one disk's [`Writers`], before the call that made them returns.
pub trait Witness {
    /// A connection that the keeper holds has a new standing.
    fn note_standing(&self, key: Key, standing: &Standing);

    /// Anything may have changed: who holds the disk, or whether a claim has to wait.
    fn note_change(&self);
}

struct Shared {
    rule: RefCell<Rule<Handle>>,
    witness: Option<Box<dyn Witness>>,
    /// The connections that the keeper holds, by id, each with the standing that it was last told.
    kept: RefCell<BTreeMap<usize, (Key, Option<Standing>)>>,
}

/// The clients of one disk. A clone refers to the same ones. The disk is shared at first.
#[derive(Clone)]
pub struct Writers(Rc<Shared>);

impl Default for Writers {
    fn default() -> Self {
        Self::with(None)
    }
}

impl Writers {
    pub fn new(witness: impl Witness + 'static) -> Self {
        Self::with(Some(Box::new(witness)))
    }

    fn with(witness: Option<Box<dyn Witness>>) -> Self {
        Self(Rc::new(Shared { rule: RefCell::new(Rule::new()), witness, kept: RefCell::default() }))
    }

    fn change<T>(&self, change: impl FnOnce(&mut Rule<Handle>) -> T) -> T {
        let result = change(&mut self.0.rule.borrow_mut());
        self.tell_witness();
        result
    }

    fn tell_witness(&self) {
        let Some(witness) = &self.0.witness else { return };
        for (&id, (key, told)) in self.0.kept.borrow_mut().iter_mut() {
            let standing = self.0.rule.borrow().standing(id);
            if standing != *told {
                standing.iter().for_each(|standing| witness.note_standing(*key, standing));
                *told = standing;
            }
        }
        witness.note_change();
    }

    pub fn is_shared(&self) -> bool {
        self.0.rule.borrow().is_shared()
    }

    /// Who holds the disk, if that may have changed since the last call.
    pub fn take_change(&self) -> Option<Option<Writer>> {
        let mut rule = self.0.rule.borrow_mut();
        std::mem::take(&mut rule.has_changed).then(|| rule.holder().cloned())
    }

    pub fn set_shared(&self, is_shared: bool) {
        self.change(|rule| rule.set_shared(is_shared));
    }

    /// Keeps the disk for `writer`, for at most that long and while that process runs.
    pub fn reserve(&self, writer: Writer, within: Option<Duration>, process: Option<OwnedFd>) {
        self.change(|rule| rule.reserve(writer, expiry(within, process)));
    }

    /// Ends the connections of `client`, and bars it for at most that long and while that process runs.
    pub fn evict(&self, client: Client, within: Option<Duration>, process: Option<OwnedFd>) {
        self.change(|rule| rule.evict(client, expiry(within, process)));
    }

    /// Has new claims wait for as long as the ticket lasts.
    pub fn hold_back(&self) -> Ticket {
        Ticket { id: self.change(Rule::join_draining), writers: self.clone() }
    }

    pub(crate) fn join(
        &self,
        client: Client,
        protocol: &str,
        socket: Option<&OwnedFd>,
    ) -> io::Result<Ticket> {
        let socket = socket.map(OwnedFd::try_clone).transpose()?.map(Handle::Socket);
        let writer = Writer { client, protocol: protocol.into(), reconnects: false };
        Ok(Ticket {
            id: self.change(|rule| rule.join(writer, socket, now())),
            writers: self.clone(),
        })
    }

    /// Adds a connection that the keeper holds under `key`.
    pub(crate) fn join_kept(
        &self,
        key: Key,
        client: Client,
        protocol: &str,
        socket: &OwnedFd,
    ) -> io::Result<Ticket> {
        let ticket = self.join(client, protocol, Some(socket))?;
        self.0.kept.borrow_mut().insert(ticket.id, (key, None));
        self.tell_witness();
        Ok(ticket)
    }

    /// Makes the ticket of a connection that has outlived a router.
    pub fn rejoin(&self, key: Key, standing: Standing, socket: &OwnedFd) -> io::Result<Ticket> {
        let socket = Handle::Socket(socket.try_clone()?);
        let id = self.0.rule.borrow_mut().rejoin(standing.clone(), socket, now());
        self.0.kept.borrow_mut().insert(id, (key, Some(standing)));
        self.tell_witness();
        Ok(Ticket { id, writers: self.clone() })
    }
}

/// One connection's place among the [`Writers`]. Its front end keeps it until the connection's
/// last write has finished. It holds the socket open until [`Self::hang_up`].
pub struct Ticket {
    writers: Writers,
    id: usize,
}

impl Ticket {
    /// Asks to write from now on.
    #[inline]
    pub(crate) fn claim(&self) -> Verdict {
        if self.may_write() {
            return Verdict::Granted;
        }
        self.writers.change(|rule| rule.claim(self.id, now()))
    }

    #[inline]
    pub(crate) fn may_write(&self) -> bool {
        self.writers.0.rule.borrow().may_write(self.id)
    }

    /// Whether it may have writes in flight.
    pub(crate) fn has_claim(&self) -> bool {
        self.writers.0.rule.borrow().has_claim(self.id)
    }

    /// Whether [`Verdict::Wait`] still holds.
    pub(crate) fn must_wait(&self) -> bool {
        self.writers.0.rule.borrow().is_draining()
    }

    pub(crate) fn is_shared(&self) -> bool {
        self.writers.is_shared()
    }

    /// Whether the client is known to have hung up, or has been evicted.
    #[inline]
    pub(crate) fn has_left(&self) -> bool {
        self.writers.0.rule.borrow().has_left(self.id)
    }

    #[inline]
    pub fn is_evicted(&self) -> bool {
        self.writers.0.rule.borrow().is_evicted(self.id)
    }

    /// Brings [`Self::has_left`] up to date, by a system call.
    pub(crate) fn look_at_socket(&self) {
        self.writers.change(|rule| rule.look_at_socket(self.id));
    }

    #[cfg_attr(not(target_os = "linux"), allow(dead_code, reason = "there is no vhost-user"))]
    pub(crate) fn note_that_it_reconnects(&self) {
        self.writers.change(|rule| rule.note_that_it_reconnects(self.id));
    }

    pub(crate) fn hang_up(&self) {
        self.writers.change(|rule| rule.hang_up(self.id));
    }

    /// Lets others go ahead of a client that has left and has no write in flight.
    pub(crate) fn release(&self) {
        self.writers.change(|rule| rule.release(self.id));
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.writers.0.kept.borrow_mut().remove(&self.id);
        self.writers.change(|rule| rule.remove(self.id));
    }
}
