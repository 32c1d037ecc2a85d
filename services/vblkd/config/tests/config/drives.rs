//! `[nvme.NAME]`, and what sits on it.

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
    assert_eq!(kind(&remote(path)), Kind::Remote(vblk_config::Remote { path: path.into() }));
    refused(&remote("nbd://host/x"), 1, &["not supported by this release"]);
    refused(&remote("/scheme/disk.vblk/web"), 1, &["this stack"]);
    refused(&remote("/scheme/disk.live/"), 1, &["a disk scheme"]);
    refused(&(remote(path) + "remote.y.url = '/scheme/disk.live//0'"), 2, &["already"]);
}
