//! Random commands and kills, under a load that verifies every read, against a model of the disks.
//!
//! `VBLK_SEEDS=17..18` replays a seed's commands, although not the load's timing.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, JoinHandle};

use fastrand::Rng;
use serde_json::{Value, json};
use vblk_testkit::{KIB, MIB, Nbd, Stack, assert_same, assert_says, noise, wait_until};

use super::{HOST, client, delete, files, volumes};
use crate::up;

const STEPS: usize = 120;
const NAMES: [&str; 5] = ["a", "b", "c", "d", "e"];
const BLOCK: usize = 4 * KIB;
/// The load stays within the start of each disk, which no disk is smaller than.
const SPAN: usize = 512 * KIB;
const LUKS_HEADER: usize = 16 * MIB;

/// What a disk or a snapshot must show.
#[derive(Clone)]
struct Content {
    size: usize,
    is_encrypted: bool,
    /// The seed of what each block was last written with.
    blocks: Vec<Option<u64>>,
}

impl Content {
    #[track_caller]
    fn verify(&self, client: &mut Nbd, block: usize) {
        let found = client.read(block * BLOCK, BLOCK).unwrap();
        match self.blocks[block] {
            Some(seed) => assert_same(&found, &noise(seed, BLOCK), "a written block"),
            // What was never written reads as noise through crypt.
            None if self.is_encrypted => {}
            None => assert_same(&found, &[0; BLOCK], "a blank block"),
        }
    }

    fn volume_size(&self) -> usize {
        self.size + if self.is_encrypted { LUKS_HEADER } else { 0 }
    }
}

/// One connection that writes and verifies until it is stopped. It must never see an error.
struct Load {
    stop: Arc<AtomicBool>,
    thread: JoinHandle<Vec<Option<u64>>>,
}

impl Load {
    fn start(mut client: Nbd, mut content: Content, mut rng: Rng) -> Self {
        let stop = Arc::new(AtomicBool::new(false));
        let must_stop = stop.clone();
        let thread = thread::spawn(move || {
            while !must_stop.load(Relaxed) {
                let (block, seed) = (rng.usize(..SPAN / BLOCK), rng.u64(..));
                content.verify(&mut client, block);
                client.write(block * BLOCK, &noise(seed, BLOCK)).unwrap();
                content.blocks[block] = Some(seed);
                if rng.u8(..32) == 0 {
                    client.flush().unwrap();
                }
                // Leaves the processor to the commands.
                thread::sleep(std::time::Duration::from_micros(500));
            }
            (0..SPAN / BLOCK).for_each(|block| content.verify(&mut client, block));
            content.blocks
        });
        Self { stop, thread }
    }
}

struct Disk {
    /// Its `blocks` are out of date while it has a load.
    content: Content,
    load: Option<Load>,
    /// The parameters that it was created with.
    created_with: Value,
}

struct World {
    stack: Stack,
    rng: Rng,
    disks: BTreeMap<&'static str, Disk>,
    /// By `VOLUME@NAME`.
    snapshots: BTreeMap<String, Content>,
    kills: BTreeMap<String, u32>,
}

impl World {
    #[track_caller]
    fn call(&self, method: &str, params: Value) -> Value {
        eprintln!("{method} {params}");
        self.stack.call(method, params).unwrap()
    }

    fn start_load(&mut self, name: &'static str) {
        let disk = self.disks.get_mut(name).unwrap();
        let client = client(&self.stack, name);
        assert_eq!(client.size(), disk.content.size);
        disk.load = Some(Load::start(client, disk.content.clone(), self.rng.fork()));
    }

    fn stop_load(&mut self, name: &str) {
        let disk = self.disks.get_mut(name).unwrap();
        let Load { stop, thread } = disk.load.take().unwrap();
        stop.store(true, Relaxed);
        disk.content.blocks = thread.join().unwrap();
    }

    fn create(&mut self, name: &'static str) {
        let mut params = json!({"disk": name, "pool": "pool"});
        let content = match self.rng.choice(&self.snapshots).filter(|_| self.rng.bool()) {
            Some((snapshot, content)) => {
                params["from"] = format!("pool/{snapshot}").into();
                content.clone()
            }
            None => {
                let size = SPAN + self.rng.usize(..4096) * 512;
                let is_encrypted = self.rng.bool();
                params["size"] = size.into();
                params["key_file"] = is_encrypted.then(|| format!("{name}.key")).into();
                Content { size, is_encrypted, blocks: vec![None; SPAN / BLOCK] }
            }
        };
        assert_eq!(self.call("disk.create", params.clone())["changed"], true);
        self.disks.insert(name, Disk { content, load: None, created_with: params });
        self.start_load(name);
    }

