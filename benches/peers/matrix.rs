//! NVMetro's loads on each stack, medium and kind of client.

use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use vblk_testkit::bench::{Cell, prefill};
use vblk_testkit::{MIB, Proc, Signal, Vhost};

use crate::layers::{self, Layers, Medium};
use crate::qemu::{Qemu, Tuning};
use crate::side::{Figures, Server, bare_loop};
use crate::{Args, best};

pub const QEMU: &str = "qemu-storage-daemon";
pub const BARE: &str = "bare loop";

pub struct Row {
    pub medium: Medium,
    pub layers: Layers,
    pub cell: Cell,
    /// vblk, qemu-storage-daemon, and then any others.
    pub sides: Vec<Figures>,
}

pub fn cells() -> Vec<Cell> {
    let (random, sequential) = (&["read", "write", "mixed"][..], &["read", "write"][..]);
    let groups = [
        ("512", random, &["1", "32", "128"][..]),
        ("4k", random, &["1", "32", "128", "32x4"]),
        ("16k", sequential, &["1", "32", "128"]),
        ("128k", sequential, &["1", "8", "32", "128"]),
        ("4k", sequential, &["1@10000"]),
    ];
    let mut cells = Vec::new();
    for (len, mixes, depths) in groups {
        for mix in mixes {
            cells
                .extend(depths.iter().map(|it| Cell::parse(&format!("{len}-{mix}-{it}")).unwrap()));
        }
    }
    cells
}

/// The least that a cell's ratio to qemu-storage-daemon should be, if there is a goal for it.
pub fn goal(medium: Medium, layers: Layers, cell: Cell) -> Option<u8> {
    let goals = if layers.has(Layers::Crypt) { [2, 5, 5] } else { [2, 3, 1] };
    let column =
        [(4096, 1), (4096, 32), (128 << 10, 8)].iter().position(|it| *it == (cell.len, cell.depth));
    let is_usual = cell.queues == 1 && cell.rate.is_none() && !cell.polls;
    let is_pure = cell.mix != vblk_testkit::bench::Mix::Mixed;
    Some(goals[column?]).filter(|_| medium == Medium::Tmpfs && is_usual && is_pure)
}

struct Daemon {
    server: Option<Server>,
    qemu: Qemu,
}

impl Daemon {
    fn with(&mut self, tuning: Tuning) -> &mut Server {
        if self.server.is_none() || !self.qemu.runs_with(tuning) {
            self.server = None;
            let processes = vec![Proc(self.qemu.start(tuning).unwrap())];
            self.server = Some(Server::new(self.qemu.connect(), processes));
        }
        self.server.as_mut().unwrap()
    }

    /// A round in which the daemon drops its client is made again, with a new daemon.
    fn round(&mut self, tuning: Tuning, cell: Cell, seconds: f64, figures: &mut Figures) -> f64 {
        let round = AssertUnwindSafe(|| self.with(tuning).round(cell, seconds, figures));
        catch_unwind(round).unwrap_or_else(|_| {
            eprintln!("{QEMU} with {} got stuck at {cell}, and is started again", tuning.name);
            self.qemu.kill();
            self.with(tuning).round(cell, seconds, figures)
        })
    }

    /// For each cell, the tuning that does best over several short rounds. Some tunings swing
    /// between two rates, so one lucky round must not decide.
    fn audition(&mut self, tunings: &[Tuning], cells: &[(Cell, u32)], seconds: f64) -> Vec<Tuning> {
        let mut scores = vec![vec![0.0; tunings.len()]; cells.len()];
        for (index, &tuning) in tunings.iter().enumerate().cycle().take(2 * tunings.len()) {
            let able = cells.iter().zip(&mut scores).filter(|(it, _)| tuning.can_run(it.0));
            for (&(cell, weight), scores) in able {
                let round = |_| self.round(tuning, cell, seconds, &mut Figures::default());
                scores[index] += (0..2 * weight - 1).map(round).sum::<f64>();
            }
        }
        let indices: Vec<_> = (0..tunings.len()).collect();
        scores.iter().map(|scores| tunings[best(&indices, |index| scores[index])]).collect()
    }
}

