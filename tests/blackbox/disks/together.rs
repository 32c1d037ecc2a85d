//! Commands that run side by side.

use std::io::{BufRead, BufReader};
use std::os::unix::net::UnixStream;
use std::thread;

use serde_json::{Value, json};
use vblk_testkit::{Process, Signal, Stack, assert_says, reserve_port};

use super::{HOST, files, volume_names};
use crate::up;

/// Runs these commands at once, and gives each one's exit status.
fn at_once(stack: &Stack, commands: impl IntoIterator<Item = String>) -> Vec<i32> {
    let spawn = |args: String| Process::spawn(&mut stack.command(&args));
    let running: Vec<_> = commands.into_iter().map(spawn).collect();
    let outcomes = running.into_iter().map(Process::wait);
    outcomes.inspect(|it| eprint!("{}", it.stderr)).map(|it| it.code.unwrap()).collect()
}

#[test]
fn a_hundred_calls_at_once_all_succeed_beside_reloads_and_snapshots() {
    let mut stack = up(HOST);
    stack.run("disk create base --pool pool --size 1M").ok();
    stack.run("snap create pool/base@gold").ok();
    let tenant = |stack: &Stack, number: usize| {
        let disk = format!("t{number:02}");
        let call = |method, params| stack.call(method, params).unwrap();
        let from = number.is_multiple_of(4).then_some("pool/base@gold");
        call("disk.create", json!({"disk": disk, "pool": "pool", "size": "1M", "from": from}));
        match number % 10 {
            0 => call("disk.resize", json!({"disk": disk, "size": 2 << 20})),
            1 => call("disk.set", json!({"disk": disk, "set": {"iops": 5, "vhost_user": null}})),
            2 => call("snap.create", json!({"snapshots": [format!("pool/{disk}@now")]})),
            3 => call("reload", json!({})),
            _ => Value::Null,
        };
        if number.is_multiple_of(2) {
            assert_eq!(call("disk.delete", json!({"disk": disk})), json!({"deleted": true}));
        }
    };
    thread::scope(|scope| {
        let stack = &stack;
        (0..100).for_each(|number| drop(scope.spawn(move || tenant(stack, number))));
    });
    let left = (1..100).step_by(2).map(|number| format!("t{number:02}"));
    let left: Vec<_> = ["base".into()].into_iter().chain(left).collect();
    assert_eq!(files(&stack), Vec::from_iter(left.iter().map(|it| format!("{it}.toml"))));
    let mut volumes = volume_names(&stack);
    volumes.retain(|name| name != "base@gold");
    assert_eq!(volumes, left);
    assert_eq!(stack.run("reload").ok(), "nothing has changed\n");
    stack.restart();
    stack.run("status --check").ok();
}

#[test]
fn of_commands_that_conflict_exactly_one_wins() {
    let stack = up(HOST);
    let wins = |codes: Vec<i32>| codes.iter().filter(|code| **code == 0).count();
    let same = (0..6).map(|_| "disk create same --pool pool --size 1M".into());
    assert_eq!(wins(at_once(&stack, same)), 6);
    let sizes = (1..7).map(|size| format!("disk create sized --pool pool --size {size}M"));
    assert_eq!(wins(at_once(&stack, sizes)), 1);
    let (address, _reserved) = reserve_port();
    let port = |it| format!("disk create tcp{it} --pool pool --size 1M --set nbd={address}");
    assert_eq!(wins(at_once(&stack, (0..6).map(port))), 1);
    stack.run("snap create pool/same@gold").ok();
    let one_name = ["snap clone pool/same@gold pool/x", "disk create x --pool pool --size 1M"];
    assert_eq!(wins(at_once(&stack, one_name.map(String::from))), 1);
    assert_eq!(volume_names(&stack).len(), 5);
    stack.run("check").ok();
}

#[test]
fn stalled_pool_holds_up_no_command_on_another_and_no_list() {
    let stack =
        up(&format!("{HOST}file.far = {{ path = 'far.img', size = '64M' }}\nsnap.slow.on = 'far'"));
    stack.run("disk create old --pool slow --size 1M").ok();
    let slow = stack.proc("slow");
    slow.signal(Signal::STOP);
    let mut waiting = Process::spawn(&mut stack.command("disk create new --pool slow --size 1M"));
    stack.run("disk create web --pool pool --size 1M").ok();
    stack.run("disk delete web --yes").ok();
    let disks = stack.call("disk.list", json!({})).unwrap();
    // The watchdog may have replaced the pool by now, which lets everything go on.
    if !slow.has_ended() {
        assert!(waiting.is_running());
        assert_eq!([&disks[1]["name"], &disks[1]["used"]], [&json!("old"), &Value::Null]);
        slow.signal(Signal::CONT);
    }
    waiting.wait().ok();
    assert_eq!(files(&stack), ["new.toml", "old.toml"]);
}

#[test]
fn client_past_the_sockets_limit_is_told_so() {
    let stack = up(HOST);
    let connect = || UnixStream::connect(stack.path("run/control.sock")).unwrap();
    let idle: Vec<_> = (0..512).map(|_| connect()).collect();
    let answer: Value = BufReader::new(connect()).lines().next().unwrap().unwrap().parse().unwrap();
    assert_eq!(answer["error"]["code"], 2);
    assert_says(&answer.to_string(), &["512 clients", "try again"]);
    assert_eq!(stack.node("main")["state"], "ok");
    let patient = Process::spawn(&mut stack.command("disk list"));
    drop(idle);
    patient.wait().ok();
}
