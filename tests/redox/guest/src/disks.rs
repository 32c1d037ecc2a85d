//! The schemes, RedoxFS on the full stack, and what is left of it after a power cut or Linux.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::process::Command;

use vblk_redox_guest::{MIB, SNAPSHOT, STACK, noise};
use vblk_vdisk::Client;

use crate::sandbox;
use crate::system::*;

const ON_DRIVES: &str = r#"
nvme = { a.pci = "0000:00:04.0", b.pci = "0000:00:05.0" }
mirror.safe.on = ["a/1", "b/1"]
disk.part = { on = "a/2p3" }
"#;

fn configure(more: &str) {
    let remote = format!("remote.c.url = '{STOCK}/2'\ndisk.other.on = 'c'");
    fs::write("/etc/vblk.toml", [ON_DRIVES, &remote, STACK, more].concat()).unwrap();
}

fn files() -> impl Iterator<Item = (String, Vec<u8>)> {
    (0..12).map(|seed| (format!("/scheme/test/{seed}"), noise(seed, 77 << seed)))
}

pub fn mount() {
    assert!(
        Command::new("redoxfs").args(["/scheme/disk.vblk/fs", "test"]).status().unwrap().success()
    );
}

fn follow_the_manual() {
    let example = include_str!("../../../../docs/redox.md").split_once("redox-mount").unwrap().1;
    for line in example.lines().skip(1).take_while(|line| *line != "```") {
        let mut words = line.split_whitespace().take_while(|word| *word != "#");
        let status = Command::new(words.next().unwrap()).args(words).status().unwrap();
        assert!(status.success(), "{line}");
    }
    fs::write("/scheme/data/note", "kept").unwrap();
    assert_eq!(list("/scheme/data"), ["note"]);
}

fn the_default_stack() {
    assert_eq!([list("/scheme/vdisk"), list("/scheme/disk.vblk")], [["guest"]; 2]);
    let disk = open_to_write("/scheme/vdisk/guest").unwrap();
    assert_eq!(
        (disk.metadata().unwrap().len(), disk.metadata().unwrap().blksize()),
        (32 << 20, 512)
    );
    disk.write_all_at(&noise(1, MIB), 176).unwrap();
    for path in ["/scheme/vdisk/guest", "/scheme/disk.vblk/guest"] {
        assert_eq!(open_to_write(path).unwrap_err().raw_os_error(), Some(NO_LOCK));
        assert!(
            fs::read(path).unwrap()[175..][..MIB + 2] == [&[0], &noise(1, MIB)[..], &[0]].concat()
        );
        assert!(fs::File::open(path).unwrap().write_at(&[1], 0).is_err());
    }
    assert_eq!(open_to_write("/scheme/vdisk/other").unwrap_err().kind(), ErrorKind::NotFound);
    drop(disk);
    assert_eq!(Client::open("/scheme/vdisk/guest".as_ref()).unwrap().geometry().size, 32 << 20);
    refused("vblk up", "in use");
    show("vblk status --check");
    follow_the_manual();
    run("vblk down");
    ok("init starts the default stack; a vdisk takes any byte range, and has one writer");
}

fn the_drives() {
    // The host has made partitions 2 and 3, and written to the second.
    assert_eq!(list(A), ["1", "2", "2p0", "2p1", "3", "4"]);
    assert!(fs::read(format!("{A}/2p1")).unwrap() == noise(2, 2 * MIB));
    let partition = open_to_write(&format!("{A}/2p0")).unwrap();
    assert_eq!(open_to_write(&format!("{A}/2")).unwrap_err().raw_os_error(), Some(NO_LOCK));
    assert_eq!(partition.write_at(&[1; 1024], MIB as u64 - 512).unwrap(), 512);
    partition.sync_all().unwrap();
    assert_eq!(show("vblk nvme list").matches(" vblk ").count(), 3);
    assert!(show("vblk nvme identify a").contains("a/2p3"));
    assert!(run("vblk nvme health b").contains("temperature"));
    assert_eq!(
        open_to_write(&format!("{BOOT_DRIVE}/1p2")).unwrap_err().raw_os_error(),
        Some(NO_LOCK)
    );
    ok("pcid-spawner starts nvmed, which serves namespaces, partitions and the root");
}

pub fn make() {
    the_default_stack();
    configure("");
    the_drives();
    up();
    show("vblk status --check");
    assert!(fs::read("/scheme/vdisk/plain").unwrap() == noise(9, 8 * MIB));
    ok("a stack that was formatted on Linux opens, and has what Linux wrote");
    assert!(fs::read("/scheme/vdisk/part").unwrap() == noise(2, 2 * MIB));
    assert_eq!(open_to_write(&format!("{A}/1")).unwrap_err().raw_os_error(), Some(NO_LOCK));
    fs::write("/scheme/vdisk/other", noise(3, MIB + 7)).unwrap();
    assert!(fs::read("/scheme/disk.vblk/other").unwrap().starts_with(&noise(3, MIB + 7)));
    ok("a disk of Redox's own nvmed is a backend");
    sandbox::check();

    show("redoxfs-mkfs /scheme/disk.vblk/fs");
    mount();
    files().take(6).for_each(|(path, data)| fs::write(path, data).unwrap());
    run("vblk snap create pool/fs@then");
    fs::write("/test/then", checksum("/scheme/vdisk/fs").to_string()).unwrap();
    files().skip(6).for_each(|(path, data)| fs::write(path, data).unwrap());
    show("vblk snap list");
    configure(SNAPSHOT);
    ok("RedoxFS is made and mounted on nvmed, mirror, snap and crypt");
}

pub fn check_files_and_snapshot() {
    let then = checksum("/scheme/vdisk/then");
    assert_eq!(then.to_string(), fs::read_to_string("/test/then").unwrap());
    assert_ne!(then, checksum("/scheme/vdisk/fs"));
    assert_eq!(
        open_to_write("/scheme/vdisk/then").unwrap_err().kind(),
        ErrorKind::ReadOnlyFilesystem
    );
    mount();
    files().for_each(|(path, data)| assert!(fs::read(&path).unwrap() == data, "{path}"));
}

pub fn after_a_reboot() {
    check_files_and_snapshot();
    ok("the files and the snapshot survive a power cut");
    fs::write("/scheme/vdisk/plain", noise(4, 8 * MIB)).unwrap();
    for disk in ["fs", "then", "plain"] {
        println!("checksum {disk} {}", checksum(&format!("/scheme/vdisk/{disk}")));
    }
}

pub fn after_linux() {
    check_files_and_snapshot();
    assert!(fs::read("/scheme/vdisk/plain").unwrap() == noise(5, 8 * MIB));
    assert!(run("vblk snap list").contains("pool/plain@linux"));
    ok("Redox reads what Linux wrote, and lists its snapshot");
}
