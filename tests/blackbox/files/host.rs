//! File systems and loop devices of a test's own. They need root.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::thread::{UnshareFlags, unshare_unsafe};
use tempfile::TempDir;
use vblk_testkit::{KIB, MIB, tool};

/// A mounted file system that only this thread and its children see.
pub struct Mount(TempDir);

impl Mount {
    /// `kind` is `tmpfs`, `ramfs`, or one that `mkfs` makes.
    #[allow(unsafe_code)]
    pub fn new(kind: &str, size: usize) -> Self {
        // SAFETY: the table of handles stays shared.
        unsafe { unshare_unsafe(UnshareFlags::NEWNS) }.expect("this test needs root");
        let this = Self(TempDir::with_prefix("vblk-mount-").unwrap());
        let run = |line: &str| tool(this.0.path(), line).ok();
        run("mount --make-rprivate /");
        fs::create_dir(this.path("")).unwrap();
        if let "tmpfs" | "ramfs" = kind {
            run(&format!("mount -t {kind} -o size={size} none mounted"));
        } else {
            File::create(this.0.path().join("image")).unwrap().set_len(size as u64).unwrap();
            let options = if kind == "ext4" { "-b 4096" } else { "" };
            run(&format!("mkfs.{kind} -q {options} image"));
            run("mount -o loop image mounted");
        }
        this
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join("mounted").join(name)
    }

    /// Takes all the space that is left, as another program would.
    pub fn fill_up(&self) {
        let mut file = File::options().append(true).create(true).open(self.path("junk")).unwrap();
        // Writing data back frees what ext4 had set aside for that.
        for len in [MIB, 4 * KIB, 4 * KIB] {
            let error =
                std::iter::repeat_with(|| file.write_all(&vec![1; len])).find_map(Result::err);
            assert_eq!(error.unwrap().kind(), ErrorKind::StorageFull);
            rustix::fs::syncfs(&file).unwrap();
        }
    }

    pub fn make_room(&self) {
        fs::remove_file(self.path("junk")).unwrap();
    }

    /// Holds up every write to it, until the result is dropped.
    pub fn freeze(&self) -> Frozen<'_> {
        tool(self.0.path(), "fsfreeze --freeze mounted").ok();
        Frozen(self)
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        let _ = tool(self.0.path(), "umount --lazy mounted").run();
    }
}

pub struct Frozen<'a>(&'a Mount);

impl Drop for Frozen<'_> {
    fn drop(&mut self) {
        let _ = tool(self.0.0.path(), "fsfreeze --unfreeze mounted").run();
    }
}

/// A block device on a new sparse file.
pub struct Loop(pub String);

impl Loop {
    pub fn new(file: &Path, size: usize) -> Self {
        File::create(file).unwrap().set_len(size as u64).unwrap();
        Self(tool("/".as_ref(), "losetup --find --show").arg(file).ok().trim().into())
    }

    /// A field of the kernel's statistics, which `Documentation/block/stat.rst` lists.
    fn statistic(&self, field: usize) -> usize {
        let path = format!("/sys/block/{}/stat", self.0.trim_start_matches("/dev/"));
        fs::read_to_string(path).unwrap().split_whitespace().nth(field).unwrap().parse().unwrap()
    }

    pub fn requests_in_flight(&self) -> usize {
        self.statistic(8)
    }

    pub fn bytes_discarded(&self) -> usize {
        self.statistic(13) * 512
    }
}

impl Drop for Loop {
    fn drop(&mut self) {
        let _ = tool("/".as_ref(), "losetup --detach").arg(&self.0).run();
    }
}

/// How much space a file takes.
pub fn allocated(file: &Path) -> usize {
    usize::try_from(file.metadata().unwrap().blocks()).unwrap() * 512
}
