//! Each process sees the least it can, as judged from `/proc`. `tests/sandbox.rs` has what happens
//! to one that tries for more.
//!
//! Every search also looks where the thing must be, so that a blind search cannot pass.

mod swap;

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::chown;
use std::os::unix::process::CommandExt;
use std::process::Command;

use vblk_testkit::{MIB, Proc, Stack, allows_namespaces, contains};

use crate::{FUNCTIONS, VBLK, assert_filled, fill, luks_stack, plain_stack, started};

const NOBODY: u32 = 65534;

fn children(stack: &Stack) -> impl Iterator<Item = (&'static str, Proc)> {
    FUNCTIONS.into_iter().chain(["router"]).map(|name| (name, stack.proc(name)))
}

/// `root` is what each of the `nodes` may see at the top of its file system.
pub fn assert_confined_to(stack: &Stack, nodes: &[&str], root: &[&str], has_namespaces: bool) {
    let children = || nodes.iter().map(|name| (name, stack.proc(name)));
    for (name, child) in children() {
        assert_eq!(child.status("Seccomp"), ["2"], "{name}");
        assert_eq!(child.status("NoNewPrivs"), ["1"], "{name}");
        for set in ["CapInh", "CapPrm", "CapEff", "CapAmb"] {
            assert_eq!(child.status(set), ["0000000000000000"], "{set} of {name}");
        }
    }
    if !has_namespaces {
        return eprintln!("this kernel allows no user namespace");
    }
    for kind in ["ns/user", "ns/mnt", "ns/net", "ns/ipc", "ns/uts"] {
        let mut taken = BTreeSet::from([fs::read_link(format!("/proc/self/{kind}")).unwrap()]);
        for (name, child) in children() {
            assert!(taken.insert(fs::read_link(child.path(kind)).unwrap()), "{name} shares {kind}");
        }
    }
    for (name, child) in children() {
        for folder in ["root", "cwd"] {
            for entry in fs::read_dir(child.path(folder)).unwrap() {
                let entry = entry.unwrap().file_name();
                assert!(root.iter().any(|it| entry == *it), "{name}'s {folder} has {entry:?}");
            }
        }
    }
}

fn assert_confined(stack: &Stack, has_namespaces: bool) {
    assert_confined_to(stack, &[&FUNCTIONS[..], &["router"]].concat(), &[], has_namespaces);
}

#[test]
fn every_child_is_confined_also_after_a_restart() {
    let stack = started(plain_stack());
    let has_namespaces = allows_namespaces(&mut Command::new(VBLK));
    assert_confined(&stack, has_namespaces);
    stack.kill("router");
    stack.wait_for_state("web", "ok");
    assert_confined(&stack, has_namespaces);
}

#[test]
fn an_ordinary_user_gets_a_working_and_confined_stack() {
    let mut stack = luks_stack();
    // By its handle, as that user may not be let into the folder that it was built in.
    let executable = File::open(VBLK).unwrap();
    let command = || {
        let mut command = Command::new(format!("/proc/self/fd/{}", executable.as_raw_fd()));
        command.arg("up").current_dir(stack.dir());
        if rustix::process::geteuid().is_root() {
            for path in [stack.dir(), &stack.path("vblk.toml")] {
                chown(path, Some(NOBODY), Some(NOBODY)).unwrap();
            }
            command.uid(NOBODY).gid(NOBODY);
        }
        command
    };
    let (has_namespaces, mut up) = (allows_namespaces(&mut command()), command());
    stack.up_with(&mut up);
    assert!(!Proc(stack.supervisor().pid()).status("Uid")[0].starts_with('0'));

    fill(&stack, 1);
    stack.kill("secret");
    assert_filled(&stack, 1);
    assert_confined(&stack, has_namespaces);
    stack.down();
}

/// How `/proc/PID/fd` names the sockets that have a name in the stack's folder.
fn named_sockets(stack: &Stack, name: &str) -> BTreeSet<String> {
    let path = stack.path(name).canonicalize().unwrap();
    let table = String::from_utf8_lossy(&fs::read("/proc/net/unix").unwrap()).into_owned();
    let rows = table.lines().filter(|row| row.ends_with(path.to_str().unwrap()));
    rows.map(|row| format!("socket:[{}]", row.split_whitespace().nth(6).unwrap())).collect()
}

