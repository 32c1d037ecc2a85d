#![no_main]

use signal_hook::consts::SIGPIPE;

libfuzzer_sys::fuzz_target!(
    // Rust's own `main` keeps a write to a closed socket from killing the process.
    init: signal_hook::flag::register(SIGPIPE, Default::default()).unwrap(),
    |bytes: &[u8]| {
        vblk_harness::nvme_tcp(bytes);
    }
);
