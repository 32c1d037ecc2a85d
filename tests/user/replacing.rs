//! Which file a function is run from after a crash, a restart and a reload.

use std::fs;
use std::os::unix::fs::MetadataExt;

use vblk_testkit::{Load, MIB, Stack, assert_says, wait_until};

use crate::parts::{Part, install};
use crate::up;

fn load(stack: &Stack) -> Load {
    let load = Load::start(stack.vhost("web.vhost"), 1, 32, 8 * MIB);
    load.advance(100);
    load
}

/// The inode of the file that the function runs from.
fn running(stack: &Stack) -> u64 {
    fs::metadata(stack.proc("mine").path("exe")).unwrap().ino()
}

fn installed(stack: &Stack, name: &str) -> u64 {
    fs::metadata(stack.path(name)).unwrap().ino()
}

pub fn one_that_changes_data_has_two_pools_and_survives_kills() {
    let mut stack = up(&Part::Scrambles);
    let load = load(&stack);
    for end in [Stack::kill, Stack::freeze_and_kill, Stack::freeze] {
        end(&stack, "mine");
        load.advance(300);
    }
    let (_, model) = load.finish();
    let memory = stack.proc("mine").shared_memory();
    let names: Vec<_> = memory.iter().map(|it| it.0.replace("/memfd:vblk-", "")).collect();
    assert_eq!(names, ["keep", "lower", "own", "ring", "upper"]);
    stack.down();
    let stored = stack.read_at("a.img", 0, model.span());
    model.verify(&stored.iter().map(|byte| byte ^ 85).collect::<Vec<_>>());
}

pub fn only_its_own_restart_takes_a_new_file() {
    let stack = up(&Part::Scrambles);
    let first = installed(&stack, "mine");
    install(&stack, "mine", &Part::Scrambles);
    stack.run("restart router").ok();
    assert_eq!(running(&stack), first);
    let load = load(&stack);
    stack.kill("mine");
    assert_eq!(running(&stack), first);

    assert_eq!(stack.run("restart mine").ok(), "restarted mine\n");
    let second = installed(&stack, "mine");
    assert_eq!(running(&stack), second);
    fs::remove_file(stack.path("mine")).unwrap();
    stack.kill("mine");
    assert_eq!(running(&stack), second);
    load.advance(100);
    load.finish();
}

pub fn a_restart_refuses_a_bad_file_or_goes_back() {
    let mut stack = up(&Part::Scrambles);
    let (load, good, pid) = (load(&stack), running(&stack), stack.pid("mine"));
    fs::remove_file(stack.path("mine")).unwrap();
    assert_says(&stack.run("restart mine").fails(1), &["cannot be opened"]);
    for (part, why) in [(Part::Babbles, "no greeting"), (Part::IsFromTheFuture, "version 999")] {
        install(&stack, "mine", &part);
        assert_says(&stack.run("restart mine").fails(1), &[why]);
    }
    assert_eq!(stack.pid("mine"), pid);

    for (part, why) in [
        (Part::Refuses, "it will not"),
        (Part::CrashesAsItOpens, "SIGABRT"),
        (Part::HangsAsItOpens, "hung"),
        (Part::Maps, "does not change data"),
    ] {
        install(&stack, "mine", &part);
        assert_says(&stack.run("restart mine").fails(1), &["goes back", why]);
        assert_eq!(running(&stack), good, "{part:?}");
        load.advance(100);
    }
    // This one opens, and so the command may have ended before it crashes.
    install(&stack, "mine", &Part::CrashesAtACall);
    let _ = stack.run("restart mine");
    wait_until("it to go back", || stack.supervisor().stderr().matches("goes back").count() == 5);
    load.advance(100);
    assert_eq!(running(&stack), good);
    load.finish();
}

pub fn a_reload_changes_exec_and_args_under_a_client_or_goes_back() {
    let stack = up(&Part::Scrambles);
    let (load, first) = (load(&stack), running(&stack));
    // Going back must not take what has the old name now.
    install(&stack, "mine", &Part::Refuses);
    stack.set("function.mine.exec = 'next'");
    assert_says(&stack.run("reload").fails(1), &["cannot be opened", "gone back"]);
    for (part, why) in [
        (Part::Babbles, "no greeting"),
        (Part::Refuses, "it will not"),
        (Part::CrashesAsItOpens, "keeps dying"),
        (Part::Maps, "does not change data"),
    ] {
        install(&stack, "next", &part);
        assert_says(&stack.run("reload").fails(1), &[why, "gone back"]);
        assert_eq!(running(&stack), first, "{part:?}");
        load.advance(100);
    }
    install(&stack, "next", &Part::Scrambles);
    stack.run("reload").ok();
    let second = installed(&stack, "next");
    assert_eq!(running(&stack), second);
    load.advance(100);
    let (mut guest, _) = load.finish();

    guest.write(0, &[0; 512]).unwrap();
    install(&stack, "next", &Part::Refuses);
    stack.set("function.mine.args = ['many']");
    assert_says(&stack.run("reload").fails(1), &["invalid digit", "gone back"]);
    stack.set("function.mine.args = ['84']");
    stack.run("reload").ok();
    assert_eq!((running(&stack), guest.read(0, 512).unwrap()), (second, vec![85 ^ 84; 512]));
}

pub fn a_reload_that_reorders_on_waits_for_clients_to_leave() {
    let stack = up(&Part::Maps);
    stack.set("file.b = { path = 'b.img', size = '16M' }\nfunction.mine.on = ['a', 'b']");
    stack.run("reload").ok();
    let mut client = stack.nbd("web.nbd");
    client.write(0, &[1; 512]).unwrap();
    stack.set("function.mine.on = ['b', 'a']");
    assert_says(&stack.run("reload").fails(1), &["cut off a client"]);
    assert_eq!(client.read(0, 512).unwrap(), [1; 512]);
    stack.run("reload --force").ok();
    assert_eq!(stack.nbd("web.nbd").read(0, 512).unwrap(), [0; 512]);
}
