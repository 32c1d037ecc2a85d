//! A real Ceph cluster of one monitor and one OSD, on loopback, with its objects in memory.

use std::fs;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use crate::{Process, Signal, Tool, reserve_port, tool};

/// Names the cluster, and its OSD too.
const UUID: &str = "7a1c0f4e-3b52-4c7d-9e60-5d1f2a8b9c01";

/// It has the pool `rbd`, and the user `vblk`, who has just the rights that Ceph advises for RBD.
pub struct Ceph {
    // Before `dir`, so that they end before their files go.
    osd: Process,
    _monitor: Process,
    _port: OwnedFd,
    dir: TempDir,
}

impl Ceph {
    pub fn start() -> Self {
        let dir = TempDir::with_prefix("vblk-ceph-").unwrap();
        let (address, port) = reserve_port();
        let at = dir.path().display();
        let config = format!(
            "[global]
             fsid = {UUID}
             mon host = v2:{address}
             keyring = {at}/keyring
             run dir = {at}
             crash dir = {at}
             admin socket =
             log file =
             mon cluster log file = {at}/cluster.log
             ms bind msgr1 = false
             osd pool default size = 1
             osd pool default pg autoscale mode = off
             osd crush chooseleaf type = 0
             # A lone OSD that is stopped for longer than its read lease never serves again.
             osd pool default read lease ratio = 100

             [mon]
             mon data = {at}/mon
             mon data avail crit = 0
             paxos propose interval = 0.01
             paxos min wait = 0.01

             [osd]
             osd data = {at}/osd
             osd objectstore = memstore
             public addr = 127.0.0.1
             cluster addr = 127.0.0.1
             ms bind port min = 20000
             ms bind port max = 21000

             [client.vblk]
             keyring = {at}/vblk.keyring
             "
        );
        // Ceph takes no indented section.
        let config = config.lines().map(str::trim).collect::<Vec<_>>().join("\n");
        let user = Self::keyring("client.vblk", "profile rbd", "profile rbd");
        let all = Self::keyring("mon.", "allow *", "allow *")
            + &Self::keyring("client.admin", "allow *", "allow *")
            + &Self::keyring("osd.0", "profile osd", "allow *")
            + &user;
        for (name, text) in [("ceph.conf", config), ("vblk.keyring", user), ("keyring", all)] {
            fs::write(dir.path().join(name), text).unwrap();
        }
        for name in ["mon", "osd"] {
            fs::create_dir(dir.path().join(name)).unwrap();
        }

        let run = |line: &str| command(dir.path(), line);
        let store = run(&format!("ceph-osd -i 0 --mkfs --no-mon-config --osd-uuid {UUID}")).spawn();
        run("ceph-mon -i a --mkfs").ok();
        let monitor = run("ceph-mon -i a -f").spawn();
        run(&format!("ceph osd create {UUID}")).ok();
        store.wait().ok();
        let osd = run("ceph-osd -i 0 -f").spawn();
        run("ceph osd pool create rbd 1").ok();
        // This writes to the pool, and so waits for the OSD.
        run("rbd pool init rbd").ok();
        Self { osd, _monitor: monitor, _port: port, dir }
    }

    /// The text of a keyring with a new key for `name`, and these rights.
    pub fn keyring(name: &str, monitor: &str, osd: &str) -> String {
        // Base64 of a header that says AES, no date and 16 bytes, and of those bytes.
        let secret: String = (0..21).map(|_| fastrand::alphanumeric()).collect();
        let key = format!("AQAAAAAAAAAAABAA{secret}A==");
        format!("[{name}]\nkey = {key}\ncaps mon = \"{monitor}\"\ncaps osd = \"{osd}\"\n")
    }

    /// A file in its folder, such as `ceph.conf` or `vblk.keyring`.
    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    /// `rbd` or `ceph` as the administrator, in the cluster's folder.
    #[track_caller]
    pub fn tool(&self, line: &str) -> Tool {
        command(self.dir.path(), line)
    }

    /// How vblk names an image of the pool, whether or not it exists.
    pub fn url(&self, image: &str) -> String {
        format!("rbd://rbd/{image}?conf={}&id=vblk", self.path("ceph.conf").display())
    }

    /// All of an image, as `rbd export` gives it.
    #[track_caller]
    pub fn export(&self, image: &str) -> Vec<u8> {
        let file = self.path("export");
        self.tool(&format!("rbd export --no-progress rbd/{image}")).arg(&file).ok();
        let bytes = fs::read(&file).unwrap();
        fs::remove_file(file).unwrap();
        bytes
    }

    /// Runs `action` while the OSD is stopped, as by a hang or a cut cable.
    #[track_caller]
    pub fn while_stopped<T>(&mut self, action: impl FnOnce() -> T) -> T {
        self.osd.signal(Signal::STOP);
        let result = action();
        self.osd.signal(Signal::CONT);
        result
    }
}

#[track_caller]
fn command(dir: &Path, line: &str) -> Tool {
    tool(dir, line).arg("-c").arg(dir.join("ceph.conf"))
}
