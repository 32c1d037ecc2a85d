//! The short examples of the reference pages.

use std::os::unix::fs::symlink;
use std::path::Path;

use serde_json::Value;
use vblk_testkit::{KIB, Load, MIB, Process, Stack, assert_says, classifier, reserve_port};
use vblk_vdisk::{Client, Op, Request, Status};

use super::{SOURCE, example, follow, shell};
use crate::{CRYPT, SNAP, assert_filled, fill, plain_stack, small, stack, started, up};

/// Asserts that `real` has every key of `shown`, with a value of the same type.
#[track_caller]
fn assert_has_shape(real: &Value, shown: &Value) {
    assert_eq!(std::mem::discriminant(real), std::mem::discriminant(shown), "{real} and {shown}");
    for (key, value) in shown.as_object().into_iter().flatten() {
        assert_has_shape(&real[key], value);
    }
}

#[test]
fn the_least_config_serves_a_disk() {
    let stack = up(example("config-least"));
    fill(&stack, 1);
    assert_filled(&stack, 1);
}

#[test]
fn disks_are_made_and_changed_by_command_on_a_pool_that_has_none() {
    let mut stack = up(example("disks-config"));
    let said = follow(&stack, "disks-commands");
    let page = include_str!("../../../docs/disks.md");
    let listed = page.split_once("```text\n").unwrap().1.split_once("```").unwrap().0;
    assert!(said.ends_with(listed), "{said}");
    assert_eq!(
        String::from_utf8(stack.read("vblk.d/web.toml")).unwrap(),
        example("disks-fragment")
    );
    stack.restart();
    assert_eq!(stack.node("db")["serial"], "db-01");
}

#[test]
fn status_and_usage_look_as_shown_and_an_upgrade_restarts() {
    let stack = started(plain_stack());
    let shown: Value = example("commands-status").parse().unwrap();
    assert_has_shape(&stack.status(), &shown);
    assert_has_shape(&stack.node("pool"), &shown["nodes"][0]);
    assert_has_shape(
        &stack.node("web"),
        &format!("{{{}}}", example("sharing-usage")).parse().unwrap(),
    );
    follow(&stack, "commands-upgrade");
    assert_eq!(["secret", "router"].map(|node| stack.restarts(node)), [2, 1]);
}

#[test]
fn a_disk_with_limits_serves_and_its_diff_is_as_shown() {
    let stack = started(small(&[SNAP, example("sharing-config")]));
    assert_says(&stack.run("check").ok(), &["5000 IOPS, 200 MiB/s, weight 300"]);
    stack.run("snap create pool/web@monday").ok();
    for (offset, len) in [(0, 128 * KIB), (MIB, 512)] {
        stack.nbd("web.nbd").write(offset, &vec![1; len]).unwrap();
    }
    stack.run("snap create pool/web@tuesday").ok();
    let (command, output) = example("snapshots-diff").split_once('\n').unwrap();
    assert_eq!(Process::spawn(&mut shell(&stack, &command[2..])).wait().ok(), output);
}

#[test]
fn the_commands_that_watch_work_under_load() {
    let stack = started(plain_stack());
    let load = Load::start(stack.vhost("web.vhost"), 1, 4, MIB);
    assert_eq!(follow(&stack, "watching-top").lines().count(), 2);
    assert_says(
        &follow(&stack, "watching-trace"),
        &["web, write: ", "secret  process", "The slowest"],
    );
    follow(&stack, "watching-metrics");
    load.finish();
    // Each that the page lists is there, and no other.
    let page = include_str!("../../../docs/watching.md");
    let table = page.split_once("| Further labels |").unwrap().1.split_once("\n\n").unwrap().0;
    let cells = table.lines().skip(2).map(|row| row.split('|').nth(1).unwrap());
    let mut listed: Vec<_> = cells.flat_map(|cell| cell.split('`').skip(1).step_by(2)).collect();
    let text = String::from_utf8(stack.read("vblk.prom")).unwrap();
    let mut real: Vec<_> =
        text.lines().filter_map(|it| it.strip_prefix("# TYPE vblk_")?.split(' ').next()).collect();
    listed.sort_unstable();
    real.sort_unstable();
    assert_eq!(listed, real);
}

#[test]
fn passphrases_are_added_changed_and_removed() {
    let stack = started(small(&[CRYPT]));
    stack.write("old.key", "old");
    stack.write("new.key", "new");
    let script = example("encryption-keys").replace("-key secret", "-key secret $cheap");
    let script = format!(
        "cheap='--pbkdf-force-iterations 1000'\n{}",
        script.replace("remove-key secret $cheap", "remove-key secret")
    );
    let mut terminal = vblk_testkit::Terminal::start(shell(&stack, &script));
    terminal.answer("New passphrase", "old\n").answer("again", "old\n").ends_with(0);
    let again = format!("crypt remove-key secret --key-file {}", stack.path("new.key").display());
    assert_says(&stack.run(&again).fails(1), &["no key slot"]);
}

#[test]
#[ignore = "needs clang"]
fn classifiers_protect_and_replicate() {
    let mut stack = started(small(&[]));
    symlink(Path::new(SOURCE).join("classifiers"), stack.path("classifiers")).unwrap();
    follow(&stack, "classifiers-load");
    let written = [MIB - 512, MIB].map(|at| stack.nbd("web.nbd").write(at, &[1; 512]).is_ok());
    assert_eq!(written, [false, true]);
    stack.down();

    stack.unset("file.a");
    stack.set(
        "file = { near = { path = 'near', size = '8M' }, far = { path = 'far', size = '8M' } }",
    );
    stack.set(example("classifiers-config"));
    classifier::example(&stack, "replicate");
    stack.run("forget web").ok();
    stack.up();
    stack.nbd("web.nbd").write(0, &[7; 512]).unwrap();
    assert_eq!(["near", "far"].map(|file| stack.read_at(file, 0, 512)), [[7; 512]; 2]);
}

#[test]
fn another_host_goes_on_from_the_remote_leg() {
    let (address, _reserved) = reserve_port();
    let config = example("remote-config").replace("10.0.0.2:4420", &address.to_string());
    let uuid = &config.split_once("uuid:").unwrap().1[..36];
    let _server =
        started(small(&[&format!("disk.web = {{ nvme_tcp = '{address}', uuid = '{uuid}' }}")]));
    let mut first = small(&[&config, "disk.web.on = 'safe'"]);
    first.run("format safe --yes").ok();
    first.up();
    first.run("mirror wait safe").ok();
    fill(&first, 1);
    first.down();

    let mut second = stack(&config.replace(r#""a", "#, ""));
    second.set("disk.web = { on = 'safe', nbd = 'web.nbd' }");
    second.up_with(&mut shell(&second, example("remote-force")));
    assert_filled(&second, 1);
    second.down();
}

#[test]
#[rustfmt::skip]
fn a_vdisk_client_writes() -> std::io::Result<()> {
    let stack: Stack = started(small(&["disk.web.vdisk = 'web.vdisk'"]));
    let path = &stack.path("web.vdisk");
    let mut disk = Client::open(path)?;
    disk.pool().write(0, &[7; 4096]);
    disk.submit(Request { tag: 1, op: Op::Write, offset: 0, len: 4096, buffer: 0 })?;
    disk.wait(|tag, status| assert_eq!((tag, status), (1, Status::Ok)))?;
    assert!(include_str!("reference.rs").replace("\n    ", "\n").contains(example("vdisk-write")));
    assert_eq!(stack.read_at("a.img", 0, 4096), [7; 4096]);
    Ok(())
}
