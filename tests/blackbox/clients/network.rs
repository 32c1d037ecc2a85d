//! Clients over TCP: whose they may be on loopback, and when a silent one loses the disk.

use std::net::{Ipv4Addr, SocketAddr};
use std::thread;

use rustix::process::Uid;
use vblk_testkit::{Lab, Nbd, Stack, reserve_port, wait_until};

use crate::{OTHER_DISK, VBLK, small, started};

/// Whether a user who is neither root nor the stack's gets the disk's greeting.
fn admits_a_stranger(address: SocketAddr) -> bool {
    // On Linux each thread has a user of its own.
    let connect = move || {
        rustix::thread::set_thread_uid(Uid::from_raw(1234)).unwrap();
        Nbd::connect_tcp(Ipv4Addr::LOCALHOST, address, "").is_ok()
    };
    thread::spawn(connect).join().unwrap()
}

fn loopback_is_for_our_user_unless_the_disk_has_allow(stack: &Stack, address: SocketAddr) {
    assert!(!admits_a_stranger(address));
    stack.wait_for_log(&["NBD: refused a client: user 1234 is neither"]);
    Nbd::connect_tcp(Ipv4Addr::LOCALHOST, address, "").unwrap().read(0, 512).unwrap();
    stack.set("disk.web.allow = '127.0.0.1'");
    stack.run("reload").ok();
    assert!(admits_a_stranger(address));
}

/// Both the users and the addresses take root, so this runs in a guest, on its own loopback device.
#[test]
#[ignore = "needs QEMU and a guest kernel"]
fn a_stranger_is_refused_on_loopback_and_a_host_that_vanishes_loses_its_claim() {
    Lab::default().test(VBLK, || {
        let mut stack = small(&[OTHER_DISK, "disk.web.nbd = '127.0.0.1:10809'"]);
        stack.set("disk.other = { nbd = '192.0.2.1:10810', allow = '192.0.2.0/24' }");
        stack.tool("ip link set lo up").ok();
        (1..=3).for_each(|host| {
            drop(stack.tool(&format!("ip address add 192.0.2.{host}/32 dev lo")).ok())
        });
        stack.up();
        let server = "192.0.2.1:10810".parse().unwrap();
        let [mut vanishing, mut next] = [2, 3]
            .map(|host| Nbd::connect_tcp(Ipv4Addr::new(192, 0, 2, host), server, "").unwrap());
        vanishing.write(0, &[2; 512]).unwrap();
        stack.tool("ip address del 192.0.2.2/32 dev lo").ok();
        next.write(0, &[3; 512]).unwrap_err();

        loopback_is_for_our_user_unless_the_disk_has_allow(
            &stack,
            "127.0.0.1:10809".parse().unwrap(),
        );
        wait_until("the claim to expire", || {
            thread::sleep(std::time::Duration::from_secs(1));
            next.write(0, &[3; 512]).is_ok()
        });
    });
}

#[test]
#[ignore = "needs Ceph's client library"]
fn the_stacks_own_ceph_driver_is_refused_on_loopback() {
    let (stack, (address, _reserved)) = (small(&[]), reserve_port());
    stack.write(
        "ceph.conf",
        format!("[global]\nmon_host = v2:{address}\nauth_client_required = none\n"),
    );
    let url = format!("rbd://rbd/image?conf={}", stack.path("ceph.conf").display());
    stack.set(&format!("remote.far = {{ url = '{url}', timeout = 1 }}\ndisk.distant = {{ on = 'far', nbd = 'far.nbd' }}"));
    stack.set(&format!("disk.web.nvme_tcp = '{address}'"));
    started(stack).wait_for_log(&["refused a client: it is the stack's own Ceph driver"]);
}