#[test]
fn each_child_holds_only_its_own_handles() {
    let mut stack = plain_stack();
    // A duplicate lacks close-on-exec, like a handle that a careless parent leaves open.
    let leak = rustix::io::dup(File::create(stack.path("leaked")).unwrap()).unwrap();
    stack.up();
    drop(leak);
    let _clients = (stack.vhost("web.vhost"), stack.nbd("web.nbd"));
    let held = |process: Proc| process.handles().into_values().collect::<BTreeSet<_>>();
    let (supervisor, router) = (Proc(stack.supervisor().pid()), stack.proc("router"));
    assert!(supervisor.open_flags(&stack.path("leaked")).is_some());

    let folder = stack.dir().canonicalize().unwrap();
    let is_file = |name: &String| name.starts_with('/') && !name.starts_with("/memfd:");
    let files: Vec<_> = held(router).into_iter().filter(is_file).collect();
    assert_eq!(files, ["a.img", "b.img"].map(|name| folder.join(name).display().to_string()));
    let control = named_sockets(&stack, "run/control.sock");
    assert!(!control.is_disjoint(&held(supervisor)) && control.is_disjoint(&held(router)));
    // That is where crypt leaves the volume key for its successor.
    let holds_keep = |process| held(process).iter().any(|name| name.contains("vblk-keep"));
    assert!(holds_keep(supervisor) && !holds_keep(router));

    let mut taken = &held(supervisor) | &held(router);
    for name in FUNCTIONS {
        let mut handles = held(stack.proc(name));
        handles.retain(|it| !["anon_inode:[eventfd]", "anon_inode:[eventpoll]"].contains(&&**it));
        let kinds: Vec<_> = handles.iter().map(|it| it.split(':').next().unwrap()).collect();
        assert_eq!(kinds, ["pipe", "socket"], "{name} needs only its log and its link");
        // A listener or a client's connection would be the router's too.
        assert!(taken.insert(handles.pop_last().unwrap()), "{name} shares its socket");
    }
}

#[test]
fn no_function_maps_guest_ram_or_the_memory_of_another() {
    let stack = started(plain_stack());
    let mut guest = stack.vhost("web.vhost");
    guest.write(0, &[1; MIB]).unwrap();
    let router = stack.proc("router").shared_memory();
    assert!(router.iter().any(|(name, _)| name == "/memfd:libblkio-buf"), "{router:?}");

    let mut taken = BTreeSet::new();
    for name in FUNCTIONS {
        let memory = stack.proc(name).shared_memory();
        let mut names: Vec<_> = memory.iter().map(|it| it.0.replace("/memfd:vblk-", "")).collect();
        // The pool and the mirror have a ring for each worker.
        names.dedup_by(|one, next| one == next && one == "ring" && name != "secret");
        match name {
            "secret" => assert_eq!(names, ["keep", "lower", "own", "ring", "upper"]),
            "safe" => assert_eq!(names, ["keep", "own", "ring", "sums"]),
            _ => assert_eq!(names, ["keep", "own", "ring"], "{name} only maps addresses"),
        }
        assert!(memory.into_iter().all(|it| taken.insert(it)), "{name} shares with a function");
    }
}

fn assert_only_crypt_holds(key: &[u8], stack: &mut Stack) {
    // In pieces, as a key schedule holds it.
    let pieces: Vec<_> = key.chunks(16).collect();
    let supervisor = ("the supervisor", Proc(stack.supervisor().pid()));
    for victim in [None, Some("secret"), Some("router")] {
        victim.inspect(|victim| stack.kill(victim));
        stack.wait_for_state("web", "ok");
        fill(stack, 1);
        assert_filled(stack, 1);
        for (name, process) in children(stack).chain([supervisor]) {
            let expected = if name == "secret" { 4 } else { 0 };
            assert_eq!(process.finds(&pieces), expected, "in {name}, having killed {victim:?}");
        }
    }
    for file in ["a.img", "b.img"].map(|name| stack.read(name)) {
        assert!(!pieces.iter().any(|piece| contains(&file, piece)), "the key is on a leg");
    }
}

#[test]
fn a_plain_key_is_in_the_memory_of_crypt_alone() {
    let mut stack = started(plain_stack());
    assert_only_crypt_holds(&stack.read("web.key"), &mut stack);
}

#[test]
#[ignore = "needs cryptsetup"]
fn a_luks2_volume_key_is_in_the_memory_of_crypt_alone() {
    let mut stack = luks_stack();
    // A snapshot shows cryptsetup the header, wherever the pool has put it.
    stack.up();
    stack.run("snap create pool/web@made").ok();
    stack.down();
    stack.set("disk.raw = { on = 'pool/web@made', nbd = 'raw.nbd', read_only = true }");
    stack.up();
    stack.write("luks.img", stack.nbd("raw.nbd").read_all().unwrap());
    let dump = "cryptsetup luksDump -q --disable-locks --dump-volume-key --key-file web.key";
    stack.tool(dump).args("--volume-key-file volume.key luks.img").ok();
    assert_only_crypt_holds(&stack.read("volume.key"), &mut stack);
}

#[test]
fn nothing_below_crypt_sees_plaintext() {
    const SECRET: &[u8; 32] = b"only the guest should read this.";
    let stack = started(plain_stack());
    let (mut vhost, mut nbd) = (stack.vhost("web.vhost"), stack.nbd("web.nbd"));
    let data = SECRET.repeat(MIB / SECRET.len());
    vhost.write(0, &data).unwrap();
    // A small write to a shared cluster has snap copy the rest of it.
    stack.run("snap create pool/web@then").ok();
    nbd.write(512, &data[..512]).unwrap();
    assert!(nbd.read(0, MIB).unwrap() == data);
    vhost.flush().unwrap();

    assert_eq!(FUNCTIONS.map(|name| stack.proc(name).finds(&[SECRET])), [1, 0, 0]);
    for file in ["a.img", "b.img"].map(|name| stack.read(name)) {
        assert!(file.iter().filter(|byte| **byte != 0).count() > MIB, "nothing was stored");
        assert!(!contains(&file, SECRET));
    }
}
