//! The one VMM that an endpoint serves at a time: who it is, and when the next may come in.

use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;

use crate::claiming::{Admission, ClaimingListener};
use crate::warnings::Warnings;
use crate::{Accepted, Deposits, Key, Port, Survivor, Ticket};

/// A VMM to be served.
pub struct Connection {
    pub key: Key,
    pub socket: Rc<OwnedFd>,
    /// What an earlier router has kept for it. A new client has none.
    pub deposits: Deposits,
}

pub struct Seat {
    listener: ClaimingListener,
    /// The last router's client, until it is admitted.
    survivor: Option<Box<Survivor>>,
    socket: Option<(Key, Rc<OwnedFd>)>,
    /// That of the client, or of the last one until its requests have finished.
    ticket: Option<Ticket>,
}

impl Seat {
    pub fn open(protocol: &'static str, port: &dyn Port) -> Self {
        let mut survivors = port.inherit().clients;
        let survivor = survivors.pop().map(Box::new);
        for Survivor { accepted, .. } in survivors {
            port.hang_up(accepted.key, accepted.socket.as_fd());
        }
        Self { listener: ClaimingListener::open(protocol), survivor, socket: None, ticket: None }
    }

    /// Notes that a connection waits.
    pub fn event(&mut self) {
        self.listener.event();
    }

    #[inline]
    pub fn has_arrival(&self) -> bool {
        self.survivor.is_some() || self.listener.has_work(self.ticket.is_none())
    }

    /// Follows [`Self::has_arrival`]. The client has the seat until [`Self::hang_up`].
    #[cold]
    pub fn admit(&mut self, warnings: &mut Warnings, port: &dyn Port) -> Option<Connection> {
        let (admission, deposits) = match self.survivor.take() {
            Some(survivor) => readmit(*survivor),
            None => (self.listener.next(self.ticket.as_ref(), warnings, port)?, Deposits::new()),
        };
        match admission {
            Admission::Admitted(Accepted { key, socket, .. }, ticket) => {
                let socket = Rc::new(socket);
                self.socket = Some((key, socket.clone()));
                self.ticket = Some(ticket);
                Some(Connection { key, socket, deposits })
            }
            Admission::Refused(Accepted { key, socket, .. }) => {
                port.hang_up(key, socket.as_fd());
                None
            }
        }
    }

    pub fn is_taken(&self) -> bool {
        self.socket.is_some() || self.survivor.is_some()
    }

    /// Whether the client is known to have gone, or has been evicted, and is yet to be hung up on.
    #[inline]
    pub fn has_client_left(&self) -> bool {
        self.socket.is_some() && self.ticket.as_ref().is_some_and(Ticket::has_left)
    }

    pub fn note_that_the_client_reconnects(&self) {
        self.ticket.iter().for_each(Ticket::note_that_it_reconnects);
    }

    pub fn hang_up(&mut self, port: &dyn Port) {
        if let Some((key, socket)) = self.socket.take() {
            port.hang_up(key, socket.as_fd());
        }
        self.ticket.iter().for_each(Ticket::hang_up);
    }

    /// Lets the next client in. The last one's requests must have finished.
    pub fn vacate(&mut self) {
        self.ticket = None;
    }

    pub fn close(&mut self, port: &dyn Port) {
        self.hang_up(port);
        if let Some(survivor) = self.survivor.take() {
            port.hang_up(survivor.accepted.key, survivor.accepted.socket.as_fd());
        }
        self.listener.close(port);
    }
}

/// A VMM that has left during the pause may have reset its guest, whose queues must be left alone.
fn readmit(Survivor { accepted, ticket, deposits }: Survivor) -> (Admission, Deposits) {
    ticket.iter().for_each(Ticket::look_at_socket);
    match ticket.filter(|ticket| !ticket.has_left()) {
        Some(ticket) => (Admission::Admitted(accepted, ticket), deposits),
        None => (Admission::Refused(accepted), deposits),
    }
}
