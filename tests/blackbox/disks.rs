//! Disks that are made, changed and deleted by command.

mod crashes;
mod edits;
mod encrypted;
mod model;
mod refusals;
mod together;

use std::collections::BTreeMap;
use std::fs;

use serde_json::{Value, json};
use vblk_testkit::{KIB, MIB, Nbd, Process, Stack, assert_same, assert_says, noise, wait_for};

use crate::{unaligned, up};

/// A pool, and a disk that the main file defines on a file of its own.
const HOST: &str = r#"
file.store = { path = "store.img", size = "256M" }
snap.pool.on = "store"
file.own = { path = "own.img", size = "1M" }
disk.main = { on = "own", nbd = "main.nbd" }
"#;

/// How much [`fill`] writes.
const FILLED: usize = 256 * KIB;

/// Connects to a disk's default NBD endpoint.
#[track_caller]
fn client(stack: &Stack, disk: &str) -> Nbd {
    stack.nbd(&format!("run/{disk}.nbd"))
}

#[track_caller]
fn fill(stack: &Stack, disk: &str, seed: u64) {
    let mut client = client(stack, disk);
    client.write(0, &noise(seed, FILLED)).unwrap();
    client.flush().unwrap();
}

#[track_caller]
fn assert_filled(stack: &Stack, disk: &str, seed: u64) {
    assert_same(&client(stack, disk).read(0, FILLED).unwrap(), &noise(seed, FILLED), disk);
}

