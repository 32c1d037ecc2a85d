//! Commands that must be refused at once, and those that must not be refused.

use std::os::unix::net::UnixStream;

use serde_json::json;
use vblk_testkit::{MIB, Proc, Process, Stack, assert_says, wait_for, wait_until};

use super::{HOST, assert_filled, client, files, fill, fragment, refused};
use crate::takeover::limit_handles;
use crate::{stack, up};

const POOL_ONLY: &str =
    "file.store = { path = 'store.img', size = '256M' }\nsnap.pool.on = 'store'";

fn create_encrypted(stack: &Stack, key_file: &str) -> String {
    format!("disk create db --pool pool --size 1M --key-file {}", stack.path(key_file).display())
}

#[test]
fn creates_stop_while_there_are_handles_for_clients_and_for_another_router() {
    let mut stack = up(HOST);
    limit_handles(Proc(stack.supervisor().pid()), Some(512));
    let create = |it| stack.call("disk.create", json!({"disk": it, "pool": "pool", "size": "1M"}));
    let refusal = (0..256).find_map(|number| create(format!("d{number}")).err()).unwrap();
    assert_says(&format!("{refusal:?}"), &["512 open files", "ulimit -Hn"]);
    assert!(files(&stack).len() > 150);

    let mut clients: Vec<_> = (0..8).map(|it| client(&stack, &format!("d{it}"))).collect();
    clients.iter_mut().for_each(|client| client.write(0, &[7; 512]).unwrap());
    stack.proc("router").kill();
    clients.iter_mut().for_each(|client| assert_eq!(client.read(0, 512).unwrap(), [7; 512]));
    stack.run("disk delete d9 --yes").ok();
}

#[test]
#[ignore = "needs nbdkit"]
fn commands_for_a_written_disk_are_refused_while_its_server_is_away() {
    let mut stack = stack("snap.pool.on = 'far'");
    let socket = stack.path("far.sock");
    stack.set(&format!("remote.far.url = 'nbd+unix:///?socket={}'", socket.display()));
    stack.write("far.raw", vec![0; 64 * MIB]);
    let serve = |stack: &Stack| {
        let _ = std::fs::remove_file(&socket);
        let server = stack.tool("nbdkit -f -U far.sock file far.raw").spawn();
        wait_until("nbdkit", || UnixStream::connect(&socket).is_ok());
        server
    };
    let server = serve(&stack);
    stack.run("format pool --yes").ok();
    stack.up();
    stack.run("disk create web --pool pool --size 8M").ok();
    fill(&stack, "web", 1);
    drop(server);
    stack.wait_for_state("far", "degraded");
    let web = &stack.call("disk.list", json!({})).unwrap()[0];
    assert_eq!(web["state"], "degraded");
    assert_says(web["detail"].as_str().unwrap(), &["remote \"far\""]);
    for command in ["delete web --yes", "resize web 16M", "create db --pool pool --size 1M"] {
        assert_says(&stack.run(&format!("disk {command}")).fails(1), &["has no connection"]);
    }
    let _server = serve(&stack);
    assert_filled(&stack, "web", 1);
    assert_eq!((client(&stack, "web").size(), files(&stack).len()), (8 * MIB, 1));
    stack.down();
}

#[test]
fn files_that_vblk_rewrites_are_no_key_files() {
    let stack = up(HOST);
    stack.run("disk create web --pool pool --size 1M").ok();
    for (file, role) in [
        ("vblk.record", "record"),
        ("vblk.record.new", "record"),
        ("vblk.d/.other.draft", "commands use"),
    ] {
        refused(&stack, &create_encrypted(&stack, file), 2, &[role]);
    }
}

#[test]
fn a_clone_keeps_the_block_size_and_no_block_size_cuts_off_a_disks_end() {
    let stack = up(HOST);
    stack.run("disk create odd --pool pool --size 1049088").ok();
    refused(&stack, "disk set odd block_size=4096", 2, &["not a multiple"]);
    stack.run("disk create base --pool pool --size 1M --set block_size=4096").ok();
    stack.run("snap create pool/base@gold").ok();
    for _ in 0..2 {
        stack.run("disk create web --pool pool --from pool/base@gold").ok();
    }
    assert_says(&fragment(&stack, "web"), &["block_size = 4096"]);
}

#[test]
fn a_repeated_create_may_spell_its_parameters_otherwise() {
    let stack = up(HOST);
    stack.run(&(create_encrypted(&stack, "k") + " --set bandwidth=1M")).ok();
    let again = |key: &str, rate: usize| {
        let set = json!({"bandwidth": rate});
        let params =
            json!({"disk": "db", "pool": "pool", "size": MIB, "key_file": key, "set": set});
        stack.call("disk.create", params).ok().map(|it| it["changed"].clone())
    };
    assert_eq!(again("vblk.d/../k", MIB), Some(json!(false)));
    assert_eq!([again("k", 2 * MIB), again("other", MIB)], [None, None]);
}

#[test]
fn the_only_disk_can_be_deleted_when_it_cannot_start() {
    let mut stack = up(POOL_ONLY);
    stack.run(&create_encrypted(&stack, "k")).ok();
    stack.down();
    std::fs::remove_file(stack.path("k")).unwrap();
    stack.up();
    assert_eq!(stack.node("db")["state"], "failed");
    stack.run("disk delete db --yes").ok();
    assert!(files(&stack).is_empty());
}

#[test]
fn a_resize_that_comes_during_the_start_waits_for_its_disk() {
    let mut stack = up(POOL_ONLY);
    stack.run(&create_encrypted(&stack, "k")).ok();
    stack.down();
    let _up = Process::spawn(&mut stack.command("up"));
    wait_for("the control socket", || UnixStream::connect(stack.path("run/control.sock")).ok());
    stack.call("disk.resize", json!({"disk": "db", "size": "2M"})).unwrap();
    assert_eq!(client(&stack, "db").size(), 2 * MIB);
}
