//! A disk stays the same disk: what a stack refuses because it remembers, and what it goes along with.

use std::fs::{self, File};

use vblk_testkit::{MIB, Signal, Stack, assert_says, noise};

use crate::{
    CRYPT, MIRROR, OTHER_DISK, SNAP, assert_filled, fill, luks_stack, small, started, used,
};

const STRIPE: &str = r#"
file.b = { path = "b.img", size = "32M" }
stripe.wide.on = ["a", "b"]
disk.web.on = "wide"
"#;

/// Each kind of store with the name of its node, and a raw file.
const KINDS: [(&str, &str); 5] =
    [("", "a"), (SNAP, "pool"), (CRYPT, "secret"), (MIRROR, "safe"), (STRIPE, "wide")];

fn images(stack: &Stack) -> Vec<&'static str> {
    ["a.img", "b.img"].into_iter().filter(|name| stack.path(name).exists()).collect()
}

/// Puts a copy of `from`'s file in the place of `to`'s.
fn replace(from: &Stack, to: &Stack, name: &str) {
    fs::copy(from.path(name), to.path("copy")).unwrap();
    to.rename("copy", name);
}

#[test]
fn nothing_is_made_in_the_place_of_a_store_that_is_missing_empty_or_blank() {
    for (layer, _) in KINDS {
        let mut stack = used(small(&[layer]));
        let images = images(&stack);
        images.iter().for_each(|name| stack.rename(name, &format!("{name}.away")));
        stack.refuses("up", 1, &[r#"file "a""#, "a.img does not exist", "mount its drive"]);
        for (len, phrase) in [(0, "a.img is empty"), (32 << 20, "a.img is blank")] {
            for name in &images {
                File::create(stack.path(name)).unwrap().set_len(len).unwrap();
            }
            stack.refuses("up", 1, &[r#"file "a""#, phrase]);
        }
        images.iter().for_each(|name| stack.rename(&format!("{name}.away"), name));
        stack.up();
        assert_filled(&stack, 1);
    }
}

#[test]
fn a_store_is_known_from_its_first_start_although_that_ends_in_a_crash() {
    let mut stack = started(small(&[SNAP]));
    assert_eq!(stack.stop(Signal::KILL).code, None);
    fs::remove_file(stack.path("a.img")).unwrap();
    stack.refuses("up", 1, &["a.img does not exist", "`vblk forget a`"]);
    stack.run("forget a").ok();
    stack.up();
}

#[test]
fn a_store_that_was_erased_in_place_is_not_made_again() {
    for (layer, node) in KINDS {
        let stack = used(small(&[layer]));
        for file in images(&stack).into_iter().map(|name| stack.open(name)) {
            file.set_len(0).and_then(|()| file.set_len(32 << 20)).unwrap();
        }
        stack.refuses("up", 1, &[&format!(" {node}`")]);
    }
}

#[test]
fn another_store_in_the_same_place_is_refused_until_it_is_adopted() {
    for (layer, node) in KINDS {
        let mut stack = used(small(&[layer]));
        let mut other = started(small(&[layer]));
        fill(&other, 2);
        other.down();
        images(&other).into_iter().for_each(|name| replace(&other, &stack, name));
        if layer == CRYPT {
            replace(&other, &stack, "web.key");
        }
        stack.refuses("up", 1, &[&format!("`vblk adopt {node}`")]);
        stack.run(&format!("adopt {node}")).ok();
        stack.up();
        assert_filled(&stack, 2);
    }
}

#[test]
fn a_running_stack_adopts_a_store_and_opens_it_at_the_next_reload() {
    let mut stack = used(small(&[OTHER_DISK]));
    stack.write("new", noise(2, 32 * MIB));
    stack.rename("new", "a.img");
    stack.up();
    assert_says(&stack.run("status --check").fails(1), &["a is failed", "web is failed"]);
    assert_says(&stack.run("adopt a").ok(), &["vblk reload"]);
    stack.run("reload").ok();
    assert_filled(&stack, 2);
    stack.run("status --check").ok();
}

#[test]
fn a_copy_of_a_store_or_an_edit_that_names_another_is_taken() {
    for (layer, _) in KINDS {
        let mut stack = used(small(&[layer]));
        images(&stack).into_iter().for_each(|name| replace(&stack, &stack, name));
        stack.up();
        assert_filled(&stack, 1);
        stack.down();

        let mut other = started(small(&[layer]));
        fill(&other, 2);
        other.down();
        for name in images(&other) {
            stack.set(&format!("file.{}.path = {:?}", &name[..1], other.path(name)));
        }
        if layer == CRYPT {
            replace(&other, &stack, "web.key");
        }
        stack.up();
        assert_filled(&stack, 2);
    }
}

#[test]
fn a_slip_in_a_path_or_a_renamed_file_makes_no_blank_disk() {
    for layer in ["", SNAP] {
        let stack = started(small(&[layer]));
        fill(&stack, 1);
        stack.set("file.a.path = 'typo.img'");
        stack.refuses("reload", 1, &["typo.img does not exist", "nothing was changed"]);
        assert_filled(&stack, 1);
    }
    let stack = used(small(&[SNAP]));
    stack.unset("file.a");
    stack.set("file.z = { path = 'z.img', size = '32M' }\nsnap.pool.on = 'z'");
    stack.refuses("up", 1, &["z.img does not exist", "\"pool\" has had a store"]);
}

#[test]
fn a_node_that_comes_back_is_remembered_and_its_name_can_be_used_elsewhere() {
    let stack = started(small(&[OTHER_DISK]));
    stack.unset("file.c");
    stack.unset("disk.other");
    stack.run("reload").ok();
    fs::remove_file(stack.path("c.img")).unwrap();
    stack.set(OTHER_DISK);
    stack.refuses("reload", 1, &["c.img does not exist"]);
    stack.run("forget c").ok();
    stack.run("reload").ok();

    stack.unset("file.c");
    stack.unset("disk.other");
    stack.run("reload").ok();
    stack.set(OTHER_DISK);
    stack.set("file.c.path = 'd.img'");
    stack.run("reload").ok();
    stack.run("status --check").ok();
}

#[test]
fn a_lost_record_loses_nothing_and_a_damaged_one_is_named() {
    let mut stack = used(luks_stack());
    stack.write("vblk.record", "{");
    stack.refuses("up", 1, &["vblk.record cannot be read"]);
    fs::remove_file(stack.path("vblk.record")).unwrap();
    stack.up();
    assert_filled(&stack, 1);
    stack.down();
    images(&stack).into_iter().for_each(|name| fs::remove_file(stack.path(name)).unwrap());
    stack.refuses("up", 1, &["a.img does not exist", "b.img does not exist"]);
}

#[test]
fn a_record_that_cannot_be_written_stops_only_what_would_be_made() {
    let mut stack = used(luks_stack());
    fs::remove_file(stack.path("vblk.record")).unwrap();
    // Permissions would not stop root.
    fs::create_dir(stack.path("vblk.record.new")).unwrap();
    stack.up();
    assert_filled(&stack, 1);
    stack.set(OTHER_DISK);
    stack.refuses("reload", 1, &["c.img does not exist", "vblk.record cannot be written"]);
    fs::remove_dir(stack.path("vblk.record.new")).unwrap();
    vblk_testkit::wait_until("the reload to work", || stack.run("reload").code == Some(0));
}

#[test]
fn a_file_that_is_deleted_or_replaced_is_not_ok_and_down_asks() {
    let mut stack = started(small(&[SNAP]));
    stack.run("status --check").ok();
    stack.rename("a.img", "moved.img");
    assert_says(&stack.run("status").ok(), &["deleted or moved", "copy its disks off"]);
    stack.write("a.img", "another");
    assert_says(&stack.node("a").to_string(), &["degraded", "another file has taken its path"]);
    assert_says(&stack.run("status --check").fails(1), &["pool is degraded", "web is degraded"]);
    assert_says(&stack.run("down").fails(1), &["last copy", "nothing was changed"]);
    stack.rename("moved.img", "a.img");
    stack.run("status --check").ok();
    stack.down();
    assert_says(&stack.run("status --check").fails(1), &["not running"]);
}

#[test]
fn a_deleted_leg_degrades_its_mirror_until_a_command_makes_it_anew() {
    let mut stack = started(small(&[MIRROR]));
    fill(&stack, 1);
    fs::remove_file(stack.path("b.img")).unwrap();
    stack.run("reload").ok();
    assert!(!stack.path("b.img").exists());
    assert_eq!(
        ["b", "safe", "web"].map(|it| stack.node(it)["state"].clone()),
        ["degraded", "degraded", "ok"]
    );
    assert_says(&stack.run("status").ok(), &["`vblk reload --overwrite b`"]);
    stack.run("reload --overwrite b").ok();
    stack.run("mirror wait safe").ok();
    stack.run("status --check").ok();
    stack.down();
    crate::assert_legs_identical(&stack);
}

#[test]
fn the_block_size_that_clients_have_seen_changes_only_by_the_config() {
    let mut stack = used(small(&[]));
    stack.set("crypt.wide = { on = 'a', format = 'plain', key_file = 'key', sector_size = 4096 }");
    stack.write("key", noise(1, 64));
    stack.set("disk.web.on = 'wide'");
    stack.refuses("up", 1, &["have seen blocks of 512 bytes", "`block_size = 4096`"]);
    stack.set("disk.web.block_size = 4096");
    stack.up();
    stack.down();
    stack.unset("disk.web.block_size");
    stack.up();
    stack.down();

    stack.configure(crate::BARE);
    stack.up();
    assert_eq!(stack.node("web")["block_size"], 4096);
    stack.down();
    stack.rename("a.img", "moved.img");
    stack.set("file.a.path = 'moved.img'");
    stack.refuses("up", 1, &["`block_size = 4096` if that is the same data"]);
}

#[test]
fn serials_differ_and_one_that_a_guest_has_stays() {
    const NAMES: [&str; 3] =
        ["customer-database-volume-1", "customer-database-volume-2", "customer-database-vo"];
    let add = |stack: &Stack, name: &str| {
        stack.set(&format!("disk.{name} = {{ on = 'a', read_only = true }}"))
    };
    let serials =
        |stack: &Stack| NAMES.map(|name| stack.node(name)["serial"].as_str().unwrap().to_owned());

    let mut stack = small(&[]);
    add(&stack, NAMES[0]);
    stack.up();
    NAMES.iter().for_each(|name| add(&stack, name));
    stack.run("reload").ok();
    let first = serials(&stack);
    assert_eq!(first[0], "customer-database-vo");
    stack.restart();
    assert_eq!(serials(&stack), first);

    stack.down();
    fs::remove_file(stack.path("vblk.record")).unwrap();
    stack.up();
    assert_eq!(serials(&stack)[2], NAMES[2]);
    for [a, b, c] in [first, serials(&stack)] {
        assert!(a != b && b != c && c != a && [a, b, c].iter().all(|it| it.len() <= 20));
    }
}

#[test]
fn a_disk_keeps_its_uuid_when_its_folder_moves_and_a_copy_gets_another() {
    let (address, _reserved) = vblk_testkit::reserve_port();
    let endpoint = format!("disk.web.nvme_tcp = '{address}'");
    let nqn = |stack: &mut Stack| {
        stack.up();
        stack.run("down").ok();
        String::from(
            stack.ended().ok().split_whitespace().find(|word| word.starts_with("nqn.")).unwrap(),
        )
    };
    let [mut first, mut copy, mut moved] = [(); 3].map(|()| small(&[&endpoint]));
    let original = nqn(&mut first);
    for name in ["a.img", "vblk.record"] {
        replace(&first, &copy, name);
    }
    assert_ne!(nqn(&mut copy), original);
    for name in ["a.img", "vblk.record"] {
        fs::rename(first.path(name), moved.path(name)).unwrap();
    }
    assert_eq!(nqn(&mut moved), original);
}

#[test]
fn an_old_copy_of_a_stripes_member_is_refused() {
    let mut stack = used(small(&[STRIPE]));
    let while_down = stack.read("b.img");
    stack.up();
    let while_up = stack.read("b.img");
    fill(&stack, 2);
    stack.down();
    for old in [while_up, while_down] {
        stack.write("b.img", old);
        stack.refuses("up", 1, &["member b is an older copy than a"]);
    }
    stack.run("adopt wide").ok();
    stack.up();
    stack.restart();
}

#[test]
fn a_slip_in_a_volumes_name_makes_no_blank_disk() {
    let stack = started(small(&[SNAP]));
    fill(&stack, 1);
    stack.unset("snap.pool.volumes.web");
    stack.set("snap.pool.volumes.wbe = '8M'\ndisk.web.on = 'pool/wbe'");
    for _ in 0..2 {
        assert_says(&stack.run("reload").fails(1), &["no volume wbe", "`vblk forget pool`"]);
        assert_filled(&stack, 1);
    }
    stack.run("forget pool").ok();
    stack.run("reload").ok();
    assert_eq!(stack.nbd("web.nbd").read(0, 512).unwrap(), [0; 512]);
}

#[test]
fn a_store_stays_known_when_its_nodes_or_its_config_are_renamed() {
    let renamed = "file.z = { path = 'a.img', size = '32M' }
        snap.thin = { on = 'z', volumes = { web = '16M' } }
        disk.site = { on = 'thin/web', nbd = 'web.nbd' }";
    let mut stack = used(small(&[SNAP]));
    stack.rename("a.img", "away.img");
    stack.configure(renamed);
    stack.refuses("up", 1, &["a.img does not exist"]);
    // As if the config had been called old.toml.
    fs::copy(stack.path("vblk.record"), stack.path("old.record")).unwrap();
    fs::remove_file(stack.path("vblk.record")).unwrap();
    stack.refuses("up", 1, &["a.img does not exist"]);
    stack.rename("away.img", "a.img");
    stack.up();
    assert_filled(&stack, 1);
}

#[test]
fn a_deleted_socket_and_an_idle_file_that_is_cut_short_are_not_ok() {
    let stack = started(small(&[OTHER_DISK]));
    fs::remove_file(stack.path("other.nbd")).unwrap();
    stack.open("a.img").set_len(1 << 20).unwrap();
    assert_says(&stack.run("status --check").fails(1), &["other is degraded", "a is degraded"]);
}

#[test]
fn no_disk_is_put_on_the_header_of_a_mirror_a_stripe_or_a_pool() {
    for (layer, store) in [(MIRROR, "mirror.safe"), (STRIPE, "stripe.wide"), (SNAP, "snap.pool")] {
        let mut stack = started(small(&[layer]));
        fill(&stack, 1);
        stack.configure(crate::BARE);
        let says = [&*format!("a holds {}\"", store.replace('.', " \"")), "`vblk forget a`"];
        assert_says(&stack.run("reload").fails(1), &says);
        assert_filled(&stack, 1);
        stack.down();
        stack.refuses("up", 1, &says);
        stack.run("forget a").ok();
        stack.up();
        assert_eq!(stack.nbd("web.nbd").read(0, 512).unwrap()[..4], *b"vblk");
    }
}

#[test]
fn adopting_makes_nothing_and_accepts_no_blank_file() {
    let mut stack = used(small(&[SNAP]));
    let backup = stack.read("a.img");
    stack.set("snap.pool.volumes.logs = '1M'\ndisk.logs = { on = 'pool/logs', nbd = 'logs.nbd' }");
    stack.up();
    stack.down();
    stack.write("a.img", backup);
    stack.run("adopt a").ok();
    stack.up();
    assert_says(&stack.node("logs").to_string(), &["failed", "no volume logs"]);

    let mut stack = used(small(&[]));
    let replace_with = |stack: &Stack, bytes| {
        stack.write("new", bytes);
        stack.rename("new", "a.img");
    };
    // A stack that stops has not used what it was allowed.
    stack.up();
    stack.run("adopt a").ok();
    stack.down();
    replace_with(&stack, noise(2, 32 * MIB));
    stack.refuses("up", 1, &["a.img is not the one"]);
    stack.run("adopt a").ok();
    replace_with(&stack, vec![0; 32 * MIB]);
    stack.refuses("up", 1, &["a.img is blank", "`vblk forget a`"]);
}
