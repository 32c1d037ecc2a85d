//! An unmodified distribution kernel in QEMU, running a shell script on vhost-user-blk disks.
//!
//! The script and the test talk in lines over the serial console. The CPU is emulated, so this
//! works wherever the tests run, in containers and in other virtual machines too.

use std::path::Path;

use tempfile::TempDir;

use crate::tool::{Tool, cache, tool};
use crate::{Process, initramfs};

/// What to boot. Fill in the rest with `..Machine::default()`.
pub struct Machine<'a> {
    /// Runs under busybox's `sh -eu -o pipefail`.
    pub script: &'a str,
    /// vhost-user sockets, which become `/dev/vda`, `/dev/vdb` and so on.
    pub disks: &'a [&'a Path],
    /// Whether QEMU connects to those again when it has lost them.
    pub reconnects: bool,
    /// Kernel modules, besides those for the disks.
    pub modules: &'a [&'a str],
    /// Host programs to copy, with their libraries, to `/host`.
    pub programs: &'a [&'a str],
    /// Programs that we built. They keep their paths.
    pub own_programs: &'a [&'a Path],
    /// A folder whose contents go into the root.
    pub tree: Option<&'a Path>,
    /// QEMU asks for one queue per CPU.
    pub cpus: usize,
    pub queue_size: usize,
    pub mib: usize,
    /// Split at white space.
    pub qemu_args: &'a str,
    pub kernel_args: &'a str,
}

impl Default for Machine<'_> {
    fn default() -> Self {
        Self {
            script: "",
            disks: &[],
            reconnects: true,
            modules: &[],
            programs: &[],
            own_programs: &[],
            tree: None,
            cpus: 2,
            queue_size: 128,
            mib: 512,
            qemu_args: "",
            kernel_args: "",
        }
    }
}

impl Machine<'_> {
    pub fn boot(&self) -> Guest {
        let dir = TempDir::with_prefix("vblk-guest-").unwrap();
        let modules = [&["virtio_pci", "virtio_blk"], self.modules].concat();
        let initramfs = initramfs::build(dir.path(), self, &modules);
        let qemu = tool(dir.path(), "qemu-system-x86_64 -accel tcg -nodefaults -no-reboot")
            .args("-display none -serial stdio -machine q35,memory-backend=ram")
            .args(&format!("-object memory-backend-memfd,id=ram,size={}M,share=on", self.mib))
            .args(self.qemu_args)
            .args(&format!("-smp {}", self.cpus))
            .arg("-kernel")
            .arg(cache().join("guest/vmlinuz"))
            .arg("-initrd")
            .arg(initramfs)
            .arg("-append")
            // Without no_timer_check a busy host panics the kernel. Its messages stay off the
            // console, where they would break into the script's lines.
            .arg(format!(
                "console=ttyS0 loglevel=1 panic=-1 no_timer_check mitigations=off tsc_early_khz={:.0} {}",
host_tsc_khz(),
 self.kernel_args
            ));
        Guest { qemu: self.attach_disks(qemu).spawn(), _dir: dir }
    }

    fn attach_disks(&self, mut qemu: Tool) -> Tool {
        let reconnect = if self.reconnects { reconnect_option() } else { "" };
        for (index, socket) in self.disks.iter().enumerate() {
            let (socket, size) = (socket.display(), self.queue_size);
            qemu = qemu
                .arg("-chardev")
                .arg(format!("socket,id=disk{index},path={socket}{reconnect}"))
                .arg("-device")
                .arg(format!("vhost-user-blk-pci,chardev=disk{index},queue-size={size}"));
        }
        qemu
    }
}

/// QEMU 9.2 renamed the option, and some distributions ship an older one.
fn reconnect_option() -> &'static str {
    let banner = tool(Path::new("/"), "qemu-system-x86_64 --version").ok();
    let numbers = banner.split([' ', '.']).filter_map(|word| word.parse().ok());
    let version: Vec<u32> = numbers.take(2).collect();
    if version >= vec![9, 2] { ",reconnect-ms=200" } else { ",reconnect=1" }
}

/// A running guest. Dropping it pulls the plug.
pub struct Guest {
    qemu: Process,
    _dir: TempDir,
}

impl Guest {
    /// What follows `word` on each console line, so far, that starts with it and a space.
    pub fn said(&self, word: &str) -> Vec<String> {
        said(&self.qemu.stdout(), word)
    }

    /// Waits for the first line that starts with `word`, and gives the rest of it.
    #[track_caller]
    pub fn hear(&mut self, word: &str) -> String {
        self.hear_total(word, 1).remove(0)
    }

    /// Waits for `count` more lines that start with `word`, and gives all so far.
    #[track_caller]
    pub fn hear_more(&mut self, word: &str, count: usize) -> Vec<String> {
        self.hear_total(word, self.said(word).len() + count)
    }

    #[track_caller]
    fn hear_total(&mut self, word: &str, total: usize) -> Vec<String> {
        let what = format!("the guest to say {word:?}");
        let heard = self.qemu.prints(&what, |console| said(console, word).len() >= total);
        assert!(heard, "the guest ended while we waited for {what}");
        self.said(word)
    }

    /// Waits for the console's line with this index.
    #[track_caller]
    pub fn line(&mut self, index: usize) -> String {
        self.qemu.line(index).expect("the guest ended too soon")
    }

    /// Types a line for the script's `read`. Wait to hear from the script first: the kernel
    /// drops what is typed while it boots.
    pub fn tell(&mut self, line: &str) {
        self.qemu.tell(line);
    }

    /// Waits for the script to succeed and the guest to power off.
    #[track_caller]
    pub fn finish(mut self) {
        assert_eq!(self.hear("exit"), "0", "the guest's script failed");
        self.qemu.wait().ok();
    }
}

fn said(console: &str, word: &str) -> Vec<String> {
    // The last line may still be arriving.
    let lines = console.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n'));
    lines.filter_map(|line| Some(line.strip_prefix(word)?.strip_prefix(' ')?.into())).collect()
}

/// An emulated CPU has the host's time-stamp counter. A guest that measures its rate on a busy host
/// can be wrong tenfold, and then sees timeouts everywhere.
fn host_tsc_khz() -> f64 {
    let text = std::fs::read_to_string("/proc/cpuinfo").unwrap();
    let line = text.lines().find(|line| line.starts_with("bogomips")).expect("an x86 host");
    // Linux gives twice the rate there, in MHz.
    line.rsplit(' ').next().unwrap().parse::<f64>().unwrap() * 500.0
}
