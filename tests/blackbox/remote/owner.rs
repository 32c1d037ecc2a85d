//! Two hosts and one remote leg. Each stack's folder is a host.

use std::fs;

use vblk_testkit::{MIB, Signal, Stack, assert_same, assert_says, noise};

use super::{FORGETFUL, Kind, Server, wait_for_detail};
use crate::{MIRROR, assert_filled, fill, small, stack, started};

const TAKEN: &str = "has taken over leg far";
const IN_USE: &str = "which may be running on it";
const RUNNING: &str = "has not stopped cleanly";
const PLAIN_CRYPT: &str = "crypt.under = { on = 'far', key_file = 'key', format = 'plain' }";

impl Server {
    /// The config of the node `far`, over a link that is never cut.
    fn uncut_node(&self) -> String {
        self.node()
            .replace(&self.cable.address.port().to_string(), &self.address.port().to_string())
    }

    /// Another host, not yet started, whose mirror has only this leg.
    fn second_host(&self) -> Stack {
        let node = self.uncut_node();
        stack(&(node + "mirror.safe.on = ['far']\ndisk.web = { on = 'safe', nbd = 'web.nbd' }"))
    }

    /// Fails over to a second host, which then writes the data of seed 2.
    fn fail_over(&self) -> Stack {
        let second = self.second_host();
        let said = second.run("mirror force safe far --yes");
        assert_says(&said.stderr, &["It may be stale", "is replaced"]);
        said.ok();
        let second = started(second);
        fill(&second, 2);
        second.nbd("web.nbd").flush().unwrap();
        second.wait_for_state("safe", "ok");
        second
    }
}

/// The shared leg without the mirror's headers, bitmaps and sums, which the second host may write.
const DATA: std::ops::Range<usize> = MIB..31 * MIB;

/// Sees that `action` leaves the shared leg's data as it is, and that the second host goes on.
#[track_caller]
fn assert_harmless(server: &Server, second: &Stack, action: impl FnOnce()) {
    let before = server.home.read("far.img");
    action();
    second.nbd("web.nbd").flush().unwrap();
    assert_same(&server.home.read("far.img")[DATA], &before[DATA], "the shared leg");
    assert_filled(second, 2);
    fill(second, 3);
    assert_eq!(second.node("safe")["state"], "ok");
}

#[test]
fn the_old_host_does_not_start_again_until_its_operator_has_chosen() {
    let server = Server::new(Kind::VblkNbd);
    let mut first = server.mirrored();
    fill(&first, 1);
    drop(first.stop(Signal::KILL));
    let mut second = server.fail_over();
    assert_harmless(&server, &second, || {
        first.refuses("up", 1, &[TAKEN, "`vblk mirror force safe far`"]);
        fs::remove_file(first.path("vblk.record")).unwrap();
        first.refuses("up", 1, &[TAKEN]);

        let said = first.run("mirror force safe a --yes");
        assert_says(&said.stderr, &["leg far went on without it", "Leg far stays with"]);
        said.ok();
        first.up();
        assert_filled(&first, 1);
        fill(&first, 4);
        assert_says(&first.node("safe").to_string(), &["degraded", IN_USE]);
        assert_says(&first.run("reload --overwrite far").fails(1), &[IN_USE]);
    });
    drop(second.stop(Signal::KILL));
    first.run("reload --force --overwrite far").ok();
    first.run("mirror wait safe").ok();
}

#[test]
fn the_mirror_goes_back_to_the_old_host_by_force() {
    let server = Server::new(Kind::VblkNvme);
    let mut first = server.mirrored();
    first.down();
    let mut second = server.fail_over();
    second.down();
    first.refuses("up", 1, &[TAKEN]);
    first.run("mirror force safe far --yes").ok();
    first.up();
    first.run("mirror wait safe").ok();
    assert_same(&first.read_at("a.img", MIB, MIB), &noise(2, 2 * MIB)[..MIB], "its own leg");
    second.refuses("up", 1, &[TAKEN]);
}

#[test]
#[ignore = "needs nbdkit"]
fn a_host_whose_connection_is_still_open_stops_before_it_writes() {
    let server = Server::new(Kind::Nbdkit("file far.img"));
    let first = server.mirrored();
    let mut client = first.nbd("web.nbd");
    client.write(0, &noise(1, MIB)).unwrap();
    let second = server.fail_over();
    assert_harmless(&server, &second, || {
        client.write(0, &noise(5, MIB)).unwrap_err();
        wait_for_detail(&first, "safe", TAKEN);
        client.read(0, 512).unwrap_err();
    });
}

