//! `nbd` addresses and `allow`. Nothing here listens or connects.

use vblk_config::{Address, Disk};

use crate::*;

fn text(nbd: &str, more: &str) -> String {
    format!("[disk.x]\non = 'a'\nnbd = '{nbd}'\n{more}")
}

fn disk(nbd: &str, more: &str) -> Disk {
    let Kind::Disk(disk) = kind(&text(nbd, more)) else { panic!() };
    Disk::clone(&disk)
}

#[test]
fn loopback_needs_no_allow_and_admits_loopback() {
    for (nbd, address) in
        [("127.0.0.2:1", "127.0.0.2:1"), ("localhost:2", "127.0.0.1:2"), ("[::1]:3", "[::1]:3")]
    {
        let disk = disk(nbd, "");
        assert_eq!(disk.nbd, Some(Address::Tcp(address.parse().unwrap())));
        assert_eq!(format!("{:?}", disk.allow), "[127.0.0.0/8, ::1/128]");
    }
}

#[test]
fn any_other_address_needs_allow() {
    for nbd in ["0.0.0.0:10809", "[::]:10809", "192.0.2.1:10809"] {
        refused(&text(nbd, ""), 3, &["not a loopback address", "needs `allow`"]);
    }
    let disk = disk("0.0.0.0:10809", "allow = ['192.0.2.7/24', '198.51.100.1', 'fd00::/8']");
    assert_eq!(format!("{:?}", disk.allow), "[192.0.2.0/24, 198.51.100.1/32, fd00::/8]");
}

#[test]
fn allow_lists_ranges() {
    refused(&text("0.0.0.0:1", "allow = []"), 4, &["is empty"]);
    refused(&text("0.0.0.0:1", "allow = [\n'192.0.2.0/33']"), 5, &["not an IP address or a CIDR"]);
}

#[test]
fn mistyped_address_is_not_taken_for_a_socket_path() {
    for (nbd, why) in [
        ("10809", "no host"),
        (":10809", "no host"),
        ("127.0.0.1", "no port"),
        ("localhost", "no port"),
        ("[::1]", "no port"),
        ("localhost:0", "1 to 65535"),
        ("localhost:65536", "1 to 65535"),
        ("::1:10809", "brackets"),
        ("storage.invalid:10809", "host names are not resolved"),
        ("nbd://localhost:10809", "is a URI"),
    ] {
        refused(&text(nbd, ""), 3, &[why]);
    }
    assert!(matches!(disk("./a:1", "").nbd, Some(Address::Unix(path)) if path.ends_with("a:1")));
}

#[test]
fn two_disks_cannot_share_an_address() {
    let both = |a, b| text(a, &format!("allow = '::1'\n[disk.y]\non = 'b'\nnbd = '{b}'"));
    for first in ["127.0.0.1:9", "0.0.0.0:9", "[::]:9"] {
        refused(&both(first, "localhost:9"), 7, &["already the `nbd` of disk `x`", "3 | nbd"]);
    }
    accepted(&both("127.0.0.1:9", "127.0.0.1:10"));
    accepted(&both("0.0.0.0:9", "[::1]:9"));
}

#[test]
fn nvme_tcp_takes_only_an_address_and_needs_allow_like_nbd() {
    assert_eq!(
        disk("x.nbd", "nvme_tcp = 'localhost:4420'").nvme_tcp,
        "127.0.0.1:4420".parse().ok()
    );
    refused(&text("x.nbd", "nvme_tcp = '0.0.0.0:4420'"), 4, &["needs `allow`"]);
    refused(&text("x.nbd", "nvme_tcp = 'x.sock'"), 4, &["HOST:PORT"]);
    refused(&text("localhost:9", "nvme_tcp = '127.0.0.1:9'"), 3, &["already the `nvme_tcp`"]);
    refused(&text("x.nbd", "vfio_user = './x.nbd'"), 3, &["already the"]);
}

#[test]
fn a_uuid_is_read_in_the_usual_spellings() {
    for uuid in ["00000000-0000-0000-0000-0000000000Ab", "{00000000-0000-0000-0000-0000000000ab} "]
    {
        assert_eq!(disk("x.nbd", &format!("uuid = '{uuid}'")).uuid, Some(0xab));
    }
    for uuid in ["ab", "00000000-0000-0000-0000-000000000000"] {
        refused(&text("x.nbd", &format!("uuid = '{uuid}'")), 4, &["a UUID that is not all zeros"]);
    }
}
