//! Runs the commands of `docs/howto.md`, as they stand there.

use std::path::Path;
use std::process::Command;

use serde_json::Value;
use vblk_testkit::{KIB, Load, MIB, Process, Stack, assert_same, locate, noise};

use crate::{VBLK, up};

const PAGE: &str = include_str!("../../docs/howto.md");

/// The first block of code after a heading.
fn block(heading: &str) -> &'static str {
    let code = PAGE.split_once(heading).expect(heading).1.split("```").nth(1).unwrap();
    code.split_once('\n').unwrap().1
}

fn follow(stack: &Stack, heading: &str) {
    let tools = [Path::new(VBLK).to_owned(), locate("qemu-img"), locate("jq")];
    let folders = tools.iter().map(|tool| tool.parent().unwrap()).chain(["/bin".as_ref()]);
    let mut shell = Command::new("/bin/sh");
    shell.args(["-euc", block(heading)]).env("PATH", std::env::join_paths(folders).unwrap());
    Process::spawn(shell.current_dir(stack.dir())).wait().ok();
}

#[test]
#[ignore = "needs qemu-img and jq"]
fn an_image_is_imported_cloned_and_backed_up() {
    let (mut stack, mut image) = (up(block("# From a cloud image")), noise(1, 16 * MIB));
    image[MIB..4 * MIB].fill(0);
    stack.write("cloud.raw", &image);
    stack.tool("qemu-img convert -c -f raw -O qcow2 cloud.raw cloud.qcow2").ok();
    follow(&stack, "## Import an image");
    follow(&stack, "## Clone it for ten guests");
    for number in 1..=10 {
        let disk = stack.vhost(&format!("vm{number}.vhost")).read(0, image.len()).unwrap();
        assert_same(&disk, &image, "a clone");
    }
    assert!(stack.node("pool")["used"].as_u64().unwrap() < 16 * MIB as u64);

    let (mut guest, neighbour) =
        (stack.vhost("vm1.vhost"), Load::start(stack.vhost("vm2.vhost"), 1, 8, 8 * MIB));
    follow(&stack, "## Take a full backup");
    assert_same(&stack.read_at("vm1.raw", 0, image.len()), &image, "the full backup");
    for (at, len) in [(512, 512), (2 * MIB, 200 * KIB)] {
        image[at..at + len].copy_from_slice(&noise(2, len));
        guest.write(at, &noise(2, len)).unwrap();
    }
    guest.discard(8 * MIB, MIB).unwrap();
    image[8 * MIB..9 * MIB].fill(0);
    follow(&stack, "## Take an incremental backup");
    assert_same(&stack.read_at("vm1.raw", 0, image.len()), &image, "the incremental backup");
    let changes: Vec<Value> = serde_json::from_slice(&stack.read("changes.json")).unwrap();
    let copied: u64 = changes.iter().map(|it| it["length"].as_u64().unwrap()).sum();
    assert_eq!(copied, (64 + 256 + 1024) << 10);
    neighbour.finish();
    stack.down();
}
