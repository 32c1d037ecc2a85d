//! The root file system on vblk: a pair of drives through a life of failures. What the booted
//! system does is in `guest/src/root.rs`.

use vblk_testkit::{MIB, Process, Stack};

use crate::image::IMAGE;
use crate::machine::{Drive, Machine, OLD_CPU};

const PASSPHRASE: &str = "correct hörse";
const ASKS_FOR_PASSPHRASE: &str = "Passphrase for the root";
const ASKS_TO_GO_ON: &str = "Type yes to go on without it";
const ASKS_WHICH: &str = "Type the number of the one to keep";
const ASKS_TO_COPY: &str = "Type yes to copy";
const ASKS_TO_RETRY: &str = "Press Enter to try again";

/// The drives get other addresses whenever one is missing, or they are given in another order.
fn start(stack: &Stack, title: &str, names: &[&'static str]) -> Machine {
    println!("\n=== root: {title}");
    let drives = names.iter().zip(["addr=3", "addr=4"]);
    let drives = drives.map(|(name, options)| Drive {
        name,
        options,
        namespaces: vec![format!("{name}.img")],
    });
    Machine::start(stack.dir(), OLD_CPU, &drives.collect::<Vec<_>>())
}

fn unlock_and_run(mut machine: Machine, phase: &str) -> Machine {
    machine.answer(ASKS_FOR_PASSPHRASE, PASSPHRASE);
    machine.run_phase(phase);
    assert!(!machine.has_said(PASSPHRASE));
    machine
}

fn vblk(stack: &Stack, args: &str) {
    print!(
        "$ vblk {args}\n{}",
        Process::spawn(stack.command(args).current_dir(stack.dir())).wait().ok()
    );
}

fn has(stack: &Stack, file: &str, text: &str) -> bool {
    memchr::memmem::find(&stack.read(file), text.as_bytes()).is_some()
}

pub fn run(stack: &Stack) {
    stack.write("passphrase", format!("{PASSPHRASE}\n"));
    vblk(stack, &format!("root create {IMAGE} left.img right.img --key-file passphrase"));

    let mut machine = start(stack, "both drives", &["left", "right"]);
    machine.answer(ASKS_FOR_PASSPHRASE, "wrong");
    machine.expect("that passphrase opens no key slot");
    unlock_and_run(machine, "root-upgrade");
    assert!(has(stack, IMAGE, "Redox OS 0.") && !has(stack, "left.img", "Redox OS 0."));

    let mut machine = start(stack, "without the first drive", &["right"]);
    machine.answer(ASKS_TO_GO_ON, "no");
    machine.answer(ASKS_TO_RETRY, "");
    machine.answer(ASKS_TO_GO_ON, "yes");
    unlock_and_run(machine, "root-degraded");

    start(stack, "a power cut in the resync", &["right", "left"]).expect(ASKS_FOR_PASSPHRASE);
    let mut machine = start(stack, "the half-filled drive alone", &["left"]);
    machine.expect("no drive has a whole copy of the root");
    machine.expect(ASKS_TO_RETRY);
    assert!(!machine.has_said(ASKS_TO_GO_ON));
    println!("ok a drive that has only part of the root is not offered");
    drop(machine);

    let machine =
        unlock_and_run(start(stack, "the drive is back", &["right", "left"]), "root-resynced");
    assert!(!machine.has_said(ASKS_TO_GO_ON));

    let mut machine = start(stack, "without the second drive, rolled back", &["left"]);
    machine.answer(ASKS_TO_GO_ON, "yes");
    machine.expect("The root has been rolled back to before.");
    unlock_and_run(machine, "root-rolled-back");

    // Each drive has then gone on without the other.
    let mut machine = start(stack, "the older drive alone", &["right"]);
    machine.answer(ASKS_TO_GO_ON, "yes");
    machine.expect(ASKS_FOR_PASSPHRASE);
    drop(machine);
    let mut machine =
        start(stack, "drives that disagree, and a rollback on the console", &["right", "left"]);
    machine.answer(ASKS_WHICH, "1");
    machine.answer(ASKS_TO_COPY, "no");
    machine.answer(ASKS_TO_RETRY, "");
    machine.answer(ASKS_WHICH, "2");
    machine.answer(ASKS_TO_COPY, "yes");
    machine.answer(ASKS_FOR_PASSPHRASE, "");
    machine.answer("The root's snapshots are: before, degraded", "degraded");
    machine.expect("The root has been rolled back to degraded.");
    unlock_and_run(machine, "root-chosen");

    vblk(stack, "root add-drive right.img new.img");
    let mut machine = start(stack, "a new drive in the place of a lost one", &["new", "right"]);
    machine.answer(ASKS_WHICH, "1");
    machine.answer(ASKS_TO_RETRY, "");
    machine.answer(ASKS_WHICH, "2");
    machine.answer(ASKS_TO_COPY, "yes");
    unlock_and_run(machine, "root-replaced");

    let leg = vblk_image::drive::Boot::of_drive(&stack.open("new.img")).unwrap().0.leg_start();
    for drive in ["new.img", "right.img"] {
        stack.write_at(drive, usize::try_from(leg).unwrap() + MIB, &vec![0; MIB]);
    }
    let mut machine = start(stack, "a damaged pool", &["new", "right"]);
    machine.expect("snap \"pool\"");
    machine.expect("the root cannot be opened");
    machine.expect(ASKS_TO_RETRY);
    println!("ok the console says why a root cannot be opened");
}
