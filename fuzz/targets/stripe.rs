#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    vblk_harness::stripe(bytes);
});
