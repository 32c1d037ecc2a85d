//! What `check`, `up`, `status`, `down` and `format` print, do and exit with.

use std::fs;

use serde_json::Value;
use vblk_testkit::{MIB, Process, Signal, Stack, assert_says, noise};

use crate::snap::pool;
use crate::{
    BARE, FILLED, FULL_STACK, FUNCTIONS, MIRROR, OTHER_DISK, SNAP, STORES, assert_filled,
    assert_legs_identical, fill, plain_stack, small, stack, started, unaligned, used,
};

#[test]
fn check_draws_the_graph_and_touches_nothing() {
    let stack = stack(FULL_STACK);
    let graph = stack.run("check").ok();
    assert_says(&graph, &["└─ secret", "└─ pool/web", "└─ safe", "├─ a", "└─ b", "web.nbd"]);
    let json: Value = serde_json::from_str(&stack.run("check --json").ok()).unwrap();
    assert_eq!(json["nodes"].as_array().unwrap().len(), 6);
    assert_eq!(fs::read_dir(stack.dir()).unwrap().count(), 1, "only the config is there");
}

#[test]
fn a_bad_config_or_command_line_exits_2() {
    let stack = small(&["disk.web.raed_only = true"]);
    for command in ["check", "up"] {
        stack.refuses(command, 2, &["vblk.toml", "raed_only", "read_only"]);
    }
    stack.refuses("dance", 2, &["dance"]);
    fs::remove_file(stack.path("vblk.toml")).unwrap();
    stack.refuses("up", 2, &["vblk.toml"]);
}

#[test]
fn commands_that_need_a_running_stack_say_so() {
    let stack = used(small(&[SNAP]));
    for command in ["status", "down"] {
        stack.refuses(command, 1, &["not running", "`vblk up`"]);
    }
}

#[test]
fn status_shows_every_node_as_text_and_as_json() {
    let stack = started(plain_stack());
    let text = unaligned(&stack.run("status").ok()).replace("pool/web", "pool");
    for (name, kind, mib) in [
        ("a", "file", 64),
        ("b", "file", 64),
        ("safe", "mirror", 62),
        ("pool", "snap", 62),
        ("secret", "crypt", 32),
        ("web", "disk", 32),
    ] {
        let node = stack.node(name);
        assert!(
            node["kind"] == kind
                && node["state"] == "ok"
                && node["size"].as_u64().unwrap() >> 20 == mib,
            "{node}"
        );
        assert!(node["restarts"] == 0 && node["calls"].is_u64(), "{node}");
        let size = if mib == 62 { "62.93 MiB".into() } else { format!("{mib} MiB") };
        let pid = if FUNCTIONS.contains(&name) {
            assert_eq!(stack.proc(name).status("Name"), [format!("vblk-{kind}")]);
            stack.pid(name).to_string()
        } else {
            assert_eq!(node.get("pid"), Some(&Value::Null));
            "-".into()
        };
        assert_says(&text, &[&format!(" {name} {kind} ok {size} {pid} ")]);
    }
    assert_says(&text, &[&format!("router: pid {}, 0 restarts", stack.pid("router"))]);
}

#[test]
fn sigterm_and_sigint_stop_the_stack_cleanly() {
    let mut stack = started(plain_stack());
    for (seed, signal) in [(1, Signal::TERM), (2, Signal::INT)] {
        fill(&stack, seed);
        let _clients = (stack.vhost("web.vhost"), stack.nbd("web.nbd"));
        stack.stop(signal).ok();
        for socket in ["web.vhost", "web.nbd", "run/control.sock"] {
            assert!(!stack.path(socket).exists(), "{socket} is left");
        }
        stack.up();
        assert_filled(&stack, seed);
    }
}

