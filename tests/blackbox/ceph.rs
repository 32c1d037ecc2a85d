//! Disks on images in a real Ceph cluster. The cases share one cluster and stop its OSD, so they
//! run in turn, as one test.

use std::fs;
use std::process::Command;

use vblk_testkit::{
    Ceph, Load, MIB, Signal, Stack, assert_same, assert_says, contains, noise, wait_until,
};

use crate::manual::{example, shell};
use crate::{OTHER_DISK, VBLK, assert_filled, fill, small, stack, started};

/// It is given the name of an image of its own.
type Case = fn(&mut Ceph, &str);

const CASES: &[(&str, Case)] = &[
    ("ciphertext", crypt_and_snap_survive_kills_and_a_stopped_osd_and_store_only_ciphertext),
    ("mirror", a_mirror_does_without_its_leg_and_heals),
    ("fence", a_successor_blocklists_its_predecessor_and_keeps_what_that_acknowledged),
    ("writers", a_second_writer_is_refused_until_the_first_has_stopped),
    ("takeover", a_stack_that_has_lost_its_image_to_another_writes_no_more),
    ("failover", a_mirror_whose_image_was_forced_on_another_host_stops),
    ("replaced", another_image_of_the_same_name_is_not_taken_for_the_first),
    ("errors", mistakes_are_named),
    ("keyring", a_keyring_that_is_put_right_is_noticed),
    ("namespace", a_namespace_and_ceph_conf_from_the_environment_are_used),
    ("manual", the_manuals_set_up_works),
];

#[test]
#[ignore = "needs Ceph"]
fn images_in_a_real_cluster() {
    let mut ceph = Ceph::start();
    for (image, case) in CASES {
        println!("case {image}");
        ceph.tool(&format!("rbd create --size 64M {image}")).ok();
        case(&mut ceph, image);
    }
}

/// The config of the node `far`. Its timeout leaves a busy machine time to connect.
fn node(url: &str) -> String {
    format!("remote.far = {{ url = '{url}', timeout = 20 }}\n")
}

/// A stack whose disk is this image alone, not yet started.
fn alone(url: &str) -> Stack {
    stack(&(node(url) + "disk.web = { on = 'far', vhost_user = 'web.vhost', nbd = 'web.nbd' }"))
}

/// Starts a stack that is quick to time out, and so may find the cluster only after `ready`.
fn started_impatient(stack: Stack, seconds: u32) -> Stack {
    stack.set(OTHER_DISK);
    stack.set(&format!("remote.far.timeout = {seconds}"));
    let stack = started(stack);
    stack.wait_for_state("web", "ok");
    stack
}

fn load(stack: &Stack) -> Load {
    Load::start(stack.vhost("web.vhost"), 1, 16, 8 * MIB)
}

#[track_caller]
fn wait_for_detail(stack: &Stack, phrase: &str) {
    wait_until(phrase, || stack.node("far")["detail"].as_str().unwrap().contains(phrase));
}

/// The address of the client that has the image's lock.
#[track_caller]
fn holder(ceph: &Ceph, image: &str) -> String {
    let locks = ceph.tool(&format!("rbd lock ls --format json {image}")).ok();
    let locks: serde_json::Value = locks.parse().unwrap();
    locks[0]["address"].as_str().expect("nobody has the lock").into()
}

fn crypt_and_snap_survive_kills_and_a_stopped_osd_and_store_only_ciphertext(
    ceph: &mut Ceph,
    image: &str,
) {
    let above = "snap.pool = { on = 'far', volumes = { web = '32M' } }
        crypt.secret = { on = 'pool/web', key_file = 'web.key', pbkdf = 'pbkdf2' }
        disk.web = { on = 'secret', vhost_user = 'web.vhost', nbd = 'web.nbd' }";
    let stack = stack(&(node(&ceph.url(image)) + above));
    stack.run("format pool --yes").ok();
    let mut stack = started_impatient(stack, 1);
    let secret = b"attack at dawn! ".repeat(MIB / 16);
    stack.nbd("web.nbd").write(8 * MIB, &secret).unwrap();
    stack.run("snap create pool/web@before").ok();

    let load = load(&stack);
    for _ in 0..2 {
        load.advance(200);
        stack.freeze_and_kill("far");
    }
    load.advance(200);
    ceph.while_stopped(|| wait_for_detail(&stack, "has not answered"));
    load.advance(200);
    assert_eq!(stack.restarts("far"), 2, "a timeout should need no new process");
    let process = stack.proc("far");
    for (key, value) in [("Seccomp", "2"), ("NoNewPrivs", "1"), ("CapPrm", "0000000000000000")] {
        assert_eq!(process.status(key), [value], "{key} of librbd's threads");
    }
    assert_eq!(process.finds(&[&secret[..32]]), 0, "the driver has seen plaintext");
    let (_, model) = load.finish();

    stack.restart();
    stack.wait_for_state("web", "ok");
    let written = stack.nbd("web.nbd").read(0, model.span()).unwrap();
    model.verify(&written);
    stack.down();
    let exported = ceph.export(image);
    assert!(!contains(&exported, &secret[..16]), "the image holds plaintext");
    let stored: std::collections::HashSet<_> = exported.chunks(512).collect();
    let mut sectors = written.chunks(512).filter(|sector| sector != &[0; 512]);
    assert!(!sectors.any(|sector| stored.contains(sector)), "the image holds plaintext");

    // The export does hold the data: with the key, it serves as a file.
    stack.write("export.img", exported);
    stack.configure(&format!("file.far.path = 'export.img'\n{above}"));
    stack.up();
    model.verify(&stack.nbd("web.nbd").read(0, model.span()).unwrap());
    assert_same(&stack.nbd("web.nbd").read(8 * MIB, MIB).unwrap(), &secret, "the export");
}

