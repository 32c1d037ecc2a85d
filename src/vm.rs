//! `vblk vm`: boots a guest on the running stack's disks, in QEMU or, on Redox, in RVVM.

use std::ffi::OsString;
use std::fs::File;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context as _, bail, ensure};
use clap::Args;
use vblk_config::parse_size;
use vblk_function::Health;
use vblk_supervisor::{
    Face, HYPERVISOR_SCHEME, NodeStatus, qemu_nbd, qemu_vfio_user, qemu_vhost_user, quoted,
};

use crate::client::{find, misuse, status};
use crate::render::print;

const QEMU: &str = "qemu-system-x86_64";
/// RVVM's library with the vdisk ring for its disks. Plain `rvvm` is no substitute: it tells its
/// guest that a flush or a trim has succeeded, whatever became of it.
const RVVM: &str = "vblk-rvvm";
const DEFAULT_RAM: u64 = 2 << 30;
/// How long the status may go on showing a client that has left.
const STATUS_LAG: Duration = Duration::from_secs(1);

#[derive(Args)]
pub struct Options {
    /// The guest boots from the first
    #[arg(required = true, value_name = "DISK")]
    disks: Vec<String>,
    /// Print the VMM's command line instead of running it
    #[arg(long)]
    print: bool,
    /// For the VMM
    #[arg(last = true)]
    args: Vec<OsString>,
}

/// Returns only if no VMM is started.
pub fn run(options: &Options, path: &Path) -> anyhow::Result<()> {
    let (status, mut disks) = (status(path, "status")?, Vec::<&NodeStatus>::new());
    for name in &options.disks {
        let disk = find(&status, name, "disk")?;
        ensure!(disk.state != Health::Failed, "disk \"{name}\" has failed: {}", disk.detail);
        if disks.iter().any(|earlier| earlier.name == *name) {
            return Err(misuse(format!("disk {name} is named twice")));
        }
        disks.push(disk);
    }
    if !options.print {
        disks.iter().try_for_each(|disk| ensure_free(disk, path))?;
    }
    let mut vmm =
        if vblk_os::scheme::SUPPORTED { rvvm(options)? } else { qemu(&disks, &options.args)? };
    let program = vmm.get_program().to_owned();
    if options.print {
        let words = [&*program].into_iter().chain(vmm.get_args());
        let words: Vec<_> = words.map(|word| quoted(&word.to_string_lossy())).collect();
        return print(&(words.join(" ") + "\n"));
    }
    Err(vmm.exec()).with_context(|| not_installed(&program.to_string_lossy()))
}

/// The VMM would only say that its socket was closed, or fail at the guest's first write.
fn ensure_free(NodeStatus { name, client, .. }: &NodeStatus, path: &Path) -> anyhow::Result<()> {
    let (mut client, start) = (client.clone(), Instant::now());
    while let Some(holder) = client {
        ensure!(
            start.elapsed() < STATUS_LAG,
            "disk \"{name}\" is in use by {holder}; stop that, or run `vblk disk evict {name}`"
        );
        std::thread::sleep(STATUS_LAG / 20);
        client = find(&status(path, "status")?, name, "disk")?.client.clone();
    }
    Ok(())
}

fn not_installed(program: &str) -> String {
    match program {
        RVVM => format!("{RVVM} cannot be started; it comes with the package {RVVM}"),
        _ => format!("{program} has to be installed, and cannot be started"),
    }
}

fn rvvm(Options { disks, args, .. }: &Options) -> anyhow::Result<Command> {
    if args.is_empty() {
        let example = format!("vblk vm {} -- fw_jump.bin -k u-boot.bin", disks.join(" "));
        return Err(misuse(format!("RVVM needs the guest's firmware, as in `{example}`")));
    }
    let mut rvvm = Command::new(RVVM);
    rvvm.args(args);
    for name in disks {
        rvvm.arg("-vdisk").arg(format!("/scheme/{HYPERVISOR_SCHEME}/{name}"));
    }
    Ok(rvvm)
}

/// What the user has for QEMU, which takes one dash or two.
struct Given(Vec<String>);

impl Given {
    fn values<'a>(&'a self, flags: &'a [&str]) -> impl Iterator<Item = &'a str> {
        let is_wanted =
            |word: &str| word.starts_with('-') && flags.contains(&word.trim_start_matches('-'));
        let at = (0..self.0.len()).filter(move |at| is_wanted(&self.0[*at]));
        at.map(|at| self.0.get(at + 1).map_or("", String::as_str))
    }

    fn has(&self, flags: &[&str]) -> bool {
        self.values(flags).next().is_some()
    }

    fn has_machine_option(&self, key: &str) -> bool {
        let mut options = self.values(&["machine", "M"]).flat_map(|value| value.split(','));
        options.any(|option| option.split('=').next() == Some(key))
    }

