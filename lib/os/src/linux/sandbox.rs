//! Confines a process to the handles that it holds. There is no way back and no way to opt out.
//!
//! The seccomp allow-list and the loss of all capabilities are mandatory. Empty namespaces and
//! Landlock stand behind them where the kernel allows.

#![allow(unsafe_code)]

pub mod ceph;
pub(super) mod namespaces;
pub(super) mod user;

use std::collections::BTreeMap;
use std::io;

use landlock::{
    ABI, Access, AccessFs, AccessNet, Ruleset, RulesetAttr, RulesetCreated, RulesetError, Scope,
};
use libc::*;
use rustix::process::{self, Resource, Rlimit};
use rustix::thread::{self, CapabilitySet, CapabilitySets};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule, sock_filter,
};

use super::pci::vfio;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Policy {
    Function,
    /// A function that holds keys, and may lock its memory.
    Crypt,
    Driver,
    Router,
}

/// What every sandboxed process may call, with any arguments.
#[rustfmt::skip]
const ALL: &[c_long] = &[
    // Memory.
    SYS_brk, SYS_munmap, SYS_mremap, SYS_madvise,
    // Its link, log and doorbells.
    SYS_read, SYS_write, SYS_recvmsg, SYS_recvfrom, SYS_sendmsg, SYS_sendto, SYS_close,
    SYS_epoll_pwait, SYS_futex, SYS_sched_yield, SYS_restart_syscall,
    #[cfg(target_arch = "x86_64")] SYS_epoll_wait,
    // The time, its core and randomness.
    SYS_clock_gettime, SYS_getcpu, SYS_getrandom,
    // Exiting and aborting.
    SYS_exit, SYS_exit_group, SYS_sigaltstack, SYS_rt_sigprocmask, SYS_rt_sigaction,
    SYS_rt_sigreturn, SYS_getpid, SYS_gettid,
];

/// What a driver may call besides. Its only `ioctl`s map and unmap its own memory for DMA.
const DRIVER: &[c_long] = &[SYS_fstat, SYS_epoll_ctl, SYS_clock_nanosleep, SYS_shutdown];

/// What the router may call besides.
#[rustfmt::skip]
const ROUTER: &[c_long] = &[
    // The files that it was given. Its io_uring is restricted in the same way.
    SYS_pread64, SYS_pwrite64, SYS_preadv, SYS_pwritev, SYS_fdatasync, SYS_fallocate, SYS_lseek,
    SYS_fstatfs, SYS_preadv2, SYS_io_uring_enter, SYS_io_uring_register,
    // The threads that write to those files, each file system's with its own table of handles.
    SYS_set_robust_list, SYS_rseq, SYS_close_range, SYS_pidfd_getfd,
    // Clients of the sockets that it was given.
    SYS_accept4, SYS_readv, SYS_writev, SYS_setsockopt, SYS_shutdown, SYS_epoll_ctl, SYS_ppoll,
    SYS_getsockname, SYS_getpeername, SYS_recvmmsg, SYS_sendmmsg,
    #[cfg(target_arch = "x86_64")] SYS_poll,
    // Guest memory, and the record of requests in flight.
    SYS_fstat, SYS_memfd_create, SYS_ftruncate,
    // Clients' doorbells.
    SYS_eventfd2, SYS_io_setup, SYS_io_submit, SYS_io_getevents, SYS_pwritev2,
];

/// Gives up capabilities and every view of the system. Call it before starting any thread.
pub fn isolate() -> io::Result<()> {
    forbid_core_dumps();
    let _ = namespaces::enter().and_then(|()| namespaces::enter_empty_root());
    thread::set_no_new_privs(true)?;
    let _ = deny_all().and_then(RulesetCreated::restrict_self);
    drop_capabilities()
}

fn forbid_core_dumps() {
    // A limit of one byte also stops a core dump to a pipe, which a limit of zero does not.
    let _ = process::setrlimit(Resource::Core, Rlimit { current: Some(1), maximum: Some(1) });
}

/// An empty rule set denies all that it handles. The crate skips what the kernel lacks.
fn deny_all() -> Result<RulesetCreated, RulesetError> {
    Ruleset::default()
        .handle_access(AccessFs::from_all(ABI::V6))?
        .handle_access(AccessNet::from_all(ABI::V6))?
        .scope(Scope::from_all(ABI::V6))?
        .create()
}

fn drop_capabilities() -> io::Result<()> {
    for bit in 0..u64::BITS {
        // Fails for an ordinary user, for whom no_new_privs makes the bounding set moot.
        let _ =
            thread::remove_capability_from_bounding_set(CapabilitySet::from_bits_retain(1 << bit));
    }
    let none = CapabilitySet::empty();
    Ok(thread::set_capabilities(
        None,
        CapabilitySets { effective: none, permitted: none, inheritable: none },
    )?)
}

