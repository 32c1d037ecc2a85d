//! The partitions of a drive that Redox boots from.
//!
//! A drive of a root on vblk has the installer's three, of which the third holds only what the boot
//! loader reads. A fourth is a leg of the mirror.

use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context as _, ensure};
use gpt::partition_types::{BIOS, EFI, LINUX_FS, LINUX_RAID};
use gpt::{GptConfig, mbr::ProtectiveMBR};

const MIB: u64 = 1 << 20;
/// Redox's installer knows no other.
const SECTOR: u64 = 512;
/// The protective MBR, the GPT's header and its entries.
const TABLE_END: u64 = 34 * SECTOR;

fn partitions(drive: &File) -> anyhow::Result<Vec<Range<u64>>> {
    let table = GptConfig::new().writable(false).open_from_device(drive);
    let table =
        table.ok().context("it has no GPT with 512-byte sectors, as Redox's installer makes")?;
    let bytes = |it: &gpt::partition::Partition| it.first_lba * SECTOR..(it.last_lba + 1) * SECTOR;
    let found: Vec<_> = table.partitions().values().map(bytes).collect();
    let size = { drive }.seek(SeekFrom::End(0))?;
    ensure!(
        found.iter().all(|it| it.end <= size),
        "it has been cut short: a partition lacks its end"
    );
    Ok(found)
}

/// Where the RedoxFS of an installer's image is.
pub fn system_partition(image: &File) -> anyhow::Result<Range<u64>> {
    let found = partitions(image)?;
    ensure!(found.len() == 3, "it has {} partitions, and Redox's installer makes 3", found.len());
    Ok(found[2].clone())
}

fn read(drive: &File, range: Range<u64>) -> anyhow::Result<Vec<u8>> {
    let mut bytes = vec![0; (range.end - range.start).try_into()?];
    drive.read_exact_at(&mut bytes, range.start)?;
    Ok(bytes)
}

/// All that a drive needs to boot.
pub struct Boot {
    /// From the drive's first byte to the end of the EFI system partition.
    loaders: Vec<u8>,
    efi_start: u64,
    file_system: Vec<u8>,
}

impl Boot {
    fn with_loaders_of(drive: &File, file_system: Vec<u8>) -> anyhow::Result<Self> {
        let found = partitions(drive)?;
        Ok(Self {
            loaders: read(drive, 0..found[2].start)?,
            efi_start: found[1].start,
            file_system,
        })
    }

    /// For a root that is to be a copy of an installer's image.
    pub fn of_image(image: &Path) -> anyhow::Result<Self> {
        let file_system = crate::boot_file_system(image)?;
        Self::with_loaders_of(&File::open(image)?, file_system)
    }

    /// Reads it from a drive of a root. Returns the length of that drive's leg too.
    pub fn of_drive(drive: &File) -> anyhow::Result<(Self, u64)> {
        let found = partitions(drive)?;
        let [_, _, boot, leg] = &found[..] else {
            anyhow::bail!("`vblk root create` did not make it")
        };
        Ok((Self::with_loaders_of(drive, read(drive, boot.clone())?)?, leg.end - leg.start))
    }

    pub fn leg_start(&self) -> u64 {
        (self.loaders.len() + self.file_system.len()) as u64
    }

    /// How much of a drive is not its leg. The last MiB is for the GPT's second copy.
    pub fn overhead(&self) -> u64 {
        self.leg_start() + MIB
    }

    /// Writes all but the leg, and erases any header that the leg has.
    pub fn write(&self, mut drive: &File, leg_len: u64) -> anyhow::Result<()> {
        let (efi_end, leg_start) = (self.loaders.len() as u64, self.leg_start());
        drive.write_all_at(&self.loaders, 0)?;
        drive.write_all_at(&self.file_system, efi_end)?;
        drive.write_all_at(&vec![0; leg_len.min(MIB).try_into()?], leg_start)?;
        let sectors = drive.seek(SeekFrom::End(0))? / SECTOR;
        ProtectiveMBR::with_lb_size((sectors - 1).try_into().unwrap_or(u32::MAX))
            .update_conservative(&mut drive)?;
        let mut table = GptConfig::new().writable(true).create_from_device(drive, None)?;
        let parts = [
            ("BIOS", BIOS, TABLE_END..self.efi_start),
            ("EFI", EFI, self.efi_start..efi_end),
            ("REDOX", LINUX_FS, efi_end..leg_start),
            ("VBLK", LINUX_RAID, leg_start..leg_start + leg_len),
        ];
        for ((name, kind, range), id) in parts.into_iter().filter(|it| !it.2.is_empty()).zip(1..) {
            table.add_partition_at(
                name,
                id,
                range.start / SECTOR,
                (range.end - range.start) / SECTOR,
                kind,
                0,
            )?;
        }
        Ok(table.write()?.sync_all()?)
    }
}

/// Makes an image with the installer's partitions and this file system, but no boot loader.
pub(crate) fn write_system(path: &Path, file_system: &[u8]) -> anyhow::Result<()> {
    let boot = Boot { loaders: vec![0; 2 << 20], efi_start: MIB, file_system: file_system.into() };
    let image = File::create_new(path)?;
    image.set_len(boot.overhead())?;
    boot.write(&image, 0)
}
