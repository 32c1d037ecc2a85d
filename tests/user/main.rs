//! Users' functions, as real processes: good ones, bad ones, and programs that are none.
//! `tests/blackbox/functions.rs` follows the guide.
//!
//! Each is a copy of this program, with its part written into it.

mod foreign;
mod kernel;
mod parts;
mod replacing;
mod trespass;

use std::process::ExitCode;

use libtest_mimic::{Arguments, Trial};
use parts::{Part, install};
use vblk_testkit::Stack;

const VBLK: &str = env!("CARGO_BIN_EXE_vblk");

/// The disk `web` is on the function `mine`, and `other` has nothing to do with it.
fn stack() -> Stack {
    Stack::new(
        VBLK,
        r#"
        file.a = { path = "a.img", size = "16M" }
        function.mine = { on = "a", exec = "mine", args = ["85"] }
        disk.web = { on = "mine", vhost_user = "web.vhost", nbd = "web.nbd" }
        file.c = { path = "c.img", size = "8M" }
        disk.other = { on = "c", nbd = "other.nbd" }
        "#,
    )
}

fn up(part: &Part) -> Stack {
    let mut stack = stack();
    install(&stack, "mine", part);
    stack.up();
    stack
}

macro_rules! trials {
    ($($test:path),* $(,)?) => {
        vec![$(Trial::test(stringify!($test), || {
            $test();
            Ok(())
        })),*]
    };
}

fn main() -> ExitCode {
    parts::play();
    kernel::stand_in();
    let trials = trials![
        foreign::each_fails_its_node_with_the_cause_and_other_disks_run,
        foreign::one_that_is_mended_starts_at_a_reload_or_a_restart,
        foreign::one_that_never_speaks_dies_with_the_supervisor,
        foreign::a_function_that_is_run_by_hand_says_what_it_is,
        replacing::one_that_changes_data_has_two_pools_and_survives_kills,
        replacing::only_its_own_restart_takes_a_new_file,
        replacing::a_restart_refuses_a_bad_file_or_goes_back,
        replacing::a_reload_changes_exec_and_args_under_a_client_or_goes_back,
        replacing::a_reload_that_reorders_on_waits_for_clients_to_leave,
        trespass::a_program_that_skips_the_kit_gets_nowhere,
        trespass::nor_does_it_under_an_ordinary_user,
        trespass::landlock_alone_holds_it,
        trespass::where_mounts_are_refused_no_process_leaves_its_namespaces,
        trespass::namespaces_alone_hold_it,
        trespass::with_neither_it_is_not_run,
        trespass::a_function_that_opens_a_library_is_killed,
    ];
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}
