//! What Linux knows about the other end of a socket.

use std::fs;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, sockopt};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::LocalPeer;

fn is_ready(handle: impl AsFd, flags: PollFlags) -> bool {
    let mut waits = [PollFd::new(&handle, flags)];
    poll(&mut waits, Some(&Timespec::default())).is_ok_and(|count| count > 0)
}

/// Whether there is something to read, without waiting and without taking it.
pub fn is_readable(handle: impl AsFd) -> bool {
    is_ready(handle, PollFlags::IN)
}

/// Whether the peer has stopped sending. What it sent before that may still be unread.
pub fn has_hung_up(socket: impl AsFd) -> bool {
    is_ready(socket, PollFlags::RDHUP)
}

/// Whether a TCP connection is over, so that its peer's port may be another socket's by now.
pub fn is_reset(socket: impl AsFd) -> bool {
    is_ready(socket, PollFlags::empty())
}

/// Has the kernel end a TCP connection whose peer acknowledges nothing for `limit`.
pub fn expire_when_silent(socket: impl AsFd, limit: Duration) -> io::Result<()> {
    sockopt::set_socket_keepalive(&socket, true)?;
    sockopt::set_tcp_keepidle(&socket, limit / 3)?;
    sockopt::set_tcp_keepintvl(&socket, limit / 6)?;
    limit_retransmission(socket, limit)
}

/// Has the kernel end a TCP connection, and drop all that it has not delivered, once data has gone
/// unacknowledged for `limit`.
pub fn limit_retransmission(socket: impl AsFd, limit: Duration) -> io::Result<()> {
    let millis = limit.as_millis().try_into().unwrap_or(i32::MAX).cast_unsigned();
    Ok(sockopt::set_tcp_user_timeout(&socket, millis)?)
}

/// The process that connected to a Unix socket, unless it is outside our PID namespace.
pub fn peer_process(socket: impl AsFd) -> Option<u32> {
    // rustix's type for this cannot hold the zero that stands for such a process.
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut len = libc::socklen_t::try_from(size_of_val(&peer)).ok()?;
    let (socket, into) = (socket.as_fd().as_raw_fd(), (&raw mut peer).cast());
    // SAFETY: the kernel writes at most `len` bytes to `peer`, for which any bytes are valid.
    unsafe { libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERCRED, into, &raw mut len) };
    peer.pid.try_into().ok().filter(|pid| *pid != 0)
}

/// A handle for [`has_ended`]. Fails with `NotFound` if the process has ended already.
pub fn watch_process(pid: u32) -> io::Result<OwnedFd> {
    let pid = pid.try_into().ok().and_then(Pid::from_raw).ok_or(ErrorKind::InvalidInput)?;
    match pidfd_open(pid, PidfdFlags::empty()) {
        Err(rustix::io::Errno::SRCH) => Err(ErrorKind::NotFound.into()),
        other => Ok(other?),
    }
}

pub fn has_ended(process: impl AsFd) -> bool {
    is_readable(process)
}

pub fn process_name(pid: u32) -> Option<String> {
    let name = fs::read(format!("/proc/{pid}/comm")).ok()?;
    Some(String::from_utf8_lossy(name.trim_ascii_end()).escape_debug().to_string())
}

/// Finds out who has connected from `peer` to `here`, both of which are on this machine. This
/// reads the handles of all processes, so it is slow on a large host.
pub fn local_peer(here: SocketAddr, peer: SocketAddr) -> io::Result<LocalPeer> {
    let [here, peer] = [here, peer].map(|it| SocketAddr::new(it.ip().to_canonical(), it.port()));
    // A kernel may be built without sock_diag.
    let theirs = ask_kernel(peer, here).or_else(|_| search_tables(peer, here))?;
    // A socket that has been closed has no inode, and shows as root's.
    if theirs.inode == 0 {
        return Err(io::Error::new(ErrorKind::NotFound, "it has closed its socket"));
    }
    let our_cgroup = ask_kernel(here, peer).ok().and_then(|ours| ours.cgroup);
    let holders = holders_of(theirs.inode);
    let first = holders.iter().find(|pid| parent_of(**pid).is_none_or(|it| !holders.contains(&it)));
    Ok(LocalPeer {
        user: theirs.user,
        is_own_user: theirs.user == rustix::process::geteuid().as_raw(),
        is_in_other_cgroup: our_cgroup.zip(theirs.cgroup).is_some_and(|(ours, its)| ours != its),
        program: first.copied().map(first_of_its_program),
        holders,
    })
}

