//! Who is at the other end of a socket, and whether they are still there.

#![allow(unsafe_code)]

#[cfg_attr(target_os = "linux", path = "socket/linux.rs")]
#[cfg_attr(target_os = "redox", path = "socket/redox.rs")]
mod peer;

use std::io;
use std::os::fd::AsFd;

pub use peer::{
    expire_when_silent, has_ended, has_hung_up, is_readable, is_reset, limit_retransmission,
    local_peer, peer_process, process_name, process_start, watch_process,
};

/// The other end of a TCP connection that stays on this machine.
#[derive(Clone, Debug)]
pub struct LocalPeer {
    /// Who made the socket. The kernel's own sockets are root's.
    pub user: u32,
    pub is_own_user: bool,
    /// The socket is known to have been made outside our control group.
    pub is_in_other_cgroup: bool,
    /// The processes that were seen to have a handle of it.
    pub holders: Vec<u32>,
    /// The process that stands for them, and for their program's other connections.
    pub program: Option<u32>,
}

pub fn set_nonblocking(handle: impl AsFd) -> io::Result<()> {
    let flags = rustix::fs::fcntl_getfl(&handle)? | rustix::fs::OFlags::NONBLOCK;
    Ok(rustix::fs::fcntl_setfl(handle, flags)?)
}
