//! A VMM that sends any message, and a guest that puts anything in its queue. The next VMM must be
//! served afterwards.

use std::io::Read;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use vblk_front::{Request, VhostUser};
use vblk_os::{Doorbell, Slice, shm};
use zerocopy::IntoBytes;

use crate::front::{Rig, SIZE, send};
use crate::input::{Input, low};

/// Guest memory is two adjacent regions of this size, and the inflight region follows it.
const REGION: u64 = 64 << 10;
const INFLIGHT: u64 = 2 * REGION;
const USER: u64 = 0x7000_0000_0000;
const QUEUE: u16 = 16;
// Guest addresses. The queue's descriptors are at 0.
const AVAILABLE: u64 = 0x1000;
const USED: u64 = 0x2000;
const TABLE: u64 = 0x3000;
const HEADER: u64 = 0x4000;
const STATUS: u64 = 0x5000;
const DATA: u64 = 0x6000;

const NEXT: u64 = 1;
const WRITABLE: u64 = 2;
const INDIRECT: u64 = 4;

#[derive(Clone, Copy)]
enum Handle {
    Ram,
    Bell,
}

/// A request's number, its body and its handles.
type Message = (u32, Vec<u8>, Vec<Handle>);

fn region(number: u64) -> [u64; 4] {
    [number * REGION, REGION, USER + number * REGION, number * REGION]
}

fn message(request: u32, body: &[u64], handles: &[Handle]) -> Message {
    (request, body.as_bytes().into(), handles.into())
}

/// All that it takes to start queue 0.
fn setup(event_idx: bool) -> Vec<Message> {
    use Handle::*;
    vec![
        message(2, &[1 << 32 | 1 << 30 | u64::from(event_idx) << 29 | 1 << 28 | 1 << 9], &[]),
        message(16, &[1 << 3 | 1 << 12], &[]),
        message(32, &[4096, INFLIGHT, 4 | u64::from(QUEUE) << 16], &[Ram]),
        message(5, &[&[2][..], &region(0), &region(1)].concat(), &[Ram, Ram]),
        message(8, &[u64::from(QUEUE) << 32], &[]),
        message(10, &[0], &[]),
        message(9, &[0, USER, USER + USED, USER + AVAILABLE, 0], &[]),
        message(12, &[0], &[Bell]),
        message(13, &[0], &[Bell]),
        message(14, &[0], &[Bell]),
        message(18, &[1 << 32], &[]),
    ]
}

fn any_message(input: &mut Input) -> Message {
    let one_region = [&[0][..], &region(input.pick(&[1, 1, 0, 2]))].concat();
    let (request, mut body, mut handles) = match input.below(12) {
        0..4 => input.pick(&setup(true)),
        4 => message(37, &one_region, &[Handle::Ram]),
        5 => message(38, &one_region, &[]),
        6 => message(11, &[input.mostly(&[0])], &[]),
        7 => message(31, &[0, 0, input.mostly(&[4 | 16 << 16])], &[]),
        8 => (24, [low(input.number()), 4u32, 0, 0].as_bytes().into(), Vec::new()),
        9 | 10 => message(input.pick(&[1, 3, 4, 15, 17, 25, 34, 36]), &[], &[]),
        _ => (input.below(48).try_into().unwrap(), vec![0; input.below(64)], Vec::new()),
    };
    input.spoil(2, &mut body);
    if input.one_in(16) {
        handles = vec![input.pick(&[Handle::Ram, Handle::Bell]); input.pick(&[0, 1, 2, 33])];
    }
    (request, body, handles)
}

struct Vmm {
    socket: UnixStream,
    file: OwnedFd,
    ram: Slice,
    bell: Doorbell,
}

impl Vmm {
    fn new(socket: UnixStream) -> Self {
        let file = shm::create("ram", low(3 * REGION)).unwrap();
        Self { socket, ram: shm::map(&file).unwrap(), file, bell: Doorbell::pair().unwrap().1 }
    }

    fn send(&self, (request, body, handles): Message, input: &mut Input) {
        let mut header = [request, input.pick(&[9, 9, 9, 1]), low(body.len() as u64)];
        input.spoil(64, header.as_mut_bytes());
        let handle = |handle| match handle {
            Handle::Ram => self.file.as_fd(),
            Handle::Bell => self.bell.as_fd(),
        };
        let handles: Vec<BorrowedFd> = handles.into_iter().map(handle).collect();
        send(&self.socket, header.as_bytes(), &body, &handles);
    }

