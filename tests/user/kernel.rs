//! Runs vblk as on a kernel that lacks some system calls.

use std::env;
use std::os::unix::process::CommandExt;
use std::process::Command;

use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};
use vblk_testkit::Stack;

use crate::VBLK;

const MISSING: &str = "VBLK_MISSING_CALLS";
pub const NAMESPACES: i64 = libc::SYS_unshare;
pub const MOUNT: i64 = libc::SYS_mount;
pub const LANDLOCK: i64 = libc::SYS_landlock_create_ruleset;

pub fn up_without(stack: &mut Stack, calls: &[i64]) {
    let mut command = Command::new(env::current_exe().unwrap());
    command.env(MISSING, serde_json::to_string(calls).unwrap());
    command.args(stack.command("up").get_args());
    stack.up_with(&mut command);
}

/// Does not return in the process that [`up_without`] starts.
pub fn stand_in() {
    let Ok(calls) = env::var(MISSING) else { return };
    let calls: Vec<i64> = serde_json::from_str(&calls).unwrap();
    let rules = calls.into_iter().map(|call| (call, vec![])).collect();
    let (missing, arch) = (SeccompAction::Errno(libc::ENOSYS.cast_unsigned()), env::consts::ARCH);
    let filter = SeccompFilter::new(rules, SeccompAction::Allow, missing, arch.try_into().unwrap());
    seccompiler::apply_filter(&BpfProgram::try_from(filter.unwrap()).unwrap()).unwrap();
    panic!("{}", Command::new(VBLK).args(env::args_os().skip(1)).exec());
}
