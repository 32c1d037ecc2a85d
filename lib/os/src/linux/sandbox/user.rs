//! Confines a user's program before its first instruction, so that nothing rests on its good will.
//!
//! The supervisor starts its own executable in [`ROLE`]. That confines itself, and then becomes
//! the user's program. What is left open is what the dynamic loader needs, and the kit closes
//! that too.
//!
//! The loader opens files, so seccomp alone cannot keep the program from a key file. Either a root
//! that holds nothing else or Landlock does, and one of the two is mandatory. A system call outside
//! the list fails with ENOSYS and does not kill, since the C library's release is not ours to choose.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::ffi::CString;
use std::fs::{self, File};
use std::io::{self, Error};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::Path;
use std::ptr::null;

use landlock::{AccessFs, PathBeneath, PathFd, RulesetCreatedAttr, RulesetError, RulesetStatus};
use libc::*;
use rustix::mount::{self, MountFlags};
use rustix::process;
use seccompiler::SeccompCmpOp::{Eq, MaskedEq};
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition,
    SeccompFilter, SeccompRule,
};

use crate::Link;
use crate::process::USER_ROLE;

pub(crate) const ROLE: &str = "confine";

/// All that it can read, besides its own executable.
const LIBRARIES: [&str; 5] = ["/lib", "/lib64", "/usr/lib", "/usr/lib64", "/etc/ld.so.cache"];

/// Who it is in its user namespace. Root there would get capabilities back from the exec.
const NOBODY: u32 = 65534;

/// What it may call with any arguments, besides what every sandboxed process may. Users' programs
/// outlive a release, so nothing may ever leave this list, or the rules in [`compile`].
#[rustfmt::skip]
const CALLS: &[c_long] = &[
    // Becoming the program. Whatever that runs in turn is confined like it.
    SYS_execveat,
    // The loader, and its complaints.
    SYS_mmap, SYS_mprotect, SYS_pread64, SYS_fstat, SYS_newfstatat, SYS_statx, SYS_writev,
    // The start of the C library and of Rust's.
    SYS_set_tid_address, SYS_set_robust_list, SYS_rseq, SYS_uname, SYS_ppoll,
    #[cfg(target_arch = "x86_64")] SYS_arch_prctl,
    #[cfg(target_arch = "x86_64")] SYS_poll,
    // The kit's poller.
    SYS_epoll_create1, SYS_epoll_ctl,
    // Narrowing all this. None of them can give anything back.
    SYS_capset, SYS_landlock_create_ruleset, SYS_landlock_restrict_self,
];

/// The `main` of [`ROLE`]. The first message on its link comes with the executable.
pub(crate) fn run() -> ! {
    if let Ok(link) = crate::process::attach(ROLE) {
        let Err(error) = become_program(&link);
        let _ = link.send(&error.to_string(), &[]);
    }
    std::process::exit(1)
}

fn become_program(link: &Link) -> io::Result<Infallible> {
    let program = link.receive::<()>()?.1.pop().ok_or(Error::other("a handle is missing"))?;
    confine(&program).map_err(|error| Error::other(format!("it cannot be confined: {error}")))?;

    let name = CString::new(format!("vblk-{USER_ROLE}"))?;
    let node = CString::new(std::env::args_os().nth(1).unwrap_or_default().into_vec())?;
    let (arguments, environment) = ([name.as_ptr(), node.as_ptr(), null()], [null::<c_char>()]);
    let (handle, no_path) = (program.as_raw_fd(), c"".as_ptr());
    // SAFETY: both lists end in null, and their strings outlive the call.
    unsafe {
        syscall(
            SYS_execveat,
            handle,
            no_path,
            arguments.as_ptr(),
            environment.as_ptr(),
            AT_EMPTY_PATH,
        )
    };
    let error = Error::last_os_error();
    Err(Error::other(match error.raw_os_error() {
        Some(EACCES) => "it is not executable, for vblk's user without any privilege".into(),
        Some(ENOEXEC) => "it is not a program for this machine".into(),
        // The file itself is there, as we hold it.
        Some(ENOENT) => "it is a script, or its loader is not in /lib, /lib64 or /usr/lib".into(),
        _ => error.to_string(),
    }))
}

