//! Runs a part of the calling program inside a guest that has an IOMMU and emulated NVMe drives.
//!
//! The program is copied into the guest and started there with arguments that bring it back to
//! the same call. So a test reads from top to bottom, and has the whole kit in the guest too.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::{env, fs, thread};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{DEADLINE, Machine, wait_until};

const INSIDE: &str = "VBLK_IN_GUEST";

/// Drive `a` is the first, at [`Lab::PCI`]`[0]`, and so on. That is also its serial number.
#[derive(Clone, Copy)]
pub struct Drive<'a> {
    /// Properties of QEMU's `nvme` device, each after a comma.
    pub options: &'a str,
    /// Each one's id, MiB, and properties of `nvme-ns`.
    pub namespaces: &'a [(u32, u64, &'a str)],
}

#[derive(Clone, Copy, Default)]
pub struct Lab<'a> {
    pub drives: &'a [Drive<'a>],
    pub without_iommu: bool,
    pub qemu_args: &'a str,
    pub modules: &'a [&'a str],
    pub programs: &'a [&'a str],
}

impl Lab<'_> {
    pub const PCI: [&'static str; 2] = ["0000:01:00.0", "0000:02:00.0"];

    /// Runs `inside` in the guest, as a part of the test that calls this.
    pub fn test(&self, vblk: &str, inside: impl FnOnce()) {
        let name = thread::current().name().expect("a test's thread").to_owned();
        self.run(vblk, &format!("--exact {name} --include-ignored --nocapture"), inside);
    }

    /// `args` must lead this program to this call. Gives what the guest printed.
    pub fn run(&self, vblk: &str, args: &str, inside: impl FnOnce()) -> Vec<String> {
        if env::var_os(INSIDE).is_some() {
            println!();
            inside();
            println!("\nfinished inside");
            return Vec::new();
        }
        let (dir, program) =
            (TempDir::with_prefix("vblk-lab-").unwrap(), env::current_exe().unwrap());
        let script = format!("{INSIDE}=1 HOME=/ PATH=/host:$PATH '{}' {args}", program.display());
        let machine = Machine {
            script: &script,
            modules: &[&["nvme", "vfio_iommu_type1", "vfio-pci"], self.modules].concat(),
            programs: self.programs,
            own_programs: &[&program, Path::new(vblk)],
            mib: 1536,
            qemu_args: &self.qemu_args(dir.path()),
            kernel_args: "intel_iommu=on",
            ..Machine::default()
        };
        let (mut guest, mut lines) = (machine.boot(), Vec::new());
        while lines.last().is_none_or(|line: &String| !line.starts_with("exit ")) {
            lines.push(guest.line(lines.len()));
            if let Some(command) = lines.last().unwrap().strip_prefix("qmp ") {
                monitor(&dir.path().join("qmp"), command);
                guest.tell("done");
            }
        }
        assert_eq!(guest.said("finished"), ["inside"], "the guest did not get to the end");
        guest.finish();
        lines
    }

    fn qemu_args(&self, dir: &Path) -> String {
        let at = dir.display();
        let mut args =
            format!("-cpu max -machine kernel-irqchip=split -qmp unix:{at}/qmp,server,wait=off");
        if !self.without_iommu {
            args += " -device intel-iommu,intremap=on";
        }
        for (number, (name, Drive { options, namespaces })) in ('a'..).zip(self.drives).enumerate()
        {
            args += &format!(" -device pcie-root-port,id=port-{name},chassis={}", number + 1);
            args += &format!(" -device nvme,id={name},serial={name},bus=port-{name}{options}");
            for (id, mib, options) in *namespaces {
                let node = format!("{name}{id}");
                fs::File::create(dir.join(&node)).unwrap().set_len(mib << 20).unwrap();
                let errors = ["read", "write"]
                    .map(|it| json!({"event": format!("{it}_aio"), "iotype": it, "errno": 5}));
                for blockdev in [
                    json!({"driver": "file", "node-name": format!("{node}-good"), "filename": dir.join(&node),
                        "discard": "unmap", "cache": {"no-flush": true}}),
                    json!({"driver": "blkdebug", "node-name": format!("{node}-bad"),
                        "image": format!("{node}-good"), "inject-error": errors}),
                    json!({"driver": "blkdebug", "node-name": format!("{node}-once"), "image": format!("{node}-good"),
                        "inject-error": [{"event": "read_aio", "iotype": "read", "errno": 5, "once": true}]}),
                    top(&node, "good"),
                ] {
                    args += &format!(" -blockdev {blockdev}");
                }
                args += &format!(" -device nvme-ns,bus={name},drive={node},nsid={id}{options}");
            }
        }
        format!("{args} {}", self.qemu_args)
    }

    /// Inside: has QEMU carry out a monitor command.
    pub fn qmp(command: &str, arguments: Value) {
        println!("qmp {}", json!({"execute": command, "arguments": arguments}));
        std::io::stdin().read_line(&mut String::new()).unwrap();
    }

    /// Inside: makes every read and write of a namespace, such as `a1`, fail as bad media does.
    pub fn set_media_errors(namespace: &str, on: bool) {
        let options = top(namespace, if on { "bad" } else { "good" });
        Self::qmp("blockdev-reopen", json!({"options": [options]}));
    }

    /// Inside: makes the next read of a namespace fail in that way.
    pub fn fail_one_read(namespace: &str) {
        Self::qmp("blockdev-reopen", json!({"options": [top(namespace, "once")]}));
    }

    /// Inside: waits for the kernel's driver to show a namespace, and gives its device's path.
    pub fn device(pci: &str, namespace: u32) -> String {
        let entries = |folder: &Path| {
            fs::read_dir(folder).into_iter().flatten().flatten().map(|it| it.path())
        };
        let find = || {
            let controller =
                entries(&Path::new("/sys/bus/pci/devices").join(pci).join("nvme")).next()?;
            let is_ours = |path: &std::path::PathBuf| {
                fs::read_to_string(path.join("nsid"))
                    .is_ok_and(|id| id.trim().parse() == Ok(namespace))
            };
            let name = entries(&controller).find(is_ours)?.file_name()?.to_str()?.to_owned();
            // With multipath, nvme0c1n2 is controller 1's way to nvme0n2.
            let (owner, number) = name.strip_prefix("nvme")?.split_once('n')?;
            Some(format!("/dev/nvme{}n{number}", owner.split('c').next()?))
        };
        let path = crate::wait_for("the kernel to find the namespace", find);
        // The partitions have been read by the time that it can be opened.
        wait_until("its device", || fs::File::open(&path).is_ok());
        path
    }
}

fn top(node: &str, child: &str) -> Value {
    json!({"driver": "raw", "node-name": node, "file": format!("{node}-{child}"), "discard": "unmap"})
}

fn monitor(socket: &Path, command: &str) {
    let stream = UnixStream::connect(socket).unwrap();
    stream.set_read_timeout(Some(DEADLINE)).unwrap();
    writeln!(&stream, "{}\n{command}", json!({"execute": "qmp_capabilities"})).unwrap();
    let lines = BufReader::new(&stream).lines().map(|line| line.unwrap().parse::<Value>().unwrap());
    let mut replies = lines.filter(|it| it.get("return").or(it.get("error")).is_some());
    let reply = replies.nth(1).expect("QEMU hung up");
    assert!(reply.get("return").is_some(), "{command}: {reply}");
}