#[test]
fn the_example_config_comes_up_and_says_what_it_made() {
    let mut stack = stack("");
    stack.write("vblk.toml", include_str!("../../vblk.toml"));
    stack.up();
    let made = ["a.img", "b.img", "a mirror", "a thin pool", "volume web", "web.key", "LUKS2"];
    let output = stack.supervisor().stdout();
    assert_says(&output, &made);
    assert_says(&output, &["vhost-user-blk-pci", "reconnect", "nbd+unix://"]);
    fill(&stack, 1);
    assert_filled(&stack, 1);
    stack.down();
}

/// What `up` tells the clients of one front end, for sockets with awkward names.
fn usage(label: &str) -> (Stack, String) {
    let mut stack = started(small(&["disk.web = { nbd = 'a b,c.nbd', vhost_user = 'a b,c' }"]));
    let output = stack.supervisor().stdout();
    let usage = output.lines().find_map(|line| Some(line.split_once(label)?.1.to_owned()));
    (stack, usage.expect(&output))
}

#[test]
fn printed_endpoints_escape_spaces_and_commas() {
    let (_, uri) = usage("for NBD: ");
    assert!(uri.starts_with("nbd+unix:///web?socket=/"), "{uri}");
    assert!(uri.ends_with("/a%20b%2Cc.nbd"), "{uri}");
    // One word for the shell, with the comma doubled for QEMU.
    assert_says(&usage("RAM: ").1, &["-chardev 'socket,", "/a b,,c,reconnect", "' -device"]);
}

#[test]
#[ignore = "needs nbdinfo and qemu-img"]
fn the_printed_uri_works_for_a_path_with_spaces_and_commas() {
    let (stack, uri) = usage("for NBD: ");
    assert_says(&stack.tool("nbdinfo --size").arg(&uri).ok(), &["33554432"]);
    assert_says(&stack.tool("qemu-img info").arg(&uri).ok(), &["33554432"]);
}

#[test]
fn format_says_what_it_would_destroy_and_goes_on_only_after_a_yes() {
    let mut stack = used(plain_stack());
    let answering = |answer| {
        let mut format = Process::spawn(&mut stack.command("format pool"));
        format.tell(answer);
        format.wait()
    };
    let doomed = [r#"snap "pool""#, r#"crypt "secret""#, r#"disk "web""#, "nothing was changed"];
    // Without any answer, as from a script.
    stack.refuses("format pool", 1, &doomed);
    for answer in ["no", "", "yesterday"] {
        assert_says(&stack.unchanged_by(|| answering(answer)).fails(1), &doomed);
    }
    answering("yes").ok();
    stack.up();
    assert_eq!(pool(&stack)["volumes"][0]["mapped"], 0);
}

#[test]
fn format_yes_makes_each_store_over_foreign_data_and_spares_other_disks() {
    for (layer, node) in STORES {
        let mut stack = small(&[layer, OTHER_DISK]);
        for (seed, name, len) in [(2, "a.img", 32), (3, "b.img", 32), (4, "c.img", 8)] {
            stack.write(name, noise(seed, len * MIB));
        }
        stack.run(&format!("format {node} --yes")).ok();
        stack.up();
        if layer == SNAP {
            // Around a first write too, a volume must not show what the file held.
            stack.nbd("web.nbd").write(512, &[0; 512]).unwrap();
            assert!(stack.nbd("web.nbd").read(0, FILLED).unwrap() == [0; FILLED]);
        }
        fill(&stack, 1);
        stack.wait_for_state(node, "ok");
        assert_filled(&stack, 1);
        assert!(stack.read("c.img") == noise(4, 8 * MIB));
        if layer == MIRROR {
            assert_legs_identical(&stack);
        }
    }
}

#[test]
fn format_is_refused_while_the_stack_is_up_and_for_what_stores_nothing() {
    let mut stack = started(used(stack(BARE)));
    stack.refuses("format a --yes", 1, &["in use", "`vblk down`"]);
    stack.down();
    stack.refuses("format web --yes", 2, &["stores nothing"]);
    stack.refuses("format nothing --yes", 2, &["no node nothing"]);
    stack.set("file.a.read_only = true");
    stack.refuses("format a --yes", 1, &["read-only"]);
}
