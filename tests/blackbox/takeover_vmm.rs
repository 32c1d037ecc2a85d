//! vhost-user and vfio-user connections outlive the router. None of these clients can reconnect.
//!
//! The front ends' own tests have far more kills, at finer instants, without the rest of the stack.

use std::thread::sleep;
use std::time::Duration;

use fastrand::Rng;
use vblk_testkit::nvme_host::{Command, Host};
use vblk_testkit::{Device, Load, MIB, Machine, NvmeDisk, Signal, Stack};

use crate::guest::{boot_with_a_load, run_load_if_in_guest};
use crate::nvme_guest::vfio_user_device;
use crate::{plain_stack, small, started};

const VFIO: &str = "disk.web.vfio_user = 'web.vfio'";

fn up(changes: &str) -> Stack {
    let stack = plain_stack();
    stack.set(changes);
    started(stack)
}

/// A front end logs each client that it drops, and each request that it refuses.
fn assert_no_complaint(stack: &mut Stack) {
    let log = stack.supervisor().stderr();
    assert!(!log.contains(": vhost-user: ") && !log.contains(": vfio-user: "), "{log}");
}

fn outlives_the_router<D: Device>(mut stack: Stack, seed: u64, connect: impl Fn(&Stack) -> D) {
    let mut rng = Rng::with_seed(seed);
    let load = Load::start(connect(&stack), seed, 24, 8 * MIB);
    for _ in 0..3 {
        load.advance(rng.u64(1..300));
        stack.kill("router");
        // Often while the successor is taking over.
        sleep(Duration::from_micros(rng.u64(..5000)));
        stack.kill_if_running("router");
    }
    load.advance(100);
    stack.freeze("router");
    load.advance(100);
    stack.run("restart router").ok();
    load.advance(100);
    let (client, model) = load.finish();
    drop(client);
    model.verify(&stack.nbd("web.nbd").read(0, model.span()).unwrap());
    assert_no_complaint(&mut stack);
}

#[test]
fn libblkio_outlives_a_killed_a_stopped_and_a_restarted_router() {
    outlives_the_router(up(""), 1, |stack| stack.vhost("web.vhost"));
}

#[test]
fn an_nvme_host_outlives_a_killed_a_stopped_and_a_restarted_router() {
    for shadows_doorbells in [false, true] {
        let connect = |stack: &Stack| NvmeDisk::connect(&stack.path("web.vfio"), shadows_doorbells);
        outlives_the_router(up(VFIO), 2 + u64::from(shadows_doorbells), connect);
    }
}

#[test]
fn a_vmm_that_finds_the_router_stopped_is_served_by_the_next() {
    let stack = started(small(&[VFIO]));
    stack.proc("router").signal(Signal::STOP);
    let mut host = Host::connect(&stack.path("web.vfio"));
    // Only a message waits this time, and no request.
    stack.proc("router").signal(Signal::STOP);
    assert_eq!(host.status(0, Command::new(0x0a, 0, &[6])), 0);
    assert_eq!(stack.restarts("router"), 2);
}

fn linux_outlives_the_router(mut stack: Stack, device: &str, machine: Machine) {
    let mut guest = boot_with_a_load(device, machine);
    let events: [fn(&Stack); 4] = [
        |stack| stack.kill("router"),
        |stack| stack.freeze_and_kill("router"),
        |stack| stack.freeze("router"),
        |stack| drop(stack.run("restart router").ok()),
    ];
    for event in events {
        guest.hear_more("verified", 2);
        event(&stack);
    }
    guest.hear_more("verified", 2);
    guest.tell("stop");
    guest.finish();
    assert_no_complaint(&mut stack);
}

#[test]
#[ignore = "needs QEMU and a guest kernel"]
fn linux_on_vhost_user_outlives_a_killed_and_a_stopped_router() {
    if run_load_if_in_guest() {
        return;
    }
    let stack = up("");
    let disks = &[&*stack.path("web.vhost")];
    let machine = Machine { disks, reconnects: false, ..Machine::default() };
    linux_outlives_the_router(stack, "/dev/vda", machine);
}

#[test]
#[ignore = "needs QEMU 10.1 and a guest kernel"]
fn linux_on_vfio_user_outlives_a_killed_and_a_stopped_router() {
    if run_load_if_in_guest() {
        return;
    }
    let mut stack = up(VFIO);
    let qemu_args = &vfio_user_device(&mut stack);
    let machine = Machine { modules: &["nvme"], qemu_args, ..Machine::default() };
    linux_outlives_the_router(stack, "/dev/nvme0n1", machine);
}
