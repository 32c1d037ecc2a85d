//! Builds our programs for Redox, and adds them and `cookbook/` to a ready-built Redox.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use vblk_testkit::{MIB, Process, copy_modules, noise, tool};

const TARGET: &str = "x86_64-unknown-redox";
const SOURCE: &str = env!("CARGO_MANIFEST_DIR");

const SERVICE: &str = r#"
unit = { description = "Tests", requires_weak = ["30_vblk.service"] }
service = { cmd = "vblk-redox-guest", type = "oneshot_async" }
"#;

/// Leaves the drive that QEMU gives Intel's id to Redox's own driver.
const STOCK_DRIVER: &str = r#"
[[drivers]]
name = "NVMe storage (Redox's own)"
vendor = 0x8086
device = 0x5845
command = ["/scheme/initfs/lib/drivers/nvmed"]
"#;

/// Gives the folder that has them.
fn build(redox: &Path) -> PathBuf {
    let target = Path::new(env!("CARGO_TARGET_TMPDIR")).parent().unwrap();
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args([
        "build",
        "--locked",
        "--release",
        "--target",
        TARGET,
        "-p",
        "vblk",
        "-p",
        "vblk-redox-guest",
    ]);
    // The host's gcc links, with Redox's libraries and start files ahead of its own.
    cargo.arg("--config").arg(format!("target.{TARGET}.linker = 'gcc'"));
    cargo.env(
        "CARGO_ENCODED_RUSTFLAGS",
        format!("-Clink-arg=-B{}", redox.join("sysroot/lib").display()),
    );
    cargo.env("RUSTC_BOOTSTRAP", "redox_scheme").current_dir(SOURCE);
    assert!(cargo.status().unwrap().success(), "the build for Redox failed");
    target.join(TARGET).join("release")
}

pub fn sparse(path: &Path, mib: u64) -> File {
    let file = File::create(path).unwrap();
    file.set_len(mib << 20).unwrap();
    file
}

/// RVVM takes no initramfs, so one is put behind the kernel, where the command line says.
fn add_riscv(riscv: &Path, dir: &Path) {
    const KERNEL_ADDRESS: usize = 0x8020_0000;
    const GAP: usize = 46 * MIB;
    let (ramfs, test) = (dir.join("ramfs"), dir.join("root/test"));
    for folder in ["bin", "dev"] {
        fs::create_dir_all(ramfs.join(folder)).unwrap();
    }
    fs::copy(riscv.join("bin/busybox"), ramfs.join("bin/busybox")).unwrap();
    fs::copy(Path::new(SOURCE).join("tests/redox/riscv-init.sh"), ramfs.join("init")).unwrap();
    copy_modules(riscv, &["nvme"], &ramfs);
    tool(&ramfs, "sh -c").arg("find . | cpio -o -H newc >../initramfs").ok();

    let (mut kernel, archive) =
        (fs::read(riscv.join("vmlinux")).unwrap(), fs::read(dir.join("initramfs")).unwrap());
    assert!(kernel.len() < GAP);
    kernel.resize(GAP, 0);
    fs::write(test.join("linux.bin"), [kernel, archive.clone()].concat()).unwrap();
    let arguments =
        format!("console=ttyS0 quiet initrd={:#x},{}", KERNEL_ADDRESS + GAP, archive.len());
    fs::write(test.join("cmdline"), arguments).unwrap();
    for firmware in ["fw_jump.bin", "u-boot.bin"] {
        fs::copy(riscv.join(firmware), test.join(firmware)).unwrap();
    }
}

/// Makes `boot.img` in `dir`, which has `protect.o`.
pub fn make(redox: &Path, dir: &Path, phases: &[&str]) {
    let programs = build(redox);
    let run = |program: &Path, args: &str| {
        Process::spawn(Command::new(program).args(args.split_whitespace()).current_dir(dir))
            .wait()
            .ok();
    };
    for part in ["root", "initfs", "boot"] {
        tool(dir, "cp -a").arg(redox.join(part)).arg(".").ok();
    }
    for program in ["vblk", "vblk-redox-guest"] {
        fs::copy(programs.join(program), dir.join("root/usr/bin").join(program)).unwrap();
    }
    run(&Path::new(SOURCE).join("cookbook/stage"), "root");
    tool(dir, "cp -a root/usr/share/vblk/initfs .").ok();

    fs::create_dir(dir.join("root/test")).unwrap();
    fs::copy(dir.join("protect.o"), dir.join("root/test/protect.o")).unwrap();
    fs::write(dir.join("root/test/phases"), phases.join("\n") + "\n").unwrap();
    fs::write(dir.join("root/usr/lib/init.d/99_tests.service"), SERVICE).unwrap();
    fs::write(dir.join("root/etc/test.key"), noise(99, 64)).unwrap();
    fs::write(dir.join("initfs/lib/pcid.d/00_tests.toml"), STOCK_DRIVER).unwrap();
    if phases.contains(&"vm") {
        add_riscv(&redox.join("riscv"), dir);
    }

    run(&redox.join("bin/redox-initfs-ar"), "initfs boot/bootstrap -o root/usr/lib/boot/initfs");
    // The bootloader looks for RedoxFS at 2 MiB.
    sparse(&dir.join("loader"), 2)
        .write_all_at(&fs::read(dir.join("boot/bootloader.bios")).unwrap(), 0)
        .unwrap();
    let megabytes: u64 =
        tool(dir, "du -sm root").ok().split_whitespace().next().unwrap().parse().unwrap();
    sparse(&dir.join("boot.img"), 2 * megabytes + 128);
    run(&redox.join("bin/redoxfs-ar"), "boot.img root loader");
}
