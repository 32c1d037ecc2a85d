//! Kills of the whole stack in the middle of a command. Whenever that comes, the next start finds
//! the command done or not begun, and repeating it succeeds.

use std::collections::BTreeMap;
use std::fs;
use std::time::{Duration, Instant};

use serde_json::Value;
use vblk_testkit::{MIB, Process, Signal, Stack, wait_until};

use super::{HOST, assert_filled, client, delete, files, fill, refused, volume_names, volumes};
use crate::up;

/// A stack whose disk "base" has the data of seed 1, and a snapshot of that.
fn with_base() -> Stack {
    let stack = up(HOST);
    stack.run("disk create base --pool pool --size 1M").ok();
    fill(&stack, "base", 1);
    stack.run("snap create pool/base@gold").ok();
    stack
}

fn wait_until_tidy(stack: &Stack) {
    wait_until("no intent or draft to be left", || {
        files(stack).iter().all(|it| !it.starts_with('.'))
    });
}

/// Kills the stack `delay` after a command has changed the folder's listing `step` times, or when the
/// command ends, and starts it again. Returns whether the command succeeded.
fn interrupt(stack: &mut Stack, args: &str, step: usize, delay: Duration) -> bool {
    let mut seen = files(stack);
    let mut command = Process::spawn(&mut stack.command(args));
    let mut steps = 0;
    while steps < step && command.is_running() {
        let now = files(stack);
        steps += usize::from(now != seen);
        seen = now;
    }
    let since = Instant::now();
    while since.elapsed() < delay && command.is_running() {}
    let _ = stack.stop(Signal::KILL);
    let has_succeeded = command.wait().code == Some(0);
    stack.up();
    wait_until_tidy(stack);
    stack.run("status --check").ok();
    has_succeeded
}

/// Each step of a command that shows in the folder, and instants between those.
fn instants() -> impl Iterator<Item = (usize, Duration)> {
    (0..4).flat_map(|step| [0, 3, 15].map(|delay| (step, Duration::from_millis(delay))))
}

/// The size of the disk "web", having checked that fragments, disks and volumes agree.
#[track_caller]
fn agreed_size(stack: &Stack, header: usize) -> Option<usize> {
    let volumes: BTreeMap<_, _> = volumes(stack);
    let has_fragment = stack.path("vblk.d/web.toml").exists();
    assert_eq!(volumes.contains_key("web"), has_fragment, "{volumes:?}");
    assert_eq!(stack.run("disk list").ok().contains("web"), has_fragment);
    assert_filled(stack, "base", 1);
    let size = *volumes.get("web")?;
    assert_eq!(client(stack, "web").size() + header, size);
    let listed = format!("web {} MiB", size / MIB);
    assert!(stack.run("check").ok().contains(&listed), "the fragment does not list {listed}");
    Some(size - header)
}

#[test]
fn create_is_whole_or_nothing() {
    let mut stack = with_base();
    let encrypted = format!("--size 1M --key-file {}", stack.path("web.key").display());
    for (how, header) in [("--size 1M", 0), ("--from pool/base@gold", 0), (&encrypted, 16 * MIB)] {
        let create = format!("disk create web --pool pool {how}");
        for (step, delay) in instants().skip(2) {
            let has_succeeded = interrupt(&mut stack, &create, step, delay);
            assert!(agreed_size(&stack, header).is_some() || !has_succeeded);
            stack.run(&create).ok();
            assert_eq!(agreed_size(&stack, header), Some(MIB));
            if how.contains("--from") {
                assert_filled(&stack, "web", 1);
            }
            delete(&stack, "web");
        }
    }
}

#[test]
fn delete_is_whole_or_nothing() {
    let mut stack = with_base();
    for (step, delay) in instants() {
        stack.run("disk create web --pool pool --from pool/base@gold").ok();
        stack.run("snap create pool/web@one pool/web@two").ok();
        let has_succeeded = interrupt(&mut stack, "disk delete web --yes", step, delay);
        if agreed_size(&stack, 0).is_some() {
            assert!(!has_succeeded);
            assert_filled(&stack, "web", 1);
            assert_eq!(volume_names(&stack)[2..], ["web", "web@one", "web@two"]);
        }
        delete(&stack, "web");
        assert_eq!(volume_names(&stack), ["base", "base@gold"]);
    }
}

#[test]
fn resize_and_set_are_whole_or_nothing() {
    let mut stack = with_base();
    stack.run("disk create web --pool pool --from pool/base@gold --set serial=s1").ok();
    for (new, (step, delay)) in (2..).zip(instants().take(9)) {
        let set = format!("disk set web serial=s{new}");
        let has_succeeded = interrupt(&mut stack, &set, step, delay);
        let serial = stack.node("web")["serial"].clone();
        assert!(
            serial == format!("s{new}") || (!has_succeeded && serial == format!("s{}", new - 1))
        );
        stack.run(&set).ok();

        let resize = format!("disk resize web {new}M");
        let has_succeeded = interrupt(&mut stack, &resize, step, delay);
        let size = agreed_size(&stack, 0).unwrap() / MIB;
        assert!(size == new || (!has_succeeded && size == new - 1));
        stack.run(&resize).ok();
        assert_filled(&stack, "web", 1);
    }
}

/// The name of an intent to delete a volume of the stack's pool.
fn intent(stack: &Stack, volume: &str) -> String {
    let record: Value = serde_json::from_slice(&stack.read("vblk.record")).unwrap();
    let identity = record["nodes"]["pool"]["identity"].as_str().unwrap();
    let store = identity.rsplit(' ').next().unwrap().replace('-', "");
    format!("vblk.d/.{volume}.pool.{store}.intent")
}

#[test]
fn next_start_deletes_the_volume_of_an_intent_and_no_other() {
    let mut stack = with_base();
    for volume in ["doomed", "named", "foreign"] {
        stack.run(&format!("snap clone pool/base@gold pool/{volume}")).ok();
    }
    stack.run("snap create pool/doomed@too").ok();
    stack.down();
    for volume in ["doomed", "named", "never-made", "taken"] {
        stack.write(&intent(&stack, volume), "");
    }
    stack.write(&format!("vblk.d/.foreign.pool.{}.intent", "1".repeat(32)), "");
    stack.write("vblk.d/.half.draft", "[disk");
    stack.set("disk.named.on = 'pool/named'");
    stack.run("snap clone pool/base@gold pool/taken").ok();
    stack.up();
    wait_until_tidy(&stack);
    assert_eq!(volume_names(&stack), ["base", "base@gold", "foreign", "named", "taken"]);
}

#[test]
fn intent_waits_for_its_pool() {
    let mut stack = with_base();
    stack.down();
    stack.rename("vblk.d/base.toml", &intent(&stack, "base"));
    stack.rename("store.img", "away.img");
    stack.up();
    let outcome = stack.run("disk delete base --yes");
    assert!(outcome.fails(1).contains("pool/base is yet to be deleted"));
    assert_eq!(files(&stack).len(), 1);
    stack.rename("away.img", "store.img");
    stack.run("reload").ok();
    wait_until_tidy(&stack);
    assert!(volumes(&stack).is_empty());
}

#[test]
fn folder_that_cannot_be_made_leaves_the_pool_as_it_was() {
    let stack = up(HOST);
    stack.write("vblk.d", "a file");
    refused(&stack, "disk create web --pool pool --size 1M", 1, &["vblk.d", "cannot be written"]);
    fs::remove_file(stack.path("vblk.d")).unwrap();
    stack.run("disk create web --pool pool --size 1M").ok();
}
