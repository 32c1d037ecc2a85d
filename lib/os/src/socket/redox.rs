//! Redox tells nothing about the other end of a socket. `linux.rs` says what each of these is for.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use super::LocalPeer;

pub fn is_readable(_handle: impl AsFd) -> bool {
    false
}

pub fn has_hung_up(_socket: impl AsFd) -> bool {
    false
}

pub fn is_reset(_socket: impl AsFd) -> bool {
    false
}

pub fn expire_when_silent(socket: impl AsFd, _limit: Duration) -> io::Result<()> {
    Ok(rustix::net::sockopt::set_socket_keepalive(socket, true)?)
}

pub fn limit_retransmission(_socket: impl AsFd, _limit: Duration) -> io::Result<()> {
    Ok(())
}

pub fn peer_process(_socket: impl AsFd) -> Option<u32> {
    None
}

pub fn watch_process(_pid: u32) -> io::Result<OwnedFd> {
    Err(ErrorKind::Unsupported.into())
}

pub fn has_ended(_process: impl AsFd) -> bool {
    false
}

pub fn process_name(_pid: u32) -> Option<String> {
    None
}

pub fn process_start(_pid: u32) -> Option<u64> {
    None
}

pub fn local_peer(_here: SocketAddr, _peer: SocketAddr) -> io::Result<LocalPeer> {
    Err(ErrorKind::Unsupported.into())
}
