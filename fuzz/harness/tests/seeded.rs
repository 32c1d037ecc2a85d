//! Each harness on random bytes from fixed seeds.

#![cfg(target_os = "linux")]

/// Also checks that a tenth of the inputs get past the first checks.
fn run(harness: fn(&[u8]) -> bool, seeds: u64, max_len: usize) {
    let reaches = |seed: &u64| {
        let mut rng = fastrand::Rng::with_seed(*seed);
        let mut bytes = vec![0; rng.usize(..max_len)];
        rng.fill(&mut bytes);
        std::panic::catch_unwind(|| harness(&bytes)).unwrap_or_else(|_| panic!("seed {seed} fails"))
    };
    let reached = (0..seeds).filter(reaches).count() as u64;
    println!("{reached} of {seeds} got past the first checks");
    assert!(reached >= seeds / 10);
}

#[test]
fn no_ring_entry_loses_a_request_or_reaches_beyond_its_rights() {
    run(vblk_harness::ring, 1000, 1024);
}

#[test]
fn no_vhost_user_message_or_descriptor_harms_the_next_client() {
    run(vblk_harness::vhost_user, 1000, 1024);
}

#[test]
fn no_nbd_stream_harms_the_next_client() {
    run(vblk_harness::nbd, 1000, 512);
}

#[test]
fn no_nvme_tcp_stream_harms_the_next_host() {
    run(vblk_harness::nvme_tcp, 1000, 1024);
}

#[test]
fn no_vfio_user_message_or_command_harms_the_next_client() {
    run(vblk_harness::vfio_user, 1000, 1024);
}

#[test]
fn a_changed_luks_header_gives_an_error_or_a_volume_inside_the_device() {
    run(vblk_harness::luks, 2000, 128);
}

#[test]
fn a_forged_pool_is_refused_or_served() {
    run(vblk_harness::pool, 1000, 512);
}

#[test]
fn a_forged_stripe_is_refused_or_served() {
    run(vblk_harness::stripe, 1000, 256);
}

#[test]
fn a_forged_mirror_is_refused_or_served() {
    run(vblk_harness::mirror, 1000, 256);
}

#[test]
fn any_bpf_object_is_refused_or_runs_within_its_memory_and_budget() {
    run(vblk_harness::bpf, 30_000, 512);
}
