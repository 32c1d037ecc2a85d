//! The stacks and the places that are compared, and vblk's side of them.

use std::fmt::Write;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use clap::ValueEnum;
use rustix::fs::{SeekFrom, seek};
use vblk_testkit::{MIB, Proc, Stack, Vhost, leg_size};

use crate::Args;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Layers {
    Plain,
    Crypt,
    Snap,
    Mirror,
    /// Crypt on snap on a mirror
    All,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Medium {
    /// Through the page cache, as by default
    Cached,
    /// With O_DIRECT
    Direct,
}

impl Layers {
    pub fn has(self, layer: Self) -> bool {
        self == layer || self == Self::All
    }

    pub fn name(self) -> &'static str {
        ["plain", "crypt", "snap", "mirror", "all three"][self as usize]
    }
}

impl Medium {
    pub fn name(self) -> &'static str {
        ["cached", "direct"][self as usize]
    }

    /// Reads the data of a side's cached files. Some hosts page out what has been idle for a while.
    pub fn warm_up(self, dir: &Path) {
        let files =
            ["a.img", "b.img", "c.img"].into_iter().filter_map(|it| File::open(dir.join(it)).ok());
        let mut buffer = vec![0; MIB];
        for file in files.filter(|_| self == Self::Cached) {
            let mut at = 0;
            while let Ok(start) = seek(&file, SeekFrom::Data(at)) {
                at = seek(&file, SeekFrom::Hole(start)).unwrap();
                for offset in (start..at).step_by(MIB) {
                    let len = MIB.min((at - offset).try_into().unwrap());
                    file.read_exact_at(&mut buffer[..len], offset).unwrap();
                }
            }
        }
    }
}

/// Starts vblk with one empty disk of `mib` mebibytes, on `web.vhost` and `web.nbd`.
pub fn start(args: &Args, layers: Layers, medium: Medium, mut mib: usize) -> Stack {
    let (direct, queues) = (medium == Medium::Direct, Vhost::QUEUES);
    let (mut config, mut node) = ("disk.web = { on = BELOW, ".to_owned(), "");
    writeln!(config, "vhost_user = 'web.vhost', nbd = 'web.nbd', queues = {queues} }}").unwrap();
    let mut add = |on: &str, line: String| config = config.replace("BELOW", on) + &line + "\n";
    if layers.has(Layers::Crypt) {
        add("'secret'", "crypt.secret = { on = BELOW, key_file = 'key', pbkdf = 'pbkdf2' }".into());
        mib += 16;
    }
    if layers.has(Layers::Snap) {
        add("'pool/web'", format!("snap.pool = {{ on = BELOW, volumes.web = '{mib}M' }}"));
        // Sparse, with room for many snapshots.
        mib *= 16;
    }
    let mut size = mib * MIB;
    if layers.has(Layers::Mirror) {
        add("'safe'", "mirror.safe.on = BELOW".into());
        size = leg_size(size);
        node = "b";
    }
    let file = |name| {
        format!("file.{name} = {{ path = '{name}.img', size = {size}, direct = {direct} }}\n")
    };
    match node {
        "" => add("'a'", file("a")),
        second => add("['a', 'b']", file("a") + &file(second)),
    }
    let mut stack = Stack::new_in(&args.dir, &args.vblk, &config);
    stack.up();
    stack
}

/// All of a stack's processes.
pub fn processes(stack: &mut Stack) -> Vec<Proc> {
    let status = stack.status();
    let nodes = status["nodes"].as_array().unwrap().iter().chain([&status["router"]]);
    let pids = nodes.filter_map(|node| node["pid"].as_u64()?.try_into().ok());
    let mut all: Vec<_> = pids.chain([stack.supervisor().pid()]).map(Proc).collect();
    all.sort();
    all.dedup();
    all
}
