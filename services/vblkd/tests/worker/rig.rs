//! A real router and a real keeper, with the test in the supervisor's place.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Duration;

use rustix::process::{Pid, Resource, Rlimit, Signal, kill_process, prlimit};
use tempfile::TempDir;
use vblk_front::Disk;
use vblk_keeper::Keeper;
use vblk_os::process::{self, Child, Spawned};
use vblk_os::{Link, shm};
use vblk_protocol::{Boot, Clients, Endpoint, Notice, Order};
use vblk_router::{Counters, Edge, Share, Traces};
use vblk_vdisk::{Client, Op, Request, Status};

pub const PATIENCE: Duration = Duration::from_secs(60);
/// The node of the one file, which every disk is on.
pub const FILE: usize = 0;
const SIZE: usize = 1 << 20;
const NODES: usize = 4096;

/// Runs a call that may wait on a thread of its own.
pub fn in_background<T: Send + 'static>(call: impl FnOnce() -> T + Send + 'static) -> Receiver<T> {
    let (sender, result) = mpsc::channel();
    thread::spawn(move || sender.send(call()).ok());
    result
}

/// Writes one block, and waits for the answer.
pub fn write(client: &mut Client) -> io::Result<()> {
    client.submit(Request { tag: 1, op: Op::Write, offset: 0, len: 512, buffer: 0 })?;
    client.wait(|_, status| assert_eq!(status, Status::Ok)).map(drop)
}

struct Router {
    child: Child,
    link: Arc<Link>,
    notices: Receiver<Notice>,
    /// Those that have come and that no test has asked for.
    passed_over: VecDeque<Notice>,
}

impl Drop for Router {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub struct Rig {
    pub keeper: Keeper,
    /// The generations of routers that have hung.
    pub hangs: Receiver<u64>,
    pub file: OwnedFd,
    directory: TempDir,
    router: Option<Router>,
    generation: u64,
}

impl Rig {
    /// Starts a router, and gives it the file.
    pub fn new() -> Self {
        let (hung, hangs) = mpsc::channel();
        let mut rig = Self {
            keeper: Keeper::new(move |generation| _ = hung.send(generation)).unwrap(),
            hangs,
            file: shm::create("file", SIZE).unwrap(),
            directory: TempDir::new().unwrap(),
            router: None,
            generation: 0,
        };
        rig.replace_router();
        rig
    }

    pub fn kill_router(&mut self) {
        self.router = None;
    }

    /// Kills the router, starts another and gives it the file. No disk is open then.
    pub fn replace_router(&mut self) {
        self.start_router();
        self.add_file();
    }

    /// Kills the router and starts another, which knows no node.
    pub fn start_router(&mut self) {
        self.kill_router();
        self.generation += 1;
        let Spawned { child, link, mut log } = process::spawn(None, "router", "router").unwrap();
        thread::spawn(move || io::copy(&mut log, &mut io::stderr()));
        let mut handles = vec![
            shm::create("counters", Counters::bytes_for(NODES)).unwrap(),
            shm::create("traces", Traces::bytes_for(1)).unwrap(),
        ];
        handles.extend(self.keeper.new_router(self.generation, 1).unwrap());
        let boot = Boot { workers: 1, of_a_drive: false };
        link.send(&boot, &handles.iter().map(AsFd::as_fd).collect::<Vec<_>>()).unwrap();
        let (link, (sender, notices)) = (Arc::new(link), mpsc::channel());
        let reader = link.clone();
        thread::spawn(
            move || while reader.receive().is_ok_and(|(it, _)| sender.send(it).is_ok()) {},
        );
        self.router = Some(Router { child, link, notices, passed_over: VecDeque::new() });
    }

    pub fn add_file(&self) {
        self.tell(&Order::AddFile { node: FILE, slot: 0, alignment: None }, &[self.file.as_fd()]);
    }

    pub fn tell(&self, order: &Order, handles: &[BorrowedFd]) {
        self.router.as_ref().unwrap().link.send(order, handles).unwrap();
    }

