//! A VMM that sends any message, and a guest that puts anything in its NVMe controller's registers
//! and queues. The next VMM must be served afterwards.

use std::io::Read;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use vblk_front::VfioUser;
use vblk_os::{Doorbell, Slice, shm};
use zerocopy::IntoBytes;

use crate::front::{Rig, send};
use crate::input::{Input, low};
use crate::nvme::{self, Command, ENABLED, command};

const PAGE: u64 = 4096;
/// Guest memory is two adjacent regions of this size.
const REGION: u64 = 256 << 10;
const ENTRIES: u64 = 8;
/// With the admin queue. Each pair takes two pages, from address 0 on.
const QUEUES: usize = 3;
const SHADOW: u64 = 8 * PAGE;
const EVENTS: u64 = 9 * PAGE;
const LIST: u64 = 10 * PAGE;
const DATA: u64 = 16 * PAGE;

const MAP: u16 = 2;
const UNMAP: u16 = 3;
const SET_IRQS: u16 = 8;
const READ: u16 = 9;
const WRITE: u16 = 10;
const RESET: u16 = 13;
const BAR: u64 = 0;
const CONFIG: u64 = 7;
const CC: u64 = 0x14;

/// Creates a completion queue (5) or a submission queue (1), or deletes one (4 and 0).
fn manage(opcode: u64, id: u64) -> Command {
    let mut it = command(opcode, 0, [(ENTRIES - 1) << 16 | id, id << 16 | 3, 0, 0]);
    it[3] = (2 * (id % 4) + u64::from(opcode == 5)) * PAGE;
    it
}

fn shadow() -> Command {
    [0x7c, 0, 0, SHADOW, EVENTS, 0, 0, 0]
}

struct Vmm {
    socket: UnixStream,
    file: OwnedFd,
    ram: Slice,
    bell: Doorbell,
    /// By doorbell.
    indices: [u64; 2 * QUEUES],
}

impl Vmm {
    fn new(rig: &mut Rig<VfioUser>, input: &mut Input) -> Self {
        let file = shm::create("ram", low(2 * REGION)).unwrap();
        let (ram, bell) = (shm::map(&file).unwrap(), Doorbell::pair().unwrap().1);
        let mut vmm = Self { socket: rig.connect(), file, ram, bell, indices: [0; 2 * QUEUES] };
        let none = &mut Input(&[]);
        vmm.send(1, &[0, 0, 1, 0], &[], none);
        (0..2).for_each(|region| vmm.map(MAP, region, none));
        vmm.connect_interrupts(none);
        vmm.enable(rig, input);
        vmm
    }

    fn send(&self, command: u16, body: &[u8], handles: &[BorrowedFd], input: &mut Input) {
        let (mut body, mut handles) = (body.to_vec(), handles.to_vec());
        input.spoil(8, &mut body);
        if input.one_in(32) {
            let handle = input.pick(&[self.file.as_fd(), self.bell.as_fd()]);
            handles = vec![handle; input.pick(&[0, 1, 2, 33])];
        }
        let flags = input.pick(&[16, 0]);
        let mut header = [u32::from(command) << 16, low(16 + body.len() as u64), flags, 0];
        input.spoil(64, header.as_mut_bytes());
        send(&self.socket, header.as_bytes(), &body, &handles);
    }

    fn map(&self, command: u16, region: u64, input: &mut Input) {
        let start = region * REGION;
        match command {
            MAP => {
                let body = [3 << 32 | 32, start, start, REGION];
                self.send(MAP, body.as_bytes(), &[self.file.as_fd()], input);
            }
            _ => {
                let body = [input.pick(&[0, 0, 0, 2 << 32]) | 24, start, REGION];
                self.send(UNMAP, body.as_bytes(), &[], input);
            }
        }
    }

    fn connect_interrupts(&self, input: &mut Input) {
        self.send(SET_IRQS, [20u32, 0x24, 2, 0, 3].as_bytes(), &[self.bell.as_fd(); 3], input);
    }

    fn write(&self, region: u64, offset: u64, value: u64, input: &mut Input) {
        self.send(WRITE, &[offset, 4 << 32 | region, value].as_bytes()[..20], &[], input);
    }

    /// Resets the controller, and makes its queues.
    fn enable(&mut self, rig: &mut Rig<VfioUser>, input: &mut Input) {
        let none = &mut Input(&[]);
        self.write(CONFIG, 4, 6, none);
        self.write(BAR, CC, 0, none);
        rig.drain();
        self.indices.fill(0);
        let sizes = (ENTRIES - 1) * 0x1_0001;
        for (register, value) in [(0x24, sizes), (0x28, 0), (0x30, PAGE), (CC, ENABLED)] {
            self.write(BAR, register, value, none);
        }
        if input.one_in(2) {
            self.submit(0, shadow(), none);
        }
        for id in 1..QUEUES as u64 {
            [5, 1].into_iter().for_each(|opcode| self.submit(0, manage(opcode, id), none));
        }
        rig.settle();
        (0..4).for_each(|_| self.advance(1, none));
    }

    /// Moves a tail or a head on by one, in the shadow and mostly in the register too.
    fn advance(&mut self, doorbell: usize, input: &mut Input) {
        self.indices[doorbell] = (self.indices[doorbell] + 1) % ENTRIES;
        let value = if input.one_in(32) { input.number() } else { self.indices[doorbell] };
        let offset = 4 * doorbell as u64;
        self.ram.store(low(SHADOW + offset), &low::<u32>(value));
        if !input.one_in(8) {
            self.write(BAR, 0x1000 + offset, value, &mut Input(&[]));
        }
    }