    fn start(&self, input: &mut Input) {
        setup(input.one_in(2)).into_iter().for_each(|it| self.send(it, &mut Input(&[])));
    }

    /// Offers a request that is mostly well-formed. With no input, it reads 512 bytes.
    fn offer(&self, input: &mut Input) {
        let kind = input.mostly(&[0, 1, 4, 8, 11, 13]);
        self.ram.store(low(HEADER), &[kind, input.mostly(&[0, 8, SIZE / 512])]);
        self.ram.store(low(DATA), &[input.mostly(&[0]), input.mostly(&[8, 8 | 1 << 32])]);
        let mut chain = vec![[HEADER, 16, NEXT]];
        for _ in 0..input.pick(&[1, 1, 1, 0, 2, 5]) {
            let address = input.mostly(&[DATA, DATA, REGION - 8, REGION, 2 * REGION - 512]);
            let len = input.mostly(if kind > 8 { &[16] } else { &[512, 4096] });
            chain.push([address, len, if matches!(kind, 0 | 8) { NEXT | WRITABLE } else { NEXT }]);
        }
        chain.push([STATUS, 1, WRITABLE]);
        let (head, len) = (input.below(8) as u64, chain.len() as u64);
        let mut put = |at: u64, [address, len, flags]: [u64; 3], next: u64| {
            let mut descriptor = [address, len & 0xffff_ffff | flags << 32 | next << 48];
            input.spoil(16, descriptor.as_mut_bytes());
            self.ram.store(low(at), &descriptor);
        };
        let (table, first) = if head % 2 == 0 { (0, head) } else { (TABLE, 0) };
        if table == TABLE {
            put(16 * head, [TABLE, 16 * len, INDIRECT], 0);
        }
        (first..).zip(chain).for_each(|(index, it)| put(table + 16 * index, it, index + 1));
        let index: u16 = self.ram.load(low(AVAILABLE + 2));
        self.ram.store(low(AVAILABLE + 4 + 2 * u64::from(index % QUEUE)), &low::<u16>(head));
        self.ram.store(low(AVAILABLE + 2), &index.wrapping_add(1));
    }

    fn scribble(&self, input: &mut Input) {
        let at = low::<usize>(input.pick(&[0, AVAILABLE, USED, TABLE, INFLIGHT]));
        let at = at + 8 * input.pick(&[0, 0, 1, 2, 3, 4, 16, 32]);
        let mut word: [u8; 8] = self.ram.load(at);
        input.alter(&mut word);
        self.ram.store(at, &word);
    }
}

fn check(request: &Request) {
    let limit = if request.op.has_data() { u32::MAX.into() } else { 1 << 30 };
    let Request { offset, len, .. } = *request;
    let sound = (offset | len).is_multiple_of(512) && offset.checked_add(len).is_some();
    assert!(sound && len <= limit, "{request:?}");
}

/// Returns whether a request got through.
pub fn vhost_user(bytes: &[u8]) -> bool {
    crate::in_bounded_memory(bytes, run)
}

fn run(input: &mut Input) -> bool {
    let mut rig = Rig::new(input, check, |_, disk, port| VhostUser::new(disk, port));
    let mut vmm = Vmm::new(rig.connect());
    if !input.one_in(8) {
        vmm.start(input);
    }
    while !input.is_empty() {
        match input.below(32) {
            0..12 => vmm.offer(input),
            12..18 => rig.complete_one(input),
            18..26 => vmm.send(any_message(input), input),
            26 | 27 => vmm.scribble(input),
            28 => drop(vmm.socket.read(&mut [0; 4096])),
            29 => rig.drain(),
            // The same guest again, whose inflight region says what was left undone.
            _ => {
                vmm.socket = rig.connect();
                vmm.start(input);
            }
        }
        rig.settle();
    }
    let reached = rig.below.submitted > 0;
    drop(vmm);
    rig.drain();

    let (vmm, none) = (Vmm::new(rig.connect()), &mut Input(&[]));
    vmm.ram.store(low(STATUS), &0xffu8);
    vmm.start(none);
    vmm.offer(none);
    rig.drain();
    assert_eq!(vmm.ram.load::<[u32; 3]>(low(USED))[1..], [0, 513], "the next VMM is not served");
    assert_eq!(vmm.ram.load::<u8>(low(STATUS)), 0);
    reached
}
