//! A passphrase that was changed stays changed, through rollbacks, snapshots and clones.

use vblk_crypt::luks::{self, Hash, Options, Pbkdf, Version};
use vblk_testkit::{MIB, Stack, assert_same, assert_says, noise};

use super::{args, crypt};
use crate::check::assert_sound;
use crate::{CRYPT, FILLED, SNAP, assert_filled, fill, small, started};

const POOL_ALONE: &str = "file.a.path = 'a.img'\nsnap.pool.on = 'a'";

/// crypt on `pool/web`, with the data of seed 1 in `pool/web@old`. Its passphrase is in `first`,
/// and `second` has another.
fn with_a_snapshot(changes: &str) -> Stack {
    let base = "file.a.size = '256M'\nsnap.pool.volumes.web = '24M'\ncrypt.secret.on = 'pool/web'";
    let stack = started(small(&[SNAP, CRYPT, base, changes]));
    stack.write("first", stack.read("web.key"));
    stack.write("second", "new words");
    fill(&stack, 1);
    stack.run("snap create pool/web@old").ok();
    fill(&stack, 2);
    stack
}

/// Replaces `first` by `second`, in the key file too. Returns the warnings.
fn change_key(stack: &Stack) -> String {
    let changed = stack.run(&args(stack, "change", None, Some("second")));
    let warnings = changed.stderr.clone();
    changed.ok();
    stack.write("web.key", stack.read("second"));
    warnings
}

/// What a crypt node on `volume` reads with this key file, or why the reload is refused.
fn open(stack: &Stack, volume: &str, key_file: &str) -> Result<Vec<u8>, String> {
    let config = stack.read("vblk.toml");
    stack.set(&format!("crypt.copy = {{ on = '{volume}', key_file = '{key_file}' }}"));
    stack.set("disk.copied = { on = 'copy', nbd = 'copy.nbd' }");
    let reload = stack.run("reload");
    let read = match reload.code {
        Some(0) => Ok(stack.nbd("copy.nbd").read(0, FILLED).unwrap()),
        _ => Err(reload.stderr),
    };
    stack.write("vblk.toml", config);
    stack.run("reload --force").ok();
    read
}

#[track_caller]
fn assert_only_second_opens(stack: &Stack, volume: &str) {
    assert_says(&open(stack, volume, "first").unwrap_err(), &["first opens no key slot"]);
    assert_same(&open(stack, volume, "second").unwrap(), &noise(1, FILLED), volume);
}

#[test]
fn a_rollback_keeps_todays_passphrases_with_the_stack_up_or_down() {
    let sliced = "slice.part = { on = 'pool/web', offset = 1536 }\ncache.fast = { on = 'part', size = '1M' }\n\
                  crypt.secret.on = 'fast'";
    // In the last two, the header begins or ends inside a cluster.
    let large = "crypt.secret.format = 'luks1'\nsnap.pool.cluster_size = '4M'";
    for (changes, is_up) in [("", true), ("", false), (sliced, true), (large, false)] {
        let mut stack = with_a_snapshot(changes);
        change_key(&stack);
        if !is_up {
            stack.down();
        }
        stack.run("snap rollback pool/web@old").ok();
        if !is_up {
            stack.up();
        }
        assert_filled(&stack, 1);
        let adding = stack.run(&args(&stack, "add", Some("first"), Some("second")));
        assert_says(&adding.fails(1), &["first opens no key slot"]);
        fill(&stack, 3);
        stack.restart();
        assert_filled(&stack, 3);
        assert_sound(&stack);
    }
}

#[test]
fn a_removed_passphrase_opens_no_snapshot_and_no_later_clone_and_the_snapshot_is_unchanged() {
    let stack = with_a_snapshot("");
    crate::reload::reload(&stack, "disk.raw = { on = 'pool/web@old', nbd = 'raw.nbd' }");
    let raw = stack.nbd("raw.nbd").read_all().unwrap();
    stack.run("snap clone pool/web@old pool/early").ok();
    assert_says(&change_key(&stack), &["pool/early", "snapshots (1)", "cannot be revoked"]);
    stack.run("snap clone pool/web@old pool/late").ok();

    assert_only_second_opens(&stack, "pool/web@old");
    assert_only_second_opens(&stack, "pool/late");
    // As the warning has said.
    assert_same(
        &open(&stack, "pool/early", "first").unwrap(),
        &noise(1, FILLED),
        "the early clone",
    );
    // A clone's header is its own from then on.
    crypt(&stack, "change", None, Some("first"));
    assert_only_second_opens(&stack, "pool/late");
    assert_filled(&stack, 2);
    assert_same(&stack.nbd("raw.nbd").read_all().unwrap(), &raw, "the snapshot");
    assert_sound(&stack);
}

