//! The commands that users wait for, on a small and a large volume of a pool on a mirror.
//!
//! The volume is written whole, gets a snapshot, and is then written at random.

use std::fmt::Write;
use std::time::Instant;

use vblk_testkit::bench::{Cell, prefill};
use vblk_testkit::{MIB, tool};

use crate::Args;
use crate::layers::{self, Layers, Medium};

/// Each step's name, and how many seconds it has taken.
fn time_steps(args: &Args, medium: Medium, mib: usize) -> Vec<(&'static str, f64)> {
    let stack = layers::start(args, Layers::All, medium, mib);
    let mut client = stack.vhost("web.vhost");
    prefill(&mut client, mib * MIB);
    stack.run("snap create pool/web@before").ok();
    Cell::parse("write-32").unwrap().run([&mut client], 0.05);
    client.flush().unwrap();

    let mut times = Vec::new();
    let mut time = |name, step: &dyn Fn()| {
        medium.warm_up(stack.dir());
        let began = Instant::now();
        step();
        times.push((name, began.elapsed().as_secs_f64()));
    };
    let run = |line| drop(stack.run(line).ok());
    let flags = if medium == Medium::Direct { "iflag=direct oflag=direct" } else { "" };
    time("`dd` of as many bytes, with a sync", &|| {
        let line = format!("dd if=a.img of=copy.img bs=1M count={mib} conv=fsync {flags}");
        tool(stack.dir(), &line).ok();
    });
    std::fs::remove_file(stack.path("copy.img")).unwrap();
    let size = stack.open("a.img").metadata().unwrap().len();
    let direct = medium == Medium::Direct;
    stack.set(&format!(
        "file.c = {{ path = 'c.img', size = {size}, direct = {direct} }}
        mirror.safe.on = ['a', 'c']"
    ));
    stack.unset("file.b");
    time("Resync of a new leg", &|| ["reload", "mirror wait safe"].into_iter().for_each(run));
    time("`mirror scrub`", &|| run("mirror scrub safe"));
    time("`snap list`", &|| run("snap list"));
    time("`snap check`", &|| run("snap check pool"));
    time("`snap diff`", &|| run("snap diff pool/web@before pool/web"));
    time("`snap delete`", &|| run("snap delete pool/web@before"));
    times
}

pub fn run(args: &Args) -> String {
    let (mut heading, mut rule, mut columns) =
        ("| ms |".to_owned(), "|---|".to_owned(), Vec::new());
    for &medium in &args.medium {
        for mib in [args.mib / 16, 2 * args.mib] {
            write!(heading, " {mib} MiB, {} |", medium.name()).unwrap();
            rule += "--:|";
            columns.push(time_steps(args, medium, mib));
        }
    }
    let mut table = format!("{heading}\n{rule}\n");
    for (step, (name, _)) in columns[0].iter().enumerate() {
        let times: Vec<_> = columns.iter().map(|it| format!("{:.0}", it[step].1 * 1e3)).collect();
        writeln!(table, "| {name} | {} |", times.join(" | ")).unwrap();
    }
    table
}
