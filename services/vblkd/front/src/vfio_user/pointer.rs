//! Finds a command's data in the guest's memory, by PRP entries (4.3) or by an SGL (4.4).
//!
//! The guest may change its lists at any time. Each entry is read once, and then checked.

use vblk_nvme::command::Descriptor;
use vblk_nvme::{Command, PAGE_BYTES, Status};
use vblk_os::Slice;
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, IntoBytes, transmute};

use crate::guest_memory::{GuestAddress, Memory};
use crate::nvme::Outcome;

const PAGE: u64 = PAGE_BYTES as u64;
/// Those that only lead to more count too, so a list that loops ends.
const MAX_DESCRIPTORS: u32 = 1024;

struct Collector<'a> {
    memory: &'a Memory,
    data: &'a mut Vec<Slice>,
    /// The address and length of what is not in `data` yet, as its neighbour may follow.
    run: (u64, u64),
}

impl Collector<'_> {
    #[inline]
    fn add(&mut self, address: u64, len: u64) -> Outcome<()> {
        if self.run.0.checked_add(self.run.1) != Some(address) {
            self.end_run()?;
            self.run.0 = address;
        }
        self.run.1 += len;
        Ok(())
    }

    #[inline]
    fn end_run(&mut self) -> Outcome<()> {
        let (mut address, mut left) = std::mem::take(&mut self.run);
        while left > 0 {
            let (region, offset) =
                self.memory.find(GuestAddress(address)).ok_or(Status::TRANSFER_ERROR)?;
            let len = (region.len() - offset).min(left.try_into().unwrap_or(usize::MAX));
            self.data.push(region.slice(offset, len));
            (address, left) = (address + len as u64, left - len as u64);
        }
        Ok(())
    }

    #[inline]
    fn load<T: FromBytes + IntoBytes>(&self, address: u64) -> Outcome<T> {
        let mut value = T::new_zeroed();
        self.memory
            .read(GuestAddress(address), value.as_mut_bytes())
            .or(Err(Status::TRANSFER_ERROR))?;
        Ok(value)
    }

    #[inline]
    fn follow_prps(&mut self, [first, second]: [u64; 2], len: u64) -> Outcome<()> {
        let aligned = |address: u64, to| {
            address.is_multiple_of(to).then_some(address).ok_or(Status::INVALID_PRP_OFFSET)
        };
        let here = len.min(PAGE - first % PAGE);
        self.add(aligned(first, 4)?, here)?;
        let mut left = len - here;
        if left <= PAGE {
            return if left == 0 { Ok(()) } else { self.add(aligned(second, PAGE)?, left) };
        }
        let mut list = aligned(second, 8)?;
        while left > 0 {
            let page = aligned(self.load::<U64>(list)?.get(), PAGE)?;
            if list % PAGE == PAGE - 8 && left > PAGE {
                list = page;
            } else {
                self.add(page, left.min(PAGE))?;
                (list, left) = (list.wrapping_add(8), left - left.min(PAGE));
            }
        }
        Ok(())
    }

    fn follow_sgl(&mut self, command: &Command, mut left: u64) -> Outcome<()> {
        let mut descriptor: Descriptor = transmute!(command.data);
        // Where the rest of this segment is, how many it has, and whether another may follow.
        let (mut next, mut more, mut is_last) = (0, 0, false);
        for _ in 0..MAX_DESCRIPTORS {
            let (address, len) = (descriptor.address.get(), descriptor.len.get());
            match descriptor.kind {
                Descriptor::DATA_BLOCK if left <= len.into() && command.may_have_excess() => {
                    return self.add(address, left);
                }
                Descriptor::DATA_BLOCK => {
                    left = left.checked_sub(len.into()).ok_or(Status::INVALID_SGL_LENGTH)?;
                    self.add(address, len.into())?;
                }
                Descriptor::SEGMENT | Descriptor::LAST_SEGMENT if more > 0 => {
                    return Err(Status::TOO_MANY_DESCRIPTORS);
                }
                Descriptor::SEGMENT | Descriptor::LAST_SEGMENT
                    if is_last || len == 0 || len % 16 != 0 =>
                {
                    return Err(Status::INVALID_SGL_SEGMENT);
                }
                kind @ (Descriptor::SEGMENT | Descriptor::LAST_SEGMENT) => {
                    (next, more, is_last) = (address, len / 16, kind == Descriptor::LAST_SEGMENT);
                }
                _ => return Err(Status::INVALID_SGL_TYPE),
            }
            if more == 0 {
                return if left == 0 { Ok(()) } else { Err(Status::INVALID_SGL_LENGTH) };
            }
            descriptor = self.load(next)?;
            (next, more) = (next.wrapping_add(16), more - 1);
        }
        Err(Status::TOO_MANY_DESCRIPTORS)
    }
}

/// Fills `data`, which is empty, with `len` bytes. An error leaves it empty.
#[inline]
pub fn resolve(command: &Command, len: u32, memory: &Memory, data: &mut Vec<Slice>) -> Outcome<()> {
    let mut collector = Collector { memory, data, run: (0, 0) };
    let result = match command.pointer_kind() {
        _ if len == 0 => return Ok(()),
        0 => collector.follow_prps(command.data.map(U64::get), len.into()),
        1 | 2 => collector.follow_sgl(command, len.into()),
        _ => Err(Status::INVALID_FIELD),
    };
    result.and_then(|()| collector.end_run()).inspect_err(|_| data.clear())
}
