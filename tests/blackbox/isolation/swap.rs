//! Whatever holds a key is locked in memory, under the limits that ordinary users have.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, chown};
use std::os::unix::process::CommandExt;
use std::process::Command;

use vblk_testkit::{KIB, MIB, Proc, Process, Stack, contains, noise};

use super::NOBODY;
use crate::{CRYPT, VBLK, assert_filled, fill, small};

/// An entry of `/proc/PID/smaps`.
struct Area {
    head: String,
    addresses: [u64; 2],
    is_locked: bool,
    is_resident: bool,
}

fn areas(process: Proc) -> Vec<Area> {
    let text = fs::read_to_string(process.path("smaps")).unwrap();
    let (mut all, mut lines) = (Vec::new(), Vec::new());
    for line in text.lines() {
        lines.push(line);
        let Some(flags) = line.strip_prefix("VmFlags:") else { continue };
        let (start, end) = lines[0].split(' ').next().unwrap().split_once('-').unwrap();
        all.push(Area {
            head: lines[0].into(),
            addresses: [start, end].map(|hex| u64::from_str_radix(hex, 16).unwrap()),
            is_locked: flags.contains(" lo"),
            is_resident: lines.iter().any(|it| it.starts_with("Rss:") && !it.ends_with(" 0 kB")),
        });
        lines.clear();
    }
    all
}

/// Asserts that some private memory has a piece of `secret`, and that all which has is locked.
#[track_caller]
fn assert_locked(process: Proc, secret: &[u8]) {
    let (memory, mut found) = (File::open(process.path("mem")).unwrap(), false);
    for Area { head, addresses: [start, end], is_locked, .. } in areas(process) {
        let mut bytes =
            vec![0; if head.contains(" rw-p ") { (end - start).try_into().unwrap() } else { 0 }];
        // A thread that ends takes its stack with it.
        if memory.read_exact_at(&mut bytes, start).is_ok()
            && secret.chunks(16).any(|piece| contains(&bytes, piece))
        {
            assert!(is_locked, "a secret can be swapped from {head}");
            found = true;
        }
    }
    assert!(found, "the secret is nowhere");
}

/// A command of an ordinary user who may lock `limit` bytes.
fn limited(stack: &Stack, executable: &File, limit: usize, args: &str) -> Command {
    // By its handle, as that user may not be let into the folder that it was built in.
    let mut command = Command::new(format!("/proc/self/fd/{}", executable.as_raw_fd()));
    command.args(args.split(' ')).current_dir(stack.dir());
    if rustix::process::geteuid().is_root() {
        chown(stack.dir(), Some(NOBODY), Some(NOBODY)).unwrap();
        command.uid(NOBODY).gid(NOBODY);
    }
    let resource = rustix::process::Resource::Memlock;
    let limit = rustix::process::getrlimit(resource).maximum.unwrap_or(u64::MAX).min(limit as u64);
    let limit = rustix::process::Rlimit { current: Some(limit), maximum: Some(limit) };
    #[allow(unsafe_code)]
    // SAFETY: the closure makes one system call, and allocates nothing.
    unsafe {
        command.pre_exec(move || Ok(rustix::process::setrlimit(resource, limit)?));
    }
    command
}

#[test]
fn the_volume_key_is_locked_in_crypt_and_in_the_keep_between_two_processes() {
    let executable = File::open(VBLK).unwrap();
    for (limit, format) in [(64 * KIB, "plain"), (64 * KIB, "luks2"), (8 * MIB, "luks2")] {
        let mut stack = small(&[CRYPT, &format!("crypt.secret.format = '{format}'")]);
        stack.unset("crypt.secret.pbkdf");
        if format == "plain" {
            stack.write("web.key", noise(99, 64));
        }
        stack.up_with(&mut limited(&stack, &executable, limit, "up"));
        // The keep starts with the key.
        let key = stack.proc("secret").contents("vblk-keep")[0][..64].to_vec();
        assert!(format != "plain" || key == noise(99, 64));
        for _ in 0..2 {
            fill(&stack, 1);
            assert_filled(&stack, 1);
            assert_locked(stack.proc("secret"), &key);
            stack.kill("secret");
        }
        let supervisor = areas(Proc(stack.supervisor().pid()));
        let keep = supervisor.iter().find(|it| it.head.contains("vblk-keep")).unwrap();
        assert!(
            keep.is_locked && keep.is_resident && keep.head.contains(" ---p "),
            "{}",
            keep.head
        );
        assert!(!stack.supervisor().stderr().contains("swap"));
    }
}

#[test]
fn a_passphrase_is_locked_in_the_command_that_waits_for_another() {
    let (executable, mut stack) = (File::open(VBLK).unwrap(), small(&[CRYPT]));
    stack.up_with(&mut limited(&stack, &executable, 64 * KIB, "up"));
    let mut command =
        limited(&stack, &executable, 64 * KIB, "crypt add-key secret --new-key-file -");
    let adding = Process::spawn(&mut command);
    vblk_testkit::wait_until("it to read its input", || {
        fs::read_to_string(Proc(adding.pid()).path("wchan")).unwrap().contains("pipe_read")
    });
    assert_locked(Proc(adding.pid()), &stack.read("web.key")[5..69]);
}