fn a_mirror_does_without_its_leg_and_heals(ceph: &mut Ceph, image: &str) {
    let stack =
        small(&[&node(&ceph.url(image)), "mirror.safe.on = ['a', 'far']\ndisk.web.on = 'safe'"]);
    stack.run("format safe --yes").ok();
    let mut stack = started_impatient(stack, 3);
    stack.wait_for_state("safe", "ok");
    let load = load(&stack);
    load.advance(200);
    ceph.while_stopped(|| {
        stack.wait_for_state("safe", "degraded");
        load.advance(500);
    });
    stack.wait_for_state("safe", "ok");
    load.advance(200);
    drop(load.finish());
    stack.wait_for_state("safe", "ok");
    stack.down();
    assert_same(&ceph.export(image)[MIB..32 * MIB], &stack.read("a.img")[MIB..], "the image");
}

fn a_successor_blocklists_its_predecessor_and_keeps_what_that_acknowledged(
    ceph: &mut Ceph,
    image: &str,
) {
    let mut stack = started(alone(&ceph.url(image)));
    fill(&stack, 1);
    let first = holder(ceph, image);
    stack.kill("far");
    assert_filled(&stack, 1);

    fill(&stack, 2);
    let second = holder(ceph, image);
    drop(stack.stop(Signal::KILL));
    // Anyone else would be refused here, until Ceph has noticed the death.
    stack.up();
    assert_filled(&stack, 2);
    assert_says(&ceph.tool("ceph osd blocklist ls").ok(), &[&first, &second]);

    // A client that is blocklisted for no good reason carries on as a new one.
    ceph.tool(&format!("ceph osd blocklist add {}", holder(ceph, image))).ok();
    let load = load(&stack);
    load.advance(300);
    drop(load.finish());
}

