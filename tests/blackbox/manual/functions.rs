//! Follows `docs/functions.md`, with the code and the commands as they stand there. `tests/user`
//! has the programs that go wrong.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;
use std::sync::{Mutex, PoisonError};

use vblk_testkit::{
    KIB, Load, MIB, Stack, allows_namespaces, assert_same, assert_says, locate, noise, wait_until,
};

use super::{SOURCE, build, example, shell};
use crate::isolation::assert_confined_to;
use crate::{VBLK, stack};

/// Not a whole number of the pieces that it moves in.
const SIZE: usize = 24 * MIB + 4 * KIB;
const SPAN: usize = 16 * MIB;

/// A folder with the page's config and the program that its commands have built there.
fn built(variables: &[(&str, &Path)]) -> Stack {
    // Each build leaves its program under the same name.
    static ALONE: Mutex<()> = Mutex::new(());
    let _alone = ALONE.lock().unwrap_or_else(PoisonError::into_inner);
    let stack = stack(example("functions-config"));
    fs::create_dir_all(stack.path("mover/src")).unwrap();
    stack.write("mover/Cargo.toml", example("functions-crate").replace("/usr/src/vblk", SOURCE));
    stack.write("mover/src/main.rs", example("functions-code"));
    fs::copy(Path::new(SOURCE).join("Cargo.lock"), stack.path("mover/Cargo.lock")).unwrap();
    // It outlasts the test, so that the dependencies are built once.
    let target = Path::new(env!("CARGO_TARGET_TMPDIR")).join("guide");
    fs::create_dir_all(&target).unwrap();
    symlink(&target, stack.path("mover/target")).unwrap();

    let mut shell = shell(&stack, example("functions-build"));
    shell.current_dir(stack.path("mover")).env("CARGO_TARGET_DIR", target);
    build(shell.env("CARGO_NET_OFFLINE", "true").envs(variables.iter().copied()));
    stack
}

#[test]
#[ignore = "needs rustfmt and clippy"]
fn the_guides_code_is_under_100_lines_and_passes_rustfmt_and_clippy() {
    assert!(example("functions-code").lines().count() < 100);
    let clippy = locate("clippy-driver");
    let stack =
        built(&[("RUSTC_WORKSPACE_WRAPPER", &clippy), ("CLIPPY_ARGS", "-Dwarnings".as_ref())]);
    stack.tool("rustfmt --check --edition 2024 mover/src/main.rs --config-path").arg(SOURCE).ok();
}

fn detail(stack: &Stack) -> String {
    stack.node("mover")["detail"].as_str().unwrap().to_owned()
}

fn assert_confined(stack: &Stack) {
    let root = ["etc", "lib", "lib64", "usr"];
    assert_confined_to(stack, &["mover"], &root, allows_namespaces(&mut Command::new(VBLK)));
    let mover = stack.proc("mover");
    let filters = |node| stack.proc(node).status("Seccomp_filters")[0].parse::<u32>().unwrap();
    assert_eq!(filters("mover"), filters("router") + 1, "the kit adds its filter to vblk's");

    let mut handles: Vec<_> = mover.handles().into_values().collect();
    handles.retain(|it| !["anon_inode:[eventfd]", "anon_inode:[eventpoll]"].contains(&&**it));
    handles.sort();
    handles.dedup();
    let kinds: Vec<_> = handles.iter().map(|it| it.split(':').next().unwrap()).collect();
    assert_eq!(kinds, ["pipe", "socket"], "it needs only its log and its link");
    let memory: Vec<_> = mover.shared_memory().into_iter().map(|(name, _)| name).collect();
    assert_eq!(memory, ["keep", "own", "ring"].map(|name| format!("/memfd:vblk-{name}")));
}

#[test]
fn the_guides_function_moves_a_disk_under_load_and_kills() {
    let (mut stack, image) = (built(&[]), noise(1, SIZE));
    stack.write("old.img", &image);
    stack.write("new.img", noise(2, SIZE));
    assert_says(&stack.up_refused().fails(1), &[r#"function "mover""#, "it holds other data"]);
    fs::remove_file(stack.path("new.img")).unwrap();
    stack.run("forget new").ok();

    stack.up();
    let load = Load::start(stack.vhost("web.vhost"), 1, 32, SPAN);
    load.advance(200);
    assert_confined(&stack);
    // A kill follows each step that it is seen to take, and every other one finds calls unanswered.
    for round in 0..6 {
        let before = detail(&stack);
        wait_until("a piece to move", || detail(&stack) != before || before == "all has moved");
        if round % 2 == 0 {
            stack.kill("mover")
        } else {
            stack.freeze_and_kill("mover")
        }
        load.advance(100);
    }
    stack.set("function.mover.args = ['1000']");
    stack.run("reload").ok();
    wait_until("the end of the move", || detail(&stack) == "all has moved");
    load.advance(200);
    let (mut guest, model) = load.finish();
    assert_eq!(stack.restarts("mover"), 6);
    assert_confined(&stack);

    let all = guest.read(0, SIZE).unwrap();
    assert_same(&all[SPAN..], &image[SPAN..], "what the load has left alone");
    let calls = stack.calls("mover");
    assert!(calls > 0, "cold requests are not counted");
    for offset in (0..SIZE).step_by(52 * KIB) {
        let block = guest.read(offset, 4 * KIB).unwrap();
        guest.write(offset, &block).unwrap();
    }
    assert_eq!(stack.calls("mover"), calls, "warm requests make no calls");

    drop(guest);
    stack.down();
    ["old.img", "note.img"].iter().for_each(|name| fs::remove_file(stack.path(name)).unwrap());
    stack.configure(example("functions-after"));
    stack.up();
    let moved = stack.vhost("web.vhost").read(0, SIZE).unwrap();
    model.verify(&moved[..SPAN]);
    assert_same(&moved, &all, "the new disk");
}