/// From here on, a system call outside the policy kills the process. Covers all its threads.
pub fn filter(policy: Policy) -> io::Result<()> {
    let program = compile(policy).map_err(io::Error::other)?;
    seccompiler::apply_filter_all_threads(&program).map_err(io::Error::other)
}

fn compile(policy: Policy) -> Result<BpfProgram, seccompiler::BackendError> {
    let when = |argument, test, value: u64| {
        SeccompRule::new(vec![SeccompCondition::new(
            argument,
            SeccompCmpArgLen::Dword,
            test,
            value,
        )?])
    };
    let is =
        |argument, value: c_int| when(argument, SeccompCmpOp::Eq, value.cast_unsigned().into());
    let not_executable = when(2, SeccompCmpOp::MaskedEq(PROT_EXEC as u64), 0)?;

    let mut rules: BTreeMap<_, _> = ALL.iter().map(|&call| (call, vec![])).collect();
    rules.insert(SYS_mmap, vec![not_executable.clone()]);
    rules.insert(SYS_mprotect, vec![not_executable]);
    rules.insert(SYS_tgkill, vec![when(0, SeccompCmpOp::Eq, std::process::id().into())?]);
    // A thread may choose its own core, and no other thread's.
    rules.insert(SYS_sched_setaffinity, vec![is(0, 0)?]);
    rules.insert(
        SYS_sched_getaffinity,
        if policy == Policy::Router { vec![] } else { vec![is(0, 0)?] },
    );
    let (calls, fcntl, ioctls): (_, &[_], &[u64]) = match policy {
        Policy::Function => (&[][..], &[F_GETFD], &[]),
        Policy::Crypt => (&[SYS_mlock], &[F_GETFD], &[]),
        Policy::Driver => (DRIVER, &[F_GETFD], &[vfio::MAP_DMA as _, vfio::UNMAP_DMA as _]),
        Policy::Router => (
            ROUTER,
            &[F_GETFD, F_GETFL, F_SETFL, F_ADD_SEALS, F_GET_SEALS, F_DUPFD_CLOEXEC],
            // The last is BLKDISCARD, for a block device that it was given.
            &[FIONBIO as _, FIONREAD as _, _IO(0x12, 119) as _],
        ),
    };
    rules.extend(calls.iter().map(|&call| (call, vec![])));
    for request in ioctls {
        rules.entry(SYS_ioctl).or_default().push(when(1, SeccompCmpOp::Eq, *request)?);
    }
    rules.insert(SYS_fcntl, fcntl.iter().map(|command| is(1, *command)).collect::<Result<_, _>>()?);

    if policy == Policy::Router {
        // Threads, never processes, and the handles of no process but its own.
        let namespaces = CLONE_NEWNS | CLONE_NEWNET | CLONE_NEWIPC | CLONE_NEWUTS | CLONE_NEWCGROUP;
        let [mask, thread] = [CLONE_THREAD | namespaces, CLONE_THREAD].map(c_int::cast_unsigned);
        rules.insert(SYS_clone, vec![when(0, SeccompCmpOp::MaskedEq(mask.into()), thread.into())?]);
        rules.insert(SYS_pidfd_open, vec![when(0, SeccompCmpOp::Eq, std::process::id().into())?]);
        // Which process a client of a Unix socket is.
        let equals = |argument, value: c_int| {
            let value = value.cast_unsigned().into();
            SeccompCondition::new(argument, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, value)
        };
        let peer = vec![equals(1, SOL_SOCKET)?, equals(2, SO_PEERCRED)?];
        rules.insert(SYS_getsockopt, vec![SeccompRule::new(peer)?]);
    }

    let arch = std::env::consts::ARCH.try_into()?;
    let filter = SeccompFilter::new(rules, SeccompAction::KillProcess, SeccompAction::Allow, arch)?;
    let mut program = if policy == Policy::Router { without_clone3() } else { Vec::new() };
    program.extend(BpfProgram::try_from(filter)?);
    Ok(program)
}

/// The start of a filter that says that there is no `clone3`, whose flags no filter can see. The C
/// library then uses `clone`.
#[expect(clippy::cast_possible_truncation, reason = "BPF's codes and the call's number are small")]
fn without_clone3() -> BpfProgram {
    let instruction = |code: u32, k, skip_if_false| sock_filter {
        code: code as u16,
        jt: 0,
        jf: skip_if_false,
        k,
    };
    vec![
        // The call's number is the first word of `struct seccomp_data`.
        instruction(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        instruction(BPF_JMP | BPF_JEQ | BPF_K, SYS_clone3.cast_unsigned() as u32, 1),
        instruction(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | ENOSYS.cast_unsigned(), 0),
    ]
}
