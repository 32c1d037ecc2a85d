//! The VFIO calls that are used, as safe functions.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_int};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use vfio_bindings::bindings::vfio::*;

const fn request(number: u32) -> u32 {
    (VFIO_TYPE as u32) << 8 | (VFIO_BASE + number)
}

const SET_IOMMU: u32 = request(2);
const GROUP_STATUS: u32 = request(3);
const SET_CONTAINER: u32 = request(4);
const GET_DEVICE: u32 = request(6);
const REGION_INFO: u32 = request(8);
const IRQ_INFO: u32 = request(9);
const SET_IRQS: u32 = request(10);
pub const MAP_DMA: u32 = request(13);
pub const UNMAP_DMA: u32 = request(14);

/// # Safety
/// `argument` is what the kernel expects for `request`.
unsafe fn ioctl<T>(handle: impl AsFd, request: u32, argument: *mut T) -> io::Result<c_int> {
    // SAFETY: the handle is open, and the caller vouches for the argument.
    match unsafe { libc::ioctl(handle.as_fd().as_raw_fd(), request as _, argument) } {
        ..0 => Err(io::Error::last_os_error()),
        result => Ok(result),
    }
}

fn size<T>() -> u32 {
    size_of::<T>().try_into().expect("a small struct")
}

/// Whether no device in the group is bound to a kernel driver that does DMA.
pub fn is_viable(group: impl AsFd) -> io::Result<bool> {
    let mut status = vfio_group_status { argsz: size::<vfio_group_status>(), flags: 0 };
    // SAFETY: the struct is the request's, and says its own size.
    unsafe { ioctl(group, GROUP_STATUS, &raw mut status) }?;
    Ok(status.flags & VFIO_GROUP_FLAGS_VIABLE != 0)
}

/// Gives the group an address space of its own, in which nothing is mapped.
pub fn join(group: impl AsFd, container: impl AsFd) -> io::Result<()> {
    let mut number = container.as_fd().as_raw_fd();
    // SAFETY: the first request reads a handle's number, and the second takes a plain number.
    unsafe {
        ioctl(group, SET_CONTAINER, &raw mut number)?;
        let kind = std::ptr::without_provenance_mut::<()>(VFIO_TYPE1v2_IOMMU as usize);
        ioctl(container, SET_IOMMU, kind).map(drop)
    }
}

pub fn open_device(group: impl AsFd, name: &CStr) -> io::Result<OwnedFd> {
    // SAFETY: the request only reads the string, and returns a new handle that is ours alone.
    unsafe { Ok(OwnedFd::from_raw_fd(ioctl(group, GET_DEVICE, name.as_ptr().cast_mut())?)) }
}

/// Where a BAR, or the configuration space, lies in the device's file, and how long it is.
pub fn region(device: impl AsFd, index: u32) -> io::Result<(u64, u64)> {
    let argsz = size::<vfio_region_info>();
    let mut info = vfio_region_info { argsz, index, ..Default::default() };
    // SAFETY: the struct is the request's, and says its own size.
    unsafe { ioctl(device, REGION_INFO, &raw mut info) }?;
    Ok((info.offset, info.size))
}

pub fn interrupt_count(device: impl AsFd, index: u32) -> io::Result<u32> {
    let mut info = vfio_irq_info { argsz: size::<vfio_irq_info>(), index, ..Default::default() };
    // SAFETY: the struct is the request's, and says its own size.
    unsafe { ioctl(device, IRQ_INFO, &raw mut info) }?;
    Ok(info.count)
}

/// Has the first interrupts of a kind ring these doorbells.
pub fn set_interrupts(device: impl AsFd, index: u32, bells: &[BorrowedFd]) -> io::Result<()> {
    let count = u32::try_from(bells.len()).map_err(io::Error::other)?;
    let flags = VFIO_IRQ_SET_DATA_EVENTFD | VFIO_IRQ_SET_ACTION_TRIGGER;
    let mut words = vec![size::<vfio_irq_set>() + count * 4, flags, index, 0, count];
    words.extend(bells.iter().map(|bell| bell.as_raw_fd().cast_unsigned()));
    // SAFETY: these are the words of a `vfio_irq_set`, and then as many handles as it says.
    match unsafe { ioctl(device, SET_IRQS, words.as_mut_ptr()) }? {
        0 => Ok(()),
        fewer => Err(io::Error::other(format!("only {fewer} of {count} interrupts are to be had"))),
    }
}

/// Pins `len` bytes at `start` of our address space, and shows them to the device at `iova`.
///
/// # Safety
/// The device may write to that memory until it is unmapped.
pub unsafe fn map(container: impl AsFd, start: usize, len: u64, iova: u64) -> io::Result<()> {
    let mut map = vfio_iommu_type1_dma_map {
        argsz: size::<vfio_iommu_type1_dma_map>(),
        flags: VFIO_DMA_MAP_FLAG_READ | VFIO_DMA_MAP_FLAG_WRITE,
        vaddr: start as u64,
        iova,
        size: len,
    };
    // SAFETY: the struct is the request's, and says its own size.
    unsafe { ioctl(container, MAP_DMA, &raw mut map) }.map(drop)
}

/// Takes away every mapping that lies in this range.
pub fn unmap(container: impl AsFd, iova: u64, len: u64) -> io::Result<()> {
    let argsz = size::<vfio_iommu_type1_dma_unmap>();
    let mut unmap = vfio_iommu_type1_dma_unmap { argsz, iova, size: len, ..Default::default() };
    // SAFETY: the struct is the request's, and says its own size.
    unsafe { ioctl(container, UNMAP_DMA, &raw mut unmap) }.map(drop)
}