    /// As in `-m 512`, `-m 4G` and `-m slots=2,size=4G`.
    fn ram(&self) -> anyhow::Result<u64> {
        let options = self.values(&["m"]).flat_map(|value| value.split(','));
        let sizes = options.map(|it| it.trim_start_matches("size=")).filter(|it| !it.contains('='));
        let Some(size) = sizes.last() else { return Ok(DEFAULT_RAM) };
        let unit = if size.ends_with(|last: char| last.is_ascii_digit()) { "M" } else { "" };
        parse_size(&format!("{size}{unit}")).map_err(|why| misuse(format!("-m: {why}")))
    }
}

fn qemu_version() -> anyhow::Result<Vec<u32>> {
    let banner =
        Command::new(QEMU).arg("--version").output().with_context(|| not_installed(QEMU))?;
    let banner = String::from_utf8_lossy(&banner.stdout);
    Ok(banner.split([' ', '.']).filter_map(|word| word.parse().ok()).take(2).collect())
}

/// Whatever the user says comes last, or takes the place of our choice.
fn qemu(disks: &[&NodeStatus], args: &[OsString]) -> anyhow::Result<Command> {
    let given = Given(args.iter().map(|arg| arg.to_string_lossy().into()).collect());
    let (mut qemu, version) = (Command::new(QEMU), qemu_version()?);
    qemu.args(["-machine", "q35", "-cpu", "max"]);
    if !given.has(&["accel", "enable-kvm"]) && !given.has_machine_option("accel") {
        let kvm = File::options().read(true).write(true).open("/dev/kvm");
        let kvm =
            kvm.inspect_err(|why| log::warn!("the CPU is emulated, and slow: /dev/kvm: {why}"));
        qemu.args(["-accel", if kvm.is_ok() { "kvm" } else { "tcg" }]);
    }
    if !given.has(&["numa"]) && !given.has_machine_option("memory-backend") {
        let size = format!("{}M", given.ram()?.div_ceil(1 << 20));
        qemu.args(["-m", &size, "-machine", "memory-backend=vblk-ram", "-object"]);
        qemu.arg(format!("memory-backend-memfd,id=vblk-ram,size={size},share=on"));
    }
    let has_screen = ["DISPLAY", "WAYLAND_DISPLAY"].iter().any(|it| std::env::var_os(it).is_some());
    if !has_screen && !given.has(&["display", "nographic", "vnc", "spice"]) {
        let has_console = given.has(&["serial", "monitor", "daemonize"]);
        qemu.args(if has_console { &["-display", "none"][..] } else { &["-nographic"] });
    }
    let has_order = given.has(&["boot"]) || given.0.iter().any(|word| word.contains("bootindex"));
    for (index, disk) in disks.iter().enumerate() {
        // A `-kernel` takes the index 0.
        qemu.args(attach(disk, &version, (index == 0 && !has_order).then_some(1))?);
    }
    qemu.args(args);
    Ok(qemu)
}

/// The flags for a disk, by the fastest of its endpoints that this version of QEMU can use.
fn attach(
    disk: &NodeStatus,
    version: &[u32],
    bootindex: Option<u32>,
) -> anyhow::Result<Vec<String>> {
    let (name, endpoints) = (&disk.name, disk.endpoints.clone().unwrap_or_default());
    let boot = bootindex.map(|index| format!(",bootindex={index}")).unwrap_or_default();
    if let Some(socket) = endpoints.vhost_user {
        let mut flags = qemu_vhost_user(name, &socket);
        if let Some((rest, _)) =
            flags[1].rsplit_once("reconnect-ms").filter(|_| *version < [9, 2][..])
        {
            flags[1] = format!("{rest}reconnect=1");
        }
        flags[3] += &boot;
        Ok(flags.into())
    } else if let Some(socket) = endpoints.vfio_user.filter(|_| *version >= [10, 1][..]) {
        Ok(qemu_vfio_user(&socket, bootindex).into())
    } else if let Some((uri, face)) = endpoints.nbd.zip(disk.face.as_ref()) {
        // Here the device is QEMU's own, which takes none of this from the server.
        let Face { block_size, read_only, serial } = face;
        let access = if *read_only { "readonly=on" } else { "discard=unmap" };
        let drive = format!("if=none,id=vblk-{name},format=raw,{access},{}", qemu_nbd(name, &uri));
        let sizes = format!("logical_block_size={block_size},physical_block_size={block_size}");
        let serial = serial.replace(',', ",,");
        let device = format!("virtio-blk-pci,drive=vblk-{name},serial={serial},{sizes}{boot}");
        Ok(vec!["-drive".into(), drive, "-device".into(), device])
    } else {
        bail!(
            "disk \"{name}\" has no endpoint that this QEMU can use; give it \
            `vhost_user = \"{name}.vhost\"`, and run `vblk reload`"
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ram_is_read_as_qemu_reads_it() {
        let mib = |line: &str| {
            Given(line.split(' ').map(Into::into).collect()).ram().ok().map(|it| it >> 20)
        };
        let lines =
            ["-smp 2", "-m 512", "--m 1.5g", "-m 1G -m slots=2,size=4G,maxmem=8G", "-m lots"];
        assert_eq!(lines.map(mib), [Some(2048), Some(512), Some(1536), Some(4096), None]);
    }
}
