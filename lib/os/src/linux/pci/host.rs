//! Finding the machine's NVMe drives, and moving them between the kernel's driver and VFIO.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use super::{Drive, holders};

const DEVICES: &str = "/sys/bus/pci/devices";
const VFIO: &str = "vfio-pci";
const NVME_CLASS: &str = "0x010802";
/// The drivers that do no DMA, and so may share an IOMMU group with VFIO.
const HARMLESS: [&str; 3] = [VFIO, "pcieport", "pci-stub"];

pub(super) fn text(path: impl AsRef<Path>) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim().to_owned())
}

/// The names in a folder, sorted. One that cannot be read has none.
pub(super) fn names(folder: impl AsRef<Path>) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries.filter_map(|it| it.file_name().into_string().ok()).collect();
    names.sort();
    names
}

fn folder(address: &str) -> PathBuf {
    Path::new(DEVICES).join(address)
}

fn link(address: &str, name: &str) -> Option<String> {
    Some(folder(address).join(name).read_link().ok()?.file_name()?.to_str()?.to_owned())
}

fn group(address: &str) -> Option<u32> {
    let number = link(address, "iommu_group")?.parse().ok()?;
    // VFIO can be told to make up groups that protect nothing.
    let name = text(folder(address).join("iommu_group/name"));
    (name.as_deref() != Some("vfio-noiommu")).then_some(number)
}

fn refuse<T>(message: String) -> io::Result<T> {
    Err(io::Error::other(message))
}

fn check_nvme(address: &str) -> io::Result<()> {
    match text(folder(address).join("class")).as_deref() {
        Some(NVME_CLASS) => Ok(()),
        Some(_) => refuse(format!("{address} is not an NVMe drive (`vblk nvme list` shows them)")),
        None => {
            refuse(format!("there is no PCI device {address} (`vblk nvme list` shows the drives)"))
        }
    }
}

/// Checks that the IOMMU can confine this drive by itself. Returns its group.
fn check_isolated(address: &str) -> io::Result<u32> {
    check_nvme(address)?;
    let Some(number) = group(address) else {
        return refuse(format!(
            "{address} is behind no IOMMU: turn on VT-d or AMD-Vi in the firmware, and boot the \
             kernel with intel_iommu=on (and without amd_iommu=off)"
        ));
    };
    let others =
        names(folder(address).join("iommu_group/devices")).into_iter().filter_map(|other| {
            let driver = link(&other, "driver")?;
            (other != address && !HARMLESS.contains(&&*driver))
                .then(|| format!("{other} ({driver})"))
        });
    match others.reduce(|all, next| format!("{all}, {next}")) {
        None => Ok(number),
        Some(others) => refuse(format!(
            "{address} shares IOMMU group {number} with {others}: move the drive to a slot with a \
             group of its own, turn on ACS in the firmware, or unbind those from their drivers"
        )),
    }
}

/// Checks that a drive is ready for VFIO. Returns its IOMMU group.
pub(super) fn check_bound(address: &str) -> io::Result<u32> {
    let number = check_isolated(address)?;
    match link(address, "driver").as_deref() {
        Some(VFIO) => Ok(number),
        _ => {
            refuse(format!("{address} is not bound for vblk: `vblk nvme bind {address}` takes it"))
        }
    }
}

/// Opening a group that is open already fails.
fn is_driven(address: &str) -> bool {
    let opened = group(address).map(|number| File::open(format!("/dev/vfio/{number}")));
    matches!(opened, Some(Err(error)) if error.kind() == ErrorKind::ResourceBusy)
}

/// The scheme under which another process serves this drive. Linux has none.
pub fn scheme_of(_address: &str) -> Option<PathBuf> {
    None
}

/// The address of the drive that the system started this process for, and its scheme's name.
pub fn assigned() -> io::Result<(String, String)> {
    refuse("only Redox's pcid-spawner starts a drive's server".into())
}

