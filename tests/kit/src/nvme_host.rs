//! A mock NVMe driver that sends whatever it is told to. It too works from the specification alone.

use std::path::Path;
use std::sync::atomic::{Ordering, fence};

use vblk_os::{Slice, shm};

use crate::vfio_user::{BAR, RAM, Vmm};
use crate::{MIB, wait_for, wait_until};

pub const CC: usize = 0x14;
pub const CSTS: usize = 0x1c;
pub const ENABLED: u32 = 0x46_0001;
pub const RAM_BYTES: usize = 16 * MIB;

/// Its sixteen dwords, but for the id.
#[derive(Clone, Copy)]
pub struct Command(pub [u32; 16]);

impl Command {
    /// `dwords` starts with dword 10.
    pub fn new(opcode: u8, namespace: u32, dwords: &[u32]) -> Self {
        let mut all = [0; 16];
        (all[0], all[1]) = (opcode.into(), namespace);
        all[10..][..dwords.len()].copy_from_slice(dwords);
        Self(all)
    }

    #[must_use]
    pub fn prps(mut self, first: u64, second: u64) -> Self {
        let halves = [first, first >> 32, second, second >> 32];
        self.0[6..10].copy_from_slice(&halves.map(|half| (half & 0xffff_ffff).try_into().unwrap()));
        self
    }

