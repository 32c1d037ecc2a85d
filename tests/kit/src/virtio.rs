//! A mock VMM with a mock virtio-blk driver. It lays out the rings by itself, from the specification.

use std::fs::File;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{Ordering, fence};

use rustix::fs::{MemfdFlags, memfd_create};
use vblk_os::{Slice, shm};
pub use vhost::vhost_user::Frontend;
use vhost::vhost_user::VhostUserFrontend;
use vhost::vhost_user::message::{VhostUserHeaderFlag, VhostUserInflight};
use vhost::{VhostBackend, VhostUserMemoryRegionInfo, VringConfigData};
use vmm_sys_util::eventfd::{EFD_NONBLOCK, EventFd};

use crate::wait_until;

pub const FLUSH_FEATURE: u64 = 1 << 9;
pub const EVENT_IDX: u64 = 1 << 29;
pub const NEXT: u16 = 1;
pub const WRITABLE: u16 = 2;
pub const INDIRECT: u16 = 4;
pub const IN: u32 = 0;
pub const OUT: u32 = 1;

pub const QUEUE_SIZE: u16 = 64;
/// Guest memory is two adjacent regions of this size.
pub const REGION: usize = 4 << 20;
const USER_BASE: u64 = 0x7000_0000_0000;
const DESCRIPTORS: usize = 0;
const AVAILABLE: usize = 0x1000;
const USED: usize = 0x2000;
const HEAP: usize = 0x3000;

/// Negotiates every feature but `without`.
pub fn negotiate(socket: UnixStream, without: u64) -> Frontend {
    let mut vmm = Frontend::from_stream(socket, 256);
    vmm.set_owner().unwrap();
    vmm.set_features(vmm.get_features().unwrap() & !without).unwrap();
    let protocol = vmm.get_protocol_features().unwrap();
    vmm.set_protocol_features(protocol).unwrap();
    vmm.set_hdr_flags(VhostUserHeaderFlag::NEED_REPLY);
    vmm
}

pub fn has_ended(vmm: &Frontend) -> bool {
    vmm.get_features().is_err()
}

/// An address, a length and flags.
pub type Buffer = (usize, usize, u16);

pub fn header(kind: u32, sector: u64) -> Vec<u8> {
    [u64::from(kind).to_le_bytes(), sector.to_le_bytes()].concat()
}

pub struct Guest {
    pub file: File,
    pub ram: Slice,
    pub index: usize,
    event_idx: bool,
    kick: EventFd,
    pub call: EventFd,
    pub error: EventFd,
    inflight: Option<(VhostUserInflight, File)>,
    /// Whether the VMM keeps an inflight region.
    pub keeps_a_record: bool,
    pub heap: usize,
    next_descriptor: u16,
    pub available: u16,
    pub kicks: usize,
}

impl Guest {
    pub fn new(without: u64) -> Self {
        let file = File::from(memfd_create("ram", MemfdFlags::CLOEXEC).unwrap());
        file.set_len(2 * REGION as u64).unwrap();
        let [kick, call, error] = [(); 3].map(|()| EventFd::new(EFD_NONBLOCK).unwrap());
        Self {
            ram: shm::map(&file).unwrap(),
            file,
            index: 0,
            event_idx: without & EVENT_IDX == 0,
            kick,
            call,
            error,
            inflight: None,
            keeps_a_record: true,
            heap: HEAP,
            next_descriptor: 0,
            available: 0,
            kicks: 0,
        }
    }

    pub fn region(&self, number: usize) -> VhostUserMemoryRegionInfo {
        let start = (number * REGION) as u64;
        VhostUserMemoryRegionInfo {
            guest_phys_addr: start,
            memory_size: REGION as u64,
            userspace_addr: USER_BASE + start,
            mmap_offset: start,
            mmap_handle: self.file.as_raw_fd(),
        }
    }

    /// Does all that QEMU does to start a queue, short of enabling it.
    pub fn describe(&mut self, vmm: &mut Frontend) {
        self.describe_in_steps(vmm, &mut || {});
    }

    /// Describes the queue, and calls `between` after each message.
    pub fn describe_in_steps(&mut self, vmm: &mut Frontend, between: &mut dyn FnMut()) {
        let mut step = |result: vhost::Result<()>| {
            result.unwrap();
            between();
        };
        if self.keeps_a_record && self.inflight.is_none() {
            let wanted = VhostUserInflight::new(0, 0, 256, QUEUE_SIZE);
            step(vmm.get_inflight_fd(&wanted).map(|region| self.inflight = Some(region)));
        }
        if let Some((at, file)) = &self.inflight {
            step(vmm.set_inflight_fd(at, file.as_raw_fd()));
        }
        step(vmm.set_mem_table(&[self.region(1), self.region(0)]).map(drop));
        let rings = VringConfigData {
            queue_max_size: QUEUE_SIZE,
            queue_size: QUEUE_SIZE,
            desc_table_addr: USER_BASE + DESCRIPTORS as u64,
            avail_ring_addr: USER_BASE + AVAILABLE as u64,
            used_ring_addr: USER_BASE + USED as u64,
            ..VringConfigData::default()
        };
        step(vmm.set_vring_num(self.index, QUEUE_SIZE));
        step(vmm.set_vring_base(self.index, self.used()));
        step(vmm.set_vring_addr(self.index, &rings));
        step(vmm.set_vring_kick(self.index, &self.kick));
        step(vmm.set_vring_call(self.index, &self.call));
        step(vmm.set_vring_err(self.index, &self.error));
    }

    pub fn attach(&mut self, vmm: &mut Frontend) {
        self.describe(vmm);
        vmm.set_vring_enable(self.index, true).unwrap();
    }

