//! `docs/howto.md`: clones and backups.

use serde_json::Value;
use vblk_testkit::{KIB, Load, MIB, assert_same, noise};

use super::{example, follow};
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
