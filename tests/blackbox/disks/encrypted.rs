//! Disks with a key file, and their clones.

use vblk_testkit::{KIB, MIB, Process, Stack, assert_says, contains, noise};

use super::{FILLED, HOST, assert_filled, client, delete, fill, fragment, refused};
use crate::up;

/// Creates a disk from within the stack's folder, with a key file that is named relative to that.
#[track_caller]
fn create(stack: &Stack, disk: &str) -> String {
    let mut command =
        stack.command(&format!("disk create {disk} --pool pool --size 4M --key-file the.key"));
    Process::spawn(command.current_dir(stack.dir())).wait().ok()
}

/// Serves a snapshot of a disk's volume as it is stored, and reads the start of its data.
#[track_caller]
fn ciphertext(stack: &Stack, disk: &str) -> Vec<u8> {
    stack.run(&format!("snap create pool/{disk}@raw")).ok();
    stack.set(&format!("disk.{disk}-raw = {{ on = 'pool/{disk}@raw', nbd = '{disk}.raw' }}"));
    stack.run("reload").ok();
    stack.nbd(&format!("{disk}.raw")).read(16 * MIB, FILLED).unwrap()
}

#[test]
fn disks_with_one_key_file_have_their_own_volume_keys_and_exact_sizes() {
    let mut stack = up(HOST);
    assert_says(&create(&stack, "one"), &["the.key; back it up"]);
    assert!(!create(&stack, "two").contains("back it up"));
    assert_says(&fragment(&stack, "one"), &["key_file = \"./the.key\""]);
    assert_eq!(client(&stack, "one").size(), 4 * MIB);
    fill(&stack, "one", 1);
    fill(&stack, "two", 1);
    assert_ne!(ciphertext(&stack, "one"), ciphertext(&stack, "two"));
    assert!(!contains(&stack.read("store.img"), &noise(1, FILLED)[..512]));

    stack.run("disk resize one 4097K").ok();
    stack.run("disk set one allow_discards=true").ok();
    assert_eq!(client(&stack, "one").size(), 4097 * KIB);
    stack.restart();
    assert_eq!(client(&stack, "one").size(), 4097 * KIB);
    assert_filled(&stack, "one", 1);
}

#[test]
fn deleted_disk_leaves_its_key_file_and_its_name_can_be_used_again() {
    let stack = up(HOST);
    create(&stack, "web");
    let key = stack.read("the.key");
    delete(&stack, "web");
    create(&stack, "web");
    assert_eq!(stack.read("the.key"), key);
    fill(&stack, "web", 1);
    assert_filled(&stack, "web", 1);
}

#[test]
fn key_file_that_makes_no_header_leaves_nothing() {
    let stack = up(HOST);
    stack.write("empty.key", "");
    let key = stack.path("empty.key");
    let command = format!("disk create web --pool pool --size 4M --key-file {}", key.display());
    refused(&stack, &command, 1, &["empty.key"]);
    create(&stack, "web");
}

#[test]
fn clone_of_an_encrypted_disk_shows_the_plaintext() {
    let stack = up(HOST);
    create(&stack, "base");
    fill(&stack, "base", 1);
    stack.run("snap create pool/base@gold").ok();
    let said = stack.run("disk create web --pool pool --from pool/base@gold").ok();
    assert_says(&said, &["has the volume key of pool/base@gold", "the.key"]);
    assert_eq!(client(&stack, "web").size(), 4 * MIB);
    assert_filled(&stack, "web", 1);
}

#[test]
fn clone_that_could_be_ciphertext_or_blank_is_refused() {
    let stack = up(HOST);
    create(&stack, "base");
    stack.set("snap.pool.volumes = { plain = '1M', late = '20M' }");
    stack.write("plain.key", noise(1, 64));
    stack.set("crypt.plain = { on = 'pool/plain', format = 'plain', key_file = 'plain.key' }");
    stack.run("reload").ok();
    stack.run("snap create pool/base@gold pool/plain@gold pool/late@gold").ok();
    stack.rename("vblk.d/base.toml", "base.toml");
    stack.set("crypt.late = { on = 'pool/late', key_file = 'the.key' }");
    stack.run("reload").ok();
    for (volume, cause) in [
        ("base", "has a LUKS header, and the config has no crypt node"),
        ("plain", "is encrypted by crypt \"plain\""),
        ("late", "has no LUKS header"),
    ] {
        refused(
            &stack,
            &format!("disk create x --pool pool --from pool/{volume}@gold"),
            1,
            &[cause],
        );
    }
}