#[test]
fn a_passphrase_stays_removed_while_the_config_has_no_crypt_node() {
    let mut stack = with_a_snapshot("");
    change_key(&stack);
    stack.down();
    stack.configure(POOL_ALONE);
    stack.set(crate::OTHER_DISK);
    stack.run("snap clone pool/web@old pool/late").ok();
    stack.run("snap rollback pool/web@old").ok();
    stack.up();
    assert_only_second_opens(&stack, "pool/late");
    assert_only_second_opens(&stack, "pool/web");
}

#[test]
fn a_snapshot_from_before_a_format_keeps_its_own_header() {
    let mut stack = with_a_snapshot("");
    stack.down();
    stack.set("crypt.secret.key_file = 'newer.key'");
    stack.run("format secret --yes").ok();
    stack.up();
    assert_same(&open(&stack, "pool/web@old", "first").unwrap(), &noise(1, FILLED), "the snapshot");
    stack.down();
    stack.run("snap rollback pool/web@old").ok();
    stack.set("crypt.secret.key_file = 'first'");
    assert_filled(&started(stack), 1);
}

#[test]
fn a_rollback_keeps_todays_passphrases_while_the_ciphertext_is_served_raw() {
    let mut stack = with_a_snapshot("");
    change_key(&stack);
    stack.down();
    stack.configure(POOL_ALONE);
    stack.set("disk.raw = { on = 'pool/web', nbd = 'web.nbd' }");
    stack.run("snap rollback pool/web@old").ok();
    stack.unset("disk.raw");
    stack.set("snap.pool.volumes.spare = '1M'\ndisk.spare.on = 'pool/spare'");
    assert_only_second_opens(&started(stack), "pool/web");
}

#[test]
fn a_rollback_mends_a_header_that_was_destroyed() {
    let mut stack = with_a_snapshot("");
    stack.down();
    let config = stack.read("vblk.toml");
    stack.configure(POOL_ALONE);
    stack.set("disk.raw = { on = 'pool/web', nbd = 'web.nbd' }");
    stack.up();
    stack.nbd("web.nbd").write(0, &noise(9, MIB)).unwrap();
    stack.down();
    stack.write("vblk.toml", config);
    stack.run("snap rollback pool/web@old").ok();
    assert_filled(&started(stack), 1);
}

#[test]
fn a_full_pool_rolls_back_after_a_change_of_passphrase() {
    let stack = with_a_snapshot("file.a.size = '12M'\nsnap.pool.when_full = 'fail'");
    change_key(&stack);
    stack.nbd("web.nbd").write(0, &noise(3, 8 * MIB)).unwrap_err();
    stack.run("snap rollback pool/web@old").ok();
    assert_filled(&stack, 1);
    stack.wait_for_state("pool", "ok");
    assert_sound(&stack);
}

#[test]
fn a_guests_own_luks_header_is_rolled_back_and_cloned_like_any_data() {
    let pbkdf = Pbkdf::least(Hash::Sha256);
    let options = Options { version: Version::Luks1, sector_size: 512, pbkdf };
    // One volume key, under two passphrases.
    let [old, new] = [&b"old"[..], b"new"].map(|passphrase| {
        let mut rng = fastrand::Rng::with_seed(1);
        luks::format(&options, passphrase, |bytes| rng.fill(bytes)).unwrap().1
    });
    let stack = started(small(&[SNAP]));
    stack.nbd("web.nbd").write(0, &old).unwrap();
    stack.run("snap create pool/web@old").ok();
    stack.nbd("web.nbd").write(0, &new).unwrap();
    stack.run("snap clone pool/web@old pool/copy").ok();
    stack.run("snap rollback pool/web@old").ok();
    assert_same(&stack.nbd("web.nbd").read(0, old.len()).unwrap(), &old, "the volume");
    assert_eq!(stack.run("snap diff pool/web@old pool/copy").ok(), "[]\n");
}

#[test]
fn a_node_on_a_snapshot_is_degraded_when_its_passphrase_is_removed_from_the_volume() {
    let stack = with_a_snapshot("");
    let nodes = "crypt.copy = { on = 'pool/web@old', key_file = 'first' }\n\
                 disk.copied = { on = 'copy', nbd = 'copy.nbd' }";
    crate::reload::reload(&stack, nodes);
    change_key(&stack);
    super::key_files::wait_for_detail(&stack, "copy", "no longer opens it");
    stack.write("first", stack.read("second"));
    stack.wait_for_state("copy", "ok");
}
