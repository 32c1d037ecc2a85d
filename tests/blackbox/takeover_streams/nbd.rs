//! A pipelining NBD client, with simple replies.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;

use vblk_testkit::Nbd;

use super::load::{Pipeline, Socket};

pub struct Client {
    socket: Socket,
    /// By cookie: how much data the reply has.
    owed: BTreeMap<u16, usize>,
}

impl Client {
    pub fn new(socket: OwnedFd) -> Self {
        let mut socket = Socket::new(socket);
        assert_eq!(socket.take(18)[..16], *b"NBDMAGICIHAVEOPT");
        // Fixed newstyle without padding, and NBD_OPT_EXPORT_NAME with no name.
        socket.put(b"\0\0\0\x03IHAVEOPT\0\0\0\x01\0\0\0\0".into());
        socket.take(10);
        Self { socket, owed: BTreeMap::new() }
    }

    fn send(&mut self, command: u16, id: u16, offset: usize, len: usize, data: &[u8]) {
        self.owed.insert(id, len - data.len());
        let request: [&[u8]; 6] = [
            b"\x25\x60\x95\x13\0\0",
            &command.to_be_bytes(),
            &u64::from(id).to_be_bytes(),
            &(offset as u64).to_be_bytes(),
            &u32::try_from(len).unwrap().to_be_bytes(),
            data,
        ];
        self.socket.put(request.concat());
    }
}

impl Pipeline for Client {
    fn read(&mut self, id: u16, offset: usize, len: usize) {
        self.send(Nbd::READ, id, offset, len, &[]);
    }

    fn write(&mut self, id: u16, offset: usize, data: &[u8]) {
        self.send(Nbd::WRITE, id, offset, data.len(), data);
    }

    fn next_reply(&mut self) -> (u16, Vec<u8>) {
        let header = self.socket.take(16);
        assert_eq!(header[..14], *b"\x67\x44\x66\x98\0\0\0\0\0\0\0\0\0\0");
        let id = u16::from_be_bytes([header[14], header[15]]);
        let len = self.owed.remove(&id).expect("a reply that is not owed");
        (id, self.socket.take(len))
    }
}