fn confine(program: &OwnedFd) -> io::Result<()> {
    super::forbid_core_dumps();
    let root = enter_root_of_libraries();
    rustix::thread::set_no_new_privs(true)?;
    let has_landlock = restrict_files(program).is_ok_and(|it| it != RulesetStatus::NotEnforced);
    if let (Err(error), false) = (root, has_landlock) {
        return Err(Error::other(format!(
            "that takes user namespaces, which are refused here ({error}), or Landlock \
             (Linux 5.13 or later, with `landlock` in its lsm= list)"
        )));
    }
    super::drop_capabilities()?;
    seccompiler::apply_filter(&compile().map_err(Error::other)?).map_err(Error::other)
}

/// The mounts can be written, but the filter has no call that would.
fn enter_root_of_libraries() -> io::Result<()> {
    let (user, group) = (process::geteuid().as_raw(), process::getegid().as_raw());
    super::namespaces::enter()?;
    // Only a user that is mapped can make the mount points.
    fs::write("/proc/self/setgroups", "deny")?;
    fs::write("/proc/self/uid_map", format!("{NOBODY} {user} 1"))?;
    fs::write("/proc/self/gid_map", format!("{NOBODY} {group} 1"))?;
    // Any directory serves. Mounts in a new user namespace never propagate out of it.
    mount::mount("none", "/proc", "tmpfs", MountFlags::empty(), None)?;
    process::chdir("/proc")?;
    for outside in LIBRARIES.map(Path::new).into_iter().filter(|path| path.exists()) {
        let inside = outside.strip_prefix("/").map_err(Error::other)?;
        if outside.is_dir() {
            fs::create_dir_all(inside)?;
        } else {
            inside.parent().map(fs::create_dir_all).transpose()?;
            File::create(inside)?;
        }
        mount::mount_bind_recursive(outside, inside)?;
    }
    Ok(process::chroot(".")?)
}

fn restrict_files(program: &OwnedFd) -> Result<RulesetStatus, RulesetError> {
    let run = AccessFs::ReadFile | AccessFs::Execute;
    let mut rules = super::deny_all()?.add_rule(PathBeneath::new(program, run))?;
    for path in LIBRARIES.into_iter().flat_map(PathFd::new) {
        rules = rules.add_rule(PathBeneath::new(path, run))?;
    }
    Ok(rules.restrict_self()?.ruleset)
}

fn compile() -> Result<BpfProgram, BackendError> {
    let wide = |value: c_int| u64::from(value.cast_unsigned());
    let test = |argument, test: SeccompCmpOp, value| {
        SeccompCondition::new(argument, SeccompCmpArgLen::Dword, test, value)
    };
    let is = |argument, value| test(argument, Eq, wide(value));
    let mut rules: BTreeMap<_, _> =
        super::ALL.iter().chain(CALLS).map(|&call| (call, vec![])).collect();
    let mut allow = |call, tests| {
        rules.entry(call).or_default().push(SeccompRule::new(tests)?);
        Ok::<_, BackendError>(())
    };

    // Landlock's first versions let an open truncate, and none looks at O_PATH.
    let writing = MaskedEq(wide(O_ACCMODE | O_CREAT | O_TRUNC | O_PATH));
    allow(SYS_openat, vec![test(2, writing.clone(), wide(O_RDONLY))?])?;
    // As musl's loader opens files.
    #[cfg(target_arch = "x86_64")]
    allow(SYS_open, vec![test(1, writing, wide(O_RDONLY))?])?;
    // Reading its own limits. Setting one could bring core dumps back.
    let sets_none = SeccompCondition::new(2, SeccompCmpArgLen::Qword, Eq, 0)?;
    allow(SYS_prlimit64, vec![is(0, 0)?, sets_none])?;
    allow(SYS_tgkill, vec![test(0, Eq, std::process::id().into())?])?;
    allow(SYS_getsockopt, vec![is(1, SOL_SOCKET)?, is(2, SO_TYPE)?])?;
    for command in [F_GETFD, F_SETFD, F_DUPFD_CLOEXEC] {
        allow(SYS_fcntl, vec![is(1, command)?])?;
    }
    // Not PR_SET_PDEATHSIG, with which it would outlive the supervisor.
    for option in [PR_SET_NAME, PR_SET_NO_NEW_PRIVS] {
        allow(SYS_prctl, vec![is(0, option)?])?;
    }
    let add_filter = test(0, Eq, SECCOMP_SET_MODE_FILTER.into())?;
    allow(SYS_seccomp, vec![add_filter, test(1, Eq, SECCOMP_FILTER_FLAG_TSYNC)?])?;

    let (refuse, arch) = (SeccompAction::Errno(ENOSYS.cast_unsigned()), std::env::consts::ARCH);
    SeccompFilter::new(rules, refuse, SeccompAction::Allow, arch.try_into()?)?.try_into()
}
