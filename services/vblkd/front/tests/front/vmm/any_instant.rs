//! Clients that check all that they get, of routers that are killed at any instant.

use std::os::unix::net::UnixStream;

use vblk_front::ForVmm;
use vblk_testkit::virtio::{Guest, negotiate};
use vblk_testkit::{Device, Load, MIB, NvmeDisk, Vhost};
use vhost::VhostBackend;

use super::mortal::Mortal;

/// Gives `session` one number after another, until enough routers have died.
fn repeat(routers: &Mortal, mut session: impl FnMut(u64)) {
    let deaths = std::env::var("VBLK_DEATHS").map_or(500, |it| it.parse().unwrap());
    (0..).take_while(|number| *number < 2 || routers.deaths() < deaths).for_each(&mut session);
}

fn verify(client: impl Device, seed: u64) {
    let load = Load::start(client, seed, 24, 5 * MIB);
    load.advance(400);
    load.finish();
}

#[test]
fn libblkio_notices_no_kill() {
    let routers = Mortal::start(ForVmm::VhostUser);
    repeat(&routers, |seed| verify(Vhost::connect(&routers.path()).unwrap(), seed));
}

#[test]
fn a_vmm_that_starts_and_stops_its_queue_notices_no_kill() {
    let routers = Mortal::start(ForVmm::VhostUser);
    repeat(&routers, |session| {
        let socket = UnixStream::connect(routers.path()).unwrap();
        let (mut vmm, mut guest) = (negotiate(socket, 0), Guest::new(0));
        guest.keeps_a_record = session % 2 == 0;
        for round in 1..=8 {
            guest.attach(&mut vmm);
            assert!(round == 1 || guest.read(3, 512) == [round - 1; 512]);
            let statuses: Vec<_> = (0..4).map(|at| guest.send_write(at, &[round; 512])).collect();
            // What has been taken by now is answered first. The rest waits for the next start.
            let base = vmm.get_vring_base(0).unwrap();
            assert_eq!(base, u32::from(guest.used()));
            guest.attach(&mut vmm);
            guest.wait_for_all();
            assert!(statuses.into_iter().all(|at| guest.get(at, 1) == [0]));
        }
        let heads: Vec<_> = (0..guest.available).map(|index| guest.used_entry(index)[0]).collect();
        assert!((0..guest.available.into()).all(|head| heads.contains(&head)), "{heads:?}");
    });
}

#[test]
fn an_nvme_host_notices_no_kill() {
    let routers = Mortal::start(ForVmm::VfioUser);
    repeat(&routers, |seed| verify(NvmeDisk::connect(&routers.path(), seed % 2 == 0), seed));
}
