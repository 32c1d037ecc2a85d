//! A mock NVMe/TCP host, which checks the framing of all that it receives.

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use vblk_front::{Disk, NvmeTcp};

use super::wire::*;
use crate::worker::{self, PATIENCE, Worker};

pub struct Server {
    pub address: SocketAddr,
    pub worker: Worker,
    /// The size of the disk that the next successor is opened with.
    pub size: Arc<AtomicU64>,
}

impl Server {
    pub fn new() -> Self {
        Self::of(worker::disk(), &[])
    }

    pub fn of(disk: Disk, allow: &[&str]) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let allow: Vec<_> = allow.iter().map(|net| net.parse().unwrap()).collect();
        let size = Arc::new(AtomicU64::new(disk.size));
        let its_size = size.clone();
        let worker = Worker::listen(&worker::medium(), listener.into(), move |port| {
            NvmeTcp::new(allow.clone(), Disk { size: its_size.load(Relaxed), ..disk.clone() }, port)
        });
        Self { address, worker, size }
    }

    pub fn dial(&self) -> Queue {
        let socket = TcpStream::connect(self.address).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket.set_write_timeout(Some(PATIENCE)).unwrap();
        socket.set_nodelay(true).unwrap();
        Queue { socket, digests: 0, alignment: 4, piece: 128 << 10, controller: 0 }
    }

    pub fn greet_with(&self, digests: u8, alignment: u8) -> Queue {
        let mut queue = self.dial();
        queue.put(&greeting(digests, alignment));
        let expected = greeting(digests, 0).with(0, &[1]).with(12, &le32(1 << 20));
        assert_eq!(queue.take(128), expected);
        Queue { digests, alignment: 4 * (usize::from(alignment) + 1), ..queue }
    }

    pub fn greet(&self) -> Queue {
        self.greet_with(0, 0)
    }

    /// The admin queue of a new controller, which is enabled.
    pub fn admin(&self) -> Queue {
        let mut admin = self.greet().connect(0, 0xffff, NQN);
        admin.set(CC, ENABLED);
        admin
    }

    /// That and an I/O queue.
    pub fn host_with(&self, digests: u8, alignment: u8) -> (Queue, Queue) {
        let admin = self.admin();
        let io = self.greet_with(digests, alignment).connect(1, admin.controller, NQN);
        (admin, io)
    }

    pub fn host(&self) -> (Queue, Queue) {
        self.host_with(0, 0)
    }
}

#[derive(Debug)]
pub struct Reply {
    pub result: usize,
    pub head: usize,
    pub queue: usize,
    pub id: usize,
    pub status: u16,
    pub may_retry: bool,
    pub data: Vec<u8>,
}

pub struct Queue {
    pub socket: TcpStream,
    digests: u8,
    alignment: usize,
    /// The most data that it puts in an H2CData.
    pub piece: usize,
    pub controller: u16,
}

impl Queue {
    pub fn put(&mut self, bytes: &[u8]) {
        self.socket.write_all(bytes).unwrap();
    }

    fn take(&mut self, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.socket.read_exact(&mut bytes).unwrap();
        bytes
    }

    pub fn is_hung_up(&mut self) -> bool {
        let result = self.socket.read_exact(&mut [0]).map_err(|error| error.kind());
        matches!(result, Err(ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset))
    }

    /// The header and the data of the next PDU.
    pub fn next(&mut self) -> (Vec<u8>, Vec<u8>) {
        let mut header = self.take(24);
        let mut rest = self.take(number(&header[4..8]) - 24);
        assert_eq!(header[2], 24);
        if header[0] == C2H_TERM {
            assert_eq!((header[1], header[3]), (0, 0));
            return (header, rest);
        }
        let flags = if header[0] == C2H_DATA { self.digests | 4 } else { self.digests & 1 };
        let mut start = 24;
        if flags & 1 != 0 {
            assert_eq!(rest[..4], digest(&header));
            start += 4;
        }
        assert_eq!(header[1], flags);
        if header[0] == C2H_DATA {
            start = usize::next_multiple_of(start, self.alignment);
        }
        assert_eq!(usize::from(header[3]), if header[0] == C2H_DATA { start } else { 0 });
        header.extend(rest.drain(..start - 24));
        if flags & 2 != 0 {
            assert_eq!(rest.split_off(rest.len() - 4), digest(&rest));
        }
        (header, rest)
    }