#[test]
#[ignore = "needs nbdkit"]
fn a_host_that_was_cut_off_replays_nothing_and_stays_stopped() {
    let mut server = Server::new(FORGETFUL);
    let mut first = server.mirrored();
    // The driver keeps these, as they are not flushed.
    fill(&first, 1);
    server.cable.set_cut(true);
    server.kill();
    server.start();
    // Its first write waits for a look at the header, or in a connection that leads nowhere.
    fill(&first, 4);
    first.wait_for_state("safe", "degraded");
    let second = server.fail_over();
    assert_harmless(&server, &second, || {
        server.cable.set_cut(false);
        wait_for_detail(&first, "safe", TAKEN);
        first.nbd("web.nbd").write(0, &[5; 512]).unwrap_err();
    });
    assert_same(&first.read_at("a.img", MIB, MIB), &noise(4, 2 * MIB)[..MIB], "its own leg");
    drop(first.stop(Signal::TERM));
    drop(second);
    first.refuses("mirror force safe far", 1, &["It is stale: leg a went on without it"]);
    server.kill();
    first.refuses("up", 1, &[TAKEN]);
}

#[test]
#[ignore = "needs nbdkit"]
fn a_host_notices_a_takeover_through_a_function_below_the_mirror() {
    let server = Server::new(Kind::Nbdkit("file far.img"));
    let (first, second) = (small(&[&server.node()]), server.second_host());
    for (host, legs) in [(&first, "'a', 'under'"), (&second, "'under'")] {
        host.set(&format!("{PLAIN_CRYPT}\nmirror.safe.on = [{legs}]\ndisk.web.on = 'safe'"));
        host.write("key", noise(9, 64));
    }
    first.run("format safe --yes").ok();
    let first = started(first);
    first.wait_for_state("safe", "ok");
    fill(&first, 1);
    second.run("mirror force safe under --yes").ok();
    let second = started(second);
    fill(&second, 2);
    second.wait_for_state("safe", "ok");
    assert_harmless(&server, &second, || {
        first.nbd("web.nbd").write(0, &[5; 512]).unwrap_err();
        wait_for_detail(&first, "safe", "has taken over leg under");
    });
}

#[test]
#[ignore = "needs nbdkit"]
fn a_host_with_a_function_below_its_mirror_replays_only_while_the_leg_is_its_own() {
    const LUKS: &str = "crypt.under = { on = 'far', key_file = 'key' }";
    const SLICE: &str = "slice.under = { on = 'far', offset = '2M' }";
    for layer in [LUKS, SLICE] {
        let mut server = Server::new(FORGETFUL);
        let (first, second) = (small(&[&server.node()]), server.second_host());
        for (host, legs) in [(&first, "'a', 'under'"), (&second, "'under'")] {
            host.set(&format!("{layer}\nmirror.safe.on = [{legs}]\ndisk.web.on = 'safe'"));
        }
        first.run("format under --yes").ok();
        if layer == LUKS {
            second.write("key", first.read("key"));
        }
        let first = started(first);
        first.wait_for_state("safe", "ok");
        fill(&first, 1);
        server.kill();
        server.start();
        first.nbd("web.nbd").flush().unwrap();
        first.wait_for_state("safe", "ok");

        // The driver keeps these, as they are not flushed.
        fill(&first, 4);
        server.cable.set_cut(true);
        server.kill();
        server.start();
        second.run("mirror force safe under --yes").ok();
        let second = started(second);
        fill(&second, 2);
        second.nbd("web.nbd").flush().unwrap();
        let before = server.home.read("far.img");
        server.cable.set_cut(false);
        let _ = first.nbd("web.nbd").flush();
        wait_for_detail(&first, "far", "someone else has used it");
        assert_filled(&second, 2);
        second.nbd("web.nbd").flush().unwrap();
        let data = if layer == LUKS { 17 * MIB } else { 3 * MIB };
        assert_same(&server.home.read("far.img")[data..], &before[data..], "the shared leg");
    }
}

#[test]
#[ignore = "needs nbdkit"]
fn a_host_replays_nothing_to_a_stripe_that_another_has_taken_over() {
    let mut servers = [(); 2].map(|()| Server::new(FORGETFUL));
    let host = |node: fn(&Server) -> String, legs: &str| {
        let [one, other] = servers.each_ref().map(node);
        let above = format!("stripe.wide.on = ['far', 'farther']\nmirror.safe.on = [{legs}]");
        small(&[
            &one,
            &other.replace("remote.far", "remote.farther"),
            &above,
            "disk.web.on = 'safe'",
        ])
    };
    let (first, second) = (host(Server::node, "'a', 'wide'"), host(Server::uncut_node, "'wide'"));
    first.run("format wide --yes").ok();
    let first = started(first);
    first.wait_for_state("safe", "ok");
    // The drivers keep these, as they are not flushed.
    fill(&first, 1);
    for server in &mut servers {
        server.cable.set_cut(true);
        server.kill();
        server.start();
    }
    second.run("mirror force safe wide --yes").ok();
    let second = started(second);
    fill(&second, 2);
    second.nbd("web.nbd").flush().unwrap();
    servers.iter().for_each(|server| server.cable.set_cut(false));
    let _ = first.nbd("web.nbd").flush();
    ["far", "farther"].iter().for_each(|node| wait_for_detail(&first, node, "has taken it over"));
    assert_filled(&second, 2);
}

