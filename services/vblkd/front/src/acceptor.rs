//! A listener on a Unix socket or on TCP, which lets in only those who may connect and says who
//! each client is.
//!
//! The router cannot see other processes or users. So a connection over loopback waits, unread
//! and ungreeted, until the supervisor has found out whose it is.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;
use std::time::Duration;

use ipnet::IpNet;
use rustix::net::{SocketAddrAny, getsockname, sockopt};
use vblk_os::socket;

use crate::listener::Listener;
use crate::warnings::Warnings;
use crate::writers::Client;
use crate::{News, Port};

/// A host that acknowledges nothing for this long loses its connection, and with that its claim.
const SILENCE: Duration = Duration::from_secs(30);
/// Further clients stay in the backlog while the supervisor owes this many answers.
const MAX_QUESTIONS: usize = 16;

/// A connection that the supervisor has been asked about.
struct Question {
    number: u64,
    socket: OwnedFd,
    address: IpAddr,
    answer: Option<Result<Option<u32>, String>>,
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
    pub fn new(
        socket: OwnedFd,
        id: u32,
        protocol: &'static str,
        allow: Option<Vec<IpNet>>,
        port: &dyn Port,
    ) -> io::Result<Self> {
        Ok(Self {
            listener: Listener::new(socket, id, port)?,
            protocol,
            allow,
            questions: Vec::new(),
        })
    }

    pub fn is_tcp(&self) -> bool {
        self.allow.is_some()
    }

    pub fn event(&mut self) {
        self.listener.event();
    }

    pub fn awake(&mut self) {
        self.listener.awake();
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
    pub fn accept(
        &mut self,
        warnings: &mut Warnings,
        port: &mut dyn Port,
    ) -> io::Result<Option<(OwnedFd, Client)>> {
        if let Some(at) = self.questions.iter().position(|it| it.answer.is_some()) {
            let Question { socket, address, answer, .. } = self.questions.remove(at);
            // After a reset, the answer could be about a later connection from the same port.
            if socket::is_reset(&socket) {
                return Ok(None);
            }
            let process = answer.transpose().map_err(io::Error::other)?.flatten();
            return Ok(Some((socket, Client::Tcp { address, process, host: None })));
        }
        let Some((socket, peer)) = self.listener.accept(warnings) else { return Ok(None) };
        let Some(allow) = &self.allow else {
            let client = Client::of(&socket, self.protocol);
            return Ok(Some((socket, client)));
        };
        let peer = internet_address(peer)?;
        let address = peer.ip().to_canonical();
        if !is_allowed(allow, address) {
            return Err(io::Error::other(format!("{address} is not in the disk's `allow`")));
        }
        sockopt::set_tcp_nodelay(&socket, true)?;
        // The kernel closes a dead process's sockets, and one that is only stopped should keep them.
        if !address.is_loopback() {
            socket::expire_when_silent(&socket, SILENCE)?;
        } else if let Some(number) =
            port.identify(internet_address(Some(getsockname(&socket)?))?, peer)
        {
            self.questions.push(Question { number, socket, address, answer: None });
            return Ok(None);
        }
        Ok(Some((socket, Client::Tcp { address, process: None, host: None })))
    }

    pub fn close(&mut self, port: &dyn Port) {
        self.questions.clear();
        self.listener.close(port);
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
