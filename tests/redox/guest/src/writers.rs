//! One writer for each disk, and one stack for each file.

use std::fs;
use std::io::{ErrorKind, Read, Write};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::thread;
use std::time::Duration;

use rustix::process::Signal;
use vblk_os::file;
use vblk_redox_guest::{MIB, noise};
use vblk_vdisk::Client;

use crate::lab::{Lab, WEB, signal};
use crate::system::*;

const CONFIG: &str = r#"
file.a = { path = "a.img", size = "4M" }
disk.web = { on = "a", nbd = "web.nbd" }
"#;

/// Another process that writes to the disk, and what it says when it cannot open that.
const MKFS: &str = "redoxfs-mkfs /scheme/disk.vblk/web";
const MKFS_REFUSAL: &str = "failed to open";

const NBD_EPERM: u32 = 1;

struct Nbd(UnixStream);

impl Nbd {
    /// The fixed newstyle handshake, without its padding, ended by `NBD_OPT_EXPORT_NAME`.
    fn connect(lab: &Lab) -> Self {
        let mut socket = UnixStream::connect(lab.path("web.nbd")).unwrap();
        socket.read_exact(&mut [0; 18]).unwrap();
        socket.write_all(b"\0\0\0\x03IHAVEOPT\0\0\0\x01\0\0\0\x03web").unwrap();
        socket.read_exact(&mut [0; 10]).unwrap();
        Self(socket)
    }

    /// Fills the first sector, and returns the reply's error number.
    fn write(&mut self, byte: u8) -> u32 {
        let (magic, command, cookie, offset) = (0x2560_9513_u32, 1_u32, 0_u64, 0_u64);
        let request: [&[u8]; 6] = [
            &magic.to_be_bytes(),
            &command.to_be_bytes(),
            &cookie.to_be_bytes(),
            &offset.to_be_bytes(),
            &512_u32.to_be_bytes(),
            &[byte; 512],
        ];
        self.0.write_all(&request.concat()).unwrap();
        let mut reply = [0; 16];
        self.0.read_exact(&mut reply).unwrap();
        u32::from_be_bytes(reply[4..8].try_into().unwrap())
    }
}

fn second_writer(lab: &Lab) {
    let disk = open_to_write(WEB).unwrap();
    disk.write_all_at(&noise(1, 4 * MIB), 0).unwrap();
    refused(MKFS, MKFS_REFUSAL);
    let mut nbd = Nbd::connect(lab);
    assert_eq!(nbd.write(2), NBD_EPERM);
    let holder = format!("written by process {} over a scheme", std::process::id());
    assert!(show(&lab.vblk("status")).contains(&holder));
    assert!(fs::read(WEB).unwrap() == noise(1, 4 * MIB));
    drop(disk);

    wait_for("NBD to get the disk", || (nbd.write(3) == 0).then_some(()));
    assert_eq!(open_to_write(WEB).unwrap_err().raw_os_error(), Some(NO_LOCK));
    assert!(fs::read(WEB).unwrap().starts_with(&[3; 512]));
    drop(nbd);

    let ring = wait_for("a ring to get the disk", || Client::open(WEB.as_ref()).ok());
    refused(MKFS, MKFS_REFUSAL);
    drop(ring);
    wait_for("another process to get the disk", || attempt(MKFS).0.then_some(()));
    ok("a writer by scheme, NBD or ring keeps a second one out, until it closes the disk");
}

fn eviction(lab: &Lab) {
    let disk = open_to_write(WEB).unwrap();
    show(&lab.vblk("disk evict web"));
    assert!(disk.write_all_at(&[4; 512], 0).is_err());
    run(MKFS);
    drop(disk);
    assert_eq!(open_to_write(WEB).unwrap_err().raw_os_error(), Some(NO_LOCK));
    ok("an evicted writer can neither write nor come back, and another gets the disk");
}

/// The supervisor is stopped meanwhile, so that no new router can take the file's lock.
fn death_of_the_router(lab: &mut Lab) {
    assert!(Command::new("redoxfs").args([WEB, "web"]).status().unwrap().success());
    wait_for("the supervisor to know the writer", || {
        run(&lab.vblk("status")).contains("written by").then_some(())
    });
    let image = lab.path("a.img");
    let lock = || file::open(&mut file::pin(image.as_ref()).unwrap(), true).map(drop);
    let router = lab.status()["router"]["pid"].as_u64().unwrap();
    signal(lab.supervisor_pid(), Signal::STOP);
    signal(router, Signal::KILL);
    thread::sleep(Duration::from_secs(1));
    assert_eq!(lock().unwrap_err().kind(), ErrorKind::WouldBlock);
    signal(lab.supervisor_pid(), Signal::CONT);
    wait_for("the disk to be back", || fs::read(WEB).ok());
    assert_ne!(lab.status()["router"]["pid"], router);
    assert_eq!(lock().unwrap_err().kind(), ErrorKind::WouldBlock);

    refused(MKFS, MKFS_REFUSAL);
    fs::write("/scheme/web/note", "kept").unwrap();
    run(&lab.vblk("disk evict web"));
    run(&lab.vblk("restart router"));
    assert!(fs::write("/scheme/web/note", "lost").is_err());
    run(MKFS);
    ok("a writer keeps its disk from one router to the next, and so does an eviction");

    lab.down();
    lock().unwrap();
    ok("a file stays locked from one router to the next, and is free once the stack is down");
}

pub fn run_all() {
    run("vblk down");
    let mut lab = Lab::new("writers", CONFIG);
    lab.up();
    second_writer(&lab);
    eviction(&lab);
    death_of_the_router(&mut lab);
}
