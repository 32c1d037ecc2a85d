//! Starting a child without a fork.
//!
//! The kernel knows a futex by its physical address, and a fork has the parent's pages copied. So
//! a thread that was waiting then is never woken.

#![allow(unsafe_code)]

use std::ffi::{CString, c_char, c_void};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::ptr::null;

use rustix::process::{Pid, Signal, WaitOptions, kill_process, setpgid, waitpid};

use crate::process::{Spawned, USER_ROLE, spawn};

const ROLE: &str = "VBLK_CHILD";

/// Room for a `posix_spawn_file_actions_t`, which has four words.
type Actions = [usize; 16];

unsafe extern "C" {
    fn posix_spawn_file_actions_init(actions: &mut Actions) -> i32;
    fn posix_spawn_file_actions_adddup2(actions: &mut Actions, from: i32, to: i32) -> i32;
    fn posix_spawn_file_actions_destroy(actions: &mut Actions) -> i32;
    fn posix_spawn(
        pid: &mut i32,
        path: *const c_char,
        actions: &Actions,
        attributes: *const c_void,
        arguments: *const *const c_char,
        environment: *const *const c_char,
    ) -> i32;
}

/// What is needed of [`std::process::Child`].
pub struct Child {
    pid: Pid,
    status: Option<ExitStatus>,
}

impl Child {
    pub fn id(&self) -> u32 {
        self.pid.as_raw_pid().cast_unsigned()
    }

    pub fn kill(&mut self) -> io::Result<()> {
        Ok(self.status.map_or_else(|| kill_process(self.pid, Signal::KILL), |_| Ok(()))?)
    }

    pub fn wait(&mut self) -> io::Result<ExitStatus> {
        loop {
            if let Some(status) = self.status {
                return Ok(status);
            }
            let ended =
                rustix::io::retry_on_intr(|| waitpid(Some(self.pid), WaitOptions::empty()))?;
            self.status = ended.map(|(_, status)| ExitStatus::from_raw(status.as_raw()));
        }
    }
}

/// Only a name: every child is started from the file that has it at that moment.
pub struct Executable(PathBuf);

impl Executable {
    pub fn open(path: &Path) -> io::Result<Self> {
        path.metadata().map(|_| Self(path.into()))
    }

    pub fn differs_from(&self, other: Option<&Self>) -> bool {
        other.is_some_and(|other| other.0 != self.0)
    }
}

pub fn installed_path() -> io::Result<PathBuf> {
    std::env::current_exe()
}

/// The child exits when its link ends.
pub fn start(
    executable: Option<&Executable>,
    role: &str,
    node: &str,
    link: BorrowedFd,
    log: BorrowedFd,
) -> io::Result<Child> {
    let program = executable.map_or_else(installed_path, |it| Ok(it.0.clone()))?;
    let program = CString::new(program.into_os_string().into_vec())?;
    let (node, role) = (CString::new(node)?, CString::new(format!("{ROLE}={role}"))?);
    let (arguments, environment) =
        ([program.as_ptr(), node.as_ptr(), null()], [role.as_ptr(), null()]);
    let (mut actions, mut pid) = (Actions::default(), 0);
    // SAFETY: `actions` is large enough and is set up first. Both lists end in null, and their
    // strings outlive the call.
    let error = unsafe {
        let mut error = posix_spawn_file_actions_init(&mut actions);
        for (from, to) in [link, log, log].into_iter().zip(0..) {
            error |= posix_spawn_file_actions_adddup2(&mut actions, from.as_raw_fd(), to);
        }
        if error == 0 {
            let [arguments, environment] = [arguments.as_ptr(), environment.as_ptr()];
            error =
                posix_spawn(&mut pid, program.as_ptr(), &actions, null(), arguments, environment);
        }
        posix_spawn_file_actions_destroy(&mut actions);
        error
    };
    let pid = Pid::from_raw(pid).filter(|_| error == 0);
    Ok(Child { pid: pid.ok_or(io::Error::from_raw_os_error(error))?, status: None })
}

/// It is started as our own children are, so nothing confines it before the kit does.
pub fn spawn_users(executable: &Executable, node: &str) -> io::Result<Spawned> {
    spawn(Some(executable), USER_ROLE, node)
}

pub fn role() -> Option<String> {
    let role = std::env::var(ROLE).ok()?;
    // A group of its own, so that Ctrl-C reaches only the supervisor.
    if let Err(error) = setpgid(None, None) {
        eprintln!("WARN it has no process group of its own: {error}");
    }
    Some(role)
}