/// A TCP socket, as the kernel lists it.
struct Listed {
    user: u32,
    inode: u64,
    cgroup: Option<u64>,
}

/// `inet_diag_sockid`, in `linux/inet_diag.h`. Ports and addresses are in network order.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct SocketId {
    ports: [[u8; 2]; 2],
    addresses: [[u8; 16]; 2],
    interface: u32,
    cookie: [u32; 2],
}

/// `nlmsghdr`
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    len: u32,
    kind: u16,
    flags: u16,
    sequence_and_port: [u32; 2],
}

/// That, and `inet_diag_req_v2`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Question {
    header: Header,
    family: u8,
    protocol: u8,
    extensions: [u8; 2],
    states: u32,
    id: SocketId,
}
const _: () = assert!(size_of::<Question>() == 72);

/// That, and `inet_diag_msg`. Attributes follow.
#[derive(FromBytes)]
#[repr(C)]
struct Reply {
    header: Header,
    _state: [u8; 4],
    id: SocketId,
    _timer_and_queues: [u32; 3],
    user: u32,
    inode: u32,
}
const _: () = assert!(size_of::<Reply>() == 88);

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const NLM_F_REQUEST: u16 = 1;
const INET_DIAG_CGROUP_ID: u16 = 21;
const TCP: u8 = 6;

/// Asks sock_diag for the socket at `local` that is connected to `remote`.
fn ask_kernel(local: SocketAddr, remote: SocketAddr) -> io::Result<Listed> {
    let mut question = Question::new_zeroed();
    question.header.len = size_of::<Question>().try_into().map_err(io::Error::other)?;
    question.header.kind = SOCK_DIAG_BY_FAMILY;
    question.header.flags = NLM_F_REQUEST;
    let family = if local.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
    question.family = family.try_into().map_err(io::Error::other)?;
    question.protocol = TCP;
    question.states = !0;
    question.id.cookie = [!0; 2];
    for (end, at) in [local, remote].into_iter().enumerate() {
        question.id.ports[end] = at.port().to_be_bytes();
        match at.ip() {
            IpAddr::V4(ip) => question.id.addresses[end][..4].copy_from_slice(&ip.octets()),
            IpAddr::V6(ip) => question.id.addresses[end] = ip.octets(),
        }
    }
    let (kind, protocol) = (SocketType::DGRAM, Some(net::netlink::SOCK_DIAG));
    let socket = net::socket_with(AddressFamily::NETLINK, kind, SocketFlags::CLOEXEC, protocol)?;
    net::send(&socket, question.as_bytes(), SendFlags::empty())?;
    let mut bytes = [0; 1024];
    let (len, _) = net::recv(&socket, &mut bytes, RecvFlags::DONTWAIT)?;
    // Without such a connection, the kernel answers with whatever listens on that port.
    let (reply, mut attributes) = Reply::read_from_prefix(&bytes[..len])
        .ok()
        .filter(|(it, _)| it.header.kind == SOCK_DIAG_BY_FAMILY && it.id.ports == question.id.ports)
        .ok_or(ErrorKind::NotFound)?;
    let mut cgroup = None;
    while let Ok(([len @ (4..), kind], value)) = <[u16; 2]>::read_from_prefix(attributes) {
        if kind == INET_DIAG_CGROUP_ID {
            cgroup = u64::read_from_prefix(value).ok().map(|(id, _)| id);
        }
        attributes = attributes.get(usize::from(len).next_multiple_of(4)..).unwrap_or_default();
    }
    Ok(Listed { user: reply.user, inode: reply.inode.into(), cgroup })
}

