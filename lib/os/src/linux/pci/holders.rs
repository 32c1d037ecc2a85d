//! Finds out whether anything uses a drive that the kernel drives.
//!
//! Mounts, swap, md, device-mapper and bcache claim a device, so an exclusive open fails. Loop
//! devices, and programs such as QEMU, merely have it open; those are looked for.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use super::host::{names, text};

const BLOCK: &str = "/sys/class/block";

/// The kernel's names for one controller.
pub struct Nodes {
    controller: Option<PathBuf>,
    /// As `/dev/nvme0n1`.
    pub disks: Vec<String>,
    /// Those, their partitions and its character devices.
    all: Vec<String>,
}

fn busy<T>(message: String) -> io::Result<T> {
    Err(io::Error::new(ErrorKind::ResourceBusy, message))
}

/// Tells devices apart, by whichever name they were opened.
fn identity(path: impl AsRef<Path>) -> Option<(bool, u64)> {
    let found = path.as_ref().metadata().ok()?;
    let kind = found.file_type();
    (kind.is_block_device() || kind.is_char_device())
        .then(|| (kind.is_block_device(), found.rdev()))
}

impl Nodes {
    pub fn of(pci: &Path) -> Self {
        let name = names(pci.join("nvme")).pop();
        let controller = name.as_ref().map(|name| pci.join("nvme").join(name));
        let (mut disks, mut all) = (Vec::new(), Vec::from_iter(name));
        for entry in controller.iter().flat_map(names) {
            let Some((owner, number)) =
                entry.strip_prefix("nvme").and_then(|it| it.split_once('n'))
            else {
                continue;
            };
            // With multipath, nvme0c1n2 is controller 1's way to nvme0n2.
            let owner = owner.split('c').next().unwrap_or(owner);
            let disk = format!("nvme{owner}n{number}");
            all.extend(
                names(Path::new(BLOCK).join(&disk)).into_iter().filter(|it| it.starts_with(&disk)),
            );
            all.extend([format!("ng{owner}n{number}"), disk.clone()]);
            disks.push(format!("/dev/{disk}"));
        }
        Self { controller, disks, all: all.iter().map(|name| format!("/dev/{name}")).collect() }
    }

    pub fn attribute(&self, name: &str) -> Option<String> {
        text(self.controller.as_ref()?.join(name))
    }

    /// Opens every disk exclusively. Fails with `ResourceBusy` if any is in use.
    pub fn claim(&self) -> io::Result<Vec<File>> {
        let ours: Vec<_> = self.all.iter().filter_map(|it| Some((identity(it)?, it))).collect();
        let find = |path: &Path| {
            let found = identity(path)?;
            ours.iter().find(|(known, _)| *known == found).map(|(_, name)| name)
        };
        for line in text("/proc/self/mounts").unwrap_or_default().lines() {
            if let [source, target, ..] = line.split(' ').collect::<Vec<_>>()[..]
                && source.starts_with("/dev/")
                && let Some(name) = find(Path::new(source))
            {
                return busy(format!("{name} is mounted on {target}"));
            }
        }
        for device in names(BLOCK) {
            let backing = text(Path::new(BLOCK).join(&device).join("loop/backing_file"));
            if let Some(name) = backing.and_then(|path| find(Path::new(&path))) {
                return busy(format!("{name} is behind /dev/{device}"));
            }
        }
        for pid in names("/proc").into_iter().filter(|name| name.parse::<u32>().is_ok()) {
            let handles = Path::new("/proc").join(&pid).join("fd");
            // Only links into /dev are followed: a dead network mount would hang us.
            let is_device = |it: &PathBuf| it.read_link().is_ok_and(|to| to.starts_with("/dev"));
            let mut open = names(&handles).into_iter().map(|it| handles.join(it)).filter(is_device);
            if let Some(name) = open.find_map(|handle| find(&handle)) {
                let program = text(format!("/proc/{pid}/comm")).unwrap_or_default();
                return busy(format!("{name} is open in {program} (pid {pid})"));
            }
        }
        self.disks.iter().map(|disk| claim_one(disk)).collect()
    }
}

fn claim_one(disk: &str) -> io::Result<File> {
    match File::options().read(true).custom_flags(libc::O_EXCL).open(disk) {
        Err(error) if error.kind() == ErrorKind::ResourceBusy => busy(format!(
            "{disk} is held by a mount, swap, LVM, RAID or a program (`lsblk {disk}` shows most)"
        )),
        Err(error) => Err(io::Error::other(format!("{disk} cannot be checked: {error}"))),
        Ok(file) => Ok(file),
    }
}
