//! Reads and changes the disk images that Redox's installer makes, on the machine that builds them.
//!
//! Such an image has a GPT with three partitions: one for the BIOS boot loader, the EFI system
//! partition, and RedoxFS. The boot loader reads the kernel and the initfs from that RedoxFS.

#![forbid(unsafe_code)]

pub mod drive;
mod file_system;
mod initfs;

use std::path::Path;

use anyhow::{Context as _, ensure};

pub use file_system::FileSystem;
pub use initfs::Initfs;

pub const KERNEL: &str = "usr/lib/boot/kernel";
pub const INITFS: &str = "usr/lib/boot/initfs";

/// Fails unless the initfs has all of these files of `base`, which ours rely on.
fn expect(initfs: &Initfs, paths: &[&str]) -> anyhow::Result<()> {
    paths.iter().try_for_each(|path| {
        ensure!(
            initfs.has(path)?,
            "its initfs has no {path}, so this vblk does not fit this Redox"
        );
        Ok(())
    })
}

/// The image's initfs, with the image's vblk as the driver of every NVMe drive.
fn initfs_with_driver(system: &mut FileSystem) -> anyhow::Result<Initfs> {
    let program = system.read("usr/bin/vblk").context("it lacks the package vblk")?;
    let mut initfs = Initfs::parse(system.read(INITFS)?)?;
    expect(&initfs, &["bin/pcid-spawner", "lib/pcid.d/initfs.toml"])?;
    initfs.add("bin/vblk", &program)?;
    initfs
        .add("lib/pcid.d/10_vblk.toml", include_bytes!("../../../cookbook/initfs/10_vblk.toml"))?;
    Ok(initfs)
}

/// Makes the image's vblk the driver of every NVMe drive. Doing it again changes nothing.
pub fn add_driver(image: &Path) -> anyhow::Result<()> {
    let mut system = FileSystem::open(image, true)?;
    let initfs = initfs_with_driver(&mut system)?.into_bytes()?;
    if initfs != system.read(INITFS)? {
        system.write(INITFS, &initfs)?;
    }
    Ok(())
}

/// A RedoxFS with only the image's kernel, and an initfs that mounts the root from vblk.
pub fn boot_file_system(image: &Path) -> anyhow::Result<Vec<u8>> {
    let mut system = FileSystem::open(image, false)?;
    let mut initfs = initfs_with_driver(&mut system)?;
    let units = [
        "lib/init.d/40_drivers.target",
        "lib/init.d/50_rootfs.service",
        "lib/init.d/ramfs@.service",
    ];
    expect(&initfs, &[&units[..], &["bin/redoxfs"]].concat())?;
    initfs.add(
        "lib/init.d/45_vblk-root.service",
        include_bytes!("../../../cookbook/initfs/45_vblk-root.service"),
    )?;
    initfs.add(
        "lib/init.d/50_rootfs.service",
        include_bytes!("../../../cookbook/initfs/50_rootfs.service"),
    )?;
    file_system::with_files(&[(KERNEL, &system.read(KERNEL)?), (INITFS, &initfs.into_bytes()?)], 0)
}

/// Makes an image with the installer's partitions and these files, but no boot loader.
pub fn make(path: &Path, files: &[(&str, &[u8])], size: u64) -> anyhow::Result<()> {
    drive::write_system(path, &file_system::with_files(files, size)?)
}
