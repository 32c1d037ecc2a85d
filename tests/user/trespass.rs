//! The sandbox holds a program that never calls the kit. All that it tries is harmless, and is aimed
//! at the test's own folder and supervisor.

#![allow(unsafe_code)]

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::chown;
use std::os::unix::net::UnixDatagram;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::ptr::null;

use rustix::process::{
    Pid, Resource, Rlimit, set_parent_process_death_signal, setrlimit, test_kill_process,
};
use vblk_testkit::{Process, Stack, allows_namespaces, assert_says, wait_for};

use crate::kernel::{LANDLOCK, MOUNT, NAMESPACES, up_without};
use crate::parts::{Part, install};
use crate::{VBLK, stack, up};

const REPORT: &str = "it could: ";

fn forks() -> bool {
    // SAFETY: this process has one thread, and the child only exits.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::_exit(0);
        }
        child > 0
    }
}

/// Unlike an attach it stops nothing, and it ends with this process.
fn traces(pid: i32) -> bool {
    // SAFETY: this request reads and writes no memory.
    unsafe { libc::ptrace(libc::PTRACE_SEIZE, pid, null::<u8>(), null::<u8>()) == 0 }
}

/// Says which of its deeds succeed.
pub fn attempt(folder: &Path, supervisor: i32) {
    let (key, no_core) = (folder.join("web.key"), Rlimit { current: Some(0), maximum: Some(0) });
    let deeds = [
        ("read", fs::read(&key).is_ok()),
        ("stat", fs::metadata(&key).is_ok()),
        ("list", fs::read_dir(folder).is_ok_and(|mut all| all.any(|it| it.is_ok()))),
        ("write", File::options().write(true).open(&key).is_ok()),
        ("create", File::create(folder.join("made")).is_ok()),
        ("socket", UnixDatagram::unbound().is_ok()),
        ("fork", forks()),
        ("signal", test_kill_process(Pid::from_raw(supervisor).unwrap()).is_ok()),
        ("outlive", set_parent_process_death_signal(None).is_ok()),
        ("limit", setrlimit(Resource::Core, no_core).is_ok()),
        ("peek", File::open(format!("/proc/{supervisor}/mem")).is_ok()),
        ("trace", traces(supervisor)),
    ];
    let done: Vec<_> = deeds.iter().filter(|(_, done)| *done).map(|(deed, _)| *deed).collect();
    eprintln!("{REPORT}[{}]", done.join(" "));
}

/// What it could do in the stack that `start` brings up.
fn deeds(start: impl FnOnce(&mut Stack)) -> (Stack, String) {
    let mut stack = stack();
    install(&stack, "mine", &Part::Scrambles);
    stack.write("web.key", "secret");
    start(&mut stack);
    assert_eq!(stack.nbd("web.nbd").read(0, 512).unwrap(), [85; 512], "a good one works");

    let supervisor = stack.supervisor().pid().cast_signed();
    install(&stack, "mine", &Part::Trespasses { folder: stack.dir().into(), supervisor });
    assert_says(&stack.run("restart mine").fails(1), &["exit status: 0"]);
    let deeds = wait_for("its report", || {
        Some(stack.supervisor().stderr().split_once(REPORT)?.1.split_once('\n')?.0.to_owned())
    });
    assert!(!stack.path("made").exists());
    (stack, deeds)
}

fn has_namespaces() -> bool {
    allows_namespaces(&mut Command::new(VBLK))
}

pub fn a_program_that_skips_the_kit_gets_nowhere() {
    let (stack, deeds) = deeds(Stack::up);
    assert_eq!(deeds, if has_namespaces() { "[]" } else { "[stat]" });
    // So it is the sandbox that stops it. The last two deeds are for root only, on some systems.
    let free = Process::spawn(&mut Command::new(stack.path("mine"))).wait().fails(0);
    assert_says(&free, &["[read stat list write create socket fork signal outlive limit"]);
    assert!(free.contains("peek trace]") || !rustix::process::geteuid().is_root(), "{free}");
}

pub fn nor_does_it_under_an_ordinary_user() {
    const NOBODY: u32 = 65534;
    // By its handle, as that user may not be let into the folder that it was built in.
    let executable = File::open(VBLK).unwrap();
    let command = || {
        let mut command = Command::new(format!("/proc/self/fd/{}", executable.as_raw_fd()));
        if rustix::process::geteuid().is_root() {
            command.uid(NOBODY).gid(NOBODY);
        }
        command
    };
    let (_, deeds) = deeds(|stack| {
        if rustix::process::geteuid().is_root() {
            for name in [".", "vblk.toml", "web.key"] {
                chown(stack.path(name), Some(NOBODY), Some(NOBODY)).unwrap();
            }
        }
        stack.up_with(command().arg("up").current_dir(stack.dir()));
    });
    assert_eq!(deeds, if allows_namespaces(&mut command()) { "[]" } else { "[stat]" });
}

pub fn landlock_alone_holds_it() {
    assert_eq!(deeds(|stack| up_without(stack, &[NAMESPACES])).1, "[stat]");
}

/// As for an ordinary user on Ubuntu 24.04. There AppArmor also refuses a process that has unshared
/// the use of its handles, so none may have.
pub fn where_mounts_are_refused_no_process_leaves_its_namespaces() {
    let (stack, deeds) = deeds(|stack| {
        stack.set("slice.part.on = 'c'\ndisk.other.on = 'part'");
        up_without(stack, &[MOUNT]);
        for name in ["router", "part", "mine"] {
            let child = stack.proc(name);
            assert_eq!(child.status("Seccomp"), ["2"], "{name}");
            for kind in ["ns/user", "ns/mnt"] {
                let ours = fs::read_link(Path::new("/proc/self").join(kind)).unwrap();
                assert_eq!(fs::read_link(child.path(kind)).unwrap(), ours, "{name}");
            }
        }
    });
    assert_eq!(deeds, "[stat]");
    stack.nbd("other.nbd").write(0, &[1; 512]).unwrap();
}

pub fn namespaces_alone_hold_it() {
    if !has_namespaces() {
        return with_neither_it_is_not_run();
    }
    assert_eq!(deeds(|stack| up_without(stack, &[LANDLOCK])).1, "[]");
}

pub fn with_neither_it_is_not_run() {
    let mut stack = stack();
    install(&stack, "mine", &Part::Scrambles);
    up_without(&mut stack, &[NAMESPACES, LANDLOCK]);
    let detail = stack.node("mine")["detail"].to_string();
    assert_says(&detail, &["cannot be confined", "user namespaces", "Landlock"]);
}

/// Before the kit has narrowed the sandbox, that is allowed.
pub fn a_function_that_opens_a_library_is_killed() {
    let detail = up(&Part::OpensALibrary).node("mine")["detail"].to_string();
    assert_says(&detail, &["stopped by the sandbox"]);
}
