//! `vblk vm`: boots a guest on the running stack's disks.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context as _, ensure};
use vblk_function::Health;
use vblkd::supervisor::{HYPERVISOR_SCHEME, Status};

use crate::commands::misuse;

/// Returns only if RVVM cannot be started.
pub fn run(
    status: impl FnOnce() -> anyhow::Result<Status>,
    disks: &[String],
    args: &[OsString],
) -> anyhow::Result<()> {
    ensure!(
        vblk_os::scheme::SUPPORTED,
        "this release starts a VMM only on Redox; `vblk up` prints the flags for QEMU"
    );
    let status = status()?;
    let mut rvvm = Command::new("rvvm");
    rvvm.args(args);
    for name in disks {
        let disk = status.nodes.iter().find(|node| node.name == *name && node.kind == "disk");
        let disk = disk.ok_or_else(|| misuse(format!("the config has no [disk.{name}]")))?;
        ensure!(disk.state != Health::Failed, "disk \"{name}\" has failed: {}", disk.detail);
        rvvm.arg("-i").arg(format!("/scheme/{HYPERVISOR_SCHEME}/{name}"));
    }
    if args.is_empty() {
        let example = format!("vblk vm {} -- fw_jump.bin -k u-boot.bin", disks.join(" "));
        return Err(misuse(format!("RVVM needs the guest's firmware, as in `{example}`")));
    }
    Err(rvvm.exec()).context("rvvm cannot be started; is its package installed?")
}