#[test]
fn a_vblk_server_keeps_its_disk_for_a_live_host_until_that_is_evicted() {
    let server = Server::new(Kind::VblkNbd);
    let first = server.mirrored();
    fill(&first, 1);
    let refused = server.second_host().run("mirror force safe far --yes").fails(1);
    assert_says(&refused, &["`vblk disk evict`"]);
    fill(&first, 4);
    assert_eq!(first.node("safe")["state"], "ok");

    server.cable.set_cut(true);
    server.home.run("disk evict far").ok();
    let second = server.fail_over();
    assert_harmless(&server, &second, || {
        server.cable.set_cut(false);
        wait_for_detail(&first, "safe", TAKEN);
    });
}

#[test]
fn a_whole_stack_moves_with_or_without_its_record() {
    let server = Server::new(Kind::VblkNbd);
    let mut stack = server.mirrored();
    for (seed, files) in [(1, &["a.img", "vblk.record"][..]), (2, &["a.img"])] {
        fill(&stack, seed);
        stack.down();
        let moved = small(&[]);
        moved.write("vblk.toml", stack.read("vblk.toml"));
        fs::remove_file(stack.path("vblk.toml")).unwrap();
        files.iter().for_each(|file| fs::rename(stack.path(file), moved.path(file)).unwrap());
        stack = started(moved);
        assert_eq!(stack.node("safe")["state"], "ok");
        assert_filled(&stack, seed);
    }
}

#[test]
#[ignore = "needs nbdkit"]
fn a_mirror_of_remote_legs_starts_elsewhere_only_after_it_has_stopped() {
    let server = Server::new(Kind::Nbdkit("file far.img"));
    let (first, mut second) = (server.second_host(), server.second_host());
    first.run("format safe --yes").ok();
    let mut first = started(first);
    out_of_sight(&first, || second.refuses("up", 1, &[RUNNING]));
    fill(&first, 1);
    first.down();
    out_of_sight(&first, || second.up());
    assert_filled(&second, 1);
    out_of_sight(&second, || first.refuses("up", 1, &[RUNNING]));
    second.down();
    out_of_sight(&second, || first.up());
    assert_filled(&first, 1);
}

/// Does `action` while the host's config is not at its path.
fn out_of_sight(host: &Stack, action: impl FnOnce()) {
    host.rename("vblk.toml", "away");
    action();
    host.rename("away", "vblk.toml");
}

fn copy_of(original: &Stack, files: &[&str]) -> Stack {
    let copy = small(&[]);
    files.iter().for_each(|file| copy.write(file, original.read(file)));
    copy
}

#[test]
#[ignore = "needs nbdkit"]
fn a_copy_of_a_stack_leaves_the_remote_leg_to_the_original() {
    const FILES: [&str; 3] = ["vblk.toml", "a.img", "vblk.record"];
    const THERE: [&str; 3] = ["leg far belongs", "still there", "`vblk mirror force safe LEG`"];
    let server = Server::new(Kind::Nbdkit("file far.img"));
    let mut first = server.mirrored();
    fill(&first, 2);
    first.nbd("web.nbd").flush().unwrap();
    assert_harmless(&server, &first, || {
        copy_of(&first, &FILES).refuses("up", 1, &THERE);
        let copy = copy_of(&first, &FILES[..2]);
        out_of_sight(&first, || copy.refuses("up", 1, &[RUNNING, "`vblk mirror force"]));
    });
    first.down();
    copy_of(&first, &FILES).refuses("up", 1, &THERE);
    let mut drill = copy_of(&first, &FILES[..2]);
    drill.refuses("up", 1, &THERE);
    drill.write("vblk.toml", small(&[MIRROR, "mirror.safe.on = ['a']"]).read("vblk.toml"));
    drill.unset("file.b");
    drill.run("mirror force safe a --yes").ok();
    drill.up();
    assert_filled(&drill, 3);

    // After a crash, it is a move if the record has come along and the config has left.
    first.up();
    fill(&first, 4);
    drop(first.stop(Signal::KILL));
    let moved = copy_of(&first, &FILES);
    FILES.iter().for_each(|file| fs::remove_file(first.path(file)).unwrap());
    assert_filled(&started(moved), 4);
}

#[test]
#[ignore = "needs nbdkit"]
fn a_status_shows_that_an_idle_host_has_been_replaced() {
    let server = Server::new(Kind::Nbdkit("file far.img"));
    let mut first = server.mirrored();
    first.restart();
    first.run("status --check").ok();
    let second = server.fail_over();
    assert_harmless(&server, &second, || {
        wait_for_detail(&first, "safe", TAKEN);
        first.run("status --check").fails(1);
        first.nbd("web.nbd").read(0, 512).unwrap_err();
    });
}
