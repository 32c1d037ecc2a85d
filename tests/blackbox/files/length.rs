//! Files that are not a whole number of blocks, or that change under the stack.

use std::path::Path;

use vblk_testkit::{KIB, MIB, Stack, assert_same, noise, tool};

use super::host::Mount;
use crate::{BARE, VBLK, assert_filled, fill, small, started};

#[test]
fn an_image_of_any_length_keeps_its_last_bytes() {
    for (folder, keys) in [
        ("/var/tmp", "direct = false"),
        ("/var/tmp", "direct = true"),
        ("/var/tmp", "read_only = true"),
        ("/var/tmp", "read_only = true, direct = true"),
        ("/dev/shm", "direct = false"),
    ] {
        let mut stack = Stack::new_in(Path::new(folder), VBLK, BARE);
        stack.unset("file.a.size");
        stack.set(&format!("file.a = {{ {keys} }}"));
        let image = noise(1, 64 * KIB + 77);
        stack.write("a.img", &image);
        stack.up();
        let block = usize::try_from(stack.node("web")["block_size"].as_u64().unwrap()).unwrap();
        let mut nbd = stack.nbd("web.nbd");
        let padded = [&image[..], &vec![0; block - 77]].concat();
        assert_same(&nbd.read_all().unwrap(), &padded, keys);
        assert_same(&nbd.read(64 * KIB, block).unwrap(), &padded[64 * KIB..], keys);
        assert_same(&stack.read("a.img"), &image, "a file that was only read");
        if !nbd.is_read_only() {
            nbd.write(64 * KIB, &noise(2, block)).unwrap();
            nbd.flush().unwrap();
            assert_same(&stack.read("a.img")[64 * KIB..], &noise(2, block), keys);
        }
        stack.run("reload").ok();
        stack.kill("router");
        assert_eq!(stack.nbd("web.nbd").size(), padded.len());
    }
}

#[test]
fn a_write_to_the_last_block_does_not_hide_that_a_file_was_cut() {
    let stack = started(small(&[]));
    fill(&stack, 1);
    stack.open("a.img").set_len(4096).unwrap();
    let mut nbd = stack.nbd("web.nbd");
    nbd.write(nbd.size() - 512, &[1; 512]).unwrap_err();
    nbd.read(MIB, 512).unwrap_err();
    stack.wait_for_state("a", "failed");
}

#[test]
#[ignore = "needs root and xfsprogs"]
fn a_direct_file_on_xfs_keeps_its_block_size_when_it_has_been_copied() {
    let mount = Mount::new("xfs", 300 * MIB);
    std::fs::write(mount.path("original"), noise(9, 4 * MIB)).unwrap();
    tool(&mount.path(""), "cp --reflink=always original a.img").ok();
    let stack = started(small(&[&format!(
        "file.a = {{ path = {:?}, direct = true }}",
        mount.path("a.img")
    )]));
    assert_eq!(stack.node("web")["block_size"], 512);
    let mut nbd = stack.nbd("web.nbd");
    nbd.write(3 * MIB + 512, &[7; 512]).unwrap();
    let mut expected = noise(9, 4 * MIB).split_off(3 * MIB);
    expected[512..1024].fill(7);
    assert_same(&nbd.read(3 * MIB, MIB).unwrap(), &expected, "a block that was shared");
    fill(&stack, 1);
    assert_filled(&stack, 1);
}
