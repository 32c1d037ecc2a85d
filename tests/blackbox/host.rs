//! The supervisor of a full host: many disks, changes beside other work, and faults that must stay
//! with the disks above them.

use std::thread;

use serde_json::json;
use vblk_testkit::{MIB, Proc, Process, Signal, Stack, assert_says, wait_until};

use crate::files::host::Mount;
use crate::reload::{load, reload};
use crate::takeover::limit_handles;
use crate::{MIRROR, OTHER_DISK, SNAP, VBLK, assert_filled, fill, plain_stack, small, started, up};

/// Adds a disk with a file of its own, uses it, and takes it away again.
#[track_caller]
fn assert_unrelated_changes_go_through(stack: &Stack) {
    let config = stack.read("vblk.toml");
    assert_eq!(reload(stack, OTHER_DISK)["added"], json!(["c", "other"]));
    stack.nbd("other.nbd").read(0, 512).unwrap();
    stack.write("vblk.toml", config);
    stack.run("reload --force").ok();
}

#[test]
fn two_thousand_disks_on_one_pool_start_and_outlive_the_router() {
    let disk = |it| {
        format!(
            "snap.pool.volumes.v{it} = '1M'\ndisk.d{it} = {{ on = 'pool/v{it}', nbd = '{it}.nbd' }}\n"
        )
    };
    let pool = "file.a = { path = 'a.img', size = '4G' }\nsnap.pool.on = 'a'\n";
    let mut stack = up(&(pool.to_owned() + &(0..2000).map(disk).collect::<String>()));
    let mut client = stack.nbd("1999.nbd");
    client.write(0, &[7; 512]).unwrap();
    stack.kill("router");
    assert_eq!(client.read(0, 512).unwrap(), [7; 512]);
    wait_until("every node to be ok", || stack.run("status --check").code == Some(0));
    assert_eq!(stack.restarts("router"), 1);
    stack.down();
}

#[test]
fn provisioning_restarts_no_process_and_aborts_no_job() {
    let stack = started(plain_stack());
    let pids = || ["secret", "pool", "safe", "router"].map(|node| stack.pid(node));
    let (before, load) = (pids(), load(&stack));
    stack.run("disk create base --pool pool --size 1M").ok();
    stack.run("snap create pool/base@gold").ok();
    thread::scope(|scope| {
        let provisioning = scope.spawn(|| {
            for number in 0..10 {
                stack.run(&format!("disk create t{number} --pool pool --from pool/base@gold")).ok();
                stack.run(&format!("disk resize t{number} 2M")).ok();
                stack.run(&format!("disk set t{number} iops=100")).ok();
                stack.run(&format!("snap clone pool/base@gold pool/c{number}")).ok();
                let size = 65 + number;
                stack.set(&format!("file.a.size = '{size}M'\nfile.b.size = '{size}M'"));
                reload(
                    &stack,
                    &format!("disk.c{number} = {{ on = 'pool/c{number}', nbd = 'c{number}' }}"),
                );
                stack.run(&format!("disk delete t{number} --yes")).ok();
            }
        });
        while !provisioning.is_finished() {
            for job in ["snap create pool/web@job", "mirror scrub safe", "snap delete pool/web@job"]
            {
                stack.run(job).ok();
            }
        }
    });
    assert_eq!(pids(), before);
    load.finish();
}

#[test]
fn a_reload_that_fails_for_another_node_leaves_a_running_mirror_whole() {
    let stack = started(small(&[MIRROR]));
    let (load, config) = (load(&stack), stack.read("vblk.toml"));
    // The first fails before the mirror is touched, and the second once it has its new leg.
    let absent = "remote.r.url = 'nbd+unix:///?socket=/nonexistent'\ndisk.new = { on = 'r', nbd = 'new.nbd' }";
    let too_small =
        "file.d = { path = 'd.img', size = '4K' }\nsnap.tiny = { on = 'd', volumes.v = '1M' }
        disk.new = { on = 'tiny/v', nbd = 'new.nbd' }";
    for failing in [absent, too_small].repeat(3) {
        stack.set("file.c = { path = 'c.img', size = '32M' }\nmirror.safe.on = ['a', 'b', 'c']");
        stack.set(failing);
        assert_says(&stack.run("reload --overwrite c").fails(1), &["gone back"]);
        load.advance(100);
        stack.write("vblk.toml", &config);
        stack.wait_for_state("safe", "ok");
        assert_eq!(stack.node("safe")["on"], json!(["a", "b"]));
    }
    load.finish();
}

