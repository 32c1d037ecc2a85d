//! Takes new connections to a Unix socket or a TCP port, lets in only those who may connect, and
//! says who each client is.
//!
//! The router cannot see other processes or users. So a connection over loopback waits, unread
//! and ungreeted, until the supervisor has found out whose it is.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use ipnet::IpNet;
use rustix::net::{SocketAddrAny, getpeername, getsockname, sockopt};
use vblk_os::socket;

use crate::listener::Listener;
use crate::writers::Client;
use crate::{Accepted, Key, News, Port};

/// A host that acknowledges nothing for this long loses its connection, and with that its claim.
const SILENCE: Duration = Duration::from_secs(30);
/// Further clients wait while the supervisor owes this many answers.
const MAX_QUESTIONS: usize = 16;

/// A connection that the supervisor has been asked about.
struct Question {
    number: u64,
    key: Key,
    socket: OwnedFd,
    address: IpAddr,
    answer: Option<Result<Option<u32>, String>>,
}

enum Identity {
    Known(Client),
    /// The supervisor has been asked, by the question with this number.
    Asked(u64, IpAddr),
}

pub struct Acceptor {
    listener: Listener,
    protocol: &'static str,
    allow: Option<Vec<IpNet>>,
    questions: Vec<Question>,
}

impl Acceptor {
    /// `allow` is `None` for a Unix listener. For a TCP one it lists the addresses that may
    /// connect, and an empty list stands for loopback.
    pub fn open(protocol: &'static str, allow: Option<Vec<IpNet>>) -> Self {
        Self { listener: Listener::default(), protocol, allow, questions: Vec::new() }
    }

    pub fn is_tcp(&self) -> bool {
        self.allow.is_some()
    }

    pub fn event(&mut self) {
        self.listener.event();
    }

    pub fn hear(&mut self, news: &News) {
        match news {
            News::Changed(_, _, allow) => self.allow.iter_mut().for_each(|it| it.clone_from(allow)),
            News::Identified(number, answer) => {
                if let Some(question) = self.questions.iter_mut().find(|it| it.number == *number) {
                    question.answer = Some(answer.clone());
                }
            }
            _ => {}
        }
    }

    #[inline]
    pub fn is_ready(&self) -> bool {
        (self.listener.is_ready() && self.questions.len() < MAX_QUESTIONS)
            || self.questions.iter().any(|it| it.answer.is_some())
    }

    /// Follows [`Self::is_ready`]. An error says why a client was refused.
    pub fn next(&mut self, port: &mut dyn Port) -> io::Result<Option<Accepted>> {
        let answered = self.questions.iter().position(|it| it.answer.is_some());
        let (key, socket, identity) = if let Some(at) = answered {
            let Question { key, socket, address, answer, .. } = self.questions.remove(at);
            // After a reset, the answer could be about a later connection from the same port.
            if socket::is_reset(&socket) {
                port.hang_up(key, socket.as_fd());
                return Ok(None);
            }
            let process = answer.unwrap_or(Ok(None)).map_err(io::Error::other);
            let client = process.map(|process| Client::Tcp { address, process, host: None });
            (key, socket, client.map(Identity::Known))
        } else {
            let Some((key, socket)) = self.listener.accept(port) else { return Ok(None) };
            let identity = self.identify(&socket, port);
            (key, socket, identity)
        };
        match identity.inspect_err(|_| port.hang_up(key, socket.as_fd()))? {
            Identity::Known(client) => {
                port.introduce(key, &client);
                Ok(Some(Accepted { key, socket, client }))
            }
            Identity::Asked(number, address) => {
                self.questions.push(Question { number, key, socket, address, answer: None });
                Ok(None)
            }
        }
    }

    /// Fails if the client may not connect.
    fn identify(&self, socket: &OwnedFd, port: &mut dyn Port) -> io::Result<Identity> {
        let Some(allow) = &self.allow else {
            return Ok(Identity::Known(Client::of(socket, self.protocol)));
        };
        let peer = internet_address(getpeername(socket)?)?;
        let address = peer.ip().to_canonical();
        if !is_allowed(allow, address) {
            return Err(io::Error::other(format!("{address} is not in the disk's `allow`")));
        }
        sockopt::set_tcp_nodelay(socket, true)?;
        // The kernel closes a dead process's sockets, and one that is only stopped should keep them.
        if !address.is_loopback() {
            socket::expire_when_silent(socket, SILENCE)?;
        } else if let Some(number) =
            port.identify(internet_address(Some(getsockname(socket)?))?, peer)
        {
            return Ok(Identity::Asked(number, address));
        }
        Ok(Identity::Known(Client::Tcp { address, process: None, host: None }))
    }

    /// Hangs up on the clients that have yet to be let in.
    pub fn close(&mut self, port: &dyn Port) {
        for question in self.questions.drain(..) {
            port.hang_up(question.key, question.socket.as_fd());
        }
    }
}

fn internet_address(address: Option<SocketAddrAny>) -> io::Result<SocketAddr> {
    Ok(address.and_then(|it| it.try_into().ok()).ok_or(io::ErrorKind::AddrNotAvailable)?)
}

fn is_allowed(allow: &[IpNet], address: IpAddr) -> bool {
    // An IPv6 listener sees an IPv4 client as ::ffff:a.b.c.d, and the list may use either form.
    let plain = address.to_canonical();
    let mapped = match plain {
        IpAddr::V4(address) => address.to_ipv6_mapped().into(),
        IpAddr::V6(_) => plain,
    };
    let names =
        |net: &IpNet| net.contains(&plain) || (net.prefix_len() >= 96 && net.contains(&mapped));
    if allow.is_empty() { plain.is_loopback() } else { allow.iter().any(names) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn allows(list: &[&str], address: &str) -> bool {
        let list: Vec<IpNet> = list.iter().map(|net| net.parse().unwrap()).collect();
        is_allowed(&list, address.parse().unwrap())
    }

    #[test]
    fn ipv4_clients_match_in_plain_and_mapped_form() {
        assert!(allows(&["192.0.2.0/24"], "::ffff:192.0.2.7"));
        assert!(allows(&["::ffff:192.0.2.0/120"], "192.0.2.7"));
        assert!(!allows(&["192.0.2.0/24"], "::ffff:198.51.100.7"));
        assert!(!allows(&["::/0"], "::ffff:192.0.2.7"));
    }

    #[test]
    fn empty_list_allows_only_loopback() {
        assert!(allows(&[], "::1") && allows(&[], "::ffff:127.0.0.1"));
        assert!(!allows(&[], "192.0.2.7"));
    }
}
