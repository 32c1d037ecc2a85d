//! Each load on each stack and medium, against qemu-storage-daemon and any other servers.

use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use vblk_testkit::bench::{Cell, prefill};
use vblk_testkit::{MIB, Proc, Signal, Vhost};

use crate::layers::{self, Layers, Medium};
use crate::qemu::{Qemu, Tuning};
use crate::side::{Figures, Server};
use crate::{Args, best};

pub const QEMU: &str = "qemu-storage-daemon";

pub struct Row {
    pub medium: Medium,
    pub layers: Layers,
    pub cell: Cell,
    /// vblk, qemu-storage-daemon, and then any others.
    pub sides: Vec<Figures>,
}

/// The loads that have goals, in pairs.
pub const USUAL: [&str; 8] = [
    "read-1",
    "write-1",
    "read-32",
    "write-32",
    "durable-1",
    "durable-32",
    "128k-read-8",
    "128k-write-8",
];
const OTHERS: [&str; 7] = [
    "512-read-32",
    "512-write-32",
    "mixed-32",
    "mixed-32x4",
    "16k-write-32",
    "1024k-read-4",
    "1024k-write-4",
];

/// The least that a cell's ratio to qemu-storage-daemon should be, if there is a goal for it.
pub fn goal(medium: Medium, layers: Layers, cell: Cell) -> Option<f64> {
    let goals = match (medium, layers) {
        (_, Layers::Crypt) => return None,
        (Medium::Cached, Layers::All) => [2.0, 2.0, 4.0, 3.0, 1.5, 1.5, 5.0, 4.0],
        (Medium::Cached, _) => [1.5, 1.5, 2.0, 2.0, 1.0, 1.0, 1.0, 1.0],
        (Medium::Direct, Layers::All) => [1.5; 8],
        (Medium::Direct, _) => [1.0; 8],
    };
    USUAL.iter().position(|load| Cell::parse(load) == Ok(cell)).map(|column| goals[column])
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
        for (index, &tuning) in tunings.iter().enumerate() {
            self.qemu.medium.warm_up(self.qemu.dir.path());
            let able = cells.iter().zip(&mut scores).filter(|(it, _)| tuning.can_run(it.0));
            for (&(cell, weight), scores) in able {
                let round = |_| self.round(tuning, cell, seconds, &mut Figures::default());
                scores[index] += (0..2 * weight).map(round).sum::<f64>();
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
    let cells = USUAL.iter().chain(&OTHERS).map(|it| Cell::parse(it).unwrap()).collect();
    let cells = if args.cell.is_empty() { cells } else { args.cell.clone() };
    let cells: Vec<_> =
        cells.into_iter().map(|cell| Cell { polls: args.client_polls, ..cell }).collect();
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
        let weight = |cell| if goal(medium, layers, cell).is_some() { 2 } else { 1 };
        let cells: Vec<_> = cells.iter().map(|&cell| (cell, weight(cell))).collect();
        prefill(&mut vblk.client, args.mib * MIB);
        let mut peer = (!args.alone).then(|| {
            let mut qemu = Qemu::create(args, layers, medium, args.mib, false);
            let (tunings, mut daemon) = (qemu.tunings(), Daemon { server: None, qemu });
            prefill(&mut daemon.with(tunings[0]).client, args.mib * MIB);
            (daemon.audition(&tunings, &cells, args.seconds / 2.0), daemon)
        });

        for (index, &(cell, weight)) in cells.iter().enumerate() {
            medium.warm_up(stack.dir());
            let mut servers = vec![(Figures::named("vblk"), turns(&mut vblk, cell, args.seconds))];
            if let Some((tunings, daemon)) = &mut peer {
                medium.warm_up(daemon.qemu.dir.path());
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

            for _ in 0..args.rounds * weight {
                let mut ours = None;
                for (figures, round) in &mut servers {
                    let score = round(figures);
                    figures.ratio.add(*ours.get_or_insert(score) / score);
                }
            }
            let sides = servers.into_iter().map(|(figures, _)| figures).collect();
            rows.push(Row { medium, layers, cell, sides });
            eprintln!("{}", crate::tables::progress(&rows[rows.len() - 1]));
        }
    }
    rows
}
