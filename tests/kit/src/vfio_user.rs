//! A mock VMM for a vfio-user device. It lays the messages out by itself, from the specification.

use std::fs::File;
use std::io::{IoSlice, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;

use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};

use crate::DEADLINE;
use crate::forks::ForkGuard;

pub const BAR: u32 = 0;
pub const CONFIG: u32 = 7;
/// Where the guest has its RAM.
pub const RAM: u64 = 1 << 32;
const NO_REPLY: u32 = 1 << 4;

pub struct Vmm {
    pub socket: UnixStream,
    pub ram: File,
    /// Reading one waits for an interrupt.
    pub vectors: Vec<OwnedFd>,
    _forks: ForkGuard,
}

fn words(all: &[u32]) -> Vec<u8> {
    all.iter().flat_map(|word| word.to_ne_bytes()).collect()
}

fn access(region: u32, offset: usize, len: usize) -> Vec<u8> {
    [&(offset as u64).to_ne_bytes()[..], &words(&[region, len.try_into().unwrap()])].concat()
}

impl Vmm {
    /// Gives the device `len` bytes of RAM and four vectors, and makes it a bus master.
    pub fn connect(path: &Path, len: usize) -> Self {
        let forks = ForkGuard::default();
        let (socket, ram) = (
            UnixStream::connect(path).unwrap(),
            File::from(memfd_create("ram", MemfdFlags::CLOEXEC).unwrap()),
        );
        socket.set_read_timeout(Some(DEADLINE)).unwrap();
        ram.set_len(len as u64).unwrap();
        let vectors = (0..4).map(|_| eventfd(0, EventfdFlags::CLOEXEC).unwrap()).collect();
        let vmm = Self { socket, ram, vectors, _forks: forks };
        vmm.call(1, &[0, 0, 1, 0], &[]).unwrap();
        vmm.map().unwrap();
        let vectors: Vec<_> = vmm.vectors.iter().map(AsFd::as_fd).collect();
        vmm.call(8, &words(&[20, 0x24, 2, 0, 4]), &vectors).unwrap();
        vmm.write(CONFIG, 4, 6);
        vmm
    }

    fn range(&self) -> Vec<u8> {
        [RAM, self.ram.metadata().unwrap().len()].map(u64::to_ne_bytes).concat()
    }

    pub fn map(&self) -> Result<Vec<u8>, u32> {
        self.call(2, &[words(&[32, 3, 0, 0]), self.range()].concat(), &[self.ram.as_fd()])
    }

    pub fn unmap(&self) -> Result<Vec<u8>, u32> {
        self.call(3, &[words(&[24, 0]), self.range()].concat(), &[])
    }

    pub fn send(&self, command: u16, flags: u32, body: &[u8], handles: &[BorrowedFd]) {
        let size = u32::try_from(16 + body.len()).unwrap();
        let header = [u32::from(command) << 16 | 7, size, flags, 0].map(u32::to_le_bytes);
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(8))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        assert!(handles.is_empty() || control.push(SendAncillaryMessage::ScmRights(handles)));
        let parts = [IoSlice::new(header.as_flattened()), IoSlice::new(body)];
        assert_eq!(
            sendmsg(&self.socket, &parts, &mut control, SendFlags::NOSIGNAL),
            Ok(size as usize)
        );
    }

    /// The body of the next reply, or its error number.
    pub fn reply(&self) -> Result<Vec<u8>, u32> {
        let mut header = [[0; 4]; 4];
        (&self.socket).read_exact(header.as_flattened_mut()).expect("a reply");
        let [id, size, flags, error] = header.map(u32::from_le_bytes);
        assert_eq!((id & 0xffff, flags & 0xf), (7, 1));
        let mut body = vec![0; size as usize - 16];
        (&self.socket).read_exact(&mut body).unwrap();
        if flags & 0x20 == 0 { Ok(body) } else { Err(error) }
    }

    pub fn call(&self, command: u16, body: &[u8], handles: &[BorrowedFd]) -> Result<Vec<u8>, u32> {
        self.send(command, 0, body, handles);
        self.reply()
    }

    pub fn try_to_read(&self, region: u32, offset: usize, len: usize) -> Result<Vec<u8>, u32> {
        self.call(9, &access(region, offset, len), &[]).map(|reply| reply[16..].to_vec())
    }

    pub fn read(&self, region: u32, offset: usize) -> u32 {
        u32::from_le_bytes(self.try_to_read(region, offset, 4).unwrap().try_into().unwrap())
    }

    /// Posted, as QEMU's are.
    pub fn write(&self, region: u32, offset: usize, value: u32) {
        self.send(
            10,
            NO_REPLY,
            &[access(region, offset, 4), value.to_le_bytes().into()].concat(),
            &[],
        );
    }

    /// Sleeps until a vector is raised, and returns how often it has been.
    pub fn interrupts(&self, vector: usize) -> u64 {
        let (mut count, deadline) = ([0; 8], DEADLINE.try_into().unwrap());
        let handle = &mut [PollFd::new(&self.vectors[vector], PollFlags::IN)];
        assert_eq!(poll(handle, Some(&deadline)), Ok(1), "no interrupt came");
        rustix::io::read(&self.vectors[vector], &mut count).unwrap();
        u64::from_ne_bytes(count)
    }
}
