//! The mock NVMe driver as a client for a [`crate::Load`]. It sleeps until it is interrupted, so a
//! lost interrupt or doorbell shows as a hang.

use std::io;
use std::path::Path;

use crate::load::Device;
use crate::nvme_host::{CSTS, Command, Host};
use crate::vfio_user::BAR;
use crate::{KIB, Op};

const QUEUE: u16 = 1;
/// Hardly more than the slots, so that entries are reused while their commands are in flight.
const SUBMISSIONS: u16 = 40;
/// Fewer than the slots, so that completions have to wait for room.
const COMPLETIONS: u16 = 16;
const SLOTS: usize = 32;
const SLOT_LEN: usize = 128 * KIB;
const SECTOR: usize = 512;
/// How many commands pass between two chores.
const CHORE_PERIOD: u64 = 32;

struct Slot {
    address: u64,
    buffer: Vec<u8>,
    in_flight: Option<(u16, Op)>,
}

// SAFETY: `Host` is kept to one thread only by the reference count of its RAM, and no other slice of
// that exists: the field is private, and no method gives one out.
#[allow(unsafe_code)]
unsafe impl Send for NvmeDisk {}

pub struct NvmeDisk {
    host: Host,
    slots: Vec<Slot>,
    submitted: u64,
}

impl NvmeDisk {
    pub fn connect(socket: &Path, shadows_doorbells: bool) -> Self {
        let mut host = Host::connect(socket);
        host.create(QUEUE, [SUBMISSIONS, COMPLETIONS]);
        host.create(QUEUE + 1, [2; 2]);
        host.delete(QUEUE + 1);
        if shadows_doorbells {
            host.use_shadow();
        }
        let mut slot =
            || Slot { address: host.pages(SLOT_LEN), buffer: vec![0; SLOT_LEN], in_flight: None };
        let slots = (0..SLOTS).map(|_| slot()).collect();
        Self { host, slots, submitted: 0 }
    }

    /// Keeps the admin queue and the registers busy too, with things that must be done only once.
    fn do_a_chore(&mut self) {
        const ARBITRATION: u32 = 1;
        let value = u32::from(self.submitted.to_le_bytes()[1]) << 8;
        assert_eq!(self.host.status(0, Command::new(0x09, 0, &[ARBITRATION, value])), 0);
        self.host.create_again(QUEUE + 1);
        assert_eq!(self.host.vmm.read(BAR, CSTS), 1);
        self.host.delete(QUEUE + 1);
        assert_eq!(self.host.call(0, Command::new(0x0a, 0, &[ARBITRATION])).result, value);
    }
}

impl Device for NvmeDisk {
    fn buffer(&mut self, slot: usize) -> &mut [u8] {
        &mut self.slots[slot].buffer
    }

    fn submit(&mut self, slot: usize, op: Op) {
        let Slot { address, buffer, in_flight } = &mut self.slots[slot];
        assert!(in_flight.is_none(), "slot {slot} is in flight");
        let ranged = |opcode, offset: usize, len: usize, flags: u32| {
            let [first, last] =
                [offset / SECTOR, len / SECTOR - 1].map(|it| it.try_into().unwrap());
            Command::new(opcode, 1, &[first, 0, flags | last])
        };
        let command = match op {
            Op::Read(offset, len) | Op::Write(offset, len) => {
                self.host.put(*address, &buffer[..len]);
                let opcode = if matches!(op, Op::Read(..)) { 2 } else { 1 };
                ranged(opcode, offset, len, 0).sgl([*address, len as u64])
            }
            Op::Zero { offset, len, unmap } => ranged(8, offset, len, u32::from(unmap) << 25),
            Op::Flush => Command::new(0, 1, &[]),
            Op::Discard(..) => unreachable!("a load does not discard"),
        };
        *in_flight = Some((self.host.submit(QUEUE.into(), command), op));
        self.submitted += 1;
        if self.submitted.is_multiple_of(CHORE_PERIOD) {
            self.do_a_chore();
        }
    }

    fn complete(&mut self, done: &mut Vec<(usize, io::Result<()>)>) {
        self.host.vmm.interrupts(QUEUE.into());
        while self.host.peek(QUEUE.into(), 0).is_some() {
            let completion = self.host.take(QUEUE.into());
            let is_its = |slot: &Slot| slot.in_flight.is_some_and(|(id, _)| id == completion.id);
            let index = self.slots.iter().position(is_its).expect("a command completed twice");
            let slot = &mut self.slots[index];
            if let Some((_, Op::Read(_, len))) = slot.in_flight.take() {
                slot.buffer[..len].copy_from_slice(&self.host.get(slot.address, len));
            }
            let error = || io::Error::other(format!("status {:#x}", completion.status));
            done.push((index, (completion.status == 0).then_some(()).ok_or_else(error)));
        }
    }

    fn is_idle(&self) -> bool {
        self.slots.iter().all(|slot| slot.in_flight.is_none())
    }

    fn read(&mut self, offset: usize, len: usize) -> io::Result<Vec<u8>> {
        let (mut data, mut done) = (Vec::with_capacity(len), Vec::new());
        while data.len() < len {
            let piece = SLOT_LEN.min(len - data.len());
            self.buffer(0).fill(0xa5);
            self.submit(0, Op::Read(offset + data.len(), piece));
            while done.is_empty() {
                self.complete(&mut done);
            }
            done.remove(0).1?;
            data.extend(&self.buffer(0)[..piece]);
        }
        Ok(data)
    }
}
