//! Disks on servers: nbdkit, a second vblk and Linux's NVMe target, behind a link that is cut.

mod owner;
mod slow;

use std::any::Any;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::OwnedFd;

use vblk_testkit::{
    Cable, KIB, MIB, Machine, Process, Signal, Stack, assert_same, assert_says, data_on, noise,
    reserve_port, wait_until,
};

use crate::reload::{load, reload};
use crate::{OTHER_DISK, assert_filled, fill, small, stack, started};

const UUID: &str = "0b0e1f43-52b6-4a39-9d0c-7e2a1c5d8f10";

#[derive(Clone, Copy)]
enum Kind {
    /// With these filters and their options.
    Nbdkit(&'static str),
    VblkNbd,
    VblkNvme,
    Linux,
}

/// It loses what has not been flushed when it is killed.
const FORGETFUL: Kind = Kind::Nbdkit("--filter=cache file far.img cache=writeback");

/// A server of 32 MiB, in a folder of its own.
struct Server {
    running: Option<Box<dyn Any>>,
    kind: Kind,
    home: Stack,
    cable: Cable,
    address: SocketAddr,
    _reserved: OwnedFd,
}

impl Server {
    fn new(kind: Kind) -> Self {
        let ((address, _reserved), home) = (reserve_port(), stack(""));
        home.write("far.img", []);
        home.open("far.img").set_len(32 * MIB as u64).unwrap();
        let mut server =
            Self { running: None, kind, home, cable: Cable::to(address), address, _reserved };
        server.start();
        server
    }