    /// What a device reset does to the guest's side.
    pub fn reset(&mut self) {
        self.ram.slice(0, HEAP).zero();
        (self.available, self.inflight) = (0, None);
    }

    /// Makes the rings those of a queue that has already served this many requests.
    pub fn skip_to(&mut self, index: u16) {
        self.available = index;
        self.store(AVAILABLE + 2, index);
        self.store(USED + 2, index);
    }

    fn load(&self, at: usize) -> u16 {
        u16::from_le(self.ram.atomic_u16(at).unwrap().load(Ordering::SeqCst))
    }

    fn store(&self, at: usize, value: u16) {
        self.ram.atomic_u16(at).unwrap().store(value.to_le(), Ordering::SeqCst);
    }

    pub fn put(&mut self, bytes: &[u8]) -> usize {
        self.ram.write(self.heap, bytes);
        self.heap += bytes.len();
        self.heap - bytes.len()
    }

    pub fn get(&self, at: usize, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.ram.read(at, &mut bytes);
        bytes
    }

    pub fn descriptor(&self, at: usize, (address, len, flags): Buffer, next: u16) {
        let rest = len as u64 | u64::from(flags) << 32 | u64::from(next) << 48;
        self.ram.store(at, &[(address as u64).to_le(), rest.to_le()]);
    }

    /// Links `buffers` in the queue's own table, and returns the head.
    pub fn chain(&mut self, buffers: &[Buffer]) -> u16 {
        let head = self.next_descriptor;
        for (n, &(address, len, flags)) in buffers.iter().enumerate() {
            let at = DESCRIPTORS + 16 * usize::from(self.next_descriptor);
            self.next_descriptor = (self.next_descriptor + 1) % QUEUE_SIZE;
            let more = if n + 1 < buffers.len() { NEXT } else { 0 };
            self.descriptor(at, (address, len, flags | more), self.next_descriptor);
        }
        head
    }

    /// Links `buffers` in a table of their own, and returns a descriptor for it.
    pub fn table(&mut self, buffers: &[Buffer]) -> Buffer {
        let table = self.put(&vec![0; 16 * buffers.len()]);
        for (&(address, len, flags), next) in buffers.iter().zip(1u16..) {
            let more = if usize::from(next) < buffers.len() { NEXT } else { 0 };
            self.descriptor(table + 16 * usize::from(next - 1), (address, len, flags | more), next);
        }
        (table, 16 * buffers.len(), INDIRECT)
    }

    /// Kicks only if the device has asked for that.
    pub fn offer(&mut self, head: u16) {
        let old = self.available;
        self.store(AVAILABLE + 4 + 2 * usize::from(old % QUEUE_SIZE), head);
        self.available = old.wrapping_add(1);
        self.store(AVAILABLE + 2, self.available);
        fence(Ordering::SeqCst);
        let event = self.load(USED + 4 + 8 * usize::from(QUEUE_SIZE));
        if if self.event_idx { event == old } else { self.load(USED) == 0 } {
            self.kick();
        }
    }

    pub fn kick(&mut self) {
        self.kicks += 1;
        self.kick.write(1).unwrap();
    }

    /// Asks for a call at the next completion, or for none.
    pub fn want_calls(&self, wanted: bool) {
        if self.event_idx {
            let event = self.used().wrapping_sub((!wanted).into());
            self.store(AVAILABLE + 4 + 2 * usize::from(QUEUE_SIZE), event);
        } else {
            self.store(AVAILABLE, (!wanted).into());
        }
    }

    /// Makes a plain write to the call handle wait for ever.
    pub fn jam_call(&self) {
        // SAFETY: `self.call` keeps it open for longer than this borrow.
        #[allow(unsafe_code)]
        let call = unsafe { BorrowedFd::borrow_raw(self.call.as_raw_fd()) };
        let _ = self.call.read();
        self.call.write(u64::MAX - 1).unwrap();
        rustix::io::ioctl_fionbio(call, false).unwrap();
    }

    pub fn used(&self) -> u16 {
        self.load(USED + 2)
    }

    /// The head and the length of a used entry.
    pub fn used_entry(&self, index: u16) -> [u32; 2] {
        self.ram.load::<[u32; 2]>(USED + 4 + 8 * usize::from(index % QUEUE_SIZE)).map(u32::from_le)
    }

    /// Completes a request as a router would that died just after publishing it.
    pub fn forge_completion(&self, head: u16) {
        let at = USED + 4 + 8 * usize::from(self.used() % QUEUE_SIZE);
        self.ram.store(at, &u32::from(head).to_le());
        self.store(USED + 2, self.used().wrapping_add(1));
    }

    pub fn wait_for_all(&self) {
        wait_until("every request to be answered", || self.used() == self.available);
    }

    /// Offers a request that takes one descriptor of the queue. Returns where its status goes.
    pub fn send(&mut self, kind: u32, sector: u64, data: &[Buffer]) -> usize {
        let (header, status) = (self.put(&header(kind, sector)), self.put(&[0xff]));
        let table = self.table(&[&[(header, 16, 0)], data, &[(status, 1, WRITABLE)]].concat());
        let head = self.chain(&[table]);
        self.offer(head);
        status
    }

    pub fn request(&mut self, kind: u32, sector: u64, data: &[Buffer]) -> u8 {
        let status = self.send(kind, sector, data);
        self.wait_for_all();
        self.ram.load(status)
    }

    pub fn send_write(&mut self, sector: u64, bytes: &[u8]) -> usize {
        let data = self.put(bytes);
        self.send(OUT, sector, &[(data, bytes.len(), 0)])
    }

    pub fn read(&mut self, sector: u64, len: usize) -> Vec<u8> {
        let data = self.put(&vec![0xee; len]);
        assert_eq!(self.request(IN, sector, &[(data, len, WRITABLE)]), 0);
        self.get(data, len)
    }
}
