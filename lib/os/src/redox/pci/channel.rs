//! pcid's protocol: a request is one write, and a reply is a length and a body. Both are bincode 1,
//! which here comes to a 32-bit variant number and then the fields, little-endian and unpadded.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::OnceLock;

use super::super::{open, process};

const CONFIG: u32 = 1;
const ENABLE_FEATURE: u32 = 4;
const FEATURE_INFO: u32 = 5;
const READ_CONFIG: u32 = 7;
const WRITE_CONFIG: u32 = 8;

const REPLY_CONFIG: u32 = 1;
const REPLY_FEATURE_ENABLED: u32 = 4;
const REPLY_FEATURE_INFO: u32 = 7;
const REPLY_READ_CONFIG: u32 = 9;
const REPLY_WRITE_CONFIG: u32 = 10;

const MSI_X: [u8; 4] = 1u32.to_le_bytes();
const MAX_REPLY: u64 = 4096;

struct Reply(io::Cursor<Vec<u8>>);

impl Reply {
    fn take<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.0.read_exact(&mut bytes).map(|()| bytes)
    }

    fn u32(&mut self) -> io::Result<u32> {
        self.take().map(u32::from_le_bytes)
    }
}

pub struct Channel(File);

/// The channel that pcid-spawner started us with.
pub fn assigned() -> Option<&'static Channel> {
    static CHANNEL: OnceLock<Option<Channel>> = OnceLock::new();
    CHANNEL.get_or_init(|| process::inherited("PCID_CLIENT_CHANNEL").map(Channel)).as_ref()
}

impl Channel {
    /// Fails with `WouldBlock` if another driver has it.
    pub fn open(address: &str) -> io::Result<Self> {
        if let Some(channel) = assigned().filter(|it| it.function().is_ok_and(|it| it.0 == address))
        {
            return channel.0.try_clone().map(Self);
        }
        let path = format!("/scheme/pci/{}/channel", address.replace(':', "--"));
        match open(&path, libredox::flag::O_RDWR) {
            Err(error) if error.raw_os_error() == Some(libc::ENOLCK) => {
                Err(ErrorKind::WouldBlock.into())
            }
            Err(error) => Err(io::Error::other(format!("{path} cannot be opened: {error}"))),
            Ok(channel) => Ok(Self(channel.into())),
        }
    }

    fn call(&self, request: u32, fields: &[&[u8]], expected: u32) -> io::Result<Reply> {
        (&self.0).write_all(&[&request.to_le_bytes()[..], &fields.concat()].concat())?;
        let mut len = [0; 8];
        (&self.0).read_exact(&mut len)?;
        let mut body = vec![0; u64::from_le_bytes(len).min(MAX_REPLY).try_into().unwrap_or(0)];
        (&self.0).read_exact(&mut body)?;
        let mut reply = Reply(io::Cursor::new(body));
        match reply.u32()? {
            kind if kind == expected => Ok(reply),
            _ => Err(io::Error::other(format!("pcid refused request {request}"))),
        }
    }

    /// The device's address, and the size of BAR 0.
    pub fn function(&self) -> io::Result<(String, u64)> {
        let mut reply = self.call(CONFIG, &[], REPLY_CONFIG)?;
        let (segment, [bus, slot, function]) = (u16::from_le_bytes(reply.take()?), reply.take()?);
        // Its kind, then its address and its size in 32 or 64 bits each.
        let size = match reply.u32()? {
            1 => reply.take::<4>().and(reply.u32())?.into(),
            2 => u64::from_le_bytes(reply.take::<8>().and(reply.take())?),
            _ => 0,
        };
        Ok((format!("{segment:04x}:{bus:02x}:{slot:02x}.{function}"), size))
    }

    /// The MSI-X table's BAR, its offset there, and its number of vectors.
    pub fn vector_table(&self) -> io::Result<(u8, u32, u16)> {
        let mut reply = self.call(FEATURE_INFO, &[&MSI_X], REPLY_FEATURE_INFO)?;
        let (_feature, _kind, [bar], offset) =
            (reply.u32()?, reply.u32()?, reply.take()?, reply.u32()?);
        Ok((bar, offset, u16::from_le_bytes(reply.take()?)))
    }

    pub fn enable_msi_x(&self) -> io::Result<()> {
        self.call(ENABLE_FEATURE, &[&MSI_X], REPLY_FEATURE_ENABLED).map(drop)
    }

    pub fn read_config(&self, offset: u16) -> io::Result<u32> {
        self.call(READ_CONFIG, &[&offset.to_le_bytes()], REPLY_READ_CONFIG)?.u32()
    }

    pub fn write_config(&self, offset: u16, value: u32) -> io::Result<()> {
        let fields = [&offset.to_le_bytes()[..], &value.to_le_bytes()];
        self.call(WRITE_CONFIG, &fields, REPLY_WRITE_CONFIG).map(drop)
    }
}

/// The offset at which the channel maps a BAR, uncached.
pub fn bar_offset(bar: u8) -> u64 {
    u64::from(bar) << 61 | 1 << 59
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
