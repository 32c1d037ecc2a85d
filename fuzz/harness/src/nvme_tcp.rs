//! NVMe/TCP hosts that send anything, in any pieces. Another must be served afterwards.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::time::{Duration, Instant};

use rustix::net::sockopt::set_socket_linger;
use vblk_front::NvmeTcp;
use zerocopy::IntoBytes;

use crate::front::Rig;
use crate::input::{Input, low};
use crate::nvme::{self, Command, ENABLED, command, field};

const CAPSULE: u8 = 4;
const RESPONSE: u8 = 5;
const H2C_DATA: u8 = 6;
const R2T: u8 = 9;
const FABRICS: u64 = 0x7f;
const DISCOVERY: &str = "nqn.2014-08.org.nvmexpress.discovery";

struct Queue {
    socket: TcpStream,
    digests: u8,
    received: Vec<u8>,
    /// What follows the common header, of each R2T that is not answered and of each response.
    requests: Vec<[u8; 16]>,
    responses: Vec<[u8; 16]>,
    is_terminated: bool,
}

impl Queue {
    fn new(address: SocketAddr, input: &mut Input) -> Self {
        let socket = TcpStream::connect(address).unwrap();
        socket.set_nonblocking(true).unwrap();
        socket.set_nodelay(true).unwrap();
        // Or closed connections use up the ports.
        set_socket_linger(&socket, Some(Duration::ZERO)).unwrap();
        let (received, requests, responses, is_terminated) = Default::default();
        let mut queue = Self { socket, digests: 0, received, requests, responses, is_terminated };
        let mut rest = [0; 120];
        rest[2..4].copy_from_slice(&[input.pick(&[0, 2, 31]), input.byte() % 4]);
        input.spoil(32, &mut rest[..8]);
        queue.put(&queue.pdu(0, &rest, &[]));
        queue.digests = rest[3] % 4;
        queue
    }

    /// What a full or closed socket does not take is lost, which is one more kind of garbage.
    fn put(&self, bytes: &[u8]) {
        let _ = (&self.socket).write(bytes);
    }

    fn pdu(&self, kind: u8, rest: &[u8], data: &[u8]) -> Vec<u8> {
        let flags = self.digests & if data.is_empty() { 1 } else { 3 };
        let [of_header, of_data] = [1, 2].map(|bit| if flags & bit == 0 { 0 } else { 4 });
        let (header_len, start) = (8 + rest.len(), 8 + rest.len() + of_header);
        let len = low::<u32>((start + data.len() + of_data) as u64).to_le_bytes();
        let header =
            [&[kind, flags, low(header_len as u64), low(start as u64)], &len, rest].concat();
        let [first, second] = [&header, data].map(|it| crc32c::crc32c(it).to_le_bytes());
        [&header, &first[..of_header], data, &second[..of_data]].concat()
    }

    /// `inline` is empty if the transport is to move the `len` bytes.
    fn capsule(&self, mut command: Command, len: u64, inline: &[u8], input: &mut Input) -> Vec<u8> {
        command[0] |= 1 << 14;
        command[4] = len | if inline.is_empty() { 0x5a } else { 1 } << 56;
        input.spoil(16, command.as_mut_bytes());
        self.pdu(CAPSULE, command.as_bytes(), inline)
    }

    fn connect(&self, queue: u64, controller: usize, input: &mut Input) -> Vec<u8> {
        let subsystem = if input.one_in(16) { DISCOVERY.into() } else { vblk_front::nqn(1) };
        let mut data = [0; 1024];
        data[16..18].copy_from_slice(&controller.to_le_bytes()[..2]);
        data[256..][..subsystem.len()].copy_from_slice(subsystem.as_bytes());
        data[512] = b'n';
        input.spoil(16, &mut data);
        let last = input.mostly(&[127, 1, 31]);
        self.capsule(command(FABRICS, 1, [queue << 16, last, 0, 0]), 1024, &data, input)
    }

    fn configure(&self, value: u64, input: &mut Input) -> Vec<u8> {
        self.capsule(command(FABRICS, 0, [0, 0x14, value, 0]), 0, &[], input)
    }

    fn any_command(&self, is_admin: bool, block_size: u64, input: &mut Input) -> Vec<u8> {
        let (command, len) = match (is_admin, input.below(8)) {
            (true, 7) => return self.configure(nvme::any_configuration(input), input),
            (true, 6) => {
                let property = [input.mostly(&[0, 1]), input.mostly(&[0, 8, 0x14, 0x1c]), 0, 0];
                (command(FABRICS, input.mostly(&[4]), property), 0)
            }
            (true, _) => nvme::any_admin(input),
            (false, _) => nvme::any_io(input, block_size),
        };
        let is_inline = command[0] & 1 != 0 && len <= 16 << 10 && input.one_in(2);
        let mut data = vec![0; if is_inline { low(len) } else { 0 }];
        input.spoil(2, &mut data);
        self.capsule(command, len, &data, input)
    }

