//! The supervisor's hold on a device. While it lasts the device is not reset and its DMA mappings
//! stay, so whatever a dead driver left in flight ends in memory that is still pinned for it.

use std::ffi::CString;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;

use rustix::process::{self, Pid, Resource, Rlimit};
use vfio_bindings::bindings::vfio::*;

use super::iommu::ALL_ADDRESSES;
use super::{Layout, host, vfio};
use crate::grant::PAGE;
use crate::system::poll::eventfd;

// The configuration space (PCI Local Bus 3.0, chapter 6).
const COMMAND: u64 = 0x04;
const MEMORY_SPACE: u16 = 1 << 1;
const BUS_MASTER: u16 = 1 << 2;
const CAPABILITIES: u64 = 0x34;
const MSI_X: u8 = 0x11;

pub struct Device {
    // In the order in which they must be closed.
    device: File,
    _group: File,
    container: File,
    config: u64,
    layout: Layout,
    removal: OwnedFd,
    interrupts: Vec<OwnedFd>,
}

fn open_node(path: &str) -> io::Result<File> {
    File::options().read(true).write(true).open(path).map_err(|error| match error.kind() {
        ErrorKind::ResourceBusy => ErrorKind::WouldBlock.into(),
        ErrorKind::PermissionDenied => io::Error::other(format!(
            "{path} cannot be opened: run vblk as root, or give that file to its user with chown"
        )),
        _ => io::Error::other(format!("{path} cannot be opened: {error}")),
    })
}

/// Before 6.0 no process could take away DMA mappings that another had made, so a driver's
/// successor could not start.
fn check_kernel() -> io::Result<()> {
    let release = host::text("/proc/sys/kernel/osrelease").unwrap_or_default();
    match release.split('.').next().and_then(|major| major.parse::<u32>().ok()) {
        Some(..6) => {
            Err(io::Error::other(format!("nvmed needs Linux 6.0 or newer, and this is {release}")))
        }
        _ => Ok(()),
    }
}

impl Device {
    /// Opens an NVMe drive with up to `vectors` interrupts. Fails with `WouldBlock` if another
    /// program holds it.
    pub fn open(address: &str, vectors: usize) -> io::Result<Self> {
        let number = host::check_bound(address)?;
        check_kernel()?;
        let (container, group) =
            (open_node("/dev/vfio/vfio")?, open_node(&format!("/dev/vfio/{number}"))?);
        if !vfio::is_viable(&group)? {
            return Err(io::Error::other(format!(
                "IOMMU group {number} has a device in use by the kernel"
            )));
        }
        vfio::join(&group, &container).map_err(|error| match error.kind() {
            ErrorKind::PermissionDenied => io::Error::other(
                "the IOMMU does not remap interrupts: turn that on in the firmware, or in QEMU \
                 with `-device intel-iommu,intremap=on`",
            ),
            _ => io::Error::other(format!("the IOMMU cannot be set up: {error}")),
        })?;
        let device = File::from(vfio::open_device(&group, &CString::new(address)?)?);
        let (config, _) = vfio::region(&device, VFIO_PCI_CONFIG_REGION_INDEX)?;

        let msi_x = vfio::interrupt_count(&device, VFIO_PCI_MSIX_IRQ_INDEX)? as usize;
        // One plain MSI vector serves a drive that has no MSI-X.
        let kind = if msi_x > 0 { VFIO_PCI_MSIX_IRQ_INDEX } else { VFIO_PCI_MSI_IRQ_INDEX };
        let interrupts = (0..vectors.min(msi_x).max(1)).map(|_| eventfd());
        let interrupts = interrupts.collect::<io::Result<Vec<_>>>()?;
        let layout = Layout {
            registers: vfio::region(&device, VFIO_PCI_BAR0_REGION_INDEX)?,
            vector_table: vector_table(&device, config)?
                .and_then(|at| Some((at - at % PAGE, (at % PAGE).try_into().ok()?))),
            vectors: interrupts.len(),
        };
        let removal = eventfd()?;
        let this = Self { device, _group: group, container, config, layout, removal, interrupts };
        this.set_bus_master(true)?;
        let bells: Vec<_> = this.interrupts.iter().map(AsFd::as_fd).collect();
        vfio::set_interrupts(&this.device, kind, &bells).map_err(|error| {
            io::Error::other(format!("its interrupts cannot be set up: {error}"))
        })?;
        vfio::set_interrupts(&this.device, VFIO_PCI_REQ_IRQ_INDEX, &[this.removal.as_fd()])?;
        Ok(this)
    }

    fn set_bus_master(&self, on: bool) -> io::Result<()> {
        let others = u16::from_le_bytes(read(&self.device, self.config + COMMAND)?) & !BUS_MASTER;
        let command = if on { others | BUS_MASTER | MEMORY_SPACE } else { others };
        self.device.write_all_at(&command.to_le_bytes(), self.config + COMMAND)
    }

    /// What [`super::Grant::new`] takes. It lets the driver's process pin as much as we may allow.
    pub fn grant(&self, driver: u32) -> (Layout, Vec<BorrowedFd<'_>>) {
        let pid = driver.try_into().ok().and_then(Pid::from_raw);
        // A sandboxed root is bound by the limit like anyone else.
        for limit in [process::getrlimit(Resource::Memlock).maximum, None] {
            let _ =
                process::prlimit(pid, Resource::Memlock, Rlimit { current: limit, maximum: limit });
        }
        let first = [self.device.as_fd(), self.container.as_fd(), self.removal.as_fd()];
        (self.layout, first.into_iter().chain(self.interrupts.iter().map(AsFd::as_fd)).collect())
    }

    /// Returns when the device can reach no memory any more, whatever state it is in.
    pub fn cut_off(self) {
        let _ = self.set_bus_master(false);
        if vfio::unmap(&self.container, 0, ALL_ADDRESSES).is_ok() {
            // Closing resets it, and the kernel waits a minute for one that does not come back.
            let _ = std::thread::Builder::new().spawn(move || drop(self));
        }
    }
}

fn read<const N: usize>(device: &File, offset: u64) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    device.read_exact_at(&mut bytes, offset).map(|()| bytes)
}

/// Where the MSI-X table is in the device's file.
fn vector_table(device: &File, config: u64) -> io::Result<Option<u64>> {
    let [mut at] = read(device, config + CAPABILITIES)?;
    // The list can hold 48, unless it is a loop.
    for _ in 0..48 {
        let capability = config + u64::from(at & !3);
        let [kind, next] = read(device, capability)?;
        if at == 0 {
            break;
        } else if kind == MSI_X {
            let table = u32::from_le_bytes(read(device, capability + 4)?);
            return Ok(Some(vfio::region(device, table & 7)?.0 + u64::from(table & !7)));
        }
        at = next;
    }
    Ok(None)
}
