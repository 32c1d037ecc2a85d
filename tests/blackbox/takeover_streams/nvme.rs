//! A pipelining NVMe/TCP host, with one I/O queue and no digests.

#[allow(dead_code, reason = "the front end's own tests use the rest")]
#[path = "../../../services/vblkd/front/tests/front/nvme_tcp/wire.rs"]
mod wire;

use std::collections::BTreeMap;
use std::net::{SocketAddr, TcpStream};

use self::wire::*;
use super::load::{Pipeline, Socket};

const MAX_INLINE: usize = 16 << 10;
/// How much data goes in one H2CData.
const PIECE: usize = 100 << 10;

pub struct Host {
    /// The controller lasts as long as this does.
    _admin: Socket,
    io: Socket,
    /// By command: the data that has yet to be asked for, or that has come.
    owed: BTreeMap<u16, Vec<u8>>,
}

/// The header and the data of the next PDU.
fn next_pdu(socket: &mut Socket) -> (Vec<u8>, Vec<u8>) {
    let header = socket.take(24);
    let data = socket.take(number(&header[4..8]) - 24);
    (header, data)
}

/// Returns the result of a command that must succeed.
fn call(socket: &mut Socket, command: &[u8], data: &[u8]) -> usize {
    socket.put(pdu(0, CAPSULE, 0, command, data));
    let (response, _) = next_pdu(socket);
    assert_eq!((response[0], number(&response[22..])), (RESPONSE, 0));
    number(&response[8..12])
}

impl Host {
    pub fn new(address: SocketAddr, subsystem: &str) -> Self {
        let [mut admin, mut io] = [(); 2].map(|()| {
            let mut socket = Socket::new(TcpStream::connect(address).unwrap().into());
            socket.put(greeting(0, 0));
            socket.take(128);
            socket
        });
        let controller = call(&mut admin, &connect(0), &names(0xffff, subsystem));
        call(&mut admin, &command(0x7f, 0, &[0, CC, ENABLED], 0), &[]);
        call(&mut io, &connect(1), &names(controller.try_into().unwrap(), subsystem));
        Self { _admin: admin, io, owed: BTreeMap::new() }
    }
}

fn request(opcode: u8, id: u16, offset: usize, len: usize) -> Vec<u8> {
    blocks(opcode, (offset / 512).try_into().unwrap(), len).with(2, &id.to_le_bytes())
}

impl Pipeline for Host {
    fn read(&mut self, id: u16, offset: usize, len: usize) {
        self.owed.insert(id, Vec::new());
        self.io.put(pdu(0, CAPSULE, 0, &request(READ, id, offset, len), &[]));
    }

    fn write(&mut self, id: u16, offset: usize, data: &[u8]) {
        let command = request(WRITE, id, offset, data.len());
        let (command, inline, later) = match data.len() {
            ..=MAX_INLINE => (in_capsule(command), data, &[][..]),
            _ => (command, &[][..], data),
        };
        self.owed.insert(id, later.into());
        self.io.put(pdu(0, CAPSULE, 0, &command, inline));
    }

    fn next_reply(&mut self) -> (u16, Vec<u8>) {
        loop {
            let (header, data) = next_pdu(&mut self.io);
            let id_at = if header[0] == RESPONSE { 20 } else { 8 };
            let id = u16::from_le_bytes([header[id_at], header[id_at + 1]]);
            let held = self.owed.remove(&id).expect("a PDU for a command that has ended");
            match header[0] {
                RESPONSE => {
                    assert_eq!(number(&header[22..]), 0);
                    return (id, held);
                }
                C2H_DATA => assert!(held.is_empty(), "the data came twice"),
                R2T => {
                    assert_eq!(number(&header[16..20]), held.len());
                    for (part, at) in held.chunks(PIECE).zip((0..).step_by(PIECE)) {
                        let rest = [&header[8..12], &le32(at), &le32(part.len()), &[0; 4]].concat();
                        self.io.put(pdu(0, H2C_DATA, 0, &rest, part));
                    }
                }
                kind => panic!("a PDU of type {kind}"),
            }
            self.owed.insert(id, data);
        }
    }
}
