//! qemu-storage-daemon as a peer to measure against, with the layers of vblk's full stack in the
//! same order: LUKS (AES-256-XTS) on qcow2 on a two-way quorum of files.

use std::fs;
use std::path::Path;

use tempfile::TempDir;

use crate::{Process, Signal, Vhost, tool, wait_until};

const SECRET: &str = "--object secret,id=key,data=benchmark";

/// The settings whose best value depends on the load and the machine.
#[derive(Clone, Copy)]
pub struct Tuning {
    pub name: &'static str,
    /// Options of the two `file` nodes.
    pub aio: &'static str,
    /// The most threads that `aio=threads` may use.
    pub pool: usize,
}

/// The peer's images.
pub struct Peer {
    dir: TempDir,
}

/// The daemon, with a client connected.
pub struct Running {
    pub client: Vhost,
    pub daemon: Process,
}

impl Peer {
    /// Makes the images of a `size`-byte disk in a temporary folder under `parent`.
    pub fn create(parent: &Path, size: usize) -> Self {
        let dir = TempDir::with_prefix_in("vblk-peer-", parent).unwrap();
        let run = |line: &str| tool(dir.path(), line).ok();
        let luks =
            "key-secret=key,cipher-alg=aes-256,cipher-mode=xts,ivgen-alg=plain64,iter-time=10";
        run(&format!("qemu-img create {SECRET} -f luks -o {luks} luks.img {size}"));
        // Preallocated, so that the data lies in order and the files never have to grow.
        run("qemu-img convert -f raw -O qcow2 -o preallocation=metadata luks.img a.img");
        run("cp a.img b.img");
        Self { dir }
    }

    /// Starts the daemon, or gives its reason for refusing: not every host allows every tuning.
    pub fn start(&self, tuning: Tuning) -> Result<Running, String> {
        let Tuning { aio, pool, .. } = tuning;
        let dir = self.dir.path();
        let _ = fs::remove_file(dir.join("pid"));
        // Reads go to one leg, as in vblk; the default would read both and vote. The L2 cache
        // holds the whole map, no write pays for a check against metadata, and the iothread may
        // poll for longer than the client takes to wake.
        let mut daemon = tool(dir, &format!(
            "qemu-storage-daemon --pidfile pid {SECRET}
             --object iothread,id=io,poll-max-ns=1000000,thread-pool-max={pool}
             --blockdev file,node-name=a,filename=a.img,{aio}
             --blockdev file,node-name=b,filename=b.img,{aio}
             --blockdev quorum,node-name=mirror,children.0=a,children.1=b,vote-threshold=1,read-pattern=fifo
             --blockdev qcow2,node-name=snap,file=mirror,l2-cache-size=67108864,overlap-check=none
             --blockdev luks,node-name=crypt,file=snap,key-secret=key
             --export vhost-user-blk,id=disk,node-name=crypt,writable=on,iothread=io,fixed-iothread=on,addr.type=unix,addr.path=disk.vhost"
        ))
        .spawn();
        // It writes the pid file once its exports listen.
        wait_until("the peer to start", || dir.join("pid").exists() || !daemon.is_running());
        if !daemon.is_running() {
            return Err(daemon.stderr().trim().into());
        }
        Ok(Running { client: Vhost::connect(&dir.join("disk.vhost")).unwrap(), daemon })
    }
}

impl Running {
    /// Stops the daemon cleanly, so that the next one finds the images in order.
    pub fn stop(mut self) {
        drop(self.client);
        self.daemon.signal(Signal::TERM);
        self.daemon.wait().ok();
    }
}