    /// Some or all of what an R2T asks for.
    fn answer(&mut self, input: &mut Input) -> Vec<u8> {
        self.receive();
        let Some(mut rest) = self.requests.pop() else { return Vec::new() };
        let (offset, left) = (field(&rest, 4, 4), field(&rest, 8, 4));
        let len = left.min(input.pick(&[64 << 10, 4096, 12]));
        let at = |mut rest: [u8; 16], range: [usize; 2]| {
            rest[4..12].copy_from_slice(range.map(|it| low::<u32>(it as u64)).as_bytes());
            rest
        };
        self.requests.extend((len < left).then(|| at(rest, [offset + len, left - len])));
        rest = at(rest, [offset, len]);
        input.spoil(16, &mut rest);
        self.pdu(H2C_DATA, &rest, &vec![0; len])
    }

    /// Takes up to 256 KiB, which must be PDUs that a controller may send.
    fn receive(&mut self) {
        let _ = (&self.socket).take(256 << 10).read_to_end(&mut self.received);
        while self.received.len() >= 24 {
            let (kind, len) = (self.received[0], field(&self.received, 4, 4));
            let is_sound = [1, 3, RESPONSE, 7, R2T].contains(&kind) && !self.is_terminated;
            assert!(is_sound && (24..=(1 << 20) + 132).contains(&len), "{kind} of {len} bytes");
            let Some(pdu) = self.received.get(..len) else { break };
            let rest: [u8; 16] = pdu[8..24].try_into().unwrap();
            self.requests.extend((kind == R2T).then_some(rest));
            self.responses.extend((kind == RESPONSE).then_some(rest));
            self.is_terminated = kind == 3;
            self.received.drain(..len);
        }
    }

    /// Sends a command that must succeed, and returns its result. Loopback may deliver late.
    fn call(&mut self, capsule: &[u8], rig: &mut Rig<NvmeTcp>) -> usize {
        self.put(capsule);
        let start = Instant::now();
        loop {
            rig.drain();
            self.receive();
            match self.responses.pop() {
                Some(response) if response[14..] == [0, 0] => return field(&response, 0, 2),
                None if start.elapsed() < Duration::from_secs(60) => {}
                other => panic!("the next host is not served: {other:?}"),
            }
        }
    }
}

/// An admin queue and two I/O queues.
fn host(address: SocketAddr, rig: &mut Rig<NvmeTcp>, input: &mut Input) -> [Queue; 3] {
    let mut queues = [(); 3].map(|()| Queue::new(address, input));
    let [admin, rest @ ..] = &mut queues;
    admin.put(&admin.connect(0, 0xffff, input));
    admin.put(&admin.configure(ENABLED, &mut Input(&[])));
    rig.settle();
    admin.receive();
    let controller = admin.responses.first().map_or(1, |it| field(it, 0, 2));
    (1..).zip(rest).for_each(|(id, queue)| queue.put(&queue.connect(id, controller, input)));
    rig.settle();
    queues
}

/// Returns whether a request got through.
pub fn nvme_tcp(bytes: &[u8]) -> bool {
    crate::in_bounded_memory(bytes, run)
}

fn run(input: &mut Input) -> bool {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, mut block_size) = (listener.local_addr().unwrap(), 0);
    let mut rig = Rig::new(input, nvme::check, |_, disk, port| {
        block_size = disk.block_size.into();
        NvmeTcp::new(Vec::new(), disk, port)
    });
    rig.listen(listener.into());
    let mut hosts = [None, None];
    while !input.is_empty() {
        let place = &mut hosts[usize::from(input.one_in(8))];
        let queues = place.get_or_insert_with(|| host(address, &mut rig, input));
        let id = input.below(3);
        let queue = &mut queues[id];
        let mut bytes = match input.below(32) {
            0..14 => queue.any_command(id == 0, block_size, input),
            14..19 => queue.answer(input),
            19 => queue.any_command(id == 0, block_size, input).repeat(input.pick(&[5, 20, 130])),
            20 => (0..input.below(40)).map(|_| input.byte()).collect(),
            21 => {
                *queue = Queue::new(address, input);
                queue.connect(id as u64, low(input.mostly(&[1, 2, 0xffff])), input)
            }
            22 => {
                *place = None;
                continue;
            }
            step => {
                match step {
                    23 => drop(queue.socket.shutdown(Shutdown::Write)),
                    24..27 => queue.receive(),
                    _ => rig.complete_one(input),
                }
                Vec::new()
            }
        };
        let len = bytes.len().min(96);
        input.spoil(32, &mut bytes[..len]);
        let (first, rest) = bytes.split_at(input.below(len + 1));
        for piece in [first, rest] {
            queue.put(piece);
            rig.settle();
        }
    }
    let reached = rig.below.submitted > 0;
    drop(hosts);
    rig.drain();

    let none = &mut Input(&[]);
    let [mut admin, mut io] = [(); 2].map(|()| Queue::new(address, none));
    let controller = admin.call(&admin.connect(0, 0xffff, none), &mut rig);
    admin.call(&admin.configure(ENABLED, none), &mut rig);
    io.call(&io.connect(1, controller, none), &mut rig);
    io.call(&io.any_command(false, block_size, none), &mut rig);
    reached
}