#[test]
fn a_reload_that_meets_a_restarting_pool_only_waits_for_it() {
    let stack = started(plain_stack());
    let load = load(&stack);
    stack.run("snap create pool/web@monday").ok();
    let (mirror, pool) = (stack.proc("safe"), stack.proc("pool"));
    // The pool's successor cannot open while its mirror stands still.
    mirror.signal(Signal::STOP);
    pool.kill();
    stack.set("disk.backup = { on = 'pool/web@monday', nbd = 'backup.nbd', read_only = true }");
    let reload = Process::spawn(&mut stack.command("reload"));
    assert_says(&reload.wait().ok(), &["added backup"]);
    stack.nbd("backup.nbd").read(0, 512).unwrap();
    load.advance(100);
    load.finish();
}

#[test]
#[ignore = "needs nbdkit"]
fn an_absent_server_holds_up_no_change_and_no_healing_elsewhere() {
    let stack = small(&["mirror.safe.on = ['a', 'near']\ndisk.web.on = 'safe'"]);
    let serve = |name: &str| {
        let socket = stack.path(&format!("{name}.sock"));
        let _ = std::fs::remove_file(&socket);
        let server = stack.tool(&format!("nbdkit -f -U {name}.sock file {name}.raw")).spawn();
        wait_until("nbdkit", || std::os::unix::net::UnixStream::connect(&socket).is_ok());
        server
    };
    for name in ["near", "far"] {
        stack.write(&format!("{name}.raw"), vec![0; 32 * MIB]);
        let url = format!("nbd+unix:///?socket={}.sock", stack.path(name).display());
        stack.set(&format!("remote.{name} = {{ url = '{url}', timeout = 1 }}"));
    }
    stack.set("snap.away = { on = 'far', volumes = { x = '1M', y = '1M' } }");
    stack.set(
        "disk.x = { on = 'away/x', nbd = 'x.nbd' }\ndisk.y = { on = 'away/y', nbd = 'y.nbd' }",
    );
    let servers = ["near", "far"].map(serve);
    stack.run("format safe --yes").ok();
    stack.run("format away --yes").ok();
    let mut up = Process::spawn(&mut stack.command("up"));
    assert!(up.prints("ready", |out| out.ends_with("ready\n")));

    drop(servers);
    fill(&stack, 1);
    stack.wait_for_state("far", "degraded");
    stack.unset("disk.y");
    assert_says(&stack.run("reload --force").ok(), &["removed y"]);
    assert_unrelated_changes_go_through(&stack);
    let _near = serve("near");
    stack.wait_for_state("safe", "ok");
    stack.run("restart safe").ok();
    assert_filled(&stack, 1);
}

#[test]
fn a_late_answer_of_the_router_is_not_taken_for_that_to_a_later_question() {
    let stack = started(small(&[SNAP]));
    fill(&stack, 1);
    stack.run("snap create pool/web@old").ok();
    fill(&stack, 2);
    let mut client = stack.nbd("web.nbd");
    let router = stack.proc("router");
    router.signal(Signal::STOP);
    // The answer to this one names no client, as it is about no disk.
    let first = Process::spawn(&mut stack.command("restart router"));
    let second = Process::spawn(&mut stack.command("snap rollback pool/web@old"));
    thread::sleep(std::time::Duration::from_millis(500));
    if !router.has_ended() {
        router.signal(Signal::CONT);
    }
    assert_says(&second.wait().fails(1), &["client"]);
    first.wait().ok();
    client.read(0, 512).unwrap();
    assert_filled(&stack, 2);
}

#[test]
fn a_node_that_lacks_handles_to_start_again_waits_for_them() {
    let mut stack = started(small(&[SNAP, OTHER_DISK]));
    let (supervisor, load) = (Proc(stack.supervisor().pid()), load(&stack));
    let (mut other, pool) = (stack.nbd("other.nbd"), stack.proc("pool"));
    limit_handles(supervisor, Some(3));
    pool.kill();
    stack.wait_for_log(&["snap \"pool\" died", "Too many open files"]);
    other.write(0, &[1; 512]).unwrap();
    limit_handles(supervisor, None);
    load.advance(100);
    load.finish();
    assert_eq!(stack.restarts("router"), 0);
}

