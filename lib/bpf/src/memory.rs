//! Every load and store of a program, each checked against the one region that it is aimed at.
//!
//! Another process may use the maps meanwhile, so they are touched only as whole atomic words. An
//! access within one word is atomic, and a store never disturbs the bytes beside it.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::FRAME_BYTES;
use crate::address::{self, CONTEXT, FIRST_CONSTANT, FIRST_MAP, STACK, split};
use crate::data::Data;

pub(crate) struct Memory<'a, M> {
    pub context: &'a mut [u8],
    pub stack: &'a mut [u8],
    /// Where the frame of the running function starts. What lies below belongs to no call.
    pub floor: usize,
    pub maps: &'a [M],
    pub data: &'a Data,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Access {
    Read,
    Write,
    Atomic,
}

impl<M: AsRef<[AtomicU64]>> Memory<'_, M> {
    #[inline(always)]
    pub fn load<const N: usize>(&self, address: u64) -> Option<u64> {
        let (region, offset) = split(address)?;
        let bytes = match region {
            CONTEXT => &*self.context,
            STACK if offset >= self.floor => &*self.stack,
            FIRST_CONSTANT.. => self.constant(region)?,
            _ => return load_words::<N>(self.map(region, offset + N)?, offset),
        };
        let mut value = [0; 8];
        value[..N].copy_from_slice(bytes.get(offset..offset + N)?);
        Some(u64::from_le_bytes(value))
    }

    #[inline(always)]
    pub fn store<const N: usize>(&mut self, address: u64, value: u64) -> Option<()> {
        let (region, offset) = split(address)?;
        let bytes = match region {
            CONTEXT => &mut *self.context,
            STACK if offset >= self.floor => &mut *self.stack,
            _ => return store_words::<N>(self.map(region, offset + N)?, offset, value),
        };
        bytes.get_mut(offset..offset + N)?.copy_from_slice(&value.to_le_bytes()[..N]);
        Some(())
    }

    /// Changes an aligned value in one step, and returns what it was.
    #[inline(always)]
    pub fn update<const N: usize>(
        &mut self,
        address: u64,
        new: impl Fn(u64) -> u64,
    ) -> Option<u64> {
        let (region, offset) = split(address).filter(|(_, offset)| offset.is_multiple_of(N))?;
        if let Some(words) = self.map(region, offset + N) {
            return Some(update_word::<N>(words.get(offset / 8)?, offset % 8, new));
        }
        let old = self.load::<N>(address)?;
        self.store::<N>(address, new(old)).map(|()| old)
    }

    /// The words of a map that has at least `end` bytes.
    #[inline(always)]
    fn map(&self, region: usize, end: usize) -> Option<&[AtomicU64]> {
        let index = region.wrapping_sub(FIRST_MAP);
        (end <= *self.data.map_bytes.get(index)?).then_some(self.maps.get(index)?.as_ref())
    }

    #[inline(always)]
    fn constant(&self, region: usize) -> Option<&[u8]> {
        self.data.read_only.get(self.data.constants.get(region - FIRST_CONSTANT)?.range.clone())
    }

    /// Why an access has failed. It takes `self` so that the fields can live in registers.
    #[cold]
    pub fn explain(self, access: Access, bytes: usize, address: u64) -> String {
        let verb = match access {
            Access::Read => "reads",
            Access::Write => "writes",
            Access::Atomic => "atomically changes",
        };
        let what = format!("it {verb} {bytes} byte{}", if bytes == 1 { "" } else { "s" });
        let (region, offset) = address::nearest(address);
        let map = region.wrapping_sub(FIRST_MAP);
        let constant = self.data.constants.get(region.wrapping_sub(FIRST_CONSTANT));
        let (name, size) = match (region, self.data.maps.get(map), constant) {
            (CONTEXT, ..) => ("the context".into(), self.context.len()),
            (STACK, ..) => ("the stack".into(), self.stack.len()),
            (_, Some(it), _) => {
                let given = self.maps.get(map).map_or(0, |words| size_of_val(words.as_ref()));
                (format!("the map `{}`", it.name), given.min(self.data.map_bytes[map]))
            }
            (.., Some(it)) if access == Access::Read => {
                (format!("the constant `{}`", it.name), it.range.len())
            }
            (.., Some(it)) => return format!("{what} of the constant `{}`", it.name),
            _ if address < 4096 => return format!("{what} at {address:#x}, by a null pointer"),
            _ => return format!("{what} at {address:#x}, which is not the address of anything"),
        };
        let start = if region == STACK { self.floor } else { 0 };
        if usize::try_from(offset).is_ok_and(|offset| offset >= start && offset + bytes <= size) {
            format!("{what} of {name} at an address that is not a multiple of {bytes}")
        } else if region == STACK {
            let offset = i128::from(offset) - (self.floor + FRAME_BYTES) as i128;
            let sign = if offset < 0 { '-' } else { '+' };
            format!("{what} at r10 {sign} {}, outside the stack", offset.abs())
        } else {
            format!("{what} at offset {offset} of {name}, which has {size}")
        }
    }
}

const fn mask(bytes: usize) -> u64 {
    u64::MAX >> (64 - 8 * bytes)
}

#[inline(always)]
fn load_words<const N: usize>(words: &[AtomicU64], offset: usize) -> Option<u64> {
    let (index, skip) = (offset / 8, offset % 8);
    let mut value = words.get(index)?.load(Relaxed) >> (8 * skip);
    if skip + N > 8 {
        value |= words.get(index + 1)?.load(Relaxed) << (64 - 8 * skip);
    }
    Some(value & mask(N))
}

#[inline(always)]
fn store_words<const N: usize>(words: &[AtomicU64], offset: usize, value: u64) -> Option<()> {
    let (index, skip) = (offset / 8, offset % 8);
    if skip + N > 8 {
        store_across(words.get(index..index + 2)?, skip, &value.to_le_bytes()[..N]);
    } else if N == 8 {
        words.get(index)?.store(value, Relaxed);
    } else {
        update_word::<N>(words.get(index)?, skip, |_| value);
    }
    Some(())
}

#[cold]
fn store_across(words: &[AtomicU64], skip: usize, bytes: &[u8]) {
    for (offset, &byte) in (skip..).zip(bytes) {
        update_word::<1>(&words[offset / 8], offset % 8, |_| byte.into());
    }
}

#[inline(always)]
fn update_word<const N: usize>(word: &AtomicU64, skip: usize, new: impl Fn(u64) -> u64) -> u64 {
    let shift = 8 * skip;
    let field = |word: u64| word >> shift & mask(N);
    let change = |word| Some(word & !(mask(N) << shift) | (new(field(word)) & mask(N)) << shift);
    let (Ok(old) | Err(old)) = word.fetch_update(Relaxed, Relaxed, change);
    field(old)
}
