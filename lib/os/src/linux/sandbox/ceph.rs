//! The wider sandbox of a process that runs Ceph's client library, which starts threads, makes
//! connections and reads its own configuration.
//!
//! It may open files, so here Landlock is mandatory: nothing else keeps it from a volume's key.
//! A system call outside the list fails with ENOSYS and does not kill, since the library's
//! release is not ours to choose, and it probes for much that it can do without.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;
use std::{fs, io, thread};

use landlock::{
    ABI, Access, AccessFs, AccessNet, PathBeneath, PathFd, Ruleset, RulesetAttr,
    RulesetCreatedAttr, RulesetError, RulesetStatus, Scope,
};
use libc::*;
use seccompiler::SeccompCmpOp::{Eq, MaskedEq};
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition,
    SeccompFilter, SeccompRule,
};

/// What it may call with any arguments, besides what every sandboxed process may.
#[rustfmt::skip]
const CALLS: &[c_long] = &[
    // Threads.
    SYS_set_robust_list, SYS_rseq, SYS_sched_getaffinity, SYS_clock_nanosleep,
    // Their event loops.
    SYS_epoll_create1, SYS_epoll_ctl, SYS_eventfd2, SYS_pipe2, SYS_timerfd_create,
    SYS_timerfd_settime, SYS_ppoll,
    #[cfg(target_arch = "x86_64")] SYS_epoll_create,
    #[cfg(target_arch = "x86_64")] SYS_poll,
    // Connections that it makes, and looking up names.
    SYS_connect, SYS_shutdown, SYS_getsockname, SYS_getpeername, SYS_getsockopt, SYS_setsockopt,
    SYS_sendmmsg, SYS_writev, SYS_uname,
    // Reading its configuration.
    SYS_fstat, SYS_newfstatat, SYS_statx, SYS_lseek, SYS_pread64,
    // The C library's checks for a set-user-ID program.
    SYS_getuid, SYS_geteuid, SYS_getgid, SYS_getegid,
];

/// Confines this process for good. Of all files it can then open only `readable`, only to read,
/// and only for as long as they are not replaced. Libraries must have been loaded before.
pub fn confine(readable: &[PathBuf]) -> io::Result<()> {
    be_alone()?;
    super::forbid_core_dumps();
    rustix::thread::set_no_new_privs(true)?;
    if restrict_files(readable).map_err(io::Error::other)? == RulesetStatus::NotEnforced {
        return Err(io::Error::other(
            "Ceph's client needs Landlock: Linux 5.13 or later, with `landlock` in its lsm= list",
        ));
    }
    super::drop_capabilities()?;
    seccompiler::apply_filter(&compile().map_err(io::Error::other)?).map_err(io::Error::other)
}

/// Landlock and capabilities are per thread, so an older thread would stay outside.
fn be_alone() -> io::Result<()> {
    // A thread that has been joined is still listed for a moment.
    for _ in 0..500 {
        if fs::read_dir("/proc/self/task")?.count() == 1 {
            return Ok(());
        }
        thread::sleep(Duration::from_millis(10));
    }
    Err(io::Error::other("a thread was started before the sandbox"))
}

fn restrict_files(readable: &[PathBuf]) -> Result<RulesetStatus, RulesetError> {
    let mut rules = Ruleset::default()
        .handle_access(AccessFs::from_all(ABI::V6))?
        .handle_access(AccessNet::BindTcp)?
        .scope(Scope::from_all(ABI::V6))?
        .create()?;
    // A rule for a folder would open all that is in it.
    for file in readable.iter().filter(|path| path.is_file()).flat_map(PathFd::new) {
        rules = rules.add_rule(PathBeneath::new(file, AccessFs::ReadFile))?;
    }
    Ok(rules.restrict_self()?.ruleset)
}

fn compile() -> Result<BpfProgram, BackendError> {
    let wide = |value: c_int| u64::from(value.cast_unsigned());
    let among = |mask| MaskedEq(wide(mask));
    let mut rules: BTreeMap<_, _> =
        super::ALL.iter().chain(CALLS).map(|&call| (call, vec![])).collect();
    let mut allow = |call, tests: &[(u8, SeccompCmpOp, c_int)]| {
        let tests = tests.iter().map(|(argument, test, value)| {
            SeccompCondition::new(*argument, SeccompCmpArgLen::Dword, test.clone(), wide(*value))
        });
        rules.entry(call).or_default().push(SeccompRule::new(tests.collect::<Result<_, _>>()?)?);
        Ok::<_, BackendError>(())
    };

    allow(SYS_mmap, &[(2, among(PROT_EXEC), 0)])?;
    allow(SYS_mprotect, &[(2, among(PROT_EXEC), 0)])?;
    allow(SYS_tgkill, &[(0, Eq, std::process::id().cast_signed())])?;
    // Threads, not processes. A filter cannot see the flags of clone3, and glibc falls back.
    allow(SYS_clone, &[(0, among(CLONE_THREAD | CLONE_NEWNS | CLONE_NEWNET), CLONE_THREAD)])?;
    allow(SYS_prctl, &[(0, Eq, PR_SET_NAME)])?;
    allow(SYS_prctl, &[(0, Eq, PR_GET_NAME)])?;
    // Landlock's first versions let an open truncate, and none looks at O_PATH.
    allow(SYS_openat, &[(2, among(O_ACCMODE | O_CREAT | O_TRUNC | O_PATH), O_RDONLY)])?;
    // No Unix sockets: the control socket and the disks' own endpoints are such.
    for family in [AF_INET, AF_INET6] {
        for (kind, protocol) in [(SOCK_STREAM, IPPROTO_TCP), (SOCK_DGRAM, IPPROTO_UDP)] {
            let kind = (1, among(!(SOCK_CLOEXEC | SOCK_NONBLOCK)), kind);
            allow(SYS_socket, &[(0, Eq, family), kind.clone(), (2, Eq, 0)])?;
            allow(SYS_socket, &[(0, Eq, family), kind, (2, Eq, protocol)])?;
        }
    }
    for command in [F_GETFD, F_SETFD, F_GETFL, F_SETFL, F_DUPFD_CLOEXEC] {
        allow(SYS_fcntl, &[(1, Eq, command)])?;
    }
    allow(SYS_ioctl, &[(1, Eq, FIONREAD.try_into().expect("a small number"))])?;

    let (refuse, arch) = (SeccompAction::Errno(ENOSYS.cast_unsigned()), std::env::consts::ARCH);
    SeccompFilter::new(rules, refuse, SeccompAction::Allow, arch.try_into()?)?.try_into()
}
