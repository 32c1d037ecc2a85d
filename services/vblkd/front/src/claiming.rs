//! A listener for clients that claim the disk when they connect: VMMs and vdisk clients.
//!
//! One that cannot have the disk is refused at once. Left in the backlog, it would take the disk
//! whenever its holder lost the connection for a moment.

use std::os::fd::AsFd;

use crate::listener::Listener;
use crate::warnings::Warnings;
use crate::writers::{Client, Ticket, Verdict};
use crate::{Accepted, Port};

pub enum Admission {
    Admitted(Accepted, Ticket),
    /// The reason has been logged. The front end hangs up.
    Refused(Accepted),
}

pub struct ClaimingListener {
    listener: Listener,
    protocol: &'static str,
    /// It waits for the requests of a client that has left.
    next: Option<(Accepted, Ticket)>,
}

impl ClaimingListener {
    pub fn open(protocol: &'static str) -> Self {
        Self { listener: Listener::default(), protocol, next: None }
    }

    pub fn event(&mut self) {
        self.listener.event();
    }

    /// `is_free` says that the front end could serve a new client now.
    #[inline]
    pub fn has_work(&self, is_free: bool) -> bool {
        match &self.next {
            Some((_, ticket)) => is_free && !ticket.must_wait(),
            None => self.listener.is_ready(),
        }
    }

    /// Follows [`Self::has_work`]. `served` is the last client of a front end that has one at a time.
    #[cold]
    pub fn next(
        &mut self,
        served: Option<&Ticket>,
        warnings: &mut Warnings,
        port: &dyn Port,
    ) -> Option<Admission> {
        let Some((accepted, ticket)) = self.next.take() else {
            return self.accept(served, warnings, port);
        };
        match ticket.claim() {
            Verdict::Granted => {
                port.introduce(accepted.key, &accepted.client);
                Some(Admission::Admitted(accepted, ticket))
            }
            Verdict::Wait => {
                self.next = Some((accepted, ticket));
                None
            }
            Verdict::Refused(why) => {
                warnings.warn(format_args!("refused {}: {why}", accepted.client));
                Some(Admission::Refused(accepted))
            }
        }
    }

    fn accept(
        &mut self,
        served: Option<&Ticket>,
        warnings: &mut Warnings,
        port: &dyn Port,
    ) -> Option<Admission> {
        let (key, socket) = self.listener.accept(port)?;
        let client = Client::of(&socket, self.protocol);
        let ticket = match port.join(key, client.clone(), self.protocol, &socket) {
            Ok(ticket) => ticket,
            Err(error) => {
                warnings.warn(format_args!("refused {client}: {error}"));
                port.hang_up(key, socket.as_fd());
                return None;
            }
        };
        served.iter().for_each(|it| it.look_at_socket());
        if served.is_some_and(|it| !it.has_left()) {
            match ticket.claim() {
                Verdict::Refused(why) => warnings.warn(format_args!("refused {client}: {why}")),
                _ => {
                    warnings.warn(format_args!("refused {client}: the socket serves one at a time"))
                }
            }
            return Some(Admission::Refused(Accepted { key, socket, client }));
        }
        self.next = Some((Accepted { key, socket, client }, ticket));
        None
    }

    /// Hangs up on the client that has yet to be let in.
    pub fn close(&mut self, port: &dyn Port) {
        if let Some((accepted, _)) = self.next.take() {
            port.hang_up(accepted.key, accepted.socket.as_fd());
        }
    }
}