    fn start(&mut self) {
        let (address, port, image) = (self.address, self.address.port(), self.home.path("far.img"));
        let vblk = |endpoint| {
            // It serves whatever a test has put in the disk's place.
            let _ = std::fs::remove_file(self.home.path("vblk.record"));
            self.home.configure(&format!("file.a.path = 'far.img'\ndisk.far = {{ on = 'a', {endpoint} = '{address}', uuid = '{UUID}' }}"));
            let mut up = Process::spawn(&mut self.home.command("up"));
            assert!(up.prints("the server", |said| said.ends_with("ready\n")));
            Box::new(up)
        };
        self.running = Some(match self.kind {
            Kind::VblkNbd => vblk("nbd"),
            // Linux's target has the other block size.
            Kind::VblkNvme => vblk("block_size = 4096, nvme_tcp"),
            Kind::Nbdkit(args) => {
                let server =
                    self.home.tool(&format!("nbdkit -f -i 127.0.0.1 -p {port} {args}")).spawn();
                wait_until("nbdkit", || TcpStream::connect(address).is_ok());
                Box::new(server)
            }
            Kind::Linux => {
                let mut guest = Machine {
                    script: include_str!("guest/nvmet.sh"),
                    // ext4 brings the checksum that digests need.
                    modules: &["ext4", "loop", "nvmet-tcp", "virtio_net"],
                    qemu_args: &format!(
                        "-netdev user,id=net,ipv6=off,hostfwd=tcp:{address}-:4420 -device virtio-net-pci,netdev=net,romfile=
                        -drive if=virtio,format=raw,file={}", image.display()),
                    cpus: 1,
                    ..Machine::default()
                }.boot();
                guest.hear("serving");
                Box::new(guest)
            }
        });
    }

    fn kill(&mut self) {
        self.running = None;
    }

    /// The config of the node `far`.
    fn node(&self) -> String {
        let address = self.cable.address;
        let (url, timeout) = match self.kind {
            Kind::Nbdkit(_) | Kind::VblkNbd => {
                (format!("nbd://localhost:{}/far", address.port()), 2)
            }
            Kind::VblkNvme => {
                (format!("nvme+tcp://{address}/nqn.2014-08.org.nvmexpress:uuid:{UUID}/1"), 2)
            }
            Kind::Linux => (format!("nvme+tcp://{address}/nqn.2026-01.test:far/1"), 5),
        };
        format!("remote.far = {{ url = '{url}', timeout = {timeout} }}\n")
    }

    /// A running stack whose disk is this server's alone.
    fn alone(&self) -> Stack {
        started(small(&[&self.node(), "disk.web.on = 'far'"]))
    }

    /// A running stack whose disk is mirrored here. The server comes first, and is still not read.
    fn mirrored(&self) -> Stack {
        let stack = small(&[&self.node(), "mirror.safe.on = ['far', 'a']\ndisk.web.on = 'safe'"]);
        stack.run("format safe --yes").ok();
        let stack = started(stack);
        stack.wait_for_state("safe", "ok");
        stack
    }
}

#[track_caller]
fn wait_for_detail(stack: &Stack, node: &str, phrase: &str) {
    wait_until(phrase, || stack.node(node)["detail"].as_str().unwrap().contains(phrase));
}

fn mirror_survives(kind: Kind) {
    let mut server = Server::new(kind);
    let (mut stack, cold) = (server.mirrored(), noise(1, 4 * MIB));
    stack.nbd("web.nbd").write(16 * MIB, &cold).unwrap();
    stack.restart();
    let received = server.cable.traffic()[1];
    assert_same(&stack.nbd("web.nbd").read(16 * MIB, 4 * MIB).unwrap(), &cold, "the disk");
    assert!(server.cable.traffic()[1] < received + 64 * KIB, "the remote leg was read");
    // A copy of any clean region would wipe this out.
    server.home.write_at("far.img", 18 * MIB, b"canary");

    let load = load(&stack);
    println!("the link is cut");
    server.cable.set_cut(true);
    stack.wait_for_state("safe", "degraded");
    wait_for_detail(&stack, "far", "has not answered");
    load.advance(300);
    server.cable.set_cut(false);
    stack.wait_for_state("safe", "ok");
    load.advance(100);

    println!("the server is killed");
    server.kill();
    stack.wait_for_state("safe", "degraded");
    load.advance(300);
    server.start();
    stack.wait_for_state("safe", "ok");
    for victim in ["far", "safe"] {
        load.advance(100);
        stack.kill(victim);
    }
    let (mut client, model) = load.finish();
    stack.wait_for_state("safe", "ok");
    client.flush().unwrap();
    assert_eq!(server.home.read_at("far.img", 18 * MIB, 6), b"canary");
    server.home.write_at("far.img", 18 * MIB, &cold[MIB..][..6]);
    assert_same(
        data_on(&server.home.read("far.img")),
        data_on(&stack.read("a.img")),
        "the remote leg",
    );

    println!("the first host is lost");
    assert_eq!(stack.stop(Signal::KILL).code, None);
    let mut second = small(&[&server.node(), "mirror.safe.on = ['far']\ndisk.web.on = 'safe'"]);
    assert_says(&second.up_refused().fails(1), &["vblk mirror force safe far"]);
    second.run("mirror force safe far --yes").ok();
    second.up();
    let image = second.nbd("web.nbd").read(0, 20 * MIB).unwrap();
    model.verify(&image[..model.span()]);
    assert_same(&image[16 * MIB..], &cold, "what was written first");
    second.down();
}

#[test]
#[ignore = "needs nbdkit"]
fn a_mirror_survives_the_loss_of_nbdkit() {
    mirror_survives(FORGETFUL);
}

#[test]
fn a_mirror_survives_the_loss_of_a_second_vblk() {
    mirror_survives(Kind::VblkNvme);
}

#[test]
#[ignore = "needs QEMU and a guest kernel"]
fn a_mirror_survives_the_loss_of_a_linux_target() {
    mirror_survives(Kind::Linux);
}

#[test]
#[ignore = "needs nbdkit"]
fn without_a_mirror_clients_wait_and_what_the_server_forgot_is_written_again() {
    let mut server = Server::new(FORGETFUL);
    let mut stack = server.alone();
    fill(&stack, 1);
    server.kill();
    assert_eq!(server.home.read_at("far.img", 0, 4096), [0; 4096], "it has forgotten nothing");
    stack.kill("far");
    wait_for_detail(&stack, "far", "reconnecting");
    server.start();
    assert_filled(&stack, 1);

    let load = load(&stack);
    for _ in 0..3 {
        server.kill();
        stack.wait_for_state("far", "degraded");
        server.start();
        load.advance(500);
    }
    let (_, model) = load.finish();
    // More than the log holds.
    let mut client = stack.nbd("web.nbd");
    (0..8).for_each(|seed| client.write(16 * MIB, &noise(seed, 16 * MIB)).unwrap());
    server.kill();
    server.start();
    stack.down();
    model.verify(&server.home.read_at("far.img", 0, model.span()));
    assert_same(
        &server.home.read_at("far.img", 16 * MIB, 16 * MIB),
        &noise(7, 16 * MIB),
        "the last write",
    );
}

#[test]
#[ignore = "needs nbdkit"]
fn a_server_with_small_limits_and_no_zeroing_gets_what_it_can_take() {
    let server = Server::new(Kind::Nbdkit(
        "--filter=blocksize-policy --filter=nozero --filter=limit file far.img blocksize-minimum=4096 blocksize-preferred=4096
        blocksize-maximum=12288 blocksize-error-policy=error",
    ));
    let stack = server.alone();
    assert_eq!(stack.vhost("web.vhost").block_size(), 4096);
    let load = load(&stack);
    stack.kill("far");
    load.advance(500);
    let (_, model) = load.finish();
    model.verify(&server.home.read_at("far.img", 0, model.span()));
}

#[test]
#[ignore = "needs nbdkit"]
fn a_trim_through_a_mirror_is_not_written_out_on_a_server_that_cannot_unmap() {
    let zeroing =
        "--filter=log --filter=nozero file far.img logfile=log zeromode=plugin fastzeromode=ignore";
    for (args, unmaps) in [
        (zeroing, true),
        (
            "--filter=log --filter=nozero file far.img logfile=log zeromode=emulate fastzeromode=none",
            false,
        ),
    ] {
        let server = Server::new(Kind::Nbdkit(args));
        let stack = server.mirrored();
        fill(&stack, 1);
        let before = server.home.read("log").len();
        stack.nbd("web.nbd").trim(0, 16 * MIB).unwrap();
        let log = server.home.read("log").split_off(before);
        assert_eq!(vblk_testkit::contains(&log, b" Zero "), unmaps);
        assert_same(&server.home.read("far.img")[MIB..], &stack.read("a.img")[MIB..], "the leg");
    }
}

#[test]
#[ignore = "needs nbdkit"]
fn an_old_write_never_lands_on_a_newer_one() {
    let server = Server::new(Kind::Nbdkit(
        "--filter=log --filter=delay file far.img delay-zero=1 logfile=log",
    ));
    let stack = server.alone();
    let (mut client, log) =
        (stack.nbd("web.nbd"), || String::from_utf8(server.home.read("log")).unwrap());
    std::thread::scope(|scope| {
        scope.spawn(|| client.zero(0, 4096, false).unwrap());
        wait_until("the request", || log().contains(" Zero "));
        stack.kill("far");
    });
    // The first has ended before the second connection is used.
    let steps: Vec<_> =
        log().split_whitespace().filter(|word| word.ends_with("Zero")).map(String::from).collect();
    assert_eq!(steps, ["Zero", "...Zero", "Zero", "...Zero"]);
}

#[test]
#[ignore = "needs nbdkit"]
fn a_stack_that_stops_during_a_resync_leaves_no_write_at_the_server() {
    let server = Server::new(Kind::Nbdkit(
        "--filter=log --filter=delay file far.img delay-write=150ms logfile=log",
    ));
    let mut stack =
        started(small(&[&server.node(), "mirror.safe.on = ['a']\ndisk.web.on = 'safe'"]));
    stack.nbd("web.nbd").write(0, &noise(1, 24 * MIB)).unwrap();
    stack.set("mirror.safe.on = ['a', 'far']");
    stack.run("reload --overwrite far").ok();
    let count =
        |phrase: &str| String::from_utf8(server.home.read("log")).unwrap().matches(phrase).count();
    wait_until("the resync", || count("count=0x20000 ") > 0);
    stack.down();
    assert_eq!(count(" Write "), count(" ...Write "));
    assert_eq!(count("return=-1"), 0);
}

#[test]
#[ignore = "needs nbdkit"]
fn a_pool_on_a_server_logs_no_cluster_before_that_is_flushed() {
    let server = Server::new(Kind::Nbdkit("--filter=log file far.img logfile=log"));
    let stack = small(&[
        &server.node(),
        "snap.pool = { on = 'far', volumes.web = '16M' }\ndisk.web.on = 'pool/web'",
    ]);
    stack.run("format pool --yes").ok();
    let stack = started(stack);
    let mut client = stack.nbd("web.nbd");
    client.write(0, &noise(1, 64 * KIB)).unwrap();
    let before = server.home.read("log").len();
    client.write(MIB, &noise(2, 64 * KIB)).unwrap();
    let log = String::from_utf8(server.home.read("log").split_off(before)).unwrap();
    let steps: Vec<_> =
        log.split_whitespace().filter(|word| ["Write", "...Flush"].contains(word)).collect();
    assert_eq!(steps, ["Write", "...Flush", "Write"]);
}

#[test]
fn a_leg_that_is_away_at_the_start_joins_when_it_answers() {
    let mut server = Server::new(Kind::VblkNbd);
    let mut stack = server.mirrored();
    fill(&stack, 1);
    stack.down();
    server.kill();
    stack.set(OTHER_DISK);
    stack.up();
    assert_eq!(["far", "safe", "web"].map(|node| stack.node(node)["state"].clone()), ["failed"; 3]);
    server.start();
    stack.wait_for_state("web", "ok");
    assert_filled(&stack, 1);

    server.kill();
    fill(&stack, 2);
    stack.restart();
    assert_eq!(stack.node("safe")["state"], "degraded");
    stack.kill("router");
    server.start();
    stack.wait_for_state("safe", "ok");
    stack.down();
    assert_same(
        data_on(&server.home.read("far.img")),
        data_on(&stack.read("a.img")),
        "the remote leg",
    );
}

#[test]
fn another_disk_at_the_same_address_is_left_alone_until_the_user_says_otherwise() {
    let mut server = Server::new(Kind::VblkNbd);
    let stack = server.mirrored();
    let load = load(&stack);
    for (len, why) in
        [(33 * MIB, "it has 34603008 bytes, not 33554432"), (32 * MIB, "its header has changed")]
    {
        server.kill();
        server.home.write("far.img", noise(5, len));
        server.start();
        wait_for_detail(&stack, "far", why);
        load.advance(100);
        assert_same(&server.home.read("far.img"), &noise(5, len), "the other disk");
    }
    stack.wait_for_state("far", "failed");
    reload(&stack, "");
    assert_says(&stack.node("safe")["detail"].to_string(), &["other data"]);
    stack.run("reload --overwrite far").ok();
    stack.wait_for_state("safe", "ok");
    let (_, model) = load.finish();
    model.verify(&server.home.read_at("far.img", MIB, model.span()));
}

#[test]
fn garbage_and_short_replies_cost_a_reconnect_and_reach_no_client() {
    let cases: [(Kind, vblk_testkit::Tamper, &str); 5] = [
        (
            Kind::VblkNbd,
            |bytes| {
                bytes[0] ^= 1;
                true
            },
            "garbage",
        ),
        (
            Kind::VblkNbd,
            |bytes| {
                bytes[15] ^= 64;
                true
            },
            "a request that was not made",
        ),
        (
            Kind::VblkNbd,
            |bytes| {
                bytes.truncate(3000);
                false
            },
            "in the middle of a reply",
        ),
        (
            Kind::VblkNvme,
            |bytes| {
                bytes[3000] ^= 1;
                true
            },
            "digest is wrong",
        ),
        (
            Kind::VblkNvme,
            |bytes| {
                bytes[7] = 0xff;
                true
            },
            "garbage",
        ),
    ];
    for (kind, tamper, why) in cases {
        let server = Server::new(kind);
        let stack = server.alone();
        let (mut client, data) = (stack.nbd("web.nbd"), noise(1, 8 * KIB));
        client.write(0, &data).unwrap();
        server.cable.tamper(tamper);
        assert_same(&client.read(0, 8 * KIB).unwrap(), &data, why);
        stack.wait_for_log(&[why]);
        assert_eq!(stack.restarts("far"), 0);
    }
}

#[test]
fn a_server_that_cannot_be_used_is_named_with_the_reason() {
    let (nbd, nvme) = (Server::new(Kind::VblkNbd), Server::new(Kind::VblkNvme));
    let ((closed, _reserved), babbler) =
        (reserve_port(), TcpListener::bind("127.0.0.1:0").unwrap());
    let babbles = babbler.local_addr().unwrap();
    std::thread::spawn(move || {
        for mut client in babbler.incoming().flatten().take(64) {
            let _ = client
                .write_all(&noise(1, 4096))
                .and_then(|()| client.read_to_end(&mut Vec::new()));
        }
    });
    let nqn = format!("nqn.2014-08.org.nvmexpress:uuid:{UUID}");
    for (url, why) in [
        (format!("nbd://{closed}"), "Connection refused"),
        ("nbd+unix:///?socket=none".into(), "No such file"),
        (format!("nbd://{babbles}"), "does not speak NBD"),
        (format!("nbd://{}/typo", nbd.address), "has no export \"typo\""),
        (format!("nbd://{}", nvme.address), "has not answered"),
        (format!("nvme+tcp://{}/{nqn}/1", nbd.address), "does not speak NVMe/TCP"),
        (format!("nvme+tcp://{}/typo/1", nvme.address), "has no subsystem typo"),
        (format!("nvme+tcp://{}/{nqn}/2", nvme.address), "has no namespace 2"),
    ] {
        let stack = small(&[&format!(
            "remote.far = {{ url = '{url}', timeout = 2 }}\ndisk.web.on = 'far'"
        )]);
        assert_says(&stack.up_refused().fails(1), &["remote \"far\"", why]);
    }
}

#[test]
fn the_driver_is_confined_and_sees_only_ciphertext() {
    let server = Server::new(Kind::VblkNvme);
    let stack = small(&[&server.node().replace("/1'", "/1?digests=off'")]);
    stack.set("snap.pool = { on = 'far', volumes.web = '16M' }\ndisk.web.on = 'secret'");
    stack.set("crypt.secret = { on = 'pool/web', key_file = 'web.key', format = 'plain' }");
    stack.write("web.key", noise(9, 64));
    stack.run("format pool --yes").ok();
    let stack = started(stack);
    fill(&stack, 1);
    assert_filled(&stack, 1);
    let (driver, plain) = (stack.proc("far"), noise(1, 64));
    assert_eq!((driver.status("Seccomp"), driver.finds(&[&plain])), (vec!["2".into()], 0));
    assert!(!vblk_testkit::contains(&server.home.read("far.img"), &plain));
}

#[test]
#[ignore = "needs nbdkit"]
fn a_flush_covers_what_was_written_before_the_whole_stack_was_killed() {
    let mut server = Server::new(FORGETFUL);
    let mut stack = server.alone();
    fill(&stack, 1);
    assert_eq!(stack.stop(Signal::KILL).code, None);
    stack.up();
    stack.nbd("web.nbd").flush().unwrap();
    server.kill();
    assert_same(
        &server.home.read_at("far.img", 0, MIB),
        &noise(1, 2 * MIB)[..MIB],
        "the server's disk",
    );
}

#[test]
fn a_reload_keeps_a_leg_that_is_out_of_reach_and_so_its_fence() {
    let server = Server::new(Kind::VblkNbd);
    let mut stack = server.mirrored();
    fill(&stack, 1);
    server.cable.set_cut(true);
    (2..4).for_each(|seed| fill(&stack, seed));
    stack.wait_for_state("far", "failed");
    assert_eq!(reload(&stack, "")["removed"], serde_json::json!([]));
    server.cable.set_cut(false);
    stack.wait_for_state("safe", "ok");
    stack.down();
    assert_same(
        data_on(&server.home.read("far.img")),
        data_on(&stack.read("a.img")),
        "the remote leg",
    );
}

#[test]
fn an_old_copy_of_a_leg_is_not_taken_for_it() {
    let mut server = Server::new(Kind::VblkNbd);
    let stack = server.mirrored();
    let old = server.home.read("far.img");
    wait_until("a new header", || {
        fill(&stack, 1);
        stack.kill("safe");
        server.home.read_at("far.img", 0, 512) != old[..512]
    });
    stack.nbd("web.nbd").flush().unwrap();
    server.kill();
    server.home.write("far.img", old);
    server.start();
    fill(&stack, 2);
    wait_for_detail(&stack, "far", "its header has changed");
}

#[test]
fn a_mirror_comes_back_when_its_legs_return_with_the_stale_one_first() {
    let mut servers = [Kind::VblkNbd; 2].map(Server::new);
    let stale = servers[1].node().replace("remote.far", "remote.stale");
    let stack = small(&[
        &servers[0].node(),
        &stale,
        "mirror.safe.on = ['far', 'stale']\ndisk.web.on = 'safe'",
    ]);
    stack.run("format safe --yes").ok();
    let stack = started(stack);
    stack.wait_for_state("safe", "ok");
    servers[1].kill();
    fill(&stack, 1);
    servers[0].kill();
    servers[1].start();
    stack.wait_for_state("safe", "failed");
    servers[0].start();
    stack.wait_for_state("safe", "ok");
    assert_filled(&stack, 1);
}

#[test]
fn a_disk_whose_server_is_gone_is_removed_only_by_force() {
    let mut server = Server::new(Kind::VblkNbd);
    let stack = server.alone();
    fill(&stack, 1);
    server.kill();
    stack.wait_for_state("far", "degraded");
    stack.configure(OTHER_DISK);
    assert_says(&stack.run("reload").fails(1), &["remote \"far\" has no connection", "--force"]);
    assert_says(&stack.run("reload --force").ok(), &["cannot be flushed", "removed a, far, web"]);
}

#[test]
#[ignore = "needs nbdkit"]
fn an_unreadable_block_keeps_only_itself_from_a_new_leg() {
    let mut server = Server::new(Kind::VblkNbd);
    let mut stack = small(&[&server.node(), "mirror.safe.on = ['far']\ndisk.web.on = 'safe'"]);
    stack.run("format safe --yes").ok();
    stack.up();
    fill(&stack, 1);
    stack.down();
    server.kill();
    server.home.write("plugin", include_str!("bad-block.sh"));
    server.home.tool("chmod +x plugin").ok();
    server.kind = Kind::Nbdkit("sh ./plugin");
    server.start();
    stack.refuses("up", 1, &["cannot flush", "`needs_flush = false`"]);
    stack.set("remote.far.needs_flush = false");
    stack.up();
    reload(&stack, "mirror.safe.on = ['far', 'a']");
    wait_for_detail(&stack, "safe", "unreadable block at byte 8192");
    let rest = || stack.read_at("a.img", MIB + 12 * KIB, MIB);
    wait_until("the rest", || rest() == noise(1, 2 * MIB)[12 * KIB..][..MIB]);
}
