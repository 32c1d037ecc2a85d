//! Finding a driver's memory for its device. Without an IOMMU that means physical addresses.
//!
//! Once a page of shared memory has been touched, it neither moves nor goes for as long as anyone
//! holds that memory's handle. The supervisor does, until the device is known to have let go.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use syscall::CallFlags;
use zerocopy::IntoBytes;

use super::super::number;
use crate::grant::PAGE;
use crate::memory::Mapping;

/// Memory as the device sees it: the address of each page.
#[derive(Clone, Debug)]
pub struct DmaMap(Arc<[u64]>);

impl DmaMap {
    /// The addresses and lengths that make up a range, if it is inside.
    #[inline]
    pub fn runs(&self, mut offset: u64, len: u64) -> Option<impl Iterator<Item = (u64, u64)>> {
        let end = offset.checked_add(len).filter(|end| *end <= self.0.len() as u64 * PAGE)?;
        let address = |at: u64| Some(self.0.get(usize::try_from(at / PAGE).ok()?)? + at % PAGE);
        Some(std::iter::from_fn(move || {
            let (start, first) = (offset, address(offset).filter(|_| offset < end)?);
            while offset < end && address(offset) == Some(first + offset - start) {
                offset = end.min((offset + 1).next_multiple_of(PAGE));
            }
            Some((first, offset - start))
        }))
    }
}

/// The handle that translates our addresses.
pub struct Iommu(OwnedFd);

impl Iommu {
    pub(crate) fn new(translation: OwnedFd) -> Self {
        Self(translation)
    }

    /// There is nothing to take away.
    pub fn clear(&mut self) -> io::Result<()> {
        Ok(())
    }

    /// Finds `len` bytes of shared memory, from the page-aligned `offset`. They do not stay in
    /// our own address space.
    pub fn map(&mut self, memory: impl AsFd, offset: u64, len: u64) -> io::Result<DmaMap> {
        let mapping = Mapping::shared(memory, offset, len.try_into().map_err(io::Error::other)?)?;
        let translate = |at: usize| {
            // Only a page that has been touched has an address.
            mapping.touch(at);
            let mut page = mapping.base.addr() + at;
            libredox::call::call_rw(number(&self.0), page.as_mut_bytes(), CallFlags::empty(), &[])?;
            Ok(page as u64)
        };
        let pages = (0..mapping.len).step_by(syscall::PAGE_SIZE).map(translate);
        pages.collect::<io::Result<_>>().map(DmaMap)
    }

    pub fn unmap(&mut self, _map: &DmaMap) -> io::Result<()> {
        Ok(())
    }
}