    fn submit(&mut self, queue: usize, mut command: Command, input: &mut Input) {
        input.spoil(8, command.as_mut_bytes());
        self.ram.store(low(2 * queue as u64 * PAGE + 64 * self.indices[2 * queue]), &command);
        self.advance(2 * queue, input);
    }

    /// Submits a command with PRP entries for `len` bytes, or with an SGL.
    fn offer(&mut self, queue: usize, (mut command, len): (Command, u64), input: &mut Input) {
        let first = input.mostly(&[DATA, DATA + 512, REGION - PAGE, 2 * REGION - PAGE, 0]);
        let at = LIST + input.pick(&[0, PAGE - 16]);
        let mut list: Vec<u64> = match input.below(if queue == 0 { 2 } else { 4 }) {
            0 | 1 => {
                let is_short = first % PAGE + len <= 2 * PAGE;
                command[3..5].copy_from_slice(&[first, if is_short { REGION } else { at }]);
                let stride = input.pick(&[PAGE, 2 * PAGE]);
                let entry =
                    |n| if at + 8 * n == LIST + PAGE - 8 { LIST + PAGE } else { DATA + n * stride };
                (0..40).map(entry).collect()
            }
            kind => {
                command[0] |= 1 << 14;
                let pointer = if kind == 2 { [first, len] } else { [at, 0x20 << 56 | 32] };
                command[3..5].copy_from_slice(&pointer);
                let next = input.pick(&[[at + 32, 0x30 << 56 | 16], [at + 16, 0x20 << 56 | 16]]);
                [[first, len / 2], next, [REGION, len - len / 2]].concat()
            }
        };
        input.spoil(4, list[..6].as_mut_bytes());
        self.ram.write(low(at), list.as_bytes());
        self.submit(queue, command, input);
    }

    fn any_message(&self, input: &mut Input) {
        let region = input.mostly(&[BAR, CONFIG]);
        let offset =
            input.mostly(&[0, 4, 0x10, CC, 0x1c, 0x24, 0x28, 0x40, 0x1008, 0x1020, 0x2000]);
        match input.below(12) {
            0..3 => self.write(region, offset, input.number(), input),
            3 => self.write(BAR, CC, nvme::any_configuration(input), input),
            4 | 5 => {
                let count = input.mostly(&[1, 4, 8, 4096]);
                self.send(READ, [offset, count << 32 | region].as_bytes(), &[], input);
            }
            6..9 => self.map(input.pick(&[UNMAP, MAP]), input.pick(&[1, 1, 0, 2]), input),
            9 => self.connect_interrupts(input),
            _ => {
                let command = low(input.mostly(&[4, 5, 7, SET_IRQS.into(), RESET.into()]));
                let body = [32, 0x21, input.below(10).try_into().unwrap(), 0u32, 0];
                self.send(command, &body.as_bytes()[..input.pick(&[20, 20, 3, 0])], &[], input);
            }
        }
    }

    fn scribble(&self, input: &mut Input) {
        let at =
            low::<usize>(input.pick(&[SHADOW, SHADOW, EVENTS, LIST, DATA])) + 8 * input.below(4);
        let mut word: [u8; 8] = self.ram.load(at);
        input.alter(&mut word);
        self.ram.store(at, &word);
    }
}

/// Returns whether a request got through.
pub fn vfio_user(bytes: &[u8]) -> bool {
    crate::in_bounded_memory(bytes, run)
}

fn run(input: &mut Input) -> bool {
    let mut block_size = 0;
    let mut rig = Rig::new(input, nvme::check, |_, disk, port| {
        block_size = disk.block_size.into();
        VfioUser::new(disk, port)
    });
    let mut vmm = Vmm::new(&mut rig, input);
    while !input.is_empty() {
        match input.below(32) {
            0..9 => vmm.offer(1 + input.below(2), nvme::any_io(input, block_size), input),
            9..12 => vmm.offer(0, nvme::any_admin(input), input),
            12 | 13 => {
                let queue = manage(input.pick(&[0, 0, 1, 4, 5]), input.mostly(&[1, 2, 3]));
                vmm.submit(0, input.pick(&[queue, queue, queue, shadow()]), input);
            }
            14..18 => vmm.advance(1 + 2 * input.below(QUEUES), input),
            18..22 => rig.complete_one(input),
            22..26 => vmm.any_message(input),
            26 => vmm.scribble(input),
            27 => drop(vmm.socket.read(&mut [0; 8192])),
            28 => rig.drain(),
            // What is in the queue's entries, over and over.
            29 => (0..2 * ENTRIES).for_each(|_| {
                vmm.advance(2, &mut Input(&[]));
                rig.settle();
            }),
            30 => vmm.enable(&mut rig, input),
            _ => {
                drop(vmm);
                vmm = Vmm::new(&mut rig, input);
            }
        }
        rig.settle();
    }
    let reached = rig.below.submitted > 0;
    drop(vmm);
    rig.drain();

    let none = &mut Input(&[]);
    let mut vmm = Vmm::new(&mut rig, none);
    vmm.offer(1, nvme::any_io(none, block_size), none);
    rig.drain();
    let completion: [u16; 8] = vmm.ram.load(low(3 * PAGE));
    assert_eq!(completion[4..], [1, 1, 0, 1], "the next VMM is not served");
    reached
}
