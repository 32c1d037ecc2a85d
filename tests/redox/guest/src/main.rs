//! Init starts this last. In each boot it runs the next phase that `/test/phases` lists, prints
//! how that went, and cuts the power without stopping anything.

mod bench;
mod disks;
mod kills;
mod lab;
mod no_rdrand;
mod operating;
mod record;
mod sandbox;
mod system;
mod vm;
mod writers;

use std::{fs, panic, thread};

fn main() {
    if vblk_os::process::role().is_some() {
        return sandbox::probe();
    }
    let phases = fs::read_to_string("/test/phases").unwrap();
    let (phase, rest) = phases.split_once('\n').unwrap();
    fs::write("/test/phases", rest).unwrap();
    let run: fn() = match phase {
        "make" => disks::make,
        "reboot" => disks::after_a_reboot,
        "linux" => disks::after_linux,
        "operate" => operating::run_all,
        "record" => record::run_all,
        "writers" => writers::run_all,
        "no-rdrand" => no_rdrand::run_all,
        "kills" => kills::run,
        "vm" => vm::run,
        "bench" => bench::run,
        other => panic!("there is no phase {other}"),
    };
    // Any thread's failure is the end, or the others would wait for it.
    panic::set_hook(Box::new(|panic| {
        println!("\n{panic}");
        finish("failed");
    }));
    run();
    finish("passed");
}

fn finish(result: &str) {
    println!("\nphase {result}");
    // The log is copied to the console by another process.
    thread::sleep(std::time::Duration::from_millis(500));
    fs::write("/scheme/sys/kstop", "shutdown").unwrap();
}