pub fn list() -> Vec<Drive> {
    let describe = |pci: String| {
        let (driver, kernel) = (link(&pci, "driver"), holders::Nodes::of(&folder(&pci)));
        let in_use = match driver.as_deref() {
            Some(VFIO) => is_driven(&pci).then(|| io::Error::other("a program is driving it")),
            _ => kernel.claim().err().filter(|it| it.kind() == ErrorKind::ResourceBusy),
        };
        Drive {
            driver,
            iommu_group: group(&pci),
            model: kernel.attribute("model"),
            serial: kernel.attribute("serial"),
            devices: kernel.disks,
            in_use: in_use.map(|why| why.to_string()),
            pci,
        }
    };
    names(DEVICES).into_iter().filter(|pci| check_nvme(pci).is_ok()).map(describe).collect()
}

fn set(path: &Path, value: &str) -> io::Result<()> {
    fs::write(path, value).or_else(|error| match error.kind() {
        ErrorKind::PermissionDenied => refuse("only root can move a drive between drivers".into()),
        _ => refuse(format!("{} cannot be written: {error}", path.display())),
    })
}

/// Gives a drive to `driver`, or to the kernel's choice if that is empty.
fn hand_over(address: &str, driver: &str) -> io::Result<()> {
    set(&folder(address).join("driver_override"), &format!("{driver}\n"))?;
    if link(address, "driver").is_some() {
        set(&folder(address).join("driver/unbind"), address)?;
    }
    set(Path::new("/sys/bus/pci/drivers_probe"), address)
}

fn load(module: &str) -> bool {
    let loaded = || Path::new("/sys/bus/pci/drivers").join(module).exists();
    let mut modprobe = Command::new("/sbin/modprobe");
    loaded() || (modprobe.arg(module).stderr(Stdio::null()).status().is_ok() && loaded())
}

/// VFIO powers a drive down when it is closed. After a kill, its cache would still hold writes.
fn keep_powered(address: &str) {
    for (file, value) in [("power/control", "on"), ("d3cold_allowed", "0")] {
        let _ = fs::write(folder(address).join(file), value);
    }
}

/// Takes a drive from the kernel, unless anything uses it. Returns the file through which it is
/// then opened.
pub fn bind(address: &str) -> io::Result<PathBuf> {
    let node = format!("/dev/vfio/{}", check_isolated(address)?).into();
    match link(address, "driver").as_deref() {
        Some(VFIO) => {
            keep_powered(address);
            return Ok(node);
        }
        None | Some("nvme" | "pci-stub") => {}
        Some(other) => {
            return refuse(format!(
                "{address} is left alone: whoever bound it to {other} may be using it; unbind it first"
            ));
        }
    }
    if !rustix::process::geteuid().is_root() {
        return refuse("only root can move a drive between drivers".into());
    }
    // Held to the end, so that nothing is mounted in between.
    let claim = holders::Nodes::of(&folder(address)).claim();
    let _claim = claim.or_else(|why| refuse(format!("{address} is left alone: {why}")))?;
    if !load(VFIO) {
        return refuse(format!("the kernel module {VFIO} cannot be loaded: try `modprobe {VFIO}`"));
    }
    let result = hand_over(address, VFIO);
    if link(address, "driver").as_deref() == Some(VFIO) {
        keep_powered(address);
        return Ok(node);
    }
    let _ = hand_over(address, "");
    result.and_then(|()| refuse(format!("{VFIO} did not take {address}; `dmesg` says why")))
}

/// Gives a drive back. Returns the driver that has it then.
pub fn release(address: &str) -> io::Result<Option<String>> {
    check_nvme(address)?;
    if link(address, "driver").is_none_or(|driver| driver == VFIO) {
        if is_driven(address) {
            return refuse(format!("{address} is in use; stop its stack with `vblk down` first"));
        }
        load("nvme");
        let _ = fs::write(folder(address).join("d3cold_allowed"), "1");
        hand_over(address, "")?;
    }
    Ok(link(address, "driver"))
}
