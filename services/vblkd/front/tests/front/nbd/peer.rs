//! A mock NBD client. It spells out the protocol's numbers by itself, from the specification.

use std::io::{ErrorKind, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};

use tempfile::TempDir;
use vblk_front::{Disk, Nbd, Port};

use crate::worker::{self, PATIENCE, Worker};

pub const READ: u16 = 0;
pub const WRITE: u16 = 1;
pub const DISC: u16 = 2;
pub const FLUSH: u16 = 3;
pub const TRIM: u16 = 4;
pub const WRITE_ZEROES: u16 = 6;
pub const BLOCK_STATUS: u16 = 7;
pub const GO: u32 = 7;
pub const STRUCTURED_REPLY: u32 = 8;
pub const SET_META_CONTEXT: u32 = 10;
pub const ACK: u32 = 1;

pub struct Server {
    directory: TempDir,
    pub worker: Worker,
}

impl Server {
    pub fn new(disk: Disk) -> Self {
        let directory = TempDir::new().unwrap();
        let listener = UnixListener::bind(directory.path().join("s")).unwrap();
        let open = move |port: &mut dyn Port| Nbd::new(None, disk.clone(), port);
        let worker = Worker::listen(&worker::medium(), listener.into(), open);
        Self { directory, worker }
    }

    /// A client that has been greeted.
    pub fn greet(&self) -> Client {
        let socket = UnixStream::connect(self.directory.path().join("s")).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket.set_write_timeout(Some(PATIENCE)).unwrap();
        let mut client = Client { socket };
        assert_eq!(client.take(18), b"NBDMAGICIHAVEOPT\0\x03");
        client
    }

    pub fn negotiate(&self) -> Client {
        let mut client = self.greet();
        client.put(&[0, 0, 0, 3]);
        client
    }

    pub fn connect(&self, structured: bool) -> Client {
        let mut client = self.negotiate();
        if structured {
            assert_eq!(client.verdict(STRUCTURED_REPLY, &[]), ACK);
            assert_eq!(client.verdict(SET_META_CONTEXT, &query("base:allocation")), ACK);
        }
        assert_eq!(client.verdict(GO, &export("")), ACK);
        client
    }
}

pub fn string(text: &str) -> Vec<u8> {
    [&u32::try_from(text.len()).unwrap().to_be_bytes(), text.as_bytes()].concat()
}

pub fn export(name: &str) -> Vec<u8> {
    [string(name), vec![0, 0]].concat()
}

pub fn query(context: &str) -> Vec<u8> {
    [string(""), vec![0, 0, 0, 1], string(context)].concat()
}

pub fn option(option: u32, data: &[u8]) -> Vec<u8> {
    let len = u32::try_from(data.len()).unwrap();
    [b"IHAVEOPT", &option.to_be_bytes()[..], &len.to_be_bytes(), data].concat()
}

/// Its cookie is its offset.
pub fn request(command: u16, flags: u16, offset: u64, len: usize) -> Vec<u8> {
    let (offset, len) = (offset.to_be_bytes(), u32::try_from(len).unwrap().to_be_bytes());
    let kind = [flags.to_be_bytes(), command.to_be_bytes()];
    [b"\x25\x60\x95\x13", kind.as_flattened(), &offset, &offset, &len].concat()
}

pub fn write(offset: u64, data: &[u8]) -> Vec<u8> {
    [&request(WRITE, 0, offset, data.len()), data].concat()
}

fn number(bytes: &[u8]) -> u32 {
    bytes.iter().fold(0, |value, &byte| value << 8 | u32::from(byte))
}

#[derive(Debug)]
pub struct Reply {
    pub cookie: u64,
    pub error: u32,
    /// What was read, the extents, or an error's message.
    pub data: Vec<u8>,
}

pub struct Client {
    pub socket: UnixStream,
}

impl Client {
    pub fn put(&mut self, bytes: &[u8]) {
        self.socket.write_all(bytes).unwrap();
    }

    pub fn take(&mut self, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.socket.read_exact(&mut bytes).unwrap();
        bytes
    }

    pub fn is_hung_up(&mut self) -> bool {
        let result = self.socket.read_exact(&mut [0]).map_err(|error| error.kind());
        matches!(result, Err(ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset))
    }

    /// The type and the data of each reply to an option.
    pub fn ask(&mut self, code: u32, data: &[u8]) -> Vec<(u32, Vec<u8>)> {
        self.put(&option(code, data));
        let mut replies = Vec::new();
        loop {
            let header = self.take(20);
            assert_eq!(header[..8], 0x3_e889_0455_65a9u64.to_be_bytes());
            assert_eq!(number(&header[8..12]), code);
            let kind = number(&header[12..16]);
            replies.push((kind, self.take(number(&header[16..]) as usize)));
            if kind == ACK || kind >> 31 == 1 {
                return replies;
            }
        }
    }

    pub fn verdict(&mut self, code: u32, data: &[u8]) -> u32 {
        self.ask(code, data).pop().unwrap().0
    }

    /// `read_len` is how much data follows a simple reply that reports success.
    pub fn reply(&mut self, read_len: usize) -> Reply {
        let header = self.take(16);
        let cookie = u64::from_be_bytes(header[8..].try_into().unwrap());
        if number(&header[..4]) == 0x6744_6698 {
            let error = number(&header[4..8]);
            return Reply { cookie, error, data: self.take(if error == 0 { read_len } else { 0 }) };
        }
        assert_eq!(header[..6], *b"\x66\x8e\x33\xef\0\x01");
        let len = number(&self.take(4));
        let mut body = self.take(len as usize);
        let (error, data_at) = match number(&header[6..8]) {
            1 if body[..8] == header[8..] => (0, 8),
            5 => (0, 4),
            0x8001 if number(&body[4..6]) == len - 6 => (number(&body[..4]), 6),
            kind => panic!("a bad chunk of type {kind}"),
        };
        Reply { cookie, error, data: body.split_off(data_at) }
    }

    pub fn call(&mut self, request: &[u8]) -> Reply {
        self.put(request);
        self.reply(0)
    }

    pub fn read(&mut self, offset: u64, len: usize) -> Vec<u8> {
        self.put(&request(READ, 0, offset, len));
        let reply = self.reply(len);
        assert_eq!((reply.cookie, reply.error), (offset, 0));
        reply.data
    }

    /// The length and the flags of each extent.
    pub fn extents(&mut self, flags: u16, offset: u64, len: usize) -> Vec<(u32, u32)> {
        let data = self.call(&request(BLOCK_STATUS, flags, offset, len)).data;
        data.chunks(8).map(|extent| (number(&extent[..4]), number(&extent[4..]))).collect()
    }
}
