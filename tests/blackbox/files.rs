//! Backing files on real file systems and block devices: full, contended, odd, and slow ones.

mod device;
mod full;
pub(crate) mod host;
mod length;
mod locks;

use std::os::unix::process::CommandExt;

use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};
use vblk_testkit::{Stack, assert_says};

use crate::{BARE, VBLK, assert_filled, fill};

/// Starts the stack as in a container that forbids io_uring.
#[allow(unsafe_code)]
fn up_without_io_uring(stack: &mut Stack) {
    let rules = [(libc::SYS_io_uring_setup, vec![])].into();
    let forbidden = SeccompAction::Errno(libc::EPERM.cast_unsigned());
    let arch = std::env::consts::ARCH.try_into().unwrap();
    let filter = SeccompFilter::new(rules, SeccompAction::Allow, forbidden, arch).unwrap();
    let filter = BpfProgram::try_from(filter).unwrap();
    let mut command = stack.command("up");
    let confine = move || seccompiler::apply_filter(&filter).map_err(std::io::Error::other);
    // SAFETY: on its way to success the closure only makes system calls.
    stack.up_with(unsafe { command.pre_exec(confine) });
}

#[test]
fn a_host_without_io_uring_is_served_and_told_so() {
    // Not in /tmp, which may be a tmpfs, where io_uring is never used.
    let mut stack = Stack::new_in("/var/tmp".as_ref(), VBLK, BARE);
    up_without_io_uring(&mut stack);
    fill(&stack, 1);
    assert_filled(&stack, 1);
    stack.wait_for_log(&[r#"warning: file "a": io_uring is not available (Operation not perm"#]);
    assert_eq!(stack.node("a")["state"], "ok");
    assert_says(stack.node("a")["detail"].as_str().unwrap(), &["io_uring is not available"]);
}