    /// Waits for the first notice that `picks` has a use for.
    #[track_caller]
    pub fn hear<T>(&mut self, picks: impl Fn(&mut Notice) -> Option<T>) -> T {
        let Router { notices, passed_over, .. } = self.router.as_mut().unwrap();
        let mut at = 0;
        loop {
            if at == passed_over.len() {
                passed_over.push_back(notices.recv_timeout(PATIENCE).expect("a notice"));
            }
            if let Some(picked) = picks(&mut passed_over[at]) {
                passed_over.remove(at);
                return picked;
            }
            at += 1;
        }
    }

    pub fn path(&self, endpoint: u64) -> PathBuf {
        self.directory.path().join(endpoint.to_string())
    }

    pub fn listen(&self, endpoint: u64) {
        self.keeper.listen(endpoint, 0, UnixListener::bind(self.path(endpoint)).unwrap().into());
    }

    /// Orders a disk with these vdisk endpoints to be opened.
    pub fn order_disk(&self, node: usize, endpoints: &[u64], shared: bool) {
        let size = SIZE as u64;
        let edge = Edge { node: FILE, export: 0, size, block_size: 512, writable: true };
        let nodes = vec![Some(edge)];
        self.tell(&Order::SetDisk { node, edge, nodes, share: Share::default() }, &[]);
        let disk = Disk {
            name: format!("disk-{node}"),
            size,
            block_size: 512,
            granularity: 512,
            read_only: false,
            unmaps: false,
            serial: String::new(),
            uuid: 1,
            queues: 1,
            zero_copy: false,
        };
        let endpoints = endpoints.iter().map(|number| (*number, Endpoint::Vdisk)).collect();
        self.tell(&Order::OpenDisk { node, disk, endpoints, allow: Vec::new(), shared }, &[]);
    }

    #[track_caller]
    pub fn await_disk(&mut self, disk: usize) {
        self.hear(|notice| match notice {
            Notice::Opened { node, result } if *node == disk => Some(result.clone()),
            _ => None,
        })
        .unwrap();
    }

    #[track_caller]
    pub fn open_disk(&mut self, node: usize, endpoints: &[u64]) {
        self.order_disk(node, endpoints, false);
        self.await_disk(node);
    }

    /// Seals these, and asks who is attached to them.
    #[track_caller]
    pub fn survey(&mut self, asked: u64, seal: &[(usize, Option<u64>)]) -> Clients {
        self.tell(&Order::Survey { question: asked, seal: seal.into() }, &[]);
        self.hear(|notice| match notice {
            Notice::Clients { question, clients } if *question == asked => {
                Some(std::mem::take(clients))
            }
            _ => None,
        })
    }

    pub fn connect(&self, endpoint: u64) -> io::Result<Client> {
        Client::open(&self.path(endpoint))
    }

    fn pid(&self) -> Pid {
        Pid::from_child(&self.router.as_ref().unwrap().child)
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(self.pid(), signal).unwrap();
    }

    /// Waits until the router has nothing left to do.
    pub fn await_sleep(&self) {
        let path = format!("/proc/{}/stat", self.pid().as_raw_pid());
        let sleeps = || std::fs::read_to_string(&path).unwrap().contains(") S ");
        let mut in_a_row = 0;
        while in_a_row < 10 {
            in_a_row = if sleeps() { in_a_row + 1 } else { 0 };
            thread::sleep(Duration::from_millis(10));
        }
    }

    /// How many handles the router has.
    pub fn handles(&self) -> usize {
        std::fs::read_dir(format!("/proc/{}/fd", self.pid().as_raw_pid())).unwrap().count()
    }

    /// Sets the router's limit on handles, or with `None` lifts it again.
    pub fn limit_handles(&self, limit: Option<u64>) {
        let maximum = rustix::process::getrlimit(Resource::Nofile).maximum;
        let limit = Rlimit { current: limit.or(maximum), maximum };
        prlimit(Some(self.pid()), Resource::Nofile, limit).unwrap();
    }
}