fn connect_to_other(socket: &Path, is_paused: bool) -> Server {
    let probe =
        UnixStream::connect(socket).unwrap_or_else(|why| panic!("{}: {why}", socket.display()));
    let pid = rustix::net::sockopt::socket_peercred(probe).unwrap().pid.as_raw_pid();
    // Some servers turn a client away while they still clear up after the one before.
    std::thread::sleep(std::time::Duration::from_secs(1));
    let mut client = Vhost::with_queues(socket, Vhost::QUEUES)
        .unwrap_or_else(|why| panic!("{}: {why}", socket.display()));
    let size = client.size();
    prefill(&mut client, size);
    let server = Server { client, processes: vec![Proc(pid.cast_unsigned())], is_paused };
    server.signal(Signal::STOP);
    server
}

fn turns(
    server: &mut Server,
    cell: Cell,
    seconds: f64,
) -> Box<dyn FnMut(&mut Figures) -> f64 + '_> {
    Box::new(move |figures| server.round(cell, seconds, figures))
}

pub fn run(args: &Args) -> Vec<Row> {
    let cells = if args.cell.is_empty() { cells() } else { args.cell.clone() };
    let with_client = |polls| cells.iter().map(move |cell| Cell { polls, ..*cell });
    let cells: Vec<_> = args.client.iter().flat_map(|it| with_client(it == "polls")).collect();
    let mut others: Vec<_> =
        args.peer.iter().map(|(name, it)| (name, connect_to_other(it, args.pause_peers))).collect();
    let mut rows = Vec::new();
    for (&medium, &layers) in
        args.medium.iter().flat_map(|it| args.stack.iter().map(move |on| (it, on)))
    {
        let mut stack = layers::start(args, layers, medium, args.mib);
        let client = Vhost::with_queues(&stack.path("web.vhost"), Vhost::QUEUES).unwrap();
        let mut vblk = Server::new(client, layers::processes(&mut stack));
        // A cell with a goal gets more rounds.
        let weight = |cell| if goal(medium, layers, cell).is_some() { 3 } else { 1 };
        let cells: Vec<_> = cells.iter().map(|&cell| (cell, weight(cell))).collect();
        prefill(&mut vblk.client, args.mib * MIB);
        let mut peer = (!args.alone).then(|| {
            let mut qemu = Qemu::create(args, layers, medium, args.mib, false);
            let (tunings, mut daemon) = (qemu.tunings(), Daemon { server: None, qemu });
            prefill(&mut daemon.with(tunings[0]).client, args.mib * MIB);
            (daemon.audition(&tunings, &cells, args.seconds / 2.0), daemon)
        });

        // Until it has been busy for a moment, vblk reaches a file in memory by system calls.
        Cell::parse("mixed-32").unwrap().run([&mut vblk.client], 2.0);
        for (index, &(cell, weight)) in cells.iter().enumerate() {
            let mut servers = vec![(Figures::named("vblk"), turns(&mut vblk, cell, args.seconds))];
            if let Some((tunings, daemon)) = &mut peer {
                let figures = Figures { tuning: tunings[index].name, ..Figures::named(QEMU) };
                let tuning = tunings[index];
                servers.push((
                    figures,
                    Box::new(move |it| daemon.round(tuning, cell, args.seconds, it)),
                ));
            }
            let able = others.iter_mut().filter(|(_, it)| it.client.queues() >= cell.queues);
            servers.extend(
                able.map(|(name, server)| {
                    (Figures::named(name), turns(server, cell, args.seconds))
                }),
            );
            // A loop has no depth, and so says something only where it is the same work.
            let has_limit = layers == Layers::Plain && medium == Medium::Tmpfs && cell.depth > 1;
            let mut bare = has_limit.then(|| Figures::named(BARE));

            for _ in 0..args.rounds * weight {
                let mut ours = None;
                for (figures, round) in &mut servers {
                    let score = round(figures);
                    figures.ratio.add(*ours.get_or_insert(score) / score);
                }
                if let Some(bare) = &mut bare {
                    let iops = bare_loop(&stack.path("a.img"), cell, args.seconds);
                    bare.iops.add(iops);
                    bare.ratio.add(ours.unwrap() / iops);
                }
            }
            let sides = servers.into_iter().map(|(figures, _)| figures).chain(bare).collect();
            rows.push(Row { medium, layers, cell, sides });
            eprintln!("{}", crate::tables::progress(&rows[rows.len() - 1]));
        }
    }
    rows
}