/// The names of all files in `vblk.d`, hidden ones too, in order.
fn files(stack: &Stack) -> Vec<String> {
    let entries = fs::read_dir(stack.path("vblk.d")).into_iter().flatten();
    let mut names: Vec<_> =
        entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

#[track_caller]
fn fragment(stack: &Stack, disk: &str) -> String {
    String::from_utf8(stack.read(&format!("vblk.d/{disk}.toml"))).unwrap()
}

/// The size of each volume and snapshot, by its name within the pool.
#[track_caller]
fn volumes(stack: &Stack) -> BTreeMap<String, usize> {
    let listing = wait_for("a listing", || stack.call("volumes", json!({"pool": "pool"})).ok());
    let volume = |it: &Value| {
        let name = it["name"].as_str().unwrap().strip_prefix("pool/").unwrap();
        (name.to_owned(), it["size"].as_u64().unwrap().try_into().unwrap())
    };
    listing["volumes"].as_array().unwrap().iter().map(volume).collect()
}

#[track_caller]
fn volume_names(stack: &Stack) -> Vec<String> {
    volumes(stack).into_keys().collect()
}

/// Asserts that a command fails, says these things, and changes neither a fragment nor the pool.
#[track_caller]
fn refused(stack: &Stack, args: &str, code: i32, phrases: &[&str]) {
    let state = || {
        let read = |name: String| (stack.read(&format!("vblk.d/{name}")), name);
        (Vec::from_iter(files(stack).into_iter().map(read)), volumes(stack))
    };
    let before = state();
    assert_says(&stack.run(args).fails(code), phrases);
    assert!(state() == before, "`{args}` has changed something");
}

#[test]
fn created_disk_serves_on_its_default_endpoints_and_outlives_a_restart() {
    let mut stack = up(HOST);
    let said = stack.run("disk create web --pool pool --size 8M").ok();
    assert_says(&said, &["made disk \"web\": 8 MiB", "/run/web.vhost", "nbd+unix:///web?socket="]);
    assert_eq!(files(&stack), ["web.toml"]);
    assert_eq!(client(&stack, "web").size(), 8 * MIB);
    fill(&stack, "web", 1);
    drop(stack.vhost("run/web.vhost"));
    assert_eq!(stack.run("reload").ok(), "nothing has changed\n");
    stack.restart();
    assert_filled(&stack, "web", 1);
    assert_says(&stack.run("check").ok(), &["web 8 MiB"]);
}

#[test]
fn repeating_a_command_changes_nothing_and_another_create_is_refused() {
    let stack = up(HOST);
    let changed = |args: &str| {
        let reply: Value = stack.run(&format!("disk {args} --json")).ok().parse().unwrap();
        reply["changed"].as_bool().unwrap()
    };
    assert!(changed("create web --pool pool --size 8M --set iops=900000"));
    fill(&stack, "web", 1);
    let _attached = client(&stack, "web");
    assert!(!changed("create web --pool pool --size 8192K --set iops=900000"));
    for command in ["resize web 9M", "set web weight=7"] {
        assert_eq!([changed(command), changed(command)], [true, false]);
    }
    for size in ["8M", "9M"] {
        assert!(!changed(&format!("create web --pool pool --size {size} --set iops=900000")));
    }
    for other in ["--size 8M", "--size 7M --set iops=900000"] {
        let create = format!("disk create web --pool pool {other}");
        refused(&stack, &create, 1, &["made with other parameters", "\"iops\":\"900000\""]);
    }
    assert_filled(&stack, "web", 1);
}

#[test]
fn disk_from_a_snapshot_has_its_data_and_size_and_outlives_it() {
    let mut stack = up(HOST);
    stack.run("disk create base --pool pool --size 4M").ok();
    fill(&stack, "base", 1);
    stack.run("snap create pool/base@gold").ok();
    fill(&stack, "base", 2);
    stack.run("disk create one --pool pool --from pool/base@gold").ok();
    stack.run("disk create two --pool pool --from pool/base@gold --size 6M").ok();
    let smaller = "disk create x --pool pool --from pool/base@gold --size 3M";
    refused(&stack, smaller, 2, &["smaller than its snapshot's 4 MiB"]);
    fill(&stack, "one", 3);

    stack.run("disk delete base --yes").ok();
    stack.run("disk create one --pool pool --from pool/base@gold").ok();
    stack.restart();
    assert_filled(&stack, "one", 3);
    assert_filled(&stack, "two", 1);
    assert_eq!(["one", "two"].map(|it| client(&stack, it).size()), [4 * MIB, 6 * MIB]);
}

#[test]
fn resize_grows_under_a_client_and_never_shrinks() {
    let mut stack = up(HOST);
    stack.run("disk create web --pool pool --size 4M --set block_size=4096").ok();
    fill(&stack, "web", 1);
    let mut attached = client(&stack, "web");
    stack.run("disk resize web 5124K").ok();
    attached.flush().unwrap();
    assert_eq!(client(&stack, "web").size(), 5124 * KIB);
    refused(&stack, "disk resize web 5M", 1, &["cannot shrink"]);
    refused(&stack, "disk resize web 5125K", 2, &["blocks of 4096 bytes"]);
    refused(&stack, "disk resize web 2P", 2, &["at most 1 PiB"]);
    stack.restart();
    assert_eq!(client(&stack, "web").size(), 5124 * KIB);
    assert_filled(&stack, "web", 1);
}

#[test]
fn set_gives_each_key_its_type_and_text_stays_text() {
    let mut stack = up(HOST);
    stack.run("disk create web --pool pool --size 4M --set vhost_user=").ok();
    assert!(!stack.path("run/web.vhost").exists());
    for serial in ["123", "true", "a\"\\b'#", "\"]\non='x"] {
        let outcome = Process::spawn(stack.command("disk set web").arg(format!("serial={serial}")));
        if serial.contains('\n') {
            assert_says(&outcome.wait().fails(2), &["printable ASCII"]);
        } else {
            outcome.wait().ok();
            assert_eq!(stack.node("web")["serial"], serial);
        }
    }
    stack.run("disk set web iops=5000 bandwidth=100M read_only=true allow=10.0.0.0/8,::1").ok();
    let written = ["iops = 5000", "read_only = true", "allow = [\"10.0.0.0/8\", \"::1\"]"];
    assert_says(&fragment(&stack, "web"), &written);
    stack.restart();
    let attached = client(&stack, "web");
    assert!(attached.is_read_only());
    refused(&stack, "disk set web read_only=", 1, &["client"]);
    stack.run("disk set web iops=").ok();
    assert!(!fragment(&stack, "web").contains("iops = "));
}

#[test]
fn delete_asks_spares_a_client_and_takes_the_volume_with_its_snapshots() {
    let stack = up(HOST);
    stack.run("disk create web --pool pool --size 4M").ok();
    fill(&stack, "web", 1);
    stack.run("snap create pool/web@one pool/web@two").ok();
    refused(&stack, "disk delete web", 1, &["This destroys", "--yes"]);
    let mut attached = client(&stack, "web");
    refused(&stack, "disk delete web --yes", 1, &["client", "disk \"web\""]);
    attached.write(0, &[1; 512]).unwrap();
    drop(attached);

    delete(&stack, "web");
    assert!(files(&stack).is_empty() && volumes(&stack).is_empty());
    assert!(!stack.path("run/web.nbd").exists());
    assert_eq!(stack.run("disk delete web --yes").ok(), "there is no disk \"web\"\n");
    stack.run("disk create web --pool pool --size 1M").ok();
    assert_same(&client(&stack, "web").read_all().unwrap(), &vec![0; MIB], "the new disk");
}

/// Deletes a disk whose last client may not have been seen to leave yet.
#[track_caller]
fn delete(stack: &Stack, disk: &str) {
    wait_for("the client to have left", || {
        match stack.call("disk.delete", json!({"disk": disk})) {
            Ok(reply) => Some(reply),
            Err(error) => {
                assert_says(&error.to_string(), &["client"]);
                None
            }
        }
    });
}

#[test]
fn list_has_every_disk_with_its_space_and_client() {
    let stack = up(HOST);
    stack.run("disk create web --pool pool --size 4M").ok();
    let mut writer = client(&stack, "web");
    writer.write(0, &noise(1, FILLED)).unwrap();
    let table = unaligned(&stack.run("disk list").ok());
    let rows =
        "NAME SIZE USED STATE VOLUME CLIENT main 1 MiB - ok - - web 4 MiB 256 KiB ok pool/web";
    assert!(table.starts_with(rows), "{table}");
    let disks: Value = stack.run("disk list --json").ok().parse().unwrap();
    assert_eq!([&disks[1]["size"], &disks[1]["used"]], [4 * MIB, FILLED]);
    assert_eq!(disks[1]["client"].as_str().unwrap(), stack.node("web")["client"]);
}

#[test]
fn bad_input_is_refused_with_its_cause_and_leaves_nothing() {
    let stack = up(HOST);
    stack.run("disk create web --pool pool --size 4M").ok();
    stack.run("snap create pool/web@gold").ok();
    stack.run("snap clone pool/web@gold pool/loose").ok();
    let create = |args: &str, code, phrase: &str| {
        refused(&stack, &format!("disk create {args}"), code, &[phrase]);
    };
    create("../x --pool pool --size 1M", 2, "contains '.'");
    create("router --pool pool --size 1M", 2, "`router` is taken");
    create("store --pool pool --size 1M", 1, "has a [file.store] already");
    create("loose --pool pool --size 1M", 1, "pool/loose exists");
    create("x --pool own --size 1M", 2, "no [snap.own]; it has pool");
    create("x --pool pool", 2, "--size");
    create("x --pool pool --size 0", 2, "multiple of 512");
    create("x --pool pool --size 1000", 2, "multiple of 512");
    create("x --pool pool --size 15E", 2, "at most 1 PiB");
    create("x --pool pool --size 1025K --set block_size=4096", 2, "blocks of 4096");
    create("x --pool pool --from pool/web", 2, "not pool/VOLUME@NAME");
    create("x --pool pool --from own", 2, "a snapshot of its own pool");
    create("x --pool pool --from pool/web@none", 1, "no snapshot pool/web@none");
    create("x --pool pool --from pool/web@gold --key-file k", 2, "cannot have a key of its own");
    for source in ["--size 1M", "--from pool/web@gold"] {
        let set = |setting: &str, code, phrase| {
            create(&format!("x --pool pool {source} --set {setting}"), code, phrase);
        };
        set("iosp=1", 2, "did you mean `iops`?");
        set("on=own", 2, "\"on\" cannot be set");
        set("iops=many", 2, "must be a number");
        set("iops", 2, "KEY=VALUE");
        set("pbkdf=pbkdf2", 2, "has none");
        set("nbd=main.nbd", 2, "is already the `nbd` of disk `main`");
        set("nbd=nowhere/x.nbd", 1, "does not exist");
    }
    refused(&stack, "disk set web nbd=nowhere/x.nbd", 1, &["does not exist"]);
    refused(&stack, "disk set x iops=1", 2, &["no [disk.x]"]);
    refused(&stack, "disk resize x 1G", 2, &["no [disk.x]"]);
    refused(&stack, "disk delete store --yes", 2, &["no [disk.store]"]);

    let misspelt = json!({"disk": "x", "pool": "pool", "size": "1M", "keyfile": "k"});
    let error = stack.call("disk.create", misspelt).unwrap_err();
    assert_says(&error.to_string(), &["-32602", "unknown field `keyfile`"]);
}

#[test]
fn commands_need_a_running_stack() {
    let stack = crate::stack(HOST);
    for command in ["create x --pool pool --size 1M", "set x iops=1", "delete x --yes", "list"] {
        stack.refuses(&format!("disk {command}"), 1, &["is not running"]);
    }
}
