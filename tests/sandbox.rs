//! The sandbox stops a process that reaches beyond its handles.
//!
//! Each test starts this executable again, as the supervisor starts its children, and has it try
//! one thing. The standard harness would run that on a second thread, and a process with two
//! threads cannot enter a user namespace.

#[path = "sandbox/ceph.rs"]
mod ceph;

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixDatagram;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitCode, ExitStatus};
use std::sync::Barrier;
use std::thread;

use libtest_mimic::{Arguments, Trial};
use rustix::process::{Pid, test_kill_process};
use serde::{Deserialize, Serialize};
use vblk_function::control::{KEEP_BYTES, Making, Order, Remembered, Report};
use vblk_function::{Call, Context, Function, OWN_BYTES, Offer, Reply, Start, Status};
use vblk_os::process::{self, Spawned};
use vblk_os::sandbox::{self, Policy};
use vblk_os::{Doorbell, shm};
use vblk_ring::CHANNEL_BYTES;
use vblk_testkit::{Signal, assert_says, wait_for};

/// Each is harmless, should the sandbox let it through.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
enum Deed {
    Nothing,
    OpenFile,
    MakeSocket,
    SpawnProgram,
    /// With its id, since asking for that is forbidden too.
    SignalParent(i32),
}

impl Deed {
    fn attempt(self) {
        // Proves that the process lived to get here.
        log::info!("trying {self:?}");
        match self {
            Self::Nothing => {}
            Self::OpenFile => drop(File::open("/dev/null")),
            Self::MakeSocket => drop(UnixDatagram::unbound()),
            Self::SpawnProgram => drop(Command::new("/bin/true").status()),
            Self::SignalParent(pid) => drop(test_kill_process(Pid::from_raw(pid).unwrap())),
        }
    }
}

struct Probe;

impl Function for Probe {
    type Settings = Deed;

    async fn open(_: Context, _: Start, deed: Deed) -> anyhow::Result<(Self, Offer)> {
        deed.attempt();
        Ok((Self, Offer { exports: vec![], boundary: 0, size: 0, made: vec![] }))
    }

    async fn serve(&self, _: &Call) -> Reply {
        Reply::Done(Status::Ok)
    }
}

/// Confines itself as the router does, and leaves the deed to a thread that is older than the
/// filter, as the router's workers are.
fn act_as_router() -> anyhow::Result<()> {
    let link = process::attach("router")?;
    sandbox::isolate()?;
    let (deed, _) = link.receive::<Deed>()?;
    let step = Barrier::new(2);
    thread::scope(|scope| {
        scope.spawn(|| {
            step.wait();
            step.wait();
            deed.attempt();
        });
        step.wait();
        sandbox::filter(Policy::Router).unwrap();
        step.wait();
    });
    Ok(())
}

fn start_function(deed: Deed) -> Spawned {
    let spawned = process::spawn(None, "function", "probe").unwrap();
    let start = Start {
        name: "probe".into(),
        settings: serde_json::to_value(deed).unwrap(),
        children: vec![],
        exports: vec![],
        making: Making::Never,
        boot: 0,
        transforms: false,
    };
    let bells = Doorbell::between().unwrap();
    let memory =
        [CHANNEL_BYTES, OWN_BYTES, KEEP_BYTES].map(|len| shm::create("probe", len).unwrap());
    let handles = bells[0].iter().map(AsFd::as_fd).chain(memory.iter().map(AsFd::as_fd));
    spawned.link.send(&(start, Remembered::default()), &handles.collect::<Vec<_>>()).unwrap();
    // Queued now, so that a function that survives its deed ends too.
    let _ = spawned.link.send(&Order::Stop, &[]);
    spawned
}

fn start_router(deed: Deed) -> Spawned {
    let spawned = process::spawn(None, "router", "probe").unwrap();
    spawned.link.send(&deed, &[]).unwrap();
    spawned
}

/// How a child that got as far as its deed has ended.
fn end_of(spawned: &mut Spawned) -> ExitStatus {
    let status = wait_for("the child to end", || spawned.child.try_wait().unwrap());
    assert_says(&io::read_to_string(&spawned.log).unwrap(), &["trying"]);
    status
}

fn trial(name: String, test: impl FnOnce() + Send + 'static) -> Trial {
    Trial::test(name, || {
        test();
        Ok(())
    })
}

fn trials() -> Vec<Trial> {
    let mut trials = vec![
        trial("a_well_behaved_function_reports_ready".into(), || {
            let mut function = start_function(Deed::Nothing);
            assert_eq!(end_of(&mut function).code(), Some(0));
            assert!(matches!(function.link.receive().unwrap().0, Report::Ready(_)));
        }),
        trial("a_well_behaved_router_runs_to_its_end".into(), || {
            assert_eq!(end_of(&mut start_router(Deed::Nothing)).code(), Some(0));
        }),
    ];
    let deeds = [
        ("opens_a_file", Deed::OpenFile),
        ("makes_a_socket", Deed::MakeSocket),
        ("spawns_a_program", Deed::SpawnProgram),
        ("signals_its_parent", Deed::SignalParent(std::process::id().cast_signed())),
    ];
    for (role, start) in [("function", start_function as fn(_) -> _), ("router", start_router)] {
        trials.extend(deeds.map(|(does, deed)| {
            trial(format!("a_{role}_that_{does}_is_killed"), move || {
                assert_eq!(end_of(&mut start(deed)).signal(), Some(Signal::SYS.as_raw()));
            })
        }));
    }
    trials.extend(ceph::trials());
    trials
}

fn main() -> anyhow::Result<ExitCode> {
    match process::role().as_deref() {
        Some("router") => act_as_router()?,
        Some("ceph") => ceph::act()?,
        Some(role) => vblk_function::process::run::<Probe>(role)?,
        None => return Ok(libtest_mimic::run(&Arguments::from_args(), trials()).exit_code()),
    }
    Ok(ExitCode::SUCCESS)
}
