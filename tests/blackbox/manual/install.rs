//! Installs a copy of the source in both ways, and has each executable do the tutorial's job.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use vblk_testkit::{Machine, Process, Stack, assert_says};

use super::{SOURCE, build, example, shell, stand_in, tutorial};
use crate::stack;

/// An example that runs in the copy, and installs into the stack's folder.
fn installer(stack: &Stack, name: &str) -> Command {
    let mut shell = shell(stack, example(name));
    shell.current_dir(stack.path("source")).env("CARGO_TARGET_DIR", stack.path("source/target"));
    shell.env("CARGO_PROFILE_RELEASE_LTO", "off").env("CARGO_PROFILE_RELEASE_CODEGEN_UNITS", "16");
    shell.env("CARGO_INSTALL_ROOT", stack.path("cargo")).env("DPKG_ROOT", stack.path("root"));
    shell.env("CARGO_PROFILE_RELEASE_OPT_LEVEL", "0");
    shell.env("DPKG_FORCE", "bad-path,depends,not-root,script-chrootless");
    shell
}

/// The README's first screen. The build has been done, so that the deadline of `ready` can hold.
fn assert_one_command_serves(stack: &mut Stack) {
    fs::remove_file(stack.path("cargo/bin/vblk")).unwrap();
    stack.up_with(&mut installer(stack, "readme-serve"));
    let said = Process::spawn(&mut installer(stack, "readme-use")).wait().ok();
    assert_says(&said, &["router: pid", "made pool/web@monday", "LEASED"]);
    assert_says(&stack.ended().ok(), &["for QEMU", "nbd+unix://"]);
}

fn assert_has_manual_and_completions(stack: &Stack) {
    let share = stack.path("root/usr/share");
    let page =
        stack.tool("man --warnings -M").arg(share.join("man")).arg("vblk-mirror-scrub").run();
    assert_eq!(page.stderr, "");
    assert_says(&page.ok(), &["--repair", "Verify all of every leg"]);
    let complete = r#". "$0"; COMP_WORDS=(vblk snap ro) COMP_CWORD=2; _vblk vblk ro snap; echo "${COMPREPLY[@]}""#;
    let bash =
        stack.tool("bash -c").arg(complete).arg(share.join("bash-completion/completions/vblk"));
    assert_eq!(bash.ok(), "rollback\n");
    for script in ["zsh/vendor-completions/_vblk", "fish/vendor_completions.d/vblk.fish"] {
        assert_says(&fs::read_to_string(share.join(script)).unwrap(), &["rollback", "overwrite"]);
    }
}

fn assert_runs_under_systemd(stack: &Stack) {
    let root = stack.path("root");
    fs::write(root.join("start.sh"), example("install-service")).unwrap();
    fs::write(root.join("group.conf"), example("install-group")).unwrap();
    let libgcc = "/lib/x86_64-linux-gnu/libgcc_s.so.1";
    let programs = ["/lib/systemd/systemd", "/lib/systemd/systemd-executor", libgcc].map(Path::new);
    let programs: Vec<_> = programs.into_iter().filter(|it| it.exists()).collect();
    fs::write(root.join("service.sh"), include_str!("../guest/service.sh")).unwrap();
    let mut guest = Machine {
        script: include_str!("../guest/systemd.sh"),
        programs: &["systemctl"],
        own_programs: &programs,
        tree: Some(&root),
        mib: 1024,
        ..Machine::default()
    }
    .boot();
    assert_eq!(guest.hear("socket"), "755 root");
    assert_eq!(guest.hear("reloaded"), "1");
    assert_eq!(guest.hear("refused"), "active");
    assert_eq!(guest.hear("killed"), "active 1 1");
    assert_eq!(guest.hear("away"), "auto-restart 0");
    assert_eq!(guest.hear("shared"), "770 kvm 600 root");
    assert_eq!(guest.hear("after"), "3");
    assert_eq!(guest.hear("removed"), "inactive success");
    guest.finish();
}

#[test]
#[ignore = "needs git, dpkg, man, systemd, QEMU and a guest kernel"]
fn cargo_and_the_debian_package_install_what_does_the_first_job() {
    let mut stack = stack("");
    let copy = r#"mkdir source
        git -C "$0" ls-files -co --exclude-standard | tar -c -C "$0" --ignore-failed-read -T - | tar -x -C source"#;
    stack.tool("sh -euc").arg(copy).arg(SOURCE).ok();
    // It outlasts the test, so that the dependencies are built once.
    let target = Path::new(env!("CARGO_TARGET_TMPDIR")).join("install");
    fs::create_dir_all(&target).unwrap();
    symlink(&target, stack.path("source/target")).unwrap();
    fs::create_dir_all(stack.path("root/var/lib/dpkg")).unwrap();
    build(&mut installer(&stack, "install-cargo"));
    assert_one_command_serves(&mut stack);
    build(&mut installer(&stack, "install-deb"));
    fs::remove_dir_all(stack.path("source")).unwrap();

    for vblk in ["cargo/bin/vblk", "root/usr/bin/vblk"].map(|path| stack.path(path)) {
        let version = Process::spawn(Command::new(&vblk).arg("--version")).wait().ok();
        assert_eq!(version, concat!("vblk ", env!("CARGO_PKG_VERSION"), "\n"));
        tutorial::follow_with(&vblk);
    }
    assert_has_manual_and_completions(&stack);
    assert_runs_under_systemd(&stack);
}

#[test]
fn ci_runs_the_readmes_test_command() {
    assert!(include_str!("../../../.ci/run").lines().any(|it| it == example("readme-test").trim()));
}

#[test]
#[ignore = "needs systemd"]
fn the_unit_is_ordered_after_each_folder_of_a_file_by_systemds_name_for_it() {
    let stack = stack("file.a.path = '/.my drive/é-1/a.img'\ndisk.web.on = 'a'");
    let lines = stack.run("mounts").ok();
    for folder in ["/.my drive", "/.my drive/é-1"] {
        let unit = stack.tool("systemd-escape --path --suffix=mount").arg(folder).ok();
        assert_says(&lines, &[&format!("After={unit}")]);
    }
}

#[test]
fn a_machine_without_rust_gets_it_from_rustups_installer() {
    let stack = stack("");
    // What the installer leaves, as far as the script looks.
    let installer = r#"echo 'mkdir -p ~/.cargo/bin; echo "echo rustc 1.99.0" >~/.cargo/bin/rustc; chmod +x ~/.cargo/bin/*'"#;
    stand_in(&stack, "curl", installer);
    stand_in(&stack, "rustc", "echo rustc 1.63.0");
    let mut shell = shell(&stack, &format!(". '{SOURCE}/scripts/rust.sh'; rustc --version"));
    let path = format!("{}:/usr/bin:/bin", stack.path("bin").display());
    shell.env("PATH", path).env("HOME", stack.dir()).env_remove("CARGO_HOME");
    assert_eq!(Process::spawn(&mut shell).wait().ok(), "rustc 1.99.0\n");
}
