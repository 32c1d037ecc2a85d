//! A minimal blocking NBD client, so that tests need no tool: fixed newstyle negotiation, simple
//! replies, one request at a time. It checks no request, so a test can send bad ones.
//!
//! An error reply becomes the `io::Error` of that number, which NBD shares with Linux.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;

use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

use crate::DEADLINE;
use crate::forks::ForkGuard;

const OPTION_GO: u32 = 7;
const REPLY_ACK: u32 = 1;
const REPLY_INFO: u32 = 3;
const REQUEST_MAGIC: u32 = 0x2560_9513;
const SIMPLE_REPLY_MAGIC: u32 = 0x6744_6698;

trait Stream: Read + Write + Send {}
impl<T: Read + Write + Send> Stream for T {}

pub struct Nbd {
    stream: Box<dyn Stream>,
    size: usize,
    flags: u16,
    cookie: u64,
    _forks: ForkGuard,
}

impl Nbd {
    pub const READ: u16 = 0;
    pub const WRITE: u16 = 1;
    pub const FLUSH: u16 = 3;
    pub const TRIM: u16 = 4;
    pub const WRITE_ZEROES: u16 = 6;
    /// Command flags.
    pub const FUA: u16 = 1;
    pub const NO_HOLE: u16 = 2;

    pub fn connect(socket: &Path, export: &str) -> io::Result<Self> {
        let forks = ForkGuard::default();
        let stream = UnixStream::connect(socket)?;
        stream.set_read_timeout(Some(DEADLINE))?;
        stream.set_write_timeout(Some(DEADLINE))?;
        Self::negotiate(Box::new(stream), forks, export)
    }

    /// `from` is the local address that the server sees.
    pub fn connect_tcp(from: Ipv4Addr, to: SocketAddr, export: &str) -> io::Result<Self> {
        let forks = ForkGuard::default();
        let socket = bound_socket(from)?;
        net::connect(&socket, &to)?;
        let stream = TcpStream::from(socket);
        stream.set_read_timeout(Some(DEADLINE))?;
        stream.set_write_timeout(Some(DEADLINE))?;
        stream.set_nodelay(true)?;
        Self::negotiate(Box::new(stream), forks, export)
    }

    fn negotiate(stream: Box<dyn Stream>, forks: ForkGuard, export: &str) -> io::Result<Self> {
        let mut nbd = Self { stream, size: 0, flags: 0, cookie: 0, _forks: forks };
        assert_eq!(&nbd.take::<18>()?[..16], b"NBDMAGICIHAVEOPT");
        let name_len = u32::try_from(export.len()).unwrap();
        let hello: [&[u8]; 7] = [
            &1u32.to_be_bytes(), // fixed newstyle
            b"IHAVEOPT",
            &OPTION_GO.to_be_bytes(),
            &(name_len + 6).to_be_bytes(),
            &name_len.to_be_bytes(),
            export.as_bytes(),
            &0u16.to_be_bytes(), // no further information wanted
        ];
        nbd.send_raw(&hello.concat())?;
        loop {
            let _magic_and_option = nbd.take::<12>()?;
            let kind = u32::from_be_bytes(nbd.take()?);
            let len = u32::from_be_bytes(nbd.take()?);
            match (kind, &nbd.receive_raw(len as usize)?[..]) {
                (REPLY_ACK, _) => return Ok(nbd),
                (REPLY_INFO, &[0, 0, ref size @ .., high, low]) => {
                    nbd.size = u64::from_be_bytes(size.try_into().unwrap()).try_into().unwrap();
                    nbd.flags = u16::from_be_bytes([high, low]);
                }
                (REPLY_INFO, _) => {}
                (_, text) => {
                    let text = String::from_utf8_lossy(text);
                    return Err(io::Error::other(format!("refused with {kind:#x}: {text}")));
                }
            }
        }
    }

    pub fn size(&self) -> usize {
        self.size
    }

    pub fn is_read_only(&self) -> bool {
        self.flags & 2 != 0
    }