fn a_second_writer_is_refused_until_the_first_has_stopped(ceph: &mut Ceph, image: &str) {
    let (mut first, mut second) = (started(alone(&ceph.url(image))), alone(&ceph.url(image)));
    second.refuses("up", 1, &[r#"remote "far""#, "in use by", &holder(ceph, image)]);
    let bench = format!("rbd bench --io-type write --io-total 4K {image}");
    assert_says(&ceph.tool(&bench).run().stderr, &["Read-only"]);
    fill(&first, 1);

    let reader = alone(&ceph.url(image));
    reader.set("remote.far.read_only = true\ndisk.web.read_only = true");
    assert_filled(&started(reader), 1);

    first.down();
    second.up();
    assert_filled(&second, 1);
}

fn a_stack_that_has_lost_its_image_to_another_writes_no_more(ceph: &mut Ceph, image: &str) {
    let first = started(alone(&ceph.url(image)));
    // That ends its watch, as a long partition would.
    ceph.tool(&format!("ceph osd blocklist add {}", holder(ceph, image))).ok();
    wait_until("the watch to end", || {
        ceph.tool(&format!("rbd status {image}")).ok().contains("Watchers: none")
    });
    let mut second = started(alone(&ceph.url(image)));
    fill(&second, 1);
    second.down();

    let mut client = first.vhost("web.vhost");
    client.submit(0, vblk_testkit::Op::Write(0, 4096));
    client.send();
    wait_for_detail(&first, "another stack has taken it over");
    assert_same(&ceph.export(image)[..MIB], &noise(1, 2 * MIB)[..MIB], "the image");
}

fn a_mirror_whose_image_was_forced_on_another_host_stops(ceph: &mut Ceph, image: &str) {
    let [first, second] = ["'a', 'far'", "'far'"].map(|legs| {
        let mirror = format!("mirror.safe.on = [{legs}]\ndisk.web.on = 'safe'");
        small(&[&node(&ceph.url(image)), &mirror])
    });
    first.run("format safe --yes").ok();
    let mut first = started(first);
    first.wait_for_state("safe", "ok");
    // With nothing left to write, it does not notice that it is cut off.
    first.restart();
    ceph.tool(&format!("ceph osd blocklist add {}", holder(ceph, image))).ok();
    wait_until("the watch to end", || {
        ceph.tool(&format!("rbd status {image}")).ok().contains("Watchers: none")
    });
    second.run("mirror force safe far --yes").ok();
    let second = started(second);
    fill(&second, 1);

    first.nbd("web.nbd").write(0, &[2; 512]).unwrap_err();
    wait_until("the reason", || first.node("safe")["detail"].to_string().contains("taken over"));
    assert_filled(&second, 1);
}

fn another_image_of_the_same_name_is_not_taken_for_the_first(ceph: &mut Ceph, image: &str) {
    let stack = started(alone(&ceph.url(image)));
    ceph.tool(&format!("rbd cp --no-progress {image} copy")).ok();
    ceph.tool(&format!("rbd rename {image} original")).ok();
    ceph.tool(&format!("rbd rename copy {image}")).ok();
    stack.kill("far");
    wait_for_detail(&stack, "it is another image");
}

fn mistakes_are_named(ceph: &mut Ceph, image: &str) {
    let url = ceph.url(image);
    let refused = |url: &str, phrases: &[&str]| {
        let stack = alone(url);
        stack.write("wrong.keyring", Ceph::keyring("client.vblk", "", ""));
        stack.refuses("up", 1, &[&[r#"remote "far""#], phrases].concat());
    };
    refused(&ceph.url("absent"), &[r#"there is no image "absent" in rbd"#]);
    refused(&url.replace("//rbd/", "//absent/"), &[r#"there is no pool "absent""#]);
    refused(&format!("{url}&keyring=wrong.keyring"), &["refuses client.vblk", "wrong.keyring"]);
    refused(&format!("{url}&keyring=absent.keyring"), &["no keyring", "absent.keyring"]);
    refused(&url.replace("id=vblk", "id=nobody"), &["refuses client.nobody"]);
    refused("rbd://rbd/any?conf=absent.conf", &["cannot read", "absent.conf"]);

    ceph.tool(&format!("rbd config image set {image} rbd_cache true")).ok();
    refused(&url, &["sets rbd_cache to true"]);
    ceph.tool("rbd create --size 8M --image-feature layering lockless").ok();
    refused(&ceph.url("lockless"), &["rbd feature enable", "exclusive-lock"]);
}

fn a_keyring_that_is_put_right_is_noticed(ceph: &mut Ceph, image: &str) {
    let stack = alone(&format!("{}&keyring=own.keyring", ceph.url(image)));
    stack.set(OTHER_DISK);
    stack.write("own.keyring", Ceph::keyring("client.vblk", "", ""));
    let stack = started(stack);
    wait_for_detail(&stack, "refuses client.vblk");
    fs::copy(ceph.path("vblk.keyring"), stack.path("new.keyring")).unwrap();
    stack.rename("new.keyring", "own.keyring");
    stack.wait_for_state("web", "ok");
    fill(&stack, 1);
    assert_filled(&stack, 1);
}

fn a_namespace_and_ceph_conf_from_the_environment_are_used(ceph: &mut Ceph, image: &str) {
    let inner = format!("tenant/{image}");
    ceph.tool("rbd namespace create rbd/tenant").ok();
    ceph.tool(&format!("rbd create --size 8M rbd/{inner}")).ok();
    let mut stack = alone(&format!("rbd://rbd/{inner}"));
    // The monitor's name has to be looked up inside the sandbox.
    let conf = fs::read_to_string(ceph.path("ceph.conf")).unwrap();
    stack.write("named.conf", conf.replace("v2:127.0.0.1", "localhost"));
    stack.up_with(stack.command("up").env("CEPH_CONF", stack.path("named.conf")));
    fill(&stack, 1);
    stack.down();
    assert_same(&ceph.export(&inner)[..2 * MIB], &noise(1, 2 * MIB), "the image");
}

/// It replaces the user that the other cases have.
fn the_manuals_set_up_works(ceph: &mut Ceph, _: &str) {
    for line in ["ceph auth del client.vblk", "ceph osd pool create vms 1", "rbd pool init vms"] {
        ceph.tool(line).ok();
    }
    let (mut stack, keyring) = (stack(example("ceph-config")), ceph.path("vblk.keyring"));
    stack.set("crypt.secret.pbkdf = 'pbkdf2'\ndisk.web.nbd = 'web.nbd'");
    let user = example("ceph-user")
        .replace("/etc/ceph/ceph.client.vblk.keyring", keyring.to_str().unwrap());
    let mut script = shell(&stack, &format!("{user}vblk format safe --yes\nexec vblk up"));
    stack.up_with(script.env("CEPH_CONF", ceph.path("ceph.conf")));
    fill(&stack, 1);
    assert_filled(&stack, 1);
    stack.down();
}

#[test]
#[ignore = "needs librbd, and user namespaces to hide it in"]
fn without_librbd_the_package_is_named_and_other_disks_run() {
    let mut stack = alone("rbd://rbd/any?conf=ceph.conf");
    stack.set(OTHER_DISK);
    let hide = r#"mount --bind /dev/null /usr/lib/*/librbd.so.1 && exec "$0" -c "$1" up"#;
    let mut command = Command::new("unshare");
    command.args(["-Urm", "sh", "-c", hide, VBLK]).arg(stack.path("vblk.toml"));
    stack.up_with(&mut command);
    wait_for_detail(&stack, "install the package librbd1");
    stack.nbd("other.nbd").read(0, 512).unwrap();
}