    /// The status and the information of the C2HTermReq that comes next, and last.
    pub fn termination(&mut self) -> (usize, usize) {
        let (header, _) = self.next();
        assert!(header[0] == C2H_TERM && self.is_hung_up(), "{header:?}");
        (number(&header[8..10]), number(&header[10..14]))
    }

    /// A command, with as much of `data` as belongs in its capsule.
    pub fn capsule(&self, command: &[u8], data: &[u8]) -> Vec<u8> {
        pdu(self.digests, CAPSULE, 0, command, if command[39] == 1 { data } else { &[] })
    }

    pub fn submit(&mut self, command: &[u8], data: &[u8]) {
        self.put(&self.capsule(command, data));
    }

    /// The H2CData PDUs that answer an R2T.
    pub fn answer(&self, r2t: &[u8], data: &[u8]) -> Vec<u8> {
        assert_eq!((r2t[0], number(&r2t[12..16]), number(&r2t[16..20])), (R2T, 0, data.len()));
        let each = |(part, at): (&[u8], usize)| {
            let rest = [&r2t[8..12], &le32(at), &le32(part.len()), &[0; 4]].concat();
            let flags = if at + part.len() == data.len() { 4 } else { 0 };
            pdu(self.digests, H2C_DATA, flags, &rest, part)
        };
        data.chunks(self.piece).zip((0..).step_by(self.piece)).flat_map(each).collect()
    }

    /// Waits for a response, and sends `offered` if it is asked for.
    pub fn reply(&mut self, offered: &[u8]) -> Reply {
        let (mut header, data) = self.next();
        if header[0] == R2T {
            self.put(&self.answer(&header, offered));
            return self.reply(&[]);
        } else if header[0] == C2H_DATA {
            assert_eq!((number(&header[12..16]), number(&header[16..20])), (0, data.len()));
            let of_data = std::mem::replace(&mut header, self.next().0);
            assert_eq!(of_data[8..10], header[20..22]);
        }
        assert_eq!(header[0], RESPONSE, "{header:?}");
        let [head, queue, id] = [16, 18, 20].map(|at| number(&header[at..at + 2]));
        let field = u16::from_le_bytes([header[22], header[23]]);
        let (status, may_retry) = (field >> 1 & 0x7ff, field >> 15 == 0);
        Reply { result: number(&header[8..16]), head, queue, id, status, may_retry, data }
    }

    pub fn call(&mut self, command: &[u8], data: &[u8]) -> Reply {
        self.submit(command, data);
        self.reply(data)
    }

    pub fn status(&mut self, command: &[u8]) -> u16 {
        self.call(command, &[]).status
    }

    #[track_caller]
    pub fn ok(&mut self, command: &[u8], data: &[u8]) -> Reply {
        let reply = self.call(command, data);
        assert_eq!(reply.status, 0);
        reply
    }

    pub fn read(&mut self, first: u32, len: usize) -> Vec<u8> {
        self.ok(&blocks(READ, first, len), &[]).data
    }

    pub fn connect(mut self, queue: u16, controller: u16, subsystem: &str) -> Self {
        let reply = self.ok(&connect(queue), &names(controller, subsystem));
        assert_eq!((reply.queue, reply.head), (queue.into(), 1));
        Self { controller: reply.result.try_into().unwrap(), ..self }
    }

    pub fn get(&mut self, property: u32) -> usize {
        self.ok(&command(0x7f, 4, &[(property == 0).into(), property], 0), &[]).result
    }

    pub fn set(&mut self, property: u32, value: u32) {
        self.ok(&command(0x7f, 0, &[0, property, value], 0), &[]);
    }
}
