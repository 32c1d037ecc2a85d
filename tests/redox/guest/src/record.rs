//! A store that the record knows is never made again, whatever has become of it.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use vblk_redox_guest::{MIB, noise};

use crate::lab::{Lab, WEB};
use crate::system::*;

const SIZE: usize = 20 * MIB;
const FILE: &str = "file.a = { path = 'a.img', size = '20M' }\n";

/// A name for each kind of store, and the nodes that it adds to [`FILE`].
const KINDS: [(&str, &str); 3] = [
    ("raw", "disk.web.on = 'a'"),
    ("pool", "snap.pool = { on = 'a', volumes = { web = '2M' } }\ndisk.web.on = 'pool/web'"),
    ("luks", "crypt.secret = { on = 'a', key_file = 'web.key' }\ndisk.web.on = 'secret'"),
];

fn start_and_fill(lab: &mut Lab) {
    lab.up();
    fs::write(WEB, noise(1, MIB)).unwrap();
}

fn start_and_check(lab: &mut Lab) {
    lab.up();
    assert!(fs::read(WEB).unwrap().starts_with(&noise(1, MIB)));
    lab.down();
}

/// Puts `len` zeros in the place of the store, and asserts that they are refused and left alone.
fn zeros_are_refused(lab: &mut Lab, len: usize, phrase: &str) {
    let image = lab.path("a.img");
    File::create(&image).unwrap().set_len(len as u64).unwrap();
    lab.up_is_refused(&[r#"file "a""#, phrase]);
    assert!(fs::read(&image).unwrap() == vec![0; len]);
}

fn files() {
    for (name, nodes) in KINDS {
        let mut lab = Lab::new(name, &[FILE, nodes].concat());
        let (image, away) = (lab.path("a.img"), lab.path("away.img"));
        start_and_fill(&mut lab);
        lab.down();

        fs::rename(&image, &away).unwrap();
        lab.up_is_refused(&[r#"file "a""#, "a.img does not exist"]);
        assert!(!fs::exists(&image).unwrap());
        zeros_are_refused(&mut lab, 0, "a.img is empty");
        zeros_are_refused(&mut lab, SIZE, "a.img is blank");

        fs::rename(&away, &image).unwrap();
        start_and_check(&mut lab);
    }
    ok("a raw file, a pool and LUKS are refused when missing, empty or blank, and open once back");
}

/// After a crash there is no checksum of a raw file, and RedoxFS gives a new file the inode
/// number of the one that was just deleted.
fn file_that_is_replaced_after_a_crash() {
    let mut lab = Lab::new("crash", &[FILE, "disk.web = { on = 'a', nbd = 'web.nbd' }"].concat());
    start_and_fill(&mut lab);
    lab.crash();
    refused(&lab.vblk("status --check"), "not running");
    start_and_check(&mut lab);
    ok("a stack whose supervisor was killed starts again, in the place of its old sockets");

    lab.up();
    lab.crash();
    fs::remove_file(lab.path("a.img")).unwrap();
    zeros_are_refused(&mut lab, SIZE, "a.img is blank");
    run(&lab.vblk("forget a"));
    start_and_fill(&mut lab);
    lab.down();
    ok("after a crash a raw file is told from a new one in its place, until `vblk forget`");
}

fn drive() {
    let config = "nvme.b.pci = '0000:00:05.0'\n\
                  snap.pool = { on = 'b/2', volumes = { web = '2M' } }\n\
                  disk.web.on = 'pool/web'";
    let (mut lab, namespace) = (Lab::new("drive", config), format!("{B}/2"));
    let overwrite = |bytes: &[u8]| {
        let drive = wait_for("the drive to be free", || open_to_write(&namespace).ok());
        drive.write_all_at(bytes, 0).unwrap();
    };
    run(&lab.vblk("format pool --yes"));
    start_and_fill(&mut lab);
    lab.down();

    let content = fs::read(&namespace).unwrap();
    let zeros = vec![0; content.len()];
    overwrite(&zeros);
    lab.up_is_refused(&[r#"snap "pool""#, "it held the pool"]);
    assert!(fs::read(&namespace).unwrap() == zeros);
    overwrite(&content);
    start_and_check(&mut lab);
    ok("a pool is not made again on a drive that has been erased");
}

pub fn run_all() {
    run("vblk down");
    files();
    drive();
    file_that_is_replaced_after_a_crash();
}
