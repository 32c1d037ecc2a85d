//! A CPU without RDRAND, on which Redox's generator has no seed. It has no AES-NI either.

use std::fs;

use vblk_redox_guest::{MIB, noise};

use crate::disks;
use crate::lab::{Lab, WEB};
use crate::system::*;

const REASON: &str = "this CPU has no working RDRAND";

const LUKS: &str = r#"
file.a = { path = "a.img", size = "20M" }
crypt.secret = { on = "a", key_file = "web.key", pbkdf = "pbkdf2" }
disk.web.on = "secret"
"#;

const POOL_ON_A_MIRROR: &str = r#"
file = { a = { path = "a.img", size = "16M" }, b = { path = "b.img", size = "16M" } }
mirror.safe.on = ["a", "b"]
snap.pool = { on = "safe", volumes = { web = "2M" } }
disk.web.on = "pool/web"
"#;

fn no_key_and_no_header() {
    for (name, has_key) in [("no-key", false), ("given-key", true)] {
        let mut lab = Lab::new(name, LUKS);
        if has_key {
            fs::write(lab.path("web.key"), noise(1, 64)).unwrap();
        }
        lab.up_is_refused(&[r#"crypt "secret""#, REASON]);
        refused(&lab.vblk("format secret --yes"), REASON);
        assert_eq!(fs::exists(lab.path("web.key")).unwrap(), has_key);
        assert!(fs::read(lab.path("a.img")).unwrap() == vec![0; 20 * MIB]);
    }
    ok("no key is made, and no LUKS header even with a key that is given");
}

fn stores_without_keys() {
    let mut lab = Lab::new("no-secrets", POOL_ON_A_MIRROR);
    lab.up();
    fs::write(WEB, noise(2, 2 * MIB)).unwrap();
    assert!(fs::read(WEB).unwrap() == noise(2, 2 * MIB));
    lab.down();
    ok("a mirror and a pool are still made");
}

pub fn run_all() {
    fs::write("/test/new.key", noise(3, 64)).unwrap();
    refused("vblk crypt add-key fs-key --new-key-file /test/new.key", REASON);
    disks::check_files_and_snapshot();
    ok("a LUKS volume that exists opens and reads back, and takes no new passphrase");

    run("vblk down");
    no_key_and_no_header();
    stores_without_keys();
}
