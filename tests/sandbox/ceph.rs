//! The wider sandbox of Ceph's client refuses what it does not allow, and the process lives on.

use std::fs::{self, File};
use std::io;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::thread;

use libtest_mimic::Trial;
use rustix::process::{Pid, test_kill_process};
use vblk_os::{process, sandbox};
use vblk_testkit::{assert_says, wait_for};

/// What the test has set up for the child to reach for.
#[derive(serde::Deserialize, serde::Serialize)]
struct Scene {
    dir: PathBuf,
    server: SocketAddr,
    parent: i32,
}

type Deed = fn(&Scene) -> io::Result<()>;

/// Each with whether it is allowed. All would succeed outside the sandbox.
const DEEDS: &[(&str, bool, Deed)] = &[
    ("read_its_config", true, |it| fs::read(it.dir.join("config")).map(drop)),
    ("connect_over_tcp", true, |it| TcpStream::connect(it.server).map(drop)),
    ("read_another_file", false, |it| fs::read(it.dir.join("key")).map(drop)),
    ("list_a_folder", false, |it| File::open(&it.dir).map(drop)),
    ("write_its_config", false, |it| fs::write(it.dir.join("config"), "")),
    ("make_a_file", false, |it| fs::write(it.dir.join("new"), "")),
    ("remove_a_file", false, |it| fs::remove_file(it.dir.join("config"))),
    ("reach_a_unix_socket", false, |it| UnixStream::connect(it.dir.join("socket")).map(drop)),
    ("listen", false, |_| TcpListener::bind("127.0.0.1:0").map(drop)),
    ("spawn_a_program", false, |_| Command::new("/bin/true").status().map(drop)),
    ("become_a_program", false, |_| Err(Command::new("/bin/true").exec())),
    ("signal_its_parent", false, |it| Ok(test_kill_process(Pid::from_raw(it.parent).unwrap())?)),
];

/// Leaves the deed to a new thread, as librbd would.
pub fn act() -> anyhow::Result<()> {
    let link = process::attach("ceph")?;
    let ((deed, scene), _) = link.receive::<(usize, Scene)>()?;
    // Naming the folder must not open up the files in it.
    sandbox::ceph::confine(&[scene.dir.join("config"), scene.dir.clone()])?;
    let result = thread::spawn(move || DEEDS[deed].2(&scene)).join().unwrap();
    log::info!("allowed: {} ({result:?})", result.is_ok());
    Ok(())
}

pub fn trials() -> impl Iterator<Item = Trial> {
    DEEDS.iter().enumerate().map(|(deed, &(name, allowed, _))| {
        let can = if allowed { "can" } else { "cannot" };
        crate::trial(format!("a_ceph_client_{can}_{name}"), move || {
            let dir = tempfile::tempdir().unwrap();
            for name in ["config", "key"] {
                fs::write(dir.path().join(name), name).unwrap();
            }
            let _socket = UnixListener::bind(dir.path().join("socket")).unwrap();
            let server = TcpListener::bind("127.0.0.1:0").unwrap();
            let scene = Scene {
                dir: dir.path().into(),
                server: server.local_addr().unwrap(),
                parent: std::process::id().cast_signed(),
            };
            let mut client = process::spawn(None, "ceph", "probe").unwrap();
            client.link.send(&(deed, scene), &[]).unwrap();
            wait_for("the child to end", || client.child.try_wait().unwrap());
            let log = io::read_to_string(&client.log).unwrap();
            assert_says(&log, &[&format!("allowed: {allowed}")]);
        })
    })
}
