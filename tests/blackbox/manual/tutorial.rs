//! `docs/tutorial.md`: the job that an installed vblk is judged by.

use std::path::Path;

use vblk_testkit::{MIB, Stack, assert_same, assert_says, noise};

use super::follow;
use super::guests::{BOOTED, boot_sector, emulate};

pub fn follow_with(vblk: &Path) {
    let (mut stack, mut image) = (Stack::new(vblk, ""), noise(1, 4 * MIB));
    stack.write("vblk.toml", include_str!("../../../vblk.toml"));
    image[..512].copy_from_slice(&boot_sector());
    stack.write("cloud.raw", &image);
    stack.tool("qemu-img convert -f raw -O qcow2 cloud.raw cloud.qcow2").ok();
    emulate(&stack);
    stack.up();
    follow(&stack, "tutorial-import");
    assert_says(&follow(&stack, "tutorial-boot"), &[BOOTED]);

    let advice = "What to do next:\n  safe: bring the leg back";
    assert_says(&follow(&stack, "tutorial-break"), &["degraded", "cut short", advice]);
    assert_says(&stack.run("mirror wait safe").fails(1), &["degraded", "leg b is out"]);
    stack.nbd("web.nbd").write(0, &noise(2, MIB)).unwrap();
    assert_says(&follow(&stack, "tutorial-recover"), &["is whole", "the legs are identical"]);
    assert!(!stack.run("status").ok().contains("What to do"));
    assert_says(&follow(&stack, "tutorial-rollback"), &["pool/web@broken"]);
    stack.down();

    // The new leg alone has it all.
    stack.open("a.img").set_len(0).unwrap();
    stack.run("mirror force safe b --yes").ok();
    stack.up();
    assert_same(&stack.nbd("web.nbd").read(0, image.len()).unwrap(), &image, "the disk");
    stack.down();
}