/// Looks for the same in `/proc/net`. A line can be missed while other sockets come and go.
fn search_tables(local: SocketAddr, remote: SocketAddr) -> io::Result<Listed> {
    let find = |table| {
        fs::read_to_string(table).ok()?.lines().find_map(|line| {
            let fields: Vec<_> = line.split_whitespace().collect();
            let [_, from, to, _, _, _, _, user, _, inode, ..] = fields[..] else { return None };
            let listed =
                Listed { user: user.parse().ok()?, inode: inode.parse().ok()?, cgroup: None };
            (parse_address(from)? == local && parse_address(to)? == remote).then_some(listed)
        })
    };
    let found = ["/proc/net/tcp", "/proc/net/tcp6"].repeat(3).into_iter().find_map(find);
    found.ok_or_else(|| io::Error::new(ErrorKind::NotFound, "its socket is not listed"))
}

/// `0100007F:1F90`: the address is printed as words of the host's byte order.
fn parse_address(text: &str) -> Option<SocketAddr> {
    let (words, port) = text.split_once(':')?;
    let mut bytes = Vec::new();
    for at in (0..words.len()).step_by(8) {
        bytes.extend(u32::from_str_radix(words.get(at..at + 8)?, 16).ok()?.to_ne_bytes());
    }
    let ip = match <[u8; 4]>::try_from(&bytes[..]) {
        Ok(octets) => IpAddr::from(octets),
        Err(_) => IpAddr::from(<[u8; 16]>::try_from(&bytes[..]).ok()?),
    };
    Some(SocketAddr::new(ip.to_canonical(), u16::from_str_radix(port, 16).ok()?))
}

/// The processes that have a handle of this socket, among those that we may look into.
fn holders_of(inode: u64) -> Vec<u32> {
    let name = format!("socket:[{inode}]");
    let entries = |folder: &str| fs::read_dir(folder).into_iter().flatten().flatten();
    let holds = |pid: &u32| {
        entries(&format!("/proc/{pid}/fd"))
            .any(|handle| fs::read_link(handle.path()).is_ok_and(|it| it.as_os_str() == &*name))
    };
    entries("/proc").filter_map(|it| it.file_name().to_str()?.parse().ok()).filter(holds).collect()
}

/// When a process started, in ticks since the machine did.
pub fn process_start(pid: u32) -> Option<u64> {
    stat_field(pid, 22)
}

fn parent_of(pid: u32) -> Option<u32> {
    stat_field(pid, 4)
}

/// `number` is as in proc_pid_stat(5).
fn stat_field<T: std::str::FromStr>(pid: u32, number: usize) -> Option<T> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    // The second field is its name, which may hold any byte.
    let fields = stat.rsplit(|byte| *byte == b')').next()?;
    str::from_utf8(fields).ok()?.split_whitespace().nth(number - 3)?.parse().ok()
}

/// A proxy that forks for each connection still relays one client, so a process that runs its
/// parent's executable counts as that parent.
fn first_of_its_program(pid: u32) -> u32 {
    let program =
        |pid: u32| fs::metadata(format!("/proc/{pid}/exe")).ok().map(|it| (it.dev(), it.ino()));
    let its = program(pid);
    let ancestors = std::iter::successors(Some(pid), |pid| parent_of(*pid)).take(64);
    ancestors.take_while(|it| its.is_some() && program(*it) == its).last().unwrap_or(pid)
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn both_sources_name_the_peers_socket_until_it_is_closed() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let here = listener.local_addr().unwrap();
        let client = TcpStream::connect(here).unwrap();
        let (_server, peer) = listener.accept().unwrap();
        let stat = rustix::fs::fstat(&client).unwrap();
        for listed in [ask_kernel(peer, here), search_tables(peer, here)].map(Result::unwrap) {
            assert_eq!((listed.user, listed.inode), (stat.st_uid, stat.st_ino));
        }
        let found = local_peer(here, peer).unwrap();
        assert!(found.is_own_user && !found.is_in_other_cgroup);
        assert_eq!(found.program, Some(std::process::id()));
        drop(client);
        assert_eq!(local_peer(here, peer).unwrap_err().kind(), ErrorKind::NotFound);
    }
}