    #[must_use]
    pub fn sgl(mut self, [address, rest]: [u64; 2]) -> Self {
        self.0[0] |= 1 << 14;
        self.prps(address, rest)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Completion {
    pub id: u16,
    /// Its type and code.
    pub status: u16,
    pub result: u32,
}

#[derive(Clone, Copy, Default)]
pub struct Pair {
    pub submissions: u64,
    pub completions: u64,
    entries: [u16; 2],
    tail: u16,
    /// How many completions have been taken.
    taken: u32,
}

pub struct Host {
    pub vmm: Vmm,
    pub ram: Slice,
    pub pairs: [Pair; 4],
    /// The shadow doorbells, which the event indices follow.
    pub shadow: Option<u64>,
    /// How many real doorbells of I/O queues have been rung.
    pub traps: usize,
    next_page: u64,
    next_id: u16,
}

fn offset(address: u64) -> usize {
    (address - RAM).try_into().unwrap()
}

impl Host {
    /// The controller is enabled, and has only its admin queue.
    pub fn connect(socket: &Path) -> Self {
        let vmm = Vmm::connect(socket, RAM_BYTES);
        let (ram, pairs) = (shm::map(&vmm.ram).unwrap(), Default::default());
        let mut host = Self { vmm, ram, pairs, shadow: None, traps: 0, next_page: RAM, next_id: 0 };
        host.enable();
        host
    }

    pub fn enable(&mut self) {
        let Pair { submissions, completions, .. } = self.new_pair(0, [32; 2]);
        let registers = Command::new(0, 0, &[]).prps(submissions, completions).0;
        self.vmm.write(BAR, 0x24, 31 << 16 | 31);
        (0..4).for_each(|index| self.vmm.write(BAR, 0x28 + 4 * index, registers[6 + index]));
        self.vmm.write(BAR, CC, ENABLED);
        assert_eq!(self.vmm.read(BAR, CSTS), 1);
        self.shadow = None;
    }

    pub fn disable(&self) {
        self.vmm.write(BAR, CC, 0);
        wait_until("the reset to end", || self.vmm.read(BAR, CSTS) == 0);
    }

    /// Zeroed, page-aligned memory that has not been used.
    pub fn pages(&mut self, len: usize) -> u64 {
        let address = self.next_page;
        self.next_page += len.next_multiple_of(4096) as u64;
        address
    }

    pub fn put(&self, address: u64, bytes: &[u8]) {
        self.ram.write(offset(address), bytes);
    }

    pub fn get(&self, address: u64, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.ram.read(offset(address), &mut bytes);
        bytes
    }

    fn new_pair(&mut self, queue: usize, entries: [u16; 2]) -> Pair {
        let [submissions, completions] = entries.map(|count| self.pages(usize::from(count) * 64));
        self.pairs[queue] = Pair { submissions, completions, entries, ..Pair::default() };
        self.pairs[queue]
    }

    /// With this many submissions and completions, and the vector of its own number.
    pub fn create(&mut self, queue: u16, entries: [u16; 2]) {
        self.new_pair(queue.into(), entries);
        self.create_again(queue);
    }

    /// Makes a queue that has been deleted, in the memory that it had.
    pub fn create_again(&mut self, queue: u16) {
        let pair = Pair { tail: 0, taken: 0, ..self.pairs[usize::from(queue)] };
        let (entries, id) = (pair.entries, u32::from(queue));
        self.pairs[usize::from(queue)] = pair;
        self.put(pair.completions, &vec![0; usize::from(entries[1]) * 16]);
        let [submissions, completions] = entries.map(|count| u32::from(count - 1) << 16 | id);
        let both = [
            Command::new(0x05, 0, &[completions, id << 16 | 3]).prps(pair.completions, 0),
            Command::new(0x01, 0, &[submissions, id << 16 | 1]).prps(pair.submissions, 0),
        ];
        assert_eq!(both.map(|command| self.status(0, command)), [0, 0]);
    }

    pub fn delete(&mut self, queue: u16) {
        let both = [0x00, 0x04].map(|opcode| Command::new(opcode, 0, &[queue.into()]));
        assert_eq!(both.map(|command| self.status(0, command)), [0, 0]);
    }

    pub fn use_shadow(&mut self) {
        let pages = self.pages(8192);
        assert_eq!(self.status(0, Command::new(0x7c, 0, &[]).prps(pages, pages + 4096)), 0);
        self.shadow = Some(pages);
    }

    /// `doorbell` is twice the queue, plus one for its completions.
    pub fn ring(&mut self, doorbell: usize, new: u16) {
        if let Some(shadow) = self.shadow.filter(|_| doorbell >= 2) {
            let word = |page| self.ram.atomic_u16(offset(shadow + page) + doorbell * 4).unwrap();
            let old = word(0).swap(new, Ordering::SeqCst);
            let event = word(4096).load(Ordering::SeqCst);
            if new.wrapping_sub(event).wrapping_sub(1) >= new.wrapping_sub(old) {
                return;
            }
        }
        self.traps += usize::from(doorbell >= 2);
        self.vmm.write(BAR, 0x1000 + doorbell * 4, new.into());
    }

    /// Returns the command's id.
    pub fn submit(&mut self, queue: usize, Command(mut dwords): Command) -> u16 {
        self.next_id = self.next_id.wrapping_add(1);
        dwords[0] |= u32::from(self.next_id) << 16;
        let pair = &mut self.pairs[queue];
        self.ram.store(offset(pair.submissions) + usize::from(pair.tail) * 64, &dwords);
        pair.tail = (pair.tail + 1) % pair.entries[0];
        self.ring(2 * queue, self.pairs[queue].tail);
        self.next_id
    }

    /// The completion that is `ahead` of the next to be taken, if it is there.
    pub fn peek(&self, queue: usize, ahead: u32) -> Option<Completion> {
        let Pair { completions, entries, taken, .. } = self.pairs[queue];
        let (lap, index) =
            ((taken + ahead) / u32::from(entries[1]), (taken + ahead) % u32::from(entries[1]));
        let at = offset(completions) + index as usize * 16;
        let tagged: u16 = self.ram.load(at + 14);
        fence(Ordering::Acquire);
        let (id, result) = (self.ram.load(at + 12), self.ram.load(at));
        (u32::from(tagged & 1) != lap % 2).then_some(Completion {
            id,
            status: tagged >> 1 & 0x7ff,
            result,
        })
    }

    #[track_caller]
    pub fn take(&mut self, queue: usize) -> Completion {
        let spun = (0..10_000).find_map(|_| self.peek(queue, 0));
        let completion = spun.unwrap_or_else(|| wait_for("a completion", || self.peek(queue, 0)));
        let pair = &mut self.pairs[queue];
        pair.taken += 1;
        let head = pair.taken % u32::from(pair.entries[1]);
        self.ring(2 * queue + 1, head.try_into().unwrap());
        completion
    }

    #[track_caller]
    pub fn call(&mut self, queue: usize, command: Command) -> Completion {
        let (id, completion) = (self.submit(queue, command), self.take(queue));
        assert_eq!(completion.id, id);
        completion
    }

    #[track_caller]
    pub fn status(&mut self, queue: usize, command: Command) -> u16 {
        self.call(queue, command).status
    }

    /// Runs an admin command that gives a page.
    #[track_caller]
    pub fn fetch(&mut self, command: Command) -> Vec<u8> {
        let page = self.pages(4096);
        assert_eq!(self.status(0, command.prps(page, 0)), 0);
        self.get(page, 4096)
    }
}
