//! Builds a guest's initramfs: busybox, kernel modules, host programs and the test's script.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use crate::Machine;
use crate::tool::{cache, locate, tool};

/// Makes the archive in `dir`, and gives its path.
pub fn build(dir: &Path, machine: &Machine, modules: &[&str]) -> PathBuf {
    let root = dir.join("root");
    let guest = cache().join("guest");
    let install = |from: &Path, to: &str| {
        let to = root.join(to.trim_start_matches('/'));
        fs::create_dir_all(to.parent().unwrap()).unwrap();
        fs::copy(from, to).unwrap();
    };

    copy_modules(&guest, modules, &root);
    if let Some(tree) = machine.tree {
        tool(&root, "cp -a").arg(tree.join(".")).arg(".").ok();
    }
    install(&guest.join("bin/busybox"), "bin/busybox");
    fs::write(root.join("init"), include_str!("init.sh")).unwrap();
    fs::set_permissions(root.join("init"), fs::Permissions::from_mode(0o755)).unwrap();
    fs::write(root.join("test.sh"), machine.script).unwrap();

    let host = machine.programs.iter().map(|name| (locate(name), format!("host/{name}")));
    let own = machine.own_programs.iter().map(|it| (it.into(), it.display().to_string()));
    for (program, name) in host.chain(own) {
        install(&program, &name);
        // An emulated CPU takes seconds to unpack debugging information.
        tool(&root, "strip").arg(name.trim_start_matches('/')).ok();
        let libraries = tool(dir, "ldd").arg(program).ok();
        for library in libraries.split_whitespace().filter(|word| word.starts_with('/')) {
            install(Path::new(library), library);
        }
    }

    let pack = tool(&root, "sh -c").arg(r#"find . | "$0" -o -H newc >../initramfs"#);
    pack.arg(locate("cpio")).ok();
    dir.join("initramfs")
}

/// Copies kernel modules, and all that they need, from an unpacked kernel to `root/modules`.
pub fn copy_modules(guest: &Path, modules: &[&str], root: &Path) {
    let version = fs::read_to_string(guest.join("version"));
    let version = version.expect("the guest kernel is missing: run scripts/tools");
    fs::create_dir_all(root.join("modules")).unwrap();
    let modprobe = tool(root, "modprobe -C /dev/null --show-depends -S").arg(version.trim());
    let needed = modprobe.arg("-d").arg(guest).arg("-a").args(&modules.join(" ")).ok();
    let mut seen = Vec::new();
    for file in needed.lines().filter_map(|line| line.strip_prefix("insmod ")) {
        let file = Path::new(file.trim());
        if seen.contains(&file) {
            continue;
        }
        // Numbered in load order, and unpacked here, where that is many times faster.
        let name = format!("modules/{:02}-{}", seen.len(), file.file_name().unwrap().display());
        fs::copy(file, root.join(&name)).unwrap();
        match file.extension().and_then(|extension| extension.to_str()) {
            Some("xz") => drop(tool(root, "xz -d").arg(name).ok()),
            Some("zst") => drop(tool(root, "zstd -d --rm").arg(name).ok()),
            _ => {}
        }
        seen.push(file);
    }
}
