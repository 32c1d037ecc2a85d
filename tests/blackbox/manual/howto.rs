//! `docs/howto.md`: clones and backups.

use serde_json::Value;
use vblk_testkit::{KIB, Load, MIB, Process, assert_same, noise};

use super::{example, follow, shell, stand_in};
use crate::up;

#[test]
#[ignore = "needs qemu-img and jq"]
fn an_image_is_imported_cloned_and_backed_up() {
    let (mut stack, mut image) = (up(example("howto-config")), noise(1, 16 * MIB));
    image[MIB..4 * MIB].fill(0);
    stack.write("cloud.raw", &image);
    stack.tool("qemu-img convert -c -f raw -O qcow2 cloud.raw cloud.qcow2").ok();
    follow(&stack, "howto-import");
    follow(&stack, "howto-clone");
    for number in 1..=10 {
        let disk = stack.vhost(&format!("vm{number}.vhost")).read(0, image.len()).unwrap();
        assert_same(&disk, &image, "a clone");
    }
    assert!(stack.node("pool")["used"].as_u64().unwrap() < 16 * MIB as u64);

    let (mut guest, neighbour) =
        (stack.vhost("vm1.vhost"), Load::start(stack.vhost("vm2.vhost"), 1, 8, 8 * MIB));
    follow(&stack, "howto-full");
    assert_same(&stack.read_at("vm1.raw", 0, image.len()), &image, "the full backup");
    for (at, len) in [(512, 512), (2 * MIB, 200 * KIB)] {
        image[at..at + len].copy_from_slice(&noise(2, len));
        guest.write(at, &noise(2, len)).unwrap();
    }
    guest.discard(8 * MIB, MIB).unwrap();
    image[8 * MIB..9 * MIB].fill(0);
    follow(&stack, "howto-incremental");
    assert_same(&stack.read_at("vm1.raw", 0, image.len()), &image, "the incremental backup");
    let changes: Vec<Value> = serde_json::from_slice(&stack.read("changes.json")).unwrap();
    let copied: u64 = changes.iter().map(|it| it["length"].as_u64().unwrap()).sum();
    assert_eq!(copied, (64 + 256 + 1024) << 10);
    neighbour.finish();
    stack.down();
}

#[test]
#[ignore = "needs qemu-img and jq"]
fn a_backup_through_crypt_has_the_disks_bytes_and_keeps_its_base_when_a_copy_fails() {
    let stack = up(example("howto-config"));
    let guest = "snap.pool.volumes.vm1 = '24M'\n\
                 crypt.secret = { on = 'pool/vm1', key_file = 'vm1.key' }\n\
                 disk.vm1 = { on = 'secret', nbd = 'vm1.nbd' }";
    crate::reload::reload(&stack, guest);
    stack.nbd("vm1.nbd").write(0, &noise(1, 2 * MIB)).unwrap();
    follow(&stack, "howto-decrypted");
    let monday = stack.nbd("vm1.nbd").read_all().unwrap();
    assert_same(&stack.read("vm1.raw"), &monday, "the full backup");

    crate::reload::reload(&stack, "snap.pool.volumes.vm1 = '25M'");
    for (at, len) in [(512, 512), (3 * MIB, 200 * KIB)] {
        stack.nbd("vm1.nbd").write(at, &noise(2, len)).unwrap();
    }
    // As in a user's shell, which goes on after a command that fails.
    let run =
        |script: &str| Process::spawn(&mut shell(&stack, &format!("set +e\n{script}"))).wait();
    stand_in(&stack, "qemu-img", "case $* in *offset=0,*) exit 1; esac");
    assert_ne!(run(example("howto-incremental")).code, Some(0));
    assert!(stack.run("snap list").ok().contains("vm1@monday"));
    assert_same(&stack.read("vm1.raw"), &monday, "the backup after a failure");

    std::fs::remove_file(stack.path("bin/qemu-img")).unwrap();
    run(example("howto-incremental").split_once('\n').unwrap().1).ok();
    let tuesday = stack.nbd("vm1.nbd").read_all().unwrap();
    assert_same(&stack.read("vm1.raw"), &tuesday, "the incremental backup");
    assert!(!stack.run("snap list").ok().contains("vm1@monday"));
}
