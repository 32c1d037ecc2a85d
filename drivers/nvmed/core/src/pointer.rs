//! Tells the drive where a command's data is: by PRP entries (4.3), or by an SGL (4.4).

use vblk_nvme::command::{Descriptor, USES_SGL};
use vblk_nvme::{Command, PAGE_BYTES};
use zerocopy::little_endian::U64;
use zerocopy::transmute;

use crate::Dma;
use crate::memory::{Access, LIST_BYTES};

const PAGE: u64 = PAGE_BYTES as u64;
/// The first is in the command, and the others in its list.
const MAX_PAGES: u64 = 1 + (LIST_BYTES / size_of::<U64>()) as u64;
const MAX_DESCRIPTORS: usize = LIST_BYTES / size_of::<Descriptor>();
/// Drives walk PRP lists faster than SGLs, unless a descriptor stands for this much.
const WORTH_A_DESCRIPTOR: u64 = 32 << 10;

/// Memory that is contiguous as the device sees it. Both numbers are multiples of 4.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Run {
    pub address: u64,
    pub len: u64,
}

/// The part of `runs` that starts `skip` bytes in, and is up to `len` long.
#[inline]
fn window(
    runs: impl Iterator<Item = Run> + Clone,
    skip: u64,
    len: u64,
) -> impl Iterator<Item = Run> + Clone {
    let cut = runs.scan((skip, len), |(skip, left), run| {
        let start = run.len.min(*skip);
        let len = (run.len - start).min(*left);
        let wanted = *left > 0;
        (*skip, *left) = (*skip - start, *left - len);
        wanted.then_some(Run { address: run.address + start, len })
    });
    cut.filter(|run| run.len > 0)
}

/// How much of `runs` PRP entries can describe: all but the first start a page, and all but the
/// last end one.
#[inline]
fn prp_reach(mut runs: impl Iterator<Item = Run>) -> u64 {
    let Some(first) = runs.next() else { return 0 };
    let (mut len, mut end) = (first.len, first.address + first.len);
    for run in runs {
        if (end | run.address) % PAGE != 0 {
            break;
        }
        (len, end) = (len + run.len, run.address + run.len);
    }
    len.min(MAX_PAGES * PAGE - first.address % PAGE)
}

/// Where one command's list goes, and what the drive can follow.
pub(crate) struct Pointer<'a, D> {
    pub memory: &'a D,
    pub list: usize,
    pub sgl: bool,
}

impl<D: Dma> Pointer<'_, D> {
    /// Points a command at as many whole blocks of `runs`, from `skip` on and up to `limit`
    /// bytes, as one command can take. Returns how many bytes that is, which may be none.
    #[inline]
    pub fn point(
        &self,
        command: &mut Command,
        runs: impl Iterator<Item = Run> + Clone,
        (skip, limit): (u64, u64),
        block_shift: u8,
    ) -> u64 {
        let runs = window(runs, skip, limit);
        let whole = |len: u64| len >> block_shift << block_shift;
        let by_prp = whole(prp_reach(runs.clone()));
        if self.sgl && (by_prp < limit || limit >= WORTH_A_DESCRIPTOR) {
            let described = runs.clone().take(MAX_DESCRIPTORS);
            let (count, len) =
                described.fold((0, 0), |(count, len), run| (count + 1, len + run.len));
            if whole(len) > by_prp || (whole(len) == by_prp && len >= count * WORTH_A_DESCRIPTOR) {
                self.write_sgl(command, window(runs, 0, whole(len)));
                return whole(len);
            }
        }
        self.write_prp(command, window(runs, 0, by_prp));
        by_prp
    }

    #[inline]
    fn write_prp(&self, command: &mut Command, runs: impl Iterator<Item = Run>) {
        let mut count = 0;
        for run in runs {
            let mut address = run.address;
            while address < run.address + run.len {
                match count {
                    0 | 1 => command.data[count] = address.into(),
                    _ => self.memory.store(self.list + (count - 1) * 8, &U64::new(address)),
                }
                (count, address) = (count + 1, (address | (PAGE - 1)) + 1);
            }
        }
        if count > 2 {
            self.memory.store(self.list, &command.data[1]);
            command.data[1] = self.memory.address_of(self.list).into();
        }
    }

    fn write_sgl(&self, command: &mut Command, runs: impl Iterator<Item = Run>) {
        let (mut first, mut bytes) = (Descriptor::new(Descriptor::DATA_BLOCK, 0, 0), 0u16);
        for run in runs {
            let len = run.len.try_into().expect("a command moves at most 256 MiB");
            first = Descriptor::new(Descriptor::DATA_BLOCK, run.address, len);
            self.memory.store(self.list + usize::from(bytes), &first);
            bytes += 16;
        }
        if bytes > 16 {
            let list = self.memory.address_of(self.list);
            first = Descriptor::new(Descriptor::LAST_SEGMENT, list, bytes.into());
        }
        (command.flags, command.data) = (USES_SGL, transmute!(first));
    }
}
