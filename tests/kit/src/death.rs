//! A kill that falls on any instruction, and not only where a process sleeps or is preempted.
#![allow(unsafe_code)]

use std::time::Duration;

/// Has the kernel send this process SIGKILL after `delay`, which must not be zero.
pub fn die_after(delay: Duration) {
    // SAFETY: zeros are valid for all three, and the calls use them only while they last.
    unsafe {
        let (mut event, mut when): (libc::sigevent, libc::itimerspec) = std::mem::zeroed();
        let mut timer: libc::timer_t = std::mem::zeroed();
        event.sigev_notify = libc::SIGEV_SIGNAL;
        event.sigev_signo = libc::SIGKILL;
        when.it_value.tv_sec = delay.as_secs().try_into().unwrap();
        when.it_value.tv_nsec = delay.subsec_nanos().into();
        assert_eq!(libc::timer_create(libc::CLOCK_MONOTONIC, &raw mut event, &raw mut timer), 0);
        assert_eq!(libc::timer_settime(timer, 0, &raw const when, std::ptr::null_mut()), 0);
    }
}