    fn delete(&mut self, name: &'static str) {
        eprintln!("disk.delete {name}");
        let refusal = self.stack.call("disk.delete", json!({"disk": name})).unwrap_err();
        assert_says(&refusal.to_string(), &["client"]);
        self.stop_load(name);
        delete(&self.stack, name);
        self.disks.remove(name);
        self.snapshots.retain(|snapshot, _| snapshot.split('@').next() != Some(name));
    }

    /// The disk's own load stops meanwhile, so that the model knows the snapshot's content.
    fn take_snapshot(&mut self, name: &'static str, step: usize) {
        self.stop_load(name);
        self.call("snap.create", json!({"snapshots": [format!("pool/{name}@{step}")]}));
        self.snapshots.insert(format!("{name}@{step}"), self.disks[name].content.clone());
        self.start_load(name);
    }

    /// Kills a process and lets its successor serve. Now and then it is also restarted by command,
    /// since a node whose process keeps dying is given up.
    fn kill(&mut self, node: &str) {
        eprintln!("kill {node}");
        self.stack.kill(node);
        wait_until("every node to be ok", || self.stack.run("status --check").code == Some(0));
        let kills = self.kills.entry(node.to_owned()).or_default();
        *kills += 1;
        if kills.is_multiple_of(3) {
            self.call("restart", json!({"node": node}));
        }
    }

    fn step(&mut self, step: usize) {
        let name = NAMES[self.rng.usize(..NAMES.len())];
        let Some(disk) = self.disks.get_mut(name) else { return self.create(name) };
        match self.rng.u8(..14) {
            0 | 1 => self.delete(name),
            2 | 3 => self.take_snapshot(name, step),
            4 => {
                let Some(snapshot) = self.rng.choice(self.snapshots.keys()).cloned() else {
                    return;
                };
                self.call("snap.delete", json!({"snapshot": format!("pool/{snapshot}")}));
                self.snapshots.remove(&snapshot);
            }
            5 | 6 => {
                disk.content.size += self.rng.usize(..4096) * 512;
                let size = disk.content.size;
                assert_eq!(
                    self.call("disk.resize", json!({"disk": name, "size": size}))["size"],
                    size
                );
            }
            7 => {
                let iops = self.rng.bool().then(|| self.rng.u32(50_000..1_000_000));
                let set = json!({"iops": iops, "weight": self.rng.u8(1..)});
                self.call("disk.set", json!({"disk": name, "set": set}));
            }
            8 => {
                let params = disk.created_with.clone();
                assert_eq!(self.call("disk.create", params)["changed"], false);
            }
            9 => {
                let changes = self.call("reload", json!({}));
                assert_eq!([&changes["added"], &changes["removed"]], [&json!([]); 2]);
            }
            10 if disk.content.is_encrypted => self.kill(&format!("{name}-crypt")),
            11 | 12 => self.kill("router"),
            _ => self.kill("pool"),
        }
    }

    /// The fragments, the pool and the running disks are all as the model says.
    fn check(&self) {
        let fragments: Vec<_> = self.disks.keys().map(|name| format!("{name}.toml")).collect();
        assert_eq!(files(&self.stack), fragments);
        let disks = self.disks.iter().map(|(name, disk)| ((*name).to_owned(), &disk.content));
        let all = disks.chain(self.snapshots.iter().map(|(name, it)| (name.clone(), it)));
        let expected: BTreeMap<_, _> = all.map(|(name, it)| (name, it.volume_size())).collect();
        assert_eq!(volumes(&self.stack), expected);
        let listed = self.stack.call("disk.list", json!({})).unwrap();
        let listed = listed.as_array().unwrap().iter().filter(|it| it["name"] != "main");
        let listed: Vec<_> =
            listed.map(|it| json!([it["name"], it["size"], it["state"]])).collect();
        let disks = self.disks.iter().map(|(name, disk)| json!([name, disk.content.size, "ok"]));
        assert_eq!(listed, disks.collect::<Vec<_>>());
    }
}

fn run(seed: u64) {
    eprintln!("seed {seed}");
    let rng = Rng::with_seed(seed);
    let (disks, snapshots, kills) = Default::default();
    let mut world = World { stack: up(HOST), rng, disks, snapshots, kills };
    for step in 0..STEPS {
        world.step(step);
        world.check();
    }
    let names: Vec<_> = world.disks.keys().copied().collect();
    names.iter().for_each(|name| world.stop_load(name));
    world.stack.restart();
    world.check();
    for name in names {
        world.start_load(name);
        world.stop_load(name);
    }
    world.stack.run("snap check pool").ok();
}

#[test]
fn random_commands_and_kills_under_load_keep_to_the_model() {
    let seeds = std::env::var("VBLK_SEEDS").unwrap_or_else(|_| "0..3".into());
    let (first, end) = seeds.split_once("..").expect("VBLK_SEEDS is FIRST..END");
    (first.parse().unwrap()..end.parse().unwrap()).for_each(run);
}