/// Only a user other than root is held to a number of processes.
#[test]
#[ignore = "needs root"]
fn a_node_that_cannot_be_forked_waits_until_it_can() {
    let mut stack = small(&[SNAP, OTHER_DISK]);
    // The build's folder may be closed to that user.
    std::fs::copy(VBLK, stack.path("vblk")).unwrap();
    stack.tool("chown -R 64017 .").ok();
    let as_user = "setpriv --reuid 64017 --regid 64017 --clear-groups";
    let mut command = std::process::Command::new("setpriv");
    command.args(as_user.split(' ').skip(1)).args(["./vblk", "up"]).current_dir(stack.dir());
    stack.up_with(&mut command);
    let supervisor = stack.supervisor().pid();
    let limit = |most: &str| {
        stack.tool(&format!("{as_user} prlimit --pid {supervisor} --nproc={most}:")).ok()
    };
    let (load, mut other, pool) = (load(&stack), stack.nbd("other.nbd"), stack.proc("pool"));
    limit("1");
    pool.kill();
    stack.wait_for_log(&["Resource temporarily unavailable"]);
    other.write(0, &[1; 512]).unwrap();
    assert_eq!(stack.node("pool")["state"], "restarting");
    limit("1000");
    load.advance(100);
    load.finish();
}

#[test]
#[ignore = "needs root"]
fn a_file_that_grows_on_a_frozen_file_system_holds_up_no_status_and_no_other_change() {
    let mount = Mount::new("ext4", 256 * MIB);
    let stack = small(&[SNAP]);
    let path = mount.path("cold.img");
    stack.set(&format!("file.cold = {{ path = {path:?}, size = '8M' }}"));
    stack.set("disk.frozen = { on = 'cold', nbd = 'frozen.nbd' }");
    let stack = started(stack);
    let load = load(&stack);
    let frozen = mount.freeze();
    stack.set("file.cold.size = '16M'");
    let mut growing = Process::spawn(&mut stack.command("reload"));
    let supervisor = Proc(stack.proc("router").status("PPid")[0].parse().unwrap());
    wait_until("a thread to be stuck", || {
        supervisor.status("State").iter().any(|it| it.starts_with('D'))
    });

    assert_eq!(stack.node("web")["state"], "ok");
    stack.run("disk create new --pool pool --size 1M").ok();
    stack.run("restart pool").ok();
    stack.run("disk delete new --yes").ok();
    load.advance(100);
    assert!(growing.is_running());
    drop(frozen);
    growing.wait().ok();
    assert_eq!(stack.nbd("frozen.nbd").size(), 16 * MIB);
    load.finish();
}

/// Keeps a process from ending, even if it is killed, until this is dropped. Its parent cannot tell
/// that from uninterruptible I/O, which a sandboxed function has no way to get into.
struct Unending(libc::pid_t);

#[allow(unsafe_code)]
impl Unending {
    fn new(process: Proc) -> Self {
        let pid: libc::pid_t = process.0.try_into().unwrap();
        let stops_at_exit = libc::c_long::from(libc::PTRACE_O_TRACEEXIT);
        // SAFETY: this request takes no pointer.
        assert_eq!(unsafe { libc::ptrace(libc::PTRACE_SEIZE, pid, 0_usize, stops_at_exit) }, 0);
        Self(pid)
    }
}

#[allow(unsafe_code)]
impl Drop for Unending {
    fn drop(&mut self) {
        // SAFETY: this request takes no pointer.
        unsafe { libc::ptrace(libc::PTRACE_DETACH, self.0, 0_usize, 0_usize) };
    }
}

#[test]
#[ignore = "needs root"]
fn a_child_that_does_not_end_holds_up_only_its_own_disk() {
    let stack = started(small(&[SNAP]));
    fill(&stack, 1);
    let stuck = stack.proc("pool");
    let frozen = Unending::new(stuck);
    let mut restart = Process::spawn(&mut stack.command("restart pool"));
    stack.wait_for_state("pool", "restarting");
    assert_unrelated_changes_go_through(&stack);
    assert!(!stuck.has_ended() && restart.is_running());
    drop(frozen);
    restart.wait().ok();
    assert_filled(&stack, 1);
}

#[test]
#[ignore = "needs root"]
fn a_full_file_system_holds_up_no_change_elsewhere() {
    let mount = Mount::new("ext4", 64 * MIB);
    let stack = small(&[SNAP]);
    stack.set(&format!("file.a.path = {:?}", mount.path("a.img")));
    let stack = started(stack);
    mount.fill_up();
    let mut client = stack.nbd("web.nbd");
    let writer =
        thread::spawn(move || client.write(0, &vec![1; 8 * MIB]).and_then(|()| client.flush()));
    stack.wait_for_state("a", "full");
    assert_unrelated_changes_go_through(&stack);
    mount.make_room();
    writer.join().unwrap().unwrap();
}
