//! Whether a file is on storage that Linux gets over a network, and so that other hosts can reach.

use std::fs;
use std::path::Path;

const FILE_SYSTEMS: [&str; 10] =
    ["nfs", "cifs", "smb", "ceph", "fuse.", "9p", "virtiofs", "gfs2", "ocfs2", "lustre"];
/// Parts of the place in sysfs of a device that comes by iSCSI, Fibre Channel, NVMe over Fabrics, NBD,
/// Ceph or DRBD.
const DEVICES: [&str; 6] = ["/session", "/rport-", "/nvme-fabrics/", "/nbd", "/rbd", "/drbd"];

/// The type of the file system that holds `path`, by the text of `/proc/self/mounts`.
fn file_system<'a>(mounts: &'a str, path: &Path) -> Option<&'a str> {
    let mounts = mounts.lines().filter_map(|line| {
        let mut fields = line.split(' ').skip(1);
        Some((fields.next()?.replace("\\040", " "), fields.next()?))
    });
    let above = mounts.filter(|(folder, _)| path.starts_with(folder));
    above.max_by_key(|(folder, _)| folder.len()).map(|(_, kind)| kind)
}

pub fn is_shared(path: &Path) -> bool {
    let path = path.canonicalize().unwrap_or_else(|_| path.into());
    if let Ok(name) = path.strip_prefix("/dev") {
        let place = fs::read_link(Path::new("/sys/class/block").join(name)).unwrap_or_default();
        if DEVICES.iter().any(|part| place.to_string_lossy().contains(part)) {
            return true;
        }
    }
    let mounts = fs::read_to_string("/proc/self/mounts").unwrap_or_default();
    file_system(&mounts, &path)
        .is_some_and(|it| FILE_SYSTEMS.iter().any(|kind| it.starts_with(kind)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_innermost_and_latest_mount_counts() {
        let mounts = "/dev/sda / ext4 rw 0 0\nx /mnt/my\\040vms autofs rw 0 0\nnas:/ /mnt/my\\040vms nfs4 rw 0 0\n";
        let kinds =
            ["/mnt/my vms/a.img", "/mnt/my vms2/a.img"].map(|it| file_system(mounts, it.as_ref()));
        assert_eq!(kinds, [Some("nfs4"), Some("ext4")]);
    }
}
