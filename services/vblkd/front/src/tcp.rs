//! Who may connect over TCP, and how such a connection is set up.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;

use ipnet::IpNet;
use rustix::net::{SocketAddrAny, sockopt};

/// An empty `allow` stands for loopback.
pub fn admit(socket: &OwnedFd, peer: Option<SocketAddrAny>, allow: &[IpNet]) -> io::Result<()> {
    let peer = peer.and_then(|peer| SocketAddr::try_from(peer).ok());
    let address = peer.ok_or(io::ErrorKind::AddrNotAvailable)?.ip();
    if !is_allowed(allow, address) {
        return Err(io::Error::other(format!("{address} is not in the disk's `allow`")));
    }
    sockopt::set_tcp_nodelay(socket, true)?;
    // Without it, a host that vanished would keep its connection for ever.
    Ok(sockopt::set_socket_keepalive(socket, true)?)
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