    pub fn read(&mut self, offset: usize, len: usize) -> io::Result<Vec<u8>> {
        self.request(Self::READ, 0, offset, len, &[])
    }

    /// The whole export.
    pub fn read_all(&mut self) -> io::Result<Vec<u8>> {
        let mut image = Vec::with_capacity(self.size);
        while image.len() < self.size {
            image.extend(self.read(image.len(), crate::MIB.min(self.size - image.len()))?);
        }
        Ok(image)
    }

    pub fn write(&mut self, offset: usize, data: &[u8]) -> io::Result<()> {
        self.request(Self::WRITE, 0, offset, data.len(), data).map(drop)
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.request(Self::FLUSH, 0, 0, 0, &[]).map(drop)
    }

    pub fn trim(&mut self, offset: usize, len: usize) -> io::Result<()> {
        self.request(Self::TRIM, 0, offset, len, &[]).map(drop)
    }

    pub fn zero(&mut self, offset: usize, len: usize, unmap: bool) -> io::Result<()> {
        let flags = if unmap { 0 } else { Self::NO_HOLE };
        self.request(Self::WRITE_ZEROES, flags, offset, len, &[]).map(drop)
    }

    /// Sends any one request and waits for its reply, which has data only for a read.
    pub fn request(
        &mut self,
        command: u16,
        flags: u16,
        offset: usize,
        len: usize,
        payload: &[u8],
    ) -> io::Result<Vec<u8>> {
        self.send(command, flags, offset, len, payload)?;
        self.reply(if command == Self::READ { len } else { 0 })
    }

    /// Sends a request, whose [`Nbd::reply`] must be taken before the next.
    pub fn send(
        &mut self,
        command: u16,
        flags: u16,
        offset: usize,
        len: usize,
        payload: &[u8],
    ) -> io::Result<()> {
        self.cookie += 1;
        let request: [&[u8]; 7] = [
            &REQUEST_MAGIC.to_be_bytes(),
            &flags.to_be_bytes(),
            &command.to_be_bytes(),
            &self.cookie.to_be_bytes(),
            &(offset as u64).to_be_bytes(),
            &u32::try_from(len).unwrap().to_be_bytes(),
            payload,
        ];
        self.send_raw(&request.concat())
    }

    /// `len` bytes of data follow a reply that reports success.
    pub fn reply(&mut self, len: usize) -> io::Result<Vec<u8>> {
        assert_eq!(u32::from_be_bytes(self.take()?), SIMPLE_REPLY_MAGIC);
        let error = i32::from_be_bytes(self.take()?);
        assert_eq!(u64::from_be_bytes(self.take()?), self.cookie);
        match error {
            0 => self.receive_raw(len),
            _ => Err(io::Error::from_raw_os_error(error)),
        }
    }

    pub fn send_raw(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.stream.write_all(bytes)
    }

    /// Exactly `len` bytes; `UnexpectedEof` or `ConnectionReset` if the server hangs up.
    pub fn receive_raw(&mut self, len: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; len];
        match self.stream.read_exact(&mut bytes) {
            // A test that expects an error must not be satisfied by a hang.
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                panic!("gave up waiting for the NBD server")
            }
            result => result.map(|()| bytes),
        }
    }

    fn take<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        Ok(self.receive_raw(N)?.try_into().unwrap())
    }
}

/// A loopback address for a server to listen on. The kernel gives its port to nobody else for as
/// long as the handle is kept.
pub fn reserve_port() -> (SocketAddr, OwnedFd) {
    let socket = bound_socket(Ipv4Addr::LOCALHOST).unwrap();
    net::sockopt::set_socket_reuseaddr(&socket, true).unwrap();
    (net::getsockname(&socket).unwrap().try_into().unwrap(), socket)
}

fn bound_socket(address: Ipv4Addr) -> io::Result<OwnedFd> {
    let socket =
        net::socket_with(AddressFamily::INET, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    net::bind(&socket, &SocketAddr::from((address, 0)))?;
    Ok(socket)
}
