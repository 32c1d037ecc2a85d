//! Programs that cannot serve their node.

use std::fs;
use std::process::Command;

use vblk_testkit::{MIB, Proc, Process, Signal, assert_says, noise, wait_for, wait_until};

use crate::parts::{Part, install};
use crate::{stack, up};

pub fn each_fails_its_node_with_the_cause_and_other_disks_run() {
    let mut stack = stack();
    stack.write("text", "[words]\n");
    stack.write("lines", "#!/bin/sh\nexit 0\n");
    for (from, to) in [("text", "noise"), ("lines", "script")] {
        stack.tool("install").arg(from).arg(to).ok();
    }
    fs::create_dir(stack.path("folder")).unwrap();
    let parts = [
        ("sleeps", Part::Sleeps),
        ("babbles", Part::Babbles),
        ("future", Part::IsFromTheFuture),
        ("refuses", Part::Refuses),
        ("crashes", Part::CrashesAsItOpens),
        ("hangs", Part::HangsAsItOpens),
        ("mine", Part::Scrambles),
    ];
    parts.iter().for_each(|(name, part)| install(&stack, name, part));
    let cases: &[(&str, &[&str])] = &[
        ("missing", &["missing cannot be opened", "No such file"]),
        ("folder", &["folder is not a file"]),
        ("text", &["text cannot be run", "not executable"]),
        ("noise", &["noise cannot be run", "not a program for this machine"]),
        ("script", &["script cannot be run", "a script"]),
        ("/bin/true", &["/bin/true does not behave as a vblk function", "exit status: 0"]),
        ("/bin/cat", &["/bin/cat does not behave as a vblk function", "exit status: 1"]),
        ("sleeps", &["sleeps does not behave", "said nothing for 5 seconds"]),
        ("babbles", &["babbles does not behave", "no greeting"]),
        ("future", &["version 999", "rebuild it"]),
        ("refuses", &["it will not"]),
        ("crashes", &["keeps dying", "SIGABRT"]),
        ("hangs", &["hung while it opened"]),
    ];
    for (number, (exec, _)) in cases.iter().enumerate() {
        stack.set(&format!(
            "function.f{number} = {{ on = 'c', exec = '{exec}', args = ['0'], read_only = true }}"
        ));
    }
    stack.set("function.terse = { on = 'c', exec = 'mine', read_only = true }");
    stack.up();

    let terse = ("terse".into(), &["its settings", "length 1"][..]);
    let nodes = cases.iter().enumerate().map(|(number, case)| (format!("f{number}"), case.1));
    for (name, phrases) in nodes.chain([terse]) {
        let node = stack.node(&name);
        assert!(node["state"] == "failed" && node["pid"].is_null(), "{node}");
        assert_says(node["detail"].as_str().unwrap(), phrases);
    }
    for socket in ["web.nbd", "other.nbd"] {
        let mut disk = stack.nbd(socket);
        disk.write(0, &noise(1, MIB)).unwrap();
        assert!(disk.read(0, MIB).unwrap() == noise(1, MIB));
    }
    stack.down();
}

pub fn one_that_is_mended_starts_at_a_reload_or_a_restart() {
    for command in ["reload", "restart mine"] {
        let stack = up(&Part::Babbles);
        assert_eq!(stack.node("web")["state"], "failed");
        install(&stack, "mine", &Part::Scrambles);
        stack.run(command).ok();
        assert_eq!(stack.nbd("web.nbd").read(0, 512).unwrap(), [85; 512], "{command}");
    }
}

pub fn one_that_never_speaks_dies_with_the_supervisor() {
    let stack = stack();
    install(&stack, "mine", &Part::Sleeps);
    let mut up = Process::spawn(&mut stack.command("up"));
    let is_the_users =
        |it: &Proc| it.path("exe").read_link().is_ok_and(|exe| exe.ends_with("mine"));
    let sleeper =
        wait_for("its process", || Proc(up.pid()).children().into_iter().find(is_the_users));
    up.signal(Signal::KILL);
    wait_until("it to end", || sleeper.has_ended());
}

pub fn a_function_that_is_run_by_hand_says_what_it_is() {
    let stack = stack();
    install(&stack, "mine", &Part::Scrambles);
    let said = Process::spawn(&mut Command::new(stack.path("mine"))).wait().fails(2);
    assert_says(&said, &["[function.NAME]"]);
}
