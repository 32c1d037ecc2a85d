//! A listener for clients that claim the disk when they connect: VMMs and vdisk clients.
//!
//! One that cannot have the disk is refused at once. Left in the backlog, it would take the disk
//! whenever its holder lost the connection for a moment.

use std::io;
use std::os::fd::OwnedFd;

use crate::Port;
use crate::listener::Listener;
use crate::warnings::Warnings;
use crate::writers::{Client, Ticket, Verdict};

pub enum Arrival {
    Admitted(OwnedFd, Ticket),
    /// The reason has been logged.
    Refused(OwnedFd),
}

pub struct ClaimingListener {
    listener: Listener,
    protocol: &'static str,
    /// It waits for the requests of a client that has left.
    next: Option<(OwnedFd, Client, Ticket)>,
}

impl ClaimingListener {
    pub fn new(
        socket: OwnedFd,
        id: u32,
        protocol: &'static str,
        port: &dyn Port,
    ) -> io::Result<Self> {
        Ok(Self { listener: Listener::new(socket, id, port)?, protocol, next: None })
    }

    pub fn event(&mut self) {
        self.listener.event();
    }

    pub fn awake(&mut self) {
        self.listener.awake();
    }

    /// `is_free` says that the front end could serve a new client now.
    #[inline]
    pub fn has_work(&self, is_free: bool) -> bool {
        match &self.next {
            Some((_, _, ticket)) => is_free && !ticket.must_wait(),
            None => self.listener.is_ready(),
        }
    }

    /// Follows [`Self::has_work`]. `served` is the last client of a front end that has one at a time.
    #[cold]
    pub fn poll(
        &mut self,
        served: Option<&Ticket>,
        warnings: &mut Warnings,
        port: &dyn Port,
    ) -> Option<Arrival> {
        let Some((socket, client, ticket)) = self.next.take() else {
            return self.accept(served, warnings, port);
        };
        match ticket.claim() {
            Verdict::Granted => Some(Arrival::Admitted(socket, ticket)),
            Verdict::Wait => {
                self.next = Some((socket, client, ticket));
                None
            }
            Verdict::Refused(why) => {
                warnings.warn(format_args!("refused {client}: {why}"));
                Some(Arrival::Refused(socket))
            }
        }
    }

    fn accept(
        &mut self,
        served: Option<&Ticket>,
        warnings: &mut Warnings,
        port: &dyn Port,
    ) -> Option<Arrival> {
        let (socket, _) = self.listener.accept(warnings)?;
        let client = Client::of(&socket, self.protocol);
        let ticket = port.writers(None).join(client.clone(), self.protocol, Some(&socket));
        let ticket = ticket
            .inspect_err(|error| warnings.warn(format_args!("refused {client}: {error}")))
            .ok()?;
        served.iter().for_each(|it| it.look_at_socket());
        if served.is_some_and(|it| !it.has_left()) {
            match ticket.claim() {
                Verdict::Refused(why) => warnings.warn(format_args!("refused {client}: {why}")),
                _ => {
                    warnings.warn(format_args!("refused {client}: the socket serves one at a time"))
                }
            }
            return Some(Arrival::Refused(socket));
        }
        self.next = Some((socket, client, ticket));
        None
    }

    pub fn close(&mut self, port: &dyn Port) {
        self.next = None;
        self.listener.close(port);
    }
}
