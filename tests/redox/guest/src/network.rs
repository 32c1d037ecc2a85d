//! A disk on an NBD server outside the machine, under a user's function.

use std::fs;
use std::sync::Arc;
use std::time::Instant;

use vblk_redox_guest::{MIB, NBD_SERVER, noise};

use crate::load::{Load, advance};
use crate::system::*;

const CLUSTER: usize = 64 << 10;
const CLUSTERS: usize = 64;

fn configure(disk: &str) {
    fs::write("/etc/vblk.toml", format!("remote.net.url = 'nbd://{NBD_SERVER}'\n{disk}")).unwrap();
}

pub fn run_all() {
    let before = fs::read("/etc/vblk.toml").unwrap();
    run("vblk down");
    configure(&format!(
        "function.map = {{ on = 'net', exec = '/test/scatter', args = ['{CLUSTERS}'] }}\ndisk.mapped.on = 'map'"
    ));
    up();
    let (stored, shown) = (noise(10, 4 * MIB), fs::read("/scheme/vdisk/mapped").unwrap());
    let place = |cluster: usize| cluster * 40_503 % CLUSTERS * CLUSTER;
    assert!(
        shown
            == (0..CLUSTERS)
                .flat_map(|it| &stored[place(it)..][..CLUSTER])
                .copied()
                .collect::<Vec<_>>()
    );
    show("vblk status");
    let disk = Arc::new(open_to_write("/scheme/vdisk/mapped").unwrap());
    let loads = [Load::plain(&disk, 0)];
    for name in ["map", "net", "router"] {
        advance(&loads);
        kill(MAIN, name);
    }
    advance(&loads);
    drop((loads.map(Load::finish), disk));
    ok("a user's function serves a network disk, and both are restarted under load");

    configure("disk.whole.on = 'net'");
    show("vblk reload");
    // Redox's TCP loses a packet of every large burst, and waits a second for it.
    let start = Instant::now();
    fs::write("/scheme/vdisk/whole", noise(11, MIB)).unwrap();
    ok(&format!("a network disk takes 1 MiB in {:.1?}", start.elapsed()));
    fs::write("/etc/vblk.toml", before).unwrap();
}
