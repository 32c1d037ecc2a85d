//! Builds the tests' programs for Redox, and adds them to a copy of the cookbook's image.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use vblk_image::{FileSystem, INITFS, Initfs};
use vblk_testkit::{MIB, copy_modules, tool};

const TARGET: &str = "x86_64-unknown-redox";
const SOURCE: &str = env!("CARGO_MANIFEST_DIR");

pub const IMAGE: &str = "redox.img";

const SERVICE: &str = r#"
unit = { description = "Tests", requires_weak = ["30_vblk.service", "10_net.target"] }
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

/// Returns the folder that has the programs.
fn build(redox: &Path, packages: &[&str]) -> PathBuf {
    let target = Path::new(env!("CARGO_TARGET_TMPDIR")).parent().unwrap();
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["build", "--locked", "--profile", "redox-test", "--target", TARGET]);
    cargo.args(packages.iter().flat_map(|package| ["-p", package]));
    // The host's gcc links, with Redox's libraries and start files ahead of its own.
    cargo.arg("--config").arg(format!("target.{TARGET}.linker = 'gcc'"));
    cargo.env(
        "CARGO_ENCODED_RUSTFLAGS",
        format!("-Clink-arg=-B{}", redox.join("sysroot/lib").display()),
    );
    cargo.env("RUSTC_BOOTSTRAP", "redox_scheme").current_dir(SOURCE);
    assert!(cargo.status().unwrap().success(), "the build for Redox failed");
    target.join(TARGET).join("redox-test")
}

pub fn sparse(path: &Path, mib: u64) -> File {
    let file = File::create(path).unwrap();
    file.set_len(mib << 20).unwrap();
    file
}

/// RVVM takes no initramfs, so one is put behind the kernel, where the command line says.
fn add_riscv(riscv: &Path, dir: &Path, system: &mut FileSystem) {
    const KERNEL_ADDRESS: usize = 0x8020_0000;
    const GAP: usize = 46 * MIB;
    let ramfs = dir.join("ramfs");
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
    let arguments = format!("console=ttyS0 initrd={:#x},{}", KERNEL_ADDRESS + GAP, archive.len());
    system.write("test/linux.bin", &[kernel, archive].concat()).unwrap();
    system.write("test/cmdline", arguments.as_bytes()).unwrap();
    for firmware in ["fw_jump.bin", "u-boot.bin"] {
        system
            .write(&format!("test/{firmware}"), &fs::read(riscv.join(firmware)).unwrap())
            .unwrap();
    }
}

/// Makes [`IMAGE`] in `dir`, which has `protect.o` and the keys. With `is_rebuilt`, the vblk of this source takes
/// the place of the one that the cookbook has built.
pub fn make(redox: &Path, dir: &Path, has_guests: bool, is_rebuilt: bool) {
    let programs = build(
        redox,
        if is_rebuilt { &["vblk-redox-guest", "vblk"] } else { &["vblk-redox-guest"] },
    );
    let (image, program) = (dir.join(IMAGE), |name: &str| fs::read(programs.join(name)).unwrap());
    tool(dir, "cp --sparse=always").arg(redox.join("harddrive.img")).arg(&image).ok();
    if is_rebuilt {
        FileSystem::open(&image, true).unwrap().write("usr/bin/vblk", &program("vblk")).unwrap();
        vblk_image::add_driver(&image).unwrap();
    }
    let mut system = FileSystem::open(&image, true).unwrap();
    let mut initfs = Initfs::parse(system.read(INITFS).unwrap()).unwrap();
    initfs.add("lib/pcid.d/00_tests.toml", STOCK_DRIVER.as_bytes()).unwrap();
    let files = [
        (INITFS, initfs.into_bytes().unwrap()),
        ("usr/bin/vblk-redox-guest", program("vblk-redox-guest")),
        ("usr/lib/init.d/99_tests.service", SERVICE.into()),
        ("etc/test.key", fs::read(dir.join("test.key")).unwrap()),
        ("etc/luks.key", fs::read(dir.join("luks.key")).unwrap()),
        ("test/scatter", program("scatter")),
        ("test/protect.o", fs::read(dir.join("protect.o")).unwrap()),
    ];
    files.iter().for_each(|(path, content)| system.write(path, content).unwrap());
    if has_guests {
        add_riscv(&redox.join("riscv"), dir, &mut system);
    }
}
