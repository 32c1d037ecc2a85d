//! Hostile functions and clients, as real processes, beside a disk that shares their pool and
//! mirror and is under a verifying load.
//!
//! This program is also the supervisor that starts such functions, and so each of its children.

mod client;
mod function;
mod misdeeds;
mod nvme;

use std::process::ExitCode;

use libtest_mimic::{Arguments, Trial};
use vblk_function::process::run as run_function;
use vblk_supervisor::{self as supervisor, Job};
use vblk_testkit::{KIB, Load, MIB, Stack};

const VBLK: &str = env!("CARGO_BIN_EXE_vblk");
/// Makes this program the supervisor of that config.
const CONFIG: &str = "VBLK_HOSTILE_CONFIG";

fn shared_pool() -> Stack {
    Stack::new(
        VBLK,
        r#"
        file.a = { path = "a.img", size = "96M" }
        file.b = { path = "b.img", size = "96M" }
        mirror.safe.on = ["a", "b"]
        snap.pool = { on = "safe", volumes = { good = "16M", bad = "16M" } }
        disk.good = { on = "pool/good", vhost_user = "good.vhost" }
        disk.bad = { on = "pool/bad", vhost_user = "bad.vhost", nbd = "bad.nbd" }
        "#,
    )
}

/// Asserts that the disk `good`, and all that it sits on, is none the worse for `attack`.
fn beside_a_load<T>(stack: &Stack, attack: impl FnOnce() -> T) {
    let load = Load::start(stack.vhost("good.vhost"), 1, 32, 8 * MIB);
    load.advance(500);
    let _still_there = attack();
    load.advance(2000);
    load.finish();
    for node in ["pool", "safe"] {
        assert_eq!((&stack.node(node)["state"], stack.restarts(node)), (&"ok".into(), 0), "{node}");
    }
    assert_eq!(stack.restarts("router"), 0);
    let kib = stack.proc("router").bytes("status", "RssAnon") / KIB;
    assert!(kib < 128 << 10, "the router has grown to {kib} KiB");
}

fn trials() -> Vec<Trial> {
    use function::{an_upgrade_goes_back as upgrade, gets_errors, never_answers};
    let all: [(&str, fn()); _] = [
        ("garbage_entries", || gets_errors("garbage", Some("malformed"))),
        ("wild_indices", || gets_errors("indices", Some("index is out of range"))),
        ("double_answers", || gets_errors("twice", Some("does not hold"))),
        ("garbage_to_the_supervisor", || gets_errors("babbles", Some("died"))),
        ("routes_and_writes_outside_its_child", || gets_errors("strays", None)),
        ("a_flood_of_requests_and_reports", || gets_errors("floods", None)),
        ("silence", || never_answers("silent")),
        ("a_hang", || never_answers("hangs")),
        ("a_poison_request", function::poison_fails_alone_and_then_bars_its_volume),
        ("descriptor_loops_and_wild_addresses", client::loops_and_wild_addresses),
        ("guest_memory_that_is_cut_short", client::memory_that_is_cut_short),
        ("a_jammed_doorbell", client::a_jammed_doorbell),
        ("nbd_clients_that_stall_or_ask_too_much", client::nbd_clients_that_stall_or_ask_too_much),
        ("nvme_with_wrong_queues", nvme::wrong_queues),
        ("nvme_with_bad_doorbells", nvme::bad_doorbells),
        ("nvme_with_bad_pointers", nvme::bad_pointers),
        ("nvme_with_bad_commands", nvme::bad_commands),
        ("nvme_with_a_full_completion_queue", nvme::a_full_completion_queue),
        ("nvme_with_bad_registers_and_messages", nvme::bad_registers_and_messages),
        ("an_upgrade_that_refuses_its_node", || upgrade("refuses", "it will not")),
        ("an_upgrade_that_crashes_at_once", || upgrade("crashes", "SIGABRT")),
        ("an_upgrade_that_breaks_under_load", || upgrade("garbage", "malformed")),
    ];
    let trial = |(name, test): (&str, fn())| {
        Trial::test(format!("survives_{name}"), move || {
            test();
            Ok(())
        })
    };
    all.map(trial).into()
}

fn main() -> anyhow::Result<ExitCode> {
    match (vblk_os::process::role().as_deref(), std::env::var_os(CONFIG)) {
        (Some("router"), _) => vblkd::worker::run()?,
        (Some(role @ "probe"), _) => supervisor::probe(role)?,
        (Some(role @ "mirror"), _) => run_function::<vblk_mirror::Mirror>(role)?,
        (Some(role @ "snap"), _) => run_function::<misdeeds::Touchy>(role)?,
        (Some(role), _) => misdeeds::run(role)?,
        (None, Some(config)) => {
            log::set_logger(&vblk_supervisor::console::Logger).expect("the first logger");
            log::set_max_level(log::LevelFilter::Info);
            supervisor::run(
                vblk_config::Config::load(config.as_ref(), vblk_kinds::ALL)?,
                Job::Serve,
            )?;
        }
        (None, None) => {
            return Ok(libtest_mimic::run(&Arguments::from_args(), trials()).exit_code());
        }
    }
    Ok(ExitCode::SUCCESS)
}
