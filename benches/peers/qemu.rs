//! qemu-storage-daemon with the same layers in the same order: LUKS (AES-256-XTS, 512-byte
//! sectors) on qcow2 on a two-way quorum of files.

use std::fmt::Write;
use std::fs;

use tempfile::TempDir;
use vblk_testkit::bench::Cell;
use vblk_testkit::{Process, Signal, Vhost, tool, wait_until};

use crate::Args;
use crate::layers::{Layers, Medium};

const SECRET: &str = "--object secret,id=key,data=benchmark";

/// The settings whose best value depends on the load and the machine.
#[derive(Clone, Copy, PartialEq)]
pub struct Tuning {
    pub name: &'static str,
    aio: &'static str,
    /// The most threads that `aio=threads` may use.
    pool: usize,
}

impl Tuning {
    /// Under io_uring, qemu-storage-daemon 11.1 drops its client after a kick that it cannot read.
    /// With several queues and a quorum, it can do so in round after round.
    pub fn can_run(self, cell: Cell) -> bool {
        self.aio != "io_uring" || cell.queues == 1
    }
}

const IO_URING: Tuning = Tuning { name: "io_uring", aio: "io_uring", pool: 64 };
/// On few cores, the thread pool can do best if it is kept small.
const FOR_CACHED: &[Tuning] = &[
    IO_URING,
    Tuning { name: "64 threads", aio: "threads", pool: 64 },
    Tuning { name: "1 thread", aio: "threads", pool: 1 },
];
const FOR_DIRECT: &[Tuning] = &[IO_URING, Tuning { name: "native AIO", aio: "native", pool: 64 }];

/// The images of one disk, and the daemon if it runs.
pub struct Qemu {
    daemon: Option<(Tuning, Process)>,
    pub dir: TempDir,
    layers: Layers,
    pub medium: Medium,
    /// Serve `disk.nbd`, and not `disk.vhost`.
    pub nbd: bool,
    /// Its iothread polls before it sleeps, for longer than the client takes to wake.
    pub polls: bool,
}

impl Qemu {
    /// Unless it is `thin`, a qcow2 image is laid out in order and never has to grow. A thin one
    /// has subclusters, so that a first write need not fill its cluster.
    pub fn create(args: &Args, layers: Layers, medium: Medium, mib: usize, thin: bool) -> Self {
        let dir = TempDir::with_prefix_in("vblk-peer-", &args.dir).unwrap();
        let run = |line: &str| tool(dir.path(), line).ok();
        let luks =
            "key-secret=key,cipher-alg=aes-256,cipher-mode=xts,ivgen-alg=plain64,iter-time=10";
        if layers.has(Layers::Crypt) {
            run(&format!("qemu-img create {SECRET} -f luks -o {luks} raw.img {mib}M"));
        } else {
            run(&format!("qemu-img create -f raw raw.img {mib}M"));
        }
        if layers.has(Layers::Snap) {
            let how = if thin { "extended_l2=on" } else { "preallocation=metadata" };
            run(&format!("qemu-img convert -f raw -O qcow2 -o {how} raw.img a.img"));
        } else {
            run("mv raw.img a.img");
        }
        if layers.has(Layers::Mirror) {
            run("cp a.img b.img");
        }
        Self { daemon: None, dir, layers, medium, nbd: false, polls: true }
    }

    /// Those that make sense on its medium, and that this host allows.
    pub fn tunings(&mut self) -> Vec<Tuning> {
        let mut tunings =
            if self.medium == Medium::Direct { FOR_DIRECT } else { FOR_CACHED }.to_vec();
        tunings.retain(|&it| {
            self.start(it).inspect_err(|why| eprintln!("{} cannot run: {why}", it.name)).is_ok()
        });
        tunings
    }

    pub fn runs_with(&self, tuning: Tuning) -> bool {
        self.daemon.as_ref().is_some_and(|it| it.0 == tuning)
    }

    /// Returns its process id.
    pub fn start(&mut self, tuning: Tuning) -> Result<u32, String> {
        self.stop();
        let (Tuning { aio, pool, .. }, dir) = (tuning, self.dir.path());
        let direct = if self.medium == Medium::Direct { "on" } else { "off" };
        let poll = if self.polls { 1_000_000 } else { 0 };
        let mut line = format!(
            "qemu-storage-daemon --pidfile pid {SECRET}
             --object iothread,id=io,poll-max-ns={poll},thread-pool-max={pool}"
        );
        let mut top = "";
        let mut add = |name, options: &str| {
            write!(line, " --blockdev {},node-name={name}", options.replace("BELOW", top)).unwrap();
            top = name;
        };
        add("a", &format!("file,filename=a.img,aio={aio},cache.direct={direct}"));
        if self.layers.has(Layers::Mirror) {
            add("b", &format!("file,filename=b.img,aio={aio},cache.direct={direct}"));
            // Reads go to one leg, as in vblk; the default would read both and vote.
            add("mirror", "quorum,children.0=a,children.1=b,vote-threshold=1,read-pattern=fifo");
        }
        if self.layers.has(Layers::Snap) {
            // The cache holds the whole map, and no write pays for a check against metadata.
            add("snap", "qcow2,file=BELOW,l2-cache-size=67108864,overlap-check=none");
        }
        if self.layers.has(Layers::Crypt) {
            add("crypt", "luks,file=BELOW,key-secret=key");
        }
        let common = format!("id=disk,node-name={top},writable=on,iothread=io,fixed-iothread=on");
        let export = match self.nbd {
            true => format!(
                "--nbd-server addr.type=unix,addr.path=disk.nbd --export nbd,{common},name="
            ),
            false => format!(
                "--export vhost-user-blk,{common},num-queues={},addr.type=unix,addr.path=disk.vhost",
                Vhost::QUEUES
            ),
        };
        let _ = fs::remove_file(dir.join("pid"));
        let mut daemon = tool(dir, &line).args(&export).spawn();
        // It writes the pid file once its exports listen.
        wait_until("the peer to start", || dir.join("pid").exists() || !daemon.is_running());
        if !daemon.is_running() {
            return Err(daemon.stderr().trim().into());
        }
        Ok(self.daemon.insert((tuning, daemon)).1.pid())
    }

    pub fn connect(&self) -> Vhost {
        Vhost::with_queues(&self.dir.path().join("disk.vhost"), Vhost::QUEUES).unwrap()
    }

    pub fn kill(&mut self) {
        self.daemon = None;
    }

    /// Stops the daemon cleanly, so that the next one finds the images in order.
    pub fn stop(&mut self) {
        if let Some((_, mut daemon)) = self.daemon.take() {
            daemon.signal(Signal::TERM);
            daemon.wait().ok();
        }
    }
}
