//! `[nvme.NAME]`, and what sits on it.

use vblk_config::{Place, Target};

use vblk_config::{Kind, Nvme};

use crate::{accepted, kind, refused};

/// A drive, with a disk on each of these from line 2 on.
fn disks(on: &[&str]) -> String {
    let disk = |(index, on)| format!("disk.d{index} = {{ on = '{on}', nbd = '{index}.nbd' }}\n");
    format!("nvme.x.pci = '01:00.0'\n{}", on.iter().enumerate().map(disk).collect::<String>())
}

#[test]
fn address_is_taken_as_lspci_and_sysfs_spell_it() {
    for (text, pci) in [("0A:1f.7", "0000:0a:1f.7"), ("10000:e1:00.0", "10000:e1:00.0")] {
        assert_eq!(kind(&format!("nvme.x.pci = '{text}'")), Kind::Nvme(Nvme { pci: pci.into() }));
    }
    for text in ["/dev/nvme0", "01:00", "01:20.0", "01:00.8", "+1:00.0", "../../x:0.0", ""] {
        refused(&format!("nvme.x.pci = '{text}'"), 1, &["not a PCI address", "vblk nvme list"]);
    }
    refused("nvme.x.pci = '1:0.0'\nnvme.y.pci = '0000:01:00.0'", 2, &["already", "x/2"]);
}

#[test]
fn namespaces_and_partitions_have_one_spelling() {
    let config = accepted(&disks(&["x/4294967294", "x/1p2", "x/1p20", "x/11"]));
    assert_eq!(config.nodes[0].exports, ["11", "1p2", "1p20", "4294967294"]);
    for on in ["x", "x/0", "x/01", "x/1p", "x/1p0", "x/n1", "x/1p2p3", "x/4294967295", "x/1@a"] {
        refused(&disks(&[on]), 2, &["x/1p2"]);
    }
}

#[test]
fn namespace_and_its_partition_cannot_both_be_written() {
    for on in [["x/1", "x/1p2"], ["x/1p2", "x/1"], ["x/1p2", "x/1p2"]] {
        refused(&disks(&on), 3, &["both write to `x/1p2`"]);
    }
    accepted(&disks(&["x/1", "x/1p2"]).replace("'0.nbd'", "'0.nbd', read_only = true"));
}

#[test]
fn remote_is_another_drivers_disk_scheme() {
    let remote = |url: &str| format!("remote.x.url = '{url}'\n");
    let path = "/scheme/disk.live/0";
    assert_eq!(target(path), Target::Scheme(path.into()));
    refused(&remote("/scheme/disk.vblk/web"), 1, &["this stack"]);
    refused(&remote("/scheme/disk.live/"), 1, &["a disk scheme"]);
    refused(&(remote(path) + "remote.y.url = '/scheme/disk.live//0'"), 2, &["already"]);
}

fn target(url: &str) -> Target {
    let Kind::Remote(remote) = kind(&format!("remote.x.url = '{url}'")) else { panic!() };
    remote.target
}

#[test]
fn urls_of_servers_have_the_usual_defaults_and_escapes() {
    let tcp = |host: &str, port| Place::Tcp(host.into(), port);
    assert_eq!(
        target("NBD://Store"),
        Target::Nbd { place: tcp("store", 10809), export: "".into() }
    );
    assert_eq!(
        target("nbd://[::1]:9//a%20b/é"),
        Target::Nbd { place: tcp("::1", 9), export: "/a b/é".into() }
    );
    assert_eq!(
        target("nbd+unix:///x?socket=/a b%26"),
        Target::Nbd { place: Place::Unix("/a b&".into()), export: "x".into() }
    );
    assert!(
        matches!(target("nbd+unix://?socket=s"), Target::Nbd { place: Place::Unix(path), .. } if path.is_absolute())
    );
    let (subsystem, host) = ("nqn.2014-08.org.x:uuid:1/2".into(), Some("me".into()));
    assert_eq!(
        target("nvme+tcp://[fd00::1]/nqn.2014-08.org.x:uuid:1/2/7?digests=off&hostnqn=me"),
        Target::NvmeTcp {
            place: tcp("fd00::1", 4420),
            subsystem,
            namespace: 7,
            host,
            digests: false
        }
    );
    assert!(
        matches!(target("rbd://p/n/i?id=me"), Target::Rbd { pool, namespace, image, id: Some(id), .. } if [&pool, &namespace, &image, &id] == ["p", "n", "i", "me"])
    );
}

#[test]
fn a_url_that_cannot_work_is_refused_with_the_reason() {
    for (url, why) in [
        ("host:10809", "neither a URL"),
        ("nbd:///x", "no host"),
        ("nbd://h:0", "1 to 65535"),
        ("nbd://::1/x", "brackets"),
        ("nbds://h/x", "TLS"),
        ("nbd+unix:///x", "socket=PATH"),
        ("nbd://h/x?sockt=1", "unknown option"),
        ("nbd://h/%ff", "export"),
        ("nvme+tcp://h/nqn", "NSID"),
        ("nvme+tcp://h/nqn/0", "NSID"),
        ("nvme+tcp://h//1", "NQN"),
        ("rbd://pool", "POOL/IMAGE"),
        ("iscsi://h/x", "does not know"),
    ] {
        refused(&format!("remote.x.url = '{url}'"), 1, &[why]);
    }
    refused("remote.x.url = 'nbd://h'\nremote.y.url = 'nbd://H:10809/'", 2, &["already"]);
    refused("remote.x = { url = 'nbd://h', timeout = 0 }", 1, &["1 to 3600 seconds"]);
}
